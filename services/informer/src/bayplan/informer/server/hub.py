"""The latest state of every node that a caller asks about, whichever replica keeps it."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from prometheus_client import Gauge

from bayplan.api.informer.v1.informer_pb2 import (
    EVENT_TYPE_DELETED,
    EVENT_TYPE_SYNCED,
    EVENT_TYPE_UPDATED,
    NodeState,
)
from bayplan.api.informer.v1.informer_pb2 import WatchNodesResponse as Event
from bayplan.common.aio.latest import Latest
from bayplan.common.kube.resources import NODES
from bayplan.informer.cache import RECONNECTED, STATE_WRITTEN, CacheError
from bayplan.informer.cluster import Cluster
from bayplan.informer.objects import SafeNode
from bayplan.informer.server.messages import outline
from bayplan.informer.store import load_states, mark_out_of_date

BATCH = 50
BACKSTOP_SECONDS = 30.0
SUBSCRIBERS = Gauge("bayplan_informer_subscribers", "Open watches.")


class EncodedState(NamedTuple):
    """One node's serialised NodeState, with the fields that tell it from an older one."""

    uid: str
    revision: tuple[int, int]
    content: bytes
    has_synced: bool = True


class _Pending:
    """Names that wait their turn, each at most once: a queue that cannot outgrow the cluster."""

    def __init__(self) -> None:
        self.names: dict[str, None] = {}
        self._added = Latest(None)

    def add(self, name: str) -> None:
        self.names[name] = None
        self._added.touch()

    def take(self) -> str:
        name = next(iter(self.names))
        del self.names[name]
        return name

    async def wait(self) -> None:
        await self._added.until(lambda _: self.names)


class _Subscriber(_Pending):
    def __init__(self) -> None:
        super().__init__()
        self.shown: set[str] = set()


class Hub:
    """Serves this replica's nodes from memory, and its peers' nodes from Redis.

    Which nodes exist is taken from this replica's own watch, so that no deletion is missed.
    """

    def __init__(self, cluster: Cluster, replica_of: Callable[[str], str]) -> None:
        self._cache = cluster.cache
        self._replica_of = replica_of
        self._entries: dict[str, EncodedState] = {}
        self._local: set[str] = set()
        self._to_fetch = _Pending()
        # By the node that they watch; those under "" watch all of them.
        self._subscribers: dict[str, set[_Subscriber]] = {}
        self.nodes = cluster.watch(NODES, SafeNode)
        cluster.signals.listen(NODES.plural, self._node_changed)
        cluster.signals.listen(STATE_WRITTEN, self._want)
        cluster.signals.listen(RECONNECTED, lambda _: self._want_all())

    def names(self) -> list[str]:
        return sorted(key.name for key in self.nodes.objects.value)

    def publish(self, name: str, entry: EncodedState) -> None:
        """Sets the state of a node that this replica keeps, and tells its subscribers."""
        self._local.add(name)
        self._store(name, entry)

    def published(self, name: str) -> EncodedState | None:
        return self._entries.get(name) if name in self._local else None

    def release(self, name: str) -> None:
        self._local.discard(name)
        self._want(name)

    async def read(self, names: Sequence[str]) -> list[NodeState]:
        """The states of those of the nodes that exist."""
        await self._fetch(names)
        return [state for name in names if (state := self._current(name))]

    async def watch(self, only: str) -> AsyncGenerator[Event, None]:
        """A snapshot, then changes. Each event is made only when the reader asks for it."""
        subscriber = _Subscriber()
        self._subscribers.setdefault(only, set()).add(subscriber)
        SUBSCRIBERS.inc()
        try:
            names = [only] if only else self.names()
            for start in range(0, len(names), BATCH):
                await self._fetch(batch := names[start : start + BATCH])
                for name in batch:
                    subscriber.names.pop(name, None)
                    if state := self._current(name):
                        subscriber.shown.add(name)
                        yield Event(type=EVENT_TYPE_UPDATED, node=state)
            yield Event(type=EVENT_TYPE_SYNCED)
            while True:
                await subscriber.wait()
                if state := self._current(name := subscriber.take()):
                    subscriber.shown.add(name)
                    yield Event(type=EVENT_TYPE_UPDATED, node=state)
                elif name in subscriber.shown:
                    subscriber.shown.remove(name)
                    yield Event(type=EVENT_TYPE_DELETED, node=NodeState(name=name))
        finally:
            SUBSCRIBERS.dec()
            self._subscribers[only].remove(subscriber)
            if not self._subscribers[only]:
                del self._subscribers[only]

    async def follow_peers(self) -> None:
        while True:
            await self._to_fetch.wait()
            count = min(BATCH, len(self._to_fetch.names))
            await self._fetch([self._to_fetch.take() for _ in range(count)])

    async def tidy(self) -> None:
        """Forgets what nobody watches, and makes up for announcements that were lost."""
        while True:
            await asyncio.sleep(BACKSTOP_SECONDS)
            for name in self._entries.keys() - self._local:
                if not self._is_watched(name):
                    del self._entries[name]
            self._want_all()

    def _current(self, name: str) -> NodeState | None:
        if not (node := self.nodes.get(name)):
            return None
        entry = self._entries.get(name)
        if entry and entry.uid == node.metadata.uid:
            return NodeState.FromString(entry.content)
        return outline(node, self._replica_of(name), has_cache=self._cache is not None)

    async def _fetch(self, names: Iterable[str]) -> None:
        remote = [name for name in names if name not in self._local]
        found: dict[str, NodeState] = {}
        if remote and self._cache:
            with suppress(CacheError):
                found = await load_states(self._cache, remote)
        for name in remote:
            if name in self._local or not (node := self.nodes.get(name)):
                continue
            state, held = found.get(name), self._entries.get(name)
            if state is None or state.uid != node.metadata.uid:
                if held is None:
                    continue
                state = NodeState.FromString(held.content)
                mark_out_of_date(state)
            revision = state.revision.epoch, state.revision.counter
            # Redis is written behind, and a failover can lose writes: never step back.
            if held is None or revision >= held.revision:
                content = state.SerializeToString()
                self._store(name, EncodedState(state.uid, revision, content, state.has_synced))

    def _store(self, name: str, entry: EncodedState) -> None:
        held, self._entries[name] = self._entries.get(name), entry
        if held is None or (held.revision, held.has_synced) != (entry.revision, entry.has_synced):
            self._notify(name)

    def _node_changed(self, name: str) -> None:
        node, entry = self.nodes.get(name), self._entries.get(name)
        if name and not (node and entry and entry.uid == node.metadata.uid):
            self._entries.pop(name, None)
            self._notify(name)
            self._want(name)

    def _notify(self, name: str) -> None:
        exists = self.nodes.get(name) is not None
        for subscriber in (*self._subscribers.get("", ()), *self._subscribers.get(name, ())):
            if exists or name in subscriber.shown:
                subscriber.add(name)
            else:
                subscriber.names.pop(name, None)

    def _is_watched(self, name: str) -> bool:
        return "" in self._subscribers or name in self._subscribers

    def _want(self, name: str) -> None:
        if name not in self._local and self._is_watched(name) and self.nodes.get(name):
            self._to_fetch.add(name)

    def _want_all(self) -> None:
        for key in self.nodes.objects.value if self._subscribers else ():
            self._want(key.name)
