import pytest


@pytest.fixture(autouse=True)
def _keep_the_tests_logging(monkeypatch):
    """A command that runs in this process would tie every later log to its own, closed, stderr."""
    monkeypatch.setattr("bayplan.common.logs.configure_logging", lambda *_: None)
