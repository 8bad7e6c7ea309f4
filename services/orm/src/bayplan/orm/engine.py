"""Joins the ORM's parts: a decision is committed, reported, saved and enforced, in that order."""

import asyncio
from contextlib import suppress

from bayplan.api.report.v1.placements_pb2 import PlacementsReport
from bayplan.common.aio.latest import Latest
from bayplan.common.kube.objects import Pod
from bayplan.common.reports.writer import Reporter
from bayplan.hardware.inventory.live import InForce
from bayplan.hardware.topology import Machine
from bayplan.orm import metrics
from bayplan.orm.admission import Admission
from bayplan.orm.announcer import Announcer
from bayplan.orm.book import Book
from bayplan.orm.cgroups import CgroupTree
from bayplan.orm.conditions import Conditions
from bayplan.orm.enforcer import Enforcer
from bayplan.orm.locality import Locator
from bayplan.orm.plugins.broker import Broker
from bayplan.orm.plugins.keeper import Keepers
from bayplan.orm.plugins.registry import PluginRegistry
from bayplan.orm.reconciler import Reconciler
from bayplan.orm.records import Confinement, PlacementRefusedError
from bayplan.orm.report import build_report
from bayplan.orm.settings import Settings
from bayplan.orm.store import Store
from bayplan.orm.workloads import Fate, Instance, Workloads, containers_of

LOOK_UP_SHARE, WAITING_SHARE = 0.6, 0.9
"""Of a handler's budget: when look-ups and plugins end, and when saving and writing do."""


