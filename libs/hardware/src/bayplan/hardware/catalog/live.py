"""The devices of one door, kept current through hot-plug, probes and edits of the inventory."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import structlog

from bayplan.common.aio.folder_watch import FolderWatch
from bayplan.common.aio.latest import Latest
from bayplan.common.aio.tasks import Supervisor, cancel_all
from bayplan.common.kube.client import KubeClient
from bayplan.common.settings import ServiceSettings
from bayplan.hardware.catalog.kernel_events import kernel_events
from bayplan.hardware.catalog.probes import probe_devices
from bayplan.hardware.device import Device, Door
from bayplan.hardware.inventory import Inventory
from bayplan.hardware.inventory.live import SCAN_SECONDS, InForce
from bayplan.hardware.inventory.resource import Resource
from bayplan.hardware.scan import Entry, overlaps, scan_inventory, scan_resource
from bayplan.hardware.source import Surroundings, Watching

log = structlog.get_logger()
BACKSTOP_SECONDS = 60.0
POLL_SECONDS = 5.0
"""For a source that reads sysfs, files or no folder at all, where a change may make no event."""


@dataclass(frozen=True)
class Catalog:
    entries: Mapping[str, Entry] = field(default_factory=dict)
    """By resource name, in the inventory's order."""
    error: str = ""
    """What the operator must fix, in the inventory or in a source."""


@asynccontextmanager
async def catalog(
    inventory: Latest[InForce], door: Door, settings: ServiceSettings, client: KubeClient | None
) -> AsyncIterator[Latest[Catalog]]:
    """Entering waits for the first scans and probes, so the first value is already true."""
    with FolderWatch(backstop=BACKSTOP_SECONDS) as folders, ExitStack() as stack:
        async with Supervisor() as tasks:
            around = Surroundings(client, settings.node_name)
            keeper = _Keeper(inventory, door, settings.sysroot, around, folders, tasks, stack)
            await keeper.adopt()
            tasks.start("catalog-inventory", keeper.follow_inventory)
            tasks.start("catalog-folders", keeper.follow_folders)
            await keeper.scanned.until(bool)
            yield keeper.catalog


async def scan_once(inventory: Inventory, sysroot: Path) -> list[Entry]:
    """Every resource of either door, probed. Raises ConfigError as `scan_inventory` does."""
    entries = await asyncio.to_thread(scan_inventory, inventory, sysroot)
    return [
        _with_faults(entry, await probe_devices(probe, entry.devices or ()))
        if (probe := entry.resource.probe)
        else entry
        for entry in entries
    ]


def _with_faults(entry: Entry, faults: Mapping[str, str]) -> Entry:
    def marked(device: Device) -> Device:
        fault = faults.get(device.id)
        return replace(device, fault=fault) if fault and device.healthy else device

    if not entry.devices or not any(faults.values()):
        return entry
    return replace(entry, devices=tuple(map(marked, entry.devices)))


class _Follower:
    """Keeps one resource's entry current. A source or probe that is slow delays only its own."""

    def __init__(
        self, resource: Resource, sysroot: Path, around: Surroundings, changed: Callable[[], None]
    ) -> None:
        self.resource = resource
        self.entry: Entry | None = None
        self.stale = Latest(None)
        self._sysroot = sysroot
        self._around = around
        self._changed = changed
        self._news: object = None
        self._found = Entry(resource)
        self._faults: dict[str, str] = {}
        self._earlier: tuple[Device, ...] = ()
        self._patient_until = 0.0

    def succeed(self, old: "_Follower") -> None:
        """An edit must not make a false zero, nor change ids that depend on earlier scans."""
        self._patient_until = time.monotonic() + SCAN_SECONDS
        if old.resource.source == self.resource.source:
            self._news, self._earlier = old._news, old._earlier

    @property
    def reads_sysfs(self) -> bool:
        return any(folder.startswith(("/sys/bus", "/sys/class")) for folder in self._found.folders)

    async def run(self) -> None:
        async with Supervisor() as tasks:
            tasks.start("catalog-news", self._follow_news)
            tasks.start("catalog-probe", self._probe_again)
            while True:
                seen, began = self.stale.version, time.monotonic()
                await self._scan()
                # However many events come, scanning takes at most half of the time.
                await asyncio.sleep(min(time.monotonic() - began, 1))
                await self.stale.changed(seen, within=POLL_SECONDS if self._polled else None)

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

    async def _scan(self) -> None:
        resource = self.resource
        scan = asyncio.ensure_future(
            asyncio.to_thread(
                scan_resource, resource, self._sysroot, news=self._news, earlier=self._earlier
            )
        )
        if not (await asyncio.wait([scan], timeout=SCAN_SECONDS))[0]:
            late = f"{resource.place}: the scan for {resource.name} has taken {SCAN_SECONDS:g} s"
            self._show(Entry(resource, error=late))
        found = await scan
        if found.devices is not None:
            self._earlier = found.devices
        elif not (found.error or self.entry) and time.monotonic() < self._patient_until:
            return  # The old devices stay shown while the source waits for its first news.
        if resource.probe and found.devices is not None:
            new = [device for device in found.devices if device.id not in self._faults]
            first = await probe_devices(resource.probe, new)
            faults = first | self._faults
            self._faults = {device.id: faults[device.id] for device in found.devices}
        self._show(found)

    def _show(self, found: Entry) -> None:
        if found.devices is None and self._found.devices is not None:
            # Devices that can no longer be looked at are not known to be gone.
            fault = found.error or "; ".join(found.notes)
            kept = tuple(replace(device, fault=fault) for device in self._found.devices)
            found = replace(found, devices=kept)
        before, self._found = self.entry, found
        self.entry = _with_faults(found, self._faults)
        if before != self.entry or (before and before.folders != found.folders):
            self._changed()

    async def _probe_again(self) -> None:
        while probe := self.resource.probe:
            await asyncio.sleep(probe.interval)
            if self.entry:
                faults = await probe_devices(probe, self._found.devices or ())
                self._faults |= {id_: fault for id_, fault in faults.items() if id_ in self._faults}
                self._show(self._found)

    async def _follow_news(self) -> None:
        if isinstance(source := self.resource.source, Watching):
            async for news in source.watch(self._around):
                self._news = news
                self.stale.touch()


