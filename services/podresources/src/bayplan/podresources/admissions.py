"""Tells that kubelet may have allocated something, without asking it and without its folder.

Kubelet's folder holds its key and every pod's Secrets, so the service does not mount it. It relies
on the order in which kubelet starts a pod:

1. It allocates devices, which it checkpoints beside the plugins' sockets, and CPUs and memory.
2. It makes the pod's cgroup.
3. It prepares the pod's claims.
4. The runtime makes the sandbox. CNI plugins ask now, and the first container's cgroup appears.
"""

import time
from pathlib import Path

from bayplan.common.aio.folder_watch import FolderWatch
from bayplan.common.files import identify
from bayplan.common.kubelet.layout import KubeletLayout
from bayplan.node.claims import claim_names
from bayplan.node.containers.cgroups import Cgroups
from bayplan.node.pods import NodePods

Stamp = list[object]

CLOCK_TICK_NS = 20_000_000
"""File times move in ticks, so a file this new could change again and look the same."""


class Admissions:
    """Makes stamps. While a settled stamp stays the same, kubelet has given no pod anything."""

    def __init__(
        self, layout: KubeletLayout, cgroup_root: Path, pods: NodePods | None, watch: FolderWatch
    ) -> None:
        """It has `watch` follow the folders in which a change may alter kubelet's answer."""
        self._watch = watch
        self.cgroups = Cgroups(cgroup_root)
        self._files = layout.device_checkpoint, layout.pod_resources_socket
        self._pods = pods
        self._tiers: list[str] = []
        """The cgroups that kubelet makes pods' cgroups in: one for each QoS class."""
        self._starting: list[str] = []
        """The cgroups of pods whose claims kubelet may be preparing."""
        self._settled: Stamp | None = None

    def stamp(self) -> Stamp:
        """Where inotify cannot tell of new cgroups, it equals no other."""
        news = self._watch.news()
        return [*map(identify, self._files), object() if news is None else news, self._tiers]

    def settled_stamp(self) -> Stamp | None:
        """None if an equal stamp later would not prove that nothing was allocated meanwhile."""
        if (stamp := self.stamp()) == self._settled:
            return stamp
        tiers = self._tiers
        self._read_cgroups()
        if self._tiers != tiers:
            return self.settled_stamp()
        now, checkpoint = time.time_ns(), identify(self._files[0])
        just_changed = checkpoint and abs(now - checkpoint.modified_ns) < CLOCK_TICK_NS
        self._settled = stamp if self._tiers and not (self._starting or just_changed) else None
        return self._settled

    def _read_cgroups(self) -> None:
        listing, root = self.cgroups.list(), self.cgroups.hierarchy
        pods = listing.pods if listing else {}
        parents = listing.parents if listing else frozenset()
        self._tiers = sorted(root + path for path in parents - {pod.path for pod in pods.values()})
        self._starting = [
            root + pod.path
            for uid, pod in pods.items()
            if not pod.containers and self._may_await_claims(uid)
        ]
        cgroups = map(Path, (*self._tiers, *self._starting))
        self._watch.follow([*(file.parent for file in self._files), *cgroups])

    def _may_await_claims(self, uid: str) -> bool:
        pod = self._pods.get(uid) if self._pods else None
        return pod is None or (not pod.finished and bool(claim_names(pod)))
