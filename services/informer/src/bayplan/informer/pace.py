"""Times the polls and heartbeats of all the nodes that one process keeps.

Waking an idle process costs about as much as a poll does. So timers that are due at about the same
time go off together, and a node costs the same however few others its replica keeps.
"""

import asyncio
import random
import time

BATCH = 32
"""Timers that go off together. A pod's change may have to wait for that many polls."""
JITTER = 0.1
BUSY_LAG_SECONDS = 0.05


class Pace:
    """Gives out delays so that the timers of many nodes go off in batches."""

    def __init__(self) -> None:
        self._filling: dict[float, tuple[float, int]] = {}
        """By interval: when its newest batch is due, and how many timers are in it."""

    def delay(self, interval: float) -> float:
        """Within a tenth of `interval`, so that nodes which start together drift apart."""
        now = time.monotonic()
        due, size = self._filling.get(interval, (now, BATCH))
        if size == BATCH or due - now < interval * (1 - JITTER):
            due, size = now + jittered(interval), 0
        self._filling[interval] = due, size + 1
        return due - now

    async def rest(self, interval: float) -> None:
        """The pause between polls: up to four times as long while the event loop is behind.

        Otherwise an overloaded replica's polls time out, which costs new handshakes, until it loses
        its lease. Pushes and the lease matter more than polls.
        """
        await asyncio.sleep(self.delay(interval))
        for _ in range(6):
            began = time.monotonic()
            await asyncio.sleep(0)
            if time.monotonic() - began < BUSY_LAG_SECONDS:
                return
            await asyncio.sleep(interval * random.random() / 2)


def jittered(seconds: float) -> float:
    return seconds * random.uniform(1 - JITTER, 1 + JITTER)
