"""Replicas find each other through Leases.

The members are exactly the Leases that exist: a replica that stops renewing has its Lease deleted
by a peer. So every replica sees the same changes in the same order, and no clocks are compared.

A replica that has missed a few renewals is *late*. Its peers start to read the nodes that they
would inherit, but write nothing, so that they are ready by the time its Lease is deleted.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime

import structlog
import xxhash
from msgspec import field
from prometheus_client import Gauge

from bayplan.common.aio.latest import Latest
from bayplan.common.aio.retry import is_worth_logging
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.errors import describe
from bayplan.common.kube.client import ApiError, KubeClient
from bayplan.common.kube.list_watch import ListWatch
from bayplan.common.kube.objects import Fields, KubeObject
from bayplan.common.kube.resources import Resource
from bayplan.informer.plugin import Tenure

LEASES = Resource("coordination.k8s.io", "v1", "leases")
MEMBER_LABEL = "bayplan.dev/informer-replica"
# Shares of the lease time. A holder gives up before its peers may take over.
RENEW_AFTER, LATE_AFTER, GIVE_UP_AFTER, EVICT_AFTER = 0.1, 0.25, 0.55, 0.6
_DELETIONS_PER_VERSION = 1024

log = structlog.get_logger()
REPLICAS = Gauge("bayplan_informer_replicas", "Replicas that share the nodes; 0 without a lease.")


class _LeaseSpec(Fields, frozen=True):
    holder_identity: str = ""
    lease_duration_seconds: int = 15


class _Lease(KubeObject, frozen=True):
    spec: _LeaseSpec = field(default_factory=_LeaseSpec)


def owner_of(node: str, members: Iterable[str]) -> str:
    """Rendezvous hashing. Replicas of different versions must agree, so it can never change."""
    return max(members, key=lambda member: xxhash.xxh3_64_intdigest(f"{member}/{node}".encode()))


class Membership:
    """Keeps this replica's Lease, and follows which replicas share the nodes."""

    def __init__(
        self, client: KubeClient, *, namespace: str, name: str, address: str, duration: float
    ) -> None:
        self.name = name
        self._client = client
        self._namespace = namespace
        self._address = address
        self._duration = duration
        self._leases = ListWatch(
            client,
            LEASES,
            _Lease,
            namespace=namespace,
            labels=MEMBER_LABEL,
            on_change=self._observe,
            silence=duration,
        )
        self._renewed: dict[str, float] = {}
        self._missed: Counter[str] = Counter()
        """By peer: how many renewals of our own the watch has shown since that peer's last."""
        self._epoch = Latest(0)
        self._held_until = 0.0
        self.term = 0
        """Rises each time that this replica joins, at start or after losing its lease."""
        self.members: Latest[dict[str, str]] = Latest({})
        """Addresses by name. Empty while this replica has no lease."""
        self.late: Latest[frozenset[str]] = Latest(frozenset())

    @asynccontextmanager
    async def joined(self) -> AsyncIterator[None]:
        """Holds a Lease inside the block. Leaving deletes it, so the peers take over at once."""
        try:
            async with Supervisor() as tasks:
                tasks.start("watch-leases", self._leases.run)
                tasks.start("renew-lease", self._renew)
                tasks.start("evict-replicas", self._evict)
                yield
        finally:
            self._held_until = 0.0
            with suppress(ApiError, TimeoutError):
                async with asyncio.timeout(2):
                    await self._client.delete(LEASES, self.name, namespace=self._namespace)

    def tenure(self) -> Tenure:
        """The right to write for a node that is taken now. It ends when the lease is lost."""
        term = self.term
        return Tenure(self._epoch.value, lambda: self.term == term and self._held)

    @property
    def _held(self) -> bool:
        return time.monotonic() < self._held_until

    def _observe(self, old: _Lease | None, new: _Lease | None) -> None:
        # The epoch follows the Leases' resource versions, which the API server orders for us.
        epoch = self._epoch.value + 1
        if new:
            self._renewed[new.metadata.name] = time.monotonic()
            epoch = max(epoch - 1, int(new.metadata.resource_version) * _DELETIONS_PER_VERSION)
        elif old:
            del self._renewed[old.metadata.name]
            if old.metadata.name == self.name:
                self._held_until = 0.0
        self._epoch.set(epoch)
        if changed := new or old:
            self._note_late_peers(changed.metadata.name)
        self._announce()

    def _note_late_peers(self, renewer: str) -> None:
        """Counts renewals, not seconds, so that an outage of the API server makes no peer late."""
        peers = {key.name: lease for key, lease in self._leases.objects.value.items()}
        if renewer == self.name:
            self._missed.update(peers.keys())
        del self._missed[renewer]
        period = self._duration * RENEW_AFTER
        self.late.set(
            frozenset(
                name
                for name, lease in peers.items()
                if self._missed[name] * period > lease.spec.lease_duration_seconds * LATE_AFTER
            )
        )

    def _announce(self) -> None:
        leases = self._leases.objects.value.values() if self._held else ()
        members = {lease.metadata.name: lease.spec.holder_identity for lease in leases}
        if members != self.members.value:
            log.info("replicas changed" if members else "lease lost", replicas=sorted(members))
            REPLICAS.set(len(members))
            self.members.set(members)

    async def _renew(self) -> None:
        failures = 0
        while True:
            began = time.monotonic()
            try:
                async with asyncio.timeout(self._duration * GIVE_UP_AFTER):
                    await self._write_lease()
            except (ApiError, TimeoutError) as error:
                failures += 1
                if is_worth_logging(failures):
                    log.warning("cannot renew the lease", error=describe(error))
                await asyncio.sleep(min(1.0, self._duration * RENEW_AFTER))
                continue
            failures = 0
            if not self._held:
                self.term += 1
                self.members.touch()
                # An outage that kept us away kept the peers away too: give them their time.
                self._renewed = dict.fromkeys(self._renewed, time.monotonic())
            if self.name in self._renewed:
                self._held_until = began + self._duration * GIVE_UP_AFTER
            self._announce()
            await asyncio.sleep(began + self._duration * RENEW_AFTER - time.monotonic())

    async def _write_lease(self) -> None:
        """Renews our Lease, and waits to see that in the watch: our view is then current."""
        lease = {
            "apiVersion": LEASES.api_version,
            "kind": "Lease",
            "metadata": {"name": self.name, "labels": {MEMBER_LABEL: "v1"}},
            "spec": {
                "holderIdentity": self._address,
                "leaseDurationSeconds": int(self._duration),
                "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            },
        }
        written = await self._client.patch(
            LEASES, self.name, lease, kind="apply", namespace=self._namespace
        )
        version = int(written["metadata"]["resourceVersion"])
        await self._epoch.until(lambda epoch: epoch >= version * _DELETIONS_PER_VERSION)

    async def _evict(self) -> None:
        while True:
            await asyncio.sleep(min(0.25, self._duration / 20))
            self._announce()
            for lease in list(self._leases.objects.value.values()):
                name, patience = lease.metadata.name, lease.spec.lease_duration_seconds
                silence = time.monotonic() - self._renewed.get(name, time.monotonic())
                if self._held and silence > patience * EVICT_AFTER:
                    unchanged = {"resourceVersion": lease.metadata.resource_version}
                    # A conflict means that it renewed after all.
                    with suppress(ApiError):
                        await self._client.delete(
                            LEASES, name, namespace=self._namespace, preconditions=unchanged
                        )
