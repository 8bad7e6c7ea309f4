"""The node's pods, by the UID that kubelet, the runtime and cgroups know them by.

For most pods that is `metadata.uid`. A static pod has no API object of its own, only a mirror pod
that names its UID in an annotation. Any pod author can write that annotation, so a mirror counts
only where no real pod has that UID, and only under the static pod's name, where that is known.
"""

from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto

from bayplan.common.kube.client import KubeClient
from bayplan.common.kube.list_watch import ListWatch
from bayplan.common.kube.objects import Key, Pod
from bayplan.common.kube.resources import PODS


class Presence(Enum):
    """What the API server can say of a pod. Only GONE lets what it holds be given away."""

    PRESENT = auto()
    TERMINATING = auto()
    """It is being deleted, and its containers may still run."""
    GONE = auto()
    """It has finished or was deleted. After a forced deletion its containers run a moment more."""
    UNKNOWN = auto()


class PodIndex:
    """Pods by UID, without forged mirrors. No I/O: `update` is given each change."""

    def __init__(self, pods: Iterable[Pod] = ()) -> None:
        self._pods: dict[str, Pod] = {}
        self._mirrors: dict[str, dict[Key, Pod]] = {}
        """By the UID that they name, then by their own name."""
        for pod in pods:
            self.update(None, pod)

    def update(self, old: Pod | None, new: Pod | None) -> None:
        if old and old.is_mirror:
            mirrors = self._mirrors.get(old.node_uid, {})
            mirrors.pop(old.key, None)
            if not mirrors:
                self._mirrors.pop(old.node_uid, None)
        elif old:
            self._pods.pop(old.node_uid, None)
        if new and new.is_mirror:
            self._mirrors.setdefault(new.node_uid, {})[new.key] = new
        elif new:
            self._pods[new.node_uid] = new

    def get(self, uid: str, key: Key | None = None) -> Pod | None:
        """Pass the `key` that kubelet or the runtime gave for the pod: it decides between mirrors.

        Without it a mirror that has not finished is chosen, so that no forgery ends a holding.
        """
        if pod := self._pods.get(uid):
            return pod
        mirrors = self._mirrors.get(uid, {})
        if key:
            return mirrors.get(key)
        return min(mirrors.values(), key=lambda mirror: mirror.finished, default=None)

    def uids(self) -> set[str]:
        return self._pods.keys() | self._mirrors.keys()

    def __iter__(self) -> Iterator[Pod]:
        """Every pod, finished ones too, but no mirror that names a real pod's UID."""
        yield from self._pods.values()
        for uid, mirrors in self._mirrors.items():
            if uid not in self._pods:
                yield from mirrors.values()

    def presence(
        self, uid: str, *, current: bool, static: bool = False, key: Key | None = None
    ) -> Presence:
        """`current` says whether the index is up to date, so that absence from it is proof.

        A `static` pod outlives its mirror, so the mirror's deletion or absence proves nothing.
        """
        pod = self.get(uid, key)
        if pod and pod.finished:
            return Presence.GONE
        if static or (pod and pod.is_mirror):
            return Presence.UNKNOWN
        if pod and pod.metadata.deletion_timestamp:
            return Presence.TERMINATING
        if not current:
            return Presence.UNKNOWN
        return Presence.PRESENT if pod else Presence.GONE


class NodePods(PodIndex):
    """An index that follows the API server while `run` runs."""

    def __init__(
        self,
        client: KubeClient,
        node_name: str,
        *,
        on_change: Callable[[Pod | None, Pod | None], None] = lambda old, new: None,
    ) -> None:
        super().__init__()
        self.client = client

        def update(old: Pod | None, new: Pod | None) -> None:
            self.update(old, new)
            on_change(old, new)

        on_node = f"spec.nodeName={node_name}"
        self._watch = ListWatch(client, PODS, Pod, fields=on_node, on_change=update)
        self.run = self._watch.run
        self.changes = self._watch.objects
        """Wait on this, but read pods through the index."""
        self.synced = self._watch.synced
        self.connected = self._watch.connected

    def named(self, key: Key) -> Pod | None:
        pod = self._watch.objects.value.get(key)
        return pod if pod and self.get(pod.node_uid, key) is pod else None

    def is_gone(self, uid: str) -> bool:
        """False in an outage. Kubelet's watch can be ahead, so a brand-new pod looks gone too."""
        return self.presence(uid, current=self.connected.value) is Presence.GONE
