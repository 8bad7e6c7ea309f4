"""The five service commands, as they are installed."""

import subprocess
import sys
from pathlib import Path

import pytest

from bayplan.sandbox.options import SERVICES

pytestmark = pytest.mark.parametrize("service", SERVICES)


def command(service, *arguments, options=()):
    script = Path(sys.executable).with_name(f"bayplan-{service}")
    return subprocess.run(
        [sys.executable, *options, script, *arguments], capture_output=True, text=True
    )


def test_a_bad_flag_exits_2_with_one_line(service):
    done = command(service, "--nonsense")
    assert done.returncode == 2
    assert done.stderr == f"bayplan-{service}: unrecognized arguments: --nonsense (see --help)\n"


def test_it_loads_nothing_that_only_the_cli_needs(service):
    lines = command(service, "--version", options=["-v"]).stderr.splitlines()
    loaded = {line.split("'")[1] for line in lines if line.startswith("import '")}
    assert "structlog" in loaded
    assert not loaded & {"rich", "pygments", "typer", "h2", "redis"}
