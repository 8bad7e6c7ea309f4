"""Plans a pod around what other pods hold, and around its own containers that already run.

These functions read the state and change nothing.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from bayplan.common.kube.objects import Container, Pod
from bayplan.common.quantity import parse_quantity
from bayplan.dra.claims import ResourceClaim
from bayplan.orm.state.node_state import NodeState
from bayplan.orm.state.records import Confinement, CpuGrant, PodRecord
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
)

_ANYWHERE = Settings(topology_policy=Policy.NONE, allow_pod_policy=False, reserved_cpus=frozenset())


@dataclass(frozen=True, kw_only=True)
class PlacementRequest:
    """Asks for a place for one container. Its pod is planned with it; siblings are given by name.

    Each look-up gives a copy that knows more: its claims, then its devices, then plugins' hints.
    """

    pod: Pod
    container: str
    starting: bool = False
    """It is being created, so no process would be disturbed by a move."""
    wanted: PodRequest
    """What the pod's spec asks for, under the mode that applies to it."""
    before: PodRecord | None
    running: Collection[str] = ()
    exempt: Collection[str] = ()
    unlocated: frozenset[str] = frozenset()
    """Containers that were placed without knowing their devices, and can move since none runs."""
    optional: bool = False
    """It has a valid placement already, so it starts there if this request is refused."""
    afresh: Collection[str] = ()
    """Containers to plan without regard to where they were."""
    devices: Mapping[str, Sequence[DeviceLocality]] = field(default_factory=dict)
    hints: Mapping[str, Mapping[str, Sequence[Hint] | None]] = field(default_factory=dict)
    by_claim: bool = False
    claims: Mapping[str, ResourceClaim] = field(default_factory=dict)
    """By name, if they had to be read because the pod's record has no grants."""
    grants: tuple[CpuGrant, ...] = ()

    def with_hints(
        self, container: str, plugin: str, hints: Sequence[Hint] | None
    ) -> "PlacementRequest":
        own = {**self.hints.get(container, {}), plugin: hints}
        return replace(self, hints={**self.hints, container: own})

    def placement(self, container: str) -> ContainerPlacement | None:
        return self.before.placement(container) if self.before else None

    @property
    def staying(self) -> dict[str, ContainerPlacement]:
        """Siblings that run, and those that wait to reuse a running init container's CPUs."""
        staying: dict[str, ContainerPlacement] = {}
        for name in (each.name for each in self.pod.all_containers):
            waits = any(earlier.init for earlier in staying.values())
            placed = self.placement(name)
            if placed and name != self.container and (waits or name in self.running):
                staying[name] = placed
        return staying

    @property
    def to_plan(self) -> list[Container]:
        """Every container but those that stay, are exempt, or are init containers that are done."""
        containers, name = self.pod.all_containers, self.container
        reached = max(i for i, c in enumerate(containers) if c.name in (name, *self.running))
        earlier = self.pod.spec.init_containers[:reached]
        done = {each.name for each in earlier if each.restart_policy != "Always"}
        skipped = {*done, *self.staying, *self.exempt} - {name}
        return [each for each in containers if each.name not in skipped]


def still_holds(state: NodeState, uid: str, container: Container, *, starting: bool) -> bool:
    """Whether it has a placement for its present size, on CPUs that it may use.

    CPUs that have been reserved since count against it only when it is `starting`.
    """
    if not (placed := state.placement(uid, container.name)):
        return False
    usable = state.machine.cpu_ids - (state.reserved_cpus if starting else frozenset())
    requested = container.resources.requested
    return usable.issuperset(placed.cpus) and all(
        parse_quantity(requested.get(name, 0)) == parse_quantity(placed.requests.get(name, 0))
        for name in ("cpu", "memory")
    )


def refusal(state: NodeState, reason: str) -> Decision:
    policy = state.settings.topology_policy.value
    return Decision(admitted=False, reason=reason, topology_policy=policy)


