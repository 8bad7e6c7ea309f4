"""An answer never misses what kubelet checkpointed, and kubelet is never asked too often."""

import asyncio
import shutil
import time

import grpc
import pytest

from bayplan.common.reports.view import FRESH, STALE
from bayplan.wire import podresources_v1_pb2 as v1
from testkit.fake_pod_resources import devices, listed_pod
from testkit.holdings import LIST
from testkit.waiting import eventually

FOR_EVER = {"max_age": 3600, "poll_interval": 3600}


async def names(client):
    return [pod.name for pod in (await client.List(LIST)).pod_resources]


def get(name):
    return v1.GetPodResourcesRequest(pod_namespace="default", pod_name=name)


async def test_kubelet_is_asked_once_while_its_files_are_unchanged(node):
    node.kubelet.allocate(listed_pod("a"))
    node.kubelet.settle()
    client = await node.start_podresources(**FOR_EVER)
    for _ in range(20):
        assert await names(client) == ["a"]
        assert (await client.Get(get("a"))).pod_resources.name == "a"
    assert node.kubelet.calls == {"List": 1, "GetAllocatableResources": 1, "Get": 1}


async def test_a_checkpointed_device_ends_the_cached_answer(node):
    node.kubelet.settle()
    client = await node.start_podresources(**FOR_EVER)
    for name in "abc":
        node.kubelet.allocate(listed_pod(name))
        assert name in await names(client)


async def test_a_pods_cgroup_ends_it_too_also_in_place_of_another(node):
    folder = node.kubelet.make_cgroup()
    client = await node.start_podresources(**FOR_EVER)
    for name in "abc":
        node.kubelet.pods.append(listed_pod(name))
        shutil.rmtree(folder)
        folder = node.kubelet.make_cgroup()
        assert name in await names(client)


async def test_nothing_is_cached_while_a_pods_claims_may_be_being_prepared(node):
    client = await node.start_podresources(**FOR_EVER)
    folder = node.kubelet.make_cgroup(sandbox=False)
    for name in "abc":
        node.kubelet.pods.append(listed_pod(name))
        assert name in await names(client)
    (folder / ("0" * 64)).mkdir()
    await names(client)
    before = node.kubelet.calls["List"]
    await names(client)
    assert node.kubelet.calls["List"] == before


async def test_a_call_begun_before_the_allocation_is_not_joined(node):
    client = await node.start_podresources(**FOR_EVER)
    node.kubelet.may_reply.clear()
    before = node.kubelet.calls["List"]
    node.kubelet.allocate(listed_pod("a"))
    early = asyncio.create_task(names(client))
    await eventually(lambda: node.kubelet.calls["List"] > before)

    node.kubelet.allocate(listed_pod("b"))
    late = asyncio.create_task(names(client))
    await client.GetAllocatableResources(v1.AllocatableResourcesRequest())  # Sent after `late`.
    node.kubelet.may_reply.set()
    assert await late == ["a", "b"]
    assert "a" in await early


async def test_a_change_that_touches_no_file_is_seen_when_the_answer_is_old(node):
    node.kubelet.allocate(listed_pod("forced"))
    node.kubelet.settle()
    client = await node.start_podresources(max_age=0.05, poll_interval=3600)
    node.kubelet.pods.clear()

    async def gone():
        return await names(client) == []

    await eventually(gone)


async def test_nothing_is_cached_when_only_the_socket_is_mounted(node):
    shutil.rmtree(node.kubelet.cgroup_root)
    node.kubelet.settle()
    client = await node.start_podresources(**FOR_EVER)
    node.kubelet.pods.append(listed_pod("unseen"))
    assert await names(client) == ["unseen"]


async def test_get_asks_again_before_it_says_not_found(node):
    node.kubelet.settle()
    client = await node.start_podresources(**FOR_EVER)
    node.kubelet.pods.append(listed_pod("new"))
    assert (await client.Get(get("new"))).pod_resources.name == "new"


async def test_many_clients_use_at_most_half_of_kubelets_rate_limit(node):
    began = time.monotonic()
    client = await node.start_podresources(max_age=0)

    async def ask(call, request):
        while len(node.kubelet.call_times) < 60:
            await call(request)

    totals = v1.AllocatableResourcesRequest()
    calls = [(client.List, LIST), (client.GetAllocatableResources, totals)] * 10
    await asyncio.gather(*(ask(*call) for call in calls))
    for made, at in enumerate(node.kubelet.call_times, start=1):
        assert made <= 5 + 45 * (at - began)


async def test_callers_that_come_together_share_calls(node):
    client = await node.start_podresources(max_age=0)
    await asyncio.gather(*(client.List(LIST) for _ in range(300)))
    assert node.kubelet.calls["List"] < 150


async def test_kubelets_rate_limit_is_not_passed_on(node):
    client = await node.start_podresources(**FOR_EVER)
    node.kubelet.refusals = 8
    node.kubelet.allocate(listed_pod("a"))
    assert await names(client) == ["a"]


async def test_while_kubelet_is_away_calls_fail_and_the_report_says_so(node):
    node.kubelet.allocate(listed_pod("a", devices("vendor.com/gpu", "gpu0")))
    client = await node.start_podresources(max_age=3600, poll_interval=0.05)
    await node.stop("kubelet")
    with pytest.raises(grpc.aio.AioRpcError) as refusal:
        await names(client)
    assert refusal.value.code() is grpc.StatusCode.UNAVAILABLE

    async def kubelet_is(freshness):
        holdings = await node.holdings()
        assert [pod.pod.name for pod in holdings.pods] == ["a"]
        return holdings.sources["kubelet"] == freshness

    await eventually(lambda: kubelet_is(STALE))
    assert not node.readiness.ready
    await node.start("kubelet", node.kubelet.serving())
    assert await names(client) == ["a"]
    await eventually(lambda: kubelet_is(FRESH))
    assert node.readiness.ready
