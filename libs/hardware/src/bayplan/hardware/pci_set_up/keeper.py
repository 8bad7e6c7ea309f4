"""Brings a resource's functions to what its keys ask for, and undoes that for `--cleanup`."""

import asyncio
import errno
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import structlog

from bayplan.common.aio.threads import in_own_thread
from bayplan.hardware.host import Host
from bayplan.hardware.pci_set_up import changes, obstacles
from bayplan.hardware.pci_set_up.changes import InTheWayError
from bayplan.hardware.pci_set_up.obstacles import InUse
from bayplan.hardware.source import Surroundings
from bayplan.hardware.sources.pci_function import Function

if TYPE_CHECKING:
    from bayplan.hardware.sources.pci import Pci

log = structlog.get_logger()
LOOK_SECONDS = 5.0
RETRY_SECONDS = 60.0
"""After a write that failed, since trying it again may disturb the card."""
BLOCKED_SECONDS = 20.0
"""A change that takes longer is reported. It cannot be ended."""


@dataclass(frozen=True)
class _Wish:
    """One change to one function."""

    function: Function
    what: str
    obstacle: Callable[[InUse], str]
    make: Callable[[], None]


async def keep_set_up(source: "Pci", around: Surroundings) -> AsyncIterator[tuple[str, ...]]:
    """Yields what is in the way, whenever that changes."""
    said: tuple[str, ...] | None = None
    made: set[str] = set()
    memory: dict[str, Any] = {}
    while True:
        host = Host(around.sysroot, memory=memory, state_dir=around.state_dir)
        problems, pause, just_made, made = [], LOOK_SECONDS, made, set()
        for wish in await in_own_thread(partial(_wishes, source, host)):
            if (in_use := around.in_use()) is None:
                pause = LOOK_SECONDS / 10
                break
            if wish.what in just_made:
                problems.append(f"cannot {wish.what}: the kernel took the write, to no effect")
                pause = RETRY_SECONDS
                continue
            trying = in_own_thread(partial(_try, wish, in_use))
            if not (await asyncio.wait([trying], timeout=BLOCKED_SECONDS))[0]:
                yield (said := (f"cannot {wish.what}: {_BLOCKED}",))
                await asyncio.wait([trying])
            obstacle, failure = trying.result()
            if obstacle or failure:
                problems.append(f"cannot {wish.what}: {obstacle or failure}")
                pause = RETRY_SECONDS if failure else pause
            else:
                log.info("a PCI function was set up", change=wish.what)
                made.add(wish.what)
                if pause != RETRY_SECONDS:
                    pause = LOOK_SECONDS / 10  # New VFs may await a driver.
        if (news := _brief(problems)) != said:
            yield (said := news)
        await asyncio.sleep(pause)


async def undo_all(sysroot: Path, state_dir: Path, in_use: InUse) -> list[str]:
    """Gives what could not be undone, with the reasons. Those changes stay recorded."""
    host, problems = Host(sysroot, state_dir=state_dir), []
    recorded = await in_own_thread(changes.records(host).load)
    # VFs go first, and take the records of their own drivers with them.
    for address, change in sorted(recorded.items(), key=lambda each: not each[1].vfs):
        function = Function(Host(sysroot, state_dir=state_dir), address)
        obstacle = partial(_against_undoing, function, change)
        wish = _Wish(function, address, obstacle, partial(_undo, function, change))
        trying = in_own_thread(partial(_try, wish, in_use))
        done, _ = await asyncio.wait([trying], timeout=BLOCKED_SECONDS)
        if reason := "".join(trying.result()) if done else _BLOCKED:
            problems.append(f"cannot undo the change to {address}: {reason}")
    return problems


_BLOCKED = "the kernel has not finished; some program may have the device open"


def _against_undoing(function: Function, change: changes.Change, in_use: InUse) -> str:
    if change.bound_to:
        return obstacles.against_unbinding(function, in_use)
    return (
        obstacles.against_removing_vfs(function, in_use) if changes.made_its_vfs(function) else ""
    )


def _undo(function: Function, change: changes.Change) -> None:
    if function.host.stat(function.folder):
        changes.undo(function, change)
    else:
        changes.records(function.host).remove(function.address)


def _wishes(source: "Pci", host: Host) -> list[_Wish]:
    kinds = (_vfs_wanted, _left_switched_off, _drivers_wanted)
    return [wish for kind in kinds for wish in kind(source, host)]


def _vfs_wanted(source: "Pci", host: Host) -> Iterator[_Wish]:
    for function in source.with_other_count(host):
        yield _Wish(
            function,
            f"make {source.vfs} VFs on {_called(function)}",
            partial(obstacles.against_making_vfs, function, source.vfs),
            partial(changes.make_vfs, function, source.vfs),
        )


def _left_switched_off(source: "Pci", host: Host) -> Iterator[_Wish]:
    """The physical functions that an earlier process made VFs on, and died before it raised."""
    for address, change in changes.records(host).load().items():
        function = Function(host, address)
        unfinished = change.to_raise and changes.made_its_vfs(function)
        if unfinished and any(parts[0].parent == function for parts in source.cards(host)):
            switch_on = partial(changes.switch_on, function)
            yield _Wish(function, f"switch {_called(function)} on", lambda _: "", switch_on)


def _drivers_wanted(source: "Pci", host: Host) -> Iterator[_Wish]:
    if not source.bind:
        return
    unsettled = source.with_other_count(host)
    chosen = [part for parts in source.cards(host) for part in parts]
    addresses = {each.address for each in chosen}
    for function in chosen:
        if function.link("driver") != source.bind and function.parent not in unsettled:
            yield _Wish(
                function,
                f"bind {_called(function)} to {source.bind}",
                partial(obstacles.against_binding, function, source.bind, addresses),
                partial(changes.bind, function, source.bind),
            )


def _try(wish: _Wish, in_use: InUse) -> tuple[str, str]:
    """What is in the way, and why a write failed. Both are empty if the change was made."""
    if not (state_dir := wish.function.host.state_dir):
        return "there is no state folder to record it in", ""
    began = False
    try:
        with changes.locked(state_dir, wish.function):
            if obstacle := wish.obstacle(in_use):
                return obstacle, ""
            began = True
            wish.make()
    except InTheWayError as error:
        return ("", str(error)) if began else (str(error), "")
    except OSError as error:
        if error.errno == errno.EROFS and "/sys/" in str(error.filename):
            return "", "/sys is read-only here; install the `network` component"
        return "", str(error)
    return "", ""


def _called(function: Function) -> str:
    return (
        f"{function.interfaces[0]} ({function.address})"
        if function.interfaces
        else function.address
    )


def _brief(problems: list[str]) -> tuple[str, ...]:
    return (*problems[:3], *([f"{len(problems) - 3} more changes wait"] if problems[3:] else ()))
