"""What the node's ResourceSlices should hold. No I/O."""

from collections.abc import Iterable
from dataclasses import dataclass

import msgspec
import xxhash

from bayplan.common.kube.client import Json
from bayplan.dra_driver.claims import REPLICAS_CAPACITY
from bayplan.dra_driver.offer import Offered
from bayplan.hardware.device import Attribute

DEVICES_PER_SLICE = 128
DEVICES_PER_SLICE_WITH_TAINTS = 64


@dataclass(frozen=True, kw_only=True)
class Features:
    """The optional fields that the API server keeps."""

    taints: bool = False
    consumable_capacity: bool = False


def slice_contents(
    offered: Iterable[Offered], *, driver: str, version: str, features: Features
) -> list[list[Json]]:
    """The `devices` of each slice."""
    devices: list[Json] = []
    for each in offered:
        if each.fault and not features.taints:
            continue
        fields: Json = {"attributes": {k: typed_value(v) for k, v in each.attributes.items()}}
        if each.fault:
            fields |= taint_fields(driver)
        names = each.replica_names
        if each.replicas > 1 and features.consumable_capacity:
            fields |= capacity_fields(each.replicas)
            names = names[:1]
        devices += (device_entry(name, fields, version) for name in names)
    size = DEVICES_PER_SLICE_WITH_TAINTS if features.taints else DEVICES_PER_SLICE
    return [devices[start : start + size] for start in range(0, len(devices), size)]


def device_entry(name: str, fields: Json, version: str) -> Json:
    return {"name": name, "basic": fields} if version == "v1beta1" else {"name": name, **fields}


def fields_of(entry: Json) -> Json:
    fields: Json = entry.get("basic", entry)
    return fields


def taint_fields(driver: str) -> Json:
    """NoSchedule: whether a pod should be evicted for a fault is its owner's decision."""
    return {"taints": [{"key": f"{driver}/unhealthy", "effect": "NoSchedule"}]}


def capacity_fields(replicas: int) -> Json:
    policy = {"default": "1", "validRange": {"min": "1", "step": "1"}}
    return {
        "allowMultipleAllocations": True,
        "capacity": {REPLICAS_CAPACITY: {"value": _canonical(replicas), "requestPolicy": policy}},
    }


def fingerprint(devices: list[Json]) -> int:
    """Equal for equal content, whenever the server says that the taints were added."""
    return xxhash.xxh3_64_intdigest(
        msgspec.json.encode([_with_taints(d, None) for d in devices], order="sorted")
    )


def keeping_taint_times(wanted: list[Json], stored: list[Json]) -> list[Json]:
    times = {
        entry["name"]: taint.get("timeAdded")
        for entry in stored
        for taint in fields_of(entry).get("taints", ())
    }
    return [_with_taints(entry, times.get(entry["name"])) for entry in wanted]


def _with_taints(entry: Json, added: str | None) -> Json:
    if "basic" in entry:
        return entry | {"basic": _with_taints(entry["basic"], added)}
    if "taints" not in entry:
        return entry
    return entry | {"taints": [taint | {"timeAdded": added} for taint in entry["taints"]]}


def typed_value(value: Attribute) -> Json:
    if isinstance(value, str):
        return {"string": value}
    return {"bool" if isinstance(value, bool) else "int": value}


def _canonical(count: int) -> str:
    """As the server writes it back."""
    return f"{count // 1000}k" if count % 1000 == 0 else str(count)
