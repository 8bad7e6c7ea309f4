"""Tells which running containers have been given a held device.

The kernel's cgroups say which containers exist, and in which pod. A pod's status only adds their
names, which tell a holder from a sidecar. A late status therefore delays an answer, and never
makes a container look gone.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from bayplan.common.kube.events import Subject
from bayplan.common.reports.attention import Kind
from bayplan.node.containers.cgroups import Container
from bayplan.node.containers.live import NodeContainers
from bayplan.node.ledger.records import DeviceKey
from bayplan.node.pods import NodePods

ID_LENGTH = 12
"""As crictl prints it. The ledger stores the ids of all of the node's containers."""


class Trouble(NamedTuple):
    """What is wrong with a holder's device."""

    kind: Kind
    reason: str


@dataclass(frozen=True, kw_only=True)
class Holder:
    """One pod's hold on one device."""

    key: DeviceKey
    pod_uid: str
    """As kubelet knows it. Empty if the pod is not known yet."""
    pod: Subject | None = None
    """For a pod that only kubelet can name."""
    containers: frozenset[str] = frozenset()
    """The names of those that are given the device. Empty stands for all."""
    claim: Subject | None = None
    """It gets the Events too."""
    trouble: Trouble | None = None
    """What only the door can know. It counts if nothing worse is found."""

    @property
    def uid(self) -> str:
        """What the ledger knows it by."""
        return self.claim.uid if self.claim else self.pod_uid


class HolderContainers:
    """Tells the ledger which of one door's containers exist, as of the last listing."""

    def __init__(self, containers: NodeContainers, pods: NodePods | None) -> None:
        self._containers = containers
        self._pods = pods
        self._holders: dict[DeviceKey, dict[tuple[str, frozenset[str]], Holder]] = {}
        self._starting: dict[str, frozenset[str]] = {}
        """By pod: the containers that it had when it was allowed to start another."""
        self._was_connected = False

    def update(self, holders: Iterable[Holder]) -> None:
        """All of the door's holders. One that shared its device stays while its pod has cgroups."""
        self._was_connected = self._is_connected()
        before, self._holders = self._holders, defaultdict(dict)
        for holder in holders:
            self._holders[holder.key][holder.pod_uid, holder.containers] = holder
        uids = {uid for each in self._holders.values() for uid, _ in each}
        self._starting = {uid: had for uid, had in self._starting.items() if uid in uids}
        for key, now in self._holders.items():
            for left in before.get(key, {}).keys() - now.keys():
                if self._containers.running(left[0]):
                    now[left] = before[key][left]

    def expect_start(self, pod_uid: str) -> None:
        """The runtime is about to look up a container's device numbers. Its cgroup comes later."""
        self._starting[pod_uid] = frozenset(self._running(pod_uid, afresh=True))

    def end_start(self, pod_uid: str) -> bool:
        """Kubelet starts one container of a pod at a time, so a new attempt ends the last one."""
        return self._starting.pop(pod_uid, None) is not None

    def alive(self, holders: Collection[str]) -> frozenset[str] | None:
        """Every container that can have been given a device of these holders; None if unknown."""
        if not (listing := self._containers.listing.value):
            return None
        for uid in self._starting.keys() & (holders or self._starting):
            if self._running(uid).keys() <= self._starting[uid]:
                return None
        return frozenset(id_[:ID_LENGTH] for pod in listing.pods.values() for id_ in pod.containers)

    def reaching(
        self, key: DeviceKey, holders: Collection[str], among: Collection[str]
    ) -> frozenset[str] | None:
        """Those of `among` that still run, and may have been given this device; None if unknown."""
        known = self._holders.get(key, {}).values()
        uids = {each.uid for each in known}
        is_known = holders and uids.issuperset(holders) and all(each.pod_uid for each in known)
        if not (is_known and self._containers.listing.value):
            return None
        # Kubelet tells no driver of a second pod that shares a claim. Only the API server does.
        if any(each.claim for each in known) and not (self._was_connected and self._is_connected()):
            return None
        return frozenset(id_ for each in known for id_ in self._may_have_device(each, among))

    def named(self, holder: Holder) -> dict[str, str]:
        """The running containers that surely have the device: their names, by id."""
        running = self._running(holder.pod_uid, afresh=True)
        return {
            id_: name
            for id_, name in self._names(holder.pod_uid).items()
            if id_ in running and name in (holder.containers or [name])
        }

    def started_before(self, holder: Holder, name: str, moment: float) -> bool:
        """Whether the container surely did. Its status gives the time in whole seconds."""
        if not (pod := self._pods.get(holder.pod_uid) if self._pods is not None else None):
            return False
        return any(
            datetime.fromisoformat(state.started_at).timestamp() + 1 <= moment
            for status in pod.status.all_container_statuses
            for state in status.state.values()
            if status.name == name and state.started_at
        )

    def _may_have_device(self, holder: Holder, among: Collection[str]) -> Iterator[str]:
        running, names = self._running(holder.pod_uid), self._names(holder.pod_uid)
        old = [id_ for id_ in running if id_ in among]
        yield from (i for i in old if i in names and names[i] in (holder.containers or [names[i]]))
        # One with no name is the pod's sandbox, or a container whose status is late.
        unnamed = [id_ for id_ in old if id_ not in names]
        found = {names[id_] for id_ in running if id_ in names}
        if holder.containers and holder.containers <= found:
            return
        # containerd's sandbox is older than any container. CRI-O's need not have a process.
        if len(unnamed) > 1 or any("crio-" in running[id_].path for id_ in unnamed):
            yield from unnamed

    def _is_connected(self) -> bool:
        return self._pods is not None and self._pods.connected.value

    def _running(self, pod_uid: str, *, afresh: bool = False) -> Mapping[str, Container]:
        running = self._containers.running(pod_uid, afresh=afresh)
        return {each.id[:ID_LENGTH]: each for each in running}

    def _names(self, pod_uid: str) -> dict[str, str]:
        pod = self._pods.get(pod_uid) if self._pods is not None else None
        if not pod or pod.is_mirror:  # Anyone can write a mirror pod, so its status frees nothing.
            return {}
        return {id_[:ID_LENGTH]: name for id_, name in pod.status.container_names.items()}
