"""Kubelet's device manager at the wire, for tests and benchmarks that need no node."""

import asyncio
import base64
import json
import sys
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress

import grpc

from bayplan.common.aio.latest import Latest
from bayplan.common.aio.tasks import cancel_all
from bayplan.common.files import write_atomically
from bayplan.common.rpc.channel import unix_channel
from bayplan.common.rpc.server import serve_unix
from bayplan.wire import deviceplugin_v1beta1_pb2 as wire
from bayplan.wire import podresources_v1_pb2 as pod_wire
from bayplan.wire.deviceplugin_v1beta1_pb2_grpc import DevicePluginStub
from testkit.processes import running


class Connection:
    """One registration: the plugin's stub, and every list that it has sent."""

    def __init__(self, socket):
        self.socket = socket
        self.channel = unix_channel(socket, max_message_bytes=4 << 20)
        self.stub = DevicePluginStub(self.channel)
        self.lists = []
        self.open = True

    @property
    def health(self):
        return {d.ID: d.health == "Healthy" for d in self.lists[-1]} if self.lists else None

    async def allocate(self, *ids):
        request = wire.AllocateRequest(container_requests=[{"devices_ids": ids}])
        return (await self.stub.Allocate(request, timeout=20)).container_responses[0]

    async def start_container(self, *ids):
        """Why the plugin refuses, if it does. As kubelet, it asks only a plugin that wants that."""
        try:
            if self.options.pre_start_required:
                request = wire.PreStartContainerRequest(devices_ids=ids)
                await self.stub.PreStartContainer(request, timeout=20)
        except grpc.aio.AioRpcError as error:
            return error.details()
        return ""

    async def prefer(self, available, size=1):
        wanted = {"available_deviceIDs": available, "allocation_size": size}
        request = wire.PreferredAllocationRequest(container_requests=[wanted])
        reply = await self.stub.GetPreferredAllocation(request, timeout=20)
        return list(reply.container_responses[0].deviceIDs)


class DeviceManager:
    def __init__(self, root):
        self.root = root
        self.folder = root / "device-plugins"
        self.folder.mkdir(parents=True, exist_ok=True)
        (root / "pod-resources").mkdir(exist_ok=True)
        self.connections = {}
        """By resource, oldest first."""
        self.changes = Latest(None)
        self.refusals = 0
        self.pods = {}
        self._entries = []
        self._streams = {}
        self._serving = AsyncExitStack()

    async def start(self):
        """As kubelet does, it first removes every socket in the folder."""
        for path in self.folder.iterdir():
            if path.is_socket():
                path.unlink(missing_ok=True)
        self._write_checkpoint()
        for path, service in {
            self.root / "pod-resources/kubelet.sock": pod_wire.DESCRIPTOR.services_by_name[
                "PodResourcesLister"
            ],
            self.folder / "kubelet.sock": wire.DESCRIPTOR.services_by_name["Registration"],
        }.items():
            await self._serving.enter_async_context(serve_unix(path, {service: self}, grace=0))

    async def stop(self):
        await self._serving.aclose()
        await cancel_all(self._streams.values())
        for connection in self._streams:
            await connection.channel.close()
        self._streams.clear()

    async def restart(self):
        await self.stop()
        await self.start()

    async def hang_up(self, connection):
        await cancel_all([self._streams[connection]])

    async def until(self, condition, *, within=20):
        async with asyncio.timeout(within):
            await self.changes.until(lambda _: condition())

    def current(self, resource):
        """The newest open connection that has sent a list."""
        found = [c for c in self.connections.get(resource, ()) if c.open and c.lists]
        return found[-1] if found else None

    async def plugin(self, resource, *, after=None):
        await self.until(lambda: self.current(resource) not in (None, after))
        return self.current(resource)

    async def sees(self, resource, health):
        """Wait until the list is exactly this: {id: healthy}."""

        def now():
            return (connection := self.current(resource)) and connection.health

        with suppress(TimeoutError):
            await self.until(lambda: now() == health)
        assert now() == health

    async def admit(self, name, resource, *ids, uid=None):
        """Allocate for a pod, and record it as kubelet would."""
        response = await (await self.plugin(resource)).allocate(*ids)
        self.record(name, resource, *ids, uid=uid, response=response.SerializeToString())
        return response

    def record(self, name, resource, *ids, uid=None, response=b""):
        self.pods[name] = {"resource_name": resource, "device_ids": ids}
        self._entries.append(
            {
                "PodUID": uid or f"uid-of-{name}",
                "ContainerName": "main",
                "ResourceName": resource,
                "DeviceIDs": {"-1": ids},
                "AllocResp": base64.b64encode(response).decode(),
            }
        )
        self._write_checkpoint()

    def end_pod(self, name):
        """Its entry stays in the checkpoint, as it does in kubelet's."""
        del self.pods[name]

    def prune(self, uid):
        """Kubelet does this at the next allocation."""
        self._entries = [entry for entry in self._entries if entry["PodUID"] != uid]

    def _write_checkpoint(self):
        data = {"Data": {"PodDeviceEntries": self._entries or None}, "Checksum": 1}
        path = self.folder / "kubelet_internal_checkpoint"
        write_atomically(path, json.dumps(data).encode(), durable=False)

    async def Register(self, request, context):
        if self.refusals:
            self.refusals -= 1
            await context.abort(grpc.StatusCode.UNKNOWN, "not now")
        assert request.version == "v1beta1"
        connection = Connection(self.folder / request.endpoint)
        connection.options = await connection.stub.GetDevicePluginOptions(wire.Empty(), timeout=10)
        self.connections.setdefault(request.resource_name, []).append(connection)
        self._streams[connection] = asyncio.create_task(self._watch(connection))
        return wire.Empty()

    async def List(self, request, context):
        return pod_wire.ListPodResourcesResponse(
            pod_resources=[
                {"name": name, "namespace": "default", "containers": [{"devices": [devices]}]}
                for name, devices in self.pods.items()
            ]
        )

    async def _watch(self, connection):
        stream = connection.stub.ListAndWatch(wire.Empty())
        try:
            with suppress(grpc.RpcError):
                async for message in stream:
                    connection.lists.append(message.devices)
                    self.changes.touch()
        finally:
            stream.cancel()
            connection.open = False
            self.changes.touch()


@asynccontextmanager
async def device_manager(root, *, started=True):
    manager = DeviceManager(root)
    try:
        if started:
            await manager.start()
        yield manager
    finally:
        await manager.stop()


def device_plugin_arguments(folder):
    """Everything under `folder`; the kubelet's root is folder/kubelet."""
    places = {name: folder / name for name in ("kubelet", "state", "run")}
    return ["--node-name=node", *(f"--{name}-dir={path}" for name, path in places.items())]


@contextmanager
def device_plugin_process(folder, *arguments, **options):
    command = [sys.executable, "-m", "bayplan.device_plugin", *device_plugin_arguments(folder)]
    with running([*command, *map(str, arguments)], log=folder / "log", **options) as process:
        yield process
