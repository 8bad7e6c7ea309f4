"""Keeps a container with a CPU claim from starting unless the ORM has pinned it.

NRI fails open: the runtime skips a plugin that is away or late. So Prepare gives the container a
CDI device, which fails closed in two ways.

- Its spec exists only while the ORM is connected to the runtime. Without it the container is not
  created, and kubelet tries again.
- A killed ORM leaves the spec behind. So the device mounts a path that cannot exist, and the ORM
  replaces that mount as it pins the container. Otherwise the container's start fails.
"""

from pathlib import Path

from bayplan.common.aio.latest import Latest
from bayplan.hardware.cdi import build_spec, write_spec
from bayplan.orm.nri.messages import GUARD_PATH
from bayplan.placement.grants import CLAIMS_DRIVER

# Both names reach the pod's events when the guard stops a container.
_KIND, _DEVICE = f"{CLAIMS_DRIVER}/claim", "waits-for-bayplan-orm"
_NOWHERE = "/proc/bayplan-orm-did-not-pin-this-container"
CDI_NAME = f"{_KIND}={_DEVICE}"
REWRITE_SECONDS = 10.0


def spec_file(cdi_root: Path) -> Path:
    return cdi_root / f"{CLAIMS_DRIVER}-guard.json"


async def keep_spec(cdi_root: Path, connected: Latest[bool], trouble: Latest[str]) -> None:
    """Keep the spec in place for as long as the runtime is connected, and this runs."""
    mount = {"hostPath": _NOWHERE, "containerPath": GUARD_PATH, "options": ["bind", "ro"]}
    file, spec = spec_file(cdi_root), build_spec(_KIND, {_DEVICE: {"mounts": [mount]}})
    try:
        async for pinning in connected.watch(repeat_after=REWRITE_SECONDS):
            try:
                write_spec(file, spec) if pinning else file.unlink(missing_ok=True)
                trouble.set("")
            except OSError as error:
                trouble.set(f"{file} cannot be written: {error.strerror}")
    finally:
        if not trouble.value:
            file.unlink(missing_ok=True)
