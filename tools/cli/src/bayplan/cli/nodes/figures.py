"""A node's devices and resources, counted: how many there are, and how many are held. No I/O."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field, replace

from bayplan.api.report.v1.types_pb2 import DOOR_DRA, DOOR_UNSPECIFIED, Door, PodRef
from bayplan.cli.nodes.reports import NodeReports
from bayplan.common.reports.view import NODE_SERVICES
from bayplan.hardware.device import readable_name
from bayplan.node.holdings.counting import cpu_units, device_key

Place = tuple[str, int]
"""A resource and a NUMA node."""


@dataclass(kw_only=True)
class PhysicalDevice:
    """One device with all its replicas."""

    resource: str
    id: str
    """The id that `bayplan devices` prints."""
    full_id: str = ""
    """The whole name, where that id is only its end."""
    door: Door.ValueType = DOOR_UNSPECIFIED
    numa_node: int | None = None
    hardware: Sequence[str] = ()
    names: set[str] = field(default_factory=set)
    """Its ids at kubelet, or its names in a ResourceSlice."""
    replicas: int = 0
    fault: str = ""
    withheld: str = ""
    """Why another resource or door has its hardware, whose holders are not among its own."""
    cordoned: bool = False
    holders: list[PodRef] = field(default_factory=list)
    """A pod once for each id that it holds."""
    parts: Sequence[tuple[str, str]] = ()
    """Of a share or a group: the resource and id of each device that it stands for."""
    taken: int = 0
    """The replicas that are not free because another resource has the same memory or member."""
    held: int = 0
    """In replicas. One that several pods share counts once."""

    def __str__(self) -> str:
        return f"{self.label} of {self.resource}"

    @property
    def key(self) -> tuple[str, str]:
        return self.resource, self.id

    @property
    def label(self) -> str:
        return readable_name(self.id, self.full_id)

    @property
    def free(self) -> int:
        return 0 if self.fault or self.cordoned else self.replicas - self.held - self.taken


@dataclass(frozen=True, kw_only=True)
class ResourceFigures:
    """In replicas, or in CPUs for "cpu". None stands for a figure that nothing tells."""

    name: str
    total: int | None
    held: int | None
    unhealthy: int = 0
    cordoned: int = 0
    tainted: int = 0
    """Devices that a DeviceTaintRule keeps pods off."""
    free: int | None = None
    stranded: int = 0
    """Those of the free ones whose NUMA node has no CPU left for an aligned pod."""
    reason: str = ""
    """Why the resource matches nothing on this node."""


def physical_devices(node: NodeReports) -> list[PhysicalDevice]:
    items = [item for service in NODE_SERVICES for item in node.report(service).attention]
    cordons = {(item.resource, item.id) for item in items if item.kind == "device-cordoned"}
    devices: dict[tuple[str, str, str], PhysicalDevice] = {}
    containers = (container for pod in node.holdings.pods for container in pod.containers)
    held_ids = {device_key(each) for container in containers for each in container.devices}
    for each in node.holdings.devices:
        id_ = each.physical_id or each.id
        parts = [(part.resource, part.physical_id) for part in each.parts]
        device = devices.setdefault(
            (each.resource, each.pool, id_),
            PhysicalDevice(
                resource=each.resource,
                id=id_,
                full_id=each.attributes.get("fullId", ""),
                door=each.door,
                hardware=each.hardware,
                numa_node=each.numa_node if each.HasField("numa_node") else None,
                parts=parts,
                withheld=each.withheld,
                cordoned=not cordons.isdisjoint(parts or [(each.resource, id_)]),
            ),
        )
        device.names.add(each.id)
        device.replicas += 1 + each.extra_held + each.unlisted_ids
        device.taken += each.taken and device_key(each) not in held_ids
        device.held += (1 + each.extra_held) * (device_key(each) in held_ids)
        if not each.healthy and not device.cordoned:
            device.fault = device.fault or each.health_reason or "no reason is given"
    for pod in node.holdings.pods:
        # Containers may share a claim, and an init container hands its device on.
        shares = {(d.resource, d.pool, d.id, d.claim): d for c in pod.containers for d in c.devices}
        for held in shares.values():
            if found := devices.get((held.resource, held.pool, held.physical_id or held.id)):
                behind = (devices.get((name, held.pool, id_)) for name, id_ in found.parts)
                for used in filter(None, [found, *behind]):
                    used.holders.append(pod.pod)
    return list(devices.values())


def resource_figures(node: NodeReports, full: Set[Place]) -> list[ResourceFigures]:
    """Exclusive CPUs first, then each device resource by name. Devices in `full` are stranded."""
    by_resource: dict[str, list[PhysicalDevice]] = {}
    for device in physical_devices(node):
        by_resource.setdefault(device.resource, []).append(device)
    figures = {name: _counted(node, name, each, full) for name, each in by_resource.items()}
    for name, reason in unmatched(node).items():
        figures.setdefault(name, ResourceFigures(name=name, total=0, held=0, free=0, reason=reason))
    listed = [*_cpus(node), *(figures[name] for name in sorted(figures))]
    return [replace(each, free=0, stranded=0) for each in listed] if node.ready is False else listed


def unmatched(node: NodeReports) -> dict[str, str]:
    """The inventory's resources that have no device on this node, each with the reason."""
    return {**node.plugin.unmatched, **node.dra.unmatched}


def _cpus(node: NodeReports) -> Iterable[ResourceFigures]:
    if cpus := cpu_units(node.holdings):
        held = sum(each.held for each in cpus)
        yield ResourceFigures(name="cpu", total=len(cpus), held=held, free=len(cpus) - held)


def _counted(
    node: NodeReports, name: str, devices: list[PhysicalDevice], full: Set[Place]
) -> ResourceFigures:
    knows_total = name not in node.holdings.partly_known_resources
    knows_held = node.knows_holders or all(device.door == DOOR_DRA for device in devices)
    return ResourceFigures(
        name=name,
        total=sum(device.replicas for device in devices) if knows_total else None,
        held=sum(device.held for device in devices) if knows_held else None,
        unhealthy=sum(device.replicas for device in devices if device.fault),
        cordoned=sum(device.replicas for device in devices if device.cordoned),
        free=sum(device.free for device in devices) if knows_total and knows_held else None,
        stranded=sum(each.free for each in devices if (name, each.numa_node) in full) * knows_held,
    )
