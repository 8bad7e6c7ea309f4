"""A simulated node that starts from what a live one reports. No I/O."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction

from bayplan.api.informer.v1.informer_pb2 import NodeState
from bayplan.api.report.v1.placements_pb2 import PlacementsReport
from bayplan.api.report.v1.types_pb2 import DOOR_DEVICE_PLUGIN, MemoryBlock, PodRef
from bayplan.cli.explain.dra_objects import PublishedDevice
from bayplan.cli.explain.selectors import UnsupportedSelectorError, selected
from bayplan.cli.nodes.direct import pod_message
from bayplan.cli.nodes.figures import physical_devices
from bayplan.cli.nodes.reports import NodeReports
from bayplan.cli.nodes.requests import effective_requests, unrequested
from bayplan.cli.plan.cluster import ClusterFacts
from bayplan.cli.plan.devices import FreeDevices, GivenDevice
from bayplan.cli.plan.dry_run import IMPLICIT_RESOURCE, PlannedPod, SimulatedNode
from bayplan.cli.plan.node_filters import objections
from bayplan.cli.workloads.manifests import DeviceRequest, Manifest
from bayplan.common.kube.objects import Key
from bayplan.common.quantity import format_bytes
from bayplan.dra.slices import NUMA_NODE_ATTRIBUTE
from bayplan.hardware.topology import Cpu, Machine, NumaNode
from bayplan.hardware.topology_report import machine_of
from bayplan.placement import (
    ContainerPlacement,
    CpuOption,
    Decision,
    Holdings,
    MemoryShare,
    NumaGrant,
    Policy,
    Scope,
    Settings,
    allocatable_memory,
    cpu_step,
)
from bayplan.placement.grants import CLAIMS_DRIVER
from bayplan.placement.request import CPU

_UNKNOWN_MACHINE = Machine(
    cpus=(Cpu(id=0, core=0, socket=0, numa_node=0),), numa_nodes=(NumaNode(id=0),)
)
"""For a node with no ORM, where no CPU is given out."""
_SHARED_BY_ANY_NUMBER = 1 << 30


class LiveNode:
    """Makes the scheduler's checks first, and then places the pod as on any simulated node."""

    def __init__(self, node: NodeReports, facts: ClusterFacts, without: Key | None = None) -> None:
        """The pod `without` counts as if it held nothing."""
        self.name = node.name
        self._node, self._facts, self._without = node, facts, without
        others = [pod for pod in node.state.pods if (pod.namespace, pod.name) != without]
        self._unrequested = unrequested(NodeState(allocatable=node.state.allocatable, pods=others))
        if "pods" in self._unrequested:
            self._unrequested["pods"] -= sum(p.phase not in ("Succeeded", "Failed") for p in others)
        self._published = [each for each in facts.dra.devices or () if each.node == node.name]
        self._held = {
            (device.driver, device.pool, device.id)
            for pod in node.holdings.pods
            if self._is_other(pod.pod)
            for container in pod.containers
            for device in container.devices
        }
        self._simulated = self._simulate()

    def place(self, manifest: Manifest, *, keep: bool = False) -> PlannedPod:
        wanted = self._counted_by_scheduler(manifest)
        lacks = [
            *self._objections(manifest),
            *self._shortages(wanted),
            *self._claim_lacks(manifest),
        ]
        if lacks:
            reason = "; ".join(dict.fromkeys(lacks))
            return PlannedPod(manifest, self._simulated.refusal(manifest, reason))
        # A claim that is in use here has its devices already.
        claims = {entry: claim for entry, claim in manifest.claims.items() if not claim.node}
        planned = self._simulated.place(replace(manifest, claims=claims), keep=keep)
        if keep and planned.decision.admitted:
            for name in wanted.keys() & self._unrequested.keys():
                self._unrequested[name] -= wanted[name]
        flags = (*planned.decision.flags, *self._node.caveats)
        return replace(planned, manifest=manifest, decision=replace(planned.decision, flags=flags))

    def _is_other(self, pod: PodRef) -> bool:
        return (pod.namespace, pod.name) != self._without

    def _objections(self, manifest: Manifest) -> Iterator[str]:
        if self._node.ready is False:
            yield "it is NotReady"
            return
        spec = self._facts.node_specs.get(self.name, {})
        yield from objections(manifest.spec, self.name, self._node.state.labels, spec)

    def _counted_by_scheduler(self, manifest: Manifest) -> dict[str, Fraction]:
        """Without the resources that DRA serves here, which are not in the Node's allocatable."""
        message = pod_message(manifest.pod)
        if whole_pod := manifest.pod.spec.resources:
            # The API server takes a pod-level limit as the request only if no container has one.
            asked = {name for container in message.containers for name in container.requests}
            for name, limit in whole_pod.limits.items():
                if name not in asked and name not in whole_pod.requests:
                    message.requests[name] = str(limit)
        return {
            name: amount
            for name, amount in (effective_requests(message) | {"pods": Fraction(1)}).items()
            if amount and not name.startswith(IMPLICIT_RESOURCE)
            if self._simulated.extended.get(name) is not False
        }

    def _shortages(self, wanted: Mapping[str, Fraction]) -> Iterator[str]:
        for name, amount in wanted.items() if self._unrequested else ():
            if name not in self._unrequested:
                yield f"it has no {name}"
            elif (left := self._unrequested[name]) < amount:
                free = _figure(name, max(left, Fraction(0)))
                short = f"needs {_figure(name, amount)} of {name}; it has {free} free"
                yield "it has no room for more pods" if name == "pods" else short

    def _claim_lacks(self, manifest: Manifest) -> Iterator[str]:
        for claim in manifest.claims.values():
            if claim.node not in ("", self.name):
                yield f"claim {claim.source} is in use on {claim.node}"
            if claim.requests is None and not self._facts.unreadable:
                yield f"{claim.source} is neither in the files nor in the cluster"
            for choices in () if claim.node else (claim.requests or {}).values():
                if all(lacks := [self._request_lacks(choice) for choice in choices]):
                    yield from lacks

    def _request_lacks(self, request: DeviceRequest) -> str:
        name, classes, orm = request.class_name, self._facts.dra.classes, self._node.orm
        if name == CLAIMS_DRIVER and (orm.claims_obstacle or not orm.numa_offers):
            mode = f"its mode is {orm.mode}" if orm.mode else "it has no ORM"
            return f"it offers no CPUs to claims: {orm.claims_obstacle or mode}"
        if classes is not None and name not in classes:
            return f"DeviceClass {name} does not exist"
        free = self._selected(name, request.selectors) if request.selectors else None
        if free is not None and len(free) < (request.count or 1):
            return f"{len(free)} of its free devices match the selector of {request.name}"
        return ""

    def _selected(self, name: str, selectors: Sequence[str] = ()) -> list[PublishedDevice] | None:
        """The free published devices of a class. None where that cannot be told."""
        found = (self._facts.dra.classes or {}).get(name)
        if found and self._facts.dra.devices is not None:
            with suppress(UnsupportedSelectorError):
                devices = selected([*found.selectors, *selectors], self._published)
                return [device for device in devices if self._is_free(device)]
        return None

    def _is_free(self, device: PublishedDevice) -> bool:
        return device.shareable or (device.driver, device.pool, device.name) not in self._held

    def _simulate(self) -> SimulatedNode:
        orm = self._node.orm
        machine = machine_of(orm.machine) if orm.machine.cpus else _UNKNOWN_MACHINE
        settings = _settings(orm, machine)
        devices, extended = [], {}
        for each in physical_devices(self._node):
            usable = not (each.fault or each.cordoned)
            returned = sum(usable and not self._is_other(holder) for holder in each.holders)
            given = GivenDevice(each.resource, each.id, each.numa_node)
            devices.append((given, each.free + returned))
            if each.door == DOOR_DEVICE_PLUGIN:
                extended[each.resource] = True
        classes = {}
        for name, found in (self._facts.dra.classes or {}).items():
            if found.resource:
                classes[name] = found.resource if found.resource not in extended else name
            elif name != CLAIMS_DRIVER and (free := self._selected(name)) is not None:
                classes[name] = f"class {name}"
                devices += [_foreign(classes[name], device) for device in free]
            if (
                name in classes
                and found.extended_resource
                and found.extended_resource not in extended
            ):
                extended[found.extended_resource] = False
                classes.setdefault(found.extended_resource, classes[name])
        return SimulatedNode(
            machine=machine,
            settings=settings,
            mode=orm.mode or "observe",
            devices=FreeDevices(devices, classes, self._offers(), cpu_step(machine, settings)),
            extended=extended,
            counted_elsewhere=frozenset(self._unrequested),
            holdings=Holdings.of(self._decisions()),
        )

    def _decisions(self) -> Iterator[Decision]:
        for pod in self._node.orm.pods:
            if pod.admitted and self._is_other(pod.pod):
                containers = tuple(
                    ContainerPlacement(
                        name=c.name, init=c.init, cpus=tuple(c.cpus), memory=_shares(c.memory)
                    )
                    for c in pod.containers
                )
                yield Decision(admitted=True, reason="", topology_policy="", containers=containers)

    def _offers(self) -> list[NumaGrant]:
        offers = []
        for offer in self._node.orm.numa_offers:
            left = {
                name: max(size - offer.claimed.get(name, 0), 0)
                for name, size in offer.capacity.items()
            }
            offers.append(NumaGrant(offer.numa_node, left.pop(CPU, 0), left))
        return offers


