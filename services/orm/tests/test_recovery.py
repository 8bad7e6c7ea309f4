"""Restarts, damage, drift, rivals, and nodes with no NRI."""

import asyncio
import json
import shutil
import sys
from pathlib import Path

import msgspec
import pytest

from bayplan.common.checkpoint import NewerCheckpointError
from bayplan.common.readiness import Readiness
from bayplan.orm import running_manager
from bayplan.orm.state.store import Store
from bayplan.wire import nri_pb2 as nri
from testkit.fake_runtime import RefusedError
from testkit.orm_node import EVERY, container, orm_node, write_sysfs
from testkit.waiting import eventually, stays_async


async def busy(node):
    """Pods of each kind, and a function that reads all of their cpusets."""
    await node.start()
    gap = await node.run(2)
    pods = [
        await node.run(),
        await node.run(1),
        await node.run(3),
        await node.run("500m", memory="7Gi"),
    ]
    # With a gap, planning the pods again would give different answers.
    await node.delete(gap)
    await node.manager.update_allocated_resources()
    return pods, lambda: [(pod["main"].cpus, pod["main"].mems) for pod in pods]


async def test_a_restart_changes_no_container_and_no_decision(node):
    _, cpusets = await busy(node)
    before, report, saved = cpusets(), await node.report(), node.checkpoint.stat().st_mtime_ns
    await node.manager.update_allocated_resources()
    assert node.checkpoint.stat().st_mtime_ns == saved
    await node.restart()
    assert (cpusets(), await node.report()) == (before, report)


@pytest.mark.parametrize("damage", ["truncated", "altered", "deleted"])
async def test_a_lost_checkpoint_is_rebuilt_from_the_runtime_and_cgroups(node, damage):
    pods, cpusets = await busy(node)
    before = cpusets()
    await node.stop()
    content = node.checkpoint.read_text()
    node.checkpoint.unlink()
    if damage != "deleted":
        broken = content[:99] if damage == "truncated" else content.replace("main", "mean")
        node.checkpoint.write_text(broken)
    await node.start()
    assert cpusets() == before
    assert len(list(node.checkpoint.parent.glob("*.damaged-*"))) == (damage != "deleted")
    rebuilt = await node.reported(pods[2])
    assert (set(rebuilt.containers[0].cpus), "rebuilt" in rebuilt.flags[0]) == (before[2][0], True)
    assert not (await node.run(3))["main"].cpus & (before[1][0] | before[2][0])


async def test_the_cgroup_that_an_ended_container_left_is_not_taken_for_the_pool(node):
    """On cgroup v1, crun leaves one behind, with the CPUs that its successor has."""
    await node.start()
    held = (pod := await node.run(2))["main"].cpus
    await node.stop()
    left = pod["main"].path.replace(pod["main"].id, "d" * 64)
    node.cgroups.make(left, cpus=",".join(map(str, held)))
    node.checkpoint.unlink()
    await node.start()
    assert pod["main"].cpus == held


@pytest.mark.parametrize("lose", [Path.unlink, lambda file: file.write_text("")])
async def test_a_lost_checkpoint_pins_no_container_that_predates_the_mode(node, lose):
    old = await node.run(2)
    await node.start()
    held = (new := await node.run(1))["main"].cpus
    await node.stop()
    lose(node.checkpoint)
    await node.start()
    assert (old["main"].cpus, old["main"].quota, new["main"].cpus) == (EVERY - held, 200_000, held)


@pytest.mark.parametrize("lose", [Path.unlink, lambda file: file.write_text("")])
async def test_the_pool_is_restored_when_the_last_holder_and_the_checkpoint_both_go(node, lose):
    await node.start()
    shared, pinned = await node.run(), await node.run(2)
    await node.stop()
    await node.delete(pinned)
    lose(node.checkpoint)
    await node.start()
    assert shared["main"].cpus == EVERY


async def test_a_checkpoint_from_a_later_release_is_refused_untouched(lone_node):
    lone_node.checkpoint.parent.mkdir(parents=True)
    lone_node.checkpoint.write_text('{"version": 2}')
    with pytest.raises(NewerCheckpointError):
        await lone_node.start()
    assert lone_node.checkpoint.read_text() == '{"version": 2}'


