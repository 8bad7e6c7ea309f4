"""Every write asks the API server for strict validation."""

import json

import pytest
from prometheus_client import REGISTRY

from bayplan.api.report.v1.devices_pb2 import DevicesReport
from bayplan.api.report.v1.placements_pb2 import PlacementsReport
from bayplan.common.kube.client import Json, KubeClient
from bayplan.common.kube.resources import NODES
from bayplan.hardware.topology_report import machine_message
from bayplan.informer import Config, RegisterType, StatesInformer, open_cluster
from bayplan.informer.objects import DEVICES, NODE_METRICS, NODE_SLOS, TOPOLOGIES
from bayplan.informer.plugin import Tenure
from bayplan.informer.plugins import reports
from bayplan.informer.redis_client import connect_redis
from bayplan.informer.report_store import report_channel, report_key, store_report
from bayplan.informer.store import history_key
from bayplan.informer.topology.ownership import OVERWRITTEN_ANNOTATION, other_writers
from bayplan.informer.usage.history import decode_history
from testkit import redis_setups
from testkit.informer import COMPONENTS, add_pod, install_crds, report
from testkit.kubelet_api import usage
from testkit.machines import uniform_machine
from testkit.waiting import eventually

KINDS = {NODE_SLOS: "NodeSLO", NODE_METRICS: "NodeMetric"}


@pytest.fixture(scope="module")
def crds(request):
    """Upstream's, where the test data is at hand; else the shipped stand-ins."""
    try:
        files = (request.getfixturevalue("shared_data") / "crds").glob("*.yaml")
    except pytest.skip.Exception:
        files = [COMPONENTS / "crds/definitions.yaml"]
    return "\n---\n".join(file.read_text() for file in files)


@pytest.fixture(scope="module", autouse=True)
def _installed(api_server, crds):
    install_crds(api_server, crds)


def create(kube, resource, node, spec):
    head = {"apiVersion": resource.api_version, "kind": KINDS[resource]}
    return kube.create(resource, {**head, "metadata": {"name": node}, "spec": spec})


def written(kube, resource, node, condition=lambda found: True):
    async def check():
        found = await kube.find(resource, node, Json)
        assert found
        assert condition(found), found
        return found

    return eventually(check)


def writes(resource):
    labels = {"resource": resource.plural}
    return REGISTRY.get_sample_value("bayplan_informer_writes_total", labels) or 0


def placements(node, counter=1, cpus=()):
    pod = {"pod": {"namespace": "default", "name": "web"}, "admitted": True}
    body = PlacementsReport(
        machine=machine_message(uniform_machine(nodes=2, cores=4)),
        mode="all",
        topology_policy="single-numa-node",
        topology_scope="pod",
        allocatable_cpus=range(1, 8),
        pods=[{**pod, "containers": [{"cpus": cpus}]}] if cpus else [],
    )
    return report(node, counter, placements=body)


def devices(node, counter, *minors):
    facts = {"type": "gpu", "model": "NVIDIA H100 PCIe", "driverVersion": "550.54.15"}
    facts |= {"memoryBytes": "1024", "pciBusID": "0000:3b:00.0", "pcieRoot": "pci0000:3a"}
    gpus = [
        {
            "resource": "example.com/gpu",
            "id": f"gpu-{minor}-{replica}",
            "healthy": True,
            "numa_node": 1,
            "attributes": {**facts, "uuid": f"GPU-{minor}", "minor": str(minor)},
        }
        for minor in minors
        for replica in range(2)
    ]
    return report(node, counter, devices=DevicesReport(devices=gpus))


def available(topology, name):
    return [
        next((each["available"] for each in zone["resources"] if each["name"] == name), None)
        for zone in topology["zones"]
    ]


async def test_an_expired_report_takes_its_figures_with_it_and_leaves_other_writers(
    library, kube, node, redis_url, redis, monkeypatch
):
    monkeypatch.setattr(reports, "REFILL_SECONDS", 0)
    await store_report(redis, placements(node))
    async with library(node, redis_url=redis_url):
        found = await written(kube, TOPOLOGIES, node)
        theirs = {"name": "rack", "type": "Rack"}
        await kube.patch(TOPOLOGIES, node, {"zones": [*found["zones"], theirs]})
        await redis.delete(report_key(node, "orm"))
        await redis.publish(report_channel(node), "orm")
        bare = await written(kube, TOPOLOGIES, node, lambda found: found["zones"] == [theirs])
        assert (bare["topologyPolicies"], bare.get("attributes", [])) == (["None"], [])
        assert not any("koordinator" in name for name in bare["metadata"]["annotations"])

        await store_report(redis, placements(node, 2))
        await written(kube, TOPOLOGIES, node, lambda now: now["zones"] == [*found["zones"], theirs])


