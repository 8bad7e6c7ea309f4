"""Why no node takes a pod, from the lacks that libs/scheduling finds, and what would. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from posixpath import basename

from bayplan.cli.cluster import doors
from bayplan.cli.cluster.doors import Obstacle
from bayplan.cli.cluster.live import LiveCluster
from bayplan.cli.nodes.attention import pod_name, uncordon_command
from bayplan.cli.nodes.figures import physical_devices, unmatched
from bayplan.cli.nodes.reports import NodeReports
from bayplan.cli.output import some
from bayplan.dra.selection import Taint, untolerated
from bayplan.dra.slices import is_numa_attribute
from bayplan.placement.grants import CLAIMS_DRIVER
from bayplan.placement.request import HUGE_PAGES
from bayplan.scheduling import Lack, NewPod, Node, Verdict, figure
from bayplan.scheduling.filters import CORDONED, NOT_READY

NO_PREEMPTION_UNTIL = 37


@dataclass(frozen=True)
class NumaFigures:
    """What one NUMA node has of the resources that a claim wants side by side."""

    node: str
    numa_node: int
    free: dict[str, int]
    total: dict[str, int]


def scheduling_obstacles(
    new: NewPod, cluster: LiveCluster, verdicts: Mapping[str, Verdict]
) -> Iterator[Obstacle]:
    """Those of the node that comes closest. A node of which too little is known is left out."""
    anywhere = cluster.scheduler.fit(new, Node("")).lacks
    if faults := [each for each in anywhere if each.kind in ("claim", "class")]:
        for each in faults:
            smaller = f"claims of {each.total} devices or fewer" * bool(each.needed)
            yield _misnamed(each, new, cluster) or Obstacle(each.message, smaller)
        return
    known = {n: v.lacks for n, v in verdicts.items() if v.lacks or not cluster.nodes[n].node.doubts}
    if not known or not all(known.values()):
        return
    allowed = {n: lacks for n, lacks in known.items() if all(e.kind != "node" for e in lacks)}
    barred = {n: v.reason for n, v in verdicts.items() if {e.kind for e in v.lacks} == {"node"}}

    def distance(name: str) -> tuple[object, ...]:
        lacks = known[name]
        absent = sum(each.kind == "amount" and not each.total for each in lacks)
        return absent, len(lacks), -lacks[0].free, -lacks[0].total

    best = min(allowed or known, key=distance)
    held = frozenset(pod for lacks in allowed.values() for each in lacks for pod in each.holders)
    # Room elsewhere is worth a word if it will open by itself, or if the pod has no other hope.
    out_of_service = {name: why for name, why in barred.items() if why in (CORDONED, NOT_READY)}
    hopeless = not allowed or distance(best)[0]
    passed_over = _passed_over(out_of_service or (barred if hopeless else {}))
    if passed_over and (not allowed or (hopeless and out_of_service)):
        yield from passed_over
        return
    node = next(each for each in cluster.reports if each.name == best)
    # A shortage can hide what no waiting would mend.
    idle = cluster.scheduler.idle.fit(new, cluster.nodes[best].node)
    lasting = [each for each in idle.lacks if each.kind in ("error", "constraint")]
    for lack in lasting or known[best]:
        rivals = [e for lacks in allowed.values() for e in lacks if e.resource == lack.resource]
        obstacle = _misnamed(lack, new, cluster)
        if not obstacle and lack.kind == "amount":
            # What is said of the best node holds for all only if every one lacks this.
            everywhere = len(rivals) >= len(allowed) and all(e.free <= lack.free for e in rivals)
            if lack.total or not everywhere or any(each.total for each in rivals):
                obstacle = _shortage(lack, node, everywhere=everywhere)
            else:
                obstacle = _absence(lack, node, cluster, of_all=len(allowed) == len(verdicts))
        where = "" if lack.kind == "selector" else f"on {best}, "
        yield replace(obstacle or Obstacle(where + lack.message), holders=held)
    priority, minor = new.pod.spec.priority or 0, cluster.scheduler.snapshot.minor
    if (
        priority > 0
        and minor <= NO_PREEMPTION_UNTIL
        and any(e.by_dra and e.holders for e in known[best])
    ):
        yield Obstacle(
            f"its priority of {priority} frees nothing: Kubernetes 1.{minor} preempts no pod for "
            "what it holds through DRA",
            "the same pod, once you delete one of the holders",
        )
    yield from passed_over


def _passed_over(reasons: Mapping[str, str]) -> list[Obstacle]:
    """The most common reason why a node that has room may not take the pod."""
    for why, _ in Counter(reasons.values()).most_common(1):
        first, *others = (name for name in reasons if reasons[name] == why)
        also = f"; the same goes for {some(others, 3)}" * bool(others)
        return [Obstacle(f"there is room on {first}, but {why}{also}")]
    return []


def _misnamed(lack: Lack, new: NewPod, cluster: LiveCluster) -> Obstacle | None:
    """For a pod that asks at the wrong door, or for a class that nothing serves."""
    dra, nodes = cluster.scheduler.snapshot, cluster.reports
    if lack.resource in new.requests and not (lack.by_dra or lack.total):
        return doors.limit_at_the_wrong_door(lack.resource, int(lack.needed), dra, nodes)
    for request in new.claimed if lack.resource and not lack.total else ():
        name = request.device_class_name
        resource = dra.classes[name].resource if name in dra.classes else name
        if lack.resource in (resource, f"class {name}") and (
            found := _no_cpus_on_offer(nodes)
            if name == CLAIMS_DRIVER
            else doors.claim_at_the_wrong_door(name, request.count, dra, nodes)
        ):
            return found
    if lack.kind != "class":
        return None
    # People also write the resource's name, example.com/gpu, for the class gpu.example.com.
    meant = get_close_matches(doors.default_class_name(lack.resource), dra.classes, 1, 0.8)
    names = some(meant or sorted(dra.classes))
    return Obstacle(lack.message, names and f"{'the class' if meant else 'one of'} {names}")


def _no_cpus_on_offer(nodes: Sequence[NodeReports]) -> Obstacle | None:
    in_mode = [node for node in nodes if node.orm.mode == "claims" or node.orm.claims_obstacle]
    if in_mode and all(node.orm.claims_obstacle for node in in_mode):
        return Obstacle(f"the ORM offers no CPUs to claims: {in_mode[0].orm.claims_obstacle}")
    if in_mode or not any(node.deployed for node in nodes):
        return None
    modes = sorted({node.orm.mode for node in nodes} - {""})
    cause = f"its mode is {some(modes)}" if modes else "it is not deployed"
    advice = "the same pod, with the ORM deployed and `placement.mode: claims` in the inventory"
    return Obstacle(f"it claims CPUs, and no ORM offers any: {cause}", advice)


def _shortage(lack: Lack, node: NodeReports, *, everywhere: bool) -> Obstacle:
    # The reports know why a device is out of service, which kubelet and the slices may not show.
    every = physical_devices(node)
    devices = [each for each in every if each.resource == lack.resource]
    cordoned = [each for each in devices if each.cordoned]
    total = max(lack.total, sum(each.replicas for each in devices))
    needed, free, of = (figure(lack.resource, n) for n in (lack.needed, lack.free, total))
    parts = [
        "or else " * lack.is_fallback + f"it needs {needed} of {lack.resource}",
        f"the most that is free is {free} of {of}, on {node.name}"
        if everywhere
        else f"{node.name}, which comes closest, has {free} of {of} free",
    ]
    out = {"unhealthy": [each for each in devices if each.fault], "cordoned": cordoned}
    parts += [f"{sum(d.replicas for d in each)} {why}" for why, each in out.items() if each]
    explained = {each.id for listed in out.values() for each in listed}
    taints: dict[Taint, dict[str, None]] = defaultdict(dict)
    for device in (each for each in lack.tainted if each.readable_id not in explained):
        for taint in untolerated(device.taints, ()):
            taints[taint][device.readable_id] = None
    parts += [f"the taint {taint} is on {some(ids, 3)}" for taint, ids in taints.items()]
    # After an edit, the slices no longer tell that a held share or group draws on these devices.
    behind = {part for each in devices for part in each.parts or [(each.resource, each.id)]}
    using = (each for each in every if not behind.isdisjoint(each.parts))
    reported = Counter(pod_name(pod) for each in using for pod in each.holders)
    if holders := Counter({**reported, **Counter(lack.holders)}).most_common():
        parts.append(f"held by {some(f'{pod} ({count})' for pod, count in holders)}")
    parts += lack.notes
    # Putting a device back in service helps at once only if it is not broken or held too.
    useless = {d.id for d in devices if d.fault or d.held + d.taken >= d.replicas}
    remedies = [
        (f"kubectl delete devicetaintrule {t.rule}", ids) for t, ids in taints.items() if t.rule
    ]
    remedies += [(uncordon_command(node.name, d.resource, d.id), {d.id: None}) for d in cordoned]
    at_once = next((command for command, ids in remedies if ids.keys() - useless), "")
    out_of_service = sum(d.replicas for d in devices if any(d.id in ids for _, ids in remedies))
    waiting = f"once {node.name} has {needed} free"
    if at_once and (taints or not lack.free):
        advice = f"the same request, after `{at_once}`"
    elif lack.free:
        advice = f"{free} of {lack.resource}, on {node.name}"
    elif lack.needed > total:
        advice = ""
    elif lack.needed > total - out_of_service:
        advice = f"the same request, after `{remedies[0][0]}`, {waiting}"
    else:
        advice = f"the same request, {waiting}"
    return Obstacle("; ".join(parts), advice)


def _absence(lack: Lack, node: NodeReports, cluster: LiveCluster, *, of_all: bool) -> Obstacle:
    name, nodes = lack.resource, cluster.reports
    having = [each for each in nodes if any(d.resource == name for d in each.holdings.devices)]
    if node in having or (having and of_all):  # They are all out of service.
        return _shortage(lack, node if node in having else having[0], everywhere=True)
    cause = f"it needs {figure(name, lack.needed)} of {name}, which no node "
    cause = "; ".join(
        [cause + ("has" if of_all else "that it may use is known to have"), *lack.notes]
    )
    if name.startswith(HUGE_PAGES):
        numa_nodes = ((n.name, each) for n in nodes for each in n.holdings.machine.numa_nodes)
        if uncounted := {n for n, each in numa_nodes if of_all and each.memory_capacity.get(name)}:
            cause += f"; the kernel has some on {some(sorted(uncounted))}, not counted by kubelet"
            return Obstacle(cause, "the same request, after a restart of kubelet there")
        how = f"boot it with hugepagesz={name.removeprefix(HUGE_PAGES).rstrip('i')} hugepages=N"
        return Obstacle(cause, f"the same request, on a node that sets huge pages aside: {how}")
    if reasons := [f"{n.name}: {why}" for n in nodes if (why := unmatched(n).get(name))]:
        return Obstacle(f"{cause}; it is in the inventory, and matches nothing on {reasons[0]}")
    offered = sorted({device.resource for each in nodes for device in each.holdings.devices})
    if name in offered or not offered:
        return Obstacle(cause)
    alike = [each for each in offered if get_close_matches(basename(name), [basename(each)])]
    meant = "".join(get_close_matches(name, alike, 1, 0.7))
    return Obstacle(f"{cause}; the nodes have {some(offered)}", meant and f"the name {meant}")


def numa_figures(new: NewPod, cluster: LiveCluster) -> list[NumaFigures]:
    """For a pod that claims CPUs, or devices on one NUMA node."""
    now = cluster.scheduler
    requests = [
        choices[0]
        for claim in new.claims.values()
        if claim and not claim.results
        for choices in claim.requests
        if choices[0].device_class_name in now.snapshot.classes
        if choices[0].device_class_name == CLAIMS_DRIVER
        or any(
            is_numa_attribute(each.match_attribute) and each.covers(choices[0].name)
            for each in claim.spec.devices.constraints
        )
    ]
    figures = []
    for node in (each.node for each in cluster.nodes.values() if requests):
        free, total = (each.by_numa_node(node, requests) for each in (now, now.idle))
        names = list(dict.fromkeys(name for _, name in total))
        figures += [
            NumaFigures(
                node.name,
                numa,
                {name: free[numa, name] * node.ready for name in names},
                {name: total[numa, name] for name in names},
            )
            for numa in sorted({numa for numa, _ in total})
        ]
    return figures
