"""The devices of one door, kept current through hot-plug, probes and edits of the inventory."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import structlog

from bayplan.common.aio.folder_watch import FolderWatch
from bayplan.common.aio.latest import Latest
from bayplan.common.aio.tasks import Supervisor, wait_at_most
from bayplan.common.kube.client import KubeClient
from bayplan.common.settings import ServiceSettings
from bayplan.hardware.catalog.aliases import aliases_of, with_aliases
from bayplan.hardware.catalog.follower import Follower, with_faults
from bayplan.hardware.catalog.kernel_events import kernel_events
from bayplan.hardware.catalog.probes import Prober
from bayplan.hardware.device import Door
from bayplan.hardware.inventory import Inventory
from bayplan.hardware.inventory.cordons import Cordon
from bayplan.hardware.inventory.limits import MAX_IDS, Fixed, total_problem
from bayplan.hardware.inventory.live import InForce
from bayplan.hardware.inventory.resource import Resource
from bayplan.hardware.scan import Entry, overlaps, scan_inventory, unplaced_warning
from bayplan.hardware.source import Surroundings
from bayplan.hardware.sources.net import Net

log = structlog.get_logger()
BACKSTOP_SECONDS = 60.0
RIVAL_SECONDS = 5.0
"""How long a device may wait for the resource that had it before to look again."""
START_SECONDS = 2.0
"""How long a slow source or probe may hold back the other resources when a service starts."""


@dataclass(frozen=True)
class Catalog:
    """One door's resources, with the devices that each has now."""

    entries: Mapping[str, Entry] = field(default_factory=dict)
    """By resource name, in the inventory's order."""
    in_force: InForce = field(default_factory=lambda: InForce(Inventory()))
    """What the entries were made from."""

    @property
    def unmatched(self) -> dict[str, str]:
        """The resources that have no device, with the reason."""
        return {name: each.why_empty for name, each in self.entries.items() if not each.devices}


@asynccontextmanager
async def catalog(
    inventory: Latest[InForce],
    door: Door,
    settings: ServiceSettings,
    client: KubeClient | None,
    *,
    in_use: Callable[[], Mapping[str, str] | None] = lambda: None,
) -> AsyncIterator[Latest[Catalog]]:
    """Entering waits for the first scans and probes, so that the first value is already true.

    A resource that takes over START_SECONDS has no devices (None) until it is ready.
    """
    with FolderWatch(backstop=BACKSTOP_SECONDS) as folders, ExitStack() as stack:
        async with Supervisor() as tasks:
            around = Surroundings(
                client, settings.node_name, settings.sysroot, settings.state_dir, in_use
            )
            followers = _Followers(inventory, door, around, folders, tasks, stack)
            followers.adopt()
            tasks.start("catalog-inventory", followers.follow_inventory)
            tasks.start("catalog-folders", followers.follow_folders)
            await wait_at_most(START_SECONDS, followers.ready.until(bool))
            yield followers.catalog


async def scan_once(inventory: Inventory, sysroot: Path) -> list[Entry]:
    """Every resource of either door, probed. Raises ConfigError as `scan_inventory` does."""

    async def probed(entry: Entry) -> Entry:
        faults: dict[str, str] = {}
        if entry.resource.probe:
            await Prober(entry.resource.probe).run(entry.devices or (), faults.__setitem__)
        return with_faults(entry, faults)

    return [await probed(e) for e in await asyncio.to_thread(scan_inventory, inventory, sysroot)]


def merged(found: Sequence[Entry], in_force: InForce, door: Door) -> tuple[Catalog, set[str]]:
    """The catalog of one door, and the problems that are worth logging.

    Where resources clash over a device, or over the limit of ids, the earlier in the file wins.
    So `found` also has entries of the other door, in the file's order.
    """
    entries, ids, aliases = {}, 0, aliases_of(in_force.inventory.resources)
    for entry in (each for each in found if each.resource.expose == door):
        if ids + entry.id_count > MAX_IDS:
            entry = replace(entry, devices=None, error=total_problem(entry.resource), too_long=True)
        ids += entry.id_count
        entry = with_aliases(entry, aliases.get(entry.resource.name, {}))
        entries[entry.resource.name] = _with_cordons(entry, in_force.cordons)
    errors = [entry.error for entry in entries.values()]
    warnings = [unplaced_warning(entry) for entry in entries.values()]
    clashes: dict[str, dict[str, str]] = {}
    for overlap in overlaps(entries.get(each.resource.name, each) for each in found):
        if overlap.resource.expose == door:
            clashes.setdefault(overlap.resource.name, {})[overlap.device_id] = overlap.message
    for name, messages in clashes.items():
        if entries[name].resource.may_overlap:
            warnings.append(min(messages.values()))
        else:
            entries[name] = _giving_way(entries[name], messages)
            errors.append(min(messages.values()))
    return Catalog(entries, in_force), {*errors, *warnings} - {""}


def _giving_way(entry: Entry, clashes: Mapping[str, str]) -> Entry:
    """As `busy`, a device that no pod holds leaves the ledger, so the other door can offer it."""
    devices = tuple(
        replace(each, busy=each.busy or clashes[each.id]) if each.id in clashes else each
        for each in entry.devices or ()
    )
    return with_faults(replace(entry, devices=devices), clashes, still_works=True)


