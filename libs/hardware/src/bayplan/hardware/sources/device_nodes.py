"""The files in /dev: which there are, and whether a container could be given them.

A capture of a machine cannot hold device nodes, so there an empty file stands for one, and parts
of /dev may be left out. A machine's own /dev is told apart by its /dev/null.
"""

import os
import posixpath
import re
import stat
from collections.abc import Collection, Iterator

from bayplan.hardware.host import Host


def natural(name: str) -> str:
    """A sort key for names that the kernel numbers: video2 comes before video10."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name)


def nodes_at(host: Host, path: str) -> list[str]:
    """The path itself or, if it is a folder, the device nodes in it."""
    status = host.stat(path)
    if not status or not stat.S_ISDIR(status.st_mode):
        return [path]
    return [each for each in files_below(host, path) if not _is_no_device(host, each)]


def files_below(host: Host, folder: str, *, depth: int = 6) -> Iterator[str]:
    """Every file that is not a symlink, in order. No link is followed: sysfs has loops."""
    try:
        with os.scandir(host.path(folder)) as listing:
            entries = sorted(listing, key=lambda entry: natural(entry.name))
    except OSError:
        return
    host.folders.add(host.resolve(folder))
    for entry in entries:
        path = posixpath.join(folder, entry.name)
        if entry.is_symlink():
            continue
        if not entry.is_dir():
            yield path
        elif depth:
            yield from files_below(host, path, depth=depth - 1)


def why_unusable(host: Host, paths: Collection[str]) -> str:
    """Why no container could start with these device nodes; empty if one could."""
    for path in paths:
        if _is_no_device(host, path):
            return f"{path} is not a device node; remove it, and plug the device in again"
        if is_missing(host, path):
            return f"{path} does not exist"
    return ""


def is_missing(host: Host, path: str) -> bool:
    """False where this process cannot tell, since it is not shown that part of the host."""
    if host.stat(path):
        return False
    if path.startswith("/dev/") and host.has_real_dev:
        return True
    # A folder that holds only folders may just be the way to one of this pod's mounts.
    folder = posixpath.dirname(path)
    beside = (host.stat(f"{folder}/{name}") for name in host.names(folder))
    return any(status and not stat.S_ISDIR(status.st_mode) for status in beside)


def _is_no_device(host: Host, path: str) -> bool:
    """`echo AT > /dev/ttyUSB0` leaves a regular file if the stick is not plugged in."""
    status = host.stat(path)
    if not status or not stat.S_ISREG(status.st_mode):
        return bool(status and stat.S_ISSOCK(status.st_mode))
    return host.has_real_dev or status.st_size > len("\n")
