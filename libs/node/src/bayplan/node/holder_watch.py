"""Watches over the pods that hold devices, for either door.

A holder is in *trouble* when its device is lost or unhealthy, or when a running container has a
*dead device node*: the device was replugged and is fine, but has other numbers than the container
was started with. Each trouble, and its end, becomes an Event on the pod. While it lasts it needs
attention, and under `onLoss: evict` the pod is handed to the evictor.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import structlog
from prometheus_client import Counter

from bayplan.api.report.v1.types_pb2 import Attention, PodRef
from bayplan.common.aio.latest import Latest, changes_of
from bayplan.common.kube.events import EventRecorder, Subject
from bayplan.common.kube.objects import Pod
from bayplan.common.reports.attention import Kind, attention
from bayplan.common.reports.writer import Reporter
from bayplan.hardware.catalog import Entry
from bayplan.hardware.catalog.attention import MAX_UNHEALTHY
from bayplan.hardware.device import Device
from bayplan.node.eviction.evictor import Eviction, Evictor
from bayplan.node.eviction.seen_healthy import SeenHealthy
from bayplan.node.ledger.ledger import Ledger
from bayplan.node.ledger.records import DeviceKey, nodes_given
from bayplan.node.ledger.rules import Running
from bayplan.node.pods import NodePods

log = structlog.get_logger()
TROUBLES = Counter(
    "bayplan_holder_troubles",
    "Times that a pod's device was lost or unhealthy, or its device node died.",
    ["resource", "kind"],
)
STATUS_SECONDS = 5.0
"""How long kubelet may take to show a container that has started in its pod's status."""
CATCH_UP_SECONDS = 30.0
"""The same, after the API server was away: kubelet sends a lost status again only every 10 s."""
DEAD_SECONDS = 3.0
"""A device's nodes do not all come back at once, so even a dead one gets this long."""
UNPLUGGED = "it was unplugged, or is no longer in the inventory"


class Trouble(NamedTuple):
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
    """Those that are given the device. Empty stands for all."""
    claim: Subject | None = None
    """It gets the Events too."""
    trouble: Trouble | None = None
    """What only the door can know. It counts if nothing worse is found here."""