def _with_cordons(entry: Entry, cordons: Iterable[Cordon]) -> Entry:
    own = (each for each in cordons if each.resource == entry.resource.name)
    reasons = {each.id: each.reason or "no reason is given" for each in own}
    if reasons and entry.resource.may_overlap:
        # generic-device-plugin gives each replica of a device an id of its own.
        devices = entry.devices or ()
        by_hardware = {each.hardware: reasons[each.id] for each in devices if each.id in reasons}
        reasons |= {e.id: by_hardware[e.hardware] for e in devices if e.hardware in by_hardware}
    return replace(entry, cordons=reasons) if reasons != entry.cordons else entry


def _to_follow(resources: Sequence[Resource], door: Door) -> list[Resource]:
    """The door's own, and those of the other door that could win a device from one of them."""
    with_hardware = [each for each in resources if not isinstance(each.source, Fixed)]
    while with_hardware and with_hardware[-1].expose != door:
        with_hardware.pop()
    rivals = {each.name for each in with_hardware}
    return [each for each in resources if each.expose == door or each.name in rivals]


def _hardware(entry: Entry | None) -> set[str]:
    return {name for device in (entry and entry.devices) or () for name in device.hardware}


@dataclass
class _Followers:
    """Runs a follower for each resource of `_to_follow`, and tells them of changes on the host."""

    inventory: Latest[InForce]
    door: Door
    around: Surroundings
    folders: FolderWatch
    tasks: Supervisor
    stack: ExitStack

    def __post_init__(self) -> None:
        self.catalog = Latest(Catalog())
        self.ready = Latest(False)
        self._running: dict[str, tuple[Follower, asyncio.Task[None]]] = {}
        self._in_force = self.inventory.value
        self._found: dict[str, Entry] = {}
        self._hears_kernel = False
        self._said: set[str] = set()

    async def follow_inventory(self) -> None:
        async for _ in self.inventory.watch():
            self.adopt()

    async def follow_folders(self) -> None:
        await anext(changes := self.folders.changes())  # The first stands for no change.
        async for _ in changes:
            for follower, _task in self._running.values():
                # A count reads no folder, and a large one takes seconds to make again.
                if not isinstance(follower.resource.source, Fixed):
                    follower.stale.touch()

    def adopt(self) -> None:
        """Resources that did not change keep their followers, and so their health."""
        self._in_force = self.inventory.value
        before, self._running = self._running, {}
        for resource in _to_follow(self._in_force.inventory.resources, self.door):
            old = before[resource.name][0] if resource.name in before else None
            if old and old.resource == resource:
                self._running[resource.name] = before.pop(resource.name)
                continue
            offered = resource.expose == self.door
            follower = Follower(
                resource, self.around, self._publish, self._ask_rivals, offered=offered
            )
            if old and old.resource.expose == resource.expose:
                follower.succeed(old)
            self._running[resource.name] = follower, self.tasks.start("catalog", follower.run)
        self._publish()
        for _, task in before.values():
            task.cancel()

    async def _ask_rivals(self, follower: Follower, found: Entry) -> None:
        """Has each resource look again that last had hardware which this one has gained.

        A device that is bound to another driver may move between resources, which are scanned at
        different moments. Without this, both would seem to claim it.
        """
        if isinstance(found.resource.source, Fixed):
            return
        gained = _hardware(found) - _hardware(follower.entry)
        rivals = [
            other
            for other, _ in (self._running.values() if gained and follower.entry else ())
            if not isinstance(other.resource.source, Fixed) and gained & _hardware(other.entry)
        ]
        await wait_at_most(RIVAL_SECONDS, asyncio.gather(*(each.refresh() for each in rivals)))

    def _publish(self) -> None:
        followers = [follower for follower, _ in self._running.values()]
        self._found = {each.resource.name: self._entry_of(each) for each in followers}
        current, problems = merged(list(self._found.values()), self._in_force, self.door)
        for problem in problems - self._said:
            log.warning("a resource has a problem", problem=problem)
        self._said = problems
        self._watch(followers)
        self.catalog.set(current)
        self.ready.set(all(each.entry for each in followers))

    def _entry_of(self, follower: Follower) -> Entry:
        """An edited resource keeps its old devices until its first scan is done."""
        resource = follower.resource
        old = self._found.get(resource.name)
        kept = old if old and old.resource.expose == resource.expose else Entry(resource)
        return follower.entry or kept

    def _watch(self, followers: list[Follower]) -> None:
        wanted = {folder for each in followers if each.entry for folder in each.entry.folders}
        self.folders.follow(
            self.around.sysroot / folder.lstrip("/")
            for folder in wanted
            if not folder.startswith("/sys/devices/")
        )
        if not self._hears_kernel and any(each.reads_sysfs for each in followers):
            self._hears_kernel = True
            self.stack.enter_context(kernel_events(self._kernel_changed))

    def _kernel_changed(self, interface: str) -> None:
        for follower, _ in self._running.values():
            source = follower.resource.source
            concerned = not interface or (isinstance(source, Net) and source.wants(interface))
            if follower.reads_sysfs and concerned:
                follower.stale.touch()
