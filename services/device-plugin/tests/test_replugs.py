"""Sticks that are unplugged and come back under other numbers, while pods hold them."""

import asyncio
import json
import os
import threading
import time
import uuid

import grpc
import pytest
from prometheus_client import REGISTRY

from bayplan.common.reports.reader import read_report
from bayplan.device_plugin import controller
from bayplan.hardware.host import Host
from bayplan.hardware.inventory.cordons import Cordon
from bayplan.node import holder_events, holder_watch, twins
from bayplan.node.eviction import evictor
from bayplan.node.ledger.ledger import door_ledger
from bayplan.node.ledger.records import Use
from testkit.devices import Sticks
from testkit.evicting import PretendNode
from testkit.waiting import eventually, stays_async

NAME = "example.com/stick"
BY_ID = f"name: {NAME}, paths: [/dev/by-id/*]"
A, B = "by-id/A", "by-id/B"


@pytest.fixture
def sticks(machine):
    return Sticks(machine)


@pytest.fixture
def node(api_server, tmp_path, monkeypatch):
    monkeypatch.setattr(holder_watch, "DEAD_SECONDS", 0)
    monkeypatch.setattr(holder_watch, "FLUSH_SECONDS", 0.05)
    monkeypatch.setattr(evictor, "POLL_SECONDS", 0.05)
    node = PretendNode(api_server, tmp_path)
    node.flags = f"--node-name={node.name}", f"--kubeconfig={node.kubeconfig}"
    return node


def show(node, name, container_id):
    """As kubelet reports a container, at once or minutes later."""
    pod = node.call("GET", f"{node.pods_path}/{name}")
    pod["status"]["containerStatuses"][0]["containerID"] = f"containerd://{container_id}"
    node.call("PUT", f"{node.pods_path}/{name}/status", pod)


async def run_pod(node, kubelet, cgroups, name, *ids, shown=True):
    """Gives the id of its container."""
    await kubelet.admit(name, NAME, *ids, uid=(uid := node.add_pod(name)))
    container_id = cgroups.start(uid)
    if shown:
        show(node, name, container_id)
    return container_id


def swap_in(sticks):
    """B takes A's number, and A comes back under another."""
    sticks.unplug(A)
    sticks.plug(B, 0)
    sticks.plug(A, 1)


async def attention(service):
    view = await read_report(service.folder / "run", "device-plugin")
    assert view.report
    return {(each.kind, each.pod.name): each.message for each in view.report.attention}


async def needs(service, *wanted):
    async def same():
        found = await attention(service)
        assert found.keys() == set(wanted)
        return [found]

    return (await eventually(same))[0]


def specs(machine):
    return [path.read_text() for path in machine.path("/var/run/cdi").glob("*.json")]


@pytest.mark.parametrize("tty", ["ttyUSB0", "another-name"])
@pytest.mark.parametrize("while_down", [False, True])
async def test_numbers_that_a_container_can_reach_are_kept_from_other_pods(
    kubelet, sticks, service, while_down, tty
):
    def replug():
        sticks.unplug(A)
        sticks.plug(B, 0, tty)
        sticks.plug(A, 1)

    sticks.plug(A, 0)
    service.edit(BY_ID)
    async with service.running():
        await kubelet.admit("first", NAME, A)
        if not while_down:
            replug()
            await kubelet.sees(NAME, {A: True, B: False})
    if while_down:
        replug()
    async with service.running():
        await kubelet.sees(NAME, {A: True, B: False})
        await stays_async(lambda: not kubelet.current(NAME).health[B], during=0.3)
        with pytest.raises(grpc.RpcError, match=r"holds by-id/A .* may still have c188:0"):
            await kubelet.current(NAME).allocate(B)
        kubelet.end_pod("first")
        await kubelet.sees(NAME, {A: True, B: True})


async def test_a_holding_ends_although_the_next_pod_gets_its_id_at_once(kubelet, sticks, service):
    sticks.plug(A, 0)
    service.edit(BY_ID)
    async with service.running():
        await kubelet.admit("first", NAME, A)
        sticks.unplug(A)
        sticks.plug(B, 0)
        sticks.plug(A, 1)
        await kubelet.sees(NAME, {A: True, B: False})
        kubelet.end_pod("first")
        kubelet.prune("uid-of-first")
        await kubelet.admit("second", NAME, A)
        await kubelet.sees(NAME, {A: True, B: True})


