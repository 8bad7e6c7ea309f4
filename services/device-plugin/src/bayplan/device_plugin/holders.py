"""Which pods hold which ids. Allocate names no pod, and nothing says when a device is given back.

Kubelet's checkpoint has each allocation's pod UID, but keeps it after the pod has gone. So an
allocation is held until it is shown to have ended: its pod has finished, or neither the API server
nor kubelet's PodResources knows it; and it has no process left. It is held again if its pod
turns up.
"""

import asyncio
import base64
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

import grpc
import structlog
from google.protobuf.message import DecodeError

from bayplan.common.aio.folder_watch import FolderWatch
from bayplan.common.aio.latest import Latest
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.files import FileIdentity, identify
from bayplan.common.kube.client import KubeClient
from bayplan.common.kube.events import Subject
from bayplan.common.kube.objects import Pod
from bayplan.common.kubelet.layout import KubeletLayout
from bayplan.common.kubelet.pod_resources import PodResourcesClient
from bayplan.common.tracing import pod_span
from bayplan.device_plugin.settings import Settings
from bayplan.hardware.device import device_id_of
from bayplan.node import proofs
from bayplan.node.containers.live import NodeContainers
from bayplan.node.departures import Departures
from bayplan.node.kubelet_checkpoint import read_allocations
from bayplan.node.ledger.records import DeviceKey
from bayplan.node.pods import NodePods
from bayplan.wire.deviceplugin_v1beta1_pb2 import ContainerAllocateResponse

log = structlog.get_logger()
POLL_SECONDS = 1.0
RETRY_SECONDS = 10.0
BACKSTOP_SECONDS = 60.0
MAX_UNMATCHED = 4096
STARTING_SECONDS = 120.0
"""A pod that has no container this long after Allocate is stuck, and no part of a burst."""


class GivenIds(NamedTuple):
    """The advertised ids of one resource that one container was given."""

    resource: str
    ids: frozenset[str]

    @property
    def keys(self) -> set[DeviceKey]:
        return {DeviceKey(self.resource, device_id_of(id_)) for id_ in self.ids}


@dataclass
class HeldIds:
    """The advertised ids of one resource that pods hold."""

    all: set[str] = field(default_factory=set)
    staying: set[str] = field(default_factory=set)
    """Those whose pods are not being deleted."""


@dataclass
class Holding:
    """One allocation, and what is known of the pod that has it."""

    given: GivenIds
    pod_uid: str = ""
    """Empty, like `container`, until kubelet's checkpoint has the allocation."""
    container: str = ""
    response: str = ""
    pod: Subject | None = None
    """Set while the pod is known to be there."""
    started: float | None = None
    """When kubelet admitted the pod, by the API server."""
    pruned: bool = False
    """It has left kubelet's checkpoint, so a pod that kubelet lists with its ids is another."""
    terminating: bool = False
    ended: bool = False
    allocated_ns: tuple[int, int] | None = None
    """When Allocate began and ended, if this process answered it."""

    @property
    def identity(self) -> str:
        """Its pod's UID, or else something that no other holding has."""
        return self.pod_uid or f"{self.given} at {self.allocated_ns}"

    @property
    def needs_a_name(self) -> bool:
        """For one that the API server does not know: kubelet has not yet named its pod."""
        return not self.pod or bool(self.pod.uid)

    @cached_property
    def host_paths(self) -> set[str]:
        """The device nodes that kubelet gives the container at every start."""
        try:
            response = ContainerAllocateResponse.FromString(base64.b64decode(self.response))
        except (ValueError, DecodeError):
            return set()
        given = (node for node in response.devices if proofs.FOLDER not in node.container_path)
        return {node.host_path for node in given}


