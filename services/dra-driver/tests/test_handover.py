"""A device passes from a pod that was deleted by force to its replacement."""

import asyncio

import pytest

from bayplan.common.kube.resources import PODS
from bayplan.dra.claims import Ref
from bayplan.dra_driver.prepare import handover
from testkit.cgroups import FakeCgroups
from testkit.dra import serial, uid_of, wire_claims
from testkit.waiting import eventually


async def user(rig, name):
    pod = await rig.pod(name, [name])
    return pod, await rig.claim(serial(0), name=name, pods=[pod])


async def is_pending(call):
    return not (await asyncio.wait([call], timeout=0.5))[0]


async def delete(rig, pod):
    """Returns once the driver has seen that the pod has gone."""
    await rig.kube.delete(PODS, pod["metadata"]["name"], namespace=rig.name)
    await eventually(lambda: not rig.watched.get(uid_of(pod)))


@pytest.fixture
async def driver(rig):
    rig.cgroups = FakeCgroups(rig.folder / "host")
    async with rig.driver() as instance:
        rig.watched = instance.server._preparer.pods.watched
        yield instance


async def test_a_replacement_waits_for_a_holder_that_is_leaving(rig, driver):
    (old, first), (_, second) = await user(rig, "old"), await user(rig, "new")
    await driver.prepare(first)
    async with asyncio.timeout(handover.PATIENCE_SECONDS / 2):
        assert "still held" in await driver.refusal(second), "a holder that stays is not awaited"

    await delete(rig, old)
    call = asyncio.create_task(driver.prepare(second))
    assert await is_pending(call)
    await driver.unprepare(first)
    assert rig.container(await call)[1] == ["/dev/ttyS0"]


@pytest.mark.parametrize("running", ["the first pod", "a later pod"])
async def test_a_claim_is_not_freed_while_a_deleted_pod_of_its_runs(rig, driver, running):
    pod, claim = await user(rig, "old")
    await driver.prepare(claim)
    if running == "a later pod":
        await delete(rig, pod)
        pod = await rig.pod("later", ["old"])
    await eventually(lambda: rig.watched.get(uid_of(pod)))
    rig.cgroups.start(uid_of(pod))
    await delete(rig, pod)

    call = asyncio.create_task(driver.unprepare(claim))
    assert await is_pending(call)
    rig.cgroups.remove_pod(uid_of(pod))
    await call
    assert not rig.spec_path(claim).exists()


async def test_a_holder_that_never_stops_keeps_its_device(rig, driver, monkeypatch):
    monkeypatch.setattr(handover, "PATIENCE_SECONDS", 0.2)
    (old, first), (_, second) = await user(rig, "old"), await user(rig, "new")
    await driver.prepare(first)
    rig.cgroups.start(uid_of(old))
    await delete(rig, old)

    outcomes = await driver.server.unprepare([Ref(**wire_claims([first])[0])])
    assert "still has a process" in str(outcomes[uid_of(first)])
    assert "still held" in await driver.refusal(second)
