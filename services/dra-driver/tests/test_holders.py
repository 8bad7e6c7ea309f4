"""What a claim's holder is told and given when its device goes, moves or is cordoned."""

import json
import os
import time
from datetime import UTC, datetime

import pytest

from bayplan.common.kube.client import Json
from bayplan.common.kube.resources import NODES, PODS
from bayplan.common.reports.reader import read_report
from bayplan.dra_driver.offer import device_name
from bayplan.hardware.inventory.cordons import Cordon
from bayplan.node.eviction import evictor
from testkit.cgroups import FakeCgroups
from testkit.devices import Sticks, Sysroot
from testkit.dra import DRIVER, SERIAL, serial
from testkit.waiting import eventually, stays_async

EVICTING = SERIAL | {"onLoss": {"action": "evict", "after": "10ms"}}


async def start(rig, name, at, container_id="1"):
    started = datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    container = {"name": "c0", "containerID": f"containerd://{container_id}"}
    container |= {"image": "i", "imageID": "i"}
    statuses = [container | {"state": {"running": {"startedAt": started}}}]
    status = {"status": {"phase": "Running", "containerStatuses": statuses}}
    await rig.kube.patch(PODS, name, status, namespace=rig.name, subresource="status")


async def holder(rig, driver, name, device, *, claim=None, controlled=True):
    """A running pod. Gives its claim, and kubelet's answer for it."""
    pod = await rig.pod(name, [claim or name])
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": name, "controller": True}
    owners = [owner | {"uid": f"{rig.name}-{name}"}] if controlled else []
    metadata = {"metadata": {"ownerReferences": owners, "finalizers": ["example.com/keep"]}}
    await rig.kube.patch(PODS, name, metadata, namespace=rig.name)
    await start(rig, name, time.time() - 60)
    if not claim:
        made = await rig.claim(device, name=name, pods=[pod])
        return made, await driver.prepare(made)
    return None


async def taints(rig):
    return {
        name: {(taint["key"], taint["effect"]) for taint in each["taints"]}
        for name, each in (await rig.published()).items()
        if "taints" in each
    }


async def attention(rig):
    report = (await read_report(rig.folder / "run", "dra-driver")).report
    return {(each.kind, each.pod.name or each.id) for each in report.attention} if report else set()


def becomes(read, rig, expected):
    async def matches():
        assert await read(rig) == expected
        return True

    return matches


async def is_deleted(rig, name):
    pod = await rig.kube.get(PODS, name, Json, namespace=rig.name)
    return "deletionTimestamp" in pod["metadata"]


@pytest.mark.parametrize("while_stopped", [False, True])
async def test_an_unplugged_device_is_unhealthy_and_no_stranger_stands_in(rig, while_stopped):
    (link := rig.dev / "by-id").symlink_to("ttyS0")
    rig.offer(SERIAL | {"paths": [{"path": "/dev/by-id", "containerPath": "/dev/port"}]})
    name = device_name(SERIAL["name"], "by-id")
    async with rig.driver() as driver:
        _, reply = await holder(rig, driver, "user", name)
        if not while_stopped:
            link.unlink()
            await eventually(lambda: rig.container(reply)[1] != ["/dev/ttyS0"])
    link.unlink(missing_ok=True)
    async with rig.driver():
        await eventually(lambda: rig.container(reply)[1] == [f"/dev/bayplan/{name}-is-unplugged"])
        await eventually(becomes(attention, rig, {("device-lost", "user")}))
        report = await rig.report()
        [device] = report.devices
        assert (device.id, device.physical_id, device.healthy) == (name, "by-id", False)
        assert "/dev/by-id" in report.unmatched[SERIAL["name"]]
        link.symlink_to("ttyS0")
        await eventually(lambda: rig.container(reply)[1] == ["/dev/ttyS0"])
        await eventually(becomes(attention, rig, set()))


async def uid_of_pod(rig, name):
    return (await rig.kube.get(PODS, name, Json, namespace=rig.name))["metadata"]["uid"]


