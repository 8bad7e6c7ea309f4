"""The stored claims, indexed by device, and what follows from them for the offer and the ledger."""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import structlog
from msgspec.structs import replace

from bayplan.common.aio.latest import Latest
from bayplan.common.aio.tasks import to_thread_whole
from bayplan.dra_driver import metrics
from bayplan.dra_driver.admission import Holder, grant_of
from bayplan.dra_driver.claims import Ref
from bayplan.dra_driver.offer import build_offer, physical_name
from bayplan.dra_driver.specs import Specs, Witnessed
from bayplan.dra_driver.store import ClaimStore, Record
from bayplan.dra_driver.waking import changes_of
from bayplan.hardware.catalog import Catalog
from bayplan.node.ledger.ledger import Ledger
from bayplan.node.ledger.records import DeviceKey, Use

log = structlog.get_logger()


class Holdings:
    def __init__(
        self, folder: Path, specs: Specs, catalog: Latest[Catalog], ledger: Ledger
    ) -> None:
        self.store = ClaimStore(folder, self._index)
        self.specs = specs
        self.catalog = catalog
        self.ledger = ledger
        self.offer = Latest(build_offer(catalog.value, withheld={}))
        self.holders: dict[str, dict[tuple[str, int], Holder]] = {}
        """By physical name, then by the claim's UID and the grant's position."""
        self.hook_env: dict[str, Mapping[str, str]] = {}
        self.on_change: Callable[[str, Record | None], None] = lambda uid, record: None
        self.on_settled: Callable[[], None] = lambda: None
        """Called once for all the changes made under one lock."""
        self._uses: dict[DeviceKey, Use] = {}
        self._keys: dict[str, DeviceKey] = {}
        self._unclean: Latest[Mapping[DeviceKey, str]] = Latest({})
        self._settled: tuple[int, bool] | None = None
        self._changes = 0

    @asynccontextmanager
    async def locked(self, *, verify: bool = False) -> AsyncIterator[None]:
        """The store's lock. On leaving, the ledger and the report know of every change."""
        async with self.store.locked(verify=verify) as read_again:
            try:
                if read_again:
                    await self._adopt_orphan_specs()
                yield
            finally:
                self.settle()

    async def load(self) -> None:
        """A folder that can be read but not written is no reason not to start."""
        async with self.store.locked():
            with suppress(OSError):
                await self._adopt_orphan_specs()
        self.settle()
        await self.refresh_offer()

    def settle(self) -> None:
        if self._settled != (now := (self._changes, self.store.incomplete)):
            self._settled = now
            self.ledger.hold(None if self.store.incomplete else self._uses)
            metrics.CLAIMS.set(len(self.store.records))
            self.on_settled()

    def partial_record(
        self, claim: Ref, names: Iterable[Witnessed], pods: tuple[Ref, ...] = ()
    ) -> Record:
        find = self.offer.value.find
        grants = tuple(
            replace(grant_of(n.device, find(n.device), admin=n.admin), share_id=n.share_id)
            for n in dict.fromkeys(names)
        )
        return Record(claim=claim, grants=grants, pods=pods, partial=True)

    async def refresh_offer(self) -> None:
        catalog = self.catalog.value
        await self.ledger.offer(
            Use(
                entry.resource.name, device.id, device.hardware, origin=entry.resource.source_digest
            )
            for entry in catalog.entries.values()
            for device in entry.devices or ()
        )
        self.offer.set(
            build_offer(
                catalog,
                withheld=self.ledger.withheld.value,
                unclean=self._unclean.value,
                held=self.holders,
                before=self.offer.value,
            )
        )

    async def keep_offer_current(self) -> None:
        async for _ in changes_of(self.catalog, self.ledger.withheld, self._unclean):
            await self.refresh_offer()

    def faults_in_use(self) -> dict[str, str]:
        """By physical name. A device that has left the machine is no longer in the offer."""
        faults = {}
        for name, holders in self.holders.items():
            offered = self.offer.value.devices.get(name)
            if offered and offered.device.fault:
                faults[name] = offered.device.fault
            elif not offered:
                resource = next(iter(holders.values())).grant.resource
                entry = self.catalog.value.entries.get(resource)
                if entry and entry.devices is not None:
                    faults[name] = "it is no longer present"
        return faults

    async def _adopt_orphan_specs(self) -> None:
        """A spec is written after its record and removed before it, so its record was lost."""
        known = set(self.store.records)

        def read() -> dict[str, list[Witnessed]]:
            found = {uid: self.specs.read(uid) for uid in self.specs.uids() - known}
            self.specs.remove(uid for uid, names in found.items() if not names)
            return found

        if orphans := await to_thread_whole(read):
            log.warning("found specs of claims that have no record", claims=sorted(orphans)[:20])
            self.store.incomplete = True
            await self.store.save(
                self.partial_record(Ref("", "", uid), names)
                for uid, names in orphans.items()
                if names
            )

    def _index(self, uid: str, old: Record | None, new: Record | None) -> None:
        self._changes += 1
        for position, grant in enumerate(old.grants if old else ()):
            name = physical_name(grant.device)
            del self.holders[name][uid, position]
            if not self.holders[name]:
                del self.holders[name]
                if name in self._keys:
                    del self._uses[self._keys.pop(name)]
                self.hook_env.pop(name, None)
            elif key := self._keys.get(name):
                self._uses[key] = replace(self._uses[key], holders=self._uses[key].holders - {uid})
        for position, holder in enumerate([Holder(new, g) for g in new.grants] if new else ()):
            grant, name = holder.grant, physical_name(holder.grant.device)
            self.holders.setdefault(name, {})[uid, position] = holder
            if grant.resource:
                use = Use(grant.resource, grant.physical_id, frozenset(grant.hardware))
                use = replace(use, holders=self._uses.get(use.key, use).holders | {uid})
                self._keys[name], self._uses[use.key] = use.key, use
            if grant.env:
                self.hook_env[name] = grant.env
        if any(record and record.cleanup_error for record in (old, new)):
            self._unclean.set(
                {
                    DeviceKey(grant.resource, grant.physical_id): record.cleanup_error
                    for record in self.store.records.values()
                    if record.cleanup_error
                    for grant in record.grants
                }
            )
        self.specs.forget(uid)
        self.on_change(uid, new)
