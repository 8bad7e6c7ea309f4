"""Kubelet's answer, with the neighbours' reports and the API server's pods merged in."""

import grpc
import pytest
from prometheus_client import REGISTRY

from bayplan.api.report.v1.claims_pb2 import ClaimedDevice, ClaimsReport, PreparedClaim
from bayplan.api.report.v1.devices_pb2 import Device, DevicesReport
from bayplan.api.report.v1.placements_pb2 import PluginResource
from bayplan.api.report.v1.report_pb2 import Report
from bayplan.api.report.v1.types_pb2 import DOOR_DEVICE_PLUGIN, DOOR_DRA, PodRef
from bayplan.common.kube.objects import (
    ClaimUse,
    Container,
    Metadata,
    Pod,
    PodClaim,
    PodSpec,
    PodStatus,
    Resources,
    within_budget,
)
from bayplan.common.kube.resources import Resource
from bayplan.common.reports.view import FRESH, NOT_DEPLOYED, STALE, ReportView
from bayplan.node.holdings.counting import units
from bayplan.node.holdings.from_reports import node_holdings
from bayplan.node.holdings.merge import Knowledge, MergedNode
from bayplan.node.holdings.report import holdings_report
from bayplan.podresources.requests import DeviceRequests
from bayplan.wire import podresources_v1_pb2 as v1
from testkit.fake_pod_resources import devices, listed_pod
from testkit.holdings import GIB, LIST, placement, placements
from testkit.waiting import eventually

DRIVER = "devices.bayplan.dev"
CLAIMS = ClaimsReport(
    driver=DRIVER,
    devices=[
        Device(
            resource="example.com/vf", id=id_, door=DOOR_DRA, healthy=True, pool="p", numa_node=1
        )
        for id_ in ("vf0", "vf1", "vf2")
    ],
    claims=[
        PreparedClaim(
            namespace="default",
            name="a-net-x1",
            pods=[PodRef(namespace="default", name="a", uid="uid")],
            devices=[
                ClaimedDevice(request=request, pool="p", device=id_, cdi_names=[f"k/c={id_}"])
                for request, id_ in (("front", "vf0"), ("back/fast", "vf1"))
            ],
        )
    ],
)


def api_pod(uid="uid", *, phase="Running", claims=()):
    return Pod(
        metadata=Metadata(namespace="default", name="a", uid=uid),
        spec=PodSpec(
            containers=(Container(name="main", resources=Resources(claims=claims)),),
            resource_claims=(PodClaim(name="net", resource_claim_template_name="net"),),
        ),
        status=PodStatus(
            phase=phase,
            resource_claim_statuses=(PodClaim(name="net", resource_claim_name="a-net-x1"),),
        ),
    )


def merged(listed, pod=None, **knowledge):
    known = Knowledge(pods={pod.key: pod} if pod else {}, **knowledge)
    return MergedNode(known, [listed])


def held(node):
    return [
        (container.name, list(container.cpus), [device.id for device in container.devices])
        for pod in holdings_report(node).pods
        for container in pod.containers
    ]


def by_node(quantities):
    return {each.node: each.resource_value for each in quantities}


async def test_the_orms_cpus_and_memory_appear_with_katalysts_fields(node):
    bandwidth = PluginResource(name="net", quantity=3, quantity_by_numa_node={1: 3})
    node.kubelet.allocate(listed_pod("a", devices("vendor.com/gpu", "gpu0")))
    await node.publish("orm", placements(placement("a", [5, 3, 4], plugin_resources=[bandwidth])))
    client = await node.start_podresources()

    (main,) = (await client.List(LIST)).pod_resources[0].containers
    assert main.devices[0].device_ids == ["gpu0"]
    assert main.cpu_ids == [3, 4, 5]
    assert [(m.memory_type, m.size, m.topology.nodes[0].ID) for m in main.memory] == [
        ("memory", GIB, 0)
    ]
    assert {r.resource_name: by_node(r.topology_aware_quantity_list) for r in main.resources} == {
        "cpu": {0: 1, 1: 2},
        "memory": {0: GIB},
        "net": {1: 3},
    }
    totals = await client.GetAllocatableResources(v1.AllocatableResourcesRequest())
    assert totals.cpu_ids == [2, 3, 4, 5, 6, 7]
    cpu, memory = totals.resources
    assert by_node(cpu.topology_aware_allocatable_quantity_list) == {0: 2, 1: 4}
    assert by_node(cpu.topology_aware_capacity_quantity_list) == {0: 4, 1: 4}
    assert memory.aggregated_allocatable_quantity == 14 * GIB
    assert memory.aggregated_capacity_quantity == 16 * GIB


