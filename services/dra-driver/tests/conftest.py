import pytest

from testkit.dra import Rig


@pytest.fixture
async def rig(api_server, kube, short_tmp):
    return await Rig(api_server, kube, short_tmp).set_up()


@pytest.fixture
async def driver(rig):
    async with rig.driver() as instance:
        yield instance
