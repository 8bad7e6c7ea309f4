"""Chooses the draft with the fewest parts that runs where the original does, and as often."""

from collections.abc import Callable, Iterator, Sequence

from bayplan.cli.align.claims import Draft, LeftAloneError, Subject, draft
from bayplan.cli.align.fleet import TrialNode, with_pods
from bayplan.cli.align.scaling import Scale
from bayplan.cli.output import counted, some
from bayplan.common.quantity import units
from bayplan.dra.claims import Request
from bayplan.placement.request import CPU, MEMORY
from bayplan.scheduling import NewPod

UNCHECKED_CPUS, UNCHECKED_BYTES, UNCHECKED_DEVICES = 16, 64 << 30, 2
"""With no machine to try, the most that one NUMA node of a server is taken to have."""

AsPod = Callable[[Draft], NewPod]


def without_machines(subject: Subject, as_pod: AsPod) -> Draft:
    """One part for each container, if all are small. Raises LeftAloneError."""
    if subject.workload.kind == "DaemonSet":
        raise LeftAloneError("it must fit on every node, so let align read the cluster")
    chosen = draft(subject, {})
    placed = {each.class_name for each in subject.resources.values() if each.on_numa_nodes}
    made = {each["metadata"]["name"] for each in chosen.claim_templates}
    claims = (each for each in as_pod(chosen).claims.values() if each and each.key.name in made)

    def is_large(request: Request) -> bool:
        amounts = request.capacity.requests
        if request.device_class_name in placed:
            return request.wants_all or request.count > UNCHECKED_DEVICES
        cpus, memory = (units(amounts.get(name, 0)) for name in (CPU, MEMORY))
        return cpus > UNCHECKED_CPUS or memory > UNCHECKED_BYTES

    if any(is_large(choices[0]) for claim in claims for choices in claim.requests):
        raise LeftAloneError(
            "it may not fit on one NUMA node; to spread it, let align read the cluster, or pass "
            "--sysroot with a capture"
        )
    return chosen


def on_nodes(
    subject: Subject,
    as_pod: AsPod,
    scale: Scale,
    nodes: Sequence[TrialNode],
    shared: Sequence[TrialNode],
) -> Draft:
    """`nodes` are empty, and `shared` have the file's earlier workloads. Raises LeftAloneError."""
    original, replicas = as_pod(Draft(subject.template)), scale.replicas
    before = [node for node in nodes if not node.refusal(original)]
    wanted = len(before) if replicas is None else _room(before, original, max(replicas, 1))
    wanted_beside = _room(shared, original, replicas)
    second_best, why = None, ""
    for parts in _ways_to_spread(subject, max(node.numa_nodes for node in nodes)):
        new = as_pod(candidate := draft(subject, parts))
        # Where only a claim can reach the devices, the original runs nowhere.
        causes = [(node, node.refusal(new)) for node in before or nodes]
        fitting = [node for node, cause in causes if not cause]
        lost = [(node, cause) for node, cause in causes if cause]
        room = len(fitting) if replicas is None else _room(fitting, new, wanted)
        if fitting and room >= wanted:
            if (beside := _room(shared, new, replicas)) < wanted_beside:
                why = why or f"beside the workloads before it, {_less_room(wanted_beside, beside)}"
                continue
            if scale.surges and replicas:
                _check_rollout(original, new, replicas, before, fitting)
            if before and lost:
                names = some(node.node.name for node, _ in lost)
                candidate.notes.append(f"it no longer fits on {names}")
            if not (before and any(node.numa_nodes for node, _ in lost)):
                return candidate
            second_best = second_best or candidate
        elif not before:
            why = "no node could run it, as it is or aligned, so its claims cannot be checked"
        elif not why and fitting and replicas is not None:
            why = _less_room(wanted, room)
        elif not why:
            node, cause = max(lost, key=lambda each: each[0].numa_nodes)
            cause = cause if node.numa_nodes else "it offers no CPUs to claims"
            why = f"aligned, it would not fit on {node.node.name}: {cause}"
    if not second_best:
        raise LeftAloneError(why)
    return second_best


def _less_room(before: int, after: int) -> str:
    return f"there is room for {counted(before, 'pod')} of it, but only {after} once aligned"


def _check_rollout(
    original: NewPod,
    new: NewPod,
    replicas: int,
    before: Sequence[TrialNode],
    after: Sequence[TrialNode],
) -> None:
    """Spreading every pod would make room too, but at a cost in speed that lasts."""
    if _room(after, new, replicas + 1) <= replicas < _room(before, original, replicas + 1):
        raise LeftAloneError(
            "aligned, it would have no room for the extra pod of a rolling update; set "
            "`maxUnavailable: 1` in its strategy"
        )


def _room(nodes: Sequence[TrialNode], new: NewPod, replicas: int | None) -> int:
    """How many of these pods the nodes take. With `replicas` None, one is for each node."""
    fuller = with_pods(nodes, new, replicas)
    return sum(len(node.pods) for node in fuller) - sum(len(node.pods) for node in nodes)


def _ways_to_spread(subject: Subject, numa_nodes: int) -> Iterator[dict[str, int]]:
    """Fewest parts first, and of several containers the largest first."""
    cpus = {each.name: units(each.resources.requested[CPU]) for each in subject.containers}
    parts = dict.fromkeys(cpus, 1)
    yield dict(parts)
    for count in range(2, numa_nodes + 1):
        for name in sorted(cpus, key=lambda name: -cpus[name]):
            if count <= cpus[name]:
                parts[name] = count
                yield dict(parts)
