"""The service: keeps kubelet's lists in step with the catalog, the ledger and the holders."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import structlog

from bayplan.api.report.v1.devices_pb2 import DevicesReport
from bayplan.common.aio.latest import Latest
from bayplan.common.aio.tasks import Supervisor, first_of
from bayplan.common.kube.client import optional_client
from bayplan.common.kube.events import EventRecorder, Subject
from bayplan.common.readiness import Readiness
from bayplan.common.reports.writer import Reporter, reporting
from bayplan.device_plugin import metrics
from bayplan.device_plugin.holders import Grant, Holders
from bayplan.device_plugin.host_files import HostFiles
from bayplan.device_plugin.listing import DeviceList
from bayplan.device_plugin.manager import PluginManager
from bayplan.device_plugin.offers import GONE, advertised, keeping_held, reported
from bayplan.device_plugin.server import AllocationError, OnAllocate
from bayplan.device_plugin.settings import Settings
from bayplan.hardware.catalog import Catalog, Entry, catalog
from bayplan.hardware.configuration import find_config, parse_configuration
from bayplan.hardware.device import Device, device_id_of, kept_apart
from bayplan.hardware.inventory.live import live_inventory
from bayplan.hardware.inventory.resource import Resource
from bayplan.node.ledger.ledger import DoorClosedError, Ledger, door_ledger
from bayplan.node.ledger.records import DeviceKey, Use

log = structlog.get_logger()
NAME = "device-plugin"
REFRESH_SECONDS = 60.0
"""How often files are checked, and a failed write tried again."""
LAST_LIST_SECONDS = 1.0


@asynccontextmanager
async def device_plugin(settings: Settings, readiness: Readiness) -> AsyncIterator[None]:
    settings = replace(settings, config=find_config(settings.config, settings.device))
    parse = partial(parse_configuration, devices=settings.device, domain=settings.domain)
    manager = PluginManager(socket_dir=settings.socket_dir, check_interval=settings.check_interval)
    async with (
        optional_client(settings.kubeconfig, field_manager="bayplan-device-plugin") as client,
        live_inventory("device-plugin", settings, client, parse=parse) as inventory,
        catalog(inventory, "device-plugin", settings, client) as devices,
        reporting(NAME, settings, readiness) as reporter,
        door_ledger(settings, "device-plugin") as ledger,
    ):
        holders = Holders(settings, client)
        events = EventRecorder(client, component=f"bayplan-{NAME}", node_name=settings.node_name)
        files = HostFiles(settings.sysroot, settings.cdi_root, always_cdi=settings.cdi)
        door = _Door(devices, ledger, holders, manager, files, events, reporter)

        async def follow_readiness() -> None:
            async for waiting in manager.unregistered.watch():
                readiness.set("registration with kubelet", met=not waiting)

        try:
            async with manager, Supervisor() as tasks:
                await holders.read_checkpoint()
                await door.step()
                readiness.set("registration with kubelet", met=not manager.unregistered.value)
                tasks.start("readiness", follow_readiness)
                tasks.start("holders", holders.run)
                tasks.start("events", events.run)
                tasks.start("lists", door.run)
                yield
        finally:
            # The ledger gives up what is not held, so it must know of the very last Allocate.
            await holders.read_checkpoint()
            door.tell_ledger()


@dataclass
class _Door:
    catalog: Latest[Catalog]
    ledger: Ledger
    holders: Holders
    manager: PluginManager
    files: HostFiles
    events: EventRecorder
    reporter: Reporter

    def __post_init__(self) -> None:
        self._entries: dict[str, Entry] = {}
        self._inputs: dict[str, object] = {}
        self._resources: list[Resource] = []
        self._found: dict[str, dict[str, Device]] = {}
        """By resource and id, with the nodes that CDI names stand for in the lists."""
        self._retired_at: dict[str, float] = {}
        self._warned: set[tuple[str, ...]] = set()
        self._reported: object = None

    async def run(self) -> None:
        sources: list[Latest[Any]] = [self.catalog, self.ledger.withheld, self.holders.changes]
        while True:
            seen = [each.version for each in sources]
            await self.step()
            pause = LAST_LIST_SECONDS if self._retired_at else REFRESH_SECONDS
            waits = (each.changed(v, within=pause) for each, v in zip(sources, seen, strict=True))
            if not await first_of(*waits):
                self._inputs.clear()

    def tell_ledger(self) -> dict[str, set[str]]:
        """Returns the ids that are held, by resource."""
        held: defaultdict[str, set[str]] = defaultdict(set)
        pods: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        for holding in self.holders:
            held[holding.grant.resource] |= holding.grant.ids
            for id_ in holding.grant.ids:
                pods[holding.grant.resource, device_id_of(id_)].add(holding.pod_uid)
        uses = (Use(*key, holders=frozenset(uids)) for key, uids in pods.items())
        self.ledger.hold(uses if self.holders.known else None)
        return dict(held)

    async def step(self) -> None:
        resources = [entry.resource for entry in self.catalog.value.entries.values()]
        if resources != self._resources:
            self._resources = resources
            await self.holders.recheck()
        # No await may come between reading the holders and `offer`, which stops further Allocates.
        held = self.tell_ledger()
        entries = {
            name: keeping_held(entry, held.get(name, ()))
            for name, entry in self.catalog.value.entries.items()
            if entry.devices is not None
        }
        if entries != self._entries or not entries:
            await self.ledger.offer(
                self._use(entry.resource, device)
                for entry in entries.values()
                for device in entry.devices or ()
            )
            self._entries = entries
        changed = [await self._list(name, entries[name], held.get(name, set())) for name in entries]
        for name in self.manager.plugins.keys() - entries.keys():
            await self._retire(name, held.get(name, set()))
            changed.append(True)
        lists = {name: p.devices for name, p in self.manager.plugins.items() if p.devices}
        if any(changed) or self._reported != self.catalog.value.error:
            self._publish(lists)
            if self.holders.known:
                wanted = held | {name: set(each.devices) for name, each in lists.items()}
                await asyncio.to_thread(self.files.keep_only, wanted)
        troubled = self._warn_pods(lists)
        self.holders.set_awaited(troubled or self.ledger.is_waiting)

    def _use(self, resource: Resource, device: Device) -> Use:
        # A restarted container gets the same nodes, unless CDI or a symlink stands between.
        given = () if self.files.needs_cdi(device) else (node.host_path for node in device.nodes)
        pinned = device.hardware.intersection(given)
        if pinned == device.hardware:
            pinned = device.hardware  # One set, not two, for each of thousands of devices.
        return Use(
            resource.name,
            device.id,
            device.hardware,
            may_overlap=resource.may_overlap,
            origin=resource.source_digest,
            pinned=pinned,
        )

    async def _list(self, name: str, entry: Entry, held: set[str]) -> bool:
        """Bring one resource's list up to date, and say whether there was anything to do."""
        withheld = {
            k.id: why for k, why in self.ledger.withheld.value.items() if k.resource == name
        }
        if self._inputs.get(name) == (entry, withheld, self._shaping(name, held)):
            return False
        # Kubelet may start a container the moment that it has the list, so the files come first.
        devices = await asyncio.to_thread(
            self.files.write, entry.resource, entry.devices or (), withheld
        )
        self._found[name] = {device.id: device for device in entry.devices or ()}
        if name not in self.manager.plugins:
            self.manager.add_plugin(name, on_allocate=self._admitter(name))
        self._retired_at.pop(name, None)
        self._update(name, advertised(devices, entry.resource.replicas, withheld, held))
        self._inputs[name] = entry, withheld, self._shaping(name, held)
        return True

    def _shaping(self, name: str, held: set[str]) -> set[str]:
        """The held ids that the list depends on: all those of a device that has lost one."""
        plugin = self.manager.plugins.get(name)
        listed = plugin.devices.devices if plugin and plugin.devices else {}
        short = {device_id_of(i) for i in held if i not in listed or listed[i].fault == GONE}
        return {id_ for id_ in held if device_id_of(id_) in short} if short else set()

    async def _retire(self, name: str, held: set[str]) -> None:
        """Kubelet remembers a silent resource for five minutes, so it first gets an empty list."""
        self._inputs.pop(name, None)
        self._found.pop(name, None)
        self._update(name, advertised((), 1, {}, held))
        now = time.monotonic()
        if not held and now - self._retired_at.setdefault(name, now) >= LAST_LIST_SECONDS:
            await self.manager.remove_plugin(name)
            del self._retired_at[name]
            for health in ("healthy", "unhealthy"):
                metrics.DEVICES.remove(name, health)
            with suppress(KeyError):
                metrics.REGISTERED.remove(name)

    def _update(self, name: str, devices: DeviceList) -> None:
        plugin = self.manager.plugins[name]
        faults = {each.id: each.fault for each in devices.devices.values() if each.fault}
        unhealthy = sum(not device.healthy for device in devices.devices.values())
        healthy = len(devices.devices) - unhealthy
        if not plugin.devices or plugin.devices.serialised != devices.serialised:
            some = dict(islice(faults.items(), 10))
            log.info("devices", resource=name, healthy=healthy, unhealthy=unhealthy, faults=some)
        plugin.update(devices)
        metrics.DEVICES.labels(name, "healthy").set(healthy)
        metrics.DEVICES.labels(name, "unhealthy").set(unhealthy)

    def _admitter(self, name: str) -> OnAllocate:
        allocations = metrics.ALLOCATIONS.labels(name)

        async def admit(devices: Mapping[str, Device]) -> None:
            began, grant = time.time_ns(), Grant(name, frozenset(devices))
            keys = [DeviceKey(name, device.id) for device in devices.values()]
            if len(keys) > 1:
                self._check_paths(name, [key.id for key in keys])
            try:
                await self.ledger.check(keys)
            except DoorClosedError as error:
                raise AllocationError(str(error)) from None
            self.holders.allocated(grant, began)
            allocations.inc()

        return admit

    def _check_paths(self, name: str, ids: list[str]) -> None:
        """A device's CDI spec is the same for every container, so its paths cannot give way."""
        found = self._found.get(name, {})
        devices = [found[id_] for id_ in ids if id_ in found]
        if not any(map(self.files.needs_cdi, devices)):
            return
        for device, moved in zip(devices, kept_apart(devices), strict=True):
            for node in set(device.nodes) - set(moved.nodes):
                raise AllocationError(
                    f"two devices of {name} want {node.container_path}, and CDI cannot give one "
                    "container both; end containerPath with / to make it a folder, or use DRA"
                )

    def _publish(self, lists: Mapping[str, DeviceList]) -> None:
        self._reported = error = self.catalog.value.error
        report = DevicesReport(inventory_error=error)
        for name, devices in lists.items():
            report.devices.extend(reported(name, devices))
        self.reporter.publish(report)

    def _warn_pods(self, lists: Mapping[str, DeviceList]) -> bool:
        """Name each pod whose device has failed or gone, once. Says whether any holder has one."""
        troubled, warned = False, set[tuple[str, ...]]()
        for holding in self.holders:
            name, pod = holding.grant.resource, holding.pod
            for id_ in holding.grant.ids if name in lists else ():
                device = lists[name].devices.get(id_)
                if not device or device.healthy:
                    continue
                troubled = True
                if pod:
                    warned.add(key := (pod.namespace, pod.name, name, id_, device.fault))
                    if key not in self._warned:
                        self._warn(pod, name, id_, device.fault)
        self._warned = warned
        return troubled

    def _warn(self, pod: Subject, resource: str, id_: str, fault: str) -> None:
        log.warning(
            "a pod's device is unhealthy",
            pod=f"{pod.namespace}/{pod.name}",
            resource=resource,
            id=id_,
            reason=fault,
        )
        self.events.record(pod, "DeviceUnhealthy", f"Device {id_} of {resource}: {fault}")
