"""What the API server and kubelet say about the pods on this node and the claims that they use."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import grpc

from bayplan.common.errors import describe
from bayplan.common.kube.client import ApiError, KubeClient
from bayplan.common.kube.objects import Key, Pod
from bayplan.common.kube.resources import PODS
from bayplan.common.kubelet.pod_resources import PodResourcesClient
from bayplan.dra.claims import Ref
from bayplan.node.claims import claim_names
from bayplan.node.pods import NodePods
from bayplan.wire.podresources_v1_pb2 import PodResources

DELETED_PODS_KEPT = 256
"""More than a node runs."""


class NoAnswerError(Exception):
    """The API server or kubelet did not answer, so nothing may be concluded about any pod."""


class PodSources:
    """Asks the API server and kubelet which pods this node has, and which claims they use."""

    def __init__(self, kube: KubeClient, kubelet_socket: Path, node_name: str) -> None:
        self._kube = kube
        self._kubelet_socket = kubelet_socket
        self._selector = f"spec.nodeName={node_name}"
        self.watched = NodePods(kube, node_name, on_change=self._note_deletion)
        self._deleted: deque[tuple[str, Key]] = deque(maxlen=DELETED_PODS_KEPT)

    def _note_deletion(self, old: Pod | None, new: Pod | None) -> None:
        if old and not new:
            self._deleted.extend((pod.node_uid, claim) for pod, claim in _claims([old]))

    def deleted_users(self, claim: Key) -> list[str]:
        """The UIDs of the claim's pods that were lately deleted before they had finished."""
        return [uid for uid, used in self._deleted if used == claim]

    async def listed(self) -> list[Pod]:
        """The node's pods, afresh: kubelet's watch may be ahead of the driver's."""
        try:
            return (await self._kube.list_all(PODS, Pod, fields=self._selector)).items
        except ApiError as error:
            raise NoAnswerError(str(error)) from None

    def live_pods(self) -> set[str] | None:
        if not self.watched.connected.value:
            return None
        return {pod.node_uid for pod in self.watched if not pod.finished}

    async def pod_with(self, ref: Ref, claims: Collection[str]) -> Pod | None:
        """The pod, once it shows these claims. Kubelet's watch may be ahead of the driver's."""
        pod = self.watched.get(ref.uid)
        if pod and set(claim_names(pod)).issuperset(claims):
            return pod
        with suppress(ApiError):
            fields = f"{self._selector},metadata.name={ref.name}"
            listed = await self._kube.list_all(PODS, Pod, namespace=ref.namespace, fields=fields)
            return next((each for each in listed.items if each.metadata.uid == ref.uid), None)
        return None

    def by_claim(self) -> dict[Key, list[Pod]]:
        """The unfinished pods of each claim. Kubelet prepares a shared one only for the first."""
        users: dict[Key, list[Pod]] = {}
        for pod, claim in _claims(self.watched):
            users.setdefault(claim, []).append(pod)
        return users

    async def claims_of_pods(self) -> dict[Key, bool]:
        """Each claim, with whether a pod has started with it. From a fresh list of pods."""
        started: dict[Key, bool] = {}
        for pod, claim in _claims(await self.listed()):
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
            raise NoAnswerError(f"kubelet's PodResources: {describe(error)}") from None


def _claims(pods: Iterable[Pod]) -> Iterator[tuple[Pod, Key]]:
    for pod in pods:
        if not pod.finished:
            yield from ((pod, Key(pod.metadata.namespace, name)) for name in claim_names(pod))
