import asyncio
import sys
import time
from copy import deepcopy
from types import SimpleNamespace
from unittest.mock import ANY

import pytest
from prometheus_client import REGISTRY

from bayplan.common.aio.latest import Latest
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.kube.client import ApiError, Json, KubeClient
from bayplan.common.kube.credentials import load_credentials
from bayplan.dra.api import ResourceApi
from bayplan.dra.driver import Features, SliceDevice
from bayplan.dra.problems import Problems
from bayplan.dra.publish.publisher import SlicePublisher
from bayplan.dra.publish.slices import (
    fingerprint,
    slice_contents,
)
from bayplan.dra_driver.offer import device_name
from bayplan.dra_driver.publish.entries import canonical_selector
from bayplan.hardware.device import Device
from bayplan.hardware.inventory import Inventory
from bayplan.hardware.inventory.resource import Resource
from testkit.api_server import running_api_server
from testkit.dra import API, DRIVER, SERIAL, Rig, serial, uid_of
from testkit.waiting import eventually


def counted(number):
    return {"name": "example.com/nic", "count": number}


def nics(number):
    return [device_name("example.com/nic", f"NIC-{n}") for n in range(number)]


async def test_a_slice_has_an_owner_and_the_standard_attributes(rig):
    attributes = {"pcieRoot": "pci0000:80", "pciBusID": "0000:81:00.0", "fast": True, "lanes": 8}
    rig.offer(counted(1) | {"attributes": attributes})
    async with rig.driver():
        await rig.until_published(*nics(1))
    [only] = await rig.slices()
    [owner] = only["metadata"]["ownerReferences"]
    assert (owner["kind"], owner["uid"], owner["controller"]) == ("Node", uid_of(rig.node), True)
    assert only["spec"]["pool"] == {"name": rig.name, "generation": ANY, "resourceSliceCount": 1}
    assert only["spec"]["devices"][0]["attributes"] == {
        "resource": {"string": "example.com/nic"},
        "id": {"string": "NIC-0"},
        "resource.kubernetes.io/pcieRoot": {"string": "pci0000:80"},
        "resource.kubernetes.io/pciBusID": {"string": "0000:81:00.0"},
        "fast": {"bool": True},
        "lanes": {"int": 8},
    }


@pytest.mark.parametrize(("numa_node", "published"), [(1, {"int": 1}), (-1, None), (None, None)])
async def test_the_numa_node_is_published_where_it_is_known(rig, numa_node, published):
    source = SimpleNamespace(scan=lambda host: [Device(id="0", numa_node=numa_node)])
    inventory = Inventory((Resource(name="example.com/nic", expose="dra", source=source),))
    async with rig.driver(inventory=inventory):
        [device] = (await eventually(rig.published)).values()
    assert device["attributes"].get("resource.kubernetes.io/numaNode") == published


def test_with_taints_a_slice_has_at_most_64_devices_and_a_taints_time_is_no_change():
    offered = [SliceDevice(name=f"a{n}", taints=("unhealthy",)) for n in range(65)]
    features = Features(taints=True)
    full, last = slice_contents(offered, driver=DRIVER, version="v1beta1", features=features)
    assert (len(full["devices"]), len(last["devices"])) == (33, 32)
    stored = deepcopy(last)
    for device in stored["devices"]:
        device["basic"]["taints"][0]["timeAdded"] = "2026-01-01T00:00:00Z"
    assert fingerprint(stored) == fingerprint(last)


async def test_without_taints_an_unhealthy_device_is_withdrawn_and_refused(plain_rig):
    rig = plain_rig
    (broken := rig.folder / "ttyS0").touch()
    command = ["test", "!", "-e", f"{rig.folder}/{{id}}"]
    rig.offer(SERIAL | {"probe": {"command": command, "interval": "50ms", "timeout": "10s"}})
    async with rig.driver() as driver:
        claim = await rig.claim(serial(0))
        assert "cannot be used" in await driver.refusal(claim)
        await rig.until_published(serial(1))
        assert serial(0) not in await rig.published()
        assert not await rig.problems()
        broken.unlink()
        await rig.until_published(serial(0), serial(1))
        await driver.prepare(claim)


