"""One try at placing all of a pod's containers, under fixed settings."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from bayplan.hardware.topology import Machine
from bayplan.placement import grants, pages, wording
from bayplan.placement.alignment import far_from
from bayplan.placement.capacity import Supply, ordinary_cpus, why_no_memory
from bayplan.placement.choice import Choice, Chooser, memory_amounts
from bayplan.placement.cpus import threads_per_core
from bayplan.placement.decision import ContainerPlacement, Decision, Holdings
from bayplan.placement.request import CPU, MEMORY, ContainerRequest, DeviceLocality, Hint, peak
from bayplan.placement.search import Search
from bayplan.placement.settings import CpuOption, Policy, Scope, Settings
from bayplan.placement.taking import RefusedError, Taker


@dataclass(eq=False)
class Attempt:
    """Places a pod's containers one by one. `decide` gives the result, and can be called once."""

    machine: Machine
    holdings: Holdings
    containers: tuple[ContainerRequest, ...]
    settings: Settings

    def __post_init__(self) -> None:
        self.culprit: ContainerRequest | None = None
        """The container that could not be placed."""
        self.by_policy = False
        """The machine had enough for the culprit, but not where the topology policy wants it."""
        self._search = Search(self.machine, prefer_closest=self.settings.prefer_closest_numa_nodes)
        empty = Supply.of(self.machine, self.settings)
        self._chooser = Chooser(self.machine, self.settings.topology_policy, empty, self._search)
        self._take = Taker(self.machine, self.settings, self._search, self._chooser)
        self._free = empty.without(self.holdings.cpus, self.holdings.memory)
        self._overreach = self.holdings.overreach
        self._ordinary = ordinary_cpus(self.machine)
        self._full_cores = CpuOption.FULL_CORES in self.settings.cpu_options
        self._placed: dict[int, ContainerPlacement] = {}
        self._flags: list[str] = []
        self._settled = frozenset(node for c in self.containers for node in c.sibling_nodes)
        """The nodes of the pod's containers that stay where they are."""

    def decide(self) -> Decision:
        # Containers with no choice go first, so that no sibling takes their place: those that can
        # stay where they run, then those with grants.
        for index, container in enumerate(self.containers):
            if placement := self._keep(container, index):
                self._placed[index] = placement
                self._settled |= self._take.nodes_of(placement.cpus).union(placement.memory_nodes)
        for index, container in sorted(enumerate(self.containers), key=lambda c: not c[1].grants):
            self._flag_split_devices(container, index)
            try:
                if index not in self._placed and container.needs_a_place:
                    place = self._place_granted if container.grants else self._place
                    self._placed[index] = self._with_safe_pages(place(container, index), index)
            except RefusedError as refusal:
                self.culprit = container
                whole = self._whole_pod and not container.grants
                subject = "the pod" if whole else f"container {container.name}"
                reasons = *refusal.reasons, *([] if whole else self._siblings_note(index))
                return self.refuse(f"{subject}: {'; '.join(reasons)}", refusal)
        placements = tuple(self._placed.get(i) or _shared(c) for i, c in enumerate(self.containers))
        self._flags += [wording.misaligned(p.name) for p in placements if not p.aligned]
        given = [f"{p.name} {p.reasons[-1]}" for p in placements if p.cpus or p.memory]
        shared = [reason for placement in placements for reason in placement.reasons]
        return self._decision(True, "; ".join(given or shared[:1]), placements)

    def refuse(self, reason: str, refusal: RefusedError | None = None) -> Decision:
        placements = tuple(
            _placement(c, reasons=refusal.reasons, alternatives=refusal.alternatives)
            if refusal and c is self.culprit
            else _placement(c, reasons=("the pod is refused as a whole",))
            for c in self.containers
        )
        return self._decision(False, reason, placements)

    def free_cpus_on(self, node: int) -> int:
        return len(self._free.cpus.intersection(self.machine.node_cpus.get(node, ())))

    def cpu_counts_to_try(self, culprit: ContainerRequest) -> list[int]:
        """Smaller requests at which a refusal could turn into a fit, largest first."""
        step = threads_per_core(self.machine) if self._full_cores else 1
        limits = {culprit.cpus - 1}
        free = self._free_for(self.containers.index(culprit))
        for available in self._cpu_kinds(culprit, free.cpus):
            by_node = self._chooser.cpu_amount(0, available).by_node.values()
            limits |= {*by_node, len(available), len(available) - step}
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

    @property
    def _pod_cpus(self) -> frozenset[int]:
        return frozenset[int]().union(*(placement.cpus for placement in self._placed.values()))

    def _rivals(self, index: int) -> list[ContainerPlacement]:
        """The placed containers that run at the same time as this one.

        Two containers do unless the earlier is an ordinary init container.
        """
        return [p for i, p in self._placed.items() if not self.containers[min(i, index)].init]

    def _siblings_note(self, index: int) -> list[str]:
        """For a refusal: the free CPUs that it names are what the rest of the pod has left."""
        taken = len({cpu for rival in self._rivals(index) for cpu in rival.cpus})
        if not (taken and self.containers[index].cpus):
            return []
        return [f"the pod's other containers take {wording.size_of(CPU, taken)}"]

    def _free_for(self, index: int) -> Supply:
        if not (rivals := self._rivals(index)):
            return self._free
        cpus = (cpu for rival in rivals for cpu in rival.cpus)
        return self._free.without(cpus, (share for rival in rivals for share in rival.memory))

    def _flag_split_devices(self, container: ContainerRequest, index: int) -> None:
        places = {device.numa_nodes for device in container.devices if device.numa_nodes}
        if len(places) > 1 and index not in self._placed and not container.grants:
            where = "; ".join(wording.devices(container.devices))
            self._flags.append(
                f"container {container.name} has devices on different nodes: {where}"
            )

    def _keep(self, container: ContainerRequest, index: int) -> ContainerPlacement | None:
        """The place where the container already runs, if that is free and of the right size."""
        cpus, nodes = container.current_cpus, container.current_memory_nodes & self._search.usable
        if not (cpus or nodes) or len(cpus) != container.cpus:
            return None
        free = self._free_for(index)
        if not cpus <= free.cpus:
            return None
        if container.grants:
            if any(grants.shortages(self.machine, container.grants, replace(free, cpus=cpus))):
                return None
            return self._granted(container, cpus, "keeps")
        amounts = memory_amounts(container.memory, free)
        if any(amount.on(nodes or self._search.usable) < amount.need for amount in amounts):
            return None
        near = self._take.nodes_of(cpus)
        if nodes and container.memory.keys() - {MEMORY}:
            near &= nodes  # It may have been kept off a node for the sake of others' huge pages.
        memory_nodes, memory = self._take.memory(amounts, near, nodes)
        return _placement(
            container,
            cpus=tuple(sorted(cpus)),
            memory_nodes=memory_nodes,
            memory=memory,
            reasons=(f"keeps {wording.outcome(cpus, memory_nodes)}",),
        )

    def _place_granted(self, container: ContainerRequest, index: int) -> ContainerPlacement:
        machine, settings = self.machine, self.settings
        free = self._free_for(index)
        free = replace(free, cpus=free.cpus & grants.claimable_cpus(machine, settings))
        if lacking := list(grants.shortages(machine, container.grants, free)):
            raise RefusedError(*lacking)
        reusable = self._pod_cpus | container.current_cpus
        cpus = grants.take_granted_cpus(machine, settings, container.grants, free.cpus, reusable)
        self._check_shared_pool(cpus, free)
        return self._granted(container, cpus, "has")

    def _granted(
        self, container: ContainerRequest, cpus: frozenset[int], verb: str
    ) -> ContainerPlacement:
        nodes = frozenset(grant.numa_node for grant in container.grants)
        memory_nodes = () if why_no_memory(self.machine) else self._take.with_memory(nodes)
        return _placement(
            container,
            cpus=tuple(sorted(cpus)),
            memory_nodes=memory_nodes,
            memory=grants.memory_shares(container.grants),
            hints=dict.fromkeys(container.hints, Hint(nodes, True)),
            aligned=not far_from(nodes, self.machine, container.devices),
            reasons=(
                f"its claim is on NUMA {wording.numbered('node', nodes)}",
                *wording.devices(container.devices),
                f"{verb} {wording.outcome(cpus, memory_nodes)}",
            ),
        )

    def _place(self, container: ContainerRequest, index: int) -> ContainerPlacement:
        """Choose NUMA nodes by the topology policy, then take CPUs and memory from them."""
        free, pod_cpus = self._free_for(index), self._pod_cpus
        free = self._beyond_reach(container, free)
        reusable = pod_cpus | container.current_cpus
        if self._whole_pod:
            choice = self._pod_choice
            free = replace(free, cpus=free.cpus & choice.cpus)
            self._check_totals(container, free)
        else:
            successors = self.containers[index + 1 :] if container.init else ()
            devices = tuple(device for later in successors for device in later.devices)
            choice = self._choose(container, free, reusable, devices)
            free = replace(free, cpus=choice.cpus)
        alignment = choice.alignment
        cpus = self._take.cpus(container, choice, free.cpus, self._take.whole(reusable & free.cpus))
        self._check_shared_pool(cpus, free)
        amounts, chosen = memory_amounts(container.memory, free), alignment.nodes_of(MEMORY)
        memory_nodes, memory = self._take.memory(amounts, self._take.nodes_of(cpus), chosen)
        notes = [] if container.cpus else [wording.why_no_cpus(container)]
        if reused := cpus & pod_cpus:
            notes.append(f"reuses {wording.numbered('CPU', reused)} within the pod")
        if cpus or memory:
            notes.append(f"has {wording.outcome(cpus, memory_nodes)}")
        return _placement(
            container,
            cpus=tuple(sorted(cpus)),
            memory_nodes=memory_nodes,
            memory=memory,
            aligned=alignment.perfect,
            reasons=(*choice.reasons, *notes),
            hints={name: alignment.hints[name] for name in container.hints if alignment.hints},
            alternatives=choice.alternatives,
        )

    def _beyond_reach(self, request: ContainerRequest, free: Supply) -> Supply:
        """Leaves out the huge pages that others could take, if enough are left without them."""
        safe = free.without((), self._overreach) if self._overreach else free
        amounts = memory_amounts(request.memory, safe)
        return safe if all(each.on(self._search.usable) >= each.need for each in amounts) else free

    def _with_safe_pages(self, placed: ContainerPlacement, index: int) -> ContainerPlacement:
        """If its huge pages would be promised twice, moves its memory where the policy allows."""
        if not placed.pages:
            return placed
        container, empty = self.containers[index], self._chooser.empty
        held = [*self.holdings.pages, *(p for rival in self._rivals(index) for p in rival.pages)]
        if not (conflict := pages.conflict(empty, held, placed.pages)):
            return placed
        policy = self.settings.topology_policy
        if container.grants or policy not in (Policy.NONE, Policy.BEST_EFFORT):
            self.by_policy = not container.grants
            raise RefusedError(conflict)
        amounts = memory_amounts(container.memory, self._free_for(index))
        near = self._take.nodes_of(placed.cpus) or frozenset(placed.memory_nodes)
        for nodes in pages.other_sets(self._search.usable, near, held):
            memory_nodes, memory = self._take.memory(amounts, near & nodes, nodes)
            moved = replace(placed, memory_nodes=memory_nodes, memory=memory, aligned=False)
            if not pages.conflict(empty, held, moved.pages):
                outcome = f"has {wording.outcome(frozenset(placed.cpus), memory_nodes)}"
                return replace(moved, reasons=(*placed.reasons[:-1], conflict, outcome))
        raise RefusedError(conflict)

    @cached_property
    def _pod_choice(self) -> Choice:
        """Under pod scope: one choice for what the containers need at their peak."""
        containers = [c for c in self.containers if not c.grants]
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
        current = frozenset(cpu for c in containers for cpu in c.current_cpus)
        return self._choose(pod, self._beyond_reach(pod, self._free), current, ())

    def _cpu_kinds(
        self,
        request: ContainerRequest,
        free: frozenset[int],
        reusable: frozenset[int] = frozenset(),
    ) -> list[frozenset[int]]:
        """The free ordinary CPUs and the free isolated ones, in the order to try them.

        The kind that the pod already holds comes first. Otherwise a single CPU is best isolated,
        and several are best where the kernel balances threads between them.
        """
        kinds = [self._take.whole(free & self._ordinary)]
        if request.cpus and (isolated := self._take.whole(free - self._ordinary)):
            kinds.insert(0 if request.cpus == 1 else 1, isolated)
        return sorted(kinds, key=reusable.isdisjoint)

    def _choose(
        self,
        request: ContainerRequest,
        free: Supply,
        reusable: frozenset[int],
        successors_devices: tuple[DeviceLocality, ...],
    ) -> Choice:
        kinds = self._cpu_kinds(request, free.cpus, reusable)
        self._check_totals(request, replace(free, cpus=max(kinds, key=len)))
        # The last ordinary CPUs cannot be taken if the shared pool has no other.
        pool = self._ordinary - self.holdings.cpus - self._pod_cpus
        kinds = [cpus for cpus in kinds if len(cpus) >= request.cpus]
        kinds.sort(key=lambda cpus: len(cpus) == request.cpus and pool <= cpus)
        together = self.settings.topology_scope is Scope.POD
        siblings = self._settled & self._search.usable if together else frozenset()
        choices = []
        for cpus in kinds:
            held = Counter(
                self.machine.cpu_by_id[c].numa_node for c in self._take.whole(reusable & cpus)
            )
            homes = sorted(self._search.usable & held.keys(), key=lambda node: (-held[node], node))
            choice = self._chooser.choose(
                request, replace(free, cpus=cpus), homes, successors_devices, siblings
            )
            if choice.alignment.perfect:
                return choice
            choices.append(choice)
        if admitted := [each for each in choices if each.alignment.admitted]:
            return admitted[0]
        self.by_policy = True
        closest = max(choices, key=lambda each: len(each.cpus))
        reasons = *closest.reasons, *self._isolation_note(request, closest.cpus)
        raise RefusedError(*reasons, alternatives=closest.alternatives)

    def _isolation_note(self, request: ContainerRequest, counted: frozenset[int]) -> list[str]:
        """For a refusal whose figures leave out free CPUs of the other kind."""
        ordinary = counted <= self._ordinary
        others = self._free.cpus - self._ordinary if ordinary else self._free.cpus & self._ordinary
        if not (request.cpus and others):
            return []
        kind = "isolated" if ordinary else "ordinary"
        return [f"{len(others)} more are {kind}, and no cpuset mixes isolated and ordinary CPUs"]

    def _check_totals(self, request: ContainerRequest, free: Supply) -> None:
        """Refuse what no policy could place."""
        needs = f"needs {wording.size_of(CPU, request.cpus)}"
        if self._full_cores and request.cpus % (threads := threads_per_core(self.machine)):
            raise RefusedError(needs, f"{CpuOption.FULL_CORES} gives whole cores of {threads}")
        if request.cpus > len(free.cpus):
            has = f"the machine has {len(free.cpus)} free{' on whole cores' * self._full_cores}"
            online = self.machine.cpu_ids
            held = len(self.holdings.cpus & self._chooser.empty.cpus)
            reserved = len(online - self._chooser.empty.cpus)
            figures = f"of {len(online)}, other pods hold {held} and it reserves {reserved}"
            note = self._isolation_note(request, free.cpus)
            raise RefusedError(needs, f"{has} ({figures})", *note)
        for amount in memory_amounts(request.memory, free):
            if amount.on(self._search.usable) < amount.need:
                raise RefusedError(*wording.shortage(amount, self._search))

    def _check_shared_pool(self, cpus: frozenset[int], free: Supply) -> None:
        left = self._ordinary - self.holdings.cpus - self._pod_cpus - cpus
        if cpus & self._ordinary and not left:
            raise RefusedError(
                f"needs {wording.size_of(CPU, len(cpus))}; the machine has {len(free.cpus)} free",
                "at least one must stay in the shared pool",
            )


def _shared(request: ContainerRequest) -> ContainerPlacement:
    reasons = wording.why_no_cpus(request), *wording.devices(request.devices)
    return _placement(request, reasons=reasons)


def _placement(request: ContainerRequest, **fields: Any) -> ContainerPlacement:
    return ContainerPlacement(
        name=request.name, init=request.init, requests=dict(request.requests), **fields
    )
