"""The informer's side of Redis: one connection for commands, and one for announcements."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from prometheus_client import Counter, Gauge

from bayplan.common.aio.latest import Latest
from bayplan.common.aio.retry import retrying
from bayplan.common.errors import describe
from bayplan.informer.redis_client import (
    DEADLINE_SECONDS,
    connect_redis,
    heed_cancellation,
    is_cache_error,
)
from bayplan.informer.signals import Signals

if TYPE_CHECKING:
    from redis.asyncio import Redis

REPORT_WRITTEN, STATE_WRITTEN = "bayplan:v1:report", "bayplan:v1:state"
"""Signalled to a node by an announcement on the channel `TOPIC:{node}`."""
RECONNECTED = "redis/connection"
"""Broadcast when the connection is made or lost, since announcements may have been missed."""

CONCURRENT_CALLS = 16
CHANNELS = "bayplan:*"
"""Redis lets a user subscribe to a pattern only if its ACL has that very pattern."""
CONNECTED = Gauge("bayplan_redis_up", "1 while the informer reaches Redis.", ["target"])
ERRORS = Counter("bayplan_informer_redis_errors", "Calls to Redis that failed.")


class CacheError(Exception):
    """Redis cannot be used now. Whatever needed it goes without."""


class Cache:
    """Lends out the connection to Redis, and turns its announcements into signals."""

    def __init__(self, url: str, password_file: Path | None, signals: Signals) -> None:
        self._url = url
        self._password_file = password_file
        self._signals = signals
        self._redis: Redis | None = None
        self._calls = asyncio.Semaphore(CONCURRENT_CALLS)
        self._tried = Latest(False)

    @asynccontextmanager
    async def connection(self) -> AsyncIterator["Redis"]:
        """Raises CacheError: at once during an outage, so that a thousand nodes don't queue."""
        await self._tried.until(bool)
        async with self._calls:
            if self._redis is None:
                raise CacheError("Redis cannot be reached")
            try:
                yield self._redis
            except Exception as error:
                if not is_cache_error(error):
                    raise
                ERRORS.inc()
                raise CacheError(describe(error)) from error
            finally:
                heed_cancellation()

    async def run(self) -> None:
        while True:
            await retrying("follow Redis", when=is_cache_error, longest=2)(self._session)

    async def _session(self) -> None:
        from redis.exceptions import TimeoutError as RedisTimeoutError

        try:
            async with (
                connect_redis(self._url, password_file=self._password_file) as redis,
                redis.pubsub() as announcements,
            ):
                await announcements.psubscribe(CHANNELS)
                heard, asked = time.monotonic(), False
                while True:
                    heed_cancellation()
                    message = await announcements.get_message(timeout=DEADLINE_SECONDS)
                    if message is None:
                        if asked and time.monotonic() - heard > 3 * DEADLINE_SECONDS:
                            raise RedisTimeoutError("Redis has stopped answering")
                        await announcements.ping()
                        asked = True
                        continue
                    heard, asked = time.monotonic(), False
                    if message["type"] == "pmessage":
                        self._pass_on(message["channel"].decode(errors="replace"))
                    elif message["type"] == "psubscribe":
                        self._use(redis)
        finally:
            self._use(None)
            heed_cancellation()

    def _pass_on(self, channel: str) -> None:
        topic, _, node = channel.removesuffix("}").partition(":{")
        if topic in (REPORT_WRITTEN, STATE_WRITTEN):
            self._signals.send(topic, node)

    def _use(self, redis: "Redis | None") -> None:
        changed = redis is not None or self._redis is not None
        self._redis = redis
        self._tried.set(True)
        CONNECTED.labels("informer").set(redis is not None)
        if changed:
            self._signals.broadcast(RECONNECTED)