@pytest.fixture
async def plain_driver(plain_rig):
    async with plain_rig.driver() as instance:
        yield instance


async def test_slices_follow_hot_plug_and_edits_and_split_at_the_limit(plain_rig, plain_driver):
    rig = plain_rig
    await rig.until_published(serial(0), serial(1))
    [first] = await rig.generations()
    (rig.dev / "ttyS2").touch()
    (rig.dev / "ttyS0").unlink()
    await rig.until_published(serial(1), serial(2))
    assert await rig.generations() == [first]

    rig.offer(counted(300))
    await rig.until_published(*nics(300))
    slices = await rig.slices()
    assert [len(s["spec"]["devices"]) for s in slices] == [128, 128, 44]
    assert await rig.generations() == [first + 1] * 3

    rig.offer(counted(1))
    await rig.until_published(*nics(1))
    rig.offer()
    await rig.until_published()


async def test_the_generation_goes_up_through_a_reboot_that_sets_the_clock_back(rig, monkeypatch):
    """The controller that acts on taints can keep a deleted slice, and heeds only the newest."""
    generations = []
    for _ in range(2):
        async with rig.driver():
            await rig.until_published(serial(0), serial(1))
        generations += await rig.generations()
        [only] = await rig.slices()
        await rig.kube.delete(API.slices, only["metadata"]["name"])
        monkeypatch.setattr(time, "time_ns", lambda: 10**12)
    before, after = generations
    assert after > before > time.time() * 1000, "0.1.0 published the time in milliseconds"


async def test_a_device_that_flaps_is_left_out_until_it_is_steady(rig, monkeypatch):
    monkeypatch.setattr("bayplan.dra_driver.publish.flapping.STEADY_SECONDS", 2.0)

    def writes():
        return REGISTRY.get_sample_value("bayplan_dra_slice_writes_total", {"verb": "update"}) or 0

    async with rig.driver() as driver:
        await rig.until_published(serial(0), serial(1))
        before, listings = writes(), driver.server.watch_devices()
        for _ in range(10):
            for change, left in (((rig.dev / "ttyS0").unlink, 1), ((rig.dev / "ttyS0").touch, 2)):
                change()
                while len(await anext(listings)) != left:
                    pass
                await asyncio.sleep(0.1)
        assert writes() - before <= 8
        assert "ttyS0 of example.com/serial keeps failing" in (await rig.problems())[0]
        await rig.until_published(serial(0), serial(1))


async def test_however_often_devices_change_slices_are_written_once_a_second(rig):
    offer, loop = Latest(0), asyncio.get_running_loop()
    driver = SimpleNamespace(
        changed=offer, devices=lambda _: [SliceDevice(name=f"d{offer.value}")], classes=list
    )
    async with KubeClient(load_credentials(rig.kubeconfig)) as kube, Supervisor() as tasks:
        publisher = SlicePublisher(kube, API, Problems(), name=DRIVER, pool=rig.name)
        tasks.start("publisher", lambda: publisher.run(driver, Latest(None)))
        began = loop.time()
        while loop.time() < began + 3:
            offer.set(offer.value + 1)
            await asyncio.sleep(0.01)
        await rig.until_published(f"d{offer.value}")
    [only] = await rig.slices()
    assert only["metadata"]["generation"] <= 22 + loop.time() - began


async def test_slices_come_back_however_they_are_spoilt(rig, driver):
    for _ in range(3):
        [only] = await eventually(rig.slices)
        await rig.kube.delete(API.slices, only["metadata"]["name"])
    [only] = await eventually(rig.slices)
    only["spec"]["devices"].pop()
    await rig.kube.replace(API.slices, only)
    await rig.until_published(serial(0), serial(1))

    stray = {"metadata": {"generateName": "stray-"}, "spec": only["spec"]}
    await rig.kube.create(API.slices, stray)
    await rig.until_published(serial(0), serial(1))


