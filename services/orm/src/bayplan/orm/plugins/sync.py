"""Keeps each resource plugin and the state in step, by calls that no container waits for."""

import asyncio
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import structlog
from msgspec.structs import replace
from prometheus_client import Counter

from bayplan.api.report.v1.placements_pb2 import PluginResource
from bayplan.common.aio.latest import Latest
from bayplan.common.aio.tasks import Supervisor, cancel_all
from bayplan.common.kube.objects import Pod
from bayplan.orm import metrics
from bayplan.orm.plugins import protocol
from bayplan.orm.plugins.broker import Broker, is_built_in
from bayplan.orm.plugins.protocol import Ask
from bayplan.orm.plugins.registry import PluginClient, PluginError, PluginUnavailableError
from bayplan.orm.state.node_state import NodeState
from bayplan.orm.state.records import Allocations, PodRecord
from bayplan.orm.state.workloads import ENDING, Workloads
from bayplan.placement import ContainerPlacement, Hint
from bayplan.wire import resourceplugin_v1alpha1_pb2 as api

FORGET_AFTER_SECONDS = 300.0
log = structlog.get_logger()


@dataclass(eq=False)
class PluginSync:
    """Brings one registered plugin and the state into agreement, a round at a time."""

    plugin: PluginClient
    broker: Broker
    state: NodeState
    workloads: Workloads

    def __post_init__(self) -> None:
        self.allocatable: list[PluginResource] = []
        self.held: dict[tuple[str, str], tuple[Allocations, list[PluginResource]]] = {}
        """By pod UID and container, each with the allocations for which it was asked."""
        self.trouble = ""
        self.answered_at = time.monotonic()
        self._compared = False
        self._turn = asyncio.Lock()

    async def round(self) -> None:
        async with self._turn:
            errors: list[PluginError] = []
            try:
                for step in (self._remove, self._compare, self._fill, self._count):
                    await step(errors)
            except PluginUnavailableError as error:
                errors.insert(0, error)
            else:
                self.plugin.responsive, self.answered_at = True, time.monotonic()
            if (trouble := str(errors[0]) if errors else "") and trouble != self.trouble:
                log.warning("a plugin is in trouble", resource=self.plugin.name, error=trouble)
            self.trouble = trouble

    async def _remove(self, errors: list[PluginError]) -> None:
        name = self.plugin.name
        for uid in self.state.plugins.get(name, ()):
            if uid in self.state.plugins.get(name, ()):
                with _noting(errors, metrics.DELETE_POD_TIMEOUTS):
                    await self.broker.remove(self.plugin, uid)

    async def _compare(self, errors: list[PluginError]) -> None:
        """Every plugin is asked once, for pods that ended while it or the ORM was away."""
        if self._compared and not self.plugin.options.need_reconcile:
            return
        asked = list(self._containers())
        with _noting(errors):
            request = api.GetResourcesAllocationRequest()
            reply = await self.plugin.call("GetResourcesAllocation", request)
            self._compared = True
            if reply is None:
                return
            for uid in reply.pod_resources.keys() - self.state.records.keys():
                if self._is_gone(uid):
                    self.broker.owe_removal(uid, [self.plugin.name])
            current = [each for each in asked if self.state.records.get(each[1].uid) is each[1]]
            for _, record, placed, _ in current if self.plugin.options.need_reconcile else ():
                pod = reply.pod_resources.get(record.uid)
                given = pod and pod.container_resources.get(placed.name)
                with _noting(errors):
                    found = protocol.parse_allocations(self.plugin.name, given) if given else {}
                    self._store(record.uid, placed.name, found)

    async def _fill(self, errors: list[PluginError]) -> None:
        """Allocate for containers that started without this plugin, or that it has forgotten."""
        name = self.plugin.name
        for pod, record, placed, ask in list(self._containers()):
            if name in record.allocations.get(placed.name, {}):
                continue
            with _noting(errors):
                hints = await self.broker.hints(pod, placed.name, name, ask, None)
                hint = _nearest(hints or (), placed, placed.hints.get(name))
                given = await self.broker.allocate(pod, placed.name, name, ask, hint, None)
                if not self._store(record.uid, placed.name, given):
                    self.broker.owe_removal(record.uid, [name])

    async def _count(self, errors: list[PluginError]) -> None:
        with _noting(errors, metrics.TOPOLOGY_ALLOCATABLE_FAILURES):
            everything = api.GetTopologyAwareAllocatableResourcesRequest()
            reply = await self.plugin.call("GetTopologyAwareAllocatableResources", everything)
            totals = reply.allocatable_resources if reply else {}
            self.allocatable = [protocol.allocatable_resource(n, totals[n]) for n in sorted(totals)]
        current = {
            (record.uid, container): allocations
            for record in self.state.records.values()
            for container, allocations in record.allocations.items()
            if self.plugin.name in allocations
        }
        self.held = {key: old for key, old in self.held.items() if current.get(key) == old[0]}
        for key in current.keys() - self.held.keys():
            with _noting(errors, metrics.TOPOLOGY_RESOURCE_FAILURES):
                one = api.GetTopologyAwareResourcesRequest(pod_uid=key[0], container_name=key[1])
                reply = await self.plugin.call("GetTopologyAwareResources", one)
                held = reply.container_topology_aware_resources.allocated_resources if reply else {}
                described = [protocol.held_resource(name, held[name]) for name in sorted(held)]
                self.held[key] = current[key], described

    def _containers(self) -> Iterator[tuple[Pod, PodRecord, ContainerPlacement, Ask]]:
        """Those that this plugin serves. One that a built-in resource already serves stays so."""
        name = self.plugin.name
        for uid, record in self.state.records.items():
            pod = self.workloads.spec(uid)
            if not pod or protocol.is_left_out(pod) or self.state.mode == "observe":
                continue
            for container in pod.all_containers:
                placed = record.placement(container.name)
                if placed and not placed.init and not is_built_in(placed, name):
                    with _noting([]):
                        if ask := self.broker.asks(container).get(name):
                            yield pod, record, placed, ask

    def _is_gone(self, uid: str) -> bool:
        workloads = self.workloads
        if workloads.running(uid) or uid in workloads.introduced:
            return False
        if workloads.runtime_connected.value and uid not in workloads.uids():
            return True
        return workloads.presence(uid) in ENDING

    def _store(self, uid: str, container: str, given: Allocations) -> bool:
        if not (record := self.state.records.get(uid)) or not record.placement(container):
            return False
        name, before = self.plugin.name, record.allocations.get(container, {})
        after = {key: each for key, each in before.items() if each.plugin != name} | given
        allocations = record.allocations | {container: after}
        self.state.commit(replace(record, allocations=allocations, plugins=record.plugins | {name}))
        return True


