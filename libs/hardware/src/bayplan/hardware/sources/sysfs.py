"""What sysfs says about where a device sits."""

import posixpath
import re
from collections.abc import Iterable
from typing import NamedTuple

from bayplan.hardware.device import Attribute
from bayplan.hardware.host import Host, device_number
from bayplan.hardware.sources import amd, nvidia

PCI_DEVICES = "/sys/bus/pci/devices"
PCI_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


class Locality(NamedTuple):
    """Where a device sits in the machine."""

    numa_node: int | None
    attributes: dict[str, Attribute]
    """pcieRoot and pciBusID, where they apply."""


def locality(host: Host, folder: str) -> Locality:
    """Where the nearest PCI device at or above a sysfs folder is. USB gets no pciBusID."""
    parts = host.resolve(folder).split("/")
    depths = [depth for depth, part in enumerate(parts) if PCI_ADDRESS.fullmatch(part)]
    if not depths:
        return Locality(None, {})
    attributes: dict[str, Attribute] = {}
    if root := next((part for part in parts if re.fullmatch("pci[0-9a-f]+:[0-9a-f]+", part)), ""):
        attributes["pcieRoot"] = root
    if not any(part.startswith("usb") for part in parts[depths[-1] :]):
        attributes["pciBusID"] = parts[depths[-1]]
    node = host.read("/".join([*parts[: depths[-1] + 1], "numa_node"]))
    return Locality(int(node) if node.isdecimal() else None, attributes)


def nodes_locality(host: Host, paths: Iterable[str]) -> Locality:
    """The locality of the first device node that has one. Control nodes (/dev/kfd) have none.

    A device that spans NUMA nodes is on none.
    """
    found = (_node_locality(host, path) for path in paths)
    places = [place for place in found if place.attributes]
    spans = len({place.numa_node for place in places} - {None}) > 1
    return places[0] if places and not spans else Locality(None, {})


def _node_locality(host: Host, path: str) -> Locality:
    folder = sysfs_folder(host, path)
    if amd.PARTITION_FOLDER in folder and (part := amd.partition_at(host, path)):
        folder = f"{PCI_DEVICES}/{part.address}"
    return locality(host, folder) if folder else Locality(None, {})


def plug_proof(host: Host, path: str) -> str:
    """A file that goes with this plug of a device node; empty if sysfs does not know the node.

    That is its raw USB node. Off USB it is in sysfs, under the device's place and the node's name.
    """
    own = folder = sysfs_folder(host, path)
    while "/usb" in folder:
        bus, number = (host.read(f"{folder}/{name}") for name in ("busnum", "devnum"))
        if bus.isdecimal() and number.isdecimal():
            raw = f"/dev/bus/usb/{int(bus):03}/{int(number):03}"
            return raw if host.stat(raw) else ""
        folder = posixpath.dirname(folder)
    return f"{own}/uevent" if own and host.stat(f"{own}/uevent") else ""


def sysfs_folder(host: Host, path: str) -> str:
    """The real folder that describes a device node; empty if there is none."""
    real = host.resolve(path)
    parent, name = posixpath.split(real)
    # The nodes of NVIDIA's driver and of VFIO do not lead to their PCI function by number.
    if address := nvidia.address_of_node(host, real):
        folders = [f"{PCI_DEVICES}/{address}"]
    elif parent == "/dev/vfio":
        group = f"/sys/kernel/iommu_groups/{name.removeprefix('noiommu-')}/devices"
        folders = [f"{group}/{address}" for address in host.names(group)[-1:]]
    elif number := device_number(host.stat(path)):
        folders = [f"/sys/dev/{'char' if number[0] == 'c' else 'block'}/{number[1:]}"]
    else:
        folders = [f"/sys/class/drm/{name}"] if parent == "/dev/dri" else []
    resolved = (host.resolve(folder) for folder in folders)
    return next((folder for folder in resolved if folder.startswith("/sys/devices/")), "")
