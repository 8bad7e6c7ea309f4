"""Pods tried on live nodes, which are given here as literal reports."""

import pytest

from bayplan.api.informer.v1.informer_pb2 import NodeState
from bayplan.api.report.v1.holdings_pb2 import HoldingsReport
from bayplan.api.report.v1.placements_pb2 import PlacementsReport
from bayplan.api.report.v1.types_pb2 import DOOR_DEVICE_PLUGIN
from bayplan.cli.explain.dra_objects import DeviceClass, DraObjects, PublishedDevice
from bayplan.cli.nodes.reports import NodeReports
from bayplan.cli.plan.cluster import ClusterFacts
from bayplan.cli.plan.fit import fit_on, plan_on_cluster
from bayplan.cli.workloads.manifests import manifests_of
from bayplan.cli.workloads.objects import objects_in
from bayplan.cli.workloads.values import from_json
from bayplan.common.kube.objects import Key
from bayplan.common.reports.view import FRESH, ReportView
from bayplan.hardware.topology_report import machine_message
from testkit.informer import report
from testkit.machines import uniform_machine
from testkit.workloads import claim_template, claiming, pod, replicated, request

NIC, CPUS = "example.com/nic", "cpus.bayplan.dev"
HOLDER = {"namespace": "default", "name": "holder"}


def node(name="a", *, mode="all", held=(), nic_held=False, state=None, **orm):
    """Two NUMA nodes of four CPUs, with CPU 0 reserved and one NIC on node 1."""
    nic = {"resource": NIC, "id": "eth0", "door": DOOR_DEVICE_PLUGIN}
    container = {"name": "main", "cpus": held}
    placements = PlacementsReport(
        machine=machine_message(uniform_machine()),
        mode=mode,
        topology_policy="single-numa-node",
        reserved_cpus=[0],
        pods=[{"pod": HOLDER, "admitted": True, "containers": [container]}],
        **orm,
    )
    holdings = HoldingsReport(
        devices=[nic | {"healthy": True, "numa_node": 1}],
        pods=[{"pod": HOLDER, "containers": [container | {"devices": [nic] * nic_held}]}],
    )
    requests = {"cpu": str(len(held)), NIC: str(int(nic_held))}
    fields = {
        "ready": True,
        "allocatable": {"cpu": "8", "memory": "32Gi", "pods": "110", NIC: "1"},
        "pods": [HOLDER | {"containers": [{"requests": requests}]}],
    }
    sent = report(name, placements=placements), report(name, holdings=holdings)
    views = {each.service: ReportView(FRESH, each) for each in sent}
    return NodeReports(name, views, NodeState(name=name, **fields | (state or {})))


def manifests(*objects):
    return manifests_of(objects_in([from_json(each, "test") for each in objects]), "test", print)


def facts(spec=None, **dra):
    return ClusterFacts(dra=DraObjects(**dra), node_specs={"a": spec or {}})


def lacking(*objects, on=None, known=None):
    last = list(plan_on_cluster(manifests(*objects), [on or node()], known or facts()))[-1]
    return last.fits["a"].lacking


def test_each_node_says_yes_or_what_it_lacks_and_replicas_use_it_up():
    nodes = [node("a"), node("b", held=[4, 5]), node("c", nic_held=True), node("d")]
    found = list(plan_on_cluster(manifests(replicated(3, pod("p", 3, {NIC: 1}))), nodes, facts()))
    assert [each.node for each in found] == ["a", "d", ""]
    assert found[0].planned.decision.containers[0].cpus == (4, 5, 6)
    assert [fit.ok for fit in found[0].fits.values()] == [True, False, False, True]
    assert "node 1 has 2; its example.com/nic is on node 1" in found[0].fits["b"].lacking
    assert found[0].fits["c"].lacking == found[2].fits["a"].lacking
    assert found[0].fits["c"].lacking == f"needs 1 of {NIC}; it has 0 free"


def test_a_pod_is_not_in_its_own_way():
    busy, (manifest,) = node(held=[4, 5], nic_held=True), manifests(pod("holder", 4, {NIC: 1}))
    assert not fit_on(busy, facts(), manifest).ok
    assert fit_on(busy, facts(), manifest, Key("default", "holder")).ok


def test_the_nodes_own_mode_and_memory_decide():
    assert "needs 6 CPUs" in lacking(pod(cpu=6))
    assert lacking(pod(cpu=6), on=node(mode="annotated")) == ""
    blocks = [{"type": "memory", "bytes": 1 << 29, "numa_nodes": [n]} for n in (0, 1)]
    assert "node 0 has 512Mi free" in lacking(pod(), on=node(allocatable_memory=blocks))


