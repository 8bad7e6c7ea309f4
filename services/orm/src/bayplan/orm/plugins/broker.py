"""Asks plugins for hints and allocations on a container's behalf."""

from collections.abc import Iterable, Mapping, Sequence

from bayplan.common.kube.objects import Container, Pod
from bayplan.orm.book import Book
from bayplan.orm.plugins import protocol
from bayplan.orm.plugins.protocol import Ask
from bayplan.orm.plugins.registry import (
    Plugin,
    PluginError,
    PluginRegistry,
    PluginUnavailableError,
)
from bayplan.orm.records import Allocations
from bayplan.placement import ContainerPlacement, Hint
from bayplan.wire import resourceplugin_v1alpha1_pb2 as api

MAX_OWED_REMOVALS = 1024


def is_built_in(placed: ContainerPlacement, resource: str) -> bool:
    return bool({"cpu": placed.cpus, "memory": placed.memory}.get(resource))


class Broker:
    """A `deadline` means that a container is waiting, so an unresponsive plugin is passed over."""

    def __init__(self, registry: PluginRegistry, book: Book, name_map: Mapping[str, str]) -> None:
        self.registry = registry
        self.name_map = name_map
        self._book = book

    @property
    def expected(self) -> set[str]:
        """A plugin that is restarting keeps its resource; a built-in one must not step in."""
        return self._book.plugins.keys() | self.registry.plugins.value.keys()

    def asks(self, pod: Pod, container: Container) -> dict[str, Ask]:
        """By plugin. Raises PluginError."""
        expected = self.expected
        if not any(self.name_map.get(n, n) in expected for n in container.resources.requested):
            return {}
        asks = protocol.asks_of(container, self.name_map)
        return {name: asks[name] for name in sorted(asks.keys() & expected)}

    async def hints(
        self, pod: Pod, container: str, name: str, ask: Ask, deadline: float | None
    ) -> Sequence[Hint] | None:
        """Raises PluginError."""
        record = self._book.records.get(pod.node_uid)
        held = record.allocations.get(container, {}).get(name) if record else None
        if held and protocol.satisfies(held, ask):
            return held.hints
        plugin = await self._reach(name, pod, deadline)
        if not plugin.options.with_topology_alignment or not ask.quantity:
            return None
        request = protocol.resource_request(pod, container, name, ask)
        reply = await plugin.call("GetTopologyHints", request, deadline=deadline)
        return protocol.parse_hints(reply.resource_hints.get(name)) if reply else None

    async def allocate(
        self,
        pod: Pod,
        container: str,
        name: str,
        ask: Ask,
        hint: Hint | None,
        deadline: float | None,
    ) -> Allocations:
        """Raises PluginError."""
        plugin = await self._reach(name, pod, deadline)
        aligned = hint if plugin.options.with_topology_alignment else None
        # Hints are asked for under the container's own name, and allocations under the plugin's.
        request = protocol.resource_request(pod, container, name, ask._replace(name=name), aligned)
        if (reply := await plugin.call("Allocate", request, deadline=deadline)) is None:
            raise PluginError(f"the {name} plugin does not implement Allocate")
        return protocol.parse_allocations(name, reply.allocation_result)

    def owe_removal(self, uid: str, plugins: Iterable[str]) -> None:
        """The keeper makes the calls, so that a dead plugin holds up nothing."""
        for name in self.expected.intersection(plugins):
            if uid not in (owed := self._book.plugins.get(name, ())):
                self._book.plugins[name] = (*owed, uid)[-MAX_OWED_REMOVALS:]
                self._book.changes.touch()

    async def remove(self, plugin: Plugin, uid: str, deadline: float | None = None) -> None:
        await plugin.call("RemovePod", api.RemovePodRequest(pod_uid=uid), deadline=deadline)
        if uid in (owed := self._book.plugins.get(plugin.name, ())):
            self._book.plugins[plugin.name] = tuple(each for each in owed if each != uid)
            self._book.changes.touch()

    async def _reach(self, name: str, pod: Pod, deadline: float | None) -> Plugin:
        plugin = self.registry.plugins.value.get(name)
        if not plugin or (deadline and not plugin.responsive):
            raise PluginUnavailableError(f"the {name} plugin is not answering")
        # Left for later, the removal after a refusal would undo this new try.
        if pod.node_uid in self._book.plugins.get(name, ()):
            await self.remove(plugin, pod.node_uid, deadline)
        return plugin
