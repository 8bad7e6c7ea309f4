"""The loop that brings the book, the running containers and their cgroups into agreement.

Where there is no NRI it is the whole enforcement. Otherwise it mends what the handlers missed.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator, Mapping

import structlog

from bayplan.common.aio.latest import Latest
from bayplan.common.tracing import pod_span
from bayplan.orm.admission import Admission, record_of
from bayplan.orm.book import Book, Question
from bayplan.orm.cgroups import PodCgroup
from bayplan.orm.conditions import Conditions
from bayplan.orm.enforcer import Enforcer
from bayplan.orm.metrics import UPDATE_FAILURES
from bayplan.orm.plugins.broker import Broker
from bayplan.orm.records import Confinement, PlacementRefusedError, PodRecord
from bayplan.orm.workloads import Fate, Instance, Workloads, is_static

Scan = Mapping[str, PodCgroup] | None
RETRY_REFUSED_SECONDS = 30.0
log = structlog.get_logger()


class Reconciler:
    def __init__(
        self,
        *,
        book: Book,
        workloads: Workloads,
        conditions: Conditions,
        admission: Admission,
        enforcer: Enforcer,
        broker: Broker,
        look_up_seconds: float,
    ) -> None:
        self.rebuilt = Latest(False)
        """Until the book has been checked against what runs, nothing is planned or written."""
        self.unseen: Latest[frozenset[str]] = Latest(frozenset())
        """Pods that run, and whose cgroups were not found."""
        self._book = book
        self._workloads = workloads
        self._conditions = conditions
        self._admission = admission
        self._enforcer = enforcer
        self._broker = broker
        self._look_up_seconds = look_up_seconds
        self._wake = Latest(None)
        self._missed: set[str] = set()
        self._refused: dict[str, tuple[object, float]] = {}

    def wake(self) -> None:
        self._wake.touch()

    @property
    def enforcing(self) -> bool:
        return self.rebuilt.value and self._book.narrowed and not self._conditions.rival

    async def run(self, period: float) -> None:
        async for _ in self._wake.watch(repeat_after=period):
            await self.once()
            await asyncio.sleep(0.02)  # Lets a burst of events share one pass.

    async def once(self) -> None:
        with UPDATE_FAILURES.count_exceptions():
            await self._conditions.refresh()
            informed = self._workloads.informed
            scan = await self.release_ended()
            self._note_unseen(scan)
            if not informed:
                return
            async with self._admission.turn:
                self._conditions.settle_mode(scan)
                if scan and not self._conditions.rival:
                    self._adopt(scan)
            self.rebuilt.set(True)
            for uid in self._workloads.uids():
                await self.place_running(uid)
            self._refused = {u: t for u, t in self._refused.items() if u in self._book.records}
            if self.enforcing:
                await self._enforce()

    async def _enforce(self) -> None:
        book = self._book
        finishing = book.mode == "observe" and not book.records
        await self._enforcer.enforce_all()
        if finishing and book.mode == "observe" and not self._enforcer.failures.value:
            book.narrowed = False  # Every container has all of its CPUs back.
            book.changes.touch()

    async def release_ended(self) -> Scan:
        # A record made during the scan may belong to a cgroup that the scan missed.
        before = list(self._book.records.values())
        scan = await self._enforcer.scan()
        for record in before:
            if self._book.records.get(record.uid) is record and self._has_ended(record, scan):
                self.release(record)
        return scan

    def release(self, record: PodRecord) -> None:
        with pod_span("orm.release", record.uid):
            self._book.release(record.uid)
            self._broker.owe_removal(record.uid, record.plugins)
            log.info("a pod has ended", pod=f"{record.namespace}/{record.name}")

    def _has_ended(self, record: PodRecord, scan: Scan) -> bool:
        """A sandbox that is replaced leaves kubelet's cgroup for the pod, and the pod, in place."""
        uid, workloads = record.uid, self._workloads
        fate, instances = workloads.fate(uid, static=record.static), workloads.instances(uid)
        if fate is Fate.ALIVE:
            return False
        if scan is None:
            removed = workloads.runtime_connected.value and not workloads.sandboxes(uid)
            running = any(each.running for each in instances.values())
            return not running and (fate is Fate.OVER or removed)
        if uid not in scan:
            return True
        held = {frozenset(each.cpus) for each in record.decision.containers if each.cpus}
        return fate is Fate.OVER and not any(
            cgroup.id in instances or cgroup.cpus in held for cgroup in scan[uid].containers
        )

    def _note_unseen(self, scan: Scan) -> None:
        """Twice running, since a container is known a moment before its cgroup is made."""
        missed = {
            uid
            for uid in self._book.records
            if not (scan and uid in scan and scan[uid].containers)
            and any(each.running for each in self._workloads.instances(uid).values())
        }
        self.unseen.set(frozenset(missed & self._missed))
        self._missed = missed

    def _adopt(self, scan: Mapping[str, PodCgroup]) -> None:
        """A pinned container that the book has lost stays where it is."""
        book = self._book
        users = Counter(cgroup.cpus for pod in scan.values() for cgroup in pod.containers)
        # On v1 an unpinned container lists the nodes that have memory, which may not be all.
        nodes = self._enforcer.tree.allowed("mems") or {n.id for n in book.machine.numa_nodes}
        reserved = book.reserved_cpus
        for uid in scan.keys() & self._workloads.uids():
            for cgroup in scan[uid].containers:
                # The shared pool has other users, the pod's sandbox among them.
                pooled = users[cgroup.cpus] > 1 or (reserved and reserved <= cgroup.cpus)
                cpus = frozenset() if pooled else cgroup.cpus
                if not cpus and not frozenset() < cgroup.mems < nodes:
                    continue
                instances = self._workloads.instances(uid)
                instance, pod = instances.get(cgroup.id), self._workloads.pod(uid)
                if not instance or not pod or book.placement(uid, instance.name):
                    continue
                running = {each.name for each in instances.values() if each.running}
                question = Question(pod=pod, container=instance.name, running=running)
                if self._broker.expected & {"cpu", "memory"} or instance.name not in running:
                    continue
                if decision := book.adopt(question, Confinement(cpus, cgroup.mems)):
                    before = book.records.get(uid)
                    allocations = before.allocations if before else {}
                    plugins = before.plugins if before else frozenset()
                    book.exempt -= {cgroup.id}
                    unlocated = before.unlocated if before else frozenset()
                    book.commit(
                        record_of(
                            pod,
                            decision,
                            allocations=allocations,
                            plugins=plugins,
                            unlocated=unlocated,
                        )
                    )
                    log.info(
                        "a placement was rebuilt", pod=pod.metadata.name, reason=decision.reason
                    )

    async def place_running(self, uid: str) -> bool:
        """Place containers that started unaided. One that doesn't fit stays in the shared pool."""
        version = self._book.changes.version
        for instance in self._unplaced(uid):
            deadline = asyncio.get_running_loop().time() + self._look_up_seconds
            try:
                await self._admission.place(uid, instance.name, starting=False, deadline=deadline)
            except PlacementRefusedError:
                self._refused[uid] = self._circumstances(), time.monotonic() + RETRY_REFUSED_SECONDS
        return self._book.changes.version != version

    def _unplaced(self, uid: str) -> Iterator[Instance]:
        workloads = self._workloads
        if not (pod := workloads.pod(uid)):
            return
        if pod.qos_class != "Guaranteed" and not self._broker.expected:
            return
        circumstances, retry_at = self._refused.get(uid, (None, 0))
        if time.monotonic() < retry_at and circumstances == self._circumstances():
            return
        if workloads.fate(uid, static=is_static(pod)) is not Fate.OVER:
            for each in list(workloads.instances(uid).values()):
                new = each.running and each.id not in self._book.exempt
                asks = new and self._admission.question(uid, each.name, starting=False)
                # Last, since looking for a rival goes through every container on the node.
                if asks and not self._conditions.rival:
                    yield each

    def _circumstances(self) -> object:
        book = self._book
        return book.others(""), book.settings, book.machine, self._broker.registry.plugins.version
