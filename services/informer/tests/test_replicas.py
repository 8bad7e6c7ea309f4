import signal
from collections import Counter
from contextlib import AsyncExitStack, suppress

import pytest
from prometheus_client import REGISTRY
from redis import RedisError

from bayplan.api.informer.v1 import informer_pb2 as api
from bayplan.api.report.v1.devices_pb2 import DevicesReport
from bayplan.api.report.v1.holdings_pb2 import HoldingsReport
from bayplan.common.kube.client import Json
from bayplan.common.kube.resources import NODES, PODS
from bayplan.common.reports.view import FRESH, NOT_DEPLOYED, STALE
from bayplan.hardware.topology_report import machine_message
from bayplan.informer.redis_client import connect_redis
from bayplan.informer.report_store import store_report
from bayplan.informer.server.membership import LEASES, MEMBER_LABEL, owner_of
from bayplan.informer.store import state_key
from testkit import redis_setups
from testkit.informer import NAMESPACE, add_node, add_pod, report
from testkit.machines import uniform_machine
from testkit.processes import redis_server
from testkit.waiting import eventually

NAMES = [f"node-{number}" for number in range(8)]
OF_A, OF_B = ([name for name in NAMES if owner_of(name, "ab") == each] for each in "ab")


@pytest.fixture
async def nodes(informers, kube):
    for name in NAMES:
        await add_node(kube, name)
        await add_pod(kube, name, f"on-{name}")


def replica(name, redis_url, *more):
    return (
        f"--replica-name={name}",
        f"--advertise-address={name}",
        f"--redis-url={redis_url}",
        *more,
    )


def freshness(state):
    return {each.freshness for each in state.reports}


async def shared_out(caller, members):
    """Waits until the caller has every node, synced, from the replica that should keep it."""

    async def check():
        states = await caller.list()
        assert {name: s.has_synced and s.replica for name, s in states.items()} == {
            name: owner_of(name, members) for name in states
        }
        return states

    return await eventually(check, within=60)


def test_a_new_replica_takes_its_fair_share_and_nothing_else_moves():
    names = [f"node-{number}" for number in range(4000)]
    before, after = (
        {name: owner_of(name, members) for name in names} for members in ("abc", "abcd")
    )
    assert {after[name] for name in names if after[name] != before[name]} == {"d"}
    assert all(900 < count < 1100 for count in Counter(after.values()).values())


def test_every_version_shares_out_the_nodes_alike():
    assert "".join(owner_of(name, "abc") for name in NAMES) == "cabaabab"


@pytest.mark.parametrize("arrangement", ["standalone", "sentinel", "cluster"])
async def test_any_replica_answers_for_any_node(informers, kube, nodes, arrangement):
    with getattr(redis_setups, arrangement)() as setup:
        async with (
            informers.in_process(*replica("a", setup.url)) as a,
            informers.in_process(*replica("b", setup.url)) as b,
            a.following() as subscriber,
        ):

            async def changes_cross_over(step):
                async def reported():
                    body = DevicesReport(unmatched={"step": str(step)})
                    with suppress(RedisError):  # Until the failover is over.
                        async with connect_redis(setup.url) as redis:
                            for name in NAMES:
                                await store_report(redis, report(name, step, devices=body))
                        return True
                    return False

                await eventually(reported, within=60)
                for name in NAMES:
                    await add_pod(kube, name, f"{step}-{name}")
                await eventually(
                    lambda: all(
                        f"{step}-{name}" in subscriber.pods(name)
                        and state.reports[0].report.devices.unmatched["step"] == str(step)
                        for name, state in subscriber.nodes.items()
                    ),
                    within=60,
                )
                for caller in (a, b):
                    assert (await shared_out(caller, "ab")).keys() == set(NAMES)

            await shared_out(b, "ab")
            await changes_cross_over(1)
            if arrangement == "sentinel":
                setup.servers[0].kill()
                await changes_cross_over(2)
                assert redis_setups.command(setup.servers[1], "INFO")["role"] == "master"
            if arrangement == "cluster":
                assert all(redis_setups.command(shard, "DBSIZE") for shard in setup.servers)