def test_siblings_overhead_and_pod_level_resources_count():
    runtime = {"kind": "RuntimeClass", "metadata": {"name": "vm"}}
    runtime["overhead"] = {"podFixed": {"cpu": "7500m"}}
    assert lacking(runtime, pod(runtimeClassName="vm")) == "needs 8500m of cpu; it has 8 free"
    assert lacking(pod(resources={"requests": {"cpu": 9}})) == "needs 9 of cpu; it has 8 free"
    bare = pod(containers=[{"name": "main"}], resources={"limits": {"memory": "33Gi"}})
    assert lacking(bare) == "needs 33Gi of memory; it has 32Gi free"
    assert lacking(pod(limits={"hugepages-1Gi": "1Gi"})) == "it has no hugepages-1Gi"


def affinity(operator, *values):
    term = {"matchExpressions": [{"key": "rack", "operator": operator, "values": values}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    return {"affinity": {"nodeAffinity": required}}


TAINTED = {"taints": [{"key": "gpu", "value": "true", "effect": "NoSchedule"}]}


@pytest.mark.parametrize(
    ("spec", "node_spec", "expected"),
    [
        ({"nodeSelector": {"rack": "7"}}, {}, ""),
        ({"nodeSelector": {"rack": "8"}}, {}, "it lacks the label rack=8"),
        ({"nodeName": "b"}, {}, "the pod's nodeName is b"),
        (affinity("Gt", "6"), {}, ""),
        (affinity("NotIn", "7"), {}, "it does not match the pod's node affinity"),
        ({}, {"unschedulable": True}, "it is cordoned"),
        ({}, TAINTED, "the pod does not tolerate its taint gpu:NoSchedule"),
        ({"tolerations": [{"key": "gpu", "value": "true"}]}, TAINTED, ""),
        ({"tolerations": [{"operator": "Exists"}]}, TAINTED, ""),
    ],
)
def test_labels_and_taints_count(spec, node_spec, expected):
    labelled = node(state={"labels": {"rack": "7"}})
    assert lacking(pod(**spec), on=labelled, known=facts(node_spec)) == expected


def test_a_node_that_is_not_ready_takes_nothing():
    assert lacking(pod(), on=node(state={"ready": False})) == "it is NotReady"


def test_claims_on_cpus_count_what_is_claimed_and_need_the_mode():
    offers = [
        {"numa_node": 0, "capacity": {"cpu": 3}, "claimed": {"cpu": 1}},
        {"numa_node": 1, "capacity": {"cpu": 4}},
    ]
    known = facts(classes={CPUS: DeviceClass(name=CPUS)}, devices=())
    objects = (
        claim_template("t", request("cpus", CPUS, cpu=3)),
        replicated(2, claiming("p", "t", 3)),
    )
    assert lacking(*objects, on=node(mode="claims", numa_offers=offers), known=known) == (
        "needs 3 CPUs; NUMA node 0 has 2 free; needs 3 CPUs; NUMA node 1 has 1 free"
    )
    assert lacking(*objects, known=known) == "it offers no CPUs to claims: its mode is all"
    assert lacking(claiming("p", "t")) == "t is neither in the files nor in the cluster"


def test_another_drivers_devices_are_counted_from_its_slices():
    gpu = PublishedDevice(
        driver="gpu.test", pool="a", name="0", node="a", attributes={"gpu.test": {"model": "small"}}
    )
    selector = 'device.driver == "gpu.test"'
    classes = {
        "gpu": DeviceClass(name="gpu", selectors=[selector], extended_resource="test.io/gpu")
    }
    known = facts(classes=classes, devices=[gpu])
    template = claim_template("t", request("gpu", "gpu"))
    assert lacking(template, claiming("p", "t"), known=known) == ""
    second = lacking(template, claiming("p", "t"), pod("q", 1, {"test.io/gpu": 1}), known=known)
    assert second == "needs 1 of class gpu; the machine has 0 free"
    large = {"cel": {"expression": 'device.attributes["gpu.test"].model == "large"'}}
    template["spec"]["spec"]["devices"]["requests"][0]["exactly"]["selectors"] = [large]
    assert "0 of its free devices match" in lacking(template, claiming("p", "t"), known=known)
    typo = claim_template("t", request("gpu", "gup"))
    assert lacking(typo, claiming("p", "t"), known=known) == "DeviceClass gup does not exist"
