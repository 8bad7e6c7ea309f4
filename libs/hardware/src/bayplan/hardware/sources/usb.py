"""`usb`: USB devices, with the nodes that their drivers make."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from bayplan.hardware.device import Attribute, Device, short_id
from bayplan.hardware.host import Host
from bayplan.hardware.sources.device_nodes import natural
from bayplan.hardware.sources.fields import AbsolutePath, Access, HexId, placed
from bayplan.hardware.sources.sysfs import locality
from bayplan.hardware.sources.usb_device import NodeKind, UsbDevice, attached

USUAL_NODES: tuple[NodeKind, ...] = ("tty", "hidraw", "video", "usb")


@dataclass(frozen=True, kw_only=True)
class Usb(Access):
    """Finds USB devices by vendor, product, serial number or port."""

    vendor: tuple[HexId, ...] = ()
    """In hex, as lsusb shows it. Without it, whatever is plugged into the port."""
    product: tuple[HexId, ...] = ()
    """In hex; any if not given."""
    serial: tuple[str, ...] = ()
    """Any if not given."""
    port: tuple[str, ...] = ()
    """As sysfs names it: 1-2.3. Given this, ids go by port even if there is a serial number."""
    nodes: tuple[NodeKind, ...] = USUAL_NODES
    """Which of its nodes the container gets."""
    container_path: AbsolutePath = ""
    """A fixed path for the first of those nodes. Ending in a slash, a folder for them all."""

    def __post_init__(self) -> None:
        if not self.vendor and not self.port:
            raise ValueError("add the key 'vendor', or choose the device by 'port'")

    def scan(self, host: Host) -> Iterator[Device]:
        plugged = sorted(attached(host), key=lambda each: natural(each.port))
        matches = [each for each in plugged if self._matches(each)]
        if not matches:
            there = sorted({f"{e.vendor}:{e.product} {e.serial}".strip() for e in plugged})
            host.note(f"no USB device matches; plugged in: {', '.join(there) or 'nothing'}")
        serials = Counter((each.vendor, each.product, each.serial) for each in matches)
        earlier = {name: device for device in host.earlier for name in device.hardware}
        for each in matches:
            by_port, by_serial = self._id(each, f"port-{each.port}"), self._id(each, each.serial)
            # A device keeps its id while it stays plugged in, even if another with its serial comes
            # or goes. The same raw node means the same plug, since each plug gets a new one.
            same = earlier.get(each.node)
            if same and f"usb:{each.port}" in same.hardware:
                kept = [id_ for id_ in (by_port, by_serial) if short_id(id_) == same.id]
                if kept:
                    yield self._device(host, each, kept[0])
                    continue
            unique = serials[each.vendor, each.product, each.serial] == 1
            if each.serial and not unique:
                host.note(
                    f"several devices have the serial {each.serial}; {each.port} goes by port"
                )
            has_own_serial = each.serial and unique and not self.port
            yield self._device(host, each, by_serial if has_own_serial else by_port)

    def _matches(self, device: UsbDevice) -> bool:
        # In a given port, a device that changes its vendor and product is found under either.
        identities = device.identities if self.port else [(device.vendor, device.product)]
        return (
            any(self._selects(*identity) for identity in identities)
            and device.serial in (self.serial or [device.serial])
            and device.port in (self.port or [device.port])
        )

    def _selects(self, vendor: str, product: str) -> bool:
        return vendor in (self.vendor or [vendor]) and product in (self.product or [product])

    def _id(self, device: UsbDevice, name: str) -> str:
        if not self.vendor:
            return name
        vendor, product = next(each for each in device.identities if self._selects(*each))
        return f"{vendor}-{product}-{name}"

    def _device(self, host: Host, device: UsbDevice, id_: str) -> Device:
        by_kind = {kind: device.nodes(host, kind) for kind in {*USUAL_NODES, *self.nodes}}
        paths = list(dict.fromkeys(path for kind in self.nodes for path in by_kind[kind]))
        into_folder = self.container_path.endswith("/")
        numa_node, where = locality(host, device.folder)
        attributes: dict[str, Attribute] = {
            "vendor": device.vendor,
            "product": device.product,
            "serial": device.serial,
            "port": device.port,
            "model": host.read(f"{device.folder}/product"),
            "busnum": device.bus,
            "devnum": device.number,
        }
        return Device(
            id=id_,
            nodes=tuple(
                self.node(path, placed(path, self.container_path) if into_folder or not n else "")
                for n, path in enumerate(paths)
            ),
            attributes={name: value for name, value in attributes.items() if value} | where,
            numa_node=numa_node,
            fault=(fault := self._fault(host, device, paths)),
            # With the raw node, a holder's own program may have taken the device from its driver.
            still_works=bool(fault) and paths == [device.node] and bool(host.stat(device.node)),
            hardware=frozenset([f"usb:{device.port}", *(p for ps in by_kind.values() for p in ps)]),
        )

    def _fault(self, host: Host, device: UsbDevice, paths: list[str]) -> str:
        # A driver binds a moment after the plug. Until then the only node is the raw one, which
        # must not be given as the containerPath that is meant for the driver's node.
        drivers = ["driver's" if kind == "all" else kind for kind in self.nodes if kind != "usb"]
        pinned = self.container_path and not self.container_path.endswith("/")
        if not paths or (pinned and self.nodes[0] != "usb" and paths == [device.node]):
            return f"it has no {' or '.join(drivers)} node; is its driver loaded?"
        missing = [path for path in paths if not host.stat(path)]
        return f"{missing[0]} does not exist" if missing and host.stat("/dev") else ""
