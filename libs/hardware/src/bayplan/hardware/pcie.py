"""Where devices sit in the PCIe tree."""

import re

from bayplan.hardware.sources.sysfs import PCI_ADDRESS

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
