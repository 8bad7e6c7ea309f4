"""Placement the slow, obvious way: list every set of nodes, and try every combination.

It shares no code with the library. A hint is (bit mask or None, preferred).
"""

from collections import Counter
from functools import cache
from itertools import combinations, product
from statistics import pstdev


def mask_of(nodes):
    return None if nodes is None else sum(1 << node for node in nodes)


def nodes_of(mask):
    return None if mask is None else {n for n in range(mask.bit_length()) if mask >> n & 1}


def list_hints(nodes, needs, free, capacity, include=()):
    """Every set that has enough of each thing. `free` and `capacity` are by thing, then node."""
    sets = [chosen for width in range(len(nodes)) for chosen in combinations(nodes, width + 1)]

    def enough(chosen, stock):
        return all(sum(stock[name][n] for n in chosen) >= need for name, need in needs.items())

    fewest = min((len(chosen) for chosen in sets if enough(chosen, capacity)), default=None)
    return [
        (mask_of(chosen), len(chosen) == fewest)
        for chosen in sets
        if enough(chosen, free) and set(include) <= set(chosen)
    ]


def closeness(distance):
    @cache
    def total(mask):
        nodes = nodes_of(mask)
        return sum(distance(one, other) for one in nodes for other in nodes) if distance else 0

    return total


def merge(policy, nodes, built_in, others, distance=None, *, as_kubelet=False):
    """The merged hint. `built_in` and `others` are lists of lists of hints, or of None.

    Unless `as_kubelet`, a tie between imperfect sets goes to one that holds the built-in resources.
    """
    everything, spread = mask_of(nodes), closeness(distance)
    possible = [] if as_kubelet else [index for index, hints in enumerate(built_in) if hints]
    holds = [{mask for mask, _ in built_in[index]} for index in possible]
    lists = [
        [(None, True)] if hints is None else hints or [(None, False)]
        for hints in (*built_in, *others)
    ]
    if policy == "single-numa-node":
        lists = [[(m, p) for m, p in each if p and (not m or m.bit_count() == 1)] for each in lists]
    target = max((min((m.bit_count() for m, _ in e if m), default=0) for e in lists), default=0)

    def usefulness(merged, combination):
        if not holds or merged in holds[0]:
            return 0 if all(merged in each for each in holds) else 1
        without_the_second = everything
        for index, (mask, _) in enumerate(combination):
            if mask and index not in possible[1:]:
                without_the_second &= mask
        return 2 if without_the_second == merged else 3

    best, best_rank = (everything, False), None
    for combination in product(*lists):
        merged, first, preferred = everything, None, True
        for mask, wanted in combination:
            if mask is not None:
                merged &= mask
                first = first or mask
            preferred = preferred and wanted and mask in (None, first)
        if not merged:
            continue
        width = merged.bit_count()
        rank = (0, False, width) if preferred else (1, width > target, abs(width - target))
        if best_rank and rank > best_rank[:3]:
            continue
        rank += (0 if preferred else usefulness(merged, combination), spread(merged), merged)
        if not best_rank or rank < best_rank:
            best, best_rank = (merged, preferred), rank
    return (None, best[1]) if policy == "single-numa-node" and best[0] == everything else best


def merge_numeric(lists, distance=None):
    """A hint for each resource in the dict `lists`, or None."""
    spread = closeness(distance)
    aligned = [name for name in ("cpu", "memory") if name in lists]
    names = [*aligned, *sorted(lists.keys() - {*aligned})]

    def valid(combination):
        pair = combination[: len(aligned)]
        if pair and not any(preferred for _, preferred in pair):
            return False
        if len(pair) == 2:
            (one, one_preferred), (other, other_preferred) = pair
            if one and other:
                agree = one == other
            elif one or other:
                agree = other_preferred if one else one_preferred
            else:
                agree = one_preferred == other_preferred
            if not agree:
                return False
        masks = [mask for mask, _ in combination if mask]
        return all(a & b in (a, b) for a, b in combinations(masks, 2))

    def rank(combination):
        masks = [mask or 0 for mask, _ in combination]
        return (
            -sum(preferred for _, preferred in combination[len(aligned) :]),
            max((mask.bit_count() for mask in masks), default=0),
            [(mask.bit_count(), spread(mask), mask) for mask in masks],
            [not preferred for _, preferred in combination],
        )

    every = product(*([(None, True)] if lists[name] is None else lists[name] for name in names))
    best = min(filter(valid, every), key=rank, default=None)
    return None if best is None else dict(zip(names, best, strict=True))


def distribute(free, count, group):
    """CPUs from each node under distribute-cpus-across-numa; `free` is in kubelet's order."""

    def deals(nodes, share):
        remainder = count - share * len(nodes)
        if not remainder:
            yield Counter(dict.fromkeys(nodes, share))
        spare = [node for node in nodes if free[node] - share >= group and remainder]
        for size in range(len(spare), 0, -1):
            for subset in combinations(spare, size):
                taken = Counter(dict.fromkeys(nodes, share))
                for node in subset * remainder:
                    if taken.total() < count and free[node] - taken[node] >= group:
                        taken[node] += group
                if taken.total() == count:
                    yield taken

    for width in range(1, min(len(free), count // group) + 1):
        share = count // width // group * group
        able = (c for c in combinations(free, width) if all(free[node] >= share for node in c))
        if found := [taken for nodes in able for taken in deals(nodes, share)]:
            return min(found, key=lambda t: round(pstdev(free[n] - t[n] for n in free), 3))
    return None
