"""The one owner of the prepared claims: their records, their CDI specs, and who holds each device.

A record is on disk before anything is done to its devices, and is removed only after all of that
is undone. So a kill at any point leaves at worst a record, which a repeated call finishes with.
"""

from collections.abc import AsyncIterator, Collection, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import structlog

from bayplan.common.aio.latest import Latest, changes_of
from bayplan.common.aio.tasks import to_thread_whole
from bayplan.dra.claims import Ref
from bayplan.dra_driver import metrics
from bayplan.dra_driver.offer import Requirement, build_offer, physical_name
from bayplan.dra_driver.state.records import ClaimGrant, Grant, Record, grant_of
from bayplan.dra_driver.state.specs import SpecEntry, Specs
from bayplan.dra_driver.state.store import ClaimStore
from bayplan.hardware.catalog import Catalog
from bayplan.node.ledger.ledger import Ledger
from bayplan.node.ledger.records import DeviceKey, Use, offer_of
from bayplan.node.usage.processes import NEEDS_COMPONENT, sees_other_pods

log = structlog.get_logger()
ABSENT = "it is no longer present"


class PreparedClaims:
    """Holds the prepared claims.

    Read it at any time. Call the methods that change it only inside `locked`.
    """

    def __init__(
        self,
        folder: Path,
        specs: Specs,
        catalog: Latest[Catalog],
        ledger: Ledger,
        steps: Sequence[Requirement],
    ) -> None:
        self._store = ClaimStore(folder, self._index)
        self.specs = specs
        self._catalog = catalog
        self._ledger = ledger
        self._holders: dict[str, dict[tuple[str, int], ClaimGrant]] = {}
        """By physical name, then by the claim's UID and the grant's position."""
        self._uses: dict[str, Use] = {}
        self._unclean: Latest[Mapping[DeviceKey, str]] = Latest({})
        self._changes = 0
        self._announced: tuple[int, bool] | None = None
        self.records: Mapping[str, Record] = self._store.records
        """By the claim's UID."""
        self.folders = folder, specs.root
        self._build_offer = partial(
            build_offer, steps=steps, share_obstacle="" if sees_other_pods() else NEEDS_COMPONENT
        )
        self.offer = Latest(self._build_offer(catalog.value, withheld={}))
        self.changed = Latest(None)

    @property
    def incomplete(self) -> bool:
        """True after a checkpoint was lost: some claim may hold a device without a record."""
        return self._store.incomplete

    def held_devices(self) -> Collection[str]:
        """Their physical names."""
        return self._holders.keys()

    def holders(self, physical_name: str) -> Collection[ClaimGrant]:
        return self._holders.get(physical_name, {}).values()

    def absent(self) -> list[tuple[Grant, str]]:
        """The held entries whose device has left its resource, each once, with the reason."""
        offer = self.offer.value
        grants = {
            grant.device: grant
            for name in self._holders.keys() - offer.devices.keys()
            for _, grant in self.holders(name)
            if grant.resource in offer.origins
        }
        return [(grants[name], ABSENT) for name in sorted(grants)]

    def cdi_names(self, record: Record, grant: Grant) -> tuple[str, ...]:
        return self.specs.cdi_names(record, grant, self.offer.value)

    def partial_record(self, claim: Ref, entries: Iterable[SpecEntry]) -> Record:
        """A record of which devices are held, when nothing else is known of the claim."""
        grants = tuple(
            grant_of(
                e.device,
                self.offer.value.find(e.device),
                admin=e.admin,
                share_id=e.share_id,
                group=e.group,
            )
            for e in dict.fromkeys(entries)
        )
        return Record(claim=claim, grants=grants, partial=True)

    async def load(self) -> None:
        """Reads the records at start-up. This succeeds on a read-only disk too."""
        async with self._store.locked():
            with suppress(OSError):
                await self._adopt_orphan_specs()
        self._announce()
        await self._refresh_offer()

    async def keep_offer_current(self) -> None:
        async for _ in changes_of(self._catalog, self._ledger.withheld, self._unclean):
            await self._refresh_offer()

    @asynccontextmanager
    async def locked(self, *, verify: bool = False) -> AsyncIterator[None]:
        """Excludes other tasks and instances. `verify` also looks for damage to each checkpoint."""
        async with self._store.locked(verify=verify) as read_again:
            try:
                if read_again:
                    await self._adopt_orphan_specs()
                yield
            finally:
                self._announce()

    async def save(self, records: Collection[Record]) -> None:
        await self._store.save(records)
        self._announce()

    async def save_with_specs(self, records: Sequence[Record]) -> dict[str, bool | OSError]:
        """The records, then their specs, in one visit to a thread. See `Specs.write`."""
        offer, step_env = self.offer.value, self._step_env(records)
        written: dict[str, bool | OSError] = {}
        await self._store.save(
            records, then=lambda: written.update(self.specs.write(records, offer, step_env))
        )
        self._announce()
        return written

    async def remove(self, uids: Collection[str], *, leaving: Collection[Record] = ()) -> None:
        """The specs, then the records. `leaving` replaces those whose clean-up failed."""
        if not uids:
            return
        removed = set(uids) - {record.uid for record in leaving}
        await self._store.save(leaving, remove=removed, first=lambda: self.specs.remove(uids))

    async def mark_complete(self) -> None:
        await self._store.mark_complete()

    async def mend_specs(self, *, sparing: Collection[str]) -> dict[str, bool | OSError]:
        """Writes each spec that was lost or altered, or whose devices have changed."""
        offer = self.offer.value
        records = [
            record
            for uid, record in self.records.items()
            if not (record.partial or record.cleanup_error or uid in sparing)
        ]
        step_env = self._step_env(records)

        def mend() -> dict[str, bool | OSError]:
            stale = [record for record in records if not self.specs.is_current(record, offer)]
            return self.specs.write(stale, offer, step_env)

        return await to_thread_whole(mend) if records else {}

    def _step_env(self, records: Iterable[Record]) -> dict[str, Mapping[str, str]]:
        """By entry: the variables that steps added for these claims' grants and neighbours."""
        grants = [grant for record in records for grant in record.grants]
        neighbours = {physical_name(name) for grant in grants for name in grant.beside}
        stored = [holder.grant for name in neighbours for holder in self.holders(name)]
        return {grant.device: grant.added.env for grant in (*stored, *grants) if grant.steps}

    async def _refresh_offer(self) -> None:
        catalog = self._catalog.value
        await self._ledger.offer(
            offer_of(entry.resource, device, by_cdi=True)
            for entry in catalog.entries.values()
            for device in entry.devices or ()
        )
        self.offer.set(
            self._build_offer(
                catalog,
                withheld=self._ledger.withheld.value,
                unclean=self._unclean.value,
                held=self._holders,
                before=self.offer.value,
            )
        )

    async def _adopt_orphan_specs(self) -> None:
        """Makes a partial record for each CDI spec that has none.

        A spec is written after its record and removed before it, so that record was lost.
        """
        known = set(self.records)

        def read() -> dict[str, list[SpecEntry]]:
            found = {uid: self.specs.read(uid) for uid in self.specs.uids() - known}
            self.specs.remove(uid for uid, entries in found.items() if not entries)
            return found

        if orphans := await to_thread_whole(read):
            log.warning("found specs of claims that have no record", claims=sorted(orphans)[:20])
            self._store.incomplete = True
            await self._store.save(
                self.partial_record(Ref("", "", uid), entries)
                for uid, entries in orphans.items()
                if entries
            )

    def _announce(self) -> None:
        if self._announced != (now := (self._changes, self.incomplete)):
            self._announced = now
            self._ledger.hold(None if self.incomplete else self._uses.values())
            metrics.CLAIMS.set(len(self.records))
            self.changed.touch()

    def _index(self, uid: str, old: Record | None, new: Record | None) -> None:
        self._changes += 1
        before, after = (record.grants if record else () for record in (old, new))
        for position, grant in enumerate(before):
            del self._holders[grant.physical_name][uid, position]
        if new:
            for position, grant in enumerate(after):
                holder = ClaimGrant(new, grant)
                self._holders.setdefault(grant.physical_name, {})[uid, position] = holder
        for name in {grant.physical_name for grant in (*before, *after)}:
            holders = self.holders(name)
            if known := next((each.grant for each in holders if each.grant.resource), None):
                claims = frozenset(each.record.uid for each in holders)
                hardware = frozenset(known.hardware)
                self._uses[name] = Use(known.resource, known.physical_id, hardware, holders=claims)
            else:
                self._uses.pop(name, None)
            if not holders:
                del self._holders[name]
        if any(record and record.cleanup_error for record in (old, new)):
            self._unclean.set(
                {
                    grant.key: record.cleanup_error
                    for record in self.records.values()
                    if record.cleanup_error
                    for grant in record.grants
                }
            )
        if not new:
            self.specs.forget(uid)