async def test_a_neighbour_is_merged_when_it_comes_and_kept_when_it_goes_stale(node):
    node.kubelet.allocate(listed_pod("a"))
    node.kubelet.settle()
    client = await node.start_podresources(max_age=3600, poll_interval=3600)

    async def shows(freshness, cpus):
        holdings = await node.holdings()
        assert (holdings.sources["orm"], holdings.pods[0].containers[0].cpus) == (freshness, cpus)
        return (await client.List(LIST)).pod_resources[0].containers[0].cpu_ids == cpus

    assert await shows(NOT_DEPLOYED, [])
    await node.publish("orm", placements(placement("a", [2])))
    await eventually(lambda: shows(FRESH, [2]))
    await node.stop("orm")
    await eventually(lambda: shows(STALE, [2]))


def test_an_orm_that_observes_adds_nothing_and_kubelets_own_cpus_stand():
    planned = placement("a", [2])
    observed = merged(listed_pod("a"), placements=placements(planned, mode="observe"))
    assert held(observed) == [("main", [], [])]
    assert not observed.allocatable_cpus
    static = merged(listed_pod("a", cpu_ids=[7]), placements=placements(planned))
    assert held(static) == [("main", [7], [])]


def test_a_sidecar_that_kubelet_omits_is_added_and_an_init_container_is_not():
    planned = placement("a", [2])
    planned.containers.add(name="sidecar", cpus=[3])
    planned.containers.add(name="setup", cpus=[2], init=True)
    assert held(merged(listed_pod("a"), placements=placements(planned))) == [
        ("main", [2], []),
        ("sidecar", [3], []),
    ]


@pytest.mark.parametrize(
    ("pod", "orm_uid", "newcomers", "gpus", "expected"),
    [
        pytest.param(api_pod("new"), "old", [], [], [("main", [], [])], id="the old pod's CPUs"),
        pytest.param(api_pod("old", phase="Failed"), "old", [], ["g"], [], id="finished"),
        pytest.param(api_pod("old", phase="Failed"), "old", ["new"], [], [], id="another is new"),
        pytest.param(
            api_pod("old", phase="Failed"),
            "old",
            ["new"],
            ["g"],
            [("main", [], ["g"])],
            id="kubelet gave a namesake a device before our watch heard",
        ),
        pytest.param(
            api_pod("old", phase="Failed"),
            "new",
            ["new"],
            [],
            [("main", [2], [])],
            id="the ORM placed a namesake before our watch heard",
        ),
    ],
)
def test_pods_of_one_name_are_told_apart(pod, orm_uid, newcomers, gpus, expected):
    node = merged(
        listed_pod("a", *(devices("vendor.com/gpu", id_) for id_ in gpus)),
        pod,
        newcomers=frozenset(newcomers),
        placements=placements(placement("a", [2], uid=orm_uid)),
    )
    assert held(node) == expected


@pytest.mark.parametrize(
    ("pod", "expected"),
    [
        (api_pod(claims=(ClaimUse(name="net"),)), ["vf0", "vf1"]),
        (api_pod(claims=(ClaimUse(name="net", request="back"),)), ["vf1"]),
        (api_pod(), []),
        (None, ["vf0", "vf1"]),
    ],
)
def test_claims_that_kubelet_omits_go_to_the_containers_that_use_them(pod, expected):
    assert held(merged(listed_pod("a"), pod, claims=CLAIMS)) == [("main", [], expected)]


@pytest.mark.parametrize("described", [True, False], ids=["1.31 and later", "1.30"])
def test_claims_that_kubelet_lists_are_not_repeated(described):
    claim = v1.DynamicResource(claim_name="a-net-x1", claim_namespace="default")
    for id_ in ("vf0", "vf1"):
        names = {"driver_name": DRIVER, "pool_name": "p", "device_name": id_} if described else {}
        claim.claim_resources.add(cdi_devices=[v1.CDIDevice(name=f"k/c={id_}")], **names)
    claim.claim_resources.add(driver_name="gpu.vendor.com", pool_name="q", device_name="gpu0")
    pod = api_pod(claims=(ClaimUse(name="net"),))
    report = holdings_report(merged(listed_pod("a", dynamic_resources=[claim]), pod, claims=CLAIMS))
    assert sorted(
        (d.resource, d.id, d.numa_nodes) for d in report.pods[0].containers[0].devices
    ) == [
        ("example.com/vf", "vf0", [1]),
        ("example.com/vf", "vf1", [1]),
        ("gpu.vendor.com", "gpu0", []),
    ]


def listed_claim(driver, *names):
    claim = v1.DynamicResource(claim_name="a-net-x1", claim_namespace="default")
    for name in names:
        claim.claim_resources.add(driver_name=driver, pool_name="p", device_name=name)
    return claim


