import asyncio
import json

import pytest

from bayplan.dra_driver import Ref, RefusedError, Settings
from bayplan.dra_driver.offer import device_name
from bayplan.node.ledger.ledger import Use, door_ledger
from bayplan.wire import dra_v1beta1_pb2, dra_v1beta1_pb2_grpc
from testkit.dra import DRIVER, SERIAL, opaque, serial, uid_of, wire_claims
from testkit.waiting import eventually


async def test_a_claim_gets_its_device_and_repeating_changes_nothing(rig, driver):
    claim = await rig.claim(serial(0))
    reply = await driver.prepare(claim)

    [device] = reply.devices
    assert (device.request_names, device.pool_name) == (["r0"], rig.name)
    assert device.device_name == serial(0)
    env, nodes = rig.container(reply)
    assert (env["PORT"], nodes) == ("/dev/ttyS0", ["/dev/ttyS0"])
    version = json.loads(rig.spec_path(claim).read_text())["cdiVersion"]
    assert version == ("0.5.0" if uid_of(claim)[0].isdigit() else "0.3.0")
    [reported] = (await rig.report()).claims
    assert (reported.uid, reported.devices[0].resource) == (uid_of(claim), "example.com/serial")

    files = [rig.spec_path(claim), *rig.records.glob("*.json")]
    before = [file.stat().st_mtime_ns for file in files]
    assert await driver.prepare(claim) == reply
    assert [file.stat().st_mtime_ns for file in files] == before

    await rig.delete(claim)
    await driver.unprepare(claim)
    await driver.unprepare(claim)
    assert not any(file.exists() for file in files)
    assert not (await rig.report()).claims


async def test_v1beta1_and_the_library_give_the_same_devices(rig, driver):
    claim = await rig.claim(serial(0))
    stub = dra_v1beta1_pb2_grpc.DRAPluginStub(driver.channel)
    request = dra_v1beta1_pb2.NodePrepareResourcesRequest(claims=wire_claims([claim]))
    [device] = (await stub.NodePrepareResources(request)).claims[uid_of(claim)].devices

    ours, hostile = Ref(**wire_claims([claim])[0]), Ref("..", "../x", "../../y")
    outcomes = await driver.server.prepare([ours, hostile])
    assert [each.cdi_names for each in outcomes[ours.uid]] == [tuple(device.cdi_device_ids)]
    assert isinstance(outcomes[hostile.uid], RefusedError)
    assert await driver.server.unprepare([hostile]) == {hostile.uid: None}

    request = dra_v1beta1_pb2.NodeUnprepareResourcesRequest(claims=wire_claims([claim]))
    assert not (await stub.NodeUnprepareResources(request)).claims[uid_of(claim)].error
    assert not rig.spec_path(claim).exists()


async def test_each_claim_of_a_call_has_its_own_outcome(rig, driver):
    deleted, replaced = await rig.claim(serial(1)), await rig.claim(serial(1))
    await rig.delete(deleted)
    replaced["metadata"]["uid"] = "an-earlier-claim"
    expected = [
        (await rig.claim(serial(0)), ""),
        (await rig.claim(serial(0)), "is still held by claim"),
        (deleted, "does not exist"),
        (replaced, "was replaced"),
        (await rig.claim(), "is not allocated"),
        (await rig.claim("nonesuch"), "has no device nonesuch"),
        (await rig.claim({"device": serial(1), "pool": "elsewhere"}), "is on elsewhere"),
        (await rig.claim(serial(1), config=[opaque({"baud": 9600})]), "takes no parameters"),
        (await rig.claim({"device": "theirs", "driver": "other.example.com"}), ""),
    ]
    replies = await driver.prepare_all(*(claim for claim, _ in expected))

    for reply, (_, error) in zip(replies, expected, strict=True):
        assert error in reply.error
        assert bool(error) == bool(reply.error)
    assert [len(reply.devices) for reply in replies] == [1] + [0] * 8
    assert list(rig.cdi.iterdir()) == [rig.spec_path(expected[0][0])]


async def test_several_claims_are_found_among_many_others(rig, driver):
    rig.offer(SERIAL | {"replicas": 4})
    names = [serial(0), *(f"{serial(0)}-r{n}" for n in (1, 2, 3))]
    await eventually(lambda: _offers(rig, names[-1]))
    for number in range(14):
        await rig.claim(name=f"a{number}")
    claims = [await rig.claim(name, name=f"z-{name}") for name in names]
    assert [reply.error for reply in await driver.prepare_all(*claims)] == [""] * 4


