"""Makes cgroups agree with the state."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

import structlog

from bayplan.common.aio.latest import Latest
from bayplan.orm.enforce.cgroups import CgroupTree, ContainerCgroup, OwnCgroupError, PodCgroup
from bayplan.orm.enforce.systemd import DropIns, reloads
from bayplan.orm.metrics import CGROUP_DRIFT, CGROUP_ERRORS, CGROUP_WRITES
from bayplan.orm.state.node_state import NodeState
from bayplan.orm.state.records import Confinement
from bayplan.orm.state.workloads import Workloads

T = TypeVar("T")
log = structlog.get_logger()
PASSES_AFTER_RELOAD = 10
RELOAD_PAUSE_SECONDS = 0.05


@dataclass(frozen=True)
class _Layout:
    """The state at one moment, in a form that another thread can read."""

    shared: Confinement
    by_id: Mapping[str, Confinement]
    by_cpus: Mapping[str, Mapping[frozenset[int], Confinement]]
    """For every pod that this node is known to have. No other is touched."""

    def target(self, uid: str, cgroup: ContainerCgroup) -> Confinement:
        """A container that nobody has named yet is known by the CPUs that it is on."""
        return self.by_id.get(cgroup.id) or self.by_cpus[uid].get(cgroup.cpus, self.shared)


class Enforcer:
    """One thread does the work in order, so an older layout never overwrites a newer one."""

    def __init__(
        self, tree: CgroupTree, drop_ins: DropIns, state: NodeState, workloads: Workloads
    ) -> None:
        self.tree = tree
        self.failures: Latest[Mapping[str, str]] = Latest({})
        """By pod UID, as of the last pass over every pod."""
        self._state = state
        self._workloads = workloads
        self._drop_ins = drop_ins
        self._applied: dict[str, Confinement] = {}
        """What each container's cgroup was last given, by its path."""
        self._own_pods: set[str] = set()
        """Pods that are confined as a whole, because the ORM itself runs in them."""
        self._thread = ThreadPoolExecutor(1, "cgroups")

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def scan(self) -> dict[str, PodCgroup] | None:
        """None where the tree has no sign of kubelet, so that an absence proves nothing."""
        return await self._run(
            lambda: self.tree.scan() or ({} if self.tree.has_kubelet() else None)
        )

    async def enforce_all(self) -> None:
        await asyncio.shield(self.begin_all())

    def begin_all(self) -> asyncio.Future[dict[str, str]]:
        """Whatever is asked of the enforcer afterwards waits for this to end."""
        work = asyncio.wrap_future(self._thread.submit(self._apply_all, self._layout()))
        work.add_done_callback(self._note_failures)
        return work

    async def follow_reloads(self, enforcing: Callable[[], bool]) -> None:
        """A reload of systemd that began before a drop-in was written still brings old values."""
        async for _ in reloads(self.tree.top_slice_weight):
            for _ in range(PASSES_AFTER_RELOAD):
                if enforcing():
                    await self.enforce_all()
                await asyncio.sleep(RELOAD_PAUSE_SECONDS)

    def _note_failures(self, work: asyncio.Future[dict[str, str]]) -> None:
        if work.cancelled():
            return
        failures = work.result()
        for uid in failures.keys() - self.failures.value.keys():
            log.warning("a cgroup could not be changed", pod_uid=uid, error=failures[uid])
        self.failures.set(failures)

    async def enforce_pod(self, uid: str) -> None:
        layout, sandboxes = self._layout(), self._workloads.sandboxes(uid)

        def work() -> None:
            pod = self.tree.scan_pod(sandboxes[-1].cgroup, uid) if sandboxes else None
            self._apply(layout, {uid: pod} if pod else self.tree.scan())

        await self._run(work)

    def confinement(self, uid: str, container_id: str, name: str) -> Confinement:
        exempt = container_id in self._state.exempt
        return (
            Confinement(self._state.shared_cpus) if exempt else self._state.confinement(uid, name)
        )

    def _layout(self) -> _Layout:
        state = self._state
        shared = Confinement(state.shared_cpus)
        by_id: dict[str, Confinement] = {}
        by_cpus: dict[str, dict[frozenset[int], Confinement]] = {
            uid: {} for uid in self._workloads.uids()
        }
        for uid, record in state.records.items():
            held = (state.confinement(uid, each.name) for each in record.decision.containers)
            by_cpus[uid] = {each.cpus: each for each in held if each.cpus != shared.cpus}
            for id_, instance in self._workloads.instances(uid).items():
                by_id[id_] = self.confinement(uid, id_, instance.name)
        return _Layout(shared, by_id, by_cpus)

    async def _run(self, work: Callable[[], T]) -> T:
        # A caller that runs out of time leaves its writes to finish.
        return await asyncio.shield(asyncio.wrap_future(self._thread.submit(work)))

    def _apply_all(self, layout: _Layout) -> dict[str, str]:
        pods = self.tree.scan()
        present = {cgroup.path for pod in pods.values() for cgroup in pod.containers}
        self._applied = {path: self._applied[path] for path in present & self._applied.keys()}
        self._own_pods &= pods.keys()
        failures = self._apply(layout, pods)
        self._drop_ins.remove_ended()
        return failures

    def _apply(self, layout: _Layout, pods: Mapping[str, PodCgroup]) -> dict[str, str]:
        """Gives the failures, by pod UID."""
        allowed = self.tree.allowed("cpus")
        targets = [
            (uid, cgroup, layout.target(uid, cgroup))
            for uid in pods.keys() & layout.by_cpus.keys()
            for cgroup in pods[uid].containers
        ]
        failures = {}
        # The others leave a CPU before its holder arrives.
        for uid, cgroup, target in sorted(targets, key=lambda each: each[2].exclusive):
            if allowed and not target.exclusive and not target.cpus <= allowed:
                target = replace(target, cpus=target.cpus & allowed)
            try:
                try:
                    self._confine(pods[uid], cgroup, target, allowed)
                except OwnCgroupError:
                    if layout.by_cpus[uid] or not pods[uid].path:
                        raise
                    self._own_pods.add(uid)
                if uid in self._own_pods:
                    self._drop_ins.record(pods[uid].path, target)
                    self.tree.confine_pod(pods[uid], target.cpus)
            except OSError as error:
                if self.tree.exists(cgroup):
                    CGROUP_ERRORS.inc()
                    failures[uid] = f"{cgroup.path} cannot be changed: {error.strerror}"
        return failures

    def _confine(
        self,
        pod: PodCgroup,
        cgroup: ContainerCgroup,
        target: Confinement,
        allowed: frozenset[int] | None,
    ) -> None:
        cpus = target.cpus if target.cpus != (cgroup.cpus or allowed) else frozenset()
        mems = target.mems if target.mems != cgroup.mems else frozenset()
        if cpus or mems:
            self.tree.confine(cgroup, cpus, mems)
            CGROUP_WRITES.inc()
            CGROUP_DRIFT.inc(self._applied.get(cgroup.path) == target)
        self._applied[cgroup.path] = target
        if target.exclusive:
            for path in filter(None, (pod.path, cgroup.path)):
                self.tree.limit(path, None)
            self._drop_ins.record(pod.path, Confinement(exclusive=True))
        elif target.quota_millis:
            self.tree.limit(cgroup.path, target.quota_millis)
        self._drop_ins.record(cgroup.path, target)
