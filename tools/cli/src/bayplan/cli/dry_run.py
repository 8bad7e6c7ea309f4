"""Places pods one after another on an empty machine, standing in for kubelet and the scheduler."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from bayplan.cli.machine.survey import Survey
from bayplan.cli.manifests import Manifest
from bayplan.common.kube.objects import Container
from bayplan.common.quantity import units
from bayplan.hardware.scan import Entry
from bayplan.placement import (
    ContainerPlacement,
    Decision,
    DeviceLocality,
    Holdings,
    Settings,
    plan_pod,
    pod_request,
)


@dataclass(frozen=True)
class GivenDevice:
    resource: str
    id: str
    numa_node: int | None


@dataclass(frozen=True)
class PlannedPod:
    manifest: Manifest
    decision: Decision
    devices: Mapping[str, Sequence[GivenDevice]]
    """By container."""


class _NoDevicesError(Exception):
    pass


def dry_run(
    found: Survey, manifests: Sequence[Manifest], settings: Settings
) -> Iterator[PlannedPod]:
    holdings, shelf = Holdings(), _Shelf(found.entries, Counter(), {})
    for manifest in manifests:
        draft = _Shelf(found.entries, shelf.used.copy(), dict(shelf.claims))
        try:
            devices = draft.give(manifest)
        except _NoDevicesError as error:
            containers = tuple(
                ContainerPlacement(name=c.name, init=c.init)
                for c in pod_request(manifest.pod).containers
            )
            policy = settings.topology_policy.value
            refusal = Decision(
                admitted=False, reason=str(error), topology_policy=policy, containers=containers
            )
            yield PlannedPod(manifest, refusal, {})
            continue
        localities = {
            name: [
                DeviceLocality(d.resource, () if d.numa_node is None else (d.numa_node,))
                for d in given
            ]
            for name, given in devices.items()
        }
        request = pod_request(manifest.pod, devices=localities)
        decision = plan_pod(found.machine, holdings, request, settings)
        decision = replace(decision, flags=(*decision.flags, *dict.fromkeys(draft.doubts)))
        if decision.admitted:
            holdings, shelf = holdings.adding(decision), draft
        yield PlannedPod(manifest, decision, devices if decision.admitted else {})


class _Shelf:
    """The devices that are left. It gives a container devices from one NUMA node where it can."""

    def __init__(
        self,
        entries: Sequence[Entry],
        used: Counter[GivenDevice],
        claims: dict[tuple[str, ...], list[GivenDevice]],
    ) -> None:
        self._entries = entries
        self.used = used
        self.claims = claims
        self.doubts: list[str] = []

    def give(self, manifest: Manifest) -> dict[str, list[GivenDevice]]:
        spec = manifest.pod.spec
        claimed = {name: self._claim(manifest, name) for name in manifest.claims}
        given = {}
        for container in (*spec.init_containers, *spec.containers):
            own = self._extended_resources(container)
            if container in spec.init_containers and container.restart_policy != "Always":
                self.used.subtract(own)
            uses = container.resources.claims
            given[container.name] = own + [d for use in uses for d in claimed.get(use.name, ())]
        return given

    def _extended_resources(self, container: Container) -> list[GivenDevice]:
        offered = {e.resource.name: e for e in self._entries if e.resource.expose != "dra"}
        return [
            device
            for name, quantity in container.resources.requested.items()
            if "/" in name and units(quantity)
            for device in self._take(offered.get(name), name, units(quantity))
        ]

    def _claim(self, manifest: Manifest, name: str) -> list[GivenDevice]:
        claim = manifest.claims[name]
        if claim.counts is None:
            self.doubts.append(f"{claim.source} is not in the files, so its devices are left out")
        owner = () if claim.shared else (manifest.name, name)
        key = (manifest.pod.metadata.namespace, claim.source, *owner)
        if key not in self.claims:
            classes = {
                e.resource.class_name: e for e in self._entries if e.resource.expose == "dra"
            }
            self.claims[key] = [
                device
                for class_, count in claim.counts or ()
                for device in self._take(classes.get(class_), f"DeviceClass {class_}", count)
            ]
        return self.claims[key]

    def _take(self, entry: Entry | None, name: str, count: int) -> list[GivenDevice]:
        if entry is None or entry.devices is None:
            self.doubts.append(f"no inventory says where {name} is, so it is left out")
            return []
        by_node: dict[int | None, list[GivenDevice]] = defaultdict(list)
        for device in entry.devices:
            given = GivenDevice(entry.resource.name, device.id, device.numa_node)
            left = entry.resource.replicas - self.used[given] if device.healthy else 0
            by_node[device.numa_node] += [given] * min(left, count)
        # The first node that has enough; failing that, those that have the most.
        groups = sorted(by_node.values(), key=lambda group: -min(len(group), count))
        free = [device for group in groups for device in group]
        if len(free) < count:
            raise _NoDevicesError(f"needs {count} of {name}; the machine has {len(free)} free")
        if len(by_node) > 1:
            self.doubts.append(f"{name} is on several nodes, and the cluster may choose another")
        self.used.update(free[:count])
        return free[:count]
