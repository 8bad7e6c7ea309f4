"""The one function that changes the ledger. No I/O.

The invariant: **hardware that is open, or that a holder can still reach, is open under no other
resource or door.** A holder can reach

1. the hardware of its device, for as long as it holds the device;
2. hardware that an edit took from its device, and paths that kubelet gives it again at each
   restart (`Use.pinned`), until the holder has gone;
3. the numbers that a container of its was started with, until that container has gone.

What is not known counts as held. `may_overlap` waives 1 and 2 among one door's resources.
No rule reads a clock or a pod's status. For 3, a replug records which containers exist.

Worked cases:

- *A resource moves to DRA.* The device plugin stops offering the stick, but a pod holds it, so the
  record stays and DRA's offer is withheld. The pod ends, the record is dropped, and DRA opens.
- *A replug.* A pod holds stick A, at ttyUSB0. A is unplugged, B becomes ttyUSB0, and A comes back
  as ttyUSB1. A's record now has ttyUSB1, with ttyUSB0's numbers as old nodes, so B is withheld.
  The container restarts and gets ttyUSB1. None from before the replug is left, and B opens.
- *Two resources match one stick.* The earlier in the inventory gets it, unless a pod holds it
  through the later one. Then the earlier waits until that pod has gone.
- *Two sticks swap names in a reboot.* No container outlives a reboot, so each record gives up the
  name that its stick has left, and both open.
- *A group is split.* A pod holds card0 with render0, and an edit makes render0 a resource of its
  own. It stays in card0's record until that pod has gone, whoever gets card0 meanwhile.

tests/test_ledger_model.py checks the invariant over seeded histories.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from bayplan.hardware.device import Door
from bayplan.node.holder_containers import HolderContainers
from bayplan.node.ledger.records import DeviceKey, OldNodes, Records, Use

MAX_OLD_NODES = 16
"""For one device. Only one that keeps moving while its containers are unknown comes near it."""

_ByKey = dict[DeviceKey, Use]


@dataclass(frozen=True, kw_only=True)
class DoorView:
    """What one process knows. None always means that it does not know."""

    door: Door
    offered: Mapping[DeviceKey, Use] | None
    held: Mapping[DeviceKey, Use] | None
    remembered: tuple[Use, ...] = ()
    """Its door's records when it last looked."""
    alone: bool = True
    """No second instance of its door runs, whose offers and holders it cannot see."""
    stopping: bool = False
    """It offers nothing because it is stopping, not because devices were unplugged."""
    other_held: Collection[DeviceKey] | None = None
    """What pods hold through the other door, if that door is not running."""
    now: float = 0.0
    boot: str = ""
    witness: HolderContainers
    watched: bool = True
    """It has followed the devices since the ledger last heard of them."""
    numbers_at: Callable[[Iterable[str]], frozenset[str]] = lambda hardware: frozenset()
    """The numbers that the device nodes among these names have at this moment."""


def settle(records: Records, view: DoorView) -> tuple[Records, dict[DeviceKey, str]]:
    """The ledger's new content, and the reason for each offer that is withheld."""
    door = view.door
    other: Door = "dra" if door == "device-plugin" else "device-plugin"
    ours = {use.key: use for use in records.uses.get(door, ())}
    theirs = records.uses.get(other, ())
    awaiting = set(records.awaiting)

    if door in awaiting:
        ours = _rebuilt(view) | ours
        if view.held is not None or view.remembered:
            awaiting.remove(door)
    ours = {key: _since_boot(record, view.boot) for key, record in ours.items()}
    if view.alone and view.offered is not None:
        ours = {
            key: _shrunk(record, view.offered.get(key), view)
            for key, record in ours.items()
            if key in view.offered or view.held is None or key in view.held
        }
    if view.other_held is not None:
        theirs = tuple(record for record in theirs if record.key in view.other_held)

    outranked = _busy(view) | _outranked(ours, view)
    if view.alone and view.held is not None:
        ours = {key: r for key, r in ours.items() if key in view.held or key not in outranked}
    withheld = outranked | _numbers_taken(ours, theirs, view)
    withheld |= _hardware_taken(ours, theirs, other, view)
    for key, offer in (view.offered or {}).items():
        record = ours.get(key)
        if key in withheld:
            continue
        if other in awaiting and not offer.hardware <= (record or Use(*key)).hardware:
            withheld[key] = f"the ledger was lost, and {other} has not yet said what it holds"
        else:
            ours[key] = _grown(record, offer, alone=view.alone)

    uses = {door: tuple(ours.values()), other: theirs}
    return Records({k: v for k, v in uses.items() if v}, tuple(sorted(awaiting))), withheld


