"""Prepare and unprepare."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field

from msgspec.structs import replace

from bayplan.common.errors import ConfigError, describe
from bayplan.common.kube.objects import Pod
from bayplan.dra.claims import Ref, RefusedError
from bayplan.dra.helper import Helper
from bayplan.dra_driver.offer import Offered
from bayplan.dra_driver.prepare.admission import HeldError, check_free, grants_for, with_neighbours
from bayplan.dra_driver.prepare.recovery import recover
from bayplan.dra_driver.prepare.set_up import Outcomes, SetUp, after
from bayplan.dra_driver.state.pod_sources import NoAnswerError, PodSources
from bayplan.dra_driver.state.prepared import PreparedClaims
from bayplan.dra_driver.state.records import Grant, Record
from bayplan.dra_driver.steps.step import Step
from bayplan.hardware import this_boot
from bayplan.node.ledger.ledger import DoorClosedError, Ledger


class Call:
    """The claims of one of kubelet's calls, by UID. Each succeeds or fails alone."""

    def __init__(self, claims: Sequence[Ref]) -> None:
        self.claims = {claim.uid: claim for claim in claims}
        self.pods: dict[str, tuple[Ref, ...]] = {}
        self.records: dict[str, Record] = {}
        """Of the claims that have devices of this driver, and have not failed."""
        self.errors: dict[str, str] = {}
        self.blockers: list[Record] = []
        """The other claims that hold a device for which one of these was refused."""

    @property
    def grants(self) -> list[Grant]:
        return [grant for record in self.records.values() for grant in record.grants]

    def take(self, step: Step, outcomes: Outcomes) -> None:
        """Puts a step's outcomes into the records, and fails the claims that it failed for."""
        for uid, record in list(self.records.items()):
            with self.failing(uid):
                self.records[uid], error = after(step, record, outcomes)
                if error:
                    raise RefusedError(error)

    @contextmanager
    def failing(self, *uids: str) -> Iterator[None]:
        """Makes a refusal inside the block the error of these claims."""
        try:
            yield
        except (RefusedError, DoorClosedError, NoAnswerError, OSError, ConfigError) as error:
            reason = describe(error)
            if isinstance(error, HeldError):
                self.blockers += error.holders
            elif isinstance(error, NoAnswerError):
                reason = f"the driver cannot yet tell which devices are in use: {reason}"
            elif isinstance(error, OSError):
                reason = f"the driver cannot write its files: {reason}"
            for uid in uids:
                self.errors.setdefault(uid, reason)
                self.records.pop(uid, None)


