"""Keeps kubelet's lists in step with the catalog, the ledger and the holders."""

import asyncio
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import structlog

from bayplan.common.aio.latest import Latest, any_changed, versions_of
from bayplan.common.reports.writer import Reporter
from bayplan.device_plugin import metrics
from bayplan.device_plugin.cpu_room import CpuRoom
from bayplan.device_plugin.holders import GivenIds, HeldIds, Holders, Holding
from bayplan.device_plugin.host_files import HostFiles, has_info
from bayplan.device_plugin.listing import AdvertisedIds, DeviceList
from bayplan.device_plugin.manager import PluginManager
from bayplan.device_plugin.offers import (
    Served,
    after_move,
    devices_report,
    keeping_held,
    with_holders,
)
from bayplan.device_plugin.restarts import RestartGuard
from bayplan.device_plugin.server import AllocationError
from bayplan.hardware.catalog import Catalog, Entry
from bayplan.hardware.catalog.attention import catalog_attention
from bayplan.hardware.device import NO_NAMES, Device, kept_apart
from bayplan.hardware.inventory.resource import Resource
from bayplan.node.holder_containers import Holder, Trouble
from bayplan.node.holder_watch import UNPLUGGED, HolderWatch
from bayplan.node.holdings.counting import MAX_LISTED_IDS
from bayplan.node.ledger.ledger import DoorClosedError, Ledger
from bayplan.node.ledger.records import DeviceKey, Use, offer_of

log = structlog.get_logger()
REFRESH_SECONDS = 60.0
"""How often files are checked, and a failed write tried again."""
LAST_LIST_SECONDS = 1.0
POLL_SECONDS = 1.0
HAND_OVER_SECONDS = 5.0
"""Kubelet admits no other pod during an Allocate. It kills a pod deleted by force after 2 s."""


