"""Prepare and unprepare."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field

from msgspec.structs import replace

from bayplan.common.errors import ConfigError, describe
from bayplan.common.kube.objects import Pod
from bayplan.dra.claims import Ref, RefusedError
from bayplan.dra.helper import Helper
from bayplan.dra_driver.prepare.admission import check_free, grants_for, with_neighbours
from bayplan.dra_driver.prepare.hooks import Hooks
from bayplan.dra_driver.prepare.recovery import Recovery
from bayplan.dra_driver.state.pod_sources import NoAnswerError, PodSources
from bayplan.dra_driver.state.prepared import PreparedClaims
from bayplan.dra_driver.state.records import Grant, Record
from bayplan.node.ledger.ledger import DoorClosedError, Ledger


class Call:
    """The claims of one of kubelet's calls, by UID. Each succeeds or fails alone."""

    def __init__(self, claims: Sequence[Ref]) -> None:
        self.claims = {claim.uid: claim for claim in claims}
        self.pods: dict[str, tuple[Ref, ...]] = {}
        self.records: dict[str, Record] = {}
        """Of the claims that have devices of this driver, and have not failed."""
        self.errors: dict[str, str] = {}

    @property
    def grants(self) -> list[Grant]:
        return [grant for record in self.records.values() for grant in record.grants]

    @contextmanager
    def failing(self, *uids: str) -> Iterator[None]:
        """Makes a refusal inside the block the error of these claims."""
        try:
            yield
        except (RefusedError, DoorClosedError, NoAnswerError, OSError, ConfigError) as error:
            reason = describe(error)
            if isinstance(error, NoAnswerError):
                reason = f"the driver cannot yet tell which devices are in use: {reason}"
            elif isinstance(error, OSError):
                reason = f"the driver cannot write its files: {reason}"
            for uid in uids:
                self.errors.setdefault(uid, reason)
                self.records.pop(uid, None)


