"""Passes a device from a pod that was deleted by force to its replacement.

Such a pod leaves the API server at once, so its claim is freed and the replacement is bound while
the old containers still run. Kubelet calls Prepare for the new claim seconds before it calls
Unprepare for the old one, and after a refusal it waits 60 to 90 s. So each call waits its turn.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from bayplan.dra.claims import Ref
from bayplan.dra_driver.prepare.preparer import Call, Preparer
from bayplan.dra_driver.state.pod_sources import NoAnswerError

PATIENCE_SECONDS = 35.0
"""Longer than a pod's default grace period, and shorter than kubelet's 45 s for a call."""
POLL_SECONDS = 0.1


async def prepare(preparer: Preparer, claims: Sequence[Ref]) -> Call:
    """Where a holder that is leaving is in the way, tries again once it is unprepared."""
    deadline = asyncio.get_running_loop().time() + PATIENCE_SECONDS
    while True:
        call = await preparer.prepare(claims)
        if not (call.blockers and await _blocker_leaves(preparer, call, deadline)):
            return call


async def unprepare(preparer: Preparer, claims: Sequence[Ref]) -> Call:
    """Frees no claim while a deleted pod of its still has a process.

    Every minute kubelet unprepares the claims of pods that it no longer lists, stopped or not.
    """
    with suppress(TimeoutError):
        async with asyncio.timeout(PATIENCE_SECONDS):
            while any(_is_in_use(preparer, each) for each in claims):
                listing = preparer.ledger.containers.listing
                await listing.changed(listing.version, within=POLL_SECONDS)
    in_use = [each for each in claims if _is_in_use(preparer, each)]
    call = await preparer.unprepare([each for each in claims if each not in in_use])
    for claim in in_use:
        call.claims[claim.uid] = claim
        call.errors[claim.uid] = f"a deleted pod of claim {claim} still has a process"
    return call


async def _blocker_leaves(preparer: Preparer, call: Call, deadline: float) -> bool:
    """Waits for one of the claims in the way to be unprepared, if their pods are ending."""
    with suppress(NoAnswerError, TimeoutError):
        staying = {
            pod.metadata.uid
            for pod in await preparer.pods.listed()
            if not (pod.finished or pod.metadata.deletion_timestamp)
        }
        leaving = {
            record.uid
            for record in call.blockers
            if record.uid not in call.claims and staying.isdisjoint(p.uid for p in record.pods)
        }
        if leaving and any(pod.uid in staying for pods in call.pods.values() for pod in pods):
            records = preparer.prepared.records
            async with asyncio.timeout_at(deadline):
                await preparer.prepared.changed.until(lambda _: leaving - records.keys())
            return True
    return False


def _is_in_use(preparer: Preparer, claim: Ref) -> bool:
    if not (record := preparer.prepared.records.get(claim.uid)):
        return False
    # Kubelet prepares a shared claim only for its first pod, so the record may lack the others.
    users = {*(pod.uid for pod in record.pods), *preparer.pods.deleted_users(claim.key)}
    deleted = (uid for uid in users if not preparer.pods.watched.get(uid))
    return any(preparer.ledger.containers.running(uid, afresh=True) for uid in deleted)
