"""`pci`: PCI functions, as SR-IOV workloads and Multus expect them."""

import json
import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated

from bayplan.hardware.device import Attribute, Device
from bayplan.hardware.host import Host
from bayplan.hardware.sources.fields import Access, HexId, hex_digits
from bayplan.hardware.sources.sysfs import PCI_ADDRESS, PCI_DEVICES, locality

VFIO_CONTROL, RDMA_CONTROL = "/dev/vfio/vfio", "/dev/infiniband/rdma_cm"
_IFF_UP = 1


def _parse_class(text: str) -> str:
    return hex_digits(text, 2, 4, 6)


def _full_address(text: str) -> str:
    """lspci leaves out the domain when it is zero."""
    address = f"0000:{text}" if text.count(":") == 1 else text
    return address.lower() if PCI_ADDRESS.fullmatch(address.lower()) else text


def _parse_address(text: str) -> str:
    if not PCI_ADDRESS.fullmatch(address := _full_address(text.strip())):
        raise ValueError(f"{text[:80]!r} is not a PCI address; write it like 0000:3b:00.1")
    return address


@dataclass(frozen=True)
class _Function:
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
        return [path for each in patterns for path in self.host.glob(f"{self.folder}/{each}")]

    def names(self, *patterns: str) -> list[str]:
        return [posixpath.basename(path) for path in self.children(*patterns)]

    @property
    def interfaces(self) -> list[str]:
        """Folders. One that has moved into a pod's namespace is no longer seen here."""
        return self.children("net/*", "virtio*/net/*")

    @property
    def parent(self) -> "_Function | None":
        return _Function(self.host, address) if (address := self.link("physfn")) else None

    @property
    def known_as(self) -> list[str]:
        return [self.address, *map(posixpath.basename, self.interfaces)]


@dataclass(frozen=True, kw_only=True)
class Pci(Access):
    vendor: tuple[HexId, ...] = ()
    """In hex, as lspci -n shows it."""
    device: tuple[HexId, ...] = ()
    """In hex."""
    class_: tuple[Annotated[str, _parse_class], ...] = ()
    """The first 2, 4 or 6 hex digits of the class: 02 is any network controller."""
    driver: tuple[str, ...] = ()
    """The driver that it is bound to: vfio-pci."""
    physical_function: tuple[Annotated[str, _full_address], ...] = ()
    """Only the VFs of this PF, by interface name or address."""
    address: tuple[Annotated[str, _parse_address], ...] = ()
    """Only these functions."""
    link_health: bool = True
    """Whether a link that is down makes it unhealthy."""

    def __post_init__(self) -> None:
        if not any(wanted for _, wanted, _ in self._tests()):
            raise ValueError("this would match every PCI device; add vendor, class or address")

    def scan(self, host: Host) -> Iterator[Device]:
        functions = [_Function(host, address) for address in host.names(PCI_DEVICES)]
        for key, wanted, values in self._tests():
            if not wanted:
                continue
            found = [(each, values(each)) for each in functions]
            functions = [each for each, its in found if not set(its).isdisjoint(wanted)]
            if not functions:
                there = ", ".join(sorted({its[-1] for _, its in found if its and its[-1]})[:20])
                host.note(
                    f"no PCI device that fits the other keys has {key} {' or '.join(wanted)}; "
                    f"found: {there or 'none'}"
                )
                return
        for each in functions:
            if each.hex("sriov_numvfs") not in ("", "0") and not self.address:
                host.note(f"{each.address} is left out: its VFs depend on it")
            else:
                yield self._device(each)

    def _tests(self) -> list[tuple[str, tuple[str, ...], Callable[[_Function], list[str]]]]:
        return [
            ("address", self.address, lambda f: [f.address]),
            ("vendor", self.vendor, lambda f: [f.hex("vendor")]),
            ("device", self.device, lambda f: [f.hex("device")]),
            ("class", self.class_, lambda f: [f.hex("class")[:n] for n in (2, 4, 6)]),
            (
                "physicalFunction",
                self.physical_function,
                lambda f: f.parent.known_as if f.parent else [],
            ),
            ("driver", self.driver, lambda f: [f.link("driver")]),
        ]

    def _device(self, function: _Function) -> Device:
        address, parent = function.address, function.parent
        numa_node, where = locality(function.host, function.folder)
        info = _access(function)
        paths = [value for part in info.values() for value in part.values() if value[0] == "/"]
        paths += [f"/dev/dri/{name}" for name in function.names("drm/card*", "drm/renderD*")]
        attributes: dict[str, Attribute] = {
            "vendor": function.hex("vendor"),
            "device": function.hex("device"),
            "class": function.hex("class"),
            "driver": function.link("driver"),
            "iommuGroup": function.link("iommu_group"),
            "interface": "".join(function.known_as[1:2]),
            "rdma": info.get("rdma", {}).get("rdma_dev", ""),
            "pfBusID": parent.address if parent else "",
            "pfInterface": "".join(parent.known_as[1:2]) if parent else "",
            "type": "gpu" if function.hex("class").startswith("03") else "",
        }
        variable = "PCIDEVICE_" + re.sub("[./]", "_", function.host.resource.upper())
        return Device(
            id=address,
            nodes=tuple(self.node(path) for path in paths),
            env={
                variable: address,
                f"{variable}_INFO": json.dumps(
                    {address: {"generic": {"deviceID": address}, **info}}
                ),
            },
            attributes={k: v for k, v in attributes.items() if v} | where | {"pciBusID": address},
            numa_node=numa_node,
            fault=_vfio_fault(function) or (_link_fault(function) if self.link_health else ""),
            hardware=frozenset([f"pci:{address}", *paths]) - {VFIO_CONTROL, RDMA_CONTROL},
        )


def _access(function: _Function) -> dict[str, dict[str, str]]:
    """Its nodes, under the names that the SR-IOV plugin's _INFO variable gives them."""
    host, info = function.host, {}
    if "vfio" in function.link("driver") and (group := function.link("iommu_group")):
        name = f"noiommu-{group}" if host.stat(f"/dev/vfio/noiommu-{group}") else group
        info["vfio"] = {"dev-mount": f"/dev/vfio/{name}", "mount": VFIO_CONTROL}
    for name in function.names("uio/uio*"):
        info["uio"] = {"mount": f"/dev/{name}"}
    for name in function.names("infiniband/*")[:1]:
        nodes = function.names("infiniband_verbs/*", "infiniband_mad/*")
        info["rdma"] = {"rdma_dev": name}
        for node in nodes:
            kind = node.rstrip("0123456789")
            info["rdma"][node if kind in info["rdma"] else kind] = f"/dev/infiniband/{node}"
        if host.stat(RDMA_CONTROL):
            info["rdma"]["rdma_cm"] = RDMA_CONTROL
    return info


def _vfio_fault(function: _Function) -> str:
    if "vfio" in function.link("driver") and not function.link("iommu_group"):
        return "it has no IOMMU group; is the IOMMU on?"
    return ""


def _link_fault(function: _Function) -> str:
    """A VF has its PF's link. An interface that waits, switched off, for a pod is not at fault."""
    host, parent = function.host, function.parent
    interfaces = (parent or function).interfaces
    for folder in interfaces:
        flags = host.read(f"{folder}/flags")
        waiting = not parent and re.fullmatch("0x[0-9a-f]+", flags) and not int(flags, 16) & _IFF_UP
        if waiting or host.read(f"{folder}/operstate") not in ("down", "lowerlayerdown"):
            return ""
    return f"the link of {posixpath.basename(interfaces[0])} is down" if interfaces else ""
