"""Machines to place pods on: literal ones, and captures of real ones."""

import json
import re
import tarfile

from bayplan.hardware.topology import Cpu, Machine, NumaNode

GI = 1 << 30
CAPTURES = (
    *("amd-sparse-nodes", "arm-kunpeng-920", "ia64-64-nodes", "intel-2s-infiniband"),
    *("intel-2s-smt", "intel-2s-sriov-vfs", "intel-cpuless-memory", "intel-hybrid-1370p"),
    "offline-cpu0-node0",
)
# A capture has thousands of files. Unpacking only these is several times quicker.
_WORTH_UNPACKING = re.compile(
    r"/(online|possible|isolated|cpulist|cpumap|distance|meminfo|cpuinfo|nr_hugepages|cpufreq"
    r"|cpuinfo_max_freq|cpu_capacity|topology/(?!die|cluster)\w+|index3/(level|shared\w+))$"
)


def uniform_machine(nodes=2, cores=4, threads=1, *, memory=16 * GI, huge_pages=None, distance=None):
    """A socket for each node. `nodes` is a count or the ids; `cores` is for each node.

    First threads are numbered before second ones, as on most x86 servers.
    """
    ids = range(nodes) if isinstance(nodes, int) else nodes
    total = len(ids) * cores
    return Machine(
        cpus=tuple(
            Cpu(id=id_, core=core, socket=core // cores, numa_node=ids[core // cores])
            for id_ in range(total * threads)
            for core in [id_ % total]
        ),
        numa_nodes=tuple(
            NumaNode(
                id=id_,
                memory_bytes=memory,
                huge_pages=huge_pages or {},
                distances={other: distance(id_, other) for other in ids} if distance else {},
            )
            for id_ in ids
        ),
    )


def unpack_capture(shared_data, name, into):
    """The capture's sysroot, with only its CPUs and nodes, and the figures expected of it."""
    expected = json.loads((shared_data / "machines/expected.json").read_text())[name]
    with tarfile.open(shared_data / "machines" / expected["file"]) as archive:
        members = (member for member in archive if _WORTH_UNPACKING.search(member.name))
        archive.extractall(into, members, filter="data")
    return into / expected["root"], expected
