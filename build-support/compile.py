"""Runs in an image's build: writes the bytecode of /layer, since a pod cannot write its own.

With --with-python it also adds the virtual environment, and the standard library's bytecode. That
layer is compiled as by -OO, which spares each service the libraries' docstrings. The others are
not, so bayplan's code and a user's packages keep theirs, and their assertions.
"""

import py_compile
import sys
import sysconfig
import venv
from importlib.util import cache_from_source
from pathlib import Path
from py_compile import PycInvalidationMode

LAYER = "/layer"
NEVER_IMPORTED = {"ensurepip", "idlelib", "lib2to3", "site-packages", "test", "tkinter"}
WITH_PYTHON = "--with-python" in sys.argv


def compile_file(source: Path, mode: PycInvalidationMode) -> None:
    installed = str(source).removeprefix(LAYER)
    bytecode, level = LAYER + cache_from_source(installed), 2 if WITH_PYTHON else 0
    py_compile.compile(str(source), bytecode, installed, optimize=level, invalidation_mode=mode)


for source in Path(LAYER).rglob("*.py"):
    compile_file(source, PycInvalidationMode.UNCHECKED_HASH)
if WITH_PYTHON:
    venv.create(f"{LAYER}/opt/bayplan", symlinks=True)
    for source in Path(sysconfig.get_path("stdlib")).rglob("*.py"):
        if NEVER_IMPORTED.isdisjoint(source.parts):
            # Checked, as the other architecture's base may have other sources.
            compile_file(source, PycInvalidationMode.CHECKED_HASH)