async def test_the_topology_follows_the_reports_and_is_written_only_on_change(
    library, kube, node, kubelet, redis_url, redis
):
    allocations, told = "node.koordinator.sh/pod-cpu-allocs", []
    await add_pod(kube, node, "web")
    await store_report(redis, placements(node, 1, cpus=[4, 5]))
    async with library(node, redis_url=redis_url) as informer:
        informer.register_callback(
            RegisterType.NODE_TOPOLOGY, "a", "", lambda *c: told.append(c[1])
        )
        first = await written(kube, TOPOLOGIES, node)
        assert available(first, "cpu") == ["3", "2"]
        assert first["topologyPolicies"] == ["SingleNUMANodePodLevel"]
        assert first["metadata"]["ownerReferences"][0]["uid"] == informer.get_node().metadata.uid
        assert json.loads(first["metadata"]["annotations"][allocations])[0]["cpuset"] == "4-5"
        await store_report(redis, placements(node, 2))
        second = await written(kube, TOPOLOGIES, node, lambda t: available(t, "cpu") == ["3", "4"])
        assert allocations not in second["metadata"]["annotations"]
        assert told[-1]["zones"] == second["zones"] == informer.get_node_topo()["zones"]
        await written(kube, TOPOLOGIES, node, lambda t: "cpu-manager-policy" in str(t))
    before = writes(TOPOLOGIES)
    async with library(node, redis_url=redis_url) as informer:
        await store_report(redis, placements(node, 3))
        await kube.patch(NODES, node, {"metadata": {"labels": {"zone": "b"}}})
        polls = kubelet.requests["/pods"]
        await eventually(lambda: informer.get_node_topo() and kubelet.requests["/pods"] > polls + 6)
        assert writes(TOPOLOGIES) == before
        await kube.delete(TOPOLOGIES, node)
        await written(kube, TOPOLOGIES, node)


async def test_other_writers_keep_their_part_of_the_topology(library, kube, node, redis_url, redis):
    await store_report(redis, placements(node))
    await store_report(redis, devices(node, 1, 0))
    theirs = {"name": "batch-cpu", "capacity": "8", "allocatable": "7", "available": "6"}
    note = {"name": "note", "value": "theirs"}
    async with library(node, redis_url=redis_url):
        await written(kube, TOPOLOGIES, node, lambda t: "cpu-manager-policy" in str(t))
        edits = [
            {"op": "add", "path": "/metadata/annotations/note", "value": "theirs"},
            {"op": "add", "path": "/attributes/-", "value": note},
            {"op": "add", "path": "/zones/1/attributes", "value": [note]},
            {"op": "add", "path": "/zones/1/resources/-", "value": theirs},
            {"op": "add", "path": "/zones/-", "value": {"name": "rack", "type": "Rack"}},
        ]
        edited = await kube.patch(TOPOLOGIES, node, edits, kind="json")
        assert "example.com/gpu" in str(edited["zones"])
        await store_report(redis, devices(node, 2))
        after = await written(kube, TOPOLOGIES, node, lambda t: "example.com/gpu" not in str(t))
    assert other_writers(edited) == other_writers(after) == []
    _, zone, rack = after["zones"]
    assert (zone["resources"][0], zone["attributes"], rack["name"]) == (theirs, [note], "rack")
    assert (after["attributes"][-1], after["metadata"]["annotations"]["note"]) == (note, "theirs")


async def test_gpus_come_and_go_beside_other_writers_devices(library, kube, node, redis_url, redis):
    await store_report(redis, devices(node, 1, 1, 0))
    async with library(node, redis_url=redis_url):
        found = await written(kube, DEVICES, node)
        labels, (first, second) = found["metadata"]["labels"], found["spec"]["devices"]
        assert labels["node.koordinator.sh/gpu-model"] == "H100-PCIe"
        assert labels["node.koordinator.sh/gpu-driver-version"] == "550.54.15"
        assert second["id"] == "GPU-1"
        assert first == {
            "type": "gpu",
            "id": "GPU-0",
            "minor": 0,
            "health": True,
            "resources": {
                "koordinator.sh/gpu-core": "100",
                "koordinator.sh/gpu-memory": "1024",
                "koordinator.sh/gpu-memory-ratio": "100",
            },
            "topology": {
                "socketID": -1,
                "nodeID": 1,
                "pcieID": "pci0000:3a",
                "busID": "0000:3b:00.0",
            },
        }
        rdma = {"type": "rdma", "id": "mlx0", "health": True}
        edits = [
            {"op": "add", "path": "/metadata/labels/note", "value": "theirs"},
            {"op": "add", "path": "/spec/devices/-", "value": rdma},
        ]
        await kube.patch(DEVICES, node, edits, kind="json")
        await store_report(redis, devices(node, 2))
        after = await written(kube, DEVICES, node, lambda d: d["spec"]["devices"] == [rdma])
    assert after["metadata"]["labels"].keys() == {"note", "app.kubernetes.io/managed-by"}


