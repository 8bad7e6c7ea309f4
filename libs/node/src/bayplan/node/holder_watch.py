"""Watches over the pods that hold devices, for either door.

A holder is in *trouble* when its device is lost or unhealthy, or when a running container has a
*dead device node*: the device was replugged and is fine, but has other numbers than the container
was started with. Each trouble, and its end, becomes an Event on the pod. While it lasts it needs
attention, and under `onLoss: evict` the pod is handed to the evictor.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path

import structlog
from prometheus_client import Counter

from bayplan.api.report.v1.types_pb2 import Attention, PodRef
from bayplan.common.aio.latest import Latest, any_changed, versions_of
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.kube.events import EventRecorder, Subject
from bayplan.common.kube.objects import Pod
from bayplan.common.reports.attention import attention
from bayplan.common.reports.writer import Reporter
from bayplan.hardware.catalog import Entry
from bayplan.hardware.catalog.attention import MAX_UNHEALTHY
from bayplan.hardware.device import Device
from bayplan.node.eviction.evictor import Eviction, Evictor
from bayplan.node.eviction.seen_healthy import SeenHealthy
from bayplan.node.holder_containers import Holder, HolderContainers, Trouble
from bayplan.node.holder_events import HolderEvents
from bayplan.node.ledger.ledger import Ledger
from bayplan.node.ledger.records import DeviceKey
from bayplan.node.pods import NodePods

log = structlog.get_logger()
TROUBLES = Counter(
    "bayplan_holder_troubles",
    "Times that a pod's device was lost or unhealthy, or its device node died.",
    ["resource", "kind"],
)
FLUSH_SECONDS = 5.0
DEAD_SECONDS = 3.0
"""A device's nodes do not all come back at once, so even a dead one gets this long."""
UNPLUGGED = "it was unplugged, or is no longer in the inventory"
NO_CGROUPS = (
    "it was replugged, and the node's cgroups cannot be read to see whether a container still has "
    "its old device node; mount them under the sysroot, or replace the pod"
)
WHILE_STARTING = (
    "it was replugged while a container was starting, which may have got its old device node; "
    "restart the container if it cannot open the device"
)
DOUBTS = {
    NO_CGROUPS: "its containers may have restarted since",
    WHILE_STARTING: "its container may have the new device node",
}
"""Why a pod is told of a dead device node, and yet not evicted."""


