"""Values that tasks can wait on. Slow readers skip to the newest, so nothing queues."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, MutableSet
from typing import Any, Generic, TypeVar

T = TypeVar("T")
Versions = Mapping["Latest[Any]", int]


class Waiter:
    """An `asyncio.Event` for one task, at a quarter of the memory: an informer has thousands."""

    __slots__ = ("_woken",)

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._woken = asyncio.get_running_loop().create_future()

    def set(self) -> None:
        if not self._woken.done():
            self._woken.set_result(None)

    async def wait(self, within: float | None) -> None:
        """Until it is set, or `within` seconds have passed."""
        timer = None if within is None else self._woken.get_loop().call_later(within, self.set)
        try:
            await self._woken
        finally:
            if timer:
                timer.cancel()


class Latest(Generic[T]):
    """Holds one value, and wakes the tasks that wait for it to change."""

    def __init__(self, value: T) -> None:
        self._value = value
        self._version = 0
        self._waiters: MutableSet[Waiter] = set()

    @property
    def value(self) -> T:
        return self._value

    @property
    def version(self) -> int:
        """Rises with every change. Read it before acting, and pass it to `changed` after."""
        return self._version

    def set(self, value: T) -> None:
        """Wake the waiters, unless the value equals the current one."""
        if value != self._value:
            self._value = value
            self.touch()

    def touch(self) -> None:
        """Wake the waiters, for a value that was changed in place."""
        self._version += 1
        for waiter in self._waiters:
            waiter.set()

    async def changed(self, since: int, *, within: float | None = None) -> bool:
        """Wait for a version after `since`. False if `within` seconds pass first."""
        return await any_changed({self: since}, within=within)

    async def until(self, condition: Callable[[T], object]) -> T:
        while not condition(self._value):
            await self.changed(self._version)
        return self._value

    async def watch(self, *, repeat_after: float | None = None) -> AsyncIterator[T]:
        """The value now, after each change, and again whenever `repeat_after` seconds pass."""
        async for _ in changes_of(self, repeat_after=repeat_after):
            yield self._value


def versions_of(*values: Latest[Any]) -> Versions:
    """Read these before acting on the values, and pass them to `any_changed` after."""
    return {each: each.version for each in values}


async def any_changed(since: Versions, *, within: float | None = None) -> bool:
    """Wait until one of the values has a later version. False if `within` seconds pass first."""
    if versions_of(*since) == since:
        waiter = Waiter()
        for each in since:
            each._waiters.add(waiter)
        try:
            await waiter.wait(within)
        finally:
            for each in since:
                each._waiters.discard(waiter)
    return versions_of(*since) != since


async def changes_of(
    *values: Latest[Any], repeat_after: float | None = None
) -> AsyncIterator[None]:
    """Yields at once, after any of the values changes, and whenever `repeat_after` seconds pass.

    A change during the loop's body is not lost.
    """
    while True:
        seen = versions_of(*values)
        yield
        await any_changed(seen, within=repeat_after)
