"""Suggestions for USB devices: serial sticks, modems, cameras, and sticks that libusb drives."""

import posixpath
from collections.abc import Iterator, Mapping

from bayplan.hardware.discover.in_dev import consoles
from bayplan.hardware.discover.suggestion import (
    OPEN_TO_ALL,
    OWN_NAME,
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
    plugged = sorted(attached(host), key=lambda each: natural(each.port))
    for device in plugged:
        twins = [e for e in plugged if e != device and e.identities == device.identities]
        has_own_serial = bool(device.serial) and all(e.serial != device.serial for e in twins)
        # Two of one model may do different jobs, and one of them may be left out.
        exactly = {"serial": device.serial} if has_own_serial else {"port": device.port}
        which = exactly if twins else {}
        classes = {host.read(f"{each}/bInterfaceClass") for each in _interfaces(host, device)}
        classes.add(host.read(f"{device.folder}/bDeviceClass"))
        if device.vendor == ROOT_HUBS or HUB in classes:
            continue
        model = Model("usb", device.vendor, device.product, host.read(f"{device.folder}/product"))
        ttys, place = device.nodes(host, "tty"), f"USB port {device.port}"
        if why := _why_never(host, device, ttys):
            yield LeftOut(place, why, model)
        elif device.nodes(host, "cdc-wdm"):
            keys = _selecting(device, **which, nodes=["tty", "cdc-wdm"])
            yield Suggestion("modem", "A modem", keys, model)
        elif ttys:
            links = [stable_names.get(tty, "") for tty in ttys]
            yield from _serial_ports(device, model, links, exactly)
        elif device.nodes(host, "video"):
            keys = _selecting(device, **which, nodes="video", containerPath=f"/dev/{OWN_NAME}")
            yield Suggestion("camera", "A camera", keys, model)
        elif why := _why_not_raw(host, device, classes):
            names = [posixpath.basename(each) for each in _interfaces(host, device, "net/*")]
            yield LeftOut(place, why, model, "".join(f"net:{name}" for name in names[:1]))
        else:
            yield _stick(device, model, which, device.nodes(host, "all")[:-1])


def node_paths(host: Host) -> set[str]:
    """The nodes of USB devices, which have had their word. Sound cards are offered together."""
    nodes = (path for device in attached(host) for path in device.nodes(host, "all"))
    return {path for path in nodes if not path.startswith("/dev/snd/")}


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


def _serial_ports(
    device: UsbDevice, model: Model, links: list[str], exactly: Mapping[str, str]
) -> Iterator[Suggestion]:
    name = slug(model.own_name, "serial")
    # Without serial numbers of their own, two sticks of one model fight over one link in by-id.
    if "serial" in exactly and all(links):
        for link in links:
            yield Suggestion(name, "A serial port", {"paths": [by_path(link)]}, model)
        return
    keys = _selecting(device, **exactly, nodes="tty", containerPath=f"/dev/tty-{OWN_NAME}")
    advice = "It has no serial number of its own, so it is known by its USB port."
    yield Suggestion(name, "A serial port", keys, model, advice if "port" in exactly else "")


def _stick(
    device: UsbDevice, model: Model, which: Mapping[str, str], others: list[str]
) -> Suggestion:
    if len(device.identities) == 1:
        name = slug(model.own_name, f"usb-{device.vendor}-{device.product}")
        advice = f"A pod gets its raw node. For {', '.join(others)} too, add nodes: all."
        keys = _selecting(device, **which)
        return Suggestion(name, "A USB device", keys, model, advice if others else "")
    vendors, products = (list(dict.fromkeys(ids)) for ids in zip(*device.identities, strict=True))
    keys = {"usb": {"vendor": vendors, "product": products, **OPEN_TO_ALL}}
    advice = "Its first use gives it new ids and a new node, so its container must restart once."
    return Suggestion("usb-accelerator", "An accelerator", keys, model, advice)
