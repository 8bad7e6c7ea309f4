"""Which pods hold which ids. Allocate names no pod, and nothing says when a device is given back.

Kubelet's checkpoint has each allocation's pod UID, but keeps it after the pod has gone. So an
allocation is held until it is shown to have ended: its pod has finished, or neither the API server
nor kubelet's PodResources has known it for a while. It is held again if its pod turns up.
"""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import grpc
import structlog

from bayplan.common.aio.folder_watch import FolderWatch
from bayplan.common.aio.latest import Latest
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.files import FileIdentity, identify
from bayplan.common.kube.client import KubeClient
from bayplan.common.kube.events import Subject
from bayplan.common.kube.list_watch import watch_pods
from bayplan.common.kube.objects import Pod
from bayplan.common.kubelet.layout import KubeletLayout
from bayplan.common.kubelet.pod_resources import PodResourcesClient
from bayplan.common.tracing import pod_span
from bayplan.device_plugin.settings import Settings
from bayplan.node.kubelet_checkpoint import read_allocations
from bayplan.node.ledger.ledger import GONE_SECONDS

log = structlog.get_logger()
POLL_SECONDS = 1.0
RETRY_SECONDS = 10.0
BACKSTOP_SECONDS = 60.0
MAX_UNMATCHED = 4096


class Grant(NamedTuple):
    resource: str
    ids: frozenset[str]


@dataclass
class Holding:
    grant: Grant
    pod_uid: str = ""
    pod: Subject | None = None
    """Set while the pod is known to be there."""
    missing_since: float | None = None
    ended: bool = False
    allocated_ns: tuple[int, int] | None = None
    """When Allocate began and ended, until its pod is known."""


