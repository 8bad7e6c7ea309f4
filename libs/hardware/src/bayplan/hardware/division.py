"""What pods can ask for beside the devices that were found: shares of one, and groups. No I/O."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from bayplan.hardware.device import Device
from bayplan.hardware.inventory.resource import Resource
from bayplan.hardware.inventory.shares import copies, size_text
from bayplan.hardware.scan import Entry

MAX_COMBINATIONS = 256
"""Of devices that are equally near. Beyond it, each device is only sure to be in some group."""
USE_SHARES = "for a part of one card's memory, offer `shares` in the inventory"


class Member(NamedTuple):
    """One device of a group."""

    resource: str
    device: Device


def is_gpu(device: Device) -> bool:
    return device.attributes.get("type") == "gpu" or "memoryBytes" in device.attributes


def share_problems(entry: Entry) -> Iterator[str]:
    """Says why a size in `shares` is not offered on some device, or on any."""
    resource, devices = entry.resource, entry.devices or ()
    memory = {device.label: resource.memory_of(device) for device in devices if not device.fault}
    if resource.shares and (unknown := [label for label, size in memory.items() if not size]):
        yield (
            f"{unknown[0]} has no shares, since the size of its memory is not known; "
            "add `memory` to the resource"
        )
    most = max(memory.values(), default=0)
    for size in resource.shares:
        if 0 < most < size:
            yield f"no share of {size_text(size)} fits; the largest device has {size_text(most)}"


def groups_of(resource: Resource, entries: Iterable[Entry]) -> list[tuple[Member, ...]]:
    """The groups that a resource with `together` stands for, nearest first.

    Going up the PCIe tree, the devices below a bridge form groups as soon as there are enough of
    each kind. They join no group further up, so a group that is far apart never takes a device
    from one that is near.
    """
    wanted = Counter(resource.together)
    left = [
        (_place(device), Member(entry.resource.name, device))
        for entry in entries
        if entry.resource.name in wanted
        for device in entry.devices or ()
    ]
    groups: list[tuple[Member, ...]] = []
    for depth in reversed(range(max((len(place) + 1 for place, _ in left), default=0))):
        below: dict[tuple[object, ...], dict[str, list[Member]]] = {}
        for place, member in left:
            if len(place) >= depth:
                below.setdefault(place[:depth], {}).setdefault(member.resource, []).append(member)
        for bridge, members in below.items():
            if all(len(members.get(name, ())) >= count for name, count in wanted.items()):
                groups += _combinations(members, wanted)
                left = [each for each in left if each[0][:depth] != bridge]
    return groups


def why_no_groups(resource: Resource, entries: Iterable[Entry]) -> str:
    """Names the members that are lacking; empty if there are enough for a group."""
    found = {entry.resource.name: len(entry.devices or ()) for entry in entries}
    return "; ".join(
        f"it needs {count} of {name}, and the node has {found.get(name, 0)}"
        for name, count in Counter(resource.together).items()
        if found.get(name, 0) < count
    )


def as_asked_for(entries: Sequence[Entry]) -> list[Entry]:
    """The entries as pods see them: with each size of share as replicas, and groups as devices."""
    listed = []
    for entry in entries:
        resource = entry.resource
        if resource.together:
            listed.append(replace(entry, devices=tuple(map(_joined, groups_of(resource, entries)))))
            continue
        listed.append(entry)
        for (name, _, size), device in itertools.product(resource.names[1:], entry.devices or ()):
            if number := copies(resource.memory_of(device), size):
                share = replace(resource, name=name, replicas=number, shares=(), memory=0)
                listed.append(Entry(share, (device,)))
    return listed


def _joined(group: Sequence[Member]) -> Device:
    first, *others = devices = [member.device for member in group]
    return Device(
        id="+".join(each.id for each in devices),
        nodes=tuple(node for each in devices for node in each.nodes),
        mounts=tuple(mount for each in devices for mount in each.mounts),
        cdi_names=tuple(name for each in devices for name in each.cdi_names),
        attributes={
            name: value
            for name, value in first.attributes.items()
            if all(each.attributes.get(name) == value for each in others)
        },
        numa_node=first.numa_node if all(d.numa_node == first.numa_node for d in others) else None,
        fault=next((f"{each.label}: {each.fault}" for each in devices if each.fault), ""),
    )


def _place(device: Device) -> tuple[object, ...]:
    """What is above the device, from its NUMA node down."""
    told = (device.attributes.get(name) for name in ("pcieRoot", "pcieSwitch"))
    return device.numa_node, *(device.pcie_path[:-1] or filter(None, told))


def _combinations(
    members: Mapping[str, Sequence[Member]], wanted: Mapping[str, int]
) -> Iterator[tuple[Member, ...]]:
    pools = [(members[name], count) for name, count in wanted.items()]
    if math.prod(math.comb(len(pool), count) for pool, count in pools) <= MAX_COMBINATIONS:
        for parts in itertools.product(*itertools.starmap(itertools.combinations, pools)):
            yield tuple(itertools.chain(*parts))
        return
    for turn in range(max(-(-len(pool) // count) for pool, count in pools)):
        yield tuple(
            pool[(turn * count + offset) % len(pool)]
            for pool, count in pools
            for offset in range(count)
        )
