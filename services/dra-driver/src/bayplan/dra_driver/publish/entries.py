"""How the offer is written in ResourceSlices. No I/O.

There is one way to divide a device. It has a counter, and each *entry* in a slice draws on the
counters of the devices that it stands for:

    NAME, NAME-r1, ...  One replica each. A claim's `count`, and `limits`, take these.
    NAME-x2n0, ...      A bundle of replicas, for a claim that names an amount.
    NAME-10g0, ...      A share of its memory. The counter is then in bytes, and NAME takes it all.
    GROUP-t             One replica, or the whole, of each of several devices.

A cluster without counters gets only as many of the first kind as are free.

The scheduler works out what is in use from the entries that are listed now, but a claim can outlive
its entry. So where that may happen, a held entry is *set aside*: it draws on nothing, and the
counters have only what remains. Replicas always are, which lets admin access reach them all. The
other kinds stay on their counters while all is well, so that their claims cost no write.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from bayplan.dra.driver import Capacity, CounterUse, DeviceClass, Features, SliceDevice
from bayplan.dra.slices import REPLICAS_CAPACITY
from bayplan.dra_driver.offer import (
    GROUP_SUFFIX,
    MAX_LISTED_REPLICAS,
    MEMORY_CAPACITY,
    RESOURCE_ATTRIBUTE,
    Group,
    Offer,
    Offered,
    asked_for_as,
    attribute_text,
    replica_name,
    share_name,
    share_size,
)
from bayplan.dra_driver.state.records import Grant
from bayplan.hardware.inventory.cordons import CORDON_TAINT
from bayplan.hardware.inventory.resource import Resource
from bayplan.hardware.inventory.shares import copies

UNHEALTHY, CORDONED, RETIRED = "unhealthy", CORDON_TAINT, "retired"
"""The keys of the driver's taints. A held entry is retired if it will not be offered again."""
SPARE_SINGLES = 64
"""Replicas are listed in steps of this many, at least one step ahead of the holders."""
BUNDLE_SIZES = 32
"""A device with more replicas has bundles in coarser steps."""


class _Draw(NamedTuple):
    """What one entry of a slice draws from one device."""

    name: str
    amount: int
    """What it takes of the device's counter."""
    by_amount: bool = False
    """Only a claim that names an amount may have it, or a part of it."""


def canonical_selector(driver: str, resource: str) -> str:
    """The only form that the admission policy lets the driver create."""
    attribute = f'device.attributes["{driver}"].{RESOURCE_ATTRIBUTE}'
    return f'device.driver == "{driver}" && {attribute} == "{attribute_text(resource)}"'


def device_classes(resources: Iterable[Resource], driver: str) -> list[DeviceClass]:
    return [
        DeviceClass(
            class_name,
            (canonical_selector(driver, name),),
            extended_resource=name if each.extended_resource else "",
        )
        for each in resources
        for name, class_name, _ in each.names
    ]


def slice_devices(
    offer: Offer, grants: Sequence[Grant], features: Features
) -> Iterator[SliceDevice]:
    """The entries beside these holders, in the order in which the scheduler should try them."""
    pool = _Pool(offer, grants, counters=features.shared_counters)
    # The first that fits is taken, so shares fill the devices in use before they break a whole one.
    for offered in sorted(
        offer.devices.values(), key=lambda d: bool(d.memory) and d.name not in pool.held
    ):
        yield from pool.entries_of(offered)
    yield from map(pool.entry_of, pool.groups.values())


