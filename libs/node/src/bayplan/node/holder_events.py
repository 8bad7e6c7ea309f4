"""Bounds the Events about a device that keeps failing and recovering."""

import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from bayplan.common.kube.events import EventRecorder, Subject
from bayplan.node.ledger.records import DeviceKey

BURST = 8
REFILL_SECONDS = 60.0

Topic = tuple[DeviceKey, Subject]


class _News(NamedTuple):
    reason: str
    message: str
    warning: bool


@dataclass
class _Allowance:
    spent_until: float = 0.0
    """Each Event adds `REFILL_SECONDS` to this."""
    sent: _News | None = None
    latest: _News | None = None


class HolderEvents:
    """For each device and subject: `BURST` Events at once, then only the latest, once a minute."""

    def __init__(self, recorder: EventRecorder) -> None:
        self._recorder = recorder
        self._allowances: dict[Topic, _Allowance] = {}

    def record(self, topic: Topic, reason: str, message: str, *, warning: bool = True) -> None:
        allowance = self._allowances.setdefault(topic, _Allowance())
        allowance.latest = _News(reason, message, warning)
        self._send(topic, allowance)

    def flush(self, current: Collection[Topic]) -> None:
        """Sends what has waited long enough, and forgets all other topics."""
        self._allowances = {t: each for t, each in self._allowances.items() if t in current}
        for topic, allowance in self._allowances.items():
            self._send(topic, allowance)

    @property
    def topics(self) -> Collection[Topic]:
        return self._allowances.keys()

    @property
    def is_waiting(self) -> bool:
        return any(each.latest != each.sent for each in self._allowances.values())

    def _send(self, topic: Topic, allowance: _Allowance) -> None:
        now, news = time.monotonic(), allowance.latest
        spent_until = max(allowance.spent_until, now) + REFILL_SECONDS
        if news and news != allowance.sent and spent_until - now <= BURST * REFILL_SECONDS:
            allowance.spent_until, allowance.sent = spent_until, news
            self._recorder.record(
                topic[1], news.reason, news.message, warning=news.warning, new=True
            )
