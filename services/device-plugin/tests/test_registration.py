"""The library: a plugin stays registered, whatever happens to kubelet or to its socket."""

import asyncio
import re
import socket
from pathlib import Path

import grpc
import pytest

from bayplan.common.aio.tasks import Supervisor
from bayplan.common.errors import ConfigError
from bayplan.device_plugin import (
    AllocationError,
    Device,
    DeviceList,
    DeviceNode,
    Plugin,
    PluginManager,
    Server,
    SocketWatcher,
)
from bayplan.wire import deviceplugin_v1beta1_pb2 as wire
from testkit.device_manager import Connection, device_manager

NIC = "acn.azure.com/vnet-nic"
TWO = {"NIC-0": True, "NIC-1": True}


@pytest.fixture
async def manager(kubelet):
    # So long an interval that only events can explain what the tests see.
    async with PluginManager(socket_dir=kubelet.folder, check_interval=600) as manager:
        yield manager.add_plugin(NIC, 2)


async def test_counts_are_listed_and_allocated_as_in_the_reference(kubelet, manager):
    await manager.wait_ready()
    await kubelet.sees(NIC, TWO)
    response = await kubelet.current(NIC).allocate("NIC-1", "NIC-0")
    assert response == wire.ContainerAllocateResponse(envs={"NIC-0": "NIC-1", "NIC-1": "NIC-0"})


async def test_only_changes_are_sent(kubelet, manager):
    plugin = await kubelet.plugin(NIC)
    manager.track_devices(NIC, 2)
    await plugin.allocate("NIC-0")
    manager.track_devices(NIC, 0)
    await kubelet.sees(NIC, {})
    assert [len(each) for each in plugin.lists] == [2, 0]


async def test_a_plugin_without_a_count_does_not_register(kubelet, manager):
    manager.add_plugin("example.com/late").add_plugin("example.com/prompt", 1)
    await manager.unregistered.until(lambda names: names == {"example.com/late"})
    manager.track_devices("example.com/late", 3)
    assert len((await kubelet.plugin("example.com/late")).lists[0]) == 3


async def test_it_may_start_before_kubelet_and_its_folder(short_tmp):
    manager = PluginManager(socket_dir=short_tmp / "k/device-plugins", check_interval=600)
    async with Supervisor() as tasks:
        tasks.start("manager", manager.add_plugin(NIC, 2).run)
        await asyncio.sleep(0)
        async with device_manager(short_tmp / "k") as kubelet:
            await kubelet.sees(NIC, TWO)


async def _restart(kubelet, plugin):
    await kubelet.restart()


async def _delete_socket(kubelet, plugin):
    plugin.socket.unlink()


async def _replace_socket(kubelet, plugin):
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(str(kubelet.folder / "other"))
    (kubelet.folder / "other").replace(plugin.socket)


async def _break_stream(kubelet, plugin):
    await kubelet.hang_up(plugin)


async def _refuse_then_accept(kubelet, plugin):
    kubelet.refusals = 3
    await kubelet.hang_up(plugin)


@pytest.mark.parametrize(
    "mishap", [_restart, _delete_socket, _replace_socket, _break_stream, _refuse_then_accept]
)
async def test_it_registers_again_with_the_same_ids(kubelet, manager, mishap):
    plugin = await kubelet.plugin(NIC)
    for _ in range(2):
        await mishap(kubelet, plugin)
        again = await kubelet.plugin(NIC, after=plugin)
        assert again.health == TWO
        assert again.socket != plugin.socket
        plugin = again


async def test_the_survivor_of_two_instances_keeps_its_socket(kubelet):
    async with PluginManager(socket_dir=kubelet.folder) as second:
        async with PluginManager(socket_dir=kubelet.folder) as first:
            old = await kubelet.plugin(first.add_plugin(NIC, 2).plugins[NIC].resource_name)
            await second.add_plugin(NIC, 2).wait_ready()
            assert old.socket.is_socket()
        assert not old.socket.exists()
        survivor = await kubelet.plugin(NIC, after=old)
        assert survivor.socket == second.plugins[NIC].socket
        assert (await survivor.allocate("NIC-0")).envs


