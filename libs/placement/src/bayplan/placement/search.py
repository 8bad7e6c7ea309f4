"""Finds the best set of NUMA nodes that holds a request, without listing the sets.

Kubelet lists every set that could serve each resource. Here a resource is a few sums, and one
depth-first search builds only sets that can still reach them. For a single sum it never backtracks.
Several sums together are a knapsack problem, so dead ends are limited, and reaching the limit is
recorded. No machine of up to 8 nodes can reach it.

All the searches for one pod also share a number of steps. Once those are spent, each takes the
first set that it finds. Counting steps, not time, keeps the answer the same on every run.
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
MAX_STEPS = 100_000
"""A step looks at one node once."""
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
    """Finds sets of nodes for one pod, within the steps that a pod is allowed."""

    def __init__(self, machine: Machine, *, prefer_closest: bool = False) -> None:
        self._nodes = {node.id: node for node in machine.numa_nodes}
        self._prefer_closest = prefer_closest
        self.all_nodes: Nodes = frozenset(self._nodes)
        self.usable: Nodes = self.all_nodes.intersection(machine.node_cpus)
        """Nodes without CPUs are slower or a device's own, so built-in resources avoid them."""
        self.bounded = False
        """Some answer may not have been the best."""
        self._steps_left = MAX_STEPS
        self._distances: dict[Nodes, int] = {}
        self._rows: dict[int, dict[int, int]] = {}

    @property
    def exhausted(self) -> bool:
        return self._steps_left < 0

    def spend(self, steps: int) -> None:
        self._steps_left -= steps
        self.bounded |= self.exhausted

    def affordable(self, sets: Iterable[Nodes]) -> Iterator[Nodes]:
        """The first of the sets, and the others for as long as steps are left."""
        for nodes in sets:
            yield nodes
            self.spend(len(nodes))
            if self.exhausted:
                return

    def rank(self, nodes: Nodes) -> tuple[int, int, list[int]]:
        """Lower is better: fewer nodes, closer together if asked for, then the lower bit mask."""
        closeness = self.distance(nodes) if self._prefer_closest else 0
        return len(nodes), closeness, sorted(nodes, reverse=True)

    def distance(self, nodes: Nodes) -> int:
        """The sum of the distances between every two of the nodes."""
        if nodes not in self._distances:
            for one in nodes - self._rows.keys():
                self._rows[one] = {id_: self._nodes[one].distance_to(id_) for id_ in self._nodes}
            self.spend(len(nodes) ** 2 // 16)  # Adding up is far cheaper than a step of a search.
            rows = (map(self._rows[one].__getitem__, nodes) for one in nodes)
            self._distances[nodes] = sum(map(sum, rows))
        return self._distances[nodes]

    def narrowest_width(self, amounts: Sequence[Amount], include: Nodes = _NO_NODES) -> int | None:
        """The fewest nodes, `include` among them, that have enough. None if no number has."""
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
            if self.exhausted:
                return len(include) + _first_that_suffice(amounts, include, others)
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
        if not self._prefer_closest or self.exhausted:
            return next(sets, None)
        found = {
            nodes: self.rank(nodes)
            for nodes in self.affordable(islice(sets, MAX_SETS_COMPARED + 1))
        }
        if len(found) > MAX_SETS_COMPARED:
            self.bounded = True
            # Too many to compare. The tightest set around each node is seldom far from the best.
            for centre in include or others:
                nearest_first = sorted(others, key=self._nodes[centre].distance_to)
                if self.exhausted:
                    break
                if nodes := next(self._sets(amounts, count, include, nearest_first), None):
                    found[nodes] = self.rank(nodes)
        return min(found, key=found.__getitem__, default=None)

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
        self.spend(len(others) * (1 + len(amounts) + len(reach)))
        dead_ends_left = MAX_DEAD_ENDS_ONCE_BOUNDED if self.bounded else MAX_DEAD_ENDS

        def choose(count: int, before: int, needs: list[int]) -> Iterator[tuple[int, ...]]:
            nonlocal dead_ends_left
            if count == 0:
                if all(need <= 0 for need in needs):
                    yield ()
                return
            dead_end = True
            self.spend(before - count + 4)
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


def _first_that_suffice(amounts: Sequence[Amount], include: Nodes, others: Sequence[int]) -> int:
    """How many of `others`, taken in order, have enough together with `include`."""
    return max(
        bisect_left(
            list(accumulate((a.by_node.get(node, 0) for node in others), initial=a.on(include))),
            a.need,
        )
        for a in amounts
    )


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
