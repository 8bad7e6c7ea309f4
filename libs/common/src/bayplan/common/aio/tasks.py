"""Background tasks that have a name and an owner, and come back after a crash."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, ParamSpec, Self, TypeVar

import structlog
from prometheus_client import Counter

from bayplan.common.aio.retry import backoff, is_worth_logging
from bayplan.common.errors import describe

P = ParamSpec("P")
T = TypeVar("T")
log = structlog.get_logger()
RESTARTS = Counter("bayplan_task_restarts", "Background tasks restarted after an error.", ["task"])
STEADY_AFTER = 30.0


class Supervisor:
    """Leaving the `async with` block cancels every task, and waits for it."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        while self._tasks:
            await cancel_all(self._tasks)

    def start(
        self, name: str, work: Callable[P, Awaitable[object]], /, *args: P.args, **kwargs: P.kwargs
    ) -> asyncio.Task[None]:
        """Run `work`, and again after each error, until it returns. `name` labels a metric."""
        task = asyncio.create_task(_keep_running(name, partial(work, *args, **kwargs)), name=name)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


async def _keep_running(name: str, work: Callable[[], Awaitable[object]]) -> None:
    failures = 0
    while True:
        began = time.monotonic()
        try:
            await work()
        except Exception as error:
            if (task := asyncio.current_task()) and task.cancelling():
                log.exception("task failed while stopping", task=name)
                return
            failures = 1 if time.monotonic() - began > STEADY_AFTER else failures + 1
            RESTARTS.labels(name).inc()
            if is_worth_logging(failures):
                log.exception("task failed; restarting it", task=name, error=describe(error))
            await asyncio.sleep(backoff(failures))
        else:
            return


async def cancel_all(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Cancel the tasks and wait until they have ended."""
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks)


async def first_of(*work: Coroutine[Any, Any, T]) -> T:
    """The outcome of whichever finishes first. The others are cancelled."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        await cancel_all(task for task in tasks if not task.done())


async def wait_at_most(seconds: float | None, work: Awaitable[object]) -> bool:
    """Says whether the work finished in time. If not, it is cancelled, and that is no error."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await work
        return True
    return False


async def to_thread_whole(work: Callable[[], T]) -> T:
    """Unlike `asyncio.to_thread`, cancellation waits: a lock must outlast the writes under it."""
    done = asyncio.get_running_loop().run_in_executor(None, work)
    try:
        return await asyncio.shield(done)
    except asyncio.CancelledError:
        await asyncio.wait([done])
        raise
