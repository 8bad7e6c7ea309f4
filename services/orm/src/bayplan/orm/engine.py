"""Joins the ORM's parts: a decision is committed, reported, saved and enforced, in that order."""

import asyncio
import dataclasses
from contextlib import suppress

from msgspec.structs import replace

from bayplan.api.report.v1.placements_pb2 import PlacementsReport
from bayplan.common.aio.latest import Latest
from bayplan.common.kube.objects import Container, Pod, PodSpec, Resources
from bayplan.common.reports.writer import Reporter
from bayplan.dra.claims import ResourceClaim
from bayplan.hardware.inventory.live import InForce
from bayplan.hardware.topology import Machine
from bayplan.orm import metrics
from bayplan.orm.decide.admission import Admission
from bayplan.orm.decide.announcer import Announcer
from bayplan.orm.decide.live_config import LiveConfig
from bayplan.orm.decide.locality import Locator
from bayplan.orm.decide.slices import Slices
from bayplan.orm.enforce.enforcer import Enforcer
from bayplan.orm.plugins.broker import Broker
from bayplan.orm.plugins.registry import PluginRegistry
from bayplan.orm.plugins.sync import PluginSyncs
from bayplan.orm.reconciler import Reconciler
from bayplan.orm.report import ServiceHealth, attention_items, build_report
from bayplan.orm.settings import Settings
from bayplan.orm.state.node_state import NodeState
from bayplan.orm.state.records import Confinement, PlacementRefusedError, PodRecord
from bayplan.orm.state.store import Store
from bayplan.orm.state.workloads import ENDING, Instance, Workloads, is_system
from bayplan.placement.capacity import settings_problems
from bayplan.placement.kubernetes import EXCLUSIVE_CPUS_ANNOTATION

LOOK_UP_SHARE, WAITING_SHARE = 0.6, 0.9
"""Of a handler's budget: when look-ups and plugins end, and when saving and writing do."""
READ_CLAIMS_SECONDS = 10.0


