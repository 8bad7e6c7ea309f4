"""Keeps a container with a CPU claim from starting unless the ORM has pinned it.

NRI fails open: the runtime skips a plugin that is away or late. So Prepare gives the container a
CDI device, which fails closed in three ways. In the first two the container is not created, and
kubelet tries again.

- Its spec exists only while the ORM is connected to the runtime.
- A killed ORM leaves the spec behind. So the device has a node that exists only while the ORM does.
- An ORM that hangs, or dies during the creation, passes both. So the device mounts a path that
  cannot exist, and the ORM replaces that mount as it pins the container. Otherwise the start fails,
  or, where that would end the pod, a `sentinel` fails the creation.
"""

from pathlib import Path

from bayplan.common.aio.latest import Latest, changes_of
from bayplan.common.kube.client import Json
from bayplan.hardware.cdi import build_spec, write_spec
from bayplan.node.nri.liveness import forget_look_up, node_while_alive
from bayplan.orm.nri.messages import GUARD_PATH
from bayplan.orm.state.workloads import Workloads
from bayplan.placement.grants import CLAIMS_DRIVER

# Both names reach the pod's events when the guard stops a container.
_KIND, _DEVICE = f"{CLAIMS_DRIVER}/claim", "waits-for-bayplan-orm"
NOWHERE = "/proc/bayplan-orm-did-not-pin-this-container"
CDI_NAME = f"{_KIND}={_DEVICE}"
REWRITE_SECONDS = 10.0


def spec_file(cdi_root: Path) -> Path:
    return cdi_root / f"{CLAIMS_DRIVER}-guard.json"


async def keep_spec(cdi_root: Path, workloads: Workloads, trouble: Latest[str]) -> None:
    """Keep the spec in place for as long as the runtime is connected, and this runs."""
    file, connected, used = spec_file(cdi_root), workloads.runtime_connected, workloads.guard_used
    seen = used.version
    try:
        async for _ in changes_of(connected, used, repeat_after=REWRITE_SECONDS):
            try:
                if not connected.value:
                    file.unlink(missing_ok=True)
                elif not write_spec(file, _spec(workloads.own_pid)) and used.version != seen:
                    forget_look_up(file)
                seen = used.version
                trouble.set("")
            except OSError as error:
                trouble.set(f"{file} cannot be written: {error.strerror}")
    finally:
        if not trouble.value:
            file.unlink(missing_ok=True)


def _spec(pid: int) -> Json:
    mount = {"hostPath": NOWHERE, "containerPath": GUARD_PATH, "options": ["bind", "ro"]}
    return build_spec(_KIND, {_DEVICE: {"deviceNodes": [node_while_alive(pid)], "mounts": [mount]}})
