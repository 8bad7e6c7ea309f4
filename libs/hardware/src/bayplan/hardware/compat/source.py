"""generic-device-plugin's groups, found and named exactly as that program does.

Running pods hold its ids, so its quirks are kept: replicas have ids of their own, a replugged USB
device gets a new id, and matches are paired by position.
"""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from bayplan.hardware.device import Device, DeviceNode, Mount
from bayplan.hardware.host import Host
from bayplan.hardware.inventory.resource import MAX_REPLICAS
from bayplan.hardware.sources.device_nodes import nodes_at
from bayplan.hardware.sources.fields import AbsolutePath, HexId, Permissions, placed
from bayplan.hardware.sources.usb_device import attached


@dataclass(frozen=True, kw_only=True)
class GenericPath:
    """One glob of a group."""

    path: AbsolutePath
    mount_path: str = ""
    type: Literal["Device", "Mount"] = "Device"
    permissions: Permissions = "mrw"
    read_only: bool = False
    limit: int = 1
    optional: bool = False


@dataclass(frozen=True, kw_only=True)
class GenericUsb:
    """One USB selector of a group."""

    vendor: HexId
    product: HexId
    serial: str = ""


@dataclass(frozen=True, kw_only=True)
class Group:
    """Paths, or USB devices, that are allocated together."""

    count: int = 1
    paths: tuple[GenericPath, ...] = ()
    usb: tuple[GenericUsb, ...] = ()

    def __post_init__(self) -> None:
        if self.paths and self.usb:
            raise ValueError("a group has paths or usb, not both; make it two groups")
        if self.count > MAX_REPLICAS:
            raise ValueError(f"count must be at most {MAX_REPLICAS:,}: kubelet takes at most 4 MiB")


@dataclass(frozen=True)
class Generic:
    """Finds the devices of one of generic-device-plugin's resources."""

    groups: tuple[Group, ...]

    def scan(self, host: Host) -> Iterator[Device]:
        for group in self.groups:
            for parts in _usb_sets(host, group) if group.usb else _path_sets(host, group):
                yield from _replicas(host, parts, group.count or 1)


_Part = tuple[GenericPath, str]


def _path_sets(host: Host, group: Group) -> list[list[_Part]]:
    found = [(each, host.glob(each.path)) for each in group.paths]
    for each, matches in found:
        if not matches:
            host.note(f"nothing matches {each.path}")
    found = [(each, matches) for each, matches in found if matches or not each.optional]
    longest = max((len(matches) for _, matches in found), default=0)
    length = min([longest, *(len(matches) * (each.limit or 1) for each, matches in found)])
    return [[(each, paths[n % len(paths)]) for each, paths in found] for n in range(length)]


def _usb_sets(host: Host, group: Group) -> list[list[_Part]]:
    plugged = attached(host)
    nodes = [
        device.node
        for wanted in group.usb
        for device in plugged
        if (device.vendor, device.product) == (wanted.vendor, wanted.product)
        and wanted.serial in ("", device.serial)
    ]
    if not nodes:
        host.note(f"no USB device is {' or '.join(f'{u.vendor}:{u.product}' for u in group.usb)}")
        return []
    return [[(GenericPath(path=node, permissions="rw"), node) for node in nodes]]


def _replicas(host: Host, parts: Sequence[_Part], count: int) -> Iterator[Device]:
    inside = [(each, path, placed(path, each.mount_path.strip())) for each, path in parts]
    nodes = tuple(DeviceNode(p, to, e.permissions) for e, p, to in inside if e.type == "Device")
    mounts = tuple(Mount(p, to, e.read_only) for e, p, to in inside if e.type == "Mount")
    paths = os.fsencode("".join(path for _, path in parts))
    hardware = frozenset(host.resolve(p) for node in nodes for p in nodes_at(host, node.host_path))
    for replica in range(count):
        yield Device(
            id=hashlib.sha1(b"%d%s" % (replica, paths), usedforsecurity=False).hexdigest(),
            nodes=nodes,
            mounts=mounts,
            attributes={"path": parts[0][1]},
            hardware=hardware,
        )
