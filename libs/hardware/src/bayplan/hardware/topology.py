"""A machine's CPUs, caches and NUMA nodes, and how to read them from sysfs."""

import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal, TypeVar

from bayplan.common.cpulist import MAX_ID, parse_cpulist
from bayplan.common.errors import ConfigError
from bayplan.common.quantity import format_bytes

__all__ = ["Cpu", "Machine", "NumaNode", "read_machine"]

MAX_FILE_BYTES = 64 << 10
LOCAL_DISTANCE, REMOTE_DISTANCE = 10, 20
# Favoured cores of one design differ by a few percent; efficiency cores by a quarter or more.
_EFFICIENCY_SPEED = 0.8
# An Arm kernel names no model, and gives its maker as a number.
_ARM_IMPLEMENTERS = {
    "0x41": "ARM",
    "0x42": "Broadcom",
    "0x43": "Cavium",
    "0x46": "Fujitsu",
    "0x48": "HiSilicon",
    "0x4e": "NVIDIA",
    "0x50": "APM",
    "0x51": "Qualcomm",
    "0x61": "Apple",
    "0x6d": "Microsoft",
    "0x70": "Phytium",
    "0xc0": "Ampere",
}

Level = Literal["core", "l3", "numa_node", "socket"]
Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True, slots=True, kw_only=True)
class Cpu:
    """One hardware thread. Cores, sockets and L3 caches are numbered from 0 across the machine."""

    id: int
    core: int
    socket: int
    numa_node: int | None
    l3: int | None = None
    efficiency: bool = False
    """It is one of a hybrid processor's slower cores."""
    isolated: bool = False
    """The kernel's scheduler leaves it alone (isolcpus)."""


@dataclass(frozen=True, slots=True, kw_only=True)
class NumaNode:
    """One NUMA node, with its CPUs and memory."""

    id: int
    memory_bytes: int = 0
    """Huge pages included."""
    huge_pages: Mapping[str, int] = field(default_factory=dict)
    """Bytes by resource name, such as hugepages-2Mi."""
    distances: Mapping[int, int] = field(default_factory=dict)

    def distance_to(self, other: int) -> int:
        return self.distances.get(other, LOCAL_DISTANCE if other == self.id else REMOTE_DISTANCE)


@dataclass(frozen=True, kw_only=True)
class Machine:
    """The online CPUs and the NUMA nodes, each in order of id."""

    cpus: tuple[Cpu, ...]
    numa_nodes: tuple[NumaNode, ...]
    offline_cpus: frozenset[int] = frozenset()
    cpu_model: str = ""
    cpu_vendor: str = ""
    nodes_share_cpus: bool = False
    """Several NUMA nodes list the same CPUs (numa=fake). The lowest of them is given the CPUs."""

    @cached_property
    def cpu_by_id(self) -> Mapping[int, Cpu]:
        return {cpu.id: cpu for cpu in self.cpus}

    @cached_property
    def cpu_ids(self) -> frozenset[int]:
        return frozenset(self.cpu_by_id)

    @cached_property
    def cores(self) -> Mapping[int | None, frozenset[int]]:
        return self._cpus_by("core")

    @cached_property
    def l3_caches(self) -> Mapping[int | None, frozenset[int]]:
        """The key None has the CPUs whose cache is unknown."""
        return self._cpus_by("l3")

    @cached_property
    def node_cpus(self) -> Mapping[int | None, frozenset[int]]:
        """Only NUMA nodes that have CPUs. The key None has the CPUs that are in no NUMA node."""
        return self._cpus_by("numa_node")

    @cached_property
    def sockets(self) -> Mapping[int | None, frozenset[int]]:
        return self._cpus_by("socket")

    def _cpus_by(self, level: Level) -> dict[int | None, frozenset[int]]:
        groups: dict[int | None, list[int]] = {}
        for cpu in self.cpus:
            groups.setdefault(getattr(cpu, level), []).append(cpu.id)
        return {key: frozenset(ids) for key, ids in groups.items()}


