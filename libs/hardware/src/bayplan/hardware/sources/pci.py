"""`pci`: PCI functions, as SR-IOV workloads and Multus expect them."""

import json
import re
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated

from bayplan.hardware.device import Attribute, Device
from bayplan.hardware.host import Host
from bayplan.hardware.pci_set_up.changes import made_its_vfs
from bayplan.hardware.pci_set_up.obstacles import against_making_vfs
from bayplan.hardware.source import Surroundings
from bayplan.hardware.sources.fields import Access, HexId, hex_digits
from bayplan.hardware.sources.interface import AWAY
from bayplan.hardware.sources.interface_names import address_named
from bayplan.hardware.sources.loans import lent
from bayplan.hardware.sources.pci_function import (
    DISPLAY,
    IOMMUFD_CONTROL,
    NETWORK,
    RDMA_CONTROL,
    VFIO_CONTROL,
    Function,
    functions,
)
from bayplan.hardware.sources.sysfs import PCI_ADDRESS, locality
from bayplan.hardware.sources.uplink import uplinks

_Test = tuple[str, tuple[str, ...], Callable[[Function], list[str]]]
"""A key, the values that the file wants, and those that a function has."""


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


def _parse_driver(text: str) -> str:
    if not re.fullmatch("[A-Za-z0-9][-A-Za-z0-9_]{0,63}", text):
        raise ValueError(f"{text[:80]!r} is not a driver's name; write it like vfio-pci")
    return text