class HolderWatch:
    """Reports and evicts while `run` runs. Without `pods` it finds no dead device nodes."""

    def __init__(
        self,
        pods: NodePods | None,
        ledger: Ledger,
        events: EventRecorder,
        reporter: Reporter,
        state_dir: Path,
        failed_reason: str,
    ) -> None:
        self.held: Latest[list[tuple[Holder, Device]]] = Latest([])
        """Each holder whose device is there."""
        self._pods = pods
        self._ledger = ledger
        self._events = HolderEvents(events)
        self._reporter = reporter
        self._evictor = Evictor(pods, events, reporter, state_dir) if pods else None
        self._failed_reason = failed_reason
        self._seen_healthy = SeenHealthy(
            state_dir / "evictions" / f"{reporter.service}-healthy.json"
        )
        self._holders: Latest[dict[DeviceKey, list[Holder]]] = Latest({})
        self._entries: Latest[Mapping[str, Entry]] = Latest({})
        self._devices: dict[DeviceKey, Device] = {}
        """All of the catalog's."""
        self._labels: dict[DeviceKey, str] = {}
        """Of the held devices, kept while one is unplugged."""
        self._told: dict[tuple[DeviceKey, Subject], Trouble] = {}
        self.containers = ledger.witness = HolderContainers(ledger.containers, pods)

    def update(self, holders: Iterable[Holder], entries: Mapping[str, Entry]) -> None:
        """All of the door's holders, and its catalog's entries."""
        by_device = defaultdict(list)
        for holder in holders:
            by_device[holder.key].append(holder)
        self._holders.set(dict(by_device))
        self.containers.update(each for same in by_device.values() for each in same)
        if entries != self._entries.value:
            self._entries.set(entries)
            self._devices = {
                DeviceKey(name, device.id): device
                for name, entry in entries.items()
                for device in entry.devices or ()
            }
        there = (key for key in by_device if key in self._devices)
        self.held.set([(holder, self._devices[key]) for key in there for holder in by_device[key]])
        self._labels = {
            key: self._devices[key].label if key in self._devices else self._labels.get(key, key.id)
            for key in by_device
        }

    async def run(self) -> None:
        async with Supervisor() as tasks:
            if self._evictor:
                tasks.start("eviction", self._evictor.run)
            await tasks.start("holder-watch", self._watch)

    async def _watch(self) -> None:
        await self._reporter.leading.until(bool)
        await self._seen_healthy.load()
        ledger, pod_changes = self._ledger, [self._pods.changes] if self._pods else []
        while True:
            seen = versions_of(
                self._holders, self._entries, ledger.old_nodes, ledger.withheld, *pod_changes
            )
            holders = [holder for each in self._holders.value.values() for holder in each]
            troubles = {each: found for each in holders if (found := self._trouble_of(each))}
            self._tell(holders, troubles)
            self._reporter.set_attention("withheld", islice(self._withheld(), MAX_UNHEALTHY))
            if self._evictor:
                held = {key: self._devices.get(key) for key in self._holders.value}
                self._seen_healthy.note(held, self._entries.value)
                self._evictor.want(self._evictions(troubles))
                self._evictor.working(self._working(holders, troubles))
                await self._seen_healthy.save()
            await any_changed(seen, within=FLUSH_SECONDS if self._events.is_waiting else None)

    def _trouble_of(self, holder: Holder) -> Trouble | None:
        entry, device = self._entries.value.get(holder.key.resource), self._devices.get(holder.key)
        if not entry or entry.devices is None:
            return holder.trouble
        if not device:
            return Trouble("device-lost", UNPLUGGED)
        if device.lost:
            return Trouble("device-unhealthy", device.fault)
        if dead := self._dead_node(holder, device):
            return Trouble("dead-device-node", dead)
        if not holder.trouble and (reason := self._ledger.withheld.value.get(holder.key)):
            return Trouble("device-unhealthy", reason)
        return holder.trouble

    def _name(self, key: DeviceKey) -> str:
        return f"device {self._labels.get(key, key.id)} of {key.resource}"

    def _pod(self, holder: Holder) -> Pod | None:
        return self._pods.get(holder.pod_uid) if self._pods else None

    def _dead_node(self, holder: Holder, device: Device) -> str:
        history = self._ledger.old_nodes.value.get(holder.key, ())
        # One that only lost a node, as when a program takes it from its driver, works as before.
        dead = [
            old
            for old in history
            if old.numbers - old.edited - device.numbers and device.numbers - old.numbers
        ]
        if not dead:
            return ""
        if any(old.is_unbound(device.numbers) and holder.uid in old.holders for old in dead):
            return "its driver was bound again, so its interface has left the pod; replace the pod"
        doubt = ""
        for id_, name in self.containers.named(holder).items():
            first = next((old for old in history if id_ in (old.containers or ())), None)
            if first is None or first not in dead:
                continue
            if first.exact or self.containers.started_before(holder, name, first.until):
                return (
                    f"it was replugged, and container {name} still has its old device node; "
                    "the container must be restarted"
                )
            doubt = WHILE_STARTING
        is_blind = self._ledger.containers.listing.value is None
        if is_blind and any(holder.uid in old.holders for old in dead):
            return NO_CGROUPS
        return doubt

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
        if self._events.topics:
            held = {(each.key, subject) for each in holders for subject in self._subjects(each)}
            for key, subject in (self._told.keys() - now.keys()) & held:
                if key in self._devices:
                    self._say_over(key, subject, self._told[key, subject])
            self._events.flush(held)
        self._told = now

    def _withheld(self) -> Iterator[Attention]:
        """Free, working devices that no pod can get, often until someone restarts a container."""
        for key, reason in sorted(self._ledger.withheld.value.items()):
            device = self._devices.get(key)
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
        self._events.record((key, subject), reason, message)
        if subject.kind == "Pod":
            TROUBLES.labels(key.resource, trouble.kind).inc()
            what = "a pod has a dead device node" if is_dead else "a pod's device is unhealthy"
            log.warning(what, **_log_keys(key, subject), reason=trouble.reason)

    def _say_over(self, key: DeviceKey, subject: Subject, trouble: Trouble) -> None:
        is_dead = trouble.kind == "dead-device-node"
        news = "has no dead device node any more" if is_dead else "is healthy again"
        message = f"{self._name(key)} {news}"
        self._events.record((key, subject), "DeviceRecovered", message, warning=False)
        if subject.kind == "Pod":
            log.info("a pod's device has recovered", **_log_keys(key, subject))

    def _working(
        self, holders: Iterable[Holder], troubles: Mapping[Holder, Trouble]
    ) -> Iterator[tuple[str, str]]:
        for holder in holders:
            entry, pod = self._entries.value.get(holder.key.resource), self._pod(holder)
            evicts = entry and entry.resource.on_loss.evict_after is not None
            if evicts and pod and pod.started and holder not in troubles:
                yield holder.key.resource, holder.pod_uid

    def _has_done_with_it(self, holder: Holder) -> bool:
        """Whether only init containers were given the device, and the pod has got past them."""
        if not (holder.containers and (pod := self._pod(holder))):
            return False
        run_once = {c.name for c in pod.all_containers if pod.ends_early(c)}
        is_past = any("running" in each.state for each in pod.status.container_statuses)
        return is_past and holder.containers <= run_once

    def _evictions(self, troubles: Mapping[Holder, Trouble]) -> Iterator[Eviction]:
        for holder, (kind, reason) in troubles.items():
            key = holder.key
            entry, device = self._entries.value.get(key.resource), self._devices.get(key)
            if not entry or (after := entry.resource.on_loss.evict_after) is None:
                continue
            why = f"{self._name(key)}: {reason}"
            if kind == "dead-device-node":
                doubt = DOUBTS.get(reason, "")
                yield Eviction(holder.pod_uid, why, min(after, DEAD_SECONDS), kind, objection=doubt)
            elif (not device or device.lost) and not self._has_done_with_it(holder):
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
