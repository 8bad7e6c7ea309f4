"""One try at placing a pod's containers under fixed settings."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from bayplan.hardware.topology import Machine
from bayplan.placement import wording
from bayplan.placement.choice import Choice, Chooser, memory_amounts
from bayplan.placement.cpus import take_cpus, threads_per_core, whole_cores
from bayplan.placement.decision import (
    Alternative,
    ContainerPlacement,
    Decision,
    Holdings,
    MemoryShare,
)
from bayplan.placement.request import CPU, MEMORY, ContainerRequest, DeviceLocality, Nodes, peak
from bayplan.placement.search import Amount, Search
from bayplan.placement.settings import CpuOption, Scope, Settings
from bayplan.placement.stock import Stock


class _RefusedError(Exception):
    def __init__(self, *reasons: str, alternatives: tuple[Alternative, ...] = ()) -> None:
        self.reasons = reasons
        self.alternatives = alternatives


class Attempt:
    def __init__(
        self,
        machine: Machine,
        holdings: Holdings,
        containers: tuple[ContainerRequest, ...],
        settings: Settings,
    ) -> None:
        self.machine = machine
        self.holdings = holdings
        self.containers = containers
        self.settings = settings
        self.culprit: ContainerRequest | None = None
        """The container that could not be placed."""
        self.by_policy = False
        """There was enough, but not where the policy wants it."""
        self._search = Search(machine, prefer_closest=settings.prefer_closest_numa_nodes)
        empty = Stock.of(machine, settings)
        self._chooser = Chooser(machine, settings.topology_policy, empty, self._search)
        self._free = empty.without(holdings.cpus, holdings.memory)
        self._full_cores = CpuOption.FULL_CORES in settings.cpu_options
        self._placed: dict[int, ContainerPlacement] = {}
        self._flags: list[str] = []
        self._settled = frozenset(node for c in containers for node in c.sibling_nodes)
        """The nodes of the pod's containers that stay where they are."""

    def decide(self) -> Decision:
        # Containers that can stay where they run go first, so that no sibling takes their place.
        for index, container in enumerate(self.containers):
            if placement := self._keep(container, index):
                self._placed[index] = placement
                self._settled |= self._nodes_of(placement.cpus).union(placement.memory_nodes)
        for index, container in enumerate(self.containers):
            try:
                if index not in self._placed:
                    self._placed[index] = self._place(container, index)
            except _RefusedError as refusal:
                self.culprit = container
                subject = "the pod" if self._whole_pod else f"container {container.name}"
                return self.refuse(f"{subject}: {'; '.join(refusal.reasons)}", refusal)
        placements = tuple(self._placed[index] for index in range(len(self.containers)))
        given = [f"{p.name} {p.reasons[-1]}" for p in placements if p.cpus or p.memory]
        shared = [reason for placement in placements for reason in placement.reasons]
        return self._decision(True, "; ".join(given or shared[:1]), placements)

    def refuse(self, reason: str, refusal: _RefusedError | None = None) -> Decision:
        placements = tuple(
            _placement(c, reasons=refusal.reasons, alternatives=refusal.alternatives)
            if refusal and c is self.culprit
            else _placement(c, reasons=("the pod is refused as a whole",))
            for c in self.containers
        )
        return self._decision(False, reason, placements)

    def cpu_counts_to_try(self, culprit: ContainerRequest) -> list[int]:
        """Smaller requests at which a refusal could turn into a fit, largest first."""
        available = self._stock_for(self.containers.index(culprit)).cpus
        by_node = self._chooser.cpu_amount(0, available).by_node.values()
        step = threads_per_core(self.machine) if self._full_cores else 1
        limits = {*by_node, len(available), len(available) - step, culprit.cpus - 1}
        if self._whole_pod:
            others = sum(c.cpus for c in self.containers if c is not culprit and not c.init)
            whole = self._chooser.cpu_amount(0, self._free.cpus).by_node.values()
            limits |= {size - others for size in whole}
        counts = {limit // step * step for limit in limits}
        return sorted((count for count in counts if 0 < count < culprit.cpus), reverse=True)

    def _decision(
        self, admitted: bool, reason: str, placements: tuple[ContainerPlacement, ...]
    ) -> Decision:
        return Decision(
            admitted=admitted,
            reason=reason,
            topology_policy=self.settings.topology_policy.value,
            containers=placements,
            flags=(*dict.fromkeys(self._flags), *[wording.BOUNDED] * self._search.bounded),
        )

    @property
    def _whole_pod(self) -> bool:
        return self.settings.topology_scope is Scope.POD and len(self.containers) > 1

    def _stock_for(self, index: int, *, cut_cores: bool = False) -> Stock:
        """Two containers run at the same time unless the earlier is an ordinary init container."""
        rivals = [p for i, p in self._placed.items() if not self.containers[min(i, index)].init]
        stock = self._free
        if rivals:
            cpus = (cpu for rival in rivals for cpu in rival.cpus)
            stock = stock.without(cpus, (share for rival in rivals for share in rival.memory))
        if self._full_cores and not cut_cores:
            stock = replace(stock, cpus=whole_cores(self.machine, stock.cpus))
        return stock

    def _keep(self, container: ContainerRequest, index: int) -> ContainerPlacement | None:
        cpus, nodes = container.current_cpus, container.current_memory_nodes & self._search.usable
        if not (cpus or nodes) or len(cpus) != container.cpus:
            return None
        stock = self._stock_for(index, cut_cores=True)
        amounts = memory_amounts(container.memory, stock)
        if not cpus <= stock.cpus or any(
            a.on(nodes or self._search.usable) < a.need for a in amounts
        ):
            return None
        memory_nodes, memory = self._take_memory(amounts, self._nodes_of(cpus), nodes)
        return _placement(
            container,
            cpus=tuple(sorted(cpus)),
            memory_nodes=memory_nodes,
            memory=memory,
            reasons=(f"keeps {wording.outcome(cpus, memory_nodes)}",),
        )

    def _place(self, container: ContainerRequest, index: int) -> ContainerPlacement:
        if len({device.numa_nodes for device in container.devices if device.numa_nodes}) > 1:
            where = "; ".join(wording.devices(container.devices))
            self._flags.append(
                f"container {container.name} has devices on different nodes: {where}"
            )
        notes = [] if container.cpus else [wording.why_no_cpus(container)]
        if not (container.cpus or container.memory or container.hints):
            return _placement(container, reasons=(*notes, *wording.devices(container.devices)))
        stock = self._stock_for(index)
        pod_cpus = frozenset(cpu for placement in self._placed.values() for cpu in placement.cpus)
        reusable = (pod_cpus | container.current_cpus) & stock.cpus
        if self._full_cores:
            reusable = whole_cores(self.machine, reusable)
        if self._whole_pod:
            choice = self._pod_choice
            self._check_totals(container, stock)
        else:
            successors = self.containers[index + 1 :] if container.init else ()
            devices = tuple(device for later in successors for device in later.devices)
            choice = self._choose(container, stock, reusable, devices)
        alignment = choice.alignment
        cpus = self._take_cpus(container.cpus, stock.cpus, reusable, alignment.nodes_of(CPU))
        if cpus and not self.machine.cpu_ids - self.holdings.cpus - pod_cpus - cpus:
            raise _RefusedError(
                f"needs {wording.size_of(CPU, len(cpus))}; the machine has {len(stock.cpus)} free",
                "at least one must stay in the shared pool",
            )
        memory_nodes, memory = self._take_memory(
            memory_amounts(container.memory, stock),
            self._nodes_of(cpus),
            alignment.nodes_of(MEMORY),
        )
        if reused := cpus & pod_cpus:
            notes.append(f"reuses {wording.numbered('CPU', reused)} within the pod")
        if cpus or memory:
            notes.append(f"has {wording.outcome(cpus, memory_nodes)}")
        if not alignment.perfect:
            self._flags.append(f"container {container.name} is not aligned as well as it could be")
        return _placement(
            container,
            cpus=tuple(sorted(cpus)),
            memory_nodes=memory_nodes,
            memory=memory,
            reasons=(*choice.reasons, *notes),
            hints={name: alignment.hints[name] for name in container.hints if alignment.hints},
            alternatives=choice.alternatives,
        )

    @cached_property
    def _pod_choice(self) -> Choice:
        containers = self.containers
        hints = {name: hints for c in reversed(containers) for name, hints in c.hints.items()}
        # Where several containers have hints for one resource, all of them must be met.
        hints |= {
            f"{name} in container {c.name}": own
            for c in containers
            for name, own in c.hints.items()
            if own is not hints[name]
        }
        pod = ContainerRequest(
            name="",
            cpus=peak((c.init, {CPU: c.cpus}) for c in containers)[CPU],
            memory=peak((c.init, c.memory) for c in containers),
            devices=tuple(device for c in containers for device in c.devices),
            hints=hints,
        )
        stock = self._free
        if self._full_cores:
            stock = replace(stock, cpus=whole_cores(self.machine, stock.cpus))
        current = frozenset(cpu for c in containers for cpu in c.current_cpus)
        return self._choose(pod, stock, current & stock.cpus, ())

    def _choose(
        self,
        request: ContainerRequest,
        stock: Stock,
        reusable: frozenset[int],
        successors_devices: tuple[DeviceLocality, ...],
    ) -> Choice:
        self._check_totals(request, stock)
        held = Counter(self.machine.cpu_by_id[cpu].numa_node for cpu in reusable)
        homes = sorted(self._nodes_of(reusable), key=lambda node: (-held[node], node))
        together = self.settings.topology_scope is Scope.POD
        siblings = self._settled & self._search.usable if together else frozenset()
        choice = self._chooser.choose(request, stock, homes, successors_devices, siblings)
        if not choice.alignment.admitted:
            self.by_policy = True
            raise _RefusedError(*choice.reasons, alternatives=choice.alternatives)
        return choice

    def _check_totals(self, request: ContainerRequest, stock: Stock) -> None:
        """Refuse what no policy could place."""
        needs = f"needs {wording.size_of(CPU, request.cpus)}"
        if self._full_cores and request.cpus % (threads := threads_per_core(self.machine)):
            raise _RefusedError(needs, f"{CpuOption.FULL_CORES} gives whole cores of {threads}")
        if request.cpus > len(stock.cpus):
            free = f"the machine has {len(stock.cpus)} free{' on whole cores' * self._full_cores}"
            online = self.machine.cpu_ids
            held = len(self.holdings.cpus & self._chooser.empty.cpus)
            reserved = len(online - self._chooser.empty.cpus)
            figures = f"of {len(online)}, other pods hold {held} and it reserves {reserved}"
            raise _RefusedError(needs, f"{free} ({figures})")
        for amount in memory_amounts(request.memory, stock):
            if amount.on(self._search.usable) < amount.need:
                raise _RefusedError(*wording.shortage(amount, self._search))

    def _take_cpus(
        self, count: int, available: frozenset[int], reusable: frozenset[int], nodes: Nodes
    ) -> frozenset[int]:
        """From the chosen nodes first, then from the others, and last those that are in none."""
        node_cpus = self.machine.node_cpus
        near = frozenset[int]().union(*(node_cpus.get(node, ()) for node in nodes))
        stray = node_cpus.get(None, frozenset())
        taken: frozenset[int] = frozenset()
        for pool in (available & near, available - near - stray, available & stray):
            if wanted := min(count - len(taken), len(pool)):
                taken |= self._take_reusing(pool, wanted, reusable & pool)
        if self._full_cores and whole_cores(self.machine, taken) != taken:
            raise _RefusedError(
                f"needs {wording.size_of(CPU, count)}",
                f"{CpuOption.FULL_CORES} gives whole cores, and no free ones add up to that",
            )
        return taken

    def _take_reusing(
        self, pool: frozenset[int], count: int, reusable: frozenset[int]
    ) -> frozenset[int]:
        """Kubelet's pick, unless it would leave CPUs that the pod already holds idle."""
        options = self.settings.cpu_options
        taken = take_cpus(self.machine, pool, count, options)
        most = min(count, len(reusable))
        if len(taken & reusable) == most:
            return taken
        reused = take_cpus(self.machine, reusable, most, options)
        return reused | take_cpus(self.machine, pool - reused, count - most, options)

    def _take_memory(
        self, amounts: Sequence[Amount], cpu_nodes: Nodes, chosen: Nodes
    ) -> tuple[tuple[int, ...], tuple[MemoryShare, ...]]:
        """On the chosen nodes and those of the CPUs, and on as few more as it takes."""
        if not amounts:
            return (), ()
        search = self._search
        nodes = cpu_nodes | chosen & search.usable
        if any(amount.on(nodes) < amount.need for amount in amounts):
            width = search.narrowest_width(amounts, nodes) or len(search.usable)
            nodes = search.best(amounts, width, nodes, search.usable) or search.usable
        # The kernel gives a process pages from its own node first, so the account does too.
        order = sorted(nodes, key=lambda node: (node not in cpu_nodes, node))
        shares = []
        for amount in amounts:
            left = amount.need
            for node in order:
                if size := min(left, amount.on([node])):
                    shares.append(MemoryShare(amount.name, node, size))
                    left -= size
        with_memory = (node.id for node in self.machine.numa_nodes if node.memory_bytes)
        return tuple(sorted(nodes.intersection(with_memory))), tuple(shares)

    def _nodes_of(self, cpus: Iterable[int]) -> Nodes:
        return self._search.usable & {self.machine.cpu_by_id[cpu].numa_node for cpu in cpus}


def _placement(request: ContainerRequest, **fields: Any) -> ContainerPlacement:
    return ContainerPlacement(
        name=request.name, init=request.init, requests=dict(request.requests), **fields
    )