class Holders:
    """The allocations that have not ended. It follows them while `run` runs."""

    def __init__(
        self, settings: Settings, client: KubeClient | None, containers: NodeContainers
    ) -> None:
        self._containers = containers
        self._departures = Departures(containers)
        self.changes = Latest(None)
        self.known = False
        """False until kubelet has been heard; any device may be held till then."""
        self._kubelet = KubeletLayout(settings.kubelet_dir)
        self._checkpoint = settings.socket_dir / self._kubelet.device_checkpoint.name
        self._read: FileIdentity | None = None
        self._reading = asyncio.Lock()
        self.pods = (
            NodePods(client, settings.node_name, on_change=self._pod_changed) if client else None
        )
        self._recorded: dict[tuple[str, str, GivenIds], Holding] = {}
        self._unmatched: dict[GivenIds, Holding] = {}
        self._awaited = False
        self._wake = Latest(None)

    def __iter__(self) -> Iterator[Holding]:
        return (h for h in (*self._recorded.values(), *self._unmatched.values()) if not h.ended)

    def of(self, given: GivenIds) -> Holding:
        """The latest holding of exactly these ids; a blank one if none is known."""
        return next((h for h in reversed([*self]) if h.given == given), Holding(given))

    def by_resource(self) -> dict[str, HeldIds]:
        """It has a value for any name."""
        held = defaultdict[str, HeldIds](HeldIds)
        for holding in self:
            ids = held[holding.given.resource]
            ids.all |= holding.given.ids
            if not holding.terminating:
                ids.staying |= holding.given.ids
        return held

    def unadmitted(self, resource: str) -> set[str] | None:
        """The ids whose pods have no process, as after a reboot; None if that is not known."""
        if not self._containers.refresh():
            return None
        held = (h for h in self if h.given.resource == resource and not h.terminating)
        return {i for h in held if not self._containers.running(h.pod_uid) for i in h.given.ids}

    def starting(self, resource: str) -> Iterator[Holding]:
        """The recent allocations whose pods have no container yet."""
        recent = time.time_ns() - STARTING_SECONDS * 1e9
        for holding in self:
            if holding.given.resource == resource and (holding.allocated_ns or (0,))[0] > recent:
                pod = self.pods and self.pods.get(holding.pod_uid)
                if not (pod and pod.started):
                    yield holding

    def allocated(self, given: GivenIds, began_ns: int) -> None:
        """Counts as held from this call on. It wakes nothing: kubelet's checkpoint will."""
        self._unmatched[given] = Holding(given, allocated_ns=(began_ns, time.time_ns()))
        if len(self._unmatched) > MAX_UNMATCHED:
            del self._unmatched[next(iter(self._unmatched))]

    def set_awaited(self, awaited: bool) -> None:
        """Say whether anything waits for a holder to go. Only then is kubelet polled."""
        if awaited and not self._awaited:
            self._wake.touch()
        self._awaited = awaited

    async def read_checkpoint(self) -> None:
        async with self._reading:
            await self._read_if_changed()

    async def _read_if_changed(self) -> None:
        if (identity := identify(self._checkpoint)) in (None, self._read):
            return
        try:
            allocations = await asyncio.to_thread(read_allocations, self._checkpoint)
        except (OSError, ValueError) as error:
            log.warning("kubelet's checkpoint is unreadable", error=str(error))
            self._read, self.known = identity, False
            return
        self._read, self.known = identity, True
        listed = {(a.pod_uid, a.container, GivenIds(a.resource, a.ids)): a for a in allocations}
        for key in listed.keys() - self._recorded.keys():
            pod_uid, container, given = key
            holding = self._recorded[key] = Holding(given, pod_uid, container, listed[key].response)
            if (call := self._unmatched.pop(given, None)) and call.allocated_ns:
                holding.allocated_ns = call.allocated_ns
                _trace(holding, self.pods.get(pod_uid) if self.pods else None, *call.allocated_ns)
        for key, holding in self._recorded.items():
            holding.pruned = key not in listed
        self._recorded = {k: h for k, h in self._recorded.items() if not (h.pruned and h.ended)}

    async def recheck(self) -> None:
        """Before an edit gives devices up. With no pod watch, no event tells of a pod's return."""
        ended = [holding for holding in self._recorded.values() if holding.ended]
        if ended and not self.pods and (listed := await self._ask_kubelet()):
            owners = _owners(listed)
            for holding in ended:
                if pod := _owner(holding, owners):
                    holding.pod, holding.ended = pod, False

    async def run(self) -> None:
        async with Supervisor() as tasks:
            tasks.start("kubelet-checkpoint", self._watch_checkpoint)
            if self.pods:
                tasks.start("pod-watch", self.pods.run)
            while True:
                seen = self._wake.version
                await self.read_checkpoint()
                pause = await self._review()
                self.changes.touch()
                await self._wake.changed(seen, within=pause)

    async def _watch_checkpoint(self) -> None:
        with FolderWatch([self._checkpoint.parent], backstop=BACKSTOP_SECONDS) as folder:
            seen = None
            async for _ in folder.changes():
                if (identity := identify(self._checkpoint)) != seen:
                    seen = identity
                    self._wake.touch()

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if not old or not new or _stage(old) != _stage(new):
            self._wake.touch()

    async def _review(self) -> float | None:
        """Returns how soon to look again, if no event comes first."""
        doubtful, lingers = [], False
        for holding in (*self._recorded.values(), *self._unmatched.values()):
            if pod := self.pods and self.pods.get(holding.pod_uid):
                holding.pod = Subject.of(pod)
                holding.terminating, finished, start_time = _stage(pod)
                # The cluster can declare a pod failed while its node still runs it.
                is_new = finished and not holding.ended
                runs = is_new and self._containers.running(holding.pod_uid, afresh=True)
                holding.ended, lingers = finished and not runs, lingers or bool(runs)
                if start_time:
                    holding.started = datetime.fromisoformat(start_time).timestamp()
            elif holding.ended:
                continue
            elif self._awaited or holding.pruned or holding.needs_a_name:
                doubtful.append(holding)
        if self.known and not doubtful:
            self._departures.gone(())
            return POLL_SECONDS if lingers else None
        if (listed := await self._ask_kubelet()) is None:
            return POLL_SECONDS if self._awaited else RETRY_SECONDS
        if not self.known:
            self.known = True
            self._unmatched |= {given: Holding(given, pod=pod) for given, pod in listed.items()}
        owners = _owners(listed)
        # Kubelet does not list what init containers hold, so its word alone is not enough.
        unheard = self.pods and not self.pods.connected.value
        for holding in doubtful:
            holding.pod = _owner(holding, owners)
        unlisted = [h for h in doubtful if not (h.pod or (unheard and h.pod_uid))]
        gone = self._departures.gone({each.identity for each in unlisted})
        for holding in unlisted:
            holding.ended = holding.identity in gone
        self._unmatched = {given: h for given, h in self._unmatched.items() if not h.ended}
        unsettled = any(not h.ended and (self._awaited or not h.pod) for h in doubtful)
        return POLL_SECONDS if unsettled or lingers else None

    async def _ask_kubelet(self) -> dict[GivenIds, Subject] | None:
        try:
            async with PodResourcesClient(self._kubelet.pod_resources_socket) as kubelet:
                pods = (await kubelet.list_pods()).pod_resources
        except grpc.RpcError:
            return None
        return {
            GivenIds(devices.resource_name, frozenset(devices.device_ids)): Subject(
                name=pod.name, namespace=pod.namespace
            )
            for pod in pods
            for container in pod.containers
            for devices in container.devices
        }


