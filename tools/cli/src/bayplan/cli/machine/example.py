"""A made-up server for `--sysroot example`, so that the CLI has something to show on any system."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bayplan.common.cpulist import format_cpulist
from bayplan.common.errors import ConfigError

EXAMPLE = Path("example")
SOCKETS, CORES_PER_SOCKET, CORES_PER_CACHE = 2, 8, 4
MEMORY_KIB, HUGE_PAGES = 64 << 20, 2048
# (bus, NUMA node, device id, class): two accelerators on node 1, and a network card on node 0.
PCI_DEVICES = (
    (0x17, 0, 0x0002, 0x020000),
    (0x97, 1, 0x0001, 0x120000),
    (0xB1, 1, 0x0001, 0x120000),
)
PCI_VENDOR = 0xFFF0


@contextmanager
def opened(sysroot: Path) -> Iterator[Path]:
    """A real folder called "example" wins over the made-up machine."""
    if (sysroot / "sys").is_dir():
        yield sysroot
    elif sysroot == EXAMPLE:
        with tempfile.TemporaryDirectory(prefix="bayplan-example-") as folder:
            _write(Path(folder))
            yield Path(folder)
    else:
        raise ConfigError(f"there is no {sysroot / 'sys'}; {_advice(sysroot)}")


def _advice(sysroot: Path) -> str:
    if sysroot.is_file():
        return "--sysroot takes a folder, so unpack an archive first"
    near = [sysroot.absolute().parent] * (sysroot.name == "sys") + sorted(sysroot.glob("*"))
    if meant := next((p for p in near if os.path.isdir(p / "sys/devices/system/cpu")), None):
        return f"try `--sysroot {meant}`"
    return "give --sysroot the folder that holds a Linux machine's sys/, or try `--sysroot example`"


def _write(root: Path) -> None:
    for name, content in _files():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    (root / "sys/bus/pci/devices").mkdir(parents=True)
    for device in root.glob("sys/devices/pci*/*"):
        target = f"../../../devices/{device.parent.name}/{device.name}"
        (root / "sys/bus/pci/devices" / device.name).symlink_to(target)


def _files() -> Iterator[tuple[str, object]]:
    cores = SOCKETS * CORES_PER_SOCKET

    def threads(core: int, neighbours: int) -> str:
        first = core - core % neighbours
        return format_cpulist(
            id_ + n for id_ in range(first, first + neighbours) for n in (0, cores)
        )

    yield "proc/cpuinfo", "model name : Example server"
    for cpu in range(2 * cores):
        folder, core = f"sys/devices/system/cpu/cpu{cpu}", cpu % cores
        yield f"{folder}/topology/core_cpus_list", threads(core, 1)
        yield f"{folder}/topology/package_cpus_list", threads(core, CORES_PER_SOCKET)
        yield f"{folder}/cache/index3/level", 3
        yield f"{folder}/cache/index3/shared_cpu_list", threads(core, CORES_PER_CACHE)
    for node in range(SOCKETS):
        folder = f"sys/devices/system/node/node{node}"
        yield f"{folder}/cpulist", threads(node * CORES_PER_SOCKET, CORES_PER_SOCKET)
        yield f"{folder}/distance", " ".join("10" if n == node else "21" for n in range(SOCKETS))
        yield f"{folder}/meminfo", f"Node {node} MemTotal: {MEMORY_KIB} kB"
        yield f"{folder}/hugepages/hugepages-2048kB/nr_hugepages", HUGE_PAGES
    for bus, node, device, class_ in PCI_DEVICES:
        folder = f"sys/devices/pci0000:{bus:02x}/0000:{bus:02x}:00.0"
        yield f"{folder}/vendor", f"{PCI_VENDOR:#06x}"
        yield f"{folder}/device", f"{device:#06x}"
        yield f"{folder}/class", f"{class_:#08x}"
        yield f"{folder}/numa_node", node
