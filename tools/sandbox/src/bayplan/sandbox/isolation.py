"""Furnishes new namespaces, so that a node in them leaves the host alone."""

import json
import os
import socket
import stat
import sys
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Self

from bayplan.common import mounts
from bayplan.common.mounts import mount
from bayplan.sandbox import cgroups

COVERED = (Path("/run"), Path("/var/lib"), Path("/var/log"))
# Where pods' host paths also lie, such as /etc/cdi. The host's files show through these.
LAYERED = (Path("/etc"), Path("/opt"))

# Kubelet would set these for the whole machine. It is shown files that already hold its values.
KUBELET_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}
# Kubelet and the demo need these, and their numbers are the same on every Linux.
FIXED_DEVICES = {"kmsg": (1, 11), "fuse": (10, 229), "net/tun": (10, 200)}


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What the control plane or a node is made of. It is kept in `folder`, for reboots."""

    name: str
    folder: Path
    logs: Path
    visible: list[str]
    """What must stay reachable even if it lies in a folder that is covered."""
    systemd: bool = False

    @property
    def init_log(self) -> Path:
        return self.logs / f"init-{self.name}.log"

    @property
    def machine(self) -> Path:
        """If this folder exists, its sys/ and the files in its proc/ stand in for the real ones."""
        return self.folder / "machine"

    def save(self) -> None:
        (self.folder / "layout.json").write_text(json.dumps(asdict(self), default=str))

    @classmethod
    def load(cls, folder: Path) -> Self:
        saved = json.loads((folder / "layout.json").read_text())
        return cls(**saved | {"folder": folder, "logs": Path(saved["logs"])})


def isolate(layout: Layout) -> None:
    socket.sethostname(layout.name)
    _mount_kernel_views(layout.machine)
    _mount_devices(layout.folder / "dev")
    with _still_visible(map(Path, [sys.prefix, sys.base_prefix, *layout.visible])):
        privates = {folder: layout.folder / "-".join(folder.parts[1:]) for folder in COVERED[1:]}
        # /var/lib last: the sandbox's own folder may lie in it.
        for folder, private in reversed(privates.items()):
            private.mkdir(exist_ok=True)
            mounts.bind(private, folder)
        mount("tmpfs", Path("/run"), "tmpfs", options="mode=755")
        # Changes outlive a reboot wherever the disk can hold an overlay's.
        changes = Path("/var/lib/layers" if can_overlay() else "/run/layers")
        for folder in filter(Path.is_dir, LAYERED):
            _layer(folder, changes / folder.name)
    for name, value in (KUBELET_SYSCTLS | {"kernel/random/boot_id": uuid.uuid4()}).items():
        shadow(Path("/proc/sys", name), f"{value}\n")
    mount("none", Path("/"), flags=mounts.RECURSIVE | mounts.SHARED)


@cache
def can_overlay() -> bool:
    """Whether an overlay, such as a snapshot of containerd's, can keep its changes in /var/lib."""
    scratch = Path("/var/lib/overlay-check")
    lower, upper, work, merged = (scratch / name for name in ("lower", "upper", "work", "merged"))
    for folder in (lower, upper, work, merged):
        folder.mkdir(parents=True, exist_ok=True)
    try:
        options = f"lowerdir={lower},upperdir={upper},workdir={work}"
        mount("overlay", merged, "overlay", options=options)
    except OSError:
        return False
    mounts.unmount(merged)
    return True


def _mount_kernel_views(machine: Path) -> None:
    hierarchies = cgroups.hierarchies()
    aliases = {path: path.readlink() for path in cgroups.ROOT.iterdir() if path.is_symlink()}
    mount("proc", Path("/proc"), "proc")
    # Where the network namespace is the host's, the kernel will not mount its sysfs on itself.
    mount("tmpfs", Path("/sys"), "tmpfs")
    # Interrupts have no namespace, so an ORM that steers them would steer the host's.
    if (interrupts := Path("/proc/irq")).exists():
        mount("tmpfs", interrupts, "tmpfs", flags=mounts.READ_ONLY)
    mount("sysfs", Path("/sys"), "sysfs")
    if machine.exists():
        mounts.bind(machine / "sys", Path("/sys"))
        for file in (machine / "proc").iterdir():
            mounts.bind(file, Path("/proc", file.name))
    if any(each.mount_point == cgroups.ROOT for each in hierarchies):
        mount("cgroup2", cgroups.ROOT, "cgroup2")
        cgroups.delegate_inside()
        return
    mount("tmpfs", cgroups.ROOT, "tmpfs", options="mode=755")
    for each in hierarchies:
        each.mount_point.mkdir()
        options = f"none,{each.options}" if each.options.startswith("name=") else each.options
        mount(each.file_system, each.mount_point, each.file_system, options=options)
    for alias, target in aliases.items():
        alias.symlink_to(target)


