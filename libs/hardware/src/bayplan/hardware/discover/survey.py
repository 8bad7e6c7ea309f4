"""Looks at a machine, and keeps the suggestions that work together."""

import itertools
from collections.abc import Iterable
from pathlib import Path

import msgspec

from bayplan.common.documents import parse_values
from bayplan.common.errors import CommandError, ConfigError
from bayplan.hardware.device import Device, Door
from bayplan.hardware.discover import in_dev, on_pci, on_usb
from bayplan.hardware.discover.suggestion import LeftOut, Suggestion, Survey
from bayplan.hardware.host import Host
from bayplan.hardware.inventory.document import parse_inventory
from bayplan.hardware.scan import scan_resource
from bayplan.hardware.sources import nvidia
from bayplan.hardware.text import as_text


def survey(sysroot: Path, door: Door = "device-plugin") -> Survey:
    """Blocks. It only reads, and opens no device. Raises CommandError."""
    host = Host(sysroot)
    try:
        judged = on_usb.node_paths(host) | on_pci.node_paths(host)
        found = [*on_usb.suggest(host), *on_pci.suggest(host), *in_dev.suggest(host, judged)]
    except OSError as error:
        raise CommandError(as_text(f"cannot read {error.filename}: {error.strerror}")) from None
    kept: dict[str, Suggestion] = {}
    taken: set[str] = set()
    tried: set[str] = set()
    for suggestion in (each for each in found if isinstance(each, Suggestion)):
        if repr(suggestion.keys) in tried:
            continue  # Each VF of a card suggests the same resource.
        tried.add(repr(suggestion.keys))
        devices = _devices(suggestion, sysroot)
        hardware = _hardware(devices)
        if devices and taken.isdisjoint(hardware):
            taken |= hardware
            numbered = (f"{suggestion.name}-{number}" for number in itertools.count(2))
            name = next(n for n in itertools.chain([suggestion.name], numbered) if n not in kept)
            gives = tuple(node.container_path for node in devices[0].nodes)
            faults = tuple(f"{e.id} is unhealthy: {e.fault}" for e in devices if e.fault)
            kept[name] = msgspec.structs.replace(
                suggestion, name=name, devices=len(devices), gives=gives, faults=faults
            )
    left_out = (
        msgspec.structs.replace(each, what=as_text(each.what))
        for each in found
        if isinstance(each, LeftOut) and each.hardware not in taken
    )
    return Survey(tuple(kept.values()), tuple(left_out), door)


def _devices(suggestion: Suggestion, sysroot: Path) -> tuple[Device, ...]:
    """What a service would find. Nothing, if a device's odd name makes the keys invalid."""
    resource = {"name": f"example.com/{suggestion.name}", **suggestion.keys}
    document = {"apiVersion": "bayplan.dev/v1alpha1", "kind": "Inventory", "resources": [resource]}
    try:
        [value] = parse_values(msgspec.json.encode(document), "discover")
        return scan_resource(parse_inventory(value).resources[0], sysroot).devices or ()
    except (ConfigError, UnicodeError):
        return ()


def _hardware(devices: Iterable[Device]) -> set[str]:
    """A GPU that is given by a CDI spec or by its node is also its PCI function."""
    names: set[str] = set()
    for device in devices:
        names |= device.hardware
        nodes = (node.host_path for node in device.nodes)
        is_gpu = device.cdi_names or any(map(nvidia.GPU_NODE.fullmatch, nodes))
        if is_gpu and (address := device.attributes.get("pciBusID")):
            names.add(f"pci:{address}")
    return names
