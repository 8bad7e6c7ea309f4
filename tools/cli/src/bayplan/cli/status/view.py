"""What `bayplan status` shows to people. All outside text passes through `printable`."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import groupby

from rich.console import RenderableType
from rich.text import Text

from bayplan.api.report.v1.holdings_pb2 import ContainerHoldings
from bayplan.api.report.v1.placements_pb2 import PodPlacement
from bayplan.cli.cluster.overview import Overview
from bayplan.cli.machine.picture import DrawnDevice, machine_picture
from bayplan.cli.nodes.attention import Item, pod_name
from bayplan.cli.nodes.figures import ResourceFigures, physical_devices
from bayplan.cli.nodes.reports import NodeReports
from bayplan.cli.output import counted, printable, some, table
from bayplan.cli.status.data import pods_in, versions
from bayplan.common.cpulist import format_cpulist
from bayplan.common.reports.view import NODE_SERVICES
from bayplan.node.holdings.counting import holds_something

# Without -o wide, the whole cluster should fit on a screen or two.
ITEMS_OF_A_KIND = 5
HOLDERS_OF_A_CLUSTER = 40
DEVICES_OF_A_CONTAINER = 8
_ENFORCEMENT = {
    "driver": "enforced by the driver",
    "bayplan": "enforced by bayplan",
    "counted": "only counted",
}
_STATES = ("unhealthy", "cordoned", "tainted", "stranded")


def cluster_view(overview: Overview, wide: bool) -> Iterator[RenderableType]:
    nodes, figures = overview.nodes, overview.figures
    yield from _attention(overview, wide)
    nowhere = [name for name in NODE_SERVICES if all(name in node.missing for node in nodes)]
    rows = [(n.name, *_in_use(n, figures[n.name]), _reports(n, nowhere)) for n in nodes]
    yield table(["NODE", "EXCLUSIVE CPUS", "DEVICES", "REPORTS"], rows)
    if nowhere:
        yield Text(f"Not deployed: {', '.join(nowhere)}", "dim")
    yield from _under_way(overview, wide)
    if len(nodes) > 1 and any(figures.values()):
        yield ""
        yield _totals([each for of_node in figures.values() for each in of_node])
    yield from _unmatched(figures)
    yield ""
    yield _holders(nodes, overview.namespace, wide)


def node_view(overview: Overview, wide: bool) -> Iterator[RenderableType]:
    node = overview.nodes[0]
    yield from _attention(overview, wide=True)
    yield Text.assemble((f"Node {printable(node.name)}", "bold"), "   reports: ", _reports(node))
    for caveat in node.caveats:
        yield Text(f"! {printable(caveat)}", "bold red")
    if node.orm.mode:
        settings = f"mode {node.orm.mode}, policy {node.orm.topology_policy}"
        yield Text(printable(f"Placement: {settings}, enforcement {node.orm.enforcement}"))
    for limit in node.dra.memory_limits:
        how = _ENFORCEMENT.get(limit.enforced_by, limit.enforced_by)
        why = f" ({limit.reason})" * bool(limit.reason)
        yield Text(printable(f"{limit.resource} {limit.id}: shares are {how}{why}"))
    yield from _under_way(overview, wide)
    yield ""
    tainted, full = overview.rule_taints(node), overview.full_places(node)
    devices = [
        DrawnDevice(
            device.resource,
            device.label,
            device.numa_node,
            [pod_name(pod) + " (waiting)" * node.waits(pod) for pod in device.holders],
            healthy=not device.fault,
            replicas=device.replicas,
            held=device.held,
            cordoned=device.cordoned,
            note="tainted"
            if (device.resource, device.id) in tainted
            else "no room"
            if device.taken
            and not (device.free or device.holders or device.fault or device.cordoned)
            else "stranded" * bool(device.free and (device.resource, device.numa_node) in full),
        )
        for device in physical_devices(node)
    ]
    if node.holdings.machine.cpus or devices:
        yield machine_picture(
            node.holdings.machine,
            devices=devices,
            cpu_holders=_cpu_holders(node),
            reserved_cpus=node.orm.reserved_cpus,
        )
    yield from _unmatched(overview.figures)
    yield ""
    yield _holders([node], overview.namespace, wide)


def _attention(overview: Overview, wide: bool) -> Iterator[RenderableType]:
    items = overview.attention
    yield _items(items, wide) if items else Text("Nothing needs attention.", "green")
    for resources, waiting in overview.queues.items():
        pods = some(waiting, None if wide else 3)
        wanted = " and ".join("CPUs" if each == "cpu" else each for each in resources)
        yield Text(printable(f"In the queue for {wanted}, which other pods hold: {pods}"))
    for caveat in overview.caveats:
        yield Text(f"! {caveat}", "yellow")
    yield ""


def _under_way(overview: Overview, wide: bool) -> Iterator[RenderableType]:
    """The release, or each of several during an upgrade; and an edit of the inventory."""
    most = None if wide else 3
    running: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for node in overview.nodes:
        for service, version in versions(node).items():
            running[version][service].append(node.name)
    for version, services in sorted(running.items()):
        where = "; ".join(f"{name} on {some(nodes, most)}" for name, nodes in services.items())
        yield Text(printable(f"Version {version}" + f": {where}" * (len(running) > 1)), "dim")
    if late := [node.name for node in overview.nodes if overview.awaiting_inventory(node)]:
        message = f"An edit of the inventory is on its way to {some(late, most)}"
        yield Text(printable(message), "yellow")


def _items(items: Sequence[Item], wide: bool) -> RenderableType:
    rows: list[tuple[object, ...]] = []
    for kind, of_kind in groupby(items, key=lambda item: item.kind):
        nodes_of = defaultdict(list)  # What many nodes have in common is said once.
        for item in of_kind:
            nodes_of[item.sentence].append(item.node or "-")
        label = Text(printable(kind), "bold red")
        lines = [(label, some(on, None if wide else 2), what) for what, on in nodes_of.items()]
        rows += lines if wide else lines[:ITEMS_OF_A_KIND]
        if not wide and (more := len(lines[ITEMS_OF_A_KIND:])):
            rows.append((label, "", f"and {more} more, which -o wide lists"))
    return table(["NEEDS ATTENTION", "NODE", "WHAT"], rows)


def _in_use(node: NodeReports, figures: Sequence[ResourceFigures]) -> tuple[str, str]:
    # Shares and groups draw on the same devices, so what is not held need not be free.
    drawn_on = {each.resource for each in node.holdings.devices if each.taken}

    def held(each: ResourceFigures) -> str:
        if each.total is None:
            return f"{each.held} held, of an unknown total"
        states = [f"{count} {state}" for state in _STATES if (count := getattr(each, state))]
        free = [f"{each.free} free"] * (each.name in drawn_on and each.free is not None)
        trouble = ", ".join(free + states)
        share = f"{'?' if each.held is None else each.held}/{each.total} held"
        return (share if each.total else "0") + f" ({trouble})" * bool(trouble)

    cpus = next((held(each) for each in figures if each.name == "cpu"), "-")
    devices = [f"{each.name} {held(each)}" for each in figures if each.name != "cpu"]
    return cpus, ", ".join(devices) or "-"


def _totals(figures: Sequence[ResourceFigures]) -> RenderableType:
    def total(of_nodes: list[ResourceFigures], column: str) -> str:
        values = [getattr(each, column) for each in of_nodes]
        known = sum(filter(None, values))
        return str(known) if None not in values else f"{known}+" if known else "?"

    by_name = defaultdict(list)
    for each in sorted(figures, key=lambda each: (each.name != "cpu", each.name)):
        by_name["exclusive CPUs" if each.name == "cpu" else each.name].append(each)
    columns = ["total", "held", "free", "unhealthy", "cordoned"]
    columns += [name for name in _STATES[2:] if any(getattr(each, name) for each in figures)]
    rows = [(name, *(total(all_, column) for column in columns)) for name, all_ in by_name.items()]
    return table(["RESOURCE", *map(str.upper, columns)], rows)


def _unmatched(figures: dict[str, list[ResourceFigures]]) -> Iterator[RenderableType]:
    """Of a cluster, only the resources that no node has: most devices are on some nodes alone."""
    found = {each.name for of_node in figures.values() for each in of_node if each.total != 0}
    reasons = {each.name: each.reason for of_node in figures.values() for each in of_node}
    for name in sorted(reasons.keys() - found):
        yield Text(printable(f"{name} matches nothing: {reasons[name]}"), "yellow")


def _reports(node: NodeReports, nowhere: Collection[str] = ()) -> Text:
    if node.ready is False:
        return Text("NotReady", "bold red")
    parts = [
        Text(f"{state}: {printable(', '.join(names))}", "bold red")
        for state, names in (("STALE", node.stale), ("UNKNOWN", node.unknown))
        if names
    ] or [Text("fresh", "green")] * bool(node.deployed)
    if missing := [name for name in node.missing if name not in nowhere]:
        parts.append(Text(f"not deployed: {', '.join(missing)}", "yellow"))
    return Text("; ").join(parts) or Text("none", "yellow")


def _cpu_holders(node: NodeReports) -> dict[int, str]:
    return {
        cpu: pod_name(pod.pod) + f" ({container.name})" * (len(pod.containers) > 1)
        for pod in node.holdings.pods
        for container in pod.containers
        for cpu in container.cpus
    }


def _holders(nodes: Sequence[NodeReports], namespace: str | None, wide: bool) -> RenderableType:
    headings = ["NAMESPACE", "POD", "CONTAINER", "NODE", "CPUS", "MEMORY NODES", "DEVICES", "UID"]
    rows = [row for node in nodes for row in _holder_rows(node, namespace, wide)]
    if not rows:
        where = f" in namespace {printable(namespace)}" if namespace else ""
        return Text(f"No pod{where} is known to hold a device or an exclusive CPU.")
    if len(rows) > HOLDERS_OF_A_CLUSTER and len(nodes) > 1 and not (wide or namespace):
        advice = "`bayplan status NODE`, -n NAMESPACE or -o wide lists them"
        return Text(f"{counted(len(rows), 'container')} hold devices or exclusive CPUs; {advice}.")
    columns = len(headings) - (not wide)
    return table(headings[:columns], [row[:columns] for row in rows])


def _holder_rows(node: NodeReports, namespace: str | None, wide: bool) -> Iterator[Sequence[str]]:
    labels = {(device.resource, device.id): device.label for device in physical_devices(node)}
    placements = {(pod_name(each.pod), each.pod.uid): each for each in node.orm.pods}
    for pod in pods_in(node, namespace):
        placement = placements.get((pod_name(pod.pod), pod.pod.uid))
        refused = placement is not None and not placement.admitted
        for container in pod.containers:
            if wide or holds_something(container):
                yield (
                    pod.pod.namespace,
                    pod.pod.name,
                    container.name or "?",
                    node.name,
                    "refused" if refused else _cpus(container, placement, wide),
                    format_cpulist(container.memory_nodes) or ("-" if refused else "any"),
                    _devices(container, labels, wide, node.waits(pod.pod)) or "-",
                    pod.pod.uid or "-",
                )


def _cpus(container: ContainerHoldings, placement: PodPlacement | None, wide: bool) -> str:
    if not container.cpus:
        return f"set by {container.cpu_driver}" if container.cpu_driver else "shared"
    placed = [c for c in placement.containers if c.name == container.name] if placement else []
    claims = ", ".join(dict.fromkeys(each.claim for c in placed for each in c.claims))
    source = (f" (claim {claims})" if wide else " (claim)") * bool(claims)
    return format_cpulist(container.cpus) + source


def _devices(
    container: ContainerHoldings, labels: Mapping[tuple[str, str], str], wide: bool, waits: bool
) -> str:
    by_resource: dict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
    for device in container.devices:
        label = labels.get((device.resource, device.physical_id), device.physical_id)
        facts = [f"claim {device.claim}"] * bool(wide and device.claim)
        facts += [f"NUMA {format_cpulist(device.numa_nodes)}"] * bool(wide and device.numa_nodes)
        facts += ["perhaps another container's"] * device.container_unknown + ["waiting"] * waits
        by_resource[device.resource][label, ", ".join(facts)] += 1

    def described(devices: Counter[tuple[str, str]]) -> str:
        names = [
            id_ + f" x{count}" * (count > 1) + f" ({facts})" * bool(facts)
            for (id_, facts), count in devices.items()
        ]
        return some(names, None if wide else DEVICES_OF_A_CONTAINER)

    return "; ".join(f"{resource}: {described(held)}" for resource, held in by_resource.items())
