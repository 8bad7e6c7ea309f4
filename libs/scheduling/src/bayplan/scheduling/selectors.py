"""Tries CEL selectors on devices, within a bound on the work.

The library speaks standard CEL, and the functions of Kubernetes that selectors commonly use are
added here. A selector that needs more, such as `cel.bind`, is left undecided.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from bayplan.common.quantity import parse_quantity
from bayplan.dra.slices import Device, Version
from bayplan.scheduling.verdict import UndecidedError

MAX_LENGTH = 10 << 10
"""The API server's limit."""
LOOP_BUDGET = 50_000_000
"""For all selectors with loops together, in characters evaluated: about a second."""
_LOOP = re.compile(r"\b(?:all|exists\w*|map|filter)\s*(?:\(|//)")
_DOMAIN = re.compile(r"""(device\.(?:attributes|capacity))\[\s*("[^"]+"|'[^']+')\s*\]""")
_READ = re.compile(r"""attributes\[\s*["']([^"']+)["']\s*\](?:\.|\[\s*["'])(\w+)""")


def _semver(text: str) -> list[int]:
    """Raises ValueError for a pre-release, whose order is not modelled."""
    major, minor, patch = map(int, text.split("."))
    return [major, minor, patch]


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "quantity": lambda text: float(parse_quantity(text)),
    "semver": _semver,
    "compareTo": lambda left, right: (left > right) - (left < right),
    "isGreaterThan": lambda left, right: left > right,
    "isLessThan": lambda left, right: left < right,
    "lowerAscii": str.lower,
    "upperAscii": str.upper,
}


class Selectors:
    """Evaluates selectors, and remembers the answers."""

    def __init__(self) -> None:
        self._answers: dict[tuple[str, Device], bool | None] = {}
        self._budget = LOOP_BUDGET

    def select(self, expressions: Sequence[str], device: Device) -> bool | None:
        """None if one reads what the device lacks, which is an error. Raises UndecidedError."""
        for expression in expressions:
            if (key := (expression, device)) not in self._answers:
                self._answers[key] = self._evaluate(expression, device)
            if not self._answers[key]:
                return self._answers[key]
        return True

    def _evaluate(self, expression: str, device: Device) -> bool | None:
        import cel  # It is slow to load, and many pods have no claim.

        if len(expression) > MAX_LENGTH or (cost := _cost_of_loops(expression)) > self._budget:
            raise UndecidedError(f"the selector {quoted(expression)} is too costly to try here")
        self._budget -= cost
        capacity = {name: float(each.value) for name, each in device.capacity.items()}
        seen = {
            "driver": device.id.driver,
            "allowMultipleAllocations": device.shareable,
            "attributes": _by_domain(device, device.attributes),
            "capacity": _by_domain(device, capacity),
        }
        try:
            answer = _compiled(expression).execute(cel.Context({"device": seen}, _FUNCTIONS))
        except KeyError:
            return None
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError):
            answer = None
        if not isinstance(answer, bool):
            raise UndecidedError(f"only the scheduler can try the selector {quoted(expression)}")
        return answer


def quoted(expression: str) -> str:
    text = " ".join(expression.split())
    return f"`{text[:200]}{'...' * (len(text) > 200)}`"


def what_they_have(expression: str, devices: Sequence[Device]) -> list[str]:
    """For each attribute that the selector reads, the values that these devices give it."""
    facts, names = [], {name for device in devices for name in device.attributes}
    for domain, name in dict.fromkeys(_READ.findall(expression)):
        if (key := f"{domain}/{name}") in names:
            # As a selector would write them, so that a mistaken type shows.
            found = (each.attributes[key] for each in devices if key in each.attributes)
            values = {f'"{each}"' if isinstance(each, str) else str(each).lower() for each in found}
            facts.append(f"{name} is {', '.join(sorted(values)[:8])}")
        elif near := sorted(n.partition("/")[2] for n in names if n.startswith(f"{domain}/")):
            facts.append(f"none has the attribute {name}, only {', '.join(near)}")
        else:
            domains = ", ".join(sorted({each.partition("/")[0] for each in names}))
            facts.append(f"none has attributes under {domain}, only under {domains}")
    return facts


@lru_cache(256)
def _compiled(expression: str) -> Any:
    import cel

    # To the scheduler, a domain that a device lacks is an empty map.
    return cel.compile(_DOMAIN.sub(r"(\2 in \1 ? \1[\2] : {})", expression))


@lru_cache(256)
def _cost_of_loops(expression: str) -> int:
    """The library cannot be stopped, so this supposes the worst: every loop inside the one before,
    and each over a device's 32 attributes, or over all that the expression lists or adds up."""
    width, loops = max(32, sum(map(expression.count, ",+["))), len(_LOOP.findall(expression))
    return loops and len(expression) * int(width**loops)


def _by_domain(device: Device, values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    grouped: dict[str, dict[str, Any]] = {}
    for qualified, value in values.items():
        domain, _, name = qualified.rpartition("/")
        plain = isinstance(value, Version) and value.replace(".", "").isdigit()
        grouped.setdefault(domain or device.id.driver, {})[name] = (
            _semver(value) if plain else value
        )
    return grouped
