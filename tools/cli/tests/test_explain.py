"""`bayplan explain`: pure cases, then a node's sockets and a real API server."""

import json
import re
from dataclasses import replace
from datetime import datetime

import msgspec
import pytest
import yaml
from msgspec.structs import replace as edit

from bayplan.api.report.v1.claims_pb2 import ClaimsReport
from bayplan.api.report.v1.devices_pb2 import DevicesReport
from bayplan.api.report.v1.holdings_pb2 import HoldingsReport
from bayplan.api.report.v1.placements_pb2 import PodPlacement
from bayplan.api.report.v1.report_pb2 import Report
from bayplan.api.report.v1.types_pb2 import DOOR_DEVICE_PLUGIN, DOOR_DRA
from bayplan.cli.explain.lookup import Crash, PodFacts, bad_end, find_pod
from bayplan.cli.explain.owners import Owner, Rollout
from bayplan.cli.explain.story import explain_pod
from bayplan.cli.explain.view import explanation_view
from bayplan.cli.nodes.reports import NodeReports
from bayplan.cli.output import Format
from bayplan.cli.screen import Screen
from bayplan.common.errors import CommandError
from bayplan.common.kube.objects import AnyObject, Pod
from bayplan.common.reports.attention import attention
from bayplan.common.reports.view import FRESH, STALE, ReportView
from bayplan.dra.claims import ResourceClaim
from bayplan.dra.classes import DeviceClass
from bayplan.scheduling import NewPod, NodeRules
from testkit.fake_pod_resources import devices, listed_pod
from testkit.holdings import (
    node_reports,
    placement,
    placements,
    run_bayplan,
    wire_node,  # noqa: F401
)
from testkit.live_clusters import CPU_CLASS, cpu_slice, holding, live, node_state, slice_of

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
    state=node_state(
        allocatable={"memory": "4Gi", GPU: "3"},
        pods=[
            {"namespace": "ml", "name": "hog", "containers": [{"requests": {GPU: "2"}}]},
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


def facts_of(pod, claims=None, rules=None, **more):
    return PodFacts(NewPod(pod, claims or {}, msgspec.convert(rules or {}, NodeRules)), **more)


def explained(facts, nodes, *classes, **known):
    return explain_pod(facts, nodes, live(nodes, *classes, **known))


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


def test_events_that_repeat_a_containers_reason_are_left_out():
    why = "lent0 cannot be moved into the pod"
    waiting = {"waiting": {"reason": "CreateContainerError", "message": f"NRI: {why}"}}
    status = {"phase": "Pending", "containerStatuses": [{"name": "main", "state": waiting}]}
    events = [f"InterfaceNotMoved: {why}", f"Failed: Error: NRI: {why}", "FailedMount: no Secret"]
    facts = facts_of(api_pod(node="n1", status=status), warnings=events)
    assert explain_pod(facts, [node_reports()]).obstacles == [
        f"container main: CreateContainerError: NRI: {why}",
        "FailedMount: no Secret",
    ]


def test_a_refusal_is_told_once_with_what_would_fit():
    reason = "needs 4 CPUs on one node; node 0 has 3 free, node 1 has 3"
    ref = {"namespace": "default", "name": "a", "uid": UID}
    refusal = PodPlacement(pod=ref, reason=reason, would_fit=["3 CPUs"])
    waiting = {"waiting": {"reason": "CreateContainerError", "message": f"NRI: {reason}"}}
    status = {"phase": "Pending", "containerStatuses": [{"name": "main", "state": waiting}]}
    facts = facts_of(api_pod(node="n1", status=status))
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
            [f"the name {GPU}"],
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
    story = explained(facts_of(api_pod(limits)), [FULL])
    assert (story.obstacles, story.would_fit) == (obstacles, would_fit)


@pytest.mark.parametrize(("restart_policy", "short"), [("Always", True), ("", False)])
def test_a_sidecar_adds_to_the_need_and_an_init_container_does_not(restart_policy, short):
    first = {"name": "first", "resources": {"limits": {GPU: 1}}, "restartPolicy": restart_policy}
    story = explained(facts_of(api_pod({GPU: 1}, initContainers=[first])), [FULL])
    assert bool(story.obstacles) == short


@pytest.mark.parametrize(("sidecar", "free"), [(True, 1), (False, 2)])
def test_a_running_pods_init_containers_count_as_for_the_scheduler(sidecar, free):
    first = {"init": True, "sidecar": sidecar, "requests": {"cpu": "2"}}
    running = {"containers": [first, {"requests": {"cpu": "1"}}]}
    state = node_state(allocatable={"cpu": "4"}, pods=[running])
    node = node_reports(holdings=HoldingsReport(), state=state)
    assert explained(facts_of(api_pod({"cpu": 3})), [node]).would_fit == [f"{free} of cpu, on n1"]


@pytest.mark.parametrize(
    "spec", [{"overhead": {"cpu": "2"}}, {"resources": {"requests": {"cpu": "3"}}}]
)
def test_overhead_and_pod_level_requests_count_for_the_pod(spec):
    story = explained(facts_of(api_pod({"cpu": 1}, **spec)), [FULL])
    assert story.obstacles[0].startswith("it needs 3 of cpu;")


@pytest.mark.parametrize("extra", [{"overhead": {"cpu": "2"}}, {"requests": {"cpu": "3"}}])
def test_overhead_and_pod_level_requests_count_for_its_neighbours(extra):
    running = {"containers": [{"requests": {"cpu": "1"}}], **extra}
    node = node_reports(state=node_state(allocatable={"cpu": "4"}, pods=[running]))
    assert explained(facts_of(api_pod({"cpu": 2})), [node]).would_fit == ["1 of cpu, on n1"]


def test_a_silent_node_hides_no_figures_of_the_others_but_may_have_anything():
    silent = NodeReports("n2", {"dra-driver": ReportView(STALE)})
    story = explained(facts_of(api_pod({GPU: 2})), [FULL, silent])
    assert "the most that is free is 1 of 4, on n1" in story.obstacles[0]
    assert story.caveats == ["the figures of n2 may be wrong; `bayplan status` says why"]
    (cause,) = explained(facts_of(api_pod({"a.com/other": 1})), [FULL, silent]).obstacles
    assert "which no node that it may use is known to have" in cause


def test_a_node_that_is_not_ready_has_nothing_free():
    state = node_state(allocatable={GPU: "3"}, ready=False)
    down = node_reports(holdings=FULL.holdings, state=state)
    (cause,) = explained(facts_of(api_pod({GPU: 1})), [down]).obstacles
    assert cause == "there is room on n1, but it is NotReady"


@pytest.mark.parametrize(("in_kernel", "words"), [(0, "no node has"), (1 << 30, "not counted")])
def test_missing_huge_pages(in_kernel, words):
    machine = {"numa_nodes": [{"memory_capacity": {"hugepages-1Gi": in_kernel}}]}
    state = node_state(allocatable={"hugepages-1Gi": "0", "hugepages-2Mi": "1Gi"})
    node = node_reports(holdings=HoldingsReport(machine=machine), state=state)
    story = explained(facts_of(api_pod({"hugepages-1Gi": "2Gi"})), [node])
    assert story.obstacles[0].startswith("it needs 2Gi of hugepages-1Gi, which no node has")
    assert words in story.obstacles[0]
    assert ("restart of kubelet" if in_kernel else "hugepagesz=1G ") in story.would_fit[0]


DRIVER, ACC = "devices.bayplan.dev", "example.com/acc"


def our_class(resource, extended_resource=""):
    domain, _, name = resource.partition("/")
    selector = (
        f'device.driver == "{DRIVER}" && device.attributes["{DRIVER}"].resource == "{resource}"'
    )
    return DeviceClass(f"{name}.{domain}", (selector,), extended_resource)


def acc_slice(node):
    devices = [
        {
            "name": f"acc{n}-hash",
            "attributes": {
                "resource": {"string": ACC},
                "id": {"string": f"acc{n}"},
                "model": {"string": model},
                "cores": {"int": 4},
                "resource.kubernetes.io/numaNode": {"int": n},
            },
            "capacity": {"memory": {"value": "8Gi"}},
        }
        for n, model in enumerate(["big", "small"])
    ]
    return slice_of(DRIVER, node, devices)


def with_dra(facts, *classes, held=(), slices=(), claims=(), others=(), minor=37, rules=(), **node):
    """On node n1, where ml/hog has the devices `held`, and on `others`."""
    nodes = [dra_node(held=held, **node), *others]
    return explained(
        facts,
        nodes,
        *classes or [our_class(ACC, ACC)],
        slices=[*(acc_slice(each.name) for each in nodes), *slices],
        claims=[*(holding("ml/hog", DRIVER, "n1", f"acc{n}-hash") for n in held), *claims],
        minor=minor,
        rules=rules,
    )


def dra_node(name="n1", *, held=(), allocatable=None, **bodies):
    """Two devices behind DRA's door, one on each NUMA node."""
    common = {"resource": ACC, "door": DOOR_DRA, "driver": DRIVER, "pool": name}
    accs = [
        common | {"id": f"acc{n}-hash", "physical_id": f"acc{n}", "healthy": True, "numa_node": n}
        for n in range(2)
    ]
    hog = {
        "pod": {"namespace": "ml", "name": "hog"},
        "containers": [
            {"devices": [common | {"id": f"acc{n}-hash", "physical_id": f"acc{n}"} for n in held]}
        ],
    }
    return node_reports(
        name,
        claims=ClaimsReport(driver=DRIVER, devices=accs),
        holdings=HoldingsReport(devices=accs, pods=[hog]),
        state=node_state(name, allocatable, labels={"name": name}),
        **bodies,
    )


def request(device_class="acc.example.com", *selectors, name="r", **exactly):
    cel = [
        {"cel": {"expression": each.replace("$", f'device.attributes["{DRIVER}"]')}}
        for each in selectors
    ]
    return {"name": name, "exactly": {"deviceClassName": device_class, "selectors": cel, **exactly}}


def claiming(*requests, **devices):
    claim = ResourceClaim.of({"devices": {"requests": requests, **devices}}, "c")
    return facts_of(api_pod(), {"c": claim})


def test_a_claim_that_does_not_exist_is_named():
    pod = api_pod(resourceClaims=[{"name": "e", "resourceClaimName": "x"}])
    assert with_dra(facts_of(pod, {"e": None})).obstacles == ["ResourceClaim x does not exist"]


def test_two_requests_for_one_resource_add_up():
    facts = claiming(request(name="a"), request(name="b"))
    assert with_dra(facts).obstacles == []
    assert f"it needs 2 of {ACC}" in with_dra(facts, held=[0]).obstacles[0]


def test_a_fallback_that_can_be_met_is_enough():
    def choices(*counts):
        wish = {"deviceClassName": "acc.example.com"}
        fallbacks = [wish | {"name": f"c{count}", "count": count} for count in counts]
        return claiming({"name": "r", "firstAvailable": fallbacks})

    assert with_dra(choices(3, 2)).obstacles == []
    assert len(with_dra(choices(4, 3)).obstacles) == 2


@pytest.mark.parametrize("typed", ["ac.example.com", "acc.exmaple.com", "example.com.acc.x"])
def test_a_mistyped_class_is_told_the_right_one(typed):
    story = with_dra(claiming(request(typed)))
    assert story.obstacles == [f"DeviceClass {typed} does not exist"]
    assert story.would_fit[0].endswith(" acc.example.com")


@pytest.mark.parametrize(
    ("selector", "ending"),
    [
        ('$.model == "huge"', 'no device of class acc.example.com; model is "big", "small"'),
        ('$.modle == "big"', "none has the attribute modle, only cores, id, model, resource"),
        ('$.cores == "4"', "cores is 4"),
        ('has(device.attributes["x.io"].a)', f"x.io, only under {DRIVER}, resource.kubernetes.io"),
        (f'device.capacity["{DRIVER}"].memory.compareTo(quantity("9Gi")) >= 0', "acc.example.com"),
        ('$.model == "big"', "the most that is free is 0 of 1, on n1; held by ml/hog (1)"),
    ],
)
def test_a_selector_that_leaves_nothing_free(selector, ending):
    (cause,) = with_dra(claiming(request("acc.example.com", selector)), held=[0]).obstacles
    assert cause.endswith(ending)


@pytest.mark.parametrize(
    ("selector", "fits"), [('$.model == "small"', True), ("cel.bind(a, $, a.cores > 9)", None)]
)
def test_a_selector_that_matches_or_cannot_be_judged_is_not_blamed(selector, fits):
    story = with_dra(claiming(request("acc.example.com", selector)), held=[0])
    assert (story.obstacles, story.nodes[0].fits) == ([], fits)
    assert bool(story.nodes[0].notes) != bool(fits)


@pytest.mark.parametrize("resource", [ACC, "deviceclass.resource.kubernetes.io/acc.example.com"])
def test_an_extended_resource_that_dra_serves_is_counted_there(resource):
    facts = facts_of(api_pod({resource: 2}))
    assert with_dra(facts).obstacles == []
    assert with_dra(facts, held=[1]).obstacles == [
        f"it needs 2 of {ACC}; the most that is free is 1 of 2, on n1; held by ml/hog (1)"
    ]


def test_the_claim_that_the_scheduler_made_is_shown():
    mapping = {"containerName": "main", "resourceName": ACC, "requestName": "r"}
    made = {"resourceClaimName": "c", "requestMappings": [mapping]}
    status = {"phase": "Running", "extendedResourceClaimStatus": made}
    claim = claiming(request(count=2)).new.claims["c"]
    facts = facts_of(api_pod({ACC: 2}, node="n1", status=status), made_claim=claim)
    assert explain_pod(facts, []).containers[0].claims == ["c (2 of class acc.example.com)"]


@pytest.mark.parametrize(
    ("minor", "why"), [(35, "before Kubernetes 1.36"), (37, "has no extended")]
)
def test_a_limit_at_the_wrong_door_gets_the_claim_to_use(minor, why):
    story = with_dra(facts_of(api_pod({ACC: 2})), our_class(ACC), minor=minor)
    (cause,) = story.obstacles
    assert "at the wrong door" in cause
    assert why in cause
    (asked,) = yaml.safe_load(story.manifests[0])["spec"]["spec"]["devices"]["requests"]
    assert asked["exactly"] == {"deviceClassName": "acc.example.com", "count": 2}


@pytest.mark.parametrize(("minor", "obstacles"), [(34, 1), (37, 0)])
def test_a_device_plugins_leftover_zero_matters_only_on_1_34(minor, obstacles):
    story = with_dra(facts_of(api_pod({ACC: 1})), minor=minor, allocatable={ACC: "0"})
    assert len(story.obstacles) == obstacles
    assert all('"allocatable": {"example.com/acc": null}' in each for each in story.would_fit)


def test_a_claim_at_the_wrong_door_gets_the_limit_to_use():
    offered = DevicesReport(devices=[{"resource": ACC, "id": "a", "door": DOOR_DEVICE_PLUGIN}])
    story = explained(claiming(request()), [node_reports(devices=offered, state=node_state())])
    assert "at the wrong door" in story.obstacles[0]
    assert f"limits: {{{ACC}: 1}}" in story.would_fit[0]


def aligned(cpus):
    asked = {"requests": {"cpu": str(cpus), "memory": "1Gi"}}
    return claiming(
        request("cpus.bayplan.dev", name="cpus", capacity=asked),
        request(name="acc"),
        constraints=[{"matchAttribute": "resource.kubernetes.io/numaNode"}],
    )


def test_a_claim_for_one_numa_node_gets_each_ones_figures(capsys):
    taken = holding("ml/hog", CPU_CLASS.name, "n1", "numa-1", cpu=4)
    known = {"held": [0], "slices": [cpu_slice("n1", 6, 6)], "claims": [taken]}
    assert with_dra(aligned(2), our_class(ACC), CPU_CLASS, **known).obstacles == []
    story = with_dra(aligned(4), our_class(ACC), CPU_CLASS, **known)
    assert story.obstacles == [
        f"on n1, claim c fits on no one NUMA node: on NUMA node 0, needs 1 of {ACC}; it has 0 "
        "free; on NUMA node 1, needs 4 of cpu; it has 2 free"
    ]
    Screen(Format.TABLE, watch=False).show(None, explanation_view(story))
    text = re.sub(" +", " ", capsys.readouterr().out)
    assert " n1 0 6 of 6 free 4Gi of 4Gi free 0 of 1 free\n" in text
    assert " n1 1 2 of 6 free 4Gi of 4Gi free 1 of 1 free\n" in text


@pytest.mark.parametrize(
    ("orm", "words"),
    [
        (placements(mode="all"), "no ORM offers any: its mode is all"),
        (placements(mode="claims", claims_obstacle="no consumable capacity"), "no consumable"),
    ],
)
def test_a_claim_for_cpus_that_nobody_offers(orm, words):
    (cause,) = with_dra(aligned(2), our_class(ACC), CPU_CLASS, placements=orm).obstacles
    assert words in cause


@pytest.mark.parametrize(
    ("mode", "limits", "decision"),
    [
        ("", {"cpu": 1}, "the ORM does not run"),
        ("observe", {"cpu": 1}, "only observes"),
        ("all", {"cpu": 1}, "it is Burstable"),
        ("annotated", {"cpu": 1, "memory": "1Gi"}, "lacks the annotation"),
        ("annotated", {"cpu": 1}, '"true", and exclusive ones are for Guaranteed pods'),
        ("claims", {"cpu": 1, "memory": "1Gi"}, "`bayplan align`"),
        ("all", {"cpu": "500m", "memory": "1Gi"}, "no whole CPU"),
    ],
)
def test_a_pod_that_shares_cpus_is_told_why(mode, limits, decision):
    pod = api_pod(limits, node="n1", status={"phase": "Running"})
    story = explain_pod(facts_of(pod), [node_reports(placements=placements(mode=mode))])
    assert decision in story.decision


def test_a_pod_with_pod_level_resources_is_not_promised_cpus_at_its_restart():
    limits = {"cpu": 1, "memory": "1Gi"}
    pod = api_pod(limits, node="n1", status={"phase": "Running"}, resources={"limits": limits})
    story = explain_pod(facts_of(pod), [node_reports(placements=placements(mode="all"))])
    assert "pod-level resources" in story.decision


@pytest.mark.parametrize(("policy", "init"), [("", True), ("Never", True), ("Always", False)])
def test_only_an_init_container_that_always_restarts_is_a_sidecar(policy, init):
    pod = api_pod(node="n1", initContainers=[{"name": "first", "restartPolicy": policy}])
    assert [each.init for each in explain_pod(facts_of(pod), []).containers] == [init, False]


def test_an_annotation_with_the_wrong_value_is_pointed_out():
    wish = {"bayplan.dev/exclusive-cpus": "yes"}
    pod = api_pod({"cpu": 1, "memory": "1Gi"}, node="n1", annotations=wish)
    story = explain_pod(facts_of(pod), [node_reports(placements=placements(mode="annotated"))])
    assert story.decision.endswith('(it has the value "yes")')


def test_kubelets_refusal_is_shown_without_its_escapes(capsys):
    status = {"phase": "Failed", "reason": "TopologyAffinityError", "message": "no\x1b[2J[bold]"}
    story = explain_pod(facts_of(api_pod(node="n1", status=status)), [])
    Screen(Format.TABLE, watch=False).show(None, explanation_view(story))
    assert r"kubelet: TopologyAffinityError: no\x1b[2J[bold]" in capsys.readouterr().out


def test_a_static_pods_trace_is_that_of_kubelets_uid():
    pod = api_pod(annotations={"kubernetes.io/config.mirror": "f" * 32})
    assert explain_pod(facts_of(pod), []).trace_id == "f" * 32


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
    assert "has no pod of bayplan" in story["caveats"][0]
    with pytest.raises(CommandError, match="each of kube-node-lease, kube-public; choose with -n"):
        await find_pod(kube, None, "explained")
    with pytest.raises(CommandError, match="no pod explained in namespace default"):
        await find_pod(kube, "default", "explained")


@pytest.mark.parametrize("may_move", [False, True])
def test_a_rollout_that_is_tied_to_its_node_deadlocks_although_another_has_the_device(may_move):
    rollout = Rollout("Deployment hog", frozenset(["ml/hog"]), "Recreate")
    rules = {} if may_move else {"nodeSelector": {"name": "n1"}}
    facts = facts_of(api_pod({ACC: 2}), rules=rules, rollout=rollout)
    story = with_dra(facts, held=[0], others=[dra_node("n2")])
    assert ["deadlocked" in each for each in story.obstacles[:1]] == ([] if may_move else [True])


def unschedulable(message):
    condition = {"type": "PodScheduled", "status": "False", "message": message}
    return {"phase": "Pending", "conditions": [condition]}


def shown(story, capsys):
    Screen(Format.TABLE, watch=False).show(None, explanation_view(story))
    return re.sub(" +", " ", capsys.readouterr().out)


OVER_QUOTA = "is forbidden: exceeded quota: team, requested: 1, used: 2, limited: 2"


@pytest.mark.parametrize(
    ("said", "events"),
    [(f"PreBind: {OVER_QUOTA}", []), ("no claim", [f"FailedResourceClaimCreation: {OVER_QUOTA}"])],
)
def test_a_quota_comes_first_and_no_node_is_said_to_fit(said, events):
    story = with_dra(facts_of(api_pod({ACC: 1}, status=unschedulable(said)), warnings=events))
    assert OVER_QUOTA in story.obstacles[0]
    assert [each.fits for each in story.nodes] == [None]
    (advice,) = story.would_fit
    assert advice.endswith("`kubectl -n default describe quota team`")


def test_more_than_32_devices_in_a_claim():
    story = with_dra(claiming(request(name="a", count=20), request(name="b", count=13)))
    assert story.obstacles == [
        "the claim c asks for 33 devices, and Kubernetes allows 32 in one claim"
    ]
    assert (story.nodes[0].fits, story.would_fit) == (False, ["claims of 32 devices or fewer"])


def test_a_workload_that_lacks_pods_is_not_explained_by_a_healthy_one(capsys):
    pod = api_pod({"cpu": 1}, node="n1", status={"phase": "Running"})
    workload = Owner("Deployment", "web", [pod, pod], 4, OVER_QUOTA)
    text = shown(explain_pod(facts_of(pod, workload=workload), [dra_node()]), capsys)
    assert text.startswith("Deployment default/web has 2 pods, and lacks 2\n")
    assert f"In the way Deployment web cannot make its pods: {OVER_QUOTA}" in text
    assert "Running" not in text


@pytest.mark.parametrize(
    ("driver", "running", "words"),
    [
        (DRIVER, False, f"the driver {DRIVER} is not running on n1"),
        ("gpu.test", True, "the driver gpu.test is not running on n1"),
        (DRIVER, True, "kubelet on n1 has not yet removed it"),
    ],
)
def test_a_pod_that_cannot_end_is_told_whose_driver_is_gone(driver, running, words):
    pod = api_pod(node="n1", status={"phase": "Running"})
    pod = edit(pod, metadata=edit(pod.metadata, deletion_timestamp="2020-01-01T00:00:00Z"))
    facts = facts_of(pod, {"c": holding("default/a", driver, "n1", "acc0-hash")})
    node = dra_node()
    node.views.update({} if running else {"dra-driver": ReportView(STALE)})
    story = explained(facts, [node], slices=[acc_slice("n1")])
    assert (story.state, story.obstacles) == ("Terminating", [])
    (cause,) = explained(replace(facts, overdue=True), [node], slices=[acc_slice("n1")]).obstacles
    assert words in cause


def test_a_crash_on_opening_a_device_is_told_and_cpus_are_not(capsys):
    looping = {"name": "main", "state": {"waiting": {"reason": "CrashLoopBackOff"}}}
    status = {"phase": "Running", "containerStatuses": [looping]}
    crash = Crash("main", "Error, exit code 1", 4, "open /dev/ttyUSB0: Permission denied")
    facts = facts_of(api_pod({"cpu": 1}, node="n1", status=status), crashes=[crash])
    text = shown(explain_pod(facts, [node_reports(placements=placements())]), capsys)
    assert text.startswith("Pod default/a on n1: CrashLoopBackOff\n In the way container main ")
    assert "4 restarts, saying: open /dev/ttyUSB0: Permission denied" in text
    assert "supplementalGroups" in text
    assert "CPUs" not in text


@pytest.mark.parametrize(
    ("last", "now", "loops"),
    [
        ({}, "12:00:45", True),
        ({}, "12:03:00", False),  # It has got past where it failed.
        ({"startedAt": "2027-01-01T09:00:00Z"}, "12:00:45", False),
        ({"exitCode": 0, "reason": "Completed"}, "12:00:45", False),
        ({"exitCode": 255, "reason": "Unknown"}, "12:00:45", False),  # Its node rebooted.
        ({"startedAt": None}, "12:00:45", False),
    ],
)
def test_a_crash_loop_is_told_between_two_crashes(last, now, loops):
    day = "2027-01-01T"
    times = {"startedAt": f"{day}12:00:00Z", "finishedAt": f"{day}12:00:20Z"}
    container = {"name": "main", "restartCount": 3}
    container["state"] = {"running": {"startedAt": f"{day}12:00:40Z"}}
    container["lastState"] = {"terminated": {"exitCode": 1, "reason": "Error"} | times | last}
    assert (bad_end(container, datetime.fromisoformat(f"{day}{now}Z")) is not None) == loops
    pod = api_pod(node="n1", status={"phase": "Running", "containerStatuses": [container]})
    story = explain_pod(facts_of(pod, crashes=[Crash("main", "Error", 3, "")] * loops), [])
    assert story.state == ("CrashLoopBackOff" if loops else "Running")


def test_freeing_a_device_that_is_held_too_is_not_said_to_help():
    spec = {
        "deviceSelector": {"device": "acc0-hash"},
        "taint": {"key": "k", "effect": "NoSchedule"},
    }
    rule = msgspec.convert({"metadata": {"name": "repair"}, "spec": spec}, AnyObject)
    facts, waiting = facts_of(api_pod({ACC: 1})), ["the same request, once n1 has 1 free"]
    assert with_dra(facts, held=[0, 1], rules=[rule]).would_fit == waiting

    def with_cordon(id_):
        cordon = attention("device-cordoned", "noisy", resource=GPU, id=id_)
        views = FULL.views | {"device-plugin": ReportView(FRESH, Report(attention=[cordon]))}
        state = node_state(allocatable={GPU: "0"})
        return explained(facts_of(api_pod({GPU: 1})), [replace(FULL, views=views, state=state)])

    assert with_cordon("gpu2").would_fit == [
        f"the same request, after `bayplan uncordon n1 {GPU} gpu2`"
    ]
    assert with_cordon("gpu0").would_fit == waiting


def test_the_last_free_device_has_a_taint_rule():
    spec = {
        "deviceSelector": {"device": "acc1-hash"},
        "taint": {"key": "k", "effect": "NoSchedule"},
    }
    rule = msgspec.convert({"metadata": {"name": "repair"}, "spec": spec}, AnyObject)
    story = with_dra(facts_of(api_pod({ACC: 1})), held=[0], rules=[rule])
    assert "; the taint k:NoSchedule (DeviceTaintRule repair) is on acc1;" in story.obstacles[0]
    assert story.would_fit == ["the same request, after `kubectl delete devicetaintrule repair`"]
    assert story.nodes[0].fits is False


def test_a_high_priority_frees_a_plugins_device_but_none_of_dras():
    urgent = with_dra(facts_of(api_pod({ACC: 2}, priority=1000)), held=[0])
    assert urgent.obstacles[1].startswith("its priority of 1000 frees nothing")
    assert len(with_dra(facts_of(api_pod({ACC: 2})), held=[0]).obstacles) == 1
    assert len(explained(facts_of(api_pod({GPU: 2}, priority=1000)), [FULL]).obstacles) == 1


def test_waiting_is_not_said_to_help_a_pod_that_an_idle_node_would_not_take():
    def while_held(*requests, **devices):
        story = with_dra(claiming(*requests, **devices), held=[0, 1])
        assert story.would_fit == []
        return "".join(story.obstacles)

    fails_on_one = request("acc.example.com", '$.model == "small" || $.extra')
    assert "reads an attribute" in while_held(fails_on_one)
    same_model = [{"matchAttribute": f"{DRIVER}/model"}]
    assert "fits on no one" in while_held(request(count=2), constraints=same_model)


def test_all_of_more_than_32_devices():
    many = slice_of(DRIVER, "n1", [acc_slice("n1").spec["devices"][0] | {"name": "x"}])
    many.spec["devices"] = [many.spec["devices"][0] | {"name": f"x{n}"} for n in range(31)]
    many.spec["pool"]["name"] = "more"
    story = with_dra(claiming(request(allocationMode="All")), held=[0], slices=[many])
    assert "all 33 of" in story.obstacles[0]
    assert "Kubernetes allows 32" in story.obstacles[0]
    assert story.would_fit == []


def test_a_pod_that_needs_a_held_device_under_a_taint_is_told_both_steps():
    spec = {
        "deviceSelector": {"device": "acc0-hash"},
        "taint": {"key": "k", "effect": "NoSchedule"},
    }
    rule = msgspec.convert({"metadata": {"name": "repair"}, "spec": spec}, AnyObject)
    assert with_dra(facts_of(api_pod({ACC: 2})), held=[0, 1], rules=[rule]).would_fit == [
        "the same request, after `kubectl delete devicetaintrule repair`, once n1 has 2 free"
    ]


def test_alternatives_do_not_read_as_all_needed():
    choices = [{"name": f"c{n}", "deviceClassName": "acc.example.com", "count": n} for n in (4, 3)]
    story = with_dra(claiming({"name": "r", "firstAvailable": choices}))
    assert story.obstacles[1].startswith("or else it needs 3 of")
    assert "; or else needs 3 of" in story.nodes[0].lacking
