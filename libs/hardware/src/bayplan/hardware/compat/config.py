"""generic-device-plugin's flags and configuration file, read as an inventory."""

import functools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import structlog

from bayplan.common.documents import Value, parse_values
from bayplan.common.errors import ConfigError
from bayplan.hardware.compat.source import Generic, Group
from bayplan.hardware.inventory.binding import bind, mapping, refuse_unknown
from bayplan.hardware.inventory.document import Inventory, refuse_duplicates
from bayplan.hardware.inventory.resource import Resource, parse_domain

log = structlog.get_logger()
DEFAULT_DOMAIN = "squat.ai"
_FLAGS_ONLY = ("listen", "log-level", "plugin-directory")


def _parse_name(text: str) -> str:
    if not re.fullmatch("[a-z0-9][-a-z0-9]{0,61}[a-z0-9]", text.strip()):
        raise ValueError(
            f"{text[:80]!r} must be 2 to 63 lower-case letters, digits and inner '-'; "
            "the domain goes in --domain"
        )
    return text.strip()


@dataclass(frozen=True, kw_only=True)
class _Spec:
    name: Annotated[str, _parse_name]
    groups: tuple[Group, ...] = ()
    count: int | None = None


@dataclass(frozen=True)
class _Domain:
    domain: Annotated[str, parse_domain] = ""


def with_generic_devices(
    inventory: Inventory, document: Value | None, devices: Sequence[str], domain: str
) -> Inventory:
    """Adds the devices of --device, or else those of its file. Raises ConfigError."""
    specs = [_flag_value(text, number) for number, text in enumerate(devices, 1)]
    if document:
        in_file, file_domain = _read_file(document)
        specs, domain = specs or in_file, domain or file_domain
    if not specs:
        return inventory
    if not domain:
        domain = DEFAULT_DOMAIN
        _say_once(f"no --domain, so names begin {domain}/; some releases use devic.es instead")
    resources = (*inventory.resources, *(_resource(spec, domain) for spec in specs))
    refuse_duplicates(resources, by_selector=True)
    return replace(inventory, resources=resources)


def _flag_value(text: str, number: int) -> Value:
    values = parse_values(os.fsencode(text), f"--device[{number}]")
    if len(values) != 1:
        raise ConfigError(f"--device[{number}]: give one device, as YAML or JSON")
    return values[0]


def _read_file(document: Value) -> tuple[list[Value], str]:
    keys = mapping(document, "")
    refuse_unknown(keys, ["devices", "device", "domain", *_FLAGS_ONLY], "")
    for key in keys.keys() & set(_FLAGS_ONLY):
        _say_once(f"{keys[key].place}: {key} is ignored here; give it as --{key}")
    domain = bind(replace(document, content={k: keys[k] for k in keys if k == "domain"}), _Domain)
    listed = keys.get("devices") or keys.get("device")
    specs = bind(listed, tuple[Value, ...]) if listed and not listed.is_null else ()
    return list(specs), domain.domain


def _resource(value: Value, domain: str) -> Resource:
    spec = bind(value, _Spec)
    if spec.count is not None:
        _say_once(f"{value.place}: a count outside a group has no effect; move it into the group")
    name, source = f"{domain}/{spec.name}", Generic(spec.groups)
    return Resource(name=name, source=source, place=value.place, may_overlap=True)


@functools.lru_cache(maxsize=256)
def _say_once(message: str) -> None:
    log.warning(message)
