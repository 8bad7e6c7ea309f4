"""Asks plugins for hints and allocations on a container's behalf."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from bayplan.common.kube.objects import Container, Pod
from bayplan.orm.plugins import protocol
from bayplan.orm.plugins.protocol import Ask
from bayplan.orm.plugins.registry import (
    PluginClient,
    PluginError,
    PluginRegistry,
    PluginUnavailableError,
)
from bayplan.orm.state.node_state import NodeState
from bayplan.orm.state.records import Allocations
from bayplan.placement import ContainerPlacement, Hint
from bayplan.wire import resourceplugin_v1alpha1_pb2 as api


def is_built_in(placed: ContainerPlacement, resource: str) -> bool:
    return bool({"cpu": placed.cpus, "memory": placed.memory}.get(resource))


@dataclass(eq=False)
class Broker:
    """Makes the calls to resource plugins that concern one container.

    A `deadline` means that the container is waiting, so an unresponsive plugin is passed over.
    """

    registry: PluginRegistry
    state: NodeState
    name_map: Mapping[str, str]

    @property
    def expected(self) -> set[str]:
        """The names of plugins that are registered, or are restarting and keep their resource."""
        return self.state.plugins.keys() | self.registry.plugins.value.keys()

    def serves(self, container: Container) -> bool:
        requested = (self.name_map.get(name, name) for name in container.resources.requested)
        return not self.expected.isdisjoint(requested)

    def asks(self, container: Container) -> dict[str, Ask]:
        """What the container requests of each expected plugin. Raises PluginError."""
        asks = protocol.asks_of(container, self.name_map) if self.serves(container) else {}
        return {name: asks[name] for name in sorted(asks.keys() & self.expected)}

    async def hints(
        self, pod: Pod, container: str, name: str, ask: Ask, deadline: float | None
    ) -> Sequence[Hint] | None:
        """Raises PluginError."""
        record = self.state.records.get(pod.node_uid)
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
        """`PluginSync` calls RemovePod later, so that a dead plugin holds up nothing."""
        for name in self.expected.intersection(plugins):
            self.state.owe_removal(name, uid)

    async def remove(self, plugin: PluginClient, uid: str, deadline: float | None = None) -> None:
        await plugin.call("RemovePod", api.RemovePodRequest(pod_uid=uid), deadline=deadline)
        self.state.settle_removal(plugin.name, uid)

    async def _reach(self, name: str, pod: Pod, deadline: float | None) -> PluginClient:
        plugin = self.registry.plugins.value.get(name)
        if not plugin or (deadline and not plugin.responsive):
            raise PluginUnavailableError(f"the {name} plugin is not answering")
        # Left for later, the removal after a refusal would undo this new try.
        if pod.node_uid in self.state.plugins.get(name, ()):
            await self.remove(plugin, pod.node_uid, deadline)
        return plugin
