"""Digests of a resource's keys. Services store them, to tell an edit of the file from a replug.

The text that is hashed is therefore a stored format, and is spelt out here. It depends on the keys
and their values alone: no class's name or order of fields is in it, and a key that `_SPELLING` does
not list counts only where the file sets it. So a source may gain keys freely.
"""

from collections.abc import Iterator
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

import xxhash

_ACCESS = "permissions file_mode uid gid"
_MEMBER = f"{_ACCESS} path container_path mount read_only optional shared"
_SPELLING = {
    "paths": "Paths entries",
    "paths.entries": f"Entry {_MEMBER} group",
    "paths.entries.group": f"Member {_MEMBER}",
    "usb": f"Usb {_ACCESS} vendor product serial port nodes container_path",
    "pci": f"Pci {_ACCESS} vendor device class_ driver physical_function address link_health",
    "cdi": "Cdi kind names folders",
    "nvml": "Nvml kind library ignored_xids recover_after",
    "count": "Count number prefix",
    "generic": "Generic groups",
    "generic.groups": "Group count paths usb",
    "generic.groups.paths": "GenericPath path mount_path type permissions read_only limit optional",
    "generic.groups.usb": "GenericUsb vendor product serial",
    "probe": "Probe command interval timeout",
}
"""By place in the file: a label, then the keys that are always written. Never edit an entry."""


def source_digest(source: object) -> str:
    """Changes with any edit of the source's keys, and with nothing else."""
    module = type(source).__module__
    if module.startswith("bayplan.hardware.sources."):
        return _digest(_spelt(source, module.rpartition(".")[2]))
    if module.startswith("bayplan.hardware.compat."):
        return _digest(_spelt(source, "generic"))
    # Only its author knows which keys another package's source had first: those in its repr.
    keys = fields(source) if is_dataclass(source) else ()
    later = {key.name: getattr(source, key.name) for key in keys if not key.repr}
    added = [
        f"{k.name}={later[k.name]!a}" for k in keys if later.get(k.name, k.default) != k.default
    ]
    return _digest("".join([ascii(source), *added]))


def health_digest(source: object, probe: object) -> str:
    """Changes with any edit of the keys that decide whether a device is healthy."""
    return _digest(f"({source_digest(source)!a}, {_spelt(probe, 'probe')})")


def _spelt(value: Any, place: str) -> str:
    if isinstance(value, tuple):
        items = [_spelt(each, place) for each in value]
        return f"({', '.join(items)}{',' if len(items) == 1 else ''})"
    if not is_dataclass(value):
        return ascii(value)

    def written(key: str) -> str:
        return f"{key}={_spelt(getattr(value, key), f'{place}.{key}')}"

    label, *always = _SPELLING.get(place, place).split()
    others = sorted(set(_keys_set(value)) - set(always))
    return f"{label}({', '.join(map(written, always))}){''.join(map(written, others))}"


def _keys_set(value: Any) -> Iterator[str]:
    for key in fields(value):
        default = key.default if key.default_factory is MISSING else key.default_factory()
        if getattr(value, key.name) != default:
            yield key.name


def _digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode())
