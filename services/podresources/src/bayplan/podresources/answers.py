"""The exporters' socket: merged answers, serialised once for each state of the node."""

from collections.abc import AsyncIterator, Awaitable, Hashable
from functools import cached_property
from typing import TypeVar

import grpc

from bayplan.api.podresources.v1 import watch_pb2
from bayplan.common.aio.latest import Latest
from bayplan.common.rpc.handlers import Context
from bayplan.common.rpc.server import Services
from bayplan.node.holdings.merge import MergedNode
from bayplan.podresources.kubelet import FreshCall, Kubelet
from bayplan.podresources.messages import (
    V1_SERVICE,
    V1ALPHA1_SERVICE,
    as_v1alpha1,
    describe_allocatable,
    describe_pods,
    refuse_unknown_pod,
)
from bayplan.podresources.neighbours import Neighbours
from bayplan.wire import podresources_v1_pb2 as v1

T = TypeVar("T")
WATCH_SERVICE = watch_pb2.DESCRIPTOR.services_by_name["PodResourcesWatchService"]


class Snapshot:
    """Joins one list from kubelet with the neighbours' reports, to answer calls from."""

    def __init__(self, listed: v1.ListPodResourcesResponse, neighbours: Neighbours) -> None:
        self.listed = listed
        self.version: Hashable = neighbours.version
        self._node = MergedNode(neighbours.knowledge(), listed.pod_resources)

    @cached_property
    def pods(self) -> dict[tuple[str, str], v1.PodResources]:
        return {(pod.namespace, pod.name): pod for pod in describe_pods(self._node)}

    @cached_property
    def v1_list(self) -> bytes:
        answer = v1.ListPodResourcesResponse(pod_resources=self.pods.values())
        return answer.SerializeToString(deterministic=True)

    @cached_property
    def v1alpha1_list(self) -> bytes:
        return as_v1alpha1([holder.listed for holder in self._node.holders]).SerializeToString()


class Snapshots:
    """Merges again only when kubelet's answer or a neighbour has changed."""

    def __init__(
        self, call: FreshCall[v1.ListPodResourcesResponse], neighbours: Neighbours
    ) -> None:
        self._call = call
        self._neighbours = neighbours
        self.latest: Latest[Snapshot | None] = Latest(None)

    async def now(self, *, cached: bool = True) -> Snapshot:
        listed = await self._call.answer(cached=cached)
        last = self.latest.value
        if not last or last.listed is not listed or last.version != self._neighbours.version:
            last = Snapshot(listed, self._neighbours)
            self.latest.set(last)
        return last


class _V1:
    def __init__(self, kubelet: Kubelet, neighbours: Neighbours, snapshots: Snapshots) -> None:
        self._kubelet = kubelet
        self._neighbours = neighbours
        self._snapshots = snapshots

    async def List(self, request: object, context: Context) -> bytes:
        return (await _relaying_errors(self._snapshots.now(), context)).v1_list

    async def Get(
        self, request: v1.GetPodResourcesRequest, context: Context
    ) -> v1.GetPodResourcesResponse:
        await _relaying_errors(self._kubelet.check_get_is_served(), context)
        # Kubelet knows a pod a little before any file shows it, so a miss is asked afresh.
        for cached in (True, False):
            snapshot = await _relaying_errors(self._snapshots.now(cached=cached), context)
            if found := snapshot.pods.get((request.pod_namespace, request.pod_name)):
                return v1.GetPodResourcesResponse(pod_resources=found)
        return await refuse_unknown_pod(request, context)

    async def GetAllocatableResources(
        self, request: object, context: Context
    ) -> v1.AllocatableResourcesResponse:
        totals = await _relaying_errors(self._kubelet.allocatable.answer(), context)
        return describe_allocatable(MergedNode(self._neighbours.knowledge(), totals=totals))

    async def Watch(self, request: object, context: Context) -> AsyncIterator[bytes]:
        await _relaying_errors(self._snapshots.now(), context)
        sent = None
        async for snapshot in self._snapshots.latest.watch():
            # On the wire, a WatchResponse is a ListPodResourcesResponse.
            if snapshot and snapshot.v1_list != sent:
                yield (sent := snapshot.v1_list)


class _V1alpha1:
    def __init__(self, snapshots: Snapshots) -> None:
        self._snapshots = snapshots

    async def List(self, request: object, context: Context) -> bytes:
        return (await _relaying_errors(self._snapshots.now(), context)).v1alpha1_list


def exporter_services(kubelet: Kubelet, neighbours: Neighbours, snapshots: Snapshots) -> Services:
    current = _V1(kubelet, neighbours, snapshots)
    old = _V1alpha1(Snapshots(kubelet.v1alpha1_pods, neighbours))
    return {V1_SERVICE: current, WATCH_SERVICE: current, V1ALPHA1_SERVICE: old}


async def _relaying_errors(answer: Awaitable[T], context: Context) -> T:
    try:
        return await answer
    except grpc.aio.AioRpcError as error:
        await context.abort(error.code(), error.details() or "")
