"""Loads NVML, NVIDIA's management library. Nothing else imports its bindings."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from bayplan.hardware.cdi import installed_kinds, read_devices
from bayplan.hardware.host import Host

NAME = "libnvidia-ml.so.1"
NODE_ROOT = Path("/proc/1/root")
"""The node's files, as a privileged pod with `hostPID` sees them."""


class NvmlUnavailableError(Exception):
    """The library is not there or does not start, as before the driver has been loaded."""


class NvmlNotInstalledError(NvmlUnavailableError):
    """The Python bindings are not installed."""


@contextmanager
def nvml_session(library: str = "") -> Iterator[Any]:
    """Gives the module `pynvml`, started. It blocks. Sessions may overlap, also across threads.

    `library` is the path of libnvidia-ml.so.1, if neither the loader nor a CDI spec has it.
    """
    try:
        import pynvml
    except ImportError:
        advice = "it needs NVIDIA's bindings: pip install 'bayplan[nvml]'"
        raise NvmlNotInstalledError(advice) from None
    try:
        _load(library)  # The bindings then find it, already loaded, by name.
        pynvml.nvmlInit()
    except (OSError, pynvml.NVMLError) as error:
        raise NvmlUnavailableError(f"NVML does not start: {error}") from None
    try:
        yield pynvml
    finally:
        pynvml.nvmlShutdown()


def memory_attributes(nvml: Any, gpu: Any) -> dict[str, int]:
    """All of a GPU's memory, and what the driver keeps of it; neither if it has the system's."""
    found = {}
    with suppress(nvml.NVMLError_NotSupported, nvml.NVMLError_FunctionNotFound):
        found["memoryBytes"] = nvml.nvmlDeviceGetMemoryInfo(gpu).total
        found["reservedMemoryBytes"] = nvml.nvmlDeviceGetMemoryInfo(
            gpu, nvml.nvmlMemory_v2
        ).reserved
    return found


def _load(library: str) -> None:
    """The library must be the driver's own version, so no image can bring it."""
    try:
        ctypes.CDLL(library or NAME)
    except OSError:
        if library:
            raise
        if not (given := next(_given_to_containers(Host(NODE_ROOT)), None)):
            advice = "run nvidia-ctk cdi generate on the node, and add the gpu component"
            raise OSError(f"{NAME} is not found; {advice}") from None
        ctypes.CDLL(str(given))


def _given_to_containers(node: Host) -> Iterator[Path]:
    for kind in sorted(kind for kind in installed_kinds(node) if "nvidia" in kind):
        for device in read_devices(node, kind):
            for path in device.needed_mounts:
                if "/libnvidia-ml.so." in path and node.stat(path):
                    yield node.path(path)
