"""Finds the best set of NUMA nodes that holds a request, without listing the sets.

Kubelet lists every set that could serve each resource. Here a resource is a few sums, and one
depth-first search builds only sets that can still reach them. For a single sum it never backtracks.
Several sums together are a knapsack problem, so dead ends are limited, and reaching the limit is
recorded. No machine of up to 8 nodes can reach it.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice

from bayplan.hardware.topology import Machine
from bayplan.placement.request import Nodes

MAX_DEAD_ENDS = 256
MAX_DEAD_ENDS_ONCE_BOUNDED = 4
MAX_SETS_COMPARED = 256
_SCALE = 1 << 20
_NO_NODES: Nodes = frozenset()


@dataclass(frozen=True, slots=True)
class Amount:
    """How much of one thing is needed, and how much of it each node has."""

    name: str
    need: int
    by_node: Mapping[int, int]

    def on(self, nodes: Iterable[int]) -> int:
        total = 0
        for node in nodes:  # This is called the most, and a loop is thrice as quick as sum().
            total += self.by_node.get(node, 0)
        return total


@dataclass(frozen=True, slots=True)
class Demand:
    """A built-in resource. It stands for the hints that kubelet would list for it."""

    resource: str
    amounts: tuple[Amount, ...]
    preferred_width: int | None
    """The fewest nodes that would do on an empty machine; None if no number would."""
    include: Nodes = _NO_NODES

    def fits(self, nodes: Nodes) -> bool:
        return self.include <= nodes and all(a.on(nodes) >= a.need for a in self.amounts)


class Search:
    def __init__(self, machine: Machine, *, prefer_closest: bool = False) -> None:
        self._nodes = {node.id: node for node in machine.numa_nodes}
        self._prefer_closest = prefer_closest
        self.all_nodes: Nodes = frozenset(self._nodes)
        self.usable: Nodes = self.all_nodes.intersection(machine.node_cpus)
        """Nodes without CPUs are slower or a device's own, so built-in resources avoid them."""
        self.bounded = False
        """Some answer may not have been the best."""

    def rank(self, nodes: Nodes) -> tuple[int, int, list[int]]:
        """Lower is better: fewer nodes, closer together if asked for, then the lower bit mask."""
        closeness = self.distance(nodes) if self._prefer_closest else 0
        return len(nodes), closeness, sorted(nodes, reverse=True)

    def distance(self, nodes: Nodes) -> int:
        return sum(self._nodes[one].distance_to(other) for one in nodes for other in nodes)

    def narrowest_width(self, amounts: Sequence[Amount], include: Nodes = _NO_NODES) -> int | None:
        if not include and self._one_node_has(amounts):
            return 1
        others = sorted(self.usable - include)
        fewest = 0 if include else 1
        for amount in amounts:
            sizes = sorted([amount.by_node.get(node, 0) for node in others], reverse=True)
            count = bisect_left(list(accumulate(sizes, initial=amount.on(include))), amount.need)
            if count > len(others):
                return None
            fewest = max(fewest, count)
        for count in range(fewest, len(others) + 1):
            if len(amounts) == 1 or next(self._sets(amounts, count, include, others), None):
                return len(include) + count
        return None

    def best(
        self, amounts: Sequence[Amount], width: int, include: Nodes, within: Nodes
    ) -> Nodes | None:
        """The best-ranked set of `width` nodes, between `include` and `within`, that has enough."""
        within &= self.usable
        if not len(include) <= width <= len(within) or not include <= within:
            return None
        if len(within) == width:  # As when a device has fixed the nodes.
            return within if all(a.on(within) >= a.need for a in amounts) else None
        count, others = width - len(include), sorted(within - include)
        sets = self._sets(amounts, count, include, others)
        if not self._prefer_closest:
            return next(sets, None)
        found = set(islice(sets, MAX_SETS_COMPARED + 1))
        if len(found) > MAX_SETS_COMPARED:
            self.bounded = True
            # Too many to compare. The tightest set around each node is seldom far from the best.
            for centre in include or others:
                nearest_first = sorted(others, key=self._nodes[centre].distance_to)
                found.update(islice(self._sets(amounts, count, include, nearest_first), 1))
        return min(found, key=self.rank, default=None)

    def best_for(
        self, demands: Sequence[Demand], width: int, within: Nodes, include: Nodes = _NO_NODES
    ) -> Nodes | None:
        amounts = [amount for demand in demands for amount in demand.amounts]
        return self.best(amounts, width, include.union(*(d.include for d in demands)), within)

    def _one_node_has(self, amounts: Sequence[Amount]) -> bool:
        """The commonest case, which needs no sorting."""
        for node in self.usable:
            for amount in amounts:
                if amount.by_node.get(node, 0) < amount.need:
                    break
            else:
                return True
        return False

    def _sets(
        self, amounts: Sequence[Amount], count: int, include: Nodes, others: Sequence[int]
    ) -> Iterator[Nodes]:
        """`include` plus `count` of `others`, in every way that has enough, earliest first."""
        rows, needs = _binding_rows(amounts, count, include, others)
        # reach[r][i][k] is the most that k of the first i nodes can add to row r.
        reach = [_best_sums(row, count - 1) for row in rows] if count else []
        dead_ends_left = MAX_DEAD_ENDS_ONCE_BOUNDED if self.bounded else MAX_DEAD_ENDS

        def choose(count: int, before: int, needs: list[int]) -> Iterator[tuple[int, ...]]:
            nonlocal dead_ends_left
            if count == 0:
                if all(need <= 0 for need in needs):
                    yield ()
                return
            dead_end = True
            for last in range(count - 1, before):
                for row, sums, need in zip(rows, reach, needs, strict=True):
                    if row[last] + sums[last][count - 1] < need:
                        break
                else:
                    if dead_ends_left == 0:
                        self.bounded = True
                        return
                    rest = [need - row[last] for row, need in zip(rows, needs, strict=True)]
                    for earlier in choose(count - 1, last, rest):
                        dead_end = False
                        yield (*earlier, others[last])
            if dead_end and dead_ends_left:
                dead_ends_left -= 1

        return (include.union(chosen) for chosen in choose(count, len(others), needs))


def _binding_rows(
    amounts: Sequence[Amount], count: int, include: Nodes, others: Sequence[int]
) -> tuple[list[list[int]], list[int]]:
    """Each amount's sizes and remaining need, leaving out those that any choice would meet."""
    rows, needs = [], []
    for amount in amounts:
        row = [amount.by_node.get(node, 0) for node in others]
        need = amount.need - amount.on(include)
        if sum(sorted(row)[:count]) < need:
            rows.append(row)
            needs.append(need)
    if len(rows) > 1:
        # The sum of the fractions met must be large too. This cuts off the commonest dead end:
        # nodes with CPUs but little memory, mixed with nodes that have the opposite.
        fractions = (
            [-(-min(size, need) * _SCALE // need) for size in row]
            for row, need in zip(rows, needs, strict=True)
        )
        combined = [sum(column) for column in zip(*fractions, strict=True)]
        return [*rows, combined], [*needs, len(rows) * _SCALE]
    return rows, needs


def _best_sums(row: Sequence[int], count: int) -> list[list[int]]:
    """For each prefix of the row, the sums of its 0, 1, ... `count` largest sizes."""
    largest: list[int] = []
    sums = [0]
    table = []
    for size in row:
        table.append(sums)
        if count and (len(largest) < count or size > largest[0]):
            insort(largest, size)
            del largest[:-count]
            sums = list(accumulate(reversed(largest), initial=0))
    return table
