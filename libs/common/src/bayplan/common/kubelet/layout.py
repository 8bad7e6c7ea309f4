"""Where kubelet keeps things."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class KubeletLayout:
    """Gives the paths of kubelet's folders and sockets below its root folder."""

    root: Path

    @property
    def device_plugins(self) -> Path:
        return self.root / "device-plugins"

    @property
    def device_checkpoint(self) -> Path:
        return self.device_plugins / "kubelet_internal_checkpoint"

    @property
    def plugins(self) -> Path:
        return self.root / "plugins"

    @property
    def plugins_registry(self) -> Path:
        return self.root / "plugins_registry"

    @property
    def pod_resources_socket(self) -> Path:
        return self.root / "pod-resources" / "kubelet.sock"


def pod_cgroup_dir(pod_uid: str, qos_class: str, *, systemd: bool) -> str:
    """Relative to the cgroup root. A static pod's is named after `Pod.node_uid`."""
    tier = [] if qos_class == "Guaranteed" else [qos_class.lower()]
    levels = ["kubepods", *tier, f"pod{pod_uid}"]
    if not systemd:
        return "/".join(levels)
    names = [level.replace("-", "_") for level in levels]
    return "/".join(f"{'-'.join(names[: depth + 1])}.slice" for depth in range(len(names)))