async def test_a_replica_that_leaves_hands_over_at_once(informers, kube, nodes, redis_url):
    forever = "--lease-duration=1h"
    async with (
        informers.in_process(*replica("a", redis_url, forever)) as a,
        a.following() as subscriber,
    ):
        async with informers.in_process(*replica("b", redis_url, forever)):
            await shared_out(a, "ab")
        await shared_out(a, "a")
        assert await kube.find(LEASES, "b", Json, namespace=NAMESPACE) is None
    updates = [event.node for event in subscriber.events if event.type == api.EVENT_TYPE_UPDATED]
    assert all(len(state.pods) == 1 for state in updates), "no pod may blink out in a move"
    for name in NAMES:
        revisions = [(s.revision.epoch, s.revision.counter) for s in updates if s.name == name]
        assert revisions == sorted(revisions)


async def test_what_kubelet_and_the_reports_gave_does_not_blink_out_in_a_move(
    informers, kube, kubelet, redis_url, redis, monkeypatch
):
    monkeypatch.setattr("bayplan.informer.plugins.kubelet.FIRST_POLL_SECONDS", 60)
    kubelet.delay, patient = 0.2, "--kubelet-sync-timeout=1m"
    await add_node(kube, name := OF_B[0], kubelet=kubelet)
    await add_pod(kube, name, "web")
    holdings = HoldingsReport(machine=machine_message(uniform_machine()))
    await store_report(redis, report(name, holdings=holdings))
    async with (
        informers.in_process(*replica("a", redis_url, patient)) as a,
        a.following() as subscriber,
        informers.in_process(*replica("b", redis_url, patient)),
    ):
        await eventually(lambda: subscriber.nodes[name].replica == "b")
    for state in (event.node for event in subscriber.events if event.node.name):
        assert state.pods[0].cgroup_dir
        assert "cpu-manager-policy" in state.topology_json


async def test_no_deletion_is_missed_when_a_replica_freezes_wakes_and_dies(
    informers, kube, nodes, redis_url, redis
):
    first, second, *_ = OF_B
    async with (
        informers.in_process(*replica("a", redis_url)) as a,
        informers.as_process(*replica("b", redis_url, "--lease-duration=2s")) as b,
        a.following() as subscriber,
    ):
        await shared_out(a, "ab")
        b.process.send_signal(signal.SIGSTOP)
        await kube.delete(PODS, f"on-{first}", namespace="default")
        await shared_out(a, "a")
        await eventually(lambda: not subscriber.pods(first))
        seen = len(subscriber.events)

        b.process.send_signal(signal.SIGCONT)
        await shared_out(a, "ab")
        assert not any(e.node.pods for e in subscriber.events[seen:] if e.node.name == first)

        b.process.kill()
        await kube.delete(PODS, f"on-{second}", namespace="default")
        await kube.delete(NODES, first)
        await eventually(lambda: first not in subscriber.nodes and not subscriber.pods(second))
        await shared_out(a, "a")


async def test_a_late_replicas_nodes_are_read_before_they_are_taken_over(
    informers, kube, kubelet, redis_url, redis, monkeypatch
):
    """b is only a Lease, which this test renews and deletes."""
    monkeypatch.setattr("bayplan.informer.server.membership.EVICT_AFTER", 1000)
    await add_node(kube, name := OF_B[0], kubelet=kubelet)
    await add_pod(kube, name, "web")
    metadata = {"name": "b", "namespace": NAMESPACE, "labels": {MEMBER_LABEL: "v1"}}
    spec = {"holderIdentity": "b", "leaseDurationSeconds": 5}
    await kube.create(LEASES, {"metadata": metadata, "spec": spec})

    async def standing_by(count):
        await eventually(lambda: gauge("standby_nodes") == count and not gauge("unsynced_nodes"))

    async with informers.in_process(*replica("a", redis_url, "--lease-duration=5s")) as a:
        await standing_by(1)
        await kube.patch(LEASES, "b", {"spec": {"leaseTransitions": 1}}, namespace=NAMESPACE)
        await standing_by(0)
        await standing_by(1)
        state = await a.get(name)
        assert (state.replica, state.has_synced) == ("b", False)
        assert not await redis.exists(state_key(name))

        starts = kubelet.requests["/configz"]
        await kube.delete(LEASES, "b", namespace=NAMESPACE)
        state = await a.until(name)
        assert (state.replica, state.pods[0].name) == ("a", "web")
        assert kubelet.requests["/configz"] == starts > 0, "it was not started again"
        await eventually(lambda: redis.exists(state_key(name)))