class _Pool:
    """Works out which entries are set aside, and what that leaves of each counter."""

    def __init__(self, offer: Offer, grants: Sequence[Grant], *, counters: bool) -> None:
        devices = offer.devices
        self.held = _held(offer, grants)
        self.groups = {
            name: group
            for name, group in offer.groups.items()
            if counters and all(each.name in devices for each in group.members)
        }
        divided = {name for name, each in devices.items() if each.total > 1}
        members = {each.name for group in self.groups.values() for each in group.members}
        self._counted = divided | members if counters else set()
        self._overbooked = {
            name
            for name, own in self.held.items()
            if sum(entry.amount for entry in own.values()) > devices[name].total
        }
        self._aside: set[str] = set()
        for name, own in self.held.items():
            offered = devices[name]
            steady = name in self._counted and name not in self._overbooked and not offered.obstacle
            usual = self._usual(offered) if steady and offered.replicas == 1 else {}
            self._aside |= {
                each
                for each, entry in own.items()
                if not (steady and (each in self.groups or usual.get(each) == entry))
            }
        self._left = Counter({name: each.total for name, each in devices.items()})
        for name, own in self.held.items():
            self._left[name] -= sum(e.amount for e in own.values() if e.name in self._aside)

    def entries_of(self, offered: Offered) -> Iterator[SliceDevice]:
        name, usual = offered.name, self._usual(offered)
        counted, room = name in self._counted, self._left[name]
        own = {n: e for n, e in self.held.get(name, {}).items() if not n.endswith(GROUP_SUFFIX)}
        for entry in (usual | own).values():
            taints = _taints([offered])
            if entry.name in own:
                if room < 0 or name in self._overbooked or usual.get(entry.name) != entry:
                    taints += (RETIRED,)
            elif not counted:
                room -= entry.amount
                if room < 0:
                    continue
            attributes, capacity = offered.attributes, {}
            if size := share_size(entry.name):
                attributes = asked_for_as(offered.resource.share_name(size).name, attributes)
            if size or offered.memory:
                capacity[MEMORY_CAPACITY] = Capacity(size or offered.memory)
            elif entry.by_amount or (counted and offered.replicas > 1):
                # More than fits, so that a request for a count, or for all, passes over a bundle.
                default = entry.amount + 1
                capacity[REPLICAS_CAPACITY] = Capacity(entry.amount, default, minimum=1, step=1)
            draws = counted and entry.name not in self._aside
            yield SliceDevice(
                name=entry.name,
                attributes=attributes,
                capacity=capacity,
                shareable=entry.by_amount,
                taints=taints,
                consumes=(self._use(name, entry.amount),) if draws else (),
            )

    def entry_of(self, group: Group) -> SliceDevice:
        name, members = group.name, group.members
        aside = name in self._aside
        retired = aside and any(each.name in self._overbooked for each in members)
        return SliceDevice(
            name=name,
            attributes=group.attributes,
            taints=_taints(members) + ((RETIRED,) if retired else ()),
            consumes=() if aside else tuple(self._use(m.name, m.amount()) for m in members),
        )

    def _use(self, name: str, amount: int) -> CounterUse:
        return CounterUse(name, max(self._left[name], 0), amount)

    def _usual(self, offered: Offered) -> dict[str, _Draw]:
        """The entries that the inventory calls for, by name."""
        name = offered.name
        ahead = (len(self.held.get(name, ())) // SPARE_SINGLES + 2) * SPARE_SINGLES
        numbers = range(min(offered.replicas, MAX_LISTED_REPLICAS, ahead))
        entries = [_Draw(replica_name(name, number), offered.amount()) for number in numbers]
        if name in self._counted:
            entries += _bundles(offered)
            entries += (
                _Draw(share_name(name, size, copy), size)
                for size in offered.resource.shares
                for copy in range(copies(offered.memory, size))
            )
        return {entry.name: entry for entry in entries}


def _held(offer: Offer, grants: Sequence[Grant]) -> dict[str, dict[str, _Draw]]:
    """By physical name, then by their own: the entries that claims hold."""
    held: dict[str, dict[str, _Draw]] = {}
    for grant in grants:
        if offered := offer.devices.get(grant.physical_name):
            own, name = held.setdefault(offered.name, {}), grant.entry
            amount = offered.amount(grant.replicas, grant.memory)
            amount += own[name].amount if name in own else 0
            own[name] = _Draw(name, amount, by_amount=bool(grant.share_id))
    # A bundle keeps its size, since the scheduler may have given the rest of it to others.
    for name, own in held.items():
        for bundle in _bundles(offer.devices[name]):
            if bundle.name in own and own[bundle.name].amount < bundle.amount:
                own[bundle.name] = bundle
    return held


def _bundles(offered: Offered) -> Iterator[_Draw]:
    """The bundles, smallest first, with enough of each size to take all the replicas."""
    name, replicas = offered.name, offered.replicas
    step = -(-replicas // BUNDLE_SIZES)
    for rank, size in enumerate([*range(step, replicas, step), replicas], start=1):
        for copy in range(replicas // size if size > 1 else 0):
            yield _Draw(f"{name}-x{rank}n{copy}", size, by_amount=True)


def _taints(devices: Sequence[Offered]) -> tuple[str, ...]:
    if any(each.fault for each in devices):
        return (UNHEALTHY,)
    return (CORDONED,) if any(each.obstacle for each in devices) else ()
