"""Notices changes in folders, including folders that do not exist yet."""

import asyncio
import os
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self

import structlog

from bayplan.common.aio.latest import Latest

if TYPE_CHECKING or sys.platform == "linux":
    from asyncinotify import Event, Inotify, Mask, Watch

log = structlog.get_logger()


class FolderWatch:
    """Says that something may have changed; the caller looks for what.

    inotify gives the news at once. Where it cannot (sysfs, network file systems, a spent watch
    quota), waiters still wake every `backstop` seconds. `writes` adds files rewritten in place,
    which in /dev would mean every close of /dev/null.
    """

    def __init__(
        self, folders: Iterable[Path] = (), *, backstop: float, writes: bool = False
    ) -> None:
        self._folders = frozenset(folders)
        self._levels = _levels_of(self._folders)
        self.backstop = backstop
        self._writes = writes
        self._events = Latest(None)
        self._batches = 0
        self._is_complete = False
        self._inotify: Inotify | None = None
        # The names that matter in each watched folder; None stands for all of them.
        self._names: dict[Watch, set[str | None]] = {}

    def __enter__(self) -> Self:
        if sys.platform == "linux":
            try:
                self._inotify = Inotify(sync_timeout=0)
            except OSError as error:
                log.warning("no inotify; polling instead", error=str(error))
        self._arm()
        return self

    def __exit__(self, *_: object) -> None:
        if self._inotify:
            asyncio.get_running_loop().remove_reader(self._inotify.fd)
            self._inotify.close()
            self._inotify = None
            self._names = {}

    def follow(self, folders: Iterable[Path]) -> None:
        """Watch these folders instead. A new one counts as a change, since it went unwatched."""
        before, self._folders = self._folders, frozenset(folders)
        if self._folders != before:
            self._levels = _levels_of(self._folders)
            self._arm()
            self.news()  # The library keeps a removed watch until its last event has been read.
        if self._folders - before:
            self.wake()

    def wake(self) -> None:
        """Report a change that was learnt some other way."""
        self._events.touch()

    def news(self) -> int | None:
        """A number that differs from the last one given if a folder has changed before this call.

        None where inotify does not watch them all.
        """
        if not self._inotify:
            return None
        self._drain(self._inotify)
        return self._batches if self._is_complete else None

    async def changes(self) -> AsyncIterator[None]:
        """Yields at once, then after every change. A change during the loop's body is kept."""
        while True:
            seen = self._events.version
            yield
            if self._inotify:
                asyncio.get_running_loop().add_reader(self._inotify.fd, self._drain, self._inotify)
            if not await self._events.changed(seen, within=self.backstop):
                self._arm()  # A mount over a folder makes no event.

    def _drain(self, inotify: "Inotify") -> None:
        events = [event for event in inotify if self._matters(event)]
        if any(map(self._moves_a_folder, events)):
            self._arm()
        if events:
            # The rest of a burst can lie in the queue until somebody waits again.
            asyncio.get_running_loop().remove_reader(inotify.fd)
            self._batches += 1
            self.wake()

    def _moves_a_folder(self, event: "Event") -> bool:
        """False for a mere entry of a watched folder, after which every watch is still right."""
        names = self._names.get(event.watch) if event.watch else None
        return names is None or event.name is None or str(event.name) in names

    def _matters(self, event: "Event") -> bool:
        names = self._names.get(event.watch) if event.watch else None
        if names is None:
            return Mask.Q_OVERFLOW in event.mask
        return None in names or event.name is None or str(event.name) in names

    def _arm(self) -> None:
        if not self._inotify:
            return
        mask = Mask.CREATE | Mask.DELETE | Mask.MOVE | Mask.ATTRIB | Mask.MOVE_SELF | Mask.ONLYDIR
        if self._writes:
            mask |= Mask.CLOSE_WRITE
        names: defaultdict[Watch, set[str | None]] = defaultdict(set)
        self._is_complete = True
        for level, below in self._levels.items():
            try:
                names[self._inotify.add_watch(level, mask)] |= below
            except OSError:
                # The arrival of a folder that is missing is an event in the one above.
                self._is_complete &= not os.path.isdir(level)
        for unused in self._names.keys() - names.keys():
            with suppress(OSError):
                self._inotify.rm_watch(unused)
        self._names = dict(names)


def _levels_of(folders: Iterable[Path]) -> dict[Path, set[str | None]]:
    """The folders and those above them, each with the names that matter in it.

    They are in order from the top, so that a level made while they are being watched is either
    seen then or makes an event.
    """
    names: dict[Path, set[str | None]] = {}
    for folder in map(Path.absolute, folders):
        levels = [*reversed(folder.parents), folder]
        for level, below in zip(levels, [*levels[1:], None], strict=True):
            names.setdefault(level, set()).add(below.name if below else None)
    return names
