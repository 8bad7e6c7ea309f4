"""The loop that brings the state, the running containers and their cgroups into agreement.

Where there is no NRI it is the whole enforcement. Otherwise it mends what the handlers missed.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import structlog
from msgspec import structs

from bayplan.common.aio.folder_watch import FolderWatch
from bayplan.common.aio.latest import Latest, Versions, any_changed, versions_of
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.tracing import pod_span
from bayplan.node.containers.live import NodeContainers
from bayplan.node.pods import Presence
from bayplan.orm.decide.admission import Admission
from bayplan.orm.decide.live_config import LiveConfig
from bayplan.orm.decide.planning import PlacementRequest, hold_as_found, plan_as_found
from bayplan.orm.enforce.cgroups import PodCgroup
from bayplan.orm.enforce.enforcer import Enforcer
from bayplan.orm.metrics import UPDATE_FAILURES
from bayplan.orm.plugins.broker import Broker
from bayplan.orm.state.node_state import NodeState
from bayplan.orm.state.records import Confinement, PlacementRefusedError, PodRecord, record_of
from bayplan.orm.state.workloads import ENDING, Workloads
from bayplan.placement import pod_request

Scan = Mapping[str, PodCgroup] | None
RETRY_REFUSED_SECONDS = 30.0
SETTLE_SECONDS = 0.1
IDLE_PERIODS = 10
"""While nothing happens, a whole pass is made only once in so many periods."""
log = structlog.get_logger()


@dataclass(eq=False, kw_only=True)
class Reconciler:
    """Frees what ended pods held, places containers that started unaided, and mends cgroups."""

    state: NodeState
    workloads: Workloads
    config: LiveConfig
    admission: Admission
    enforcer: Enforcer
    broker: Broker
    look_up_seconds: float

    def __post_init__(self) -> None:
        self.rebuilt = Latest(False)
        """Until the state has been checked against what runs, nothing is planned or written."""
        self.unseen: Latest[frozenset[str]] = Latest(frozenset())
        """Pods that run, and whose cgroups were not found."""
        self._wake = Latest(None)
        self._writes = FolderWatch(backstop=math.inf, writes=True)
        self._checked: object = None
        """The writes to cgroups that had been made when drift was last looked for."""
        self._missed: set[str] = set()
        self._refused: dict[str, tuple[object, float]] = {}

    def wake(self) -> None:
        self._wake.touch()

    @property
    def enforcing(self) -> bool:
        return self.rebuilt.value and self.state.narrowed and not self.config.rival

    async def run(self, period: float) -> None:
        while True:
            woken = versions_of(self._wake)
            seen = versions_of(self.state.changes, self.workloads.pods, self.config.changes)
            await self.once()
            await asyncio.sleep(0.02)  # Lets a burst of events share one pass.
            if not (self.state.records or self.state.mode in ("all", "claims")):
                # Nothing is pinned, and no CPU is on offer, so there is no drift to look for.
                await any_changed(
                    {**woken, **versions_of(self.state.changes)}, within=IDLE_PERIODS * period
                )
                continue
            for _ in range(IDLE_PERIODS):
                if await any_changed(woken, within=period) or not await self._idle(seen):
                    break

    async def follow_cgroups(self, containers: NodeContainers) -> None:
        """Make a pass when a cgroup comes or goes, unless the runtime tells all that matters."""
        state, workloads = self.state, self.workloads
        await state.changes.until(lambda _: state.narrowed or state.records)
        async with Supervisor() as tasks:
            tasks.start("cgroup-watch", containers.run)
            tasks.start("cgroup-writes", self._follow_writes, containers)
            async for _ in containers.listing.watch():
                if not workloads.runtime_connected.value or any(
                    workloads.presence(uid, static=record.static) is not Presence.PRESENT
                    for uid, record in state.records.items()
                ):
                    self.wake()
                    # The runtime writes a new cgroup's cpuset just after making it.
                    await asyncio.sleep(SETTLE_SECONDS)
                    self.wake()

    async def _follow_writes(self, containers: NodeContainers) -> None:
        tree = self.enforcer.tree
        roots = [tree.root / "cpuset", tree.root / "cpu"] if tree.is_v1 else [tree.root]
        with self._writes:
            async for listing in containers.listing.watch():
                paths = set(listing.parents if listing else ())
                for pod in listing.pods.values() if listing else ():
                    paths.update(each.path for each in pod.containers.values())
                self._writes.follow(Path(f"{root}{path}") for root in roots for path in paths)
                self._checked = None

    def _may_have_drifted(self) -> bool:
        """False if no cgroup has been written since the last call, and nothing else is to do."""
        before, self._checked = self._checked, self._writes.news()
        outcome = self.enforcer.outcome.value
        pending = self.state.steering or outcome.failures or outcome.faults
        return bool(pending) or before is None or before != self._checked

    async def _idle(self, seen: Versions) -> bool:
        """If a whole pass would find nothing but drift in cgroups, repair that and return True."""
        with UPDATE_FAILURES.count_exceptions():
            await self.config.refresh()
            if versions_of(*seen) != seen or self._missed or self._refused:
                return False
            if self.enforcing and self._may_have_drifted():
                await self._enforce()
            return True

    async def once(self) -> None:
        """A whole pass: release ended pods, adopt or place running ones, and set every cgroup."""
        with UPDATE_FAILURES.count_exceptions():
            await self.config.refresh()
            informed = self.workloads.informed
            scan = await self.release_ended()
            self._note_unseen(scan)
            if not informed:
                return
            async with self.admission.turn:
                self.config.apply(scan)
                if scan and not self.config.rival:
                    self._adopt(scan)
            self.rebuilt.set(True)
            for uid in self.workloads.uids():
                await self.place_running(uid)
            self._refused = {
                uid: self._refused[uid]
                for uid, record in self.state.records.items()
                if uid in self._refused and (record.refused_change or not record.decision.admitted)
            }
            if self.enforcing:
                await self._enforce()
            elif self.state.narrowed:
                await self.enforcer.stand_down()

    async def _enforce(self) -> None:
        state, version = self.state, self.state.changes.version
        await self.enforcer.enforce_all()
        outcome = self.enforcer.outcome.value
        # A claim is honoured in any mode, so a pod may have been pinned during the pass.
        finished = state.changes.version == version and not state.records
        if finished and state.mode == "observe" and not (outcome.failures or outcome.faults):
            state.note_widened()

    async def release_ended(self) -> Scan:
        # A record made during the scan may belong to a cgroup that the scan missed.
        before = list(self.state.records.values())
        scan = await self.enforcer.scan()
        for record in before:
            if self.state.records.get(record.uid) is record and self._has_ended(record, scan):
                self.release(record)
        return scan

    def release(self, record: PodRecord) -> None:
        with pod_span("orm.release", record.uid):
            self.state.release(record.uid)
            self.broker.owe_removal(record.uid, record.plugins)
            log.info("a pod has ended", pod=f"{record.namespace}/{record.name}", pod_uid=record.uid)

    def _has_ended(self, record: PodRecord, scan: Scan) -> bool:
        """Whether the pod is over and nothing of it runs. The loss of a sandbox is not its end."""
        uid, workloads = record.uid, self.workloads
        presence, instances = (
            workloads.presence(uid, static=record.static),
            workloads.instances(uid),
        )
        if presence is Presence.PRESENT:
            return False
        if scan is None:
            removed = workloads.runtime_connected.value and not workloads.sandboxes(uid)
            return not workloads.running(uid) and (presence in ENDING or removed)
        if uid not in scan:
            return True
        held = {frozenset(each.cpus) for each in record.decision.containers if each.cpus}
        return presence in ENDING and not any(
            cgroup.id in instances or cgroup.cpus in held for cgroup in scan[uid].containers
        )

    def _note_unseen(self, scan: Scan) -> None:
        """It takes two passes in a row, since a container is known before its cgroup is made."""
        missed = {
            uid
            for uid in self.state.records
            if not (scan and uid in scan and scan[uid].containers) and self.workloads.running(uid)
        }
        self.unseen.set(frozenset(missed & self._missed))
        self._missed = missed

    def _adopt(self, scan: Mapping[str, PodCgroup]) -> None:
        """Make records for pinned containers that have none, as after a lost checkpoint."""
        state, workloads = self.state, self.workloads
        known = {id_: each for uid in scan for id_, each in workloads.instances(uid).items()}
        # The runtime has a cpuset for a guarded container only if the ORM verified its claim.
        claimed = {id_ for id_, each in known.items() if each.guarded and each.has_cpuset}
        # A cgroup that the runtime does not know was left by an ended container, and tells nothing.
        live = known.keys() | {each.id for uid in scan for each in workloads.sandboxes(uid)}
        rest = [
            each
            for pod in scan.values()
            for each in pod.containers
            if each.id not in claimed and (each.id in live or not workloads.runtime_connected.value)
        ]
        # The shared pool, now or earlier, is a cpuset that has several users or a pod's sandbox.
        users = Counter(each.cpus for each in rest)
        pools = {each.cpus for each in rest if users[each.cpus] > 1 or each.id not in known}
        # On v1 an unpinned container lists the nodes that have memory, which may not be all.
        nodes = self.enforcer.tree.allowed("mems") or {n.id for n in state.machine.numa_nodes}
        reserved = state.reserved_cpus
        for uid in scan.keys() & workloads.uids():
            for cgroup in scan[uid].containers:
                # A pool's only user has the reserved CPUs. So has a holder whose CPUs have been
                # reserved since, but then the pool is somewhere else.
                alone = reserved and reserved <= cgroup.cpus
                alone = alone and not any(pool and pool.isdisjoint(cgroup.cpus) for pool in pools)
                pooled = cgroup.cpus in pools or (alone and cgroup.id not in claimed)
                found = Confinement(frozenset() if pooled else cgroup.cpus, cgroup.mems)
                if found.cpus or frozenset() < found.mems < nodes:
                    self._adopt_container(uid, cgroup.id, found, by_claim=cgroup.id in claimed)

    def _adopt_container(
        self, uid: str, container_id: str, found: Confinement, *, by_claim: bool
    ) -> None:
        state, running = self.state, {each.id: each.name for each in self.workloads.running(uid)}
        name = running.get(container_id)
        if not name or state.placement(uid, name) or not (pod := self.workloads.pod(uid)):
            return
        if self.broker.expected & {"cpu", "memory"} and not by_claim:
            return
        request = PlacementRequest(
            pod=pod,
            container=name,
            wanted=pod_request(pod, mode="all" if state.narrowed else state.mode),
            before=state.records.get(uid),
            running=running.values(),
        )
        if decision := (hold_as_found if by_claim else plan_as_found)(state, request, found):
            state.set_mode(state.mode, state.exempt - {container_id})
            record = record_of(pod, decision, request.before)
            state.commit(structs.replace(record, by_claim=record.by_claim or by_claim))
            log.info(
                "a placement was rebuilt",
                pod="/".join(pod.key),
                pod_uid=uid,
                reason=decision.reason,
            )

    async def place_running(self, uid: str) -> bool:
        """Place containers that started without the ORM. Says whether the state has changed.

        One that doesn't fit stays in the shared pool, and is tried again when there may be room.
        """
        state, admission, version = self.state, self.admission, self.state.changes.version
        for instance in self.workloads.running(uid) if self._worth_placing(uid) else ():
            if instance.id in state.exempt:
                continue
            deadline = asyncio.get_running_loop().time() + self.look_up_seconds
            request = admission.request_for(uid, instance.name, starting=False)
            record = state.records.get(uid)
            if record and not (request or record.decision.admitted or record.by_claim):
                self.release(record)  # It was refused what it no longer asks for.
            try:
                # Last, since looking for a rival goes through every container on the node.
                if request and not self.config.rival:
                    await admission.place(request, deadline=deadline)
            except PlacementRefusedError:
                self._refused[uid] = self._circumstances(), time.monotonic() + RETRY_REFUSED_SECONDS
        return state.changes.version != version

    def _worth_placing(self, uid: str) -> bool:
        """False for a pod that can get nothing, is ending, or would only be refused again."""
        pod = self.workloads.pod(uid)
        if not pod or not (
            pod.qos_class == "Guaranteed"
            or self.broker.expected
            or any(each.guarded for each in self.workloads.running(uid))
        ):
            return False
        circumstances, retry_at = self._refused.get(uid, (None, 0))
        if time.monotonic() < retry_at and circumstances == self._circumstances():
            return False
        return self.workloads.presence(uid, static=pod.is_mirror) not in ENDING

    def _circumstances(self) -> object:
        """Whatever a refusal depends on, for comparing with a later time."""
        state, plugins = self.state, self.broker.registry.plugins.version
        api = self.workloads.api_current()
        return state.holdings, state.settings, state.machine, state.mode, plugins, api
