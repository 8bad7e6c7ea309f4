"""Shares and groups, as the real scheduler hands them out and the driver prepares them."""

import shutil

import pytest

from bayplan.common.kube.resources import NODES, PODS
from bayplan.dra_driver.offer import device_name
from bayplan.hardware.inventory.cordons import Cordon
from bayplan.sandbox.toolchain import NEWEST_KUBERNETES
from testkit.division import (
    CARDS,
    GI,
    GPU,
    LARGE,
    NIC,
    NICS,
    PAIR,
    PAIRED,
    SHARED,
    SMALL,
    rig_with_switches,
    start,
    until_entry,
    until_free,
)
from testkit.dra_scheduler import running_scheduler
from testkit.waiting import eventually


@pytest.fixture(scope="module")
def server():
    with running_scheduler(NEWEST_KUBERNETES) as running:
        yield running


@pytest.fixture
async def rig(server, short_tmp, monkeypatch):
    async with rig_with_switches(server, short_tmp, monkeypatch) as rig:
        yield rig


async def waits(rig, name, count=1):
    await rig.waits(limits=[{name: count}])


async def cordon(rig, resource, id_):
    annotations = Cordon(resource, id_, "").annotation
    await rig.kube.patch(NODES, rig.name, {"metadata": {"annotations": annotations}})


async def test_shares_fill_one_card_by_its_real_size_and_cost_no_write(rig):
    rig.offer(SHARED)
    async with rig.driver() as driver:
        await until_free(rig, gpu=2, gpu_10gi=14, gpu_40gi=2)
        before = await rig.slices()
        _, large = await start(rig, driver, LARGE)
        _, small = await start(rig, driver, SMALL, 3)
        assert (large["CARD"], large["BAYPLAN_SHARE_BYTES"]) == ("gpu0", str(40 * GI))
        assert (small["CARD"], small["BAYPLAN_SHARE_BYTES"]) == ("gpu0", str(30 * GI))
        await until_free(rig, gpu=1, gpu_10gi=7, gpu_40gi=1)
        _, whole = await start(rig, driver, GPU)
        assert whole["CARD"] == "gpu1"
        assert "BAYPLAN_SHARE_BYTES" not in whole
        await waits(rig, SMALL)
        await until_free(rig, gpu=0, gpu_10gi=0, gpu_40gi=0)
        held = {each.resource for claim in (await rig.report()).claims for each in claim.devices}
    assert held == {GPU, SMALL, LARGE}
    assert await rig.slices() == before


async def test_a_new_share_goes_beside_others_and_leaves_an_emptied_card_whole(rig):
    rig.offer(SHARED)
    async with rig.driver() as driver:
        await until_free(rig, gpu=2, gpu_10gi=14)
        first, _ = await start(rig, driver, GPU)
        await start(rig, driver, SMALL)
        await rig.end(driver, first)
        await until_entry(rig, lambda entries: "gpu1" in next(iter(entries), ""))
        _, env = await start(rig, driver, SMALL, 7)
        assert (env["CARD"], env["BAYPLAN_SHARE_BYTES"]) == ("gpu1,gpu0", f"{60 * GI},{10 * GI}")


async def test_edits_under_holders_promise_no_memory_twice(rig):
    card = {"paths": ["/dev/gpu0"]}
    rig.offer(SHARED | card)
    async with rig.driver() as driver:
        await until_free(rig, gpu_40gi=1)
        large, _ = await start(rig, driver, LARGE)
        small, _ = await start(rig, driver, SMALL)

        rig.offer(SHARED | card | {"shares": ["20Gi"]})
        await rig.store_inventory()
        await until_free(rig, gpu=0, gpu_20gi=1)
        await start(rig, driver, f"{GPU}-20gi")
        await waits(rig, f"{GPU}-20gi")
        await rig.deallocate(small)
        await waits(rig, SMALL)
        await driver.unprepare(small)

        rig.offer(CARDS | card)
        await until_entry(rig, lambda entries: len(entries) == 2)
        await waits(rig, GPU)
        assert rig.container(await driver.prepare(large))[0]["BAYPLAN_SHARE_BYTES"] == str(40 * GI)


