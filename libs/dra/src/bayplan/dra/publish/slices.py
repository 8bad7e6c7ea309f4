"""Turns a driver's devices into the content of ResourceSlices. No I/O."""

import re
from collections.abc import Iterable, Mapping, Sequence

import msgspec
import xxhash

from bayplan.common.kube.client import Json
from bayplan.common.quantity import units
from bayplan.dra.driver import Attribute, Capacity, Features, SliceDevice
from bayplan.dra.versions import entry_in

DEVICES_PER_SLICE = 128
DEVICES_PER_SMALL_SLICE = 64
"""The API's limit for a slice that has taints or draws on counters."""
COUNTER_SETS_PER_SLICE = 8
COUNTERS_PER_SET = 32
SETS_PER_DEVICE = 2
DEVICES_PER_CLAIM = 32


class CounterSets:
    """Sorts counters into sets, of which the API lets a device draw on only two."""

    def __init__(self) -> None:
        self._sets: dict[str, tuple[str, ...]] = {}

    def join(self, counters: Iterable[str]) -> bool:
        """Puts one device's counters into few enough sets. If it cannot, nothing changes."""
        own = {self._sets.get(counter, (counter,)) for counter in counters}
        joined: list[list[str]] = []
        for each in sorted(own, key=lambda each: (-len(each), each)):
            roomy = [other for other in joined if len(other) + len(each) <= COUNTERS_PER_SET]
            if roomy:
                roomy[0].extend(each)
            else:
                joined.append(list(each))
        if len(joined) > SETS_PER_DEVICE:
            return False
        for members in joined:
            self._sets |= dict.fromkeys(members, tuple(sorted(members)))
        return True

    def names(self) -> dict[str, str]:
        """The name of each counter's set."""
        return {counter: members[0] for counter, members in self._sets.items()}


def slice_contents(
    devices: Iterable[SliceDevice], *, driver: str, version: str, features: Features
) -> list[Json]:
    """For each slice, the part of its spec that holds `devices` or `sharedCounters`."""
    counter_sets = CounterSets()
    listed = [
        device
        for device in devices
        if _is_supported(device, features)
        and counter_sets.join(use.counter for use in device.consumes)
    ]
    set_of = counter_sets.names()
    sets: dict[str, Json] = {}
    for use in (use for device in listed for use in device.consumes):
        sets.setdefault(set_of[use.counter], {})[use.counter] = {"value": _quantity(use.total)}
    entries = [device_entry(device, driver, version, set_of) for device in listed]
    parts = _split(
        entries, DEVICES_PER_SMALL_SLICE if features.taints or sets else DEVICES_PER_SLICE
    )
    # With DRAConsumableCapacity, Kubernetes 1.34 looks for a request's nth device at position n of
    # the candidate's slice, and crashes if that slice is shorter.
    if len(parts) > 1 and len(parts[-1]) < DEVICES_PER_CLAIM:
        both = [*parts[-2], *parts[-1]]
        parts[-2:] = both[:-DEVICES_PER_CLAIM], both[-DEVICES_PER_CLAIM:]
    counters = [{"name": name, "counters": each} for name, each in sets.items()]
    return [
        *({"devices": part} for part in parts),
        *({"sharedCounters": part} for part in _split(counters, COUNTER_SETS_PER_SLICE)),
    ]


def device_entry(device: SliceDevice, driver: str, version: str, set_of: Mapping[str, str]) -> Json:
    used: dict[str, Json] = {}
    for counter, _, amount in device.consumes:
        used.setdefault(set_of[counter], {})[counter] = {"value": _quantity(amount)}
    fields = {
        "attributes": {name: typed_value(value) for name, value in device.attributes.items()},
        "capacity": {name: _capacity(each, device) for name, each in device.capacity.items()},
        "allowMultipleAllocations": device.shareable,
        "taints": [{"key": f"{driver}/{key}", "effect": "NoSchedule"} for key in device.taints],
        "consumesCounters": [{"counterSet": name, "counters": c} for name, c in used.items()],
    }
    fields = {name: value for name, value in fields.items() if value}
    return entry_in(version, device.name, fields)


def typed_value(value: Attribute) -> Json:
    if isinstance(value, str):
        return {"string": value}
    return {"bool" if isinstance(value, bool) else "int": value}


def names_in(content: Json) -> list[str]:
    entries = [entry for entries in content.values() for entry in entries]
    return [
        name for entry in entries for name in (entry["name"], *sorted(entry.get("counters", ())))
    ]


def lower_of(old: Json, new: Json) -> Json:
    """Of two slices with the same counters, one that has the lower value of each."""

    def lower(before: Json, after: Json) -> Json:
        pairs = {name: (before["counters"][name], each) for name, each in after["counters"].items()}
        values = {name: min(p, key=lambda each: units(each["value"])) for name, p in pairs.items()}
        return after | {"counters": values}

    return {"sharedCounters": list(map(lower, old["sharedCounters"], new["sharedCounters"]))}


def fingerprint(content: Json) -> int:
    """A hash of a slice's content, without the times that the server adds to taints."""
    encoded = msgspec.json.encode(content, order="sorted")
    return xxhash.xxh3_64_intdigest(re.sub(rb',"timeAdded":"[^"]*"', b"", encoded))


def _is_supported(device: SliceDevice, features: Features) -> bool:
    return (
        (features.taints or not device.taints)
        and (features.consumable_capacity or not device.shareable)
        and (features.shared_counters or not device.consumes)
    )


def _capacity(capacity: Capacity, device: SliceDevice) -> Json:
    value: Json = {"value": _quantity(capacity.value)}
    if not device.shareable:
        return value
    valid = {"min": _quantity(capacity.minimum)}
    # The API refuses a step that leaves no second valid amount.
    if 0 < capacity.step <= capacity.value - capacity.minimum:
        valid["step"] = _quantity(capacity.step)
    return value | {"requestPolicy": {"default": _quantity(capacity.default), "validRange": valid}}


def _quantity(number: int) -> str:
    """In a form that the server stores unchanged. Whole mebibytes are taken to be bytes."""
    suffixes = ("Pi", "Ti", "Gi", "Mi", "P", "T", "G", "M", "k") if number else ()
    whole = (f"{number // units(f'1{s}')}{s}" for s in suffixes if number % units(f"1{s}") == 0)
    return next(whole, str(number)) if number >= 1000 else str(number)


def _split(entries: Sequence[Json], size: int) -> list[Sequence[Json]]:
    return [entries[start : start + size] for start in range(0, len(entries), size)]
