"""How the tasks of many nodes are woken: by signals, and by timers."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest

from bayplan.informer import pace
from bayplan.informer.signals import Signals


def test_a_broadcast_calls_each_listener_once_however_many_nodes_wait():
    async def run():
        signals, told = Signals(), []
        signals.listen("topic", told.append)
        waiters = [signals.changes(["topic"], f"node-{number}") for number in range(50)]
        for waiter in waiters:
            await anext(waiter)
        signals.broadcast("topic")
        await asyncio.wait_for(asyncio.gather(*map(anext, waiters)), 30)
        return told

    assert asyncio.run(run()) == [""]


@pytest.mark.parametrize(("lag", "pauses"), [(0, 1), (1, 7)])
async def test_polls_give_way_to_a_busy_loop_but_not_for_ever(monkeypatch, lag, pauses):
    clock, slept = SimpleNamespace(now=0), []

    async def sleep(seconds):
        clock.now += seconds or lag
        slept.append(seconds)

    monkeypatch.setattr(pace, "asyncio", SimpleNamespace(sleep=sleep))
    monkeypatch.setattr(pace, "time", SimpleNamespace(monotonic=lambda: clock.now))
    await pace.Pace().rest(10)
    assert len(list(filter(None, slept))) == pauses
    assert 9 <= sum(slept) <= 41


@pytest.mark.parametrize("timers", [1, 40, 4000])
def test_timers_go_off_in_batches_and_each_within_a_tenth_of_its_interval(monkeypatch, timers):
    clock, paced, batches = SimpleNamespace(now=0), pace.Pace(), Counter()
    monkeypatch.setattr(pace, "time", SimpleNamespace(monotonic=lambda: clock.now))
    for number in range(timers):
        clock.now = number * 10 / timers
        delay = paced.delay(10)
        assert 9 <= delay <= 11
        batches[round(clock.now + delay, 9)] += 1
    assert max(batches.values()) <= pace.BATCH
    assert timers < 4000 or len(batches) < 1.2 * timers / pace.BATCH
