"""Kubelet's answer joined with the API server's pods and the neighbours' reports. No I/O."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from bayplan.api.report.v1.claims_pb2 import ClaimsReport, PreparedClaim
from bayplan.api.report.v1.devices_pb2 import DevicesReport
from bayplan.api.report.v1.placements_pb2 import ContainerPlacement, PlacementsReport, PodPlacement
from bayplan.api.report.v1.types_pb2 import Machine, MemoryBlock
from bayplan.common.kube.objects import Key, Pod
from bayplan.node.claims import ClaimDevice, requests_used
from bayplan.wire import podresources_v1_pb2 as v1


@dataclass(frozen=True, kw_only=True)
class Knowledge:
    """What is known beside kubelet's answer. Any part may be empty."""

    pods: Mapping[Key, Pod] = field(default_factory=dict)
    newcomers: frozenset[str] = frozenset()
    """UIDs that kubelet has and `pods` doesn't yet. Each may have taken over an old pod's name."""
    placements: PlacementsReport = field(default_factory=PlacementsReport)
    claims: ClaimsReport = field(default_factory=ClaimsReport)
    devices: DevicesReport = field(default_factory=DevicesReport)
    device_requests: Mapping[ClaimDevice, Sequence[str]] = field(default_factory=dict)
    """The requests that other drivers' devices were allocated for."""
    machine: Machine = field(default_factory=Machine)


@dataclass(frozen=True, kw_only=True)
class MergedPod:
    """Joins what kubelet, the API server and the ORM know of one pod."""

    listed: v1.PodResources
    """A copy of kubelet's entry, with the ORM's CPUs and memory and the driver's claims added."""
    uid: str
    """Empty where nothing tells: kubelet's answer has none."""
    api_pod: Pod | None
    placed: Mapping[str, ContainerPlacement]


class MergedNode:
    """One moment of the node. `totals` is what kubelet can give out, if kubelet was asked."""

    def __init__(
        self,
        knowledge: Knowledge,
        listed: Iterable[v1.PodResources] = (),
        totals: v1.AllocatableResourcesResponse | None = None,
    ) -> None:
        self.knowledge = knowledge
        self.totals = totals
        # An ORM that only observes has given nothing out.
        observing = knowledge.placements.mode == "observe"
        self.orm = PlacementsReport() if observing else knowledge.placements
        placements, claims = defaultdict(list), defaultdict(list)
        for placement in self.orm.pods:
            placements[placement.pod.namespace, placement.pod.name].append(placement)
        for claim in knowledge.claims.claims:
            claims[claim.namespace].append(claim)
        holders = (
            _join(pod, knowledge, placements[pod.namespace, pod.name], claims[pod.namespace])
            for pod in listed
        )
        self.holders = [holder for holder in holders if holder]

    @property
    def allocatable_cpus(self) -> Sequence[int]:
        return (self.totals and self.totals.cpu_ids) or sorted(self.orm.allocatable_cpus)

    @property
    def allocatable_memory(self) -> Sequence[v1.ContainerMemory]:
        return (self.totals and self.totals.memory) or [*map(_memory, self.orm.allocatable_memory)]


def _join(
    entry: v1.PodResources,
    knowledge: Knowledge,
    placements: Sequence[PodPlacement],
    claims: Sequence[PreparedClaim],
) -> MergedPod | None:
    """None for a pod that has finished.

    Kubelet gives only a name, which a new pod may have taken over before the watch of the API
    server has heard. So the UID is chosen first, and only that UID's holdings are added.
    """
    api_pod = knowledge.pods.get(Key(entry.namespace, entry.name))
    successor = next((p.pod.uid for p in placements if p.pod.uid in knowledge.newcomers), "")
    if api_pod and api_pod.finished and not successor:
        # Kubelet frees a finished pod's devices as it lists, so these may be a namesake's.
        has_devices = any(c.devices or c.dynamic_resources for c in entry.containers)
        if not (knowledge.newcomers and has_devices):
            return None
    former = ""
    if api_pod and (api_pod.finished or successor):
        former, api_pod = api_pod.node_uid, None
    reserved = [
        (claim, pod.uid) for claim in claims for pod in claim.pods if pod.name == entry.name
    ]
    reported = [*(uid for _, uid in reserved), *(placement.pod.uid for placement in placements)]
    guess = next((uid for uid in reversed(reported) if uid != former), "")
    uid = api_pod.node_uid if api_pod else successor or guess

    listed = v1.PodResources()
    listed.CopyFrom(entry)
    placed = {
        container.name: container
        for placement in placements
        if placement.admitted and placement.pod.uid == uid
        for container in placement.containers
        if not container.init
    }
    _add_placements(listed, placed)
    for container in listed.containers:
        if api_pod:
            used = requests_used(api_pod, container.name)
            own = [claim for claim in claims if claim.name in used]
        else:
            # Without the pod's spec, a claim that kubelet doesn't mention could be any container's.
            listed_claims = any(c.dynamic_resources for c in entry.containers)
            own = [claim for claim, holder in reserved if holder == uid and not listed_claims]
        for claim in own:
            _add_claim(container, claim, knowledge.claims.driver)
    return MergedPod(listed=listed, uid=uid, api_pod=api_pod, placed=placed)


def _add_placements(pod: v1.PodResources, placed: Mapping[str, ContainerPlacement]) -> None:
    """What kubelet's own managers gave out stands; the ORM fills in the rest."""
    for name, placement in placed.items():
        container = next((c for c in pod.containers if c.name == name), None)
        if container is None:
            if not (placement.cpus or placement.memory or placement.plugin_resources):
                continue
            container = pod.containers.add(name=name)  # Older kubelets leave sidecars out.
        if not container.cpu_ids:
            container.cpu_ids.extend(sorted(placement.cpus))
        if not container.memory:
            container.memory.extend(map(_memory, placement.memory))


def _add_claim(container: v1.ContainerResources, claim: PreparedClaim, driver: str) -> None:
    entry = next((e for e in container.dynamic_resources if e.claim_name == claim.name), None)
    if entry is None:
        entry = container.dynamic_resources.add(
            claim_name=claim.name, claim_namespace=claim.namespace
        )
    if any(device.driver_name == driver for device in entry.claim_resources):
        return
    # Before 1.31 kubelet gives CDI names alone; the full description replaces them.
    ours = {name for device in claim.devices for name in device.cdi_names}
    for device in list(entry.claim_resources):
        if not device.driver_name and all(cdi.name in ours for cdi in device.cdi_devices):
            entry.claim_resources.remove(device)
    for claimed in claim.devices:
        entry.claim_resources.add(
            driver_name=driver,
            pool_name=claimed.pool,
            device_name=claimed.device,
            share_id=claimed.share_id or None,
            cdi_devices=[v1.CDIDevice(name=name) for name in claimed.cdi_names],
        )


def _memory(block: MemoryBlock) -> v1.ContainerMemory:
    topology = v1.TopologyInfo(nodes=[v1.NUMANode(ID=node) for node in block.numa_nodes])
    return v1.ContainerMemory(memory_type=block.type, size=block.bytes, topology=topology)
