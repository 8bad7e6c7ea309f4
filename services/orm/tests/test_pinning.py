"""A container's life under the ORM, from creation to the return of its CPUs."""

import asyncio
import json
import threading

import msgspec
import pytest

from bayplan.common.kube.objects import Metadata, Pod, PodSpec
from bayplan.common.kube.resources import EVENTS
from bayplan.orm.decide import advice, planning
from bayplan.orm.decide.admission import Admission
from bayplan.orm.state.workloads import Sandbox, Workloads
from testkit.fake_runtime import RefusedError
from testkit.orm_node import EVERY, container, orm_node, write_sysfs
from testkit.waiting import eventually, stays_async

ASKS = {"annotations": {"bayplan.dev/exclusive-cpus": "true"}}


@pytest.mark.parametrize(
    ("version", "driver", "modern"),
    [
        (1, "cgroupfs", False),
        (1, "systemd", True),
        (2, "cgroupfs", True),
        (2, "systemd", False),
        (2, "mismatched", False),
    ],
)
async def test_every_layout_gets_the_right_cpusets(short_tmp, version, driver, modern):
    async with orm_node(short_tmp, version=version, driver=driver, modern=modern) as node:
        shared = await node.run()
        await node.start()
        pod = await node.add(container(cpu=2))
        created = await pod.create("main")

        # All of this is so by the time that the runtime has its answer.
        held = set((await node.reported(pod)).containers[0].cpus)
        assert len(held) == 2
        assert pod.uid in node.checkpoint.read_text()
        assert created.message.linux.resources.cpu.quota.value == -1

        # And this before the container's first instruction.
        pinned = await pod.start("main")
        assert shared["main"].cpus == shared.pause.cpus == pod.pause.cpus == EVERY - held
        assert (pinned.cpus, pinned.mems) == (held, {min(held) // 4})
        assert (pinned.quota, node.cgroups.quota(pod.path)) == (None, None)
        assert (await node.run("500m"))["main"].quota == 50_000

        await node.delete(pod)
        await eventually(lambda: shared["main"].cpus == EVERY)


async def test_by_default_only_a_pod_that_asks_is_pinned_and_nothing_else_is_touched(node):
    await node.start(config=None)
    silent = await node.run(2)
    node.cgroups.set(silent["main"].path, "cpus", "0-5")
    await node.manager.update_allocated_resources()
    assert silent["main"].cpus == set(range(6))
    assert not silent["main"].message.annotations
    assert not (await node.report()).pods

    asking = await node.run(2, metadata=ASKS)
    assert len(asking["main"].cpus) == 2
    assert silent["main"].cpus == EVERY - asking["main"].cpus


async def test_a_mode_applies_to_new_containers_only(node):
    node.configure("observe")
    await node.start()
    old = await node.run(2, metadata=ASKS)
    assert (await node.report()).enforcement == "none"

    node.configure("all")
    await eventually(lambda: node.manager.report().mode == "all")
    new = await node.run(1)
    await node.restart()
    assert old["main"].cpus == EVERY - new["main"].cpus
    await old.stop("main")
    assert len((await old.run("main")).cpus) == 2

    held = new["main"].cpus
    node.configure("observe")
    await eventually(lambda: node.manager.report().mode == "observe")
    latest = await node.run(1)
    assert new["main"].cpus == held
    assert latest["main"].cpus == EVERY - held - old["main"].cpus


async def test_the_first_install_moves_no_running_container(node):
    pod = await node.run(2)
    await node.start()
    assert (pod["main"].cpus, pod["main"].quota) == (EVERY, 200_000)


async def test_a_container_created_before_the_pool_shrank_starts_in_the_new_pool(node):
    await node.start()
    slow = await node.add(container())
    await slow.create("main")
    pinned = await node.run(3)
    assert (await slow.start("main")).cpus == EVERY - pinned["main"].cpus


async def test_a_pod_is_planned_whole_reusing_init_containers_but_not_sidecars(node):
    await node.start()
    init = [container("sidecar", 1, sidecar=True), container("setup", 2)]
    pod = await node.add(container("main", 2), container("small", "100m"), init=init)
    sidecar = await pod.run("sidecar")
    planned = await node.reported(pod)
    assert [each.name for each in planned.containers] == ["sidecar", "setup", "main", "small"]

    setup = (await pod.run("setup")).cpus
    await pod.stop("setup")
    assert (await pod.run("main")).cpus == setup
    assert not setup & sidecar.cpus
    assert (await pod.run("small")).cpus == EVERY - setup - sidecar.cpus
    assert await node.reported(pod) == planned


async def test_a_refusal_gives_figures_and_each_retry_plans_afresh(node, kube):
    node.configure(topologyPolicy="single-numa-node", reservedCpus="0")
    await node.start()
    first = await node.run(3)
    blocker = await node.run(1)
    await node.delete(first)
    await eventually(lambda: first.uid not in node.manager.pods)
    pod = await node.add(container(cpu=4))
    for _ in range(3):
        with pytest.raises(RefusedError, match=r"4 CPUs.*node 0 has 3 free.*node 1 has 3"):
            await pod.create("main")
    refusal = await node.reported(pod)
    assert not refusal.admitted
    assert await eventually(lambda: node.manager.pods[pod.uid].decision.would_fit)
    assert await node.attention() == [f"pod-refused: {refusal.reason}"]

    async def warnings():
        found = await kube.list_all(EVENTS, dict, fields=f"involvedObject.uid={pod.uid}")
        return [(event["type"], event["reason"], event["message"]) for event in found.items]

    assert await eventually(warnings) == [("Warning", "PlacementRefused", refusal.reason)]

    await node.delete(blocker)
    assert (await pod.run("main")).cpus == {4, 5, 6, 7}
    assert not await node.attention()


async def test_advice_that_is_slow_holds_up_no_container_and_comes_later(lone_node, monkeypatch):
    may_finish = threading.Event()
    monkeypatch.setattr(
        advice, "plan", lambda *given: may_finish.wait(60) and planning.plan(*given)
    )
    await lone_node.start(handler_budget=2)
    pod = await lone_node.add(container(cpu=20))
    with pytest.raises(RefusedError, match="needs 20 CPUs") as refusal:
        await pod.create("main")
    assert "would fit" not in str(refusal.value)
    assert len((await lone_node.run(2))["main"].cpus) == 2
    may_finish.set()
    assert await eventually(lambda: lone_node.manager.pods[pod.uid].decision.would_fit)


async def test_a_refusal_ends_with_the_mode_that_caused_it(node):
    await node.start()
    pod = await node.add(container(cpu=20))
    with pytest.raises(RefusedError):
        await pod.create("main")
    node.configure("annotated")
    await eventually(lambda: node.manager.report().mode == "annotated")
    await pod.run("main")
    assert (node.manager.pods, await node.attention()) == ({}, [])


async def test_a_pod_that_is_annotated_in_vain_needs_attention(node):
    await node.start(config=None)
    pod = await node.run("1500m", metadata=ASKS)
    [item] = await eventually(node.attention)
    assert item.startswith("pod-misconfigured")
    assert "not a whole number" in item
    await node.delete(pod)

    async def cleared():
        return not await node.attention()

    await eventually(cleared)


async def test_a_system_pod_is_never_refused_and_is_pinned_once_there_is_room(node):
    await node.start()
    hog = await node.run(7)
    system = await node.run(2, namespace="kube-system")
    assert system["main"].cpus == {0}
    await node.manager.update_allocated_resources()
    assert "shared pool until there is room" in (await node.reported(system)).flags[0]
    await node.delete(hog)
    await eventually(lambda: len(system["main"].cpus) == 2)


async def test_cpus_are_kept_through_a_restart_and_a_replaced_sandbox(node):
    await node.start()
    pod = await node.run(2)
    held = pod["main"].cpus
    await pod.stop_sandbox()
    await node.manager.update_allocated_resources()
    await pod.run_sandbox()
    await pod.remove_sandbox()
    await node.manager.update_allocated_resources()
    assert not (await node.run(2))["main"].cpus & held
    assert (await pod.run("main")).cpus == held


async def test_cpus_return_when_a_pod_has_finished_though_it_is_not_deleted(node):
    await node.start()
    shared, job = await node.run(), await node.run(2)
    await job.stop("main")
    await node.set_status(job, phase="Succeeded")
    await eventually(lambda: shared["main"].cpus == EVERY)


async def test_a_force_deleted_pod_keeps_its_cpus_until_its_containers_stop(node):
    await node.start()
    pod = await node.run(7)
    await node.force_delete(pod)
    successor = await node.add(container(cpu=7))
    with pytest.raises(RefusedError):
        await successor.create("main")
    await stays_async(lambda: pod["main"].cpus == EVERY - {0})
    await pod.stop("main")
    assert (await successor.run("main")).cpus == EVERY - {0}


async def test_a_resize_keeps_a_valid_placement_and_moves_no_sibling(node):
    await node.start()
    shared = await node.run()
    pod = await node.add(container("main", 2), container("other", 1))
    main, other = await pod.run("main"), await pod.run("other")
    before, sibling = main.cpus, other.cpus

    await pod.resize("main", cpu=2, memory="128Mi")
    assert (main.cpus, main.quota) == (before, None)
    await pod.resize("main", cpu=1, memory="128Mi")
    assert len(smaller := main.cpus) == 1
    assert smaller < before
    await pod.resize("main", cpu=3, memory="128Mi")
    larger = main.cpus
    assert len(larger) == 3
    assert shared["main"].cpus == EVERY - larger - sibling
    assert (main.message.linux.resources.cpu.quota.value, main.quota) == (300_000, None)

    with pytest.raises(RefusedError, match="7 CPUs"):
        await pod.resize("main", cpu=7, memory="128Mi")
    await node.restart()
    await stays_async(lambda: main.cpus == larger)

    await pod.resize("main", cpu="1500m", memory="128Mi")
    assert (main.cpus, main.quota, other.cpus) == (EVERY - sibling, 150_000, sibling)


async def test_a_resize_does_not_bring_back_an_old_shared_pool(node):
    await node.start()
    first = await node.run(1)
    shared = await node.run("100m")
    second = await node.run(2)
    await node.delete(first)
    await eventually(lambda: first.uid not in node.manager.pods)
    await shared.resize("main", cpu="200m", memory="64Mi")
    assert shared["main"].message.linux.resources.cpu.cpus == "0-1,4-7"
    assert shared["main"].cpus == EVERY - second["main"].cpus


async def test_without_the_api_server_the_runtime_is_enough_and_the_decision_says_so(lone_node):
    await lone_node.start()
    pod = await lone_node.add(container("a", 3), container("b", 3), init=[container("setup", 6)])
    assert len((await pod.run("setup")).cpus) == 6
    await pod.stop("setup")
    first, second = (await pod.run("a")).cpus, (await pod.run("b")).cpus
    assert (len(first), len(second), first & second, pod["a"].cpus) == (3, 3, set(), first)
    assert "decided from what the runtime gave" in (await lone_node.reported(pod)).flags[0]


async def test_a_container_leaves_a_cpu_that_goes_offline(node):
    await node.start()
    pod = await node.run(4)
    write_sysfs(node.folder, online="0-6")
    await node.manager.update_allocated_resources()
    assert len(pod["main"].cpus) == 4
    assert 7 not in pod["main"].cpus | pod.pause.cpus


async def test_a_sibling_that_predates_the_mode_is_given_nothing_until_it_restarts(node):
    pod = await node.add(container("a", 1), container("b", 3))
    await pod.run("a")
    await pod.run("b")
    await node.start()
    await pod.stop("a")
    held = (await pod.run("a")).cpus
    assert (len(held), pod["b"].cpus) == (1, EVERY - held)
    await pod.stop("b")
    assert (len((await pod.run("b")).cpus), pod["a"].cpus) == (3, held)


async def test_a_container_that_has_run_before_is_never_refused(node):
    old = await node.run(4)
    await node.start()
    holder = await node.run(4)
    await old.stop("main")
    assert (await old.run("main")).cpus == {0, 1, 2, 3}
    assert "shared pool until there is room" in (await node.reported(old)).flags[0]

    node.configure(reservedCpus="0-4")
    await node.restart()
    await holder.stop("main")
    assert (await holder.run("main")).cpus == {4, 5, 6, 7}
    assert "now reserved" in "".join((await node.reported(holder)).flags)


async def test_only_kubelet_can_say_that_a_pod_is_static(node, kube):
    await node.start(handler_budget=2)
    static = {"annotations": {"kubernetes.io/config.source": "file"}}
    with pytest.raises(RefusedError):
        await node.run(20, metadata=static)
    node.kube = None  # The API server never hears of the next one.
    assert (await node.run(20, metadata=static))["main"].cpus == EVERY


@pytest.mark.parametrize("setup_has_ended", [False, True])
async def test_resizing_a_sidecar_takes_no_more_cpus_for_the_containers_after_it(
    node, setup_has_ended
):
    await node.start()
    init = [container("sidecar", 1, sidecar=True), container("setup", 3)]
    pod = await node.add(container("main", 3), init=init)
    await pod.run("sidecar")
    await pod.run("setup")
    if setup_has_ended:
        await pod.stop("setup")
        await pod.run("main")
    pool = pod.pause.cpus
    await pod.resize("sidecar", cpu=1, memory="128Mi")
    assert (len(pool), pod.pause.cpus) == (4, pool)


def mirror_of(uid, name, namespace="default"):
    annotations = {"kubernetes.io/config.mirror": uid}
    metadata = {"name": name, "namespace": namespace, "uid": f"{namespace}/{name}"}
    return msgspec.convert({"metadata": metadata | {"annotations": annotations}}, Pod)


def test_a_mirror_annotation_neither_replaces_nor_removes_another_pod():
    workloads, forged = Workloads(), mirror_of("1", "db")
    real = Pod(metadata=Metadata(name="db", namespace="other", uid="1"))
    for change in ((None, real), (None, forged), (forged, None)):
        workloads.note_pod(*change)
        assert workloads.spec("1") == real


@pytest.mark.parametrize("forged", [mirror_of("1", "other"), mirror_of("1", "etcd", "other")])
def test_a_mirror_speaks_only_for_a_sandbox_of_its_name(forged):
    workloads, real = Workloads(), mirror_of("1", "etcd")
    workloads.note_pod(None, forged)
    workloads.note_sandbox(Sandbox(id="sandbox", pod=real, cgroup=""))
    assert workloads.spec("1") is None
    for change in ((None, real), (forged, forged), (forged, None)):
        workloads.note_pod(*change)
        assert workloads.spec("1") == real
    workloads.note_pod(real, None)
    assert workloads.spec("1") is None


async def test_under_pod_scope_a_resize_leaves_its_siblings_node_only_with_a_flag(node):
    node.configure(topologyScope="pod")
    await node.start()
    strict = {"annotations": {"bayplan.dev/topology-policy": "single-numa-node"}}
    for metadata in (strict, None):
        pod = await node.add(container("a", 1), container("b", 2), metadata=metadata)
        assert (await pod.run("a")).mems == (await pod.run("b")).mems == {0}
        if metadata:
            with pytest.raises(RefusedError, match="the rest of its pod is on node 0"):
                await pod.resize("b", cpu=3, memory="64Mi")
            await node.delete(pod)
            await eventually(lambda: not node.manager.pods)
    await pod.resize("b", cpu=3, memory="64Mi")
    assert pod["b"].cpus == {2, 3, 4}
    assert "not aligned" in (await node.reported(pod)).flags[0]


async def test_cpus_return_as_a_deleted_pods_cgroups_go_with_no_word_from_the_runtime(node):
    await node.start()
    shared, pod = await node.run(), await node.run(2)
    await node.force_delete(pod)
    await stays_async(lambda: pod.uid in node.manager.pods, during=0.5)
    node.cgroups.remove(pod.path)
    await eventually(lambda: shared["main"].cpus == EVERY)


async def test_a_container_keeps_more_cpus_than_its_shares_can_express(lone_node):
    write_sysfs(lone_node.folder, online="0-319")
    for cpu in range(8, 320):
        (lone_node.folder / f"sys/devices/system/cpu/cpu{cpu}/topology").mkdir(parents=True)
    lone_node.cgroups.all["cpus"] = "0-319"
    lone_node.cgroups.set("", "cpus.effective", "0-319")
    await lone_node.start()
    pod = await lone_node.run(300)
    held = pod["main"].cpus
    assert len(held) == 300
    await lone_node.restart()
    await stays_async(lambda: pod["main"].cpus == held)


async def test_a_container_has_its_quota_back_while_it_has_no_cpu_of_its_own(node):
    await node.start()
    await node.run(6)
    main = (await node.run(1))["main"]
    held = main.cpus
    write_sysfs(node.folder, online=",".join(map(str, EVERY - held)))
    await node.manager.update_allocated_resources()
    assert (main.cpus, main.quota) == ({0}, 100_000)
    write_sysfs(node.folder)
    await node.manager.update_allocated_resources()
    assert (main.cpus, main.quota) == (held, None)


async def test_a_pod_of_unknown_priority_is_not_refused_while_the_api_server_is_away(
    lone_node, monkeypatch
):
    monkeypatch.setattr("bayplan.orm.service.LISTING_SECONDS", 0)
    async with await asyncio.start_server(lambda _, end: end.close(), "127.0.0.1") as server:
        address = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        config = {
            "current-context": "away",
            "contexts": [{"name": "away", "context": {"cluster": "away", "user": "away"}}],
            "clusters": [{"name": "away", "cluster": {"server": address}}],
            "users": [{"name": "away", "user": {}}],
        }
        (kubeconfig := lone_node.folder / "kubeconfig").write_text(json.dumps(config))
        await lone_node.start(kubeconfig=kubeconfig, handler_budget=2)
        pod = await lone_node.run(20, namespace="calico-system")
        assert pod["main"].cpus == EVERY
        assert "until there is room" in "".join(lone_node.manager.report().pods[0].flags)
        await lone_node.stop()


async def test_a_watch_that_is_only_late_lets_no_pod_past_a_refusal(node):
    await node.start(handler_budget=2)
    node.kube = None
    with pytest.raises(RefusedError):
        await node.run(20)


@pytest.mark.parametrize(("priority", "spared"), [(0, False), (2_000_001_000, True)])
async def test_a_watch_that_is_listing_again_is_waited_for(priority, spared):
    workloads, loop = Workloads(), asyncio.get_running_loop()
    workloads.api_configured = True
    pod = Pod(metadata=Metadata(name="late", uid="1"), spec=PodSpec(priority=priority))
    loop.call_soon(workloads.note_pod, None, pod)
    assert await workloads.may_be_system("1", deadline=loop.time() + 30) == spared


async def test_after_a_failure_of_the_handler_a_new_container_waits_if_placement_matters(
    node, monkeypatch
):
    async def is_refused(pod):
        with pytest.raises(RefusedError, match="could not pin"):
            await pod.create("main")

    def failing():
        monkeypatch.setattr(Admission, "request_for", lambda *_, **__: 1 / 0)

    await node.start()
    failing()
    shared, pinned = await node.run(), await node.add(container(cpu=2))
    await is_refused(pinned)
    monkeypatch.undo()
    held = (await pinned.run("main")).cpus
    assert len(held) == 2

    failing()
    await is_refused(await node.add(container()))
    await shared.stop("main")
    system = await node.run(1, namespace="kube-system")
    assert (await shared.run("main")).cpus == system["main"].cpus == EVERY - held
