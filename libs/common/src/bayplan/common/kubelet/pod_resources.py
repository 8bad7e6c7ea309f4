"""Asks kubelet who holds what."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Self, TypeVar

import grpc

from bayplan.common.aio.retry import retrying
from bayplan.common.rpc.channel import has_code, unix_channel
from bayplan.wire import podresources_v1_pb2 as v1
from bayplan.wire.podresources_v1_pb2_grpc import PodResourcesListerStub

T = TypeVar("T")


class PodResourcesClient:
    """Calls raise AioRpcError. All of kubelet's clients share one rate limit, so a call that it
    refuses is tried again a few times. The channel reconnects by itself when kubelet restarts.
    """

    def __init__(self, socket: Path, *, deadline: float = 5.0) -> None:
        self._channel = unix_channel(socket)
        self._stub = PodResourcesListerStub(self._channel)
        self._deadline = deadline

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._channel.close()

    async def list_pods(self) -> v1.ListPodResourcesResponse:
        return await self._call(self._stub.List, v1.ListPodResourcesRequest())

    async def get_pod(self, namespace: str, name: str) -> v1.PodResources:
        """UNKNOWN for a pod that kubelet doesn't know, and before 1.34 usually for every pod."""
        request = v1.GetPodResourcesRequest(pod_namespace=namespace, pod_name=name)
        return (await self._call(self._stub.Get, request)).pod_resources

    async def allocatable(self) -> v1.AllocatableResourcesResponse:
        request = v1.AllocatableResourcesRequest()
        return await self._call(self._stub.GetAllocatableResources, request)

    async def _call(self, method: Callable[..., Awaitable[T]], request: object) -> T:
        async def attempt() -> T:
            return await method(request, timeout=self._deadline)

        operation = "ask kubelet's PodResources"
        return await retrying(operation, when=_is_over_the_limit, attempts=6, first=0.01)(attempt)


def _is_over_the_limit(error: BaseException) -> bool:
    return has_code(error, grpc.StatusCode.RESOURCE_EXHAUSTED)
