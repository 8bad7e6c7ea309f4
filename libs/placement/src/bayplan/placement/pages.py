"""Keeps huge pages from being promised twice.

The kernel holds a container to a set of NUMA nodes, and to no share of each. So one whose memory
spans two nodes may take all of its pages from either, and leave none for a container that is
confined to that one. Ordinary memory can be reclaimed or moved; a missing huge page is a crash.

The rule: the pages on each set of nodes suffice for the containers that are confined to that set,
even if every other container takes as many there as it can.
"""

from collections.abc import Iterable, Iterator, Sequence

from bayplan.common.quantity import format_bytes
from bayplan.hardware.topology import Machine
from bayplan.placement import wording
from bayplan.placement.capacity import Supply
from bayplan.placement.decision import Decision, Holdings, PagePromise, by_set
from bayplan.placement.request import Nodes
from bayplan.placement.settings import Settings


def overpromised(
    machine: Machine, settings: Settings, holdings: Holdings, decision: Decision
) -> str:
    """Says which huge pages the decision would promise twice; empty if none."""
    return conflict(Supply.of(machine, settings), holdings.pages, Holdings.of([decision]).pages)


def conflict(empty: Supply, held: Iterable[PagePromise], new: Sequence[PagePromise]) -> str:
    """Says where the new promises would break the rule; empty if nowhere."""
    totals = by_set([*held, *new])

    def size(type_: str, nodes: Nodes) -> int:
        return sum(empty.memory.get(type_, {}).get(node, 0) for node in nodes)

    for (type_, nodes), own in totals.items():
        if any(each.type == type_ and each.nodes & nodes for each in new):
            others = (key for key in totals if key[0] == type_ and key[1] != nodes)
            reach = sum(min(totals[key], size(type_, key[1] & nodes)) for key in others)
            if reach and own + reach > size(type_, nodes):
                return (
                    f"of {wording.size_of(type_, size(type_, nodes))} on "
                    f"{wording.numbered('node', nodes)}, containers confined there need "
                    f"{format_bytes(own)}, and those on other sets of nodes could take "
                    f"{format_bytes(reach)}"
                )
    return ""


def other_sets(usable: Nodes, near: Nodes, held: Iterable[PagePromise]) -> Iterator[Nodes]:
    """Where to try a container's memory instead: one node, a set that is in use, or every node."""
    sets = {*(frozenset({node}) for node in usable), *(each.nodes for each in held), usable}
    return iter(sorted(sets, key=lambda nodes: (near.isdisjoint(nodes), len(nodes), sorted(nodes))))
