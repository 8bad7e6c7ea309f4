"""Keeps one resource's entry current: scans, probes, waits for a change, and repeats."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from bayplan.common.aio.latest import Latest
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.aio.threads import in_own_thread
from bayplan.hardware.catalog.probes import Prober
from bayplan.hardware.device import Device
from bayplan.hardware.host import Host
from bayplan.hardware.inventory.resource import Resource
from bayplan.hardware.scan import Entry, scan_resource
from bayplan.hardware.source import Surroundings, Watching

SCAN_SECONDS = 10.0
"""A scan that takes longer is reported as stuck."""
POLL_SECONDS = 5.0
"""For a source that reads sysfs, files or no folder at all, where a change may make no event."""
FIRST_PROBE_SECONDS = 1.0
"""How long a new device's probe may hold back the other devices of its resource."""
NOT_PROBED = "its first health probe has not finished"


def with_faults(entry: Entry, faults: Mapping[str, str], *, still_works: bool = False) -> Entry:
    """`faults` are by device id. A device keeps its own fault, unless the new one is worse."""

    def marked(device: Device) -> Device:
        fault = faults.get(device.id)
        if not fault or device.lost or (device.fault and still_works):
            return device
        return device.with_fault(fault, still_works=still_works)

    if not entry.devices or not any(faults.values()):
        return entry
    return replace(entry, devices=tuple(map(marked, entry.devices)))


