"""Decides where a container goes: look up its devices, plan, have plugins allocate, commit."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from msgspec import structs

from bayplan.common.kube.objects import Container, Pod
from bayplan.common.tracing import pod_span
from bayplan.orm import metrics
from bayplan.orm.decide.announcer import Announcer
from bayplan.orm.decide.locality import Locator, may_have_devices
from bayplan.orm.decide.planning import PlacementRequest, plan, still_holds
from bayplan.orm.plugins import protocol
from bayplan.orm.plugins.broker import Broker, is_built_in
from bayplan.orm.plugins.registry import PluginError, PluginUnavailableError
from bayplan.orm.state.node_state import NodeState
from bayplan.orm.state.records import Allocations, PlacementRefusedError, PodRecord, record_of
from bayplan.orm.state.workloads import Workloads
from bayplan.placement import Decision, Policy, Scope, pod_request


class Admission:
    """One pod at a time, each within its deadline. A pod that asks for nothing never waits."""

    def __init__(
        self,
        state: NodeState,
        workloads: Workloads,
        broker: Broker,
        locator: Locator | None,
        announcer: Announcer,
    ) -> None:
        self.turn = asyncio.Lock()
        self._state = state
        self._workloads = workloads
        self._broker = broker
        self._locator = locator
        self._announcer = announcer

    async def patient_request_for(
        self, uid: str, name: str, *, starting: bool, deadline: float
    ) -> PlacementRequest | None:
        """`request_for`, but if the pod watch is a moment behind kubelet's, this waits for it."""
        request = self.request_for(uid, name, starting=starting)
        if (request or self._broker.expected) and not self._workloads.spec(uid):
            await self._workloads.await_spec(uid, deadline=_halfway(deadline))
            return self.request_for(uid, name, starting=starting)
        return request

    def request_for(self, uid: str, name: str, *, starting: bool) -> PlacementRequest | None:
        """None if the container needs no place, or has one that still holds."""
        state, pod = self._state, self._workloads.pod(uid)
        if not pod or not (container := {c.name: c for c in pod.all_containers}.get(name)):
            return None
        before = state.records.get(uid)
        unlocated = before.unlocated if before else frozenset()
        holds = still_holds(state, uid, container, starting=starting)
        if holds and not (starting and name in unlocated):
            return None
        served = self._plugins_serve(pod)
        if pod.qos_class != "Guaranteed" and not served:
            return None
        # A change of mode takes nothing from a pod that already holds it.
        wanted = pod_request(pod, mode="all" if before and before.holds_any else state.mode)
        if not (served or any(each.cpus or each.memory for each in wanted.containers)):
            return None
        running = self._workloads.running(uid)
        return PlacementRequest(
            pod=pod,
            container=name,
            starting=starting,
            wanted=wanted,
            before=before,
            running={each.name for each in running},
            exempt={each.name for each in running if each.id in state.exempt},
            unlocated=unlocated - {e.name for e in running if not starting or e.name != name},
            optional=holds,
        )

    async def place(
        self,
        request: PlacementRequest,
        *,
        deadline: float,
        make_room: Callable[[], Awaitable[bool]] | None = None,
    ) -> None:
        """Raises PlacementRefusedError, unless `make_room` frees something and it then fits."""
        uid, name = request.pod.node_uid, request.container
        async with self.turn:
            if self._state.records.get(uid) is not request.before:
                # The pod was decided while this request waited for its turn.
                if not (renewed := self.request_for(uid, name, starting=request.starting)):
                    return
                request = renewed
            with pod_span("orm.place", uid, {"k8s.container.name": name}) as span:
                record = await self._decide(request, deadline)
                if not record.decision.admitted and make_room and await make_room():
                    record = await self._decide(request, deadline)
                self._commit(record)
                self._announcer.decided(request, record.decision, span)
        if not (record.decision.admitted or request.optional):
            fits = " or ".join(record.decision.would_fit)
            advice = f". It would fit with {fits}" if fits else ""
            raise PlacementRefusedError(record.decision.reason + advice)

    def _plugins_serve(self, pod: Pod) -> bool:
        if self._state.mode == "observe" or protocol.is_left_out(pod):
            return False
        return any(self._broker.serves(container) for container in pod.all_containers)

    async def _decide(self, request: PlacementRequest, deadline: float) -> PodRecord:
        pod, flags = request.pod, list[str]()
        whole = self._workloads.spec(pod.node_uid) is not None
        if not whole:
            flags.append("decided from what the runtime gave: the API server had not shown the pod")
        late: list[str] = []
        gaps: list[str] = []
        if self._locator and (not whole or may_have_devices(pod)):
            until = _halfway(deadline) if self._plugins_serve(pod) else deadline
            found = await self._locator.locate(pod, deadline=until)
            request.devices, late, gaps = found.devices, found.late, [*found.late, *found.unlisted]
        if not gaps and any(request.devices.values()):
            request.afresh = request.unlocated
        before = self._state.records.get(pod.node_uid)
        allocations = dict(before.allocations) if before else {}
        try:
            decision = await self._negotiate(request, allocations, late, deadline, whole=whole)
        except PluginError as error:
            policy = self._state.settings.topology_policy.value
            decision = Decision(admitted=False, reason=str(error), topology_policy=policy)
        if late:
            metrics.ADD_POD_TIMEOUTS.inc()
        decision = replace(decision, flags=(*dict.fromkeys(flags + gaps + late), *decision.flags))
        record = record_of(pod, decision, before)
        planned = {each.name for each in request.to_plan}
        unlocated = (
            record.unlocated | planned if gaps else record.unlocated - (request.unlocated & planned)
        )
        return structs.replace(
            record,
            allocations=allocations,
            plugins=record.plugins.union(*request.hints.values()),
            unlocated=frozenset(name for name in unlocated if record.placement(name)),
        )

    async def _negotiate(
        self,
        request: PlacementRequest,
        allocations: dict[str, Allocations],
        late: list[str],
        deadline: float,
        *,
        whole: bool,
    ) -> Decision:
        """Plan with resource plugins' hints, and have them allocate. Fills in `allocations`.

        Containers go in turn, since a plugin's hints depend on what it has given the one before.
        """
        pod, state = request.pod, self._state
        # Fixed for the whole exchange, so that the plans agree about earlier containers.
        others = state.others(pod.node_uid)
        asks = {each.name: self._asks(pod, each) for each in request.to_plan}
        request.hints = {name: dict.fromkeys(asked) for name, asked in asks.items()}
        served = [name for name in asks if asks[name] and whole and not protocol.is_left_out(pod)]
        if not served:
            return plan(state, request, others)
        policy = request.wanted.topology_policy
        aligning = bool(policy) or state.settings.topology_policy is not Policy.NONE
        together = state.settings.topology_scope is Scope.POD
        complaints: list[str] = []
        for batch in [served] if together else [[name] for name in served]:
            for name in batch if aligning else ():
                for plugin, ask in asks[name].items():
                    try:
                        with _doing_without(late):
                            hints = await self._broker.hints(pod, name, plugin, ask, deadline)
                            request.hints[name][plugin] = hints
                    except PluginError as error:
                        # As if nothing fitted, so the policy decides what that means.
                        request.hints[name][plugin] = ()
                        complaints.append(str(error))
            decision = plan(state, request, others)
            if not decision.admitted:
                return replace(decision, reason="; ".join([decision.reason, *complaints]))
            for placed in (each for each in decision.containers if each.name in batch):
                held = allocations[placed.name] = dict(allocations.get(placed.name, {}))
                for plugin, ask in asks[placed.name].items():
                    if not protocol.satisfies(held.get(plugin), ask):
                        held.pop(plugin, None)
                        with _doing_without(late):
                            held |= await self._broker.allocate(
                                pod, placed.name, plugin, ask, placed.hints.get(plugin), deadline
                            )
        return replace(decision, flags=(*complaints, *decision.flags))

    def _asks(self, pod: Pod, container: Container) -> dict[str, protocol.Ask]:
        """A container that holds built-in CPUs or memory keeps them when a plugin arrives."""
        placed = self._state.placement(pod.node_uid, container.name)
        asks = self._broker.asks(container)
        return {
            name: ask for name, ask in asks.items() if not (placed and is_built_in(placed, name))
        }

    def _commit(self, record: PodRecord) -> None:
        before = self._state.records.get(record.uid)
        if record.decision.admitted:
            self._state.commit(record)
        elif before and before.decision.admitted:
            # Its running containers keep what they have.
            reason, plugins = record.decision.reason, record.plugins
            self._state.commit(structs.replace(before, refused_change=reason, plugins=plugins))
        else:
            self._broker.owe_removal(record.uid, record.plugins)
            self._state.commit(structs.replace(record, allocations={}, plugins=frozenset()))


def _halfway(deadline: float) -> float:
    return (asyncio.get_running_loop().time() + deadline) / 2


@contextmanager
def _doing_without(late: list[str]) -> Iterator[None]:
    try:
        yield
    except PluginUnavailableError as error:
        late.append(f"decided without a plugin, which will be asked again: {error}")
