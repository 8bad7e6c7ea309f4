"""Names from /dev and /sys are bytes, while protobuf, JSON and the runtime take only UTF-8."""

import re
from dataclasses import replace
from typing import TypeVar

from bayplan.hardware.device import Device, DeviceNode, Mount
from bayplan.hardware.host import Host

# Python shows a byte that is not UTF-8 as a surrogate. No variable or argument may hold a NUL.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_Given = TypeVar("_Given", DeviceNode, Mount)


def as_text(name: str) -> str:
    """Each byte that is not text becomes an escape such as %E9."""
    return _NOT_TEXT.sub(lambda match: f"%{ord(match[0]) & 0xFF:02X}", name)


def with_valid_text(device: Device, host: Host) -> Device:
    """A symlink with such a name gives way to its target. Any other such path is a fault."""
    given: list[DeviceNode | Mount] = [*device.nodes, *device.mounts]
    texts = [
        *(each.host_path + each.container_path for each in given),
        *(f"{name}{value}" for name, value in (*device.attributes.items(), *device.env.items())),
        *device.hardware,
        device.fault,
    ]
    if not _NOT_TEXT.search("".join(texts)):
        return device

    def path_to_use(path: str) -> str:
        return host.resolve(path) if _NOT_TEXT.search(path) else path

    def mended(each: _Given) -> _Given:
        path = as_text(path_to_use(each.host_path))
        return replace(each, host_path=path, container_path=as_text(each.container_path))

    if bad := [each.host_path for each in given if _NOT_TEXT.search(path_to_use(each.host_path))]:
        device = device.with_fault(f"the name {bad[0]} is not UTF-8, which the runtime needs")
    return replace(
        device,
        nodes=tuple(map(mended, device.nodes)),
        mounts=tuple(map(mended, device.mounts)),
        env={as_text(name): as_text(value) for name, value in device.env.items()},
        attributes={
            as_text(name): as_text(value) if isinstance(value, str) else value
            for name, value in device.attributes.items()
        },
        hardware=frozenset(map(as_text, device.hardware)),
        numbers=frozenset(map(as_text, device.numbers)),
        links={as_text(link): as_text(real) for link, real in device.links.items()},
        fault=as_text(device.fault),
    )
