"""The operator's choices: the inventory's `placement` section, in the planner's terms."""

from dataclasses import dataclass
from enum import StrEnum

from bayplan.common.errors import ConfigError
from bayplan.hardware.inventory.placement import CPU_OPTION_CONFLICTS, PlacementConfig
from bayplan.placement.decision import MemoryShare
from bayplan.placement.request import memory_type


class Policy(StrEnum):
    """How strictly CPUs, memory and devices must share nodes."""

    NONE = "none"
    BEST_EFFORT = "best-effort"
    RESTRICTED = "restricted"
    SINGLE_NUMA_NODE = "single-numa-node"
    NUMERIC = "numeric"


class Scope(StrEnum):
    """Whether containers are aligned one by one, or a pod as a whole."""

    CONTAINER = "container"
    POD = "pod"


class CpuOption(StrEnum):
    """An option of kubelet's static CPU policy."""

    FULL_CORES = "full-pcpus-only"
    ACROSS_NUMA = "distribute-cpus-across-numa"
    ACROSS_CORES = "distribute-cpus-across-cores"
    ALIGN_BY_L3 = "prefer-align-cpus-by-uncorecache"


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """How to place pods, and what to keep from them."""

    topology_policy: Policy = Policy.BEST_EFFORT
    topology_scope: Scope = Scope.CONTAINER
    prefer_closest_numa_nodes: bool = False
    allow_pod_policy: bool = True
    reserved_cpus: frozenset[int] | None = None
    """Never given out exclusively. None means the lowest core."""
    cpu_options: frozenset[CpuOption] = frozenset()
    reserved_memory: tuple[MemoryShare, ...] = ()

    def __post_init__(self) -> None:
        for one, other in CPU_OPTION_CONFLICTS:
            if one in self.cpu_options and other in self.cpu_options:
                raise ConfigError(f"the CPU options {one} and {other} cannot be used together")

    @classmethod
    def from_config(cls, config: PlacementConfig) -> "Settings":
        """Never fails for an inventory that has loaded. The mode goes to `pod_request` instead."""
        return cls(
            topology_policy=Policy(config.topology_policy),
            topology_scope=Scope(config.topology_scope),
            prefer_closest_numa_nodes=config.prefer_closest_numa_nodes,
            allow_pod_policy=config.allow_pod_policy,
            reserved_cpus=config.reserved_cpus,
            cpu_options=frozenset(map(CpuOption, config.cpu_options)),
            reserved_memory=tuple(
                MemoryShare(memory_type(name), reserved.numa_node, size)
                for reserved in config.reserved_memory
                for name, size in reserved.limits.items()
            ),
        )