def gauge(name):
    return REGISTRY.get_sample_value(f"bayplan_informer_{name}")


async def test_an_earlier_owner_cannot_overwrite_a_later_one(informers, kube, redis_url, redis):
    await add_node(kube, "n")
    async with informers.in_process(*replica("a", redis_url)) as a:
        await eventually(lambda: redis.exists(state_key("n")))
        later = {b"epoch": b"%d" % (1 << 52), b"counter": b"1", b"state": b"newer"}
        await redis.hset(state_key("n"), mapping=later)
        refused = fenced_writes()
        await add_pod(kube, "n", "web")
        await eventually(lambda: fenced_writes() > refused)
        assert await redis.hgetall(state_key("n")) == later

        await redis.delete(state_key("n"))

        async def is_written_again():
            return b"web" in (await redis.hget(state_key("n"), "state") or b"")

        await eventually(is_written_again)
        await a.until("n", lambda state: state.pods)


def fenced_writes():
    return REGISTRY.get_sample_value("bayplan_informer_fenced_writes_total")


async def test_without_redis_a_replica_says_what_it_cannot_know_and_redis_refills(
    informers, kube, nodes
):
    async with AsyncExitStack() as stack:
        server = stack.enter_context(redis_server())
        a = await stack.enter_async_context(informers.in_process(*replica("a", server.url)))
        await stack.enter_async_context(informers.in_process(*replica("b", server.url)))
        async with connect_redis(server.url) as redis:
            await store_report(redis, report(OF_B[0], devices=DevicesReport()))
        await shared_out(a, "ab")
        await a.until(OF_B[0], lambda state: FRESH in freshness(state))
        server.kill()
        await add_pod(kube, OF_A[0], "meanwhile")
        await a.until(OF_A[0], lambda state: len(state.pods) == 2)
        theirs = await a.get(OF_B[0])
        assert (theirs.has_synced, theirs.replica, len(theirs.pods)) == (False, "b", 1)
        assert freshness(theirs) == {STALE, NOT_DEPLOYED}
        newcomer = next(name for n in range(99) if owner_of(name := f"new-{n}", "ab") == "b")
        await add_node(kube, newcomer)

        async def is_listed():
            return (await a.list()).get(newcomer)

        assert freshness(await eventually(is_listed)) == {STALE}

        stack.enter_context(redis_server(port=server.port))
        await shared_out(a, "ab")


async def test_what_is_damaged_or_foreign_in_redis_is_not_served(informers, kube, redis_url, redis):
    await add_node(kube, name := OF_B[0])
    lease = {"metadata": {"name": "b", "namespace": NAMESPACE, "labels": {MEMBER_LABEL: "v1"}}}
    await kube.create(
        LEASES, lease | {"spec": {"holderIdentity": "b", "leaseDurationSeconds": 999}}
    )
    async with informers.in_process(*replica("a", redis_url)) as a:
        uid = (await a.get(name)).uid

        async def served(content, seconds_left=120):
            await redis.delete(state_key(name))
            await redis.hset(state_key(name), "state", content)
            await redis.expire(state_key(name), seconds_left)
            return await a.get(name)

        def state(**fields):
            fields = {"name": name, "uid": uid, "has_synced": True, "pods": [{}]} | fields
            return api.NodeState(**fields).SerializeToString()

        for content in (b"\xff\xff", state(name="another"), state(uid="an earlier node")):
            assert not (await served(content)).pods
        assert not (await served(state(), seconds_left=60)).has_synced, "its owner has gone quiet"
        from_a_later_version = b"\xfa\x3f\x03new"
        answer = await served(state() + from_a_later_version)
        assert answer.has_synced
        assert from_a_later_version in answer.SerializeToString()