def _rebuilt(view: DoorView) -> _ByKey:
    """After the file was lost: the door's own copy of its records, and what its holders have."""
    held = [use for use in (view.held or {}).values() if use.hardware]
    return {use.key: use for use in (*held, *view.remembered)}


def _since_boot(record: Use, boot: str) -> Use:
    if record.boot in ("", boot):
        return record
    return replace(record, numbers=frozenset(), old_nodes=(), boot="")


def _shrunk(record: Use, offer: Use | None, view: DoorView) -> Use:
    """The record without what the device has left and no holder can reach.

    This comes before any offer is judged, so two devices that swap names do not wait for ever.
    """
    if record == offer:
        return offer
    holders = _holders(record.key, view.held)
    numbers, old_nodes = _numbers_kept(record, offer, holders, view)
    kept = _hardware_kept(record, offer, holders) if offer else record
    return replace(kept, numbers=numbers, old_nodes=old_nodes, boot=record.boot)


def _holders(key: DeviceKey, held: Mapping[DeviceKey, Use] | None) -> frozenset[str] | None:
    """None if nobody holds the device. Empty if somebody may, and not all of them are known."""
    if held is None:
        return frozenset()
    if key not in held:
        return None
    return frozenset() if "" in held[key].holders else held[key].holders


def _have_gone(then: frozenset[str], now: frozenset[str]) -> bool:
    return bool(then and now and then.isdisjoint(now))


def _hardware_kept(record: Use, offer: Use, holders: frozenset[str] | None) -> Use:
    """Parts 1 and 2 of the invariant."""
    unchanged = replace(
        offer, hardware=record.hardware & offer.hardware, pinned=record.pinned & offer.hardware
    )
    if holders is None:
        return unchanged
    is_replug = offer.origin and offer.origin == record.origin
    just_left = (record.pinned if is_replug else record.hardware) - record.left - offer.hardware
    left = just_left
    if not _have_gone(record.holders, holders):
        left |= record.left - offer.hardware
    if not left:
        return unchanged
    keepers = holders if just_left else record.holders or holders
    return replace(unchanged, hardware=unchanged.hardware | left, left=left, holders=keepers)


def _numbers_kept(
    record: Use, offer: Use | None, holders: frozenset[str] | None, view: DoorView
) -> tuple[frozenset[str], tuple[OldNodes, ...]]:
    """Part 3 of the invariant: the numbers that the device still has, and its old nodes."""
    if view.stopping:
        return record.numbers, record.old_nodes
    numbers = record.numbers & offer.numbers if offer else frozenset[str]()
    if holders is None:
        return numbers, ()
    history = list(record.old_nodes)
    if numbers != record.numbers:
        is_edit = offer and offer.origin != record.origin
        edited = record.numbers - numbers if is_edit else frozenset()
        alive = view.witness.alive(holders)
        exact = alive is not None and (view.watched or record.proven)
        history.append(OldNodes(record.numbers, view.now, holders, edited, alive, exact))
    if len(history) > MAX_OLD_NODES:
        last = history.pop()
        history[-1] = replace(last, numbers=history[-1].numbers | last.numbers)
    history = [old for old in history if not _have_gone(old.holders, holders)]
    return numbers, tuple(_still_reached(record.key, history, numbers, holders, view.witness))


def _still_reached(
    key: DeviceKey,
    history: Iterable[OldNodes],
    numbers: frozenset[str],
    holders: frozenset[str],
    witness: HolderContainers,
) -> Iterator[OldNodes]:
    """The old nodes that a running container may have."""
    older = frozenset[str]()
    """Containers that have still older nodes, and so not these."""
    for old in history:
        kept = replace(old, holders=old.holders or holders)
        if kept.containers is None:
            # A later list will do: it has every container of that time that is left.
            kept = replace(kept, containers=witness.alive(holders))
        if kept.containers is None or kept.is_unbound(numbers):
            yield kept
            continue
        reaching = witness.reaching(key, holders, kept.containers)
        if reaching is None or reaching - older:
            older |= kept.containers if kept.exact else frozenset()
            yield kept


