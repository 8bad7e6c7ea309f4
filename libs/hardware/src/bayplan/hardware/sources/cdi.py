"""`cdi`: the devices of a vendor's own CDI specs."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, ClassVar

from bayplan.hardware.cdi import SPEC_FOLDERS, SpecDevice, parse_kind, read_devices
from bayplan.hardware.device import Attribute, Device
from bayplan.hardware.host import Host
from bayplan.hardware.sources.fields import AbsolutePath
from bayplan.hardware.sources.sysfs import Locality, node_locality


@dataclass(frozen=True)
class Cdi:
    shorthand: ClassVar = "kind"
    kind: Annotated[str, parse_kind]
    """vendor/class, as in the spec: nvidia.com/gpu."""
    names: tuple[str, ...] = ()
    """Only the devices with these names, or any other name of theirs."""
    folders: tuple[AbsolutePath, ...] = SPEC_FOLDERS
    """Where the specs are, lowest priority first."""

    def scan(self, host: Host) -> Iterator[Device]:
        aliases: defaultdict[object, list[SpecDevice]] = defaultdict(list)
        for each in read_devices(host, self.kind, self.folders):
            if each.name == "all":
                host.note(f"{each.qualified_name} is left out: it stands for the others")
            else:
                aliases[each.node_paths or json.dumps(each.edits, sort_keys=True)].append(each)
        users: defaultdict[str, list[frozenset[str]]] = defaultdict(list)
        for same in aliases.values():
            for path in same[0].node_paths:
                users[path].append(same[0].node_paths)
        for same in aliases.values():
            if self.names and not any(each.name in self.names for each in same):
                host.note(f"{same[0].qualified_name} is not in names")
                continue
            # A node that several devices list, as MIG slices list their GPU, belongs to none but
            # the one that the others only add to: the whole GPU.
            nodes = same[0].node_paths
            own = sorted(path for path in nodes if all(nodes <= other for other in users[path]))
            yield _device(host, same, own)


def _device(host: Host, aliases: list[SpecDevice], own_nodes: list[str]) -> Device:
    # A UUID is the longest of a device's names, and the one that survives a renumbering.
    device = max(aliases, key=lambda each: (len(each.name), each.name))
    places = (node_locality(host, path) for path in own_nodes)
    numa_node, where = next((each for each in places if each.attributes), Locality(None, {}))
    attributes: dict[str, Attribute] = {"cdiName": device.name, **where}
    if device.kind.endswith("/gpu"):
        attributes["type"] = "gpu"
    if device.name.startswith(("GPU-", "MIG-")):
        attributes["uuid"] = device.name
    return Device(
        id=device.name,
        cdi_names=(device.qualified_name,),
        attributes=attributes,
        numa_node=numa_node,
        fault=device.fault,
        hardware=frozenset(
            [*(f"cdi:{each.qualified_name}" for each in aliases), *map(host.resolve, own_nodes)]
        ),
    )
