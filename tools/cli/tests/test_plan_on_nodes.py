"""Pods tried on live nodes, which are given here as literal reports."""

import pytest

from bayplan.api.informer.v1.informer_pb2 import NodeState
from bayplan.api.report.v1.holdings_pb2 import HoldingsReport
from bayplan.api.report.v1.placements_pb2 import PlacementsReport
from bayplan.api.report.v1.types_pb2 import DOOR_DEVICE_PLUGIN
from bayplan.cli.nodes.reports import NodeReports
from bayplan.cli.plan.cluster import on_cluster
from bayplan.cli.workloads.manifests import manifests_of
from bayplan.cli.workloads.objects import objects_in
from bayplan.cli.workloads.values import from_json
from bayplan.common.reports.view import FRESH, ReportView
from bayplan.dra.classes import DeviceClass
from bayplan.hardware.topology_report import machine_message
from testkit.informer import report
from testkit.live_clusters import CPU_CLASS, cpu_slice, holding, live, slice_of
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
        "has_synced": True,
        "allocatable": {"cpu": "8", "memory": "32Gi", "pods": "110", NIC: "1"},
        "pods": [HOLDER | {"containers": [{"requests": requests}]}],
    }
    sent = report(name, placements=placements), report(name, holdings=holdings)
    views = {each.service: ReportView(FRESH, each) for each in sent}
    return NodeReports(name, views, NodeState(name=name, **fields | (state or {})))


def manifests(*objects):
    return manifests_of(objects_in([from_json(each, "test") for each in objects]), "test", print)


def lacking(*objects, on=None, classes=(), **known):
    last = list(on_cluster(live([on or node()], *classes, **known), manifests(*objects)))[-1]
    assert last.outcomes["a"].fits is not None
    return last.outcomes["a"].lacking


def test_each_node_says_yes_or_what_it_lacks_and_replicas_use_it_up():
    nodes = [node("a"), node("b", held=[4, 5]), node("c", nic_held=True), node("d")]
    found = list(on_cluster(live(nodes), manifests(replicated(3, pod("p", 3, {NIC: 1})))))
    assert [each.node for each in found] == ["a", "d", ""]
    assert found[0].decision.containers[0].cpus == (4, 5, 6)
    assert [each.fits for each in found[0].outcomes.values()] == [True, False, False, True]
    assert "node 1 has 2; its example.com/nic is on node 1" in found[0].outcomes["b"].lacking
    assert found[0].outcomes["c"].lacking == found[2].outcomes["a"].lacking
    assert found[0].outcomes["c"].lacking == f"needs 1 of {NIC}; it has 0 free"


def test_a_pod_is_not_in_its_own_way():
    busy, (manifest,) = node(held=[4, 5], nic_held=True), manifests(pod("holder", 4, {NIC: 1}))
    assert live([busy]).try_everywhere(manifest.new_pod)["a"].fits is False
    assert live([busy], without="default/holder").try_everywhere(manifest.new_pod)["a"].fits


def test_the_nodes_own_mode_and_memory_decide():
    assert "needs 6 CPUs" in lacking(pod(cpu=6))
    assert lacking(pod(cpu=6), on=node(mode="annotated")) == ""
    blocks = [{"type": "memory", "bytes": 1 << 29, "numa_nodes": [n]} for n in (0, 1)]
    assert "node 0 has 512Mi free" in lacking(pod(), on=node(allocatable_memory=blocks))


def test_siblings_overhead_and_pod_level_resources_count():
    runtime = {"kind": "RuntimeClass", "metadata": {"name": "vm"}}
    runtime["overhead"] = {"podFixed": {"cpu": "7500m"}}
    assert lacking(runtime, pod(runtimeClassName="vm")) == "needs 8.5 of cpu; it has 8 free"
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
    assert lacking(pod(**spec), on=labelled, specs={"a": node_spec}) == expected