def read_machine(sysroot: Path = Path("/")) -> Machine:
    """Blocks. Raises ConfigError where there are no CPUs to read, or a file makes no sense."""
    parent = sysroot / "sys/devices/system/cpu"
    listed = _ids(parent / "online")
    # Some container runtimes show only the list.
    folders = _numbered(parent, "cpu") or {id_: parent / f"cpu{id_}" for id_ in sorted(listed)}
    online = {
        id_: folder
        for id_, folder in folders.items()
        if (id_ in listed if listed else _text(folder / "online") != "0")
    }
    if not online:
        raise ConfigError(
            f"found no online CPUs under {parent}; "
            "the sysroot is the folder that holds a Linux machine's sys/"
        )
    nodes, members = _read_nodes(sysroot, online)
    node_of = {cpu: node for node, cpus in reversed(members.items()) for cpu in cpus}
    sockets = _number({id_: _package(folder) for id_, folder in online.items()})
    cores = _number({id_: (sockets[id_], _core(folder)) for id_, folder in online.items()})
    caches = _number({id_: l3 for id_, folder in online.items() if (l3 := _l3(folder))})
    efficiency = _efficiency_cpus(sysroot, online)
    isolated = _ids(parent / "isolated")
    description = _text(sysroot / "proc/cpuinfo")
    vendor = _field(description, "vendor_id|vendor|CPU implementer")
    return Machine(
        cpus=tuple(
            Cpu(
                id=id_,
                core=cores[id_],
                socket=sockets[id_],
                numa_node=node_of.get(id_),
                l3=caches.get(id_),
                efficiency=id_ in efficiency,
                isolated=id_ in isolated,
            )
            for id_ in online
        ),
        numa_nodes=nodes,
        offline_cpus=frozenset(folders.keys() - online.keys()),
        cpu_model=_field(description, "model name|cpu"),
        cpu_vendor=_ARM_IMPLEMENTERS.get(vendor, vendor),
        nodes_share_cpus=sum(map(len, members.values())) > len(node_of),
    )


def _read_nodes(
    sysroot: Path, online: Mapping[int, Path]
) -> tuple[tuple[NumaNode, ...], dict[int, frozenset[int]]]:
    """The NUMA nodes, and the CPUs of each. A kernel without NUMA has one, with everything."""
    parent = sysroot / "sys/devices/system/node"
    folders = _numbered(parent, "node")
    if not folders:
        only = NumaNode(
            id=0,
            memory_bytes=_total_memory(sysroot / "proc/meminfo"),
            huge_pages=_huge_pages(sysroot / "sys/kernel/mm/hugepages"),
            distances={0: LOCAL_DISTANCE},
        )
        return (only,), {0: frozenset(online)}
    # A row of distances has no ids. It follows the online nodes, or else the possible ones.
    columns = [list(folders), sorted(_ids(parent / "online")), sorted(_ids(parent / "possible"))]

    def distances(path: Path) -> dict[int, int]:
        row = _parse(path, _numbers)
        ids = next((ids for ids in columns if len(ids) == len(row)), range(len(row)))
        return {id_: distance for id_, distance in zip(ids, row, strict=True) if id_ in folders}

    nodes = tuple(
        NumaNode(
            id=id_,
            memory_bytes=_total_memory(folder / "meminfo"),
            huge_pages=_huge_pages(folder / "hugepages"),
            distances=distances(folder / "distance"),
        )
        for id_, folder in folders.items()
    )
    return nodes, _node_members(folders, online)


def _node_members(
    nodes: Mapping[int, Path], online: Mapping[int, Path]
) -> dict[int, frozenset[int]]:
    """The CPUs of each NUMA node: from its list or mask, or else from sysfs's symlinks."""

    def linked(id_: int, folder: Path) -> frozenset[int]:
        inward = (cpu for cpu, path in online.items() if id_ in _numbered(path, "node"))
        return frozenset([*_numbered(folder, "cpu"), *inward])

    def listed(_: int, folder: Path) -> frozenset[int]:
        return _ids(folder / "cpulist") or _mask(folder / "cpumap")

    for read in (listed, linked):
        members = {id_: read(id_, folder).intersection(online) for id_, folder in nodes.items()}
        if any(members.values()):
            return members
    return {min(nodes): frozenset(online)}


def _numbers(text: str) -> list[int]:
    if not re.fullmatch(r"(?:[0-9]{1,9}(?:\s+|$))*", text):
        raise ValueError(f"{text[:40]!r} is not a row of numbers")
    return [int(word) for word in text.split()]


