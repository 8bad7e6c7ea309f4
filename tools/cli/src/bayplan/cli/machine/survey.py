"""A machine and its inventory, as `topology` and `plan` read them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from bayplan.cli.machine.example import opened
from bayplan.cli.machine.picture import DrawnDevice
from bayplan.cli.output import warn
from bayplan.common.errors import ConfigError
from bayplan.hardware.inventory import Inventory, load_inventory
from bayplan.hardware.scan import Entry, scan_inventory
from bayplan.hardware.topology import Machine, read_machine


@dataclass(frozen=True)
class Survey:
    machine: Machine
    inventory: Inventory
    entries: Sequence[Entry]

    def data(self) -> dict[str, object]:
        machine = self.machine
        return {
            "cpus": [
                {"id": c.id, "core": c.core, "socket": c.socket, "numa_node": c.numa_node}
                | {"l3": c.l3, "efficiency": c.efficiency, "isolated": c.isolated}
                for c in machine.cpus
            ],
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


def survey(sysroot: Path, config: Path | None, labels: Sequence[str]) -> Survey:
    if faulty := [label for label in labels if "=" not in label]:
        raise ConfigError(f"--label {faulty[0]!r} must be written KEY=VALUE")
    inventory = load_inventory(config) if config else Inventory()
    inventory = inventory.for_node(dict(label.split("=", 1) for label in labels))
    with opened(sysroot) as root:
        found = Survey(read_machine(root), inventory, scan_inventory(inventory, root))
    for entry in found.entries:
        if entry.error:
            warn(entry.error)
    return found
