"""Loads NVML, NVIDIA's management library. Nothing else imports its bindings."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class NvmlUnavailableError(Exception):
    """The library is not there or does not start, as before the driver has been loaded."""


class NvmlNotInstalledError(NvmlUnavailableError):
    """The Python bindings are not installed."""


@contextmanager
def nvml_session(library: str = "") -> Iterator[Any]:
    """Gives the module `pynvml`, started. It blocks. Sessions may overlap, also across threads.

    `library` is the path of libnvidia-ml.so.1, where the loader does not find it by name.
    """
    try:
        import pynvml
    except ImportError:
        advice = "it needs NVIDIA's bindings: pip install 'bayplan[nvml]'"
        raise NvmlNotInstalledError(advice) from None
    try:
        if library:
            ctypes.CDLL(library)  # The bindings then find it, already loaded, by name.
        pynvml.nvmlInit()
    except (OSError, pynvml.NVMLError) as error:
        raise NvmlUnavailableError(f"NVML does not start: {error}") from None
    try:
        yield pynvml
    finally:
        pynvml.nvmlShutdown()
