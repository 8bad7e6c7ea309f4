"""What a driver implements, and the values that it gives the kit."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from bayplan.common.aio.latest import Latest
from bayplan.dra.claims import Ref, RefusedError
from bayplan.dra.classes import DeviceClass as DeviceClass

Attribute = str | int | bool


@dataclass(frozen=True, kw_only=True)
class Features:
    """The optional parts of a slice that this cluster keeps, and that its scheduler gets right."""

    taints: bool = False
    consumable_capacity: bool = False
    shared_counters: bool = False


class Capacity(NamedTuple):
    """On a shareable device, a request takes `default` or what it names, rounded up to `step`."""

    value: int
    default: int = 0
    minimum: int = 0
    step: int = 0


class CounterUse(NamedTuple):
    """Devices that draw on one counter can be allocated only while their amounts fit its total."""

    counter: str
    total: int
    amount: int


@dataclass(frozen=True, slots=True, kw_only=True)
class SliceDevice:
    """One entry of a slice. It is left out where the cluster lacks a feature that it uses."""

    name: str
    attributes: Mapping[str, Attribute] = field(default_factory=dict)
    capacity: Mapping[str, Capacity] = field(default_factory=dict)
    shareable: bool = False
    """Several claims may have it at once, while its capacities last."""
    taints: tuple[str, ...] = ()
    """Keys, without the driver's name. Each keeps new claims off, and leaves holders alone."""
    consumes: tuple[CounterUse, ...] = ()


@dataclass(frozen=True, kw_only=True)
class PreparedDevice:
    """Tells kubelet which CDI devices stand for one result of a claim's allocation."""

    request: str
    pool: str
    name: str
    cdi_names: tuple[str, ...]
    share_id: str = ""


class Driver(Protocol):
    """Says which devices and classes a node has, and prepares claims for them."""

    @property
    def changed(self) -> Latest[Any]:
        """Changes whenever `devices` or `classes` would answer differently."""

    @property
    def health(self) -> Latest[Mapping[str, str]]:
        """For kubelet, by device: why it is unhealthy, or an empty string."""

    def devices(self, features: Features) -> Iterable[SliceDevice]:
        """Every device, in the order in which the scheduler should try them."""

    def classes(self) -> Sequence[DeviceClass]:
        """The DeviceClasses to create. With none, it is ready even on a cluster without DRA."""

    async def prepare(
        self, claims: Sequence[Ref]
    ) -> Mapping[str, Sequence[PreparedDevice] | RefusedError]:
        """An outcome for each claim, by UID. Kubelet repeats calls, so it must be idempotent."""

    async def unprepare(self, claims: Sequence[Ref]) -> Mapping[str, RefusedError | None]:
        """An error or None for each claim, by UID. A claim that is unknown or deleted succeeds."""
