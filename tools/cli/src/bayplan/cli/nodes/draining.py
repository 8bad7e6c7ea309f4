"""Cordons a device, evicts the pods that hold it, and waits until it is free."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

from bayplan.cli.access import Access
from bayplan.cli.nodes.attention import pod_name
from bayplan.cli.nodes.cordons import (
    Target,
    cordons_of,
    lists_its_devices,
    put_cordon,
    refuse_if_absent,
    reports_of,
)
from bayplan.cli.nodes.figures import PhysicalDevice, physical_devices
from bayplan.cli.nodes.naming import device_named
from bayplan.cli.output import printable, some, warn
from bayplan.common.errors import CommandError
from bayplan.common.kube.client import ApiError, KubeClient
from bayplan.common.kube.objects import MIRROR_ANNOTATION, AnyObject
from bayplan.common.kube.resources import PODS
from bayplan.node.eviction.removal import request_eviction

POLL_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class DrainOptions:
    """What the operator allows. The names are those of `kubectl drain`."""

    reason: str
    force: bool
    delete_emptydir_data: bool
    dry_run: bool
    timeout: float


async def drain(access: Access, target: Target, options: DrainOptions) -> None:
    """Raises CommandError. If any holder may not be evicted, nothing is changed."""
    async with access.client() as kube:
        cordons = await cordons_of(kube, target.node)
        reports = await reports_of(kube, access, target.node)
        if not (lists_its_devices(reports) and reports.knows_holders):
            raise CommandError(
                f"cannot learn who holds the devices of {target.node}; `bayplan doctor` says why. "
                "`bayplan cordon` works without that"
            )
        if not (device := device_named(target.among(physical_devices(reports)), target.name)):
            refuse_if_absent(reports, target)
            return
        work = _Drain(kube, access, target.node, device, options)
        pods = await work.evictable(device)
        if options.dry_run:
            evicted = some((_name(pod) for pod in pods), None) or "no pod"
            _say(f"would cordon {device} on {target.node}, and evict {evicted}")
            return
        was = (c.reason for c in cordons if (c.resource, c.id) == (device.resource, device.id))
        await put_cordon(kube, target.node, device, options.reason or next(was, ""))
        _say(f"{device} on {target.node} is cordoned")
        await work.run()


@dataclass
class _Drain:
    kube: KubeClient
    access: Access
    node: str
    device: PhysicalDevice
    options: DrainOptions

    def __post_init__(self) -> None:
        self._deadline = time.monotonic() + self.options.timeout
        self._said: set[str] = set()

    async def run(self) -> None:
        # Evicted any sooner, a pod's replacement could be given the same device.
        while not ((device := await self._look()) and device.cordoned):
            await self._pause(f"{self.node} has not taken the cordon up")
        pods = await self.evictable(device)
        while pods := [pod for pod in pods if not await self._evict(pod)]:
            await self._pause(f"a disruption budget still protects {some(map(_name, pods))}")
        while not (now := await self._look()) or now.holders:
            names = sorted(set(map(pod_name, now.holders))) if now else ["pods that are not known"]
            await self._pause(f"it is still held by {some(names)}")
        _say(f"{self.device} on {self.node} is drained")

    async def evictable(self, device: PhysicalDevice) -> Sequence[AnyObject]:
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
        if not (self.options.force or any(o.controller for o in pod.metadata.owner_references)):
            found.append("has no controller to replace it (--force evicts it anyway)")
        folders = [each["emptyDir"] for each in pod.spec.get("volumes", ()) if "emptyDir" in each]
        on_disk = any(not each.get("medium") for each in folders)
        if on_disk and not self.options.delete_emptydir_data:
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
        _say(f"evicted {_name(pod)}")
        return True

    async def _look(self) -> PhysicalDevice | None:
        """The device as it is now, or None if the node cannot say."""
        reports = await reports_of(self.kube, self.access, self.node)
        if not (lists_its_devices(reports) and reports.knows_holders):
            return None
        resource, id_ = self.device.resource, self.device.id
        same = (d for d in physical_devices(reports) if (d.resource, d.id) == (resource, id_))
        return next(same, PhysicalDevice(resource=resource, id=id_, cordoned=True))

    async def _pause(self, why: str) -> None:
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise CommandError(f"gave up after {self.options.timeout:g} s: {why}; the cordon stays")
        if why not in self._said and self.options.timeout - left > 2 * POLL_SECONDS:
            self._said.add(why)
            warn(f"waiting: {why}")
        await asyncio.sleep(POLL_SECONDS)


def _name(pod: AnyObject) -> str:
    return "/".join(pod.key)


def _say(text: str) -> None:
    print(printable(text), flush=True)
