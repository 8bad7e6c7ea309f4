import pytest

from bayplan.sandbox.toolchain import cache_dir
from testkit.orm_node import orm_node


@pytest.fixture(autouse=True)
def no_ambient_cluster(monkeypatch, tmp_path):
    monkeypatch.setenv("BAYPLAN_CACHE_DIR", str(cache_dir()))
    monkeypatch.setenv("HOME", str(tmp_path))
    for variable in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture(scope="session")
def orm_kubeconfig(api_server):
    """The ORM's own account, with the rights that a deployment gives it."""
    return api_server.kubeconfig_for("orm")


@pytest.fixture
async def node(short_tmp, kube, orm_kubeconfig):
    """The ORM is not started yet."""
    async with orm_node(short_tmp, kube=kube, kubeconfig=orm_kubeconfig) as node:
        yield node


@pytest.fixture
async def lone_node(short_tmp):
    """One with no API server."""
    async with orm_node(short_tmp) as node:
        yield node