async def test_old_numbers_are_kept_until_the_container_ends_whatever_its_status_says(rig):
    sticks, cgroups = Sticks(Sysroot(rig.dev.parent)), FakeCgroups(rig.dev.parent)
    sticks.plug("by-id/A", 0)
    rig.offer(SERIAL | {"paths": ["/dev/by-id/*"]})
    a, b = (device_name(SERIAL["name"], f"by-id/{each}") for each in "AB")
    async with rig.driver() as driver:
        _, reply = await holder(rig, driver, "user", a)
        await start(rig, "user", time.time() + 60)  # Of a container that has gone.
        container = cgroups.start(await uid_of_pod(rig, "user"))
        sticks.unplug("by-id/A")
        sticks.plug("by-id/B", 0)
        sticks.plug("by-id/A", 1)
        await eventually(lambda: rig.container(reply)[1] == ["/dev/ttyUSB1"])
        withheld = {("device-unhealthy", "by-id/B")}
        await eventually(becomes(attention, rig, withheld))
        await stays_async(becomes(attention, rig, withheld), during=1.5)
        assert "may still have c188:0" in await driver.refusal(await rig.claim(b))
        await start(rig, "user", time.time(), container)
        await eventually(becomes(attention, rig, withheld | {("dead-device-node", "user")}))
        cgroups.restart(container)
        await eventually(becomes(attention, rig, set()))


async def test_a_holder_outranks_a_resource_that_is_added_above_its_own(rig, driver):
    claim, reply = await holder(rig, driver, "user", serial(0))
    (rig.dev / "by-id").symlink_to("ttyS0")
    rig.offer({"name": "example.com/above", "expose": "dra", "paths": ["/dev/by-id"]}, SERIAL)
    above = device_name("example.com/above", "by-id")
    await eventually(lambda: above in driver.server.health.value)
    second = await rig.claim(above)
    assert f"is held as {SERIAL['name']}" in await driver.refusal(second)
    assert rig.container(reply)[1] == ["/dev/ttyS0"]
    await driver.unprepare(claim)
    await eventually(lambda: not driver.server.health.value[above])
    await driver.prepare(second)


async def test_a_spec_names_the_holders_own_stick_and_its_plug_when_a_twin_comes(rig):
    def mounted():
        [spec] = rig.cdi.glob("*.json")
        mounts = json.loads(spec.read_text())["devices"][0]["containerEdits"]["mounts"]
        return {each["hostPath"] for each in mounts}

    sticks = Sticks(Sysroot(rig.dev.parent))
    unplug = sticks.plug_usb("stick", 0, "1-1", 1)
    rig.offer(SERIAL | {"paths": ["/dev/stick"]})
    async with rig.driver() as driver:
        _, reply = await holder(rig, driver, "user", device_name(SERIAL["name"], "stick"))
        assert mounted() == {"/dev/stick", "/dev/bus/usb/001/001"}
        unplug()
        sticks.plug_usb("stick", 0, "1-1", 2)
        await eventually(lambda: mounted() == {"/dev/stick", "/dev/bus/usb/001/002"})
        sticks.plug_usb("stick", 1, "1-2", 3)
        await eventually(becomes(attention, rig, {("device-unhealthy", "stick")}))
        await eventually(lambda: mounted() == {"/dev/bus/usb/001/002"})
        assert rig.container(reply)[1] == ["/dev/ttyUSB0"]


async def test_a_device_that_an_edit_drops_stays_in_its_holders_spec(rig, driver):
    _, reply = await holder(rig, driver, "user", serial(0))
    rig.offer(SERIAL | {"paths": ["/dev/ttyS1"]})
    await rig.until_published(serial(1))
    await stays_async(lambda: rig.container(reply)[1] == ["/dev/ttyS0"], during=0.5)


