"""Lets a node pretend to be a captured machine, with its CPUs, memory and PCI devices.

The node's /sys is a copy of the capture, so the services decide as they would there. Three parties
would trip over CPUs that do not exist, and each is spared: kubelet is shown the real CPUs as many
times as it takes to reach the capture's count, runc is never given a cpuset, and the ORM is given
no cgroups.
"""

import os
import re
import shutil
from pathlib import Path

from bayplan.common.cpulist import format_cpulist
from bayplan.hardware.topology import read_machine
from bayplan.sandbox.node_config import write_runtime_wrapper

NO_CGROUPS = "no-cgroups"


def lay_out(capture: Path, folder: Path) -> None:
    machine = read_machine(capture)
    shutil.copytree(capture / "sys", folder / "sys", symlinks=True)
    for name in ("sys/fs/cgroup", "proc", NO_CGROUPS):
        (folder / name).mkdir(parents=True, exist_ok=True)
    if (capture / "proc/cpuinfo").is_file():
        shutil.copy(capture / "proc/cpuinfo", folder / "proc")
    memory = Path("/proc/meminfo").read_text()
    if total := sum(numa_node.memory_bytes for numa_node in machine.numa_nodes):
        memory = re.sub(r"MemTotal:.*", f"MemTotal: {total >> 10} kB", memory)
    (folder / "proc/meminfo").write_text(memory)
    _write_kubelets_cpus(folder / "kubelet", len(machine.cpus))


def _write_kubelets_cpus(folder: Path, count: int) -> None:
    """Kubelet counts the CPUs of each NUMA node, and writes their ids to the pods' cpuset."""
    real = sorted(os.sched_getaffinity(0))
    for index in range(count):
        numa_node, cpu = index // len(real), real[index % len(real)]
        for parent in ("cpu", f"node/node{numa_node}"):
            topology = folder / parent / f"cpu{cpu}/topology"
            topology.mkdir(parents=True, exist_ok=True)
            (topology / "core_id").write_text(f"{cpu}\n")
            (topology / "physical_package_id").write_text("0\n")
    (folder / "cpu/online").write_text(f"{format_cpulist(real)}\n")


def for_kubelet(folder: Path) -> list[str]:
    """A prefix for kubelet's command. The volumes that it mounts still reach the node."""
    script = (
        "busybox mount --make-rprivate /sys; busybox mount --make-rprivate /proc; "
        'busybox mount --bind "$0/kubelet" /sys/devices/system; '
        '[ ! -e "$0/proc/cpuinfo" ] || busybox umount /proc/cpuinfo; exec "$@"'
    )
    return ["unshare", "--mount", "--propagation=unchanged", "sh", "-ec", script, str(folder)]


def wrap_runc(link: Path) -> None:
    """Replace the link to runc with a script that first takes the cpuset out of its input."""
    runc = link.readlink()
    link.unlink()
    edits = (rf's/("cpu": *\{{[^}}]*"{key}": *")[^"]*/\1/' for key in ("cpus", "mems"))
    write_runtime_wrapper(link, runc, edits)
