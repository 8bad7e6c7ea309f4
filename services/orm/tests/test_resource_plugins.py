"""External plugins: how they join, what they are asked, and what their faults cost."""

import os
import stat
import sys
from pathlib import Path

import grpc
import pytest
from prometheus_client import REGISTRY

from bayplan.orm import MAIN_CONTAINER_ANNOTATION, SELINUX_LABEL
from bayplan.orm.plugins import sync
from bayplan.wire import resourceplugin_v1alpha1_pb2 as api
from testkit.fake_runtime import RefusedError
from testkit.orm_node import EVERY, container
from testkit.processes import running
from testkit.resource_plugin import FakePlugin
from testkit.waiting import eventually

CACHE = "example.com/cache"


def cpuset(kind, text):
    return {"oci_property_name": f"Cpuset{kind}", "allocation_result": text}


def allocatable(node):
    return {each.name: each.quantity for each in node.manager.report().plugin_resources}


def count(metric):
    return REGISTRY.get_sample_value(f"bayplan_orm_{metric}_total")


@pytest.mark.parametrize("with_options", [True, False])
async def test_the_newest_register_call_wins(lone_node, with_options):
    await lone_node.start()
    folder = lone_node.settings().registration_socket.parent
    assert stat.S_IMODE(folder.stat().st_mode) == 0o750
    for number, plugin in enumerate([FakePlugin(), FakePlugin(nodes=[1])]):
        async with plugin.serving(folder / f"{number}.sock"):
            options = plugin.options if with_options else None
            await plugin.register(lone_node, f"{number}.sock", options=options)
            await eventually(lambda: allocatable(lone_node) == {CACHE: 10 * len(plugin.nodes)})  # noqa: B023
            assert bool(plugin.requests["GetResourcePluginOptions"]) != with_options


async def test_a_bad_register_call_is_told_why(lone_node):
    await lone_node.start()
    for endpoint, fields, complaint in [
        ("a.sock", {"version": "v2"}, "only v1alpha1"),
        ("a.sock", {"resource_name": "not a name"}, "not a resource name"),
        ("../a.sock", {}, "not the name of a socket in"),
        ("kubelet.sock", {}, "not the name of a socket in"),
    ]:
        with pytest.raises(grpc.aio.AioRpcError, match=complaint):
            await FakePlugin().register(lone_node, endpoint, **fields)


async def test_the_folder_is_watched_in_depth_and_only_for_resource_plugins(lone_node):
    await lone_node.start()
    folder = lone_node.run_dir / "plugin-socks"
    hidden, driver, old = (FakePlugin(f"example.com/{name}") for name in "abc")
    driver.info.type, old.info.supported_versions[:] = "CSIPlugin", ["v0"]
    async with (
        hidden.serving(folder / ".hidden.sock"),
        driver.serving(folder / "csi.sock"),
        old.watched_by(lone_node, "old.sock"),
        FakePlugin().watched_by(lone_node, "vendor/deep/plugin.sock"),
    ):
        await eventually(lambda: allocatable(lone_node) == {CACHE: 20} and driver.requests)
        assert "only v1alpha1" in old.requests["NotifyRegistrationStatus"][0].error
        assert (list(hidden.requests), list(driver.requests)) == ([], ["GetInfo"])
        await lone_node.restart()
        await eventually(lambda: allocatable(lone_node) == {CACHE: 20})
    await eventually(lambda: not allocatable(lone_node))


@pytest.mark.parametrize("selinux", [True, False])
async def test_the_folders_are_labelled_under_selinux(lone_node, monkeypatch, selinux):
    labels = {}
    # Only a kernel with SELinux accepts the label.
    monkeypatch.setattr(os, "setxattr", lambda path, _, label: labels.update({path.name: label}))
    if selinux:
        (lone_node.folder / "sys/fs/selinux").mkdir()
        (lone_node.folder / "sys/fs/selinux/enforce").write_text("1")
    await lone_node.start()
    folders = ["resource-plugins", "plugin-socks"] if selinux else []
    assert labels == dict.fromkeys(folders, SELINUX_LABEL.encode())


