"""How the offer is written in ResourceSlices. No I/O.

There is one way to divide a device. It has a counter, and each *entry* in a slice draws on the
counters of the devices that it stands for:

    NAME, NAME-r1, ...  One replica each. A claim's `count`, and `limits`, take these.
    NAME-x2n0, ...      A bundle of replicas, for a claim that names an amount.

A cluster without counters gets only as many of the first kind as are free.

The scheduler works out what is in use from the entries that are listed now, and a claim can outlive
the entry that it was given. So a held entry is *set aside*: it is listed as it was allocated and
draws on nothing, and the counters have only what remains.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from bayplan.dra.driver import Capacity, CounterUse, DeviceClass, Features, SliceDevice, Taint
from bayplan.dra_driver.offer import (
    MAX_LISTED_REPLICAS,
    REPLICAS_CAPACITY,
    RESOURCE_ATTRIBUTE,
    Offer,
    Offered,
    attribute_text,
    replica_name,
)
from bayplan.dra_driver.state.records import Grant
from bayplan.hardware.inventory.cordons import CORDON_TAINT
from bayplan.hardware.inventory.resource import Resource

UNHEALTHY = Taint("unhealthy")
CORDONED = Taint(CORDON_TAINT)
RETIRED = Taint("retired")
"""On a held entry that will not be offered again when its holder leaves."""
SPARE_SINGLES = 64
"""Replicas are listed in steps of this many, at least one step ahead of the holders."""
BUNDLE_SIZES = 32
"""A device with more replicas has bundles in coarser steps."""


class _Entry(NamedTuple):
    name: str
    draws: Mapping[str, int]
    """By physical name: what it takes of that device's counter."""
    replicas: int = 1
    by_amount: bool = False
    """Only a claim that names an amount may have it, or a part of it."""


def canonical_selector(driver: str, resource: str) -> str:
    """The only form that the admission policy lets the driver create."""
    attribute = f'device.attributes["{driver}"].{RESOURCE_ATTRIBUTE}'
    return f'device.driver == "{driver}" && {attribute} == "{attribute_text(resource)}"'


def device_classes(resources: Iterable[Resource], driver: str) -> list[DeviceClass]:
    return [
        DeviceClass(
            each.class_name,
            canonical_selector(driver, each.name),
            extended_resource=each.name if each.extended_resource else "",
        )
        for each in resources
    ]


def slice_devices(
    offer: Offer, grants: Sequence[Grant], features: Features
) -> Iterator[SliceDevice]:
    """The entries beside these holders, in the order in which the scheduler should try them."""
    devices, counters = offer.devices, features.shared_counters
    held = _held(offer, grants)
    free = Counter({name: each.replicas for name, each in devices.items()})
    for entry in (entry for entries in held.values() for entry in entries.values()):
        free.subtract(entry.draws)

    def listed(entry: _Entry, offered: Offered, *, counted: bool, retired: bool) -> SliceDevice:
        # More than fits, so that a request for a count, or for all, passes over a bundle.
        amount = Capacity(entry.replicas, default=entry.replicas + 1, minimum=1, step=1)
        has_amount = entry.by_amount or (counters and offered.replicas > 1)
        draws = entry.draws.items() if counted else ()
        return SliceDevice(
            name=entry.name,
            attributes=offered.attributes,
            capacity={REPLICAS_CAPACITY: amount} if has_amount else {},
            shareable=entry.by_amount,
            taints=_taints(offered) or ((RETIRED,) if retired else ()),
            consumes=tuple(CounterUse(name, max(free[name], 0), part) for name, part in draws),
        )

    for name, offered in devices.items():
        own, counted = held.get(name, {}), counters and offered.replicas > 1
        usual = {entry.name: entry for entry in _usual(offered, len(own), counted=counted)}
        room = free[name]
        for entry in (usual | own).values():
            if entry.name in own:
                retired = room < 0 or usual.get(entry.name) != entry
                yield listed(entry, offered, counted=False, retired=retired)
            else:
                if counted or room > 0:
                    yield listed(entry, offered, counted=counted, retired=False)
                room -= not counted


def _held(offer: Offer, grants: Sequence[Grant]) -> dict[str, dict[str, _Entry]]:
    """By physical name, then by their own: the entries that claims hold."""
    held: dict[str, dict[str, _Entry]] = {}
    for grant in grants:
        if offered := offer.devices.get(grant.physical_name):
            own = held.setdefault(offered.name, {})
            size = grant.replicas + (own[grant.device].replicas if grant.device in own else 0)
            own[grant.device] = _Entry(
                grant.device, {offered.name: size}, size, bool(grant.share_id)
            )
    # A bundle keeps its size, since the scheduler may have given the rest of it to others.
    for name, own in held.items():
        for bundle in _bundles(offer.devices[name]):
            if bundle.name in own and own[bundle.name].replicas < bundle.replicas:
                own[bundle.name] = bundle
    return held


def _usual(offered: Offered, held: int, *, counted: bool) -> Iterator[_Entry]:
    ahead = (held // SPARE_SINGLES + 2) * SPARE_SINGLES
    for number in range(min(offered.replicas, MAX_LISTED_REPLICAS, ahead)):
        yield _Entry(replica_name(offered.name, number), {offered.name: 1})
    if counted:
        yield from _bundles(offered)


def _bundles(offered: Offered) -> Iterator[_Entry]:
    """The bundles, smallest first, with enough of each size to take all the replicas."""
    name, replicas = offered.name, offered.replicas
    step = -(-replicas // BUNDLE_SIZES)
    for rank, size in enumerate([*range(step, replicas, step), replicas], start=1):
        for copy in range(replicas // size if size > 1 else 0):
            yield _Entry(f"{name}-x{rank}n{copy}", {name: size}, size, by_amount=True)


def _taints(offered: Offered) -> tuple[Taint, ...]:
    return (UNHEALTHY,) if offered.fault else (CORDONED,) if offered.obstacle else ()