class Engine:
    def __init__(
        self,
        settings: Settings,
        *,
        machine: Machine,
        inventory: Latest[InForce],
        locator: Locator | None,
        announcer: Announcer,
        reporter: Reporter,
    ) -> None:
        self._settings = settings
        self._reporter = reporter
        tree = CgroupTree(settings.cgroups)
        self.book = book = Book(machine)
        self.workloads = workloads = Workloads()
        self.store = Store(settings.state_dir, settings.run_dir)
        self.broker = Broker(PluginRegistry(), book, dict(settings.resource_name_map))
        self.keepers = Keepers(self.broker, book, workloads, settings.reconcile_period)
        self.enforcer = Enforcer(tree, book, workloads)
        self.conditions = Conditions(settings, inventory, book, workloads, tree, announcer)
        self._admission = Admission(book, workloads, self.broker, locator, announcer)
        self.reconciler = Reconciler(
            book=book,
            workloads=workloads,
            conditions=self.conditions,
            admission=self._admission,
            enforcer=self.enforcer,
            broker=self.broker,
            look_up_seconds=settings.handler_budget * LOOK_UP_SHARE,
        )

    async def admit(self, instance: Instance) -> Confinement:
        """For a container that is being created or resized. Raises PlacementRefusedError."""
        began, budget = asyncio.get_running_loop().time(), self._settings.handler_budget
        book, workloads, uid = self.book, self.workloads, instance.pod_uid
        await self.reconciler.rebuilt.until(bool)
        self.conditions.apply_settings()
        self.conditions.settle_mode()
        known = workloads.instances(uid)
        earlier = known.get(instance.id)
        restarting = not earlier and any(each.name == instance.name for each in known.values())
        workloads.note_instance(instance)
        if self.conditions.rival:
            self.reconciler.wake()
            return Confinement()
        version, deadline = book.changes.version, began + budget * LOOK_UP_SHARE
        try:
            if instance.id not in book.exempt:
                await self._admission.place(
                    uid,
                    instance.name,
                    starting=earlier is None,
                    deadline=deadline,
                    make_room=self._make_room,
                )
        except PlacementRefusedError:
            # A crash must not become an outage: what ran before starts with what it had.
            if not (restarting or await workloads.may_be_system(uid, deadline=deadline)):
                workloads.forget_instance(instance)
                if earlier:
                    workloads.note_instance(earlier)
                self.publish()
                raise
        if book.changes.version != version:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(began + budget * WAITING_SHARE):
                    await (self.make_real() if earlier else self._prepare())
        confinement = self.enforcer.confinement(uid, instance.id, instance.name)
        unrestricted = confinement == Confinement(book.machine.cpu_ids)
        return Confinement() if unrestricted and not instance.has_cpuset else confinement

    async def enforce(self, pod_uid: str) -> None:
        """For a pod that has a new cgroup, or one that the runtime has just rewritten."""
        await self.reconciler.rebuilt.until(bool)
        if await self.reconciler.place_running(pod_uid):
            await self.make_real()
        elif self.reconciler.enforcing:
            await self.enforcer.enforce_pod(pod_uid)

    def notice(self, pod_uid: str) -> None:
        """Something of the pod's has stopped."""
        if pod_uid in self.book.records or self.conditions.changes.value:
            self.reconciler.wake()

    def pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        self.workloads.note_pod(old, new)
        if not (pod := new or old):
            return
        if not self.workloads.runtime_connected.value:
            self.reconciler.wake()
        elif self.workloads.fate(pod.node_uid, static=False) is Fate.OVER:
            self.notice(pod.node_uid)

    async def allocate(self, pod: Pod) -> None:
        await self.reconciler.rebuilt.until(bool)
        self.workloads.introduced[pod.node_uid] = pod
        # The runtime's containers wait their turn behind this, so it gets no longer than they do.
        deadline = asyncio.get_running_loop().time() + self._settings.handler_budget * LOOK_UP_SHARE
        try:
            for first in containers_of(pod)[:1]:
                known = self.workloads.instances(pod.node_uid).values()
                runs = any(each.running and each.name == first.name for each in known)
                await self._admission.place(
                    pod.node_uid, first.name, starting=not runs, deadline=deadline
                )
        finally:
            await self.make_real()

    async def remove_pod(self, uid: str) -> None:
        if self.workloads.introduced.pop(uid, None) and (record := self.book.records.get(uid)):
            self.reconciler.release(record)
            await self.make_real()

    async def make_real(self) -> None:
        self.publish()
        if self.reconciler.enforcing:
            await asyncio.gather(self.store.flushed(self.book), self.enforcer.enforce_all())
        else:
            await self.store.flushed(self.book)

    async def _prepare(self) -> None:
        """The pool moves while the runtime builds the container. `enforce` holds up its start."""
        self.publish()
        try:
            await self.store.flushed(self.book)
        finally:
            if self.reconciler.enforcing:
                self.enforcer.begin_all()

    async def _make_room(self) -> bool:
        """The news of a pod's end may be a moment behind its successor."""
        held = len(self.book.records)
        await self.reconciler.release_ended()
        return len(self.book.records) < held

    def publish(self) -> None:
        report = self.report()
        self._reporter.publish(report)
        shared = len(report.shared_cpus)
        metrics.CPUS.labels("shared").set(shared)
        metrics.CPUS.labels("exclusive").set(len(report.machine.cpus) - shared)
        metrics.NRI_CONNECTED.set(self.workloads.runtime_connected.value)

    def report(self) -> PlacementsReport:
        rival, mode, root = self.conditions.rival, self.conditions.mode, self._settings.cgroups
        unenforced = {
            **dict.fromkeys(self.reconciler.unseen.value, f"its cgroups are not under {root}"),
            **self.enforcer.failures.value,
            **dict.fromkeys(self.book.records if rival else (), rival),
        }
        enforcement = "nri" if self.workloads.runtime_connected.value else "cgroups"
        if rival or (mode == "observe" and not self.book.records):
            enforcement = "none"
        warnings = [
            rival and f"only observing: {rival}",
            enforcement == "cgroups"
            and f"no runtime answers NRI at {self._settings.runtime_socket}, so containers are "
            "pinned only after they have started, and none can be refused",
            unenforced and not rival and f"not enforced: {min(unenforced.values())}",
            self.conditions.inventory.value.error,
            self.store.trouble.value,
            *self.keepers.troubles(),
        ]
        return build_report(
            self.book,
            self.workloads,
            self.keepers,
            mode=mode,
            enforcement=enforcement,
            warnings=[warning for warning in warnings if isinstance(warning, str) and warning],
            unenforced=unenforced,
        )
