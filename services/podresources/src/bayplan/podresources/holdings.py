"""The report: who holds what, and every device of the node. No I/O."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from bayplan.api.report.v1.devices_pb2 import Device
from bayplan.api.report.v1.holdings_pb2 import (
    ContainerHoldings,
    HeldDevice,
    HoldingsReport,
    PodHoldings,
)
from bayplan.api.report.v1.types_pb2 import DOOR_DEVICE_PLUGIN, DOOR_DRA, MemoryBlock, PodRef
from bayplan.podresources.merge import Holder, MergedNode
from bayplan.podresources.topology_aware import cpu_nodes
from bayplan.wire import podresources_v1_pb2 as v1

DeviceKey = tuple[str, str, str]
NOT_OFFERED = "kubelet does not offer it: it is unhealthy or gone, or its plugin is not registered"


def device_key(device: Device | HeldDevice) -> DeviceKey:
    return device.resource, device.pool, device.id


def holds_something(container: ContainerHoldings) -> bool:
    return bool(container.cpus or container.memory_nodes or container.devices)


@dataclass(frozen=True)
class Unit:
    """One device id or one exclusive CPU."""

    resource: str
    numa_node: int | None
    healthy: bool
    held: bool

    @property
    def free(self) -> bool:
        return self.healthy and not self.held


def units(report: HoldingsReport) -> list[Unit]:
    containers = [container for pod in report.pods for container in pod.containers]
    held_cpus = {cpu for container in containers for cpu in container.cpus}
    held = {device_key(device) for container in containers for device in container.devices}
    node_of = cpu_nodes(report.machine)
    cpus = [
        Unit("cpu", node_of.get(cpu), True, cpu in held_cpus)
        for cpu in held_cpus.union(report.allocatable_cpus)
    ]
    return cpus + [
        Unit(
            device.resource,
            device.numa_node if device.HasField("numa_node") else None,
            device.healthy,
            device_key(device) in held,
        )
        for device in report.devices
    ]


def holdings_report(node: MergedNode, plugin_devices: Iterable[Device]) -> HoldingsReport:
    claims = _Claims(node)
    pods = [
        PodHoldings(
            pod=PodRef(namespace=holder.listed.namespace, name=holder.listed.name, uid=holder.uid),
            containers=[_container(holder, each, claims) for each in holder.listed.containers],
        )
        for holder in node.holders
    ]
    held = [device for pod in pods for container in pod.containers for device in container.devices]
    return HoldingsReport(
        pods=pods,
        devices=_all_devices(node, plugin_devices, held),
        allocatable_cpus=node.get_allocatable_cpus(),
        allocatable_memory=map(_block, node.get_allocatable_memory()),
        machine=node.knowledge.machine,
    )


class _Claims:
    """What the DRA driver knows and kubelet doesn't: a device's resource, node and request."""

    def __init__(self, node: MergedNode) -> None:
        report = node.knowledge.claims
        self._devices = {(report.driver, d.pool, d.id): d for d in report.devices}
        self._claimed = {
            (claim.namespace, claim.name, report.driver, each.pool, each.device): each
            for claim in report.claims
            for each in claim.devices
        }

    def held(self, claim: v1.DynamicResource, requests: set[str]) -> Iterator[HeldDevice]:
        for each in claim.claim_resources:
            key = each.driver_name, each.pool_name, each.device_name
            device = self._devices.get(key, Device())
            claimed = self._claimed.get((claim.claim_namespace, claim.claim_name, *key))
            if claimed and claimed.admin_access:
                continue
            # Kubelet lists the whole claim, also for a container that names one request of it.
            if claimed and not requests & {"", claimed.request, claimed.request.partition("/")[0]}:
                continue
            # Before 1.31 a device has only its CDI names: vendor.com/class=name.
            kind, _, name = (each.cdi_devices[0].name if each.cdi_devices else "").partition("=")
            resource = device.resource or (claimed.resource if claimed else "")
            yield HeldDevice(
                resource=resource or each.driver_name or kind,
                id=each.device_name or name,
                door=DOOR_DRA,
                numa_nodes=[device.numa_node] if device.HasField("numa_node") else [],
                claim=claim.claim_name,
                driver=each.driver_name,
                pool=each.pool_name,
            )


def _container(holder: Holder, listed: v1.ContainerResources, claims: _Claims) -> ContainerHoldings:
    memory = [_block(each) for each in listed.memory]
    nodes = {node for block in memory for node in block.numa_nodes}
    if placed := holder.placed.get(listed.name):
        nodes.update(placed.memory_nodes)
    devices = _plugin_devices(listed.devices)
    for claim in listed.dynamic_resources:
        devices += claims.held(claim, holder.requests_used(listed.name).get(claim.claim_name, {""}))
    return ContainerHoldings(
        name=listed.name,
        cpus=listed.cpu_ids,
        memory_nodes=sorted(nodes),
        memory=memory,
        devices=devices,
    )


def _plugin_devices(entries: Iterable[v1.ContainerDevices]) -> list[HeldDevice]:
    """One for each id; kubelet repeats an id for each of its NUMA nodes."""
    nodes: defaultdict[tuple[str, str], set[int]] = defaultdict(set)
    for entry in entries:
        for id_ in entry.device_ids:
            nodes[entry.resource_name, id_].update(node.ID for node in entry.topology.nodes)
    return [
        HeldDevice(resource=resource, id=id_, door=DOOR_DEVICE_PLUGIN, numa_nodes=sorted(on))
        for (resource, id_), on in sorted(nodes.items())
    ]


def _all_devices(
    node: MergedNode, plugin_devices: Iterable[Device], held: Iterable[HeldDevice]
) -> list[Device]:
    offered = {device_key(d): d for d in _plugin_devices(node.get_allocatable_devices())}
    devices = {device_key(d): _bare(d) for d in (*held, *offered.values())}
    devices |= {device_key(d): d for d in (*plugin_devices, *node.knowledge.claims.devices)}
    return [_as_kubelet_sees(devices[key], offered) for key in sorted(devices)]


def _bare(device: HeldDevice) -> Device:
    """Another vendor's device, of which only kubelet's few facts are known."""
    return Device(
        resource=device.resource,
        id=device.id,
        physical_id=device.id,
        door=device.door,
        healthy=True,
        numa_node=device.numa_nodes[0] if len(device.numa_nodes) == 1 else None,
        driver=device.driver,
        pool=device.pool,
    )


def _as_kubelet_sees(device: Device, offered: Mapping[DeviceKey, HeldDevice]) -> Device:
    if device.door == DOOR_DRA or not device.healthy or device_key(device) in offered:
        return device
    withdrawn = Device()
    withdrawn.CopyFrom(device)
    withdrawn.healthy, withdrawn.health_reason = False, NOT_OFFERED
    return withdrawn


def _block(memory: v1.ContainerMemory) -> MemoryBlock:
    nodes = [node.ID for node in memory.topology.nodes]
    return MemoryBlock(type=memory.memory_type, bytes=memory.size, numa_nodes=nodes)
