"""Series that join pods to their hardware. Made from the report at each scrape, so none lingers."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from prometheus_client.metrics_core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from bayplan.api.report.v1.holdings_pb2 import HoldingsReport
from bayplan.api.report.v1.report_pb2 import Report
from bayplan.common.aio.latest import Latest
from bayplan.common.cpulist import format_cpulist
from bayplan.common.reports.view import FRESH, NOT_DEPLOYED
from bayplan.node.holdings.counting import cpu_nodes, device_key, units

_HOLDER = ["namespace", "pod", "container"]


class HoldingsCollector(Collector):
    """Gives Prometheus the series of the service's latest report."""

    def __init__(self, report: Latest[Report | None]) -> None:
        self._report = report

    def collect(self) -> Iterator[Metric]:
        holdings = (self._report.value or Report()).holdings
        yield from _holders(holdings)
        yield _identities(holdings)
        yield from _counts(holdings)
        sources = GaugeMetricFamily(
            "bayplan_podresources_source_up",
            "1 while a merged source answers, 0 while it is stale; absent if it is not deployed.",
            labels=["source"],
        )
        for source, freshness in sorted(holdings.sources.items()):
            if freshness != NOT_DEPLOYED:
                sources.add_metric([source], freshness == FRESH)
        yield sources


def _holders(report: HoldingsReport) -> Iterator[Metric]:
    devices: Counter[tuple[str, ...]] = Counter()
    cpus: Counter[tuple[str, ...]] = Counter()
    memory: Counter[tuple[str, ...]] = Counter()
    node_of = cpu_nodes(report.machine)
    for pod in report.pods:
        for container in pod.containers:
            holder = pod.pod.namespace, pod.pod.name, container.name
            for device in container.devices:
                nodes = format_cpulist(device.numa_nodes)
                name = "" if device.container_unknown else container.name
                devices[*holder[:2], name, device.resource, device.id, nodes] = 1
            by_node = defaultdict(list)
            for cpu in container.cpus:
                by_node[node_of.get(cpu)].append(cpu)
            for node, ids in by_node.items():
                cpus[*holder, format_cpulist(ids), _label(node)] = len(ids)
            for block in container.memory:
                memory[*holder, block.type, format_cpulist(block.numa_nodes)] += block.bytes
    yield _family(
        "bayplan_container_device",
        "1 for each device that a container holds.",
        [*_HOLDER, "resource", "device", "numa_node"],
        devices,
    )
    yield _family(
        "bayplan_container_exclusive_cpus",
        "How many CPUs a container has to itself on a NUMA node.",
        [*_HOLDER, "cpus", "numa_node"],
        cpus,
    )
    yield _family(
        "bayplan_container_pinned_memory_bytes",
        "Memory accounted to a container on particular NUMA nodes.",
        [*_HOLDER, "type", "numa_node"],
        memory,
    )


def _identities(report: HoldingsReport) -> Metric:
    held = {device_key(d) for pod in report.pods for each in pod.containers for d in each.devices}
    series: Counter[tuple[str, ...]] = Counter()
    for device in report.devices:
        if device_key(device) in held:
            vendor_ids = (device.attributes.get(name, "") for name in ("uuid", "pciBusID"))
            series[device.resource, device.id, device.physical_id, *vendor_ids] = 1
    return _family(
        "bayplan_device_info",
        "1 for each held device, with the other names that it goes by.",
        ["resource", "device", "id", "uuid", "pci_bus_id"],
        series,
    )


def _counts(report: HoldingsReport) -> Iterator[Metric]:
    capacity: Counter[tuple[str, ...]] = Counter()
    free: Counter[tuple[str, ...]] = Counter()
    unhealthy: Counter[tuple[str, ...]] = Counter()
    for unit in units(report):
        if unit.resource in report.partly_known_resources:
            continue
        place = unit.resource, _label(unit.numa_node)
        capacity[place] += unit.count
        free[place] += unit.count * unit.free
        unhealthy[place] += unit.count * (not unit.healthy)
    labels = ["resource", "numa_node"]
    yield _family("bayplan_resource_capacity", "Device ids, or exclusive CPUs.", labels, capacity)
    yield _family("bayplan_resource_free", "Those healthy and not held.", labels, free)
    yield _family("bayplan_resource_unhealthy", "Those unhealthy, held or not.", labels, unhealthy)


def _family(name: str, meaning: str, labels: list[str], values: Counter[tuple[str, ...]]) -> Metric:
    family = GaugeMetricFamily(name, meaning, labels=labels)
    for label_values, value in sorted(values.items()):
        family.add_metric(label_values, value)
    return family


def _label(numa_node: int | None) -> str:
    return "" if numa_node is None else str(numa_node)
