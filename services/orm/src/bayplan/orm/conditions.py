"""What the book is kept under: the machine, the operator's settings, and whether to act at all."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import msgspec
import structlog

from bayplan import placement
from bayplan.common.aio.latest import Latest
from bayplan.common.errors import ConfigError
from bayplan.hardware.inventory.live import InForce
from bayplan.hardware.topology import Machine, read_machine
from bayplan.orm.announcer import Announcer
from bayplan.orm.book import Book
from bayplan.orm.cgroups import CgroupTree, PodCgroup
from bayplan.orm.settings import Settings
from bayplan.orm.workloads import Workloads

REREAD_MACHINE_SECONDS = 60.0
_KUBELET_MANAGERS = {"cpu_manager_state": "CPU", "memory_manager_state": "memory"}
log = structlog.get_logger()


class _ManagerState(msgspec.Struct, rename="camel"):
    policy_name: str = ""


def static_kubelet_manager(settings: Settings) -> str:
    """Says which of kubelet's own managers sets cpusets; blank if neither does. Blocks."""
    for file, manager in _KUBELET_MANAGERS.items():
        with suppress(OSError, msgspec.MsgspecError):
            content = (settings.kubelet_dir / file).read_bytes()
            if msgspec.json.decode(content, type=_ManagerState).policy_name.lower() == "static":
                return f"kubelet's static {manager} manager is on"
    return ""


def usable_machine(settings: Settings, tree: CgroupTree) -> Machine:
    """Without the CPUs that kubelet's own cgroup is denied. Blocks; raises ConfigError."""
    machine = read_machine(settings.sysroot)
    allowed = tree.allowed("cpus") or machine.cpu_ids
    cpus = tuple(cpu for cpu in machine.cpus if cpu.id in allowed)
    return replace(machine, cpus=cpus or machine.cpus)


class Conditions:
    def __init__(
        self,
        settings: Settings,
        inventory: Latest[InForce],
        book: Book,
        workloads: Workloads,
        tree: CgroupTree,
        announcer: Announcer,
    ) -> None:
        self.inventory = inventory
        self.changes = Latest("")
        """Holds `rival` as of the last pass."""
        self._settings = settings
        self._book = book
        self._workloads = workloads
        self._tree = tree
        self._announcer = announcer
        self._kubelet_manager = ""
        self._cpus_seen: object = None
        self._reread_at = 0.0
        self.apply_settings()

    @property
    def rival(self) -> str:
        """Why someone else owns cpusets here; blank if nobody does."""
        if other := self._workloads.foreign_instance():
            return self._kubelet_manager or (
                f"kubelet or another NRI plugin chose the cpuset of container {other.id[:12]}"
            )
        return self._kubelet_manager

    @property
    def mode(self) -> str:
        return "observe" if self.rival else self.inventory.value.inventory.placement.mode

    def apply_settings(self) -> None:
        settings = placement.Settings.from_config(self.inventory.value.inventory.placement)
        if settings != self._book.settings:
            self._book.settings = settings
            self._book.changes.touch()

    async def refresh(self) -> None:
        self._kubelet_manager, machine = await asyncio.to_thread(self._read)
        if machine and machine != self._book.machine:
            log.info("the machine has changed", cpus=len(machine.cpus))
            self._book.machine = machine
            self._book.changes.touch()
        self.apply_settings()
        if (rival := self.rival) and not self.changes.value:
            self._announcer.observing(rival)
        self.changes.set(rival)

    def settle_mode(self, scan: Mapping[str, PodCgroup] | None = None) -> None:
        """A new mode is for new containers, so those that already run are noted as exempt."""
        book, workloads, mode = self._book, self._workloads, self.mode
        exempt = book.exempt
        if scan is not None:
            exempt &= {cgroup.id for pod in scan.values() for cgroup in pod.containers}
        # Lost state has no mode either. The reconciler then adopts those that it finds pinned.
        if mode != book.mode and mode != "observe":
            exempt |= {
                each.id
                for uid in workloads.uids()
                for each in workloads.instances(uid).values()
                if each.running and not book.placement(uid, each.name)
            }
        if (mode, exempt) != (book.mode, book.exempt):
            book.mode, book.exempt = mode, exempt
            book.changes.touch()

    def _read(self) -> tuple[str, Machine | None]:
        online, machine = None, None
        with suppress(OSError):
            online = (self._settings.sysroot / "sys/devices/system/cpu/online").read_bytes()
        cpus = online, self._tree.allowed("cpus")
        if cpus != self._cpus_seen or time.monotonic() > self._reread_at:
            with suppress(ConfigError):  # A CPU may go offline in the middle of the reading.
                machine = usable_machine(self._settings, self._tree)
                self._cpus_seen, self._reread_at = cpus, time.monotonic() + REREAD_MACHINE_SECONDS
        return static_kubelet_manager(self._settings), machine
