"""The gRPC methods."""

import bisect
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import aclosing

import grpc
import xxhash

from bayplan.api.informer.v1 import informer_pb2 as api
from bayplan.common.rpc.handlers import Context
from bayplan.informer.cluster import Cluster
from bayplan.informer.server.access import Access, refuse
from bayplan.informer.server.hub import BATCH, Hub

INFORMER_SERVICE = api.DESCRIPTOR.services_by_name["InformerService"]
MAX_PAGE_SIZE = 500
MAX_PAGE_BYTES = 3 << 20
"""Below the 4 MiB that gRPC clients accept by default."""
MAX_WATCHES = 4096
LIST_SECONDS = 5.0
_FIELDS_OF = {
    api.TRIGGER_NODE_SLO_SPEC: ("node_slo_json",),
    api.TRIGGER_ALL_PODS: ("pods",),
    api.TRIGGER_NODE_TOPOLOGY: ("topology_json",),
    api.TRIGGER_NODE_METADATA: ("labels", "annotations"),
    api.TRIGGER_REPORTS: ("reports",),
}


class InformerApi:
    """Answers the callers that read nodes' states."""

    def __init__(self, cluster: Cluster, hub: Hub, access: Access) -> None:
        self._cluster = cluster
        self._hub = hub
        self._access = access
        self._watches = 0

    async def GetNode(self, request: api.GetNodeRequest, context: Context) -> api.GetNodeResponse:
        await self._admit(context, "get", request.name)
        if not request.name:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "name the node")
        if not (found := await self._hub.read([request.name])):
            pinned = self._cluster.only_node
            advice = f"; this informer is pinned to {pinned}" if pinned else ""
            await context.abort(
                grpc.StatusCode.NOT_FOUND, f"there is no node {request.name[:253]!r}{advice}"
            )
        return api.GetNodeResponse(node=found[0])

    async def ListNodes(
        self, request: api.ListNodesRequest, context: Context
    ) -> api.ListNodesResponse:
        await self._admit(context, "list")
        if request.page_size < 0:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "page_size cannot be negative")
        names = self._hub.names()
        first = bisect.bisect_right(names, request.page_token)
        wanted = names[first : first + min(request.page_size or MAX_PAGE_SIZE, MAX_PAGE_SIZE)]
        page, size = api.ListNodesResponse(), 0
        for start in range(0, len(wanted), BATCH):
            for state in await self._hub.read(wanted[start : start + BATCH]):
                size += state.ByteSize()
                if size > MAX_PAGE_BYTES and page.nodes:
                    page.next_page_token = page.nodes[-1].name
                    return page
                page.nodes.append(state)
        if first + len(wanted) < len(names):
            page.next_page_token = wanted[-1]
        return page

    async def WatchNodes(
        self, request: api.WatchNodesRequest, context: Context
    ) -> AsyncIterator[api.WatchNodesResponse]:
        await self._admit(context, "watch", request.name)
        if not _FIELDS_OF.keys() >= set(request.triggers):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a trigger is unknown")
        if self._watches >= MAX_WATCHES:
            await refuse(
                context, grpc.StatusCode.RESOURCE_EXHAUSTED, f"{MAX_WATCHES} watches are open"
            )
        self._watches += 1
        try:
            async with (
                self._access.rechecking(context, "watch", request.name) as refusal,
                aclosing(self._events(request)) as events,
            ):
                async for event in events:
                    if refusal.value:
                        await refuse(context, *refusal.value)
                    yield event
        finally:
            self._watches -= 1

    async def GetVolumeName(
        self, request: api.GetVolumeNameRequest, context: Context
    ) -> api.GetVolumeNameResponse:
        await self._admit(context, "list")
        if not (claims := self._cluster.volume_claims()):
            await context.abort(
                grpc.StatusCode.FAILED_PRECONDITION, "the BlkIOReconcile feature gate is off"
            )
        if not (claims.synced.value or await claims.synced.changed(0, within=LIST_SECONDS)):
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the claims are still being listed")
        volume = self._cluster.volume_name(request.namespace, request.name)
        return api.GetVolumeNameResponse(volume_name=volume)

    async def _events(
        self, request: api.WatchNodesRequest
    ) -> AsyncGenerator[api.WatchNodesResponse, None]:
        fields = {field for trigger in request.triggers for field in _FIELDS_OF[trigger]}
        digests: dict[str, int] = {}
        async with aclosing(self._hub.watch(request.name)) as events:
            async for event in events:
                name = event.node.name
                if event.type == api.EVENT_TYPE_DELETED:
                    digests.pop(name, None)
                elif fields and event.type == api.EVENT_TYPE_UPDATED:
                    previous, digests[name] = digests.get(name), _digest(event.node, fields)
                    if previous == digests[name]:
                        continue
                yield event

    async def _admit(self, context: Context, verb: str, node: str = "") -> None:
        await self._access.admit(context, verb, node)
        if not self._hub.nodes.synced.value:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the nodes are still being listed")


def _digest(state: api.NodeState, fields: Iterable[str]) -> int:
    part = api.NodeState(**{f: getattr(state, f) for f in ("uid", "has_synced", *fields)})
    return xxhash.xxh3_64_intdigest(part.SerializeToString(deterministic=True))