async def test_a_state_folder_that_cannot_be_written_stops_nothing_and_loses_nothing(node):
    node.state_dir.write_text("a file, where the folder should be")
    await node.start()
    pod = await node.run(2)
    decision = await node.reported(pod)
    await node.restart()
    assert await node.reported(pod) == decision
    assert "cannot be written" in await node.faults()

    node.state_dir.unlink()
    await node.run(1)
    assert pod.uid in node.checkpoint.read_text()
    assert not list(node.run_dir.glob("orm/placements*"))
    await node.until_no_fault()


async def test_what_happened_while_disconnected_is_made_good_on_resynchronisation(node):
    await node.start()
    ended = await node.run(5)
    node.runtime.close()
    await node.delete(ended)
    shared, late = await node.run(), await node.run(4)
    await node.runtime.listen()
    await eventually(lambda: late["main"].cpus == {4, 5, 6, 7} and late["main"].quota is None)
    assert shared["main"].cpus == {0, 1, 2, 3}


async def test_cpus_reserved_since_are_flagged_and_left_at_the_next_start(node):
    await node.start()
    first, second = await node.run(1), await node.run(1)
    held, other = first["main"].cpus, second["main"].cpus
    node.configure(reservedCpus=f"0,{min(held)}")
    await node.restart()
    assert (first["main"].cpus, second["main"].cpus) == (held, other)
    assert "now reserved" in (await node.reported(first)).flags[0]
    assert not (await node.reported(second)).flags
    await first.stop("main")
    assert not (await first.run("main")).cpus & (held | other | {0})


async def test_a_holder_of_cpus_reserved_since_keeps_them_through_a_lost_checkpoint(node):
    await node.start()
    pod = await node.run(2)
    held = pod["main"].cpus
    await node.stop()
    node.configure(reservedCpus=str(min(held)))
    node.checkpoint.unlink()
    await node.start()
    await stays_async(lambda: (pod["main"].cpus, pod.pause.cpus) == (held, EVERY - held))
    assert "now reserved" in "".join((await node.reported(pod)).flags)


async def test_reserved_cpus_that_the_machine_lacks_need_attention_and_one_core_is_kept(node):
    node.configure(reservedCpus="64-71")
    await node.start()
    [item] = await node.attention()
    assert item.startswith("service-degraded: reservedCpus lists 64-71")
    assert (await node.report()).reserved_cpus == [0]


async def test_drift_is_repaired(node):
    await node.start(reconcile_period=0.05)
    shared, pinned = await node.run(), await node.run(2)
    held = pinned["main"].cpus
    node.cgroups.set(shared["main"].path, "cpus", "0-7")
    node.cgroups.set(pinned["main"].path, "cpus", "7")
    node.cgroups.set_quota(pinned.path, 200_000)
    await eventually(lambda: (shared["main"].cpus, pinned["main"].cpus) == (EVERY - held, held))
    await eventually(lambda: node.cgroups.quota(pinned.path) is None)


async def test_an_idle_node_has_its_drift_repaired_and_its_cpus_followed_by_lighter_passes(
    lone_node, monkeypatch
):
    node, passes = lone_node, []
    monkeypatch.setattr("bayplan.orm.reconciler.IDLE_PERIODS", 1_000_000)
    await node.start(reconcile_period=0.02)
    shared, pinned = await node.run(), await node.run(2)
    reconciler = node.manager._engine.reconciler
    whole_pass = reconciler.once
    monkeypatch.setattr(reconciler, "once", lambda: passes.append(1) or whole_pass())

    async def repaired_without_a_whole_pass():
        passes.clear()
        node.cgroups.set(shared["main"].path, "cpus", "0-7")
        await eventually(lambda: shared["main"].cpus == EVERY - pinned["main"].cpus)
        return not passes

    await eventually(repaired_without_a_whole_pass)
    write_sysfs(node.folder, online="0-1,3-7")
    await eventually(lambda: pinned["main"].cpus == {1, 3})


async def test_cgroups_that_nobody_has_written_are_not_read_again(lone_node, monkeypatch):
    node, checks = lone_node, []
    monkeypatch.setattr("bayplan.orm.reconciler.IDLE_PERIODS", 1_000_000)
    await node.start(reconcile_period=0.02)
    pinned = await node.run(2)
    reconciler = node.manager._engine.reconciler
    check = reconciler._may_have_drifted
    monkeypatch.setattr(
        reconciler, "_may_have_drifted", lambda: checks.append(check()) or checks[-1]
    )
    await eventually(lambda: checks[-3:] == [False] * 3)

    node.cgroups.set_quota(pinned.path, 200_000)
    await eventually(lambda: node.cgroups.quota(pinned.path) is None)


