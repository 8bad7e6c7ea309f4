"""Containers' cgroups, on v1 and v2, under systemd and cgroupfs. Everything here blocks.

Cpusets are written here and never through the runtime, whose updates also rewrite the device
rules and so take away devices that a hook added.
"""

import errno
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Literal

from bayplan.common.cpulist import format_cpulist, parse_cpulist
from bayplan.node.containers.cgroups import Cgroups, PodCgroups, read, subfolders
from bayplan.node.nri.messages import slice_path

Kind = Literal["cpus", "mems"]
MAX_DEPTH = 8
"""How far to look for nested cgroups below a container."""

_QOS = re.compile(r"(?:^|[-/])(?:burstable|besteffort)(?:\.slice)?$")
_parse = lru_cache(maxsize=256)(parse_cpulist)
_format = lru_cache(maxsize=16)(format_cpulist)


class OwnCgroupError(OSError):
    """Where cgroup2 is mounted with nsdelegate, a container cannot write its own cgroup."""


@dataclass(frozen=True, slots=True)
class ContainerCgroup:
    """A container's cgroup, and the cpuset that it had when it was read."""

    id: str
    path: str
    cpus: frozenset[int]
    """Empty where it has all of its parent's. So too `mems`."""
    mems: frozenset[int]


@dataclass(slots=True)
class PodCgroup:
    """A pod's cgroup and its containers'."""

    path: str = ""
    """Kubelet's cgroup for the pod; blank if only the runtime's were found."""
    containers: list[ContainerCgroup] = field(default_factory=list)
    """The sandbox's own container is one of them."""

    @property
    def qos_cgroup(self) -> str:
        """The cgroup of its QoS class. A Guaranteed pod has none."""
        parent = self.path.rpartition("/")[0]
        return parent if _QOS.search(parent) else ""

    @property
    def root(self) -> str:
        """The cgroup under which its kubelet keeps every pod."""
        return (self.qos_cgroup or self.path).rpartition("/")[0]


