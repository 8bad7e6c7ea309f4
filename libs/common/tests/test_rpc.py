import asyncio
import stat
from contextlib import AsyncExitStack

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from bayplan.common.errors import ConfigError
from bayplan.common.readiness import Readiness
from bayplan.common.rpc.channel import unix_channel
from bayplan.common.rpc.server import serve_unix
from bayplan.sandbox import toolchain
from bayplan.sandbox.errors import run
from bayplan.wire import deviceplugin_v1beta1_pb2 as api
from bayplan.wire.deviceplugin_v1beta1_pb2_grpc import DevicePluginStub


class Plugin:
    def __init__(self, pre_start=False):
        self.pre_start = pre_start
        self.entered, self.release = asyncio.Event(), asyncio.Event()

    async def GetDevicePluginOptions(self, request, context):
        return api.DevicePluginOptions(pre_start_required=self.pre_start).SerializeToString()

    async def ListAndWatch(self, request, context):
        yield api.ListAndWatchResponse(devices=[api.Device(ID="x" * (5 << 20))])
        await asyncio.Event().wait()

    async def Allocate(self, request, context):
        self.entered.set()
        await self.release.wait()
        return api.AllocateResponse(container_responses=[{}])


def serving(path, plugin=None, **options):
    service = api.DESCRIPTOR.services_by_name["DevicePlugin"]
    return serve_unix(path, {service: plugin or Plugin()}, **options)


async def test_the_socket_is_private_alone_in_its_folder_and_removed(short_tmp):
    async with serving(path := short_tmp / "a.sock"):
        assert list(short_tmp.iterdir()) == [path]
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert list(short_tmp.iterdir()) == []


async def test_stopping_the_old_server_leaves_its_successor_reachable(short_tmp):
    path = short_tmp / "a.sock"
    async with AsyncExitStack() as old:
        await old.enter_async_context(serving(path))
        async with serving(path, Plugin(pre_start=True)), unix_channel(path) as channel:
            await old.aclose()
            options = await DevicePluginStub(channel).GetDevicePluginOptions(api.Empty())
            assert options.pre_start_required


async def test_stopping_ends_streams_cleanly_and_lets_calls_finish(short_tmp):
    path, plugin = short_tmp / "a.sock", Plugin()
    async with AsyncExitStack() as server, unix_channel(path) as channel:
        await server.enter_async_context(serving(path, plugin, grace=3600))
        stream = DevicePluginStub(channel).ListAndWatch(api.Empty())
        assert len((await stream.read()).devices[0].ID) == 5 << 20
        call = DevicePluginStub(channel).Allocate(api.AllocateRequest())
        await plugin.entered.wait()
        stopping = asyncio.create_task(server.aclose())
        assert await stream.code() == grpc.StatusCode.OK
        plugin.release.set()
        assert len((await call).container_responses) == 1
        await stopping


async def test_health_follows_readiness(short_tmp):
    path, readiness = short_tmp / "a.sock", Readiness("kubelet")
    async with serving(path, readiness=readiness), unix_channel(path) as channel:
        statuses = HealthStub(channel).Watch(HealthCheckRequest())
        assert (await statuses.read()).status == HealthCheckResponse.NOT_SERVING
        readiness.set("kubelet", met=True)
        assert (await statuses.read()).status == HealthCheckResponse.SERVING
        with pytest.raises(grpc.aio.AioRpcError, match="NOT_FOUND"):
            await HealthStub(channel).Check(HealthCheckRequest(service="other"))


async def test_grpcurl_can_call_it_through_reflection(short_tmp):
    grpcurl = await asyncio.to_thread(toolchain.program, "grpcurl")
    async with serving(path := short_tmp / "a.sock", Plugin(pre_start=True)):
        method = "v1beta1.DevicePlugin/GetDevicePluginOptions"
        command = [grpcurl, "-plaintext", "-authority=localhost", f"unix://{path}", method]
        assert "true" in await asyncio.to_thread(run, command)


async def test_a_path_too_long_for_a_socket_is_refused(short_tmp):
    with pytest.raises(ConfigError, match="107 bytes"):
        async with serving(short_tmp / ("x" * 108)):
            pass