async def test_options_that_conflict_leave_the_last_good_inventory_in_force(lone_node):
    node = lone_node
    await node.start()
    conflict = {
        "nodeSelector": {"pool": "a"},
        "cpuOptions": ["full-pcpus-only", "distribute-cpus-across-cores"],
    }
    node.configure("observe", overrides=[conflict])

    async def complains():
        return any("cannot be used together" in item for item in await node.attention())

    await eventually(complains)
    assert len((await node.run(2))["main"].cpus) == 2
    await node.restart()
    await eventually(complains)
    assert len((await node.run(2))["main"].cpus) == 2


async def test_with_no_nri_the_reconciler_does_it_all(short_tmp, kube, orm_kubeconfig):
    async with orm_node(short_tmp, nri=False, kube=kube, kubeconfig=orm_kubeconfig) as node:
        await node.start()
        shared, pod = await node.run(), await node.run(4)
        await node.show_running(pod)
        await eventually(lambda: pod["main"].cpus == {4, 5, 6, 7})
        assert shared["main"].cpus == pod.pause.cpus == {0, 1, 2, 3}
        report = await node.report()
        assert (report.enforcement, "no runtime answers" in await node.faults()) == (
            "cgroups",
            True,
        )

        # The API server forgets the container's name before it stops.
        await node.force_delete(pod)
        await node.restart(reconcile_period=0.05)
        assert pod["main"].cpus == {4, 5, 6, 7}
        await pod.remove()
        await eventually(lambda: shared["main"].cpus == EVERY)


async def test_cgroups_that_cannot_be_found_are_reported_and_free_nothing(node):
    await node.start(cgroup_root=node.folder / "elsewhere")
    pod = await node.run(2)
    for _ in range(2):
        await node.manager.update_allocated_resources()
    assert len(pod["main"].cpus) == 2
    assert "not enforced: its cgroups are not under" in (await node.reported(pod)).flags[0]
    assert "pod-not-enforced: its cgroups are not under" in "".join(await node.attention())
    await node.delete(pod)
    await eventually(lambda: not node.manager.pods)


async def test_a_cgroup_that_cannot_be_written_is_reported_and_stops_no_other(node):
    await node.start()
    broken, shared = await node.run(), await node.run()
    (node.cgroups.folder("cpuset", broken["main"].path) / "cpuset.cpus").unlink()
    pinned = await node.run(2)
    assert shared["main"].cpus == EVERY - pinned["main"].cpus
    await node.until_fault(broken["main"].id)


@pytest.mark.parametrize(
    ("file", "totals"), [("cpu", {"cpu_ids": [1]}), ("memory", {"memory": [{"size": 1}]})]
)
async def test_kubelets_own_managers_are_not_fought(node, file, totals):
    node.kubelet.totals = type(node.kubelet.totals)(**totals)
    await node.start()
    assert (await node.run(2))["main"].cpus == EVERY
    report = await node.report()
    assert (report.mode, report.enforcement, list(report.pods)) == ("observe", "none", [])
    assert f"static {file} manager" in (await node.faults()).lower()


async def test_a_kubelet_that_restarts_with_a_static_manager_is_noticed(lone_node):
    node, kubelet = lone_node, lone_node.kubelet
    await node.start()
    kubelet.totals.cpu_ids.append(1)
    async with kubelet.serving():
        await eventually(lambda: node.manager.report().mode == "observe")
        kubelet.totals.Clear()
        await eventually(lambda: node.manager.report().mode == "all")


async def test_another_plugin_that_sets_cpusets_is_not_fought_even_after_a_restart(node):
    await node.start()
    await node.run(1)
    theirs = await node.add(container(cpu=2))
    await theirs.create("main", cpuset="6-7")
    await theirs.start("main")
    for _ in range(2):
        await node.manager.update_allocated_resources()
        assert theirs["main"].cpus == {6, 7}
        assert "another NRI plugin" in await node.faults()
        await node.restart()
    await node.delete(theirs)
    assert len((await node.run(2))["main"].cpus) == 2


