"""Containers' cgroups, on v1 and v2, under systemd and cgroupfs. Everything here blocks.

Cpusets are written here and never through the runtime, whose updates also rewrite the device
rules and so take away devices that a hook added.
"""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Literal

from bayplan.common.cpulist import format_cpulist, parse_cpulist
from bayplan.node.nri.messages import slice_path

Kind = Literal["cpus", "mems"]
MAX_DEPTH = 8
"""How far to look for pods below the root, and for nested cgroups below a container."""

_UID = r"[0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){4}[0-9a-f]{8}"
_POD = re.compile(rf"(?:^|-)pod({_UID})(?:\.slice|$)")
_CONTAINER = re.compile(r"(?:^|[-:])([0-9a-f]{64})(?:\.scope)?$")
_parse = lru_cache(maxsize=256)(parse_cpulist)
_format = lru_cache(maxsize=16)(format_cpulist)


class OwnCgroupError(OSError):
    """Where cgroup2 is mounted with nsdelegate, a container cannot write its own cgroup."""


@dataclass(frozen=True, slots=True)
class ContainerCgroup:
    id: str
    path: str
    cpus: frozenset[int]
    """Empty where it has all of its parent's. So too `mems`."""
    mems: frozenset[int]


@dataclass(slots=True)
class PodCgroup:
    path: str = ""
    """Kubelet's cgroup for the pod; blank if only the runtime's were found."""
    containers: list[ContainerCgroup] = field(default_factory=list)
    """The sandbox's own container is one of them."""


