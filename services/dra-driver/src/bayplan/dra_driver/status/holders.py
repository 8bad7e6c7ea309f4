"""Tells the node's `HolderWatch` which pods hold which devices, and evicts them by device taint."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import suppress

from bayplan.common.aio.latest import Latest, changes_of
from bayplan.common.kube.client import KubeClient
from bayplan.common.kube.objects import Pod
from bayplan.dra.helper import Helper
from bayplan.dra_driver.publish.devices import LOST
from bayplan.dra_driver.state.pod_sources import PodSources
from bayplan.dra_driver.state.prepared import PreparedClaims
from bayplan.dra_driver.status.events import ClaimEvents, subject
from bayplan.hardware.catalog import Catalog
from bayplan.node.claims import claim_names, includes, requests_used
from bayplan.node.eviction.removal import BlockedError, NoRightError, PodDeleter
from bayplan.node.holder_containers import Holder
from bayplan.node.holder_watch import HolderWatch

PAUSE_SECONDS = 0.1
"""Gathers a burst of changes, since each round looks at every claim."""
TAINT_SECONDS = 60.0
"""The controller manager acts on a taint within seconds, unless the claim tolerates it."""


async def follow_holders(
    watch: HolderWatch,
    prepared: PreparedClaims,
    catalog: Latest[Catalog],
    pods: PodSources,
    events: ClaimEvents,
) -> None:
    def holders() -> Iterator[Holder]:
        users = pods.by_claim()
        for record in prepared.records.values():
            claim, live = events.subject_of(record.claim), users.get(record.claim.key, [])
            for grant in record.grants if not record.cleanup_error else ():
                if not grant.resource:
                    continue
                for pod in live:
                    containers = frozenset(
                        each.name
                        for each in pod.all_containers
                        if includes(
                            requests_used(pod, each.name).get(record.claim.name, ()), grant.request
                        )
                    )
                    uid = pod.node_uid
                    yield Holder(key=grant.key, pod_uid=uid, containers=containers, claim=claim)
                if not live:
                    last = next((subject(pod) for pod in record.pods), None)
                    yield Holder(
                        key=grant.key, pod_uid=last.uid if last else "", pod=last, claim=claim
                    )

    async for _ in changes_of(prepared.changed, catalog, pods.watched.changes, events.api):
        watch.update(holders(), catalog.value.entries)
        await asyncio.sleep(PAUSE_SECONDS)


class TaintRemover:
    """Has the cluster remove a pod, by a NoExecute taint on its device, which needs no right.

    A taint removes every pod that has the device's entry. So where another pod has it too, or the
    cluster has no device taints, the pod is deleted in the way that the device plugin would.
    """

    def __init__(
        self, kube: KubeClient, helper: Helper, prepared: PreparedClaims, pods: PodSources
    ) -> None:
        self.tainted: Latest[frozenset[str]] = Latest(frozenset())
        """The names of the entries."""
        self._deleter = PodDeleter(kube)
        self._helper = helper
        self._prepared = prepared
        self._pods = pods
        self._asked: Latest[dict[str, float]] = Latest({})
        """By pod: when its removal was first asked for."""
        self._troubled: set[Holder] = set()

    async def check(self, pod: Pod) -> None:
        if not self._own_entries(pod):
            await self._deleter.check(pod)
            return
        now = time.monotonic()
        if now - self._asked.value.get(pod.node_uid, now) > TAINT_SECONDS:
            raise BlockedError(
                f"its device has the taint {self._helper.name}/{LOST.key}, which its claim "
                "tolerates or the cluster does not act on"
            )
        # A taint ignores disruption budgets, so they are asked first where that is allowed.
        with suppress(NoRightError):
            await self._deleter.check(pod)

    async def remove(self, pod: Pod) -> None:
        if self._own_entries(pod):
            self._asked.set({pod.node_uid: time.monotonic()} | self._asked.value)
        else:
            await self._deleter.remove(pod)

    async def run(self, watch: HolderWatch) -> None:
        """A taint stays until its pod is being deleted or is out of trouble."""
        watched = self._pods.watched
        async for _ in changes_of(self._asked, watch.troubles, watched.changes):
            self._troubled = set(watch.troubles.value)
            entries = {
                uid: names
                for uid in self._asked.value
                if (pod := watched.get(uid)) and not pod.metadata.deletion_timestamp
                if (names := self._own_entries(pod))
            }
            self._asked.set({uid: self._asked.value[uid] for uid in entries})
            self.tainted.set(frozenset().union(*entries.values()))

    def _own_entries(self, pod: Pod) -> set[str]:
        """The entries of the pod's failed devices that no other pod has."""
        if not ((features := self._helper.features.value) and features.taints):
            return set()
        failed = {each.key for each in self._troubled if each.pod_uid == pod.node_uid}
        users, namespace = self._pods.by_claim(), pod.metadata.namespace
        alone = {(namespace, name) for name in claim_names(pod)} & {
            claim for claim, pods in users.items() if len(pods) == 1
        }
        return {
            grant.device
            for record in self._prepared.records.values()
            for grant in record.grants
            if grant.key in failed
            and all(
                other.record.claim.key in alone
                for other in self._prepared.holders(grant.physical_name)
                if other.grant.device == grant.device
            )
        }
