"""ResourceSlices as the scheduler reads them: pools of devices. No I/O."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from bayplan.common.kube.objects import AnyObject, Quantity
from bayplan.common.quantity import parse_quantity
from bayplan.dra.selection import NodeSelector, Taint
from bayplan.dra.versions import Json, capacity_of, fields_of

NUMA_NODE_ATTRIBUTE = "resource.kubernetes.io/numaNode"
NUMA_ATTRIBUTES = (NUMA_NODE_ATTRIBUTE, "dra.net/numaNode", "dra.cpu/numaNodeID", "numaNode")
"""The standard name, and those that drivers chose before there was one."""
REPLICAS_CAPACITY = "replicas"
"""How many replicas of its device one of bayplan's entries stands for."""

Amount = int | Fraction
CounterId = tuple[str, str, str, str]
"""A driver, a pool, a counter set and a counter."""


def is_numa_attribute(name: str) -> bool:
    """Drivers agree on no one name, so any domain will do."""
    return name.rpartition("/")[2].lower() in ("numanode", "numanodeid", "numa", "numa_node")


def amount_of(quantity: Quantity) -> Amount:
    """The exact amount; an int where it is whole, since fractions are slow."""
    exact = parse_quantity(quantity)
    return exact.numerator if exact.denominator == 1 else exact


class DeviceId(NamedTuple):
    """Names a device throughout the cluster."""

    driver: str
    pool: str
    name: str


class Version(str):
    """An attribute that is a semantic version, and so equals no text."""


class Capacity(NamedTuple):
    """An amount that a device has, with the driver's policy for sharing it out."""

    value: Amount
    policy: Json

    def consumed_by(self, asked: Amount | None) -> Amount | None:
        """What a request takes, rounded up by the policy. None if the policy forbids it."""
        if asked is None:
            return amount_of(self.policy["default"]) if "default" in self.policy else self.value
        if valid := self.policy.get("validValues"):
            return next((each for each in map(amount_of, valid) if each >= asked), None)
        limits = {key: amount_of(each) for key, each in self.policy.get("validRange", {}).items()}
        asked = max(asked, least := limits.get("min", 0))
        if step := limits.get("step"):
            asked = least + math.ceil(Fraction(asked - least) / step) * step
        return asked if asked <= limits.get("max", asked) else None


@dataclass(frozen=True, eq=False, kw_only=True)
class Device:
    """One entry of a slice."""

    id: DeviceId
    node_name: str
    node_selector: NodeSelector | None
    """With neither this nor a name, every node can reach the device."""
    attributes: Mapping[str, Any]
    """By qualified name."""
    capacity: Mapping[str, Capacity]
    shareable: bool
    consumes: Mapping[CounterId, Amount]
    taints: tuple[Taint, ...]
    """Its driver's, and those of DeviceTaintRules."""

    def is_on(self, node: str, labels: Mapping[str, str]) -> bool:
        selector = self.node_selector
        return selector.selects(node, labels) if selector else self.node_name in ("", node)

    @property
    def resource(self) -> str:
        """The inventory's resource, if the device is one of bayplan's."""
        return str(self.attributes.get(f"{self.id.driver}/resource", ""))

    @property
    def readable_id(self) -> str:
        """The id that `bayplan devices` prints, or another driver's name for the device."""
        return str(self.resource and self.attributes.get(f"{self.id.driver}/id")) or self.id.name

    @property
    def replicas(self) -> Amount:
        """0 unless it is one of bayplan's entries, and draws on a device with replicas."""
        found = self.capacity.get(REPLICAS_CAPACITY)
        return found.value if found and self.resource else 0

    @cached_property
    def numa_node(self) -> int | None:
        for name in sorted(self.attributes, key=lambda name: name != NUMA_NODE_ATTRIBUTE):
            if is_numa_attribute(name):
                value = self.attributes[name]
                with suppress(ValueError, IndexError):
                    # A list begins with the device's own node; the rest are only near it.
                    node = int(value[0] if isinstance(value, tuple) else value)
                    return node if node >= 0 else None
        return None


