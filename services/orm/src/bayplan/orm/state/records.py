"""What the ORM remembers. `StoredState` is the checkpoint's format, so only add to it."""

from dataclasses import dataclass

from msgspec import Struct, field, structs

from bayplan.common.kube.objects import Pod
from bayplan.placement import ContainerPlacement, Decision, Hint, MemoryShare, NumaGrant

CPUSET_PROPERTIES = ("CpusetCpus", "CpusetMems")
DEVICE_PREFIX = "numa-"
"""With a NUMA node's id, the name of its device in a ResourceSlice."""


class PlacementRefusedError(Exception):
    """The message gives the reasons. Nothing is held, and a later try is planned afresh."""


class Allocation(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What an external plugin gave a container, of one resource."""

    plugin: str
    """The name of the plugin that gave it. A plugin may give other resources beside its own."""
    quantity: float = 0
    is_node_resource: bool = False
    is_scalar_resource: bool = False
    oci_property: str = ""
    result: str = ""
    hints: tuple[Hint, ...] | None = None


Allocations = dict[str, Allocation]
"""By resource name."""


class CpuGrant(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What the scheduler allocated to one request of a claim, and the CPUs chosen for it."""

    claim: str
    claim_uid: str
    request: str
    share_id: str = ""
    numa_node: int
    count: int
    """Of CPUs."""
    memory: dict[str, int] = field(default_factory=dict)
    """Bytes by type."""
    containers: tuple[str, ...] = ()
    """Those that name the request."""
    cpus: tuple[int, ...] = ()

    @property
    def device(self) -> str:
        return f"{DEVICE_PREFIX}{self.numa_node}"

    @property
    def amounts(self) -> NumaGrant:
        return NumaGrant(self.numa_node, self.count, self.memory)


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
    """Resource plugins to tell of the pod's end: all that were asked, even in vain."""
    unlocated: frozenset[str] = frozenset()
    """Containers placed without knowing where their devices are. A start plans them afresh."""
    refused_change: str = ""
    """Why a resize or another new plan was refused after `decision`, which stays in force."""
    refused_by: frozenset[str] = frozenset()
    """Resource plugins that had a part in its latest refusal. It is not admitted without them."""
    by_claim: bool = False
    """Its CPUs come from claims, in whatever mode."""
    grants: tuple[CpuGrant, ...] = ()
    """Empty for a refused pod, and after a lost checkpoint until the claims have been read."""
    mistakes: tuple[str, ...] = ()
    """What the pod's author should change."""
    pci_devices: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The addresses of each container's PCI devices, whose interrupts can be steered to it."""

    def grants_of(self, claim_uid: str) -> list[CpuGrant]:
        return [grant for grant in self.grants if grant.claim_uid == claim_uid]

    @property
    def holds_any(self) -> bool:
        return any(each.cpus or each.memory for each in self.decision.containers)

    def placement(self, container: str) -> ContainerPlacement | None:
        placed = self.decision.containers if self.decision.admitted else ()
        return next((each for each in placed if each.name == container), None)


def record_of(pod: Pod, decision: Decision, before: PodRecord | None) -> PodRecord:
    """The pod's record with a new decision. What plugins gave it is carried over."""
    if before:
        return structs.replace(before, decision=decision, refused_change="", refused_by=frozenset())
    namespace, name = pod.key
    return PodRecord(
        uid=pod.node_uid, namespace=namespace, name=name, static=pod.is_mirror, decision=decision
    )


class Reservation(Struct, frozen=True):
    """CPUs and memory that are kept from pods."""

    cpus: frozenset[int]
    memory: tuple[MemoryShare, ...]

    def __and__(self, other: "Reservation") -> "Reservation":
        sizes = {(each.type, each.numa_node): each.bytes for each in other.memory}
        memory = (
            MemoryShare(*place, min(each.bytes, sizes[place]))
            for each in self.memory
            if (place := (each.type, each.numa_node)) in sizes
        )
        return Reservation(self.cpus & other.cpus, tuple(memory))


class StoredState(Struct, frozen=True, kw_only=True):
    """All that the ORM keeps across a restart."""

    mode: str = ""
    """The mode that was in force; blank before the first run."""
    narrowed: bool = False
    """Whether the ORM has ever restricted a container here. Until then it writes no cgroup."""
    exempt: frozenset[str] = frozenset()
    """Ids of containers that were running before the mode was turned on."""
    pods: tuple[PodRecord, ...] = ()
    plugins: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """Each plugin that is expected, with the ended pods that it has yet to be told of."""
    never_offered: Reservation | None = None
    """What has been reserved whenever the mode was `claims`; None if it never was."""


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
