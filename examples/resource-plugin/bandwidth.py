"""A resource plugin that shares out each NUMA node's memory bandwidth, in GB/s.

It keeps its accounts in memory. After a restart the ORM sees that they are empty, and allocates
again for the containers that run.
"""

import argparse
import asyncio
import signal
from pathlib import Path

import grpc

from bayplan.common.rpc.handlers import Context
from bayplan.common.rpc.server import serve_unix
from bayplan.hardware.topology import read_machine
from bayplan.wire import pluginregistration_v1_pb2 as registration
from bayplan.wire import resourceplugin_v1alpha1_pb2 as api

RESOURCE = "example.com/bandwidth"


class Bandwidth:
    def __init__(self, capacity: dict[int, float]) -> None:
        self.capacity = capacity
        self.held: dict[tuple[str, str], tuple[int, float]] = {}
        """A node and an amount, by pod UID and container."""

    async def GetInfo(self, request: object, context: Context) -> registration.PluginInfo:
        return registration.PluginInfo(
            type="ResourcePlugin", name=RESOURCE, supported_versions=["v1alpha1"]
        )

    async def NotifyRegistrationStatus(
        self, request: registration.RegistrationStatus, context: Context
    ) -> registration.RegistrationStatusResponse:
        print(request.error or "registered", flush=True)
        return registration.RegistrationStatusResponse()

    async def GetResourcePluginOptions(
        self, request: object, context: Context
    ) -> api.ResourcePluginOptions:
        return api.ResourcePluginOptions(with_topology_alignment=True, need_reconcile=True)

    async def GetTopologyHints(
        self, request: api.ResourceRequest, context: Context
    ) -> api.ResourceHintsResponse:
        hints = [api.TopologyHint(nodes=[node], preferred=True) for node in self._roomy(request)]
        return api.ResourceHintsResponse(
            resource_hints={RESOURCE: api.ListOfTopologyHints(hints=hints)}
        )

    async def Allocate(
        self, request: api.ResourceRequest, context: Context
    ) -> api.ResourceAllocationResponse:
        amount = request.resource_requests[RESOURCE]
        if not (nodes := self._roomy(request)):
            await context.abort(
                grpc.StatusCode.RESOURCE_EXHAUSTED, f"no NUMA node has {amount:g} GB/s free"
            )
        # Under a lenient policy the hint may name nodes that were never offered.
        node = next((node for node in nodes if node in request.hint.nodes), nodes[0])
        self.held[request.pod_uid, request.container_name] = node, amount
        return api.ResourceAllocationResponse(allocation_result=_allocation(node, amount))

    async def RemovePod(
        self, request: api.RemovePodRequest, context: Context
    ) -> api.RemovePodResponse:
        self.held = {key: held for key, held in self.held.items() if key[0] != request.pod_uid}
        return api.RemovePodResponse()

    async def GetResourcesAllocation(
        self, request: object, context: Context
    ) -> api.GetResourcesAllocationResponse:
        reply = api.GetResourcesAllocationResponse()
        for (uid, container), held in self.held.items():
            reply.pod_resources[uid].container_resources[container].CopyFrom(_allocation(*held))
        return reply

    async def GetTopologyAwareResources(
        self, request: api.GetTopologyAwareResourcesRequest, context: Context
    ) -> api.GetTopologyAwareResourcesResponse:
        reply = api.GetTopologyAwareResourcesResponse()
        if held := self.held.get((request.pod_uid, request.container_name)):
            node, amount = held
            resource = reply.container_topology_aware_resources.allocated_resources[RESOURCE]
            resource.is_scalar_resource = True
            resource.aggregated_quantity = resource.original_aggregated_quantity = amount
            resource.topology_aware_quantity_list.add(node=node, resource_value=amount)
        return reply

    async def GetTopologyAwareAllocatableResources(
        self, request: object, context: Context
    ) -> api.GetTopologyAwareAllocatableResourcesResponse:
        reply = api.GetTopologyAwareAllocatableResourcesResponse()
        resource = reply.allocatable_resources[RESOURCE]
        resource.is_scalar_resource = True
        total = sum(self.capacity.values())
        resource.aggregated_allocatable_quantity = resource.aggregated_capacity_quantity = total
        for node, amount in self.capacity.items():
            resource.topology_aware_allocatable_quantity_list.add(node=node, resource_value=amount)
        return reply

    def _roomy(self, request: api.ResourceRequest) -> list[int]:
        """A call may be repeated, so what the container already holds counts as free."""
        free = dict(self.capacity)
        for key, (node, amount) in self.held.items():
            if key != (request.pod_uid, request.container_name):
                free[node] -= amount
        return [node for node in free if free[node] >= sum(request.resource_requests.values())]


def _allocation(node: int, amount: float) -> api.ResourceAllocation:
    info = api.ResourceAllocationInfo(
        is_scalar_resource=True,
        allocated_quantity=amount,
        # The ORM keeps the container's memory on the node whose bandwidth it was given.
        oci_property_name="CpusetMems",
        allocation_result=str(node),
    )
    return api.ResourceAllocation(resource_allocation={RESOURCE: info})


async def serve(socket: Path, plugin: Bandwidth) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    services = {
        registration.DESCRIPTOR.services_by_name["Registration"]: plugin,
        api.DESCRIPTOR.services_by_name["ResourcePlugin"]: plugin,
    }
    socket.parent.mkdir(parents=True, exist_ok=True)
    async with serve_unix(socket, services):
        await stop.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--per-node", type=float, default=100, help="GB/s on each NUMA node")
    parser.add_argument("--socket", type=Path, default="/run/bayplan/plugin-socks/bandwidth.sock")
    parser.add_argument("--sysroot", type=Path, default="/")
    arguments = parser.parse_args()
    nodes = {cpu.numa_node for cpu in read_machine(arguments.sysroot).cpus}
    capacity = {node: arguments.per_node for node in nodes if node is not None}
    asyncio.run(serve(arguments.socket, Bandwidth(capacity)))


if __name__ == "__main__":
    main()