class Engine:
    """Makes the ORM's parts, and carries out what the runtime, kubelet and `Manager` ask of them.

    `admit` answers the runtime before a container is created or resized, `place_claims` answers
    kubelet's Prepare, and `enforce` sets a pod's cgroups before its program runs. The tasks that
    keep the parts running are started in `service`.
    """

    def __init__(
        self,
        settings: Settings,
        *,
        machine: Machine,
        inventory: Latest[InForce],
        kubelet_manager: Latest[str],
        locator: Locator | None,
        slices: Slices | None,
        announcer: Announcer,
        reporter: Reporter,
    ) -> None:
        self._settings = settings
        self._reporter = reporter
        self.claims_obstacle = Latest("")
        """Why the driver for claims offers the scheduler nothing. The driver sets it."""
        self.annotated_pods = Latest(None)
        """Touched when a pod that asks for exclusive CPUs by annotation comes, changes or goes."""
        self.turned_away: Latest[frozenset[str]] = Latest(frozenset())
        """The UIDs of pods that a refusal has kept from starting. Some may have started since."""
        self.state = state = NodeState(machine)
        self.workloads = workloads = Workloads()
        self.store = Store(settings.state_dir, settings.run_dir)
        self.broker = Broker(PluginRegistry(), state, dict(settings.resource_name_map))
        self.syncs = PluginSyncs(self.broker, state, workloads, settings.reconcile_period)
        self.enforcer = Enforcer(settings, state, workloads)
        self.config = LiveConfig(
            settings, inventory, state, workloads, self.enforcer.tree, announcer, kubelet_manager
        )
        self._admission = Admission(state, workloads, self.broker, locator, slices, announcer)
        self.reconciler = Reconciler(
            state=state,
            workloads=workloads,
            config=self.config,
            admission=self._admission,
            enforcer=self.enforcer,
            broker=self.broker,
            look_up_seconds=settings.handler_budget * LOOK_UP_SHARE,
        )

    async def admit(self, instance: Instance) -> Confinement:
        """The cpuset for a container that is created or resized. Raises PlacementRefusedError."""
        began, budget = asyncio.get_running_loop().time(), self._settings.handler_budget
        state, workloads, uid = self.state, self.workloads, instance.pod_uid
        await self.reconciler.rebuilt.until(bool)
        self.config.apply()

        # Note the container. It is new, or follows an earlier run, or is being resized.
        known = workloads.instances(uid)
        resized = known.get(instance.id)
        restarting = not resized and any(each.name == instance.name for each in known.values())
        workloads.note_instance(instance)
        if rival := self.config.rival:
            self.reconciler.wake()
            if state.narrowed:
                await self.enforcer.stand_down()
            if instance.guarded and not resized:
                workloads.forget_instance(instance)
                raise PlacementRefusedError(f"its claim's CPUs cannot be given while {rival}")
            return Confinement()

        # Decide, unless it asks for nothing or its pod's record already has a place for it.
        version, deadline = state.changes.version, began + budget * LOOK_UP_SHARE
        request = instance.id not in state.exempt and await self._admission.patient_request_for(
            uid, instance.name, starting=not resized, deadline=deadline
        )
        try:
            if request:
                await self._admission.place(request, deadline=deadline, make_room=self._make_room)
        except PlacementRefusedError:
            # A crash must not become an outage: what ran before starts with what it had.
            if instance.guarded:
                spared = state.confinement(uid, instance.name).exclusive
            elif (record := state.records.get(uid)) and record.refused_by:
                spared = restarting or is_system(workloads.pod(uid) or Pod())
            else:
                spared = restarting or await workloads.may_be_system(uid, deadline=deadline)
            if not spared:
                workloads.forget_instance(instance)
                if resized:
                    workloads.note_instance(resized)
                else:
                    self._note_turned_away(uid)
                self.publish()
                raise

        # Save the decision, and move the shared pool off its CPUs.
        if state.changes.version != version:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(began + budget * WAITING_SHARE):
                    await self.persist_and_enforce(wait_for_cgroups=bool(resized))

        confinement = self.enforcer.confinement(uid, instance.id, instance.name)
        unrestricted = confinement == Confinement(state.machine.cpu_ids)
        if unrestricted and not instance.has_cpuset:
            return Confinement()
        if resized or not self.reconciler.enforcing:
            return confinement
        return await self.enforcer.for_creation(uid, confinement)

    async def place_claims(self, uid: str, claim: ResourceClaim) -> None:
        """Choose CPUs for a pod, whose `claim` kubelet prepares. Raises PlacementRefusedError."""
        await self.reconciler.rebuilt.until(bool)
        self.config.apply()
        pod, now = self.workloads.pod(uid), asyncio.get_running_loop().time()
        first = pod.all_containers[0].name if pod else ""
        starting = not self.workloads.running(uid)
        try:
            if request := self._admission.request_for(uid, first, starting=starting, by_claim=True):
                await self._admission.place(
                    dataclasses.replace(request, claims={claim.metadata.name: claim}),
                    deadline=now + self._settings.handler_budget * LOOK_UP_SHARE,
                    claims_deadline=now + READ_CLAIMS_SECONDS,
                    make_room=self._make_room,
                )
        except PlacementRefusedError:
            self._note_turned_away(uid)
            raise

    def _note_turned_away(self, uid: str) -> None:
        self.turned_away.set(self.turned_away.value.intersection(self.state.records) | {uid})

    def stranded(self) -> list[PodRecord]:
        """The refused pods that cannot start. Those that run in the shared pool are not."""
        return [
            record
            for uid, record in self.state.records.items()
            if uid in self.turned_away.value and not record.decision.admitted
            if not self.workloads.running(uid)
        ]

    async def enforce(self, pod_uid: str) -> None:
        """Set the cgroups of a pod in which the runtime has just made or rewritten one."""
        await self.reconciler.rebuilt.until(bool)
        if await self.reconciler.place_running(pod_uid):
            await self.persist_and_enforce()
        elif self.reconciler.enforcing:
            await self.enforcer.enforce_pod(pod_uid)

    def must_wait(self, instance: Instance) -> bool:
        """Whether a new container must not be created, now that `admit` has failed for it.

        It waits if it is to be placed, or could land on others' CPUs. Those that are never refused
        do not wait either: a fault in the ORM must not keep the node from running what it had.
        """
        state, workloads, uid = self.state, self.workloads, instance.pod_uid
        if any(record.uid == uid for record in self.stranded()):
            return True
        pod, spec = workloads.pod(uid), workloads.spec(uid)
        restarting = any(each.name == instance.name for each in workloads.instances(uid).values())
        unknown = workloads.api_configured and not (spec or workloads.api_current())
        if not pod or is_system(pod) or unknown or restarting or self.config.rival:
            return False
        shown = Container(name=instance.name, resources=instance.resources or Resources())
        whole = pod if spec else replace(pod, spec=PodSpec(containers=(shown,)))
        return bool(state.holdings.cpus) or self._admission.wants_anything(whole)

    def notice(self, pod_uid: str) -> None:
        """Look again at a pod whose container or sandbox has stopped."""
        if pod_uid in self.state.records or self.config.changes.value:
            self.reconciler.wake()

    def pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        self.workloads.note_pod(old, new)
        if not (pod := new or old):
            return
        if any(
            each and EXCLUSIVE_CPUS_ANNOTATION in each.metadata.annotations for each in (old, new)
        ):
            self.annotated_pods.touch()
        if not self.workloads.runtime_connected.value:
            self.reconciler.wake()
        elif self.workloads.presence(pod.node_uid) in ENDING:
            self.notice(pod.node_uid)

    async def allocate(self, pod: Pod) -> None:
        await self.reconciler.rebuilt.until(bool)
        self.workloads.introduced[pod.node_uid] = pod
        # The runtime's containers wait their turn behind this, so it gets no longer than they do.
        deadline = asyncio.get_running_loop().time() + self._settings.handler_budget * LOOK_UP_SHARE
        try:
            for first in pod.all_containers[:1]:
                runs = any(each.name == first.name for each in self.workloads.running(pod.node_uid))
                request = self._admission.request_for(pod.node_uid, first.name, starting=not runs)
                if request:
                    await self._admission.place(request, deadline=deadline)
        finally:
            await self.persist_and_enforce()

    async def persist_and_enforce(self, *, wait_for_cgroups: bool = True) -> None:
        """Report the state, save it, and make every cgroup agree with it.

        A new container need not wait for the cgroups here: its StartContainer does, in `enforce`.
        """
        self.publish()
        try:
            await self.store.flushed(self.state)
        finally:
            writing = self.enforcer.begin_all() if self.reconciler.enforcing else None
        if writing and wait_for_cgroups:
            await asyncio.shield(writing)

    async def _make_room(self) -> bool:
        """Release pods that have ended unnoticed, and say whether there were any."""
        held = len(self.state.records)
        await self.reconciler.release_ended()
        return len(self.state.records) < held

    def publish(self) -> None:
        health = self._health()
        report = build_report(self.state, self.workloads, self.syncs, health)
        self._reporter.publish(report)
        self._reporter.set_inventory_digest(self.config.inventory.value.digest)
        self._reporter.set_attention("orm", attention_items(self.state, self.workloads, health))
        shared = len(report.shared_cpus)
        metrics.CPUS.labels("shared").set(shared)
        metrics.CPUS.labels("exclusive").set(len(self.state.holdings.cpus))
        metrics.NRI_CONNECTED.set(self.workloads.runtime_connected.value)

    def report(self) -> PlacementsReport:
        return build_report(self.state, self.workloads, self.syncs, self._health())

    def _health(self) -> ServiceHealth:
        rival, mode, root = self.config.rival, self.config.mode, self._settings.cgroups
        outcome = self.enforcer.outcome.value
        unenforced = {
            **dict.fromkeys(self.reconciler.unseen.value, f"its cgroups are not under {root}"),
            **outcome.failures,
            **dict.fromkeys(self.state.records if rival else (), rival),
        }
        enforcement = "nri" if self.workloads.runtime_connected.value else "cgroups"
        if rival or (mode == "observe" and not self.state.records):
            enforcement = "none"
        absent = rival and f"only observing: {rival}"
        if enforcement == "cgroups":
            absent = (
                f"no runtime answers NRI at {self._settings.runtime_socket}, so containers are "
                "pinned only after they have started, and none can be refused"
            )
        # Either needs attention only on a node where something is to be pinned.
        wanted = self.state.records or self.config.placement.mode in ("all", "claims")
        obstacle = self.claims_obstacle.value if mode == "claims" else ""
        faults = [
            absent if wanted else "",
            obstacle and f"no CPUs are offered to claims: {obstacle}",
            f"not enforced: {min(unenforced.values())}" if unenforced and not rival else "",
            self.enforcer.interrupts.obstacle() if self.state.steering else "",
            *outcome.faults,
            self.store.trouble.value,
            *settings_problems(self.state.machine, self.state.settings),
            *self.syncs.troubles(),
        ]
        return ServiceHealth(
            mode=mode,
            enforcement=enforcement,
            faults=list(filter(None, faults)),
            inventory_error=self.config.inventory.value.error,
            claims_obstacle=obstacle,
            unenforced=unenforced,
            flags=outcome.flags,
        )