@dataclass(frozen=True)
class Pool:
    """The newest generation of the slices that a driver publishes under one name."""

    devices: Sequence[Device]
    counters: Mapping[CounterId, Amount]
    fault: str
    """Why the scheduler allocates none of its devices."""

    @cached_property
    def emptied(self) -> "Pool":
        """As it would be listed with nothing held.

        bayplan's driver takes held replicas off their device's counter, and lowers the counter by
        as much. The device's largest entry stands for all its replicas.
        """
        divided = [each for each in self.devices if each.replicas]
        counter_of = {(d.resource, d.readable_id): key for d in divided for key in d.consumes}
        counters, restored = dict(self.counters), {}
        for device in divided:
            if key := counter_of.get((device.resource, device.readable_id)):
                if not any(taint.key.endswith("/retired") for taint in device.taints):
                    counters[key] = max(counters.get(key, 0), device.replicas)
                if not device.consumes:
                    restored[device] = replace(device, consumes={key: device.replicas})
        return Pool([restored.get(each, each) for each in self.devices], counters, self.fault)


def pools_of(slices: Iterable[AnyObject], taint_rules: Sequence[AnyObject] = ()) -> list[Pool]:
    """The pools, with their devices in the order in which the scheduler tries them."""
    specs: dict[tuple[str, str], list[Json]] = defaultdict(list)
    for each in sorted(slices, key=lambda each: each.metadata.name):
        if "pool" in each.spec:  # Kubernetes 1.30 has no pools, and none of what is read here.
            specs[each.spec["driver"], each.spec["pool"]["name"]].append(each.spec)

    def order(key: tuple[str, str]) -> tuple[bool, tuple[str, str]]:
        entries = (entry for spec in specs[key] for entry in spec.get("devices") or ())
        return any("bindingConditions" in fields_of(entry) for entry in entries), key

    return [_pool(*key, specs[key], taint_rules) for key in sorted(specs, key=order)]


def _pool(driver: str, name: str, specs: Sequence[Json], rules: Sequence[AnyObject]) -> Pool:
    newest = max(spec["pool"].get("generation", 0) for spec in specs)
    specs = [spec for spec in specs if spec["pool"].get("generation", 0) == newest]
    devices = [
        _device(DeviceId(driver, name, entry["name"]), spec, fields_of(entry), rules)
        for spec in specs
        for entry in spec.get("devices") or ()
    ]
    sets = [each for spec in specs for each in spec.get("sharedCounters") or ()]
    counters = _counters(driver, name, sets, "name")
    fault = ""
    if len(specs) != (expected := specs[0]["pool"].get("resourceSliceCount", 1)):
        fault = f"has {len(specs)} of its {expected} slices"
    elif len({d.id for d in devices}) < len(devices) or len({s["name"] for s in sets}) < len(sets):
        fault = "uses a name twice"
    elif not all(key in counters for device in devices for key in device.consumes):
        fault = "lacks a counter that a device draws on"
    return Pool(devices, counters, fault and f"pool {name} of {driver} {fault}")


def _device(id_: DeviceId, spec: Json, fields: Json, rules: Sequence[AnyObject]) -> Device:
    where = fields if spec.get("perDeviceNodeSelection") else spec
    taints = fields.get("taints", []) + [
        rule.spec["taint"] | {"rule": rule.metadata.name}
        for rule in rules
        for wanted in [rule.spec.get("deviceSelector") or {}]
        if id_ == tuple(map(wanted.get, ("driver", "pool", "device"), id_))
    ]
    capacity = {name: capacity_of(each) for name, each in fields.get("capacity", {}).items()}
    return Device(
        id=id_,
        node_name=where.get("nodeName", ""),
        node_selector=msgspec.convert(where.get("nodeSelector"), NodeSelector | None),
        attributes={
            name if "/" in name else f"{id_.driver}/{name}": _attribute(kind, value)
            for name, typed in fields.get("attributes", {}).items()
            for kind, value in typed.items()
        },
        capacity={
            name: Capacity(amount_of(each["value"]), each.get("requestPolicy", {}))
            for name, each in capacity.items()
        },
        shareable=bool(fields.get("allowMultipleAllocations")),
        consumes=_counters(id_.driver, id_.pool, fields.get("consumesCounters", ()), "counterSet"),
        taints=msgspec.convert(taints, tuple[Taint, ...]),
    )


def _attribute(kind: str, value: Any) -> Any:
    if kind == "version":
        return Version(value)
    return tuple(value) if isinstance(value, list) else value


def _counters(driver: str, pool: str, sets: Iterable[Json], key: str) -> dict[CounterId, Amount]:
    return {
        (driver, pool, each[key], name): amount_of(counter["value"])
        for each in sets
        for name, counter in each["counters"].items()
    }
