"""What a pod asks for, in the planner's terms."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from bayplan.common.quantity import format_bytes, units

CPU, MEMORY, HUGE_PAGES = "cpu", "memory", "hugepages-"
Nodes = frozenset[int]
Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True, slots=True)
class Hint:
    """NUMA nodes from which a resource could be served. None means any."""

    nodes: frozenset[int] | None
    preferred: bool


@dataclass(frozen=True, slots=True)
class DeviceLocality:
    """A device that a container has been given. With several nodes, any one of them is near."""

    resource: str
    numa_nodes: tuple[int, ...]
    id: str = ""
    """Only for naming the device in advice."""


@dataclass(frozen=True, slots=True)
class NumaGrant:
    """Amounts of one NUMA node that the scheduler has allocated to a claim, or may allocate."""

    numa_node: int
    cpus: int = 0
    memory: Mapping[str, int] = field(default_factory=dict)
    """Bytes by type: "memory" or "hugepages-2Mi"."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ContainerRequest:
    """What one container needs, and what it should be near."""

    name: str
    init: bool = False
    """An ordinary init container, which ends before the next starts. A sidecar is not one."""
    cpus: int = 0
    """Exclusive CPUs. With none, it runs in the shared pool."""
    memory: Mapping[str, int] = field(default_factory=dict)
    """Bytes to set aside on NUMA nodes, by type: "memory" or "hugepages-2Mi"."""
    grants: tuple[NumaGrant, ...] = ()
    """From its claims. They replace `cpus` and `memory`, and no topology policy applies."""
    devices: tuple[DeviceLocality, ...] = ()
    hints: Mapping[str, Sequence[Hint] | None] = field(default_factory=dict)
    """From external plugins, by resource: None for no preference, empty for "impossible".

    The key "cpu" or "memory" replaces that built-in resource, which then gives out nothing.
    """
    current_cpus: frozenset[int] = frozenset()
    current_memory_nodes: frozenset[int] = frozenset()
    """Where it runs now, if it is planned again. It stays there if it can, or else near."""
    sibling_nodes: frozenset[int] = frozenset()
    """Where the pod's containers run that are left out of the request. Pod scope keeps to them."""
    requests: Mapping[str, str] = field(default_factory=dict)
    """The quantities as written, passed on to the decision."""
    why_shared: str = "it asks for no exclusive CPUs"

    @property
    def needs_a_place(self) -> bool:
        return bool(self.cpus or self.memory or self.hints or self.grants)


@dataclass(frozen=True, slots=True, kw_only=True)
class PodRequest:
    """What a pod needs. It is admitted or refused whole."""

    containers: tuple[ContainerRequest, ...]
    """In the order in which they start: init containers and sidecars, then the others."""
    topology_policy: str = ""
    """The pod's own choice, as its author wrote it."""


def peak(containers: Iterable[tuple[bool, Mapping[Key, int]]]) -> Counter[Key]:
    """The most that a pod uses at once, from each container's (is init, amounts) in order."""
    most: Counter[Key] = Counter()
    running: Counter[Key] = Counter()
    for init, amounts in containers:
        now = running + Counter(amounts)
        most |= now
        running = running if init else now
    return most


def memory_type(name: str) -> str:
    """A memory resource's usual spelling: hugepages-2048Ki becomes hugepages-2Mi."""
    if name != MEMORY:
        with suppress(ValueError):
            return HUGE_PAGES + format_bytes(units(name.removeprefix(HUGE_PAGES)))
    return name
