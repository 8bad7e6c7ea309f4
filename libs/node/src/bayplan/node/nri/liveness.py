"""Makes the runtime refuse to create a container while a plugin's process is dead.

NRI fails open, and a killed plugin cannot remove its CDI specs. But the runtime looks a CDI device
node up on the host as it creates a container, and kubelet retries a creation that failed, even in a
pod that never restarts. So a spec names a node by a path through the plugin's own /proc/PID.

The runtime remembers the result until a spec changes. Call `forget_look_up` in each CreateContainer
that has the device, so that the next one looks again.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from bayplan.common.files import write_atomically
from bayplan.node.containers.cgroups import Cgroups
from bayplan.node.nri.messages import cgroup_of
from bayplan.wire import nri_pb2 as nri

_NODE = "/dev/full"
"""Every container has it anyway, so the edit gives nothing."""


def own_pid(containers: Iterable[nri.Container], cgroups: Cgroups) -> int:
    """This process's id on the host, or that of its container's first process.

    `containers` are those of Synchronize. A cgroup lists processes by the reader's own numbers, and
    hides those of other PID namespaces, so only this container's has this process's number.
    """
    pid = os.getpid()
    for container in (each for each in containers if each.pid and each.linux.cgroups_path):
        # crun keeps the processes in a child of the container's cgroup.
        for below in ("", "/container"):
            with suppress(OSError):
                listed = Path(f"{cgroups.hierarchy}{cgroup_of(container)}{below}/cgroup.procs")
                if str(pid) in listed.read_text().split():
                    return container.pid
    return pid


def node_while_alive(pid: int) -> dict[str, Any]:
    """An entry for a CDI device's `deviceNodes`, which resolves only while that process lives."""
    host_path = f"/proc/{pid}/root{_NODE}"
    return {"path": _NODE, "hostPath": host_path, "fileMode": 0o666, "uid": 0, "gid": 0}


def forget_look_up(spec: Path) -> None:
    """Write the spec again, which makes the runtime read it again. Raises OSError."""
    write_atomically(spec, spec.read_bytes(), mode=0o644, durable=False)
