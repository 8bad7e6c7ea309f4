"""An external resource plugin at the wire, which does as a test tells it."""

import asyncio
from collections import defaultdict
from contextlib import asynccontextmanager

import grpc

from bayplan.common.rpc.channel import unix_channel
from bayplan.common.rpc.server import serve_unix
from bayplan.wire import pluginregistration_v1_pb2 as watched
from bayplan.wire import resourceplugin_v1alpha1_pb2 as api
from bayplan.wire.resourceplugin_v1alpha1_pb2_grpc import RegistrationStub
from testkit.waiting import eventually


class FakePlugin:
    """It offers each of `nodes`. `gives` has the fields of its allocations, by resource."""

    def __init__(self, name="example.com/cache", *, nodes=(0, 1), gives=None, **options):
        self.name, self.nodes, self.gives = name, nodes, gives or {}
        self.options = api.ResourcePluginOptions(**{"with_topology_alignment": True, **options})
        self.info = watched.PluginInfo(
            type="ResourcePlugin", name=name, supported_versions=["v1alpha1"]
        )
        self.held = {}
        self.requests = defaultdict(list)
        self.errors = {}
        """Messages, by the method that fails with them."""
        self.awake = asyncio.Event()
        """While it is clear, no call is answered."""
        self.awake.set()

    def serving(self, socket):
        socket.parent.mkdir(parents=True, exist_ok=True)
        services = {
            api.DESCRIPTOR.services_by_name["ResourcePlugin"]: self,
            watched.DESCRIPTOR.services_by_name["Registration"]: self,
        }
        return serve_unix(socket, services, grace=0)

    @asynccontextmanager
    async def watched_by(self, node, socket="plugin.sock"):
        notices = self.requests["NotifyRegistrationStatus"]
        notices.clear()
        async with self.serving(node.run_dir / "plugin-socks" / socket):
            await eventually(lambda: notices)
            yield self

    async def register(self, node, endpoint, **fields):
        socket = node.settings().registration_socket
        defaults = {"version": "v1alpha1", "resource_name": self.name, "options": self.options}
        async with unix_channel(socket) as channel:
            request = api.RegisterRequest(endpoint=endpoint, **defaults | fields)
            await RegistrationStub(channel).Register(request, timeout=30)

    async def _called(self, method, request, context):
        self.requests[method].append(request)
        await self.awake.wait()
        if method in self.errors:
            await context.abort(grpc.StatusCode.UNKNOWN, self.errors[method])

    async def GetInfo(self, request, context):
        await self._called("GetInfo", request, context)
        return self.info

    async def NotifyRegistrationStatus(self, request, context):
        await self._called("NotifyRegistrationStatus", request, context)
        return watched.RegistrationStatusResponse()

    async def GetResourcePluginOptions(self, request, context):
        await self._called("GetResourcePluginOptions", request, context)
        return self.options

    async def GetTopologyHints(self, request, context):
        await self._called("GetTopologyHints", request, context)
        hints = [api.TopologyHint(nodes=[node], preferred=True) for node in self.nodes]
        return api.ResourceHintsResponse(resource_hints={self.name: {"hints": hints}})

    async def Allocate(self, request, context):
        await self._called("Allocate", request, context)
        amount = request.resource_requests[self.name]
        scalar = {"is_scalar_resource": True, "allocated_quantity": amount}
        given = {name: scalar | fields for name, fields in ({self.name: {}} | self.gives).items()}
        allocation = api.ResourceAllocation(resource_allocation=given)
        self.held.setdefault(request.pod_uid, {})[request.container_name] = allocation
        return api.ResourceAllocationResponse(allocation_result=allocation)

    async def RemovePod(self, request, context):
        await self._called("RemovePod", request, context)
        self.held.pop(request.pod_uid, None)
        return api.RemovePodResponse()

    async def GetResourcesAllocation(self, request, context):
        await self._called("GetResourcesAllocation", request, context)
        pods = {uid: {"container_resources": held} for uid, held in self.held.items()}
        return api.GetResourcesAllocationResponse(pod_resources=pods)

    async def GetTopologyAwareResources(self, request, context):
        await self._called("GetTopologyAwareResources", request, context)
        reply = api.GetTopologyAwareResourcesResponse()
        if held := self.held.get(request.pod_uid, {}).get(request.container_name):
            amount = held.resource_allocation[self.name].allocated_quantity
            resource = reply.container_topology_aware_resources.allocated_resources[self.name]
            resource.aggregated_quantity = amount
            resource.topology_aware_quantity_list.add(node=self.nodes[0], resource_value=amount)
        return reply

    async def GetTopologyAwareAllocatableResources(self, request, context):
        await self._called("GetTopologyAwareAllocatableResources", request, context)
        reply = api.GetTopologyAwareAllocatableResourcesResponse()
        resource = reply.allocatable_resources[self.name]
        resource.aggregated_allocatable_quantity = 10 * len(self.nodes)
        for node in self.nodes:
            resource.topology_aware_allocatable_quantity_list.add(node=node, resource_value=10)
        return reply
