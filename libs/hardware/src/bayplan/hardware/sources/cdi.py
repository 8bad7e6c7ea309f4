"""`cdi`: the devices of a vendor's own CDI specs."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, ClassVar

from bayplan.hardware.cdi import SPEC_FOLDERS, SpecDevice, parse_kind, read_devices
from bayplan.hardware.device import Attribute, Device
from bayplan.hardware.host import Host
from bayplan.hardware.sources import nvidia
from bayplan.hardware.sources.cdi_health import (
    address_of,
    card_nodes,
    named_twice,
    why_libraries_are_stale,
    why_stale,
)
from bayplan.hardware.sources.fields import AbsolutePath
from bayplan.hardware.sources.mig import is_slice, slices_of
from bayplan.hardware.sources.sysfs import nodes_locality


@dataclass(frozen=True)
class Cdi:
    """Finds the devices of one kind in vendors' CDI specs."""

    shorthand: ClassVar = "kind"
    kind: Annotated[str, parse_kind]
    """vendor/class, as in the spec: nvidia.com/gpu."""
    names: tuple[str, ...] = ()
    """Only the devices with these names, or any other name of theirs."""
    folders: tuple[AbsolutePath, ...] = SPEC_FOLDERS
    """Where the specs are, lowest priority first."""

    def scan(self, host: Host) -> Iterator[Device]:
        listed = read_devices(host, self.kind, self.folders)
        stale = {each.name: why_stale(host, each) for each in listed}
        faults = {each.name: stale[each.name] or each.fault for each in listed}
        # A GPU's index and its UUID are two names with the same nodes.
        aliases: defaultdict[object, list[SpecDevice]] = defaultdict(list)
        for each in listed:
            if each.name == "all" and len(listed) > 1:
                host.note(f"{each.qualified_name} is left out: it stands for the others")
            else:
                aliases[each.node_paths or json.dumps(each.edits, sort_keys=True)].append(each)
        users: defaultdict[str, list[frozenset[str]]] = defaultdict(list)
        for same in aliases.values():
            for path in same[0].node_paths:
                if not (is_slice(same[0]) and nvidia.GPU_NODE.fullmatch(path)):
                    users[path].append(same[0].node_paths)
        chosen = []
        for same in aliases.values():
            if self.names and not any(each.name in self.names for each in same):
                host.note(f"{same[0].qualified_name} is not in names")
            else:
                chosen.append((_best_name(same, faults), same))
        chosen = _without_wholes(host, chosen)
        faults |= named_twice(host, [each for each, _ in chosen if not faults[each.name]])
        for device, same in chosen:
            own = _own_nodes(host, device, users)
            fault = faults[device.name] or why_libraries_are_stale(host, device)
            # A container that runs has lost its card only if the card's device nodes changed.
            still_works = bool(fault) and not stale[device.name]
            yield _device(host, device, same, own).with_fault(fault, still_works=still_works)


_Named = tuple[SpecDevice, list[SpecDevice]]
"""A device under its best name, and all its names."""


def _without_wholes(host: Host, chosen: list[_Named]) -> list[_Named]:
    """Leaves out a GPU whose MIG slices are offered, and a set of cards of which one is."""
    devices, kept = [device for device, _ in chosen], []
    for device, same in chosen:
        parts = [] if is_slice(device) else slices_of(device.node_paths, devices)
        if _is_several_cards(host, device):
            parts += [
                e for e in devices if e.node_paths < device.node_paths and card_nodes(host, e)
            ]
        if parts:
            host.note(f"{device.qualified_name} is left out: {parts[0].name} is a part of it")
        else:
            kept.append((device, same))
    return kept


def _is_several_cards(host: Host, device: SpecDevice) -> bool:
    return len({address_of(host, path) for path in device.node_paths} - {""}) > 1


def _own_nodes(
    host: Host, device: SpecDevice, users: Mapping[str, list[frozenset[str]]]
) -> list[str]:
    """Without those that it shares by design: a control node, or the GPU's node in a slice."""
    nodes = device.node_paths
    own = {path for path in nodes if all(nodes <= other for other in users[path])}
    if is_slice(device):
        return sorted(path for path in own if not nvidia.GPU_NODE.fullmatch(path))
    whole = card_nodes(host, device) if _is_several_cards(host, device) else ()
    return sorted(own.union(whole))


def _best_name(aliases: list[SpecDevice], faults: dict[str, str]) -> SpecDevice:
    """A UUID is the longest of a device's names, and the one that survives a renumbering.

    Two UUIDs for one device node mean that the card was replaced; the one without a fault wins.
    """
    return max(aliases, key=lambda each: (len(each.name), not faults[each.name], each.name))


def _device(
    host: Host, device: SpecDevice, aliases: list[SpecDevice], own_nodes: list[str]
) -> Device:
    numa_node, where = nodes_locality(host, [*own_nodes, *sorted(device.node_paths)])
    attributes: dict[str, Attribute] = {"cdiName": device.name, **where}
    if device.kind.endswith("/gpu"):
        attributes["type"] = "gpu"
    if device.name.startswith(("GPU-", "MIG-")):
        attributes["uuid"] = device.name
    return Device(
        id=device.name,
        cdi_names=(device.qualified_name,),
        attributes=attributes,
        numa_node=numa_node,
        hardware=frozenset(
            [*(f"cdi:{each.qualified_name}" for each in aliases), *map(host.resolve, own_nodes)]
        ),
    )
