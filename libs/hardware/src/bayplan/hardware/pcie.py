"""Where devices sit in the PCIe tree, and how near they are to each other."""

import itertools
import re

from bayplan.hardware.device import Device
from bayplan.hardware.sources.sysfs import PCI_ADDRESS

ACROSS_ROOT_PORTS, ACROSS_ROOTS, ACROSS_NUMA_NODES = 50, 100, 200
_ROOT = re.compile("pci[0-9a-f]+:[0-9a-f]+")


def pcie_path(folder: str) -> tuple[str, ...]:
    """The root complex, each bridge and the function, from the function's real path in sysfs."""
    parts = folder.split("/")
    addresses = tuple(filter(PCI_ADDRESS.fullmatch, parts))
    return (*filter(_ROOT.fullmatch, parts),)[:1] + addresses if addresses else ()


def pcie_switch(path: tuple[str, ...]) -> str:
    """The upstream port of the outermost switch on a path; empty if there is no switch.

    A switch is two bridges below a root port. Switches nest, and many cards have one built in, so
    only the outermost says whether two devices can talk without the root complex.
    """
    return path[2] if len(path) >= 5 else ""


def pcie_distance(one: Device, other: Device) -> int:
    """Lower is nearer: the links between two devices on one switch, or else one of the constants.

    A device whose place is not known is as far as its NUMA node says.
    """
    pairs = zip(one.pcie_path, other.pcie_path, strict=False)
    shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    if shared > 1:
        return len(one.pcie_path) + len(other.pcie_path) - 2 * shared
    if shared:
        return ACROSS_ROOT_PORTS
    return ACROSS_ROOTS if one.numa_node == other.numa_node else ACROSS_NUMA_NODES
