"""MIG slices. Each lists its GPU's device node in the CDI spec, beside nodes of its own."""

from collections.abc import Collection

from bayplan.hardware.cdi import SpecDevice, read_devices
from bayplan.hardware.host import Host
from bayplan.hardware.sources import nvidia


def is_slice(device: SpecDevice) -> bool:
    return any(path.startswith(nvidia.SLICE_NODES) for path in device.node_paths)


def slices_of(paths: Collection[str], listed: Collection[SpecDevice]) -> list[SpecDevice]:
    """The slices of the GPUs that have these device nodes."""
    gpus = set(filter(nvidia.GPU_NODE.fullmatch, paths))
    return [each for each in listed if is_slice(each) and gpus & each.node_paths] if gpus else []


def slices_behind(host: Host, hardware: frozenset[str]) -> frozenset[str]:
    """Hardware names for the slices of a whole GPU, so that no resource offers them beside it."""
    if not any(map(nvidia.GPU_NODE.fullmatch, hardware)):
        return frozenset()
    if "mig" not in host.cache:
        noted = len(host.notes)
        host.cache["mig"] = read_devices(host, nvidia.KIND)
        del host.notes[noted:]  # The resource may have nothing to do with CDI.
    slices = slices_of(hardware, host.cache["mig"])
    return frozenset(f"cdi:{each.qualified_name}" for each in slices)
