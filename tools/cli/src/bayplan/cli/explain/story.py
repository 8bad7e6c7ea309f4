"""One pod's story, as `bayplan explain -o json` gives it. No I/O."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from bayplan.api.report.v1.holdings_pb2 import ContainerHoldings, HeldDevice, PodHoldings
from bayplan.api.report.v1.placements_pb2 import ContainerPlacement, PodPlacement
from bayplan.api.report.v1.types_pb2 import PodRef
from bayplan.cli.explain.alignment import NumaFigures, numa_figures
from bayplan.cli.explain.elsewhere import (
    NodeFit,
    room_that_the_scheduler_passes_over,
    way_to_another_node,
)
from bayplan.cli.explain.lookup import Claim, PodFacts
from bayplan.cli.explain.obstacles import (
    cpus_in_the_way,
    deadlock,
    needs_on_one_numa_node,
    scheduling_obstacles,
    unjudged_selectors,
)
from bayplan.cli.explain.sharing import why_not_placed
from bayplan.cli.explain.stock import Obstacle
from bayplan.cli.nodes.attention import needing_attention, pod_name
from bayplan.cli.nodes.figures import physical_devices
from bayplan.cli.nodes.reports import NodeReports
from bayplan.common.kube.objects import Container, Pod
from bayplan.common.tracing import pod_trace_id
from bayplan.node.claims import requests_used

_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")
_AFTER_A_REBOOT = (
    "a new pod, since kubelet never tries this one again; with `expose: dra` in the inventory, "
    "a pod waits for its device instead, also after a reboot"
)


@dataclass(frozen=True, kw_only=True)
class ExplainedDevice:
    resource: str
    id: str
    physical_id: str
    """The id that `bayplan devices` prints."""
    full_id: str
    """The whole name, where that id is only its end."""
    numa_nodes: list[int]
    claim: str
    problem: str
    """Why it is unhealthy."""
    container_unknown: bool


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
    cpu_claims: list[str]
    """The claims that its exclusive CPUs come from."""
    cpu_driver: str
    """Another DRA driver that chooses its CPUs."""
    memory_nodes: list[int]
    devices: list[ExplainedDevice]
    reasons: list[str]
    alternatives: list[Alternative]


@dataclass(frozen=True)
class Sibling:
    name: str
    node: str
    state: str


@dataclass(frozen=True, kw_only=True)
class Explanation:
    namespace: str
    name: str
    uid: str
    node: str
    state: str
    """The pod's phase, or Refused. Without a cluster: Admitted or Refused."""
    owner: str
    """The workload that was named, as Kind/name."""
    siblings: list[Sibling]
    """That workload's other pods."""
    topology_policy: str
    decision: str
    containers: list[ExplainedContainer]
    attention: list[str]
    obstacles: list[str]
    would_fit: list[str]
    manifests: list[str]
    """YAML to use in place of what the pod has."""
    nodes: list[NodeFit]
    """For a pod that waits for room: whether each node has it."""
    numa_figures: list[NumaFigures]
    caveats: list[str]
    trace_id: str


def explain_pod(
    facts: PodFacts, nodes: Sequence[NodeReports], fits: Sequence[NodeFit] = ()
) -> Explanation:
    pod, workload = facts.pod, facts.workload
    node = next((each for each in nodes if each.name == pod.spec.node_name), None)
    placement, refused = _placement(pod, node), _is_refused(pod, node)
    unscheduled = not pod.spec.node_name and not pod.finished
    obstacles = [Obstacle(placement.reason), *cpus_in_the_way(node)] if refused and node else []
    # The runtime and the events repeat the ORM's refusal.
    repeated = placement.reason[:60] if refused else None
    obstacles += (each for each in _complaints(facts) if not (repeated and repeated in each.cause))
    elsewhere = way_to_another_node(pod, fits) if refused else ""
    if unscheduled:
        obstacles += (found := list(scheduling_obstacles(facts, nodes)))
        elsewhere = "" if found else room_that_the_scheduler_passes_over(fits)
    if stuck := deadlock(facts.rollout, [*obstacles, *_beside_old_pods(facts, nodes, fits)]):
        obstacles.insert(0, stuck)
    caveats = [*placement.flags, *(node.caveats if node else ())]
    caveats += [f"you may not read {kind}, which would tell more" for kind in facts.unreadable]
    if unscheduled:
        caveats += [*unjudged_selectors(facts), *_blind_spots(nodes)]
    return Explanation(
        namespace=pod.metadata.namespace,
        name=pod.metadata.name,
        uid=pod.metadata.uid,
        node=pod.spec.node_name,
        state="Refused" if refused else pod.status.phase or "Admitted",
        owner=f"{workload.kind}/{workload.name}" if workload else "",
        siblings=[_sibling(each) for each in workload.pods[1:]] if workload else [],
        topology_policy=placement.topology_policy,
        decision="" if refused else placement.reason or why_not_placed(facts, node),
        containers=list(_containers(facts, placement, node or NodeReports("", {}))),
        attention=_once(_attention(pod, node)),
        obstacles=_once(obstacle.cause for obstacle in obstacles),
        would_fit=_once([elsewhere, *(o.would_fit for o in obstacles), *placement.would_fit]),
        manifests=_once(obstacle.manifest for obstacle in obstacles),
        nodes=list(fits),
        numa_figures=numa_figures(needs_on_one_numa_node(facts), nodes) if unscheduled else [],
        caveats=_once(caveats),
        trace_id=pod_trace_id(pod.node_uid) if pod.node_uid else "",
    )


def waits_for_room(pod: Pod, nodes: Sequence[NodeReports]) -> bool:
    """Whether it has no node yet, or its node has refused it."""
    if not pod.spec.node_name:
        return not pod.finished
    return any(_is_refused(pod, node) for node in nodes if node.name == pod.spec.node_name)


