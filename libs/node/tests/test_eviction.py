"""Eviction and its limits, on a real API server, with the shipped rights."""

import time

import pytest

from bayplan.common.kube.client import ApiError
from bayplan.common.kube.resources import PODS
from bayplan.node.eviction import backoff, cluster_limit, evictor
from bayplan.node.eviction.evictor import Eviction
from testkit.evicting import PretendNode
from testkit.waiting import eventually, stays_async


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(evictor, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(evictor, "RETRY_SECONDS", 0.2)
    monkeypatch.setattr(evictor, "BUDGET_SECONDS", 0)


@pytest.fixture
def node(api_server, tmp_path):
    node = PretendNode(api_server, tmp_path)
    node.grant_eviction()
    return node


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


async def test_a_disruption_budget_is_honoured(node):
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


async def test_no_node_evicts_while_two_replacements_have_not_started(
    api_server, node, tmp_path, monkeypatch
):
    other, resource = PretendNode(api_server, tmp_path / "other"), f"example.com/{node.name}"
    monkeypatch.setattr(cluster_limit, "CONTROLLER_SECONDS", 1.5)
    async with node.evictor() as (here, _), other.evictor() as (there, attention):
        here.want(wish(*(node.add_pod(name, controller=name) for name in "ab"), resource=resource))
        for name in "ab":
            await eventually(lambda name=name: node.is_evicted(name))
            node.add_pod(f"{name}-2", controller=name, bound=False, started=None)
            node.remove_pod(name)
        third, unrelated = other.add_pod("c"), other.add_pod("d", controller="d")
        there.want([*wish(third, resource=resource), *wish(unrelated, resource=f"{resource}-2")])
        await eventually(lambda: "have not started" in attention().get("c", ""))
        await eventually(lambda: other.is_evicted("d"))
        await stays_async(lambda: not other.is_evicted("c"), during=2.5)
        node.start_container("a-2", 0)
        await eventually(lambda: other.is_evicted("c"))


async def test_the_right_is_confined_to_the_nodes_own_replaceable_pods(api_server, node, tmp_path):
    other = PretendNode(api_server, tmp_path)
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


async def test_without_the_right_the_report_says_what_to_install(api_server, node):
    node.call("DELETE", "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/bayplan-eviction")
    account = "--as=system:serviceaccount:bayplan-system:bayplan-device-plugin"
    await eventually(
        lambda: "[delete]" not in api_server.kubectl("auth", "can-i", "--list", account)
    )
    async with node.evictor() as (evictions, attention):
        evictions.want(wish(node.add_pod("p")))
        await eventually(lambda: "install its eviction component" in attention().get("p", ""))
