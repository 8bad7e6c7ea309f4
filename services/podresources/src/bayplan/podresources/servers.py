"""The two versions of the PodResources API, answered from providers."""

from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import NoReturn

import grpc

from bayplan.common.kube.objects import Container, Pod, shareable_annotations, within_budget
from bayplan.common.rpc.handlers import Context
from bayplan.common.rpc.server import serve_unix
from bayplan.podresources.providers import PodResourcesProviders
from bayplan.wire import podresources_v1_pb2 as v1
from bayplan.wire import podresources_v1alpha1_pb2 as v1alpha1

V1_SERVICE = v1.DESCRIPTOR.services_by_name["PodResourcesLister"]
V1ALPHA1_SERVICE = v1alpha1.DESCRIPTOR.services_by_name["PodResourcesLister"]
ROLE_LABEL = "katalyst.kubewharf.io/pod_role"
TYPE_ANNOTATION = "katalyst.kubewharf.io/pod_type"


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
        sidecars = [c for c in pod.spec.init_containers if c.restart_policy == "Always"]
        described = v1.PodResources(
            name=metadata.name,
            namespace=metadata.namespace,
            containers=[self._container(pod, c) for c in (*sidecars, *pod.spec.containers)],
        )
        if extensions := self._providers.extensions:
            described.cpu_ids.extend(extensions.get_pod_cpus(metadata.uid))
            described.memory.extend(extensions.get_pod_memory(metadata.uid))
            described.labels.update(within_budget(metadata.labels))
            described.annotations.update(within_budget(shareable_annotations(metadata.annotations)))
            described.pod_role = metadata.labels.get(ROLE_LABEL, "")
            described.pod_type = described.annotations.get(TYPE_ANNOTATION, "")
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
        answer = v1alpha1.ListPodResourcesResponse()
        for pod in _holders(self._providers):
            entry = answer.pod_resources.add(name=pod.key.name, namespace=pod.key.namespace)
            for container in pod.spec.containers:
                devices = entry.containers.add(name=container.name).devices
                for held in self._providers.devices.get_devices(pod.metadata.uid, container.name):
                    devices.add(resource_name=held.resource_name, device_ids=held.device_ids)
        return answer


def serve_pod_resources(
    socket: Path, providers: PodResourcesProviders
) -> AbstractAsyncContextManager[object]:
    """Serve both versions on a unix socket while the block runs."""
    servers = {
        V1_SERVICE: V1PodResourcesServer(providers),
        V1ALPHA1_SERVICE: V1alpha1PodResourcesServer(providers),
    }
    return serve_unix(socket, servers)


async def refuse_unknown_pod(request: v1.GetPodResourcesRequest, context: Context) -> NoReturn:
    """Kubelet's code and words, which clients match on."""
    await context.abort(
        grpc.StatusCode.UNKNOWN,
        f"pod {request.pod_name} in namespace {request.pod_namespace} not found",
    )


def _holders(providers: PodResourcesProviders) -> list[Pod]:
    providers.devices.update_allocated_devices()
    return [pod for pod in providers.pods.get_pods() if not pod.finished]