async def test_hints_steer_the_cpus_and_the_plugin_hears_of_the_result_and_the_end(node):
    await node.start()
    async with FakePlugin(nodes=[1], gives={"example.com/ways": {}}).watched_by(node) as plugin:
        role, kind = "katalyst.kubewharf.io/pod_role", "katalyst.kubewharf.io/pod_type"
        metadata = {
            "labels": {role: "leader"},
            "annotations": {kind: "batch", MAIN_CONTAINER_ANNOTATION: "work"},
        }
        pod = await node.add(
            container("proxy", 1, cache=1),
            container("work", 2, cache=3),
            init=[container("setup", 1, cache=1)],
            metadata=metadata,
        )
        await pod.run("setup")
        await pod.stop("setup")
        assert (await pod.run("work")).cpus < {4, 5, 6, 7}
        await pod.stop("work")
        await pod.run("work")

        asked = plugin.requests["Allocate"]
        assert [(r.container_name, r.container_type, r.container_index) for r in asked] == [
            ("setup", api.INIT, 0),
            ("proxy", api.SIDECAR, 0),
            ("work", api.MAIN, 1),
        ]
        last = asked[-1]
        assert (last.pod_uid, last.pod_role, last.pod_type) == (pod.uid, "leader", "batch")
        assert (last.native_qos_class, last.resource_requests) == ("Guaranteed", {CACHE: 3})
        assert last.hint == api.TopologyHint(nodes=[1], preferred=True)

        await node.manager.update_allocated_resources()
        cache, accompanying = node.manager.topology_aware_resources(pod.uid, "work")
        assert (cache.quantity_by_numa_node, accompanying.name) == ({1: 3}, "example.com/ways")
        await node.delete(pod)
        await eventually(lambda: not plugin.held and pod.uid not in node.checkpoint.read_text())


async def test_in_pod_scope_every_container_gets_one_hint(node):
    node.configure(topologyScope="pod")
    await node.start()
    async with FakePlugin().watched_by(node) as plugin:
        pod = await node.add(container("a", 2, cache=1), container("b", 2, cache=1))
        await pod.run("a")
        assert [list(each.hint.nodes) for each in plugin.requests["Allocate"]] == [[1], [1]]


async def test_a_cpu_or_memory_plugin_replaces_the_built_in_one_for_new_containers(node):
    await node.start()
    earlier = await node.run(1)
    held = earlier["main"].cpus
    cpu = FakePlugin("cpu", gives={"cpu": cpuset("Cpus", "6-7")}, need_reconcile=True)
    memory = FakePlugin("memory", gives={"memory": cpuset("Mems", "1")})
    async with cpu.watched_by(node, "cpu.sock"), memory.watched_by(node, "memory.sock"):
        pod = await node.run(3)
        assert (pod["main"].cpus, pod["main"].mems) == ({6, 7}, {1})
        placed = (await node.reported(pod)).containers[0]
        assert (list(placed.cpus), list(placed.memory)) == ([], [])

        # A plugin that asks to be reconciled has the last word.
        cpu.held[pod.uid]["main"].resource_allocation["cpu"].allocation_result = "4-5"
        await node.manager.update_allocated_resources()
        assert (pod["main"].cpus, earlier["main"].cpus) == ({4, 5}, held)
        assert cpu.held.keys() == {pod.uid}


async def test_an_alias_is_asked_for_by_its_own_name_and_allocated_by_the_plugins(node):
    await node.start(resource_name_map=(("example.com/l3", CACHE),))
    async with FakePlugin().watched_by(node) as plugin:
        await node.run(l3=2)
        [hints], [allocate] = plugin.requests["GetTopologyHints"], plugin.requests["Allocate"]
        assert (hints.resource_name, hints.resource_requests) == (CACHE, {"example.com/l3": 2})
        assert (allocate.resource_name, allocate.resource_requests) == (CACHE, {CACHE: 2})
        with pytest.raises(RefusedError, match="requests both"):
            await node.run(l3=1, cache=1)


