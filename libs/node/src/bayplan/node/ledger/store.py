"""The ledger's files: the records, their lock, and for each door a marker and a copy of its own.

A door's marker exists from its first start until it stops with nothing recorded, and each running
instance holds a shared lock on it. Markers are only tested under the ledger's lock.
"""

import asyncio
import fcntl
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import get_args

from bayplan.common.aio.tasks import to_thread_whole
from bayplan.common.checkpoint import Checkpoint
from bayplan.common.files import FileIdentity, file_lock, identify
from bayplan.hardware.device import Door
from bayplan.node.ledger.records import Records, Use

LOCK_SECONDS = 5.0


class Store:
    """Reads and writes the ledger's files for one door, and tells which doors are running."""

    def __init__(self, folder: Path, door: Door) -> None:
        self.folder = folder
        self.records = Records()
        """As this process last read or wrote it."""
        self._door = door
        self._file = Checkpoint(folder / "ledger.json", Records, kind="door-ledger")
        self._copy = Checkpoint(folder / f"{door}.json", tuple[Use, ...], kind="door-records")
        self._is_copied = False
        self._seen: FileIdentity | None = None
        self._marker: int | None = None

    def is_current(self) -> bool:
        return identify(self._file.path) == self._seen

    @asynccontextmanager
    async def locked(self) -> AsyncIterator[None]:
        """Raises TimeoutError if another process is stuck while holding the lock."""
        self.folder.mkdir(parents=True, exist_ok=True)
        async with asyncio.timeout(LOCK_SECONDS) as patience, file_lock(self.folder / "lock"):
            patience.reschedule(None)
            yield

    async def read(self) -> Records:
        """Also marks this door as running."""
        records = self.records if self._seen and self.is_current() else await self._load()
        if self._marker is not None and not os.fstat(self._marker).st_nlink:
            self._drop_marker()
        if self._marker is None:
            self._marker = os.open(self._path(self._door), os.O_RDONLY | os.O_CREAT, 0o600)
            fcntl.flock(self._marker, fcntl.LOCK_SH)
        return Records(
            records.uses, tuple(door for door in records.awaiting if self._path(door).exists())
        )

    async def read_copy(self) -> tuple[Use, ...]:
        """If the ledger is lost, only this tells the hardware of what is held but not offered."""
        lost = "the copy of a door's records is damaged"
        return await asyncio.to_thread(self._copy.load_if_sound, lost) or ()

    async def write(self, records: Records) -> None:
        ours = records.uses.get(self._door, ())
        if ours != self.records.uses.get(self._door, ()) or (ours and not self._is_copied):
            await to_thread_whole(lambda: self._copy.save(ours))
            self._is_copied = True
        if records != self.records or not self._seen:
            await to_thread_whole(lambda: self._file.save(records))
            self.records, self._seen = records, identify(self._file.path)

    def is_running(self, door: Door) -> bool:
        try:
            with self._path(door).open() as marker:
                fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def is_alone(self) -> bool:
        if self._marker is None:
            return False
        fcntl.flock(self._marker, fcntl.LOCK_UN)
        try:
            return not self.is_running(self._door)
        finally:
            fcntl.flock(self._marker, fcntl.LOCK_SH)

    async def leave(self) -> None:
        try:
            with suppress(OSError):
                async with self.locked():
                    recorded = (
                        self._door in self.records.uses or self._door in self.records.awaiting
                    )
                    if self.is_current() and not recorded and self.is_alone():
                        self._path(self._door).unlink()
        finally:
            self._drop_marker()

    async def _load(self) -> Records:
        lost = "the door ledger is being rebuilt"
        records = await asyncio.to_thread(self._file.load_if_sound, lost)
        if records is not None:
            self.records, self._seen = records, identify(self._file.path)
            return records
        # `self.records` stays: it is what this door remembers.
        self._seen = None
        known = [door for door in get_args(Door) if self._path(door).exists()]
        return Records(awaiting=tuple({*known, self._door} if self.records.uses else known))

    def _path(self, door: Door) -> Path:
        return self.folder / f"{door}.running"

    def _drop_marker(self) -> None:
        if self._marker is not None:
            os.close(self._marker)
            self._marker = None
