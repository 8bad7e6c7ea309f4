"""Suggestions for what neither USB nor PCI accounts for: a board's own devices, and CAN buses."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from bayplan.hardware.discover.suggestion import SHARED_REPLICAS, LeftOut, Suggestion, by_path, slug
from bayplan.hardware.host import Host
from bayplan.hardware.sources import amd
from bayplan.hardware.sources.device_nodes import natural
from bayplan.hardware.sources.interface import interfaces
from bayplan.hardware.sources.sysfs import nodes_locality, sysfs_folder

_OF_THE_KERNEL = {
    "/dev/kvm": "KVM, for virtual machines",
    "/dev/vhost-net": "Fast networking for virtual machines",
    "/dev/net/tun": "TUN and TAP interfaces. The container also needs NET_ADMIN",
    "/dev/fuse": "FUSE. To mount, the container also needs SYS_ADMIN",
    amd.COMPUTE_NODE: "AMD's compute interface. Ask for it together with a GPU",
}
_EACH_ALONE = {
    "/dev/gpiochip*": "GPIO lines",
    "/dev/i2c-*": "An I2C bus",
    "/dev/spidev*": "An SPI device",
    "/dev/accel/accel*": "An accelerator",
    "/dev/apex_*": "An Edge TPU",
}
"""Two that match one glob are wired to different things, so each is a resource of its own."""
_VIDEO = ("/dev/video*", "/dev/media*", "/dev/v4l-subdev*")
_ENGINE = re.compile(r"(?<!i)npu(?!t)|vpu|mali|galcore|ethos|mpp|\brga\b")
"""In the name of a board's node or of its driver: it does neural networks, video or graphics."""


def consoles(host: Host) -> set[str]:
    return {f"/dev/{name}" for name in host.read("/sys/class/tty/console/active").split()}


def suggest(host: Host, judged: Collection[str]) -> Iterator[Suggestion | LeftOut]:
    def others(*patterns: str) -> list[str]:
        found = (path for each in patterns for path in sorted(host.glob(each), key=natural))
        return [path for path in found if host.resolve(path) not in judged]

    # A ttyS port is never suggested: on a server it is the management controller's console.
    # Nor is a board's own UART, unless the kernel says which of them is the console.
    ports = others("/dev/serial/by-id/*", "/dev/ttyUSB*", "/dev/ttyACM*")
    for path in [*ports, *(others("/dev/ttyAMA*") if consoles(host) else ())]:
        if host.resolve(path) not in consoles(host):
            name = slug(posixpath.basename(path).removeprefix("usb-"), "serial")
            yield Suggestion(name, "A serial port", {"paths": [by_path(path)]})
    for path in others("/dev/dri/renderD*"):
        if amd.PARTITION_FOLDER not in sysfs_folder(host, path):
            name = slug(_driver(host, path), "gpu")
            yield Suggestion(name, "A render node", {"paths": [by_path(path)], "replicas": 4})
    for pattern, what in _EACH_ALONE.items():
        for path in others(pattern):
            if "i2c" in path and "pciBusID" in nodes_locality(host, [path]).attributes:
                yield LeftOut(path, "it is a bus of the mainboard or of a display", hardware=path)
            else:
                yield _alone(host, path, what)
    for path in others("/dev/*"):
        if _ENGINE.search(f"{path} {_driver(host, path)}") and not host.names(path):
            yield _alone(host, path, "One of the board's engines")
    yield from _video_units(host, others(*_VIDEO))
    if host.glob("/dev/snd/controlC*"):
        yield Suggestion("sound", "Every sound card", {"paths": [by_path("/dev/snd")]})
    for interface in interfaces(host):
        if interface.kind == "can":
            keys = {
                "expose": "dra",
                "net": {"name": interface.name},
                "network": {"interface": "can0"},
            }
            advice = "It moves into the pod, which needs the `network` component."
            yield Suggestion(slug(interface.name, "can"), "A CAN bus", keys, advice=advice)
    for path, what in _OF_THE_KERNEL.items():
        shared = {"paths": [by_path(path)], "replicas": SHARED_REPLICAS}
        yield Suggestion(posixpath.basename(path), what, shared)


def _alone(host: Host, path: str, what: str) -> Suggestion:
    owner = posixpath.basename(_owner(host, path))
    name = slug(posixpath.basename(path), "device")
    return Suggestion(name, f"{what}, of {owner}" if owner else what, {"paths": [by_path(path)]})


def _video_units(host: Host, paths: Iterable[str]) -> Iterator[Suggestion]:
    """A camera, a codec and an image processor each have several nodes, which work together."""
    units = defaultdict[str, list[str]](list)
    for path in paths:
        units[_owner(host, path) or path].append(path)
    for owner, nodes in units.items():
        jobs = filter(None, (host.read(f"{sysfs_folder(host, each)}/name") for each in nodes))
        what = f"Video: {', '.join(dict.fromkeys(jobs)) or posixpath.basename(owner)}"
        name = slug(re.sub(r"^[0-9a-f]+\.", "", posixpath.basename(owner)), "video")
        yield Suggestion(name, what, {"paths": [{"group": list(map(by_path, nodes))}]})


def _owner(host: Host, path: str) -> str:
    """The sysfs folder of the hardware behind a node; empty if it has none."""
    folder = sysfs_folder(host, path)
    if not folder or folder.startswith("/sys/devices/virtual/"):
        return ""
    # A node is <device>/<class>/<node>, unless it is on a bus, as media0 and gpiochip0 are.
    above = posixpath.dirname(folder)
    return above if host.stat(f"{above}/uevent") else posixpath.dirname(above)


def _driver(host: Host, path: str) -> str:
    return host.link_name(f"{owner}/driver") if (owner := _owner(host, path)) else ""
