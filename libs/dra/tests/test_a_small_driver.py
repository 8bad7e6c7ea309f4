"""The least that a driver must write, against a real API server. The test plays kubelet."""

import json
from types import SimpleNamespace

import pytest

from bayplan.common.aio.latest import Latest
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.kube.client import Json, KubeClient
from bayplan.common.kube.credentials import load_credentials
from bayplan.common.readiness import Readiness
from bayplan.common.rpc.channel import unix_channel
from bayplan.dra.api import best_of
from bayplan.dra.claims import RefusedError
from bayplan.dra.driver import (
    Capacity,
    CounterUse,
    DeviceClass,
    Features,
    PreparedDevice,
    SliceDevice,
)
from bayplan.dra.helper import Helper
from bayplan.dra.problems import Problems
from bayplan.dra.publish.publisher import SlicePublisher
from bayplan.dra.publish.slices import slice_contents
from testkit.dra import API, DRIVER, Instance, Rig
from testkit.waiting import eventually


class Lamps:
    def __init__(self, helper):
        self.helper, self.changed, self.health = helper, Latest(["red"]), Latest({})

    def devices(self, features):
        return [SliceDevice(name=name, attributes={"on": True}) for name in self.changed.value]

    def classes(self):
        return [DeviceClass(self.helper.pool, (f'device.driver == "{DRIVER}"',))]

    async def prepare(self, claims):
        found = await self.helper.claims.allocated(claims)
        return {
            uid: claim
            if isinstance(claim, RefusedError)
            else [
                PreparedDevice(request=d.request, pool=d.pool, name=d.device, cdi_names=())
                for d in claim.allocated_devices(DRIVER)
            ]
            for uid, claim in found.items()
        }

    async def unprepare(self, claims):
        return {claim.uid: None for claim in claims}


async def test_it_is_published_and_answers_kubelet(api_server, kube, short_tmp):
    rig = await Rig(api_server, kube, short_tmp).set_up()
    helper = Helper(kube, name=DRIVER, node_name=rig.name, kubelet_dir=short_tmp / "k")
    lamps, readiness = Lamps(helper), Readiness()
    async with (
        helper.serving(lamps, readiness, leading=Latest(True)),
        unix_channel(rig.sockets().endpoint) as channel,
    ):
        await rig.until_published("red")
        lamps.changed.set(["red", "green"])
        await rig.until_published("red", "green")
        await eventually(lambda: kube.find(API.classes, rig.name, Json))
        assert readiness.outstanding.value == {"kubelet to register the driver"}

        kubelet = Instance(rig.sockets(), channel)
        [device] = (await kubelet.prepare(claim := await rig.claim("green"))).devices
        assert (device.device_name, device.request_names) == ("green", ["r0"])
        await rig.delete(claim)
        assert "does not exist" in await kubelet.refusal(claim)
        await kubelet.unprepare(claim)
    await helper.clean_up()
    assert not await rig.slices()


def contents(*devices, **features):
    return slice_contents(devices, driver=DRIVER, version="v1", features=Features(**features))


def test_a_device_is_left_out_where_the_cluster_would_misread_it():
    tainted = SliceDevice(name="a", taints=("broken",))
    shared = SliceDevice(name="b", shareable=True)
    assert contents(tainted, shared) == []
    [both] = contents(tainted, shared, taints=True, consumable_capacity=True)
    assert both["devices"] == [
        {"name": "a", "taints": [{"key": f"{DRIVER}/broken", "effect": "NoSchedule"}]},
        {"name": "b", "allowMultipleAllocations": True},
    ]


def test_counters_that_a_device_draws_on_together_share_a_set():
    def drawing(*counters):
        uses = tuple(CounterUse(name, 4, 1) for name in counters)
        return SliceDevice(name="".join(counters), consumes=uses)

    entries, sets = contents(drawing("a"), drawing(*"abc"), drawing("d"), shared_counters=True)
    assert {s["name"]: "".join(s["counters"]) for s in sets["sharedCounters"]} == {
        "a": "abc",
        "d": "d",
    }
    assert [len(each["consumesCounters"]) for each in entries["devices"]] == [1, 1, 1]


@pytest.mark.parametrize(
    ("version", "usable"),
    [
        ("v1.34.9", (False, False)),
        ("v1.35.6", (True, False)),
        ("v1.36.3+k3s1", (True, False)),
        ("v1.36.4-eks-1", (True, True)),
    ],
)
async def test_a_feature_is_used_only_where_the_scheduler_gets_it_right(
    api_server, version, usable
):
    class OfThatVersion(KubeClient):
        async def request(self, method, path, **options):
            if path == "/version":
                return json.dumps({"gitVersion": version}).encode()
            return await super().request(method, path, **options)

    features = Latest(None)
    driver = SimpleNamespace(changed=Latest(0), devices=lambda _: [], classes=lambda: ["one"])
    async with (
        OfThatVersion(load_credentials(api_server.kubeconfig)) as kube,
        Supervisor() as tasks,
    ):
        publisher = SlicePublisher(kube, API, Problems(), name=DRIVER, pool="versions")
        tasks.start("publisher", lambda: publisher.run(driver, features))
        found = await eventually(lambda: features.value)
    assert (found.consumable_capacity, found.shared_counters) == usable


@pytest.mark.parametrize(
    ("value", "text"),
    [(0, "0"), (12, "12"), (1024, "1024"), (2000, "2k"), (10**6, "1M"), (3 << 30, "3Gi")],
)
def test_quantities_are_written_as_the_server_stores_them(value, text):
    [only] = contents(SliceDevice(name="a", capacity={"size": Capacity(value)}))
    assert only["devices"][0]["capacity"] == {"size": {"value": text}}


def test_the_best_served_version_is_chosen():
    assert best_of(["v1alpha3", "v1beta1", "v1beta2"]).version == "v1beta2"
    assert not best_of(["v1alpha3"]).has_drivers
    assert best_of([]) is None
