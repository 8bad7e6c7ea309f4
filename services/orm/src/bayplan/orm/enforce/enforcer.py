"""Runs the controllers, in one thread, on snapshots of the state."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

import structlog

from bayplan.common.aio.latest import Latest
from bayplan.orm.enforce.cgroups import PodCgroup
from bayplan.orm.enforce.controller import CpuLayout, HostController, PassOutcome
from bayplan.orm.enforce.cpusets import Cpusets
from bayplan.orm.enforce.interrupts import Interrupts
from bayplan.orm.enforce.systemd import reloads
from bayplan.orm.settings import Settings
from bayplan.orm.state.node_state import NodeState
from bayplan.orm.state.records import Confinement
from bayplan.orm.state.workloads import Workloads

T = TypeVar("T")
log = structlog.get_logger()
PASSES_AFTER_RELOAD = 10
RELOAD_PAUSE_SECONDS = 0.05


class Enforcer:
    """Makes the node agree with the state.

    One thread does the work in order, so an older layout never overwrites a newer one.
    """

    def __init__(self, settings: Settings, state: NodeState, workloads: Workloads) -> None:
        self.outcome = Latest(PassOutcome())
        """Of all the controllers, as of the last pass over every pod."""
        self.interrupts = Interrupts(settings)
        self._cpusets = Cpusets(settings)
        self.tree = self._cpusets.tree
        self._controllers: Sequence[HostController] = (self._cpusets, self.interrupts)
        self._state = state
        self._workloads = workloads
        self._stood_down = False
        self._connection = -1
        """The version of `runtime_connected` at the last pass."""
        self._thread = ThreadPoolExecutor(1, "enforcer")

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def scan(self) -> dict[str, PodCgroup] | None:
        """`CgroupTree.scan`, after the writes that have been asked for."""
        return await self._run(self.tree.scan)

    async def enforce_all(self) -> None:
        await asyncio.shield(self.begin_all())

    def begin_all(self) -> asyncio.Future[PassOutcome]:
        """Start a pass over every pod. Whatever is asked of the enforcer later waits for it."""
        work = asyncio.wrap_future(self._thread.submit(self._apply, self._layout()))
        work.add_done_callback(self._note_outcome)
        self._stood_down, self._connection = False, self._workloads.runtime_connected.version
        return work

    async def enforce_pod(self, uid: str) -> None:
        layout, sandboxes = self._layout(), self._workloads.sandboxes(uid)
        path = sandboxes[-1].cgroup if sandboxes else ""
        await self._run(lambda: self._cpusets.apply_to_pod(layout, uid, path))

    async def stand_down(self) -> None:
        """Get out of the way of another manager of cpusets."""
        for controller in () if self._stood_down else self._controllers:
            try:
                await self._run(controller.stand_down)
            except OSError as error:
                log.warning("a change to the node could not be undone", error=str(error))
        self._stood_down = True
        self.outcome.set(PassOutcome())

    async def follow_reloads(self, enforcing: Callable[[], bool]) -> None:
        """Mend cgroups after systemd reloads, since one that began earlier brings old values."""
        async for _ in reloads(self.tree.top_slice_weight):
            for _ in range(PASSES_AFTER_RELOAD):
                if enforcing():
                    await self.enforce_all()
                await asyncio.sleep(RELOAD_PAUSE_SECONDS)

    def confinement(self, uid: str, container_id: str, name: str) -> Confinement:
        exempt = container_id in self._state.exempt
        return (
            Confinement(self._state.shared_cpus) if exempt else self._state.confinement(uid, name)
        )

    async def for_creation(self, uid: str, confinement: Confinement) -> Confinement:
        """What the runtime may be told to create a container with.

        On cgroup v1 its start would fail on a CPU outside its pod's fence, and the shared pool can
        shrink before then. So a container in the pool is left to inherit the fence.
        """
        if not self.tree.is_v1:
            return confinement
        if not confinement.exclusive:
            return replace(confinement, cpus=frozenset())
        await self.enforce_pod(uid)
        return confinement

    def _apply(self, layout: CpuLayout) -> PassOutcome:
        outcomes = [controller.apply(layout) for controller in self._controllers]
        return PassOutcome(
            failures={uid: why for each in outcomes for uid, why in each.failures.items()},
            flags={uid: flag for each in outcomes for uid, flag in each.flags.items()},
            faults=tuple(fault for each in outcomes for fault in each.faults),
        )

    def _note_outcome(self, work: asyncio.Future[PassOutcome]) -> None:
        if work.cancelled():
            return
        failures = work.result().failures
        for uid in failures.keys() - self.outcome.value.failures.keys():
            log.warning("a cgroup could not be changed", pod_uid=uid, error=failures[uid])
        self.outcome.set(work.result())

    def _layout(self) -> CpuLayout:
        state, connected = self._state, self._workloads.runtime_connected
        shared = Confinement(state.shared_cpus)
        by_id: dict[str, Confinement] = {}
        by_cpus: dict[str, dict[frozenset[int], Confinement]] = {
            uid: {} for uid in self._workloads.uids()
        }
        held: dict[str, frozenset[int]] = {}
        devices: defaultdict[str, frozenset[int]] = defaultdict(frozenset)
        for uid, record in state.records.items():
            own = {c.name: state.confinement(uid, c.name) for c in record.decision.containers}
            by_cpus[uid] = {each.cpus: each for each in own.values() if each.cpus != shared.cpus}
            for id_, instance in self._workloads.instances(uid).items():
                by_id[id_] = self.confinement(uid, id_, instance.name)
            pinned = {name: each.cpus for name, each in own.items() if each.exclusive}
            if pinned:
                held[uid] = frozenset[int]().union(*pinned.values())
                for name, addresses in record.pci_devices.items():
                    for address in addresses:
                        devices[address] |= pinned.get(name, held[uid])
        return CpuLayout(
            shared=shared,
            by_id=by_id,
            by_cpus=by_cpus,
            held=held,
            exclusive=frozenset[int]().union(*held.values()),
            interrupts=devices if state.steering else None,
            unaided=not connected.value or connected.version != self._connection,
        )

    async def _run(self, work: Callable[[], T]) -> T:
        # A caller that runs out of time leaves its writes to finish.
        return await asyncio.shield(asyncio.wrap_future(self._thread.submit(work)))