async def test_a_container_that_its_pods_status_does_not_show_keeps_its_numbers(
    node, kubelet, cgroups, sticks, service
):
    """Kubelet shows none while a postStart hook runs."""
    sticks.plug(A, 0)
    service.edit(BY_ID)
    async with service.running(*node.flags):
        await kubelet.admit("hub", NAME, A, uid=(uid := node.add_pod("hub", started=None)))
        container = cgroups.start(uid)
        swap_in(sticks)
        await kubelet.sees(NAME, {A: True, B: False})
        await needs(service, ("device-unhealthy", ""))
        await stays_async(lambda: not kubelet.current(NAME).health[B], during=1.5)
        cgroups.restart(container)
        await kubelet.sees(NAME, {A: True, B: True})


async def test_a_container_that_was_created_before_a_replug_and_starts_after_keeps_its_numbers(
    node, kubelet, cgroups, sticks, service
):
    sticks.plug(A, 0)
    service.edit(BY_ID)
    async with service.running(*node.flags):
        cgroups.stop(await run_pod(node, kubelet, cgroups, "hub", A))
        assert not await kubelet.current(NAME).start_container(A)
        swap_in(sticks)
        await kubelet.sees(NAME, {A: True, B: False})
        uid = node.call("GET", f"{node.pods_path}/hub")["metadata"]["uid"]
        show(node, "hub", container := cgroups.start(uid))
        await needs(service, ("dead-device-node", "hub"), ("device-unhealthy", ""))
        cgroups.restart(container)
        await kubelet.sees(NAME, {A: True, B: True})


async def test_a_pod_is_not_evicted_for_a_container_that_may_have_the_new_numbers(
    node, kubelet, cgroups, sticks, service
):
    """Kubelet had leave to start it before the replug, and the runtime may have made it after."""
    sticks.plug(A, 0)
    service.edit(f"{BY_ID}, onLoss: {{action: evict, after: 1h}}")
    async with service.running(*node.flags):
        cgroups.stop(await run_pod(node, kubelet, cgroups, "hub", A))
        assert not await kubelet.current(NAME).start_container(A)
        swap_in(sticks)
        await kubelet.sees(NAME, {A: True, B: False})
        uid = node.call("GET", f"{node.pods_path}/hub")["metadata"]["uid"]
        node.start_container("hub", time.time())
        show(node, "hub", cgroups.start(uid))

        async def is_told():
            found = await attention(service)
            return "may have got" in found.get(("dead-device-node", "hub"), "")

        await eventually(is_told)
        await stays_async(lambda: not node.is_evicted("hub"), during=1)


async def test_two_holders_whose_sticks_swap_while_they_are_down_both_restart(
    node, kubelet, cgroups, sticks, service
):
    sticks.plug(A, 0)
    sticks.plug(B, 1)
    service.edit(BY_ID)
    async with service.running(*node.flags):
        for name, stick in (("a", A), ("b", B)):
            cgroups.stop(await run_pod(node, kubelet, cgroups, name, stick))
            assert not await kubelet.current(NAME).start_container(stick)  # The creation fails.
        sticks.unplug(B)
        swap_in(sticks)
        await kubelet.sees(NAME, {A: False, B: False})

        async def both_start():
            return [await kubelet.current(NAME).start_container(each) for each in (A, B)] == [
                ""
            ] * 2

        await eventually(both_start)


async def test_a_pod_that_was_deleted_by_force_holds_until_its_processes_end(
    node, kubelet, cgroups, sticks, service
):
    sticks.plug(A, 0)
    service.edit(BY_ID)
    async with service.running(*node.flags):
        await kubelet.admit("first", NAME, A, uid=(uid := node.add_pod("first")))
        cgroups.start(uid)
        swap_in(sticks)
        await kubelet.sees(NAME, {A: True, B: False})
        node.remove_pod("first")
        kubelet.end_pod("first")
        kubelet.prune(uid)
        await kubelet.admit("second", NAME, A, uid=node.add_pod("second"))
        await stays_async(lambda: not kubelet.current(NAME).health[B], during=1.5)
        assert "still being stopped" in await kubelet.current(NAME).start_container(A)
        cgroups.remove_pod(uid)
        await kubelet.sees(NAME, {A: True, B: True})
        assert not await kubelet.current(NAME).start_container(A)


@pytest.mark.parametrize("stops", [True, False])
async def test_a_fixed_device_is_given_once_the_pod_that_was_deleted_by_force_has_stopped(
    node, kubelet, cgroups, sticks, service, monkeypatch, stops
):
    """Kubelet admits no other pod meanwhile, so the wait has an end."""
    monkeypatch.setattr(controller, "HAND_OVER_SECONDS", 60 if stops else 2)
    read_from_checkpoint = asyncio.Event()
    monkeypatch.setattr(
        "bayplan.device_plugin.holders._trace", lambda *_: read_from_checkpoint.set()
    )
    sticks.plug(A, 0)
    service.edit(f"name: {NAME}, paths: [/dev/ttyUSB0]")
    async with service.running(*node.flags):
        await kubelet.admit("first", NAME, "ttyUSB0", uid=(uid := node.add_pod("first")))
        cgroups.start(uid)
        await eventually(read_from_checkpoint.is_set)
        node.remove_pod("first")
        kubelet.end_pod("first")
        second = asyncio.create_task(kubelet.current(NAME).allocate("ttyUSB0"))
        await stays_async(lambda: not second.done(), during=0.3)
        if stops:
            cgroups.remove_pod(uid)
        await asyncio.wait_for(second, 20)