async def test_a_daemonsets_pod_is_served_only_if_it_is_the_systems(node):
    await node.start()
    owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "agent", "uid": "1"}
    marked = {"annotations": {"katalyst.kubewharf.io/qos_level": "system_cores"}}
    async with FakePlugin().watched_by(node) as plugin:
        await node.run(cache=1, metadata={"ownerReferences": [owner]})
        system = await node.run(cache=1, metadata={"ownerReferences": [owner], **marked})
        assert plugin.held.keys() == {system.uid}


async def test_a_failed_hints_call_means_that_nothing_fits_and_the_policy_decides(node):
    await node.start()
    async with FakePlugin().watched_by(node) as plugin:
        plugin.errors["GetTopologyHints"] = "the counters are off"
        lenient = await node.run(1, cache=1)
        assert "the counters are off" in (await node.reported(lenient)).flags[0]
        strict = {"annotations": {"bayplan.dev/topology-policy": "restricted"}}
        with pytest.raises(RefusedError, match="the counters are off"):
            await node.run(1, cache=1, metadata=strict)
        assert plugin.held.keys() == {lenient.uid}


@pytest.mark.parametrize(
    ("errors", "gives", "complaint"),
    [
        ({"Allocate": "none left"}, {}, "none left"),
        ({}, cpuset("Cpus", "3-one"), "gave a bad example.com/ways"),
        ({}, {"allocated_quantity": float("nan")}, "its quantity is nan"),
    ],
)
async def test_one_plugins_refusal_rolls_back_the_others(node, errors, gives, complaint):
    await node.start()
    first, second = FakePlugin(), FakePlugin("example.com/ways", gives={"example.com/ways": gives})
    second.errors = errors
    async with first.watched_by(node, "1.sock"), second.watched_by(node, "2.sock"):
        pod = await node.add(container("main", 2, cache=1, ways=1))
        with pytest.raises(RefusedError, match=complaint):
            await pod.create("main")
        assert first.requests["Allocate"]
        await eventually(lambda: not first.held and not second.held)
        assert set(node.manager.report().shared_cpus) == EVERY

        second.errors, second.gives = {}, {}
        await pod.run("main")
        await node.manager.update_allocated_resources()
        assert first.held.keys() == second.held.keys() == {pod.uid}


@pytest.mark.parametrize("method", ["Allocate", "GetTopologyHints"])
async def test_a_pod_that_a_plugin_refused_does_not_start_while_the_plugin_is_away(
    node, monkeypatch, method
):
    node.configure(topologyPolicy="restricted")
    await node.start()
    pod = await node.add(container(cache=1))

    async def is_refused(complaint="none left"):
        with pytest.raises(RefusedError, match=complaint):
            await pod.create("main")

    async with FakePlugin().watched_by(node) as plugin:
        plugin.errors[method] = "none left"
        await is_refused()
    monkeypatch.setattr(sync, "FORGET_AFTER_SECONDS", 0)
    await eventually(lambda: not allocatable(node))
    await is_refused()
    await node.restart()
    await is_refused()
    with monkeypatch.context() as patched:
        patched.setattr("bayplan.orm.decide.admission.still_holds", lambda *_, **__: 1 / 0)
        await is_refused("could not pin")

    monkeypatch.setattr(sync, "FORGET_AFTER_SECONDS", 300)
    plugin.errors.clear()
    async with plugin.watched_by(node):
        await pod.run("main")
        assert plugin.held.keys() == {pod.uid}


async def test_a_stalled_plugin_is_waited_for_once_and_catches_up_later(node):
    await node.start(handler_budget=2, reconcile_period=0.2)
    async with FakePlugin().watched_by(node) as plugin:
        await node.manager.update_allocated_resources()
        plugin.awake.clear()
        timeouts = count("add_pod_timeout")
        pods = [await node.run(1, cache=1) for _ in range(2)]
        for pod in pods:
            assert pod["main"].message.linux.resources.cpu.cpus
            assert "decided without a plugin" in (await node.reported(pod)).flags[0]
        assert pods[1].uid not in {each.pod_uid for each in plugin.requests["GetTopologyHints"]}
        assert count("add_pod_timeout") == timeouts + 2
        assert not (await node.reported(await node.run(1))).flags

        plugin.awake.set()
        await eventually(lambda: plugin.held.keys() == {pod.uid for pod in pods})


