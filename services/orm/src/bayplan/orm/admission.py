"""Decides where a container goes: look up, plan, have plugins allocate, commit."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import msgspec

from bayplan.common.kube.objects import Container, Pod
from bayplan.common.tracing import pod_span
from bayplan.orm import metrics
from bayplan.orm.announcer import Announcer
from bayplan.orm.book import Book, Question
from bayplan.orm.locality import Locator, may_have_devices
from bayplan.orm.plugins import protocol
from bayplan.orm.plugins.broker import Broker, is_built_in
from bayplan.orm.plugins.registry import PluginError, PluginUnavailableError
from bayplan.orm.records import Allocations, PlacementRefusedError, PodRecord
from bayplan.orm.workloads import Workloads, containers_of, is_static
from bayplan.placement import TOPOLOGY_POLICY_ANNOTATION, Decision, Policy, Scope

_LATER_REFUSAL = "a later change was refused"


class Admission:
    """One pod at a time, each within its deadline; a pod that asks for nothing never waits."""

    def __init__(
        self,
        book: Book,
        workloads: Workloads,
        broker: Broker,
        locator: Locator | None,
        announcer: Announcer,
    ) -> None:
        self.turn = asyncio.Lock()
        self._book = book
        self._workloads = workloads
        self._broker = broker
        self._locator = locator
        self._announcer = announcer

    def question(self, uid: str, container: str, *, starting: bool) -> Question | None:
        """None if the container needs no place, or has one that still holds."""
        if not (pod := self._workloads.pod(uid)):
            return None
        found = next((each for each in containers_of(pod) if each.name == container), None)
        if not found:
            return None
        record = self._book.records.get(uid)
        unlocated = record.unlocated if record else frozenset()
        covered = self._book.covers(uid, found, starting=starting)
        if covered and not (starting and container in unlocated):
            return None
        if not (self._book.asks(pod) or self._plugins_serve(pod)):
            return None
        running = [each for each in self._workloads.instances(uid).values() if each.running]
        return Question(
            pod=pod,
            container=container,
            running={each.name for each in running},
            exempt={each.name for each in running if each.id in self._book.exempt},
            unlocated=unlocated - {e.name for e in running if not starting or e.name != container},
            optional=covered,
        )

    async def place(
        self,
        uid: str,
        container: str,
        *,
        starting: bool,
        deadline: float,
        make_room: Callable[[], Awaitable[bool]] | None = None,
    ) -> None:
        """Raises PlacementRefusedError, unless `make_room` frees something and it then fits."""
        if self._broker.expected or self.question(uid, container, starting=starting):
            await self._workloads.await_spec(uid, deadline=_halfway(deadline))
        if not self.question(uid, container, starting=starting):
            return
        async with self.turn:
            if not (question := self.question(uid, container, starting=starting)):
                return
            with pod_span("orm.place", uid, {"k8s.container.name": container}) as span:
                record = await self._decide(question, deadline)
                if not record.decision.admitted and make_room and await make_room():
                    record = await self._decide(question, deadline)
                self._commit(record)
                self._announcer.decided(question, record.decision, span)
        if not (record.decision.admitted or question.optional):
            fits = " or ".join(record.decision.would_fit)
            advice = f". It would fit with {fits}" if fits else ""
            raise PlacementRefusedError(record.decision.reason + advice)

    def _plugins_serve(self, pod: Pod) -> bool:
        if self._book.mode == "observe" or protocol.is_left_out(pod):
            return False
        names, expected = self._broker.name_map, self._broker.expected
        requested = (name for each in containers_of(pod) for name in each.resources.requested)
        return bool(expected) and any(names.get(name, name) in expected for name in requested)

    async def _decide(self, question: Question, deadline: float) -> PodRecord:
        pod, flags = question.pod, list[str]()
        whole = self._workloads.spec(pod.node_uid) is not None
        if not whole:
            flags.append("decided from what the runtime gave: the API server had not shown the pod")
        gaps: list[str] = []
        if self._locator and (not whole or may_have_devices(pod)):
            until = _halfway(deadline) if self._plugins_serve(pod) else deadline
            question.devices = await self._locator.locate(pod, gaps, deadline=until)
        flags += gaps
        if not gaps and any(question.devices.values()):
            question.afresh = question.unlocated
        before = self._book.records.get(pod.node_uid)
        allocations = dict(before.allocations) if before else {}
        try:
            decision = await self._negotiate(question, allocations, flags, deadline, whole=whole)
        except PluginError as error:
            policy = self._book.settings.topology_policy.value
            decision = Decision(admitted=False, reason=str(error), topology_policy=policy)
        if any(flag.startswith("decided without") for flag in flags):
            metrics.ADD_POD_TIMEOUTS.inc()
        asked = frozenset(name for hints in question.hints.values() for name in hints)
        unlocated = before.unlocated if before else frozenset()
        planned = {each.name for each in self._book.to_plan(question)}
        unlocated = unlocated | planned if gaps else unlocated - (question.unlocated & planned)
        return record_of(
            pod,
            replace(decision, flags=(*dict.fromkeys(flags), *decision.flags)),
            allocations=allocations,
            plugins=asked | (before.plugins if before else frozenset()),
            unlocated=unlocated,
        )

    async def _negotiate(
        self,
        question: Question,
        allocations: dict[str, Allocations],
        flags: list[str],
        deadline: float,
        *,
        whole: bool,
    ) -> Decision:
        """A plugin's hints for one container depend on what it has given the one before."""
        pod, book = question.pod, self._book
        # Fixed for the whole exchange, so that the plans agree about earlier containers.
        others = book.others(pod.node_uid)
        asks = {each.name: self._asks(pod, each) for each in book.to_plan(question)}
        question.hints = {name: dict.fromkeys(asked) for name, asked in asks.items()}
        served = [name for name in asks if asks[name] and whole and not protocol.is_left_out(pod)]
        if not served:
            return book.plan(question, others)
        policy = pod.metadata.annotations.get(TOPOLOGY_POLICY_ANNOTATION)
        aligning = bool(policy) or book.settings.topology_policy is not Policy.NONE
        together = book.settings.topology_scope is Scope.POD
        complaints: list[str] = []
        for batch in [served] if together else [[name] for name in served]:
            for name in batch if aligning else ():
                for plugin, ask in asks[name].items():
                    try:
                        with _doing_without(flags):
                            hints = await self._broker.hints(pod, name, plugin, ask, deadline)
                            question.hints[name][plugin] = hints
                    except PluginError as error:
                        # As if nothing fitted, so the policy decides what that means.
                        question.hints[name][plugin] = ()
                        complaints.append(str(error))
            decision = book.plan(question, others)
            if not decision.admitted:
                return replace(decision, reason="; ".join([decision.reason, *complaints]))
            for placed in (each for each in decision.containers if each.name in batch):
                held = allocations[placed.name] = dict(allocations.get(placed.name, {}))
                for plugin, ask in asks[placed.name].items():
                    if not protocol.satisfies(held.get(plugin), ask):
                        held.pop(plugin, None)
                        with _doing_without(flags):
                            held |= await self._broker.allocate(
                                pod, placed.name, plugin, ask, placed.hints.get(plugin), deadline
                            )
        return replace(decision, flags=(*complaints, *decision.flags))

    def _asks(self, pod: Pod, container: Container) -> dict[str, protocol.Ask]:
        """A container that holds built-in CPUs or memory keeps them when a plugin arrives."""
        placed = self._book.placement(pod.node_uid, container.name)
        asks = self._broker.asks(pod, container)
        return {
            name: ask for name, ask in asks.items() if not (placed and is_built_in(placed, name))
        }

    def _commit(self, record: PodRecord) -> None:
        before = self._book.records.get(record.uid)
        if record.decision.admitted:
            self._book.commit(record)
        elif before and before.decision.admitted:
            # Its running containers keep what they have.
            note = f"{_LATER_REFUSAL}: {record.decision.reason}"
            flags = (*(f for f in before.decision.flags if not f.startswith(_LATER_REFUSAL)), note)
            decision = replace(before.decision, flags=flags)
            self._book.commit(
                msgspec.structs.replace(before, decision=decision, plugins=record.plugins)
            )
        else:
            self._broker.owe_removal(record.uid, record.plugins)
            self._book.commit(msgspec.structs.replace(record, allocations={}, plugins=frozenset()))


def record_of(
    pod: Pod,
    decision: Decision,
    *,
    allocations: dict[str, Allocations],
    plugins: frozenset[str],
    unlocated: frozenset[str],
) -> PodRecord:
    return PodRecord(
        uid=pod.node_uid,
        namespace=pod.metadata.namespace,
        name=pod.metadata.name,
        static=is_static(pod),
        decision=decision,
        allocations=allocations,
        plugins=plugins,
        unlocated=unlocated & {each.name for each in decision.containers if decision.admitted},
    )


def _halfway(deadline: float) -> float:
    return (asyncio.get_running_loop().time() + deadline) / 2


@contextmanager
def _doing_without(flags: list[str]) -> Iterator[None]:
    try:
        yield
    except PluginUnavailableError as error:
        flags.append(f"decided without a plugin, which will be asked again: {error}")
