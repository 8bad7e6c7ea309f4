"""Plans a pod with its resource plugins: asks each for hints, plans, and has each allocate."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from bayplan.common.kube.objects import Container
from bayplan.orm.decide.planning import PlacementRequest, plan, refusal
from bayplan.orm.plugins import protocol
from bayplan.orm.plugins.broker import Broker, is_built_in
from bayplan.orm.plugins.registry import PluginError, PluginUnavailableError
from bayplan.orm.state.node_state import NodeState
from bayplan.placement import ContainerPlacement, Decision, Policy, Scope


class Negotiation:
    """One exchange with the plugins. After `decide`, its attributes say what came of it.

    A plugin that does not answer is done without, unless it had a part in the pod's last refusal.
    """

    def __init__(
        self, state: NodeState, broker: Broker, request: PlacementRequest, deadline: float
    ) -> None:
        self.request = request
        """With the hints that have been given."""
        before = state.records.get(request.pod.node_uid)
        self.allocations = dict(before.allocations) if before else {}
        self.late: list[str] = []
        """A sentence for each plugin that was done without."""
        self.refused_by = set(before.refused_by if before else ())
        """The plugins that have a part in the decision, if it is a refusal."""
        self._awaited = frozenset(self.refused_by)
        self._last_reason = (before.refused_change or before.decision.reason) if before else ""
        self._complaints: list[str] = []
        self._state = state
        self._broker = broker
        self._deadline = deadline

    async def decide(self, *, whole: bool) -> Decision:
        """Plugins are asked only about a pod whose `whole` spec is known."""
        try:
            if self._awaited and not whole:
                return refusal(self._state, self._last_reason)
            return await self._negotiate(whole)
        except PluginUnavailableError as error:
            flag = f"it stays refused until the plugin that refused it answers: {error}"
            return replace(refusal(self._state, self._last_reason), flags=(flag,))
        except PluginError as error:
            return refusal(self._state, str(error))

    async def _negotiate(self, whole: bool) -> Decision:
        """Containers go in turn, since a plugin's hints depend on what it gave the one before."""
        pod, state = self.request.pod, self._state
        # Fixed for the whole exchange, so that the plans agree about earlier containers.
        others = state.others(pod.node_uid)
        asks = {each.name: self._asks(each) for each in self.request.to_plan}
        unhinted = {name: dict.fromkeys(asked) for name, asked in asks.items()}
        self.request = replace(self.request, hints=unhinted)
        served = [name for name in asks if asks[name] and whole and not protocol.is_left_out(pod)]
        if not served:
            return plan(state, self.request, others)
        policy = self.request.wanted.topology_policy
        aligning = bool(policy) or state.settings.topology_policy is not Policy.NONE
        together = state.settings.topology_scope is Scope.POD
        for batch in [served] if together else [[name] for name in served]:
            for name in batch if aligning else ():
                for plugin, ask in asks[name].items():
                    await self._gather_hints(name, plugin, ask)
            decision = plan(state, self.request, others)
            if not decision.admitted:
                hinted = (each for name in served for each in self.request.hints[name].items())
                self.refused_by.update(plugin for plugin, hints in hinted if hints is not None)
                return replace(decision, reason="; ".join([decision.reason, *self._complaints]))
            for placed in (each for each in decision.containers if each.name in batch):
                for plugin, ask in asks[placed.name].items():
                    await self._allocate(placed, plugin, ask)
        return replace(decision, flags=(*self._complaints, *decision.flags))

    async def _gather_hints(self, name: str, plugin: str, ask: protocol.Ask) -> None:
        with self._doing_without(plugin):
            try:
                hints = await self._broker.hints(
                    self.request.pod, name, plugin, ask, self._deadline
                )
            except PluginUnavailableError:
                raise
            except PluginError as error:
                hints = ()  # As if nothing fitted, so the policy decides what that means.
                self._complaints.append(str(error))
            self.request = self.request.with_hints(name, plugin, hints)

    async def _allocate(self, placed: ContainerPlacement, plugin: str, ask: protocol.Ask) -> None:
        held = self.allocations[placed.name] = dict(self.allocations.get(placed.name, {}))
        if protocol.satisfies(held.get(plugin), ask):
            return
        held.pop(plugin, None)
        pod, hint = self.request.pod, placed.hints.get(plugin)
        try:
            with self._doing_without(plugin):
                held |= await self._broker.allocate(
                    pod, placed.name, plugin, ask, hint, self._deadline
                )
        except PluginError:
            self.refused_by.add(plugin)
            raise

    def _asks(self, container: Container) -> dict[str, protocol.Ask]:
        """A container that holds built-in CPUs or memory keeps them when a plugin arrives."""
        placed = self._state.placement(self.request.pod.node_uid, container.name)
        asks = self._broker.asks(container)
        return {
            name: ask for name, ask in asks.items() if not (placed and is_built_in(placed, name))
        }

    @contextmanager
    def _doing_without(self, plugin: str) -> Iterator[None]:
        try:
            yield
        except PluginUnavailableError as error:
            if plugin in self._awaited:
                raise
            self.late.append(f"decided without a plugin, which will be asked again: {error}")
