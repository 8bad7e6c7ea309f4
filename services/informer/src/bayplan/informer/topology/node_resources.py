"""What a node has and who holds it, gathered from whichever of its reports there are."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from bayplan.api.report.v1.devices_pb2 import Device
from bayplan.api.report.v1.holdings_pb2 import HoldingsReport
from bayplan.api.report.v1.placements_pb2 import PlacementsReport
from bayplan.api.report.v1.types_pb2 import Machine, MemoryBlock
from bayplan.common.kube.objects import Key
from bayplan.common.reports.view import ReportView
from bayplan.node.holdings.counting import device_key
from bayplan.node.holdings.from_reports import report_of
from bayplan.placement.request import peak

Place = tuple[str, int]
"""A resource on a NUMA node."""
_MEMORY_TYPE = re.compile(r"memory|hugepages-[0-9]{1,6}[KMG]i")
_DEVICE_RESOURCE = re.compile(r"[a-z0-9.-]{1,253}/[A-Za-z0-9._-]{1,63}")
MAX_BYTES = (1 << 63) - 1


@dataclass(frozen=True)
class NodeResources:
    """A node's amounts by NUMA node: all that there is, what pods may have, and what is free."""

    machine: Machine
    orm: PlacementsReport
    """Empty unless the ORM is placing pods."""
    holdings: HoldingsReport | None
    exclusive_cpus: Mapping[Key, set[int]]
    capacity: Counter[Place]
    allocatable: Counter[Place]
    available: Counter[Place]


def read_node_resources(reports: Mapping[str, ReportView]) -> NodeResources | None:
    """None until some report describes the machine."""
    orm, merged = report_of(reports, "orm").placements, report_of(reports, "podresources")
    holdings, claims = merged.holdings, report_of(reports, "dra-driver").claims
    machine = orm.machine if orm.machine.cpus else holdings.machine
    if not machine.cpus:
        return None
    if orm.mode == "observe":
        orm = PlacementsReport()

    exclusive: defaultdict[Key, set[int]] = defaultdict(set)
    for source in (holdings.pods, orm.pods):
        for pod in source:
            for container in pod.containers:
                exclusive[Key(pod.pod.namespace, pod.pod.name)].update(container.cpus)
    node_of = {cpu.id: cpu.numa_node for cpu in machine.cpus if cpu.HasField("numa_node")}
    offered = set(orm.allocatable_cpus if orm.mode else holdings.allocatable_cpus or node_of)

    def cpus(ids: Iterable[int]) -> Counter[Place]:
        return Counter(("cpu", node_of[cpu]) for cpu in ids if cpu in node_of)

    memory = _memory_capacity(machine)
    blocks = orm.allocatable_memory or holdings.allocatable_memory
    usable = _spread(blocks, memory) & memory if blocks else _without_huge_pages(memory)

    # podresources knows of every vendor's devices, but a door's own report is the sooner.
    doors = (*report_of(reports, "device-plugin").devices.devices, *claims.devices)
    # Where one entry stands for many replicas, two reports may have chosen different entries.
    summed = {d.resource for d in (*holdings.devices, *doors) if d.unlisted_ids}
    summed &= {d.resource for d in doors}
    others = (d for d in holdings.devices if d.resource not in summed)
    devices = {device_key(d): d for d in (*others, *doors)}
    held = {
        device_key(each)
        for pod in holdings.pods
        for container in pod.containers
        for each in container.devices
    }
    held |= {key for key, device in devices.items() if device.taken}
    held |= {
        (each.resource, each.pool, each.device)
        for claim in claims.claims
        for each in claim.devices
        if not each.admin_access
    }
    healthy = _count(device for device in devices.values() if device.healthy)
    taken = Counter(
        (device.resource, device.numa_node)
        for key, device in devices.items()
        if key in held and device.healthy and device.HasField("numa_node")
    )
    allocatable = cpus(offered) + usable + healthy
    available = (
        cpus(offered.difference(*exclusive.values()))
        + (usable - _held_memory(orm, holdings, usable))
        + (healthy - taken)
    )
    # A claim holds its amounts from Prepare on, before its pod has a container to show for them.
    for offer in orm.numa_offers:
        for name, size in offer.capacity.items():
            place, left = (name, offer.numa_node), size - offer.claimed.get(name, 0)
            available[place] = max(min(available[place], left), 0)
    return NodeResources(
        machine=machine,
        orm=orm,
        holdings=holdings if merged.HasField("holdings") else None,
        exclusive_cpus={pod: ids & node_of.keys() for pod, ids in exclusive.items() if ids},
        capacity=cpus(node_of) + memory + _count(devices.values()),
        allocatable=allocatable,
        available=available,
    )


def _count(devices: Iterable[Device]) -> Counter[Place]:
    """A device on no NUMA node is in no zone, which the scheduler reads as "fits anywhere"."""
    counts = Counter[Place]()
    for device in devices:
        if device.HasField("numa_node") and _DEVICE_RESOURCE.fullmatch(device.resource):
            counts[device.resource, device.numa_node] += 1 + device.extra_held + device.unlisted_ids
    return counts


def _memory_capacity(machine: Machine) -> Counter[Place]:
    return Counter(
        {
            (kind, node.id): min(size, MAX_BYTES)
            for node in machine.numa_nodes
            for kind, size in node.memory_capacity.items()
            if _MEMORY_TYPE.fullmatch(kind)
        }
    )


def _without_huge_pages(capacity: Counter[Place]) -> Counter[Place]:
    pages: Counter[Place] = Counter()
    for (kind, node), size in capacity.items():
        pages["memory", node] += 0 if kind == "memory" else size
    return capacity - pages


def _spread(blocks: Iterable[MemoryBlock], room: Counter[Place]) -> Counter[Place]:
    """A block on several nodes fills them in order, which is how kubelet keeps its account."""
    taken: Counter[Place] = Counter()
    for block in blocks:
        left, nodes = block.bytes, sorted(set(block.numa_nodes))
        for node in nodes:
            place = block.type, node
            size = left if node == nodes[-1] else min(left, max(room[place] - taken[place], 0))
            taken[place] += size
            left -= size
    return taken


def _held_memory(
    orm: PlacementsReport, holdings: HoldingsReport, usable: Counter[Place]
) -> Counter[Place]:
    held: Counter[Place] = Counter()
    placed = set()
    for pod in orm.pods:
        most = peak((each.init, _spread(each.memory, usable)) for each in pod.containers)
        held.update(most)
        if most:
            placed.add((pod.pod.namespace, pod.pod.name))
    others = (pod for pod in holdings.pods if (pod.pod.namespace, pod.pod.name) not in placed)
    blocks = [block for pod in others for each in pod.containers for block in each.memory]
    return held + _spread(sorted(blocks, key=lambda block: len(block.numa_nodes)), usable - held)
