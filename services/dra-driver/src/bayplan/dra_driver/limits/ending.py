"""Ends a container, as the kernel does one that is out of ordinary memory."""

import os
import signal
from contextlib import ExitStack, suppress

from bayplan.node.usage.processes import processes_in

OPEN_AT_ONCE = 64
"""A container may have more processes than this one may have open files."""


def end_container(cgroup_folder: str) -> bool:
    """Kills its processes, and says whether there were any. Raises PermissionError."""
    pids = list(processes_in(cgroup_folder))
    starts = range(0, len(pids), OPEN_AT_ONCE)
    return sum(_kill(pids[start : start + OPEN_AT_ONCE], cgroup_folder) for start in starts) > 0


def _kill(pids: list[int], cgroup_folder: str) -> int:
    """Gives how many of them were still in the cgroup.

    A process id can be reused at any moment. So each process is first opened, and is signalled
    through that descriptor only if its id is still in the cgroup afterwards.
    """
    with ExitStack() as descriptors:
        opened = {}
        for pid in pids:
            with suppress(ProcessLookupError):
                opened[pid] = os.pidfd_open(pid)
                descriptors.callback(os.close, opened[pid])
        members = opened.keys() & processes_in(cgroup_folder)
        for pid in members:
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(opened[pid], signal.SIGKILL)
    return len(members)
