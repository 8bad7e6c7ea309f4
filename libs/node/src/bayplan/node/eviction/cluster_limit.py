"""Stops evictions across the cluster when the replacements do not start.

A bad probe fails on every node at once, and no node can see that alone. So each eviction is first
entered in a ConfigMap that all nodes share, under its resource, and stays there until the pod's
replacement has started. While a resource has `MAX_UNREPLACED` entries, nobody evicts over it.
"""

import time
from datetime import datetime

import msgspec

from bayplan.common.kube.accounts import DEFAULT_NAMESPACE
from bayplan.common.kube.client import ApiError, KubeClient
from bayplan.common.kube.objects import ConfigMap, Pod
from bayplan.common.kube.resources import CONFIG_MAPS, PODS
from bayplan.node.eviction.removal import BlockedError, controller_of

MAX_UNREPLACED = 2
CONTROLLER_SECONDS = 15.0
"""How long a controller may take to make the replacement, and how far clocks may differ."""


class _Evicted(msgspec.Struct, frozen=True):
    namespace: str
    name: str
    uid: str
    controller: str
    at: float


class ClusterLimit:
    def __init__(self, client: KubeClient, service: str) -> None:
        self._client = client
        self._name = f"bayplan-{service}-evictions"
        own = client.credentials.namespace  # "default" is that of a kubeconfig which names none.
        self._namespace = DEFAULT_NAMESPACE if own == "default" else own

    async def enter(self, resource: str, pod: Pod) -> None:
        """Raises BlockedError, or ApiError: 409 if another node was quicker."""
        try:
            shared = await self._client.get(
                CONFIG_MAPS, self._name, ConfigMap, namespace=self._namespace
            )
        except ApiError as error:
            if error.status in (403, 404):
                raise BlockedError(f"the cluster's limit cannot be read ({error})") from None
            raise
        key, uid = resource.replace("/", "_"), pod.metadata.uid
        others = [each for each in _decoded(shared.data.get(key, "")) if each.uid != uid]
        unreplaced = [each for each in others if not await self._is_replaced(each)]
        if len(unreplaced) >= MAX_UNREPLACED:
            names = " and ".join(f"{each.namespace}/{each.name}" for each in unreplaced)
            raise BlockedError(
                f"{names} were evicted over {resource}, and their replacements have not started"
            )
        entry = _Evicted(*pod.key, uid, controller_of(pod).uid, time.time())
        patch = {
            "metadata": {"resourceVersion": shared.metadata.resource_version},
            "data": {key: msgspec.json.encode([*unreplaced, entry]).decode()},
        }
        await self._client.patch(CONFIG_MAPS, self._name, patch, namespace=self._namespace)

    async def _is_replaced(self, evicted: _Evicted) -> bool:
        async def pods(fields: str) -> list[Pod]:
            found = await self._client.list_all(
                PODS, Pod, namespace=evicted.namespace, fields=fields
            )
            return found.items

        if abs(time.time() - evicted.at) < CONTROLLER_SECONDS:
            return False
        # A StatefulSet or a Job makes the replacement only once the old pod has gone.
        if any(p.metadata.uid == evicted.uid for p in await pods(f"metadata.name={evicted.name}")):
            return False
        return not any(_replaces(pod, evicted) for pod in await pods("status.phase=Pending"))


def _replaces(pod: Pod, evicted: _Evicted) -> bool:
    created = datetime.fromisoformat(pod.metadata.creation_timestamp or "").timestamp()
    owners = (owner.uid for owner in pod.metadata.owner_references)
    return evicted.controller in owners and created >= evicted.at - CONTROLLER_SECONDS


def _decoded(text: str) -> list[_Evicted]:
    """Nothing, for a key that an operator has removed or emptied to let evictions go on."""
    try:
        return msgspec.json.decode(text, type=list[_Evicted])
    except msgspec.MsgspecError:
        return []
