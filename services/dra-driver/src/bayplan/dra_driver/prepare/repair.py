"""Puts right what goes wrong between kubelet's calls: lost files, and claims never unprepared."""

import asyncio
import time

import structlog

from bayplan.common.aio.folder_watch import FolderWatch
from bayplan.common.aio.latest import Latest, changes_of
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.errors import describe
from bayplan.common.kube.objects import Key
from bayplan.dra.lookup import Found
from bayplan.dra_driver import metrics
from bayplan.dra_driver.prepare.preparer import Preparer
from bayplan.dra_driver.prepare.recovery import recover
from bayplan.dra_driver.state.pod_sources import NoAnswerError
from bayplan.dra_driver.state.records import Record

log = structlog.get_logger()
BACKSTOP_SECONDS = 60.0
PREPARE_SECONDS = 0.03
"""A Prepare with no slow step is over by then."""
PAUSE_SECONDS = 0.1
PAUSE_PER_CLAIM = 0.002
ROUNDS_PER_GRACE = 4
LONGEST_ROUND_SECONDS = 10.0


class Repair:
    """Mends specs and frees forgotten claims. Only the instance that is `leading` changes any."""

    def __init__(self, preparer: Preparer, leading: Latest[bool], *, reclaim_after: float) -> None:
        self._preparer = preparer
        self._prepared = preparer.prepared
        self._leading = leading
        self._reclaim_after = reclaim_after
        self._unused_since: dict[str, float] = {}
        self._retries: dict[str, asyncio.Task[None]] = {}
        self._problems = preparer.helper.problems
        self._pods = preparer.pods

    async def follow_files(self) -> None:
        prepared = self._prepared
        with FolderWatch(prepared.folders, backstop=BACKSTOP_SECONDS, writes=True) as watch:

            async def wake() -> None:
                async for _ in changes_of(prepared.offer, self._leading):
                    watch.wake()

            async with Supervisor() as tasks:
                tasks.start("repair-wake", wake)
                async for _ in watch.changes():
                    # Prepare's own writes wake it too, and must not pay for a look at every claim.
                    if self._preparer.under_way:
                        await asyncio.sleep(PREPARE_SECONDS)
                    async with prepared.locked(verify=True):
                        if self._leading.value:
                            await self._mend_specs()
                    await asyncio.sleep(PAUSE_SECONDS + PAUSE_PER_CLAIM * len(prepared.records))

    async def follow_cluster(self) -> None:
        pause = min(self._reclaim_after / ROUNDS_PER_GRACE, LONGEST_ROUND_SECONDS)
        await self._pods.watched.synced.changed(0, within=pause)
        async with Supervisor() as tasks:
            while True:
                try:
                    await self._round(tasks)
                    self._problems.set("repair")
                except (NoAnswerError, OSError) as error:
                    self._problems.set("repair", f"all claims stay held for now: {describe(error)}")
                    self._unused_since.clear()
                await asyncio.sleep(min(pause, 1) if self._prepared.incomplete else pause)

    async def _mend_specs(self) -> None:
        mended = await self._prepared.mend_specs(sparing=self._preparer.under_way)
        for uid, outcome in mended.items():
            if isinstance(outcome, OSError):
                raise outcome
            if outcome:
                log.info("wrote a spec again", claim=str(self._prepared.records[uid].claim))
                metrics.REPAIRS.labels("spec").inc()

    async def _round(self, tasks: Supervisor) -> None:
        async with self._prepared.locked():
            await recover(self._preparer.helper, self._prepared, self._pods)
            records = list(self._prepared.records.values())
        if not self._leading.value:
            return
        # Each in a task of its own, so that a clean-up that hangs delays nothing else.
        self._retries = {uid: task for uid, task in self._retries.items() if not task.done()}
        for record in records:
            if record.cleanup_error and record.uid not in self._retries:
                self._retries[record.uid] = tasks.start("retry", self._preparer.release, [record])
        if partial := [record for record in records if record.partial]:
            await self._preparer.restore(partial)
        unused = await self._unused([record for record in records if not record.cleanup_error])
        now = time.monotonic()
        self._unused_since = {r.uid: self._unused_since.get(r.uid, now) for r in unused}
        due = [r for r in unused if now - self._unused_since[r.uid] >= self._reclaim_after]
        if not due:
            return
        found = await self._preparer.helper.claims.find([record.claim.key for record in due])
        gone = [record for record in due if self._is_over(record, found[record.claim.key])]
        await self._preparer.release(gone)
        for record in due:
            del self._unused_since[record.uid]
        for record in gone:
            log.warning(
                "reclaimed devices", claim=str(record.claim), devices=sorted(record.devices)
            )
            metrics.REPAIRS.labels("reclaimed").inc()

    async def _unused(self, records: list[Record]) -> list[Record]:
        """The records whose pods neither the API server nor kubelet knows, and have no process."""
        watched = self._pods.watched
        if records and not watched.connected.value:
            raise NoAnswerError("the API server has not said which pods this node has")
        users = self._pods.by_claim()
        unused = [
            record
            for record in records
            if not any(pod.started for pod in users.get(record.claim.key, ()))
            and all(watched.is_gone(pod.uid) for pod in record.pods)
        ]
        if not unused:
            return []
        # A name that the API server has belongs to a finished pod or a successor, not to a user.
        listed = {Key(pod.namespace, pod.name) for pod in await self._pods.kubelets_pods()}
        lingering = {key for key in listed if not watched.named(key)}
        containers = self._preparer.ledger.containers
        containers.refresh()
        return [
            record
            for record in unused
            if not any(pod.key in lingering or containers.running(pod.uid) for pod in record.pods)
        ]

    def _is_over(self, record: Record, claim: Found) -> bool:
        if isinstance(claim, Exception):
            raise NoAnswerError(str(claim))
        if not claim or claim.ref.uid != record.uid:
            return True
        helper = self._preparer.helper
        here = {d.device for d in claim.allocated_devices(helper.name) if d.pool == helper.pool}
        return any(grant.entry not in here for grant in record.grants)
