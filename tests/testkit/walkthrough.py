"""Follows a page of the manual as a reader would."""

import os
import re
import subprocess
import sys
from pathlib import Path

from bayplan.sandbox.options import PATIENCE
from bayplan.sandbox.sandbox import Sandbox
from testkit.processes import short_folder
from testkit.sandbox import one_at_a_time, require_sandbox

DOCS = Path(__file__).parents[2] / "docs"


def follow(page):
    """Run each `sh` block in turn, in an empty folder and with a sandbox of its own.

    A `text` block is what the `sh` block before it prints: each of its lines must be there. Runs of
    spaces count as one, and `...` stands for anything.
    """
    require_sandbox()
    blocks = blocks_of(page)
    with short_folder() as folder, one_at_a_time():
        sandbox = Sandbox(folder / "sandbox")
        environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "BAYPLAN_SANDBOX_DIR": str(sandbox.home),
            "COLUMNS": "200",
        }
        printed, missing = "", []
        try:
            for kind, block in blocks:
                if kind == "sh":
                    printed = _run(block, folder, environment)
                else:
                    missing += (line for line in block.splitlines() if not is_shown(line, printed))
        finally:
            sandbox.down()
    assert missing == []


def blocks_of(page):
    """Each one's kind, `sh` or `text`, and its content."""
    blocks = re.findall(r"^```(sh|text)\n(.*?)^```", (DOCS / page).read_text(), re.M | re.S)
    assert {kind for kind, _ in blocks} == {"sh", "text"}
    return blocks


def _run(script, folder, environment):
    done = subprocess.run(
        ["bash", "-e", "-o", "pipefail", "-c", script],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600 * PATIENCE,
    )
    print(f"$ {script}{done.stdout}{done.stderr}")
    assert done.returncode == 0, done.stderr
    return done.stdout


def is_shown(line, printed):
    pattern = ".*".join(map(re.escape, " ".join(line.split()).split("...")))
    return re.search(pattern, " ".join(printed.split()))
