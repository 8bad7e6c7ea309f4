"""Kubelet's topology policies: one hint, merged from those of every resource.

The answer is what trying every combination would give, with one more tie-break: of imperfect sets
of equal width, one that really holds the request wins. Kubelet takes the lowest, even if full.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from bayplan.placement.request import Hint, Nodes
from bayplan.placement.search import Demand, Search

MAX_HINTS = 256
"""For each resource, and for their intersections. Eight nodes have 255 sets."""
ANYWHERE = Hint(None, True)
IMPOSSIBLE = Hint(None, False)

Listed = Mapping[str, Sequence[Hint] | None]
"""Hints that were spelled out, by resource: None for no preference, empty for "impossible"."""


def merge(listed: Listed, demands: Sequence[Demand], search: Search) -> Hint:
    """The best merged hint. Policy best-effort admits any; restricted only a preferred one."""
    lists = [tidy(hints, search) or [IMPOSSIBLE] for hints in listed.values()]
    if nodes := _best_preferred(lists, demands, search):
        return Hint(nodes, True)
    return Hint(_best_compromise(lists, demands, search) or search.all_nodes, False)


def merge_on_one_node(listed: Listed, demands: Sequence[Demand], search: Search) -> Hint:
    if any(demand.preferred_width != 1 for demand in demands):
        return IMPOSSIBLE
    lists = [
        [hint for hint in tidy(hints, search) if hint.nodes is None or len(hint.nodes) == 1]
        for hints in listed.values()
    ]
    nodes = _best_preferred(lists, demands, search)
    return Hint(None if nodes == search.all_nodes else nodes, nodes is not None)


def tidy(hints: Sequence[Hint] | None, search: Search) -> list[Hint]:
    """The hints without repeats or nodes that the machine lacks, cut off at the limit."""
    if hints is None:
        return [ANYWHERE]
    known = dict.fromkeys(
        hint if hint.nodes is None else Hint(hint.nodes & search.all_nodes, hint.preferred)
        for hint in hints
    )
    useful = [hint for hint in known if hint.nodes is None or hint.nodes]
    if len(useful) > 2 * MAX_HINTS:
        search.bounded = True
        useful.sort(key=lambda hint: (not hint.preferred, len(hint.nodes or ())))
    return useful[: 2 * MAX_HINTS]


def target_width(lists: Iterable[Sequence[Hint]]) -> int:
    """The fewest nodes that the most demanding resource could do with."""
    narrowest = (min((len(h.nodes) for h in hints if h.nodes), default=0) for hints in lists)
    return max(narrowest, default=0)


def hint_rank(hint: Hint, target: int, search: Search) -> tuple[object, ...]:
    """Lower is better. Of hints that are not preferred: the target width, narrower, then wider."""
    if not hint.nodes:
        return (2,)
    miss = 0 if hint.preferred else len(hint.nodes) - target
    return 0 if hint.preferred else 1, miss > 0, abs(miss), search.rank(hint.nodes)


def _best_preferred(
    lists: Sequence[Sequence[Hint]], demands: Sequence[Demand], search: Search
) -> Nodes | None:
    """The best set that every resource prefers. A preference for "any" agrees with all others."""
    preferences = [{hint.nodes for hint in hints if hint.preferred} for hints in lists]
    strict = [sets for sets in preferences if None not in sets]
    agreed = [
        nodes
        for nodes in set().union(*preferences)
        if nodes and all(nodes in sets for sets in strict)
    ]
    if not demands:
        return min(agreed if strict else [*agreed, search.all_nodes], key=search.rank, default=None)
    width = demands[0].preferred_width
    if width is None or any(demand.preferred_width != width for demand in demands):
        return None
    if not strict:
        return search.best_for(demands, width, search.usable)
    fitting = (
        nodes
        for nodes in agreed
        if len(nodes) == width and nodes <= search.usable and all(d.fits(nodes) for d in demands)
    )
    return min(fitting, key=search.rank, default=None)


def _best_compromise(
    lists: Sequence[Sequence[Hint]], demands: Sequence[Demand], search: Search
) -> Nodes | None:
    widths = [search.narrowest_width(demand.amounts, demand.include) for demand in demands]
    target = max([target_width(lists), *filter(None, widths)])
    possible = [demand for demand, width in zip(demands, widths, strict=True) if width]
    overlaps = _intersections(lists, search.usable if possible else search.all_nodes, search)
    if not possible:
        return min(overlaps, key=lambda o: hint_rank(Hint(o, False), target, search), default=None)
    if not overlaps:
        return None
    # A built-in resource also fits on any superset of its hints, so it can narrow an overlap to
    # the target width, or leave it whole.
    width = min(max(map(len, overlaps)), target)
    wide_enough = [overlap for overlap in overlaps if len(overlap) >= width]
    for found in _narrowings(wide_enough, width, possible, search):
        if best := min(filter(None, found), key=search.rank, default=None):
            return best
    return min(wide_enough, key=search.rank)  # Only after a bounded search.


def _narrowings(
    overlaps: Sequence[Nodes], width: int, demands: Sequence[Demand], search: Search
) -> Iterator[Iterable[Nodes | None]]:
    """Candidates of `width` nodes within the overlaps, in three classes, the best class first.

    They hold everything; or the first resource; or what the nodes outside could not hold of it.
    """
    first = demands[0]
    yield (search.best_for(demands, width, overlap) for overlap in search.affordable(overlaps))
    yield (search.best_for([first], width, overlap) for overlap in search.affordable(overlaps))
    yield (
        search.best(
            [replace(a, need=a.need - a.on(search.usable - overlap)) for a in first.amounts],
            width,
            first.include & overlap,
            overlap,
        )
        for overlap in search.affordable(overlaps)
    )


def _intersections(lists: Sequence[Sequence[Hint]], start: Nodes, search: Search) -> set[Nodes]:
    """The sets of nodes that are common to one hint of each resource.

    Going through one resource at a time drops repeats early, so the cost adds up and does not
    multiply.
    """
    overlaps = {start}
    for hints in lists:
        sets = {hint.nodes or start for hint in hints}
        overlaps = {common for one in overlaps for other in sets if (common := one & other)}
        if len(overlaps) > MAX_HINTS:
            search.bounded = True
            target = target_width(lists)
            by_promise = sorted(overlaps, key=lambda o: hint_rank(Hint(o, False), target, search))
            overlaps = set(by_promise[:MAX_HINTS])
    return overlaps
