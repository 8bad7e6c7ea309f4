"""What replicas of other versions leave in Redis. Every later version must read these samples.

Keys and fields are spelt out here, since they are part of the format.
"""

import json
import random
from pathlib import Path

import msgspec
from google.protobuf import text_format

from bayplan.api.informer.v1.informer_pb2 import NodeState
from bayplan.informer.server.membership import LEASES
from bayplan.informer.store import history_key
from bayplan.informer.usage.history import Usage, decode_history
from bayplan.informer.usage.status import CollectPolicy, metric_status
from testkit.informer import NAMESPACE, add_node
from testkit.waiting import eventually

STORED = Path(__file__).with_name("stored")
STATE, HISTORY = ((STORED / name).read_bytes() for name in ("state-v1.bin", "history-v1.msgpack"))
POD_UID = "6f1d2c3e-0000-4000-8000-000000000001"


def test_a_state_keeps_its_meaning():
    expected = text_format.Parse((STORED / "state-v1.txtpb").read_text(), NodeState())
    assert NodeState.FromString(STATE) == expected


def test_a_history_keeps_its_meaning():
    history = decode_history(HISTORY)
    assert history_key("n") == "bayplan:v1:history:{n}"
    assert [each.node for each in history.samples] == [Usage(1500 + n, 4 << 30) for n in range(3)]
    assert [each.pods for each in history.samples] == [None, *[{POD_UID: Usage(400, 1 << 30)}] * 2]
    assert history.models[POD_UID].peak == Usage(487, 1207345061)


def test_a_history_may_gain_fields_but_another_version_is_not_guessed_at():
    later = msgspec.msgpack.decode(HISTORY) | {"gpus": []}
    later["samples"][0].append("more")
    assert decode_history(msgspec.msgpack.encode(later)) == decode_history(HISTORY)
    assert decode_history(msgspec.msgpack.encode(later | {"version": 2})) is None


def test_a_damaged_history_is_dropped_or_still_usable():
    rng, usable = random.Random(3), 0
    assert decode_history(b"\x81\xa1x" + b"\x91" * 100_000) is None
    for _ in range(3000):
        damaged = bytearray(HISTORY)
        for _ in range(rng.randint(1, 3)):
            damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        if history := decode_history(bytes(damaged)):
            sample = decode_history(HISTORY).samples[-1]
            sample.time += 60
            history.record(sample, [POD_UID], keep=1800, keep_pods=300)
            assert metric_status(history, CollectPolicy.from_spec({}), [])["updateTime"]
            assert all(model.peak.millicores >= 0 for model in history.models.values())
            usable += 1
    assert 0 < usable < 3000


async def test_a_replica_serves_and_then_takes_over_the_node_of_an_earlier_version(
    informers, kube, redis_url, redis
):
    key, later_key = "bayplan:v1:state:{node-1}", "bayplan:v2:state:{node-1}"
    uid = (await add_node(kube, "node-1"))["metadata"]["uid"]
    await kube.create(LEASES, json.loads((STORED / "lease-v1.json").read_text()))
    theirs = STATE + NodeState(uid=uid).SerializeToString()
    await redis.set(later_key, "a later version's")
    async with (
        informers.in_process("--replica-name=c", f"--redis-url={redis_url}") as informer,
        informer.following() as subscriber,
    ):
        await redis.hset(key, mapping={"epoch": 1024, "counter": 7, "state": theirs})
        await redis.expire(key, 120)
        for channel in (later_key, key):
            await redis.publish(channel, "")
        await eventually(lambda: subscriber.nodes["node-1"] == NodeState.FromString(theirs))

        await kube.delete(LEASES, "b", namespace=NAMESPACE)

        async def is_ours_in_the_same_form():
            stored = await redis.hgetall(key)
            state = NodeState.FromString(stored.pop(b"state"))
            revision = {b"epoch": state.revision.epoch, b"counter": state.revision.counter}
            assert {name: int(value) for name, value in stored.items()} == revision
            return state.replica == informer.address and state.revision.epoch > 1024

        await eventually(is_ours_in_the_same_form)
    assert await redis.get(later_key) == b"a later version's"
