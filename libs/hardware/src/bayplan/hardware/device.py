"""A device, and what a container is given with it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

Attribute = str | int | bool


@dataclass(frozen=True, slots=True)
class DeviceNode:
    host_path: str
    container_path: str
    permissions: str = "rw"


@dataclass(frozen=True, slots=True)
class Mount:
    host_path: str
    container_path: str
    read_only: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Device:
    """One physical device, or one group that is handed out together. Replicas come later."""

    id: str
    """Unique within its resource, and the same after a replug or a reboot."""
    nodes: tuple[DeviceNode, ...] = ()
    mounts: tuple[Mount, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    cdi_names: tuple[str, ...] = ()
    """Devices of a vendor's own CDI specs: nvidia.com/gpu=0."""
    attributes: Mapping[str, Attribute] = field(default_factory=dict)
    """pciBusID and pcieRoot, where present, become Kubernetes' standard attributes."""
    numa_node: int | None = None
    fault: str = ""
    """Why it is unhealthy; empty when it is not."""

    @property
    def healthy(self) -> bool:
        return not self.fault