async def test_without_cgroups_old_numbers_stay_with_the_pod_which_is_told_and_not_evicted(
    node, kubelet, sticks, service
):
    sticks.plug(A, 0)
    service.edit(f"{BY_ID}, onLoss: {{action: evict, after: 1h}}")
    async with service.running(*node.flags):
        await kubelet.admit("hub", NAME, A, uid=node.add_pod("hub"))
        swap_in(sticks)
        kinds = ("dead-device-node", "hub"), ("eviction-blocked", "hub"), ("device-unhealthy", "")
        assert "cgroups cannot be read" in (await needs(service, *kinds))[kinds[0]]
        assert not node.is_evicted("hub")


@pytest.mark.parametrize("restart", [False, True])
async def test_a_holder_outranks_a_resource_that_is_added_above_its_own(
    kubelet, sticks, service, restart
):
    by_tty, tty = "name: example.com/tty, paths: /dev/ttyUSB*", "ttyUSB0"
    sticks.plug(A, 0)
    service.edit(by_tty)
    async with service.running():
        await kubelet.admit("hub", "example.com/tty", tty)
        if not restart:
            service.edit(BY_ID, by_tty)
            await kubelet.sees(NAME, {A: False})
    service.edit(BY_ID, by_tty)
    async with service.running():
        await kubelet.sees(NAME, {A: False})
        with pytest.raises(grpc.RpcError, match=r"is held as example\.com/tty"):
            await kubelet.current(NAME).allocate(A)
        kubelet.end_pod("hub")
        await kubelet.sees(NAME, {A: True})


@pytest.mark.parametrize("held", [False, True])
async def test_a_resource_of_the_other_door_that_is_added_above_gets_the_stick_once_it_is_free(
    kubelet, sticks, service, held
):
    by_tty, tty = "name: example.com/tty, paths: /dev/ttyUSB*", "example.com/tty"
    wanted = Use(NAME, A, frozenset(["/dev/ttyUSB0"]))
    sticks.plug(A, 0)
    service.edit(by_tty)
    async with service.running(), door_ledger(service.settings(), "dra") as dra:
        await kubelet.sees(tty, {"ttyUSB0": True})
        if held:
            await kubelet.admit("hub", tty, "ttyUSB0")
        service.edit(f"{BY_ID}, expose: dra", by_tty)
        dra.hold([])
        await dra.offer([wanted])
        await kubelet.sees(tty, {"ttyUSB0": False})
        if held:
            await stays_async(lambda: wanted.key in dra.withheld.value, during=0.3)
            kubelet.end_pod("hub")
        await eventually(lambda: not dra.withheld.value)


async def test_a_held_function_that_is_rebound_is_not_offered_as_another_resource(
    kubelet, machine, service
):
    address, dpdk, any_vf = "0000:3b:10.1", "example.com/dpdk", "example.com/vf"
    machine.pci(address, driver="iavf", group=90)
    machine.touch("/dev/vfio/vfio")
    service.edit(
        f"name: {dpdk}, pci: {{vendor: '8086', driver: vfio-pci}}",
        f"name: {any_vf}, pci: {{vendor: '8086'}}",
    )
    async with service.running():
        await kubelet.admit("router", any_vf, address)
        machine.pci(address, driver="vfio-pci", group=90)
        machine.touch("/dev/vfio/90")
        await kubelet.sees(dpdk, {address: False})
        await stays_async(lambda: not kubelet.current(dpdk).health[address], during=0.5)
        kubelet.end_pod("router")
        await kubelet.sees(dpdk, {address: True})


async def test_after_a_reboot_a_holder_is_admitted_although_another_resource_comes_first(
    node, kubelet, cgroups, sticks, service
):
    sticks.plug(A, 0)
    service.edit(BY_ID)
    async with service.running(*node.flags):
        await kubelet.admit("hub", NAME, A, uid=(uid := node.add_pod("hub")))
        service.edit("name: example.com/tty, paths: /dev/ttyUSB*", BY_ID)
        await kubelet.sees("example.com/tty", {"ttyUSB0": False})
        await stays_async(lambda: kubelet.current(NAME).health[A], during=0.3)
        with pytest.raises(grpc.RpcError, match="both claim"):
            await kubelet.current(NAME).allocate(A)
        cgroups.start(uid)
        await kubelet.sees(NAME, {A: False})


