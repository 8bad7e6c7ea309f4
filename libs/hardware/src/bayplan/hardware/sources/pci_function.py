"""One PCI function as sysfs shows it: its interfaces, its device nodes and its health."""

import posixpath
import re
from dataclasses import dataclass

from bayplan.hardware.host import Host
from bayplan.hardware.sources.device_nodes import natural
from bayplan.hardware.sources.sysfs import PCI_DEVICES

VFIO_CONTROL, RDMA_CONTROL = "/dev/vfio/vfio", "/dev/infiniband/rdma_cm"
_IFF_UP = 1
_REPRESENTOR = re.compile("(c[0-9]+)?(pf[0-9]+)?([vs]f[0-9]+)?|[0-9]+")
_NO_DMA_DRIVERS = ("", "pci-stub", "pcieport")
"""With VFIO's own, the drivers that the kernel allows in an IOMMU group that VFIO opens."""


def functions(host: Host) -> list["Function"]:
    return [Function(host, address) for address in host.names(PCI_DEVICES)]


@dataclass(frozen=True)
class Function:
    host: Host
    address: str

    @property
    def folder(self) -> str:
        return f"{PCI_DEVICES}/{self.address}"

    def hex(self, name: str) -> str:
        return self.host.read(f"{self.folder}/{name}").lower().removeprefix("0x")

    def link(self, name: str) -> str:
        return self.host.link_name(f"{self.folder}/{name}")

    def children(self, *patterns: str) -> list[str]:
        found = (self.host.glob(f"{self.folder}/{each}") for each in patterns)
        return [path for paths in found for path in sorted(paths, key=natural)]

    def names(self, *patterns: str) -> list[str]:
        return [posixpath.basename(path) for path in self.children(*patterns)]

    @property
    def parent(self) -> "Function | None":
        """The physical function of a VF."""
        return Function(self.host, address) if (address := self.link("physfn")) else None

    @property
    def siblings(self) -> list["Function"]:
        """The other functions of its card, such as a GPU's audio. A VF has none."""
        slot = self.address[:-1]
        others = (each for each in functions(self.host) if each.address[:-1] == slot)
        return [] if self.parent else [e for e in others if e != self and not e.parent]

    @property
    def has_vfs(self) -> bool:
        return self.hex("sriov_numvfs") not in ("", "0")

    @property
    def interface_folders(self) -> list[str]:
        """By port. An interface that has moved into a pod's namespace is no longer seen here.

        In switchdev mode a physical function also lists a representor for each VF; those are not
        its own.
        """
        folders = self.children("net/*", "virtio*/net/*")
        if len(folders) < 2:
            return folders
        own = [folder for folder in folders if not self._is_representor(folder)] or folders
        return sorted(own, key=lambda folder: natural(self.host.read(f"{folder}/dev_port")))

    def _is_representor(self, folder: str) -> bool:
        port = self.host.read(f"{folder}/phys_port_name")
        return bool(port and _REPRESENTOR.fullmatch(port))

    @property
    def interfaces(self) -> list[str]:
        return [posixpath.basename(folder) for folder in self.interface_folders]

    @property
    def on_vfio(self) -> bool:
        return "vfio" in self.link("driver")

    def sriov_info(self) -> dict[str, dict[str, str]]:
        """Its VFIO, UIO and RDMA nodes, as the SR-IOV plugin's _INFO variable names them."""
        info = {}
        if self.on_vfio and (group := self.link("iommu_group")):
            info["vfio"] = {"dev-mount": f"/dev/vfio/{group}", "mount": VFIO_CONTROL}
        for name in self.names("uio/uio*"):
            info["uio"] = {"mount": f"/dev/{name}"}
        for name in self.names("infiniband/*")[:1]:
            info["rdma"] = {"rdma_dev": name}
            for node in self.names("infiniband_verbs/*", "infiniband_mad/*"):
                kind = node.rstrip("0123456789")
                info["rdma"][node if kind in info["rdma"] else kind] = f"/dev/infiniband/{node}"
            if self.host.stat(RDMA_CONTROL):
                info["rdma"]["rdma_cm"] = RDMA_CONTROL
        return info

    def device_nodes(self) -> dict[str, str]:
        """The path of each on the host, by its path in a container."""
        paths = [v for part in self.sriov_info().values() for v in part.values() if v[0] == "/"]
        cards = [f"/dev/dri/{name}" for name in self.names("drm/card*", "drm/renderD*")]
        paths += cards
        paths += [f"/dev/accel/{name}" for name in self.names("accel/accel*")]
        paths += [f"/dev/{name}" for name in self.names("apex/apex_*")]
        if cards:
            # Some libraries find a GPU only by these links.
            links = self.host.glob(f"/dev/dri/by-path/pci-{self.address}-*")
            paths += [link for link in links if self.host.resolve(link) in cards]
        nodes = {path: path for path in paths}
        group = self.link("iommu_group")
        if f"/dev/vfio/{group}" in nodes and self._lacks_iommu(group):
            nodes[f"/dev/vfio/{group}"] = f"/dev/vfio/noiommu-{group}"
        return nodes

    def _lacks_iommu(self, group: str) -> bool:
        named = self.host.read(f"{self.folder}/iommu_group/name") == "vfio-noiommu"
        return named or bool(self.host.stat(f"/dev/vfio/noiommu-{group}"))

    def vfio_fault(self) -> str:
        if not self.on_vfio:
            return ""
        if not (group := self.link("iommu_group")):
            return "it has no IOMMU group; is the IOMMU on?"
        for address in self.host.names(f"{self.folder}/iommu_group/devices"):
            other = Function(self.host, address)
            if not other.on_vfio and (driver := other.link("driver")) not in _NO_DMA_DRIVERS:
                return (
                    f"its IOMMU group {group} cannot be opened while {address} is bound to "
                    f"{driver}; bind that to vfio-pci too"
                )
        return ""

    def link_fault(self) -> str:
        """A VF has its PF's link. Any other interface may be switched off until a pod takes it."""
        host, parent = self.host, self.parent
        folders = (parent or self).interface_folders
        for folder in folders:
            flags = host.read(f"{folder}/flags")
            off = re.fullmatch("0x[0-9a-f]+", flags) and not int(flags, 16) & _IFF_UP
            state = host.read(f"{folder}/operstate")
            if (off and not parent) or state not in ("down", "lowerlayerdown"):
                return ""
        return f"the link of {posixpath.basename(folders[0])} is down" if folders else ""
