"""Tries CEL selectors on published devices, as the scheduler would. No I/O.

The library speaks standard CEL, and the functions of Kubernetes that selectors commonly use are
added here. A selector that needs more, such as `cel.bind` or `semver`, is not judged.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from bayplan.cli.explain.dra_objects import PublishedDevice
from bayplan.cli.output import some
from bayplan.common.quantity import parse_quantity

_READ = re.compile(r"""attributes\[\s*["']([^"']+)["']\s*\](?:\.(\w+)|\[\s*["'](\w+)["']\s*\])""")
_DOMAIN = re.compile(r"""(?:attributes|capacity)\[\s*["']([^"']+)["']""")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "quantity": lambda text: float(parse_quantity(text)),
    "compareTo": lambda left, right: (left > right) - (left < right),
    "isGreaterThan": lambda left, right: left > right,
    "isLessThan": lambda left, right: left < right,
    "lowerAscii": str.lower,
    "upperAscii": str.upper,
}


class UnsupportedSelectorError(Exception):
    """It uses a part of Kubernetes' CEL that cannot be evaluated here."""


def selected(
    selectors: Iterable[str], devices: Sequence[PublishedDevice]
) -> Sequence[PublishedDevice]:
    """The devices that meet every selector. One that lacks an attribute that is read meets none."""
    import cel  # It takes half a second, and most pods have no selector.

    for selector in selectors:
        # To the scheduler, a domain that a device lacks is an empty map.
        empty: dict[str, object] = {domain: {} for domain in _DOMAIN.findall(selector)}
        kept = []
        try:
            program = cel.compile(selector)
            for each in devices:
                device = {
                    "driver": each.driver,
                    "allowMultipleAllocations": each.shareable,
                    "attributes": empty | dict(each.attributes),
                    "capacity": empty | dict(each.capacity),
                }
                try:
                    if program.execute(cel.Context({"device": device}, _FUNCTIONS)) is True:
                        kept.append(each)
                except KeyError:
                    continue
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError):
            raise UnsupportedSelectorError(selector) from None
        devices = kept
    return devices


def what_they_have(selector: str, devices: Sequence[PublishedDevice]) -> list[str]:
    """For each attribute that the selector reads, the values that these devices give it."""
    facts = []
    for domain, dotted, indexed in dict.fromkeys(_READ.findall(selector)):
        name = dotted or indexed
        values = {_shown(d.attributes[domain][name]) for d in devices if _has(d, domain, name)}
        if values:
            facts.append(f"{name} is {some(sorted(values))}")
        elif names := sorted({each for d in devices for each in d.attributes.get(domain, {})}):
            facts.append(f"none has the attribute {name}, only {some(names, 12)}")
        else:
            domains = sorted({each for d in devices for each in d.attributes})
            facts.append(f"none has attributes under {domain}, only under {some(domains)}")
    return facts


def _has(device: PublishedDevice, domain: str, name: str) -> bool:
    return name in device.attributes.get(domain, {})


def _shown(value: object) -> str:
    """As a selector would write it, so that a mistaken type shows."""
    return f'"{value}"' if isinstance(value, str) else str(value).lower()
