"""The ORM inside another program."""

import re
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from bayplan import orm
from bayplan.common.errors import ConfigError
from bayplan.common.kube.objects import Pod
from bayplan.placement import Hint
from bayplan.wire import resourceplugin_v1alpha1_pb2 as api
from testkit.orm_node import EVERY, container
from testkit.resource_plugin import FakePlugin

CACHE = "example.com/cache"


def pod(uid, *containers, init=()):
    spec = {"containers": containers, "initContainers": init}
    return msgspec.convert({"metadata": {"name": uid, "uid": uid}, "spec": spec}, Pod)


async def test_an_allocation_is_held_against_the_runtimes_pods_until_it_is_removed(lone_node):
    await lone_node.start()
    manager, shared = lone_node.manager, await lone_node.run()
    assert await manager.allocate(pod("modest", container())) is None
    record = await manager.allocate(big := pod("big", container("a", 4), container("b", 2)))
    assert await manager.allocate(big) == record
    await manager.update_allocated_resources()
    assert manager.pods == {"big": record}
    assert shared["main"].cpus == EVERY - {*record.placement("a").cpus, *record.placement("b").cpus}

    with pytest.raises(orm.PlacementRefusedError, match="needs 2 CPUs"):
        await manager.allocate(late := pod("late", container(cpu=2)))
    await manager.remove_pod("big")
    assert shared["main"].cpus == EVERY
    assert len((await manager.allocate(late)).placement("main").cpus) == 2


async def test_a_program_can_register_and_question_a_plugin(lone_node):
    await lone_node.start(resource_name_map=(("example.com/l3", CACHE),))
    manager, socket = lone_node.manager, lone_node.folder / "anywhere.sock"
    wanting = pod("wanting", container(cpu=1, l3=2))
    [main] = wanting.spec.containers
    assert manager.requests_resource(main, CACHE)
    assert not manager.requests_resource(main, "example.com/other")
    async with (plugin := FakePlugin(nodes=[1])).serving(socket):
        with pytest.raises(orm.PluginError, match="only v1alpha1"):
            await manager.register_plugin(CACHE, socket, ["v1"])
        await manager.register_plugin(CACHE, socket, ["v1alpha1"])
        assert await manager.topology_hints(wanting, main) == {CACHE: (Hint(frozenset({1}), True),)}

        record = await manager.allocate(wanting)
        assert record.allocations["main"][CACHE].quantity == 2
        assert record.placement("main").memory_nodes == (1,)
        await manager.update_allocated_resources()
        assert manager.topology_aware_resources("wanting", "main")[0].quantity == 2
        assert manager.topology_aware_allocatable_resources()[0].quantity_by_numa_node == {1: 10}

        await manager.remove_pod("wanting")
        await manager.update_allocated_resources()
        assert not plugin.held
        manager.deregister_plugin(CACHE)
        with pytest.raises(orm.PluginError, match="not answering"):
            await manager.topology_hints(wanting, main)


def test_container_types():
    found = pod("p", container("a"), container("b"), init=[container("s", sidecar=True)])
    kinds = [orm.container_type_and_index(found, name) for name in "sab"]
    assert kinds == [(api.INIT, 0), (api.MAIN, 0), (api.SIDECAR, 1)]
    with pytest.raises(LookupError, match="debugger"):
        orm.container_type_and_index(found, "debugger")


def test_hints_keep_high_node_ids_and_tell_absent_from_empty():
    hints = (Hint(frozenset({0, 73}), True), Hint(None, False))
    assert orm.parse_hints(api.ListOfTopologyHints(hints=map(orm.hint_message, hints))) == hints
    assert (orm.parse_hints(None), orm.parse_hints(api.ListOfTopologyHints())) == (None, ())


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"resource_plugin_socket": Path("here.sock")}, "not an absolute path"),
        ({"resource_plugin_socket": Path("/shared/orm.sock")}, "every socket there is deleted"),
        ({"resource_name_map": (("a", "cpu"), ("a", "memory"))}, "mapped to two names"),
    ],
)
def test_bad_settings_are_refused(fields, complaint):
    with pytest.raises(ConfigError, match=complaint):
        orm.Settings(**fields)


def test_the_manuals_example_runs(tmp_path):
    manual = (Path(__file__).parents[3] / "docs/reference/orm.md").read_text()
    [example] = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    ran = subprocess.run([sys.executable, "-c", example], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout.splitlines()[-1] == "(1, 2)"