async def test_prepare_refuses_what_does_not_fit_even_after_its_records_were_lost(rig):
    rig.offer(SHARED)
    card = device_name(GPU, "gpu0")
    async with rig.driver() as driver:
        await driver.prepare(await rig.claim(f"{card}-40g0", f"{card}-10g0", f"{card}-10g1"))
    shutil.rmtree(rig.records)
    async with rig.driver() as driver:
        assert "has 79.6Gi of memory" in await driver.refusal(await rig.claim(card))
        await driver.prepare(await rig.claim(f"{card}-10g2"))
        assert "still held" in await driver.refusal(await rig.claim(f"{card}-10g3"))


async def test_a_cordon_closes_every_share_of_its_card(rig):
    rig.offer(SHARED)
    async with rig.driver() as driver:
        await until_free(rig, gpu_10gi=14)
        await start(rig, driver, SMALL)
        await cordon(rig, GPU, "gpu0")
        await until_free(rig, gpu=1, gpu_10gi=7)
        await until_entry(rig, lambda entries: sum("taints" in e for e in entries.values()) == 9)
        assert (await start(rig, driver, SMALL))[1]["CARD"] == "gpu1"


async def test_a_pair_is_on_one_switch_and_nothing_is_promised_twice(rig):
    rig.offer(*PAIRED)
    async with rig.driver() as driver:
        await until_free(rig, pair=2, gpu=2, vf=3)
        _, alone = await start(rig, driver, NIC)
        pairs = [await start(rig, driver, PAIR) for _ in range(2)]
        given = {env["CARD"]: (claim, env["VF"]) for claim, env in pairs}
        assert (alone["VF"], given["gpu0"][1], given["gpu1"][1]) == ("vf0", "vf2", "vf1")
        await until_free(rig, pair=0, gpu=0, vf=0)
        for name in (GPU, NIC, PAIR):
            await waits(rig, name)
        assert "still held" in await driver.refusal(await rig.claim(device_name(NIC, "vf2")))

        await rig.end(driver, given["gpu0"][0])
        await start(rig, driver, GPU)
        await waits(rig, PAIR)
        await until_free(rig, pair=0, gpu=0, vf=1)


async def test_a_held_pair_keeps_its_members_through_an_unplug_an_edit_and_lost_records(rig):
    rig.offer(*PAIRED)
    async with rig.driver() as driver:
        await until_free(rig, pair=2)
        claim, env = await start(rig, driver, PAIR)
        reply = await driver.prepare(claim)
        assert (env["CARD"], env["VF"], len(reply.devices)) == ("gpu0", "vf2", 1)
        (rig.dev / "vf2").unlink()
        await until_entry(rig, lambda entries: entries and not any("vf2" in n for n in entries))
        await waits(rig, GPU, 2)
        assert driver.server.health.value[reply.devices[0].device_name]
        (rig.dev / "vf2").touch()
    rig.offer(CARDS, NICS)
    async with rig.driver() as driver:
        assert await driver.prepare(claim) == reply
        await until_entry(rig, lambda entries: len(entries) == 3)
        await waits(rig, GPU, 2)
    shutil.rmtree(rig.records)
    async with rig.driver() as driver:
        assert "still held" in await driver.refusal(await rig.claim(device_name(GPU, "gpu0")))
        await driver.unprepare(claim)
        await until_free(rig, gpu=2, vf=3)


async def test_what_cannot_be_offered_is_reported(plain_rig):
    (plain_rig.dev / "gpu0").touch()
    plain_rig.offer(CARDS | {"shares": ["10Gi"]})
    async with plain_rig.driver():
        await plain_rig.until_published(device_name(GPU, "gpu0"))

        async def reported():
            text = "\n".join(await plain_rig.problems())
            return "needs Kubernetes 1.36.4" in text and "add `memory`" in text

        await eventually(reported)


async def test_a_pod_is_told_when_its_replicas_are_of_several_gpus(rig):
    rig.offer(CARDS | {"replicas": 2, "attributes": {"type": "gpu"}})
    async with rig.driver() as driver:
        await until_free(rig, gpu=4)
        await start(rig, driver, GPU, 3)
        told = await eventually(lambda: rig.events("ReplicasSpread"))
    assert all("2 of gpu0 and 1 of gpu1" in each and "`shares`" in each for each in told.values())


