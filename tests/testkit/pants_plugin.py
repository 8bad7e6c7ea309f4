"""A pytest plugin for `./pants test`, which runs each file alone."""

import pytest


def pytest_sessionfinish(session, exitstatus):
    """A file that has only slow tests is no failure."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and reporter.stats.get("deselected"):
        session.exitstatus = pytest.ExitCode.OK
