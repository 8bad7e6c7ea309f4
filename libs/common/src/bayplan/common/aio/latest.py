"""A value that tasks can wait on. Slow readers skip to the newest, so nothing queues."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Generic, TypeVar

T = TypeVar("T")


class Latest(Generic[T]):
    def __init__(self, value: T) -> None:
        self._value = value
        self._version = 0
        self._changed = asyncio.Event()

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
        self._changed.set()
        self._changed = asyncio.Event()

    async def changed(self, since: int, *, within: float | None = None) -> bool:
        """Wait for a version after `since`. False if `within` seconds pass first."""
        if self._version == since:
            changed = self._changed
            with suppress(TimeoutError):
                async with asyncio.timeout(within):
                    await changed.wait()
        return self._version != since

    async def until(self, condition: Callable[[T], object]) -> T:
        while not condition(self._value):
            await self.changed(self._version)
        return self._value

    async def watch(self, *, repeat_after: float | None = None) -> AsyncIterator[T]:
        """The value now, after each change, and again whenever `repeat_after` seconds pass."""
        while True:
            seen = self._version
            yield self._value
            await self.changed(seen, within=repeat_after)