def test_what_kubelet_repeats_is_held_once():
    twice = listed_claim(DRIVER, "vf0", "vf1", "vf0", "vf1")
    pod = api_pod(claims=(ClaimUse("net", "front"), ClaimUse("net", "back")))
    node = merged(listed_pod("a", dynamic_resources=[twice, twice]), pod, claims=CLAIMS)
    assert held(node) == [("main", [], ["vf0", "vf1"])]


async def test_another_drivers_device_goes_to_the_container_that_names_its_request(kube):
    listed = listed_pod("a", dynamic_resources=[listed_claim("gpu.vendor.com", "g0", "g1")])
    pod, requests = api_pod(claims=(ClaimUse("net", "mine"),)), DeviceRequests(kube)
    wanted = {"other": "g0", "mine": "g1"}
    asks = [{"name": name, "exactly": {"deviceClassName": "gpu"}} for name in wanted]
    results = [
        {"request": name, "driver": "gpu.vendor.com", "pool": "p", "device": device}
        for name, device in wanted.items()
    ]

    def report():
        return holdings_report(merged(listed, pod, device_requests=requests.known))

    def shown():
        return [(d.id, d.container_unknown) for d in report().pods[0].containers[0].devices]

    await requests.update([listed], own_driver=DRIVER)
    assert shown() == [("g0", True), ("g1", True)]
    claims = Resource("resource.k8s.io", "v1", "resourceclaims")
    metadata = {"name": "a-net-x1", "namespace": "default"}
    claim = await kube.create(
        claims, {"metadata": metadata, "spec": {"devices": {"requests": asks}}}
    )
    claim["status"] = {"allocation": {"devices": {"results": results}}}
    await kube.replace(claims, claim, subresource="status")
    await requests.update([listed], own_driver=DRIVER)
    assert shown() == [("g1", False)]
    assert report().partly_known_resources == ["gpu.vendor.com"]


def test_claims_on_cpus_are_told_from_devices():
    def container(driver):
        listed = listed_pod("a", dynamic_resources=[listed_claim(driver, "numa0")])
        return holdings_report(merged(listed)).pods[0].containers[0]

    assert container("dra.cpu").cpu_driver == "dra.cpu"
    ours = container("cpus.bayplan.dev")
    assert (ours.cpu_driver, list(ours.devices)) == ("", [])


def test_a_held_device_that_the_driver_has_lost_is_not_healthy():
    unplugged = ClaimsReport(driver=DRIVER, devices=CLAIMS.devices[1:], claims=CLAIMS.claims)
    unplugged.claims[0].devices[0].resource = "example.com/vf"
    report = holdings_report(merged(listed_pod("a"), claims=unplugged))
    assert {d.id: d.healthy for d in report.devices} == {"vf0": False, "vf1": True, "vf2": True}


@pytest.mark.parametrize(
    ("pods", "container", "ids"),
    [([], "", ["vf0", "vf1"]), ([api_pod(claims=(ClaimUse("net", "back"),))], "main", ["vf1"])],
)
def test_holders_are_known_without_podresources(pods, container, ids):
    report = node_holdings({"dra-driver": ReportView(FRESH, Report(claims=CLAIMS))}, pods)
    ((only,),) = (pod.containers for pod in report.pods)
    assert (only.name, [device.id for device in only.devices]) == (container, ids)


def test_admin_access_holds_nothing():
    watching = ClaimsReport()
    watching.CopyFrom(CLAIMS)
    for device in watching.claims[0].devices:
        device.admin_access = True
    pod = api_pod(claims=(ClaimUse(name="net"),))
    for claims, holds in ((CLAIMS, True), (watching, False)):
        report = holdings_report(merged(listed_pod("a"), pod, claims=claims))
        assert any(unit.held for unit in units(report)) == holds


def test_no_pod_can_make_the_answer_too_large_for_a_default_client():
    bulky = {f"bayplan.dev/{n}": "é" * n for n in range(700)}
    kept = within_budget(bulky)
    assert "bayplan.dev/1" in kept
    entry = v1.PodResources(labels=kept, annotations=kept)
    assert v1.ListPodResourcesResponse(pod_resources=[entry] * 256).ByteSize() < 3.1 * 2**20


