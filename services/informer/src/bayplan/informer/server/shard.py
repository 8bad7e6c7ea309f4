"""Keeps this replica's share of the nodes: runs their plugins and publishes their state."""

import asyncio
import gc
import itertools
from collections.abc import Collection
from contextlib import AsyncExitStack, suppress
from typing import NamedTuple

import structlog
import xxhash
from prometheus_client import Counter, Gauge

from bayplan.api.informer.v1.informer_pb2 import NodeState
from bayplan.api.report.v1.report_pb2 import Revision
from bayplan.common.aio.latest import Latest, changes_of
from bayplan.common.aio.tasks import Supervisor, cancel_all, first_of, wait_at_most
from bayplan.common.kube.resources import NODES
from bayplan.informer.cache import RECONNECTED, Cache, CacheError
from bayplan.informer.cluster import Cluster
from bayplan.informer.plugin import PluginContext, Tenure
from bayplan.informer.server.hub import EncodedState, Hub
from bayplan.informer.server.membership import Membership, owner_of
from bayplan.informer.server.messages import TOPICS, StateEncoder
from bayplan.informer.states_informer import StatesInformer
from bayplan.informer.store import HEARTBEAT_SECONDS, FencedError, save_state

CONCURRENT_STARTS = 24
START_SECONDS = 5.0
"""How long a node that will not sync may keep others from starting."""
SETTLE_SECONDS = 0.05
RETAKE_SECONDS = 1.0
_PUBLISHED = "published"

log = structlog.get_logger()
OWNED = Gauge("bayplan_informer_nodes", "Nodes that this replica keeps.")
STANDBY = Gauge("bayplan_informer_standby_nodes", "Nodes of a late peer that it reads as well.")
UNSYNCED = Gauge("bayplan_informer_unsynced_nodes", "Those of either kind that are still starting.")
UPDATES = Counter("bayplan_informer_updates", "Changes of a node's state that were published.")


class _Spell(NamedTuple):
    """A node that is made anew, or a lease that was lost, means starting afresh."""

    node: str
    uid: str
    term: int


