"""A pytest plugin for `./pants test`, which runs each file alone."""

import os
import shlex
import sys

import pytest


def pytest_configure(config):
    """Lets a child process import bayplan whatever its folder and environment, as if installed.

    Pants names the source roots in a variable, by relative paths.
    """
    roots = [root for root in map(os.path.abspath, sys.path) if root.startswith(os.getcwd())]
    start = shlex.join(["/usr/bin/env", f"PEX_EXTRA_SYS_PATH={':'.join(roots)}", sys.executable])
    python = config.rootpath / "python"
    python.write_text(f'#!/bin/sh\nexec {start} "$@"\n')
    python.chmod(0o755)
    sys.executable = str(python)


def pytest_sessionfinish(session, exitstatus):
    """A file that has only slow tests is no failure."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and reporter.stats.get("deselected"):
        session.exitstatus = pytest.ExitCode.OK