def _is_refused(pod: Pod, node: NodeReports | None) -> bool:
    placement = _placement(pod, node)
    return placement.HasField("pod") and not placement.admitted and not pod.finished


def _beside_old_pods(
    facts: PodFacts, nodes: Sequence[NodeReports], fits: Sequence[NodeFit]
) -> Iterator[Obstacle]:
    """Another node's free device is no help to a rollout whose pods may not run there."""
    if facts.rollout and not facts.pod.spec.node_name and fits and not any(f.fits for f in fits):
        for node in nodes:
            if facts.rollout.old_pods.intersection(pod_name(p.pod) for p in node.holdings.pods):
                yield from scheduling_obstacles(facts, [node])


def _once(sentences: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, sentences)))


def _is(pod: Pod, ref: PodRef) -> bool:
    """A report may lack the UID, and may still hold an earlier pod of the same name."""
    return (ref.namespace, ref.name) == pod.key and (
        not (ref.uid and pod.node_uid) or ref.uid == pod.node_uid
    )


def _placement(pod: Pod, node: NodeReports | None) -> PodPlacement:
    placed = node.orm.pods if node else ()
    return next((each for each in placed if _is(pod, each.pod)), PodPlacement())


def _sibling(pod: Pod) -> Sibling:
    state = "Terminating" if pod.metadata.deletion_timestamp else pod.status.phase
    return Sibling(pod.metadata.name, pod.spec.node_name, state)


def _attention(pod: Pod, node: NodeReports | None) -> Iterator[str]:
    """What `status` lists of the pod. A refusal is among the obstacles."""
    for item in needing_attention([node] if node else []):
        if item.pod == "/".join(pod.key) and item.kind != "pod-refused":
            yield f"{item.kind}: {replace(item, pod='').sentence}"


def _blind_spots(nodes: Sequence[NodeReports]) -> Iterator[str]:
    if unsure := [node.name for node in nodes if node.ready is not False and node.caveats]:
        names = ", ".join(unsure[:3]) + " and others" * (len(unsure) > 3)
        yield f"the figures of {names} may be wrong; `bayplan status` says why"


def _complaints(facts: PodFacts) -> Iterator[Obstacle]:
    """What kubelet and the scheduler say."""
    status = facts.pod.status
    if status.phase == "Failed" and status.reason:
        advice = _AFTER_A_REBOOT * (status.reason == "UnexpectedAdmissionError")
        yield Obstacle(f"kubelet: {status.reason}: {status.message}", advice)
    for condition in status.conditions:
        if (condition.type, condition.status) == ("PodScheduled", "False"):
            # The rest of the message is about the evictions that the scheduler considered.
            message = condition.message.partition(" preemption: ")[0]
            yield Obstacle(f"the scheduler: {message or condition.reason}")
    for container in (*status.init_container_statuses, *status.container_statuses):
        if (waiting := container.state.get("waiting")) and waiting.reason not in _ORDINARY_WAITS:
            yield Obstacle(f"container {container.name}: {waiting.reason}: {waiting.message}")
    yield from map(Obstacle, facts.warnings)


def _containers(
    facts: PodFacts, placement: PodPlacement, node: NodeReports
) -> Iterator[ExplainedContainer]:
    pod = facts.pod
    holdings = next((p for p in node.holdings.pods if _is(pod, p.pod)), PodHoldings())
    specs = {each.name: each for each in (*pod.spec.init_containers, *pod.spec.containers)}
    plans = {each.name: each for each in placement.containers}
    held = {each.name: each for each in holdings.containers}
    known = {(device.resource, device.id): device for device in physical_devices(node)}

    def device(each: HeldDevice) -> ExplainedDevice:
        physical = known.get((each.resource, each.physical_id))
        return ExplainedDevice(
            resource=each.resource,
            id=each.id,
            physical_id=each.physical_id,
            full_id=physical.full_id if physical else "",
            numa_nodes=list(each.numa_nodes),
            claim=each.claim,
            problem=physical.fault if physical else "",
            container_unknown=each.container_unknown,
        )

    for name in {**specs, **plans, **held}:
        asked = specs.get(name, Container(name=name))
        plan, has = plans.get(name, ContainerPlacement()), held.get(name, ContainerHoldings())
        given = plan if placement.admitted else ContainerPlacement()
        requests = asked.resources.requested or dict(plan.requests)
        entries = [use.name for use in asked.resources.claims]
        named = {facts.claims[entry].name for entry in entries if entry in facts.claims}
        entries += [claim for claim in requests_used(pod, name) if claim not in named]
        yield ExplainedContainer(
            name=name,
            init=plan.init or (asked in pod.spec.init_containers and not asked.restart_policy),
            requests={resource: str(amount) for resource, amount in sorted(requests.items())},
            claims=_once(_describe_claim(entry, facts.claims.get(entry)) for entry in entries),
            cpus=list(has.cpus or given.cpus),
            cpu_claims=_once(each.claim for each in given.claims),
            cpu_driver=has.cpu_driver,
            memory_nodes=list(has.memory_nodes or given.memory_nodes),
            devices=[device(each) for each in has.devices],
            reasons=list(plan.reasons),
            alternatives=[Alternative(list(a.numa_nodes), a.reason) for a in plan.alternatives],
        )


def _describe_claim(entry: str, claim: Claim | None) -> str:
    if claim is None:
        return entry
    wanted = "; ".join(
        " or ".join(
            (", ".join(f"{n} {q}" for n, q in choice.capacity.items()) or str(choice.count))
            + f" of class {choice.device_class}"
            for choice in choices
        )
        for choices in claim.requests.values()
    )
    return (claim.name or entry) + f" ({wanted})" * bool(wanted)
