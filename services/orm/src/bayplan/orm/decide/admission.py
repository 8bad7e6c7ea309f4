"""Decides where a container goes: look up its devices, plan, have plugins allocate, commit."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from msgspec import structs

from bayplan.common.errors import describe
from bayplan.common.kube.client import ApiError
from bayplan.common.kube.objects import Container, Pod
from bayplan.common.tracing import pod_span
from bayplan.node.claims import requests_used
from bayplan.orm import metrics
from bayplan.orm.decide.advice import Adviser
from bayplan.orm.decide.announcer import Announcer
from bayplan.orm.decide.grants import (
    choose_cpus,
    decision_for,
    grants_of,
    mistakes,
    pod_as_recorded,
)
from bayplan.orm.decide.locality import Found, Locator, may_have_devices
from bayplan.orm.decide.planning import PlacementRequest, plan, still_holds
from bayplan.orm.decide.slices import Slices
from bayplan.orm.plugins import protocol
from bayplan.orm.plugins.broker import Broker, is_built_in
from bayplan.orm.plugins.registry import PluginError, PluginUnavailableError
from bayplan.orm.state.node_state import NodeState
from bayplan.orm.state.records import Allocations, PlacementRefusedError, PodRecord, record_of
from bayplan.orm.state.workloads import Workloads
from bayplan.placement import Decision, Policy, Scope, pod_request


class Admission:
    """Decides one pod at a time, under the lock `turn`, and each within its deadline."""

    def __init__(
        self,
        state: NodeState,
        workloads: Workloads,
        broker: Broker,
        locator: Locator | None,
        slices: Slices | None,
        announcer: Announcer,
    ) -> None:
        self.turn = asyncio.Lock()
        self._state = state
        self._workloads = workloads
        self._broker = broker
        self._locator = locator
        self._slices = slices
        self._announcer = announcer
        self._adviser = Adviser(state, locator)

    async def patient_request_for(
        self, uid: str, name: str, *, starting: bool, deadline: float
    ) -> PlacementRequest | None:
        """`request_for`, but if the pod watch is a moment behind kubelet's, this waits for it."""
        request = self.request_for(uid, name, starting=starting)
        if (request or self._broker.expected) and not self._workloads.spec(uid):
            await self._workloads.await_spec(uid, deadline=_halfway(deadline))
            return self.request_for(uid, name, starting=starting)
        return request

    def request_for(
        self, uid: str, name: str, *, starting: bool, by_claim: bool = False
    ) -> PlacementRequest | None:
        """What to decide for a container. None if it gets no CPUs, or can keep those it has."""
        state, pod = self._state, self._workloads.pod(uid)
        before = state.records.get(uid)
        if pod and before and before.grants and not self._workloads.spec(uid):
            pod = pod_as_recorded(pod, before)
        if not pod or not (container := {c.name: c for c in pod.all_containers}.get(name)):
            return None
        running = self._workloads.running(uid)
        granted = before.grants if before else ()
        by_claim |= bool(granted) or any(each.guarded for each in running if each.name == name)
        if before and before.by_claim and not by_claim:
            return None  # Its siblings have claims, so it is in the shared pool in any mode.
        unlocated = before.unlocated if before else frozenset()
        holds = still_holds(state, uid, container, starting=starting)
        if holds and not (starting and name in unlocated) and by_claim == bool(granted):
            return None
        served = self._plugins_serve(pod)
        if not (by_claim or served or pod.qos_class == "Guaranteed"):
            return None
        # A change of mode takes nothing from a pod that already holds it.
        wanted = pod_request(pod, mode="all" if before and before.holds_any else state.mode)
        if not (by_claim or served or any(c.cpus or c.memory for c in wanted.containers)):
            return None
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
            by_claim=by_claim,
            grants=granted,
        )

    async def place(
        self,
        request: PlacementRequest,
        *,
        deadline: float,
        claims_deadline: float | None = None,
        make_room: Callable[[], Awaitable[bool]] | None = None,
    ) -> None:
        """Decide and commit. Raises PlacementRefusedError.

        Before a refusal, `make_room` is called; if it frees anything, the pod is planned again.
        """
        uid, name = request.pod.node_uid, request.container
        # Before taking the lock, so that a slow API server holds up no other pod.
        unread = await self._read_claims(request, claims_deadline or deadline)
        async with self.turn:
            if self._state.records.get(uid) is not request.before:
                # The pod was decided while this request waited.
                renewed = self.request_for(
                    uid, name, starting=request.starting, by_claim=request.by_claim
                )
                if not renewed:
                    return
                grants = renewed.grants or request.grants
                request = replace(renewed, claims=request.claims, grants=grants)
            with pod_span("orm.place", uid, {"k8s.container.name": name}) as span:
                decide = self._decide_by_claim if request.by_claim else self._decide
                if unread and not request.grants:
                    record = self._refusal(request, unread)
                else:
                    record = await decide(request, deadline)
                    if not record.decision.admitted and make_room and await make_room():
                        record = await decide(request, deadline)
                self._commit(record)
                self._announcer.decided(request, record, span)
        if not (record.decision.admitted or request.optional):
            fits = " or ".join(await self._adviser.advise(request, record.decision, deadline))
            advice = f". It would fit with {fits}" if fits else ""
            raise PlacementRefusedError(record.decision.reason + advice)

    async def _read_claims(self, request: PlacementRequest, deadline: float) -> str:
        """Fill in the request's grants, if it needs them. Returns why that failed, if it did."""
        pod = request.pod
        if not request.by_claim or request.grants:
            return ""
        if not (self._slices and self._workloads.spec(pod.node_uid)):
            return "the pod's claims are not known, since the API server has not shown the pod"
        names = {claim for each in pod.all_containers for claim in requests_used(pod, each.name)}
        try:
            async with asyncio.timeout_at(deadline):
                request.claims = await self._slices.claims(pod, sorted(names))
            request.grants = grants_of(pod, request.claims, self._slices.node_name)
        except (ApiError, TimeoutError) as error:
            return f"the pod's claims cannot be read: {describe(error)}"
        except PlacementRefusedError as error:
            return str(error)
        return ""

    async def _decide_by_claim(self, request: PlacementRequest, deadline: float) -> PodRecord:
        """The scheduler has chosen the NUMA nodes, so devices are looked up only to check it."""
        found = await self._locate(request, deadline)
        try:
            grants = choose_cpus(self._state, request)
        except PlacementRefusedError as error:
            return self._refusal(request, str(error))
        decision = decision_for(self._state, request, grants)
        decision = replace(decision, flags=(*decision.flags, *found.late, *found.unknown))
        record = record_of(request.pod, decision, self._state.records.get(request.pod.node_uid))
        if self._workloads.spec(record.uid):
            record = structs.replace(record, mistakes=tuple(mistakes(request, grants)))
        return structs.replace(record, by_claim=True, grants=grants, unlocated=frozenset())

    def _refusal(self, request: PlacementRequest, reason: str) -> PodRecord:
        policy = self._state.settings.topology_policy.value
        decision = Decision(admitted=False, reason=reason, topology_policy=policy)
        record = record_of(request.pod, decision, self._state.records.get(request.pod.node_uid))
        return structs.replace(record, by_claim=request.by_claim)

    async def _locate(self, request: PlacementRequest, deadline: float) -> Found:
        pod = request.pod
        if not self._locator or (self._workloads.spec(pod.node_uid) and not may_have_devices(pod)):
            return Found()
        found = await self._locator.locate(pod, request.claims, deadline=deadline)
        request.devices = found.devices
        if len(self._state.machine.numa_nodes) > 1:
            found.unknown = [
                f"the NUMA node of container {name}'s {resource} is unknown, so it may be far away"
                for name, devices in found.devices.items()
                for resource in dict.fromkeys(d.resource for d in devices if not d.numa_nodes)
            ]
        return found

    def _plugins_serve(self, pod: Pod) -> bool:
        if self._state.mode == "observe" or protocol.is_left_out(pod):
            return False
        return any(self._broker.serves(container) for container in pod.all_containers)

    async def _decide(self, request: PlacementRequest, deadline: float) -> PodRecord:
        pod, flags = request.pod, list[str]()
        whole = self._workloads.spec(pod.node_uid) is not None
        if not whole:
            flags.append("decided from what the runtime gave: the API server had not shown the pod")
        found = await self._locate(
            request, _halfway(deadline) if self._plugins_serve(pod) else deadline
        )
        late, gaps = found.late, [*found.late, *found.unlisted]
        if not gaps and any(request.devices.values()):
            request.afresh = request.unlocated
        before = self._state.records.get(pod.node_uid)
        allocations = dict(before.allocations) if before else {}
        try:
            decision = await self._negotiate(request, allocations, late, deadline, whole=whole)
        except PluginError as error:
            decision = self._refusal(request, str(error)).decision
        if late:
            metrics.ADD_POD_TIMEOUTS.inc()
        flags += (*gaps, *late, *found.unknown)
        decision = replace(decision, flags=(*dict.fromkeys(flags), *decision.flags))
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
        """Store a decision. A refusal never replaces an admission."""
        before = self._state.records.get(record.uid)
        if record.decision.admitted:
            self._state.commit(record)
        elif before and before.decision.admitted:
            # Its running containers keep what they have.
            reason, plugins = record.decision.reason, record.plugins
            self._state.commit(structs.replace(before, refused_change=reason, plugins=plugins))
        else:
            self._broker.owe_removal(record.uid, record.plugins)
            decision = record.decision
            if before and before.decision.reason == decision.reason:
                decision = replace(decision, would_fit=before.decision.would_fit)
            refusal = structs.replace(
                record, decision=decision, allocations={}, plugins=frozenset()
            )
            self._state.commit(refusal)


def _halfway(deadline: float) -> float:
    return (asyncio.get_running_loop().time() + deadline) / 2


@contextmanager
def _doing_without(late: list[str]) -> Iterator[None]:
    """Go on if a resource plugin does not answer, and add a sentence about it to `late`."""
    try:
        yield
    except PluginUnavailableError as error:
        late.append(f"decided without a plugin, which will be asked again: {error}")