async def test_a_gpu_without_a_minor_is_never_listed(library, kube, node, redis_url, redis):
    reported = devices(node, 1, 0, 1)
    for device in reported.devices.devices[2:]:
        del device.attributes["minor"]
    earlier = {"type": "gpu", "id": "GPU-1", "health": True}
    metadata = {"name": node, "annotations": {"bayplan.dev/written": "GPU-1"}}
    head = {"apiVersion": DEVICES.api_version, "kind": "Device", "metadata": metadata}
    await kube.create(DEVICES, head | {"spec": {"devices": [earlier]}})
    await store_report(redis, reported)
    async with library(node, redis_url=redis_url):
        found = await written(kube, DEVICES, node, lambda d: "GPU-0" in str(d["spec"]))
    assert [(each["id"], each["minor"]) for each in found["spec"]["devices"]] == [("GPU-0", 0)]


async def test_a_gpu_that_koordlet_lists_stays_as_it_wrote_it(
    library, kube, node, redis_url, redis
):
    model = {"node.koordinator.sh/gpu-model": "theirs"}
    theirs = [
        {"type": "gpu", "id": "GPU-0", "minor": 0, "health": False},
        {"type": "gpu", "id": "other-name", "minor": 1, "health": True},
    ]
    await store_report(redis, devices(node, 1, 0, 1))
    async with library(node, redis_url=redis_url):
        await written(kube, DEVICES, node)
        await kube.patch(
            DEVICES, node, {"metadata": {"labels": model}, "spec": {"devices": theirs}}
        )
        await store_report(redis, devices(node, 2, 0, 1, 2))
        found = await written(kube, DEVICES, node, lambda d: "GPU-2" in str(d["spec"]))
    assert found["spec"]["devices"][1:] == theirs
    assert model.items() <= found["metadata"]["labels"].items()


async def test_a_second_writer_of_the_figures_is_remembered(library, kube, node, redis_url, redis):
    await store_report(redis, placements(node))
    async with (
        library(node, redis_url=redis_url),
        KubeClient(kube.credentials, field_manager="nfd-topology-updater") as nfd,
    ):
        assert other_writers(await written(kube, TOPOLOGIES, node)) == []
        edit = {"op": "replace", "path": "/zones/0/resources/0/available", "value": "0"}
        overwritten = await nfd.patch(TOPOLOGIES, node, [edit], kind="json")
        mended = await written(kube, TOPOLOGIES, node, lambda t: available(t, "cpu") == ["3", "4"])
    assert other_writers(overwritten) == other_writers(mended) == ["nfd-topology-updater"]
    mended["metadata"]["annotations"][OVERWRITTEN_ANNOTATION] = "nfd 2020-01-01T00:00:00Z"
    assert other_writers(mended) == []


async def test_an_absent_crd_turns_its_plugin_off_until_it_is_installed(
    library, api_server, crds, kube, node, redis_url, redis
):
    await store_report(redis, placements(node))
    await store_report(redis, devices(node, 1, 0))
    api_server.kubectl("delete", "crd", f"{DEVICES.plural}.{DEVICES.group}")
    async with library(node, redis_url=redis_url):
        await written(kube, TOPOLOGIES, node)
        api_server.apply(crds)
        await written(kube, DEVICES, node)


async def test_a_replica_without_its_lease_writes_nothing(
    informers, kube, node, kubelet, redis_url, redis
):
    await store_report(redis, placements(node))
    await store_report(redis, devices(node, 1, 0))
    await create(kube, NODE_METRICS, node, {})
    config = Config(kubelet_stats_interval=0.03)
    async with (
        open_cluster(config, kubeconfig=informers.kubeconfig, redis_url=redis_url) as cluster,
        StatesInformer(cluster, node, tenure=Tenure(held=lambda: False)) as informer,
    ):
        await eventually(
            lambda: informer.get_node_topo() and kubelet.requests["/stats/summary"] > 9
        )
    assert [await kube.find(each, node, Json) for each in (TOPOLOGIES, DEVICES)] == [None, None]
    assert "status" not in await kube.get(NODE_METRICS, node, Json)
    assert not await redis.exists(history_key(node))


