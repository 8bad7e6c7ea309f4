"""The NodeResourceTopology's figures, over tiny literal reports."""

import json

import msgspec
import pytest

from bayplan.api.report.v1.claims_pb2 import ClaimsReport
from bayplan.api.report.v1.devices_pb2 import Device, DevicesReport
from bayplan.api.report.v1.holdings_pb2 import HoldingsReport
from bayplan.api.report.v1.placements_pb2 import PlacementsReport
from bayplan.common.kube.objects import Key, Node, Pod
from bayplan.common.reports.view import FRESH, ReportView
from bayplan.hardware.topology_report import machine_message
from bayplan.informer import PodMeta
from bayplan.informer.topology import koordinator
from bayplan.informer.topology.gpus import model_and_driver
from bayplan.informer.topology.zones import FINGERPRINT_ANNOTATION, describe_topology, fingerprint
from testkit.informer import report
from testkit.machines import GI, uniform_machine

MACHINE = machine_message(uniform_machine(distance=lambda a, b: 10 if a == b else 21))


def pod(name, phase="Running", qos="Guaranteed", **metadata):
    metadata = {"namespace": "default", "name": name, "uid": name, **metadata}
    found = {"metadata": metadata, "status": {"phase": phase, "qosClass": qos}}
    return PodMeta(msgspec.convert(found, Pod), name, "")


def holder(name, *containers, **fields):
    return {"pod": {"namespace": "default", "name": name}, "containers": containers, **fields}


def orm(*pods, mode="all", machine=MACHINE, **fields):
    cpus = [cpu.id for cpu in machine.cpus[1:]]
    return PlacementsReport(machine=machine, mode=mode, allocatable_cpus=cpus, pods=pods, **fields)


def holdings(*pods, **fields):
    return HoldingsReport(machine=MACHINE, pods=pods, **fields)


def describe(*, pods=(), kubelet=None, annotations=None, **bodies):
    sent = [report("n", **{kind: body}) for kind, body in bodies.items()]
    node = msgspec.convert({"metadata": {"name": "n", "annotations": annotations or {}}}, Node)
    views = {each.service: ReportView(FRESH, each) for each in sent}
    return describe_topology(node, pods, views, kubelet)


def figures(topology, name):
    """Capacity, allocatable and available, by zone."""
    return {
        zone["name"]: tuple(int(each[k]) for k in ("capacity", "allocatable", "available"))
        for zone in topology["zones"]
        for each in zone["resources"]
        if each["name"] == name
    }


def annotation(topology, name):
    return json.loads(topology["metadata"]["annotations"][name])


@pytest.mark.parametrize(
    ("pods", "expected"),
    [
        ([], "pfp0v001ef46db3751d8e999"),
        ([("default", "a"), ("kube-system", "b")], "pfp0v001946bb722063b6bab"),
        ([("kube-system", "b"), ("default", "a")], "pfp0v001946bb722063b6bab"),
        ([(f"team-{n % 7}", f"pod-{n}" + "x" * n) for n in range(110)], "pfp0v0019ac4c57950b967b3"),
    ],
)
def test_the_fingerprint_is_the_one_that_the_podfingerprint_library_gives(pods, expected):
    assert fingerprint(Key(*each) for each in pods) == expected


@pytest.mark.parametrize(
    ("other", "in_kubelet", "placed", "may_match"),
    [
        pytest.param(pod("b"), True, True, True, id="running"),
        pytest.param(pod("b"), False, False, False, id="running, but not reported yet"),
        pytest.param(pod("b", "Pending"), False, False, False, id="only just bound"),
        pytest.param(pod("b", "Pending"), True, False, False, id="the ORM has yet to place it"),
        pytest.param(pod("b", "Pending"), True, True, True, id="refused, or in its init container"),
        pytest.param(pod("b", "Pending", "Burstable"), True, False, True, id="no image, no CPUs"),
        pytest.param(pod("b", "Succeeded"), False, False, True, id="finished"),
        pytest.param(pod("b", "Succeeded"), True, True, False, id="finished, not released yet"),
    ],
)
def test_the_fingerprint_matches_only_when_the_figures_are_complete(
    other, in_kubelet, placed, may_match
):
    topology = describe(
        pods=[pod("a"), other],
        holdings=holdings(holder("a"), *[holder("b")] * in_kubelet),
        placements=orm(*[holder("b")] * placed),
    )
    ours = topology["metadata"]["annotations"][FINGERPRINT_ANNOTATION]
    without, with_it = (fingerprint(Key("default", n) for n in names) for names in ("a", "ab"))
    phase = other.pod.status.phase
    assert (ours == (with_it if phase == "Running" else without)) == may_match
    assert phase != "Pending" or ours != with_it, "the pod may start before the next write"