class Shard:
    """Starts and stops nodes as they and the replicas come and go. With no membership: all."""

    def __init__(self, cluster: Cluster, membership: Membership | None, address: str) -> None:
        self._cluster = cluster
        self._membership = membership
        self._address = address
        self._counter = itertools.count(1)
        self._starts = asyncio.Semaphore(CONCURRENT_STARTS)
        self._uids: dict[str, str] = {}
        self._roster = Latest(None)
        self._starting: Latest[set[str]] = Latest(set())
        self._balanced = Latest(False)
        self.hub = Hub(cluster, self._replica_of)
        cluster.signals.listen(NODES.plural, self._node_changed)
        UNSYNCED.set_function(lambda: len(self._starting.value))

    async def wait_until_started(self) -> None:
        await self._balanced.until(bool)
        await self._starting.until(lambda names: not names)

    async def run(self) -> None:
        running: dict[_Spell, asyncio.Task[None]] = {}
        owned: set[_Spell] = set()
        await self.hub.nodes.synced.until(bool)
        membership = self._membership
        peers = (membership.members, membership.late) if membership else ()
        async with Supervisor() as tasks:
            async for _ in changes_of(self._roster, *peers):
                nodes = self.hub.nodes.objects.value
                self._uids = {key.name: node.metadata.uid for key, node in nodes.items()}
                before, owned = owned, self._share()
                late = membership.late.value if membership else ()
                wanted = self._share(without=late) if late else owned
                ended = (running.keys() - wanted) | (before - owned)
                await cancel_all([running.pop(spell) for spell in ended])
                for spell in sorted(wanted - running.keys()):
                    running[spell] = tasks.start("node", self._keep, spell.node)
                OWNED.set(len(owned))
                STANDBY.set(len(wanted - owned))
                # A full collection stalls every push, for longer the more nodes there are.
                gc.set_threshold(*gc.get_threshold()[:2], max(10, len(running) // 2))
                is_member = not membership or bool(membership.members.value)
                await asyncio.sleep(SETTLE_SECONDS)
                self._balanced.set(is_member)

    def _share(self, without: Collection[str] = ()) -> set[_Spell]:
        """This replica's nodes, if the replicas `without` had gone."""
        if not (membership := self._membership):
            return {_Spell(name, uid, 0) for name, uid in self._uids.items()}
        members = membership.members.value.keys() - without
        return {
            _Spell(name, uid, membership.term)
            for name, uid in self._uids.items()
            if members and owner_of(name, members) == membership.name
        }

    def _replica_of(self, node: str) -> str:
        if not self._membership:
            return self._address
        members = self._membership.members.value
        return members[owner_of(node, members)] if members else ""

    def _node_changed(self, name: str) -> None:
        node = self.hub.nodes.get(name)
        if (node and node.metadata.uid) != self._uids.get(name):
            self._roster.touch()

    async def _keep(self, name: str) -> None:
        while True:
            try:
                async with AsyncExitStack() as stack:
                    context = await self._start(name, stack)
                    context.tenure.begin(await self._take(name))
                    stack.callback(self.hub.release, name)
                    await self._serve(context)
            except FencedError:
                # If the node is still ours after the pause, the other replica was mistaken.
                log.info("another replica has written this node", node=name)
                await asyncio.sleep(RETAKE_SECONDS)

    async def _start(self, name: str, stack: AsyncExitStack) -> PluginContext:
        self._starting.value.add(name)
        try:
            async with self._starts:
                informer = StatesInformer(self._cluster, name, tenure=Tenure.on_standby())
                await stack.enter_async_context(informer)
                # Only for the API server: a kubelet that hangs must not keep a place.
                await wait_at_most(START_SECONDS, informer.wait_for_sync("podsInformer"))
            await informer.wait_for_sync()
            return informer.context
        finally:
            self._starting.value.discard(name)
            self._starting.touch()

    async def _take(self, name: str) -> Tenure:
        """Waits until the node is this replica's, which on standby it may never be."""
        if not (membership := self._membership):
            return Tenure()
        await membership.members.until(
            lambda members: members and owner_of(name, members) == membership.name
        )
        return membership.tenure()

    async def _serve(self, context: PluginContext) -> None:
        if self._membership and self._cluster.cache:
            await first_of(self._publish(context), self._mirror(context, self._cluster.cache))
        else:
            await self._publish(context)

    async def _publish(self, context: PluginContext) -> None:
        encoder, published = StateEncoder(self._address), None
        async for _ in context.changes(*TOPICS):
            if not (node := context.state.node) or not context.tenure.held():
                continue
            content = encoder.encode(node, context.state)
            if (digest := xxhash.xxh3_128_intdigest(content)) == published:
                continue
            published, epoch, counter = digest, context.tenure.epoch, next(self._counter)
            content += NodeState(
                revision=Revision(epoch=epoch, counter=counter)
            ).SerializeToString()
            self.hub.publish(
                context.node_name, EncodedState(node.metadata.uid, (epoch, counter), content)
            )
            self._cluster.signals.send(_PUBLISHED, context.node_name)
            UPDATES.inc()

    async def _mirror(self, context: PluginContext, cache: Cache) -> None:
        """Copies the published state to Redis for the peers, and again if Redis loses it."""
        name, saved = context.node_name, None
        async for _ in context.changes(_PUBLISHED, RECONNECTED, every=HEARTBEAT_SECONDS):
            if not (entry := self.hub.published(name)) or not context.tenure.held():
                continue
            with suppress(CacheError):
                if entry.revision != saved or not await save_state(cache, name, entry.revision):
                    await save_state(cache, name, entry.revision, entry.content)
                saved = entry.revision