class CgroupTree:
    """Reads and writes the cpusets and CFS quotas of the cgroups that `Cgroups` finds.

    Paths are text, relative to a hierarchy: pathlib would cost more than the kernel's work.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._cgroups = Cgroups(root)
        self._unified = self._cgroups.unified
        self._cpuset = self._cgroups.hierarchy
        self._cpu = str(root if self._unified else root / "cpu")

    @property
    def is_v1(self) -> bool:
        return not self._unified and os.path.isdir(self._cpuset)

    def scan(self) -> dict[str, PodCgroup] | None:
        """Every pod's cgroups, by UID. None without kubelet's, so that absence proves nothing."""
        listing = self._cgroups.list()
        return {uid: self._load(pod) for uid, pod in listing.pods.items()} if listing else None

    def scan_pod(self, path: str, uid: str) -> PodCgroup | None:
        """One pod, from the path in the runtime's terms. None if it is not there."""
        if path.endswith(".slice") and not os.path.isdir(f"{self._cpuset}/{path}"):
            path = slice_path(path)
        pod = self._load(self._cgroups.of_pod(f"/{path.strip('/')}", uid))
        return pod if pod.containers else None

    def qos_cgroups(self, roots: Iterable[str]) -> list[str]:
        below = (f"{root}/{name}" for root in roots for name in subfolders(self._cpuset + root))
        return list(filter(_QOS.search, below))

    def effective_cpus(self, path: str) -> frozenset[int]:
        """Where a cgroup's processes can run; nowhere if it has gone."""
        name = "cpuset.cpus.effective" if self._unified else "cpuset.cpus"
        with suppress(OSError):
            return _parse(read(f"{self._cpuset}{path}/{name}"))
        return frozenset()

    def allowed(self, kind: Kind) -> frozenset[int] | None:
        """What pods can be given at all; None where the tree doesn't say."""
        name = f"cpuset.{kind}.effective" if self._unified else f"cpuset.{kind}"
        for top in ("kubepods.slice", "kubepods", "."):
            with suppress(OSError):
                return _parse(read(f"{self._cpuset}/{top}/{name}")) or None
        return None

    @property
    def top_slice_weight(self) -> Path:
        """It exists only under the systemd cgroup driver."""
        return Path(self._cpu, "kubepods.slice", "cpu.weight" if self._unified else "cpu.shares")

    def exists(self, cgroup: ContainerCgroup) -> bool:
        return os.path.isdir(self._cpuset + cgroup.path)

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

    def widen(self, path: str, cpus: frozenset[int]) -> None:
        """Add these CPUs to the cpuset of a pod or a QoS class, if it has one. Raises OSError."""
        file = f"{self._cpuset}{path}/cpuset.cpus"
        with _unless_gone():
            if (old := _parse(read(file))) and not cpus <= old:
                _write(file, _format(old | cpus))

    def narrow(self, path: str, cpus: frozenset[int]) -> None:
        """Take every other CPU from a pod or a QoS class, and from all in it. Raises OSError."""
        folder = self._cpuset + path
        with _unless_gone():
            old = _parse(read(f"{folder}/cpuset.cpus"))
            if cpus != (old or self.allowed("cpus")):
                if not self._unified:
                    # Or runc copies the cpuset to a new child, and fails if it shrinks meanwhile.
                    _write(f"{folder}/cgroup.clone_children", "1")
                _move(folder, "cpus", old, cpus, 0 if self._unified else MAX_DEPTH)

    def limit(self, path: str, millis: int | None) -> None:
        """Set the CFS quota; None lifts it. Nothing happens where the kernel has no quotas."""
        # crun keeps a container's processes, and its limits, in a child of the scope.
        for folder in (self._cpu + path, f"{self._cpu}{path}/container"):
            self._set_quota(folder, millis)

    def _set_quota(self, folder: str, millis: int | None) -> None:
        with suppress(FileNotFoundError):
            if self._unified:
                file, unlimited = f"{folder}/cpu.max", "max"
                quota, period = read(file).split()
            else:
                file, unlimited = f"{folder}/cpu.cfs_quota_us", "-1"
                quota, period = read(file).strip(), read(f"{folder}/cpu.cfs_period_us")
            wanted = unlimited if millis is None else str(max(millis * int(period) // 1000, 1000))
            if quota != wanted:
                _write(file, f"{wanted} {period}" if self._unified else wanted)

    def _load(self, pod: PodCgroups) -> PodCgroup:
        loaded = PodCgroup(pod.path)
        for container in pod.containers.values():
            folder = self._cpuset + container.path
            try:
                cpus, mems = read(f"{folder}/cpuset.cpus"), read(f"{folder}/cpuset.mems")
            except OSError:
                # Gone meanwhile, or without the cpuset controller, which a write will then report.
                if not os.path.isdir(folder):
                    continue
                cpus = mems = ""
            found = ContainerCgroup(container.id, container.path, _parse(cpus), _parse(mems))
            loaded.containers.append(found)
        return loaded


@contextmanager
def _unless_gone() -> Iterator[None]:
    """A cgroup that is removed gives ENODEV to whoever has one of its files open."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENODEV):
            raise


def _move(folder: str, kind: Kind, old: frozenset[int], new: frozenset[int], depth: int) -> None:
    """Change a cpuset and those nested in it. On v1 a child must stay inside its parent."""
    file = f"{folder}/cpuset.{kind}"
    nested = list(_nested(folder, kind)) if depth else []
    if nested and old and not new <= old:
        _write(file, _format(old | new))
    for child, held in nested:
        if (wanted := new if held == old else (held & new or new)) != held:
            _move(child, kind, held, wanted, depth - 1)
    _write(file, _format(new))


def _nested(folder: str, kind: Kind) -> Iterator[tuple[str, frozenset[int]]]:
    for name in subfolders(folder):
        with suppress(OSError):
            if held := _parse(read(f"{folder}/{name}/cpuset.{kind}")):
                yield f"{folder}/{name}", held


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
