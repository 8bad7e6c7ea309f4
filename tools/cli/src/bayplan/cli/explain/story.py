"""One pod's story, as `bayplan explain -o json` gives it. No I/O."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from bayplan.api.report.v1.holdings_pb2 import ContainerHoldings, HeldDevice, PodHoldings
from bayplan.api.report.v1.placements_pb2 import ContainerPlacement, PodPlacement
from bayplan.api.report.v1.types_pb2 import PodRef
from bayplan.cli.cluster.doors import Obstacle
from bayplan.cli.cluster.fits import NodeFit, node_fits
from bayplan.cli.cluster.live import LiveCluster
from bayplan.cli.explain.complaints import complaints
from bayplan.cli.explain.lookup import PodFacts
from bayplan.cli.explain.obstacles import NumaFigures, numa_figures, scheduling_obstacles
from bayplan.cli.explain.sharing import why_not_placed
from bayplan.cli.nodes.attention import needing_attention, pod_name
from bayplan.cli.nodes.figures import physical_devices
from bayplan.cli.nodes.reports import NodeReports
from bayplan.cli.output import some
from bayplan.common.cpulist import format_cpulist
from bayplan.common.kube.objects import Container, Pod
from bayplan.common.tracing import pod_trace_id
from bayplan.dra.claims import ResourceClaim
from bayplan.node.claims import requests_used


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
    facts: PodFacts, nodes: Sequence[NodeReports], cluster: LiveCluster | None = None
) -> Explanation:
    """With a `cluster`, the pod is tried on its nodes."""
    pod, workload = facts.pod, facts.workload
    node = next((each for each in nodes if each.name == pod.spec.node_name), None)
    placement, refused = _placement(pod, node), _is_refused(pod, node)
    unscheduled = not pod.spec.node_name and not pod.finished
    outcomes = cluster.try_everywhere(facts.new) if cluster else {}
    obstacles = [Obstacle(placement.reason), *_cpus_in_the_way(node)] if refused and node else []
    if cluster and unscheduled:
        verdicts = {name: each.verdict for name, each in outcomes.items()}
        obstacles += scheduling_obstacles(facts.new, cluster, verdicts)
    # The runtime and the events repeat the ORM's refusal.
    repeated = placement.reason[:60] if refused else None
    obstacles += (each for each in complaints(facts) if not (repeated and repeated in each.cause))
    obstacles[:0] = _deadlock(facts, obstacles)
    fits = node_fits(outcomes)
    elsewhere = _way_to_another_node(pod, fits) if refused else ""
    caveats = [*placement.flags, *(node.caveats if node else ())]
    caveats += [f"you may not read {kind}, which would tell more" for kind in facts.unreadable]
    if unscheduled:
        caveats += _blind_spots(nodes)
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
        nodes=fits,
        numa_figures=numa_figures(facts.new, cluster) if cluster and unscheduled else [],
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


def _cpus_in_the_way(node: NodeReports) -> Iterator[Obstacle]:
    held = {
        pod_name(pod.pod): format_cpulist(cpus)
        for pod in node.holdings.pods
        if (cpus := [cpu for container in pod.containers for cpu in container.cpus])
    }
    if held:
        holders = some(f"{name} ({cpus})" for name, cpus in held.items())
        yield Obstacle(f"exclusive CPUs are held by {holders}", holders=frozenset(held))


def _deadlock(facts: PodFacts, obstacles: Iterable[Obstacle]) -> Iterator[Obstacle]:
    """The new pod waits for what an old one holds, and the old one stops only after it starts."""
    holders = {holder for obstacle in obstacles for holder in obstacle.holders}
    if (rollout := facts.rollout) and (old := sorted(holders & rollout.old_pods)):
        yield Obstacle(
            f"the rollout of {rollout.owner} is deadlocked: {some(old)} keeps what this pod needs, "
            "and is stopped only once this pod is ready",
            f"`{rollout.remedy}` in {rollout.owner}, so that the old pod stops first",
        )


def _way_to_another_node(pod: Pod, fits: Sequence[NodeFit]) -> str:
    """For a pod that its node has refused. The scheduler does not know that, and never moves it."""
    own = pod.spec.node_name
    others = [each.name for each in fits if each.fits and each.name != own]
    how = "delete it and create it again"
    if any(owner.controller for owner in pod.metadata.owner_references):
        how = f"`kubectl -n {pod.metadata.namespace} delete pod {pod.metadata.name}`"
    meanwhile = (
        f"with `kubectl cordon {own}` meanwhile, or the scheduler may choose that node again"
    )
    return f"a new pod, on {some(others)}: {how}, {meanwhile}" if others else ""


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
        named = {c.metadata.name for entry in entries if (c := facts.new.claims.get(entry))}
        entries += [claim for claim in requests_used(pod, name) if claim not in named]
        yield ExplainedContainer(
            name=name,
            init=plan.init or (asked in pod.spec.init_containers and not asked.restart_policy),
            requests={resource: str(amount) for resource, amount in sorted(requests.items())},
            claims=_once(
                _describe_claim(entry, facts.new.claims.get(entry, facts.made_claim))
                for entry in entries
            ),
            cpus=list(has.cpus or given.cpus),
            cpu_claims=_once(each.claim for each in given.claims),
            cpu_driver=has.cpu_driver,
            memory_nodes=list(has.memory_nodes or given.memory_nodes),
            devices=[device(each) for each in has.devices],
            reasons=list(plan.reasons),
            alternatives=[Alternative(list(a.numa_nodes), a.reason) for a in plan.alternatives],
        )


def _describe_claim(entry: str, claim: ResourceClaim | None) -> str:
    if claim is None:
        return entry
    wanted = "; ".join(
        " or ".join(
            (", ".join(f"{n} {q}" for n, q in each.capacity.requests.items()) or str(each.count))
            + f" of class {each.device_class_name}"
            for each in choices
        )
        for choices in claim.requests
    )
    return claim.metadata.name + f" ({wanted})" * bool(wanted)
