"""What a PodResources server asks of its owner. Every method answers from memory, at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from bayplan.common.kube.objects import Container, Pod
from bayplan.wire import podresources_v1_pb2 as v1


class PodsProvider(Protocol):
    """The pods that the node has admitted. The servers leave out those that have finished."""

    def get_pods(self) -> Sequence[Pod]: ...

    def get_pod_by_name(self, namespace: str, name: str) -> Pod | None: ...


class DevicesProvider(Protocol):
    """Says which device plugins' devices there are, and which containers hold them."""

    def update_allocated_devices(self) -> None:
        """Free the devices of pods that have ended. Called once before each List."""

    def get_devices(self, pod_uid: str, container_name: str) -> Sequence[v1.ContainerDevices]: ...

    def get_allocatable_devices(self) -> Sequence[v1.ContainerDevices]:
        """Every healthy device, held or not."""


class CPUsProvider(Protocol):
    """Says which CPUs can be given out, and which containers hold them."""

    def get_cpus(self, pod_uid: str, container_name: str) -> Sequence[int]:
        """Exclusive CPUs only."""

    def get_allocatable_cpus(self) -> Sequence[int]: ...


class MemoryProvider(Protocol):
    """Says what memory can be pinned, and what each container has."""

    def get_memory(self, pod_uid: str, container_name: str) -> Sequence[v1.ContainerMemory]: ...

    def get_allocatable_memory(self) -> Sequence[v1.ContainerMemory]: ...


class DynamicResourcesProvider(Protocol):
    """Says which claims each container uses."""

    def get_dynamic_resources(self, pod: Pod, container: Container) -> Sequence[v1.DynamicResource]:
        """One entry for each claim that the container uses."""


class ExtensionsProvider(Protocol):
    """Fields beyond the five providers: Katalyst's, and what a pod holds as a whole."""

    def get_topology_aware_resources(
        self, pod_uid: str, container_name: str
    ) -> Sequence[v1.TopologyAwareResource]: ...

    def get_allocatable_topology_aware_resources(
        self,
    ) -> Sequence[v1.AllocatableTopologyAwareResource]: ...

    def get_pod_cpus(self, pod_uid: str) -> Sequence[int]: ...

    def get_pod_memory(self, pod_uid: str) -> Sequence[v1.ContainerMemory]: ...


@dataclass(frozen=True, kw_only=True)
class PodResourcesProviders:
    """All that a PodResources server answers from."""

    pods: PodsProvider
    devices: DevicesProvider
    cpus: CPUsProvider
    memory: MemoryProvider
    dynamic_resources: DynamicResourcesProvider
    extensions: ExtensionsProvider | None = None
    """With one, answers also carry each pod's labels, role, type and shareable annotations."""
