"""The kernel's list format for CPUs and NUMA nodes: 0-3,8,10-11."""

import re
from collections.abc import Iterable

MAX_ID = 65535
_RANGE = re.compile(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?")


def parse_cpulist(text: str) -> frozenset[int]:
    """Raises ValueError, naming the part at fault. Blank text is the empty set."""
    if not text.strip():
        return frozenset()
    ranges = sorted(_parse_range(part) for part in text.split(","))
    ids: list[int] = []
    for first, last in ranges:
        # Skipping what is already covered keeps a list of overlapping ranges cheap.
        ids += range(max(first, ids[-1] + 1) if ids else first, last + 1)
    return frozenset(ids)


def _parse_range(part: str) -> tuple[int, int]:
    match = _RANGE.fullmatch(part)
    if not match:
        raise ValueError(f"{part.strip()[:40]!r} is not an id or a range; write a list like 0-3,8")
    first, last = int(match[1]), int(match[2] or match[1])
    if first > last:
        raise ValueError(f"the range {first}-{last} runs backwards")
    if last > MAX_ID:
        raise ValueError(f"{last} is above the highest id, {MAX_ID}")
    return first, last


def format_cpulist(ids: Iterable[int]) -> str:
    members = set(ids)
    firsts = sorted([id_ for id_ in members if id_ - 1 not in members])
    lasts = sorted([id_ for id_ in members if id_ + 1 not in members])
    runs = zip(firsts, lasts, strict=True)
    return ",".join([f"{first}-{last}" if first < last else str(first) for first, last in runs])
