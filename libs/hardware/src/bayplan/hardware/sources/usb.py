"""`usb`: USB devices, with the nodes that their drivers make."""

import posixpath
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from bayplan.hardware.device import Attribute, Device, short_id
from bayplan.hardware.host import Host
from bayplan.hardware.sources.fields import AbsolutePath, Access, HexId, placed
from bayplan.hardware.sources.sysfs import locality

USB_DEVICES = "/sys/bus/usb/devices"
NodeKind = Literal["tty", "hidraw", "video", "usb"]
_BELOW_AN_INTERFACE = {
    "tty": ("tty/*", "tty?*/tty/*"),
    "hidraw": ("*:*/hidraw/*",),
    "video": ("video4linux/*",),
}


@dataclass(frozen=True)
class Attached:
    port: str
    vendor: str
    product: str
    serial: str
    node: str


def attached(host: Host) -> list[Attached]:
    found = []
    for port in host.names(USB_DEVICES):
        if ":" in port:
            continue  # An interface.
        vendor, product, serial, bus, number = (
            host.read(f"{USB_DEVICES}/{port}/{name}")
            for name in ("idVendor", "idProduct", "serial", "busnum", "devnum")
        )
        if vendor and product and bus.isdecimal() and number.isdecimal():
            node = f"/dev/bus/usb/{int(bus):03}/{int(number):03}"
            host.stat(node)  # Its folder is where a plug shows first.
            found.append(Attached(port, vendor.lower(), product.lower(), serial, node))
    return found


@dataclass(frozen=True, kw_only=True)
class Usb(Access):
    vendor: tuple[HexId, ...]
    """In hex, as lsusb shows it."""
    product: tuple[HexId, ...] = ()
    """In hex; any if not given."""
    serial: tuple[str, ...] = ()
    """Any if not given."""
    port: tuple[str, ...] = ()
    """As sysfs names it: 1-2.3. Given this, ids go by port even if there is a serial number."""
    nodes: tuple[NodeKind, ...] = ("tty", "hidraw", "video", "usb")
    """Which of its nodes the container gets."""
    container_path: AbsolutePath = ""
    """A fixed path for the first of those nodes. Ending in a slash, a folder for them all."""

    def scan(self, host: Host) -> Iterator[Device]:
        plugged = attached(host)
        matches = [each for each in plugged if self._matches(each)]
        if not matches:
            there = sorted({f"{e.vendor}:{e.product} {e.serial}".strip() for e in plugged})
            host.note(f"no USB device matches; plugged in: {', '.join(there) or 'nothing'}")
        serials = Counter((each.vendor, each.product, each.serial) for each in matches)
        earlier = {name: device for device in host.earlier for name in device.hardware}
        for each in matches:
            # A twin's coming or going must not rename a device. Each plug gets a new raw node.
            if (same := earlier.get(each.node)) and self._is_same(same, each):
                yield self._device(host, each, same.id)
                continue
            unique = serials[each.vendor, each.product, each.serial] == 1
            if each.serial and not unique:
                host.note(
                    f"several devices have the serial {each.serial}; {each.port} goes by port"
                )
            name = each.serial if each.serial and unique and not self.port else f"port-{each.port}"
            yield self._device(host, each, f"{each.vendor}-{each.product}-{name}")

    def _is_same(self, earlier: Device, device: Attached) -> bool:
        names = device.serial, f"port-{device.port}"
        ids = {short_id(f"{device.vendor}-{device.product}-{name}") for name in names}
        return earlier.id in ids and f"usb:{device.port}" in earlier.hardware

    def _matches(self, device: Attached) -> bool:
        wanted = (self.vendor, self.product, self.serial, self.port)
        found = (device.vendor, device.product, device.serial, device.port)
        return all(not some or value in some for some, value in zip(wanted, found, strict=True))

    def _device(self, host: Host, device: Attached, id_: str) -> Device:
        folder = f"{USB_DEVICES}/{device.port}"
        by_kind = {"usb": [device.node]} | {
            kind: [
                f"/dev/{posixpath.basename(path)}"
                for pattern in patterns
                for path in host.glob(f"{folder}/{device.port}:*/{pattern}")
            ]
            for kind, patterns in _BELOW_AN_INTERFACE.items()
        }
        paths = [path for kind in self.nodes for path in by_kind[kind]]
        into_folder = self.container_path.endswith("/")
        numa_node, where = locality(host, folder)
        attributes: dict[str, Attribute] = {
            "vendor": device.vendor,
            "product": device.product,
            "serial": device.serial,
            "port": device.port,
            "model": host.read(f"{folder}/product"),
        }
        return Device(
            id=id_,
            nodes=tuple(
                self.node(path, placed(path, self.container_path) if into_folder or not n else "")
                for n, path in enumerate(paths)
            ),
            attributes={name: value for name, value in attributes.items() if value} | where,
            numa_node=numa_node,
            fault=self._fault(host, device, paths),
            hardware=frozenset([f"usb:{device.port}", *(p for ps in by_kind.values() for p in ps)]),
        )

    def _fault(self, host: Host, device: Attached, paths: list[str]) -> str:
        # A driver binds a moment after the plug; until then the raw node must not take its path.
        drivers = [kind for kind in self.nodes if kind != "usb"]
        pinned = self.container_path and not self.container_path.endswith("/")
        if not paths or (pinned and self.nodes[0] != "usb" and paths == [device.node]):
            return f"it has no {' or '.join(drivers)} node; is its driver loaded?"
        missing = [path for path in paths if not host.stat(path)]
        return f"{missing[0]} does not exist" if missing and host.stat("/dev") else ""
