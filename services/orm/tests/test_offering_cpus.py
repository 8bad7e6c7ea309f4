"""What the ORM publishes in mode claims, and when it publishes nothing."""

import asyncio
import sys

import pytest

from bayplan.common.aio.tasks import Supervisor
from bayplan.common.kube.client import ApiError, Json, KubeClient
from bayplan.common.kube.credentials import load_credentials
from bayplan.common.quantity import units
from bayplan.dra.driver import Features
from bayplan.dra.publish.publisher import SlicePublisher
from testkit.orm_claims import (
    API,
    DRIVER,
    accept_drivers,
    claims_node,
    published,
    run,
    until_offered,
)
from testkit.orm_node import EVERY, write_sysfs
from testkit.waiting import eventually, stays_async


@pytest.fixture
async def node(short_tmp, kube, api_server):
    async with claims_node(short_tmp, kube, api_server) as node:
        yield node


async def test_each_numa_node_is_offered_and_follows_the_machine_and_the_inventory(node, kube):
    pages = node.folder / "sys/devices/system/node/node1/hugepages/hugepages-2048kB"
    pages.mkdir(parents=True)
    (pages / "nr_hugepages").write_text("512")
    node.configure("claims", reservedMemory=[{"numaNode": 1, "limits": {"memory": "1Gi"}}])
    await node.start(reconcile_period=0.1)
    await until_offered(node, 3, 4)
    device = (await published(node))["numa-1"]
    assert device["allowMultipleAllocations"]
    for name in ("resource.kubernetes.io/numaNode", "dra.net/numaNode", "dra.cpu/numaNodeID"):
        assert device["attributes"][name] == {"int": 1}
    sizes = {name: units(each["value"]) for name, each in device["capacity"].items()}
    assert sizes == {"cpu": 4, "memory": 6 << 30, "hugepages_2Mi": 1 << 30}
    assert device["capacity"]["hugepages_2Mi"]["requestPolicy"]["validRange"]["step"] == "2Mi"
    await eventually(lambda: kube.find(API.classes, DRIVER, Json))

    write_sysfs(node.folder, online="0-5")
    await until_offered(node, 3, 2)
    node.configure("claims", reservedCpus="0-4")
    await until_offered(node, 0, 1)
    node.configure("claims", reservedCpus="none")
    await until_offered(node, 3, 2)
    assert not await node.attention()


async def test_nothing_is_offered_until_kubelet_could_prepare_it(node):
    node.registrar.cancel()
    await node.start()
    await eventually(lambda: "kubelet has not registered" in node.manager.report().claims_obstacle)

    async def nothing():
        return not await published(node)

    await stays_async(nothing, during=0.5)
    async with Supervisor() as tasks:
        tasks.start("kubelet", lambda: accept_drivers(node))
        await until_offered(node, 3, 4)


async def test_it_says_why_it_offers_nothing(node, monkeypatch):
    async def older_cluster(_):
        return Features()

    monkeypatch.setattr(SlicePublisher, "_probe", older_cluster)
    node.runtime.close()
    await node.start()
    await eventually(lambda: "not connected over NRI" in node.manager.report().claims_obstacle)
    await node.runtime.listen()
    expected = "service-degraded: no CPUs are offered to claims: the cluster lacks consumable"

    async def said():
        return [item.startswith(expected) for item in await node.attention()] == [True]

    await eventually(said)
    assert not await published(node)


async def test_the_orms_account_can_offer_only_its_own_nodes_cpus(node):
    pool = {"name": node.name, "generation": 1, "resourceSliceCount": 1}
    own = {"driver": DRIVER, "nodeName": node.name, "pool": pool}
    selector = {"selectors": [{"cel": {"expression": "true"}}]}
    async with KubeClient(load_credentials(node.kubeconfig)) as client:

        async def denied(resource, spec):
            try:
                body = {"metadata": {"name": "some"}, "spec": spec}
                await client.request("POST", resource.path(), query={"dryRun": "All"}, body=body)
            except ApiError as error:
                return "ValidatingAdmissionPolicy" in str(error)
            return False

        await eventually(lambda: denied(API.classes, selector))
        for change in ({"driver": "dra.net"}, {"nodeName": "b"}, {"pool": pool | {"name": "b"}}):
            assert await denied(API.slices, own | change)
        assert not await denied(API.slices, own)


async def test_cleanup_withdraws_the_driver(node):
    await node.start()
    pod = await run(node, 1, 2)
    await until_offered(node, 3, 4)
    await node.stop()
    settings = node.settings()
    names = [
        "sysroot",
        "state_dir",
        "run_dir",
        "kubelet_dir",
        "cdi_root",
        "kubeconfig",
        "node_name",
    ]
    flags = (f"--{name.replace('_', '-')}={getattr(settings, name)}" for name in names)
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "bayplan.orm", "--cleanup", *flags
    )
    assert await process.wait() == 0
    assert (pod["main"].cpus, await published(node)) == (EVERY, {})
    assert [*node.state_dir.rglob("*"), *node.runtime.cdi_root.iterdir()] == []