@pytest.mark.parametrize("on_usb", [True, False])
@pytest.mark.parametrize("while_down", [False, True])
async def test_a_holder_keeps_its_stick_when_a_twin_takes_the_link(
    kubelet, machine, sticks, service, while_down, on_usb
):
    def plug(minor, number):
        if on_usb:
            return sticks.plug_usb(A, minor, f"1-{minor + 1}", number)
        sticks.plug(A, minor)
        return machine.path(f"/dev/ttyUSB{minor}").unlink

    unplug_own = plug(0, 1)
    service.edit(BY_ID)
    async with service.running("--cdi"):
        await kubelet.admit("hub", NAME, A)
        if not while_down:
            plug(1, 2)
            await kubelet.sees(NAME, {A: False})
    if while_down:
        plug(1, 2)
    before = kubelet.current(NAME)
    async with service.running("--cdi"):
        plugin = await kubelet.plugin(NAME, after=before)
        assert (
            "second device"
            in (await needs(service, ("device-unhealthy", "")))["device-unhealthy", ""]
        )
        assert not await plugin.start_container(A)
        assert "/dev/ttyUSB0" in specs(machine)[0]
        unplug_own()
        await needs(service, ("device-lost", "hub"))
        assert "unplugged" in await plugin.start_container(A)
        plug(2, 3)
        await kubelet.sees(NAME, {A: True})
        assert "/dev/ttyUSB2" in specs(machine)[0]


async def test_without_cdi_a_twin_costs_no_pod_and_no_container_starts_on_it(
    kubelet, sticks, service
):
    sticks.plug_usb(A, 0, "1-1", 1)
    service.edit(BY_ID)
    async with service.running():
        await kubelet.admit("hub", NAME, A)
        sticks.plug_usb(A, 1, "1-2", 2)
        await kubelet.sees(NAME, {A: False})
        await needs(service, ("device-unhealthy", ""))
        assert "second device" in await kubelet.current(NAME).start_container(A)
        kubelet.end_pod("hub")
        await kubelet.sees(NAME, {A: True})


@pytest.mark.parametrize("cdi", [True, False])
async def test_with_the_plugin_away_a_replug_leaves_the_runtime_nothing_to_start_with(
    kubelet, machine, sticks, service, cdi
):
    def is_all_there():
        paths = [node.host_path for node in response.devices]
        for spec in map(json.loads, specs(machine)):
            paths += [m["hostPath"] for m in spec["devices"][0]["containerEdits"].get("mounts", ())]
        # A link in kubelet's folder is outside the sysroot, and leads into it.
        paths = [path if path.startswith("/dev") else os.readlink(path) for path in paths]
        return all(map(Host(machine.root).stat, paths))

    unplug = sticks.plug_usb(A, 0, "1-1", 1)
    service.edit(BY_ID if cdi else f"name: {NAME}, usb: {{port: 1-1, nodes: tty}}")
    id_, flags = (A, ["--cdi"]) if cdi else ("port-1-1", [])
    async with service.running(*flags):
        response = await kubelet.admit("hub", NAME, id_)
    assert is_all_there()
    unplug()
    unplug_stranger = sticks.plug_usb("stranger", 0, "1-2", 2)
    unplug = sticks.plug_usb(A, 1, "1-1", 3)
    assert not is_all_there()
    for each in (unplug, unplug_stranger):
        each()
    sticks.plug_usb(A, 0, "1-1", 4)
    async with service.running(*flags):
        assert is_all_there()


async def test_a_container_gets_both_of_two_resources_that_have_one_path(kubelet, sticks, service):
    sticks.plug(A, 0)
    sticks.plug(B, 1)
    names = {A: "example.com/zigbee", B: "example.com/zwave"}
    paths = "paths: [{{path: /dev/{}, containerPath: /dev/radio}}]"
    service.edit(*(f"name: {name}, {paths.format(id_)}" for id_, name in names.items()))
    async with service.running():
        for id_, name in names.items():
            given = (await kubelet.admit("hub", name, id_)).devices
            alias = f"/dev/radio.{name.rpartition('/')[2]}"
            assert {each.container_path for each in given} == {"/dev/radio", alias}
            assert {each.host_path for each in given} == {f"/dev/{id_}"}