@pytest.fixture
def server_1_33():
    served = "--runtime-config=resource.k8s.io/v1beta2=true"
    with running_api_server(kubernetes="1.33.4", arguments=[served]) as server:
        yield server


@pytest.mark.slow
async def test_it_publishes_in_v1beta2_where_that_is_the_best(server_1_33, short_tmp):
    api = ResourceApi("v1beta2")
    async with KubeClient(load_credentials(server_1_33.kubeconfig)) as kube:
        rig = await Rig(server_1_33, kube, short_tmp).set_up()

        async def slices():
            return (await kube.list_all(api.slices, Json)).items

        async with rig.driver():
            [only] = await eventually(slices)
            await eventually(lambda: kube.find(api.classes, "serial.example.com", Json))
    assert only["metadata"]["managedFields"][0]["apiVersion"] == "resource.k8s.io/v1beta2"
    assert [device["name"] for device in only["spec"]["devices"]] == [serial(0), serial(1)]


async def test_a_restart_writes_nothing(rig):
    async with rig.driver():
        before = await eventually(rig.slices)
    rig.offer(SERIAL | {"deviceClass": rig.name})
    async with rig.driver() as driver:
        await eventually(lambda: rig.kube.find(API.classes, rig.name, Json))
        await driver.prepare(await rig.claim(serial(0)))
    assert await rig.slices() == before


async def test_a_server_that_drops_a_field_is_not_asked_again_and_again(rig):
    class Forgetful(KubeClient):
        """As if a webhook took an attribute out of every slice."""

        lists = 0

        async def request(self, method, path, *, body=None, **options):
            self.lists += method == "GET" and path.endswith("resourceslices")
            if body and "spec" in body:
                devices = [device | {"attributes": {}} for device in body["spec"]["devices"]]
                body = body | {"spec": body["spec"] | {"devices": devices}}
            return await super().request(method, path, body=body, **options)

    only, offer = SliceDevice(name="a", attributes={"lost": 1}), Latest(None)
    driver = SimpleNamespace(changed=offer, devices=lambda features: [only], classes=list)
    async with Forgetful(load_credentials(rig.kubeconfig)) as kube, Supervisor() as tasks:
        publisher = SlicePublisher(kube, API, Problems(), name=DRIVER, pool=rig.name)
        tasks.start("publisher", lambda: publisher.run(driver, Latest(None)))
        await eventually(rig.slices)
        updates = REGISTRY.get_sample_value("bayplan_dra_slice_writes_total", {"verb": "update"})
        for _ in range(3):
            lists = kube.lists
            offer.touch()
            await eventually(lambda lists=lists: kube.lists > lists)
    after = REGISTRY.get_sample_value("bayplan_dra_slice_writes_total", {"verb": "update"})
    assert after == updates


async def test_the_class_is_created_and_someone_elses_is_left_alone(rig):
    theirs = {"metadata": {"name": f"theirs.{rig.name}"}, "spec": {}}
    theirs = await rig.kube.create(API.classes, theirs)
    rig.offer(*({"name": f"{rig.name}/{name}", "count": 1} for name in ("ours", "theirs")))
    async with rig.driver():

        async def only_problem():
            problems = await rig.problems()
            assert len(problems) == 1
            return problems[0]

        problem = await eventually(only_problem)
    assert f"DeviceClass theirs.{rig.name} belongs to someone else" in problem
    assert await rig.kube.get(API.classes, f"theirs.{rig.name}", Json) == theirs
    ours = await rig.kube.get(API.classes, f"ours.{rig.name}", Json)
    expression = (
        'device.driver == "devices.bayplan.dev" && '
        f'device.attributes["devices.bayplan.dev"].resource == "{rig.name}/ours"'
    )
    assert ours["spec"] == {
        "selectors": [{"cel": {"expression": expression}}],
        "extendedResourceName": f"{rig.name}/ours",
    }