def _total_memory(meminfo: Path) -> int:
    match = re.search(r"MemTotal:\s*([0-9]{1,15}) kB", _text(meminfo))
    return int(match[1]) * 1024 if match else 0


def _huge_pages(parent: Path) -> dict[str, int]:
    pools = {
        f"hugepages-{format_bytes(kib * 1024)}": kib * 1024 * _integer(folder / "nr_hugepages")
        for kib, folder in _numbered(parent, "hugepages-", "kB").items()
    }
    return {name: size for name, size in pools.items() if size > 0}


def _package(cpu: Path) -> Hashable:
    # Some firmware gives every package the same id, or -1, so the list of siblings comes first.
    siblings = _siblings(cpu, "package_cpus") or _siblings(cpu, "core_siblings")
    return siblings or _text(cpu / "topology/physical_package_id")


def _core(cpu: Path) -> Hashable:
    siblings = _siblings(cpu, "thread_siblings") or _siblings(cpu, "core_cpus")
    core_id = _text(cpu / "topology/core_id")
    return siblings or (core_id if core_id.isdigit() else cpu.name)


def _siblings(cpu: Path, name: str) -> frozenset[int]:
    return _ids(cpu / f"topology/{name}_list") or _mask(cpu / f"topology/{name}")


def _l3(cpu: Path) -> Hashable:
    for cache in reversed(_numbered(cpu / "cache", "index").values()):
        if _text(cache / "level") == "3":
            sharers = _ids(cache / "shared_cpu_list") or _mask(cache / "shared_cpu_map")
            return sharers or _text(cache / "id")
    return None


def _efficiency_cpus(sysroot: Path, online: Mapping[int, Path]) -> frozenset[int]:
    if performance := _ids(sysroot / "sys/devices/cpu_core/cpus"):
        return frozenset(online.keys() - performance)
    for measure in ("cpu_capacity", "cpufreq/cpuinfo_max_freq"):
        speeds = {id_: _integer(folder / measure) for id_, folder in online.items()}
        threshold = max(speeds.values()) * _EFFICIENCY_SPEED
        if slower := frozenset(id_ for id_, speed in speeds.items() if 0 < speed < threshold):
            return slower
    return frozenset()


def _number(keys: Mapping[int, Key]) -> dict[int, int]:
    """Number the distinct keys from 0, in order of their lowest CPU."""
    numbers: dict[Key, int] = {}
    return {cpu: numbers.setdefault(key, len(numbers)) for cpu, key in keys.items()}


def _numbered(parent: Path, prefix: str, suffix: str = "") -> dict[int, Path]:
    try:
        names = [entry.name for entry in parent.iterdir()]
    except OSError:
        return {}
    matches = filter(None, (re.fullmatch(f"{prefix}([0-9]{{1,9}}){suffix}", n) for n in names))
    return dict(sorted((int(match[1]), parent / match[0]) for match in matches))


def _field(cpuinfo: str, names: str) -> str:
    match = re.search(rf"^(?:{names})[ \t]*:(.*)", cpuinfo, re.MULTILINE)
    return " ".join(match[1].split()) if match else ""


def _ids(path: Path) -> frozenset[int]:
    # Some kernels print a set that they never made as "(null)".
    return _parse(path, lambda text: parse_cpulist("" if text == "(null)" else text))


def _mask(path: Path) -> frozenset[int]:
    bits = _parse(path, lambda text: int(text.replace(",", "") or "0", 16))
    return frozenset(id_ for id_ in range(min(bits.bit_length(), MAX_ID + 1)) if bits >> id_ & 1)


def _integer(path: Path) -> int:
    """0 where the kernel has no figure, which cpufreq spells "<unknown>"."""
    text = _text(path)
    return int(text) if re.fullmatch("[0-9]{1,18}", text) else 0


T = TypeVar("T")


def _parse(path: Path, parse: Callable[[str], T]) -> T:
    try:
        return parse(_text(path))
    except ValueError as error:
        raise ConfigError(f"cannot read {path}: {error}") from error


def _text(path: Path) -> str:
    """Empty for a file that this kernel lacks. Some kernels end a file with NUL."""
    try:
        with path.open("rb") as file:
            return file.read(MAX_FILE_BYTES).decode(errors="replace").strip("\0 \t\r\n")
    except OSError:
        return ""