@dataclass(kw_only=True)
class Controller:
    """Decides what kubelet may allocate, and answers its calls to Allocate and PreStart."""

    catalog: Latest[Catalog]
    ledger: Ledger
    holders: Holders
    watch: HolderWatch
    manager: PluginManager
    files: HostFiles
    cpu_room: CpuRoom
    reporter: Reporter
    sysroot: Path

    def __post_init__(self) -> None:
        self._resources: list[Resource] = []
        self._offered: object = None
        self._proven: set[DeviceKey] = set()
        self._served: dict[str, Served] = {}
        self._retired_at: dict[str, float] = {}
        self._movable: set[str] = set()
        """The resources that have had a device whose paths can change."""
        self._reported: object = None
        self._stepping = asyncio.Lock()
        self._guard = RestartGuard(self._served, self.ledger, self.sysroot)

    async def run(self) -> None:
        refreshed, runtime = time.monotonic(), self.files.runtime()
        while True:
            seen = versions_of(self.catalog, self.ledger.withheld, self.holders.changes)
            is_due = time.monotonic() - refreshed >= REFRESH_SECONDS
            if refresh := is_due or runtime != self.files.runtime():
                refreshed, runtime = time.monotonic(), self.files.runtime()
            async with self._stepping:
                await self.step(refresh=refresh)
            # Nothing tells of a resource that is being wound down, or of a pod's admission.
            is_retiring = self.manager.plugins.keys() - self._served.keys()
            is_closed = any(each.closes_working_devices for each in self._served.values())
            pause = POLL_SECONDS if is_retiring or is_closed else REFRESH_SECONDS
            await any_changed(seen, within=pause)

    async def step(self, *, refresh: bool = False) -> None:
        """From the inventory's devices to the lists that kubelet allocates from."""
        resources = [entry.resource for entry in self.catalog.value.entries.values()]
        if resources != self._resources:
            self._resources = resources
            await self.holders.recheck()

        # 1. Tell the ledger what is held and offered. An await between the two would let an
        # Allocate through that the ledger does not know of.
        catalog, held = self.catalog.value, self.tell_ledger()
        entries = {
            name: keeping_held(entry, held[name].all)
            for name, entry in catalog.entries.items()
            if entry.devices is not None
        }
        if self._offered != (inputs := (entries, self.holders.known)):
            offers = list(self._offers(entries))
            await self.ledger.offer(offers)
            self._offered, self._proven = inputs, {each.key for each in offers if each.proven}

        for name, entry in entries.items():
            # 2. Write the CDI specs first: kubelet may start a container as soon as it has a list.
            served = await self._write_files(entry, held[name], refresh=refresh)
            # 3. Register the resource, with `_allocate` to answer Allocate, and send its list.
            self._retired_at.pop(name, None)
            self._register(name)
            waiting = self.holders.unadmitted(name) if served.closes_working_devices else None
            self._send(
                name, with_holders(served.ids, entry.cordons, held[name], unadmitted=waiting)
            )

        # 4. Wind down the resources that have left the inventory, or moved to DRA.
        moved = self._moved_to_dra(catalog)
        for name in (self.manager.plugins.keys() | moved) - entries.keys():
            await self._retire(name, held[name], moved=name in moved)
        if self.holders.known and (unused := self.files.unused(entries.keys(), held)):
            await asyncio.to_thread(self.files.remove, unused)

        # 5. Tell pods and operators.
        self._report(catalog, held)
        self.watch.update(self._watched(catalog.entries.keys() | moved), entries)
        self.holders.set_awaited(self.ledger.is_waiting or self._a_list_awaits_holders(held))

    async def _allocate(self, name: str, devices: Mapping[str, Device]) -> None:
        """Has the last word on one container's ids, which kubelet's list may no longer allow."""
        began, ids = time.time_ns(), [device.id for device in devices.values()]
        given = GivenIds(name, frozenset(devices))
        if name not in self._movable:  # Otherwise it is the container that waits, at its start.
            await self._wait_for_hand_over(given)
        if served := self._served.get(name):
            for id_ in served.entry.cordons.keys() & ids:
                raise AllocationError(f"{id_} of {name} is cordoned")
            for id_ in ids:
                if (device := served.found.get(id_)) and device.fault:
                    raise AllocationError(f"{id_} is unhealthy: {device.fault}")
            if len(ids) > 1:
                self._check_paths(name, [served.found[id_] for id_ in ids if id_ in served.found])
        try:
            await self.ledger.check([DeviceKey(name, id_) for id_ in ids])
        except DoorClosedError as error:
            raise AllocationError(str(error)) from None
        self.holders.allocated(given, began)
        if replicas := {i: d for i, d in devices.items() if i != d.id and has_info(d)}:
            async with self._stepping:  # A step that began earlier would remove their files.
                self.files.write_infos(name, replicas)
        metrics.ALLOCATIONS.labels(name).inc()

    async def _before_start(self, name: str, ids: Sequence[str]) -> None:
        await self.holders.read_checkpoint()
        holding = self.holders.of(GivenIds(name, frozenset(ids)))
        # In the middle of a step the ledger knows of a replug, and the CDI spec does not yet.
        async with self._stepping:
            if self.watch.containers.end_start(holding.pod_uid) and self.ledger.is_waiting:
                await self.ledger.reconcile()
                await self.step()
            if reason := self._guard.refusal(holding) or self._predecessor(holding):
                raise AllocationError(f"device {', '.join(sorted(ids))} of {name}: {reason}")
            if not holding.given.keys <= self._proven:
                self.watch.containers.expect_start(holding.pod_uid)

    def _predecessor(self, holding: Holding) -> str:
        earlier = (h for h in self.holders if h.pruned and h.pod_uid != holding.pod_uid)
        is_taken = self._still_runs(earlier, holding.given)
        return "the pod that had it before is still being stopped" if is_taken else ""

    async def _wait_for_hand_over(self, given: GivenIds) -> None:
        deadline = time.monotonic() + HAND_OVER_SECONDS
        listing = self.ledger.containers.listing
        while self._still_runs(self.holders, given) and time.monotonic() < deadline:
            await listing.changed(listing.version, within=0.05)

    def _still_runs(self, holdings: Iterable[Holding], given: GivenIds) -> bool:
        """Kubelet passes on the ids of a pod that was deleted by force before it has stopped it."""
        return any(
            each.pod_uid and self.ledger.containers.running(each.pod_uid, afresh=True)
            for each in holdings
            if each.given.resource == given.resource and not each.given.ids.isdisjoint(given.ids)
        )

    def tell_ledger(self) -> dict[str, HeldIds]:
        """Returns the ids that are held, by resource; it has a value for any name."""
        pods: dict[DeviceKey, set[str]] = {}
        for holding in self.holders:
            for key in holding.given.keys:
                pods.setdefault(key, set()).add(holding.pod_uid)
        uses = (Use(*key, holders=frozenset(uids)) for key, uids in pods.items())
        self.ledger.hold(uses if self.holders.known else None)
        return self.holders.by_resource()

    def _offers(self, entries: Mapping[str, Entry]) -> Iterator[Use]:
        # A pod that was admitted before its resource needed CDI keeps its paths.
        with_paths = {key for each in self.holders if each.host_paths for key in each.given.keys}
        for name, entry in entries.items():
            for device in entry.devices or ():
                needs_cdi = self.files.needs_cdi(device)
                by_cdi = needs_cdi and self.holders.known and (name, device.id) not in with_paths
                # A restarted container gets the same paths, unless CDI or a symlink stands between.
                nodes = () if needs_cdi else device.nodes
                pinned = device.hardware.intersection(node.host_path for node in nodes)
                if pinned == device.hardware:
                    pinned = device.hardware  # One set, not two, for each of thousands of devices.
                yield offer_of(entry.resource, device, by_cdi=by_cdi, pinned=pinned or NO_NAMES)

    async def _write_files(self, entry: Entry, held: HeldIds, *, refresh: bool) -> Served:
        name = entry.resource.name
        reasons = self.ledger.withheld.value
        withheld = {key.id: why for key, why in reasons.items() if key.resource == name}
        served = self._served.get(name)
        if refresh or not served or (served.entry, served.withheld) != (entry, withheld):
            found = {device.id: device for device in entry.devices or ()}
            edited_away = [
                key.id
                for key, record in self.ledger.only_held.items()
                if key.resource == name and record.origin != entry.resource.source_digest
            ]
            write = partial(self.files.write, name, found, withheld, held.all, edited_away)
            ids = AdvertisedIds(await asyncio.to_thread(write), entry.resource.replicas)
            served = self._served[name] = Served(entry, withheld, found, ids)
        return served

    def _register(self, name: str, *, moved: bool = False) -> None:
        if name not in self.manager.plugins:
            self.manager.add_plugin(name, on_allocate=partial(self._allocate, name))
            self.manager.plugins[name].cpu_room = partial(self.cpu_room.by_numa_node, name)
            if self._guard.awaits_a_device(name):
                self._movable.add(name)
        if name in self._served and self._served[name].may_move:
            self._movable.add(name)
        guard = partial(self._before_start, name) if self._needs_guard(name, moved) else None
        self.manager.plugins[name].check_starts(guard)

    def _needs_guard(self, name: str, moved: bool) -> bool:
        """Only where it must be guarded does a container's restart depend on this process.

        While kubelet must ask, and for five minutes after the plugin has left, it also fails each
        container that gets this name through DRA. So where there may be such containers, the guard
        is up only while it has a start to refuse.
        """
        if name not in self._movable:
            return False
        holdings = [each for each in self.holders if each.given.resource == name]
        if moved or name in self.ledger.at_other_door:
            return any(map(self._guard.refusal, holdings))
        return name in self._served or bool(holdings)

    def _moved_to_dra(self, catalog: Catalog) -> set[str]:
        """Those that pods still hold here. Without a plugin their containers could not restart."""
        names = {each.name for each in catalog.in_force.inventory.resources if each.expose == "dra"}
        return names.intersection(key.resource for key in self.ledger.only_held)

    def _check_paths(self, name: str, devices: list[Device]) -> None:
        """A device's CDI spec is the same for every container, so its paths cannot give way."""
        if not any(map(self.files.needs_cdi, devices)):
            return
        for device, moved in zip(devices, kept_apart(devices), strict=True):
            for node in set(device.nodes) - set(moved.nodes):
                raise AllocationError(
                    f"two devices of {name} want {node.container_path}, and CDI cannot give one "
                    "container both; end containerPath with / to make it a folder, or use DRA"
                )

    def _send(self, name: str, ids: AdvertisedIds) -> None:
        plugin = self.manager.plugins[name]
        if (before := plugin.devices) and before.ids == ids:
            return
        try:
            devices = DeviceList(ids)
        except ValueError:
            # Held ids that another plugin left behind need not fit kubelet's limits.
            ours = {id_: each for id_, each in ids.exceptions.items() if ids.is_replica(id_)}
            devices = DeviceList(ids := replace(ids, exceptions=ours))
        plugin.update(devices)
        unhealthy = sum(count for device, count in ids.counted() if not device.healthy)
        healthy = len(ids) - unhealthy
        if not before or before.serialised != devices.serialised:
            faults = [(device.id, device.fault) for device, _ in ids.counted() if device.fault]
            some = dict(faults[:10])
            log.info("devices", resource=name, healthy=healthy, unhealthy=unhealthy, faults=some)
        metrics.DEVICES.labels(name, "healthy").set(healthy)
        metrics.DEVICES.labels(name, "unhealthy").set(unhealthy)

    async def _retire(self, name: str, held: HeldIds, *, moved: bool) -> None:
        """Kubelet remembers a silent resource for five minutes, so it first gets an empty list."""
        self._served.pop(name, None)
        if name not in self.manager.plugins and not held.all:
            return
        self._register(name, moved=moved)
        if moved:
            self._send(name, after_move(held, self.holders.unadmitted(name)))
        else:
            self._send(name, with_holders(AdvertisedIds(), {}, held))
        now = time.monotonic()
        if not held.all and now - self._retired_at.setdefault(name, now) >= LAST_LIST_SECONDS:
            await self.manager.remove_plugin(name)
            del self._retired_at[name]
            self._movable.discard(name)
            for health in ("healthy", "unhealthy"):
                metrics.DEVICES.remove(name, health)
            with suppress(KeyError):
                metrics.REGISTERED.remove(name)

    def _lists(self) -> dict[str, AdvertisedIds]:
        return {name: p.devices.ids for name, p in self.manager.plugins.items() if p.devices}

    def _report(self, catalog: Catalog, held: Mapping[str, HeldIds]) -> None:
        lists = self._lists()
        is_short = sum(map(len, lists.values())) > MAX_LISTED_IDS
        # A report that lists every id does not depend on the holders.
        named = {name: held[name].all for name in lists} if is_short else None
        if self._reported != (inputs := (catalog, lists, named, self.ledger.withheld.value)):
            self._reported = inputs
            self.reporter.set_inventory_digest(catalog.in_force.digest)
            self.reporter.set_attention("catalog", catalog_attention(catalog))
            self.reporter.publish(devices_report(*inputs))

    def _watched(self, listed: Collection[str]) -> Iterator[Holder]:
        for holding in self.holders:
            name, trouble = holding.given.resource, None
            if name not in self.manager.plugins:
                continue  # It is another plugin's.
            if name not in listed:
                trouble = Trouble("device-lost", UNPLUGGED)
            elif reason := self._guard.stale_path(holding):
                trouble = Trouble("dead-device-node", reason)
            for key in holding.given.keys:
                yield Holder(
                    key=key,
                    pod_uid=holding.pod_uid,
                    pod=holding.pod,
                    containers=frozenset([holding.container] if holding.container else ()),
                    trouble=trouble,
                )

    def _a_list_awaits_holders(self, held: Mapping[str, HeldIds]) -> bool:
        return any(
            ids.exceptions or any(id_ in ids and not ids[id_].healthy for id_ in held[name].all)
            for name, ids in self._lists().items()
        )
