"""The state as the ORM's report."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from bayplan import placement
from bayplan.api.report.v1 import placements_pb2 as pb
from bayplan.api.report.v1.types_pb2 import MemoryBlock, PodRef
from bayplan.common.cpulist import format_cpulist
from bayplan.hardware.topology_report import machine_message
from bayplan.orm.plugins.sync import PluginSyncs
from bayplan.orm.state.node_state import NodeState
from bayplan.orm.state.records import PodRecord
from bayplan.orm.state.workloads import Workloads
from bayplan.placement import ContainerPlacement, MemoryShare


def build_report(
    state: NodeState,
    workloads: Workloads,
    syncs: PluginSyncs,
    *,
    mode: str,
    enforcement: str,
    warnings: Sequence[str],
    unenforced: Mapping[str, str],
) -> pb.PlacementsReport:
    """`unenforced` has the reason, by pod UID."""
    machine, settings = state.machine, state.settings
    return pb.PlacementsReport(
        machine=machine_message(machine),
        mode=mode,
        topology_policy=settings.topology_policy.value,
        topology_scope=settings.topology_scope.value,
        cpu_options=sorted(option.value for option in settings.cpu_options),
        reserved_cpus=sorted(state.reserved_cpus),
        shared_cpus=sorted(state.shared_cpus),
        allocatable_cpus=sorted(placement.allocatable_cpus(machine, settings)),
        allocatable_memory=_blocks(placement.allocatable_memory(machine, settings)),
        pods=[
            _pod(record, syncs, _flags(record, state, workloads, unenforced.get(uid, "")))
            for uid, record in sorted(state.records.items())
        ],
        enforcement=enforcement,
        warnings=warnings,
        plugin_resources=syncs.allocatable(),
    )


def _flags(
    record: PodRecord, state: NodeState, workloads: Workloads, unenforced: str
) -> Iterator[str]:
    """The decision's own limits, then those that have arisen since."""
    yield from record.decision.flags
    if record.refused_change:
        yield f"a later change was refused: {record.refused_change}"
    if unenforced:
        yield f"not enforced: {unenforced}"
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
        pod=PodRef(namespace=record.namespace, name=record.name, uid=record.uid),
        admitted=decision.admitted,
        reason=decision.reason,
        topology_policy=decision.topology_policy,
        containers=[_container(c, syncs.held(record, c.name)) for c in decision.containers],
        would_fit=decision.would_fit,
        flags=flags,
    )


def _container(placed: ContainerPlacement, held: list[pb.PluginResource]) -> pb.ContainerPlacement:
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
    )


def _blocks(shares: Iterable[MemoryShare]) -> list[MemoryBlock]:
    return [MemoryBlock(type=s.type, bytes=s.bytes, numa_nodes=[s.numa_node]) for s in shares]
