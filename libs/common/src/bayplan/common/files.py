"""Files that another process may be reading or writing at the same moment."""

import asyncio
import fcntl
import os
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple


class FileIdentity(NamedTuple):
    """Tells a file from its replacement. Inode numbers are reused, so the time is part of it."""

    device: int
    inode: int
    modified_ns: int
    size: int


def identify(path: Path) -> FileIdentity | None:
    """None where there is no such file."""
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return FileIdentity(status.st_dev, status.st_ino, status.st_mtime_ns, status.st_size)


def scratch_name(beside: Path) -> Path:
    """A short, unused name in the same folder, which kubelet and CDI both ignore."""
    return beside.with_name(f".{secrets.token_hex(4)}.tmp")


def write_atomically(path: Path, data: bytes, *, mode: int = 0o600, durable: bool = True) -> None:
    """Readers see the old content or the new. With `durable`, so does the next boot. Blocks."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = scratch_name(path)
    descriptor = os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(descriptor, "wb") as file:
            os.fchmod(descriptor, mode)
            file.write(data)
            file.flush()
            if durable:
                os.fsync(descriptor)
        os.replace(scratch, path)
    except BaseException:
        scratch.unlink(missing_ok=True)
        raise
    if durable:
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Make a rename or a removal in this folder survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@asynccontextmanager
async def file_lock(path: Path) -> AsyncIterator[None]:
    """Exclude other processes and other tasks. The kernel releases it when its holder dies."""
    # Read-only is enough to lock, and still opens on a file system that has turned read-only.
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
    try:
        # A blocking flock in a thread could not be cancelled.
        pause = 0.001
        while not _try_lock(descriptor):
            await asyncio.sleep(pause)
            pause = min(pause * 2, 0.05)
        yield
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_served(path: Path) -> bool:
    """False only where it is certain that nobody listens. Never waits."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except (ConnectionRefusedError, FileNotFoundError):
            return False
        except OSError:
            pass
    return True
