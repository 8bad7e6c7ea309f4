"""Gives a device a second path where another resource has the same `containerPath`. No I/O.

A door may not know what else a container gets, and the runtime keeps one device at each path. So a
container with two resources at /dev/radio finds them at /dev/radio.zigbee and /dev/radio.zwave.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import TypeVar

from bayplan.hardware.device import DeviceNode, Mount
from bayplan.hardware.inventory.resource import Resource
from bayplan.hardware.scan import Entry

_Placed = TypeVar("_Placed", DeviceNode, Mount)


def aliases_of(resources: Iterable[Resource]) -> dict[str, dict[str, str]]:
    """By resource, then by path. It goes by the inventory, since devices come and go."""
    users = defaultdict[str, list[str]](list)
    for resource in resources:
        for path in set(_container_paths(resource.source)):
            users[path].append(resource.name)
    aliases = defaultdict[str, dict[str, str]](dict)
    for path, names in users.items():
        ends = [name.rpartition("/")[2] for name in names]
        for name, end in zip(names, ends, strict=True) if len(names) > 1 else ():
            aliases[name][path] = (
                f"{path}.{end if ends.count(end) == 1 else name.replace('/', '_')}"
            )
    return dict(aliases)


def with_aliases(entry: Entry, aliases: Mapping[str, str]) -> Entry:
    def both(placed: tuple[_Placed, ...]) -> tuple[_Placed, ...]:
        return placed + tuple(
            replace(each, container_path=aliases[each.container_path])
            for each in placed
            if each.container_path in aliases
        )

    if not (aliases and entry.devices):
        return entry
    devices = (replace(d, nodes=both(d.nodes), mounts=both(d.mounts)) for d in entry.devices)
    return replace(entry, devices=tuple(devices))


def _container_paths(keys: object) -> Iterator[str]:
    """Those anywhere in a source's keys, except folders."""
    if isinstance(keys, tuple):
        for each in keys:
            yield from _container_paths(each)
    elif is_dataclass(keys):
        path = getattr(keys, "container_path", "")
        if path and not path.endswith("/"):
            yield path
        yield from _container_paths(tuple(getattr(keys, each.name, None) for each in fields(keys)))
