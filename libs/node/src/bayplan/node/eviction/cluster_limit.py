"""Stops evictions across the cluster when the replacements do not start.

A bad probe fails on every node at once, and no node can see that alone. So each eviction is first
entered in a ConfigMap that all nodes share, under its resource. While a resource has
`MAX_UNREPLACED` open entries, nobody evicts over it.

A node sees only its own pods, so an entry is closed by the node on which a new pod starts with that
resource. Any such pod will do, since the evicted one's controller may have been deleted.
"""

import time
from collections.abc import Callable, Iterable
from datetime import datetime

import msgspec
from msgspec.structs import replace

from bayplan.common.kube.accounts import DEFAULT_NAMESPACE
from bayplan.common.kube.client import ApiError, KubeClient
from bayplan.common.kube.objects import ConfigMap, Pod
from bayplan.common.kube.resources import CONFIG_MAPS
from bayplan.node.eviction.removal import BlockedError, controller_of

MAX_UNREPLACED = 2
MAX_CLOSED = 16
"""Closed entries are kept for a while, so that no pod closes two."""
SKEW_SECONDS = 15.0
"""How far a node's clock may be ahead of the API server's."""


class _Evicted(msgspec.Struct, frozen=True, omit_defaults=True):
    namespace: str
    name: str
    uid: str
    controller: str
    at: float
    replaced_by: str = ""


class ClusterLimit:
    """The shared count of one service. Its methods raise ApiError: 409 if another was quicker."""

    def __init__(self, client: KubeClient, service: str) -> None:
        self._client = client
        self._name = f"bayplan-{service}-evictions"
        own = client.credentials.namespace  # "default" is that of a kubeconfig which names none.
        self._namespace = DEFAULT_NAMESPACE if own == "default" else own

    async def enter(self, resource: str, pod: Pod) -> None:
        """Call it before the eviction. Raises BlockedError."""

        def entered(entries: list[_Evicted]) -> list[_Evicted]:
            others = [each for each in entries if each.uid != pod.metadata.uid]
            names = [f"{each.namespace}/{each.name}" for each in others if not each.replaced_by]
            if len(names) >= MAX_UNREPLACED:
                raise BlockedError(
                    f"{' and '.join(names)} were evicted over {resource}, and their replacements "
                    f"have not started; to go on, remove that key from the ConfigMap {self._name}"
                )
            entry = _Evicted(*pod.key, pod.metadata.uid, controller_of(pod).uid, time.time())
            return [*others, entry]

        try:
            await self._change(resource, entered)
        except ApiError as error:
            if error.status in (403, 404):
                raise BlockedError(f"the cluster's limit cannot be read ({error})") from None
            raise

    async def withdraw(self, resource: str, pod: Pod) -> None:
        """The pod was entered, and then not evicted after all."""
        uid = pod.metadata.uid
        await self._change(resource, lambda entries: [e for e in entries if e.uid != uid])

    async def count_started(self, resource: str, pods: Iterable[Pod]) -> None:
        """Each of these pods has started with a working device. It may be told more than once."""

        def closed(entries: list[_Evicted]) -> list[_Evicted]:
            for pod in pods:
                if entry := _replaced_by(pod, entries):
                    entries[entries.index(entry)] = replace(entry, replaced_by=pod.metadata.uid)
            forgotten = [each for each in entries if each.replaced_by][:-MAX_CLOSED]
            return [each for each in entries if each not in forgotten]

        await self._change(resource, closed)

    async def _change(
        self, resource: str, change: Callable[[list[_Evicted]], list[_Evicted]]
    ) -> None:
        name, namespace, key = self._name, self._namespace, resource.replace("/", "_")
        shared = await self._client.get(CONFIG_MAPS, name, ConfigMap, namespace=namespace)
        before = _decoded(shared.data.get(key, ""))
        if (after := change(list(before))) != before:
            patch = {
                "metadata": {"resourceVersion": shared.metadata.resource_version},
                "data": {key: msgspec.json.encode(after).decode()},
            }
            await self._client.patch(CONFIG_MAPS, name, patch, namespace=namespace)


def _replaced_by(pod: Pod, entries: list[_Evicted]) -> _Evicted | None:
    """The open entry that this pod closes: one of its own controller's, or else the oldest."""
    if any(pod.metadata.uid in (each.uid, each.replaced_by) for each in entries):
        return None
    created = datetime.fromisoformat(pod.metadata.creation_timestamp or "").timestamp()
    owners = {owner.uid for owner in pod.metadata.owner_references}
    waiting = [each for each in entries if not each.replaced_by]
    own = (e for e in waiting if e.controller in owners and created >= e.at - SKEW_SECONDS)
    return next(own, None) or next((each for each in waiting if created >= each.at), None)


def _decoded(text: str) -> list[_Evicted]:
    """The entries under one key. An operator may have emptied it, to let evictions go on."""
    try:
        return msgspec.json.decode(text, type=list[_Evicted])
    except msgspec.MsgspecError:
        return []
