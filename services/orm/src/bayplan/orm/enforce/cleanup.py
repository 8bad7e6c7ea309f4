"""The uninstall: gives containers their CPUs back, and leaves nothing behind."""

import asyncio
from contextlib import suppress

import structlog

from bayplan.common.errors import ConfigError
from bayplan.common.files import file_lock
from bayplan.common.kubelet.layout import KubeletLayout
from bayplan.common.kubelet.pod_resources import PodResourcesClient
from bayplan.common.reports.view import report_socket
from bayplan.hardware.inventory.live import last_good_path
from bayplan.orm.enforce.cgroups import CgroupTree, OwnCgroupError
from bayplan.orm.enforce.cpusets import Cpusets
from bayplan.orm.enforce.interrupts import Interrupts
from bayplan.orm.enforce.kubelet_managers import KubeletManagers
from bayplan.orm.enforce.systemd import DropIns
from bayplan.orm.plugins.registration import remove_sockets
from bayplan.orm.settings import Settings
from bayplan.orm.state.records import Confinement, StoredState
from bayplan.orm.state.store import Store

STOP_SECONDS = 30.0
log = structlog.get_logger()


async def clean_up(settings: Settings) -> None:
    """Undo all that the ORM did. After a ConfigError the state is kept, for another try."""
    layout = KubeletLayout(settings.kubelet_dir)
    async with PodResourcesClient(layout.pod_resources_socket) as client:
        await (managers := KubeletManagers(client)).ask()
    folder = report_socket(settings.run_dir, "orm").parent
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        async with asyncio.timeout(STOP_SECONDS) as waiting, file_lock(folder / "writer.lock"):
            waiting.reschedule(None)
            await asyncio.to_thread(_undo, settings, kubelet_pins=bool(managers.static.value))
            # The folder stays: the device plugin has it mounted, and would not see a new one.
            for file in folder.iterdir():
                file.unlink()
    except TimeoutError:
        raise ConfigError("an ORM is still running on this node; stop it first") from None


def _undo(settings: Settings, *, kubelet_pins: bool) -> None:
    store = Store(settings.state_dir, settings.run_dir)
    state = store.load()
    narrowed = state is None or state.narrowed
    cpusets = Cpusets(settings)
    try:
        for controller in (cpusets, Interrupts(settings)) if narrowed else ():
            controller.stand_down()
    except OSError as error:
        raise ConfigError(f"a change to the node cannot be undone: {error}") from None
    if narrowed and not kubelet_pins:
        count = _give_back(cpusets.tree, cpusets.drop_ins, state or StoredState())
        log.info("containers have every CPU again", changed=count)
    try:
        store.remove()
        last_good_path(settings.state_dir, "orm").unlink(missing_ok=True)
        remove_sockets(settings.registration_socket.parent)
    except OSError as error:
        raise ConfigError(f"cannot remove {error.filename}: {error.strerror}") from None
    for folder in (settings.registration_socket.parent, settings.run_dir / "plugin-socks"):
        with suppress(OSError):
            folder.rmdir()


def _give_back(tree: CgroupTree, drop_ins: DropIns, state: StoredState) -> int:
    cpus, mems = tree.allowed("cpus"), tree.allowed("mems")
    if not cpus or not mems:
        if state.narrowed:
            raise ConfigError(f"--cgroup-root: there is no cpuset hierarchy at {tree.root}")
        return 0
    exclusive = {frozenset(c.cpus) for pod in state.pods for c in pod.decision.containers if c.cpus}
    changed, failures = 0, []
    for cgroup in (each for pod in (tree.scan() or {}).values() for each in pod.containers):
        try:
            # The pod's quota stays lifted: each of its containers has one of its own.
            if quota := 1000 * len(cgroup.cpus) if cgroup.cpus in exclusive else 0:
                tree.limit(cgroup.path, quota)
            # It outlasts the ORM: systemd would otherwise pin the container as it was created.
            drop_ins.record(cgroup.path, Confinement(cpus, mems, quota_millis=quota))
            if (cgroup.cpus or cpus, cgroup.mems or mems) != (cpus, mems):
                tree.confine(cgroup, cpus, mems)
                changed += 1
        except OwnCgroupError:
            continue  # This container, which ends with the uninstall.
        except OSError as error:
            if tree.exists(cgroup):
                failures.append(f"{cgroup.path}: {error.strerror}")
    drop_ins.remove_ended()
    if failures:
        raise ConfigError(
            f"{len(failures)} cgroups could not be changed; the first is {failures[0]}"
        )
    return changed
