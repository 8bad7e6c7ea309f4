"""A source of input devices, such as barcode scanners, chosen by the name that they report."""

import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatch

from bayplan.hardware.device import Device, DeviceNode
from bayplan.hardware.host import Host


@dataclass(frozen=True)
class Input:
    model: str
    container_path: str = "/dev/scanner"

    def scan(self, host: Host) -> Iterator[Device]:
        for folder in host.glob("/sys/class/input/event*"):
            node = f"/dev/input/{posixpath.basename(folder)}"
            model = host.read(f"{folder}/device/name")
            if not fnmatch(model, self.model):
                host.note(f"{node} is {model!r}")
                continue
            yield Device(
                # The node's number changes with a replug; the port does not.
                id=host.read(f"{folder}/device/phys") or node,
                nodes=(DeviceNode(node, self.container_path, permissions="r"),),
                attributes={"model": model},
                fault="" if host.stat(node) else f"{node} does not exist",
            )
