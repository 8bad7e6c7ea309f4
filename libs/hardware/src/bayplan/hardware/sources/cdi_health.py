"""Whether a vendor's CDI spec still fits the machine.

A spec is written once. A reboot may then renumber the nodes, a driver upgrade replaces the
libraries, and a second tool may write another spec for the same cards.
"""

from collections.abc import Sequence

from bayplan.hardware.cdi import SpecDevice
from bayplan.hardware.host import Host, device_number
from bayplan.hardware.sources import nvidia
from bayplan.hardware.sources.device_nodes import is_missing, why_unusable
from bayplan.hardware.sources.sysfs import nodes_locality


def why_stale(host: Host, device: SpecDevice) -> str:
    """Why its device nodes are gone, or lead to another card; empty if they are fine."""
    return _out_of_date(device, _node_problem(host, device) or _gpu_problem(host, device))


def why_libraries_are_stale(host: Host, device: SpecDevice) -> str:
    """Why a new container could not use it. One that runs keeps the libraries that it has."""
    return _out_of_date(device, _mount_problem(host, device) or _version_problem(host, device))


def _out_of_date(device: SpecDevice, reason: str) -> str:
    return f"{device.file} is out of date: {reason}" if reason else ""


def _node_problem(host: Host, device: SpecDevice) -> str:
    found = {path: host.stat(path) for path in device.needed_nodes}
    for path, number in device.needed_nodes.items():
        status = found[path]
        if number:
            # The runtime makes this node from the number, whatever the host has.
            now = device_number(status)
            if now and number not in (now, now[1:]):
                return f"{path} is now {now}, not {number}"
        elif not status and path.startswith("/dev/") and any(found.values()):
            return f"{path} does not exist"
        elif problem := why_unusable(host, [path]):
            return problem
    return ""


def _mount_problem(host: Host, device: SpecDevice) -> str:
    """Judged only if some mount is there: a pod is not usually shown the host's libraries."""
    paths = [path for path in device.needed_mounts if path.startswith("/")]
    missing = [path for path in paths if is_missing(host, path)]
    return f"{missing[0]} does not exist" if missing and any(map(host.stat, paths)) else ""


def _version_problem(host: Host, device: SpecDevice) -> str:
    """NVIDIA's libraries work only with their own version of the driver, which a pod can see."""
    for path in device.needed_mounts:
        library = nvidia.VERSIONED_LIBRARY.search(path)
        if library and (loaded := host.read(nvidia.DRIVER_VERSION)) not in ("", library[1]):
            return f"it has the libraries of driver {library[1]}, but {loaded} is loaded"
    return ""


def _gpu_problem(host: Host, device: SpecDevice) -> str:
    """Every node of one NVIDIA GPU must still lead to that GPU."""
    nodes = [path for path in device.node_paths if nvidia.GPU_NODE.fullmatch(path)]
    if len(nodes) != 1 or not (gpus := nvidia.gpus(host)):
        return ""
    if not (gpu := next((each for each in gpus if each.node == nodes[0]), None)):
        return f"the driver has no GPU behind {nodes[0]}"
    if device.name.startswith("GPU-") and gpu.uuid not in ("", device.name):
        return f"{gpu.node} is now {gpu.uuid}"
    for path in sorted(device.node_paths):
        if (address := address_of(host, path)) not in ("", gpu.address):
            return f"{path} belongs to {address}, not to {gpu.address}"
    return ""


def named_twice(host: Host, devices: Sequence[SpecDevice]) -> dict[str, str]:
    """A fault for each device whose card a later spec file names too, by the device's name.

    Within one file, devices that share a card are taken to be parts of it.
    """
    faults: dict[str, str] = {}
    owners: dict[str, SpecDevice] = {}
    for device in reversed(devices):
        cards = card_nodes(host, device)
        rivals = [path for path in cards if owners.get(path, device).file != device.file]
        if rivals:
            other = owners[rivals[0]]
            faults[device.name] = (
                f"{other.file} names {rivals[0]} too, as {other.name}; remove the older spec"
            )
        else:
            owners |= dict.fromkeys(cards, device)
    return faults


def card_nodes(host: Host, device: SpecDevice) -> list[str]:
    """The nodes that tell it from other devices, unlike a control node such as /dev/kfd."""
    paths = sorted(device.node_paths)
    return [path for path in paths if path.startswith(nvidia.SLICE_NODES)] or [
        path
        for path in paths
        if path.startswith("/dev/dri/") or nvidia.GPU_NODE.fullmatch(path) or address_of(host, path)
    ]


def address_of(host: Host, path: str) -> str:
    return str(nodes_locality(host, [path]).attributes.get("pciBusID", ""))
