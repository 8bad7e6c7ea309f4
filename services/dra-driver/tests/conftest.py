import pytest

from bayplan.common.kube.client import KubeClient
from bayplan.common.kube.credentials import load_credentials
from testkit.api_server import running_api_server
from testkit.dra import Rig


@pytest.fixture
async def rig(api_server, kube, short_tmp):
    return await Rig(api_server, kube, short_tmp).set_up()


@pytest.fixture(scope="module")
def server_1_34():
    with running_api_server(kubernetes="1.34.3") as server:
        yield server


@pytest.fixture
async def plain_rig(server_1_34, short_tmp):
    """On a cluster that has none of DRA's optional features."""
    async with KubeClient(load_credentials(server_1_34.kubeconfig)) as kube:
        yield await Rig(server_1_34, kube, short_tmp).set_up()


@pytest.fixture
async def driver(rig):
    async with rig.driver() as instance:
        yield instance
