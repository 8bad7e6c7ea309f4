import pytest

from testkit.api_server import running_api_server
from testkit.manifests import copy_of_deploy


@pytest.fixture
def deploy(tmp_path):
    return copy_of_deploy(tmp_path)


@pytest.fixture(scope="session")
def own_api_server():
    """For installs in other namespaces, which would rebind the shared server's roles."""
    with running_api_server() as server:
        yield server
