"""What the real scheduler makes of the slices: replicas in each form, and extended resources."""

import shutil
import uuid

import pytest

from bayplan.common.kube.client import Json, KubeClient
from bayplan.common.kube.credentials import load_credentials
from bayplan.common.kube.resources import NODES, PODS
from bayplan.sandbox.toolchain import NEWEST_KUBERNETES
from testkit.dra import API, DRIVER, SERIAL, serial
from testkit.dra_scheduler import ScheduledRig, running_scheduler
from testkit.waiting import eventually


@pytest.fixture(scope="module")
def newest():
    with running_scheduler(NEWEST_KUBERNETES) as server:
        yield server


@pytest.fixture(scope="module")
def gated_1_34():
    with running_scheduler(
        "1.34.3", DRAConsumableCapacity=True, DRAExtendedResource=True
    ) as server:
        yield server


@pytest.fixture
async def rig(request, short_tmp):
    server = request.getfixturevalue(getattr(request, "param", "newest"))
    async with KubeClient(load_credentials(server.kubeconfig)) as kube:
        yield await ScheduledRig(server, kube, short_tmp).set_up(ports=1)


on_1_34 = pytest.mark.parametrize("rig", ["gated_1_34"], indirect=True)


async def until_free(rig, replicas):
    """Until the first port's counter offers so many."""

    async def matches():
        sets = [c for each in await rig.slices() for c in each["spec"].get("sharedCounters", ())]
        assert [c["value"] for each in sets for c in each["counters"].values()] == [str(replicas)]
        return await rig.kube.find(API.classes, "serial.example.com", Json)

    await eventually(matches)


def share(replicas):
    """As the previous release had a replica allocated on a cluster with consumable capacity."""
    consumed = {"replicas": str(replicas)}
    return {"device": serial(0), "shareID": str(uuid.uuid4()), "consumedCapacity": consumed}


async def test_counts_and_amounts_draw_on_the_same_replicas(rig):
    rig.offer(SERIAL | {"replicas": 6})
    async with rig.driver() as driver:
        await until_free(rig, 6)
        generations = await rig.generations()
        # Nothing is prepared yet, so the scheduler alone keeps the count.
        requests = ({"count": 2}, {"replicas": 3})
        counted, measured = [await rig.bound(await rig.ask(**each)) for each in requests]
        await rig.waits(count=2)
        await rig.waits(replicas=2)
        for claim in (counted, measured):
            assert rig.container(await driver.prepare(claim))[0]["PORT"] == "/dev/ttyS0"
        await until_free(rig, 1)
        await rig.waits(count=2)
        await rig.waits(replicas=2)
        await rig.run(driver, replicas=1)
        await rig.waits()

        await rig.end(driver, counted)
        await rig.run(driver, replicas=2)
        await rig.end(driver, measured)
        await rig.run(driver, count=3)
    assert await rig.generations() == generations


async def test_all_replicas_can_be_claimed_and_admin_access_reaches_a_full_device(rig):
    rig.offer(SERIAL | {"replicas": 3})
    async with rig.driver() as driver:
        await until_free(rig, 3)
        for admin in ({}, {"adminAccess": True}):
            claim = await rig.run(driver, allocationMode="All", **admin)
            assert len(claim["status"]["allocation"]["devices"]["results"]) == 3


async def test_claims_held_across_an_upgrade_neither_block_nor_are_overbooked(rig):
    rig.offer(SERIAL | {"replicas": 5})
    async with rig.driver() as driver:
        await driver.prepare(shared := await rig.claim(share(2)))
        await driver.prepare(await rig.claim(f"{serial(0)}-r3"))
        await until_free(rig, 2)
        await rig.waits(count=3)
        await rig.waits(replicas=3)
        await rig.run(driver, count=2)
        await rig.waits()
        await rig.end(driver, shared)
        await rig.run(driver, replicas=2)


async def test_a_device_with_very_many_replicas_has_few_entries(rig):
    rig.offer(SERIAL | {"replicas": 100_000})
    async with rig.driver() as driver:
        await until_free(rig, "100k")
        assert len(await rig.published()) < 300
        await rig.run(driver, replicas=75_000)
        await rig.run(driver, count=20)
        await rig.waits(replicas=25_000)


@pytest.mark.parametrize("rig", ["newest", "gated_1_34"], indirect=True)
async def test_after_replicas_are_lowered_no_pod_is_bound_only_to_be_refused(rig):
    rig.offer(SERIAL | {"replicas": 4})
    async with rig.driver() as driver:
        await until_named(rig, SERIAL["name"])
        await eventually(rig.published)
        first, second, third, _ = [await rig.run(driver) for _ in range(4)]
        rig.offer(SERIAL | {"replicas": 2, "attributes": {"edited": True}})

        async def edited():
            return all("edited" in each["attributes"] for each in (await rig.published()).values())

        await eventually(edited)
        # As after a deletion with no grace period: the scheduler knows before kubelet does.
        await rig.deallocate(first)
        await rig.waits()
        await driver.unprepare(first)
        await rig.end(driver, second)
        await rig.waits()
        await rig.end(driver, third)
        await rig.run(driver)
        await rig.waits()


