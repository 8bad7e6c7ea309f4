"""Keeps systemd from undoing what the ORM writes to cgroups.

Under the systemd cgroup driver each pod is a slice and each container a scope. At every
`systemctl daemon-reload`, systemd writes a unit's cpuset and quota again, with the values that the
runtime gave it at creation. Telling it new ones through D-Bus would apply all of the unit's
settings at once, and so take away a device that a hook added. So the values go into drop-in files,
which systemd reads only at the next reload. They hold while the ORM is stopped.
"""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path

from bayplan.common.cpulist import format_cpulist
from bayplan.common.files import write_atomically
from bayplan.orm.state.records import Confinement

# systemd keeps what the runtime sets in drop-ins named 50-*, and later names win. A cpuset or a
# lifted quota must outlast a resize. A quota that is put back must not, so it replaces systemd's.
_OWN = "90-bayplan.conf"
_QUOTA = "50-CPUQuota.conf"
_SECTIONS = {"scope": "[Scope]", "slice": "[Slice]"}
LOOK_FOR_SLICE_SECONDS = 30.0


class DropIns:
    """The ORM's drop-ins for transient units. Everything here blocks."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._written: dict[str, Confinement | None] = {
            each.parent.name.removesuffix(".d"): None for each in folder.glob(f"*.d/{_OWN}")
        }

    def record(self, cgroup_path: str, confinement: Confinement) -> None:
        """Does nothing for a cgroup that is not a unit of systemd's. Raises OSError."""
        unit = cgroup_path.rpartition("/")[2]
        section = _SECTIONS.get(unit.rpartition(".")[2])
        if not section or self._written.get(unit) == confinement or not self._is_loaded(unit):
            return
        folder = self._folder / f"{unit}.d"
        folder.mkdir(exist_ok=True)
        for name, settings in _drop_ins(confinement).items():
            text = "\n".join([section, *settings, ""])
            write_atomically(folder / name, text.encode(), mode=0o644, durable=False)
        self._written[unit] = confinement

    def remove_ended(self) -> None:
        """When a unit ends, systemd removes only the drop-ins that a reload has shown it."""
        for unit in [unit for unit in self._written if not self._is_loaded(unit)]:
            del self._written[unit]
            folder = self._folder / f"{unit}.d"
            with suppress(OSError):
                for name in (_OWN, _QUOTA):
                    (folder / name).unlink(missing_ok=True)
                folder.rmdir()

    def _is_loaded(self, unit: str) -> bool:
        return os.path.exists(f"{self._folder}/{unit}")


def _drop_ins(confinement: Confinement) -> dict[str, list[str]]:
    files = {_OWN: ["CPUQuota="] if confinement.exclusive else []}
    for key, ids in (("AllowedCPUs", confinement.cpus), ("AllowedMemoryNodes", confinement.mems)):
        if ids:
            # A list adds to the one before it, unless an empty one comes between.
            files[_OWN] += [f"{key}=", f"{key}={format_cpulist(ids)}"]
    if confinement.quota_millis:
        files[_QUOTA] = [f"CPUQuota={confinement.quota_millis // 10}%"]
    return files


async def reloads(weight_file: Path) -> AsyncIterator[None]:
    """Yields as systemd begins to write pods' cgroups again.

    It writes a slice before the units in it, so the first sign is a write to the top one's weight.
    """
    from asyncinotify import Inotify, Mask

    while True:
        with suppress(OSError), Inotify() as inotify:
            inotify.add_watch(weight_file, Mask.MODIFY)
            async for _ in inotify:
                yield
        await asyncio.sleep(LOOK_FOR_SLICE_SECONDS)
