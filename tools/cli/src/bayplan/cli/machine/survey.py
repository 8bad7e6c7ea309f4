"""A machine and its inventory, as `topology` and `plan` read them."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from bayplan.cli.machine.example import opened
from bayplan.cli.machine.picture import DrawnDevice
from bayplan.cli.output import warn
from bayplan.hardware.inventory import Inventory, load_inventory
from bayplan.hardware.scan import Entry, scan_inventory
from bayplan.hardware.topology import Machine, read_machine


@dataclass(frozen=True)
class ScannedMachine:
    """A machine's CPUs and NUMA nodes, and the devices that an inventory finds on it."""

    machine: Machine
    inventory: Inventory
    entries: Sequence[Entry]

    def data(self) -> dict[str, object]:
        machine = self.machine
        return {
            "cpus": list(map(asdict, machine.cpus)),
            "numa_nodes": [
                {
                    "id": node.id,
                    "cpus": sorted(machine.node_cpus.get(node.id, ())),
                    "memory_bytes": node.memory_bytes,
                    "distances": dict(node.distances),
                    "huge_pages": dict(node.huge_pages),
                }
                for node in machine.numa_nodes
            ],
            "offline_cpus": sorted(machine.offline_cpus),
            "devices": [
                {"resource": d.resource, "id": d.id, "healthy": d.healthy, "numa_node": d.numa_node}
                for d in self.drawn_devices({})
            ],
        }

    def drawn_devices(self, holders: Mapping[tuple[str, str], Sequence[str]]) -> list[DrawnDevice]:
        return [
            DrawnDevice(name, d.id, d.numa_node, holders.get((name, d.id), ()), d.healthy)
            for entry in self.entries
            for name in [entry.resource.name]
            for d in entry.devices or ()
        ]


def survey(sysroot: Path, config: Path | None, labels: Mapping[str, str]) -> ScannedMachine:
    inventory = (load_inventory(config) if config else Inventory()).for_node(labels)
    with opened(sysroot) as root:
        found = ScannedMachine(read_machine(root), inventory, scan_inventory(inventory, root))
    for entry in found.entries:
        if entry.error:
            warn(entry.error)
    return found
