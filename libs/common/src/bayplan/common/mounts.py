"""mount(2) and other calls of the C library's, which Python has no functions for."""

import ctypes
import os
from pathlib import Path

READ_ONLY, REMOUNT, BIND, RECURSIVE, SHARED = 0x1, 0x20, 0x1000, 0x4000, 0x100000
_DETACH = 2


def mount(
    source: str | Path, target: Path, kind: str = "", *, flags: int = 0, options: str = ""
) -> None:
    words = [os.fsencode(word) for word in (source, target, kind)]
    call_libc("mount", *words, ctypes.c_ulong(flags), os.fsencode(options))


def unmount(target: Path) -> None:
    call_libc("umount2", os.fsencode(target), _DETACH)


def bind(source: Path, target: Path) -> None:
    mount(source, target, flags=BIND | RECURSIVE)


def set_flags(target: Path, flags: int) -> None:
    """Of this one mount, and not of the file system, which the host may have mounted too."""
    mount("none", target, flags=REMOUNT | BIND | flags)


def call_libc(function: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        number = ctypes.get_errno()
        paths = " ".join(os.fsdecode(each) for each in arguments if isinstance(each, bytes))
        raise OSError(number, f"{function} {paths}: {os.strerror(number)}")
