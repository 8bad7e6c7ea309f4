"""Cordons a device, evicts the pods that hold it, and waits until it is free."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from bayplan.cli.access import Access
from bayplan.cli.nodes.attention import pod_name
from bayplan.cli.nodes.cordons import (
    NamedDevice,
    cordons_of,
    lists_its_devices,
    put_cordon,
    reports_of,
)
from bayplan.cli.nodes.figures import PhysicalDevice, physical_devices
from bayplan.cli.nodes.reports import NodeReports
from bayplan.cli.output import say, some, warn
from bayplan.common.errors import CommandError
from bayplan.common.kube.client import ApiError, KubeClient
from bayplan.common.kube.objects import MIRROR_ANNOTATION, AnyObject
from bayplan.common.kube.resources import PODS
from bayplan.node.eviction.removal import request_eviction

POLL_SECONDS = 1.0


@dataclass
class Drain:
    """One run of `bayplan drain`. Its options have the names of `kubectl drain`'s."""

    kube: KubeClient
    access: Access
    target: NamedDevice
    force: bool
    delete_emptydir_data: bool
    timeout: float
    _began: float = field(default_factory=time.monotonic)
    _said: set[str] = field(default_factory=set)

    async def run(self, reason: str, *, dry_run: bool) -> None:
        """Raises CommandError. If any holder may not be evicted, nothing is changed."""
        node = self.target.node
        cordons = await cordons_of(self.kube, node)
        if not (reports := await self._reports()):
            raise CommandError(
                f"cannot learn who holds the devices of {node}; `bayplan doctor` says why. "
                "`bayplan cordon` works without that"
            )
        if not (device := self.target.device_in(physical_devices(reports))):
            raise self.target.absence_from(reports)
        pods = await self._evictable(device)
        if dry_run:
            evicted = some(map(_name, pods), None) or "no pod"
            say(f"would cordon {device} on {node}, and evict {evicted}")
            return
        was = (each.reason for each in cordons if (each.resource, each.id) == device.key)
        await put_cordon(self.kube, node, device, reason or next(was, ""))
        say(f"{device} on {node} is cordoned")
        # Evicted any sooner, a pod's replacement could be given the same device.
        while not ((now := await self._look(device)) and now.cordoned):
            await self._pause(f"{node} has not taken the cordon up")
        pods = await self._evictable(now)
        while pods := [pod for pod in pods if not await self._evict(pod)]:
            await self._pause(f"a disruption budget still protects {some(map(_name, pods))}")
        while not (now := await self._look(device)) or now.holders or now.withheld:
            names = sorted(set(map(pod_name, now.holders))) if now else ["pods that are not known"]
            await self._pause((now and now.withheld) or f"it is still held by {some(names)}")
        say(f"{device} on {node} is drained")

    async def _evictable(self, device: PhysicalDevice) -> Sequence[AnyObject]:
        """The device's holders. Raises if evicting one would lose something."""
        pods = []
        for namespace, name, uid in sorted({(p.namespace, p.name, p.uid) for p in device.holders}):
            pod = await self.kube.find(PODS, name, AnyObject, namespace=namespace)
            if pod and not pod.metadata.deletion_timestamp:
                own_uid = pod.metadata.annotations.get(MIRROR_ANNOTATION) or pod.metadata.uid
                pods += [pod] if uid in ("", own_uid) else []
        if reasons := [f"{_name(p)} {why}" for p in pods for why in self._objections(p)]:
            raise CommandError(f"no pod was evicted: {'; '.join(reasons)}")
        return pods

    def _objections(self, pod: AnyObject) -> list[str]:
        if MIRROR_ANNOTATION in pod.metadata.annotations:
            return ["is a static pod, so remove its file on the node"]
        found = []
        if not (self.force or pod.controller):
            found.append("has no controller to replace it (--force evicts it anyway)")
        folders = [each["emptyDir"] for each in pod.spec.get("volumes", ()) if "emptyDir" in each]
        on_disk = any(not each.get("medium") for each in folders)
        if on_disk and not self.delete_emptydir_data:
            found.append("would lose its emptyDir (--delete-emptydir-data allows that)")
        return found

    async def _evict(self, pod: AnyObject) -> bool:
        """False while its disruption budget forbids it."""
        try:
            await request_eviction(self.kube, pod)
        except ApiError as error:
            if error.status not in (404, 409, 429):  # The first two: it has gone meanwhile.
                raise
            return error.status != 429
        say(f"evicted {_name(pod)}")
        return True

    async def _reports(self) -> NodeReports | None:
        """None unless they say who holds the node's devices."""
        reports = await reports_of(self.kube, self.access, self.target.node)
        return reports if lists_its_devices(reports) and reports.knows_holders else None

    async def _look(self, device: PhysicalDevice) -> PhysicalDevice | None:
        """The device as it is now, or None if the node cannot say."""
        if not (reports := await self._reports()):
            return None
        same = (each for each in physical_devices(reports) if each.key == device.key)
        return next(same, replace(device, cordoned=True, holders=[], withheld=""))

    async def _pause(self, why: str) -> None:
        waited = time.monotonic() - self._began
        if waited >= self.timeout:
            raise CommandError(f"gave up after {self.timeout:g} s: {why}; the cordon stays")
        if why not in self._said and waited > 2 * POLL_SECONDS:
            self._said.add(why)
            warn(f"waiting: {why}")
        await asyncio.sleep(POLL_SECONDS)


def _name(pod: AnyObject) -> str:
    return "/".join(pod.key)
