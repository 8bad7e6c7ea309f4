"""Prepare and unprepare.

A record is on disk before anything is done to its devices, and is removed only after all of that
is undone. So a kill at any point leaves at worst a record, which a repeated call finishes with.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field

from msgspec.structs import replace

from bayplan.common.aio.tasks import to_thread_whole
from bayplan.common.errors import ConfigError, describe
from bayplan.common.kube.objects import Key
from bayplan.dra_driver.admission import Holder, check_free, grants_for, with_neighbours
from bayplan.dra_driver.claims import Ref, RefusedError
from bayplan.dra_driver.holdings import Holdings
from bayplan.dra_driver.hooks import Hooks
from bayplan.dra_driver.lookup import ClaimLookup, Found
from bayplan.dra_driver.offer import physical_name
from bayplan.dra_driver.recovery import Recovery
from bayplan.dra_driver.specs import UID
from bayplan.dra_driver.store import Grant, Record
from bayplan.dra_driver.witnesses import SilentWitnessError, Witnesses
from bayplan.node.ledger.ledger import DoorClosedError


@dataclass
class Attempt:
    """One claim's way through a call. Once it has an error, the later steps pass it by."""

    claim: Ref
    pods: tuple[Ref, ...] = ()
    record: Record | None = None
    error: str = ""
    is_new: bool = False
    """This call recorded it, so no container can be using it yet."""


def _going(attempts: Sequence[Attempt]) -> list[tuple[Attempt, Record]]:
    return [(each, each.record) for each in attempts if each.record and not each.error]


@contextmanager
def _failing(attempts: Sequence[Attempt]) -> Iterator[None]:
    """Turns a refusal into the error of those attempts that have none."""
    try:
        yield
    except (RefusedError, DoorClosedError, SilentWitnessError, OSError, ConfigError) as error:
        reason = describe(error)
        if isinstance(error, SilentWitnessError):
            reason = f"the driver cannot yet tell which devices are in use: {reason}"
        elif isinstance(error, OSError):
            reason = f"the driver cannot write its files: {reason}"
        for attempt in attempts:
            attempt.error = attempt.error or reason


