"""Follows what decisions depend on: the machine, the inventory, and others who set cpusets."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import structlog

from bayplan.common.aio.latest import Latest
from bayplan.common.errors import ConfigError
from bayplan.hardware.inventory.live import InForce
from bayplan.hardware.inventory.placement import PlacementConfig
from bayplan.hardware.topology import Machine, read_machine
from bayplan.orm.decide.announcer import Announcer
from bayplan.orm.enforce.cgroups import CgroupTree, PodCgroup
from bayplan.orm.settings import Settings
from bayplan.orm.state.node_state import NodeState
from bayplan.orm.state.workloads import Workloads
from bayplan.placement import Settings as PlannerSettings

REREAD_MACHINE_SECONDS = 60.0
log = structlog.get_logger()


def usable_machine(settings: Settings, tree: CgroupTree) -> Machine:
    """The machine, less the CPUs that `kubepods` is denied. Blocks; raises ConfigError."""
    machine = read_machine(settings.sysroot)
    allowed = tree.allowed("cpus") or machine.cpu_ids
    cpus = tuple(cpu for cpu in machine.cpus if cpu.id in allowed)
    return replace(machine, cpus=cpus or machine.cpus)


@dataclass(eq=False)
class LiveConfig:
    """Keeps the state's machine, settings and mode in step with the node and its inventory."""

    settings: Settings
    inventory: Latest[InForce]
    state: NodeState
    workloads: Workloads
    tree: CgroupTree
    announcer: Announcer
    kubelet_manager: Latest[str]

    def __post_init__(self) -> None:
        self.changes = Latest("")
        """Holds `rival` as of the last pass."""
        self._cpus_seen: object = None
        self._reread_at = 0.0
        self._configure(self.state.machine)

    @property
    def rival(self) -> str:
        """Says who else sets cpusets on this node, so that the ORM must not; blank if nobody."""
        if other := self.workloads.foreign_instance():
            return self.kubelet_manager.value or (
                f"kubelet or another NRI plugin chose the cpuset of container {other.id[:12]}"
            )
        return self.kubelet_manager.value

    @property
    def mode(self) -> str:
        return "observe" if self.rival else self.placement.mode

    @property
    def placement(self) -> PlacementConfig:
        return self.inventory.value.inventory.placement

    def _configure(self, machine: Machine) -> None:
        steering = self.placement.interrupts == "steer"
        self.state.configure(
            machine, PlannerSettings.from_config(self.placement), steering=steering
        )

    async def refresh(self) -> None:
        machine = await asyncio.to_thread(self._read)
        if machine and machine != self.state.machine:
            log.info("the machine has changed", cpus=len(machine.cpus))
        self._configure(machine or self.state.machine)
        if (rival := self.rival) and not self.changes.value:
            self.announcer.observing(rival)
        self.changes.set(rival)

    def apply(self, scan: Mapping[str, PodCgroup] | None = None) -> None:
        """Put the inventory in force. If the mode has changed, running containers become exempt."""
        self._configure(self.state.machine)
        state, workloads, mode = self.state, self.workloads, self.mode
        exempt = state.exempt
        if scan is not None:
            exempt &= {cgroup.id for pod in scan.values() for cgroup in pod.containers}
        # A lost checkpoint also counts as a change. The reconciler then adopts pinned containers.
        if mode != state.mode and mode != "observe":
            exempt |= {
                each.id
                for uid in workloads.uids()
                for each in workloads.running(uid)
                if not (each.guarded or state.placement(uid, each.name))
            }
        state.set_mode(mode, exempt)
        if mode == "claims":
            state.note_offered()

    def _read(self) -> Machine | None:
        """The machine, if its CPUs have changed or it has not been read for a while."""
        online, machine = None, None
        with suppress(OSError):
            online = (self.settings.sysroot / "sys/devices/system/cpu/online").read_bytes()
        cpus = online, self.tree.allowed("cpus")
        if cpus != self._cpus_seen or time.monotonic() > self._reread_at:
            with suppress(ConfigError):  # A CPU may go offline in the middle of the reading.
                machine = usable_machine(self.settings, self.tree)
                self._cpus_seen, self._reread_at = cpus, time.monotonic() + REREAD_MACHINE_SECONDS
        return machine