async def test_a_cordoned_id_is_no_room_for_a_waiting_pod_once_its_holder_runs(
    node, kubelet, cgroups, sticks, service
):
    sticks.plug(A, 0)
    sticks.plug(B, 1)
    service.edit(BY_ID)
    async with service.running(*node.flags):
        await kubelet.admit("hub", NAME, A, uid=(uid := node.add_pod("hub")))
        cgroups.start(uid)
        metadata = {"name": node.name, "annotations": Cordon(NAME, A, "").annotation}
        node.call("PUT", f"/api/v1/nodes/{node.name}", {"metadata": metadata})
        await needs(service, ("device-cordoned", ""))
        await kubelet.sees(NAME, {A: True, B: True})
        # After a forced deletion, kubelet takes both for free.
        assert await kubelet.current(NAME).prefer([A, B]) == [B]
        await kubelet.admit("other", NAME, B, uid=node.add_pod("other"))
        await kubelet.sees(NAME, {A: False, B: True})
        assert not await kubelet.current(NAME).start_container(A)
        cgroups.remove_pod(uid)  # As after a reboot.
        await kubelet.sees(NAME, {A: True, B: True})


async def test_an_unplugged_device_has_no_spec_until_it_is_back(kubelet, machine, sticks, service):
    sticks.plug(A, 0)
    service.edit(f"name: {NAME}, paths: {{path: /dev/by-id/*, fileMode: 0666}}")
    async with service.running():
        await kubelet.admit("hub", NAME, A)
        assert "/dev/ttyUSB0" in specs(machine)[0]
        sticks.unplug(A)
        await kubelet.sees(NAME, {A: False})
        assert not specs(machine)
        assert "unplugged" in await kubelet.current(NAME).start_container(A)
        sticks.plug(A, 1)
        await kubelet.sees(NAME, {A: True})
        assert "/dev/ttyUSB1" in specs(machine)[0]
        assert not await kubelet.current(NAME).start_container(A)
    sticks.unplug(A)
    async with service.running():
        assert not specs(machine)


async def test_without_cdi_no_container_starts_on_a_path_that_its_stick_has_left(
    kubelet, machine, service
):
    id_ = "1a86-7523-A"
    service.edit(f"name: {NAME}, usb: {{vendor: 1a86, nodes: tty}}")
    async with service.running():
        await kubelet.sees(NAME, {})
        machine.plug("1-1", 1, serial="A", below=["ttyUSB0/tty/ttyUSB0"])
        await kubelet.sees(NAME, {id_: True})
        await kubelet.admit("hub", NAME, id_)
        assert not await kubelet.current(NAME).start_container(id_)
        machine.unplug("1-1", "/dev/bus/usb/001/001", "/dev/ttyUSB0")
        machine.plug("1-2", 2, ids="dead:beef", below=["ttyUSB0/tty/ttyUSB0"])
    async with service.running():
        await kubelet.sees(NAME, {id_: False})
        assert "unplugged" in await kubelet.current(NAME).start_container(id_)
        machine.plug("1-1", 3, serial="A", below=["ttyUSB1/tty/ttyUSB1"])
        await kubelet.sees(NAME, {id_: True})
        assert "no longer at /dev/ttyUSB0" in await kubelet.current(NAME).start_container(id_)
        await needs(service, ("dead-device-node", "hub"))
        machine.unplug("1-1", "/dev/bus/usb/001/003", "/dev/ttyUSB1")
        machine.unplug("1-2", "/dev/bus/usb/001/002", "/dev/ttyUSB0")
        await kubelet.sees(NAME, {id_: False})
        machine.plug("1-1", 4, serial="A", below=["ttyUSB0/tty/ttyUSB0"])
        await kubelet.sees(NAME, {id_: True})
        assert not await kubelet.current(NAME).start_container(id_)


async def test_a_device_that_is_only_its_path_needs_no_plugin_to_restart(kubelet, machine, service):
    machine.node("/dev/fuse", 10, 229)
    service.edit(f"name: {NAME}, paths: /dev/fuse")
    async with service.running():
        assert not (await kubelet.plugin(NAME)).options.pre_start_required


async def test_a_holder_of_another_plugins_id_may_restart(kubelet, sticks, service):
    sticks.plug(A, 0)
    kubelet.record("from-before", NAME, "their-id")
    service.edit(BY_ID)
    async with service.running():
        await kubelet.sees(NAME, {A: True, "their-id": False})
        assert not await kubelet.current(NAME).start_container("their-id")


