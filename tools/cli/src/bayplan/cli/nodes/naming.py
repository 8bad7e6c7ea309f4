"""Finds a device by any name that an operator may have for it. No I/O."""

import re
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath

from bayplan.cli.nodes.figures import PhysicalDevice
from bayplan.cli.output import some
from bayplan.common.errors import CommandError
from bayplan.hardware.device import device_id_of, short_id

_PCI_ADDRESS = re.compile(r"(?:0*([0-9a-f]{4,}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])", re.IGNORECASE)


def own_id(name: str) -> str:
    """The id of a device with this whole name, or of the one that this replica belongs to."""
    return short_id(device_id_of(name))


def device_named(
    devices: Sequence[PhysicalDevice], name: str, *, by_prefix: bool = True
) -> PhysicalDevice | None:
    """An id counts before another name, and that before a prefix. Raises if several fit."""
    tests: list[Callable[[PhysicalDevice], bool]] = [
        lambda device: own_id(name) == device.id or name in device.names,
        lambda device: _spelled_out(name) in _other_names(device),
        lambda device: by_prefix and any(_begins(each, name) for each in _whole_names(device)),
    ]
    for fits in tests if name else ():
        if len(found := list(filter(fits, devices))) > 1:
            listed = some((f"{each.resource} {each.label}" for each in found), 10)
            raise CommandError(f"{name} could be any of {listed}")
        if found:
            return found[0]
    return None


def _whole_names(device: PhysicalDevice) -> set[str]:
    whole = device.full_id or device.id
    return {device.id, whole, PurePosixPath(whole).name}


def _other_names(device: PhysicalDevice) -> set[str]:
    paths = {PurePosixPath("/dev", device.full_id or device.id).as_posix()}
    paths |= {each for each in device.hardware if each.startswith("/")}
    addresses = {re.sub("^(pci|usb|cdi):", "", each) for each in device.hardware}
    names = paths | addresses | {PurePosixPath(each).name for each in paths}
    return set(map(_spelled_out, names | _whole_names(device)))


def _spelled_out(name: str) -> str:
    """lspci leaves a PCI address's domain out, and nvidia-smi gives it eight digits."""
    address = _PCI_ADDRESS.fullmatch(name)
    return f"{address[1] or '0000'}:{address[2]}".lower() if address else name


def _begins(whole: str, prefix: str) -> bool:
    """ttyUSB1, which may be unplugged, is no way to say ttyUSB10."""
    cuts_a_number = prefix[-1].isdigit() and whole[len(prefix) :].isdigit()
    return whole.startswith(prefix) and not cuts_a_number