@dataclass(kw_only=True)
class Preparer:
    helper: Helper
    prepared: PreparedClaims
    ledger: Ledger
    hooks: Hooks
    recovery: Recovery
    pods: PodSources
    under_way: Counter[str] = field(default_factory=Counter)
    """The UIDs of the claims that are being prepared, whose specs are yet to be written."""

    async def prepare(self, claims: Sequence[Ref]) -> Call:
        """From kubelet's call to the CDI specs.

        Kubelet repeats the call after a reboot, so a claim that is already recorded has its hooks
        run and its spec written again.
        """
        # 1. Read what the scheduler allocated, and find those devices on this node.
        call = await self._read(claims)
        if not call.records:
            return call
        await self.prepared.outwait_replugs(call.grants)
        pod = await self._pod_of(call)
        has_hooks = any(grant.hooked for grant in call.grants)
        with call.failing(*call.records), self._busy_with(call):
            # 2. A claim that was allocated anew gives up the devices that it had before.
            await self._release_earlier_allocations(call)
            async with self.hooks.exclusive(call.grants):
                async with self.prepared.locked(), AsyncExitStack() as admitted:
                    await self.recovery.complete()
                    # 3. Refuse each claim whose devices another claim, or the other door, holds.
                    new = await self._admit(call, admitted)
                    self._note_neighbours(call, pod)
                    # 4. Sync the records, then write the specs, unless a hook must add to them.
                    if has_hooks:
                        await self.prepared.save(call.records.values())
                    else:
                        await self._save_with_specs(call)
                if has_hooks:
                    with call.failing(*call.records):
                        await self._run_hooks_and_save(call)
                # 5. Undo each new claim that failed on the way. No container can be using it yet.
                stored = self.prepared.records
                await self._undo([stored[uid] for uid in new & call.errors.keys() & stored.keys()])
        return call

    async def unprepare(self, claims: Sequence[Ref]) -> Call:
        """From local state alone. A failed clean-up withholds the device but lets the pod go."""
        call, stored = Call(claims), self.prepared.records
        with call.failing(*call.claims):
            # Hooks run with the store unlocked, so another instance may change a record meanwhile.
            while True:
                async with self.prepared.locked():
                    found = filter(None, map(stored.get, call.claims))
                    held = {record.uid: record for record in found if not record.cleanup_error}
                    call.records |= held
                    if not any(grant.hooked for each in held.values() for grant in each.grants):
                        await self.prepared.remove(held.keys())
                        break
                await self.release(held.values())
        return call

    async def release(self, records: Collection[Record]) -> None:
        """Frees these claims' devices, unless a record has changed meanwhile. Raises OSError."""
        async with self.hooks.exclusive(grant for record in records for grant in record.grants):
            await self._undo(records)

    async def restore(self, records: Collection[Record]) -> None:
        """Makes partial records whole, as a Prepare would, but grants and releases nothing."""
        call = await self._read([record.claim for record in records])
        async with self.hooks.exclusive(call.grants):
            async with self.prepared.locked():
                call.records = {
                    uid: _carrying_over(old, new)
                    for uid, new in call.records.items()
                    if (old := self.prepared.records.get(uid))
                    and old.partial
                    and old.is_of_allocation(new)
                }
            if call.records:
                await self._run_hooks_and_save(call)

    async def _read(self, claims: Sequence[Ref]) -> Call:
        """Reads each claim's allocation from the API server, and finds its devices in the offer."""
        call = Call(claims)
        found = await self.helper.claims.allocated(list(call.claims.values()))
        for uid, claim in found.items():
            with call.failing(uid):
                if isinstance(claim, RefusedError):
                    raise claim
                call.pods[uid] = claim.pods
                if devices := claim.allocated_devices(self.helper.name):
                    grants = grants_for(devices, self.prepared.offer.value)
                    call.records[uid] = Record(claim=claim.ref, grants=grants, pods=claim.pods)
        return call

    async def _pod_of(self, call: Call) -> Pod | None:
        """The pod that kubelet is starting: the one that all of the claims are reserved for.

        It is needed only to tell which of several devices meet in a container.
        """
        records = call.records.values()
        if len(call.grants) < 2 or not (pods := set.intersection(*(set(r.pods) for r in records))):
            return None
        return await self.pods.pod_with(min(pods), [record.claim.name for record in records])

    @contextmanager
    def _busy_with(self, call: Call) -> Iterator[None]:
        uids = Counter(call.records.keys())
        self.under_way += uids
        try:
            yield
        finally:
            self.under_way -= uids

    async def _release_earlier_allocations(self, call: Call) -> None:
        async with self.prepared.locked():
            await self.recovery.complete()
            earlier = [
                old
                for uid, new in call.records.items()
                if (old := self.prepared.records.get(uid)) and not old.is_of_allocation(new)
            ]
        if earlier:
            await self.release(earlier)

    async def _admit(self, call: Call, admitted: AsyncExitStack) -> set[str]:
        """Refuses each claim whose devices are not free. Gives the UIDs of those that are new.

        The ledger counts the devices as held until `admitted` is closed.
        """
        offer = self.prepared.offer.value
        new: dict[str, Record] = {}
        for uid, record in list(call.records.items()):
            with call.failing(uid):
                if not (old := self.prepared.records.get(uid)):
                    keys = check_free(record, offer, self.prepared.holders, new.values())
                    await admitted.enter_async_context(self.ledger.admitting(keys))
                    new[uid] = record
                    continue
                if not old.is_of_allocation(record):
                    raise RefusedError(old.cleanup_error or f"claim {old.claim} has changed")
                for name in record.devices:
                    if (offered := offer.find(name)) and offered.withheld:
                        label = offered.device.label
                        raise RefusedError(f"device {label} cannot be used: {offered.withheld}")
                if not old.partial:
                    call.records[uid] = _carrying_over(old, record)
        return set(new)

    def _note_neighbours(self, call: Call, pod: Pod | None) -> None:
        """Records which devices meet in a container, so that their variables and paths combine.

        Claims that an earlier call prepared come first, so that their paths stay as they are.
        """

        def is_unwritten(record: Record) -> bool:
            return (old := self.prepared.records.get(record.uid)) is None or old.partial

        records = sorted(call.records.values(), key=is_unwritten)
        if len(call.grants) > 1 and is_unwritten(records[-1]):
            for record in with_neighbours(records, pod):
                # Another pod may be running with a shared claim as it is.
                if is_unwritten(record) or len(record.pods) == 1:
                    call.records[record.uid] = record

    async def _run_hooks_and_save(self, call: Call) -> None:
        """The store is unlocked while the hooks run, so that a slow one delays no other device."""
        outcomes = await self.hooks.prepare(call.grants, self.prepared.offer.value)
        async with self.prepared.locked():
            for uid, record in list(call.records.items()):
                with call.failing(uid):
                    stored = self.prepared.records.get(uid)
                    if not (stored and stored.is_of_allocation(record)):
                        raise RefusedError(f"claim {record.claim} was unprepared meanwhile")
                    grants = tuple(_with_env(grant, outcomes) for grant in record.grants)
                    call.records[uid] = replace(record, grants=grants)
            await self._save_with_specs(call)

    async def _save_with_specs(self, call: Call) -> None:
        written = await self.prepared.save_with_specs(list(call.records.values()))
        for uid, record in list(call.records.items()):
            with call.failing(uid):
                if (outcome := written.get(uid)) is None:
                    raise RefusedError(f"a device of claim {record.claim} has just gone")
                if isinstance(outcome, OSError):
                    raise outcome

    async def _undo(self, records: Collection[Record]) -> None:
        """Runs the clean-up hooks, then forgets the claims. The caller has locked the devices."""

        def unchanged() -> dict[str, Record]:
            return {r.uid: r for r in records if self.prepared.records.get(r.uid) == r}

        if not records:
            return
        failures: Mapping[str, RefusedError] = {}
        if any(grant.hooked for record in records for grant in record.grants):
            async with self.prepared.locked():
                leaving = unchanged()
                last_out = [
                    grant
                    for record in leaving.values()
                    for grant in record.grants
                    if all(
                        other.grant.admin or other.record.uid in leaving
                        for other in self.prepared.holders(grant.physical_name)
                    )
                ]
            failures = await self.hooks.unprepare(last_out, self.prepared.offer.value)
        async with self.prepared.locked():
            leaving = unchanged()
            unclean = filter(None, (_left_unclean(record, failures) for record in leaving.values()))
            await self.prepared.remove(leaving.keys(), leaving=list(unclean))


def _with_env(grant: Grant, outcomes: Mapping[str, dict[str, str] | RefusedError]) -> Grant:
    outcome = outcomes[grant.physical_name] if grant.hooked else grant.env
    if isinstance(outcome, RefusedError):
        raise outcome
    return replace(grant, env=outcome)


def _left_unclean(record: Record, failures: Mapping[str, RefusedError]) -> Record | None:
    left = tuple(g for g in record.grants if g.hooked and g.physical_name in failures)
    errors = dict.fromkeys(str(failures[grant.physical_name]) for grant in left)
    return replace(record, grants=left, cleanup_error="; ".join(errors)) if left else None


def _carrying_over(old: Record, new: Record) -> Record:
    """`new`, with the neighbours and hook variables of `old`, so that its spec stays the same."""
    earlier = {grant.device: grant for grant in old.grants}
    return replace(
        new,
        grants=tuple(
            replace(g, beside=earlier[g.device].beside, env=earlier[g.device].env)
            for g in new.grants
        ),
    )
