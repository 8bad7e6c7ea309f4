"""Chooses the NUMA nodes for a container or a whole pod, and says why."""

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
    sibling_hints,
)
from bayplan.placement.decision import Alternative
from bayplan.placement.merge import Listed
from bayplan.placement.request import CPU, MEMORY, ContainerRequest, DeviceLocality, Nodes
from bayplan.placement.search import Amount, Demand, Search
from bayplan.placement.settings import Policy
from bayplan.placement.stock import Stock

MAX_HOMES_TRIED = 4
_RULES = {
    Policy.SINGLE_NUMA_NODE: "everything on one node",
    Policy.RESTRICTED: "everything on the same nodes, and each resource on as few as it could be",
    Policy.NUMERIC: "CPUs and memory on as few nodes as they could be, nested with the rest",
}


@dataclass(frozen=True, slots=True)
class Choice:
    alignment: Alignment
    reasons: tuple[str, ...]
    alternatives: tuple[Alternative, ...] = ()


@dataclass(frozen=True, slots=True)
class Chooser:
    machine: Machine
    policy: Policy
    empty: Stock
    search: Search

    def choose(
        self,
        request: ContainerRequest,
        stock: Stock,
        homes: Sequence[int] = (),
        successors_devices: tuple[DeviceLocality, ...] = (),
        siblings: Nodes = frozenset(),
    ) -> Choice:
        """`homes` are nodes with CPUs that the pod already holds, the most first. Those, and the
        devices of the containers that will reuse its CPUs, count only if they cost no alignment."""
        wishes = [(request.devices, include) for include in self._parts(homes, request.cpus)]
        if successors_devices and not request.devices:
            wishes.insert(0, (successors_devices, frozenset(homes)))
        compromises = []
        for devices, include in dict.fromkeys(wishes):
            beside = device_hints(self.machine, devices, self.search)
            listed = {**request.hints, DEVICES: beside} if beside else request.hints
            demands = list(self._demands(request, stock, include))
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
            return Choice(alignment, (*reasons, "policy none aligns nothing"))
        if not alignment.admitted:
            reasons.append(f"policy {self.policy} needs {_RULES[self.policy]}")
        elif not alignment.perfect:
            reasons.append(f"no nodes suit everything, and policy {self.policy} admits it anyway")
        chosen = alignment.nodes_of(demands[0].resource if demands else next(iter(listed)))
        chosen = chosen if alignment.admitted else frozenset()
        losers = wording.alternatives(chosen, listed, demands, self.search)
        return Choice(alignment, tuple(reasons), losers)

    def cpu_amount(self, count: int, cpus: frozenset[int]) -> Amount:
        node_cpus = self.machine.node_cpus
        return Amount(
            CPU, count, {node: len(node_cpus[node] & cpus) for node in self.search.usable}
        )

    def _parts(self, homes: Sequence[int], cpus: int) -> Iterator[Nodes]:
        """All of them, as many as the request prefers, one at a time, and none."""
        if homes and cpus:
            yield frozenset(homes)
            yield frozenset(homes[: self._cpu_width(cpus)])
            yield from (frozenset({node}) for node in homes[:MAX_HOMES_TRIED])
        yield frozenset()

    def _cpu_width(self, count: int) -> int | None:
        # Kubelet counts reserved CPUs when it works out how few nodes could do.
        sizes = {node: len(self.machine.node_cpus[node]) for node in self.search.usable}
        return self.search.narrowest_width([Amount(CPU, count, sizes)])

    def _demands(self, request: ContainerRequest, stock: Stock, include: Nodes) -> Iterator[Demand]:
        if request.cpus:
            width = self._cpu_width(request.cpus)
            yield Demand(CPU, (self.cpu_amount(request.cpus, stock.cpus),), width, include)
        if request.memory:
            width = self.search.narrowest_width(memory_amounts(request.memory, self.empty))
            yield Demand(MEMORY, memory_amounts(request.memory, stock), width)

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
    """Of an imperfect set: what it is short of, CPUs first, and then its width."""
    nodes = alignment.nodes_of(next(iter(alignment.hints)))
    return [a.on(nodes) < a.need for demand in demands for a in demand.amounts], len(nodes)


def memory_amounts(memory: Mapping[str, int], stock: Stock) -> tuple[Amount, ...]:
    return tuple(Amount(type_, size, stock.memory.get(type_, {})) for type_, size in memory.items())