async def _offers(rig, name):
    return any(device.id == name and device.healthy for device in (await rig.report()).devices)


async def test_a_second_claim_is_refused_until_the_first_is_unprepared(rig, driver):
    first, second = await rig.claim(serial(0)), await rig.claim(serial(1), serial(0))
    await driver.prepare(first)
    await rig.delete(first)

    assert first["metadata"]["name"] in await driver.refusal(second)
    assert "still held" in await eventually(lambda: _message(rig, "PrepareRefused"))
    await driver.unprepare(first)
    assert len((await driver.prepare(second)).devices) == 2


async def _message(rig, reason):
    return (await rig.events(reason)).get("ResourceClaim")


async def test_of_racing_claims_on_two_instances_exactly_one_wins(rig):
    claims = [await rig.claim(serial(0)) for _ in range(6)]
    async with rig.driver(instance_id="old") as old, rig.driver(instance_id="new") as new:
        calls = (each.prepare_all(c) for each, c in zip([old, new] * 3, claims, strict=True))
        replies = await asyncio.gather(*calls)
        [winner] = [c for c, [reply] in zip(claims, replies, strict=True) if not reply.error]
        await new.unprepare(winner)
        await old.prepare(claims[0])
        await new.refusal(claims[1])
        await new.prepare(extra := await rig.claim(serial(1)))

        async def reported():
            return {c.uid for c in (await rig.report()).claims} == {
                uid_of(claims[0]),
                uid_of(extra),
            }

        await eventually(reported)


async def test_admin_access_neither_needs_nor_takes_the_device(rig, driver):
    watcher, owner = await rig.claim(serial(0), admin=True), await rig.claim(serial(0))
    await driver.prepare(watcher)
    owned = await driver.prepare(owner)
    assert rig.container(await driver.prepare(await rig.claim(serial(0), admin=True)))[1]

    await driver.unprepare(watcher)
    assert rig.container(owned)[1] == ["/dev/ttyS0"]
    await driver.refusal(await rig.claim(serial(0)))


async def test_a_subrequest_is_answered_under_its_parents_name(rig, driver):
    reply = await driver.prepare(await rig.claim({"device": serial(0), "request": "r0/best"}))
    assert reply.devices[0].request_names == ["r0"]


async def test_replicas_are_held_one_by_one_and_never_beyond_their_number(rig):
    rig.offer(SERIAL | {"replicas": 2})
    async with rig.driver() as driver:
        await driver.prepare(await rig.claim(serial(0)))
        second = await driver.prepare(await rig.claim(f"{serial(0)}-r1"))
        assert rig.container(second)[1] == ["/dev/ttyS0"]
        assert "still held" in await driver.refusal(await rig.claim(f"{serial(0)}-r1"))
        assert "has 2 replicas" in await driver.refusal(await rig.claim(f"{serial(0)}-r2"))


@pytest.mark.parametrize("claims", [[[0, 1]], [[0], [1]]], ids=["one claim", "two claims"])
async def test_devices_in_one_container_keep_each_others_variables(rig, driver, claims):
    pod = await rig.pod("both", [f"c{n}" for n in range(len(claims))])
    made = [
        await rig.claim(*map(serial, ports), name=f"c{n}", pods=[pod])
        for n, ports in enumerate(claims)
    ]
    replies = await driver.prepare_all(*made)

    env, _ = rig.container(*replies)
    assert env == rig.container(*reversed(replies))[0]
    assert env["PORT"] == "/dev/ttyS0,/dev/ttyS1"
    for number in (0, 1):
        own = "BAYPLAN_DEVICE_" + serial(number).upper().replace("-", "_")
        assert (env[own], env[f"{own}_PORT"]) == (f"ttyS{number}", f"/dev/ttyS{number}")
    assert rig.container(await driver.prepare(made[0]))[0]["PORT"] == env["PORT"]


async def test_a_vendors_cdi_device_is_named_beside_ours(rig):
    vendor = rig.folder / "host/etc/cdi/vendor.json"
    vendor.parent.mkdir(parents=True)
    devices = [{"name": "0", "containerEdits": {"deviceNodes": [{"path": "/dev/ttyS0"}]}}]
    vendor.write_text(json.dumps({"cdiVersion": "0.5.0", "kind": "v.io/gpu", "devices": devices}))
    rig.offer({"name": "example.com/gpu", "cdi": {"kind": "v.io/gpu"}})
    async with rig.driver() as driver:
        claim = await rig.claim(name := device_name("example.com/gpu", "0"))
        [device] = (await driver.prepare(claim)).devices
    assert device.cdi_device_ids == [f"{DRIVER}/claim={uid_of(claim)}_{name}", "v.io/gpu=0"]


