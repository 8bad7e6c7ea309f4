"""Kubelet's answer joined with the API server's pods and the neighbours' reports. No I/O."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from bayplan.api.report.v1.claims_pb2 import ClaimsReport, PreparedClaim
from bayplan.api.report.v1.placements_pb2 import ContainerPlacement, PlacementsReport, PodPlacement
from bayplan.api.report.v1.types_pb2 import Machine, MemoryBlock
from bayplan.common.kube.objects import Container, Key, Metadata, Pod, PodSpec
from bayplan.podresources import topology_aware
from bayplan.podresources.providers import PodResourcesProviders
from bayplan.wire import podresources_v1_pb2 as v1


@dataclass(frozen=True, kw_only=True)
class Knowledge:
    """What is known beside kubelet's answer. Any part may be empty."""

    pods: Mapping[Key, Pod] = field(default_factory=dict)
    newcomers: frozenset[str] = frozenset()
    """UIDs that kubelet has and `pods` doesn't yet. Each may have taken over an old pod's name."""
    placements: PlacementsReport = field(default_factory=PlacementsReport)
    claims: ClaimsReport = field(default_factory=ClaimsReport)
    machine: Machine = field(default_factory=Machine)


@dataclass(frozen=True, kw_only=True)
class Holder:
    listed: v1.PodResources
    """A copy of kubelet's entry, with the ORM's CPUs and memory and the driver's claims added."""
    uid: str
    """Empty where nothing tells: kubelet's answer has none."""
    api_pod: Pod | None
    placed: Mapping[str, ContainerPlacement]

    def requests_used(self, container_name: str) -> dict[str, set[str]]:
        return _requests_used(self.api_pod, container_name) if self.api_pod else {}


class MergedNode:
    """One moment of the node. It is all five providers, and their extensions."""

    def __init__(
        self,
        knowledge: Knowledge,
        listed: Iterable[v1.PodResources] = (),
        totals: v1.AllocatableResourcesResponse | None = None,
    ) -> None:
        self.knowledge = knowledge
        self._totals = totals or v1.AllocatableResourcesResponse()
        # An ORM that only observes has given nothing out.
        observing = knowledge.placements.mode == "observe"
        self._orm = PlacementsReport() if observing else knowledge.placements
        self._numa = topology_aware.NumaLayout(knowledge.machine)
        placements, claims = defaultdict(list), defaultdict(list)
        for placement in self._orm.pods:
            placements[placement.pod.namespace, placement.pod.name].append(placement)
        for claim in knowledge.claims.claims:
            claims[claim.namespace].append(claim)
        holders = (
            _join(pod, knowledge, placements[pod.namespace, pod.name], claims[pod.namespace])
            for pod in listed
        )
        self.holders = [holder for holder in holders if holder]
        # Providers are asked by UID, which is not always known; a position stands in for it.
        self._pods = [_as_pod(str(index), holder) for index, holder in enumerate(self.holders)]
        self._by_name = {pod.key: pod for pod in self._pods}

    @property
    def providers(self) -> PodResourcesProviders:
        return PodResourcesProviders(
            pods=self, devices=self, cpus=self, memory=self, dynamic_resources=self, extensions=self
        )

    def get_pods(self) -> Sequence[Pod]:
        return self._pods

    def get_pod_by_name(self, namespace: str, name: str) -> Pod | None:
        return self._by_name.get(Key(namespace, name))

    def update_allocated_devices(self) -> None:
        """Kubelet did this when it made the answer."""

    def get_devices(self, pod_uid: str, container_name: str) -> Sequence[v1.ContainerDevices]:
        return self._container(pod_uid, container_name).devices

    def get_cpus(self, pod_uid: str, container_name: str) -> Sequence[int]:
        return self._container(pod_uid, container_name).cpu_ids

    def get_memory(self, pod_uid: str, container_name: str) -> Sequence[v1.ContainerMemory]:
        return self._container(pod_uid, container_name).memory

    def get_dynamic_resources(self, pod: Pod, container: Container) -> Sequence[v1.DynamicResource]:
        return self._container(pod.metadata.uid, container.name).dynamic_resources

    def get_pod_cpus(self, pod_uid: str) -> Sequence[int]:
        return self.holders[int(pod_uid)].listed.cpu_ids

    def get_pod_memory(self, pod_uid: str) -> Sequence[v1.ContainerMemory]:
        return self.holders[int(pod_uid)].listed.memory

    def get_topology_aware_resources(
        self, pod_uid: str, container_name: str
    ) -> Sequence[v1.TopologyAwareResource]:
        container = self._container(pod_uid, container_name)
        placed = self.holders[int(pod_uid)].placed.get(container_name)
        return self._numa.held(container, placed.plugin_resources if placed else ())

    def get_allocatable_devices(self) -> Sequence[v1.ContainerDevices]:
        return self._totals.devices

    def get_allocatable_cpus(self) -> Sequence[int]:
        return self._totals.cpu_ids or sorted(self._orm.allocatable_cpus)

    def get_allocatable_memory(self) -> Sequence[v1.ContainerMemory]:
        return self._totals.memory or [_memory(block) for block in self._orm.allocatable_memory]

    def get_allocatable_topology_aware_resources(
        self,
    ) -> Sequence[v1.AllocatableTopologyAwareResource]:
        return self._numa.allocatable(
            self.get_allocatable_cpus(), self.get_allocatable_memory(), self._orm.plugin_resources
        )

    def _container(self, pod_uid: str, name: str) -> v1.ContainerResources:
        return next(c for c in self.holders[int(pod_uid)].listed.containers if c.name == name)


def _join(
    entry: v1.PodResources,
    knowledge: Knowledge,
    placements: Sequence[PodPlacement],
    claims: Sequence[PreparedClaim],
) -> Holder | None:
    """None for a pod that has finished."""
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
            used = _requests_used(api_pod, container.name)
            own = [claim for claim in claims if claim.name in used]
        else:
            # Without the pod's spec, a claim that kubelet doesn't mention could be any container's.
            listed_claims = any(c.dynamic_resources for c in entry.containers)
            own = [claim for claim, holder in reserved if holder == uid and not listed_claims]
        for claim in own:
            _add_claim(container, claim, knowledge.claims.driver)
    return Holder(listed=listed, uid=uid, api_pod=api_pod, placed=placed)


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


def _requests_used(pod: Pod, container_name: str) -> dict[str, set[str]]:
    """The container's claims by name, each with the requests that it names; "" is all of them."""
    claim_names = {
        claim.name: claim.resource_claim_name
        for claim in (*pod.spec.resource_claims, *pod.status.resource_claim_statuses)
        if claim.resource_claim_name
    }
    used = defaultdict(set)
    for container in (*pod.spec.init_containers, *pod.spec.containers):
        for use in container.resources.claims:
            if container.name == container_name and use.name in claim_names:
                used[claim_names[use.name]].add(use.request)
    return dict(used)


def _as_pod(uid: str, holder: Holder) -> Pod:
    known = holder.api_pod.metadata if holder.api_pod else Metadata()
    return Pod(
        metadata=Metadata(
            name=holder.listed.name,
            namespace=holder.listed.namespace,
            uid=uid,
            labels=known.labels,
            annotations=known.annotations,
        ),
        spec=PodSpec(containers=tuple(Container(name=c.name) for c in holder.listed.containers)),
    )


def _memory(block: MemoryBlock) -> v1.ContainerMemory:
    topology = v1.TopologyInfo(nodes=[v1.NUMANode(ID=node) for node in block.numa_nodes])
    return v1.ContainerMemory(memory_type=block.type, size=block.bytes, topology=topology)
