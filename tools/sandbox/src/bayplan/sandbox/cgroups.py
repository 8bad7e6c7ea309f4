"""The sandbox's own cgroups: made under the caller's, and removed with all that is in them."""

import json
import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bayplan.common.files import write_atomically
from bayplan.sandbox.errors import SandboxError
from bayplan.sandbox.options import PATIENCE

ROOT = Path("/sys/fs/cgroup")
V2_CONTROLLERS = {"cpu", "cpuset", "memory", "pids"}
V2_LEAF = "init.scope"
"""On v2 a cgroup with controllers for its children may hold no process, so daemons go here.

The name is systemd's, which then takes the parent for the root of its tree.
"""


@dataclass(frozen=True)
class Hierarchy:
    """One mounted cgroup hierarchy."""

    mount_point: Path
    file_system: str
    options: str
    own: Path
    """This process's cgroup."""


def hierarchies() -> list[Hierarchy]:
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    memberships = {names: path for _, names, path in (line.split(":", 2) for line in lines)}
    found = {}
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        mount, _, source = line.partition(" - ")
        root, point = mount.split()[3], Path(mount.split()[4])
        file_system, *_, options = source.split()
        if file_system not in ("cgroup", "cgroup2") or ROOT not in (point, point.parent):
            continue
        for names, path in memberships.items():
            if set(names.split(",")) <= set(options.split(",")) or (
                not names and file_system == "cgroup2"
            ):
                own = point / os.path.relpath(path, root)
                found[point] = Hierarchy(point, file_system, names, own)
    return list(found.values())


def create(name: str, record: Path) -> None:
    """The record is written first, so that `remove` can finish what a crash left half made."""
    found = hierarchies()
    unified = next((each for each in found if each.mount_point == ROOT), None)
    parents = [_parent_with_controllers(unified.own)] if unified else [each.own for each in found]
    lacking = sorted(V2_CONTROLLERS - _enabled(parents[0])) if unified else []
    groups = [parent / name for parent in parents]
    plan = {"groups": [str(group) for group in groups], "enabled_at_root": lacking}
    write_atomically(record, json.dumps(plan).encode())
    try:
        _switch(parents[0], "+", lacking)
        for group in groups:
            group.mkdir(exist_ok=True)
            if unified:
                (group / V2_LEAF).mkdir(exist_ok=True)
            elif (group / "cpuset.cpus").exists():
                for file in ("cpuset.cpus", "cpuset.mems"):
                    (group / file).write_text((group.parent / file).read_text())
    except (OSError, IndexError) as error:
        raise SandboxError(
            f"cannot make a cgroup with {', '.join(sorted(V2_CONTROLLERS))}: {error}. "
            "The sandbox needs a machine or a VM, or a container that is given its cgroups"
        ) from None


def _parent_with_controllers(own: Path) -> Path:
    """On v2 the caller's cgroup holds processes, so it cannot pass controllers down."""
    inside = [group for group in (own, *own.parents) if group.is_relative_to(ROOT)]
    return next((group for group in inside if _enabled(group) >= V2_CONTROLLERS), ROOT)


def _enabled(group: Path) -> set[str]:
    return set((group / "cgroup.subtree_control").read_text().split())


def _switch(group: Path, sign: str, controllers: list[str]) -> None:
    if controllers:
        (group / "cgroup.subtree_control").write_text(" ".join(sign + c for c in controllers))


def delegate_inside() -> None:
    """From the sandbox's first process, on v2: pass every controller down."""
    _switch(ROOT, "+", (ROOT / "cgroup.controllers").read_text().split())


def joining(record: Path, *, first: bool = False) -> list[str]:
    """A prefix that runs a command in the sandbox's cgroups. The `first` one joins their roots."""
    groups = [Path(group) for group in json.loads(record.read_text())["groups"]]
    if len(groups) == 1 and not first:
        groups = [groups[0] / V2_LEAF]
    script = (
        'while [ "$1" != -- ]; do echo $$ >"$1/cgroup.procs" || exit; shift; done; shift; exec "$@"'
    )
    return ["sh", "-c", script, "sh", *map(str, groups), "--"]


def remove(record: Path) -> None:
    if not record.exists():
        return
    plan = json.loads(record.read_text())
    deadline = time.monotonic() + 60 * PATIENCE
    while left := [group for group in map(Path, plan["groups"]) if group.exists()]:
        if time.monotonic() > deadline:
            raise SandboxError(f"{left[0]} still holds processes; run `bayplan sandbox down` again")
        for group in left:
            for folder, _, _ in os.walk(group, topdown=False):
                _empty_and_remove(Path(folder))
        time.sleep(0.02)
    with suppress(OSError):  # Something else has come to depend on them.
        _switch(ROOT, "-", plan["enabled_at_root"])
    record.unlink()


def _empty_and_remove(group: Path) -> None:
    with suppress(OSError):
        for pid in map(int, (group / "cgroup.procs").read_text().split()):
            if pid > 0:  # Zero stands for a process that this PID namespace cannot see.
                os.kill(pid, signal.SIGKILL)
        if (group / "freezer.state").exists():
            (group / "freezer.state").write_text("THAWED")
        group.rmdir()
