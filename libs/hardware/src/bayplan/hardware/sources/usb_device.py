"""The USB devices that sysfs shows, and the device nodes that their drivers have made."""

import posixpath
import re
from dataclasses import dataclass
from typing import Literal, get_args

from bayplan.hardware.host import Host
from bayplan.hardware.sources.device_nodes import files_below, natural

USB_DEVICES = "/sys/bus/usb/devices"
NodeKind = Literal["tty", "hidraw", "video", "sound", "cdc-wdm", "input", "usb", "all"]
_BELOW_AN_INTERFACE: dict[NodeKind, tuple[str, tuple[str, ...]]] = {
    "tty": ("/dev", ("tty/*", "tty?*/tty/*")),
    "hidraw": ("/dev", ("*:*/hidraw/*",)),
    "video": ("/dev", ("video4linux/*",)),
    "sound": ("/dev/snd", ("sound/card*/*C[0-9]*",)),
    "cdc-wdm": ("/dev", ("usbmisc/cdc-wdm*",)),
    "input": ("/dev/input", ("input/input*/event*", "*:*/input/input*/event*")),
}
"""For each kind, the folder of its nodes, and where sysfs names them."""
_DISK = re.compile("/host[0-9]+/")
_RENAMED_BY_FIRMWARE = (
    (("1a6e", "089a"), ("18d1", "9302")),  # Google Coral.
    (("03e7", "2485"), ("03e7", "f63b")),  # Intel Movidius Myriad X.
)
"""Vendor and product at the plug, and once a program has loaded the device's firmware."""


@dataclass(frozen=True)
class UsbDevice:
    """One USB device, for as long as it stays plugged in."""

    port: str
    vendor: str
    product: str
    serial: str
    bus: int
    number: int
    """Each plug gets a new one."""

    @property
    def folder(self) -> str:
        return f"{USB_DEVICES}/{self.port}"

    @property
    def node(self) -> str:
        """The raw node, which libusb opens."""
        return f"/dev/bus/usb/{self.bus:03}/{self.number:03}"

    @property
    def identities(self) -> list[tuple[str, str]]:
        """Each vendor and product that it goes by, in the order that it takes them."""
        own = self.vendor, self.product
        return next((list(pair) for pair in _RENAMED_BY_FIRMWARE if own in pair), [own])

    def nodes(self, host: Host, kind: NodeKind) -> list[str]:
        """By interface and then by role, since the numbers in their names are an accident."""
        if kind == "usb":
            return [self.node]
        if kind == "all":
            named = [self.nodes(host, each) for each in get_args(NodeKind)[:-2]]
            found = [*(path for paths in named for path in paths), *self._named_by_uevent(host)]
            return [*dict.fromkeys(found), self.node]
        dev, patterns = _BELOW_AN_INTERFACE[kind]
        folders = [f for each in patterns for f in host.glob(f"{self.folder}/{self.port}:*/{each}")]

        def role(folder: str) -> str:
            # A camera's capture node has index 0, and its metadata node 1.
            interface = folder.removeprefix(self.folder).split("/")[1]
            index = host.read(f"{folder}/index") or host.read(f"{folder}/../../port_number")
            return natural(f"{interface} {index} {folder}")

        return [f"{dev}/{posixpath.basename(folder)}" for folder in sorted(folders, key=role)]

    def _named_by_uevent(self, host: Host) -> list[str]:
        """Every node below its interfaces, except a disk's, which the host may have mounted."""
        interfaces = sorted(host.glob(f"{self.folder}/{self.port}:*"), key=natural)
        return [
            f"/dev/{match[1]}"
            for interface in interfaces
            for path in files_below(host, interface)
            if path.endswith("/uevent")
            and not _DISK.search(path)
            and (match := re.search("(?m)^DEVNAME=(.+)", host.read(path)))
        ]


def attached(host: Host) -> list[UsbDevice]:
    found = []
    for port in host.names(USB_DEVICES):
        if ":" in port:
            continue  # An interface.
        vendor, product, serial, bus, number = (
            host.read(f"{USB_DEVICES}/{port}/{name}")
            for name in ("idVendor", "idProduct", "serial", "busnum", "devnum")
        )
        if vendor and product and bus.isdecimal() and number.isdecimal():
            device = UsbDevice(port, vendor.lower(), product.lower(), serial, int(bus), int(number))
            host.stat(device.node)  # Has its folder watched, where a plug shows first.
            found.append(device)
    return found
