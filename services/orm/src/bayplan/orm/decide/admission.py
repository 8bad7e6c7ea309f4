"""Decides where a container goes: look up its devices, plan, have plugins allocate, commit."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from msgspec import structs

from bayplan.common.errors import describe
from bayplan.common.kube.client import ApiError
from bayplan.common.kube.objects import Pod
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
from bayplan.orm.decide.negotiation import Negotiation
from bayplan.orm.decide.planning import PlacementRequest, refusal, still_holds
from bayplan.orm.decide.slices import Slices
from bayplan.orm.plugins import protocol
from bayplan.orm.plugins.broker import Broker
from bayplan.orm.state.node_state import NodeState
from bayplan.orm.state.records import PlacementRefusedError, PodRecord, record_of
from bayplan.orm.state.workloads import ENDING, Workloads
from bayplan.placement import pod_request
from bayplan.placement.pages import overpromised


@dataclass(eq=False)
class Admission:
    """Decides one pod at a time, under the lock `turn`, and each within its deadline."""

    state: NodeState
    workloads: Workloads
    broker: Broker
    locator: Locator | None
    slices: Slices | None
    announcer: Announcer

    def __post_init__(self) -> None:
        self.turn = asyncio.Lock()
        self._adviser = Adviser(self.state, self.locator)

    async def patient_request_for(
        self, uid: str, name: str, *, starting: bool, deadline: float
    ) -> PlacementRequest | None:
        """`request_for`, but if the pod watch is a moment behind kubelet's, this waits for it."""
        request = self.request_for(uid, name, starting=starting)
        if (request or self.broker.expected) and not self.workloads.spec(uid):
            await self.workloads.await_spec(uid, deadline=_halfway(deadline))
            return self.request_for(uid, name, starting=starting)
        return request

    def request_for(
        self, uid: str, name: str, *, starting: bool, by_claim: bool = False
    ) -> PlacementRequest | None:
        """What to decide for a container. None if it gets no CPUs, or can keep those it has."""
        state, pod = self.state, self.workloads.pod(uid)
        before = state.records.get(uid)
        if pod and before and before.grants and not self.workloads.spec(uid):
            pod = pod_as_recorded(pod, before)
        if not pod or not (container := {c.name: c for c in pod.all_containers}.get(name)):
            return None
        running = self.workloads.running(uid)
        granted = before.grants if before else ()
        by_claim |= bool(granted) or any(each.guarded for each in running if each.name == name)
        if before and before.by_claim and not by_claim:
            return None  # Its siblings have claims, so it is in the shared pool in any mode.
        unlocated = before.unlocated if before else frozenset()
        holds = still_holds(state, uid, container, starting=starting)
        if holds and not (starting and name in unlocated) and by_claim == bool(granted):
            return None
        # The runtime does not show what a pod asks of plugins.
        awaits = before and before.refused_by and not self.workloads.spec(uid)
        served = self._plugins_serve(pod) or (awaits and state.mode != "observe")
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
        try:
            request, unread = await self._with_claims(request, claims_deadline or deadline), ""
        except PlacementRefusedError as error:
            unread = str(error)
        async with self.turn:
            if self.state.records.get(uid) is not request.before:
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
                    request, record = await decide(request, deadline)
                    if not record.decision.admitted and make_room and await make_room():
                        request, record = await decide(request, deadline)
                self._commit(record)
                self.announcer.decided(request, record, span)
        if not (record.decision.admitted or request.optional):
            fits = " or ".join(await self._adviser.advise(request, record.decision, deadline))
            advice = f". It would fit with {fits}" if fits else ""
            raise PlacementRefusedError(record.decision.reason + advice)

    async def _with_claims(self, request: PlacementRequest, deadline: float) -> PlacementRequest:
        """The request with its grants, if it needs them. Raises PlacementRefusedError."""
        pod = request.pod
        if not request.by_claim or request.grants:
            return request
        if not (self.slices and self.workloads.spec(pod.node_uid)):
            raise PlacementRefusedError(
                "the pod's claims are not known, since the API server has not shown the pod"
            )
        names = {claim for each in pod.all_containers for claim in requests_used(pod, each.name)}
        try:
            async with asyncio.timeout_at(deadline):
                read = await self.slices.claims(pod, sorted(names - request.claims.keys()))
        except (ApiError, TimeoutError) as error:
            reason = f"the pod's claims cannot be read: {describe(error)}"
            raise PlacementRefusedError(reason) from None
        claims = {n: each for n, each in sorted({**request.claims, **read}.items()) if n in names}
        grants = grants_of(pod, claims, self.slices.node_name)
        return replace(request, claims=claims, grants=grants)

    async def _decide_by_claim(
        self, request: PlacementRequest, deadline: float
    ) -> tuple[PlacementRequest, PodRecord]:
        """The scheduler has chosen the NUMA nodes, so devices are looked up only to check it."""
        state, uid = self.state, request.pod.node_uid
        found = await self._locate(request, deadline)
        request, before = replace(request, devices=found.devices), state.records.get(uid)
        ending = any(self.workloads.presence(other) in ENDING for other in state.records)
        try:
            grants = choose_cpus(state, request, others_ending=ending)
        except PlacementRefusedError as error:
            return request, self._refusal(request, str(error))
        decision = decision_for(state, request, grants)
        if not (before and before.holds_any) and (
            twice := overpromised(state.machine, state.settings, state.others(uid), decision)
        ):
            return request, self._refusal(request, twice)
        decision = replace(decision, flags=(*decision.flags, *found.late, *found.unknown))
        record = record_of(request.pod, decision, before)
        if self.workloads.spec(uid):
            record = structs.replace(record, mistakes=tuple(mistakes(request, grants)))
        return request, structs.replace(
            record,
            by_claim=True,
            grants=grants,
            unlocated=frozenset(),
            pci_devices=record.pci_devices | found.pci_devices,
        )

    def _refusal(self, request: PlacementRequest, reason: str) -> PodRecord:
        before = self.state.records.get(request.pod.node_uid)
        record = record_of(request.pod, refusal(self.state, reason), before)
        return structs.replace(record, by_claim=request.by_claim)

    async def _locate(self, request: PlacementRequest, deadline: float) -> Found:
        pod = request.pod
        if not self.locator or (self.workloads.spec(pod.node_uid) and not may_have_devices(pod)):
            return Found()
        found = await self.locator.locate(pod, request.claims, deadline=deadline)
        if len(self.state.machine.numa_nodes) > 1:
            found.unknown = [
                f"the NUMA node of container {name}'s {resource} is unknown, so it may be far away"
                for name, devices in found.devices.items()
                for resource in dict.fromkeys(d.resource for d in devices if not d.numa_nodes)
            ]
        return found

    def wants_anything(self, pod: Pod) -> bool:
        """Whether the pod asks for CPUs, memory or a plugin's resource, whatever it holds now."""
        wanted = pod_request(pod, mode=self.state.mode).containers
        return self._plugins_serve(pod) or any(each.cpus or each.memory for each in wanted)

    def _plugins_serve(self, pod: Pod) -> bool:
        if self.state.mode == "observe" or protocol.is_left_out(pod):
            return False
        return any(self.broker.serves(container) for container in pod.all_containers)

    async def _decide(
        self, request: PlacementRequest, deadline: float
    ) -> tuple[PlacementRequest, PodRecord]:
        """Gives the request with what was learnt for it, and the pod's new record."""
        pod, flags = request.pod, list[str]()
        whole = self.workloads.spec(pod.node_uid) is not None
        if not whole:
            flags.append("decided from what the runtime gave: the API server had not shown the pod")
        found = await self._locate(
            request, _halfway(deadline) if self._plugins_serve(pod) else deadline
        )
        gaps = [*found.late, *found.unlisted]
        afresh = request.unlocated if not gaps and any(found.devices.values()) else ()
        located = replace(request, devices=found.devices, afresh=afresh)
        exchange = Negotiation(self.state, self.broker, located, deadline)
        decision, request = await exchange.decide(whole=whole), exchange.request
        if found.late or exchange.late:
            metrics.ADD_POD_TIMEOUTS.inc()
        flags += (*gaps, *exchange.late, *found.unknown)
        decision = replace(decision, flags=(*dict.fromkeys(flags), *decision.flags))
        record = record_of(pod, decision, self.state.records.get(pod.node_uid))
        planned = {each.name for each in request.to_plan}
        unlocated = (
            record.unlocated | planned if gaps else record.unlocated - (request.unlocated & planned)
        )
        return request, structs.replace(
            record,
            allocations=exchange.allocations,
            plugins=record.plugins.union(*request.hints.values()),
            refused_by=frozenset(() if decision.admitted else exchange.refused_by),
            unlocated=frozenset(name for name in unlocated if record.placement(name)),
            pci_devices=record.pci_devices | found.pci_devices,
        )

    def _commit(self, record: PodRecord) -> None:
        """Store a decision. A refusal never replaces an admission."""
        before = self.state.records.get(record.uid)
        if record.decision.admitted:
            self.state.commit(record)
        elif before and before.decision.admitted:
            # Its running containers keep what they have.
            kept = structs.replace(before, plugins=record.plugins, refused_by=record.refused_by)
            self.state.commit(structs.replace(kept, refused_change=record.decision.reason))
        else:
            self.broker.owe_removal(record.uid, record.plugins)
            decision = record.decision
            if before and before.decision.reason == decision.reason:
                decision = replace(decision, would_fit=before.decision.would_fit)
            refused = structs.replace(
                record, decision=decision, allocations={}, plugins=frozenset()
            )
            self.state.commit(refused)


def _halfway(deadline: float) -> float:
    return (asyncio.get_running_loop().time() + deadline) / 2
