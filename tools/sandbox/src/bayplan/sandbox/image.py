"""The one image that a sandbox starts with: static busybox, as pause container and workload."""

import hashlib
import io
import json
import platform
import tarfile
from collections.abc import Mapping
from pathlib import Path

from bayplan.sandbox.errors import run
from bayplan.sandbox.options import IMAGE

IDLE = ["/bin/sh", "-c", "trap 'exit 0' TERM INT; sleep 2147483647 & wait"]
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def write_image(
    busybox: Path, archive: Path, *, name: str = IMAGE, files: Mapping[str, Path] | None = None
) -> None:
    """In the format of `docker save`. `files` are added, by their paths in the image."""
    layer = _layer(busybox, files or {})
    config = {
        "architecture": _ARCHITECTURES.get(platform.machine(), platform.machine()),
        "os": "linux",
        "config": {"Env": ["PATH=/bin"], "Cmd": IDLE},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
    with tarfile.open(archive, "w") as tar:
        _add(tar, "layer.tar", layer)
        _add(tar, "config.json", json.dumps(config).encode())
        _add(tar, "manifest.json", json.dumps(manifest).encode())


def _layer(busybox: Path, files: Mapping[str, Path]) -> bytes:
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as tar:
        _add(tar, "bin", type=tarfile.DIRTYPE)
        _add(tar, "tmp", type=tarfile.DIRTYPE, mode=0o1777)
        _add(tar, "bin/busybox", busybox.read_bytes())
        for applet in sorted(set(run([busybox, "--list"]).split()) - {"busybox"}):
            _add(tar, f"bin/{applet}", type=tarfile.SYMTYPE, linkname="busybox")
        for path, source in files.items():
            _add(tar, path.lstrip("/"), source.read_bytes())
    return content.getvalue()


def _add(tar: tarfile.TarFile, name: str, content: bytes = b"", **attributes: object) -> None:
    entry = tarfile.TarInfo(name)
    entry.size, entry.mode = len(content), 0o755
    for attribute, value in attributes.items():
        setattr(entry, attribute, value)
    tar.addfile(entry, io.BytesIO(content))
