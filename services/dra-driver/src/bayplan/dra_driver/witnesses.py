"""What the API server and kubelet say about the pods on this node and the claims that they use."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import grpc

from bayplan.common.errors import describe
from bayplan.common.kube.client import ApiError, KubeClient
from bayplan.common.kube.list_watch import ListWatch
from bayplan.common.kube.objects import Key
from bayplan.common.kube.resources import PODS
from bayplan.common.kubelet.pod_resources import PodResourcesClient
from bayplan.dra_driver.claims import Ref
from bayplan.dra_driver.pods import ClaimingPod
from bayplan.dra_driver.store import Record
from bayplan.wire.podresources_v1_pb2 import PodResources


class SilentWitnessError(Exception):
    """No answer, so nothing may be concluded."""


class Witnesses:
    def __init__(self, kube: KubeClient, kubelet_socket: Path, node_name: str) -> None:
        self._kube = kube
        self._kubelet_socket = kubelet_socket
        self._selector = f"spec.nodeName={node_name}"
        self.watch = ListWatch(kube, PODS, ClaimingPod, fields=self._selector)

    def pod(self, ref: Ref) -> ClaimingPod | None:
        found = self.watch.get(ref.name, ref.namespace)
        return found if found and found.metadata.uid == ref.uid else None

    def live_pods(self) -> set[str] | None:
        if not self.watch.connected.value:
            return None
        return {pod.node_uid for pod in self.watch.objects.value.values() if not pod.finished}

    def users(self) -> dict[Key, list[Ref]]:
        """The pods that run with each claim. Kubelet prepares a shared claim for only the first."""
        users: dict[Key, list[Ref]] = {}
        for pod, claim in _claims(self.watch.objects.value.values()):
            if pod.started:
                users.setdefault(claim, []).append(pod.ref)
        return users

    async def claims_of_pods(self) -> dict[Key, bool]:
        """Each, with whether a pod has started with it. From a fresh list, not from the watch."""
        try:
            pods = await self._kube.list_all(PODS, ClaimingPod, fields=self._selector)
        except ApiError as error:
            raise SilentWitnessError(str(error)) from None
        started: dict[Key, bool] = {}
        for pod, claim in _claims(pods.items):
            started[claim] = started.get(claim) or pod.started
        return started

    async def kubelets_pods(self) -> list[PodResources]:
        """Empty where this machine has no such socket at all."""
        if not self._kubelet_socket.exists():
            return []
        try:
            async with PodResourcesClient(self._kubelet_socket) as kubelet:
                return list((await kubelet.list_pods()).pod_resources)
        except grpc.RpcError as error:
            raise SilentWitnessError(f"kubelet's PodResources: {describe(error)}") from None


def pods_of(record: Record, users: dict[Key, list[Ref]]) -> list[Ref]:
    """Every pod that is known to have used the claim."""
    later = users.get(Key(record.claim.namespace, record.claim.name), ())
    return [pod for pod in dict.fromkeys([*record.pods, *later]) if pod.uid]


def _claims(pods: Iterable[ClaimingPod]) -> Iterator[tuple[ClaimingPod, Key]]:
    for pod in pods:
        if pod.spec.resource_claims and not pod.finished:
            yield from ((pod, Key(pod.ref.namespace, name)) for name in pod.claim_names.values())
