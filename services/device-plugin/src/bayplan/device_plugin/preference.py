"""Which of the available ids a container should get."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from bayplan.hardware.device import Device

_LEVELS: tuple[Callable[[Device], Hashable], ...] = (
    lambda device: device.numa_node,
    lambda device: device.attributes.get("pcieRoot"),
)


def prefer(
    devices: Mapping[str, Device], available: Iterable[str], required: Sequence[str], size: int
) -> list[str]:
    """Distinct physical devices, on one NUMA node and PCIe root, and the least shared of them.

    Never fails, because an error would reject the pod; kubelet tops up a short answer.
    """
    chosen = list(dict.fromkeys(required))
    offered = set(available).difference(chosen)
    holders = Counter(_physical(each) for id_, each in devices.items() if id_ not in offered)
    mine = [devices[id_] for id_ in chosen if id_ in devices]
    # Each round has at most one replica of each device, and is used up before the next.
    rounds: defaultdict[int, list[str]] = defaultdict(list)
    times = dict(Counter(map(_physical, mine)))
    for id_, device in devices.items():
        if id_ in offered and device.healthy:
            key = _physical(device)
            times[key] = number = times.get(key, 0) + 1
            rounds[number].append(id_)
    choice = _Choice(devices, holders, mine)
    for number in sorted(rounds):
        if len(chosen) >= size:
            break
        picked = choice.closest(rounds[number], size - len(chosen), _LEVELS)
        chosen += picked
        mine += (devices[id_] for id_ in picked)
    return chosen


def _physical(device: Device) -> Hashable:
    return device.hardware or device.id


@dataclass(frozen=True)
class _Choice:
    devices: Mapping[str, Device]
    holders: Mapping[Hashable, int]
    mine: Sequence[Device]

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

        def rank(place: Hashable) -> tuple[bool, bool, int, int]:
            group, lacking = groups[place], need - len(picked)
            if len(group) < lacking:
                return place not in near, True, -len(group), 0
            sharing = sum(heapq.nsmallest(lacking, map(self._sharing, group)))
            return place not in near, False, sharing, len(group)

        while groups and len(picked) < need:
            best = groups.pop(min(groups, key=rank))
            picked += self.closest(best, need - len(picked), levels[1:])
        return picked

    def _sharing(self, id_: str) -> int:
        return self.holders.get(_physical(self.devices[id_]), 0)
