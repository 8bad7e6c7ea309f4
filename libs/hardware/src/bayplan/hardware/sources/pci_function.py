"""One PCI function as sysfs shows it: its interfaces, its device nodes and its health."""

import posixpath
import re
from dataclasses import dataclass

from bayplan.hardware.device import BINDING
from bayplan.hardware.host import Host
from bayplan.hardware.sources.device_nodes import files_below, natural
from bayplan.hardware.sources.interface import Interface, binding_of
from bayplan.hardware.sources.sysfs import PCI_DEVICES

VFIO_CONTROL, RDMA_CONTROL = "/dev/vfio/vfio", "/dev/infiniband/rdma_cm"
IOMMUFD_CONTROL = "/dev/iommu"
DISK, NETWORK, DISPLAY, BRIDGE, SERIAL_BUS = "01", "02", "03", "06", "0c"
"""The first two digits of a class."""
_NOT_ITS_JOB = ("drm", "graphics", "mtd", "ptp", "uio", "vfio-dev", "watchdog")
_REPRESENTOR = re.compile("(c[0-9]+)?(pf[0-9]+)?([vs]f[0-9]+)?|[0-9]+")
_NO_DMA_DRIVERS = ("", "pci-stub", "pcieport")
"""With VFIO's own, the drivers that the kernel allows in an IOMMU group that VFIO opens."""


def functions(host: Host) -> list["Function"]:
    return [Function(host, address) for address in host.names(PCI_DEVICES)]


@dataclass(frozen=True)
class Function:
    """One PCI function. Every property reads sysfs afresh."""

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
        return bool(self.vfs)

    @property
    def vfs(self) -> list["Function"]:
        """Reading sriov_numvfs would block for as long as a write to it does."""
        if not self.host.stat(f"{self.folder}/sriov_numvfs"):
            return []
        return [each for each in functions(self.host) if each.link("physfn") == self.address]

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
    def interface_is_away(self) -> bool:
        """Whether its interface is in another network namespace, which leaves an empty folder."""
        folders = self.children("net", "virtio*/net")
        return bool(folders) and not any(map(self.host.names, folders))

    @property
    def binding(self) -> str:
        """Changes when its interface is destroyed. Empty for a function that has none to lose."""
        if folders := self.children("net", "virtio*/net"):
            return binding_of(self.host, folders[0])
        unbound = self.hex("class").startswith(NETWORK) and not self.link("driver")
        return f"{BINDING}none:{self.address}" if unbound else ""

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
        paths += self._driver_nodes()
        if self.on_vfio and self.host.stat(IOMMUFD_CONTROL):
            own = [f"/dev/vfio/devices/{name}" for name in self.names("vfio-dev/vfio*")]
            paths += [*own, IOMMUFD_CONTROL] if own and all(map(self.host.stat, own)) else []
        if cards:
            # Some libraries find a GPU only by these links.
            links = self.host.glob(f"/dev/dri/by-path/pci-{self.address}-*")
            paths += [link for link in links if self.host.resolve(link) in cards]
        nodes = {path: path for path in paths}
        group = self.link("iommu_group")
        if f"/dev/vfio/{group}" in nodes and self._lacks_iommu(group):
            nodes[f"/dev/vfio/{group}"] = f"/dev/vfio/noiommu-{group}"
        return nodes

    def _driver_nodes(self) -> list[str]:
        """Whatever an accelerator's or a capture card's driver has made, as <class>/<node>/dev."""
        if self.hex("class")[:2] in (DISK, NETWORK, DISPLAY, BRIDGE, SERIAL_BUS):
            return []  # Their nodes are the host's disks, screens and buses.
        found = []
        for file in files_below(self.host, self.folder, depth=2):
            match file.removeprefix(f"{self.folder}/").split("/"):
                case [class_, name, "dev"] if class_ not in _NOT_ITS_JOB:
                    event = self.host.read(f"{self.folder}/{class_}/{name}/uevent")
                    named = re.findall("(?m)^DEVNAME=(.+)", event) or [f"{class_}/{name}", name]
                    found += [path for each in named if self.host.stat(path := f"/dev/{each}")][:1]
        return found

    def _lacks_iommu(self, group: str) -> bool:
        named = self.host.read(f"{self.folder}/iommu_group/name") == "vfio-noiommu"
        return named or bool(self.host.stat(f"/dev/vfio/noiommu-{group}"))

    def vfio_fault(self) -> str:
        if not self.on_vfio:
            return ""
        if not (group := self.link("iommu_group")):
            return "it has no IOMMU group; is the IOMMU on?"
        for other in self.group_blockers():
            return (
                f"its IOMMU group {group} cannot be opened while {other.address} is bound to "
                f"{other.link('driver')}; bind that to vfio-pci too"
            )
        return ""

    def group_blockers(self) -> list["Function"]:
        """The members of its IOMMU group whose drivers keep VFIO from opening the group."""
        names = self.host.names(f"{self.folder}/iommu_group/devices")
        members = (Function(self.host, address) for address in names)
        return [e for e in members if not e.on_vfio and e.link("driver") not in _NO_DMA_DRIVERS]

    def link_fault(self) -> str:
        """A VF has its PF's link. Any other interface may be switched off until a pod takes it."""
        parent = self.parent
        ports = [Interface(self.host, folder) for folder in (parent or self).interface_folders]
        if not ports:
            files = (parent or self).children("infiniband/*/ports/*/state")
            down = files and all(self.host.read(each).endswith("DOWN") for each in files)
            return f"the link of {files[0].split('/')[-4]} is down" if down else ""
        if any((each.is_switched_off and not parent) or not each.is_down for each in ports):
            return ""
        return f"the link of {ports[0].name} is down"