def _stage(pod: Pod) -> tuple[bool, bool, str | None]:
    """Whether it is being deleted, whether it has finished, and when it started."""
    return bool(pod.metadata.deletion_timestamp), pod.finished, pod.status.start_time


def _owners(listed: dict[GivenIds, Subject]) -> dict[tuple[str, str], Subject]:
    return {(given.resource, id_): pod for given, pod in listed.items() for id_ in given.ids}


def _owner(holding: Holding, owners: dict[tuple[str, str], Subject]) -> Subject | None:
    if holding.pruned:
        return None
    resource, ids = holding.given
    return next(filter(None, (owners.get((resource, id_)) for id_ in ids)), None)


def _trace(holding: Holding, pod: Pod | None, began_ns: int, ended_ns: int) -> None:
    given, container = holding.given, holding.container
    ids = sorted(given.ids)
    attributes: dict[str, str | list[str]] = {
        "k8s.container.name": container,
        "bayplan.resource": given.resource,
        "bayplan.device.ids": ids,
    }
    name, pod_name = "device-plugin.allocate", "/".join(pod.key) if pod else ""
    with pod_span(
        name, holding.pod_uid, attributes, pod=pod_name, start_ns=began_ns, end_ns=ended_ns
    ):
        log.info("allocated", resource=given.resource, ids=ids, container=container)
