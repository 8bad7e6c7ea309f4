from contextlib import asynccontextmanager

import pytest

from bayplan.common.kube.resources import NODES, PODS
from bayplan.informer import Config, StatesInformer, open_cluster
from bayplan.informer.redis_client import connect_redis
from bayplan.informer.server.membership import LEASES
from testkit.api_server import running_api_server
from testkit.informer import NAMESPACE, Informers, add_node, unique
from testkit.kubelet_api import SimulatedKubelet, server_tls


@pytest.fixture(scope="session")
def api_server():
    """One of their own: an informer acts on every node that it finds, and tests install CRDs."""
    with running_api_server() as server:
        yield server


@pytest.fixture(scope="session")
def _informers(api_server):
    return Informers(api_server)


@pytest.fixture
async def informers(_informers, kube):
    yield _informers
    for path in (NODES.path(), PODS.path(namespace="default"), LEASES.path(namespace=NAMESPACE)):
        await kube.request("DELETE", path)


@pytest.fixture
async def kubelet(informers):
    async with SimulatedKubelet().serving(server_tls(informers.pki, "simulated-kubelet")) as found:
        yield found


@pytest.fixture
async def node(kube, kubelet):
    """The name of a node whose kubelet is `kubelet`."""
    await add_node(kube, name := unique("node"), kubelet=kubelet, labels={"zone": "a"})
    return name


@pytest.fixture
async def redis(redis_url):
    async with connect_redis(redis_url) as client:
        yield client


@pytest.fixture
def library(informers):
    """Runs the library for one node, with short intervals, and gives it once it has synced."""

    @asynccontextmanager
    async def running(node, *, redis_url=None, **config):
        intervals = ("kubelet_sync", "kubelet_stats", "node_topology_sync", "crd_poll")
        config = Config(**{f"{name}_interval": 0.05 for name in intervals} | config)
        async with (
            open_cluster(
                config, kubeconfig=informers.kubeconfig, redis_url=redis_url, only_node=node
            ) as cluster,
            StatesInformer(cluster, node) as informer,
        ):
            await informer.wait_for_sync()
            yield informer

    return running