class Holders:
    def __init__(self, settings: Settings, client: KubeClient | None) -> None:
        self.changes = Latest(None)
        self.known = False
        """False until kubelet has been heard; any device may be held till then."""
        self._kubelet = KubeletLayout(settings.kubelet_dir)
        self._checkpoint = settings.socket_dir / self._kubelet.device_checkpoint.name
        self._read: FileIdentity | None = None
        self._pods = client and watch_pods(client, settings.node_name, on_change=self._pod_changed)
        self._pods_by_uid: dict[str, Pod] = {}
        self._mirrors: dict[str, Pod] = {}
        """Kept apart: anyone can write the annotation that names a mirror's pod."""
        self._recorded: dict[tuple[str, str, Grant], Holding] = {}
        self._unmatched: dict[Grant, Holding] = {}
        self._awaited = False
        self._wake = Latest(None)

    def __iter__(self) -> Iterator[Holding]:
        return (h for h in (*self._recorded.values(), *self._unmatched.values()) if not h.ended)

    def allocated(self, grant: Grant, began_ns: int) -> None:
        """Counts as held from this call on. It wakes nothing: kubelet's checkpoint will."""
        self._unmatched[grant] = Holding(grant, allocated_ns=(began_ns, time.time_ns()))
        if len(self._unmatched) > MAX_UNMATCHED:
            del self._unmatched[next(iter(self._unmatched))]

    def set_awaited(self, awaited: bool) -> None:
        """Say whether anything waits for a holder to go. Only then is kubelet polled."""
        if awaited and not self._awaited:
            self._wake.touch()
        self._awaited = awaited

    async def read_checkpoint(self) -> None:
        if (identity := identify(self._checkpoint)) in (None, self._read):
            return
        self._read = identity
        try:
            allocations = await asyncio.to_thread(read_allocations, self._checkpoint)
        except (OSError, ValueError) as error:
            log.warning("kubelet's checkpoint is unreadable", error=str(error))
            self.known = False
            return
        self.known = True
        listed = {(a.pod_uid, a.container, Grant(a.resource, a.ids)) for a in allocations}
        for key in listed - self._recorded.keys():
            pod_uid, container, grant = key
            self._recorded[key] = Holding(grant, pod_uid)
            if (call := self._unmatched.pop(grant, None)) and call.allocated_ns:
                _trace(grant, pod_uid, container, *call.allocated_ns)
        self._recorded = {k: h for k, h in self._recorded.items() if k in listed or not h.ended}

    async def recheck(self) -> None:
        """Before an edit gives devices up. With no pod watch, no event tells of a pod's return."""
        ended = [holding for holding in self._recorded.values() if holding.ended]
        if ended and not self._pods and (listed := await self._ask_kubelet()):
            owners = _owners(listed)
            for holding in ended:
                if pod := _owner(holding.grant, owners):
                    holding.pod, holding.ended, holding.missing_since = pod, False, None

    async def run(self) -> None:
        async with Supervisor() as tasks:
            tasks.start("kubelet-checkpoint", self._watch_checkpoint)
            if self._pods:
                tasks.start("pod-watch", self._pods.run)
            while True:
                seen = self._wake.version
                await self.read_checkpoint()
                pause = await self._review()
                self.changes.touch()
                await self._wake.changed(seen, within=pause)

    async def _watch_checkpoint(self) -> None:
        with FolderWatch([self._checkpoint.parent], backstop=BACKSTOP_SECONDS) as folder:
            async for _ in folder.changes():
                if identify(self._checkpoint) != self._read:
                    self._wake.touch()

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if old:
            self._index_of(old).pop(old.node_uid, None)
        if new:
            self._index_of(new)[new.node_uid] = new
        if not old or not new or old.finished != new.finished:
            self._wake.touch()

    def _index_of(self, pod: Pod) -> dict[str, Pod]:
        return self._pods_by_uid if pod.node_uid == pod.metadata.uid else self._mirrors

    async def _review(self) -> float | None:
        """Returns how soon to look again, if no event comes first."""
        doubtful = []
        for holding in (*self._recorded.values(), *self._unmatched.values()):
            if pod := self._pods_by_uid.get(holding.pod_uid) or self._mirrors.get(holding.pod_uid):
                name, namespace, uid = pod.metadata.name, pod.metadata.namespace, pod.metadata.uid
                holding.pod = Subject(name=name, namespace=namespace, uid=uid)
                holding.ended, holding.missing_since = pod.finished, None
            elif holding.ended:
                continue
            elif self._awaited or (holding.pod_uid and (not holding.pod or holding.pod.uid)):
                doubtful.append(holding)
        if self.known and not doubtful:
            return None
        if (listed := await self._ask_kubelet()) is None:
            return POLL_SECONDS if self._awaited else RETRY_SECONDS
        if not self.known:
            self.known = True
            self._unmatched |= {grant: Holding(grant, pod=pod) for grant, pod in listed.items()}
        owners, now = _owners(listed), time.monotonic()
        # Kubelet does not list what init containers hold, so its word alone is not enough.
        unheard = self._pods and not self._pods.connected.value
        for holding in doubtful:
            holding.pod = _owner(holding.grant, owners)
            may_be_there = holding.pod or (unheard and holding.pod_uid)
            holding.missing_since = None if may_be_there else holding.missing_since or now
            holding.ended = now - (holding.missing_since or now) >= GONE_SECONDS
        self._unmatched = {grant: h for grant, h in self._unmatched.items() if not h.ended}
        unsettled = any(not h.ended and (self._awaited or not h.pod) for h in doubtful)
        return POLL_SECONDS if unsettled else None

    async def _ask_kubelet(self) -> dict[Grant, Subject] | None:
        try:
            async with PodResourcesClient(self._kubelet.pod_resources_socket) as kubelet:
                pods = (await kubelet.list_pods()).pod_resources
        except grpc.RpcError:
            return None
        return {
            Grant(devices.resource_name, frozenset(devices.device_ids)): Subject(
                name=pod.name, namespace=pod.namespace
            )
            for pod in pods
            for container in pod.containers
            for devices in container.devices
        }


def _owners(listed: dict[Grant, Subject]) -> dict[tuple[str, str], Subject]:
    return {(grant.resource, id_): pod for grant, pod in listed.items() for id_ in grant.ids}


def _owner(grant: Grant, owners: dict[tuple[str, str], Subject]) -> Subject | None:
    return next(filter(None, (owners.get((grant.resource, id_)) for id_ in grant.ids)), None)


def _trace(grant: Grant, pod_uid: str, container: str, began_ns: int, ended_ns: int) -> None:
    ids = sorted(grant.ids)
    attributes: dict[str, str | list[str]] = {
        "k8s.container.name": container,
        "bayplan.resource": grant.resource,
        "bayplan.device.ids": ids,
    }
    name = "device-plugin.allocate"
    with pod_span(name, pod_uid, attributes, start_ns=began_ns, end_ns=ended_ns):
        log.info(
            "allocated", resource=grant.resource, ids=ids, pod_uid=pod_uid, container=container
        )
