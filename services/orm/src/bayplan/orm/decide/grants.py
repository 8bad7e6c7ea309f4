"""Turns a pod's claims on cpus.bayplan.dev into CPUs. These functions change nothing.

A *grant* is what the scheduler allocated to one request of a claim: amounts of one NUMA node. Each
grant gets CPUs of its own, and a container runs on those of the grants that it names. So an init
container and a later one can use the same CPUs by naming the same request.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from msgspec import structs

from bayplan.common.cpulist import format_cpulist
from bayplan.common.kube.objects import Container, Pod, PodSpec, Quantity, Resources
from bayplan.common.quantity import format_bytes, millis, units
from bayplan.dra.claims import ResourceClaim
from bayplan.node.claims import includes, requests_used
from bayplan.orm.decide.planning import PlacementRequest
from bayplan.orm.state.node_state import NodeState
from bayplan.orm.state.records import DEVICE_PREFIX, CpuGrant, PlacementRefusedError, PodRecord
from bayplan.placement import (
    ContainerPlacement,
    ContainerRequest,
    Decision,
    Holdings,
    PodRequest,
    Settings,
    plan_pod,
    wording,
)
from bayplan.placement.alignment import far_from
from bayplan.placement.capacity import why_no_memory
from bayplan.placement.grants import CLAIMS_DRIVER, claimable_cpus, memory_shares, resource_name
from bayplan.placement.request import CPU, HUGE_PAGES, MEMORY, memory_type, peak


def grants_of(
    pod: Pod, claims: Mapping[str, ResourceClaim], node_name: str
) -> tuple[CpuGrant, ...]:
    """Read a pod's grants from its claims' status, which its author cannot write.

    Raises PlacementRefusedError.
    """
    used = {each.name: requests_used(pod, each.name) for each in pod.all_containers}
    grants = []
    for name, claim in claims.items():
        for device in claim.allocated_devices(CLAIMS_DRIVER):
            if device.admin:
                continue  # Admin access consumes no capacity, so it gives no CPUs.
            node = device.device.removeprefix(DEVICE_PREFIX)
            amounts = {resource_name(key): n for key, n in device.consumed.items() if n > 0}
            if pod.node_uid not in (each.uid for each in claim.pods):
                raise PlacementRefusedError(f"claim {name} is not reserved for this pod")
            if device.pool != node_name or not node.isdecimal() or CPU not in amounts:
                raise PlacementRefusedError(
                    f"claim {name} has device {device.pool}/{device.device}, and no CPUs of this "
                    "node's NUMA nodes"
                )
            users = (each for each in used if includes(used[each].get(name, ()), device.request))
            grants.append(
                CpuGrant(
                    claim=name,
                    claim_uid=claim.ref.uid,
                    request=device.request,
                    share_id=device.share_id,
                    numa_node=int(node),
                    count=amounts.pop(CPU),
                    memory=amounts,
                    containers=tuple(users),
                )
            )
    return tuple(grants)


def pod_as_recorded(pod: Pod, record: PodRecord) -> Pod:
    """The pod with the containers that its record lists.

    While the API server is away the runtime shows only those that run, and a new decision would
    lose the others.
    """
    containers = [
        (each.init, Container(name=each.name, resources=Resources(requests=dict(each.requests))))
        for each in record.decision.containers
    ]
    spec = PodSpec(
        init_containers=tuple(each for init, each in containers if init),
        containers=tuple(each for init, each in containers if not init),
    )
    return structs.replace(pod, spec=spec)


def choose_cpus(
    state: NodeState, request: PlacementRequest, *, others_ending: bool
) -> tuple[CpuGrant, ...]:
    """The request's grants, each with its CPUs. Raises PlacementRefusedError.

    The scheduler has counted, but it can race, and it doesn't know which pods still run. It may
    also have counted on what has been reserved since. Its pod cannot go elsewhere, so it is given
    that, like a pod that already ran there; but not while `others_ending` may yet make room.
    """
    uid, grants = request.pod.node_uid, list(request.grants)
    if not grants:
        raise PlacementRefusedError(f"the pod has no claim on {CLAIMS_DRIVER}")
    for other in (record for record in state.records.values() if record.uid != uid):
        for grant in (g for g in grants if other.grants_of(g.claim_uid)):
            raise PlacementRefusedError(
                f"claim {grant.claim} already gives its CPUs to pod {other.name}; with a "
                "ResourceClaimTemplate each pod has a claim of its own"
            )
    _recognise(state, request, grants)
    taken = state.others(uid)
    # Those that stay go first, so that no other takes their CPUs.
    for index in sorted(range(len(grants)), key=lambda i: not _stays(state, request, grants[i])):
        grant = grants[index]
        if not grant.containers:
            continue
        if not _stays(state, request, grant):
            try:
                cpus = _plan(state, state.settings, grant, taken)
            except PlacementRefusedError:
                if others_ending or state.settings_once_offered == state.settings:
                    raise
                cpus = _plan_as_offered(state, grant, taken)
            grant = grants[index] = structs.replace(grant, cpus=cpus)
        shares = memory_shares([grant.amounts])
        taken = Holdings(taken.cpus.union(grant.cpus), (*taken.memory, *shares))
    return tuple(grants)


def _recognise(state: NodeState, request: PlacementRequest, grants: list[CpuGrant]) -> None:
    """After a lost checkpoint, give each grant the CPUs on which its containers were found."""
    seen = {cpu for grant in grants for cpu in grant.cpus}
    for index in sorted(range(len(grants)), key=lambda i: -len(grants[i].containers)):
        grant = grants[index]
        found = [set(p.cpus) for name in grant.containers if (p := request.placement(name))]
        if found and not grant.cpus:
            on_node = state.machine.node_cpus.get(grant.numa_node, frozenset())
            cpus = sorted(on_node.intersection(*found) - seen)[: grant.count]
            grants[index] = structs.replace(grant, cpus=tuple(cpus))
            seen.update(cpus)


def _stays(state: NodeState, request: PlacementRequest, grant: CpuGrant) -> bool:
    """Whether a grant keeps its CPUs: all are online, and none is reserved unless it is in use."""
    running = set(request.running) - {request.container if request.starting else ""}
    in_use = not running.isdisjoint(grant.containers)
    usable = state.machine.cpu_ids - (frozenset() if in_use else state.reserved_cpus)
    return len(grant.cpus) == grant.count and usable.issuperset(grant.cpus)


def _plan_as_offered(state: NodeState, grant: CpuGrant, taken: Holdings) -> tuple[int, ...]:
    """Takes the CPUs that are still on offer first, and then those that have been reserved."""
    on_node = state.machine.node_cpus.get(grant.numa_node, frozenset())
    free = claimable_cpus(state.machine, state.settings) & on_node - taken.cpus
    wish = structs.replace(grant, cpus=grant.cpus or tuple(free))
    return _plan(state, state.settings_once_offered, wish, taken)


def _plan(
    state: NodeState, settings: Settings, grant: CpuGrant, taken: Holdings
) -> tuple[int, ...]:
    wanted = ContainerRequest(
        name=grant.request,
        grants=(grant.amounts,),
        current_cpus=frozenset(grant.cpus),
    )
    request = PodRequest(containers=(wanted,))
    decision = plan_pod(state.machine, taken, request, settings, advise=False)
    [placed] = decision.containers
    if not decision.admitted:
        reasons = "; ".join(placed.reasons)
        raise PlacementRefusedError(f"claim {grant.claim}, request {grant.request}: {reasons}")
    return placed.cpus


def decision_for(
    state: NodeState, request: PlacementRequest, grants: Sequence[CpuGrant]
) -> Decision:
    """What each container has of these grants, whose CPUs have been chosen."""
    machine, containers = state.machine, request.wanted.containers
    with_memory = {node.id for node in machine.numa_nodes if node.memory_bytes}
    # A grant's memory is counted once: for its first container that is not an init container.
    order = [each.name for each in sorted(containers, key=lambda each: each.init)]
    placements, flags = [], []
    for wanted in containers:
        name = wanted.name
        own = [grant for grant in grants if name in grant.containers]
        placed = ContainerPlacement(
            name=name,
            init=wanted.init,
            requests=dict(wanted.requests),
            reasons=(f"it names no request for {CLAIMS_DRIVER}, so it runs in the shared pool",),
        )
        if own:
            nodes = frozenset(grant.numa_node for grant in own)
            cpus = frozenset(cpu for grant in own for cpu in grant.cpus)
            mems = () if why_no_memory(machine) else tuple(sorted(nodes & with_memory))
            devices = tuple(request.devices.get(name, ()))
            far = far_from(nodes, machine, devices)
            counted = (g.amounts for g in own if min(g.containers, key=order.index) == name)
            placed = replace(
                placed,
                cpus=tuple(sorted(cpus)),
                memory_nodes=mems,
                memory=memory_shares(counted),
                aligned=not far,
                reasons=(
                    *(_describe(grant) for grant in own),
                    *wording.devices(devices),
                    f"has {wording.outcome(cpus, mems)}",
                ),
            )
            if far:
                flags.append(
                    f"container {name} is not beside its devices: its claim is on NUMA "
                    f"{wording.numbered('node', nodes)}, and {'; '.join(wording.devices(far))}"
                )
        placements.append(placed)
    given = [f"{each.name} {each.reasons[-1]}, by claim" for each in placements if each.cpus]
    return Decision(
        admitted=True,
        reason="; ".join(given) or f"no container names a request for {CLAIMS_DRIVER}",
        topology_policy=state.settings.topology_policy.value,
        containers=tuple(placements),
        flags=tuple(flags),
    )


def _describe(grant: CpuGrant) -> str:
    return (
        f"the scheduler gave request {grant.request} of claim {grant.claim} "
        f"{wording.size_of(CPU, grant.count)} on NUMA node {grant.numa_node}"
    )


def mistakes(request: PlacementRequest, grants: Sequence[CpuGrant]) -> Iterator[str]:
    """What the pod's author should change. None of it stops the pod."""
    ordinary = {each.name for each in request.wanted.containers if not each.init}
    claimed: Counter[str] = Counter()
    for grant in grants:
        subject = f"request {grant.request} of claim {grant.claim}"
        if not grant.containers:
            yield f"no container names {subject} in resources.claims, so its CPUs are not used"
            continue
        claimed.update({CPU: 1000 * grant.count, **grant.memory})
        if len(sharers := [name for name in grant.containers if name in ordinary]) > 1:
            yield (
                f"containers {' and '.join(sharers)} share CPUs {format_cpulist(grant.cpus)}, "
                f"since each names {subject}; give each a request of its own"
            )
    users = {name for grant in grants for name in grant.containers}
    of_users = peak(
        (each.init, _amounts(each.requests))
        for each in request.wanted.containers
        if each.name in users
    )
    pod_level = request.pod.spec.resources
    requested = dict(of_users) | _amounts(pod_level.requested if pod_level else {})
    for name, amount in claimed.items():
        if requested.get(name, 0) < amount:
            size, asked = _quantity(name, amount), _quantity(name, requested.get(name, 0))
            yield (
                f"the pod claims {name} {size} but requests {asked}, so the scheduler can give the "
                f"rest to other pods too; write {name}: {size} in its resources"
            )
    for name, amount in of_users.items():
        if name.startswith(HUGE_PAGES) and amount > claimed[name]:
            yield (
                f"the pod requests {name} {format_bytes(amount)} but claims "
                f"{_quantity(name, claimed[name])}, so its NUMA node may not have them; add them "
                "to the claim"
            )


def _amounts(requests: Mapping[str, Quantity]) -> dict[str, int]:
    """Thousandths of a CPU, and bytes of each type of memory."""
    memory = (name for name in requests if name == MEMORY or name.startswith(HUGE_PAGES))
    cpu = {CPU: millis(requests[CPU])} if CPU in requests else {}
    return cpu | {memory_type(name): units(requests[name]) for name in memory}


def _quantity(name: str, amount: int) -> str:
    return f"{amount / 1000:g}" if name == CPU or not amount else format_bytes(amount)
