"""The writes to sysfs, each recorded first. They block, some for as long as a device is open."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from bayplan.hardware.host import Host
from bayplan.hardware.sources.interface import IFF_UP, Interface
from bayplan.hardware.sources.netlink import has_address
from bayplan.hardware.sources.pci_function import Function
from bayplan.hardware.sources.uplink import uplinks
from bayplan.hardware.this_boot import BootRecords

PCI_BUS = "/sys/bus/pci"


class Change(msgspec.Struct, frozen=True):
    """What was done to one function: either VFs were made, or it was bound."""

    vfs: int = 0
    raised: bool = False
    """Its interface was switched on, since its VFs have no link otherwise."""
    to_raise: bool = False
    """The VFs may be there, but that has yet to be done."""
    bound_to: str = ""
    override: str = ""
    """Its `driver_override` before."""
    had_driver: bool = False


class InTheWayError(Exception):
    """The change cannot be made now. The message says why."""


def records(host: Host) -> BootRecords[Change]:
    """By PCI address."""
    return BootRecords(host.state_dir, "pci-changes", Change)


def made_its_vfs(function: Function) -> bool:
    recorded = records(function.host).load().get(function.address, Change())
    return 0 < recorded.vfs == len(function.vfs)


@contextmanager
def locked(state_dir: Path, function: Function) -> Iterator[None]:
    """One writer for a card and its VFs. A write that hangs keeps the lock, so none piles up."""
    address = (function.parent or function).address
    (folder := state_dir / "pci-changes").mkdir(parents=True, exist_ok=True)
    with (folder / f"{address}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InTheWayError(f"an earlier change to {address} has not finished") from None
        yield


def make_vfs(function: Function, count: int) -> None:
    """In place of any that it has. Raises OSError."""
    host, saved = function.host, records(function.host)
    before = saved.load().get(function.address, Change())
    _remove_vfs(function)
    off = any(each.is_switched_off for each in _ports(function))
    saved.save(function.address, Change(vfs=count, raised=before.raised or off, to_raise=off))
    try:
        write(host, f"{function.folder}/sriov_numvfs", str(count))
    except OSError:
        saved.save(function.address, Change(raised=before.raised))
        raise
    if off:  # Not before, since some drivers make no VFs while their interface is on.
        switch_on(function)


def switch_on(function: Function) -> None:
    """The last part of `make_vfs`. Raises OSError."""
    saved = records(function.host)
    for port in _ports(function):
        if port.is_switched_off:
            _switch(port, on=True)
    if change := saved.load().get(function.address):
        saved.save(function.address, msgspec.structs.replace(change, to_raise=False))


def bind(function: Function, driver: str) -> None:
    """Raises OSError or InTheWayError, with the function back on its old driver."""
    saved = records(function.host)
    override = function.host.read(f"{function.folder}/driver_override").replace("(null)", "")
    before = Change(override=override, had_driver=bool(function.link("driver")))
    before = saved.load().get(function.address, before)
    saved.save(function.address, msgspec.structs.replace(before, bound_to=driver))
    try:
        _rebind(function, driver)
        if function.link("driver") != driver:
            raise InTheWayError(f"{driver} did not take it; the kernel's log says why")
    except (OSError, InTheWayError):
        with suppress(OSError):
            _rebind(function, before.override, probe=before.had_driver)
        saved.remove(function.address)
        raise


def undo(function: Function, change: Change) -> None:
    """Leaves alone what somebody has changed since. Raises OSError."""
    if change.bound_to and function.link("driver") in (change.bound_to, ""):
        _rebind(function, change.override, probe=change.had_driver)
    if made_its_vfs(function):
        _remove_vfs(function)
    for port in _ports(function) if change.raised and not function.has_vfs else ():
        if not use_by_the_host(port):
            _switch(port, on=False)
    records(function.host).remove(function.address)


def use_by_the_host(port: Interface) -> str:
    """Why the host needs this interface; empty if it does not."""
    if port.name in uplinks(port.host):
        return f"{port.name} carries the node's default route"
    if port.uppers:
        return f"{port.uppers[0]} is built on {port.name}"
    return f"{port.name} has an address on the host" if has_address(port.host, port.name) else ""


def write(host: Host, path: str, text: str) -> None:
    descriptor = os.open(host.path(path), os.O_WRONLY | os.O_TRUNC)
    try:
        os.write(descriptor, f"{text}\n".encode())
    finally:
        os.close(descriptor)


def _remove_vfs(function: Function) -> None:
    if vfs := function.vfs:
        write(function.host, f"{function.folder}/sriov_numvfs", "0")
    for each in vfs:
        records(function.host).remove(each.address)


def _rebind(function: Function, override: str, *, probe: bool = True) -> None:
    write(function.host, f"{function.folder}/driver_override", override)
    if driver := function.link("driver"):
        write(function.host, f"{PCI_BUS}/drivers/{driver}/unbind", function.address)
    if probe:
        write(function.host, f"{PCI_BUS}/drivers_probe", function.address)


def _ports(function: Function) -> list[Interface]:
    return [Interface(function.host, folder) for folder in function.interface_folders]


def _switch(port: Interface, *, on: bool) -> None:
    flags = int(port.read("flags"), 16)
    write(port.host, f"{port.folder}/flags", hex(flags | IFF_UP if on else flags & ~IFF_UP))
