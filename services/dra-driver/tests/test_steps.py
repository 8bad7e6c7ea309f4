import json

import pytest

from bayplan.common.kube.client import Json
from bayplan.common.kube.resources import Resource
from bayplan.dra_driver.state.records import Additions
from bayplan.dra_driver.steps.step import Step
from testkit.dra import API, SERIAL, serial, uid_of
from testkit.waiting import eventually

MOUNT = {"hostPath": "/run/tuning", "containerPath": "/tuning"}
RBAC = "rbac.authorization.k8s.io"


class Tuning(Step):
    """Changes a setting for each entry, and puts the old value back."""

    name = "tuning"

    def __init__(self, rig):
        self.rig, self.host, self.failing, self.lacking = rig, {}, set(), ""

    def applies(self, resource):
        return True

    def obstacle(self, resource, device):
        return self.lacking

    async def plan(self, target):
        return {"was": self.host.get(target.grant.device, "factory")}

    async def apply(self, target, saved):
        assert any(b'"was":"factory"' in f.read_bytes() for f in self.rig.records.glob("*.json"))
        self.host[target.grant.device] = target.claim.name
        if "apply" in self.failing:
            raise OSError("the knob is stuck")
        status = {"networkData": {"interfaceName": "net1"}}
        return Additions(env={"TUNED": target.claim.name}, edits={"mounts": [MOUNT]}, status=status)

    async def undo(self, grant, saved, offer):
        if "undo" in self.failing:
            raise OSError("the knob is stuck")
        self.host[grant.device] = saved["was"]


@pytest.fixture
def step(rig, monkeypatch):
    tuning = Tuning(rig)
    monkeypatch.setattr("bayplan.dra_driver.service.SourceHooks", lambda *_: tuning)
    return tuning


async def test_each_share_has_its_own_set_up_and_undo_through_restarts(rig, step):
    rig.offer(SERIAL | {"replicas": 2})
    one, two = serial(0), f"{serial(0)}-r1"
    a, b = await rig.claim(one, name="a"), await rig.claim(two, name="b")
    async with rig.driver() as driver:
        replies = [await driver.prepare(claim) for claim in (a, b)]
    assert [rig.container(reply)[0]["TUNED"] for reply in replies] == ["a", "b"]
    [device] = json.loads(rig.spec_path(a).read_text())["devices"]
    assert MOUNT in device["containerEdits"]["mounts"]
    async with rig.driver() as driver:
        await driver.prepare(a)
        await driver.unprepare(a)
    assert step.host == {one: "factory", two: "b"}


async def test_a_step_that_fails_half_way_is_undone_even_after_a_restart(rig, step):
    step.failing = {"apply", "undo"}
    async with rig.driver() as driver:
        assert "the knob is stuck" in await driver.refusal(await rig.claim(serial(0)))
        await rig.until_published(serial(1))
    step.failing = set()
    async with rig.driver(reclaim_after=0.2):
        await rig.until_published(serial(0), serial(1))
    assert step.host == {serial(0): "factory"}


async def test_a_device_that_cannot_be_set_up_is_not_offered(rig, step):
    step.lacking = "install the tuning component"
    async with rig.driver() as driver:
        assert step.lacking in await driver.refusal(await rig.claim(serial(0)))
        await eventually(rig.published)
        await rig.until_published()


async def test_status_reaches_the_claim_while_it_is_prepared(rig, step):
    named = {"metadata": {"name": "status", "namespace": rig.name}}
    verbs = ["patch", "associated-node:patch"]
    resources = ["resourceclaims/status", "resourceclaims/driver"]
    rules = [{"apiGroups": ["resource.k8s.io"], "resources": resources, "verbs": verbs}]
    await rig.kube.create(Resource(RBAC, "v1", "roles"), named | {"rules": rules})
    binding = {
        "roleRef": {"apiGroup": RBAC, "kind": "Role", "name": "status"},
        "subjects": [{"kind": "Group", "name": "system:serviceaccounts"}],
    }
    await rig.kube.create(Resource(RBAC, "v1", "rolebindings"), named | binding)
    claim = await rig.claim(serial(0), name="a")

    async def shows(*names):
        found = await rig.kube.get(API.claims, "a", Json, namespace=rig.name)
        assert uid_of(found) == uid_of(claim)
        devices = found["status"].get("devices", ())
        return [each["networkData"]["interfaceName"] for each in devices] == list(names)

    async with rig.driver() as driver:
        await driver.prepare(claim)
        await eventually(lambda: shows("net1"))
        await driver.unprepare(claim)
        await eventually(shows)