@dataclass(frozen=True, kw_only=True)
class Pci(Access):
    """Finds PCI functions, and can make VFs and bind drivers."""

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
    interface: tuple[str, ...] = ()
    """Only the functions that have these network interfaces."""
    link_health: bool = True
    """Whether a link that is down makes it unhealthy."""
    all_functions: bool = False
    """Each device is a whole card: a GPU comes with its audio function."""
    allow_uplink: bool = False
    """Offer even a function that carries the node's default route, to share only its RDMA nodes."""
    vfs: int = 0
    """How many VFs to make on each `physicalFunction`."""
    bind: Annotated[str, _parse_driver] = ""
    """The driver to bind each function to: vfio-pci."""

    def __post_init__(self) -> None:
        if not any(wanted for _, wanted, _ in self._tests({})):
            raise ValueError("this would match every PCI device; add vendor, class or address")
        if self.vfs and not self.physical_function:
            raise ValueError("vfs needs physicalFunction, to say whose VFs to make")
        if self.bind and self.driver:
            raise ValueError("bind decides the driver, so remove the key 'driver'")
        if self.bind and not (
            self.address or self.device or self.physical_function or self.interface
        ):
            raise ValueError("bind needs address, device, interface or physicalFunction")

    @property
    def changes_the_host(self) -> bool:
        return bool(self.vfs or self.bind)

    def scan(self, host: Host) -> Iterator[Device]:
        host.problems += host.news if isinstance(host.news, tuple) else ()
        unsettled = self.with_other_count(host)
        for each in unsettled:
            why = against_making_vfs(each, self.vfs, in_use={})
            outlook = f"cannot make {self.vfs}: {why}" if why else f"makes {self.vfs}"
            host.note(f"{each.address} has {len(each.vfs)} VFs; the DRA driver {outlook}")
        remade = [each for each in unsettled if made_its_vfs(each)]
        loans = lent(host.state_dir, host.resource) if self.link_health else {}
        for parts in self.cards(host):
            device = self._device(host, parts)
            if device.busy and (loan := loans.get(device.id)) and loan.state == "no-link":
                device = device.with_fault(device.fault or f"the link of {device.id} is down")
            # No new pod gets what is about to change. A pod that has it loses nothing.
            if parts[0].parent in remade:
                device = device.with_fault(
                    f"it waits to become one of {self.vfs} VFs", still_works=True
                )
            elif self.bind and any(part.link("driver") != self.bind for part in parts):
                device = device.with_fault(f"it is not bound to {self.bind} yet", still_works=True)
            yield device

    async def watch(self, surroundings: Surroundings) -> AsyncIterator[tuple[str, ...]]:
        """Makes the VFs and binds the drivers. Yields what is in the way."""
        if self.changes_the_host:
            from bayplan.hardware.pci_set_up.keeper import keep_set_up

            async for problems in keep_set_up(self, surroundings):
                yield problems

    def with_other_count(self, host: Host) -> list[Function]:
        """The physical functions that do not have the number of VFs that `vfs` asks for."""
        names = self.physical_function if self.vfs else ()
        addresses = (e if PCI_ADDRESS.fullmatch(e) else address_named(host, e) for e in names)
        found = (Function(host, each) for each in dict.fromkeys(addresses) if each)
        return [each for each in found if host.stat(each.folder) and len(each.vfs) != self.vfs]

    def cards(self, host: Host) -> Iterator[list[Function]]:
        """The functions of each device. There are several only with `allFunctions`."""
        in_a_card: set[str] = set()
        for function in self._matching(host):
            if function.address in in_a_card:
                continue
            parts = [function, *(function.siblings if self.all_functions else ())]
            in_a_card |= {part.address for part in parts}
            carrying = [name for part in parts for name in part.interfaces if name in uplinks(host)]
            if any(part.has_vfs for part in parts) and not self.address:
                host.note(f"{function.address} is left out: its VFs depend on it")
            elif carrying and not self.allow_uplink:
                reason = f"{carrying[0]} carries the node's default route"
                host.note(f"{function.address} is left out: {reason}")
            else:
                yield parts

    def _matching(self, host: Host) -> list[Function]:
        matching = functions(host)
        names = (
            e for e in (*self.physical_function, *self.interface) if not PCI_ADDRESS.fullmatch(e)
        )
        for key, wanted, values in self._tests({each: address_named(host, each) for each in names}):
            if not wanted:
                continue
            found = [(each, values(each)) for each in matching]
            matching = [each for each, its in found if not set(its).isdisjoint(wanted)]
            if not matching:
                there = ", ".join(sorted({its[-1] for _, its in found if its and its[-1]})[:20])
                host.note(
                    f"no PCI device that fits the other keys has {key} {' or '.join(wanted)}; "
                    f"found: {there or 'none'}"
                )
                break
        return matching

    def _tests(self, addresses: Mapping[str, str]) -> list[_Test]:
        """`addresses` has the functions that the file calls by an interface's name."""

        def names_of(function: Function | None) -> list[str]:
            if not function:
                return []
            known = [name for name, address in addresses.items() if address == function.address]
            return [
                function.address,
                *known,
                *(e for e in function.interfaces if e not in addresses),
            ]

        return [
            ("address", self.address, lambda f: [f.address]),
            ("vendor", self.vendor, lambda f: [f.hex("vendor")]),
            ("device", self.device, lambda f: [f.hex("device")]),
            ("class", self.class_, lambda f: [f.hex("class")[:n] for n in (2, 4, 6)]),
            ("physicalFunction", self.physical_function, lambda f: names_of(f.parent)),
            ("interface", self.interface, lambda f: names_of(f)[1:]),
            ("driver", self.driver, lambda f: [f.link("driver")]),
        ]

    def _device(self, host: Host, parts: list[Function]) -> Device:
        """The first function gives the id and the attributes."""
        function, addresses = parts[0], sorted(part.address for part in parts)
        nodes = {inside: path for part in parts for inside, path in part.device_nodes().items()}
        if not nodes and not function.hex("class").startswith(NETWORK):
            driver = function.link("driver") or "no driver"
            host.note(
                f"no device node was found for {function.address} (bound to {driver}), so a "
                "container gets only its address; try the cdi or paths source"
            )
        info = {e.address: {"generic": {"deviceID": e.address}, **e.sriov_info()} for e in parts}
        variable = "PCIDEVICE_" + re.sub("[./]", "_", host.resource.upper())
        numa_node, where = locality(host, function.folder)
        attributes = _attributes(function) | where | {"pciBusID": function.address}
        if self.all_functions:
            attributes["functions"] = ",".join(addresses)
        hardware = {*(f"pci:{each}" for each in addresses), *map(host.resolve, nodes.values())}
        return Device(
            id=function.address,
            nodes=tuple(self.node(path, inside) for inside, path in nodes.items()),
            env={variable: ",".join(addresses), f"{variable}_INFO": json.dumps(info)},
            attributes=attributes,
            numa_node=numa_node,
            fault=next(filter(None, self._faults(parts)), ""),
            hardware=frozenset(hardware - {VFIO_CONTROL, RDMA_CONTROL, IOMMUFD_CONTROL}),
            numbers=frozenset(filter(None, (part.binding for part in parts))),
            busy=AWAY if any(part.interface_is_away for part in parts) else "",
        )

    def _faults(self, parts: list[Function]) -> Iterator[str]:
        for part in parts:
            if parts[0].on_vfio and not part.on_vfio:
                yield f"its function {part.address} is not bound to vfio-pci"
            yield part.vfio_fault()
        if self.link_health:
            yield parts[0].link_fault()


def _attributes(function: Function) -> dict[str, Attribute]:
    parent = function.parent
    attributes = {
        "vendor": function.hex("vendor"),
        "device": function.hex("device"),
        "class": function.hex("class"),
        "driver": function.link("driver"),
        "iommuGroup": function.link("iommu_group"),
        "interface": "".join(function.interfaces[:1]),
        "rdma": "".join(function.names("infiniband/*")[:1]),
        "pfBusID": parent.address if parent else "",
        "pfInterface": "".join(parent.interfaces[:1]) if parent else "",
        "type": "gpu" if function.hex("class").startswith(DISPLAY) else "",
    }
    return {name: value for name, value in attributes.items() if value}