@dataclass(kw_only=True)
class Preparer:
    """Gives claims their devices when kubelet asks, and takes them back."""

    helper: Helper
    prepared: PreparedClaims
    ledger: Ledger
    set_up: SetUp
    pods: PodSources
    under_way: Counter[str] = field(default_factory=Counter)
    """The UIDs of the claims that are being prepared, whose specs are yet to be written."""

    async def prepare(self, claims: Sequence[Ref]) -> Call:
        """From kubelet's call to the CDI specs.

        Kubelet repeats the call after a reboot, so a claim that is already recorded has its steps
        run and its spec written again.
        """
        # 1. Read what the scheduler allocated, and find those devices on this node.
        call = await self._read(claims)
        if not call.records:
            return call
        pod = await self._pod_of(call)
        with call.failing(*call.records), self._busy_with(call):
            # 2. A claim that was allocated anew gives up the devices that it had before.
            if earlier := await self._grant(call, pod, giving_way=True):
                await self.release(earlier)
                await self._grant(call, pod, giving_way=False)
        return call

    async def unprepare(self, claims: Sequence[Ref]) -> Call:
        """From local state alone. A failed clean-up withholds the device but lets the pod go."""
        call, stored = Call(claims), self.prepared.records
        with call.failing(*call.claims):
            # Steps run with the store unlocked, so another instance may change a record meanwhile.
            while True:
                async with self.prepared.locked():
                    found = filter(None, map(stored.get, call.claims))
                    held = {record.uid: record for record in found if not record.cleanup_error}
                    call.records |= held
                    if not self.set_up.steps_of(held.values()):
                        await self.prepared.remove(held)
                        break
                await self.release(held.values())
        return call

    async def release(self, records: Collection[Record]) -> None:
        """Frees these claims' devices, unless a record has changed meanwhile. Raises OSError."""
        async with self.set_up.exclusive(grant for record in records for grant in record.grants):
            await self._undo(records)

    async def restore(self, records: Collection[Record]) -> None:
        """Makes partial records whole, as a Prepare would, but grants and releases nothing."""
        call = await self._read([record.claim for record in records])
        async with self.set_up.exclusive(call.grants):
            async with self.prepared.locked():
                call.records = {
                    uid: _carrying_over(old, new)
                    for uid, new in call.records.items()
                    if (old := self.prepared.records.get(uid))
                    and old.partial
                    and old.is_of_allocation(new)
                }
            if call.records:
                await self._run_steps(call, None)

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
                    grants = grants_for(
                        devices, self.prepared.offer.value, self.prepared.records.get(uid)
                    )
                    call.records[uid] = Record(
                        claim=claim.ref, grants=grants, pods=claim.pods, boot=this_boot.boot_id()
                    )
        return call

    async def _pod_of(self, call: Call) -> Pod | None:
        """The pod that kubelet is starting: the one that all of the claims are reserved for.

        It is needed only by steps, and to tell which of several devices meet in a container.
        """
        records = call.records.values()
        pods = set.intersection(*(set(record.pods) for record in records))
        if not pods or not (len(call.grants) > 1 or call.grants[0].steps):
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

    async def _grant(self, call: Call, pod: Pod | None, *, giving_way: bool) -> list[Record]:
        """With `giving_way`, it does nothing if a claim has an earlier allocation, and gives those.

        Where no device has steps, all of it takes one lock and one visit to a thread.
        """
        stored = self.prepared.records
        async with self.set_up.exclusive(call.grants):
            async with self.prepared.locked(), AsyncExitStack() as admitted:
                await recover(self.helper, self.prepared, self.pods)
                earlier = [
                    old
                    for uid, record in call.records.items()
                    if (old := stored.get(uid)) and not old.is_of_allocation(record)
                ]
                if earlier and giving_way:
                    return earlier
                # 3. Refuse each claim whose devices another claim, or the other door, holds.
                new = await self._admit(call, admitted)
                self._note_neighbours(call, pod)
                steps = self.set_up.steps_of(call.records.values())
                await (self._save(call) if steps else self._save_with_specs(call))
            # 4. Set the devices up, and write the specs.
            if steps:
                with call.failing(*call.records):
                    await self._run_steps(call, pod)
            # 5. Undo each new claim that failed on the way. No container can be using it yet.
            await self._undo([stored[uid] for uid in new & call.errors.keys() & stored.keys()])
        return []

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
                    if (offered := offer.find(name)) and (why := _against_reuse(old, offered)):
                        raise RefusedError(f"device {offered.device.label} cannot be used: {why}")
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

    async def _run_steps(self, call: Call, pod: Pod | None) -> None:
        """The store is unlocked while a step runs, so that a slow one delays no other device."""
        for step in self.set_up.steps_of(call.records.values()):
            call.take(step, await self.set_up.plan(step, call.records.values(), pod))
            if not step.keeps_own_record:
                async with self.prepared.locked():
                    self._refuse_unprepared(call)
                    await self._save(call)
            call.take(step, await self.set_up.apply(step, call.records.values(), pod))
        async with self.prepared.locked():
            self._refuse_unprepared(call)
            await self._save_with_specs(call)

    async def _save_with_specs(self, call: Call) -> None:
        written = await self.prepared.save_with_specs(list(call.records.values()))
        for uid, record in list(call.records.items()):
            with call.failing(uid):
                if (outcome := written.get(uid)) is None:
                    raise RefusedError(f"a device of claim {record.claim} has just gone")
                if isinstance(outcome, OSError):
                    raise outcome

    def _refuse_unprepared(self, call: Call) -> None:
        for uid, record in list(call.records.items()):
            with call.failing(uid):
                if not ((old := self.prepared.records.get(uid)) and old.is_of_allocation(record)):
                    raise RefusedError(f"claim {record.claim} was unprepared meanwhile")

    async def _save(self, call: Call) -> None:
        """Syncs the records. A recovered one stays partial until all of its steps have run."""
        stored = self.prepared.records
        await self.prepared.save(
            [replace(r, partial=stored.get(uid, r).partial) for uid, r in call.records.items()]
        )

    async def _undo(self, records: Collection[Record]) -> None:
        """Undoes the steps, last first, then forgets the claims. The caller has locked the devices.

        A claim stops at its first failure, since the steps before that one may be needed for it.
        """

        def unchanged() -> dict[str, Record]:
            return {r.uid: r for r in records if self.prepared.records.get(r.uid) == r}

        if not records:
            return
        async with self.prepared.locked():
            leaving = unchanged()
        unclean: list[Record] = []
        for step in reversed(self.set_up.steps_of(leaving.values())):
            outcomes = await self.set_up.undo(step, leaving.values())
            for uid, record in list(leaving.items()):
                leaving[uid], error = after(step, record, outcomes)
                if error:
                    left = tuple(grant for grant in leaving.pop(uid).grants if grant.steps)
                    unclean.append(replace(record, grants=left, cleanup_error=error))
        async with self.prepared.locked():
            uids = unchanged().keys()
            await self.prepared.remove(uids, leaving=[r for r in unclean if r.uid in uids])


def _against_reuse(old: Record, offered: Offered) -> str:
    """Why a claim may not be prepared again with a device that it holds; empty if it may."""
    # A reboot undoes `pci.vfs` and `pci.bind`, and they cannot be done again under a running pod.
    changes_the_host = getattr(offered.resource.source, "changes_the_host", False)
    awaits_set_up = old.predates_reboot and changes_the_host
    return offered.withheld or (offered.device.fault if awaits_set_up else "")


def _carrying_over(old: Record, new: Record) -> Record:
    """Gives `new` the neighbours and steps of `old`, so that its spec and undo stay the same."""
    earlier = {(grant.device, grant.share_id): grant for grant in old.grants}

    def carried(grant: Grant) -> Grant:
        before = earlier.get((grant.device, grant.share_id), grant)
        steps = grant.steps | before.steps
        return replace(grant, beside=before.beside, shares_beside=before.shares_beside, steps=steps)

    return replace(new, grants=tuple(map(carried, new.grants)))
