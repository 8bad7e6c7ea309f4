"""What the ORM remembers. `State` is the checkpoint's format, so only add to it."""

from dataclasses import dataclass

from msgspec import Struct, field

from bayplan.placement import ContainerPlacement, Decision, Hint


class PlacementRefusedError(Exception):
    """The message gives the reasons. Nothing is held, and a later try is planned afresh."""


class Allocation(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What an external plugin gave a container, of one resource."""

    plugin: str
    """Its own resource name, which is not this one's if this one accompanies it."""
    quantity: float = 0
    is_node_resource: bool = False
    is_scalar_resource: bool = False
    oci_property: str = ""
    result: str = ""
    hints: tuple[Hint, ...] | None = None


Allocations = dict[str, Allocation]
"""By resource name."""


class PodRecord(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A pod that holds something, or was refused."""

    uid: str
    namespace: str
    name: str
    static: bool = False
    decision: Decision
    allocations: dict[str, Allocations] = field(default_factory=dict)
    """By container name."""
    plugins: frozenset[str] = frozenset()
    """Those that must be told when the pod ends. One that never answered may hold something too."""
    unlocated: frozenset[str] = frozenset()
    """Containers placed without knowing where their devices are. A start plans them afresh."""

    def placement(self, container: str) -> ContainerPlacement | None:
        placed = self.decision.containers if self.decision.admitted else ()
        return next((each for each in placed if each.name == container), None)


class State(Struct, frozen=True, kw_only=True):
    mode: str = ""
    """The mode that was in force; blank before the first run."""
    narrowed: bool = False
    """Whether the ORM has ever restricted a container here. Until then it writes no cgroup."""
    exempt: frozenset[str] = frozenset()
    """Ids of containers that were running before the mode was turned on."""
    pods: tuple[PodRecord, ...] = ()
    plugins: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """Each plugin that is expected, with the ended pods that it has yet to be told of."""


@dataclass(frozen=True, slots=True)
class Confinement:
    """What a container's cgroup should say. An empty set leaves that part alone."""

    cpus: frozenset[int] = frozenset()
    mems: frozenset[int] = frozenset()
    exclusive: bool = False
    quota_millis: int = 0
    """To put back, on a container that has lost its exclusive CPUs."""

    def __bool__(self) -> bool:
        return bool(self.cpus or self.mems)
