"""Tests wait on conditions, never on the clock."""

import asyncio
import inspect
import time

POLL_SECONDS = 0.02


def wait_for(check, *, within=30.0):
    """The first truthy result of `check()`. A failed assertion inside it counts as not yet."""
    deadline, pause = time.monotonic() + within, POLL_SECONDS
    while True:
        try:
            if result := check():
                return result
            failure = AssertionError(f"still {result!r} after {within} s")
        except AssertionError as error:
            failure = error
        if time.monotonic() > deadline:
            raise failure
        time.sleep(pause)
        pause = min(pause * 1.5, 0.5)


async def eventually(check, *, within=15.0):
    """`wait_for` for async tests; `check` may be a coroutine function."""
    deadline = time.monotonic() + within
    while True:
        try:
            result = check()
            if result := (await result if inspect.isawaitable(result) else result):
                return result
            failure = AssertionError(f"still {result!r} after {within} s")
        except AssertionError as error:
            failure = error
        if time.monotonic() > deadline:
            raise failure
        await asyncio.sleep(POLL_SECONDS)


def stays(check, *, during=1.0):
    """Fails the moment that `check()` is falsy. For what a test says is kept."""
    deadline = time.monotonic() + during
    while True:
        result = check()
        assert result, f"became {result!r}"
        if time.monotonic() > deadline:
            return result
        time.sleep(POLL_SECONDS)


async def stays_async(check, *, during=1.0):
    """`stays` for async tests; `check` may be a coroutine function."""
    deadline = time.monotonic() + during
    while True:
        result = check()
        result = await result if inspect.isawaitable(result) else result
        assert result, f"became {result!r}"
        if time.monotonic() > deadline:
            return result
        await asyncio.sleep(POLL_SECONDS)
