"""Sums over a HoldingsReport."""

from dataclasses import dataclass, replace

from bayplan.api.report.v1.devices_pb2 import Device
from bayplan.api.report.v1.holdings_pb2 import ContainerHoldings, HeldDevice, HoldingsReport
from bayplan.api.report.v1.types_pb2 import Machine

DeviceKey = tuple[str, str, str]
MAX_LISTED_IDS = 2048
"""A report with more ids than this lets one entry stand for many: see `Device.unlisted_ids`."""


def device_key(device: Device | HeldDevice) -> DeviceKey:
    return device.resource, device.pool, device.id


def holds_something(container: ContainerHoldings) -> bool:
    return bool(container.cpus or container.memory_nodes or container.devices)


def cpu_nodes(machine: Machine) -> dict[int, int | None]:
    """Each CPU's NUMA node."""
    return {cpu.id: cpu.numa_node if cpu.HasField("numa_node") else None for cpu in machine.cpus}


@dataclass(frozen=True)
class Unit:
    """One device id or one exclusive CPU."""

    resource: str
    numa_node: int | None
    healthy: bool
    held: bool
    count: int = 1
    """More for a claim on several replicas, or the free ones that a long report omits."""

    @property
    def free(self) -> bool:
        return self.healthy and not self.held


def cpu_units(report: HoldingsReport) -> list[Unit]:
    held = {cpu for pod in report.pods for container in pod.containers for cpu in container.cpus}
    node_of, every = cpu_nodes(report.machine), held.union(report.allocatable_cpus)
    return [Unit("cpu", node_of.get(cpu), True, cpu in held) for cpu in every]


def units(report: HoldingsReport) -> list[Unit]:
    containers = (container for pod in report.pods for container in pod.containers)
    held = {device_key(device) for container in containers for device in container.devices}
    devices = [
        Unit(
            device.resource,
            device.numa_node if device.HasField("numa_node") else None,
            device.healthy,
            device.taken or device_key(device) in held,
            1 + device.extra_held,
        )
        for device in report.devices
    ]
    unlisted = [
        replace(unit, held=False, count=device.unlisted_ids)
        for unit, device in zip(devices, report.devices, strict=True)
        if device.unlisted_ids
    ]
    return cpu_units(report) + devices + unlisted


def full_numa_nodes(report: HoldingsReport) -> set[int]:
    """The NUMA nodes whose exclusive CPUs are all held."""
    cpus = cpu_units(report)
    with_room = {each.numa_node for each in cpus if each.free}
    return {each.numa_node for each in cpus if each.numa_node is not None} - with_room


def resources_with_a_place(report: HoldingsReport) -> set[str]:
    """The resources for which it matters which CPUs a pod has.

    Where there is one NUMA node, bayplan puts every device on it, also a `count` or /dev/fuse.
    """
    devices, several = report.devices, len(report.machine.numa_nodes) > 1
    own = {
        each.resource
        for each in devices
        if several
        or not each.hardware  # It is another vendor's, and is where that vendor says.
        or each.attributes.keys() & {"pcieRoot", "pciBusID"}
        or each.attributes.get("type") == "gpu"
    }
    return own | {each.resource for each in devices for part in each.parts if part.resource in own}
