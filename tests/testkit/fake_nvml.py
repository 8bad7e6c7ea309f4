"""Builds and steers fake_nvml.c, which stands in for NVIDIA's library."""

import ctypes
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pytest

NAME = "libnvidia-ml.so.1"
_SWITCHES = (
    *("init_error", "lost", "remap_failed", "xid", "wait_error", "mig_gpu"),
    *("has_limits", "forgets_limits", "list_error", "hung_gpu"),
)


def build_nvml(path):
    if not shutil.which("cc"):
        pytest.skip("the stand-in for NVML needs a C compiler")
    source = Path(__file__).with_suffix(".c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", f"-Wl,-soname,{NAME}", "-o", path, source], check=True
    )
    return path


class Library:
    def __init__(self):
        self._folder = tempfile.TemporaryDirectory()
        self.path = build_nvml(Path(self._folder.name, NAME))
        self._loaded = ctypes.CDLL(self.path)

    def __getitem__(self, name):
        return ctypes.c_int.in_dll(self._loaded, name).value

    def set(self, **values):
        for name, value in values.items():
            ctypes.c_int.in_dll(self._loaded, name).value = value

    def source(self, more=""):
        return f"nvml: {{library: {self.path}, {more}}}"


_library = cache(Library)


def loaded_nvml():
    """The one that this process has, since NVIDIA's bindings keep the first. Nothing is wrong."""
    _library().set(**dict.fromkeys(_SWITCHES, 0))
    return _library()


def uses_gpu(mebibytes, *, gpu=1, percent=0, folder="/tmp"):
    """A shell command after which the shell uses so much. Its children must close descriptor 9."""
    return f"exec 9> {folder}/uses-{gpu}-{mebibytes}-{percent}"
