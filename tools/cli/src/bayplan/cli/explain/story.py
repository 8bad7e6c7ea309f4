"""One pod's story, as `bayplan explain -o json` gives it. No I/O."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bayplan.api.report.v1.holdings_pb2 import ContainerHoldings, HeldDevice, PodHoldings
from bayplan.api.report.v1.placements_pb2 import ContainerPlacement, PodPlacement
from bayplan.api.report.v1.types_pb2 import PodRef
from bayplan.cli.explain.lookup import Claim, PodFacts
from bayplan.cli.explain.obstacles import Obstacle, cpus_in_the_way, scheduling_obstacles
from bayplan.cli.nodes.reports import NodeReports
from bayplan.common.kube.objects import Container, Pod
from bayplan.common.tracing import pod_trace_id
from bayplan.node.holdings.counting import device_key

_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")


@dataclass(frozen=True, kw_only=True)
class ExplainedDevice:
    resource: str
    id: str
    numa_nodes: list[int]
    claim: str
    problem: str
    """Why it is unhealthy."""


@dataclass(frozen=True)
class Alternative:
    numa_nodes: list[int]
    reason: str


@dataclass(frozen=True, kw_only=True)
class ExplainedContainer:
    name: str
    init: bool
    requests: dict[str, str]
    claims: list[str]
    cpus: list[int]
    memory_nodes: list[int]
    devices: list[ExplainedDevice]
    reasons: list[str]
    alternatives: list[Alternative]


@dataclass(frozen=True, kw_only=True)
class Explanation:
    namespace: str
    name: str
    uid: str
    node: str
    state: str
    """The pod's phase, or Refused. Without a cluster: Admitted or Refused."""
    topology_policy: str
    decision: str
    containers: list[ExplainedContainer]
    obstacles: list[str]
    would_fit: list[str]
    caveats: list[str]
    trace_id: str


def explain_pod(facts: PodFacts, nodes: Sequence[NodeReports]) -> Explanation:
    pod = facts.pod
    node = next((each for each in nodes if each.name == pod.spec.node_name), None)
    placement = _placement(pod, node)
    refused = placement.HasField("pod") and not placement.admitted and not pod.finished
    obstacles = [Obstacle(placement.reason)] if refused else []
    if refused and node:
        obstacles += cpus_in_the_way(node)
    # The runtime and the events repeat the ORM's refusal.
    obstacles += (
        Obstacle(cause)
        for cause in _complaints(facts)
        if not (refused and placement.reason[:60] in cause)
    )
    if not pod.spec.node_name:
        obstacles += scheduling_obstacles(facts, nodes)
    return Explanation(
        namespace=pod.metadata.namespace,
        name=pod.metadata.name,
        uid=pod.metadata.uid,
        node=pod.spec.node_name,
        state="Refused" if refused else pod.status.phase or "Admitted",
        topology_policy=placement.topology_policy,
        decision="" if refused else placement.reason or _why_not_placed(pod, node),
        containers=list(_containers(facts, placement, node or NodeReports("", {}))),
        obstacles=list(dict.fromkeys(obstacle.cause for obstacle in obstacles)),
        would_fit=[*placement.would_fit, *(o.would_fit for o in obstacles if o.would_fit)],
        caveats=[*placement.flags, *(node.caveats if node else ())],
        trace_id=pod_trace_id(pod.node_uid) if pod.node_uid else "",
    )


def _is(pod: Pod, ref: PodRef) -> bool:
    """A report may lack the UID, and may still hold an earlier pod of the same name."""
    return (ref.namespace, ref.name) == pod.key and (
        not (ref.uid and pod.node_uid) or ref.uid == pod.node_uid
    )


def _placement(pod: Pod, node: NodeReports | None) -> PodPlacement:
    placed = node.report("orm").placements.pods if node else ()
    return next((each for each in placed if _is(pod, each.pod)), PodPlacement())


def _why_not_placed(pod: Pod, node: NodeReports | None) -> str:
    if pod.finished:
        return "it has finished, and holds nothing any more"
    if node is None or node.unknown:
        return ""
    mode = node.report("orm").placements.mode
    if not mode:
        return "the ORM does not run on its node"
    if mode == "observe":
        return "the ORM only observes on its node"
    if not pod.spec.containers:
        return ""
    if pod.qos_class != "Guaranteed":
        return f"it shares CPUs: exclusive ones are for Guaranteed pods, and it is {pod.qos_class}"
    if mode == "annotated" and pod.metadata.annotations.get("bayplan.dev/exclusive-cpus") != "true":
        return 'it shares CPUs: it lacks the annotation bayplan.dev/exclusive-cpus: "true"'
    if pod.status.phase == "Pending":
        return "the ORM has not placed it yet"
    return "it shares CPUs: it asks for no whole CPU, or it started before the ORM placed such pods"


def _complaints(facts: PodFacts) -> Iterator[str]:
    status = facts.pod.status
    if status.phase == "Failed" and status.reason:
        yield f"kubelet: {status.reason}: {status.message}"
    for condition in status.conditions:
        if (condition.type, condition.status) == ("PodScheduled", "False"):
            yield f"the scheduler: {condition.message or condition.reason}"
    for container in (*status.init_container_statuses, *status.container_statuses):
        if (waiting := container.state.get("waiting")) and waiting.reason not in _ORDINARY_WAITS:
            yield f"container {container.name}: {waiting.reason}: {waiting.message}"
    yield from facts.warnings


def _containers(
    facts: PodFacts, placement: PodPlacement, node: NodeReports
) -> Iterator[ExplainedContainer]:
    spec = facts.pod.spec
    holdings = next((p for p in node.holdings.pods if _is(facts.pod, p.pod)), PodHoldings())
    specs = {each.name: each for each in (*spec.init_containers, *spec.containers)}
    plans = {each.name: each for each in placement.containers}
    held = {each.name: each for each in holdings.containers}
    claims = {claim.entry: _describe_claim(claim) for claim in facts.claims}
    problems = {device_key(d): d.health_reason for d in node.holdings.devices if not d.healthy}

    def device(each: HeldDevice) -> ExplainedDevice:
        key = device_key(each)
        return ExplainedDevice(
            resource=each.resource,
            id=each.id,
            numa_nodes=list(each.numa_nodes),
            claim=each.claim,
            problem=(problems[key] or "unhealthy") if key in problems else "",
        )

    for name in {**specs, **plans, **held}:
        asked = specs.get(name, Container(name=name))
        plan, has = plans.get(name, ContainerPlacement()), held.get(name, ContainerHoldings())
        requests = asked.resources.requested or dict(plan.requests)
        yield ExplainedContainer(
            name=name,
            init=plan.init or (asked in spec.init_containers and not asked.restart_policy),
            requests={resource: str(amount) for resource, amount in sorted(requests.items())},
            claims=[claims.get(use.name, use.name) for use in asked.resources.claims],
            cpus=list(has.cpus or (plan.cpus if placement.admitted else ())),
            memory_nodes=list(
                has.memory_nodes or (plan.memory_nodes if placement.admitted else ())
            ),
            devices=[device(each) for each in has.devices],
            reasons=list(plan.reasons),
            alternatives=[Alternative(list(a.numa_nodes), a.reason) for a in plan.alternatives],
        )


def _describe_claim(claim: Claim) -> str:
    wanted = ", ".join(f"{each.count} of class {each.device_class}" for each in claim.requests)
    return (claim.name or claim.entry) + f" ({wanted})" * bool(wanted)
