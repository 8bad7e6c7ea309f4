"""Looks at a machine, and keeps the suggestions that work together."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from bayplan.common.errors import CommandError
from bayplan.hardware.device import Device, Door
from bayplan.hardware.discover import in_dev, leftovers, on_pci, on_usb
from bayplan.hardware.discover.suggestion import OWN_NAME, LeftOut, Suggestion, Survey
from bayplan.hardware.discover.trial import devices_of
from bayplan.hardware.host import Host
from bayplan.hardware.sources import nvidia
from bayplan.hardware.sources.device_nodes import nodes_at
from bayplan.hardware.text import as_text

MAX_NAMED = 6
"""Of the things that are left out for one reason. The rest are counted."""


def survey(sysroot: Path, door: Door = "device-plugin") -> Survey:
    """Blocks. It only reads, and opens no device. Raises CommandError."""
    host = Host(sysroot)
    try:
        judged = on_usb.node_paths(host) | on_pci.nodes_and_interfaces(host)
        found = [*on_usb.suggest(host), *on_pci.suggest(host, sysroot)]
        found += [*in_dev.suggest(host, judged), *leftovers.explain(host, judged)]
    except OSError as error:
        raise CommandError(as_text(f"cannot read {error.filename}: {error.strerror}")) from None
    kept: dict[tuple[str, str], Suggestion] = {}
    taken: set[str] = set()
    given: set[str] = set()
    for suggestion in _exact([each for each in found if isinstance(each, Suggestion)], sysroot):
        suggestion = _named_apart(suggestion, kept)
        devices = devices_of(suggestion.keys, sysroot)
        hardware = _hardware(devices)
        # The slices of one GPU may be in several resources, so CDI's own names decide for them.
        own = {name for name in hardware if "cdi" not in suggestion.keys or name[:4] != "pci:"}
        if devices and taken.isdisjoint(own):
            taken |= hardware
            paths = (node.host_path for each in devices for node in each.nodes)
            given |= {host.resolve(node) for path in paths for node in nodes_at(host, path)}
            kept[suggestion.domain, suggestion.name] = replace(
                suggestion,
                devices=len(devices),
                gives=tuple(node.container_path for node in devices[0].nodes),
                faults=tuple(f"{e.id} is unhealthy: {e.fault}" for e in devices if e.fault),
            )
        elif not devices and suggestion.model:
            found.append(LeftOut(suggestion.what, "no keys could select it", suggestion.model))
    left_out = (e for e in found if isinstance(e, LeftOut) and e.hardware not in taken | given)
    return Survey(tuple(kept.values()), tuple(_merged(left_out)), door)


def _exact(suggestions: Iterable[Suggestion], sysroot: Path) -> Iterator[Suggestion]:
    """One for each set of keys, with addresses added if it would match another PCI function too."""
    alike = defaultdict[str, list[Suggestion]](list)
    for each in suggestions:
        alike[repr(each.keys)].append(each)
    for first, *others in alike.values():
        meant = [each.address for each in (first, *others) if each.address]
        if meant and any(each.id not in meant for each in devices_of(first.keys, sysroot)):
            first = replace(
                first, keys=first.keys | {"pci": first.keys["pci"] | {"address": meant}}
            )
        yield first


def _named_apart(suggestion: Suggestion, used: Collection[tuple[str, str]]) -> Suggestion:
    numbered = (f"{suggestion.name}-{number}" for number in itertools.count(2))
    names = itertools.chain([suggestion.name], numbered)
    name, keys = next(n for n in names if (suggestion.domain, n) not in used), suggestion.keys
    if path := keys.get("usb", {}).get("containerPath"):
        keys = keys | {"usb": keys["usb"] | {"containerPath": path.replace(OWN_NAME, name)}}
    return replace(suggestion, name=name, keys=keys)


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


def _merged(left_out: Iterable[LeftOut]) -> Iterator[LeftOut]:
    """One line for the things of one model, or of none, that have the same reason."""
    alike = defaultdict[object, list[LeftOut]](list)
    for each in left_out:
        alike[each.why, each.model].append(each)
    for same in alike.values():
        names = list(dict.fromkeys(as_text(each.what) for each in same))
        more = f" and {len(names) - MAX_NAMED} more" if names[MAX_NAMED:] else ""
        yield LeftOut(", ".join(names[:MAX_NAMED]) + more, as_text(same[0].why), same[0].model)
