"""The content of a service's usage file."""

from msgspec import Struct, field

SAMPLE_SECONDS = 5.0
CPU = "cpu"
"""The resource under which exclusive CPUs are listed."""


class HolderUsage(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One container's use of one GPU, or of its exclusive CPUs. None means not measured."""

    namespace: str
    pod: str
    uid: str
    container: str
    resource: str
    """As the pod asked for it."""
    id: str
    """The device's id, or a list of CPUs."""
    amount: float = 1.0
    """How many CPUs it holds, or what fraction of the card."""
    memory_bytes: int | None = None
    """Its share of the card's memory, or all of that."""
    shares: dict[str, int] = field(default_factory=dict)
    """The bytes of each of its shares, by an id that their other users have too."""
    memory_used_bytes: int | None = None
    busy: float | None = None
    """From 0 to 1: of the card's time, or the mean over its CPUs."""
    idle_since: float | None = None
    """The Unix time since which every sample has found it idle."""
    unmeasured: str = ""
    """Why figures are missing."""


class ServiceUsage(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One sample of all of a service's holders."""

    measured_at: float = 0.0
    holders: tuple[HolderUsage, ...] = ()
