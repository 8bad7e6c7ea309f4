"""A device, and what a container is given with it."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

import xxhash

Attribute = str | int | bool
Door = Literal["device-plugin", "dra"]

MAX_ID_LENGTH = 56
"""Kubelet allows 63 characters, and a replica's number takes the rest."""
NO_NAMES = frozenset[str]()
"""Shared, since each empty set takes 216 bytes and a resource may have 100,000 devices."""
BINDING = "binding:"
"""Begins the item of `Device.numbers` that changes when a network card's driver is bound anew."""
_REPLICA = re.compile(r"::[0-9]+$")


@dataclass(frozen=True, slots=True)
class DeviceNode:
    """A file in /dev that a container is given."""

    host_path: str
    """May be a symlink."""
    container_path: str
    permissions: str = "rw"
    file_mode: int | None = None
    """This and the owner apply to the container's node, and only CDI can set them."""
    uid: int | None = None
    gid: int | None = None


@dataclass(frozen=True, slots=True)
class Mount:
    """A path of the host that is bind-mounted into a container."""

    host_path: str
    container_path: str
    read_only: bool = False


_Placed = TypeVar("_Placed", DeviceNode, Mount)


@dataclass(frozen=True, slots=True, kw_only=True)
class Device:
    """One physical device, or one group that is handed out together. Replicas come later."""

    id: str
    """Unique within its resource, and the same after a replug or a reboot."""
    nodes: tuple[DeviceNode, ...] = ()
    mounts: tuple[Mount, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    """See `container_env` for how the variables of several devices combine."""
    cdi_names: tuple[str, ...] = ()
    """Devices of a vendor's own CDI specs: nvidia.com/gpu=0."""
    attributes: Mapping[str, Attribute] = field(default_factory=dict)
    """pciBusID and pcieRoot, where present, become Kubernetes' standard attributes."""
    numa_node: int | None = None
    fault: str = ""
    """Why it is unhealthy; empty when it is not."""
    hardware: frozenset[str] = frozenset()
    """Names of what this device alone holds, whichever resource or source found it: the real paths
    of its nodes, pci:ADDRESS, usb:PORT. Left empty, it becomes the real paths of all its nodes."""
    still_works: bool = False
    """The fault keeps new pods off the device, but one that holds it has lost nothing."""
    numbers: frozenset[str] = frozenset()
    """The major and minor (c188:0) of each device node in `hardware` that a container gets. The
    scan fills these in; a source gives at most a `BINDING`."""
    proofs: frozenset[str] = frozenset()
    """For each of its nodes that is a symlink: a file that is gone after a replug.
    The scan fills them in."""
    links: Mapping[str, str] = field(default_factory=dict)
    """Where each node's symlink led at the scan, which fills them in. It may have moved since."""
    busy: str = ""
    """Why something else seems to be using it. It is withheld, unless a pod holds it."""
    nodes_by_cdi: str = ""
    """A CDI device with the same nodes. It is used in their place, unless a path must move."""
    pcie_path: tuple[str, ...] = ()
    """Its root complex, each bridge above it, and its address. The scan fills it in."""

    @property
    def healthy(self) -> bool:
        return not self.fault

    @property
    def lost(self) -> bool:
        """Whether a pod that holds it can no longer use it."""
        return bool(self.fault) and not self.still_works

    @property
    def label(self) -> str:
        return readable_name(self.id, str(self.attributes.get("fullId", "")))

    def with_fault(self, fault: str, *, still_works: bool = False) -> "Device":
        return replace(self, fault=fault, still_works=still_works and not self.lost)


def readable_name(id_: str, full_id: str) -> str:
    """For a person: the id, unless that is only the end of a long name and a hash."""
    return full_id.rpartition("/")[2] or id_


def short_id(name: str) -> str:
    """The name, if kubelet takes it as an id. Otherwise its end and a hash of the whole name."""
    raw = name.encode(errors="surrogateescape")
    if len(name) <= MAX_ID_LENGTH and re.fullmatch("[!-~]+", name) and not _REPLICA.search(name):
        return name
    tail = re.sub("[^!-~]", "_", name)[13 - MAX_ID_LENGTH :]
    return f"{tail}-{xxhash.xxh3_64_hexdigest(raw)[:12]}"


def replica_ids(device_id: str, replicas: int) -> list[str]:
    """The first keeps the device's own id, so a change of `replicas` renames nothing."""
    return [device_id, *(f"{device_id}::{number}" for number in range(1, replicas))]


def device_id_of(replica_id: str) -> str:
    return _REPLICA.sub("", replica_id)


def container_env(devices: Iterable[Device]) -> dict[str, str]:
    """The variables of all the devices of one container.

    {index} in a name is the device's position. Where several set one name, JSON objects are
    merged, and other values are joined with commas, each once.
    """
    values: dict[str, dict[str, None]] = {}
    for index, device in enumerate(devices):
        for name, value in device.env.items():
            values.setdefault(name.replace("{index}", str(index)), {})[value] = None
    return {name: _joined(list(each)) for name, each in values.items()}


def kept_apart(devices: Iterable[Device]) -> list[Device]:
    """For one container: two sticks that want /dev/zigbee get /dev/zigbee and /dev/zigbee.1."""
    sources: dict[str, str] = {}

    def placed(each: _Placed) -> _Placed:
        path, number = each.container_path, 0
        while sources.setdefault(path, each.host_path) != each.host_path:
            path = f"{each.container_path}.{(number := number + 1)}"
        return replace(each, container_path=path) if number else each

    def moved(device: Device) -> Device:
        nodes, mounts = tuple(map(placed, device.nodes)), tuple(map(placed, device.mounts))
        same = (nodes, mounts) == (device.nodes, device.mounts)
        return device if same else replace(device, nodes=nodes, mounts=mounts)

    return list(map(moved, devices))


def _joined(values: list[str]) -> str:
    if len(values) > 1 and all(value.startswith("{") for value in values):
        try:
            return json.dumps({k: v for value in values for k, v in json.loads(value).items()})
        except ValueError:
            pass
    return ",".join(values)


def fill(template: str, device: Device) -> str:
    """Replace {id}, {path} and {<attribute>}. Any other text in braces stays."""
    path = device.nodes[0].host_path if device.nodes else ""
    known = {**device.attributes, "id": device.id, "path": path}
    return re.sub(
        r"\{(\w+)\}", lambda match: attribute_text(known.get(match[1], match[0])), template
    )


def attribute_text(value: Attribute) -> str:
    """As the inventory spells it: true, not True."""
    return str(value).lower() if isinstance(value, bool) else str(value)
