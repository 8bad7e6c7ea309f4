"""A GPU's `model` and `memoryBytes`, for a device of any source that leads to one."""

from contextlib import suppress

from bayplan.hardware.device import Attribute, Device
from bayplan.hardware.host import Host
from bayplan.hardware.nvml_library import NvmlUnavailableError, memory_attributes, nvml_session
from bayplan.hardware.sources import amd, nvidia
from bayplan.hardware.sources.sysfs import PCI_DEVICES

Facts = dict[str, Attribute]


def gpu_facts(host: Host, device: Device) -> Facts:
    """Those that can be learnt. A MIG slice or a partition has its own memory, not its card's."""
    address = str(device.attributes["pciBusID"])
    driver = host.link_name(f"{PCI_DEVICES}/{address}/driver")
    if "memoryBytes" in device.attributes or driver not in _READERS:
        return {}
    facts = _READERS[driver](host, device, address)
    return {name: value for name, value in facts.items() if value}


def _nvidia(host: Host, device: Device, address: str) -> Facts:
    if not (gpu := next((each for each in nvidia.gpus(host) if each.address == address), None)):
        return {}
    is_slice = any(name.startswith(nvidia.SLICE_NODES) for name in device.hardware)
    uuid = str(device.attributes.get("uuid", "")) if is_slice else gpu.uuid
    # Starting NVML can take seconds, and a UUID's answer never changes.
    known: dict[str, Facts] = host.memory.setdefault("nvml", {})
    if uuid and uuid not in known:
        with suppress(NvmlUnavailableError), nvml_session() as nvml, suppress(nvml.NVMLError):
            handle = nvml.nvmlDeviceGetHandleByUUID(uuid)
            known[uuid] = {
                "model": nvml.nvmlDeviceGetName(handle),
                **memory_attributes(nvml, handle),
            }
    return known.get(uuid, {"model": gpu.model})


def _amd(host: Host, device: Device, address: str) -> Facts:
    folder = f"{PCI_DEVICES}/{address}"
    parts = [each for each in amd.partitions(host) if each.address == address]
    if len(parts) > 1:
        memory = sum(each.memory_bytes for each in parts if each.render_node in device.hardware)
    else:
        memory = _number(host, f"{folder}/mem_info_vram_total")
    return {"model": host.read(f"{folder}/product_name"), "memoryBytes": memory}


def _intel(host: Host, device: Device, address: str) -> Facts:
    folder = f"{PCI_DEVICES}/{address}"
    patterns = ("tile*/physical_vram_size_bytes", "drm/card*/lmem_total_bytes")
    files = (file for each in patterns for file in host.glob(f"{folder}/{each}"))
    return {"memoryBytes": sum(_number(host, file) for file in files)}


def _number(host: Host, file: str) -> int:
    text = host.read(file)
    with suppress(ValueError):
        return int(text, 16 if text.startswith("0x") else 10)
    return 0


_READERS = {"nvidia": _nvidia, "amdgpu": _amd, "xe": _intel, "i915": _intel}
