"""What NVIDIA's driver says in /proc. It puts nothing in sysfs that ties /dev/nvidiaN to a GPU."""

import re
from typing import NamedTuple

from bayplan.hardware.host import Host

KIND = "nvidia.com/gpu"
GPUS = "/proc/driver/nvidia/gpus"
DRIVER_VERSION = "/sys/module/nvidia/version"
VERSIONED_LIBRARY = re.compile(r"/libnvidia-ml\.so\.([0-9]+(?:\.[0-9]+)+)$")
GPU_NODE = re.compile("/dev/nvidia[0-9]+")
CONTROL_NODES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")
SLICE_NODES = "/dev/nvidia-caps/"
"""A MIG slice has nodes of its own here, beside those of its GPU."""


class Gpu(NamedTuple):
    """One GPU that the driver has."""

    address: str
    node: str
    uuid: str
    """Empty until the driver has opened the GPU."""
    model: str


def gpus(host: Host) -> list[Gpu]:
    found = []
    for address in host.proc_names(GPUS):
        text = host.proc_text(f"{GPUS}/{address}/information")
        uuid = re.search(r"(?m)^GPU UUID:\s*(GPU-[-\w]+)\s*$", text)
        if minor := re.search(r"(?m)^Device Minor:\s*([0-9]+)", text):
            model = re.search(r"(?m)^Model:[ \t]*(?!Unknown)(\S.*)", text)
            texts = (match[1].strip() if match else "" for match in (uuid, model))
            found.append(Gpu(address.lower(), f"/dev/nvidia{minor[1]}", *texts))
    return found


def address_of_node(host: Host, path: str) -> str:
    """The PCI address behind /dev/nvidiaN; empty for any other path."""
    if not GPU_NODE.fullmatch(path):
        return ""
    return next((gpu.address for gpu in gpus(host) if gpu.node == path), "")