@on_1_34
@pytest.mark.parametrize(("ports", "replicas"), [(1, 4), (129, 1)])
async def test_on_1_34_a_count_does_not_crash_the_scheduler(rig, ports, replicas):
    """It looks up the nth device of a request by that position in the candidate's slice."""
    for number in range(ports):
        (rig.dev / f"ttyS{number}").touch()
    rig.offer(SERIAL | {"replicas": replicas})
    async with rig.driver() as driver:
        await until_named(rig, SERIAL["name"])
        await eventually(rig.published)
        ids = [s["spec"]["devices"][-1]["attributes"]["id"]["string"] for s in await rig.slices()]
        last = [{"cel": {"expression": f'device.attributes["{DRIVER}"].id in {ids}'}}]
        await rig.waits(count=5, selectors=last)
        await rig.run(driver, count=2, selectors=last)


@on_1_34
async def test_on_1_34_a_full_device_does_not_block_the_next(rig):
    (rig.dev / "ttyS1").touch()
    rig.offer(SERIAL | {"replicas": 2})
    async with rig.driver() as driver:
        await until_named(rig, SERIAL["name"])
        await eventually(rig.published)
        for claim in [await rig.bound(await rig.ask()) for _ in range(4)]:
            await driver.prepare(claim)
        await rig.waits()


@on_1_34
async def test_without_counters_an_amount_from_before_neither_blocks_nor_is_overbooked(rig):
    rig.offer(SERIAL | {"replicas": 3})
    async with rig.driver() as driver:
        await until_named(rig, SERIAL["name"])
        await driver.prepare(shared := await rig.claim(share(2)))
        await rig.until_published(f"{serial(0)}-r1")
        await rig.run(driver)
        await rig.waits()
        await rig.end(driver, shared)
        await rig.run(driver, count=2)
        await rig.waits()


async def until_named(rig, name):
    async def matches():
        found = await rig.kube.find(API.classes, "serial.example.com", Json)
        return found and found["spec"].get("extendedResourceName") == name

    await eventually(matches)


@pytest.mark.parametrize("rig", ["newest", "gated_1_34"], indirect=True)
async def test_containers_that_only_name_a_resource_get_all_their_devices_and_no_more(rig):
    for number in (1, 2):
        (rig.dev / f"ttyS{number}").touch()
    rig.offer(SERIAL | {"paths": {"path": "/dev/ttyS*", "containerPath": "/dev/port"}})
    async with rig.driver() as driver:
        await until_named(rig, SERIAL["name"])
        name = await rig.ask(limits=[{SERIAL["name"]: 2}, {SERIAL["name"]: 1}])
        reply = await driver.prepare(claim := await rig.bound(name))
    pod = await rig.read_pod(name)

    def given(container):
        mappings = pod["status"]["extendedResourceClaimStatus"]["requestMappings"]
        own = [each["requestName"] for each in mappings if each["containerName"] == container]
        devices = [device for device in reply.devices if device.request_names == own]
        env, nodes = rig.container(type(reply)(devices=devices))
        assert env["PORT"].split(",") == nodes
        return len(nodes)

    assert (given("c0"), given("c1")) == (2, 1)
    spec = rig.spec_path(claim).read_text()
    assert (spec.count('"/dev/port"'), spec.count('"/dev/port.1"')) == (2, 1)

    started = {"name": "c0", "containerID": "containerd://1", "image": "i", "imageID": "i"}
    status = {"status": {"phase": "Running", "containerStatuses": [started]}}
    await rig.kube.patch(PODS, name, status, namespace=rig.name, subresource="status")
    for folder in (rig.records, rig.cdi):
        shutil.rmtree(folder)
    async with rig.driver():
        await eventually(rig.spec_path(claim).exists)
    assert rig.spec_path(claim).read_text() == spec


@on_1_34
async def test_the_zero_that_a_device_plugin_leaves_on_1_34_is_reported_with_its_cure(rig):
    zero = {SERIAL["name"]: "0"}
    status = {"status": {"capacity": zero, "allocatable": zero}}
    await rig.kube.patch(NODES, rig.name, status, subresource="status")
    async with rig.driver() as driver:
        [problem] = await eventually(rig.problems)
        await rig.waits(limits=[{SERIAL["name"]: 1}], because="Insufficient")
        command = problem.partition("run: kubectl ")[2]
        *words, patch = command.split(" ", 6)
        rig.api_server.kubectl(*words, patch.strip("'"))
        await rig.run(driver, limits=[{SERIAL["name"]: 1}])

        async def is_over():
            return not await rig.problems()

        await eventually(is_over)
