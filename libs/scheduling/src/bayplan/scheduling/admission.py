"""What follows the scheduler: kubelet gives a pod its plugins' devices, and the ORM its CPUs."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from bayplan.common.kube.objects import Container
from bayplan.common.quantity import parse_quantity, units
from bayplan.dra.slices import Device
from bayplan.hardware.topology import Machine
from bayplan.node.claims import includes
from bayplan.placement import (
    ContainerPlacement,
    Decision,
    DeviceLocality,
    Holdings,
    NumaGrant,
    Settings,
    allocatable_cpus,
    plan_pod,
    pod_request,
)
from bayplan.placement.device_choice import order_numa_nodes
from bayplan.placement.grants import CLAIMS_DRIVER, resource_name
from bayplan.placement.request import CPU
from bayplan.scheduling.inputs import NewPod, Node
from bayplan.scheduling.scheduler import Scheduler
from bayplan.scheduling.verdict import Lack, Pick, Verdict


@dataclass(frozen=True)
class GivenDevice:
    """A device of either door, as `bayplan devices` names it."""

    resource: str
    id: str
    numa_node: int | None

    @classmethod
    def of(cls, device: Device) -> "GivenDevice":
        return cls(device.resource or device.id.driver, device.readable_id, device.numa_node)

    @property
    def locality(self) -> DeviceLocality:
        nodes = () if self.numa_node is None else (self.numa_node,)
        return DeviceLocality(self.resource, nodes, self.id)


@dataclass(frozen=True)
class Outcome:
    """What becomes of a pod on one node."""

    verdict: Verdict
    """The scheduler's."""
    decision: Decision
    """The ORM's, or a refusal with the scheduler's reason."""
    devices: Mapping[str, Sequence[GivenDevice]] = field(default_factory=dict)
    """By container."""

    @property
    def fits(self) -> bool | None:
        refused = self.verdict.allocations is not None and not self.decision.admitted
        return False if refused else self.verdict.fits

    @property
    def lacking(self) -> str:
        return self.decision.reason if self.fits is False else ""

    @property
    def notes(self) -> list[str]:
        """What could not be checked, and the limits of a yes, such as a misaligned placement."""
        return (
            []
            if self.fits is False
            else [*dict.fromkeys((*self.verdict.doubts, *self.decision.flags))]
        )

    def doubting(self, doubt: str) -> "Outcome":
        doubts = [*dict.fromkeys([*self.verdict.doubts, doubt])]
        return replace(self, verdict=replace(self.verdict, doubts=doubts))


