"""The inventory's `placement` section: the ORM's settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal

from bayplan.common.cpulist import parse_cpulist
from bayplan.common.quantity import parse_quantity
from bayplan.hardware.inventory.remedy import Remedy

Mode = Literal["observe", "annotated", "all", "claims"]
TopologyPolicy = Literal["none", "best-effort", "restricted", "single-numa-node", "numeric"]
CpuOption = Literal[
    "full-pcpus-only",
    "distribute-cpus-across-numa",
    "distribute-cpus-across-cores",
    "prefer-align-cpus-by-uncorecache",
]
CPU_OPTION_CONFLICTS: tuple[tuple[CpuOption, CpuOption], ...] = (
    ("distribute-cpus-across-cores", "full-pcpus-only"),
    ("distribute-cpus-across-cores", "distribute-cpus-across-numa"),
    ("distribute-cpus-across-cores", "prefer-align-cpus-by-uncorecache"),
    ("distribute-cpus-across-numa", "prefer-align-cpus-by-uncorecache"),
)


def parse_reserved_cpus(text: str) -> frozenset[int]:
    return frozenset() if text.strip().lower() == "none" else parse_cpulist(text)


def _parse_bytes(text: str) -> int:
    if (amount := parse_quantity(text)) < 0:
        raise ValueError(f"{text!r} is negative")
    return int(amount)


def _parse_memory_type(text: str) -> str:
    if text.startswith("hugepages-"):
        if _parse_bytes(text.removeprefix("hugepages-")) < 1:
            raise ValueError(f"{text[:80]!r} must give the size of a page, as hugepages-2Mi does")
    elif text != "memory":
        raise ValueError(f"{text[:80]!r} must be memory, or huge pages such as hugepages-2Mi")
    return text


@dataclass(frozen=True, kw_only=True)
class ReservedMemory:
    """As in kubelet's own configuration."""

    numa_node: int
    limits: Mapping[Annotated[str, _parse_memory_type], Annotated[int, _parse_bytes]] = field(
        default_factory=dict
    )
    """Bytes by type: memory, hugepages-2Mi."""


@dataclass(frozen=True, kw_only=True)
class PlacementConfig:
    """How the ORM gives pods CPUs and memory."""

    mode: Mode = "annotated"
    """Which pods get exclusive CPUs: none, those that ask by annotation, all that meet kubelet's
    rule, or those with a claim on the class cpus.bayplan.dev."""
    on_refusal: Remedy = field(default_factory=Remedy)
    """What is done about a pod that is bound to the node but cannot be placed."""
    topology_policy: TopologyPolicy = "best-effort"
    """How strictly CPUs, memory and devices must share NUMA nodes."""
    topology_scope: Literal["container", "pod"] = "container"
    """What is aligned as one."""
    prefer_closest_numa_nodes: bool = False
    """Break ties between sets of NUMA nodes by distance."""
    allow_pod_policy: bool = True
    """Whether a pod's annotation may choose its own policy."""
    reserved_cpus: Annotated[frozenset[int], parse_reserved_cpus] | None = None
    """Never exclusive: a list such as 0-1,8, or none. Unset means the lowest core."""
    cpu_options: tuple[CpuOption, ...] = ()
    """Kubelet's static policy options."""
    reserved_memory: tuple[ReservedMemory, ...] = ()
    """Memory that is kept from pods, by NUMA node."""
    interrupts: Literal["leave", "steer"] = "leave"
    """Whether a pod's devices interrupt its exclusive CPUs, and nothing else does."""

    def __post_init__(self) -> None:
        for one, other in CPU_OPTION_CONFLICTS:
            if one in self.cpu_options and other in self.cpu_options:
                raise ValueError(f"the CPU options {one} and {other} cannot be used together")
