"""The messages of the PodResources API, made from a merged node."""

from typing import NoReturn

import grpc

from bayplan.common.kube.objects import Metadata, shareable_annotations, within_budget
from bayplan.common.rpc.handlers import Context
from bayplan.node.holdings.merge import MergedNode, MergedPod
from bayplan.podresources.topology_aware import NumaLayout
from bayplan.wire import podresources_v1_pb2 as v1
from bayplan.wire import podresources_v1alpha1_pb2 as v1alpha1

V1_SERVICE = v1.DESCRIPTOR.services_by_name["PodResourcesLister"]
V1ALPHA1_SERVICE = v1alpha1.DESCRIPTOR.services_by_name["PodResourcesLister"]
ROLE_LABEL = "katalyst.kubewharf.io/pod_role"
TYPE_ANNOTATION = "katalyst.kubewharf.io/pod_type"


def describe_pods(node: MergedNode) -> list[v1.PodResources]:
    numa = NumaLayout(node.knowledge.machine)
    return [_describe(holder, numa) for holder in node.holders]


def _describe(holder: MergedPod, numa: NumaLayout) -> v1.PodResources:
    pod = v1.PodResources()
    pod.CopyFrom(holder.listed)
    for container in pod.containers:
        placed = holder.placed.get(container.name)
        container.ClearField("resources")
        container.resources.extend(numa.held(container, placed.plugin_resources if placed else ()))
    if holder.api_pod:
        add_metadata(pod, holder.api_pod.metadata)
    return pod


def add_metadata(pod: v1.PodResources, metadata: Metadata) -> None:
    """Katalyst's fields of a pod."""
    pod.labels.update(within_budget(metadata.labels))
    pod.annotations.update(within_budget(shareable_annotations(metadata.annotations)))
    pod.pod_role = metadata.labels.get(ROLE_LABEL, "")
    pod.pod_type = pod.annotations.get(TYPE_ANNOTATION, "")


def describe_allocatable(node: MergedNode) -> v1.AllocatableResourcesResponse:
    cpus, memory = node.allocatable_cpus, node.allocatable_memory
    numa = NumaLayout(node.knowledge.machine)
    return v1.AllocatableResourcesResponse(
        devices=node.totals.devices if node.totals else (),
        cpu_ids=cpus,
        memory=memory,
        resources=numa.allocatable(cpus, memory, node.orm.plugin_resources),
    )


def as_v1alpha1(pods: list[v1.PodResources]) -> v1alpha1.ListPodResourcesResponse:
    """The deprecated version has devices, and nothing else."""
    answer = v1alpha1.ListPodResourcesResponse()
    for pod in pods:
        entry = answer.pod_resources.add(name=pod.name, namespace=pod.namespace)
        for container in pod.containers:
            devices = entry.containers.add(name=container.name).devices
            for held in container.devices:
                devices.add(resource_name=held.resource_name, device_ids=held.device_ids)
    return answer


async def refuse_unknown_pod(request: v1.GetPodResourcesRequest, context: Context) -> NoReturn:
    """Kubelet's code and words, which clients match on."""
    await context.abort(
        grpc.StatusCode.UNKNOWN,
        f"pod {request.pod_name} in namespace {request.pod_namespace} not found",
    )
