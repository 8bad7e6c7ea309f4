"""Which pods hold which GPUs through claims, and in what shares."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from bayplan.common.aio.latest import Latest, any_changed, versions_of
from bayplan.common.kube.objects import Key, Pod
from bayplan.dra_driver.offer import Offer
from bayplan.dra_driver.state.pod_sources import PodSources
from bayplan.dra_driver.state.prepared import PreparedClaims
from bayplan.dra_driver.state.records import Grant, Record
from bayplan.hardware.device import Device
from bayplan.hardware.host import Host
from bayplan.node.claims import containers_given
from bayplan.node.ledger.records import DeviceKey
from bayplan.node.usage.gpus import GpuHolding, Share, driver_of


class GpuClaims:
    """Follows the prepared claims while `run` runs."""

    def __init__(self, prepared: PreparedClaims, pods: PodSources, sysroot: Path) -> None:
        self.holdings: Latest[Sequence[GpuHolding]] = Latest([])
        self.shared_cards: Latest[Mapping[DeviceKey, Device]] = Latest({})
        """Those that are offered in shares, or still held in some."""
        self._prepared = prepared
        self._pods = pods
        self._sysroot = sysroot

    async def run(self) -> None:
        prepared, offer = self._prepared, None
        while True:
            seen = versions_of(prepared.offer, prepared.changed)
            if offer is not prepared.offer.value:
                offer, host = prepared.offer.value, Host(self._sysroot)
                gpus = {name for name, d in offer.devices.items() if driver_of(host, d.device)}
                offered = {d.key: d.device for d in offer.devices.values() if d.memory}
            grants = [
                (record, grant)
                for record in prepared.records.values()
                for grant in record.grants
                if grant.memory or (gpus and grant.physical_name in gpus)
                if not record.cleanup_error
            ]
            self.shared_cards.set({g.key: _card(g, offer) for _, g in grants if g.memory} | offered)
            users = self._pods.by_claim() if grants else {}
            watched = self._pods.watched
            known = [h for each in grants for h in _holdings(*each, offer, users)]
            self.holdings.set(known if watched.synced.value else [*known, *_doubts(grants, offer)])
            of_pods = versions_of(watched.changes, watched.synced) if grants else {}
            await any_changed({**seen, **of_pods})


def _holdings(
    record: Record, grant: Grant, offer: Offer, users: Mapping[Key, list[Pod]]
) -> Iterator[GpuHolding]:
    """Kubelet prepares a shared claim only for its first pod, so the others come from the watch."""
    containers = {pod.uid: frozenset[str]() for pod in record.pods}
    for pod in users.get(record.claim.key, ()):
        containers[pod.node_uid] = containers_given(pod, record.claim.name, grant.request)
    share = Share(f"{record.uid}/{grant.device}", grant.memory) if grant.memory else None
    offered = offer.find(grant.device)
    for uid, names in containers.items():
        yield GpuHolding(
            key=grant.key,
            device=_card(grant, offer),
            pod_uid=uid,
            containers=names,
            share=share,
            divided_bytes=offered.memory if offered else 0,
            resource=grant.asked_for,
        )


def _doubts(grants: Sequence[tuple[Record, Grant]], offer: Offer) -> Iterator[GpuHolding]:
    """Until the watch tells, a pod may also be a later user of its namespace's other claims."""
    shares = [(record, grant) for record, grant in grants if grant.memory]
    holders = {(pod, grant.key): grant for record, grant in shares for pod in record.pods}
    for (pod, key), own in holders.items():
        size = sum(
            grant.memory
            for record, grant in shares
            if grant.key == key and record.claim.namespace == pod.namespace
            if pod not in record.pods
        )
        if size:
            # Its id is the pod's own, so that no pod is ended for what another uses.
            share = Share(pod.uid, size)
            yield GpuHolding(key=key, device=_card(own, offer), pod_uid=pod.uid, share=share)


def _card(grant: Grant, offer: Offer) -> Device:
    """A share keeps its limit after its card has left the inventory, so the record must do."""
    if offered := offer.find(grant.device):
        return offered.device
    named = {"uuid": grant.physical_id} if grant.physical_id.startswith("GPU-") else {}
    if function := next((name for name in grant.hardware if name.startswith("pci:")), ""):
        named["pciBusID"] = function.removeprefix("pci:")
    return Device(id=grant.physical_id, attributes=named)
