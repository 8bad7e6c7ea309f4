import asyncio
import time

import pytest

from bayplan.common.aio.latest import Latest, any_changed, changes_of, versions_of
from bayplan.common.aio.retry import backoff, retrying
from bayplan.common.aio.tasks import Supervisor, first_of


async def test_a_task_is_restarted_until_it_returns():
    runs = []

    async def flaky():
        runs.append(1)
        if len(runs) < 3:
            raise RuntimeError("not yet")

    async with Supervisor() as tasks:
        await tasks.start("flaky", flaky)
    assert len(runs) == 3


async def test_a_task_that_fails_while_stopping_is_not_restarted():
    running = asyncio.Event()

    async def sore_loser():
        try:
            running.set()
            await asyncio.Event().wait()
        finally:
            raise RuntimeError("cannot clean up")

    async with Supervisor() as tasks:
        task = tasks.start("sore", sore_loser)
        await running.wait()
    assert task.done()


async def test_first_of_cancels_the_rest():
    never = asyncio.Event()
    before = asyncio.all_tasks()
    assert await first_of(never.wait(), asyncio.sleep(0, "quick")) == "quick"
    assert asyncio.all_tasks() == before


async def test_a_slow_reader_skips_to_the_newest_value():
    latest = Latest(0)
    values = latest.watch()
    assert await anext(values) == 0
    for value in range(1, 100):
        latest.set(value)
    assert await anext(values) == 99
    seen = latest.version
    latest.set(99)
    assert not await latest.changed(seen, within=0)


def test_backoff_is_jittered_and_bounded():
    pauses = {backoff(10_000, longest=4) for _ in range(50)}
    assert len(pauses) > 1
    assert all(2 <= pause <= 4 for pause in pauses)


async def test_retries_wait_as_long_as_the_server_asks_and_then_give_up():
    class BusyError(Exception):
        retry_after = 0.2

    calls = []

    async def call():
        calls.append(time.monotonic())
        raise BusyError

    with pytest.raises(BusyError):
        await retrying("call", when=lambda error: True, attempts=2, first=0.001)(call)
    assert len(calls) == 2
    assert calls[1] - calls[0] >= 0.2


async def test_one_loop_follows_several_values_and_loses_no_change():
    first, second = Latest(0), Latest(0)
    changes = changes_of(first, second)
    await anext(changes)
    second.set(1)
    await anext(changes)
    waiting = asyncio.ensure_future(anext(changes))
    assert not await any_changed(versions_of(first, second), within=0.01)
    assert not waiting.done()
    first.set(1)
    await waiting
