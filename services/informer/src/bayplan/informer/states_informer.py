"""Runs the plugins of one node, and answers from what they know."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Self

from bayplan.common.aio.latest import Latest
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.kube.client import Json
from bayplan.common.kube.objects import Node
from bayplan.common.reports.view import ReportView
from bayplan.informer.callbacks import Callback, RegisterType, deliver
from bayplan.informer.cluster import Cluster
from bayplan.informer.objects import PodMeta
from bayplan.informer.plugin import Plugin, PluginContext, PluginState, Tenure
from bayplan.informer.plugins import DEFAULT_PLUGINS


class StatesInformer:
    """Follows one node inside `async with`. The getters give copies, or None until they know."""

    def __init__(
        self,
        cluster: Cluster,
        node_name: str,
        *,
        plugins: Mapping[str, Plugin] = DEFAULT_PLUGINS,
        tenure: Tenure | None = None,
    ) -> None:
        if not node_name or cluster.only_node not in ("", node_name):
            raise ValueError(f"node {node_name!r} is not one that this cluster follows")
        self._plugins = plugins
        self._unsynced = Latest(frozenset(plugins))
        self._callbacks: dict[RegisterType, dict[str, tuple[str, Callback]]] = {}
        self._tasks: Supervisor | None = None
        self.context = PluginContext(
            cluster=cluster,
            node_name=node_name,
            state=PluginState(lambda field: cluster.signals.send(field, node_name)),
            tenure=tenure or Tenure(),
            synced=lambda: None,
            all_synced=self.wait_for_sync,
        )

    async def __aenter__(self) -> Self:
        self._tasks = Supervisor()
        for name in self._plugins:
            self._tasks.start(name, self._run_plugin, name)
        for kind in self._callbacks:
            self._tasks.start("callbacks", self._deliver, kind)
        return self

    async def __aexit__(self, *outcome: object) -> None:
        tasks, self._tasks = self._tasks, None
        if tasks:
            await tasks.__aexit__(*outcome)

    @property
    def has_synced(self) -> bool:
        return not self._unsynced.value

    async def wait_for_sync(self, *plugins: str) -> None:
        """For the plugins named, or else for all."""
        await self._unsynced.until(lambda unsynced: unsynced.isdisjoint(plugins or self._plugins))

    def get_node(self) -> Node | None:
        return deepcopy(self.context.state.node)

    def get_node_slo(self) -> Json | None:
        """The spec, merged over its defaults."""
        return deepcopy(self.context.state.node_slo)

    def get_all_pods(self) -> list[PodMeta]:
        return deepcopy(list(self.context.state.pods))

    def get_node_topo(self) -> Json | None:
        return deepcopy(self.context.state.topology)

    def get_reports(self) -> dict[str, ReportView]:
        return deepcopy(dict(self.context.state.reports))

    def get_volume_name(self, namespace: str, name: str) -> str:
        return self.context.cluster.volume_name(namespace, name)

    def register_callback(
        self, kind: RegisterType, name: str, description: str, function: Callback
    ) -> None:
        """Raises ValueError for an unknown type or a name in use. Calls begin once synced."""
        kind = RegisterType(kind)
        callbacks = self._callbacks.setdefault(kind, {})
        if name in callbacks:
            raise ValueError(f"{kind.name} already has a callback named {name!r}")
        callbacks[name] = description, function
        if self._tasks and len(callbacks) == 1:
            self._tasks.start("callbacks", self._deliver, kind)
        self.context.cluster.signals.send(kind.value, self.context.node_name)

    async def _run_plugin(self, name: str) -> None:
        def synced() -> None:
            if name in self._unsynced.value:
                self._unsynced.set(self._unsynced.value - {name})

        await self._plugins[name](replace(self.context, synced=synced))
        synced()

    async def _deliver(self, kind: RegisterType) -> None:
        await self.wait_for_sync()
        await deliver(kind, self._callbacks[kind], self.context)