@pytest.mark.parametrize(
    ("edit", "troubles"),
    [(f"{BY_ID}, expose: dra", []), (f"name: {NAME}, paths: /dev/typo", [("device-lost", "hub")])],
)
async def test_after_an_edit_a_holder_may_restart_until_its_stick_is_unplugged(
    node, kubelet, machine, sticks, service, edit, troubles
):
    sticks.plug(A, 0)
    os.utime(machine.path("/dev/ttyUSB0"), (0, 0))  # It was plugged in before the pod started.
    service.edit(BY_ID)
    async with service.running("--cdi", *node.flags):
        await kubelet.admit("hub", NAME, A, uid=node.add_pod("hub", started=time.time() - 60))
        before = kubelet.current(NAME)
        service.edit(edit)
        await kubelet.sees(NAME, {A: False})
    async with service.running("--cdi", *node.flags):
        plugin = await kubelet.plugin(NAME, after=before)
        await needs(service, *troubles)
        assert not await plugin.start_container(A)
        assert "/dev/ttyUSB0" in specs(machine)[0]
        sticks.unplug(A)
        sticks.plug("stranger", 0)
        assert "must be replaced" in await eventually(
            lambda: (kubelet.current(NAME) or plugin).start_container(A)
        )
        if not troubles:
            assert "DeviceUnhealthy" not in node.reasons("hub")


async def test_after_a_reboot_a_holder_is_admitted_although_its_resource_has_moved_to_dra(
    node, kubelet, cgroups, sticks, service
):
    sticks.plug(A, 0)
    service.edit(BY_ID)
    async with service.running(*node.flags):
        await kubelet.admit("hub", NAME, A, uid=(uid := node.add_pod("hub")))
        cgroups.start(uid)
        service.edit(f"{BY_ID}, expose: dra")
        await kubelet.sees(NAME, {A: False})
    cgroups.remove_pod(uid)
    before = kubelet.current(NAME)
    async with service.running(*node.flags):
        plugin = await kubelet.plugin(NAME, after=before)
        assert plugin.lists[0][0].health == "Healthy"
        with pytest.raises(grpc.RpcError, match="does not offer it"):
            await plugin.allocate(A)
        cgroups.start(uid)
        await kubelet.sees(NAME, {A: False})


async def test_kubelet_is_not_told_to_ask_while_dra_may_serve_the_same_name(
    kubelet, sticks, service
):
    """Kubelet would fail the containers that have the name through DRA."""

    def asks():
        return kubelet.current(NAME) and [kubelet.current(NAME).options.pre_start_required]

    sticks.plug(A, 0)
    sticks.plug(B, 1)
    service.edit(BY_ID)
    async with service.running(), door_ledger(service.settings(), "dra") as dra:
        await kubelet.admit("hub", NAME, A)
        assert asks() == [True]
        service.edit(f"{BY_ID}, expose: dra")
        await eventually(lambda: asks() == [False])

        claimed = [Use(NAME, B, frozenset(["/dev/ttyUSB1"]))]
        dra.hold(claimed)
        await dra.offer(claimed)
        await eventually(lambda: not dra.withheld.value)
        await dra.offer([])
        service.edit(BY_ID)
        await kubelet.sees(NAME, {A: True, B: False})
        await stays_async(lambda: asks() == [False], during=0.3)
        sticks.unplug(A)
        await eventually(lambda: asks() == [True])
        sticks.plug(A, 0)
        await eventually(lambda: asks() == [False])
        dra.hold([])
        await eventually(lambda: asks() == [True])


async def test_each_loss_and_dead_node_is_told_and_so_is_its_end(
    node, kubelet, cgroups, sticks, service
):
    def count():
        labels = {"resource": NAME, "kind": "dead-device-node"}
        return REGISTRY.get_sample_value("bayplan_holder_troubles_total", labels) or 0

    sticks.plug(A, 0)
    service.edit(BY_ID)
    before, told = count(), []
    async with service.running(*node.flags):
        container = await run_pod(node, kubelet, cgroups, "hub", A)
        for _ in range(2):
            sticks.unplug(A)
            await needs(service, ("device-lost", "hub"))
            sticks.plug(A, 0)
            await needs(service)
            told += ["DeviceUnhealthy", "DeviceRecovered"]
        sticks.unplug(A)
        await needs(service, ("device-lost", "hub"))
        sticks.plug(B, 0)
        sticks.plug(A, 1)
        await needs(service, ("dead-device-node", "hub"), ("device-unhealthy", ""))
        await kubelet.sees(NAME, {A: True, B: False})

        assert not await kubelet.current(NAME).start_container(A)
        cgroups.restart(container)
        await needs(service)
        await kubelet.sees(NAME, {A: True, B: True})
        told += ["DeviceUnhealthy", "DeadDeviceNode", "DeviceRecovered"]
        await eventually(lambda: node.reasons("hub") == told)
    assert count() == before + 1