async def test_a_pair_of_a_shared_card_takes_it_whole_and_four_members_work(rig):
    rig.offer(SHARED, NICS, PAIRED[2], {"name": "example.com/all", "together": [GPU, NIC] * 2})
    async with rig.driver() as driver:
        await until_free(rig, pair=2, all=1, gpu_10gi=14)
        small, _ = await start(rig, driver, SMALL)
        await waits(rig, "example.com/all")
        pair, env = await start(rig, driver, PAIR)
        assert env["CARD"] == "gpu1"
        await until_free(rig, pair=0, all=0, gpu_10gi=6)
        for claim in (small, pair):
            await rig.end(driver, claim)
        _, env = await start(rig, driver, "example.com/all")
        assert (set(env["CARD"].split(",")), env["VF"].count("vf")) == ({"gpu0", "gpu1"}, 2)
        await waits(rig, SMALL)


async def test_an_init_container_that_spans_two_containers_changes_neither_ones_share(rig):
    def container(name, shares):
        return {"name": name, "image": "i", "resources": {"limits": {SMALL: shares}}}

    rig.offer(SHARED)
    async with rig.driver() as driver:
        await until_free(rig, gpu_10gi=14)
        spec = {"nodeSelector": {"rig": rig.name}, "initContainers": [container("init", 3)]}
        spec["containers"] = [container("a", 1), container("b", 2)]
        await rig.kube.create(
            PODS, {"metadata": {"name": "p", "namespace": rig.name}, "spec": spec}
        )
        claim = await rig.bound("p")
        mappings = (await rig.read_pod("p"))["status"]["extendedResourceClaimStatus"]
        for reply in (await driver.prepare(claim), await driver.prepare(claim)):
            told = {}
            for each in mappings["requestMappings"]:
                own = [d for d in reply.devices if each["requestName"] in d.request_names]
                env, _ = rig.container(type(reply)(devices=own))
                told.setdefault(each["containerName"], set()).add(int(env["BAYPLAN_SHARE_BYTES"]))
            assert told == {"a": {10 * GI}, "b": {20 * GI}, "init": {10 * GI, 20 * GI}}


async def test_a_container_with_one_of_anothers_shares_is_not_told_their_sum(rig):
    rig.offer(SHARED)
    card = device_name(GPU, "gpu0")
    async with rig.driver() as driver:
        pod = await rig.pod("p", ["own", "common"], ["common"])
        own = await rig.claim(f"{card}-40g0", name="own", pods=[pod])
        common = await rig.claim(f"{card}-10g0", name="common", pods=[pod])
        _, reply = await driver.prepare_all(own, common)
        assert rig.container(reply)[0]["BAYPLAN_SHARE_BYTES"] == str(10 * GI)


def counted(name, number):
    return {"name": f"example.com/{name}", "count": {"number": number, "prefix": name}}


async def test_groups_of_more_devices_than_a_counter_set_has_are_all_offered(rig):
    rig.offer(counted("gpu", 1), counted("vf", 64), {"name": PAIR, "together": [GPU, NIC, NIC]})
    async with rig.driver():
        await until_free(rig, pair=1)
        assert sum(name.endswith("-t") for name in await rig.published()) == 32


async def test_groups_that_cannot_be_published_are_reported_and_not_counted(rig):
    across = {"name": PAIR, "together": [f"example.com/{name}" for name in ("a", "b", "c")]}
    full = [
        {"name": f"example.com/{name}-vf", "together": [f"example.com/{name}", f"{NIC}-{name}"]}
        for name in "abc"
    ]
    members = [each for name in "abc" for each in (counted(name, 1), counted(f"vf-{name}", 31))]
    rig.offer(*members, *full, across)
    async with rig.driver():
        await until_free(rig, a_vf=1, pair=0)
        [problem] = await rig.problems()
        assert problem.startswith(f"{PAIR}: 1 of its 1 groups cannot be offered")
