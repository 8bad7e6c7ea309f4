"""One pod's story, as `bayplan explain -o json` gives it. No I/O."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from bayplan.api.report.v1.holdings_pb2 import ContainerHoldings, HeldDevice, PodHoldings
from bayplan.api.report.v1.placements_pb2 import ContainerPlacement, PodPlacement
from bayplan.api.report.v1.types_pb2 import PodRef
from bayplan.cli.cluster.doors import Obstacle
from bayplan.cli.cluster.fits import NodeFit, node_fits
from bayplan.cli.cluster.live import LiveCluster
from bayplan.cli.explain.complaints import as_quota, complaints, missing_pods, why_not_gone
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
from bayplan.placement import Alternative
from bayplan.scheduling.admission import Outcome

_NO_NODE = NodeReports("", {})


@dataclass(frozen=True, kw_only=True)
class ExplainedDevice:
    """One device that a container holds."""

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
    waiting: bool


@dataclass(frozen=True, kw_only=True)
class ExplainedContainer:
    """What one container asked for, what it got, and the ORM's reasons."""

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
    """Another pod of the workload that was named."""

    name: str
    node: str
    state: str


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """Says what one pod asked for, what it got and why, and what stands in its way."""

    namespace: str
    name: str
    uid: str
    node: str
    state: str
    """The pod's phase, Refused, Terminating or CrashLoopBackOff. Without a cluster: Admitted."""
    owner: str
    """The workload that was named, as Kind/name."""
    siblings: list[Sibling]
    """That workload's other pods."""
    missing_pods: int
    """Those that the workload's controller cannot make."""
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
    node = next((each for each in nodes if each.name == pod.spec.node_name), _NO_NODE)
    placement, refused = _placement(pod, node), _is_refused(pod, node)
    waiting = waits_for_room(pod, nodes)
    unscheduled = waiting and not refused
    outcomes = cluster.try_everywhere(facts.new) if cluster and waiting else {}
    obstacles = _obstacles(facts, node, cluster, outcomes)
    # Room is no yes where something else has been seen to stop the pod.
    stopped = {name for name in outcomes if obstacles and pod.spec.node_name in ("", name)}
    doubt = "it has room, but see what is in the way"
    fits = node_fits(
        {n: o.doubting(doubt) if n in stopped and o.fits else o for n, o in outcomes.items()}
    )
    attention = _once(_attention(pod, node))
    troubled = obstacles or attention or pod.metadata.deletion_timestamp
    elsewhere = _way_to_another_node(pod, fits) if refused else ""
    caveats = [*placement.flags, *node.caveats]
    caveats += [f"you may not read {kind}, which would tell more" for kind in facts.unreadable]
    if unscheduled:
        caveats += _blind_spots(nodes)
    return Explanation(
        namespace=pod.metadata.namespace,
        name=pod.metadata.name,
        uid=pod.metadata.uid,
        node=pod.spec.node_name,
        state="Refused" if refused else _state(pod, loops=any(c.restarts for c in facts.crashes)),
        owner=f"{workload.kind}/{workload.name}" if workload else "",
        siblings=[_sibling(each) for each in workload.pods[1:]] if workload else [],
        missing_pods=workload.missing if workload else 0,
        topology_policy=placement.topology_policy,
        decision="" if troubled else placement.reason or why_not_placed(facts, node),
        containers=list(_containers(facts, placement, node)),
        attention=attention,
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
        return not (pod.finished or pod.metadata.deletion_timestamp)
    return any(_is_refused(pod, node) for node in nodes if node.name == pod.spec.node_name)


def _is_refused(pod: Pod, node: NodeReports) -> bool:
    placement = _placement(pod, node)
    ending = pod.finished or pod.metadata.deletion_timestamp
    return placement.HasField("pod") and not placement.admitted and not ending


def _obstacles(
    facts: PodFacts, node: NodeReports, cluster: LiveCluster | None, outcomes: Mapping[str, Outcome]
) -> list[Obstacle]:
    """The one that is in the way comes first, and then what others have said of it."""
    pod, found = facts.pod, list[Obstacle]()
    if pod.metadata.deletion_timestamp:
        found += why_not_gone(facts, node, cluster) if facts.overdue else ()
    elif _is_refused(pod, node):
        reason = _placement(pod, node).reason
        found += [Obstacle(reason), *_cpus_in_the_way(node)]
        # The runtime and the events repeat the ORM's refusal.
        found += (each for each in complaints(facts) if reason[:60] not in each.cause)
    else:
        if cluster and not pod.spec.node_name and not pod.finished:
            verdicts = {name: each.verdict for name, each in outcomes.items()}
            found += scheduling_obstacles(facts.new, cluster, verdicts)
        found += complaints(facts)
    found = [*_deadlock(facts, found), *found, *missing_pods(facts)]
    quotas = (as_quota(each, pod.metadata.namespace) for each in found)
    return [*filter(None, quotas), *found]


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
    if pod.controller:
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


def _placement(pod: Pod, node: NodeReports) -> PodPlacement:
    return next((each for each in node.orm.pods if _is(pod, each.pod)), PodPlacement())


def _sibling(pod: Pod) -> Sibling:
    return Sibling(pod.metadata.name, pod.spec.node_name, _state(pod))


def _state(pod: Pod, *, loops: bool = False) -> str:
    if pod.metadata.deletion_timestamp:
        return "Terminating"
    if loops and not pod.finished:
        return "CrashLoopBackOff"
    for each in pod.status.all_container_statuses:
        waiting, ended = each.state.get("waiting"), each.state.get("terminated")
        # Kubelet shows a container that keeps failing now as waiting, and now as ended.
        failed_again = ended and ended.reason != "Completed" and each.restart_count
        if not pod.finished and (
            failed_again or (waiting and waiting.reason == "CrashLoopBackOff")
        ):
            return "CrashLoopBackOff"
    return pod.status.phase or "Admitted"


def _attention(pod: Pod, node: NodeReports) -> Iterator[str]:
    """What `status` lists of the pod. A refusal is among the obstacles."""
    for item in needing_attention([node]):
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
    specs = {each.name: each for each in pod.all_containers}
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
            waiting=node.waits(holdings.pod),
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
            init=plan.init or pod.ends_early(asked),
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
            alternatives=[Alternative(tuple(a.numa_nodes), a.reason) for a in plan.alternatives],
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