def test_cpus_and_memory_are_counted_once_whoever_reports_them():
    def memory(size, *nodes):
        return [{"type": "memory", "bytes": size * GI, "numa_nodes": nodes}]

    first = {"cpus": [1, 2], "memory": memory(3, 0), "init": True}
    main = {"cpus": [1], "memory": memory(2, 0)}
    topology = describe(
        placements=orm(holder("a", first, main), allocatable_memory=memory(15, 0) + memory(16, 1)),
        holdings=holdings(
            holder("a", main), holder("b", {"cpus": [7], "memory": memory(14, 0, 1)})
        ),
    )
    assert figures(topology, "cpu") == {"node-0": (4, 3, 1), "node-1": (4, 4, 3)}
    assert figures(topology, "memory") == {
        "node-0": (16 * GI, 15 * GI, 0),
        "node-1": (16 * GI, 16 * GI, 14 * GI),
    }
    costs = topology["zones"][1]["costs"]
    assert costs == [{"name": "node-0", "value": 21}, {"name": "node-1", "value": 10}]


def test_claims_count_from_prepare_on_and_no_policy_of_the_orms_is_shown():
    offers = [
        {"numa_node": 0, "capacity": {"cpu": 3}, "claimed": {"cpu": 2}},
        {"numa_node": 1, "capacity": {"cpu": 4, "memory": GI}, "claimed": {"cpu": 1, "memory": GI}},
    ]
    placements = orm(
        holder("a", {"cpus": [1, 2]}),
        mode="claims",
        topology_policy="restricted",
        numa_offers=offers,
    )
    pods = [pod("a", qos="Burstable"), pod("no-claim", "Pending")]
    listed = holdings(holder("a"), holder("no-claim"))
    topology = describe(placements=placements, pods=pods, holdings=listed)
    assert figures(topology, "cpu") == {"node-0": (4, 3, 1), "node-1": (4, 4, 3)}
    assert figures(topology, "memory")["node-1"][2] == 0
    assert annotation(topology, koordinator.ALLOCATIONS)[0]["cpuset"] == "1-2"
    assert topology["topologyPolicies"] == ["None"]
    signature = topology["metadata"]["annotations"][FINGERPRINT_ANNOTATION]
    assert signature == fingerprint([Key("default", "a")])


def test_devices_are_available_when_healthy_and_free_behind_either_door():
    def device(resource, id_, healthy=True, numa_node=1, **fields):
        return Device(resource=resource, id=id_, healthy=healthy, numa_node=numa_node, **fields)

    nics = [device("a.com/nic", id_, healthy=id_ != "3") for id_ in "123"]
    gpus = [device("a.com/gpu", id_, numa_node=0, pool="n") for id_ in "12"]
    claimed = [
        {"resource": "a.com/gpu", "pool": "n", "device": id_, "admin_access": id_ == "2"}
        for id_ in "12"
    ]
    topology = describe(
        devices=DevicesReport(devices=[*nics, device("a.com/fuse", "1", numa_node=None)]),
        claims=ClaimsReport(devices=gpus, claims=[{"devices": claimed}]),
        holdings=holdings(
            holder("a", {"devices": [{"resource": "a.com/nic", "id": "1"}]}), devices=nics
        ),
    )
    assert figures(topology, "a.com/nic") == {"node-1": (3, 2, 1)}
    assert figures(topology, "a.com/gpu") == {"node-0": (2, 2, 1)}
    assert figures(topology, "a.com/fuse") == {}


