"""Runs in an image's build: writes the bytecode of /layer, since a pod cannot write its own.

With --with-python it also adds the virtual environment, and the standard library's bytecode.
"""

import compileall
import py_compile
import sys
import sysconfig
import venv
from importlib.util import cache_from_source
from pathlib import Path
from py_compile import PycInvalidationMode

LAYER = "/layer"
NEVER_IMPORTED = {"ensurepip", "idlelib", "lib2to3", "site-packages", "test", "tkinter"}

compileall.compile_dir(
    LAYER,
    stripdir=LAYER,
    prependdir="/",
    quiet=1,
    invalidation_mode=PycInvalidationMode.UNCHECKED_HASH,
)
if "--with-python" in sys.argv:
    venv.create(f"{LAYER}/opt/bayplan", symlinks=True)
    for source in Path(sysconfig.get_path("stdlib")).rglob("*.py"):
        if NEVER_IMPORTED.isdisjoint(source.parts):
            # Checked, as the other architecture's base may have other sources.
            py_compile.compile(
                str(source),
                LAYER + cache_from_source(source),
                invalidation_mode=PycInvalidationMode.CHECKED_HASH,
            )
