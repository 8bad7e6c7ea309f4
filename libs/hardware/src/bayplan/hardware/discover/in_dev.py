"""Suggestions for device nodes that neither USB nor PCI accounts for."""

import posixpath
from collections.abc import Collection, Iterator

from bayplan.hardware.discover.suggestion import LeftOut, Suggestion, by_path, slug
from bayplan.hardware.host import Host
from bayplan.hardware.sources.device_nodes import natural

SHARED_REPLICAS = 100
_OF_THE_KERNEL = {
    "/dev/kvm": "KVM, for virtual machines",
    "/dev/vhost-net": "Fast networking for virtual machines",
    "/dev/net/tun": "TUN and TAP interfaces. The container also needs NET_ADMIN",
    "/dev/fuse": "FUSE. To mount, the container also needs SYS_ADMIN",
    "/dev/kfd": "AMD's compute interface. Ask for it together with a GPU",
}
_NUMBERED: tuple[tuple[str, str, str, dict[str, int]], ...] = (
    ("/dev/dri/renderD*", "gpu", "A GPU's render node", {"replicas": 4}),
    ("/dev/accel/accel*", "accelerator", "Accelerators", {}),
    ("/dev/apex_*", "accelerator", "Edge TPUs", {}),
    ("/dev/video*", "video", "Cameras and video codecs", {}),
)
"""A glob, the resource's name, what it is, and further keys of the resource."""


def consoles(host: Host) -> set[str]:
    return {f"/dev/{name}" for name in host.read("/sys/class/tty/console/active").split()}


def suggest(host: Host, judged: Collection[str]) -> Iterator[Suggestion | LeftOut]:
    def others(pattern: str) -> list[str]:
        found = sorted(host.glob(pattern), key=natural)
        return [path for path in found if host.resolve(path) not in judged]

    # A ttyS port is never suggested: on a server it is the management controller's console.
    # Nor is a board's own UART, unless the kernel says which of them is the console.
    ports = [*others("/dev/serial/by-id/*"), *others("/dev/ttyUSB*"), *others("/dev/ttyACM*")]
    for path in [*ports, *(others("/dev/ttyAMA*") if consoles(host) else ())]:
        if host.resolve(path) in consoles(host):
            yield LeftOut(path, "it is the node's console")
        else:
            name = slug(posixpath.basename(path).removeprefix("usb-"), "serial")
            yield Suggestion(name, "A serial port", {"paths": [by_path(path)]})
    for pattern, name, what, keys in _NUMBERED:
        if paths := others(pattern):
            yield Suggestion(name, what, {"paths": list(map(by_path, paths)), **keys})
    if host.glob("/dev/snd/controlC*"):
        yield Suggestion("sound", "Every sound card", {"paths": [by_path("/dev/snd")]})
    for path, what in _OF_THE_KERNEL.items():
        shared = {"paths": [by_path(path)], "replicas": SHARED_REPLICAS}
        yield Suggestion(posixpath.basename(path), what, shared)
