"""The limits on a cgroup's GPU memory that drivers keep themselves. Every call blocks."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from bayplan.hardware.device import Device
from bayplan.hardware.host import Host
from bayplan.node.usage.gpus import driver_of
from bayplan.node.usage.meter import MeterError
from bayplan.node.usage.nvml_meter import nvml_card

SetLimit = Callable[[str, int], None]
"""Limits the cgroup in a folder to so many bytes, and reads that back. Raises on any failure."""


def cgroup_limit(host: Host, device: Device, hierarchy: str) -> SetLimit | None:
    """None where the card's driver has no such limit. Raises MeterError."""
    if not os.path.exists(f"{hierarchy}/cgroup.controllers"):
        return None  # Both kinds need cgroup v2.
    if driver_of(host, device) == "nvidia":
        return partial(_set_nvml, device) if _has_nvml(device, hierarchy) else None
    regions = _dmem_regions(hierarchy, str(device.attributes.get("pciBusID")))
    return partial(_set_dmem, regions) if regions else None


def _has_nvml(device: Device, hierarchy: str) -> bool:
    """Only a missing function says no: the root cgroup has no limit, which may be an error."""
    if str(device.attributes.get("uuid")).startswith("MIG-"):
        return False
    with nvml_card(device) as (nvml, gpu):
        try:
            asked = nvml.c_nvmlGetMemoryLimits_v1_t(nameSpace=hierarchy)
            nvml.nvmlDeviceGetMemoryLimits_v1(gpu, asked)
        except nvml.NVMLError as error:
            return not isinstance(error, nvml.NVMLError_FunctionNotFound)
    return True


def _set_nvml(device: Device, folder: str, limit: int) -> None:
    with nvml_card(device) as (nvml, gpu):
        # A soft limit would be added to every ancestor, and stay there after the cgroup has gone.
        wanted = nvml.c_nvmlSetMemoryLimits_v1_t(nameSpace=folder, softLimit=0, hardLimit=limit)
        nvml.nvmlDeviceSetMemoryLimits_v1(gpu, wanted)
        kept = nvml.c_nvmlGetMemoryLimits_v1_t(nameSpace=folder)
        nvml.nvmlDeviceGetMemoryLimits_v1(gpu, kept)
    if kept.hardLimit != limit:
        raise MeterError(f"NVML was given a limit of {limit} bytes, and has {kept.hardLimit}")


def _dmem_regions(hierarchy: str, address: str) -> list[str]:
    """The card's own memory, such as drm/0000:03:00.0/vram0."""
    with suppress(OSError):
        listed = Path(hierarchy, "dmem.capacity").read_text()
        return re.findall(rf"(?m)^(\S*/{re.escape(address)}/vram[0-9]*) ", listed)
    return []


def _set_dmem(regions: list[str], folder: str, limit: int) -> None:
    file = Path(folder, "dmem.max")
    for region in regions:
        # The kernel takes one region in a write. Its file cannot be made, only opened.
        with file.open("r+") as opened:
            opened.write(f"{region} {limit}\n")
        if f"{region} {limit}" not in file.read_text().splitlines():
            raise MeterError(f"{file} did not keep the limit of {region}")
