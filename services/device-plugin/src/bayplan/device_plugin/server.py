"""The five calls that kubelet makes to a plugin, on one socket."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

import grpc

from bayplan.common.aio.latest import Latest
from bayplan.common.files import FileIdentity
from bayplan.common.rpc.handlers import Context
from bayplan.common.rpc.server import serve_unix
from bayplan.device_plugin.listing import DeviceList, container_response
from bayplan.device_plugin.preference import prefer
from bayplan.hardware.device import Device
from bayplan.wire import deviceplugin_v1beta1_pb2 as wire

GRACE_SECONDS = 1.0

OnAllocate = Callable[[Mapping[str, Device]], Awaitable[None]]
"""Gets one container's devices, by advertised id, before kubelet does. May refuse them."""
BeforeStart = Callable[[Sequence[str]], Awaitable[None]]
"""Gets a container's ids before each of its starts. If it refuses, kubelet tries again later."""
RoomForCpus = Callable[[Mapping[str, Device]], Mapping[int, float]]
"""For a resource's devices: the exclusive CPUs that a container could expect, by NUMA node."""


class AllocationError(Exception):
    """Refuses an allocation. Kubelet fails the pod with this message."""


class Server:
    """Serves a list of devices at `address`. It does not register; `Plugin` does."""

    def __init__(
        self,
        address: Path,
        devices: DeviceList,
        *,
        on_allocate: OnAllocate | None = None,
        before_start: BeforeStart | None = None,
        cpu_room: RoomForCpus | None = None,
    ) -> None:
        self.address = address
        self.options = wire.DevicePluginOptions(
            get_preferred_allocation_available=True, pre_start_required=before_start is not None
        )
        self.streams = Latest(0)
        """How many ListAndWatch streams are open."""
        self._list = Latest(devices)
        self._on_allocate = on_allocate
        self._before_start = before_start
        self._cpu_room = cpu_room
        self._serving = Latest(False)

    def update(self, devices: DeviceList) -> None:
        self._list.set(devices)

    async def run(self) -> None:
        """Serve until cancelled."""
        async with self.serving():
            await asyncio.Event().wait()

    async def ready(self) -> None:
        await self._serving.until(bool)

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[FileIdentity]:
        services = {wire.DESCRIPTOR.services_by_name["DevicePlugin"]: self}
        async with serve_unix(self.address, services, grace=GRACE_SECONDS) as socket:
            self._serving.set(True)
            try:
                yield socket
            finally:
                self._serving.set(False)

    async def GetDevicePluginOptions(
        self, request: wire.Empty, context: Context
    ) -> wire.DevicePluginOptions:
        return self.options

    async def ListAndWatch(self, request: wire.Empty, context: Context) -> AsyncIterator[bytes]:
        self.streams.set(self.streams.value + 1)
        try:
            sent = None
            async for devices in self._list.watch():
                # Kubelet rewrites its checkpoint for every message.
                if devices.serialised != sent:
                    yield (sent := devices.serialised)
        finally:
            self.streams.set(self.streams.value - 1)

    async def GetPreferredAllocation(
        self, request: wire.PreferredAllocationRequest, context: Context
    ) -> wire.PreferredAllocationResponse:
        response, devices = wire.PreferredAllocationResponse(), self._list.value.devices
        for each in request.container_requests:
            ids = prefer(
                devices,
                each.available_deviceIDs,
                each.must_include_deviceIDs,
                each.allocation_size,
                self._cpu_room(devices) if self._cpu_room else None,
            )
            response.container_responses.add(deviceIDs=ids)
        return response

    async def Allocate(
        self, request: wire.AllocateRequest, context: Context
    ) -> wire.AllocateResponse:
        containers = [
            await self._usable(c.devices_ids, context) for c in request.container_requests
        ]
        if self._on_allocate:
            try:
                for devices in containers:
                    await self._on_allocate(devices)
            except AllocationError as error:
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        return wire.AllocateResponse(
            container_responses=[container_response(list(each.values())) for each in containers]
        )

    async def PreStartContainer(
        self, request: wire.PreStartContainerRequest, context: Context
    ) -> wire.PreStartContainerResponse:
        try:
            if self._before_start:
                await self._before_start(request.devices_ids)
            else:
                await self._usable(request.devices_ids, context)
        except AllocationError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        return wire.PreStartContainerResponse()

    async def _usable(self, ids: Sequence[str], context: Context) -> dict[str, Device]:
        known, found = self._list.value.devices, dict[str, Device]()
        for id_ in ids:
            if (device := known.get(id_)) is None:
                await context.abort(grpc.StatusCode.NOT_FOUND, f"there is no device {id_[:80]!r}")
            if id_ in found:
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"{id_} is asked for twice")
            if fault := device.fault:
                await context.abort(
                    grpc.StatusCode.FAILED_PRECONDITION, f"{id_} is unhealthy: {fault}"
                )
            found[id_] = device
        return found