def plan(
    state: NodeState,
    request: PlacementRequest,
    others: Holdings,
    spare: Sequence[DeviceLocality] | None = None,
) -> Decision:
    """Plan the request's pod around what `others` hold.

    `spare` lists the node's free devices. Unless it is None, a refusal also says what would fit,
    which can take seconds.
    """

    def informed(container: ContainerRequest) -> ContainerRequest:
        name = container.name
        home = None if name in request.afresh else request.placement(name)
        return replace(
            container,
            devices=tuple(request.devices.get(name, ())),
            hints=request.hints.get(name, {}),
            current_cpus=frozenset(home.cpus if home else ()),
            current_memory_nodes=frozenset(home.memory_nodes if home else ()),
        )

    names = {each.name for each in request.to_plan}
    containers = tuple(informed(c) for c in request.wanted.containers if c.name in names)
    wanted = replace(request.wanted, containers=containers)
    return _plan_around_siblings(state, request, wanted, others, state.settings, spare)


def plan_as_found(
    state: NodeState, request: PlacementRequest, found: Confinement
) -> Decision | None:
    """The decision under which a container stays just where its cgroup has it, if any."""
    name = request.container
    wanted = next(each for each in request.wanted.containers if each.name == name)
    if not (found.cpus if wanted.cpus else found.mems and wanted.memory):
        return None
    cpus = found.cpus if wanted.cpus else frozenset()
    alone = PodRequest(
        containers=(replace(wanted, current_cpus=cpus, current_memory_nodes=found.mems),)
    )
    others = state.others(request.pod.node_uid)
    decision = _plan_around_siblings(state, request, alone, others, _ANYWHERE)
    kept = next(each for each in decision.containers if each.name == name)
    if not decision.admitted or cpus != frozenset(kept.cpus):
        return None
    return replace(
        decision,
        topology_policy=state.settings.topology_policy.value,
        flags=("rebuilt from the container's cgroup, so the original reasons are lost",),
    )


def hold_as_found(
    state: NodeState, request: PlacementRequest, found: Confinement
) -> Decision | None:
    """`plan_as_found` for a container with a claim, until the pod's claims have been read."""
    if not found.cpus or found.cpus & state.others(request.pod.node_uid).cpus:
        return None
    placed = ContainerPlacement(
        name=request.container,
        cpus=tuple(sorted(found.cpus)),
        memory_nodes=tuple(sorted(found.mems)),
    )
    before = request.before.decision if request.before else None
    return Decision(
        admitted=True,
        reason="it keeps the CPUs on which it was found until its claims have been read",
        topology_policy=state.settings.topology_policy.value,
        containers=(*(before.containers if before and before.admitted else ()), placed),
    )


def _plan_around_siblings(
    state: NodeState,
    request: PlacementRequest,
    wanted: PodRequest,
    others: Holdings,
    settings: Settings,
    spare: Sequence[DeviceLocality] | None = None,
) -> Decision:
    planner = partial(plan_pod, advise=spare is not None, spare_devices=spare or ())
    machine, staying = state.machine, request.staying
    if not (staying and request.before):
        return planner(machine, others, wanted, settings)
    siblings = replace(request.before.decision, containers=tuple(staying.values()))
    held = Holdings.of([siblings]).cpus
    nodes = frozenset(
        [cpu.numa_node for cpu in machine.cpus if cpu.id in held and cpu.numa_node is not None]
        + [node for each in staying.values() for node in each.memory_nodes]
    )
    beside = tuple(replace(each, sibling_nodes=nodes) for each in wanted.containers)
    decision = planner(
        machine, others.adding(siblings), replace(wanted, containers=beside), settings
    )
    if not decision.admitted:
        return decision
    placed = staying | {each.name: each for each in decision.containers}
    return replace(
        decision,
        containers=tuple(placed[c.name] for c in request.pod.all_containers if c.name in placed),
        reason=f"{decision.reason}; already placed: {', '.join(staying)}",
    )
