"""The devices of one door, kept current through hot-plug, probes and edits of the inventory."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import structlog

from bayplan.common.aio.folder_watch import FolderWatch
from bayplan.common.aio.latest import Latest
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.kube.client import KubeClient
from bayplan.common.settings import ServiceSettings
from bayplan.hardware.catalog.follower import Follower, with_faults
from bayplan.hardware.catalog.kernel_events import kernel_events
from bayplan.hardware.catalog.probes import Prober
from bayplan.hardware.device import Door
from bayplan.hardware.inventory import Inventory
from bayplan.hardware.inventory.cordons import Cordon
from bayplan.hardware.inventory.limits import MAX_IDS, total_problem
from bayplan.hardware.inventory.live import InForce
from bayplan.hardware.scan import Entry, overlaps, scan_inventory, unplaced_warning
from bayplan.hardware.source import Surroundings

log = structlog.get_logger()
BACKSTOP_SECONDS = 60.0
START_SECONDS = 2.0
"""How long a slow source or probe may hold back the other resources when a service starts."""


@dataclass(frozen=True)
class Catalog:
    entries: Mapping[str, Entry] = field(default_factory=dict)
    """By resource name, in the inventory's order."""
    error: str = ""
    """What the operator must fix, in the inventory or in a source."""
    in_force: InForce = field(default_factory=lambda: InForce(Inventory()))
    """What the entries were made from."""

    @property
    def unmatched(self) -> dict[str, str]:
        """The resources that have no device, with the reason."""
        return {name: each.why_empty for name, each in self.entries.items() if not each.devices}


@asynccontextmanager
async def catalog(
    inventory: Latest[InForce], door: Door, settings: ServiceSettings, client: KubeClient | None
) -> AsyncIterator[Latest[Catalog]]:
    """Entering waits for the first scans and probes, so that the first value is already true.

    A resource that takes over START_SECONDS has no devices (None) until it is ready.
    """
    with FolderWatch(backstop=BACKSTOP_SECONDS) as folders, ExitStack() as stack:
        async with Supervisor() as tasks:
            around = Surroundings(client, settings.node_name)
            followers = _Followers(inventory, door, settings.sysroot, around, folders, tasks, stack)
            followers.adopt()
            tasks.start("catalog-inventory", followers.follow_inventory)
            tasks.start("catalog-folders", followers.follow_folders)
            with suppress(TimeoutError):
                async with asyncio.timeout(START_SECONDS):
                    await followers.ready.until(bool)
            yield followers.catalog


async def scan_once(inventory: Inventory, sysroot: Path) -> list[Entry]:
    """Every resource of either door, probed. Raises ConfigError as `scan_inventory` does."""

    async def probed(entry: Entry) -> Entry:
        faults: dict[str, str] = {}
        if entry.resource.probe:
            await Prober(entry.resource.probe).run(entry.devices or (), faults.__setitem__)
        return with_faults(entry, faults)

    return [await probed(e) for e in await asyncio.to_thread(scan_inventory, inventory, sysroot)]


def merged(found: Iterable[Entry], in_force: InForce) -> tuple[Catalog, set[str]]:
    """One catalog of the resources' own entries, and the problems that are worth logging.

    Where resources clash over a device, or over the limit of ids, the earlier in the file wins.
    """
    entries, ids = {}, 0
    for entry in found:
        if ids + entry.id_count > MAX_IDS:
            entry = replace(entry, devices=None, error=total_problem(entry.resource), too_long=True)
        ids += entry.id_count
        entries[entry.resource.name] = _with_cordons(entry, in_force.cordons)
    errors = [entry.error for entry in entries.values()]
    warnings = [unplaced_warning(entry) for entry in entries.values()]
    clashes: dict[str, dict[str, str]] = {}
    for overlap in overlaps(entries.values()):
        clashes.setdefault(overlap.resource.name, {})[overlap.device_id] = overlap.message
    for name, messages in clashes.items():
        if entries[name].resource.may_overlap:
            warnings.append(min(messages.values()))
        else:
            entries[name] = with_faults(entries[name], messages, still_works=True)
            errors.append(min(messages.values()))
    error = "; ".join(filter(None, [in_force.error, *errors]))
    return Catalog(entries, error, in_force), {*errors, *warnings} - {""}


def _with_cordons(entry: Entry, cordons: Iterable[Cordon]) -> Entry:
    own = (each for each in cordons if each.resource == entry.resource.name)
    reasons = {each.id: each.reason or "no reason is given" for each in own}
    if reasons and entry.resource.may_overlap:
        # generic-device-plugin gives each replica of a device an id of its own.
        devices = entry.devices or ()
        by_hardware = {each.hardware: reasons[each.id] for each in devices if each.id in reasons}
        reasons |= {e.id: by_hardware[e.hardware] for e in devices if e.hardware in by_hardware}
    return replace(entry, cordons=reasons) if reasons != entry.cordons else entry


@dataclass
class _Followers:
    """Runs a follower for each resource of the door, and tells them of changes on the host."""

    inventory: Latest[InForce]
    door: Door
    sysroot: Path
    around: Surroundings
    folders: FolderWatch
    tasks: Supervisor
    stack: ExitStack

    def __post_init__(self) -> None:
        self.catalog = Latest(Catalog())
        self.ready = Latest(False)
        self._running: dict[str, tuple[Follower, asyncio.Task[None]]] = {}
        self._in_force = self.inventory.value
        self._hears_kernel = False
        self._said: set[str] = set()

    async def follow_inventory(self) -> None:
        async for _ in self.inventory.watch():
            self.adopt()

    async def follow_folders(self) -> None:
        seen_first = False
        async for _ in self.folders.changes():
            if seen_first:
                for follower, _task in self._running.values():
                    follower.stale.touch()
            seen_first = True

    def adopt(self) -> None:
        """Resources that did not change keep their followers, and so their health."""
        self._in_force = self.inventory.value
        before, self._running = self._running, {}
        for resource in self._in_force.inventory.resources:
            if resource.expose != self.door:
                continue
            if resource.name in before and before[resource.name][0].resource == resource:
                self._running[resource.name] = before.pop(resource.name)
            else:
                follower = Follower(resource, self.sysroot, self.around, self._publish)
                if resource.name in before:
                    follower.succeed(before[resource.name][0])
                self._running[resource.name] = follower, self.tasks.start("catalog", follower.run)
        self._publish()
        for _, task in before.values():
            task.cancel()

    def _publish(self) -> None:
        followers = [follower for follower, _ in self._running.values()]
        shown = self.catalog.value.entries
        # An edited resource shows its old devices until its first scan is done.
        found = [e.entry or shown.get(e.resource.name) or Entry(e.resource) for e in followers]
        current, problems = merged(found, self._in_force)
        for problem in problems - self._said:
            log.warning("a resource has a problem", problem=problem)
        self._said = problems
        self._watch(followers)
        self.catalog.set(current)
        self.ready.set(all(each.entry for each in followers))

    def _watch(self, followers: list[Follower]) -> None:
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
        for follower, _ in self._running.values():
            if follower.reads_sysfs:
                follower.stale.touch()
