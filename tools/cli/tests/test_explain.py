"""`bayplan explain`: pure cases, then a node's sockets and a real API server."""

import json
import re

import msgspec
import pytest

from bayplan.api.informer.v1.informer_pb2 import NodeState
from bayplan.api.report.v1.holdings_pb2 import HoldingsReport
from bayplan.api.report.v1.placements_pb2 import PodPlacement
from bayplan.cli.access import CommandError
from bayplan.cli.explain.lookup import Claim, DeviceRequest, PodFacts, look_up_pod
from bayplan.cli.explain.story import explain_pod
from bayplan.cli.explain.view import explanation_view
from bayplan.cli.output import Format
from bayplan.cli.screen import Screen
from bayplan.common.kube.objects import Pod
from testkit.fake_pod_resources import devices, listed_pod
from testkit.holdings import (
    node_reports,
    placement,
    placements,
    run_bayplan,
    wire_node,  # noqa: F401
)

UID = "0a1b2c3d-0000-4000-8000-00000000abcd"
GPU = "vendor.com/gpu"
FULL = node_reports(
    holdings=HoldingsReport(
        devices=[{"resource": GPU, "id": f"gpu{n}", "healthy": n != 3} for n in range(4)],
        pods=[
            {
                "pod": {"namespace": "ml", "name": "hog"},
                "containers": [{"devices": [{"resource": GPU, "id": f"gpu{n}"} for n in (0, 1)]}],
            }
        ],
    ),
    state=NodeState(
        allocatable={"cpu": "8", "memory": "4Gi"},
        pods=[
            {"phase": "Running", "containers": [{"requests": {"cpu": "5500m"}}]},
            {"phase": "Failed", "containers": [{"requests": {"cpu": "2"}}]},
        ],
    ),
)


def api_pod(limits=None, *, node="", status=None, annotations=None, **spec):
    containers = [{"name": "main", "resources": {"limits": limits or {}}}]
    metadata = {"namespace": "default", "name": "a", "uid": UID, "annotations": annotations or {}}
    spec |= {"nodeName": node, "containers": containers}
    data = {"metadata": metadata, "spec": spec, "status": status or {"phase": "Pending"}}
    return msgspec.convert(data, Pod)


async def test_on_a_node_it_tells_what_a_pod_asked_for_got_and_passed_over(node):
    placed = placement(
        "a",
        [4, 5],
        uid=UID,
        node=1,
        requests={"cpu": "2"},
        reasons=["its GPU is on node 1"],
        alternatives=[{"numa_nodes": [0], "reason": "it lacks the GPU"}],
    )
    node.kubelet.allocate(listed_pod("a", devices(GPU, "gpu1", numa=1)))
    node.kubelet.totals.devices.append(devices(GPU, "gpu1", numa=1))
    await node.publish("orm", placements(placed))
    await node.start_podresources()
    done = await run_bayplan("explain", "pod/a", f"--run-dir={node.run_dir}", home=node.folder)
    assert re.sub(" +", " ", done.stdout).splitlines()[-8:] == [
        " Asked for cpu 2",
        " Got exclusive CPUs 4-5",
        " memory on NUMA node 1",
        " vendor.com/gpu gpu1 on NUMA node 1",
        " Because its GPU is on node 1",
        " Not chosen NUMA node 0: it lacks the GPU",
        "",
        "Trace id: 0a1b2c3d00004000800000000000abcd",
    ]


def test_a_refusal_is_told_once_with_what_would_fit():
    reason = "needs 4 CPUs on one node; node 0 has 3 free, node 1 has 3"
    ref = {"namespace": "default", "name": "a", "uid": UID}
    refusal = PodPlacement(pod=ref, reason=reason, would_fit=["3 CPUs"])
    waiting = {"waiting": {"reason": "CreateContainerError", "message": f"NRI: {reason}"}}
    status = {"phase": "Pending", "containerStatuses": [{"name": "main", "state": waiting}]}
    facts = PodFacts(api_pod(node="n1", status=status))
    story = explain_pod(facts, [node_reports(placements=placements(refusal))])
    assert (story.state, story.obstacles, story.would_fit) == ("Refused", [reason], ["3 CPUs"])

    refusal.pod.uid = "an earlier pod of that name"
    story = explain_pod(facts, [node_reports(placements=placements(refusal))])
    assert (story.state, story.would_fit) == ("Pending", [])


@pytest.mark.parametrize(
    ("limits", "obstacles", "would_fit"),
    [
        (
            {GPU: 2},
            [
                f"it needs 2 of {GPU}; the most that is free is 1 of 4, on n1; 1 unhealthy; "
                "held by ml/hog (2)"
            ],
            [f"1 of {GPU}, on n1"],
        ),
        (
            {"vendor.com/gpus": 1},
            [f"it needs 1 of vendor.com/gpus, which no node has; the nodes have {GPU}"],
            [],
        ),
        (
            {"cpu": 3, "memory": "1Gi"},
            ["it needs 3 of cpu; the most that is free is 2.5 of 8, on n1"],
            ["2.5 of cpu, on n1"],
        ),
        ({GPU: 1, "cpu": "2500m"}, [], []),
    ],
)
def test_a_pod_with_no_node_is_compared_with_what_is_free(limits, obstacles, would_fit):
    story = explain_pod(PodFacts(api_pod(limits)), [FULL])
    assert (story.obstacles, story.would_fit) == (obstacles, would_fit)


