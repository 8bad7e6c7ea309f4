"""Which of the available ids a container should get."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bayplan.device_plugin.listing import AdvertisedIds
from bayplan.hardware.device import Device

_LEVELS: tuple[Callable[[Device], Hashable], ...] = (
    lambda device: device.numa_node,
    lambda device: device.attributes.get("pcieRoot"),
    lambda device: device.attributes.get("pcieSwitch"),
    lambda device: device.pcie_path[:-3],  # Switches nest: this is the way to the nearest.
)


def prefer(
    devices: Mapping[str, Device],
    available: Iterable[str],
    required: Sequence[str],
    size: int,
    cpu_room: Mapping[int, float] | None = None,
) -> list[str]:
    """Distinct physical devices, on one NUMA node, PCIe root and switch, and the least shared.

    Of NUMA nodes that would do equally well, it takes the one with most `cpu_room`.
    Never fails, because an error would reject the pod; kubelet tops up a short answer.
    """
    chosen = list(dict.fromkeys(required))
    offered = set(available).difference(chosen)
    holders = Counter[Hashable]()
    mine = [devices[id_] for id_ in chosen if id_ in devices]
    # Each round has at most one replica of each device, and is used up before the next.
    rounds: defaultdict[int, list[str]] = defaultdict(list)
    times = dict(Counter(map(_physical, mine)))
    for id_, device in devices.pairs() if isinstance(devices, AdvertisedIds) else devices.items():
        key = _physical(device)
        if id_ not in offered:
            holders[key] += 1
        elif _is_open(devices, device) and (number := times.get(key, 0) + 1) <= size:
            times[key] = number
            rounds[number].append(id_)
    choice = _Choice(devices, holders, mine, cpu_room or {})
    for number in sorted(rounds):
        if len(chosen) >= size:
            break
        picked = choice.closest(rounds[number], size - len(chosen), _LEVELS)
        chosen += picked
        mine += (devices[id_] for id_ in picked)
    return chosen


def _is_open(devices: Mapping[str, Device], device: Device) -> bool:
    """An id can be healthy for its holder's sake alone, and Allocate would refuse it to another."""
    own = devices.devices.get(device.id, device) if isinstance(devices, AdvertisedIds) else device
    return device.healthy and own.healthy


def _physical(device: Device) -> Hashable:
    return device.hardware or device.id


@dataclass(frozen=True)
class _Choice:
    devices: Mapping[str, Device]
    holders: Mapping[Hashable, int]
    mine: Sequence[Device]
    cpu_room: Mapping[Any, float]
    """By NUMA node. A PCIe root has none."""

    def closest(
        self, ids: list[str], need: int, levels: Sequence[Callable[[Device], Hashable]]
    ) -> list[str]:
        """Beside what is already chosen; else the tightest group that fits; else the largest."""
        if not levels:
            return heapq.nsmallest(need, ids, key=self._sharing)
        groups: defaultdict[Hashable, list[str]] = defaultdict(list)
        for id_ in ids:
            groups[levels[0](self.devices[id_])].append(id_)
        if len(groups) == 1:
            return self.closest(ids, need, levels[1:])
        near = set(map(levels[0], self.mine))
        picked: list[str] = []

        def rank(place: Hashable) -> tuple[bool, int, int, bool, float, int]:
            group, lacking = groups[place], need - len(picked)
            missing, room = max(lacking - len(group), 0), self.cpu_room.get(place, 0)
            sharing = 0 if missing else sum(heapq.nsmallest(lacking, map(self._sharing, group)))
            apart = lacking > 1 and self._most_on_one_switch(group) < lacking
            return place not in near, missing, sharing, apart, -room, len(group)

        while groups and len(picked) < need:
            best = groups.pop(min(groups, key=rank))
            picked += self.closest(best, need - len(picked), levels[1:])
        return picked

    def _most_on_one_switch(self, ids: list[str]) -> int:
        switches = (self.devices[id_].attributes.get("pcieSwitch") for id_ in ids)
        return max(Counter(filter(None, switches)).values(), default=0)

    def _sharing(self, id_: str) -> int:
        return self.holders.get(_physical(self.devices[id_]), 0)