async def test_a_second_instance_is_ready_at_once_and_takes_over_what_the_first_held(node):
    await node.start()
    readiness = Readiness()
    async with running_manager(node.settings(), readiness) as second:
        await eventually(lambda: readiness.ready)
        pod = await node.run(2)
        decision = node.manager.pods[pod.uid]
        assert not second.pods
        await node.stop()
        await eventually(lambda: node.runtime.connected)
        assert not (await node.run(2))["main"].cpus & pod["main"].cpus
        assert second.pods[pod.uid] == decision


async def test_an_unknown_method_is_unimplemented_and_garbage_makes_it_reconnect(lone_node):
    runtime = lone_node.runtime
    await lone_node.start()
    assert (runtime.registration.plugin_name, runtime.registration.plugin_idx) == (
        "bayplan-orm",
        "98",
    )
    with pytest.raises(RefusedError) as refusal:
        await runtime.call("UpdatePodSandbox", nri.Empty())
    assert refusal.value.args[1] == 12
    runtime.registration = None
    runtime.send_raw(b"\xff" * 16)
    await eventually(lambda: runtime.registration and runtime.connected)
    assert len((await lone_node.run(2))["main"].cpus) == 2


async def test_a_stalled_informer_holds_up_no_container(lone_node):
    silent = []
    async with await asyncio.start_server(lambda *ends: silent.append(ends), "127.0.0.1") as mute:
        await lone_node.start(informer_address=f"127.0.0.1:{mute.sockets[0].getsockname()[1]}")
        await eventually(lambda: silent)
        assert len((await lone_node.run(2))["main"].cpus) == 2
        await lone_node.stop()
        for _, writer in silent:
            writer.close()


async def test_cleanup_gives_everything_back_and_leaves_nothing(node):
    pods, cpusets = await busy(node)
    await node.stop()
    flags = {"sysroot": node.folder, "state-dir": node.state_dir, "run-dir": node.run_dir}
    flags["kubelet-dir"] = node.kubelet.layout.root
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "bayplan.orm", "--cleanup", *(f"--{k}={v}" for k, v in flags.items())
    )
    assert await process.wait() == 0
    assert cpusets() == [(EVERY, {0, 1})] * 4
    assert [pod["main"].quota for pod in pods] == [None, 100_000, 300_000, 50_000]
    assert [*node.state_dir.iterdir(), *node.run_dir.rglob("*")] == [node.run_dir / "orm"]


def test_the_first_checkpoint_format_is_read_whole(tmp_path):
    sample = Path(__file__).parent / "stored/placements-v1.json"
    (tmp_path / "orm").mkdir()
    shutil.copy(sample, tmp_path / "orm/placements.json")
    state = Store(tmp_path, tmp_path / "run").load()
    assert within(
        json.loads(sample.read_text())["data"],
        json.loads(msgspec.json.encode(state, order="deterministic")),
    )
    assert [record.decision.admitted for record in state.pods] == [True, False]
    assert state.exempt
    assert state.plugins["example.com/cache"]


def test_a_stored_claim_is_read_whole(tmp_path):
    sample = Path(__file__).parent / "stored/placements-v1-claims.json"
    (tmp_path / "orm").mkdir()
    shutil.copy(sample, tmp_path / "orm/placements.json")
    state = Store(tmp_path, tmp_path / "run").load()
    assert within(json.loads(sample.read_text())["data"], json.loads(msgspec.json.encode(state)))
    assert state.pods[0].grants[0].cpus == (4, 5)


def within(stored, read):
    """A later release may add fields, and may lose none."""
    if isinstance(stored, dict):
        return all(key in read and within(value, read[key]) for key, value in stored.items())
    if isinstance(stored, list):
        return len(stored) == len(read) and all(map(within, stored, read))
    return stored == read


async def test_a_fault_in_the_orm_stops_no_system_pod_and_is_made_good(lone_node, monkeypatch):
    await lone_node.start()
    with monkeypatch.context() as patched:
        patched.setattr("bayplan.orm.decide.planning.plan_pod", lambda *_, **__: 1 / 0)
        pod = await lone_node.run(2, namespace="kube-system")
    assert pod["main"].cpus == EVERY
    await lone_node.manager.update_allocated_resources()
    assert len(pod["main"].cpus) == 2
