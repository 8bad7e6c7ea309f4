"""Which containers use more of a card than they were given. No I/O.

A container may use the sum of its shares. Containers that draw on the same share may use it once
between them; if they take more, the one that uses most is over, as in a memory cgroup.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from bayplan.node.usage.gpus import ContainerUse, GpuHolding, Share


class Overrun(NamedTuple):
    """A container that must end, and the figures that say so."""

    use: ContainerUse
    used_bytes: int
    limit_bytes: int
    others: int = 0
    """How many other containers' use is in `used_bytes`."""


def limit_of(holdings: Iterable[GpuHolding]) -> int | None:
    """Bytes; None where one of the holdings is the whole card, or there is none."""
    shares = {each.share for each in holdings}
    return None if None in shares else sum(share.bytes for share in shares if share) or None


def overruns(uses: Iterable[ContainerUse]) -> Iterator[Overrun]:
    within = []
    for use in uses:
        if not use.memory_bytes or (limit := limit_of(use.holdings)) is None:
            continue
        if use.memory_bytes > limit:
            yield Overrun(use, use.memory_bytes, limit)
        else:
            within.append(use)
    for shares, group in _sharing(within):
        used, limit = sum(use.memory_bytes for use in group), sum(each.bytes for each in shares)
        if used > limit:
            yield Overrun(max(group, key=_blame), used, limit, len(group) - 1)


def _blame(use: ContainerUse) -> tuple[bool, int]:
    """One that is not known to have a share of its own goes before any that has."""
    return not any(use.name in each.containers for each in use.holdings), use.memory_bytes


def _sharing(uses: Iterable[ContainerUse]) -> list[tuple[set[Share], list[ContainerUse]]]:
    """The smallest groups of containers between which no share is common."""
    groups: list[tuple[set[Share], list[ContainerUse]]] = []
    for use in uses:
        shares, members = {each.share for each in use.holdings if each.share}, [use]
        for group in [group for group in groups if not shares.isdisjoint(group[0])]:
            groups.remove(group)
            shares, members = shares | group[0], group[1] + members
        groups.append((shares, members))
    return groups
