"""Which claim holds which device: the driver's durable state, shared by overlapping instances.

The claims that are first saved together share one checkpoint file. So a Prepare costs one synced
write, however many claims it has and however many are already held.
"""

import asyncio
import os
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import structlog

from bayplan.common.aio.tasks import to_thread_whole
from bayplan.common.checkpoint import Checkpoint, DamagedCheckpointError
from bayplan.common.files import FileIdentity, file_lock, identify, sync_folder
from bayplan.dra_driver.state.records import Record, from_version_1

log = structlog.get_logger()


_File = tuple[FileIdentity | None, tuple[Record, ...]]


class ClaimStore:
    """Keeps the claims' records on disk. Read `records` at any time; save only inside `locked`.

    `on_change(uid, old, new)` is called for every difference, whichever instance made it.
    """

    def __init__(
        self, folder: Path, on_change: Callable[[str, Record | None, Record | None], None]
    ) -> None:
        self.folder = folder
        self.records: dict[str, Record] = {}
        self.incomplete = False
        """Some claim may hold a device without a record."""
        self._on_change = on_change
        self._lock_file = folder / "lock"
        self._set_aside = folder / "set-aside"
        self._turn = asyncio.Lock()
        self._stamp: bytes | None = None
        self._files: dict[str, _File] = {}
        self._file_of: dict[str, str] = {}

    @asynccontextmanager
    async def locked(self, *, verify: bool = False) -> AsyncIterator[bool]:
        """Excludes other tasks and instances, and catches up with what the instances wrote.

        Every writer leaves a new stamp in the lock file, so one read tells that nothing changed.
        `verify` looks at each file regardless, and so notices damage. Gives whether it looked.
        """
        async with self._turn:
            if not self._lock_file.exists():
                self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            async with file_lock(self._lock_file):
                stamp = self._lock_file.read_bytes()
                undisturbed = stamp == self._stamp
                if verify or not undisturbed:
                    self._stamp = None
                    self._apply(await to_thread_whole(lambda: self._read_changes(undisturbed)))
                    self._stamp = stamp
                yield verify or not undisturbed

    async def save(
        self,
        records: Iterable[Record] = (),
        *,
        remove: Collection[str] = (),
        first: Callable[[], None] | None = None,
        then: Callable[[], None] | None = None,
    ) -> None:
        """Returns once the change is on disk. `first` and `then` run around it, in its thread."""
        saved = {r.uid: r for r in records if self.records.get(r.uid) != r}
        fresh = f"{secrets.token_hex(8)}.json"
        files: defaultdict[str, dict[str, Record]] = defaultdict(dict)
        for name in {self._file_of[uid] for uid in {*saved, *remove} if uid in self._file_of}:
            files[name] = {r.uid: r for r in self._files[name][1] if r.uid not in remove}
        for uid, record in saved.items():
            files[self._file_of.get(uid, fresh)][uid] = record
        if not (files or first or then):
            return
        # If the write fails half-way, the next holder of the lock reads the folder again.
        self._stamp, stamp = None, secrets.token_hex(8).encode() if files else self._stamp

        def write() -> dict[str, _File]:
            if first:
                first()
            if files and stamp:
                # In place: the lock belongs to the inode.
                with self._lock_file.open("r+b", buffering=0) as lock:
                    lock.write(stamp)
            written = {name: self._write(name, tuple(rs.values())) for name, rs in files.items()}
            if then:
                then()
            return written

        self._apply(await to_thread_whole(write))
        self._stamp = stamp

    async def mark_complete(self) -> None:
        """Moves the damaged files away. Until then a restart sees them, and recovers again."""

        def tidy() -> None:
            self._set_aside.mkdir(exist_ok=True)
            for damaged in self.folder.glob("*.damaged-*"):
                damaged.rename(self._set_aside / damaged.name)
            sync_folder(self.folder)

        await to_thread_whole(tidy)
        self.incomplete = False

    def _write(self, name: str, records: tuple[Record, ...]) -> _File:
        checkpoint = self._checkpoint(name)
        if records:
            checkpoint.save(records)
        else:
            checkpoint.remove()
        return identify(checkpoint.path), records

    def _read_changes(self, undisturbed: bool) -> dict[str, _File]:
        """The files that differ from memory. If no instance wrote them, they are written back."""
        changed = {}
        for name in {*os.listdir(self.folder), *self._files}:
            if name.endswith(".tmp"):  # Its writer was killed.
                with suppress(OSError):
                    (self.folder / name).unlink()
            if not name.endswith(".json"):
                continue
            identity, known = identify(self.folder / name), self._files.get(name)
            if known and known[0] == identity:
                continue
            try:
                changed[name] = identity, self._checkpoint(name).load() or ()
            except DamagedCheckpointError as error:
                log.error("a checkpoint is damaged; its claims will be recovered", error=str(error))
                changed[name] = None, ()
                self.incomplete = True  # On a read-only disk it could not be set aside.
            if known and undisturbed:
                changed[name] = self._write(name, known[1])
        # A folder without set-aside/ is new: on a first start, or after it was lost.
        if not self._set_aside.is_dir() or any(self.folder.glob("*.damaged-*")):
            self.incomplete = True
        return changed

    def _apply(self, changed: Mapping[str, _File]) -> None:
        before = {r.uid for name in changed for r in self._files.pop(name, (None, ()))[1]}
        after: dict[str, tuple[str, Record]] = {}
        for name, (identity, records) in changed.items():
            if records:
                self._files[name] = identity, records
            after |= {record.uid: (name, record) for record in records}
        for uid in before - after.keys():
            del self._file_of[uid]
            self._on_change(uid, self.records.pop(uid), None)
        for uid, (name, record) in after.items():
            self._file_of[uid] = name
            if (old := self.records.get(uid)) != record:
                self.records[uid] = record
                self._on_change(uid, old, record)

    def _checkpoint(self, name: str) -> Checkpoint[tuple[Record, ...]]:
        return Checkpoint(
            self.folder / name,
            tuple[Record, ...],
            kind="dra-claims",
            version=2,
            migrations={1: from_version_1},
        )
