"""Interfaces that are in pods. The host cannot see them, so whoever moves one records it here."""

from pathlib import Path

import msgspec

from bayplan.hardware.device import Attribute, Device
from bayplan.hardware.this_boot import BootRecords


class _Loan(msgspec.Struct, frozen=True):
    resource: str
    id: str
    attributes: dict[str, Attribute]
    numa_node: int | None
    hardware: frozenset[str]
    numbers: frozenset[str]


def lend(state_dir: Path, resource: str, device: Device) -> None:
    """Call it before the interface leaves the host. It blocks, and raises OSError."""
    described = dict(device.attributes), device.numa_node, device.hardware, device.numbers
    _loans(state_dir).save(f"{resource} {device.id}", _Loan(resource, device.id, *described))


def returned(state_dir: Path, resource: str, device_id: str) -> None:
    """Call it when the interface is back under its own name, or is gone for good."""
    _loans(state_dir).remove(f"{resource} {device_id}")


def lent(state_dir: Path | None, resource: str) -> dict[str, Device]:
    """By id, as they were when they left."""
    return {
        each.id: Device(
            id=each.id,
            attributes=each.attributes,
            numa_node=each.numa_node,
            hardware=each.hardware,
            numbers=each.numbers,
        )
        for each in _loans(state_dir).load().values()
        if each.resource == resource
    }


def lent_ids(state_dir: Path) -> list[str]:
    """Of every resource."""
    return [each.id for each in _loans(state_dir).load().values()]


def _loans(state_dir: Path | None) -> BootRecords[_Loan]:
    return BootRecords(state_dir, "lent-interfaces", _Loan)
