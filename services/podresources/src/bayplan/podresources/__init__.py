"""Kubelet's PodResources API: servers over five providers, and clients for any such socket."""

from bayplan.podresources.clients import SOCKET, get_v1_client, get_v1alpha1_client
from bayplan.podresources.providers import (
    CPUsProvider,
    DevicesProvider,
    DynamicResourcesProvider,
    ExtensionsProvider,
    MemoryProvider,
    PodResourcesProviders,
    PodsProvider,
)
from bayplan.podresources.servers import (
    V1alpha1PodResourcesServer,
    V1PodResourcesServer,
    serve_pod_resources,
)

__all__ = [
    "SOCKET",
    "CPUsProvider",
    "DevicesProvider",
    "DynamicResourcesProvider",
    "ExtensionsProvider",
    "MemoryProvider",
    "PodResourcesProviders",
    "PodsProvider",
    "V1PodResourcesServer",
    "V1alpha1PodResourcesServer",
    "get_v1_client",
    "get_v1alpha1_client",
    "serve_pod_resources",
]
