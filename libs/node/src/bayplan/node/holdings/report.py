"""A merged node as a HoldingsReport: who holds what, and every device of the node."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from bayplan.api.report.v1.claims_pb2 import ClaimedDevice
from bayplan.api.report.v1.devices_pb2 import Device
from bayplan.api.report.v1.holdings_pb2 import (
    ContainerHoldings,
    HeldDevice,
    HoldingsReport,
    PodHoldings,
)
from bayplan.api.report.v1.types_pb2 import DOOR_DEVICE_PLUGIN, DOOR_DRA, MemoryBlock, PodRef
from bayplan.common.kube.objects import Key
from bayplan.node.claims import WHOLE_CLAIM, ClaimDevice, includes, requests_used
from bayplan.node.holdings.counting import device_key
from bayplan.node.holdings.merge import Knowledge, MergedNode, MergedPod
from bayplan.wire import podresources_v1_pb2 as v1

NOT_OFFERED = "kubelet does not offer it: it is unhealthy or gone, or its plugin is not registered"
NOT_PUBLISHED = "it is held, but the DRA driver no longer finds it"
ORM_DRIVER = "cpus.bayplan.dev"
OTHER_CPU_DRIVERS = ("dra.cpu",)


def holdings_report(node: MergedNode) -> HoldingsReport:
    devices = _HeldDevices(node.knowledge)
    pods = [
        PodHoldings(
            pod=PodRef(namespace=holder.listed.namespace, name=holder.listed.name, uid=holder.uid),
            containers=[_container(holder, each, devices) for each in holder.listed.containers],
        )
        for holder in node.holders
    ]
    held = [device for pod in pods for container in pod.containers for device in container.devices]
    claimed = {device.resource for device in held if device.door == DOOR_DRA}
    own = {device.resource for device in held if devices.is_own_claim(device)}
    return HoldingsReport(
        pods=pods,
        devices=_all_devices(node, held),
        allocatable_cpus=node.allocatable_cpus,
        allocatable_memory=map(_block, node.allocatable_memory),
        machine=node.knowledge.machine,
        partly_known_resources=sorted(claimed - own),
    )


class _HeldDevices:
    """Adds what the doors know to kubelet's entries: a device's resource, id and NUMA node."""

    def __init__(self, knowledge: Knowledge) -> None:
        claims = knowledge.claims
        self._driver = claims.driver
        self._plugin_devices = {(d.resource, d.id): d for d in knowledge.devices.devices}
        self._dra_devices = {(claims.driver, d.pool, d.id): d for d in claims.devices}
        self._claimed: defaultdict[ClaimDevice, list[ClaimedDevice]] = defaultdict(list)
        for claim in claims.claims:
            for each in claim.devices:
                name = Key(claim.namespace, claim.name)
                self._claimed[ClaimDevice(name, claims.driver, each.pool, each.device)].append(each)
        self._requests = {
            **knowledge.device_requests,
            **{key: [each.request for each in all_] for key, all_ in self._claimed.items()},
        }

    def is_own_claim(self, device: HeldDevice) -> bool:
        return bool(device.driver) and device.driver == self._driver

    def by_plugin(self, entries: Iterable[v1.ContainerDevices]) -> Iterator[HeldDevice]:
        for held in _plugin_devices(entries):
            known = self._plugin_devices.get((held.resource, held.id), Device())
            held.physical_id = known.physical_id or held.id
            yield held

    def by_claim(self, claim: v1.DynamicResource, used: set[str]) -> Iterator[HeldDevice]:
        """Kubelet lists the whole claim, also for a container that uses only some requests."""
        name = Key(claim.claim_namespace, claim.claim_name)
        for each in claim.claim_resources:
            key = ClaimDevice(name, each.driver_name, each.pool_name, each.device_name)
            claimed, requests = self._claimed.get(key, ()), self._requests.get(key)
            if claimed and all(grant.admin_access for grant in claimed):
                continue
            if requests and not any(includes(used, request) for request in requests):
                continue
            known = self._dra_devices.get(key[1:], Device())
            # Before 1.31 a device has only its CDI names: vendor.com/class=name.
            kind, _, cdi = (each.cdi_devices[0].name if each.cdi_devices else "").partition("=")
            resource = known.resource or (claimed[0].resource if claimed else "")
            yield HeldDevice(
                resource=resource or each.driver_name or kind,
                id=each.device_name or cdi,
                physical_id=known.physical_id or each.device_name or cdi,
                door=DOOR_DRA,
                numa_nodes=[known.numa_node] if known.HasField("numa_node") else [],
                claim=claim.claim_name,
                driver=each.driver_name,
                pool=each.pool_name,
                container_unknown=requests is None and WHOLE_CLAIM not in used,
            )


def _container(
    holder: MergedPod, listed: v1.ContainerResources, devices: _HeldDevices
) -> ContainerHoldings:
    memory = [_block(each) for each in listed.memory]
    nodes = {node for block in memory for node in block.numa_nodes}
    if placed := holder.placed.get(listed.name):
        nodes.update(placed.memory_nodes)
    used = requests_used(holder.api_pod, listed.name) if holder.api_pod else {}
    # Kubelet repeats a claim for each request that is named, and its devices after a reboot.
    claimed = {
        (device.claim, *device_key(device)): device
        for claim in listed.dynamic_resources
        for device in devices.by_claim(claim, used.get(claim.claim_name, {WHOLE_CLAIM}))
        if device.driver != ORM_DRIVER  # Those are the CPUs and memory, which the ORM reports.
    }.values()
    return ContainerHoldings(
        name=listed.name,
        cpus=listed.cpu_ids,
        memory_nodes=sorted(nodes),
        memory=memory,
        devices=[*devices.by_plugin(listed.devices), *claimed],
        cpu_driver=next((d.driver for d in claimed if d.driver in OTHER_CPU_DRIVERS), ""),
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


def _all_devices(node: MergedNode, held: Sequence[HeldDevice]) -> list[Device]:
    claims = node.knowledge.claims
    offered = _plugin_devices(_listed(node, held))
    devices = {device_key(d): _bare(d) for d in (*held, *offered)}
    for key, device in devices.items():
        if device.driver and device.driver == claims.driver:
            devices[key] = _unhealthy(device, NOT_PUBLISHED)
    devices |= {device_key(d): d for d in (*node.knowledge.devices.devices, *claims.devices)}
    for key in devices.keys() - map(device_key, offered) if node.totals else ():
        if devices[key].door == DOOR_DEVICE_PLUGIN and devices[key].healthy:
            devices[key] = _unhealthy(devices[key], NOT_OFFERED)
    return [devices[key] for key in sorted(devices)]


def _listed(node: MergedNode, held: Iterable[HeldDevice]) -> Iterator[v1.ContainerDevices]:
    """What kubelet offers, without the replicas that the device plugin's report only counts."""
    reported = node.knowledge.devices.devices
    counted = {d.resource for d in reported if d.unlisted_ids}
    named = {(d.resource, d.id) for d in reported} | {(d.resource, d.id) for d in held}
    for entry in node.totals.devices if node.totals else ():
        name = entry.resource_name
        if ids := [i for i in entry.device_ids if name not in counted or (name, i) in named]:
            yield v1.ContainerDevices(resource_name=name, device_ids=ids, topology=entry.topology)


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


def _unhealthy(device: Device, reason: str) -> Device:
    copy = Device()
    copy.CopyFrom(device)
    copy.healthy, copy.health_reason = False, reason
    return copy


def _block(memory: v1.ContainerMemory) -> MemoryBlock:
    nodes = [node.ID for node in memory.topology.nodes]
    return MemoryBlock(type=memory.memory_type, bytes=memory.size, numa_nodes=nodes)
