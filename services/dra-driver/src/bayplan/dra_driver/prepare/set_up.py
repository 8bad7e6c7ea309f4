"""Runs the steps: within a time limit, devices side by side, and never two on one device."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import structlog
from msgspec.structs import replace

from bayplan.common.errors import describe
from bayplan.common.files import file_lock
from bayplan.common.kube.objects import Pod
from bayplan.dra.claims import RefusedError
from bayplan.dra_driver.prepare.parameters import typed_parameters
from bayplan.dra_driver.state.prepared import PreparedClaims
from bayplan.dra_driver.state.records import ClaimGrant, Grant, Record, StepRecord
from bayplan.dra_driver.steps.step import Step, Target

log = structlog.get_logger()
Outcomes = dict[tuple[str, int], StepRecord | RefusedError | None]
"""By the claim's UID and the grant's position. None means that the step has been undone."""


class SetUp:
    """Runs one step at a time for the claims of a call. The caller stores the outcomes."""

    def __init__(
        self, steps: Sequence[Step], prepared: PreparedClaims, lock_folder: Path, timeout: float
    ) -> None:
        self._steps = steps
        self._prepared = prepared
        self._lock_folder = lock_folder
        self._timeout = timeout

    def steps_of(self, records: Iterable[Record]) -> list[Step]:
        names = {name for record in records for grant in record.grants for name in grant.steps}
        return [step for step in self._steps if step.name in names]

    @asynccontextmanager
    async def exclusive(self, grants: Iterable[Grant]) -> AsyncIterator[None]:
        """Locks only the devices that have steps, so a slow step delays no other device."""
        async with AsyncExitStack() as locks:
            for name in sorted({grant.physical_name for grant in grants if grant.steps}):
                self._lock_folder.mkdir(parents=True, exist_ok=True)
                await locks.enter_async_context(file_lock(self._lock_folder / name))
            yield

    async def plan(self, step: Step, records: Collection[Record], pod: Pod | None) -> Outcomes:
        async def run(held: ClaimGrant, done: StepRecord) -> StepRecord:
            sharing = self._prepared.holders(held.grant.physical_name) if step.per_device else ()
            for each in (done, *(other.grant.steps.get(step.name) for other in sharing)):
                if each and each.saved is not None:
                    return replace(done, saved=each.saved)
            target = self._target(step, held, pod)
            return replace(done, saved=await step.plan(target)) if target else done

        return await self._each("set-up", step, run, records)

    async def apply(self, step: Step, records: Collection[Record], pod: Pod | None) -> Outcomes:
        async def run(held: ClaimGrant, done: StepRecord) -> StepRecord:
            target = self._target(step, held, pod)
            return replace(done, added=await step.apply(target, done.saved)) if target else done

        return await self._each("set-up", step, run, records)

    async def undo(self, step: Step, records: Collection[Record]) -> Outcomes:
        leaving = {record.uid for record in records}

        async def run(held: ClaimGrant, done: StepRecord) -> None:
            sharing = self._prepared.holders(held.grant.physical_name) if step.per_device else ()
            if not any(r.uid not in leaving and step.name in g.steps for r, g in sharing):
                await step.undo(held.grant, done.saved, self._prepared.offer.value)

        return await self._each("clean-up", step, run, records)

    def _target(self, step: Step, held: ClaimGrant, pod: Pod | None) -> Target | None:
        """Gives None if an edit of the inventory dropped the step, which is then only undone."""
        record, grant = held
        if not (offered := self._prepared.offer.value.find(grant.device)):
            raise RefusedError("it has just gone")
        if step.name not in offered.steps:
            return None
        given = typed_parameters(offered.resource.name, offered.schema, grant.parameters)
        return Target(claim=record.claim, grant=grant, offered=offered, parameters=given, pod=pod)

    async def _each(
        self,
        what: str,
        step: Step,
        run: Callable[[ClaimGrant, StepRecord], Awaitable[StepRecord | None]],
        records: Iterable[Record],
    ) -> Outcomes:
        async def guarded(held: ClaimGrant) -> StepRecord | RefusedError | None:
            try:
                async with asyncio.timeout(self._timeout) as limit:
                    return await run(held, held.grant.steps[step.name])
            except Exception as error:
                log.debug("a step failed", step=step.name, device=held.grant.device, exc_info=error)
                late = f"it took more than {self._timeout:g} s"
                reason = late if limit.expired() else describe(error)
                return RefusedError(
                    f"the {what} of {held.grant.physical_id} failed: {reason[:400]}"
                )

        async def in_turn(grants: list[tuple[Record, int]]) -> None:
            for turn, (record, position) in enumerate(grants):
                if not (turn and step.per_device):
                    outcome = await guarded(ClaimGrant(record, record.grants[position]))
                outcomes[record.uid, position] = outcome

        outcomes: Outcomes = {}
        by_device: dict[str, list[tuple[Record, int]]] = {}
        for record in records:
            for position, grant in enumerate(record.grants):
                if step.name in grant.steps:
                    by_device.setdefault(grant.physical_name, []).append((record, position))
        await asyncio.gather(*map(in_turn, by_device.values()))
        return outcomes


def after(step: Step, record: Record, outcomes: Outcomes) -> tuple[Record, str]:
    """Gives the record with the step's outcomes in it, and the failures as one message."""
    grants, errors = list(record.grants), dict[str, None]()
    for position, grant in enumerate(grants):
        outcome = outcomes.get((record.uid, position), grant.steps.get(step.name))
        if isinstance(outcome, RefusedError):
            errors[str(outcome)] = None
        else:
            steps = {n: each for n, each in {**grant.steps, step.name: outcome}.items() if each}
            grants[position] = replace(grant, steps=steps)
    return replace(record, grants=tuple(grants)), "; ".join(errors)