async def test_a_node_slo_is_merged_delivered_and_forgotten(library, kube, node):
    told, applications = [], [{"name": "nginx"}]
    async with library(node) as informer:
        informer.register_callback(RegisterType.NODE_SLO_SPEC, "a", "", lambda *c: told.append(c))
        spec = {"cpuBurstStrategy": {"policy": "auto"}, "hostApplications": applications}
        await create(kube, NODE_SLOS, node, spec)
        ((_, merged, target),) = await eventually(lambda: told)
        assert merged == informer.get_node_slo()
        assert merged["cpuBurstStrategy"]["policy"] == "auto"
        assert merged["cpuBurstStrategy"]["cpuBurstPercent"] == 1000
        assert target.host_applications == applications
        await kube.delete(NODE_SLOS, node)
        await eventually(lambda: informer.get_node_slo() is None)


async def test_usage_is_reported_only_into_a_node_metric_that_exists(library, kube, node, kubelet):
    pod = await add_pod(kube, node, "web", labels={"koordinator.sh/qosClass": "LS"})
    kubelet.node_usage = usage(1500, 4000)
    kubelet.pod_usage = {pod["metadata"]["uid"]: usage(400, 1000), "stranger": usage(1, 1)}
    async with library(node):
        await eventually(lambda: kubelet.requests["/pods"] > 2)
        assert not kubelet.requests["/stats/summary"]
        await create(kube, NODE_METRICS, node, {})
        status = (await written(kube, NODE_METRICS, node, lambda m: "status" in m))["status"]
        assert status["nodeMetric"]["nodeUsage"]["resources"] == {"cpu": "1500m", "memory": "4000"}
        assert status["nodeMetric"]["systemUsage"]["resources"] == {
            "cpu": "1100m",
            "memory": "3000",
        }
        assert status["podsMetric"] == [
            {
                "namespace": "default",
                "name": "web",
                "podUsage": {"resources": {"cpu": "400m", "memory": "1000"}},
                "priority": "koord-prod",
                "qos": "LS",
            }
        ]
        theirs = {"prodPeakMetric": {"resource": {"resources": {"cpu": "1"}}}}
        await kube.patch(NODE_METRICS, node, {"status": theirs}, subresource="status")
        policy = {
            "nodeMemoryCollectPolicy": "usageWithPageCache",
            "nodeAggregatePolicy": {"durations": ["1ns", "1h"]},
        }
        await kube.patch(NODE_METRICS, node, {"spec": {"metricCollectPolicy": policy}})
        status = (await written(kube, NODE_METRICS, node, lambda m: "1h" in str(m["status"])))[
            "status"
        ]
        assert status["nodeMetric"]["aggregatedNodeUsages"][1]["usage"]["p50"] == {}
        assert int(status["nodeMetric"]["nodeUsage"]["resources"]["memory"]) > 4000
        assert status["prodPeakMetric"] == theirs["prodPeakMetric"]
        before, samples = writes(NODE_METRICS), kubelet.requests["/stats/summary"]
        await eventually(lambda: kubelet.requests["/stats/summary"] > samples + 3)
        assert writes(NODE_METRICS) <= before + 1, "the next report is not due for a minute"


@pytest.fixture(params=["standalone", "cluster"])
async def shared_redis(request):
    with getattr(redis_setups, request.param)() as setup:
        async with connect_redis(setup.url) as client:
            yield setup.url, client


async def test_usage_history_survives_a_move(informers, kube, node, kubelet, shared_redis):
    redis_url, redis = shared_redis
    await create(kube, NODE_METRICS, node, {})
    flags = f"--redis-url={redis_url}", "--kubelet-stats-interval=20ms"
    kubelet.node_usage = usage(7000, 1)
    async with informers.in_process(*flags):
        stored = decode_history(await eventually(lambda: redis.get(history_key(node))))
    assert 0 < await redis.ttl(history_key(node)) <= 24 * 3600
    kubelet.node_usage = usage(0, 1)
    await kube.patch(NODE_METRICS, node, {"status": None}, subresource="status")
    async with informers.in_process(*flags):
        found = await written(kube, NODE_METRICS, node, lambda m: m.get("status"))
    mean = int(found["status"]["nodeMetric"]["nodeUsage"]["resources"]["cpu"].removesuffix("m"))
    assert 7000 * len(stored.samples) // (len(stored.samples) + 1) <= mean < 7000