async def test_cleaning_removes_only_its_own_dead_sockets(kubelet, manager):
    live = (await kubelet.plugin(NIC)).socket
    manager.add_plugin(f"{NIC}-2", 1)
    longer = (await kubelet.plugin(f"{NIC}-2")).socket
    dead, foreign = (each.with_name(f"{each.stem[:-6]}000000.sock") for each in (live, longer))
    for path in (dead, foreign):
        with socket.socket(socket.AF_UNIX) as abandoned:
            abandoned.bind(str(path))
    before = set(kubelet.folder.iterdir())
    Plugin(NIC, SocketWatcher(), socket_dir=kubelet.folder).clean_old_state()
    assert before - set(kubelet.folder.iterdir()) == {dead}


async def test_the_kubelet_socket_may_be_elsewhere(kubelet):
    elsewhere = kubelet.root / "other.sock"
    (kubelet.folder / "kubelet.sock").rename(elsewhere)
    async with PluginManager(socket_dir=kubelet.folder, kubelet_socket=elsewhere) as manager:
        manager.add_plugin(NIC, 2)
        await kubelet.sees(NIC, TWO)


async def test_a_removed_plugin_takes_its_socket(kubelet, manager):
    plugin = await kubelet.plugin(NIC)
    await manager.remove_plugin(NIC)
    assert not plugin.socket.exists()


async def test_mistakes_are_refused(manager, short_tmp):
    with pytest.raises(ValueError, match="already a plugin"):
        manager.add_plugin(NIC, 1)
    with pytest.raises(ValueError, match="needs a domain"):
        manager.add_plugin("nic", 1)
    with pytest.raises(ValueError, match="whole number"):
        manager.track_devices(NIC, -1)
    with pytest.raises(KeyError):
        manager.track_devices("example.com/unknown", 1)
    with pytest.raises(ValueError, match="4 MiB"):
        DeviceList.of([Device(id="x" * 56)], replicas=60_000)
    with pytest.raises(ConfigError, match="too long"):
        PluginManager(socket_dir=short_tmp / ("x" * 70))


async def test_a_server_alone_answers_all_five_calls(short_tmp):
    async def refuse_c(devices):
        if "c" in devices:
            raise AllocationError("c is resting")

    control = DeviceNode("/dev/control", "/dev/control")
    devices = [
        Device(id="a", nodes=(control, DeviceNode("/dev/a", "/dev/stick")), numa_node=0),
        Device(id="b", nodes=(control, DeviceNode("/dev/b", "/dev/stick"))),
        Device(id="c"),
        Device(id="d", fault="on fire"),
    ]
    server = Server(short_tmp / "s.sock", DeviceList.of(devices), on_allocate=refuse_c)
    async with Supervisor() as tasks:
        tasks.start("server", server.run)
        await server.ready()
        plugin = Connection(server.address)
        stub = plugin.stub
        assert (await stub.GetDevicePluginOptions(wire.Empty())).get_preferred_allocation_available
        listed = (await stub.ListAndWatch(wire.Empty()).read()).devices
        assert [each.HasField("topology") for each in listed] == [True, False, False, False]
        asked = {"available_deviceIDs": ["d", "b", "nonsense"], "allocation_size": 2}
        reply = await stub.GetPreferredAllocation(
            wire.PreferredAllocationRequest(container_requests=[asked])
        )
        assert reply.container_responses[0].deviceIDs == ["b"]
        await stub.PreStartContainer(wire.PreStartContainerRequest(devices_ids=["a"]))
        given = [(d.host_path, d.container_path) for d in (await plugin.allocate("a", "b")).devices]
        assert given == [
            ("/dev/control",) * 2,
            ("/dev/a", "/dev/stick"),
            ("/dev/b", "/dev/stick.1"),
        ]
        for ids, message in [
            (["z"], "there is no device 'z'"),
            (["a", "a"], "a is asked for twice"),
            (["d"], "d is unhealthy: on fire"),
            (["c"], "c is resting"),
        ]:
            with pytest.raises(grpc.RpcError) as refusal:
                await plugin.allocate(*ids)
            assert refusal.value.details() == message
        await plugin.channel.close()


async def test_the_manuals_example_runs(kubelet):
    page = (Path(__file__).parents[3] / "docs/reference/device-plugin.md").read_text()
    [example] = re.findall(r"```python\n(.*?)asyncio\.run", page, re.DOTALL)
    names = {"folder": kubelet.folder}
    exec(example.replace("PluginManager()", "PluginManager(socket_dir=folder)"), names)
    async with Supervisor() as tasks:
        tasks.start("example", names["main"])
        await kubelet.sees("example.com/nic", {"NIC-0": True, "NIC-1": True})
        given = await (await kubelet.plugin("example.com/dice")).allocate("d6::9")
    assert given.devices[0].container_path == "/dev/dice"