class Follower:
    """Calls `changed` whenever `entry` changes.

    A resource that this service does not offer is only scanned: the service that offers it runs
    its probe and its source's `watch`.
    """

    def __init__(
        self,
        resource: Resource,
        around: Surroundings,
        changed: Callable[[], None],
        before_showing: Callable[["Follower", Entry], Awaitable[None]],
        *,
        offered: bool,
    ) -> None:
        self.resource = resource
        self._offered = offered
        self.entry: Entry | None = None
        """None until there is something to show."""
        self.stale = Latest(None)
        """Touching it causes another scan."""
        self._around = around
        self._changed = changed
        self._before_showing = before_showing
        self._shown = Latest(0)
        """The version of `stale` at which the last scan that was shown had begun."""
        self._found = Entry(resource)
        """The last scan's entry, before the probe's verdicts."""
        self._patient_until = 0.0

        self._scanning: asyncio.Future[Entry] | None = None
        self._news: object = None
        self._earlier: tuple[Device, ...] = ()
        self._memory: dict[str, Any] = {}

        self._prober = Prober(resource.probe) if resource.probe and offered else None
        self._verdicts: Latest[dict[str, str]] = Latest({})
        self._in_first_probe: set[str] = set()
        self._probed: set[str] = set()

    def succeed(self, old: "Follower") -> None:
        """Takes over from the follower of this resource as it was before an edit.

        The edit must not make the devices vanish for a moment, or change their ids.
        """
        self._patient_until = time.monotonic() + SCAN_SECONDS
        if old.resource.source == self.resource.source:
            self._news, self._earlier, self._memory = old._news, old._earlier, old._memory
            self._scanning = old._scanning
        if self._prober:
            # The old probe's results stand until the new probe has answered.
            passed = dict.fromkeys((device.id for device in old._found.devices or ()), "")
            self._verdicts.set(dict(old._verdicts.value) if old._prober else passed)

    @property
    def reads_sysfs(self) -> bool:
        return any(folder.startswith(("/sys/bus", "/sys/class")) for folder in self._found.folders)

    async def run(self) -> None:
        async with Supervisor() as tasks:
            tasks.start("catalog-news", self._follow_news)
            tasks.start("catalog-probe", self._probe_again)
            tasks.start("catalog-verdicts", self._follow_verdicts)
            while True:
                seen, began = self.stale.version, time.monotonic()
                found = await self._scan()
                if found.devices is not None:
                    self._earlier = found.devices
                    await self._probe_new(found.devices, tasks)
                    await self._before_showing(self, found)
                if not self._awaits_first_news(found):
                    self._show(found)
                self._shown.set(seen)
                # However many events come, scanning takes at most half of the time.
                await asyncio.sleep(min(time.monotonic() - began, 1))
                await self.stale.changed(seen, within=POLL_SECONDS if self._polled else None)

    async def refresh(self) -> None:
        """Returns when a scan that begins from now on has been shown."""
        self.stale.touch()
        asked = self.stale.version
        await self._shown.until(lambda version: version >= asked)

    @property
    def _polled(self) -> bool:
        found = self._found
        silent = not found.folders and not isinstance(self.resource.source, Watching)
        return (
            silent
            or found.devices is None
            or bool(found.error)
            or found.reads_files
            or self.reads_sysfs
        )

    def _awaits_first_news(self, found: Entry) -> bool:
        """Whether to go on showing the devices from before an edit: the source cannot tell yet."""
        unknown = found.devices is None and not found.error
        return unknown and not self.entry and time.monotonic() < self._patient_until

    async def _scan(self) -> Entry:
        # A source that hangs keeps one thread, however often its resource is edited.
        if self._scanning:
            await self._outcome(self._scanning)
        host = Host(self._around.sysroot, state_dir=self._around.state_dir)
        host.news, host.earlier, host.memory = self._news, self._earlier, self._memory
        self._scanning = in_own_thread(partial(scan_resource, self.resource, host))
        return await self._outcome(self._scanning)

    async def _outcome(self, scanning: asyncio.Future[Entry]) -> Entry:
        if not (await asyncio.wait([scanning], timeout=SCAN_SECONDS))[0]:
            place, name = self.resource.place, self.resource.name
            late = f"{place}: the scan for {name} has taken {SCAN_SECONDS:g} s"
            self._show(Entry(self.resource, error=late))
            await asyncio.wait([scanning])
        self._scanning = None
        return scanning.result()

    def _show(self, found: Entry) -> None:
        if found.devices is None and self._found.devices is not None:
            # The scan failed, which does not mean that the devices are gone. Holders keep them.
            fault = found.why_empty
            kept = (each.with_fault(fault, still_works=True) for each in self._found.devices)
            found = replace(found, devices=tuple(kept))
        before, self._found = self.entry, found
        if self._prober and found.devices:
            verdicts = self._verdicts.value
            waiting = {each.id: NOT_PROBED for each in found.devices if each.id not in verdicts}
            if not before and len(waiting) == len(found.devices):
                return  # A restart must not call every device unhealthy because the probe is slow.
            found = with_faults(with_faults(found, verdicts), waiting, still_works=True)
        self.entry = found
        if before != found or (before and before.folders != found.folders):
            self._changed()

    async def _probe_new(self, devices: Iterable[Device], tasks: Supervisor) -> None:
        if not (prober := self._prober):
            return
        new = [device for device in devices if device.id not in self._probed]
        self._probed = {device.id for device in devices}
        for gone in self._verdicts.value.keys() - self._probed:
            del self._verdicts.value[gone]
        if new:
            self._in_first_probe |= {device.id for device in new}
            probing = tasks.start("catalog-probe", partial(prober.run, new, self._record))
            await asyncio.wait([probing], timeout=FIRST_PROBE_SECONDS)

    async def _probe_again(self) -> None:
        while self._prober and self.resource.probe:
            await asyncio.sleep(self.resource.probe.interval)
            due = [
                each for each in self._found.devices or () if each.id not in self._in_first_probe
            ]
            await self._prober.run(due, self._record)

    def _record(self, device_id: str, fault: str) -> None:
        self._in_first_probe.discard(device_id)
        if device_id in self._probed and self._verdicts.value.get(device_id) != fault:
            self._verdicts.value[device_id] = fault
            self._verdicts.touch()

    async def _follow_verdicts(self) -> None:
        async for _ in self._verdicts.watch():
            if self._found.devices:
                self._show(self._found)
                await asyncio.sleep(0.05)  # Verdicts that come together are shown together.

    async def _follow_news(self) -> None:
        if self._offered and isinstance(source := self.resource.source, Watching):
            async for news in source.watch(self._around):
                self._news = news
                self.stale.touch()