def _settings(orm: PlacementsReport, machine: Machine) -> Settings:
    """A report gives the memory that is allocatable, and the rest is what is reserved."""
    settings = Settings(
        topology_policy=Policy(orm.topology_policy or Policy.NONE),
        topology_scope=Scope(orm.topology_scope or Scope.CONTAINER),
        prefer_closest_numa_nodes=orm.prefer_closest_numa_nodes,
        allow_pod_policy=not orm.ignores_pod_policy,
        reserved_cpus=frozenset(orm.reserved_cpus),
        cpu_options=frozenset(map(CpuOption, orm.cpu_options)),
    )
    usable = {(s.type, s.numa_node): s.bytes for s in _shares(orm.allocatable_memory)}
    reserved = (
        replace(share, bytes=share.bytes - usable.get((share.type, share.numa_node), 0))
        for share in allocatable_memory(machine, settings)
    )
    return replace(settings, reserved_memory=tuple(s for s in reserved if s.bytes > 0 and usable))


def _shares(blocks: Sequence[MemoryBlock]) -> tuple[MemoryShare, ...]:
    """The ORM reports one block for each NUMA node."""
    return tuple(MemoryShare(b.type, b.numa_nodes[0], b.bytes) for b in blocks if b.numa_nodes)


def _foreign(resource: str, device: PublishedDevice) -> tuple[GivenDevice, int]:
    """Another driver's device, with its free replicas."""
    domain, _, name = NUMA_NODE_ATTRIBUTE.partition("/")
    place = device.attributes.get(domain, {}).get(name)
    place = place[0] if isinstance(place, list) and place else place
    given = GivenDevice(resource, device.name, place if isinstance(place, int) else None)
    return given, _SHARED_BY_ANY_NUMBER if device.shareable else 1


def _figure(resource: str, amount: Fraction) -> str:
    if resource == CPU or "/" in resource:
        return str(amount) if amount.denominator == 1 else f"{int(amount * 1000)}m"
    return format_bytes(int(amount))
