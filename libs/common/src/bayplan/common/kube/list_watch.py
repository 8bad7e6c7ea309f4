"""The one loop that keeps a local copy of API objects."""

import asyncio
import random
import time
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Generic, TypeVar

import msgspec
import structlog

from bayplan.common.aio.latest import Latest
from bayplan.common.aio.retry import retrying
from bayplan.common.kube.client import ApiError, KubeClient
from bayplan.common.kube.objects import Key, KubeObject
from bayplan.common.kube.resources import Resource

T = TypeVar("T", bound=KubeObject)
log = structlog.get_logger()

SILENCE_SECONDS = 90.0
"""The server sends a bookmark about once a minute, so a longer silence is a dead connection."""


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _Status(msgspec.Struct):
    code: int = 500
    message: str = ""


@dataclass(eq=False)
class ListWatch(Generic[T]):
    """Lists, watches, and lists again when the server has forgotten where the watch was.

    `objects.value` is changed in place. `on_change(old, new)` is called for every difference, a
    deletion found by listing again included; an object that was recreated is deleted, then added.
    A resource that the server doesn't serve, such as an absent CRD, is empty until it does.
    With `gather`, changes are left to pile up for that many seconds: a busy watch then costs less.
    """

    client: KubeClient
    resource: Resource
    schema: type[T]
    _: KW_ONLY
    namespace: str = ""
    fields: str = ""
    labels: str = ""
    on_change: Callable[[T | None, T | None], None] = lambda old, new: None
    silence: float = SILENCE_SECONDS
    absent_poll: float = 10.0
    gather: float = 0.0

    def __post_init__(self) -> None:
        self._resource_version = ""
        self.objects: Latest[dict[Key, T]] = Latest({})
        self.synced = Latest(False)
        """True from the first list on."""
        self.served = Latest(False)
        self.connected = Latest(False)
        """False during an outage, when an object's absence proves nothing."""

    def get(self, name: str, namespace: str = "") -> T | None:
        return self.objects.value.get(Key(namespace, name))

    async def run(self) -> None:
        operation = f"watch {self.resource.plural}"
        self._resource_version = ""
        while True:
            await retrying(operation, when=lambda e: isinstance(e, ApiError), first=0.2)(self._step)

    async def _step(self) -> None:
        began, start = time.monotonic(), self._resource_version
        try:
            await (self._watch() if start else self._list())
        except ApiError as error:
            self.connected.set(False)
            if error.status == 404:
                self._resource_version = ""
                self._replace([], served=False)
                await asyncio.sleep(self.absent_poll)
                return
            # 504 is a version from the future: the server was restored, or lags its peers.
            if error.status in (410, 504):
                self._resource_version = ""
            # A watch that had been working starts the back-off afresh.
            if error.status != 410 and not (start and time.monotonic() - began > 1):
                raise
        if start and time.monotonic() - began < 1:
            await asyncio.sleep(0.1)  # A server that ends every watch at once must not be hammered.

    async def _list(self) -> None:
        listing = await self.client.list_all(
            self.resource,
            self.schema,
            namespace=self.namespace,
            fields=self.fields,
            labels=self.labels,
        )
        self._resource_version = listing.resource_version
        self._replace(listing.items, served=True)
        self.connected.set(True)

    async def _watch(self) -> None:
        query = {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": self._resource_version,
            "timeoutSeconds": str(random.randint(300, 600)),
            "fieldSelector": self.fields,
            "labelSelector": self.labels,
        }
        path = self.resource.path(namespace=self.namespace)
        async with self.client.stream(path, query=query, silence=self.silence) as lines:
            self.connected.set(True)
            asked = _idle_seconds()
            async for line in lines:
                self._apply(msgspec.json.decode(line, type=_Event))
                # A line that the thread sat idle for is the last of the pile.
                if self.gather and _idle_seconds() - asked > self.gather / 100:
                    await asyncio.sleep(self.gather)
                asked = _idle_seconds()

    def _apply(self, event: _Event) -> None:
        if event.type == "ERROR":
            status = msgspec.json.decode(event.object, type=_Status)
            raise ApiError(status.code, f"watch {self.resource.plural}: {status.message}")
        if event.type == "BOOKMARK":
            seen = msgspec.json.decode(event.object, type=KubeObject)
        else:
            seen = changed = msgspec.json.decode(event.object, type=self.schema)
            self._store(changed.key, None if event.type == "DELETED" else changed)
        self._resource_version = seen.metadata.resource_version

    def _replace(self, items: list[T], *, served: bool) -> None:
        listed = {item.key: item for item in items}
        for key in self.objects.value.keys() - listed.keys():
            self._store(key, None)
        for key, item in listed.items():
            self._store(key, item)
        if not self.synced.value or served != self.served.value:
            self.objects.touch()
        self.served.set(served)
        self.synced.set(True)

    def _store(self, key: Key, new: T | None) -> None:
        objects = self.objects.value
        old = objects.get(key)
        if old == new:
            return
        if old and new and old.metadata.uid != new.metadata.uid:
            self._store(key, None)
            old = None
        if new:
            objects[key] = new
        else:
            del objects[key]
        self.objects.touch()
        self.on_change(old, new)


def _idle_seconds() -> float:
    return time.monotonic() - time.thread_time()
