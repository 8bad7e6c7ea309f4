"""The ledger's content, and the one pure function that changes it."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from bayplan.hardware.device import Door


class DeviceKey(NamedTuple):
    resource: str
    id: str
    """`Device.id`, without a replica's number."""


class Use(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A resource's use of a device. For a held one, `hardware` only rebuilds a lost ledger."""

    resource: str
    id: str
    hardware: frozenset[str] = frozenset()
    may_overlap: bool = False
    """It does not wait for holders behind its own door."""

    @property
    def key(self) -> DeviceKey:
        return DeviceKey(self.resource, self.id)


class Book(msgspec.Struct, frozen=True):
    uses: dict[Door, tuple[Use, ...]] = msgspec.field(default_factory=dict)
    awaiting: tuple[Door, ...] = ()
    """After the file was lost: the doors that have not yet entered their uses again."""


@dataclass(frozen=True, kw_only=True)
class Stance:
    """What one process knows. None always means that it does not know."""

    door: Door
    offered: Mapping[DeviceKey, Use] | None
    held: Mapping[DeviceKey, Use] | None
    remembered: tuple[Use, ...] = ()
    """Its door's records when it last looked."""
    alone: bool = True
    """No second instance of its door runs, whose offers and holders it cannot see."""
    other_held: Collection[DeviceKey] | None = None
    """What pods hold through the other door, if that door is not running."""


def settle(book: Book, stance: Stance) -> tuple[Book, dict[DeviceKey, str]]:
    """The new book, and why each offer that is not in it was refused."""
    door, offered, held = stance.door, stance.offered or {}, stance.held
    other: Door = "dra" if door == "device-plugin" else "device-plugin"
    ours = {use.key: use for use in book.uses.get(door, ())}
    theirs = book.uses.get(other, ())
    awaiting = set(book.awaiting)

    if door in awaiting:
        in_use = [use for use in (held or {}).values() if use.hardware]
        ours = {use.key: use for use in (*in_use, *stance.remembered)} | ours
        if held is not None or stance.remembered:
            awaiting.remove(door)
    if stance.alone and stance.offered is not None and held is not None:
        ours = {key: use for key, use in ours.items() if key in offered or key in held}
    if stance.other_held is not None:
        theirs = tuple(use for use in theirs if use.key in stance.other_held)

    elsewhere = _claims(theirs, other)
    anywhere = _claims((use for use in ours.values() if use.key not in offered), door) | elsewhere
    reasons = {}
    for key, use in offered.items():
        recorded = ours[key].hardware if key in ours else frozenset()
        taken = elsewhere if use.may_overlap else anywhere
        if clashes := [name for name in use.hardware if name in taken]:
            reasons[key] = taken[min(clashes)]
        elif other in awaiting and not use.hardware <= recorded:
            reasons[key] = f"the ledger was lost, and {other} has not yet said what it holds"
        elif stance.alone:
            ours[key] = use
        else:
            ours[key] = Use(*key, use.hardware | recorded, use.may_overlap)
    uses = {door: tuple(ours.values()), other: theirs}
    return Book({k: v for k, v in uses.items() if v}, tuple(sorted(awaiting))), reasons


def _claims(uses: Iterable[Use], door: Door) -> dict[str, str]:
    return {
        name: f"{name} is still offered or held as {use.resource}, through {door}"
        for use in uses
        for name in use.hardware
    }