@dataclass(kw_only=True)
class SimulatedNode:
    """Stands in for the scheduler, kubelet and the ORM on one machine."""

    scheduler: Scheduler
    node: Node
    machine: Machine
    settings: Settings
    mode: str
    plugin_devices: Counter[GivenDevice]
    """The free replicas of device plugins' devices."""
    holdings: Holdings = field(default_factory=Holdings)

    def place(self, new: NewPod, *, keep: bool = False) -> Outcome:
        """With `keep`, a pod that is admitted holds its CPUs and devices from now on."""
        verdict = self.scheduler.fit(new, self.node)
        for entry, picks in (verdict.allocations or {}).items():
            if _grants(picks) and self.scheduler.is_in_use(new, entry):
                verdict = Verdict([Lack("claim", f"claim {entry} has CPUs, so it serves one pod")])
        if verdict.allocations is None:
            containers = pod_request(new.pod).containers
            refusal = Decision(
                admitted=False,
                reason=verdict.reason,
                topology_policy=self.settings.topology_policy.value,
                containers=tuple(ContainerPlacement(name=c.name, init=c.init) for c in containers),
            )
            return Outcome(verdict, refusal)
        free = self.plugin_devices.copy()
        devices = dict(self._devices(new, verdict.allocations, free))
        decision = self._decide(new, verdict.allocations, devices, free)
        if decision.admitted and keep:
            self.scheduler.bind(new, self.node, verdict)
            self.holdings, self.plugin_devices = self.holdings.adding(decision), +free
        return Outcome(verdict, decision, devices if decision.admitted else {})

    def _devices(
        self, new: NewPod, allocations: Mapping[str, Sequence[Pick]], free: Counter[GivenDevice]
    ) -> Iterator[tuple[str, list[GivenDevice]]]:
        """As in kubelet, an init container's devices go to the containers that follow it."""
        spare = {
            name: [GivenDevice.of(pick.device) for pick in allocations.get(name, ())]
            for name in new.requests
        }
        for container in new.pod.all_containers:
            given = []
            for name, quantity in container.resources.requested.items():
                if "/" in name and (count := units(quantity)):
                    spare[name] += self._choose(name, count - len(spare[name]), free)
                    given += spare[name][:count]
                    if not new.pod.ends_early(container):
                        del spare[name][:count]
            picks = (pick for _, pick in _claimed(container, allocations))
            given += (
                GivenDevice.of(p.device) for p in picks if p.device.id.driver != CLAIMS_DRIVER
            )
            yield container.name, given

    def _choose(self, resource: str, count: int, free: Counter[GivenDevice]) -> list[GivenDevice]:
        """As the device plugin prefers: beside free CPUs, and different devices before replicas."""
        by_node = Counter[int | None]()
        for device, replicas in free.items() if count > 0 else ():
            by_node[device.numa_node] += replicas * (device.resource == resource)
        cpus = allocatable_cpus(self.machine, self.settings) - self.holdings.cpus
        nodes = self.machine.node_cpus.items() if self.mode != "observe" else ()
        free_cpus = {node: len(own & cpus) for node, own in nodes if node is not None}
        chosen: list[GivenDevice] = []
        for node in order_numa_nodes(+by_node, count, free_cpus) if +by_node else ():
            for _ in range(min(by_node[node], count - len(chosen))):
                there = (d for d in free if (d.resource, d.numa_node) == (resource, node))
                chosen.append(next(device for device in there if free[device]))
                free[chosen[-1]] = free.pop(chosen[-1]) - 1
        return chosen

    def _decide(
        self,
        new: NewPod,
        allocations: Mapping[str, Sequence[Pick]],
        devices: Mapping[str, Sequence[GivenDevice]],
        free: Counter[GivenDevice],
    ) -> Decision:
        pod, grants, sharers = new.pod, dict[str, list[NumaGrant]](), dict[str, str]()
        first_users: dict[tuple[str, int], str] = {}
        for container in pod.all_containers:
            for key, pick in _claimed(container, allocations):
                if _grants([pick]) and key in first_users:
                    sharers[container.name] = first_users[key]
                elif _grants([pick]):
                    grants.setdefault(container.name, []).extend(_grants([pick]))
                    first_users |= {} if pod.ends_early(container) else {key: container.name}
        localities = {name: [each.locality for each in own] for name, own in devices.items()}
        mode = "claims" if grants else self.mode
        request = pod_request(pod, mode=mode, devices=localities, grants=grants)
        given = self.machine, self.holdings, request, self.settings
        decision = plan_pod(*given, advise=False)
        if not decision.admitted:
            own = {device for each in devices.values() for device in each}
            return plan_pod(*given, spare_devices=self._spares(own, free))
        placed, flags = {each.name: each for each in decision.containers}, list(decision.flags)
        for name, first in sharers.items():
            if not placed[name].cpus:
                reasons = (f"shares the claim of container {first}",)
                placed[name] = replace(placed[first], name=name, memory=(), reasons=reasons)
        asked = pod.spec.resources.requested if pod.spec.resources else {}
        for container in pod.all_containers:
            claimed = sum(grant.cpus for grant in grants.get(container.name, ()))
            if parse_quantity((container.resources.requested | asked).get(CPU, 0)) < claimed:
                flags.append(
                    f"container {container.name} claims {claimed} CPUs but requests fewer, "
                    "so the scheduler would count them as free; request as many"
                )
        return replace(decision, containers=tuple(placed.values()), flags=tuple(flags))

    def _spares(self, own: set[GivenDevice], free: Counter[GivenDevice]) -> list[DeviceLocality]:
        """Free devices that the pod could have in place of its own."""
        usage, resources = self.scheduler.usage, {device.resource for device in own}
        published = self.scheduler.devices_on(self.node)
        idle = (d for d in published if not (usage.whole[d.id] or d.taints))
        every = dict.fromkeys([*+free, *(GivenDevice.of(d) for d in idle if usage.has_room(d, {}))])
        return [each.locality for each in every if each.resource in resources and each not in own]


def _claimed(
    container: Container, allocations: Mapping[str, Sequence[Pick]]
) -> Iterator[tuple[tuple[str, int], Pick]]:
    """The container's picks, each with its claim's entry and its place in the claim."""
    for entry, picks in allocations.items():
        requests = [use.request for use in container.resources.claims if use.name == entry]
        for number, pick in enumerate(picks):
            if includes(requests, pick.request):
                yield (entry, number), pick


def _grants(picks: Sequence[Pick]) -> list[NumaGrant]:
    return [
        NumaGrant(
            pick.device.numa_node or 0,
            int(pick.takes.get(CPU, 0)),
            {resource_name(n): int(size) for n, size in pick.takes.items() if n != CPU and size},
        )
        for pick in picks
        if pick.device.id.driver == CLAIMS_DRIVER and not pick.admin
    ]