def test_an_entry_that_stands_for_many_replicas_counts_them_once():
    def nic(id_, unlisted=0):
        fields = {"healthy": True, "numa_node": 1, "unlisted_ids": unlisted}
        return Device(resource="a.com/nic", id=id_, physical_id="nic", **fields)

    # The last replica has just been given out. Each report has heard only a part of that.
    holders = holder("a", {"devices": [{"resource": "a.com/nic", "id": "nic-99999"}]})
    for ours, theirs in [
        ([nic("nic-99999"), nic("nic-99998", 99_998)], [nic("nic-99999", 99_999)]),
        ([nic("nic-99999", 99_999)], [nic("nic-99999"), nic("nic-99998", 99_998)]),
    ]:
        topology = describe(
            devices=DevicesReport(devices=ours), holdings=holdings(holders, devices=theirs)
        )
        assert figures(topology, "a.com/nic") == {"node-1": (100_000, 100_000, 99_999)}


def test_huge_pages_are_not_also_offered_as_memory():
    machine = machine_message(uniform_machine(nodes=1))
    machine.numa_nodes[0].memory_capacity["hugepages-1Gi"] = 4 * GI
    topology = describe(holdings=HoldingsReport(machine=machine))
    assert figures(topology, "memory") == {"node-0": (16 * GI, 12 * GI, 12 * GI)}
    assert figures(topology, "hugepages-1Gi") == {"node-0": (4 * GI,) * 3}


def test_sparse_node_ids_are_kept_except_the_one_that_crashes_the_scheduler():
    machine = machine_message(uniform_machine(nodes=[0, 33, 64, 72]))
    zones = describe(placements=orm(machine=machine))["zones"]
    assert [zone["name"] for zone in zones] == ["node-0", "node-33", "node-72"]


@pytest.mark.parametrize(
    ("mode", "policy", "expected"),
    [
        ("all", "single-numa-node", "SingleNUMANodeContainerLevel"),
        ("all", "numeric", "RestrictedContainerLevel"),
        ("all", "none", "BestEffortPodLevel"),
        ("observe", "single-numa-node", "BestEffortPodLevel"),
    ],
)
def test_the_policy_is_that_of_whoever_can_refuse_a_pod(mode, policy, expected):
    kubelet = {"topologyManagerPolicy": "best-effort", "topologyManagerScope": "pod"}
    topology = describe(placements=orm(mode=mode, topology_policy=policy), kubelet=kubelet)
    assert topology["topologyPolicies"] == [expected]


def test_koordinators_pools_leave_out_what_is_held_pinned_or_reserved():
    def pinned(name, qos, cpuset):
        labels = {"koordinator.sh/qosClass": qos}
        return pod(name, labels=labels, annotations={koordinator.RESOURCE_STATUS: cpuset})

    topology = describe(
        holdings=holdings(holder("a", {"cpus": [1]})),
        pods=[
            pod("a"),
            pinned("b", "LSR", '{"cpuset": "2"}'),
            pinned("c", "LSE", '{"cpuset": "4"}'),
            pinned("d", "LSE", '{"cpuset": "0-99999999999"}'),
        ],
        annotations={
            koordinator.RESERVATION: '{"reservedCPUs": "7"}',
            koordinator.SYSTEM_QOS: '{"cpuset": "6"}',
        },
        kubelet={"cpuManagerPolicy": "static", "kubeReserved": {"cpu": "1100m"}},
    )
    pools = [annotation(topology, n) for n in (koordinator.SHARED_POOLS, koordinator.BE_POOLS)]
    assert [[each["cpuset"] for each in pool] for pool in pools] == [["0,3", "5"], ["0,2-3", "5"]]
    assert [each["name"] for each in annotation(topology, koordinator.ALLOCATIONS)] == ["a"]
    manager = annotation(topology, koordinator.CPU_MANAGER)
    assert manager == {"policy": "static", "reservedCPUs": "0-1"}


def test_mixed_gpu_models_get_no_labels():
    gpus = [Device(attributes={"model": f"NVIDIA {m}", "driverVersion": "1"}) for m in ("A 1", "B")]
    assert (model_and_driver(gpus[:1]), model_and_driver(gpus)) == (("A-1", "1"), ("", ""))
