"""Eviction and its limits, on a real API server, with the shipped rights."""

import json
import shutil
import time
from pathlib import Path

import pytest

from bayplan.common.kube.client import ApiError
from bayplan.common.kube.resources import PODS
from bayplan.hardware.catalog import Entry
from bayplan.hardware.inventory import load_inventory
from bayplan.node.eviction import backoff, evictor
from bayplan.node.eviction.evictor import Eviction
from bayplan.node.eviction.seen_healthy import SeenHealthy
from bayplan.node.ledger.records import DeviceKey
from testkit.evicting import PretendNode
from testkit.waiting import eventually, stays_async

STORED = Path(__file__).parent / "stored"


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(evictor, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(evictor, "RETRY_SECONDS", 0.2)
    monkeypatch.setattr(evictor, "BUDGET_SECONDS", 0)


@pytest.fixture
def node(api_server, tmp_path):
    return PretendNode(api_server, tmp_path, as_node=True)


def wish(*uids, after=0, **more):
    return [Eviction(uid, "its stick has gone", after, **more) for uid in uids]


async def test_a_pod_is_evicted_when_its_time_has_come_and_each_eviction_is_an_event(node):
    due, flapping = node.add_pod("due"), node.add_pod("flapping")
    async with node.evictor() as (evictions, _):
        evictions.want([*wish(due, after=0.2), *wish(flapping, after=3600)])
        await eventually(lambda: node.is_evicted("due"))
        said = [("Evicted", "Evicted pod due: its stick has gone")]
        await eventually(lambda: node.events("due") == node.events("owner") == said)
        assert not node.is_evicted("flapping")


async def test_a_long_trouble_does_not_use_up_the_patience_for_the_next(node):
    uid = node.add_pod("p")
    async with node.evictor() as (evictions, _):
        evictions.want(wish(uid, after=3600))
        await stays_async(lambda: not node.is_evicted("p"), during=1)
        changed = time.monotonic()
        evictions.want(wish(uid, after=1))
        await eventually(lambda: node.is_evicted("p"))
        assert time.monotonic() - changed >= 1


async def test_static_and_bare_pods_are_kept_and_reported(node):
    node.add_pod("static", annotations={"kubernetes.io/config.mirror": "on-the-node"})
    bare = node.add_pod("bare", controller=None)
    async with node.evictor() as (evictions, attention):
        evictions.want(wish("on-the-node", bare))
        await eventually(lambda: len(attention()) == 2)
        assert "static pod" in attention()["static"]
        assert "no controller" in attention()["bare"]
        await stays_async(lambda: not any(map(node.is_evicted, ("static", "bare"))), during=0.5)
        await eventually(lambda: node.reasons("bare") == ["EvictionBlocked"])
        evictions.want([])
        await eventually(lambda: not attention())


async def test_replacements_wait_ever_longer_also_after_a_restart(node, monkeypatch):
    siblings = node.add_pod("first"), node.add_pod("sibling")
    monkeypatch.setattr(backoff, "FIRST_SECONDS", 1000)
    async with node.evictor() as (evictions, _):
        evictions.want(wish(*siblings))
        await eventually(lambda: node.is_evicted("first") and node.is_evicted("sibling"))
    second = node.add_pod("second")
    async with node.evictor() as (evictions, attention):
        evictions.want(wish(second))
        await eventually(lambda: "waits 1000 s" in attention().get("second", ""))
        assert not node.is_evicted("second")
    monkeypatch.setattr(backoff, "FIRST_SECONDS", 0.1)
    async with node.evictor() as (evictions, attention):
        evictions.want(wish(second))
        await eventually(lambda: node.is_evicted("second"))
        monkeypatch.setattr(backoff, "FIRST_SECONDS", 1000)
        evictions.want(wish(node.add_pod("third")))
        await eventually(lambda: "waits 2000 s" in attention().get("third", ""))


@pytest.mark.parametrize("as_node", [True, False])
async def test_a_disruption_budget_is_honoured(api_server, tmp_path, as_node):
    node = PretendNode(api_server, tmp_path, as_node=as_node)
    uid = node.add_pod("guarded", labels={"app": "guarded"})
    path = f"/apis/policy/v1/namespaces/{node.name}/poddisruptionbudgets"
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"app": "guarded"}}}
    node.call("POST", path, {"metadata": {"name": "b"}, "spec": spec})

    def allow(number):
        counts = {"currentHealthy": 1 + number, "desiredHealthy": 1, "expectedPods": 2}
        status = counts | {"observedGeneration": 1, "disruptionsAllowed": number}
        node.call("PUT", f"{path}/b/status", node.call("GET", f"{path}/b") | {"status": status})

    allow(0)
    async with node.evictor() as (evictions, attention):
        evictions.want(wish(uid))
        await eventually(lambda: "PodDisruptionBudget" in attention().get("guarded", ""))
        assert not node.is_evicted("guarded")
        allow(1)
        await eventually(lambda: node.is_evicted("guarded") and not attention())
    # Only a real Eviction takes its place in the budget, so that no other node can use it too.
    assert node.call("GET", f"{path}/b")["status"]["disruptionsAllowed"] == (not as_node)


