"""The CPUs and memory that a machine can give to pods, and what is left of them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from bayplan.common.cpulist import format_cpulist
from bayplan.common.quantity import format_bytes
from bayplan.hardware.topology import Machine
from bayplan.placement.decision import Holdings, MemoryShare
from bayplan.placement.request import MEMORY
from bayplan.placement.settings import Settings


def reserved_cpus(machine: Machine, settings: Settings) -> frozenset[int]:
    """The CPUs that are never exclusive: those listed, or the lowest core if none is online."""
    listed = settings.reserved_cpus
    if listed is not None and (not listed or listed & machine.cpu_ids):
        return listed & machine.cpu_ids
    lowest = machine.cpus[0]
    # Reserving a machine's only core would leave nothing to give.
    return machine.cores[lowest.core] if len(machine.cores) > 1 else frozenset({lowest.id})


def allocatable_cpus(machine: Machine, settings: Settings) -> frozenset[int]:
    """The CPUs that can be given out exclusively, held or not."""
    return machine.cpu_ids - reserved_cpus(machine, settings)


def ordinary_cpus(machine: Machine) -> frozenset[int]:
    """The CPUs that are not isolated (isolcpus).

    The kernel moves no thread onto or off an isolated CPU. In a cpuset with both kinds, some CPUs
    would stay idle and some threads would be stuck together, so no cpuset mixes them.
    """
    return frozenset(cpu.id for cpu in machine.cpus if not cpu.isolated) or machine.cpu_ids


def shared_cpus(machine: Machine, holdings: Holdings) -> frozenset[int]:
    """Where containers without exclusive CPUs run: every ordinary CPU that no pod holds.

    Planning never empties it. If CPUs going offline do, such containers may run on held CPUs.
    """
    ordinary = ordinary_cpus(machine)
    return ordinary - holdings.cpus or machine.cpu_ids - holdings.cpus or ordinary


def allocatable_memory(machine: Machine, settings: Settings) -> tuple[MemoryShare, ...]:
    """Each type of memory on each NUMA node, held or not, without what is reserved."""
    return tuple(
        MemoryShare(type_, node, size)
        for type_, by_node in Supply.of(machine, settings).memory.items()
        for node, size in by_node.items()
    )


def why_no_memory(machine: Machine) -> str:
    """Why memory cannot be set aside by NUMA node on this machine; empty if it can."""
    if machine.nodes_share_cpus:
        return "several NUMA nodes list the same CPUs"
    if not any(node.memory_bytes for node in machine.numa_nodes):
        return "the kernel gives no memory figures for its nodes"
    if not any(node.memory_bytes for node in machine.numa_nodes if node.id in machine.node_cpus):
        return "no NUMA node has both CPUs and memory"
    return ""


def settings_problems(machine: Machine, settings: Settings) -> list[str]:
    """One sentence for each reservation that names what this machine does not have."""
    problems = []
    listed = settings.reserved_cpus or frozenset()
    if missing := listed - machine.cpu_ids - machine.offline_cpus:
        problems.append(
            f"reservedCpus lists {format_cpulist(missing)}, but this machine's CPUs are "
            f"{format_cpulist(machine.cpu_ids)}; "
            f"it reserves {format_cpulist(reserved_cpus(machine, settings))}"
        )
    whole = Supply.of(machine, Settings()).memory
    for share in settings.reserved_memory:
        if share.bytes > (size := whole.get(share.type, {}).get(share.numa_node, 0)):
            problems.append(
                f"reservedMemory keeps {format_bytes(share.bytes)} of {share.type} on NUMA node "
                f"{share.numa_node}, but this machine has {format_bytes(size)} there"
            )
    return problems


@dataclass(frozen=True, slots=True)
class Supply:
    """CPUs and memory that can be given out."""

    cpus: frozenset[int]
    memory: Mapping[str, Mapping[int, int]]
    """Bytes by type, then by NUMA node."""

    @classmethod
    def of(cls, machine: Machine, settings: Settings) -> "Supply":
        """What the machine can give while no pod holds anything."""
        memory: dict[str, dict[int, int]] = {MEMORY: {}}
        for node in machine.numa_nodes:
            memory[MEMORY][node.id] = max(node.memory_bytes - sum(node.huge_pages.values()), 0)
            for type_, size in node.huge_pages.items():
                memory.setdefault(type_, {})[node.id] = size
        everything = cls(machine.cpu_ids, memory)
        return everything.without(reserved_cpus(machine, settings), settings.reserved_memory)

    def without(self, cpus: Iterable[int], shares: Iterable[MemoryShare]) -> "Supply":
        memory = {type_: dict(by_node) for type_, by_node in self.memory.items()}
        for share in shares:
            by_node = memory.get(share.type, {})
            if share.numa_node in by_node:
                by_node[share.numa_node] = max(by_node[share.numa_node] - share.bytes, 0)
        return Supply(self.cpus.difference(cpus), memory)
