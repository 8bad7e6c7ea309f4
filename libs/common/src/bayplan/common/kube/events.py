"""Kubernetes Events, written behind the work that causes them."""

import asyncio
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

import structlog

from bayplan.common.aio.retry import retrying
from bayplan.common.kube.client import ApiError, KubeClient, is_transient
from bayplan.common.kube.objects import PodObject
from bayplan.common.kube.resources import EVENTS

log = structlog.get_logger()
QUEUE_LENGTH = 256
REPEAT_AFTER_SECONDS = 300.0
MAX_MESSAGE_LENGTH = 1024


@dataclass(frozen=True, kw_only=True)
class Subject:
    """The object that `kubectl describe` shows the event under."""

    name: str
    namespace: str = ""
    uid: str = ""
    kind: str = "Pod"
    api_version: str = "v1"

    @classmethod
    def of(cls, pod: PodObject) -> Self:
        return cls(name=pod.metadata.name, namespace=pod.metadata.namespace, uid=pod.metadata.uid)


@dataclass(frozen=True)
class _Event:
    subject: Subject
    reason: str
    message: str
    type: str


class EventRecorder:
    """Events leave while `run` runs. Repeats and overflow are dropped; the log has them all."""

    def __init__(self, client: KubeClient | None, *, component: str, node_name: str) -> None:
        self._client = client
        self._source = {"component": component, "host": node_name}
        self._queue: asyncio.Queue[_Event] = asyncio.Queue(QUEUE_LENGTH)
        self._recent: dict[_Event, float] = {}

    def record(
        self,
        subject: Subject,
        reason: str,
        message: str,
        *,
        warning: bool = True,
        new: bool = False,
    ) -> None:
        """The same event is dropped for five minutes, unless the caller knows that it is `new`."""
        event = _Event(subject, reason, message, "Warning" if warning else "Normal")
        now = time.monotonic()
        is_repeat = not new and now < self._recent.get(event, now)
        if not self._client or self._queue.full() or is_repeat:
            return
        self._recent.pop(event, None)
        self._recent[event] = now + REPEAT_AFTER_SECONDS
        if len(self._recent) > QUEUE_LENGTH:
            del self._recent[next(iter(self._recent))]
        self._queue.put_nowait(event)

    async def run(self) -> None:
        while self._client:
            event = await self._queue.get()
            try:
                await retrying("record an event", when=is_transient, attempts=6, first=0.5)(
                    self._client.create, EVENTS, self._body(event)
                )
            except ApiError as error:
                log.warning("an event was not recorded", reason=event.reason, error=str(error))

    def _body(self, event: _Event) -> dict[str, object]:
        subject = event.subject
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        return {
            "metadata": {
                "name": f"{subject.name[:200].rstrip('.-')}.{time.time_ns():x}",
                "namespace": subject.namespace or "default",
            },
            "involvedObject": {
                "apiVersion": subject.api_version,
                "kind": subject.kind,
                "namespace": subject.namespace,
                "name": subject.name,
                "uid": subject.uid,
            },
            "type": event.type,
            "reason": event.reason,
            "message": event.message[:MAX_MESSAGE_LENGTH],
            "source": self._source,
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
