"""Finds pods and containers by their cgroups' names: on v1 and v2, under cgroupfs and systemd."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

MAX_DEPTH = 8
"""How far below the root to look for pods."""

# A static pod's UID has no dashes, and systemd's names have underscores in their place.
_UID = r"[0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){4}[0-9a-f]{8}"
_POD = re.compile(rf"(?:^|-)pod({_UID})(?:\.slice|$)")
_CONTAINER = re.compile(r"(?:^|[-:])([0-9a-f]{64})(?:\.scope)?$")


class Container(NamedTuple):
    """One container's cgroup. A pod's sandbox, which runs the pause process, has one too."""

    id: str
    """The runtime's: a pod's status has it after `containerd://` or `cri-o://`."""
    pod_uid: str
    path: str
    """From the hierarchy's root, with a leading slash."""


@dataclass(slots=True)
class PodCgroups:
    """The cgroups of one pod."""

    path: str = ""
    """Kubelet's cgroup for the pod; empty if only the runtime's were found."""
    containers: dict[str, Container] = field(default_factory=dict)
    """By id."""


@dataclass(frozen=True, slots=True)
class Listing:
    """The cgroups of all of the node's pods, at one moment."""

    pods: Mapping[str, PodCgroups]
    """By the UID that kubelet knows the pod by."""
    parents: frozenset[str]
    """The cgroups in which a new pod or container would appear."""


class Cgroups:
    """Reads the cgroups under `root`, such as /sys/fs/cgroup. They are in memory, so it is quick.

    Paths are text, since pathlib would cost more than the kernel's work.
    """

    def __init__(self, root: Path) -> None:
        self.unified = (root / "cgroup.controllers").exists()
        self.hierarchy = str(root if self.unified else root / "cpuset")
        """The folder that paths start from."""
        self._pids = str(root / "pids")

    def list(self) -> Listing | None:
        """None if kubelet's cgroups are not there, which is no proof that no container is."""
        pods: dict[str, PodCgroups] = {}
        parents: set[str] = set()
        for path, uid, container_id in self._walk("", "", MAX_DEPTH):
            if container_id:
                pod = pods.setdefault(uid, PodCgroups())
                pod.containers[container_id] = Container(container_id, uid, path)
                parents.add(path.rpartition("/")[0])
            elif uid:
                pods.setdefault(uid, PodCgroups()).path = path
                parents |= {path, path.rpartition("/")[0]}
            else:
                parents.add(path)
        return Listing(pods, frozenset(parents)) if parents else None

    def of_pod(self, path: str, uid: str) -> PodCgroups:
        """The cgroups of the pod whose own is at `path`, without a look at any other."""
        found = (each for each in self._walk(path, uid, 1) if each[2])
        return PodCgroups(path, {id_: Container(id_, uid, below) for below, _, id_ in found})

    def is_populated(self, container: Container) -> bool:
        """Whether it has a process, counting nested cgroups such as crun's. In doubt, it has."""
        # From another PID namespace, cgroup.procs shows zeros on v2 and nothing on v1.
        with suppress(OSError):
            if self.unified:
                return "populated 0" not in read(f"{self.hierarchy}{container.path}/cgroup.events")
            return read(f"{self._pids}{container.path}/pids.current").strip() != "0"
        return os.path.isdir(self.hierarchy + container.path)

    def _walk(self, path: str, uid: str, depth: int) -> Iterator[tuple[str, str, str]]:
        """The path, pod UID and container id of each cgroup of kubelet's or the runtime's."""
        for name in subfolders(self.hierarchy + path):
            below = f"{path}/{name}"
            # Where kubelet and the runtime use different drivers, one name holds both ids.
            named = _POD.search(name)
            owner = named[1].replace("_", "-") if named else uid
            if container := _CONTAINER.search(name):
                if owner and "conmon" not in name:
                    yield below, owner, container[1]
                continue  # A container may hold a whole other cluster.
            if named or (not uid and "kubepods" in below):
                yield below, owner, ""
            if depth > 1:
                yield from self._walk(below, owner, depth - 1)


def subfolders(folder: str) -> list[str]:
    """The names of a cgroup's children; none if it has gone."""
    try:
        # Two links mean no subfolders, which saves listing dozens of control files.
        if os.stat(folder).st_nlink == 2:
            return []
        with os.scandir(folder) as entries:
            return [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


def read(file: str) -> str:
    """One of a cgroup's control files."""
    descriptor = os.open(file, os.O_RDONLY)
    try:
        return os.read(descriptor, 1 << 16).decode()
    finally:
        os.close(descriptor)