async def released_class(rig, name, **spec):
    """As the previous release made it."""
    selector = {"cel": {"expression": canonical_selector(DRIVER, f"{rig.name}/{name}")}}
    metadata = {"name": f"{name}.{rig.name}", "labels": {"app.kubernetes.io/managed-by": "bayplan"}}
    body = {"metadata": metadata, "spec": {"selectors": [selector], **spec}}
    return await rig.kube.create(API.classes, body)


async def test_a_class_gains_its_name_on_upgrade_and_loses_it_with_the_key(rig):
    config = [{"opaque": {"driver": "other.example.com", "parameters": {"a": 1}}}]
    long = "n" * 63
    before = await released_class(rig, "old", config=config)
    await released_class(rig, "renamed", extendedResourceName=f"{rig.name}/by-hand")
    await released_class(rig, "rival", extendedResourceName=f"{rig.name}/taken")
    kinds = ("old", long, "renamed", "taken")
    rig.offer(*({"name": f"{rig.name}/{kind}", "count": 1} for kind in kinds))

    async def names_are(*expected):
        found = [await rig.kube.find(API.classes, f"{kind}.{rig.name}", Json) for kind in kinds]
        names = [each and each["spec"].get("extendedResourceName", "") for each in found]
        assert names == [each and f"{rig.name}/{each}" for each in expected]
        return found

    async with rig.driver():
        after, *_ = await eventually(lambda: names_are("old", long, "by-hand", ""))
        assert after["spec"] == before["spec"] | {"extendedResourceName": f"{rig.name}/old"}
        assert (
            f"get the devices of DeviceClass rival.{rig.name}"
            in (await eventually(rig.problems))[-1]
        )
        rig.offer(
            *({"name": f"{rig.name}/{k}", "count": 1, "extendedResource": False} for k in kinds)
        )
        await eventually(lambda: names_are("", "", "by-hand", ""))


async def test_a_name_that_the_clusters_inventory_lacks_is_reported_until_it_has_it(rig):
    async with rig.driver():
        rig.offer({"name": f"{rig.name}/local", "count": 1})
        [problem] = await eventually(rig.problems)
        assert f"has no resource named {rig.name}/local" in problem
        assert f"kubectl patch deviceclass local.{rig.name}" in problem
        await rig.store_inventory()

        async def is_over():
            return not await rig.problems()

        await eventually(is_over)


@pytest.fixture
async def account(rig):
    """The driver's own, once the API server has loaded its admission policies."""
    async with KubeClient(load_credentials(rig.kubeconfig)) as client:

        async def enforced():
            for resource, spec in ((API.classes, {}), (API.slices, slice_spec("elsewhere"))):
                body = {"metadata": {"name": rig.name}, "spec": spec}
                try:
                    await client.request(
                        "POST", resource.path(), query={"dryRun": "All"}, body=body
                    )
                except ApiError as error:
                    assert "ValidatingAdmissionPolicy" in str(error)  # noqa: PT017
                else:
                    return False
            return True

        await eventually(enforced)
        yield client


def slice_spec(node, *, pool=None):
    pool = {"name": pool or node, "generation": 1, "resourceSliceCount": 1}
    return {"driver": DRIVER, "nodeName": node, "pool": pool}


