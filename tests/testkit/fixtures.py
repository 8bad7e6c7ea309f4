"""The fixtures that every test can ask for."""

import os
from pathlib import Path

import pytest

from bayplan.sandbox import toolchain
from bayplan.sandbox.errors import SandboxError
from testkit.processes import redis_server, short_folder

__all__ = [
    "api_server",
    "informer_flags",
    "kube",
    "pytest_collection_finish",
    "redis_url",
    "shared_data",
    "short_tmp",
]


def pytest_collection_finish(session):
    """Build Kubernetes before the first test, in plain sight, if a chosen test will run it."""
    if session.config.option.collectonly or not any(map(_runs_kubernetes, session.items)):
        return
    say = session.config.pluginmanager.get_plugin("terminalreporter").write_line
    try:
        toolchain.program("kubelet", kubernetes=toolchain.NEWEST_KUBERNETES, progress=say)
    except SandboxError as error:
        pytest.exit(str(error), returncode=2)


def _runs_kubernetes(test):
    if test.path.parent.name == "e2e":
        return os.geteuid() == 0
    return "api_server" in test.fixturenames or hasattr(test.module, "running_api_server")


def skip_unless_in_ci(reason):
    """In CI a skip would hide that nothing was checked."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture
def short_tmp():
    with short_folder() as folder:
        yield folder


@pytest.fixture(scope="session")
def shared_data():
    """Other people's CRDs, machine captures and case tables, which the project does not hold."""
    folder = Path(os.environ.get("BAYPLAN_TEST_DATA") or Path(__file__).parents[3] / "shared")
    if not folder.is_dir():
        skip_unless_in_ci(f"no test data at {folder}; set BAYPLAN_TEST_DATA")
    return folder


@pytest.fixture
def redis_url():
    with redis_server() as server:
        yield server.url


@pytest.fixture
def informer_flags():
    """Those with which a node service sends its reports, as it does when deployed."""
    from testkit.report_sink import report_sink

    with report_sink() as flags:
        yield flags


@pytest.fixture(scope="session")
def api_server():
    """A real API server with no nodes or controllers. Tests share it, so they use unique names."""
    from testkit.api_server import running_api_server

    with running_api_server() as server:
        yield server


@pytest.fixture
async def kube(api_server):
    """An administrator's client for `api_server`."""
    from bayplan.common.kube.client import KubeClient
    from bayplan.common.kube.credentials import load_credentials

    async with KubeClient(load_credentials(api_server.kubeconfig)) as client:
        yield client
