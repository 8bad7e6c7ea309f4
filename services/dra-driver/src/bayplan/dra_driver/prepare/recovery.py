"""Rebuilds the records after a checkpoint was damaged or lost."""

import structlog
from msgspec.structs import replace

from bayplan.dra.claims import Ref, RefusedError, ResourceClaim
from bayplan.dra.helper import Helper
from bayplan.dra_driver import metrics
from bayplan.dra_driver.prepare.admission import grants_for, with_neighbours
from bayplan.dra_driver.state.pod_sources import NoAnswerError, PodSources
from bayplan.dra_driver.state.prepared import PreparedClaims
from bayplan.dra_driver.state.records import Record
from bayplan.dra_driver.state.specs import SpecEntry

log = structlog.get_logger()


async def recover(helper: Helper, prepared: PreparedClaims, pods: PodSources) -> None:
    """Finds the prepared claims that have no record, if any may be lost, in three places.

    The CDI specs name the devices that they give; `PreparedClaims` has read them by now. Kubelet
    knows claims that were deleted while in use. The API server knows the rest, and alone has all
    that is needed to write a spec again.

    Call it with the store locked. Raises NoAnswerError, and then changes nothing.
    """
    if not prepared.incomplete:
        return
    stored = prepared.records
    whole = {uid for uid, record in stored.items() if not record.partial}
    listed = await _from_kubelet(prepared, pods)
    found = {uid: r for uid, r in listed.items() if uid not in whole}
    in_use = await pods.claims_of_pods()
    keys = in_use.keys() | {r.claim.key for r in found.values()}
    by_pod: dict[Ref | None, list[Record]] = {}
    for claim in (await helper.claims.find(sorted(keys))).values():
        if isinstance(claim, Exception):
            raise NoAnswerError(str(claim))
        if not claim or (uid := claim.ref.uid) in whole:
            continue
        # A pod that has not started may only be waiting for a device that another still has.
        was_prepared = in_use.get(claim.key) or uid in found or uid in stored
        if was_prepared and (record := _from_claim(claim, helper, prepared)):
            by_pod.setdefault(next(iter(record.pods), None), []).append(record)
    for pod, records in by_pod.items():
        names = [record.claim.name for record in records]
        user = await pods.pod_with(pod, names) if pod else None
        for record in with_neighbours(records, user):
            uid = record.claim.uid
            # A claim that was allocated anew says nothing of the devices that it had before.
            earlier = found.get(uid) or stored.get(uid)
            if not earlier or earlier.devices == record.devices:
                found[uid] = record
    await prepared.save(found.values())
    await prepared.mark_complete()
    if found:
        log.warning("recovered claims", claims=sorted(str(r.claim) for r in found.values())[:20])
        metrics.REPAIRS.labels("recovered").inc(len(found))


async def _from_kubelet(prepared: PreparedClaims, pods: PodSources) -> dict[str, Record]:
    seen: dict[Ref, tuple[list[SpecEntry], set[Ref]]] = {}
    for pod in await pods.kubelets_pods():
        for claim in (c for container in pod.containers for c in container.dynamic_resources):
            for cdi in (each for device in claim.claim_resources for each in device.cdi_devices):
                if entry := prepared.specs.parse(cdi.name):
                    ref = Ref(claim.claim_namespace, claim.claim_name, entry.uid)
                    names, users = seen.setdefault(ref, ([], set()))
                    names.append(entry)
                    users.add(Ref(pod.namespace, pod.name, ""))
    records = {}
    for ref, (names, users) in seen.items():
        # Kubelet lists only the devices that app containers use, and the spec has them all.
        names += prepared.specs.read(ref.uid)
        record = prepared.partial_record(ref, names)
        records[ref.uid] = replace(record, pods=tuple(sorted(users)))
    return records


def _from_claim(claim: ResourceClaim, helper: Helper, prepared: PreparedClaims) -> Record | None:
    devices = claim.allocated_devices(helper.name)
    ours = [each for each in devices if each.pool == helper.pool]
    if not ours:
        return None
    try:
        grants = grants_for(ours, prepared.offer.value)
    except RefusedError:
        names = [SpecEntry(claim.ref.uid, a.device, a.admin, a.share_id) for a in ours]
        return replace(prepared.partial_record(claim.ref, names), pods=claim.pods)
    # What a step added is lost, so it must run again before such a spec is written.
    partial = any(grant.steps for grant in grants)
    return Record(claim=claim.ref, grants=grants, pods=claim.pods, partial=partial)
