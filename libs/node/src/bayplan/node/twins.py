"""Keeps a held device with its holder when its symlink moves to another device.

Two sticks without a serial number have the same link in /dev/serial/by-id, and udev points it at
the one that came last. That looks like a replug, but the first stick's node is still there.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace

import msgspec
import structlog

from bayplan.common.aio.latest import Latest
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.settings import ServiceSettings
from bayplan.hardware.catalog import Catalog, Entry
from bayplan.hardware.device import Device
from bayplan.hardware.host import Host
from bayplan.hardware.sources.sysfs import plug_proof
from bayplan.hardware.this_boot import BootRecords
from bayplan.node.ledger.records import DeviceKey

log = structlog.get_logger()
POLL_SECONDS = 1.0
TWIN = (
    "its link now leads to a second device, and its holder keeps the first; "
    "to offer both, use the usb source or /dev/serial/by-path"
)


class _Plug(msgspec.Struct, frozen=True):
    """A device as it was before any of its links moved."""

    origin: str
    links: dict[str, str]
    """The node that each of its symlinks led to."""
    marks: dict[str, str]
    """For each of those nodes, a value that differs once it has been plugged in again."""
    hardware: frozenset[str]
    numbers: frozenset[str]
    proofs: frozenset[str]
    twin: dict[str, str] = {}
    """The `marks` of the device that took the links."""


@asynccontextmanager
async def without_twins(
    catalog: Latest[Catalog],
    may_be_held: Callable[[DeviceKey], bool],
    settings: ServiceSettings,
    service: str,
) -> AsyncIterator[Latest[Catalog]]:
    """The catalog, in which no twin stands in for a device that is held."""
    plugs = await asyncio.to_thread(_Plugs, may_be_held, settings, service)
    seen = catalog.version
    steady = Latest(await asyncio.to_thread(plugs.apply, catalog.value))

    async def follow() -> None:
        nonlocal seen
        while True:
            # The catalog follows the twin, so it has no news of the first device or its holder.
            await catalog.changed(seen, within=POLL_SECONDS if plugs.is_unsettled else None)
            seen = catalog.version
            steady.set(await asyncio.to_thread(plugs.apply, catalog.value))

    async with Supervisor() as tasks:
        tasks.start("twins", follow)
        yield steady


class _Plugs:
    """Remembers where the held devices' links led. Making one blocks, and so does `apply`."""

    def __init__(
        self, may_be_held: Callable[[DeviceKey], bool], settings: ServiceSettings, service: str
    ) -> None:
        self._may_be_held = may_be_held
        self._sysroot = settings.sysroot
        self._service = service
        folder = settings.run_dir / service  # It lasts as long as device nodes do.
        self._records = BootRecords(folder, "plugs", dict[str, dict[str, _Plug]])
        self._plugs = self._records.load().get(service, {})
        """By resource and id."""
        self._saved = self._plugs

    @property
    def is_unsettled(self) -> bool:
        has_twins = any(plug.twin for plugs in self._plugs.values() for plug in plugs.values())
        return has_twins or self._plugs != self._saved

    def apply(self, catalog: Catalog) -> Catalog:
        before, host = self._plugs, Host(self._sysroot)
        # A held device's link may be missing for a moment, and then come back as the twin's.
        plugs = {
            name: {id_: p for id_, p in each.items() if self._may_be_held(DeviceKey(name, id_))}
            for name, each in before.items()
        }
        entries = {
            name: _entry(entry, plugs.setdefault(name, {}), host)
            for name, entry in catalog.entries.items()
        }
        self._plugs = {name: each for name, each in plugs.items() if each}
        try:
            if self._plugs != self._saved:
                self._records.save(self._service, self._plugs)
                self._saved = self._plugs
        except OSError as error:
            if self._plugs != before:
                log.warning("cannot record where devices' links lead", error=str(error))
        return replace(catalog, entries=entries)


def _entry(entry: Entry, plugs: dict[str, _Plug], host: Host) -> Entry:
    """`plugs` comes with those of the held devices, and gains the rest."""
    origin, devices = entry.resource.source_digest, []
    for device in entry.devices or ():
        if not device.nodes:
            devices.append(device)
            continue
        now, before = _plug_of(device, origin, host), plugs.get(device.id)
        if before and before.origin == origin and _have_moved(before, device):
            if all(mark and _mark(node, host) == mark for node, mark in before.marks.items()):
                plugs[device.id] = msgspec.structs.replace(before, twin=now.marks or before.twin)
                devices.append(_as_before(device, before))
                continue
            if now.marks and now.marks == before.twin:
                continue  # The holder's device was unplugged, and only the twin is left.
        if now.links:
            plugs[device.id] = now
        devices.append(device)
    is_same = tuple(devices) == (entry.devices or ())
    return entry if is_same else replace(entry, devices=tuple(devices))


def _plug_of(device: Device, origin: str, host: Host) -> _Plug:
    """It leaves out a link that has changed since the scan."""
    paths = (node.host_path for node in device.nodes if node.host_path not in device.hardware)
    links = {path: node for path in paths if (node := host.resolve(path)) in device.hardware}
    marks = {node: _mark(node, host) for node in links.values()}
    return _Plug(origin, links, marks, device.hardware, device.numbers, device.proofs)


def _have_moved(before: _Plug, device: Device) -> bool:
    paths = {node.host_path for node in device.nodes}
    return before.links.keys() <= paths and not device.hardware.issuperset(before.links.values())


def _mark(node: str, host: Host) -> str:
    if (raw := plug_proof(host, node)).startswith("/dev/"):
        return raw
    status = host.stat(node)
    return f"{status.st_ino}@{status.st_ctime_ns}" if status else ""


def _as_before(device: Device, plug: _Plug) -> Device:
    return replace(
        device,
        nodes=tuple(
            replace(node, host_path=plug.links.get(node.host_path, node.host_path))
            for node in device.nodes
        ),
        hardware=plug.hardware,
        numbers=plug.numbers,
        proofs=plug.proofs,
        fault=TWIN,
        still_works=True,
    )
