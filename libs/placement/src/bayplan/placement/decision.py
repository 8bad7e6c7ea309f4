"""What a pod is given, and why. These are plain values, which msgspec can store."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from bayplan.placement.request import MEMORY, Hint, Nodes, peak


@dataclass(frozen=True, slots=True, order=True)
class MemoryShare:
    """Bytes of one type of memory on one NUMA node."""

    type: str
    numa_node: int
    bytes: int


@dataclass(frozen=True, slots=True)
class PagePromise:
    """Bytes of one size of huge page, which containers may take from any of these nodes."""

    type: str
    nodes: Nodes
    bytes: int


@dataclass(frozen=True, slots=True)
class Alternative:
    """NUMA nodes that lost, and why."""

    numa_nodes: tuple[int, ...]
    reason: str


@dataclass(frozen=True, slots=True, kw_only=True)
class ContainerPlacement:
    """The CPUs and memory that one container is given, with the reasons."""

    name: str
    init: bool = False
    cpus: tuple[int, ...] = ()
    """Exclusive CPUs; none for a container in the shared pool."""
    memory_nodes: tuple[int, ...] = ()
    """For cpuset.mems; none where its memory may be anywhere."""
    memory: tuple[MemoryShare, ...] = ()
    hints: dict[str, Hint] = field(default_factory=dict)
    """The merged hint to allocate each external plugin's resource with; none under policy none."""
    requests: dict[str, str] = field(default_factory=dict)
    reasons: tuple[str, ...] = ()
    alternatives: tuple[Alternative, ...] = ()
    aligned: bool = True
    """False if it was admitted away from its devices, or on more NUMA nodes than it needs."""

    @property
    def pages(self) -> tuple[PagePromise, ...]:
        shares = [each for each in self.memory if each.type != MEMORY]
        nodes = frozenset(self.memory_nodes or (each.numa_node for each in shares))
        return tuple(PagePromise(each.type, nodes, each.bytes) for each in shares)


@dataclass(frozen=True, slots=True, kw_only=True)
class Decision:
    """A pod is admitted or refused whole. A refused pod's containers hold nothing."""

    admitted: bool
    reason: str
    topology_policy: str
    containers: tuple[ContainerPlacement, ...] = ()
    would_fit: tuple[str, ...] = ()
    """For a refused pod: changes that have been tried, and would admit it now."""
    flags: tuple[str, ...] = ()
    """The limits of this decision, such as a bounded search."""


@dataclass(frozen=True, slots=True)
class Holdings:
    """What other pods hold."""

    cpus: frozenset[int] = frozenset()
    memory: tuple[MemoryShare, ...] = ()
    pages: tuple[PagePromise, ...] = ()
    """The huge pages in `memory`, by the nodes that their containers are confined to."""

    @classmethod
    def of(cls, decisions: Iterable[Decision]) -> "Holdings":
        return cls().adding(*decisions)

    def adding(self, *decisions: Decision) -> "Holdings":
        cpus = self.cpus.union(*(c.cpus for decision in decisions for c in decision.containers))
        memory = _by_place(self.memory)
        for decision in decisions:
            memory.update(peak((c.init, _by_place(c.memory)) for c in decision.containers))
        pages = by_set(self.pages)
        for decision in decisions:
            pages.update(peak((c.init, by_set(c.pages)) for c in decision.containers))
        return Holdings(
            cpus,
            tuple(MemoryShare(*key, size) for key, size in sorted(memory.items())),
            tuple(PagePromise(*key, size) for key, size in pages.items()),
        )

    @property
    def overreach(self) -> tuple[MemoryShare, ...]:
        """The huge pages that containers could take on each node, beyond their shares of it."""
        reach = _by_place(MemoryShare(p.type, n, p.bytes) for p in self.pages for n in p.nodes)
        return tuple(MemoryShare(*key, n) for key, n in (reach - _by_place(self.memory)).items())


def by_set(pages: Iterable[PagePromise]) -> Counter[tuple[str, Nodes]]:
    totals: Counter[tuple[str, Nodes]] = Counter()
    for each in pages:
        totals[each.type, each.nodes] += each.bytes
    return totals


def _by_place(shares: Iterable[MemoryShare]) -> Counter[tuple[str, int]]:
    totals: Counter[tuple[str, int]] = Counter()
    for share in shares:
        totals[share.type, share.numa_node] += share.bytes
    return totals
