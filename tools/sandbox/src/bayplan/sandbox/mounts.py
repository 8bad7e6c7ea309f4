"""mount(2), for a process in a mount namespace of its own."""

import ctypes
import os
import tempfile
from pathlib import Path

READ_ONLY, REMOUNT, BIND, RECURSIVE, SHARED = 0x1, 0x20, 0x1000, 0x4000, 0x100000


def mount(
    source: str | Path, target: Path, kind: str = "", *, flags: int = 0, options: str = ""
) -> None:
    words = [os.fsencode(word) for word in (source, target, kind)]
    call_libc("mount", *words, ctypes.c_ulong(flags), os.fsencode(options))


def unmount(target: Path) -> None:
    call_libc("umount", os.fsencode(target))


def bind(source: Path, target: Path) -> None:
    mount(source, target, flags=BIND | RECURSIVE)


def set_flags(target: Path, flags: int) -> None:
    """Of this one mount, and not of the file system, which the host may have mounted too."""
    mount("none", target, flags=REMOUNT | BIND | flags)


def shadow(file: Path, text: str) -> None:
    """Show `text` in place of a file, if there is one. /run must be private already."""
    if file.exists():
        Path("/run/shadows").mkdir(exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir="/run/shadows", delete=False) as stand_in:
            stand_in.write(text)
        os.chmod(stand_in.name, 0o644)
        bind(Path(stand_in.name), file)


def call_libc(function: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        number = ctypes.get_errno()
        paths = " ".join(os.fsdecode(each) for each in arguments if isinstance(each, bytes))
        raise OSError(number, f"{function} {paths}: {os.strerror(number)}")
