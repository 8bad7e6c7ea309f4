"""What AMD's compute driver, kfd, says about GPUs and their partitions.

The driver makes eight render nodes for a card that can be partitioned. All but the first are on
platform devices, and only kfd's topology says which of them are in use, and on which card.
"""

from typing import NamedTuple

from bayplan.hardware.host import Host

COMPUTE_NODE = "/dev/kfd"
PARTITION_FOLDER = "/amdgpu_xcp"
_TOPOLOGY = "/sys/devices/virtual/kfd/kfd/topology/nodes"


class Partition(NamedTuple):
    """A whole GPU, or one partition of it."""

    render_node: str
    address: str
    """Of its card."""
    memory_bytes: int


def partitions(host: Host) -> list[Partition]:
    found = []
    for name in host.names(_TOPOLOGY):
        known = _properties(host, f"{_TOPOLOGY}/{name}")
        if minor := known.get("drm_render_minor"):
            # The lowest three bits, which would be the PCI function, number the partition.
            place = known.get("location_id", 0)
            address = f"{known.get('domain', 0):04x}:{place >> 8:02x}:{place >> 3 & 31:02x}.0"
            memory = _properties(host, f"{_TOPOLOGY}/{name}/mem_banks/0").get("size_in_bytes", 0)
            found.append(Partition(f"/dev/dri/renderD{minor}", address, memory))
    return found


def partition_at(host: Host, path: str) -> Partition | None:
    real = host.resolve(path)
    return next((each for each in partitions(host) if each.render_node == real), None)


def _properties(host: Host, folder: str) -> dict[str, int]:
    rows = (line.partition(" ") for line in host.read(f"{folder}/properties").splitlines())
    return {name: int(value) for name, _, value in rows if value.isdecimal()}
