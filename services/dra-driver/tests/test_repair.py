import json
import shutil
from pathlib import Path

import pytest

from bayplan.common.errors import ConfigError
from bayplan.common.kube.resources import PODS
from bayplan.dra.claims import Ref
from bayplan.dra_driver.state.records import Additions, Grant, Record, StepRecord
from bayplan.dra_driver.state.store import ClaimStore
from testkit.dra import SERIAL, KubeletsPods, serial, uid_of
from testkit.processes import free_port
from testkit.waiting import eventually

STORED = Path(__file__).parent / "stored"


async def held(rig):
    return {claim.uid for claim in (await rig.report()).claims}


async def until_held(rig, *claims):
    async def matches():
        assert await held(rig) == set(map(uid_of, claims))
        return True

    await eventually(matches)


async def until_problem(rig, text):
    async def shown():
        return any(text in problem for problem in await rig.problems())

    await eventually(shown)


def damage(rig):
    files = list(rig.records.glob("*.json"))
    assert files
    for file in files:
        file.write_bytes(file.read_bytes().replace(b"serial", b"cereal"))


async def test_after_a_reboot_the_spec_names_the_devices_new_node(rig):
    link = rig.dev / "by-id"
    link.symlink_to("ttyS0")
    rig.offer(SERIAL | {"paths": ["/dev/by-id"]})
    async with rig.driver() as driver:
        [device] = (await rig.report()).devices
        claim = await rig.claim(device.id)
        assert rig.container(await driver.prepare(claim))[1] == ["/dev/ttyS0"]
    shutil.rmtree(rig.cdi)
    shutil.rmtree(rig.folder / "run")
    link.unlink()
    link.symlink_to("ttyS1")
    async with rig.driver() as driver:
        assert rig.container(await driver.prepare(claim))[1] == ["/dev/ttyS1"]


async def test_files_that_are_lost_or_altered_under_the_driver_come_back(rig, driver):
    await driver.prepare(claim := await rig.claim(serial(0)))
    [checkpoint] = rig.records.glob("*.json")
    for file in (rig.spec_path(claim), checkpoint):
        right = file.read_bytes()
        for spoil in (file.unlink, lambda file=file: file.write_text("{}")):
            spoil()
            await eventually(lambda f=file, r=right: f.exists() and f.read_bytes() == r)


@pytest.mark.parametrize("loss", [damage, lambda rig: shutil.rmtree(rig.folder / "state")])
@pytest.mark.parametrize("witness", ["spec", "kubelet", "api server"])
async def test_any_one_witness_is_enough_to_rebuild_a_lost_record(rig, witness, loss):
    kubelet = KubeletsPods()
    pod = await rig.pod("user", ["first"], started=witness == "api server")
    first, second = await rig.claim(serial(0), name="first", pods=[pod]), await rig.claim(serial(0))
    async with rig.driver() as driver:
        reply = await driver.prepare(first)
    loss(rig)
    if witness != "spec":
        shutil.rmtree(rig.cdi)
    if witness != "api server":
        await rig.delete(first)
    if witness == "kubelet":
        kubelet.run(first, reply)

    async with kubelet.serving(rig.folder / "k"), rig.driver() as driver:
        assert "still held" in await driver.refusal(second)
        if witness == "api server":
            await eventually(lambda: rig.container(reply)[1] == ["/dev/ttyS0"])
        await driver.unprepare(first)
        await driver.prepare(second)
    assert len(list((rig.records / "set-aside").iterdir())) == (loss is damage)


async def test_of_two_pods_that_have_not_started_only_the_prepared_one_is_recovered(rig):
    pods = [await rig.pod(name, [name]) for name in ("pulling", "waiting")]
    pulling, waiting = [
        await rig.claim(serial(0), name=pod["metadata"]["name"], pods=[pod]) for pod in pods
    ]
    async with rig.driver() as driver:
        await driver.prepare(pulling)
    damage(rig)
    async with rig.driver() as driver:
        assert f"still held by claim {rig.name}/pulling" in await driver.refusal(waiting)
        await until_held(rig, pulling)


async def test_nothing_is_handed_out_while_a_witness_is_silent(rig):
    async with rig.driver() as driver:
        await driver.prepare(await rig.claim(serial(0)))
    damage(rig)
    (rig.folder / "k/pod-resources").mkdir()
    (rig.folder / "k/pod-resources/kubelet.sock").touch()
    claim = await rig.claim(serial(1))
    async with rig.driver() as driver:
        assert "cannot yet tell which devices are in use" in await driver.refusal(claim)
        async with KubeletsPods().serving(rig.folder / "k"):
            await driver.prepare(claim)


