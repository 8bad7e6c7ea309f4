"""Which of the available ids a container should get."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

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
    free: defaultdict[Hashable, list[str]] = defaultdict(list)
    replicas = Counter(map(_physical, devices.values()))
    for id_, device in devices.items():
        if id_ in offered and device.healthy:
            free[_physical(device)].append(id_)
    while len(chosen) < size and free:
        mine = [devices[id_] for id_ in chosen if id_ in devices]
        times = Counter(map(_physical, mine))
        # Each round takes at most one replica of each device.
        least = min(times[key] for key in free)
        candidates = [
            _Candidate(key, devices[ids[0]], replicas[key] - len(ids))
            for key, ids in free.items()
            if times[key] == least
        ]
        for candidate in _closest(candidates, size - len(chosen), mine, _LEVELS):
            chosen.append(free[candidate.key].pop(0))
            if not free[candidate.key]:
                del free[candidate.key]
    return chosen


class _Candidate(NamedTuple):
    key: Hashable
    device: Device
    holders: int


def _physical(device: Device) -> Hashable:
    return device.hardware or device.id


def _closest(
    candidates: list[_Candidate],
    need: int,
    mine: list[Device],
    levels: Sequence[Callable[[Device], Hashable]],
) -> list[_Candidate]:
    """Beside what is already chosen; else the tightest group that fits; else the largest first."""
    if not levels:
        return sorted(candidates, key=lambda each: each.holders)[:need]
    groups: defaultdict[Hashable, list[_Candidate]] = defaultdict(list)
    for candidate in candidates:
        groups[levels[0](candidate.device)].append(candidate)
    near = set(map(levels[0], mine))
    picked: list[_Candidate] = []

    def rank(place: Hashable) -> tuple[bool, bool, int, int]:
        group, lacking = groups[place], need - len(picked)
        if len(group) < lacking:
            return place not in near, True, -len(group), 0
        sharing = sum(sorted(each.holders for each in group)[:lacking])
        return place not in near, False, sharing, len(group)

    while groups and len(picked) < need:
        picked += _closest(groups.pop(min(groups, key=rank)), need - len(picked), mine, levels[1:])
    return picked
