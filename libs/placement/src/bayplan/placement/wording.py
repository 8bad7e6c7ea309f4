"""The sentences of a decision: its reasons, its flags, and why other NUMA nodes lost."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache

from bayplan.common.cpulist import format_cpulist
from bayplan.common.quantity import format_bytes
from bayplan.placement.alignment import DEVICES, SIBLINGS
from bayplan.placement.decision import Alternative
from bayplan.placement.merge import ANYWHERE, Listed
from bayplan.placement.request import CPU, ContainerRequest, DeviceLocality, Hint, Nodes
from bayplan.placement.search import Amount, Demand, Search

MAX_LISTED = 8
BOUNDED = "the search for NUMA nodes was bounded, so a better set may exist"


def numbered(noun: str, ids: Collection[int]) -> str:
    """node 1; nodes 0-1."""
    return f"{noun} {min(ids)}" if len(ids) == 1 else f"{noun}s {format_cpulist(ids)}"


def size_of(name: str, size: int) -> str:
    """4 CPUs; 2Gi of memory."""
    if name == CPU:
        return f"{size} CPU{'' if size == 1 else 's'}"
    return f"{_figure(name, size)} of {name}"


@lru_cache(maxsize=256)
def _figure(name: str, size: int) -> str:
    return str(size) if name == CPU else format_bytes(size)


def need(amount: Amount, width: int | None, nodes: Nodes, near: Nodes = frozenset()) -> str:
    """needs 4 CPUs on one node; node 0 has 3 free, node 1 has 3."""
    where = {None: "", 1: " on one node"}.get(width, f" on {width} nodes")
    shown = nodes
    if len(nodes) > MAX_LISTED:
        freest = sorted(nodes, key=lambda n: (n not in near, -amount.by_node.get(n, 0), n))
        shown = frozenset(freest[:MAX_LISTED])
    name, sizes = amount.name, amount.by_node
    figures = [f"node {n} has {_figure(name, sizes.get(n, 0))}" for n in sorted(shown)]
    if others := nodes - shown:
        most = max(amount.by_node.get(node, 0) for node in others)
        figures.append(f"{len(others)} more have at most {_figure(amount.name, most)}")
    first, *rest = figures or ["no node has any"]
    return f"needs {size_of(amount.name, amount.need)}{where}; " + ", ".join(
        [f"{first} free", *rest]
    )


def shortage(amount: Amount, search: Search) -> Iterator[str]:
    if not amount.by_node:
        yield f"needs {size_of(amount.name, amount.need)}; the machine has no pages of that size"
        return
    yield need(amount, None, search.usable)
    if elsewhere := amount.on(search.all_nodes - search.usable):
        yield f"the {format_bytes(elsewhere)} on nodes without CPUs is not given out"


def claim_shortage(name: str, needed: int, node: int, free: int) -> str:
    return (
        f"its claim needs {size_of(name, needed)} on NUMA node {node}, "
        f"which has {_figure(name, free)} free"
    )


def misaligned(container: str) -> str:
    return f"container {container} is not aligned as well as it could be"


def other_devices(swaps: Sequence[tuple[DeviceLocality, DeviceLocality]], node: int) -> str:
    """example.com/vf 0000:88:10.0 on NUMA node 1, instead of the one on node 0."""
    names = list(dict.fromkeys(f"{new.resource} {new.id}".strip() for _, new in swaps))
    shown = " and ".join(names[:MAX_LISTED] + ["others"] * (len(names) > MAX_LISTED))
    before = numbered("node", {each for old, _ in swaps for each in old.numa_nodes})
    theirs = "the one" if len(swaps) == 1 else "those"
    return f"{shown} on NUMA node {node}, instead of {theirs} on {before}"


def why_no_cpus(request: ContainerRequest) -> str:
    if CPU in request.hints:
        return "an external plugin gives it its CPUs"
    return f"runs in the shared pool: {request.why_shared}"


def devices(localities: Iterable[DeviceLocality]) -> Iterator[str]:
    by_resource: dict[str, list[DeviceLocality]] = {}
    for device in localities:
        by_resource.setdefault(device.resource, []).append(device)
    for resource, group in by_resource.items():
        subject = f"its {resource} is" if len(group) == 1 else f"its {len(group)} {resource} are"
        nodes = {node for device in group for node in device.numa_nodes}
        yield f"{subject} on {numbered('node', nodes) if nodes else 'no particular node'}"


def siblings(nodes: Nodes) -> str:
    return f"{SIBLINGS} is on {numbered('node', nodes)}"


def plugins(listed: Listed) -> Iterator[str]:
    for resource, hints in listed.items():
        if resource in (DEVICES, SIBLINGS) or hints is None:
            continue
        preferred = [hint for hint in hints if hint.preferred]
        choices = [numbered("node", h.nodes) if h.nodes else "any node" for h in preferred or hints]
        shown = " or ".join(choices[:MAX_LISTED] + ["others"] * (len(choices) > MAX_LISTED))
        offer = f"prefers {shown}" if preferred else f"can only make do with {shown}"
        yield f"the plugin for {resource} {offer if hints else 'has no node to offer'}"


def outcome(cpus: Collection[int], memory_nodes: Collection[int]) -> str:
    """CPUs 2-3 and memory on node 0."""
    runs_on = numbered("CPU", cpus) if cpus else "shared CPUs"
    return f"{runs_on} and memory on {numbered('node', memory_nodes)}" if memory_nodes else runs_on


def alternatives(
    chosen: Nodes, listed: Listed, demands: Sequence[Demand], search: Search
) -> tuple[Alternative, ...]:
    """The first few runs of nodes as wide as the choice (or the preference), and why each lost."""
    width = len(chosen) or max((demand.preferred_width or 1 for demand in demands), default=1)
    nodes = sorted(search.usable)
    starts = range(0, len(nodes) - width + 1, width)[:MAX_LISTED]
    runs = [tuple(nodes[start : start + width]) for start in starts]
    objections = [
        ({hint.nodes for hint in hints if hint.preferred}, _objection(resource, hints))
        for resource, hints in listed.items()
        if hints is not None and ANYWHERE not in hints
    ]
    return tuple(
        Alternative(run, _faults(set_, demands, objections) or _tie(set_, chosen, search))
        for run in runs
        if (set_ := frozenset(run)) != chosen
    )


def _objection(resource: str, hints: Sequence[Hint]) -> str:
    if resource == DEVICES:
        return f"its devices are on {numbered('node', hints[0].nodes or ())}"
    if resource == SIBLINGS:
        return siblings(hints[0].nodes or frozenset())
    return f"the plugin for {resource} does not prefer it"


def _faults(
    nodes: Nodes, demands: Sequence[Demand], objections: Iterable[tuple[set[Nodes | None], str]]
) -> str:
    faults = []
    for demand in demands:
        for amount in demand.amounts:
            if (free := amount.on(nodes)) < amount.need:
                faults.append(_lack(amount.name, free, amount.need))
        if not demand.include <= nodes:
            faults.append(f"the CPUs that it reuses are on {numbered('node', demand.include)}")
    return "; ".join(faults + [text for preferred, text in objections if nodes not in preferred])


@lru_cache(maxsize=256)
def _lack(name: str, free: int, needed: int) -> str:
    return f"has {_figure(name, free)} free of the {size_of(name, needed)} needed"


def _tie(nodes: Nodes, chosen: Nodes, search: Search) -> str:
    """Why nodes that have no fault lost."""
    if not chosen:
        return "has enough, but the policy does not allow this many nodes"
    _, distance, _ = search.rank(nodes)
    _, chosen_distance, _ = search.rank(chosen)
    if distance > chosen_distance:
        pairs = len(nodes) ** 2
        return f"its mean distance is {distance / pairs:.1f}, against {chosen_distance / pairs:.1f}"
    return f"would do as well, and a tie goes to {numbered('node', chosen)}"
