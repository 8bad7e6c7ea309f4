"""Exclusive CPUs while the ORM, or its connection to the runtime, is away."""

import pytest

from bayplan.orm.enforce.cleanup import clean_up
from testkit.orm_node import EVERY, container, orm_node
from testkit.waiting import eventually

BURSTABLE = {"name": "main", "image": "none", "resources": {"requests": {"cpu": "100m"}}}


@pytest.fixture(params=[(1, "cgroupfs"), (2, "systemd")], ids=["v1", "v2"])
async def node(request, short_tmp):
    version, driver = request.param
    async with orm_node(short_tmp, version=version, driver=driver) as node:
        await node.start()
        # Kubelet makes the cgroups of both QoS classes as it starts.
        for each in (BURSTABLE, container()):
            await (await node.add(each)).remove()
        yield node


async def restarted(pod):
    await pod.stop("main")
    return await pod.run("main")


async def test_what_starts_while_the_orm_is_away_is_kept_off_exclusive_cpus(node):
    unpinned, pinned, other = await node.run("500m"), await node.run(2), await node.run(1)
    own, pool = pinned["main"].cpus, EVERY - pinned["main"].cpus - other["main"].cpus
    await node.stop()
    for each in (BURSTABLE, container()):
        assert (await (await node.add(each)).run("main")).cpus == pool
    assert (await restarted(unpinned)).cpus == pool
    assert (await restarted(pinned)).cpus == pool | own

    await node.start()
    assert pinned["main"].cpus == own
    await node.delete(other)
    await eventually(lambda: unpinned["main"].cpus == EVERY - own)


async def test_a_container_starts_although_the_pool_has_shrunk_since_its_creation(node):
    await node.run(1)
    slow = await node.add(container())
    await slow.create("main")
    await node.run(2)
    assert (await slow.start("main")).cpus == EVERY - {1, 2, 3}


async def test_a_pod_is_given_cpus_that_were_outside_its_fence_a_moment_before(node):
    first, second = await node.run(7), await node.add(container(cpu=7))
    await node.delete(first)
    assert (await second.run("main")).cpus == EVERY - {0}


async def test_with_only_nri_away_a_new_guaranteed_pod_is_moved_as_its_cgroup_appears(node):
    held = (await node.run(2))["main"].cpus
    node.runtime.close()
    await eventually(lambda: node.manager.report().enforcement == "cgroups")
    await node.manager.update_allocated_resources()
    late = await node.run("500m")
    await eventually(lambda: late["main"].cpus == late.pause.cpus == EVERY - held)


async def test_the_uninstall_opens_every_fence(node):
    shared = await node.run()
    await node.run(2)
    await node.stop()
    await clean_up(node.settings())
    assert (await restarted(shared)).cpus == (await node.run())["main"].cpus == EVERY


async def test_another_manager_of_cpusets_finds_no_fence_in_its_way(node):
    await node.run(2)
    theirs = await node.add(container())
    await theirs.create("main", cpuset="1-3")
    assert (await theirs.start("main")).cpus == {1, 2, 3}
