"""The two versions of the PodResources API, for a program that has its own providers."""

from contextlib import AbstractAsyncContextManager
from pathlib import Path

from bayplan.common.kube.objects import Container, Pod
from bayplan.common.rpc.handlers import Context
from bayplan.common.rpc.server import serve_unix
from bayplan.podresources.messages import (
    V1_SERVICE,
    V1ALPHA1_SERVICE,
    add_metadata,
    as_v1alpha1,
    refuse_unknown_pod,
)
from bayplan.podresources.providers import PodResourcesProviders
from bayplan.wire import podresources_v1_pb2 as v1
from bayplan.wire import podresources_v1alpha1_pb2 as v1alpha1


class V1PodResourcesServer:
    """A gRPC servicer. The lower-case methods give the same answers without a call."""

    def __init__(self, providers: PodResourcesProviders) -> None:
        self._providers = providers

    async def List(
        self, request: v1.ListPodResourcesRequest, context: Context
    ) -> v1.ListPodResourcesResponse:
        return self.list_pods()

    async def Get(
        self, request: v1.GetPodResourcesRequest, context: Context
    ) -> v1.GetPodResourcesResponse:
        return self.get_pod(request.pod_namespace, request.pod_name) or await refuse_unknown_pod(
            request, context
        )

    async def GetAllocatableResources(
        self, request: v1.AllocatableResourcesRequest, context: Context
    ) -> v1.AllocatableResourcesResponse:
        return self.allocatable()

    def list_pods(self) -> v1.ListPodResourcesResponse:
        pods = _holders(self._providers)
        return v1.ListPodResourcesResponse(pod_resources=map(self._describe, pods))

    def get_pod(self, namespace: str, name: str) -> v1.GetPodResourcesResponse | None:
        pod = self._providers.pods.get_pod_by_name(namespace, name)
        if pod is None or pod.finished:
            return None
        return v1.GetPodResourcesResponse(pod_resources=self._describe(pod))

    def allocatable(self) -> v1.AllocatableResourcesResponse:
        providers, extensions = self._providers, self._providers.extensions
        return v1.AllocatableResourcesResponse(
            devices=providers.devices.get_allocatable_devices(),
            cpu_ids=providers.cpus.get_allocatable_cpus(),
            memory=providers.memory.get_allocatable_memory(),
            resources=extensions.get_allocatable_topology_aware_resources() if extensions else (),
        )

    def _describe(self, pod: Pod) -> v1.PodResources:
        metadata = pod.metadata
        described = v1.PodResources(
            name=metadata.name,
            namespace=metadata.namespace,
            containers=[self._container(pod, c) for c in pod.lasting_containers],
        )
        if extensions := self._providers.extensions:
            described.cpu_ids.extend(extensions.get_pod_cpus(metadata.uid))
            described.memory.extend(extensions.get_pod_memory(metadata.uid))
            add_metadata(described, metadata)
        return described

    def _container(self, pod: Pod, container: Container) -> v1.ContainerResources:
        providers, extensions = self._providers, self._providers.extensions
        key = pod.metadata.uid, container.name
        return v1.ContainerResources(
            name=container.name,
            devices=providers.devices.get_devices(*key),
            cpu_ids=providers.cpus.get_cpus(*key),
            memory=providers.memory.get_memory(*key),
            dynamic_resources=providers.dynamic_resources.get_dynamic_resources(pod, container),
            resources=extensions.get_topology_aware_resources(*key) if extensions else (),
        )


class V1alpha1PodResourcesServer:
    """The deprecated version: the devices of app containers, and nothing else."""

    def __init__(self, providers: PodResourcesProviders) -> None:
        self._providers = providers

    async def List(
        self, request: v1alpha1.ListPodResourcesRequest, context: Context
    ) -> v1alpha1.ListPodResourcesResponse:
        return self.list_pods()

    def list_pods(self) -> v1alpha1.ListPodResourcesResponse:
        pods = []
        for pod in _holders(self._providers):
            pods.append(v1.PodResources(name=pod.key.name, namespace=pod.key.namespace))
            for container in pod.spec.containers:
                devices = self._providers.devices.get_devices(pod.metadata.uid, container.name)
                pods[-1].containers.add(name=container.name, devices=devices)
        return as_v1alpha1(pods)


def serve_pod_resources(
    socket: Path, providers: PodResourcesProviders
) -> AbstractAsyncContextManager[object]:
    """Serve both versions on a unix socket while the block runs."""
    servers = {
        V1_SERVICE: V1PodResourcesServer(providers),
        V1ALPHA1_SERVICE: V1alpha1PodResourcesServer(providers),
    }
    return serve_unix(socket, servers)


def _holders(providers: PodResourcesProviders) -> list[Pod]:
    providers.devices.update_allocated_devices()
    return [pod for pod in providers.pods.get_pods() if not pod.finished]
