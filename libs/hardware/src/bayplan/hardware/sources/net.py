"""`net`: network interfaces by name, on PCI or not."""

import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import ClassVar

from bayplan.hardware.device import Attribute, Device
from bayplan.hardware.host import Host
from bayplan.hardware.sources.device_nodes import natural
from bayplan.hardware.sources.interface import Interface, binding_of, folder_of, interfaces
from bayplan.hardware.sources.loans import lent
from bayplan.hardware.sources.sysfs import locality
from bayplan.hardware.sources.uplink import uplinks


@dataclass(frozen=True, kw_only=True)
class Net:
    """Finds network interfaces by name, also while they are in pods."""

    shorthand: ClassVar = "name"
    name: tuple[str, ...]
    """The interfaces' names on the host. May be globs: can*."""
    link_health: bool = True
    """Whether one that is switched on and has no link is unhealthy."""

    def __post_init__(self) -> None:
        if not self.name or not all(self.name):
            raise ValueError("give the name of an interface, such as can0 or can*")

    def scan(self, host: Host) -> list[Device]:
        # An interface may leave or come back while the host's are read, so look before and after.
        away = lent(host.state_dir, host.resource)
        here = list(self._on_the_host(host))
        away |= lent(host.state_dir, host.resource)
        devices = [
            loan.device.with_fault(self._fault(loan.id, unplugged=loan.state == "no-link"))
            for loan in away.values()
            if self.wants(str(loan.attributes.get("interface", "")))
            and loan.state != "gone"
            and all(binding_of(host, folder_of(each)) == each for each in loan.numbers)
        ]
        # One that the kernel has sent back still has the name that it had in the pod.
        taken = {each.attributes.get(key) for each in devices for key in ("interface", "ifindex")}
        devices += [e for e in here if taken.isdisjoint([e.id, e.attributes.get("ifindex", "")])]
        if not devices and not host.notes:
            there = ", ".join([each.name for each in interfaces(host)][:20])
            host.note(f"no interface is called {' or '.join(self.name)}; found: {there or 'none'}")
        return sorted(devices, key=lambda each: natural(each.id))

    def wants(self, name: str) -> bool:
        return name != "lo" and any(fnmatchcase(name, pattern) for pattern in self.name)

    def _fault(self, name: str, *, unplugged: bool) -> str:
        return f"the link of {name} is down" if unplugged and self.link_health else ""

    def _on_the_host(self, host: Host) -> Iterator[Device]:
        for interface in interfaces(host, self.wants):
            if interface.name in uplinks(host):
                host.note(f"{interface.name} is left out: it carries the node's default route")
            elif host.stat(f"{interface.folder}/device/virtfn0"):
                host.note(f"{interface.name} is left out: its VFs depend on it")
            else:
                yield self._device(host, interface)

    def _device(self, host: Host, interface: Interface) -> Device:
        name, real = interface.name, host.resolve(interface.folder)
        numa_node, where = locality(host, real)
        index = interface.read("ifindex")
        attributes: dict[str, Attribute] = {
            "interface": name,
            "ifindex": int(index) if index.isdecimal() else "",
            "kind": interface.kind,
            "mac": interface.read("address"),
            "driver": host.link_name(f"{real}/device/driver"),
            "rdma": "".join(host.names(f"{real}/device/infiniband")[:1]),
        }
        hardware = {f"net:{name}"}
        if "pciBusID" in where and _is_first_port(host, interface):
            hardware.add(f"pci:{where['pciBusID']}")
        unplugged = interface.is_down and not interface.is_switched_off
        binding = "" if interface.is_virtual else binding_of(host, posixpath.dirname(real))
        return Device(
            id=name,
            attributes={key: value for key, value in attributes.items() if value} | where,
            numa_node=numa_node,
            fault=self._fault(name, unplugged=unplugged),
            hardware=frozenset(hardware),
            numbers=frozenset(filter(None, [binding])),
            busy=f"{uppers[0]} is built on it" if (uppers := interface.uppers) else "",
        )


def _is_first_port(host: Host, interface: Interface) -> bool:
    """Whether it stands for its PCI function, which may have several interfaces."""
    folder = posixpath.dirname(host.resolve(interface.folder))
    firsts = [
        name
        for name in host.names(folder)
        if {host.read(f"{folder}/{name}/{key}") for key in ("dev_port", "dev_id")}
        <= {"", "0", "0x0"}
    ]
    return firsts == [interface.name]