async def test_a_dead_plugin_holds_no_cpus_and_hears_of_the_end_when_it_returns(node):
    await node.start()
    async with FakePlugin().watched_by(node) as plugin:
        shared, pod = await node.run(), await node.run(2, cache=1)
    await node.delete(pod)
    await eventually(lambda: shared["main"].cpus == EVERY)
    await node.restart()
    assert await node.faults() == f"service-degraded: the {CACHE} plugin is not registered"
    async with plugin.watched_by(node):
        await eventually(lambda: not plugin.held and pod.uid not in node.checkpoint.read_text())


async def test_a_plugin_that_never_returns_is_forgotten(node, monkeypatch):
    monkeypatch.setattr(sync, "FORGET_AFTER_SECONDS", 0.5)
    await node.start(reconcile_period=0.05)
    async with FakePlugin().watched_by(node):
        pod = await node.run(cache=1)
    await node.delete(pod)
    await eventually(lambda: CACHE not in node.checkpoint.read_text())
    await node.until_no_fault()


async def test_a_late_or_forgetful_plugin_allocates_beside_what_already_runs(node):
    await node.start()
    pod = await node.run(4, cache=1)
    async with FakePlugin(need_reconcile=True).watched_by(node) as plugin:
        await eventually(lambda: plugin.held)
        plugin.held = {"a-pod-that-is-long-gone": plugin.held[pod.uid]}
        for _ in range(2):
            await node.manager.update_allocated_resources()
        assert plugin.held.keys() == {pod.uid}
        assert {tuple(each.hint.nodes) for each in plugin.requests["Allocate"]} == {(1,)}


async def test_one_plugins_failed_queries_are_counted_and_hide_no_others_answer(node):
    await node.start()
    metrics = [f"get_topology_aware_{kind}resource_fail" for kind in ("", "allocatable_")]
    before = list(map(count, metrics))
    broken = FakePlugin("example.com/ways")
    broken.errors = {f"GetTopologyAware{kind}Resources": "no" for kind in ("", "Allocatable")}
    async with FakePlugin().watched_by(node, "1.sock"), broken.watched_by(node, "2.sock"):
        pod = await node.run(cache=1, ways=2)
        await node.manager.update_allocated_resources()
        assert allocatable(node) == {CACHE: 20}
        held = node.manager.topology_aware_resources(pod.uid, "main")
        assert [each.quantity for each in held] == [1, 2]
        assert all(count(metric) > was for metric, was in zip(metrics, before, strict=True))


async def test_a_watched_plugin_is_registered_again_when_its_replacement_leaves(lone_node):
    await lone_node.start()
    async with FakePlugin().watched_by(lone_node, "old.sock"):
        async with FakePlugin(nodes=[1]).watched_by(lone_node, "new.sock"):
            await eventually(lambda: allocatable(lone_node) == {CACHE: 10})
        await eventually(lambda: allocatable(lone_node) == {CACHE: 20})


async def test_the_example_spreads_containers_over_the_nodes(node):
    await node.start()
    example = Path(__file__).parents[3] / "examples/resource-plugin/bandwidth.py"
    socket = node.run_dir / "plugin-socks/bandwidth.sock"
    command = [sys.executable, example, f"--socket={socket}", f"--sysroot={node.folder}"]
    with running(command, log=node.folder / "example.log"):
        await eventually(lambda: allocatable(node) == {"example.com/bandwidth": 200}, within=60)
        pinned, shared = await node.run(1, bandwidth=60), await node.run(bandwidth=60)
        assert (pinned["main"].mems, shared["main"].mems) == ({0}, {1})
        with pytest.raises(RefusedError, match="no NUMA node has 60 GB/s free"):
            await node.run(bandwidth=60)
        await node.delete(shared)
        await node.manager.update_allocated_resources()
        assert (await node.run(1, bandwidth=60))["main"].cpus == {4}