def _mount_devices(private: Path) -> None:
    """A /dev of its own, so that `mknod` inside is a hot-plug for no one else.

    It is a folder on the disk, so what was plugged in is still there after a reboot.
    """
    if not private.exists():
        _copy_devices(private)
    mounts.bind(private, Path("/dev"))
    mounts.set_flags(Path("/dev"), 0)  # The disk may be mounted nodev.
    mount("devpts", Path("/dev/pts"), "devpts", options="newinstance,ptmxmode=0666")
    mount("tmpfs", Path("/dev/shm"), "tmpfs")


def _copy_devices(private: Path) -> None:
    private.mkdir()
    host = os.stat("/dev").st_dev
    for folder, folders, files in os.walk("/dev"):
        for name in [*folders, *files]:
            path = Path(folder, name)
            copy, status = private / path.relative_to("/dev"), path.lstat()
            if stat.S_ISLNK(status.st_mode):
                copy.symlink_to(path.readlink())
            elif stat.S_ISDIR(status.st_mode):
                copy.mkdir()
                if status.st_dev != host:
                    folders.remove(name)
            elif stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode):
                os.mknod(copy, status.st_mode, status.st_rdev)
                os.chown(copy, status.st_uid, status.st_gid)
                copy.chmod(stat.S_IMODE(status.st_mode))
    for name, numbers in FIXED_DEVICES.items():
        if not (private / name).exists():
            (private / name).parent.mkdir(exist_ok=True)
            os.mknod(private / name, stat.S_IFCHR | 0o600, os.makedev(*numbers))
    for name in ("pts", "shm"):
        (private / name).mkdir(exist_ok=True)


def _layer(folder: Path, changes: Path) -> None:
    """What is written in `folder` from now on goes to `changes`."""
    for name in ("upper", "work"):
        (changes / name).mkdir(mode=0o755, parents=True, exist_ok=True)
    options = f"lowerdir={folder},upperdir={changes}/upper,workdir={changes}/work"
    try:
        mount("overlay", folder, "overlay", options=options)
    except OSError as error:
        print(f"{folder} stays the host's own: {error}", file=sys.stderr)


@contextmanager
def _still_visible(paths: Iterable[Path]) -> Iterator[None]:
    wanted = {path.resolve() for path in paths if path.is_dir()}
    # A layer would also hide what is mounted below it, such as a container's /etc/hosts.
    mounted = {Path(line.split()[1]) for line in Path("/proc/mounts").read_text().splitlines()}
    hidden = sorted(
        {path for path in wanted if path in LAYERED or _below(path, [*COVERED, *LAYERED])}
        | {path for path in mounted if _below(path, LAYERED) and path.exists()}
    )
    handles = [os.open(path, os.O_PATH) for path in hidden]
    yield
    for path, handle in zip(hidden, handles, strict=True):
        if not path.exists():
            path.mkdir(parents=True)
        mounts.bind(Path(f"/proc/self/fd/{handle}"), path)
        os.close(handle)


def _below(path: Path, folders: Iterable[Path]) -> bool:
    return any(folder in path.parents for folder in folders)


def shadow(file: Path, text: str) -> None:
    """Show `text` in place of a file, if there is one. /run must be private already."""
    if file.exists():
        Path("/run/shadows").mkdir(exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir="/run/shadows", delete=False) as stand_in:
            stand_in.write(text)
        os.chmod(stand_in.name, 0o644)
        mounts.bind(Path(stand_in.name), file)
