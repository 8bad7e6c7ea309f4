"""Suggestions for USB devices: serial sticks, modems, cameras, and sticks that libusb drives."""

import posixpath
from collections.abc import Iterator

from bayplan.hardware.discover.in_dev import consoles
from bayplan.hardware.discover.suggestion import (
    OPEN_TO_ALL,
    LeftOut,
    Model,
    Suggestion,
    by_path,
    slug,
)
from bayplan.hardware.host import Host
from bayplan.hardware.sources.device_nodes import natural
from bayplan.hardware.sources.uplink import uplinks
from bayplan.hardware.sources.usb_device import UsbDevice, attached

ROOT_HUBS = "1d6b"
AUDIO, HID, STORAGE, HUB, WIRELESS = "01", "03", "08", "09", "e0"
KEYBOARD_OR_MOUSE = ("01", "02")
"""The protocols of a HID interface."""


def suggest(host: Host) -> Iterator[Suggestion | LeftOut]:
    stable_names = {host.resolve(link): link for link in host.glob("/dev/serial/by-id/*")}
    for device in sorted(attached(host), key=lambda each: natural(each.port)):
        classes = {host.read(f"{each}/bInterfaceClass") for each in _interfaces(host, device)}
        classes.add(host.read(f"{device.folder}/bDeviceClass"))
        if device.vendor == ROOT_HUBS or HUB in classes:
            continue
        model = Model("usb", device.vendor, device.product, host.read(f"{device.folder}/product"))
        ttys, place = device.nodes(host, "tty"), f"USB port {device.port}"
        if why := _why_never(host, device, ttys):
            yield LeftOut(place, why, model)
        elif device.nodes(host, "cdc-wdm"):
            keys = _selecting(device, nodes=["tty", "cdc-wdm"])
            yield Suggestion("modem", "A modem", keys, model)
        elif ttys:
            yield from _serial_ports(device, model, [stable_names.get(tty, "") for tty in ttys])
        elif device.nodes(host, "video"):
            keys = _selecting(device, nodes="video", containerPath="/dev/camera")
            yield Suggestion("camera", "A camera", keys, model)
        elif why := _why_not_raw(host, device, classes):
            yield LeftOut(place, why, model)
        else:
            yield _stick(device, model)


def node_paths(host: Host) -> set[str]:
    """The serial ports and video nodes of USB devices, which `in_dev` must not suggest again."""
    return {
        path
        for device in attached(host)
        for path in (*device.nodes(host, "tty"), *device.nodes(host, "video"))
    }


def _interfaces(host: Host, device: UsbDevice, below: str = "") -> list[str]:
    return host.glob(f"{device.folder}/{device.port}:*/{below}")


def _why_never(host: Host, device: UsbDevice, ttys: list[str]) -> str:
    if set(map(posixpath.basename, _interfaces(host, device, "net/*"))) & uplinks(host):
        return "it carries the node's default route"
    return "it is the node's console" if consoles(host).intersection(ttys) else ""


def _why_not_raw(host: Host, device: UsbDevice, classes: set[str]) -> str:
    """With its raw node, a container could take the whole device away from the host."""
    typed_on = any(
        host.read(f"{each}/bInterfaceClass") == HID
        and host.read(f"{each}/bInterfaceProtocol") in KEYBOARD_OR_MOUSE
        for each in _interfaces(host, device)
    )
    reasons = {
        "it is a disk": STORAGE in classes or _interfaces(host, device, "host*"),
        "it is a network adapter": _interfaces(host, device, "net/*"),
        "it is a keyboard or a mouse": typed_on,
        "it is part of the resource for sound": AUDIO in classes or device.nodes(host, "sound"),
        "the host's Bluetooth drives it": WIRELESS in classes,
    }
    return next((reason for reason, applies in reasons.items() if applies), "")


def _selecting(device: UsbDevice, **keys: object) -> dict[str, object]:
    return {"usb": {"vendor": device.vendor, "product": device.product, **keys, **OPEN_TO_ALL}}


def _serial_ports(device: UsbDevice, model: Model, links: list[str]) -> Iterator[Suggestion]:
    name = slug(model.own_name, "serial")
    if device.serial and all(links):
        for link in links:
            yield Suggestion(name, "A serial port", {"paths": [by_path(link)]}, model)
        return
    # Without a serial number, two sticks of one model would fight over one link in by-id.
    which = {"serial": device.serial} if device.serial else {"port": device.port}
    keys = _selecting(device, **which, nodes="tty", containerPath=f"/dev/tty-{name}")
    advice = "" if device.serial else "It has no serial number, so it is known by its USB port."
    yield Suggestion(name, "A serial port", keys, model, advice)


def _stick(device: UsbDevice, model: Model) -> Suggestion:
    if len(device.identities) == 1:
        name = slug(model.own_name, f"usb-{device.vendor}-{device.product}")
        return Suggestion(name, "A USB device", _selecting(device), model)
    vendors, products = (list(dict.fromkeys(ids)) for ids in zip(*device.identities, strict=True))
    keys = {"usb": {"vendor": vendors, "product": products, **OPEN_TO_ALL}}
    advice = "Its first use gives it new ids and a new node, so its container must restart once."
    return Suggestion("usb-accelerator", "An accelerator", keys, model, advice)
