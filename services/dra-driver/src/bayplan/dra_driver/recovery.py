"""Rebuilds the records after a checkpoint was damaged or lost."""

import structlog

from bayplan.common.kube.objects import Key
from bayplan.dra_driver import metrics
from bayplan.dra_driver.admission import grants_for, with_neighbours
from bayplan.dra_driver.claims import Ref, RefusedError, ResourceClaim
from bayplan.dra_driver.holdings import Holdings
from bayplan.dra_driver.lookup import ClaimLookup
from bayplan.dra_driver.specs import Witnessed
from bayplan.dra_driver.store import Record
from bayplan.dra_driver.witnesses import SilentWitnessError, Witnesses

log = structlog.get_logger()


class Recovery:
    """The specs have been heard already. Kubelet adds the claims that were deleted while in use,
    and the API server adds the rest, with all that is needed to write their specs again.
    """

    def __init__(
        self,
        holdings: Holdings,
        witnesses: Witnesses,
        lookup: ClaimLookup,
        *,
        driver: str,
        pool: str,
    ) -> None:
        self._holdings = holdings
        self._witnesses = witnesses
        self._lookup = lookup
        self._driver = driver
        self._pool = pool

    async def complete(self) -> None:
        """Call it with the lock held. Raises SilentWitnessError, and then changes nothing."""
        store = self._holdings.store
        if not store.incomplete:
            return
        whole = {uid for uid, record in store.records.items() if not record.partial}
        found = {uid: r for uid, r in (await self._from_kubelet()).items() if uid not in whole}
        in_use = await self._witnesses.claims_of_pods()
        keys = in_use.keys() | {Key(r.claim.namespace, r.claim.name) for r in found.values()}
        by_pod: dict[Ref | None, list[Record]] = {}
        for claim in (await self._lookup.find(sorted(keys))).values():
            if isinstance(claim, Exception):
                raise SilentWitnessError(str(claim))
            if not claim or (uid := claim.ref.uid) in whole:
                continue
            # A pod that has not started may only be waiting for a device that another still has.
            prepared = in_use.get(claim.key) or uid in found or uid in store.records
            if prepared and (record := self._from_claim(claim)):
                by_pod.setdefault(next(iter(record.pods), None), []).append(record)
        for pod, records in by_pod.items():
            for record in with_neighbours(records, self._witnesses.pod(pod) if pod else None):
                uid = record.claim.uid
                # A claim that was allocated anew says nothing of the devices that it had before.
                earlier = found.get(uid) or store.records.get(uid)
                if not earlier or earlier.devices == record.devices:
                    found[uid] = record
        await store.save(found.values())
        await store.mark_complete()
        if found:
            log.warning(
                "recovered claims", claims=sorted(str(r.claim) for r in found.values())[:20]
            )
            metrics.REPAIRS.labels("recovered").inc(len(found))

    async def _from_kubelet(self) -> dict[str, Record]:
        seen: dict[Ref, tuple[list[Witnessed], set[Ref]]] = {}
        for pod in await self._witnesses.kubelets_pods():
            for claim in (c for container in pod.containers for c in container.dynamic_resources):
                for cdi in (
                    each for device in claim.claim_resources for each in device.cdi_devices
                ):
                    if witnessed := self._holdings.specs.parse(cdi.name):
                        ref = Ref(claim.claim_namespace, claim.claim_name, witnessed.uid)
                        names, pods = seen.setdefault(ref, ([], set()))
                        names.append(witnessed)
                        pods.add(Ref(pod.namespace, pod.name, ""))
        records = {}
        for ref, (names, pods) in seen.items():
            # Kubelet lists only the devices that app containers use, and the spec has them all.
            names += self._holdings.specs.read(ref.uid)
            records[ref.uid] = self._holdings.partial_record(ref, names, tuple(sorted(pods)))
        return records

    def _from_claim(self, claim: ResourceClaim) -> Record | None:
        ours = [each for each in claim.allocations(self._driver) if each.pool == self._pool]
        if not ours:
            return None
        try:
            grants = grants_for(ours, self._holdings.offer.value, pool=self._pool)
        except RefusedError:
            names = [Witnessed(claim.ref.uid, a.device, a.admin, a.share_id) for a in ours]
            return self._holdings.partial_record(claim.ref, names, claim.pods)
        # What a hook returned is lost, so it must run again before such a spec is written.
        partial = any(grant.hooked for grant in grants)
        return Record(claim=claim.ref, grants=grants, pods=claim.pods, partial=partial)
