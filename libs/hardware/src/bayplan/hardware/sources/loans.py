"""Interfaces that are in pods. The host cannot see them, so whoever moves one records it here."""

from pathlib import Path
from typing import Literal

import msgspec

from bayplan.hardware.device import Attribute, Device
from bayplan.hardware.this_boot import BootRecords

State = Literal["fine", "no-link", "gone"]


class Loan(msgspec.Struct, frozen=True):
    """A device as it was when its interface left, and how that was last seen in its pod."""

    resource: str
    id: str
    attributes: dict[str, Attribute]
    numa_node: int | None
    hardware: frozenset[str]
    numbers: frozenset[str]
    state: State = "fine"

    @property
    def device(self) -> Device:
        return Device(
            id=self.id,
            attributes=self.attributes,
            numa_node=self.numa_node,
            hardware=self.hardware,
            numbers=self.numbers,
        )


def lend(state_dir: Path | None, resource: str, device: Device, state: State = "fine") -> None:
    """Call it before the interface leaves the host. It blocks, and raises OSError."""
    described = dict(device.attributes), device.numa_node, device.hardware, device.numbers
    _loans(state_dir).save(f"{resource} {device.id}", Loan(resource, device.id, *described, state))


def returned(state_dir: Path, resource: str, device_id: str) -> None:
    """Call it when the interface is back under its own name, or is gone for good."""
    _loans(state_dir).remove(f"{resource} {device_id}")


def lent(state_dir: Path | None, resource: str) -> dict[str, Loan]:
    """By the device's id."""
    return {each.id: each for each in all_lent(state_dir) if each.resource == resource}


def all_lent(state_dir: Path | None) -> list[Loan]:
    return list(_loans(state_dir).load().values())


def _loans(state_dir: Path | None) -> BootRecords[Loan]:
    return BootRecords(state_dir, "lent-interfaces", Loan)
