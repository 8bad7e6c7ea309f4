"""What a program that embeds the ORM can ask of it."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from bayplan.api.report.v1.placements_pb2 import PlacementsReport, PluginResource
from bayplan.common.kube.objects import Container, Pod
from bayplan.orm.engine import Engine
from bayplan.orm.plugins import protocol
from bayplan.orm.state.records import PodRecord
from bayplan.placement import Hint


class Manager:
    """The handle on a running ORM, which `running_manager` gives.

    Records are immutable, so what it returns needs no copying.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @property
    def pods(self) -> dict[str, PodRecord]:
        """By UID: the pods that hold something, and those that were refused."""
        return dict(self._engine.state.records)

    def report(self) -> PlacementsReport:
        return self._engine.report()

    async def allocate(self, pod: Pod) -> PodRecord | None:
        """Plan a pod whole and hold the result until `remove_pod`. None if it asks for nothing.

        Pods that the runtime starts need no such call. Raises PlacementRefusedError.
        """
        await self._engine.allocate(pod)
        return self._engine.state.records.get(pod.node_uid)

    async def remove_pod(self, uid: str) -> None:
        """Undo `allocate`."""
        engine = self._engine
        if engine.workloads.introduced.pop(uid, None) and (record := engine.state.records.get(uid)):
            engine.reconciler.release(record)
            await engine.persist_and_enforce()

    async def update_allocated_resources(self) -> None:
        """Release ended pods, place new ones, reconcile with plugins and mend cgroups, now."""
        engine = self._engine
        await engine.reconciler.once()
        plugins = engine.broker.registry.plugins.value.values()
        await asyncio.gather(*(engine.syncs.of(plugin).round() for plugin in plugins))
        await engine.persist_and_enforce()

    async def topology_hints(
        self, pod: Pod, container: Container
    ) -> dict[str, Sequence[Hint] | None]:
        """What each plugin offers, by resource. Raises PluginError."""
        broker = self._engine.broker
        return {
            name: await broker.hints(pod, container.name, name, ask, None)
            for name, ask in broker.asks(container).items()
        }

    def topology_aware_resources(self, uid: str, container: str) -> list[PluginResource]:
        """What the plugins last said that the container holds."""
        record = self._engine.state.records.get(uid)
        return self._engine.syncs.held(record, container) if record else []

    def topology_aware_allocatable_resources(self) -> list[PluginResource]:
        return self._engine.syncs.allocatable()

    def requests_resource(self, container: Container, resource: str) -> bool:
        """By its own name or an alias, even at zero. Raises PluginError if it uses both."""
        return resource in protocol.asks_of(container, self._engine.broker.name_map)

    async def register_plugin(self, name: str, socket: Path, versions: Sequence[str]) -> None:
        """Raises PluginError."""
        await self._engine.broker.registry.register(name, socket, versions)

    def deregister_plugin(self, name: str) -> None:
        self._engine.broker.registry.deregister(name)