def _busy(view: DoorView) -> dict[DeviceKey, str]:
    """The offers that give way to another use of their hardware, since no pod holds them."""
    if view.held is None or view.offered is None:
        return {}
    return {key: o.busy for key, o in view.offered.items() if o.busy and key not in view.held}


def _outranked(ours: _ByKey, view: DoorView) -> dict[DeviceKey, str]:
    """Where this door's offers share hardware: all but a holder's, or else all but the first."""
    offers = [offer for offer in (view.offered or {}).values() if not offer.may_overlap]
    names = [name for offer in offers for name in offer.hardware]
    if len(names) == len(set(names)):
        return {}
    owners: dict[str, tuple[DeviceKey, str]] = {}
    for offer in offers:
        if offer.key in ours and (view.held is None or offer.key in view.held):
            for name in offer.hardware & ours[offer.key].hardware:
                owners.setdefault(name, (offer.key, "held"))
    outranked = {}
    for offer in offers:
        for name in sorted(offer.hardware, reverse=True):
            owner, how = owners.setdefault(name, (offer.key, "offered"))
            if owner != offer.key:
                outranked[offer.key] = f"{name} is {how} as {owner.resource}"
    return outranked


def _hardware_taken(
    ours: _ByKey, theirs: Iterable[Use], other: Door, view: DoorView
) -> dict[DeviceKey, str]:
    """The offers whose hardware is in a record of the other door, or is kept for a holder here."""
    offered = view.offered or {}

    def reasons(record: Use, names: Iterable[str], door: Door) -> Iterable[tuple[str, str]]:
        for name in names:
            yield name, f"{name} is still offered or held as {record.resource}, through {door}"

    elsewhere = {k: v for record in theirs for k, v in reasons(record, record.hardware, other)}
    anywhere: dict[str, str] = {}
    for key, record in ours.items():
        kept = record.hardware - offered[key].hardware if key in offered else record.hardware
        anywhere.update(reasons(record, kept, view.door))
    anywhere |= elsewhere
    withheld = {}
    for key, offer in offered.items():
        taken = elsewhere if offer.may_overlap else anywhere
        if clashes := [name for name in offer.hardware if name in taken]:
            withheld[key] = taken[min(clashes)]
    return withheld


def _numbers_taken(ours: _ByKey, theirs: Iterable[Use], view: DoorView) -> dict[DeviceKey, str]:
    """The offers that have come upon numbers which another device's containers may still have."""
    offered = view.offered or {}
    gained = {
        key: new
        for key, offer in offered.items()
        if (new := offer.numbers - _reachable(ours.get(key)))
    }
    if not (wanted := frozenset[str]().union(*gained.values())):
        return {}
    origins = {offer.origin for offer in offered.values()}
    unplugged = {key for key, r in ours.items() if key not in offered and r.origin in origins}
    taken: dict[str, str] = {}
    for record in (*ours.values(), *(_since_boot(each, view.boot) for each in theirs)):
        contested = _reachable(record) & wanted
        if contested and record.key not in unplugged:
            # Numbers that are still at the record's paths were not taken over; `hardware` decides.
            contested -= view.numbers_at(record.hardware)
        for number in contested:
            taken[number] = (
                f"a container that holds {record.id} of {record.resource} may still have "
                f"{number}, which is now this device's; it opens when that container has ended"
            )
    return {
        key: taken[min(clashes)] for key, new in gained.items() if (clashes := new & taken.keys())
    }


def _reachable(record: Use | None) -> frozenset[str]:
    if not record:
        return frozenset()
    return record.numbers.union(*(old.numbers for old in record.old_nodes))


def _grown(record: Use | None, offer: Use, *, alone: bool) -> Use:
    """The record of an offer that is open: the offer, and whatever is still kept for holders."""
    if record is None or record is offer:
        return offer
    grown = offer
    if not alone or record.left or not record.pinned <= offer.pinned:
        grown = replace(
            record,
            hardware=offer.hardware | record.hardware,
            pinned=offer.pinned | record.pinned,
            may_overlap=offer.may_overlap,
            proven=offer.proven and record.proven,
        )
    old_nodes = record.old_nodes
    if old_nodes and old_nodes[-1].numbers == offer.numbers:
        old_nodes = old_nodes[:-1]  # It is back under the same numbers, so those nodes work again.
    numbers = offer.numbers if alone else offer.numbers | record.numbers
    boot = offer.boot or (record.boot if numbers or old_nodes else "")
    return replace(grown, numbers=numbers, old_nodes=old_nodes, boot=boot)