@dataclass
class _Keeper:
    inventory: Latest[InForce]
    door: Door
    sysroot: Path
    around: Surroundings
    folders: FolderWatch
    tasks: Supervisor
    stack: ExitStack

    def __post_init__(self) -> None:
        self.catalog = Latest(Catalog())
        self.scanned = Latest(False)
        self._followers: dict[str, tuple[_Follower, asyncio.Task[None]]] = {}
        self._hears_kernel = False
        self._said: set[str] = set()

    async def follow_inventory(self) -> None:
        async for _ in self.inventory.watch():
            await self.adopt()

    async def follow_folders(self) -> None:
        seen_first = False
        async for _ in self.folders.changes():
            if seen_first:
                for follower, _task in self._followers.values():
                    follower.stale.touch()
            seen_first = True

    async def adopt(self) -> None:
        """Resources that did not change keep their followers, and so their health."""
        before, self._followers = self._followers, {}
        for resource in self.inventory.value.inventory.resources:
            if resource.expose != self.door:
                continue
            if resource.name in before and before[resource.name][0].resource == resource:
                self._followers[resource.name] = before.pop(resource.name)
            else:
                follower = _Follower(resource, self.sysroot, self.around, self._publish)
                if resource.name in before:
                    follower.succeed(before[resource.name][0])
                self._followers[resource.name] = follower, self.tasks.start("catalog", follower.run)
        self._publish()
        await cancel_all(task for _, task in before.values())

    def _publish(self) -> None:
        followers = [follower for follower, _ in self._followers.values()]
        shown = self.catalog.value.entries
        # An edited resource shows its old devices until its first scan is done.
        entries = {
            each.resource.name: each.entry or shown.get(each.resource.name) or Entry(each.resource)
            for each in followers
        }
        errors = [self.inventory.value.error, *(entry.error for entry in entries.values())]
        warnings: dict[str, dict[str, str]] = {}
        faults: dict[str, dict[str, str]] = {}
        for overlap in overlaps(entries.values()):
            found = warnings if overlap.resource.may_overlap else faults
            found.setdefault(overlap.resource.name, {})[overlap.device_id] = overlap.message
        for name, clashes in faults.items():
            entries[name] = _with_faults(entries[name], clashes)
            errors.append(min(clashes.values()))
        self._say({*errors[1:], *(min(each.values()) for each in warnings.values())} - {""})
        self._watch(followers)
        self.catalog.set(Catalog(entries, "; ".join(filter(None, errors))))
        self.scanned.set(all(each.entry for each in followers))

    def _say(self, problems: set[str]) -> None:
        for problem in problems - self._said:
            log.warning("a resource has a problem", problem=problem)
        self._said = problems

    def _watch(self, followers: list[_Follower]) -> None:
        wanted = {folder for each in followers if each.entry for folder in each.entry.folders}
        self.folders.follow(
            self.sysroot / folder.lstrip("/")
            for folder in wanted
            if not folder.startswith("/sys/devices/")
        )
        if not self._hears_kernel and any(each.reads_sysfs for each in followers):
            self._hears_kernel = True
            self.stack.enter_context(kernel_events(self._kernel_changed))

    def _kernel_changed(self) -> None:
        for follower, _ in self._followers.values():
            if follower.reads_sysfs:
                follower.stale.touch()
