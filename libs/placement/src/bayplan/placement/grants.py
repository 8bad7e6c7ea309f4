"""CPUs and memory by claim: what to offer the scheduler, and how to honour what it allocates.

The scheduler only counts. So the offer is made such that any claims whose sums fit it also fit
the machine, whatever order they come and go in.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

from bayplan.hardware.topology import Machine
from bayplan.placement import wording
from bayplan.placement.capacity import Supply, ordinary_cpus, reserved_cpus, why_no_memory
from bayplan.placement.cpus import take_reusing, whole_cores
from bayplan.placement.decision import Holdings, MemoryShare
from bayplan.placement.request import CPU, NumaGrant, memory_type
from bayplan.placement.settings import CpuOption, Settings

CLAIMS_DRIVER = "cpus.bayplan.dev"
"""The DRA driver that offers each NUMA node as a device, and its DeviceClass."""


def capacity_name(resource: str) -> str:
    """A resource's name as a device's capacity, which allows no hyphen: hugepages_2Mi."""
    return memory_type(resource).replace("-", "_") if resource != CPU else CPU


def resource_name(capacity: str) -> str:
    """The reverse of `capacity_name`. A capacity may have the driver's name before it."""
    return capacity.removeprefix(f"{CLAIMS_DRIVER}/").replace("_", "-")


def claimable(
    machine: Machine, settings: Settings, unclaimed: Holdings | None = None
) -> tuple[NumaGrant, ...]:
    """What claims may take in all from each NUMA node that has CPUs.

    `unclaimed` is what pods hold without a claim, as after a change of mode.
    """
    unclaimed = unclaimed or Holdings()
    free = Supply.of(machine, settings).without(
        unclaimed.cpus, (*unclaimed.memory, *unclaimed.overreach)
    )
    cpus, step = claimable_cpus(machine, settings) & free.cpus, cpu_step(machine, settings)
    if (pool := ordinary_cpus(machine) - unclaimed.cpus) and pool <= cpus:
        cpus -= {min(pool)}
    if CpuOption.FULL_CORES in settings.cpu_options:
        cpus = whole_cores(machine, cpus)
    memory = {} if why_no_memory(machine) else free.memory
    return tuple(
        NumaGrant(
            node.id,
            len(cpus & machine.node_cpus[node.id]) // step * step,
            {type_: by_node[node.id] for type_, by_node in memory.items() if node.id in by_node},
        )
        for node in machine.numa_nodes
        if node.id in machine.node_cpus
    )


def cpu_step(machine: Machine, settings: Settings) -> int:
    """A claim's CPUs round up to a multiple of this: the largest core, under full-pcpus-only."""
    if CpuOption.FULL_CORES in settings.cpu_options:
        return max(map(len, machine.cores.values()))
    return 1


def claimable_cpus(machine: Machine, settings: Settings) -> frozenset[int]:
    """The isolated CPUs or the ordinary ones, whichever are more, less the reserved ones."""
    ordinary, reserved = ordinary_cpus(machine), reserved_cpus(machine, settings)
    if not reserved & ordinary:
        reserved |= {min(ordinary)}  # The shared pool must keep one.
    kinds = [machine.cpu_ids - ordinary - reserved, ordinary - reserved]
    if CpuOption.FULL_CORES in settings.cpu_options:
        kinds = [whole_cores(machine, cpus) for cpus in kinds]
    return max(kinds, key=len)


def merged(grants: Iterable[NumaGrant]) -> tuple[NumaGrant, ...]:
    """One grant for each NUMA node, in order of id, without empty amounts."""
    cpus: Counter[int] = Counter()
    memory: dict[int, Counter[str]] = {}
    for grant in grants:
        cpus[grant.numa_node] += grant.cpus
        for name, size in grant.memory.items():
            memory.setdefault(grant.numa_node, Counter())[memory_type(name)] += size
    return tuple(
        NumaGrant(node, cpus[node], dict(+memory.get(node, Counter()))) for node in sorted(cpus)
    )


def memory_shares(grants: Iterable[NumaGrant]) -> tuple[MemoryShare, ...]:
    return tuple(
        MemoryShare(type_, grant.numa_node, size)
        for grant in grants
        for type_, size in grant.memory.items()
    )


def shortages(machine: Machine, grants: Iterable[NumaGrant], free: Supply) -> Iterator[str]:
    """One phrase, with figures, for each granted amount that is not free."""
    for grant in grants:
        node = grant.numa_node
        amounts = [(CPU, grant.cpus, len(free.cpus.intersection(machine.node_cpus.get(node, ()))))]
        amounts += [(t, n, free.memory.get(t, {}).get(node, 0)) for t, n in grant.memory.items()]
        for name, need, left in amounts:
            if left < need:
                yield wording.claim_shortage(name, need, node, left)


def take_granted_cpus(
    machine: Machine,
    settings: Settings,
    grants: Iterable[NumaGrant],
    free: frozenset[int],
    reusable: frozenset[int],
) -> frozenset[int]:
    """Each grant's number of CPUs from its own NUMA node. There must be no shortage."""
    taken: frozenset[int] = frozenset()
    for grant in grants:
        pool = free.intersection(machine.node_cpus.get(grant.numa_node, ()))
        # A claim from before full-pcpus-only was set is still honoured, if need be on half cores.
        if CpuOption.FULL_CORES in settings.cpu_options:
            whole = whole_cores(machine, pool)
            pool = whole if len(whole) >= grant.cpus else pool
        taken |= take_reusing(machine, pool, grant.cpus, settings.cpu_options, reusable & pool)
    return taken
