"""The ORM's report, and what in it needs an operator's attention."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from bayplan import placement
from bayplan.api.report.v1 import placements_pb2 as pb
from bayplan.api.report.v1.types_pb2 import Attention, MemoryBlock, PodRef
from bayplan.common.cpulist import format_cpulist
from bayplan.common.reports.attention import attention
from bayplan.hardware.topology_report import machine_message
from bayplan.orm.plugins.sync import PluginSyncs
from bayplan.orm.state.node_state import NodeState
from bayplan.orm.state.records import DEVICE_PREFIX, PodRecord
from bayplan.orm.state.workloads import Workloads
from bayplan.placement import ContainerPlacement, MemoryShare, NumaGrant
from bayplan.placement.kubernetes import asks_for_exclusive_cpus


@dataclass(frozen=True, kw_only=True)
class ServiceHealth:
    """How the service is doing, beside its state."""

    mode: str
    enforcement: str
    faults: Sequence[str]
    inventory_error: str
    claims_obstacle: str
    unenforced: Mapping[str, str]
    """The reason, by pod UID."""
    flags: Mapping[str, str]
    """Limits of enforcement that need no attention, by pod UID."""


def build_report(
    state: NodeState, workloads: Workloads, syncs: PluginSyncs, health: ServiceHealth
) -> pb.PlacementsReport:
    machine, settings = state.machine, state.settings
    return pb.PlacementsReport(
        machine=machine_message(machine),
        mode=health.mode,
        topology_policy=settings.topology_policy.value,
        topology_scope=settings.topology_scope.value,
        prefer_closest_numa_nodes=settings.prefer_closest_numa_nodes,
        ignores_pod_policy=not settings.allow_pod_policy,
        cpu_options=sorted(option.value for option in settings.cpu_options),
        reserved_cpus=sorted(state.reserved_cpus),
        shared_cpus=sorted(state.shared_cpus),
        allocatable_cpus=sorted(placement.allocatable_cpus(machine, settings)),
        allocatable_memory=_blocks(placement.allocatable_memory(machine, settings)),
        pods=[
            _pod(record, syncs, _flags(record, state, workloads, health))
            for _, record in sorted(state.records.items())
        ],
        enforcement=health.enforcement,
        plugin_resources=syncs.allocatable(),
        numa_offers=[_offer(state, offer) for offer in state.offers],
        claims_obstacle=health.claims_obstacle,
    )


def attention_items(
    state: NodeState, workloads: Workloads, health: ServiceHealth
) -> Iterator[Attention]:
    if error := health.inventory_error:
        yield attention("inventory-refused", f"the last good inventory stays in force: {error}")
    for fault in health.faults:
        yield attention("service-degraded", fault)
    for uid, record in sorted(state.records.items()):
        pod, decision = _ref(record), record.decision
        if not decision.admitted:
            yield attention("pod-refused", decision.reason, pod=pod)
        elif uid in health.unenforced:
            yield attention("pod-not-enforced", health.unenforced[uid], pod=pod)
        for placed in (each for each in decision.containers if not each.aligned):
            reasons = "; ".join(placed.reasons)
            message = f"container {placed.name} is not aligned: {reasons}"
            yield attention("pod-misaligned", message, pod=pod)
        for mistake in record.mistakes:
            yield attention("pod-misconfigured", mistake, pod=pod)
    if health.mode != "observe":
        yield from _asking_in_vain(state, workloads, health.mode)


def _asking_in_vain(state: NodeState, workloads: Workloads, mode: str) -> Iterator[Attention]:
    """Pods that have the annotation for exclusive CPUs, and a spec that gets none."""
    for pod in workloads.pods.value:
        asks = asks_for_exclusive_cpus(pod)
        record = state.records.get(pod.node_uid)
        may_have = (
            (record or pod.spec.resource_claims) if mode == "claims" else record and record.by_claim
        )
        if not asks or pod.finished or may_have:
            continue
        wanted = placement.pod_request(pod, mode=mode).containers
        if not any(each.cpus for each in wanted):
            ref = PodRef(namespace=pod.key.namespace, name=pod.key.name, uid=pod.node_uid)
            message = f"it is annotated for exclusive CPUs and gets none: {wanted[-1].why_shared}"
            yield attention("pod-misconfigured", message, pod=ref)


def _offer(state: NodeState, offer: NumaGrant) -> pb.NumaOffer:
    claimed: Counter[str] = Counter()
    for grant in (grant for record in state.records.values() for grant in record.grants):
        if grant.numa_node == offer.numa_node:
            claimed.update({"cpu": grant.count, **grant.memory})
    return pb.NumaOffer(
        numa_node=offer.numa_node,
        device=f"{DEVICE_PREFIX}{offer.numa_node}",
        capacity={"cpu": offer.cpus, **offer.memory},
        claimed=claimed,
    )


def _ref(record: PodRecord) -> PodRef:
    return PodRef(namespace=record.namespace, name=record.name, uid=record.uid)


def _flags(
    record: PodRecord, state: NodeState, workloads: Workloads, health: ServiceHealth
) -> Iterator[str]:
    """The decision's own limits, then those that have arisen since."""
    yield from record.decision.flags
    yield from record.mistakes
    if record.refused_change:
        yield f"a later change was refused: {record.refused_change}"
    if unenforced := health.unenforced.get(record.uid):
        yield f"not enforced: {unenforced}"
    if flag := health.flags.get(record.uid):
        yield flag
    for placed in record.decision.containers:
        if cpus := state.reserved_cpus.intersection(placed.cpus):
            yield (
                f"container {placed.name} holds CPUs {format_cpulist(cpus)}, which are now "
                "reserved; it moves when it restarts"
            )
    for each in workloads.running(record.uid):
        if each.id in state.exempt:
            yield f"container {each.name} ran before the mode was on; it moves when it restarts"
        elif each.name in record.unlocated:
            yield f"container {each.name} may be far from its devices until it restarts"
        elif not record.decision.admitted:
            yield f"container {each.name} runs in the shared pool until there is room"


def _pod(record: PodRecord, syncs: PluginSyncs, flags: Iterable[str]) -> pb.PodPlacement:
    decision = record.decision
    return pb.PodPlacement(
        pod=_ref(record),
        admitted=decision.admitted,
        reason=decision.reason,
        topology_policy=decision.topology_policy,
        containers=[_container(record, c, syncs.held(record, c.name)) for c in decision.containers],
        would_fit=decision.would_fit,
        flags=flags,
    )


def _container(
    record: PodRecord, placed: ContainerPlacement, held: list[pb.PluginResource]
) -> pb.ContainerPlacement:
    return pb.ContainerPlacement(
        name=placed.name,
        cpus=placed.cpus,
        memory_nodes=placed.memory_nodes,
        memory=_blocks(placed.memory),
        init=placed.init,
        requests=placed.requests,
        reasons=placed.reasons,
        alternatives=[
            pb.Alternative(numa_nodes=each.numa_nodes, reason=each.reason)
            for each in placed.alternatives
        ],
        plugin_resources=held,
        claims=[
            pb.ClaimedCpus(
                claim=g.claim,
                request=g.request,
                device=g.device,
                numa_node=g.numa_node,
                cpus=g.cpus,
            )
            for g in record.grants
            if placed.name in g.containers
        ],
        misaligned=not placed.aligned,
    )


def _blocks(shares: Iterable[MemoryShare]) -> list[MemoryBlock]:
    return [MemoryBlock(type=s.type, bytes=s.bytes, numa_nodes=[s.numa_node]) for s in shares]
