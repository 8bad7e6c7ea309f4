"""Kubernetes quantities: 500m, 1.5, 2Gi, 1e3."""

import math
import re
from fractions import Fraction
from functools import lru_cache

MAX_LENGTH = 64
_BINARY = {f"{letter}i": 1024**power for power, letter in enumerate("KMGTPE", start=1)}
_DECIMAL = {
    suffix: Fraction(1000) ** power
    for power, suffix in enumerate(["n", "u", "m", "", *"kMGTPE"], start=-3)
}
_QUANTITY = re.compile(
    r"([+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+))(?:[eE]([+-]?[0-9]{1,2})|([KMGTPE]i|[numkMGTPE])?)"
)


def parse_quantity(value: str | int | float) -> Fraction:
    """The exact amount. Accepts what the API server accepts; raises ValueError otherwise."""
    return _parse(str(value).strip())


@lru_cache(1024)  # A cluster's pods repeat a few amounts, and fractions are slow to make.
def _parse(text: str) -> Fraction:
    match = _QUANTITY.fullmatch(text) if len(text) <= MAX_LENGTH else None
    if not match:
        raise ValueError(
            f"{text[:MAX_LENGTH]!r} is not a quantity; write it like 2, 0.5, 500m, 512Mi or 1G"
        )
    number, exponent, suffix = match.groups("")
    if exponent:
        return Fraction(number) * Fraction(10) ** int(exponent)
    return Fraction(number) * (_BINARY.get(suffix) or _DECIMAL[suffix])


def millis(value: str | int | float) -> int:
    """Thousandths, rounded up as Kubernetes rounds CPUs."""
    return math.ceil(parse_quantity(value) * 1000)


def units(value: str | int | float) -> int:
    """Whole units, rounded up as Kubernetes rounds bytes."""
    return math.ceil(parse_quantity(value))


def format_bytes(count: int) -> str:
    """For people: 512Mi, 1.5Gi. Rounded to one decimal."""
    for suffix, size in reversed(_BINARY.items()):
        if count >= size:
            return f"{count / size:.1f}".removesuffix(".0") + suffix
    return str(count)
