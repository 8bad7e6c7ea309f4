"""Who holds what. Nothing here waits, so no two decisions can see the same CPU as free."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from bayplan.common.aio.latest import Latest
from bayplan.common.cpulist import parse_cpulist
from bayplan.common.kube.objects import Container, Pod
from bayplan.common.quantity import parse_quantity
from bayplan.hardware.topology import Machine
from bayplan.orm.records import Allocations, Confinement, PodRecord, State
from bayplan.orm.workloads import containers_of
from bayplan.placement import (
    ContainerPlacement,
    ContainerRequest,
    Decision,
    DeviceLocality,
    Hint,
    Holdings,
    PodRequest,
    Policy,
    Settings,
    plan_pod,
    pod_request,
    reserved_cpus,
    shared_cpus,
)

CPUSET_PROPERTIES = ("CpusetCpus", "CpusetMems")
_ANYWHERE = Settings(topology_policy=Policy.NONE, allow_pod_policy=False, reserved_cpus=frozenset())


@dataclass(kw_only=True)
class Question:
    """One container needs a place. Its pod is planned with it, around siblings that run."""

    pod: Pod
    container: str
    running: Collection[str] = ()
    exempt: Collection[str] = ()
    """Siblings that have run since before the mode was on, and could not use a placement."""
    unlocated: frozenset[str] = frozenset()
    """Containers that were placed without their devices, and have no process to disturb now."""
    optional: bool = False
    """Its placement still holds, so it can start there if no better one is found."""
    afresh: Collection[str] = ()
    """Containers to plan without regard to where they were."""
    devices: Mapping[str, Sequence[DeviceLocality]] = field(default_factory=dict)
    hints: dict[str, dict[str, Sequence[Hint] | None]] = field(default_factory=dict)


class Book:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.settings = Settings()
        self.mode = ""
        self.narrowed = False
        self.exempt: frozenset[str] = frozenset()
        self.records: dict[str, PodRecord] = {}
        self.plugins: dict[str, tuple[str, ...]] = {}
        self.changes = Latest(None)
        """Touched after every change to the above."""
        self._holdings = Holdings()

    def restore(self, state: State) -> None:
        self.mode, self.narrowed, self.exempt = state.mode, state.narrowed, state.exempt
        self.records = {record.uid: record for record in state.pods}
        self.plugins = dict(state.plugins)
        self._recount()

    def state(self) -> State:
        return State(
            mode=self.mode,
            narrowed=self.narrowed,
            exempt=self.exempt,
            pods=tuple(self.records.values()),
            plugins=dict(self.plugins),
        )

    def commit(self, record: PodRecord) -> None:
        if record != self.records.get(record.uid):
            self.records[record.uid] = record
            self.narrowed |= record.decision.admitted
            self._recount()

    def release(self, uid: str) -> None:
        del self.records[uid]
        self._recount()

    def _recount(self) -> None:
        self._holdings = Holdings.of(record.decision for record in self.records.values())
        self.changes.touch()

    @property
    def shared_cpus(self) -> frozenset[int]:
        return shared_cpus(self.machine, self._holdings)

    @property
    def reserved_cpus(self) -> frozenset[int]:
        return reserved_cpus(self.machine, self.settings)

    def placement(self, uid: str, container: str) -> ContainerPlacement | None:
        return record.placement(container) if (record := self.records.get(uid)) else None

    def confinement(self, uid: str, container: str) -> Confinement:
        """A container that holds nothing is in the shared pool."""
        if not (placed := self.placement(uid, container)):
            return Confinement(self.shared_cpus)
        cpus, mems = _plugin_cpusets(self.records[uid].allocations.get(container, {}))
        own = self.machine.cpu_ids.intersection(placed.cpus)
        nodes = frozenset(node.id for node in self.machine.numa_nodes)
        return Confinement(
            own or cpus & self.shared_cpus or self.shared_cpus,
            nodes.intersection(placed.memory_nodes or mems),
            exclusive=bool(own),
            quota_millis=0 if own else 1000 * len(placed.cpus),
        )

    def asks(self, pod: Pod) -> bool:
        """Whether the pod would get CPUs or memory of its own."""
        if pod.qos_class != "Guaranteed":
            return False
        request = pod_request(pod, mode=self._mode_for(pod))
        return any(each.cpus or each.memory for each in request.containers)

    def covers(self, uid: str, container: Container, *, starting: bool) -> bool:
        """Whether its placement still holds. CPUs reserved since are left at its next start."""
        if not (placed := self.placement(uid, container.name)):
            return False
        usable = self.machine.cpu_ids - (self.reserved_cpus if starting else frozenset())
        requested = container.resources.requested
        return usable.issuperset(placed.cpus) and all(
            parse_quantity(requested.get(name, 0)) == parse_quantity(placed.requests.get(name, 0))
            for name in ("cpu", "memory")
        )

    def to_plan(self, question: Question) -> list[Container]:
        """Not the siblings that run where they were placed, nor init containers that are done."""
        pod, name = question.pod, question.container
        names = [each.name for each in containers_of(pod)]
        reached = max(i for i, each in enumerate(names) if each == name or each in question.running)
        earlier = pod.spec.init_containers[:reached]
        done = {each.name for each in earlier if each.restart_policy != "Always"}
        skipped = (done | self._staying(question).keys() | set(question.exempt)) - {name}
        return [each for each in containers_of(pod) if each.name not in skipped]

    def others(self, uid: str) -> Holdings:
        if uid not in self.records:
            return self._holdings
        return Holdings.of(r.decision for r in self.records.values() if r.uid != uid)

    def plan(self, question: Question, others: Holdings) -> Decision:
        pod = question.pod
        request = pod_request(
            pod, mode=self._mode_for(pod), devices=question.devices, hints=question.hints
        )
        names = {each.name for each in self.to_plan(question)}
        wanted = [
            each if each.name in question.afresh else self._near_home(pod, each)
            for each in request.containers
            if each.name in names
        ]
        request = replace(request, containers=tuple(wanted))
        return self._plan_around(question, request, others, self.settings)

    def adopt(self, question: Question, found: Confinement) -> Decision | None:
        """The decision under which a container stays just where it was found, if any."""
        pod, name = question.pod, question.container
        request = pod_request(pod, mode="all" if self.narrowed else self.mode)
        wanted = next(each for each in request.containers if each.name == name)
        if not (found.cpus if wanted.cpus else found.mems and wanted.memory):
            return None
        cpus = found.cpus if wanted.cpus else frozenset()
        wanted = replace(wanted, current_cpus=cpus, current_memory_nodes=found.mems)
        request = replace(request, containers=(wanted,), topology_policy="")
        decision = self._plan_around(question, request, self.others(pod.node_uid), _ANYWHERE)
        if not decision.admitted:
            return None
        kept = next(each for each in decision.containers if each.name == name)
        if cpus != frozenset(kept.cpus):
            return None
        return replace(
            decision,
            topology_policy=self.settings.topology_policy.value,
            flags=("rebuilt from the container's cgroup, so the original reasons are lost",),
        )

    def _plan_around(
        self,
        question: Question,
        request: PodRequest,
        others: Holdings,
        settings: Settings,
    ) -> Decision:
        if not (staying := self._staying(question)):
            return plan_pod(self.machine, others, request, settings)
        before = self.records[question.pod.node_uid].decision
        siblings = replace(before, containers=tuple(staying.values()))
        nodes = frozenset(node for each in staying.values() for node in self._nodes_of(each))
        beside = tuple(replace(each, sibling_nodes=nodes) for each in request.containers)
        request = replace(request, containers=beside)
        decision = plan_pod(self.machine, others.adding(siblings), request, settings)
        if not decision.admitted:
            return decision
        placed = staying | {each.name: each for each in decision.containers}
        order = (each.name for each in containers_of(question.pod))
        return replace(
            decision,
            containers=tuple(placed[name] for name in order if name in placed),
            reason=f"{decision.reason}; already placed: {', '.join(staying)}",
        )

    def _staying(self, question: Question) -> dict[str, ContainerPlacement]:
        """Siblings that run, and those that wait to reuse a running init container's CPUs."""
        staying: dict[str, ContainerPlacement] = {}
        for each in containers_of(question.pod):
            placed = self.placement(question.pod.node_uid, each.name)
            waits = any(earlier.init for earlier in staying.values())
            if (
                placed
                and each.name != question.container
                and (waits or each.name in question.running)
            ):
                staying[each.name] = placed
        return staying

    def _nodes_of(self, placed: ContainerPlacement) -> set[int]:
        under = (cpu.numa_node for cpu in self.machine.cpus if cpu.id in placed.cpus)
        return {*placed.memory_nodes, *(node for node in under if node is not None)}

    def _near_home(self, pod: Pod, request: ContainerRequest) -> ContainerRequest:
        if not (placed := self.placement(pod.node_uid, request.name)):
            return request
        return replace(
            request,
            current_cpus=frozenset(placed.cpus),
            current_memory_nodes=frozenset(placed.memory_nodes),
        )

    def _mode_for(self, pod: Pod) -> str:
        """A change of mode takes nothing from a pod that already holds it."""
        record = self.records.get(pod.node_uid)
        holds = record and any(each.cpus or each.memory for each in record.decision.containers)
        return "all" if holds else self.mode


def _plugin_cpusets(allocations: Allocations) -> list[frozenset[int]]:
    results = {each.oci_property: each.result for each in allocations.values() if each.result}
    return [parse_cpulist(results.get(name, "")) for name in CPUSET_PROPERTIES]