async def test_a_device_that_the_device_plugin_holds_is_not_handed_out(rig):
    theirs = Use("example.com/old", "ttyS0", frozenset(["/dev/ttyS0"]))
    claim = await rig.claim(serial(0))
    async with door_ledger(Settings(**rig.flags()), "device-plugin") as plugin:
        plugin.hold([theirs])
        await plugin.offer([theirs])
        await plugin.offer([])
        async with rig.driver() as driver:
            await rig.until_published(serial(1))
            assert "device-plugin" in await driver.refusal(claim)

            plugin.hold([])
            await rig.until_published(serial(0), serial(1))
            await driver.prepare(claim)

            rig.offer()
            await rig.until_published()
            await plugin.offer([theirs])
            assert theirs.key in plugin.withheld.value
            await driver.unprepare(claim)
            await eventually(lambda: not plugin.withheld.value)


async def test_a_spec_that_cannot_be_written_fails_the_claim_and_holds_nothing(rig, driver):
    rig.cdi.touch()
    assert "cannot write" in await driver.refusal(await rig.claim(serial(0)))
    rig.cdi.unlink()
    await driver.prepare(await rig.claim(serial(0)))


def container_paths(rig, *claims):
    specs = (json.loads(rig.spec_path(claim).read_text()) for claim in claims)
    edits = (device["containerEdits"] for spec in specs for device in spec["devices"])
    return {node["path"]: node["hostPath"] for each in edits for node in each["deviceNodes"]}


async def test_claims_of_one_container_stay_apart_though_one_was_refused_at_first(rig, monkeypatch):
    monkeypatch.setattr("bayplan.dra_driver.prepare.handover.PATIENCE_SECONDS", 0.1)
    rig.offer(SERIAL | {"paths": {"path": "/dev/ttyS*", "containerPath": "/dev/port"}})
    pod = await rig.pod("both", ["c0", "c1"])
    claims = [await rig.claim(serial(n), name=f"c{n}", pods=[pod]) for n in (0, 1)]
    async with rig.driver() as driver:
        await driver.prepare(earlier := await rig.claim(serial(1)))
        assert [bool(each.error) for each in await driver.prepare_all(*claims)] == [False, True]
        await driver.unprepare(earlier)
        replies = await driver.prepare_all(*claims)
    for order in (replies, replies[::-1]):
        assert rig.container(*order)[0]["PORT"] == "/dev/ttyS0,/dev/ttyS1"
    assert container_paths(rig, *claims) == {"/dev/port": "/dev/ttyS0", "/dev/port.1": "/dev/ttyS1"}


async def test_a_path_that_a_resource_of_the_other_door_has_too_gets_an_alias(rig):
    ours, theirs = ({"path": f"/dev/ttyS{n}", "containerPath": "/dev/port"} for n in (0, 1))
    rig.offer(SERIAL | {"paths": ours}, {"name": "example.com/modem", "paths": theirs})
    async with rig.driver() as driver:
        await driver.prepare(claim := await rig.claim(serial(0)))
    assert container_paths(rig, claim) == dict.fromkeys(
        ("/dev/port", "/dev/port.serial"), "/dev/ttyS0"
    )


async def test_a_spec_does_not_follow_its_device_onto_anothers_node(rig):
    link = rig.dev / "by-id"
    link.symlink_to("ttyS0")
    rig.offer(SERIAL | {"paths": ["/dev/by-id"]})
    theirs = Use("example.com/old", "ttyS1", frozenset(["/dev/ttyS1"]))
    claim = await rig.claim(device_name("example.com/serial", "by-id"))
    async with door_ledger(Settings(**rig.flags()), "device-plugin") as plugin:
        plugin.hold([])
        await plugin.offer([theirs])
        async with rig.driver() as driver:
            reply = await driver.prepare(claim)
            (rig.dev / "ttyS0").unlink()
            (rig.dev / "next").symlink_to("ttyS1")
            (rig.dev / "next").replace(link)
            await eventually(lambda: rig.container(reply)[1] == [])
            assert "device-plugin" in await driver.refusal(claim)
            await plugin.offer([])
            await eventually(lambda: rig.container(reply)[1] == ["/dev/ttyS1"])