class HolderWatch:
    """Works while `run` runs. Without `pods` it cannot see containers, and so no dead nodes."""

    def __init__(
        self,
        pods: NodePods | None,
        ledger: Ledger,
        events: EventRecorder,
        reporter: Reporter,
        evictor: Evictor | None,
        *,
        service: str,
        state_dir: Path,
        failed_reason: str,
    ) -> None:
        self.troubles: Latest[Mapping[Holder, Trouble]] = Latest({})
        self._pods = pods
        self._ledger = ledger
        self._events = events
        self._reporter = reporter
        self._evictor = evictor
        self._failed_reason = failed_reason
        self._seen_healthy = SeenHealthy(state_dir / "evictions" / f"{service}-healthy.json")
        self._holders: Latest[dict[DeviceKey, list[Holder]]] = Latest({})
        self._entries: Latest[Mapping[str, Entry]] = Latest({})
        self._found: dict[str, dict[str, Device]] = {}
        self._devices: dict[DeviceKey, Device] = {}
        """Those that are held, and there."""
        self._labels: dict[DeviceKey, str] = {}
        """Of the held devices, kept while one is unplugged."""
        self._told: dict[tuple[DeviceKey, Subject], Trouble] = {}
        self._statuses_current_from = 0.0
        ledger.running = self._running

    def update(self, holders: Iterable[Holder], entries: Mapping[str, Entry]) -> None:
        """All of the door's holders, and its catalog's entries."""
        by_device = defaultdict(list)
        for holder in holders:
            by_device[holder.key].append(holder)
        self._holders.set(dict(by_device))
        if entries != self._entries.value:
            self._entries.set(entries)
            self._found = {
                name: {device.id: device for device in entry.devices or ()}
                for name, entry in entries.items()
            }
        self._devices = {
            key: device
            for key in by_device
            if (device := self._found.get(key.resource, {}).get(key.id))
        }
        self._labels = {
            key: self._devices[key].label if key in self._devices else self._labels.get(key, key.id)
            for key in by_device
        }

    async def run(self) -> None:
        await self._reporter.leading.until(bool)
        await self._seen_healthy.load()
        ledger, pod_changes = self._ledger, [self._pods.changes] if self._pods else []
        async for _ in changes_of(
            self._holders, self._entries, ledger.old_nodes, ledger.withheld, *pod_changes
        ):
            holders = [holder for each in self._holders.value.values() for holder in each]
            troubles = {each: found for each in holders if (found := self._trouble_of(each))}
            self.troubles.set(troubles)
            self._tell(holders, troubles)
            self._reporter.set_attention("withheld", islice(self._withheld(), MAX_UNHEALTHY))
            if self._evictor:
                held = {key: self._devices.get(key) for key in self._holders.value}
                self._seen_healthy.note(held, self._entries.value)
                self._evictor.want(self._evictions(troubles))
                await self._seen_healthy.save()

    def _trouble_of(self, holder: Holder) -> Trouble | None:
        entry, device = self._entries.value.get(holder.key.resource), self._devices.get(holder.key)
        if not entry or entry.devices is None:
            return holder.trouble
        if not device:
            return Trouble("device-lost", UNPLUGGED)
        if device.lost:
            return Trouble("device-unhealthy", device.fault)
        history = self._ledger.old_nodes.value.get(holder.key, ())
        for container, started in self._containers(holder) if history else ():
            old = next(nodes_given(history, started), None)
            if old and old.numbers - old.edited - device.numbers:
                return Trouble(
                    "dead-device-node",
                    f"it was replugged, and container {container} still has its old device node; "
                    "the container must be restarted",
                )
        if not holder.trouble and (reason := self._ledger.withheld.value.get(holder.key)):
            return Trouble("device-unhealthy", reason)
        return holder.trouble

    def _name(self, key: DeviceKey) -> str:
        return f"device {self._labels.get(key, key.id)} of {key.resource}"

    def _pod(self, holder: Holder) -> Pod | None:
        return self._pods.get(holder.pod_uid) if self._pods else None

    def _containers(self, holder: Holder) -> Iterator[tuple[str, float]]:
        """The holder's running containers, each with the time at which it started."""
        if not (pod := self._pod(holder)):
            return
        for status in (*pod.status.init_container_statuses, *pod.status.container_statuses):
            state = status.state.get("running")
            if state and (not holder.containers or status.name in holder.containers):
                at = state.started_at
                yield status.name, datetime.fromisoformat(at).timestamp() if at else 0.0

    def _running(self, key: DeviceKey) -> Running:
        holders = self._holders.value.get(key)
        if not (holders and self._pods):
            return Running()
        if not self._pods.connected.value:
            if any(map(self._pod, holders)):  # Otherwise the watch has only not begun yet.
                self._statuses_current_from = time.monotonic() + CATCH_UP_SECONDS
            return Running()
        if time.monotonic() < self._statuses_current_from:
            return Running()
        pods = [self._pod(holder) for holder in holders]
        # Anyone can write a mirror pod, so its status frees nothing.
        if not all(pod and not pod.is_mirror for pod in pods):
            return Running()
        starts = [started for holder in holders for _, started in self._containers(holder)]
        return Running(starts, time.time() - STATUS_SECONDS)

    def _tell(self, holders: list[Holder], troubles: Mapping[Holder, Trouble]) -> None:
        """Each change is told once, however many containers of a pod hold the device."""
        now: dict[tuple[DeviceKey, Subject], Trouble] = {}
        items = {}
        for holder, trouble in troubles.items():
            key = holder.key
            for subject in self._subjects(holder):
                if now.setdefault((key, subject), trouble) != trouble or subject is holder.claim:
                    continue
                items[key, subject] = attention(
                    trouble.kind,
                    f"{self._name(key)}: {trouble.reason}",
                    pod=PodRef(namespace=subject.namespace, name=subject.name, uid=subject.uid),
                    resource=key.resource,
                    id=key.id,
                )
        self._reporter.set_attention("holders", items.values())
        for (key, subject), trouble in now.items():
            if self._told.get((key, subject)) != trouble:
                self._say_trouble(key, subject, trouble)
        if over := self._told.keys() - now.keys():
            still_held = {
                (each.key, subject) for each in holders for subject in self._subjects(each)
            }
            for key, subject in over & still_held:
                if key in self._devices:
                    self._say_over(key, subject, self._told[key, subject])
        self._told = now

    def _withheld(self) -> Iterator[Attention]:
        """Free, working devices that no pod can get, often until someone restarts a container."""
        for key, reason in sorted(self._ledger.withheld.value.items()):
            device = self._found.get(key.resource, {}).get(key.id)
            if device and device.healthy and key not in self._holders.value:
                message = f"{device.label} of {key.resource} is withheld: {reason}"
                yield attention("device-unhealthy", message, resource=key.resource, id=key.id)

    def _subjects(self, holder: Holder) -> list[Subject]:
        pod = self._pod(holder)
        if pod and pod.finished:
            return []
        return [each for each in (Subject.of(pod) if pod else holder.pod, holder.claim) if each]

    def _say_trouble(self, key: DeviceKey, subject: Subject, trouble: Trouble) -> None:
        is_dead = trouble.kind == "dead-device-node"
        reason, verb = (
            ("DeadDeviceNode", "has moved") if is_dead else (self._failed_reason, "has failed")
        )
        message = f"{self._name(key)} {verb}: {trouble.reason}"
        self._events.record(subject, reason, message, new=True)
        if subject.kind == "Pod":
            TROUBLES.labels(key.resource, trouble.kind).inc()
            what = "a pod has a dead device node" if is_dead else "a pod's device is unhealthy"
            log.warning(what, **_log_keys(key, subject), reason=trouble.reason)

    def _say_over(self, key: DeviceKey, subject: Subject, trouble: Trouble) -> None:
        is_dead = trouble.kind == "dead-device-node"
        news = "has no dead device node any more" if is_dead else "is healthy again"
        message = f"{self._name(key)} {news}"
        self._events.record(subject, "DeviceRecovered", message, warning=False, new=True)
        if subject.kind == "Pod":
            log.info("a pod's device has recovered", **_log_keys(key, subject))

    def _evictions(self, troubles: Mapping[Holder, Trouble]) -> Iterator[Eviction]:
        for holder, (kind, reason) in troubles.items():
            key = holder.key
            entry, device = self._entries.value.get(key.resource), self._devices.get(key)
            if not entry or (after := entry.resource.on_loss.evict_after) is None:
                continue
            why = f"{self._name(key)}: {reason}"
            if kind == "dead-device-node":
                yield Eviction(holder.pod_uid, why, min(after, DEAD_SECONDS), cause=kind)
            elif not device or device.lost:
                objection = ""
                if not self._seen_healthy.since_last_edit(key):
                    objection = (
                        "the device has not been seen healthy since its resource was edited, "
                        "so the edit may be at fault"
                    )
                yield Eviction(holder.pod_uid, why, after, kind, key.resource, objection)


def _log_keys(key: DeviceKey, pod: Subject) -> dict[str, str]:
    name = f"{pod.namespace}/{pod.name}"
    return {"pod": name, "pod_uid": pod.uid, "resource": key.resource, "id": key.id}