async def test_series_join_pods_to_hardware_and_count_what_is_left(node):
    serial = [
        Device(resource="example.com/tty", id=id_, door=DOOR_DEVICE_PLUGIN, healthy=id_ != "bad")
        for id_ in ("bad", "good")
    ]
    gpu0, gpu1, lost = (devices("vendor.com/gpu", id_, numa=1) for id_ in ("gpu0", "gpu1", "lost"))
    node.kubelet.totals.devices.extend([gpu0, gpu1, devices("example.com/tty", "good")])
    node.kubelet.allocate(listed_pod("a", gpu0, lost))
    await node.publish("device-plugin", DevicesReport(devices=serial))
    claims = ClaimsReport.FromString(CLAIMS.SerializeToString())
    next(each for each in claims.devices if each.id == "vf1").physical_id = "0000:03:10.1"
    await node.publish("dra-driver", claims)
    await node.publish("orm", placements(placement("a", [3, 4, 5])))
    await node.start_podresources()

    def series(name, **labels):
        return REGISTRY.get_sample_value(f"bayplan_{name}", labels)

    def counts(resource, numa_node):
        kinds = ("capacity", "free", "unhealthy")
        return [series(f"resource_{k}", resource=resource, numa_node=numa_node) for k in kinds]

    holder = {"namespace": "default", "pod": "a", "container": "main", "numa_node": "1"}
    assert series("container_device", **holder, resource="vendor.com/gpu", device="gpu0") == 1
    assert series("container_device", **holder, resource="example.com/vf", device="vf1") == 1
    names = {"device": "vf1", "id": "0000:03:10.1", "uuid": "", "pci_bus_id": ""}
    assert series("device_info", resource="example.com/vf", **names) == 1
    assert series("container_exclusive_cpus", **holder, cpus="4-5") == 2
    assert (
        series("container_pinned_memory_bytes", **holder | {"numa_node": "0"}, type="memory") == GIB
    )
    assert counts("vendor.com/gpu", "1") == [3, 1, 1]
    assert counts("example.com/tty", "") == [2, 1, 1]
    assert counts("example.com/vf", "1") == [3, 1, 0]
    assert counts("cpu", "0") == [2, 1, 0]
    assert series("podresources_source_up", source="orm") == 1

    node.kubelet.pods.clear()
    await eventually(lambda: counts("vendor.com/gpu", "1") == [2, 2, 0])
    assert series("container_device", **holder, resource="vendor.com/gpu", device="gpu0") is None


async def test_the_api_server_gives_labels_and_says_who_has_finished(node, api_server):
    metadata = {
        "name": node.name,
        "labels": {"katalyst.kubewharf.io/pod_role": "leader"},
        "annotations": {"katalyst.kubewharf.io/pod_type": "batch", "last-applied": "PASSWORD=x"},
    }
    metadata["annotations"]["bayplan.dev/bulky"] = "x" * 200_000
    spec = {"nodeName": node.name, "containers": [{"name": "main", "image": "none"}]}
    api_server.apply([{"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}])
    node.kubelet.allocate(listed_pod(node.name, devices("vendor.com/gpu", "gpu0")))
    client = await node.start_podresources(kubeconfig=api_server.kubeconfig_for("podresources"))

    async def listed():
        return (await client.List(LIST)).pod_resources

    async def labelled():
        return [pod for pod in await listed() if pod.labels]

    (pod,) = await eventually(labelled)
    assert (pod.pod_role, pod.pod_type) == ("leader", "batch")
    assert dict(pod.annotations) == {"katalyst.kubewharf.io/pod_type": "batch"}

    done = '{"status": {"phase": "Succeeded"}}'
    api_server.kubectl("patch", "pod", node.name, "--subresource=status", "-p", done)

    async def has_holders(wanted):
        return bool(await listed()) == bool((await node.holdings()).pods) == wanted

    await eventually(lambda: has_holders(False))
    with pytest.raises(grpc.aio.AioRpcError, match="not found"):
        await client.Get(v1.GetPodResourcesRequest(pod_namespace="default", pod_name=node.name))

    # Kubelet admits a pod of the same name, of which the watch has not heard.
    node.kubelet.pods.clear()
    node.kubelet.pods.append(listed_pod(node.name, devices("vendor.com/gpu", "gpu1")))
    node.kubelet.make_cgroup(sandbox=False)
    assert (await listed())[0].containers[0].devices[0].device_ids == ["gpu1"]


async def test_a_bulky_pod_type_is_left_out_like_any_other_annotation(node, api_server):
    annotations = {"katalyst.kubewharf.io/pod_type": "x" * 200_000, "bayplan.dev/small": "y"}
    metadata = {"name": node.name, "annotations": annotations}
    spec = {"nodeName": node.name, "containers": [{"name": "main", "image": "none"}]}
    api_server.call("POST", "/api/v1/namespaces/default/pods", {"metadata": metadata, "spec": spec})
    node.kubelet.allocate(listed_pod(node.name))
    client = await node.start_podresources(kubeconfig=api_server.kubeconfig_for("podresources"))

    async def annotated():
        return [pod for pod in (await client.List(LIST)).pod_resources if pod.annotations]

    (pod,) = await eventually(annotated)
    assert (len(pod.pod_type), dict(pod.annotations)) == (0, {"bayplan.dev/small": "y"})
