"""The machine as one scan sees it. Every path is the host's; the sysroot is added here."""

import fnmatch
import os
import posixpath
import re
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from bayplan.hardware.device import Device

MAX_LINKS = 40
MAX_PATH_LENGTH = 1024
MAX_PROC_BYTES = 4 << 20
_WILDCARD = re.compile(r"[*?\[]")


def device_number(status: os.stat_result | None) -> str:
    """A device node's kind, major and minor: c188:0. Empty for anything else."""
    if not status or not (stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode)):
        return ""
    kind = "c" if stat.S_ISCHR(status.st_mode) else "b"
    return f"{kind}{os.major(status.st_rdev)}:{os.minor(status.st_rdev)}"


@dataclass(eq=False)
class Host:
    """Reads the host's /dev, /sys and /proc for one scan.

    It remembers the folders that were searched, so that a change in one brings another scan.
    """

    sysroot: Path = Path("/")
    _: KW_ONLY
    resource: str = ""
    """The name of the resource that is being scanned."""
    news: object = None
    """What the source's own `watch` yielded last."""
    earlier: Sequence[Device] = ()
    """What the last scan found, if this process has made one."""
    memory: dict[str, Any] = field(default_factory=dict)
    """Whatever the source wants to keep from one scan to the next."""
    state_dir: Path | None = None
    """The service's state folder. A command that only tries a file has none."""

    def __post_init__(self) -> None:
        self.cache: dict[str, Any] = {}
        """Whatever is worth working out only once in this scan."""
        self.problems: list[str] = []
        """What the operator must fix, although the scan has found its devices."""
        self.notes: list[str] = []
        self.folders: set[str] = set()
        self.reads_files = False
        self._root = str(self.sysroot).rstrip("/")
        self._real_paths: dict[str, str] = {"": "/", "/": "/"}
        self._proc_texts: dict[str, str] = {}

    def note(self, reason: str) -> None:
        """Say why something did not match. `bayplan devices` shows it."""
        self.notes.append(reason)

    def path(self, path: str) -> Path:
        """Where this process finds a path of the host."""
        self.reads_files |= not path.startswith("/sys/")
        return Path(self._root + self.resolve(path))

    def resolve(self, path: str, *, links: int = MAX_LINKS) -> str:
        """Without symlinks. An absolute link stays inside the sysroot."""
        if path not in self._real_paths:
            parent, _, name = path.rpartition("/")
            folder = self.resolve(parent, links=links)
            real = posixpath.normpath(posixpath.join(folder, name))
            with suppress(OSError):
                target = posixpath.join(folder, os.readlink(self._root + real))
                if not real.startswith("/sys/"):
                    self.folders.add(folder)  # Watch it, in case the link is replaced.
                real = self.resolve(target, links=links - 1) if links else real
            self._real_paths[path] = real
        return self._real_paths[path]

    def stat(self, path: str) -> os.stat_result | None:
        """None where there is no such file, or only a dangling link."""
        real = self.resolve(path)
        self.folders.add(real.rpartition("/")[0] or "/")
        try:
            return os.stat(self._root + real)
        except OSError:
            return None

    def numbers(self, paths: Iterable[str]) -> frozenset[str]:
        """Such as c188:0, for each path that exists. Any other kind of file goes by its path."""
        found = ((path, self.stat(path)) for path in paths if path.startswith("/"))
        return frozenset(device_number(status) or path for path, status in found if status)

    def read(self, path: str) -> str:
        """A small file's text, stripped; empty if it cannot be read, as is common in sysfs."""
        try:
            with open(self.path(path), encoding="utf-8", errors="replace") as file:
                return file.read(4096).strip()
        except OSError:
            return ""

    def link_name(self, path: str) -> str:
        """The last part of a symlink's target; empty if it is not a symlink."""
        parent, name = posixpath.split(path)
        try:
            return posixpath.basename(os.readlink(f"{self._root}{self.resolve(parent)}/{name}"))
        except OSError:
            return ""

    def names(self, folder: str) -> list[str]:
        """Sorted; empty for a folder that is not there."""
        real = self.resolve(folder)
        self.folders.add(real)
        try:
            return sorted(os.listdir(self._root + real))
        except (FileNotFoundError, NotADirectoryError):
            return []

    @cached_property
    def has_real_dev(self) -> bool:
        """False for a capture of a machine, which holds no device nodes."""
        with suppress(OSError):
            return stat.S_ISCHR(os.stat(f"{self._root}/dev/null").st_mode)
        return False

    @cached_property
    def numa_nodes(self) -> list[int]:
        """A kernel without NUMA has node 0. Empty for a capture that does not say."""
        system = f"{self._root}/sys/devices/system"
        with suppress(OSError):
            names = os.listdir(f"{system}/node")
            return sorted(int(name[4:]) for name in names if re.fullmatch("node[0-9]+", name))
        return [0] if os.path.exists(f"{system}/cpu") else []

    @cached_property
    def shares_network(self) -> bool:
        """Whether this process is in the host's network namespace.

        The kernel has one sysfs for each such namespace, so the two /sys are then the same.
        """
        with suppress(OSError):
            return os.path.samefile(f"{self._root}/sys", "/sys")
        return False

    def proc_text(self, path: str) -> str:
        """A file of /proc, read once in a scan; empty if it cannot be read."""
        if path not in self._proc_texts:
            self._proc_texts[path] = ""
            with suppress(OSError), open(self._proc_root + path, errors="replace") as file:
                self._proc_texts[path] = file.read(MAX_PROC_BYTES)
        return self._proc_texts[path]

    def proc_names(self, folder: str) -> list[str]:
        with suppress(OSError):
            return sorted(os.listdir(self._proc_root + folder))
        return []

    @cached_property
    def _proc_root(self) -> str:
        """Where /proc is read: under the sysroot, or this process's own.

        A pod on the host's network needs no mount of the host's /proc, since its own shows the same
        drivers and routes. A capture must never be mixed with this machine's /proc.
        """
        own = self.shares_network and not os.path.exists(f"{self._root}/proc/1")
        return "" if own else self._root

    def glob(self, pattern: str) -> list[str]:
        """The paths that exist, sorted. *, ? and [] match within one part of a path."""
        found = [""]
        for part in filter(None, pattern.split("/")):
            if _WILDCARD.search(part):
                part = part.replace("[^", "[!")
                found = [
                    f"{up}/{name}" for up in found for name in fnmatch.filter(self.names(up), part)
                ]
            else:
                found = [f"{up}/{part}" for up in found]
        return sorted(path for path in found if path and self.stat(path))