def test_a_node_that_is_not_ready_takes_nothing():
    assert lacking(pod(), on=node(state={"ready": False})) == "it is NotReady"


def test_claims_on_cpus_count_what_is_claimed():
    taken = holding("ml/hog", CPUS, "a", "numa-0", cpu=1)
    known = {"classes": [CPU_CLASS], "slices": [cpu_slice("a", 3, 4)], "claims": [taken]}
    template, pods = claim_template("t", request("cpus", CPUS, cpu=3)), claiming("p", "t", 3)
    assert lacking(template, pods, on=node(mode="claims"), **known) == ""
    second = lacking(template, replicated(2, pods), on=node(mode="claims"), **known)
    assert second == "needs 3 of cpu; it has 2 free"
    assert lacking(template, pods, classes=[CPU_CLASS]) == f"it offers no class {CPUS}"
    assert lacking(pods) == "ResourceClaimTemplate t does not exist"


GPU = DeviceClass("gpu", ('device.driver == "gpu.test"',), "test.io/gpu")


def gpu_slice(node, **attributes):
    return slice_of("gpu.test", node, [{"name": "0", "attributes": attributes}])


def selecting(expression):
    wish = request("gpu", "gpu")
    wish["exactly"]["selectors"] = [{"cel": {"expression": expression}}]
    return claim_template("t", wish)


def test_another_drivers_devices_are_counted_from_its_slices():
    known = {"classes": [GPU], "slices": [gpu_slice("a", model={"string": "small"})]}
    template = claim_template("t", request("gpu", "gpu"))
    assert lacking(template, claiming("p", "t"), **known) == ""
    second = lacking(template, claiming("p", "t"), pod("q", 1, {"test.io/gpu": 1}), **known)
    assert second == "needs 1 of test.io/gpu; it has 0 free"
    large = selecting('device.attributes["gpu.test"].model == "large"')
    assert lacking(large, claiming("p", "t"), **known).endswith('of class gpu; model is "small"')
    typo = claim_template("t", request("gpu", "gup"))
    assert lacking(typo, claiming("p", "t"), **known) == "DeviceClass gup does not exist"


def test_replicas_follow_the_claim_that_they_share():
    claim = {"kind": "ResourceClaim", "metadata": {"name": "c"}}
    claim["spec"] = {"devices": {"requests": [request("gpu", "gpu")]}}
    sharing = replicated(2, pod(resourceClaims=[{"name": "e", "resourceClaimName": "c"}]))
    cluster = live([node("a"), node("b")], GPU, slices=[gpu_slice("a"), gpu_slice("b")])
    first, second = on_cluster(cluster, manifests(claim, sharing))
    assert (first.node, second.node) == ("a", "a")
    assert second.outcomes["b"].lacking == "claim c is in use on another node"


def test_a_selector_that_is_too_costly_places_nothing_and_says_why():
    costly = selecting("".join(f"[1, 2, 3].all(x{n}, " for n in range(40)) + "true" + ")" * 40)
    cluster = live([node()], GPU, slices=[gpu_slice("a")])
    (planned,) = on_cluster(cluster, manifests(costly, claiming("p", "t")))
    assert (planned.decision.admitted, planned.outcomes["a"].fits) == (False, None)
    assert planned.outcomes["a"].notes[0].endswith("is too costly to try here")


def test_a_pod_that_cannot_be_judged_on_any_node_is_not_called_refused():
    asked = request("cpus", CPUS)
    asked["exactly"]["selectors"] = [{"cel": {"expression": "cel.bind(a, 1, a == 1)"}}]
    cluster = live([node(mode="claims")], CPU_CLASS, slices=[cpu_slice("a", 3, 4)])
    [planned] = on_cluster(cluster, manifests(claim_template("t", asked), claiming("p", "t")))
    assert planned.outcomes["a"].fits is None
    assert (planned.undecided, planned.refused) == (True, False)
