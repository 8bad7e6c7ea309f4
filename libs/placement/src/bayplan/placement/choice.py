"""Chooses the NUMA nodes for a container or a whole pod, and says why."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from bayplan.hardware.topology import Machine
from bayplan.placement import wording
from bayplan.placement.alignment import (
    DEVICES,
    SIBLINGS,
    Alignment,
    align,
    device_hints,
    nodes_near,
    sibling_hints,
)
from bayplan.placement.capacity import Supply
from bayplan.placement.decision import Alternative
from bayplan.placement.merge import Listed
from bayplan.placement.request import CPU, MEMORY, ContainerRequest, DeviceLocality, Nodes
from bayplan.placement.search import Amount, Demand, Search
from bayplan.placement.settings import Policy

MAX_HOMES_TRIED = 4
_RULES = {
    Policy.SINGLE_NUMA_NODE: "everything on one node",
    Policy.RESTRICTED: "everything on the same nodes, and each resource on as few as it could be",
    Policy.NUMERIC: "CPUs and memory on as few nodes as they could be, nested with the rest",
}


@dataclass(frozen=True, slots=True)
class Choice:
    """The nodes that were chosen for a container or a pod, and why."""

    alignment: Alignment
    cpus: frozenset[int]
    """The free CPUs that were counted, on all nodes."""
    beside: tuple[DeviceLocality, ...]
    """The devices that it was aligned with."""
    reasons: tuple[str, ...]
    alternatives: tuple[Alternative, ...] = ()


@dataclass(frozen=True, slots=True)
class Chooser:
    """Applies one topology policy on one machine, whose whole supply is `empty`."""

    machine: Machine
    policy: Policy
    empty: Supply
    search: Search

    def choose(
        self,
        request: ContainerRequest,
        free: Supply,
        homes: Sequence[int] = (),
        successors_devices: tuple[DeviceLocality, ...] = (),
        siblings: Nodes = frozenset(),
    ) -> Choice:
        """Merges the request's hints under the policy, with two wishes that may be dropped.

        One is to include `homes`, the nodes where the pod already holds CPUs, the most first. The
        other is to be beside the devices of the containers that will reuse an init container's
        CPUs. Neither is kept at the cost of alignment.
        """
        homes = () if self.search.exhausted else homes
        wishes = [(request.devices, include) for include in self._parts(homes, request.cpus)]
        if successors_devices and not request.devices and not self.search.exhausted:
            wishes.insert(0, (successors_devices, frozenset(homes)))
        compromises = []
        for devices, include in dict.fromkeys(wishes):
            beside = device_hints(self.machine, devices, self.search)
            listed = {**request.hints, DEVICES: beside} if beside else request.hints
            demands = list(self._demands(request, free, include))
            if siblings:
                listed = {**listed, SIBLINGS: sibling_hints(siblings, demands)}
            alignment = align(self.policy, listed, demands, self.search)
            if alignment.perfect:
                break
            if alignment.admitted and devices is request.devices:
                compromises.append((alignment, demands))
        else:
            if compromises:
                alignment, demands = min(compromises, key=lambda each: _cost(*each))
        reasons = [*self._needs(demands, listed, alignment), *wording.devices(request.devices)]
        if devices is not request.devices:
            reasons.append("goes beside the devices of the containers that follow it")
        if siblings:
            reasons.append(wording.siblings(siblings))
        reasons += wording.plugins(listed)
        if self.policy is Policy.NONE:
            return Choice(alignment, free.cpus, devices, (*reasons, "policy none aligns nothing"))
        if not alignment.admitted:
            reasons.append(f"policy {self.policy} needs {_RULES[self.policy]}")
        elif not alignment.perfect:
            reasons.append(f"no nodes suit everything, and policy {self.policy} admits it anyway")
        chosen = alignment.nodes_of(demands[0].resource if demands else next(iter(listed)))
        chosen = chosen if alignment.admitted else frozenset()
        losers = wording.alternatives(chosen, listed, demands, self.search)
        return Choice(alignment, free.cpus, devices, tuple(reasons), losers)

    def nodes_with_most(self, devices: Sequence[DeviceLocality]) -> Nodes:
        """The node or nodes that most of the devices are beside."""
        counts: Counter[int] = Counter()
        for device, number in Counter(devices).items():
            counts.update(dict.fromkeys(nodes_near(self.machine, device, self.search), number))
        most = max(counts.values(), default=0)
        return frozenset(node for node, count in counts.items() if count == most)

    def cpu_amount(self, count: int, cpus: frozenset[int]) -> Amount:
        node_cpus = self.machine.node_cpus
        return Amount(
            CPU, count, {node: len(node_cpus[node] & cpus) for node in self.search.usable}
        )

    def _parts(self, homes: Sequence[int], cpus: int) -> Iterator[Nodes]:
        """The parts of `homes` to try: all, as many as the request prefers, each alone, none."""
        if homes and cpus:
            yield frozenset(homes)
            yield frozenset(homes[: self._cpu_width(cpus)])
            yield from (frozenset({node}) for node in homes[:MAX_HOMES_TRIED])
        yield frozenset()

    def _cpu_width(self, count: int) -> int | None:
        # Kubelet counts reserved CPUs when it works out how few nodes could do.
        sizes = {node: len(self.machine.node_cpus[node]) for node in self.search.usable}
        return self.search.narrowest_width([Amount(CPU, count, sizes)])

    def _demands(self, request: ContainerRequest, free: Supply, include: Nodes) -> Iterator[Demand]:
        if request.cpus:
            width = self._cpu_width(request.cpus)
            yield Demand(CPU, (self.cpu_amount(request.cpus, free.cpus),), width, include)
        if request.memory:
            width = self.search.narrowest_width(memory_amounts(request.memory, self.empty))
            yield Demand(MEMORY, memory_amounts(request.memory, free), width)

    def _needs(self, demands: list[Demand], listed: Listed, alignment: Alignment) -> Iterator[str]:
        near = frozenset[int]().union(*(hint.nodes or () for hint in listed.get(DEVICES) or ()))
        one_width = len({demand.preferred_width for demand in demands}) == 1
        for demand in demands:
            for amount in demand.amounts:
                # A refusal is read in a hurry, so it leaves out memory that every node has.
                if (
                    alignment.admitted
                    or demand is demands[0]
                    or not one_width
                    or any(amount.on([node]) < amount.need for node in self.search.usable)
                ):
                    shown = near | alignment.nodes_of(demand.resource)
                    yield wording.need(amount, demand.preferred_width, self.search.usable, shown)


def _cost(alignment: Alignment, demands: Sequence[Demand]) -> tuple[list[bool], int]:
    """Ranks imperfect sets of nodes: by what they are short of, CPUs first, then by width."""
    nodes = alignment.nodes_of(next(iter(alignment.hints)))
    return [a.on(nodes) < a.need for demand in demands for a in demand.amounts], len(nodes)


def memory_amounts(memory: Mapping[str, int], free: Supply) -> tuple[Amount, ...]:
    return tuple(Amount(type_, size, free.memory.get(type_, {})) for type_, size in memory.items())
