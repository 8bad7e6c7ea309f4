"""What a machine has to give, and what is left of it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from bayplan.hardware.topology import Machine
from bayplan.placement.decision import Holdings, MemoryShare
from bayplan.placement.request import MEMORY
from bayplan.placement.settings import Settings


def reserved_cpus(machine: Machine, settings: Settings) -> frozenset[int]:
    if settings.reserved_cpus is not None:
        return settings.reserved_cpus & machine.cpu_ids
    lowest = machine.cpus[0]
    # Reserving a machine's only core would leave nothing to give.
    return machine.cores[lowest.core] if len(machine.cores) > 1 else frozenset({lowest.id})


def allocatable_cpus(machine: Machine, settings: Settings) -> frozenset[int]:
    """The CPUs that can be given out exclusively, held or not."""
    return machine.cpu_ids - reserved_cpus(machine, settings)


def shared_cpus(machine: Machine, holdings: Holdings) -> frozenset[int]:
    """Where containers without exclusive CPUs run. The reserved CPUs are part of it.

    Planning never empties it. If CPUs going offline do, such containers may run anywhere.
    """
    return machine.cpu_ids - holdings.cpus or machine.cpu_ids


def allocatable_memory(machine: Machine, settings: Settings) -> tuple[MemoryShare, ...]:
    """Each type on each node, held or not, without what is reserved."""
    return tuple(
        MemoryShare(type_, node, size)
        for type_, by_node in Stock.of(machine, settings).memory.items()
        for node, size in by_node.items()
    )


@dataclass(frozen=True, slots=True)
class Stock:
    cpus: frozenset[int]
    memory: Mapping[str, Mapping[int, int]]
    """Bytes by type, then by node."""

    @classmethod
    def of(cls, machine: Machine, settings: Settings) -> "Stock":
        """An empty machine's."""
        memory: dict[str, dict[int, int]] = {MEMORY: {}}
        for node in machine.numa_nodes:
            memory[MEMORY][node.id] = max(node.memory_bytes - sum(node.huge_pages.values()), 0)
            for type_, size in node.huge_pages.items():
                memory.setdefault(type_, {})[node.id] = size
        everything = cls(machine.cpu_ids, memory)
        return everything.without(reserved_cpus(machine, settings), settings.reserved_memory)

    def without(self, cpus: Iterable[int], shares: Iterable[MemoryShare]) -> "Stock":
        memory = {type_: dict(by_node) for type_, by_node in self.memory.items()}
        for share in shares:
            by_node = memory.get(share.type, {})
            if share.numa_node in by_node:
                by_node[share.numa_node] = max(by_node[share.numa_node] - share.bytes, 0)
        return Stock(self.cpus.difference(cpus), memory)
