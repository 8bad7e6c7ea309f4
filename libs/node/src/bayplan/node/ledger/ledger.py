"""The ledger as a service uses it: say what is offered and held, and learn what is withheld.

async with door_ledger(settings, "dra") as ledger:
    ledger.hold(uses)                  # whenever the holders change; until then, all is held
    await ledger.offer(uses)           # whenever the catalog changes
    ledger.withheld.value              # what must not be advertised as usable, and why
    async with ledger.admitting(keys): # around Allocate or Prepare; call `hold` inside
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping
from contextlib import asynccontextmanager

import grpc
import structlog
from msgspec.structs import replace

from bayplan.common.aio.folder_watch import FolderWatch
from bayplan.common.aio.latest import Latest
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.errors import describe
from bayplan.common.kubelet.layout import KubeletLayout
from bayplan.common.kubelet.pod_resources import PodResourcesClient
from bayplan.common.settings import ServiceSettings
from bayplan.hardware.device import Door, device_id_of
from bayplan.hardware.host import Host
from bayplan.hardware.this_boot import boot_id
from bayplan.node.containers.live import NodeContainers
from bayplan.node.departures import Departures
from bayplan.node.holder_containers import HolderContainers
from bayplan.node.kubelet_checkpoint import read_allocations
from bayplan.node.ledger.records import DeviceKey, OldNodes, Use
from bayplan.node.ledger.rules import DoorView, settle
from bayplan.node.ledger.store import Store

log = structlog.get_logger()
POLL_SECONDS = 1.0
BACKSTOP_SECONDS = 60.0

LivePods = Callable[[], Collection[str] | None]
"""Kubelet's UIDs of this node's unfinished pods, by the API server; None while it is silent."""


class DoorClosedError(Exception):
    """The device must not be handed out through this door now. The message says why."""


@asynccontextmanager
async def door_ledger(
    settings: ServiceSettings, door: Door, *, live_pods: LivePods = frozenset
) -> AsyncIterator["Ledger"]:
    """Stop serving before leaving the block: leaving gives up whatever nobody holds."""
    ledger = Ledger(settings, door, live_pods)
    try:
        await ledger.reconcile()
        async with Supervisor() as tasks:
            tasks.start("door-ledger", ledger.follow)
            yield ledger
    finally:
        await ledger.close()


class Ledger:
    """One door's access to the ledger. `door_ledger` makes one, and keeps it current."""

    def __init__(self, settings: ServiceSettings, door: Door, live_pods: LivePods) -> None:
        self.withheld: Latest[Mapping[DeviceKey, str]] = Latest({})
        """The offered devices that are not open, each with the reason."""
        self.old_nodes: Latest[Mapping[DeviceKey, tuple[OldNodes, ...]]] = Latest({})
        """For each held device that has moved: the numbers that its containers may still have."""
        self.only_held: Mapping[DeviceKey, Use] = {}
        """The records of the devices that this door no longer offers, and that pods may hold."""
        self.at_other_door: Collection[str] = ()
        """The names of the resources that the other door offers, or whose devices it holds."""
        self.containers = NodeContainers(settings.sysroot / "sys/fs/cgroup")
        self.witness = HolderContainers(self.containers, None)
        """One that knows the holders frees old nodes when their containers end, not their pods."""
        self._door = door
        self._sysroot = settings.sysroot
        self._stopping = False
        self._kubelet = KubeletLayout(settings.kubelet_dir)
        self._live_pods = live_pods
        self._departures = Departures(self.containers)
        self._has_settled_offers = False
        self._store = Store(settings.state_dir / "doors", door)
        self._offered: dict[DeviceKey, Use] | None = None
        self._held: dict[DeviceKey, Use] | None = None
        self._open: set[DeviceKey] = set()
        self._admitting: Counter[DeviceKey] = Counter()
        self._checked: set[DeviceKey] = set()
        self._turn = asyncio.Lock()
        self._wake = Latest(None)
        self.is_waiting = False
        """True while a hand-over, in either direction, is unfinished."""
        self._awaits_absent_plugin = False

    def hold(self, uses: Iterable[Use] | None) -> None:
        """All that pods hold through this door; None if that is not known."""
        before = self._held
        self._held = None if uses is None else {use.key: use for use in uses}
        self._checked = set(self._admitting)
        if self.is_waiting and before != self._held:
            self._wake.touch()

    async def offer(self, uses: Iterable[Use]) -> None:
        """All that this door would hand out. `withheld` is up to date when this returns."""
        offered = {use.key: replace(use, boot=boot_id()) if use.numbers else use for use in uses}
        # The order counts too: it decides between offers that share hardware.
        if offered != self._offered or list(offered) != list(self._offered):
            self._offered, self._open = offered, set()
            await self.reconcile()
            self._wake.touch()

    async def check(self, keys: Collection[DeviceKey]) -> None:
        """Raises DoorClosedError. It costs one stat, unless the ledger has changed.

        The caller must count the devices as held before it next awaits; else use `admitting`.
        """
        self._checked.update(keys)
        if self._open.issuperset(keys) and self._store.is_current():
            return
        await self.reconcile()
        for key in set(keys) - self._open:
            reason = self.withheld.value.get(key, f"{self._door} does not offer it")
            raise DoorClosedError(f"{key.id} of {key.resource} is withheld: {reason}")

    @asynccontextmanager
    async def admitting(self, keys: Iterable[DeviceKey]) -> AsyncIterator[None]:
        """Raises DoorClosedError. Inside the block, the devices count as held."""
        wanted = Counter(keys)
        await self.check(wanted)
        self._admitting += wanted
        try:
            yield
        finally:
            self._admitting -= wanted

    def hardware_at_other_door(self) -> dict[str, str] | None:
        """What that door offers or holds, with the resource's name. None after a lost ledger."""
        if set(self._store.records.awaiting) - {self._door}:
            return None
        return {name: use.resource for use in self._theirs() for name in use.hardware}

    def _theirs(self) -> list[Use]:
        by_door = self._store.records.uses
        return [use for door in by_door.keys() - {self._door} for use in by_door[door]]

    def may_be_held(self, key: DeviceKey) -> bool:
        """Also true from `check` until the next `hold`."""
        return self._held is None or key in self._held or key in self._checked

    async def follow(self) -> None:
        async def wake_on_writes() -> None:
            with FolderWatch([self._store.folder], backstop=BACKSTOP_SECONDS) as folder:
                async for _ in folder.changes():
                    if not self._store.is_current():
                        self._wake.touch()

        async with Supervisor() as tasks:
            tasks.start("door-ledger-watch", wake_on_writes)
            while True:
                seen = self._wake.version
                if self.is_waiting or not self._store.is_current():
                    await self.reconcile()
                # A process that ends, or a pod that kubelet drops, makes no event here.
                await self._wake.changed(seen, within=POLL_SECONDS if self.is_waiting else None)

    async def reconcile(self) -> None:
        """Where the ledger cannot be written, what is recorded stays open, and no more."""
        async with self._turn:
            in_kubelet = await self._ask_kubelet() if self._awaits_absent_plugin else None
            trouble = ""
            try:
                async with self._store.locked():
                    reasons = await self._settle(in_kubelet)
            except PermissionError:
                raise
            except OSError as error:
                trouble = f"the ledger in {self._store.folder} cannot be updated: {describe(error)}"
                reasons = {}
            offered = self._offered or {}
            recorded = {use.key: use for use in self._store.records.uses.get(self._door, ())}
            self.only_held = {key: r for key, r in recorded.items() if key not in offered}
            self.at_other_door = {use.resource for use in self._theirs()}
            self._open = {
                key
                for key, use in offered.items()
                if key not in reasons
                and (record := recorded.get(key))
                and use.hardware <= record.hardware
                # On a disk that is read-only since the boot, the numbers are those of another boot.
                and (use.numbers <= record.numbers or use.boot != record.boot)
            }
            withheld = {
                key: reasons.get(key) or trouble or "it is not recorded yet"
                for key in offered.keys() - self._open
            }
            for reason in set(withheld.values()) - set(self.withheld.value.values()):
                log.warning("a device is withheld", reason=reason)
            self.withheld.set(withheld)
            self.old_nodes.set({k: r.old_nodes for k, r in recorded.items() if r.old_nodes})
            self.is_waiting = bool(
                trouble
                or withheld
                or any(use.busy for use in offered.values())
                or self.old_nodes.value
                or any(
                    not (use := offered.get(key))
                    or (use.hardware, use.origin) != (record.hardware, record.origin)
                    for key, record in recorded.items()
                )
                or self._door in self._store.records.awaiting
            )

    async def close(self) -> None:
        self._stopping = True
        try:
            if self._offered is not None:
                await self.offer(())
        finally:
            await self._store.leave()

    async def _settle(self, in_kubelet: set[DeviceKey] | None) -> dict[DeviceKey, str]:
        store = self._store
        # Kubelet's answer is void if the device plugin has been back since it was given.
        remembered, undisturbed = store.records.uses.get(self._door, ()), store.is_current()
        records = await store.read()
        if self._door in records.awaiting:
            remembered = remembered or await store.read_copy()
        plugin_absent = self._door == "dra" and not store.is_running("device-plugin")
        held = self._held
        if held is not None:
            held = {key: Use(*key) for key in self._admitting} | held
        view = DoorView(
            door=self._door,
            offered=self._offered,
            held=held,
            remembered=remembered,
            alone=store.is_alone(),
            other_held=in_kubelet if plugin_absent and undisturbed else None,
            stopping=self._stopping,
            now=time.time(),
            boot=boot_id(),
            witness=self.witness,
            watched=self._has_settled_offers,
            numbers_at=Host(self._sysroot).numbers,
        )
        if held != {}:
            self.containers.refresh()
        settled, reasons = settle(records, view)
        await store.write(settled)
        self._has_settled_offers = view.offered is not None and view.alone
        self._awaits_absent_plugin = plugin_absent and bool(reasons)
        return reasons

    async def _ask_kubelet(self) -> set[DeviceKey] | None:
        """What pods hold through a device plugin that is not there to say so itself."""
        try:
            async with PodResourcesClient(
                self._kubelet.pod_resources_socket, deadline=2
            ) as kubelet:
                pods = (await kubelet.list_pods()).pod_resources
            # PodResources leaves out init containers, and pods that were deleted by force.
            allocations = await asyncio.to_thread(read_allocations, self._kubelet.device_checkpoint)
        except (grpc.RpcError, OSError, ValueError):
            return None
        listed = [
            (devices.resource_name, devices.device_ids)
            for pod in pods
            for container in pod.containers
            for devices in container.devices
        ]
        live, uids = self._live_pods(), {each.pod_uid for each in allocations}
        gone = self._departures.gone(() if live is None else uids.difference(live))
        lingering = [(each.resource, each.ids) for each in allocations if each.pod_uid not in gone]
        return {
            DeviceKey(name, device_id_of(id_)) for name, ids in [*listed, *lingering] for id_ in ids
        }