async def test_a_flapping_device_leaves_few_events_and_the_last_is_true(
    node, kubelet, sticks, service, monkeypatch
):
    sticks.plug(A, 0)
    service.edit(BY_ID)
    async with service.running(*node.flags):
        await kubelet.admit("hub", NAME, A, uid=node.add_pod("hub"))
        for _ in range(15):
            sticks.unplug(A)
            await needs(service, ("device-lost", "hub"))
            sticks.plug(A, 0)
            await needs(service)
        sticks.unplug(A)
        await needs(service, ("device-lost", "hub"))
        told = ["DeviceUnhealthy", "DeviceRecovered"] * 4
        await eventually(lambda: node.reasons("hub") == told)
        monkeypatch.setattr(holder_events, "BURST", holder_events.BURST + 1)  # A minute later.
        await eventually(lambda: node.reasons("hub") == [*told, "DeviceUnhealthy"])


async def test_a_pod_that_starts_with_the_resource_lets_the_cluster_evict_again(
    node, kubelet, sticks, service
):
    name = f"example.com/{uuid.uuid4()}"
    path = "/api/v1/namespaces/bayplan-system/configmaps/bayplan-device-plugin-evictions"
    entry = {"namespace": "a", "name": "b", "uid": "c", "controller": "d", "at": 0}
    key = name.replace("/", "_")
    node.call("PUT", path, node.call("GET", path) | {"data": {key: json.dumps([entry])}})
    sticks.plug(A, 0)
    service.edit(f"name: {name}, paths: /dev/by-id/*, onLoss: {{action: evict}}")
    async with service.running(*node.flags):
        await kubelet.admit("hub", name, A, uid=(uid := node.add_pod("hub")))
        show(node, "hub", "1")
        await eventually(lambda: uid in node.call("GET", path)["data"][key])


@pytest.mark.parametrize("sidecar", [False, True])
async def test_on_loss_spares_a_pod_whose_init_container_has_done_with_the_device(
    node, kubelet, sticks, service, sidecar
):
    name = f"example.com/{uuid.uuid4()}"
    node.add_pod("model", bound=False, started=None)
    owners = node.call("GET", f"{node.pods_path}/model")["metadata"]["ownerReferences"]
    init = {"name": "main", "image": "none"} | ({"restartPolicy": "Always"} if sidecar else {})
    spec = {"initContainers": [init], "containers": [{"name": "app", "image": "none"}]}
    metadata = {"name": "hub", "ownerReferences": owners}
    body = {"metadata": metadata, "spec": spec | {"nodeName": node.name}}
    pod = node.call("POST", node.pods_path, body)
    app = {"name": "app", "image": "none", "imageID": "", "state": {"running": {}}}
    pod["status"] |= {"phase": "Running", "containerStatuses": [app]}
    node.call("PUT", f"{node.pods_path}/hub/status", pod)
    sticks.plug(A, 0)
    service.edit(f"name: {name}, paths: /dev/by-id/*, onLoss: {{action: evict, after: 0s}}")
    async with service.running(*node.flags):
        await kubelet.admit("hub", name, A, uid=pod["metadata"]["uid"])
        await stays_async(lambda: not node.is_evicted("hub"), during=0.3)
        sticks.unplug(A)
        if sidecar:
            await eventually(lambda: node.is_evicted("hub"))
        else:
            await eventually(lambda: "DeviceUnhealthy" in node.reasons("hub"))
            await stays_async(lambda: not node.is_evicted("hub"), during=0.5)


async def test_on_loss_spares_a_flap_and_evicts_a_dead_node_at_once(
    node, kubelet, cgroups, sticks, service
):
    sticks.plug(A, 0)
    service.edit(f"{BY_ID}, onLoss: {{action: evict, after: 1h}}")
    async with service.running(*node.flags):
        await run_pod(node, kubelet, cgroups, "hub", A)
        sticks.unplug(A)
        await needs(service, ("device-lost", "hub"))
        sticks.plug(A, 0)
        await stays_async(lambda: not node.is_evicted("hub"), during=0.5)
        sticks.unplug(A)
        sticks.plug(A, 1)
        await eventually(lambda: node.is_evicted("hub"))


@pytest.mark.parametrize(
    "mistake", ["paths: /dev/typo/*", "paths: /dev/by-id/*, probe: {command: 'false'}"]
)
async def test_a_bad_edit_evicts_nobody_and_a_real_loss_does_across_a_restart(
    node, kubelet, sticks, service, mistake
):
    name = f"example.com/{uuid.uuid4()}"
    good, bad = (
        f"name: {name}, onLoss: {{action: evict, after: 0s}}, {source}"
        for source in ("paths: /dev/by-id/*", mistake)
    )

    async def blocked():
        return "edit may be at fault" in (await attention(service)).get(
            ("eviction-blocked", "hub"), ""
        )

    sticks.plug(A, 0)
    service.edit(good)
    async with service.running(*node.flags):
        await kubelet.admit("hub", name, A, uid=node.add_pod("hub"))
        service.edit(bad)
        await eventually(blocked)
    async with service.running(*node.flags):
        await eventually(blocked)
        service.edit(good)
        await needs(service)
    assert not node.is_evicted("hub")
    sticks.unplug(A)
    async with service.running(*node.flags):
        await eventually(lambda: node.is_evicted("hub"))