class CgroupTree:
    """Paths are text, relative to a hierarchy: pathlib would cost more than the kernel's work."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._unified = (root / "cgroup.controllers").exists()
        self._cpuset = str(root if self._unified else root / "cpuset")
        self._cpu = str(root if self._unified else root / "cpu")

    def scan(self) -> dict[str, PodCgroup]:
        """By pod UID. Pods are found by name wherever they are, so every layout works."""
        pods: dict[str, PodCgroup] = {}
        self._walk("", "", pods, MAX_DEPTH)
        return pods

    def scan_pod(self, path: str, uid: str) -> PodCgroup | None:
        """One pod, from the path in the runtime's terms. None if it is not there."""
        if path.endswith(".slice") and not os.path.isdir(f"{self._cpuset}/{path}"):
            path = slice_path(path)
        pods = {uid: PodCgroup(f"/{path.strip('/')}")}
        self._walk(pods[uid].path, uid, pods, 1)
        return pods[uid] if pods[uid].containers else None

    def allowed(self, kind: Kind) -> frozenset[int] | None:
        """What pods can be given at all; None where the tree doesn't say."""
        name = f"cpuset.{kind}.effective" if self._unified else f"cpuset.{kind}"
        for top in ("kubepods.slice", "kubepods", "."):
            with suppress(OSError):
                return _parse(_read(f"{self._cpuset}/{top}/{name}")) or None
        return None

    @property
    def top_slice_weight(self) -> Path:
        """It exists only under the systemd cgroup driver."""
        return Path(self._cpu, "kubepods.slice", "cpu.weight" if self._unified else "cpu.shares")

    def exists(self, cgroup: ContainerCgroup) -> bool:
        return os.path.isdir(self._cpuset + cgroup.path)

    def has_kubelet(self) -> bool:
        top = Path(self._cpuset)
        return any(top.glob("*kubepods*")) or any(top.glob("*/*kubepods*"))

    def confine(self, cgroup: ContainerCgroup, cpus: frozenset[int], mems: frozenset[int]) -> None:
        """Both change, or neither. An empty set leaves that one alone. Raises OSError."""
        folder = self._cpuset + cgroup.path
        if cpus:
            _move(folder, "cpus", cgroup.cpus, cpus, MAX_DEPTH)
        try:
            if mems:
                _move(folder, "mems", cgroup.mems, mems, MAX_DEPTH)
        except OSError:
            if cpus:
                _move(folder, "cpus", cpus, cgroup.cpus, MAX_DEPTH)
            raise

    def confine_pod(self, pod: PodCgroup, cpus: frozenset[int]) -> None:
        """On v2, a container runs on those of its CPUs that its pod has, or else on the pod's."""
        file = f"{self._cpuset}{pod.path}/cpuset.cpus"
        if _parse(_read(file)) != cpus:
            _write(file, _format(cpus))

    def limit(self, path: str, millis: int | None) -> None:
        """Set the CFS quota; None lifts it. Nothing happens where the kernel has no quotas."""
        # crun keeps a container's processes, and its limits, in a child of the scope.
        for folder in (self._cpu + path, f"{self._cpu}{path}/container"):
            self._set_quota(folder, millis)

    def _set_quota(self, folder: str, millis: int | None) -> None:
        with suppress(FileNotFoundError):
            if self._unified:
                file, unlimited = f"{folder}/cpu.max", "max"
                quota, period = _read(file).split()
            else:
                file, unlimited = f"{folder}/cpu.cfs_quota_us", "-1"
                quota, period = _read(file).strip(), _read(f"{folder}/cpu.cfs_period_us")
            wanted = unlimited if millis is None else str(max(millis * int(period) // 1000, 1000))
            if quota != wanted:
                _write(file, f"{wanted} {period}" if self._unified else wanted)

    def _walk(self, path: str, uid: str, pods: dict[str, PodCgroup], depth: int) -> None:
        for name in _children(self._cpuset + path):
            below = f"{path}/{name}"
            # Where kubelet and the runtime use different drivers, one name holds both ids.
            named = _POD.search(name)
            owner = named[1].replace("_", "-") if named else uid
            if container := _CONTAINER.search(name):
                # Never descend: a container may hold a whole other cluster.
                if owner and "conmon" not in name and (found := self._load(container[1], below)):
                    pods.setdefault(owner, PodCgroup()).containers.append(found)
                continue
            if named:
                pods.setdefault(owner, PodCgroup()).path = below
            if depth > 1:
                self._walk(below, owner, pods, depth - 1)

    def _load(self, container_id: str, path: str) -> ContainerCgroup | None:
        folder = self._cpuset + path
        try:
            cpus, mems = _read(f"{folder}/cpuset.cpus"), _read(f"{folder}/cpuset.mems")
        except OSError:
            # Gone meanwhile, or without the cpuset controller, which a write will then report.
            if not os.path.isdir(folder):
                return None
            cpus = mems = ""
        return ContainerCgroup(container_id, path, _parse(cpus), _parse(mems))


def _move(folder: str, kind: Kind, old: frozenset[int], new: frozenset[int], depth: int) -> None:
    """Change a cpuset and those nested in it. On v1 a child must stay inside its parent."""
    file = f"{folder}/cpuset.{kind}"
    nested = list(_nested(folder, kind)) if depth else []
    if nested and old and not new <= old:
        _write(file, _format(old | new))
    for child, held in nested:
        _move(child, kind, held, new if held == old else (held & new or new), depth - 1)
    _write(file, _format(new))


def _nested(folder: str, kind: Kind) -> Iterator[tuple[str, frozenset[int]]]:
    for name in _children(folder):
        with suppress(OSError):
            if held := _parse(_read(f"{folder}/{name}/cpuset.{kind}")):
                yield f"{folder}/{name}", held


def _children(folder: str) -> list[str]:
    try:
        # Two links mean no subfolders, which saves listing dozens of control files.
        if os.stat(folder).st_nlink == 2:
            return []
        with os.scandir(folder) as entries:
            return [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
    except OSError:
        return []


def _read(file: str) -> str:
    descriptor = os.open(file, os.O_RDONLY)
    try:
        return os.read(descriptor, 1 << 16).decode()
    finally:
        os.close(descriptor)


def _write(file: str, text: str) -> None:
    descriptor = os.open(file, os.O_WRONLY | os.O_TRUNC)
    try:
        os.write(descriptor, f"{text}\n".encode())
    except OSError as error:
        # File modes refuse at the open, and a read-only mount has another code.
        if error.errno == errno.EPERM:
            raise OwnCgroupError(error.errno, error.strerror) from None
        raise
    finally:
        os.close(descriptor)