async def test_a_vanished_claim_is_reclaimed_only_once_no_pod_can_be_using_it(rig):
    for number in range(2, 5):
        (rig.dev / f"ttyS{number}").touch()
    kubelet = KubeletsPods()
    pod = await rig.pod("user", ["in-api"])
    in_api = await rig.claim(serial(0), name="in-api", pods=[pod])
    in_kubelet, alive, deleted, deallocated = [await rig.claim(serial(n)) for n in range(1, 5)]
    async with kubelet.serving(rig.folder / "k"), rig.driver(reclaim_after=0.1) as driver:
        replies = await driver.prepare_all(in_kubelet, in_api, alive, deleted, deallocated)
        kubelet.run(in_kubelet, replies[0])
        for claim in (in_api, in_kubelet, deleted):
            await rig.delete(claim)
        await until_held(rig, in_api, in_kubelet, alive, deallocated)
        await rig.deallocate(deallocated)
        await until_held(rig, in_api, in_kubelet, alive)

        kubelet.pods.clear()
        await rig.kube.delete(PODS, "user", namespace=rig.name)
        await until_held(rig, alive)
        assert list(rig.cdi.iterdir()) == [rig.spec_path(alive)]


async def test_an_outage_reclaims_nothing_and_stops_no_unprepare(rig):
    kept, ended = await rig.claim(serial(0)), await rig.claim(serial(1))
    async with rig.driver() as driver:
        await driver.prepare_all(kept, ended)
    await rig.delete(kept)
    config = json.loads(rig.kubeconfig.read_text())
    config["clusters"][0]["cluster"]["server"] = f"https://127.0.0.1:{free_port()}"
    (unreachable := rig.folder / "unreachable").write_text(json.dumps(config))

    async with rig.driver(kubeconfig=unreachable, reclaim_after=0.01) as driver:
        assert len((await rig.report()).devices) == 2
        assert "cannot read claim" in await driver.refusal(ended)
        await until_problem(rig, "all claims stay held")
        await driver.unprepare(ended)
        assert await held(rig) == {uid_of(kept)}
    async with rig.driver(reclaim_after=0.01):
        await until_held(rig)


async def test_a_claim_that_was_allocated_anew_gives_up_its_old_device(rig, driver):
    await driver.prepare(claim := await rig.claim(serial(0)))
    claim = await rig.allocate(await rig.deallocate(claim), [{"device": serial(1)}])
    assert rig.container(await driver.prepare(claim))[1] == ["/dev/ttyS1"]
    await driver.prepare(await rig.claim(serial(0)))


async def test_a_checkpoint_of_a_later_release_is_refused_untouched(rig):
    rig.records.mkdir(parents=True)
    (later := rig.records / "later.json").write_text('{"version": 99}')
    with pytest.raises(ConfigError, match="has format 99"):
        async with rig.driver():
            pass
    assert later.read_text() == '{"version": 99}'


async def test_the_stored_format_is_read_whole(tmp_path):
    shutil.copy(STORED / "claims-v1.json", tmp_path)
    store = ClaimStore(tmp_path, lambda uid, old, new: None)
    async with store.locked():
        pass
    grant = Grant(
        device="fpga-0-1a2b3c4d",
        request="fpga",
        resource="example.com/fpga",
        physical_id="0",
        hardware=("pci:0000:3b:00.0",),
        share_id="6f1e",
        replicas=2,
        parameters={"bitstream": "aes"},
        beside=("fpga-0-1a2b3c4d", "nic-0-5e6f7a8b"),
        steps={"hooks": StepRecord(added=Additions(env={"FPGA_BITSTREAM": "aes"}))},
    )
    assert list(store.records.values()) == [
        Record(claim=Ref("ml", "board", "uid-1"), grants=(grant,), pods=(Ref("ml", "p", "uid-2"),)),
        Record(
            claim=Ref("", "", "uid-3"),
            grants=(Grant(device="gpu-1-9c0d1e2f", admin=True),),
            partial=True,
            cleanup_error="the clean-up failed",
        ),
    ]


async def test_the_format_with_steps_shares_and_groups_is_read_whole(tmp_path):
    shutil.copy(STORED / "claims-v2.json", tmp_path)
    store = ClaimStore(tmp_path, lambda uid, old, new: None)
    async with store.locked():
        pass
    share, member = store.records["uid-1"].grants
    assert (share.memory, share.asked_for) == (10 << 30, "a.io/gpu-10gi")
    assert (member.entry, member.asked_for, member.replicas) == ("pair-1a2b3c4d-t", "a.io/pair", 2)
    added = Additions(env={"A": "1"}, edits={"mounts": [{"hostPath": "/a"}]}, status={"data": {}})
    assert member.steps == {"tuning": StepRecord(saved={"mtu": 1500}, added=added)}
