"""The processes of containers, as a service in the host's PID namespace sees them."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from bayplan.node.containers.cgroups import subfolders

NEEDS_COMPONENT = "bayplan's pod cannot see other pods' processes; add the gpu component"
_HOSTS_PID_NAMESPACE = 0xEFFFFFFC
"""The kernel gives its first PID namespace this inode number."""


def sees_other_pods() -> bool:
    """A service is its container's first process, unless its pod has `hostPID`."""
    return os.getpid() != 1


def has_the_kernels_pids() -> bool:
    """False on a node that is itself a container, as those of kind and the sandbox are."""
    return os.stat("/proc/self/ns/pid").st_ino == _HOSTS_PID_NAMESPACE


def processes_in(cgroup_folder: str) -> Iterator[int]:
    """Those of the cgroup and of the cgroups inside it; none if it has gone."""
    with suppress(OSError), open(f"{cgroup_folder}/cgroup.procs") as listed:
        # A process of another PID namespace is listed as 0.
        yield from filter(None, map(int, listed))
    for name in subfolders(cgroup_folder):
        yield from processes_in(f"{cgroup_folder}/{name}")


def open_files(pid: int, *, starting: str) -> Iterator[str]:
    """The descriptors whose paths start so. Raises PermissionError."""
    with suppress(FileNotFoundError, ProcessLookupError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with suppress(FileNotFoundError):
                if os.readlink(f"/proc/{pid}/fd/{descriptor}").startswith(starting):
                    yield descriptor


def container_name(cgroup_folder: str, pod_uid: str) -> str:
    """From the termination log, which kubelet mounts from a folder of the container's name."""
    for pid in processes_in(cgroup_folder):
        with suppress(OSError), open(f"/proc/{pid}/mountinfo", errors="replace") as mounts:
            if found := re.search(rf"/{pod_uid}/containers/([-a-z0-9]+)/", mounts.read()):
                return found[1]
    return ""