async def test_a_cordon_keeps_new_pods_off_and_leaves_the_holder_alone(
    node, kubelet, sticks, service
):
    def annotate(annotations):
        metadata = {"name": node.name, "annotations": annotations}
        node.call("PUT", f"/api/v1/nodes/{node.name}", {"metadata": metadata})

    sticks.plug(A, 0)
    service.edit(f"{BY_ID}, replicas: 2, expect: 2")
    async with service.running(*node.flags):
        await kubelet.admit("hub", NAME, A, uid=node.add_pod("hub"))
        annotate(Cordon(NAME, A, "it drops frames").annotation)
        await kubelet.sees(NAME, {A: True, f"{A}::1": False})
        said = await needs(service, ("device-cordoned", ""), ("devices-missing", ""))
        assert "it drops frames" in said["device-cordoned", ""]
        plugin = kubelet.current(NAME)
        assert not await plugin.start_container(A)
        with pytest.raises(grpc.RpcError, match="cordoned"):
            await plugin.allocate(A)
        node.call("DELETE", f"{node.pods_path}/hub")
        await kubelet.sees(NAME, {A: False, f"{A}::1": False})
        annotate({})
        await kubelet.sees(NAME, {A: True, f"{A}::1": True})
    assert not node.events("hub")


BY_CDI = f'name: {NAME}, paths: [{{path: /dev/by-id/*, fileMode: "0666"}}]'


def unplugged(machine, unplug, stick):
    unplug()
    machine.path(f"/dev/{stick}").unlink(missing_ok=True)


async def test_through_cdi_a_usb_sticks_container_that_starts_after_a_replug_has_the_new_numbers(
    node, kubelet, cgroups, machine, sticks, service
):
    """One that the runtime made before the replug mounts the old raw node, and cannot start."""
    unplug = sticks.plug_usb(A, 0, "1-1", 2)
    service.edit(BY_CDI)
    async with service.running(*node.flags):
        cgroups.stop(await run_pod(node, kubelet, cgroups, "hub", A))
        assert not await kubelet.current(NAME).start_container(A)
        unplugged(machine, unplug, A)
        sticks.plug_usb(A, 1, "1-1", 3)
        sticks.plug_usb(B, 0, "1-2", 4)
        await kubelet.sees(NAME, {A: True, B: True})
        uid = node.call("GET", f"{node.pods_path}/hub")["metadata"]["uid"]
        show(node, "hub", cgroups.start(uid))
        await stays_async(lambda: kubelet.current(NAME).health[B], during=0.3)
        await needs(service)


@pytest.mark.parametrize(("resource", "is_known"), [(BY_CDI, True), (BY_ID, False)])
async def test_through_cdi_a_replug_while_the_plugin_is_down_gave_no_container_the_new_numbers(
    node, kubelet, cgroups, machine, sticks, service, resource, is_known
):
    unplug = sticks.plug_usb(A, 0, "1-1", 2)
    service.edit(resource)
    async with service.running(*node.flags):
        await run_pod(node, kubelet, cgroups, "hub", A)
    unplugged(machine, unplug, A)
    unplug = sticks.plug_usb(A, 1, "1-1", 3)
    async with service.running(*node.flags):
        await needs(service, ("dead-device-node", "hub"))
        unplugged(machine, unplug, A)
        sticks.plug_usb(A, 2, "1-1", 4)
        sticks.plug_usb(B, 1, "1-2", 5)
        await kubelet.sees(NAME, {A: True, B: is_known})


async def test_without_cdi_no_container_starts_on_a_twin_that_no_scan_has_seen_yet(
    kubelet, sticks, service, monkeypatch
):
    sticks.plug_usb(A, 0, "1-1", 1)
    service.edit(BY_ID)
    async with service.running():
        await kubelet.admit("hub", NAME, A)
        assert not await kubelet.current(NAME).start_container(A)
        apply, asked = twins._Plugs.apply, threading.Event()
        # It runs in a thread.
        monkeypatch.setattr(twins._Plugs, "apply", lambda *given: asked.wait(20) and apply(*given))
        sticks.plug_usb(A, 1, "1-2", 2)
        refusal = await kubelet.current(NAME).start_container(A)
        asked.set()
        assert "has just moved" in refusal