async def test_the_account_may_create_only_canonical_classes(rig, account):
    canonical = canonical_selector(DRIVER, "example.com/Gpu_1")

    def selectors(*expressions):
        return {"selectors": [{"cel": {"expression": each}} for each in expressions]}

    config = [{"opaque": {"driver": DRIVER, "parameters": {"a": 1}}}]
    for spec in (
        {},
        selectors("true"),
        selectors(f"{canonical} || true"),
        selectors(f"{canonical}\n|| true"),
        selectors(canonical, "true"),
        selectors(canonical.replace(DRIVER, "other.example.com", 1)),
        selectors(canonical) | {"config": config},
    ):
        with pytest.raises(ApiError, match="canonical selector"):
            await account.create(API.classes, {"metadata": {"name": rig.name}, "spec": spec})

    body = {"metadata": {"name": rig.name}, "spec": selectors(canonical)}
    made = await account.create(API.classes, body)
    with pytest.raises(ApiError, match="403"):
        await account.replace(API.classes, made)
    with pytest.raises(ApiError, match="403"):
        await account.delete(API.classes, rig.name)


async def test_the_account_may_set_only_the_names_that_the_inventory_has(rig, account):
    def naming(kind, name, *, label="true", **spec):
        body = {
            "metadata": {"labels": {"bayplan.dev/extended-resource": label}},
            "spec": {"extendedResourceName": name and f"{rig.name}/{name}", **spec},
        }
        return account.patch(API.classes, f"{kind}.{rig.name}", body)

    for kind in ("block", "flow", "comment", "bloc"):
        await released_class(rig, kind)
    await released_class(rig, "theirs", extendedResourceName=f"{rig.name}/theirs")
    await rig.store_inventory(
        f"resources:\r\n  - name: {rig.name}/block\r\n  - {{count: 1, name: '{rig.name}/flow'}}\r\n"
        f"  # - name: {rig.name}/comment\r\n"
    )

    async def allowed(kind):
        try:
            return await naming(kind, kind)
        except ApiError as error:
            raise AssertionError(error) from None

    await eventually(lambda: allowed("block"))
    await eventually(lambda: allowed("flow"))
    for patch, refusal in (
        (naming("comment", "comment"), "has no resource named"),
        (naming("bloc", "bloc"), "has no resource named"),
        (naming("bloc", "bloc", label=None), "together with the label"),
        (naming("bloc", "block"), "only the name of the resource that it selects"),
        (naming("theirs", None), "that someone else set"),
        (naming("block", "block", selectors=None), "nothing in a DeviceClass but"),
        (
            account.patch(
                API.classes, f"flow.{rig.name}", {"metadata": {"finalizers": ["a.io/b"]}}
            ),
            "nothing in",
        ),
        (
            account.patch(API.classes, f"flow.{rig.name}", {"metadata": {"labels": {"a": "b"}}}),
            "nothing in",
        ),
    ):
        with pytest.raises(ApiError, match=refusal):
            await patch


async def test_a_node_keeps_to_its_own_slices(rig, account):
    def body(spec):
        return {"metadata": {"generateName": "s-"}, "spec": spec}

    everywhere = slice_spec(rig.name) | {"nodeName": None, "allNodes": True}
    for spec in (slice_spec("other"), slice_spec(rig.name, pool="other"), everywhere):
        with pytest.raises(ApiError, match="may only"):
            await account.create(API.slices, body(spec))
    theirs = await rig.kube.create(API.slices, body(slice_spec("other")))
    with pytest.raises(ApiError, match="may only"):
        await account.replace(API.slices, theirs)
    with pytest.raises(ApiError, match="may only"):
        await account.delete(API.slices, theirs["metadata"]["name"])

    async with KubeClient(load_credentials(rig.api_server.kubeconfig_for("dra-driver"))) as unbound:
        with pytest.raises(ApiError, match="not bound to a node"):
            await unbound.create(API.slices, body(slice_spec(rig.name)))


async def test_cleanup_removes_the_nodes_slices_and_sockets(rig):
    async with rig.driver():
        await eventually(rig.slices)
    killed = rig.sockets("killed")
    killed.endpoint.touch()
    killed.registration.touch()
    command = [sys.executable, "-m", "bayplan.dra_driver", "--cleanup", *rig.arguments()]
    assert await (await asyncio.create_subprocess_exec(*command)).wait() == 0
    assert not await rig.slices()
    assert not list(rig.folder.glob("k/**/*.sock"))