@dataclass(eq=False)
class PluginSyncs:
    """Runs a `PluginSync` for each plugin, each in its own task, so a slow one delays no other."""

    broker: Broker
    state: NodeState
    workloads: Workloads
    period: float

    def __post_init__(self) -> None:
        self.by_name: dict[str, PluginSync] = {}
        self.rounds = Latest(None)
        self.allocated = Latest(None)
        """Touched when a round has changed the state, and so perhaps a cpuset."""
        self._missing_since: dict[str, float] = {}

    async def run(self) -> None:
        running: dict[PluginClient, asyncio.Task[None]] = {}
        async with Supervisor() as tasks:
            registered = self.broker.registry.plugins
            while True:
                seen, plugins = registered.version, registered.value
                for new in set(plugins.values()) - running.keys():
                    running[new] = tasks.start("plugin-keeper", self._keep, self.of(new))
                self._expect(plugins)
                for old in running.keys() - plugins.values():
                    await cancel_all([running.pop(old)])
                    await old.channel.close()
                has_any = self.state.plugins or self._missing_since
                await registered.changed(seen, within=self.period if has_any else None)

    def of(self, plugin: PluginClient) -> PluginSync:
        sync = self.by_name.get(plugin.name)
        if not sync or sync.plugin is not plugin:
            sync = PluginSync(plugin, self.broker, self.state, self.workloads)
            self.by_name[plugin.name] = sync
        return sync

    def allocatable(self) -> list[PluginResource]:
        found = {r.name: r for sync in self.by_name.values() for r in sync.allocatable}
        return [found[name] for name in sorted(found)]

    def held(self, record: PodRecord, container: str) -> list[PluginResource]:
        """In a plugin's own figures where it has given them, else as it allocated."""
        found = {
            name: PluginResource(
                name=name,
                is_node_resource=each.is_node_resource,
                is_scalar_resource=each.is_scalar_resource,
                quantity=each.quantity,
                full_quantity=each.quantity,
            )
            for name, each in record.allocations.get(container, {}).items()
        }
        for sync in self.by_name.values():
            _, described = sync.held.get((record.uid, container), ({}, []))
            found |= {each.name: each for each in described}
        return [found[name] for name in sorted(found)]

    def troubles(self) -> list[str]:
        absent = (f"the {name} plugin is not registered" for name in self._missing_since)
        return sorted([*absent, *filter(None, (each.trouble for each in self.by_name.values()))])

    async def _keep(self, sync: PluginSync) -> None:
        async for _ in self.state.changes.watch(repeat_after=self.period):
            version = self.state.changes.version
            await sync.round()
            if self.state.changes.version != version:
                self.allocated.touch()
            self.rounds.touch()
            if time.monotonic() - sync.answered_at > FORGET_AFTER_SECONDS:
                self.broker.registry.deregister(sync.plugin.name, only=sync.plugin)
            # A plugin whose every answer differs must not keep both sides spinning.
            await asyncio.sleep(min(self.period, 0.25))

    def _expect(self, plugins: Mapping[str, PluginClient]) -> None:
        """One that has left is expected back for a while, or while a pod holds or awaits it."""
        state, now = self.state, time.monotonic()
        self.by_name = {name: sync for name, sync in self.by_name.items() if name in plugins}
        absent = state.plugins.keys() - plugins.keys()
        self._missing_since = {name: self._missing_since.get(name, now) for name in absent}
        in_use = {
            each.plugin
            for record in state.records.values()
            for allocations in record.allocations.values()
            for each in allocations.values()
        }.union(*(record.refused_by for record in state.records.values()))
        recent = {
            n for n, since in self._missing_since.items() if now - since < FORGET_AFTER_SECONDS
        }
        state.expect_plugins(plugins.keys() | recent | (absent & in_use))
        self.rounds.touch()


def _nearest(hints: Sequence[Hint], placed: ContainerPlacement, merged: Hint | None) -> Hint | None:
    """The container is already placed, so the best hint is the one closest to it."""
    home = frozenset(placed.memory_nodes) or (merged and merged.nodes) or frozenset()

    def rank(hint: Hint) -> tuple[int, bool, list[int]]:
        return len((hint.nodes or home) - home), not hint.preferred, sorted(hint.nodes or ())

    return min(hints, key=rank, default=merged)


@contextmanager
def _noting(errors: list[PluginError], failures: Counter | None = None) -> Iterator[None]:
    """Note a plugin's error and go on with the round, unless the plugin did not answer at all."""
    try:
        yield
    except PluginError as error:
        if failures:
            failures.inc()
        if isinstance(error, PluginUnavailableError):
            raise
        errors.append(error)
