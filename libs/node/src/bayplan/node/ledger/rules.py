"""The ledger's content, and the one pure function that changes it."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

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
    origin: str = ""
    """`Resource.source_digest`. While it stays, a change of hardware is a replug, not an edit."""
    pinned: frozenset[str] = frozenset()
    """The hardware that a holder keeps wherever the device goes."""
    left: frozenset[str] = frozenset()
    """In a record: the hardware that the device no longer has, but `holders` may."""
    holders: frozenset[str] = frozenset()
    """UIDs of pods or claims. Empty, or with an empty one, they are not all known."""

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
    if stance.alone:
        for key in ours.keys() & offered.keys():
            ours[key] = _still_needed(ours[key], offered[key], held)
    if stance.other_held is not None:
        theirs = tuple(use for use in theirs if use.key in stance.other_held)

    elsewhere = _claims(theirs, other)
    surplus = (
        Use(*key, use.hardware - offered[key].hardware) if key in offered else use
        for key, use in ours.items()
    )
    anywhere = _claims(surplus, door) | elsewhere
    reasons = {}
    for key, use in offered.items():
        old = ours.get(key) or Use(*key)
        taken = elsewhere if use.may_overlap else anywhere
        if clashes := [name for name in use.hardware if name in taken]:
            reasons[key] = taken[min(clashes)]
        elif other in awaiting and not use.hardware <= old.hardware:
            reasons[key] = f"the ledger was lost, and {other} has not yet said what it holds"
        elif key not in ours or (stance.alone and not old.left and old.pinned <= use.pinned):
            ours[key] = use
        else:
            hardware, pinned = use.hardware | old.hardware, use.pinned | old.pinned
            ours[key] = replace(old, hardware=hardware, pinned=pinned, may_overlap=use.may_overlap)
    uses = {door: tuple(ours.values()), other: theirs}
    return Book({k: v for k, v in uses.items() if v}, tuple(sorted(awaiting))), reasons


def _still_needed(record: Use, offer: Use, held: Mapping[DeviceKey, Use] | None) -> Use:
    """Gives up what the device has left, so that two that swap names do not wait for each other.

    What a holder may still have stays until those who held the device at the time have gone.
    """
    if record == offer:
        return offer
    common = replace(
        offer, hardware=record.hardware & offer.hardware, pinned=record.pinned & offer.hardware
    )
    if held is not None and offer.key not in held:
        return common
    holders = held[offer.key].holders if held else frozenset[str]()
    if "" in holders:
        holders = frozenset()
    is_replug = offer.origin and offer.origin == record.origin
    left = (record.pinned if is_replug else record.hardware) - record.left - offer.hardware
    keepers = holders if left else record.holders or holders
    if not (holders and record.holders and holders.isdisjoint(record.holders)):
        left |= record.left - offer.hardware
    if not left:
        return common
    return replace(common, hardware=common.hardware | left, left=left, holders=keepers)


def _claims(uses: Iterable[Use], door: Door) -> dict[str, str]:
    return {
        name: f"{name} is still offered or held as {use.resource}, through {door}"
        for use in uses
        for name in use.hardware
    }
