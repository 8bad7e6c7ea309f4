"""Puts right what goes wrong between kubelet's calls."""

import asyncio
import time

import structlog

from bayplan.common.aio.folder_watch import FolderWatch
from bayplan.common.aio.latest import Latest
from bayplan.common.aio.tasks import Supervisor, to_thread_whole
from bayplan.common.errors import describe
from bayplan.common.kube.objects import Key
from bayplan.dra_driver import metrics
from bayplan.dra_driver.lookup import Found
from bayplan.dra_driver.preparer import Preparer
from bayplan.dra_driver.problems import Problems
from bayplan.dra_driver.store import Record
from bayplan.dra_driver.waking import changes_of
from bayplan.dra_driver.witnesses import SilentWitnessError

log = structlog.get_logger()
BACKSTOP_SECONDS = 60.0
PAUSE_SECONDS = 0.1
PAUSE_PER_CLAIM = 0.002
ROUNDS_PER_GRACE = 4
LONGEST_ROUND_SECONDS = 10.0


class Repair:
    """Every instance follows the files. Only the one that is `leading` changes anything."""

    def __init__(
        self, preparer: Preparer, leading: Latest[bool], problems: Problems, *, reclaim_after: float
    ) -> None:
        self._preparer = preparer
        self._holdings = preparer.holdings
        self._leading = leading
        self._reclaim_after = reclaim_after
        self._unused_since: dict[str, float] = {}
        self._problems = problems

    async def follow_files(self) -> None:
        holdings = self._holdings
        folders = holdings.store.folder, holdings.specs.root
        with FolderWatch(folders, backstop=BACKSTOP_SECONDS, writes=True) as watch:

            async def wake() -> None:
                async for _ in changes_of(holdings.offer, self._leading):
                    watch.wake()

            async with Supervisor() as tasks:
                tasks.start("repair-wake", wake)
                async for _ in watch.changes():
                    async with holdings.locked(verify=True):
                        if self._leading.value:
                            await self._mend_specs()
                    # Prepare's own writes wake it too, and must not pay for a look at every claim.
                    await asyncio.sleep(
                        PAUSE_SECONDS + PAUSE_PER_CLAIM * len(holdings.store.records)
                    )

    async def follow_cluster(self) -> None:
        pause = min(self._reclaim_after / ROUNDS_PER_GRACE, LONGEST_ROUND_SECONDS)
        await self._preparer.witnesses.watch.synced.changed(0, within=pause)
        while True:
            try:
                await self._round()
                self._problems.set("repair")
            except (SilentWitnessError, OSError) as error:
                self._problems.set("repair", f"all claims stay held for now: {describe(error)}")
                self._unused_since.clear()
            await asyncio.sleep(min(pause, 1) if self._holdings.store.incomplete else pause)

    async def _mend_specs(self) -> None:
        specs, offer = self._holdings.specs, self._holdings.offer.value
        records = [
            record
            for uid, record in self._holdings.store.records.items()
            if not (record.partial or record.cleanup_error or uid in self._preparer.under_way)
        ]

        def mend() -> dict[str, bool | OSError]:
            stale = [record for record in records if not specs.is_current(record, offer)]
            return specs.write(stale, offer, self._holdings.hook_env)

        for uid, outcome in (await to_thread_whole(mend)).items():
            if isinstance(outcome, OSError):
                raise outcome
            if outcome:
                log.info("wrote a spec again", claim=str(self._holdings.store.records[uid].claim))
                metrics.REPAIRS.labels("spec").inc()

    async def _round(self) -> None:
        async with self._holdings.locked():
            await self._preparer.recovery.complete()
            records = list(self._holdings.store.records.values())
        if not self._leading.value:
            return
        await self._preparer.release([record for record in records if record.cleanup_error])
        if partial := [record for record in records if record.partial]:
            await self._preparer.restore(partial)
        unused = await self._unused([record for record in records if not record.cleanup_error])
        now = time.monotonic()
        self._unused_since = {r.claim.uid: self._unused_since.get(r.claim.uid, now) for r in unused}
        due = [r for r in unused if now - self._unused_since[r.claim.uid] >= self._reclaim_after]
        if not due:
            return
        found = await self._preparer.lookup.find([_key(record) for record in due])
        gone = [record for record in due if self._is_over(record, found[_key(record)])]
        await self._preparer.release(gone)
        for record in due:
            del self._unused_since[record.claim.uid]
        for record in gone:
            log.warning(
                "reclaimed devices", claim=str(record.claim), devices=sorted(record.devices)
            )
            metrics.REPAIRS.labels("reclaimed").inc()

    async def _unused(self, records: list[Record]) -> list[Record]:
        """Those that neither the API server nor kubelet knows a pod of."""
        witnesses = self._preparer.witnesses
        if records and not witnesses.watch.connected.value:
            raise SilentWitnessError("the API server has not said which pods this node has")
        users = witnesses.users()
        unused = [
            record
            for record in records
            if _key(record) not in users
            and not any((pod := witnesses.pod(ref)) and not pod.finished for ref in record.pods)
        ]
        if not unused:
            return []
        # A name that the API server has belongs to a finished pod or a successor, not to a user.
        lingering = {
            Key(pod.namespace, pod.name) for pod in await witnesses.kubelets_pods()
        } - witnesses.watch.objects.value.keys()
        return [r for r in unused if lingering.isdisjoint((p.namespace, p.name) for p in r.pods)]

    def _is_over(self, record: Record, claim: Found) -> bool:
        if isinstance(claim, Exception):
            raise SilentWitnessError(str(claim))
        if not claim or claim.ref.uid != record.claim.uid:
            return True
        allocations = claim.allocations(self._preparer.driver)
        here = {each.device for each in allocations if each.pool == self._preparer.pool}
        return not record.devices <= here


def _key(record: Record) -> Key:
    return Key(record.claim.namespace, record.claim.name)