async def test_no_node_evicts_while_two_replacements_have_not_started(api_server, node, tmp_path):
    other = PretendNode(api_server, tmp_path / "other", as_node=True)
    resource = f"example.com/{node.name}"
    older = node.add_pod("older", controller="unrelated")
    third, fourth = other.add_pod("c"), other.add_pod("d")
    async with node.evictor() as (here, _), other.evictor() as (there, attention):
        here.want(wish(*(node.add_pod(name, controller=name) for name in "ab"), resource=resource))
        await eventually(lambda: node.is_evicted("a") and node.is_evicted("b"))
        here.working([(resource, older)])
        unrelated = wish(other.add_pod("e", controller="e"), resource=f"{resource}-2")
        there.want([*wish(third, fourth, resource=resource), *unrelated])
        await eventually(lambda: "have not started" in attention().get("c", ""))
        await eventually(lambda: other.is_evicted("e"))
        await stays_async(lambda: not other.is_evicted("c"), during=0.5)
        here.working([(resource, replacement := node.add_pod("a-2", controller="a"))])
        await eventually(lambda: other.is_evicted("c") or other.is_evicted("d"))
        async with node.evictor() as (restarted, _):
            restarted.working([(resource, replacement)])
            await stays_async(lambda: not all(map(other.is_evicted, "cd")), during=1)


async def test_what_the_release_stored_still_limits_evictions(node):
    shutil.copytree(STORED / "evictions", node.state_dir / "evictions")
    path = "/api/v1/namespaces/bayplan-system/configmaps/bayplan-device-plugin-evictions"
    data = json.loads((STORED / "evictions-configmap-data.json").read_text())
    node.call("PUT", path, node.call("GET", path) | {"data": data})
    async with node.evictor() as (evictions, attention):
        evictions.want(wish(node.add_pod("p"), resource="example.com/stick"))
        await eventually(lambda: "apps/first and apps/second were" in attention().get("p", ""))

    pauses = backoff.Backoff(node.state_dir / "evictions/device-plugin.json")
    await pauses.load()
    assert [pauses.pause("a-controller", uid)[0] for uid in ("second", "third")] == [0, 20]

    healthy = SeenHealthy(node.state_dir / "evictions/device-plugin-healthy.json")
    await healthy.load()
    [resource] = load_inventory(STORED / "evictions-inventory.yaml").resources
    held = [DeviceKey(resource.name, id_) for id_ in ("by-id/A", "by-id/B")]
    healthy.note(dict.fromkeys(held), {resource.name: Entry(resource, ())})
    assert list(map(healthy.since_last_edit, held)) == [True, False]


async def test_before_1_36_the_right_is_confined_to_the_nodes_own_pods(api_server, tmp_path):
    node, other = (PretendNode(api_server, tmp_path) for _ in range(2))
    other.add_pod("theirs")
    node.add_pod("ours")
    node.add_pod("bare", controller=None)
    node.add_pod("unbound", bound=False)
    async with node.client() as client:

        async def refusal(method, where, name, subresource="", body=None, **query):
            path = PODS.path(name, namespace=where.name, subresource=subresource)
            try:
                await client.request(method, path, body=body, query=query)
            except ApiError as error:
                return str(error)
            return ""

        # A new policy takes a moment to come into force.
        await eventually(lambda: refusal("DELETE", other, "theirs", dryRun="All"))
        assert "only delete the pods of the node" in await refusal("DELETE", other, "theirs")
        assert "only delete the pods of the node" in await refusal("DELETE", node, "unbound")
        assert "no controller" in await refusal("DELETE", node, "bare")
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "theirs"}}
        assert "dry run" in await refusal("POST", other, "theirs", "eviction", body)
        assert not await refusal("POST", other, "theirs", "eviction", body, dryRun="All")
        assert not other.is_evicted("theirs")
        assert not await refusal("DELETE", node, "ours")
