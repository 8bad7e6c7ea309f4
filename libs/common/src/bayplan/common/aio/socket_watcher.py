"""Notices a unix socket that appears, vanishes or is replaced."""

from collections import Counter
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, Self

from bayplan.common.aio.folder_watch import FolderWatch
from bayplan.common.files import FileIdentity, identify


class SocketWatcher:
    """Any number of tasks may watch any number of paths; they share one inotify instance.

    Use it as a context manager. `stat_interval` is the backstop for a change that makes no event.
    """

    def __init__(self, *, stat_interval: float = 5.0) -> None:
        self._folders = FolderWatch(backstop=stat_interval)
        self._waiters: Counter[Path] = Counter()

    def __enter__(self) -> Self:
        self._folders.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._folders.__exit__()

    def watch_socket(self, path: Path) -> Coroutine[Any, Any, None]:
        """Finishes when the socket that is there at this call is gone; at once if none is."""
        known = identify(path)

        async def gone() -> None:
            if known:
                await self.changed(path, known)

        return gone()

    async def present(self, path: Path) -> FileIdentity:
        while not (found := identify(path)):
            await self.changed(path, None)
        return found

    async def changed(self, path: Path, known: FileIdentity | None) -> None:
        """Wait until `identify(path)` is something other than `known`."""
        self._waiters[path.parent] += 1
        try:
            self._folders.follow(self._waiters)
            async for _ in self._folders.changes():
                if identify(path) != known:
                    return
        finally:
            self._waiters -= Counter([path.parent])
            self._folders.follow(self._waiters)
