import pytest

from testkit.holdings import wire_node


@pytest.fixture
async def node(short_tmp, monkeypatch):
    for variable in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(variable, raising=False)
    async with wire_node(short_tmp) as node:
        yield node
