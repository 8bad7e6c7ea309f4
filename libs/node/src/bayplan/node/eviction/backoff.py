"""Makes a controller's replacements wait ever longer before they are evicted in turn."""

import asyncio
import time
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from bayplan.common.aio.tasks import to_thread_whole
from bayplan.common.checkpoint import Checkpoint

FIRST_SECONDS = 10.0
LONGEST_SECONDS = 3600.0
FORGET_SECONDS = 2 * LONGEST_SECONDS


class _Round(Struct, frozen=True):
    """The latest round of evictions of one controller's pods."""

    number: int
    at: float
    pods: frozenset[str]
    """The UIDs of its pods on this node at the time. They are no replacements, and do not wait."""


class Backoff:
    """Remembers each controller's last evictions, on disk, so that a restart resets no pause."""

    def __init__(self, path: Path) -> None:
        self._file = Checkpoint(path, dict[str, _Round], kind="eviction-backoff")
        self._rounds: dict[str, _Round] = {}

    async def load(self) -> None:
        lost = "the back-off of evictions starts afresh"
        stored = await asyncio.to_thread(self._file.load_if_sound, lost)
        self._rounds = stored or {}

    def pause(self, controller: str, pod_uid: str) -> tuple[float, float]:
        """The pause that this pod must wait out, and how much of it is left."""
        last = self._rounds.get(controller)
        if not last or pod_uid in last.pods:
            return 0, 0
        pause = min(FIRST_SECONDS * 2 ** min(last.number - 1, 20), LONGEST_SECONDS)
        # abs: a clock that was set back must not make it wait for days.
        return pause, max(0, pause - abs(time.time() - last.at))

    async def record(self, controller: str, pod_uid: str, siblings: Iterable[str]) -> None:
        """Call it before the eviction. Raises OSError."""
        now = time.time()
        rounds = {uid: r for uid, r in self._rounds.items() if abs(now - r.at) < FORGET_SECONDS}
        last = rounds.get(controller, _Round(0, now, frozenset()))
        if pod_uid in last.pods:
            return
        rounds[controller] = _Round(last.number + 1, now, frozenset([pod_uid, *siblings]))
        await to_thread_whole(lambda: self._file.save(rounds))
        self._rounds = rounds
