"""What `bayplan status` shows. All outside text passes through `printable`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from rich.console import RenderableType
from rich.text import Text

from bayplan.api.report.v1.holdings_pb2 import ContainerHoldings, HeldDevice, PodHoldings
from bayplan.api.report.v1.types_pb2 import DOOR_DRA
from bayplan.cli.machine.picture import DrawnDevice, machine_picture
from bayplan.cli.nodes.reports import NodeReports
from bayplan.cli.output import printable, table
from bayplan.common.cpulist import format_cpulist
from bayplan.node.holdings.counting import device_key, holds_something, units


def status_data(nodes: Sequence[NodeReports], namespace: str | None) -> dict[str, object]:
    def container_data(container: ContainerHoldings) -> dict[str, object]:
        return {
            "name": container.name,
            "cpus": list(container.cpus),
            "memory_nodes": list(container.memory_nodes),
            "devices": [{"resource": each.resource, "id": each.id} for each in container.devices],
        }

    def pod_data(pod: PodHoldings) -> dict[str, object]:
        containers = [container_data(container) for container in pod.containers]
        return {"namespace": pod.pod.namespace, "name": pod.pod.name, "containers": containers}

    return {
        "nodes": [
            {"name": node.name, "pods": [pod_data(pod) for pod in _pods(node, namespace)]}
            for node in nodes
        ]
    }


def cluster_view(
    nodes: Sequence[NodeReports], namespace: str | None, wide: bool
) -> Iterator[RenderableType]:
    rows = [(node.name, *_in_use(node), _reports(node)) for node in nodes]
    yield table(["NODE", "EXCLUSIVE CPUS", "DEVICES", "REPORTS"], rows)
    yield ""
    yield _holders(nodes, namespace, wide)


def node_view(node: NodeReports, namespace: str | None, wide: bool) -> Iterator[RenderableType]:
    holdings = node.holdings
    cpu_holders: dict[int, str] = {}
    device_holders = defaultdict(list)
    for pod in holdings.pods:
        for container in pod.containers:
            name = f"{pod.pod.namespace}/{pod.pod.name}"
            name += f" ({container.name})" * (len(pod.containers) > 1)
            cpu_holders |= dict.fromkeys(container.cpus, name)
            for held in container.devices:
                device_holders[device_key(held)].append(name)
    devices = [
        DrawnDevice(
            device.resource,
            device.id,
            device.numa_node if device.HasField("numa_node") else None,
            device_holders[device_key(device)],
            device.healthy,
        )
        for device in holdings.devices
    ]
    placements = node.report("orm").placements
    yield Text.assemble((f"Node {printable(node.name)}", "bold"), "   reports: ", _reports(node))
    for caveat in node.caveats:
        yield Text(f"! {printable(caveat)}", "bold red")
    if placements.mode:
        settings = f"mode {placements.mode}, policy {placements.topology_policy}"
        yield Text(printable(f"Placement: {settings}, enforcement {placements.enforcement}"))
    yield ""
    if holdings.machine.cpus or devices:
        yield machine_picture(
            holdings.machine,
            devices=devices,
            cpu_holders=cpu_holders,
            reserved_cpus=placements.reserved_cpus,
        )
        yield ""
    yield _holders([node], namespace, wide)
    if sick := [(d.resource, d.id, d.health_reason) for d in holdings.devices if not d.healthy]:
        yield ""
        yield table(["RESOURCE", "UNHEALTHY DEVICE", "REASON"], sick)


def _pods(node: NodeReports, namespace: str | None) -> list[PodHoldings]:
    return [pod for pod in node.holdings.pods if namespace in (None, pod.pod.namespace)]


def _in_use(node: NodeReports) -> tuple[str, str]:
    total, held, unhealthy = Counter[str](), Counter[str](), Counter[str]()
    for unit in units(node.holdings):
        total[unit.resource] += 1
        held[unit.resource] += unit.held
        unhealthy[unit.resource] += not unit.healthy
    counts = {
        name: f"{held[name]}/{total[name]}"
        + (f" ({unhealthy[name]} unhealthy)" if unhealthy[name] else "")
        for name in total
    }
    cpus = counts.pop("cpu", "-")
    devices = ", ".join(f"{name} {count}" for name, count in counts.items())
    return cpus, devices or ("-" if node.knows_holders else "unknown")


def _reports(node: NodeReports) -> Text:
    parts = [
        Text(f"{state}: {printable(', '.join(names))}", style)
        for state, names, style in (
            ("STALE", node.stale, "bold red"),
            ("UNKNOWN", node.unknown, "bold red"),
            ("not deployed", node.missing, "yellow"),
        )
        if names
    ]
    return Text("; ").join(parts) or Text("fresh", "green")


def _holders(nodes: Sequence[NodeReports], namespace: str | None, wide: bool) -> RenderableType:
    headings = ["NAMESPACE", "POD", "CONTAINER", "NODE", "CPUS", "MEMORY NODES", "DEVICES", "UID"]
    rows = [
        (
            pod.pod.namespace,
            pod.pod.name,
            container.name,
            node.name,
            format_cpulist(container.cpus) or "shared",
            format_cpulist(container.memory_nodes) or "any",
            describe_devices(container.devices, wide) or "-",
            pod.pod.uid or "-",
        )
        for node in nodes
        for pod in _pods(node, namespace)
        for container in pod.containers
        if wide or holds_something(container)
    ]
    if not rows:
        where = f" in namespace {printable(namespace)}" if namespace else ""
        return Text(f"No pod{where} is known to hold a device or an exclusive CPU.")
    columns = len(headings) - (not wide)
    return table(headings[:columns], [row[:columns] for row in rows])


def describe_devices(devices: Iterable[HeldDevice], wide: bool) -> str:
    by_resource = defaultdict(list)
    for device in devices:
        facts = [f"claim {device.claim}"] if device.door == DOOR_DRA else []
        facts += [f"NUMA {format_cpulist(device.numa_nodes)}"] if device.numa_nodes else []
        detail = f" ({', '.join(facts)})" if wide and facts else ""
        by_resource[device.resource].append(device.id + detail)
    return "; ".join(f"{resource}: {', '.join(ids)}" for resource, ids in by_resource.items())
