"""Katalyst's numeric policy: each resource keeps a hint of its own.

CPUs and memory share one set of nodes, which one of them must prefer. All the sets must nest, each
inside the next. The best answer has the most preferred hints among the other resources, then the
narrowest widest set, then the best-ranked sets. So it does not depend on the order of the hints.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import pairwise

from bayplan.placement.merge import Listed, tidy
from bayplan.placement.request import CPU, MEMORY, Hint, Nodes
from bayplan.placement.search import Demand, Search

ALIGNED = (CPU, MEMORY)
MAX_STEPS = 20_000


def merge_numeric(
    listed: Listed, demands: Sequence[Demand], search: Search
) -> dict[str, Hint] | None:
    """A hint for each resource, or None if no combination is valid."""
    lists = {
        name: sorted(tidy(hints, search), key=lambda h: (not h.preferred, len(h.nodes or ())))
        for name, hints in sorted(listed.items())
    }

    @cache
    def built_in_between(low: Nodes, high: Nodes, width: int) -> Nodes | None:
        return search.best_for(demands, width, high, low)

    def completions(chosen: dict[str, Hint]) -> Iterator[dict[str, Hint]]:
        if not demands:
            yield chosen
            return
        chain = sorted({hint.nodes for hint in chosen.values() if hint.nodes}, key=len)
        for low, high in pairwise([frozenset(), *chain, search.all_nodes]):
            for width in _widths(chosen, demands, low, high):
                if nodes := built_in_between(low, high, width):
                    own = {d.resource: Hint(nodes, width == d.preferred_width) for d in demands}
                    yield chosen | own
                    break

    valid = (
        hints
        for chosen in _chains(lists, search)
        for hints in completions(chosen)
        if _aligned(hints)
    )
    return min(valid, key=lambda hints: _rank(hints, search), default=None)


def _chains(lists: Mapping[str, Sequence[Hint]], search: Search) -> Iterator[dict[str, Hint]]:
    """Each way to choose one hint for every resource so that the sets nest."""
    steps_left = MAX_STEPS

    def extend(chosen: dict[str, Hint], names: Sequence[str]) -> Iterator[dict[str, Hint]]:
        nonlocal steps_left
        if not names:
            yield chosen
            return
        earlier = [hint.nodes for hint in chosen.values() if hint.nodes]
        for hint in lists[names[0]]:
            nodes = hint.nodes
            if nodes is None or all(nodes <= other or other <= nodes for other in earlier):
                if steps_left == 0 or (search.exhausted and MAX_STEPS - steps_left > len(lists)):
                    search.bounded = True
                    return
                steps_left -= 1
                yield from extend(chosen | {names[0]: hint}, names[1:])

    return extend({}, list(lists))


def _widths(
    chosen: Mapping[str, Hint], demands: Sequence[Demand], low: Nodes, high: Nodes
) -> Sequence[int]:
    """How many nodes to try for CPUs and memory, in a set that lies between `low` and `high`."""
    if partner := next((chosen[name] for name in ALIGNED if name in chosen), None):
        if partner.nodes is None:
            return range(max(len(low), 1), len(high) + 1)
        return [len(low)] if partner.nodes == low else []
    # Both must fit and one must prefer the set, which leaves only the wider one's preference.
    return [max(demand.preferred_width or 0 for demand in demands)]


def _aligned(hints: Mapping[str, Hint]) -> bool:
    pair = [hints[name] for name in ALIGNED if name in hints]
    if not pair:
        return True
    anywhere = [hint for hint in pair if hint.nodes is None]
    sets = {hint.nodes for hint in pair} - {None}
    return len(sets) <= 1 and all(h.preferred for h in anywhere) and any(h.preferred for h in pair)


def _rank(hints: Mapping[str, Hint], search: Search) -> tuple[object, ...]:
    names = sorted(hints, key=lambda name: (name not in ALIGNED, name))
    return (
        sum(not hints[name].preferred for name in names if name not in ALIGNED),
        max((len(hint.nodes or ()) for hint in hints.values()), default=0),
        [search.rank(hints[name].nodes or frozenset()) for name in names],
        [not hints[name].preferred for name in names],
    )
