"""What sysfs says about where a device sits."""

import os
import posixpath
import re
import stat
from collections.abc import Iterator
from typing import NamedTuple

from bayplan.hardware.device import Attribute
from bayplan.hardware.host import Host

PCI_DEVICES = "/sys/bus/pci/devices"
PCI_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


class Locality(NamedTuple):
    numa_node: int | None
    attributes: dict[str, Attribute]


def locality(host: Host, folder: str) -> Locality:
    """That of the nearest PCI device at or above a sysfs folder. A USB device has no bus id."""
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


def node_locality(host: Host, path: str) -> Locality:
    status = host.stat(path)
    if not status or not is_device(status):
        return Locality(None, {})
    kind = "char" if stat.S_ISCHR(status.st_mode) else "block"
    return locality(host, f"/sys/dev/{kind}/{os.major(status.st_rdev)}:{os.minor(status.st_rdev)}")


def is_device(status: os.stat_result) -> bool:
    return stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode)


def nodes_at(host: Host, path: str) -> list[str]:
    """The path itself, or what is in it if it is a folder."""
    status = host.stat(path)
    return list(files_below(host, path)) if status and stat.S_ISDIR(status.st_mode) else [path]


def files_below(host: Host, folder: str, *, depth: int = 6) -> Iterator[str]:
    """Every file that is not a symlink, in order. No link is followed: sysfs has loops."""
    try:
        with os.scandir(host.path(folder)) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
    except OSError:
        return
    host.folders.add(host.resolve(folder))
    for entry in entries:
        path = posixpath.join(folder, entry.name)
        if entry.is_symlink():
            continue
        if not entry.is_dir():
            yield path
        elif depth:
            yield from files_below(host, path, depth=depth - 1)