@dataclass(kw_only=True)
class Preparer:
    holdings: Holdings
    hooks: Hooks
    lookup: ClaimLookup
    recovery: Recovery
    witnesses: Witnesses
    driver: str
    pool: str
    under_way: Counter[str] = field(default_factory=Counter)
    """The UIDs of the claims that are being prepared, whose specs are yet to be written."""

    async def prepare(self, claims: Sequence[Ref]) -> list[Attempt]:
        attempts = await self._planned(claims)
        if not _going(attempts):
            return attempts
        with _failing(attempts), self._busy_with(attempts):
            await self._release_earlier_lives(attempts)
            async with self.hooks.exclusive(g for _, r in _going(attempts) for g in r.grants):
                await self._record(attempts)
                with _failing(attempts):
                    await self._set_up(attempts)
                records = self.holdings.store.records
                failed = [a.claim.uid for a in attempts if a.error and a.is_new]
                await self._undo([records[uid] for uid in failed if uid in records])
        return attempts

    async def unprepare(self, claims: Sequence[Ref]) -> list[Attempt]:
        """From local state alone. A failed clean-up withholds the device but lets the pod go."""
        attempts = [Attempt(claim) for claim in {claim.uid: claim for claim in claims}.values()]
        records = self.holdings.store.records
        with _failing(attempts):
            while True:
                async with self.holdings.locked():
                    held = [(a, r) for a in attempts if (r := records.get(a.claim.uid))]
                if not (held := [(a, record) for a, record in held if not record.cleanup_error]):
                    break
                for attempt, record in held:
                    attempt.record = record
                await self.release([record for _, record in held])
        return attempts

    async def release(self, records: Collection[Record]) -> None:
        """Passes over a record that has changed since the caller read it. Raises OSError."""
        async with self.hooks.exclusive(grant for record in records for grant in record.grants):
            await self._undo(records)

    async def restore(self, records: Collection[Record]) -> None:
        """Makes partial records whole, as a Prepare would, but grants and releases nothing."""
        attempts = await self._planned([record.claim for record in records])
        async with self.hooks.exclusive(g for _, r in _going(attempts) for g in r.grants):
            unchanged = []
            async with self.holdings.locked():
                for attempt, new in _going(attempts):
                    old = self.holdings.store.records.get(new.claim.uid)
                    if old and old.partial and _same(old, new):
                        attempt.record = _carrying_over(old, new)
                        unchanged.append(attempt)
            if unchanged:
                await self._set_up(unchanged)

    @contextmanager
    def _busy_with(self, attempts: Sequence[Attempt]) -> Iterator[None]:
        uids = Counter(attempt.claim.uid for attempt in attempts)
        self.under_way += uids
        try:
            yield
        finally:
            self.under_way -= uids

    async def _planned(self, claims: Sequence[Ref]) -> list[Attempt]:
        attempts = [Attempt(claim) for claim in {claim.uid: claim for claim in claims}.values()]
        keys = [Key(each.claim.namespace, each.claim.name) for each in attempts]
        found = await self.lookup.find(keys)
        for attempt, key in zip(attempts, keys, strict=True):
            with _failing([attempt]):
                self._plan(attempt, found[key])
        return attempts

    def _plan(self, attempt: Attempt, claim: Found) -> None:
        wanted = attempt.claim
        if isinstance(claim, Exception):
            raise RefusedError(f"cannot read claim {wanted}: {claim}")
        if not claim:
            raise RefusedError(f"claim {wanted} does not exist")
        if claim.ref.uid != wanted.uid or not re.fullmatch(UID, wanted.uid):
            raise RefusedError(
                f"claim {wanted} was replaced: its UID is {claim.ref.uid}, not {wanted.uid[:64]}"
            )
        attempt.pods = claim.pods
        if not claim.status.allocation:
            raise RefusedError(f"claim {wanted} is not allocated")
        if allocations := claim.allocations(self.driver):
            grants = grants_for(allocations, self.holdings.offer.value, pool=self.pool)
            attempt.record = Record(claim=claim.ref, grants=grants, pods=claim.pods)

    async def _release_earlier_lives(self, attempts: Sequence[Attempt]) -> None:
        """A claim can be allocated anew, under the same UID, without having been unprepared."""
        async with self.holdings.locked():
            await self.recovery.complete()
            earlier = [
                old
                for _, new in _going(attempts)
                if (old := self.holdings.store.records.get(new.claim.uid)) and not _same(old, new)
            ]
        if earlier:
            await self.release(earlier)

    async def _record(self, attempts: Sequence[Attempt]) -> None:
        holdings = self.holdings
        async with holdings.locked(), AsyncExitStack() as doors:
            await self.recovery.complete()
            admitted: dict[str, list[Holder]] = {}
            for attempt, record in _going(attempts):
                with _failing([attempt]):
                    old = holdings.store.records.get(record.claim.uid)
                    if old and not _same(old, record):
                        raise RefusedError(old.cleanup_error or f"claim {old.claim} has changed")
                    if not old:
                        admitted |= await self._admit(record, admitted, doors)
                        attempt.is_new = True
                        continue
                    self._check_not_withheld(record)
                    if not old.partial:
                        attempt.record = _carrying_over(old, record)
            self._note_neighbours(_going(attempts))
            await holdings.store.save(record for _, record in _going(attempts))
            holdings.settle()

    async def _admit(
        self, record: Record, admitted: dict[str, list[Holder]], doors: AsyncExitStack
    ) -> dict[str, list[Holder]]:
        """The devices' holders that are not stored yet, with this claim among them."""
        added: dict[str, list[Holder]] = {}
        keys = []
        for grant in record.grants:
            name = physical_name(grant.device)
            if not (offered := self.holdings.offer.value.devices.get(name)):
                raise RefusedError(f"device {grant.device} is no longer offered")
            unstored = added.setdefault(name, list(admitted.get(name, ())))
            check_free(grant, offered, [*self.holdings.holders.get(name, {}).values(), *unstored])
            unstored.append(Holder(record, grant))
            keys.append(offered.key)
        await doors.enter_async_context(self.holdings.ledger.admitting(keys))
        return added

    def _check_not_withheld(self, record: Record) -> None:
        for grant in record.grants:
            if (offered := self.holdings.offer.value.find(grant.device)) and offered.withheld:
                raise RefusedError(f"device {grant.device} cannot be used: {offered.withheld}")

    def _is_unwritten(self, record: Record) -> bool:
        old = self.holdings.store.records.get(record.claim.uid)
        return not old or old.partial

    def _note_neighbours(self, going: list[tuple[Attempt, Record]]) -> None:
        """Kubelet prepares for one pod at a time: the one that all of these claims have.

        A claim that succeeded in an earlier call is joined by one that was refused then.
        """
        going = sorted(going, key=lambda each: self._is_unwritten(each[1]))
        if sum(len(r.grants) for _, r in going) < 2 or not self._is_unwritten(going[-1][1]):
            return
        records = [record for _, record in going]
        pods = set(records[0].pods).intersection(*(record.pods for record in records))
        pod = self.witnesses.pod(min(pods)) if pods else None
        for (attempt, _), record in zip(going, with_neighbours(records, pod), strict=True):
            # Another pod may be running with a shared claim as it is.
            if self._is_unwritten(record) or len(record.pods) == 1:
                attempt.record = record

    async def _set_up(self, attempts: Sequence[Attempt]) -> None:
        """Hooks and specs are redone every time: a reboot undoes both, and keeps the record."""
        holdings = self.holdings
        grants = [grant for _, record in _going(attempts) for grant in record.grants]
        outcomes = await self.hooks.prepare(grants, holdings.offer.value)

        def with_env(grant: Grant) -> Grant:
            outcome = outcomes[physical_name(grant.device)] if grant.hooked else grant.env
            if isinstance(outcome, RefusedError):
                raise outcome
            return replace(grant, env=outcome)

        async with holdings.locked():
            for attempt, record in _going(attempts):
                with _failing([attempt]):
                    stored = holdings.store.records.get(record.claim.uid)
                    if not stored or not _same(stored, record):
                        raise RefusedError(f"claim {record.claim} was unprepared meanwhile")
                    attempt.record = replace(record, grants=tuple(map(with_env, record.grants)))
            await holdings.store.save(record for _, record in _going(attempts))
            records = [holdings.store.records[r.claim.uid] for _, r in _going(attempts)]
            offer = holdings.offer.value
            written = await to_thread_whole(
                lambda: holdings.specs.write(records, offer, holdings.hook_env)
            )
        for attempt, record in _going(attempts):
            with _failing([attempt]):
                if (outcome := written.get(record.claim.uid)) is None:
                    raise RefusedError(f"a device of claim {record.claim} has just gone")
                if isinstance(outcome, OSError):
                    raise outcome

    async def _undo(self, records: Collection[Record]) -> None:
        """The caller has locked the devices."""
        if not records:
            return
        holdings, stored = self.holdings, self.holdings.store.records
        async with holdings.locked():
            leaving = {r.claim.uid: r for r in records if stored.get(r.claim.uid) == r}
            last_out = [
                grant
                for record in leaving.values()
                for grant in record.grants
                if grant.hooked
                and all(
                    other.grant.admin or other.record.claim.uid in leaving
                    for other in holdings.holders[physical_name(grant.device)].values()
                )
            ]
        failures = await self.hooks.unprepare(last_out, holdings.offer.value)
        async with holdings.locked():
            leaving = {uid: r for uid, r in leaving.items() if stored.get(uid) == r}
            unclean = {}
            for uid, record in leaving.items():
                left = [
                    g for g in record.grants if g.hooked and physical_name(g.device) in failures
                ]
                if left:
                    errors = dict.fromkeys(str(failures[physical_name(g.device)]) for g in left)
                    unclean[uid] = replace(
                        record, grants=tuple(left), cleanup_error="; ".join(errors)
                    )
            await to_thread_whole(lambda: holdings.specs.remove(leaving))
            await holdings.store.save(unclean.values(), remove=leaving.keys() - unclean.keys())


def _same(old: Record, new: Record) -> bool:
    """Whether the stored record is of this very allocation."""

    def slots(record: Record) -> set[tuple[str, bool, str]]:
        return {(g.device, g.admin, "" if g.admin else g.share_id) for g in record.grants}

    return not old.cleanup_error and slots(old) == slots(new)


def _carrying_over(old: Record, new: Record) -> Record:
    """What was worked out once stays, so that a repeated call changes nothing."""
    earlier = {grant.device: grant for grant in old.grants}
    return replace(
        new,
        grants=tuple(
            replace(g, beside=earlier[g.device].beside, env=earlier[g.device].env)
            for g in new.grants
        ),
    )
