"""Turns a driver's devices into the content of ResourceSlices. No I/O."""

from collections.abc import Iterable, Iterator, Sequence

import msgspec
import xxhash

from bayplan.common.kube.client import Json
from bayplan.common.quantity import units
from bayplan.dra.driver import Attribute, Capacity, Features, SliceDevice

DEVICES_PER_SLICE = 128
DEVICES_PER_SMALL_SLICE = 64
"""The API's limit for a slice that has taints or draws on counters."""
COUNTERS_PER_SLICE = 8
_COUNTER = "units"


def slice_contents(
    devices: Iterable[SliceDevice], *, driver: str, version: str, features: Features
) -> list[Json]:
    """For each slice, the part of its spec that holds `devices` or `sharedCounters`."""
    groups: dict[str, list[Json]] = {}
    totals: dict[str, int] = {}
    for device in devices:
        if _is_supported(device, features):
            groups.setdefault(device.group, []).append(device_entry(device, driver, version))
            if device.consumes:
                totals[device.consumes.counter] = device.consumes.total
    counters = [{"name": name, "counters": _counted(total)} for name, total in totals.items()]
    size = DEVICES_PER_SMALL_SLICE if features.taints or counters else DEVICES_PER_SLICE
    return [
        *({"devices": part} for entries in groups.values() for part in _split(entries, size)),
        *({"sharedCounters": part} for part in _split(counters, COUNTERS_PER_SLICE)),
    ]


def device_entry(device: SliceDevice, driver: str, version: str) -> Json:
    used = device.consumes
    fields = {
        "attributes": {name: typed_value(value) for name, value in device.attributes.items()},
        "capacity": {name: _capacity(each, device) for name, each in device.capacity.items()},
        "allowMultipleAllocations": device.shareable,
        "taints": [{"key": f"{driver}/{key}", "effect": effect} for key, effect in device.taints],
        "consumesCounters": used
        and [{"counterSet": used.counter, "counters": _counted(used.amount)}],
    }
    fields = {name: value for name, value in fields.items() if value}
    return {"name": device.name} | ({"basic": fields} if version == "v1beta1" else fields)


def fields_of(entry: Json) -> Json:
    """An entry's fields, wherever its version of the API keeps them."""
    fields: Json = entry.get("basic", entry)
    return fields


def typed_value(value: Attribute) -> Json:
    if isinstance(value, str):
        return {"string": value}
    return {"bool" if isinstance(value, bool) else "int": value}


def names_in(content: Json) -> list[str]:
    return [entry["name"] for entries in content.values() for entry in entries]


def shrinks(old: Json, new: Json) -> bool:
    """Whether a slice of counters comes to offer less."""

    def total(content: Json) -> int:
        sets = content.get("sharedCounters", ())
        return sum(units(each["value"]) for entry in sets for each in entry["counters"].values())

    return total(new) < total(old)


def fingerprint(content: Json) -> int:
    """A hash of a slice's content, without the times that the server adds to taints."""
    return xxhash.xxh3_64_intdigest(
        msgspec.json.encode(keeping_taint_times(content, {}), order="sorted")
    )


def keeping_taint_times(wanted: Json, stored: Json) -> Json:
    """`wanted`, with each taint's time from `stored`, since a toleration counts from that time."""
    times = {
        (entry["name"], taint["key"]): taint.get("timeAdded")
        for entry in stored.get("devices", ())
        for taint in fields_of(entry).get("taints", ())
    }

    def stamped(name: str, fields: Json) -> Json:
        if "basic" in fields:
            return fields | {"basic": stamped(name, fields["basic"])}
        taints = [t | {"timeAdded": times.get((name, t["key"]))} for t in fields.get("taints", ())]
        return fields | {"taints": taints} if taints else fields

    entries = [stamped(entry["name"], entry) for entry in wanted.get("devices", ())]
    return wanted | {"devices": entries} if entries else wanted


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


def _counted(amount: int) -> Json:
    return {_COUNTER: {"value": _quantity(amount)}}


def _quantity(number: int) -> str:
    """In a form that the server stores unchanged. Whole mebibytes are taken to be bytes."""
    suffixes = ("Pi", "Ti", "Gi", "Mi", "P", "T", "G", "M", "k") if number else ()
    whole = (f"{number // units(f'1{s}')}{s}" for s in suffixes if number % units(f"1{s}") == 0)
    return next(whole, str(number)) if number >= 1000 else str(number)


def _split(entries: Sequence[Json], size: int) -> Iterator[Sequence[Json]]:
    return (entries[start : start + size] for start in range(0, len(entries), size))
