"""Has kubelet try again to start a pod as soon as that can succeed."""

import structlog

from bayplan.common.aio.latest import Latest, changes_of
from bayplan.common.aio.retry import retrying
from bayplan.common.kube.client import ApiError, KubeClient, Listing, is_transient
from bayplan.common.kube.objects import Key, Pod
from bayplan.common.kube.resources import PODS
from bayplan.common.kubelet.pod_sync import request_sync
from bayplan.dra.claims import ResourceClaim
from bayplan.dra.lookup import ClaimLookup
from bayplan.node.claims import claim_names

log = structlog.get_logger()


class Retries:
    """Asks kubelet to sync the pods that wait for this driver.

    After a Prepare that failed, or that found no driver, kubelet waits 60 to 90 s. So a sync is
    requested for every waiting pod when the driver returns, and for those that were
    refused when another claim is released. Only a driver that acts as its node has that right.
    """

    def __init__(
        self, kube: KubeClient, claims: ClaimLookup, *, driver: str, node_name: str
    ) -> None:
        self._kube = kube
        self._claims = claims
        self._driver = driver
        self._node_name = node_name
        self._refused: set[str] = set()
        self._releases = Latest(None)

    def note_refusal(self, claim_uid: str) -> None:
        if self._kube.credentials.node:
            self._refused.add(claim_uid)

    def note_release(self) -> None:
        if self._refused:
            self._releases.touch()

    async def run(self, returns: Latest[None]) -> None:
        if not self._kube.credentials.node:
            return
        handled = 0
        async for _ in changes_of(returns, self._releases):
            refused, self._refused = self._refused, set()
            everyone, handled = returns.version != handled, returns.version
            if everyone or refused:
                await self._sync_waiting(None if everyone else refused)

    async def _sync_waiting(self, only: set[str] | None) -> None:
        # A watch could be behind kubelet's, and miss a pod that kubelet has just given up on.
        pods: Listing[Pod] = await retrying("list pods", when=is_transient)(
            self._kube.list_all, PODS, Pod, fields=f"spec.nodeName={self._node_name}"
        )
        for pod in filter(_is_waiting, pods.items):
            try:
                await retrying("sync a pod", when=is_transient, attempts=3)(self._sync, pod, only)
            except ApiError as error:
                if error.status != 404:
                    log.warning("a pod waits for kubelet", pod_uid=pod.node_uid, error=str(error))

    async def _sync(self, pod: Pod, only: set[str] | None) -> None:
        """Requests a sync if the pod has a claim of this driver's that is in `only`, if given."""
        keys = [Key(pod.metadata.namespace, name) for name in claim_names(pod)]
        for claim in (await self._claims.find(keys)).values():
            if isinstance(claim, ApiError):
                raise claim
            if not (isinstance(claim, ResourceClaim) and claim.allocated_devices(self._driver)):
                continue
            if only is None or claim.ref.uid in only:
                await request_sync(self._kube, pod.key)
                return


def _is_waiting(pod: Pod) -> bool:
    statuses = pod.status.all_container_statuses
    waiting = not statuses or any("waiting" in each.state for each in statuses)
    return (
        waiting and bool(claim_names(pod)) and not (pod.finished or pod.metadata.deletion_timestamp)
    )