async def test_a_pod_that_would_be_replaced_is_evicted_within_its_budget_and_by_no_taint(
    rig, monkeypatch
):
    monkeypatch.setattr(evictor, "RETRY_SECONDS", 0.2)
    budgets = f"/apis/policy/v1/namespaces/{rig.name}/poddisruptionbudgets"
    budget = {"metadata": {"name": "all"}, "spec": {"minAvailable": 2, "selector": {}}}
    budget = rig.api_server.call("POST", budgets, budget).json()
    status = {"currentHealthy": 0, "desiredHealthy": 2, "expectedPods": 2, "observedGeneration": 1}
    rig.api_server.call("PUT", f"{budgets}/all/status", budget | {"status": status})
    rig.offer(EVICTING)
    async with rig.driver() as driver:
        await holder(rig, driver, "owned", serial(0))
        await holder(rig, driver, "bare", serial(1), controlled=False)
        await eventually(lambda: list((rig.folder / "state/evictions").glob("*healthy*")))
        for number in (0, 1):
            (rig.dev / f"ttyS{number}").unlink()
        kinds = ("device-lost", "eviction-blocked")
        expected = {(kind, name) for kind in kinds for name in ("owned", "bare")}
        await eventually(becomes(attention, rig, expected))
        assert not await is_deleted(rig, "owned")
        assert await taints(rig) == {}
        rig.api_server.call("DELETE", f"{budgets}/all")
        await eventually(lambda: is_deleted(rig, "owned"), within=30)
        assert not await is_deleted(rig, "bare")


async def test_a_cordon_keeps_new_claims_off_and_leaves_the_holder_alone(rig):
    rig.offer(EVICTING | {"replicas": 2, "paths": ["/dev/ttyS0"], "expect": 2})
    async with rig.driver() as driver:
        claim, reply = await holder(rig, driver, "user", serial(0))
        cordon = Cordon(SERIAL["name"], "ttyS0", "a loose cable")
        await rig.kube.patch(NODES, rig.name, {"metadata": {"annotations": cordon.annotation}})
        await eventually(lambda: taints(rig))
        assert (await taints(rig))[serial(0)] == {(f"{DRIVER}/cordoned", "NoSchedule")}
        assert "cordoned: a loose cable" in await driver.refusal(await rig.claim(f"{serial(0)}-r1"))
        assert await driver.prepare(claim) == reply
        assert [device.healthy for device in (await rig.report()).devices] == [True, False]
        assert await attention(rig) == {("device-cordoned", "ttyS0"), ("devices-missing", "")}


async def test_the_report_grows_with_holders_and_not_with_replicas(rig):
    rig.offer(SERIAL | {"replicas": 100_000})
    async with rig.driver() as driver:
        await driver.prepare(await rig.claim(f"{serial(0)}-r7"))
        devices = (await rig.report()).devices
        assert [each.id for each in devices] == [serial(0), f"{serial(0)}-r7", serial(1)]
        assert sum(1 + each.unlisted_ids for each in devices) == 200_000
        assert len(driver.server.health.value) == 3


async def test_a_typing_mistake_in_the_inventory_costs_nothing_even_after_a_restart(rig):
    async with rig.driver():
        await rig.until_published(serial(0), serial(1))
    rig.offer(SERIAL | {"replcas": 2})
    async with rig.driver() as driver:
        await driver.prepare(await rig.claim(serial(0)))
        await eventually(becomes(attention, rig, {("inventory-refused", "")}))
        assert "replcas" in (await rig.problems("inventory-refused"))[0]
        await stays_async(lambda: rig.published(), during=0.3)
        await rig.until_published(serial(0), serial(1))


async def test_a_device_that_two_resources_match_goes_to_the_first_and_stops_no_start(rig):
    rig.offer(SERIAL, {"name": "example.com/other", "paths": ["/dev/ttyS1"]})
    async with rig.driver() as driver:
        await rig.until_published(serial(0), serial(1))
        await driver.prepare(await rig.claim(serial(1)))
        other = await rig.claim(device_name("example.com/other", "ttyS1"))
        assert SERIAL["name"] in await driver.refusal(other)
        assert ("device-unhealthy", "ttyS1") in await attention(rig)


async def test_a_name_that_is_not_utf_8_costs_no_other_device(rig):
    (rig.dev / os.fsdecode(b"ttyS\xff")).touch()
    async with rig.driver() as driver:
        await eventually(lambda: driver.server.health.value.keys() >= {serial(0), serial(1)})
        await eventually(rig.published)
        assert (await rig.published()).keys() >= {serial(0), serial(1)}
        for device in (await rig.report()).devices:
            [reply] = await driver.prepare_all(await rig.claim(device.id))
            assert bool(reply.error) != device.healthy, reply.error