@pytest.mark.parametrize(("restart_policy", "short"), [("Always", True), ("", False)])
def test_a_sidecar_adds_to_the_need_and_an_init_container_does_not(restart_policy, short):
    first = {"name": "first", "resources": {"limits": {GPU: 1}}, "restartPolicy": restart_policy}
    story = explain_pod(PodFacts(api_pod({GPU: 1}, initContainers=[first])), [FULL])
    assert bool(story.obstacles) == short


@pytest.mark.parametrize(("sidecar", "free"), [(True, 1), (False, 2)])
def test_a_running_pods_init_containers_count_as_for_the_scheduler(sidecar, free):
    first = {"init": True, "sidecar": sidecar, "requests": {"cpu": "2"}}
    running = {"containers": [first, {"requests": {"cpu": "1"}}]}
    state = NodeState(allocatable={"cpu": "4"}, pods=[running])
    node = node_reports(holdings=HoldingsReport(), state=state)
    assert explain_pod(PodFacts(api_pod({"cpu": 3})), [node]).would_fit == [f"{free} of cpu, on n1"]


def test_claims_count_as_requests():
    two = DeviceRequest(device_class="gpu.vendor.com", count=2, resource=GPU)
    claims = [Claim(entry="g", name="g", requests=[two]), Claim(entry="x", name="x", exists=False)]
    story = explain_pod(PodFacts(api_pod(), claims), [FULL])
    assert story.obstacles[0] == "ResourceClaim x does not exist"
    assert story.would_fit == [f"1 of {GPU}, on n1"]


@pytest.mark.parametrize(
    ("mode", "limits", "decision"),
    [
        ("", {}, "the ORM does not run"),
        ("observe", {}, "only observes"),
        ("all", {"cpu": 1}, "it is Burstable"),
        ("annotated", {"cpu": 1, "memory": "1Gi"}, "lacks the annotation"),
        ("all", {"cpu": "500m", "memory": "1Gi"}, "no whole CPU"),
    ],
)
def test_a_pod_that_shares_cpus_is_told_why(mode, limits, decision):
    pod = api_pod(limits, node="n1", status={"phase": "Running"})
    story = explain_pod(PodFacts(pod), [node_reports(placements=placements(mode=mode))])
    assert decision in story.decision


def test_kubelets_refusal_is_shown_without_its_escapes(capsys):
    status = {"phase": "Failed", "reason": "TopologyAffinityError", "message": "no\x1b[2J[bold]"}
    story = explain_pod(PodFacts(api_pod(node="n1", status=status)), [])
    Screen(Format.TABLE, watch=False).show(None, explanation_view(story))
    assert r"kubelet: TopologyAffinityError: no\x1b[2J[bold]" in capsys.readouterr().out


def test_a_static_pods_trace_is_that_of_kubelets_uid():
    pod = api_pod(annotations={"kubernetes.io/config.mirror": "f" * 32})
    assert explain_pod(PodFacts(pod), []).trace_id == "f" * 32


async def test_with_only_an_api_server_it_tells_what_that_knows(api_server, kube, short_tmp):
    def manifest(kind, namespace, spec, api_version="v1"):
        metadata = {"name": "explained", "namespace": namespace}
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}

    main = {"name": "main", "image": "none", "resources": {"claims": [{"name": "net"}]}}
    spec = {
        "containers": [main],
        "resourceClaims": [{"name": "net", "resourceClaimName": "explained"}],
    }
    wish = {"devices": {"requests": [{"name": "r", "exactly": {"deviceClassName": "nic.typo"}}]}}
    api_server.apply(
        [
            manifest("Pod", "kube-public", spec),
            manifest("Pod", "kube-node-lease", spec),
            manifest("ResourceClaim", "kube-public", wish, "resource.k8s.io/v1"),
        ]
    )
    flags = ["-n", "kube-public", "-o", "json", f"--kubeconfig={api_server.kubeconfig}"]
    story = json.loads((await run_bayplan("explain", "explained", *flags, home=short_tmp)).stdout)
    assert story["containers"][0]["claims"] == ["explained (1 of class nic.typo)"]
    assert story["obstacles"] == ["DeviceClass nic.typo does not exist"]
    assert "the informer is not deployed" in story["caveats"][0]
    with pytest.raises(CommandError, match="each of kube-node-lease, kube-public; choose with -n"):
        await look_up_pod(kube, None, "explained")
    with pytest.raises(CommandError, match="no pod explained in namespace default"):
        await look_up_pod(kube, "default", "explained")
