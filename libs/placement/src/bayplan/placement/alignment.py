"""Turns a request into hints, and has the policy merge them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations, islice

from bayplan.hardware.topology import Machine
from bayplan.placement.merge import MAX_HINTS, Listed, merge, merge_on_one_node
from bayplan.placement.numeric import merge_numeric
from bayplan.placement.request import DeviceLocality, Hint, Nodes
from bayplan.placement.search import Demand, Search
from bayplan.placement.settings import Policy

DEVICES = "its devices"
"""The key of the devices' hints. No resource name has a space in it."""
SIBLINGS = "the rest of its pod"
"""Likewise, for containers that stay where they are under pod scope."""


@dataclass(frozen=True, slots=True)
class Alignment:
    """What a topology policy made of a request's hints."""

    admitted: bool
    hints: Mapping[str, Hint] = field(default_factory=dict)
    """By resource."""
    perfect: bool = True
    """Every resource got a set of nodes that it prefers."""

    def nodes_of(self, resource: str) -> Nodes:
        """The nodes chosen for a resource; none where it may go anywhere."""
        hint = self.hints.get(resource)
        return hint.nodes if hint and hint.nodes else frozenset()


def align(policy: Policy, listed: Listed, demands: Sequence[Demand], search: Search) -> Alignment:
    if policy is Policy.NONE:
        return Alignment(True)
    if policy is Policy.NUMERIC:
        hints = merge_numeric(listed, demands, search)
        return Alignment(False, perfect=False) if hints is None else Alignment(True, hints)
    merger = merge_on_one_node if policy is Policy.SINGLE_NUMA_NODE else merge
    hint = merger(listed, demands, search)
    names = [*listed, *(demand.resource for demand in demands)]
    admitted = hint.preferred or policy is Policy.BEST_EFFORT
    return Alignment(admitted, dict.fromkeys(names, hint), hint.preferred)


def device_hints(machine: Machine, devices: Iterable[DeviceLocality], search: Search) -> list[Hint]:
    """The smallest sets of nodes that are beside every device. Empty if no device has a node.

    The devices are already chosen, so wider sets are not offered: a merge could narrow one of those
    to nodes that have no device at all.
    """
    sets: set[Nodes] = {frozenset()}
    for near in sorted({nodes_near(machine, device, search) for device in devices}, key=sorted):
        if near:
            sets = {nodes | {node} for nodes in sets for node in near}
        if len(sets) > MAX_HINTS:
            search.bounded = True
            sets = set(sorted(sets, key=search.rank)[:MAX_HINTS])
    fewest = min(map(len, sets))
    return [Hint(nodes, True) for nodes in sorted(sets, key=sorted) if 0 < len(nodes) == fewest]


def sibling_hints(nodes: Nodes, demands: Sequence[Demand]) -> list[Hint]:
    """The pod's set of nodes, and the parts of it that are as wide as one container prefers."""
    width = max((demand.preferred_width or 1 for demand in demands), default=1)
    parts = map(frozenset, islice(combinations(sorted(nodes), width), MAX_HINTS))
    return [Hint(each, True) for each in dict.fromkeys([nodes, *parts])]


def far_from(
    nodes: Nodes, machine: Machine, devices: Iterable[DeviceLocality]
) -> list[DeviceLocality]:
    """The devices that are beside none of these nodes. One on no known node is not among them."""
    search = Search(machine)
    return [d for d in devices if (near := nodes_near(machine, d, search)) and not near & nodes]


def nodes_near(machine: Machine, device: DeviceLocality, search: Search) -> Nodes:
    """The device's own nodes, or the nearest with CPUs if they have none."""
    if own := search.usable.intersection(device.numa_nodes):
        return own
    distances = [
        (node.distance_to(other), other)
        for node in machine.numa_nodes
        if node.id in device.numa_nodes
        for other in search.usable
    ]
    least = min((distance for distance, _ in distances), default=0)
    return frozenset(node for distance, node in distances if distance == least)
