"""Furnishes the sandbox's new namespaces, so that a node in them leaves the host alone."""

import ctypes
import os
import socket
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from bayplan.sandbox import cgroups
from bayplan.sandbox.errors import run
from bayplan.sandbox.options import BRIDGE, NODE_ADDRESS, NODE_NAME, POD_NETWORK

MS_BIND, MS_REC, MS_SHARED = 0x1000, 0x4000, 0x100000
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


def isolate(home: Path, keep_visible: Iterable[Path]) -> None:
    """`keep_visible` names what must stay reachable even if it lies in a folder that is covered."""
    socket.sethostname(NODE_NAME)
    _mount_kernel_views()
    _copy_devices(home / "dev")
    with _still_visible([home, Path(sys.prefix), Path(sys.base_prefix), *keep_visible]):
        for folder in COVERED[1:]:
            private = home / "-".join(folder.parts[1:])
            private.mkdir(exist_ok=True)
            _mount(private, folder, flags=MS_BIND)
        _mount("tmpfs", Path("/run"), "tmpfs", options="mode=755")
        for folder in filter(Path.is_dir, LAYERED):
            _layer(folder, Path("/run/layers", folder.name))
    _shadow_sysctls(Path("/run/sysctls"))
    _mount("none", Path("/"), flags=MS_REC | MS_SHARED)
    _make_network(home / "bin/busybox")


def can_overlay(scratch: Path) -> bool:
    """Whether containerd's overlay snapshots will work on this folder's file system."""
    lower, upper, work, merged = (scratch / name for name in ("lower", "upper", "work", "merged"))
    for folder in (lower, upper, work, merged):
        folder.mkdir(parents=True)
    try:
        options = f"lowerdir={lower},upperdir={upper},workdir={work}"
        _mount("overlay", merged, "overlay", options=options)
    except OSError:
        return False
    return True


def _mount(
    source: str | Path, target: Path, kind: str = "", *, flags: int = 0, options: str = ""
) -> None:
    mount = ctypes.CDLL(None, use_errno=True).mount
    words = [os.fsencode(word) for word in (source, target, kind)]
    if mount(*words, ctypes.c_ulong(flags), os.fsencode(options)):
        number = ctypes.get_errno()
        raise OSError(number, f"mount {source} on {target}: {os.strerror(number)}")


def _mount_kernel_views() -> None:
    hierarchies = cgroups.hierarchies()
    aliases = {path: path.readlink() for path in cgroups.ROOT.iterdir() if path.is_symlink()}
    _mount("proc", Path("/proc"), "proc")
    _mount("sysfs", Path("/sys"), "sysfs")
    if any(each.mount_point == cgroups.ROOT for each in hierarchies):
        _mount("cgroup2", cgroups.ROOT, "cgroup2")
        cgroups.delegate_inside()
        return
    _mount("tmpfs", cgroups.ROOT, "tmpfs", options="mode=755")
    for each in hierarchies:
        each.mount_point.mkdir()
        options = f"none,{each.options}" if each.options.startswith("name=") else each.options
        _mount(each.file_system, each.mount_point, each.file_system, options=options)
    for alias, target in aliases.items():
        alias.symlink_to(target)


def _copy_devices(private: Path) -> None:
    """A /dev of its own, so that a node made or removed inside is a hot-plug for no one else."""
    private.mkdir()
    _mount("tmpfs", private, "tmpfs", options="mode=755")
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
    _mount("devpts", private / "pts", "devpts", options="newinstance,ptmxmode=0666")
    _mount("tmpfs", private / "shm", "tmpfs")
    _mount(private, Path("/dev"), flags=MS_BIND | MS_REC)


def _layer(folder: Path, changes: Path) -> None:
    """What is written in `folder` from now on goes to `changes`."""
    for name in ("upper", "work"):
        (changes / name).mkdir(mode=0o755, parents=True)
    options = f"lowerdir={folder},upperdir={changes}/upper,workdir={changes}/work"
    try:
        _mount("overlay", folder, "overlay", options=options)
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
        _mount(f"/proc/self/fd/{handle}", path, flags=MS_BIND | MS_REC)
        os.close(handle)


def _below(path: Path, folders: Iterable[Path]) -> bool:
    return any(folder in path.parents for folder in folders)


def _shadow_sysctls(folder: Path) -> None:
    folder.mkdir()
    for name, value in KUBELET_SYSCTLS.items():
        real, shadow = Path("/proc/sys", name), folder / name.replace("/", ".")
        shadow.write_text(f"{value}\n")
        if real.exists():
            _mount(shadow, real, flags=MS_BIND)


def _make_network(busybox: Path) -> None:
    """A bridge that leads nowhere. It has the default route only because kubelet wants one."""
    prefix = POD_NETWORK.partition("/")[2]
    for command in (
        "link set lo up",
        f"link add name {BRIDGE} type bridge",
        # A bridge otherwise takes the lowest address of its ports, which changes as pods go.
        f"link set {BRIDGE} address 02:00:00:00:00:01",
        f"address add {NODE_ADDRESS}/{prefix} dev {BRIDGE}",
        f"link set {BRIDGE} up",
        f"route add default dev {BRIDGE}",
    ):
        run([busybox, "ip", *command.split()])
