"""The released version's source, for tests that hold this one to it."""

import io
import os
import subprocess
import tarfile
import tempfile
from functools import cache
from pathlib import Path

from bayplan.sandbox import toolchain
from testkit.fixtures import skip_unless_in_ci

RELEASE = "47461c3"
ROOT = Path(__file__).parents[2]


@cache
def released_tree():
    tree = toolchain.cache_dir() / "releases" / RELEASE
    if not tree.exists():
        archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], capture_output=True)
        if archive.returncode:
            skip_unless_in_ci(f"this checkout has no commit {RELEASE}; fetch the whole history")
        tree.parent.mkdir(parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(dir=tree.parent))
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(partial, filter="data")
        partial.rename(tree)
    return tree


def released_python_path():
    """A PYTHONPATH under which `bayplan` is the release's."""
    tree = released_tree()
    return os.pathsep.join(map(str, [*tree.glob("*/*/src"), tree / "protos"]))
