"""How a device and its replicas are written in a ResourceSlice. No I/O.

A claim can ask for two replicas in two ways: as two devices (`count: 2`, and every extended
resource), or as one device's capacity (`capacity.requests.replicas: 2`). Both must draw on the
same replicas, so the form depends on what the cluster has:

    neither feature       One *single* for each replica: NAME, NAME-r1, NAME-r2 and so on.
    consumable capacity   One shareable device NAME, whose capacity is the replicas.
    and shared counters   The singles, and *bundles* of 2, 3, ... replicas for claims that name an
    (1.36 and later)      amount. Each draws its size from one counter, which is the replicas.

A claim can outlive the form that it was allocated in. So whatever is held is always listed as it
was allocated, and the other entries share out only the replicas that remain.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from bayplan.dra.driver import Capacity, Features
from bayplan.dra_driver.offer import MAX_LISTED_REPLICAS, REPLICAS_CAPACITY, replica_name
from bayplan.dra_driver.state.records import Grant

SPARE_SINGLES = 64
"""Singles are listed in steps of this many, at least one step ahead of the holders."""
BUNDLE_SIZES = 32
"""A device with more replicas has bundles in coarser steps."""


class SliceEntry(NamedTuple):
    name: str
    size: int = 1
    """How many replicas it stands for."""
    default: int = 0
    """How many a claim takes that names no amount. 0 where the entry is not shareable."""
    counted: bool = False
    """It draws on the device's counter."""

    @property
    def capacity(self) -> dict[str, Capacity]:
        return {REPLICAS_CAPACITY: Capacity(self.size, self.default, minimum=1, step=1)}


class Form(NamedTuple):
    entries: list[SliceEntry]
    free: int
    """The replicas that are not set aside for a holder: the counter's total."""


def form_of(name: str, replicas: int, grants: Iterable[Grant], features: Features) -> Form:
    held = held_entries(grants)
    if replicas > 1 and features.consumable_capacity and not features.shared_counters:
        return _as_capacity(name, replicas, held)
    counted = replicas > 1 and features.shared_counters
    listed = min(replicas, MAX_LISTED_REPLICAS, (len(held) // SPARE_SINGLES + 2) * SPARE_SINGLES)
    usual = [SliceEntry(replica_name(name, number), counted=counted) for number in range(listed)]
    if counted:
        usual += _bundles(name, replicas)
    # A held bundle keeps its size, since the scheduler may have given the rest of it to others.
    held |= {
        each.name: each._replace(size=max(each.size, held[each.name].size), counted=False)
        for each in usual
        if each.default and each.name in held and held[each.name].default
    }
    free = max(replicas - sum(each.size for each in held.values()), 0)
    spare = [each.name for each in usual if each.name not in held]
    offered = set(spare if counted else spare[:free])
    # Held entries leave the counter, or admin access could not reach a device that is full.
    entries = {e.name: e for e in usual if e.name in offered or e.name in held} | held
    return Form(list(entries.values()), free)


def held_entries(grants: Iterable[Grant]) -> dict[str, SliceEntry]:
    """By name: entries that are just large enough for their holders."""
    held: dict[str, SliceEntry] = {}
    for grant in grants:
        if not grant.admin:
            size = grant.replicas + (held[grant.device].size if grant.device in held else 0)
            held[grant.device] = SliceEntry(grant.device, size, size + 1 if grant.share_id else 0)
    return held


def _bundles(name: str, replicas: int) -> Iterator[SliceEntry]:
    """The bundles, smallest first, with enough of each size to take all the replicas.

    A bundle's default amount is more than fits, so a claim that names no amount never gets one.
    """
    step = -(-replicas // BUNDLE_SIZES)
    for rank, size in enumerate([*range(step, replicas, step), replicas], start=1):
        for copy in range(replicas // size if size > 1 else 0):
            yield SliceEntry(f"{name}-x{rank}n{copy}", size, default=size + 1, counted=True)


def _as_capacity(name: str, replicas: int, held: dict[str, SliceEntry]) -> Form:
    # A claim that has NAME whole, from before the upgrade, would keep all others off it.
    shared = f"{name}-x0n0" if name in held and not held[name].default else name
    taken = held.pop(shared).size if shared in held else 0
    size = max(replicas - sum(each.size for each in held.values()), taken)
    entries = [SliceEntry(shared, size, default=1)] if size else []
    return Form([*entries, *held.values()], size - taken)
