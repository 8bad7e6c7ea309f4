"""Which pod holds which CPUs and memory on this node."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from bayplan.common.aio.latest import Latest
from bayplan.common.cpulist import parse_cpulist
from bayplan.hardware.topology import Machine
from bayplan.orm.state.records import (
    CPUSET_PROPERTIES,
    Allocations,
    Confinement,
    PodRecord,
    Reservation,
    StoredState,
)
from bayplan.placement import (
    ContainerPlacement,
    Holdings,
    NumaGrant,
    Settings,
    claimable,
    reserved_cpus,
    shared_cpus,
)

MAX_OWED_REMOVALS = 1024


class NodeState:
    """Holds every pod's record, and answers what is free and where each container belongs.

    Anyone may read the attributes, which `StoredState` describes; only the methods change them.
    No method waits, so no two decisions can see the same CPU as free.
    """

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.settings = Settings()
        self.steering = False
        """Whether the inventory asks for interrupts to be steered."""
        self.changes = Latest(None)
        self.restore(StoredState())

    def restore(self, stored: StoredState) -> None:
        self.mode, self.narrowed, self.exempt = stored.mode, stored.narrowed, stored.exempt
        self.plugins: Mapping[str, tuple[str, ...]] = stored.plugins
        self.never_offered = stored.never_offered
        self._set_records({record.uid: record for record in stored.pods})

    def stored(self) -> StoredState:
        return StoredState(
            mode=self.mode,
            narrowed=self.narrowed,
            exempt=self.exempt,
            pods=tuple(self.records.values()),
            plugins=dict(self.plugins),
            never_offered=self.never_offered,
        )

    # Changes.

    def commit(self, record: PodRecord) -> None:
        if record != self.records.get(record.uid):
            self.narrowed |= record.decision.admitted
            self._set_records({**self.records, record.uid: record})

    def release(self, uid: str) -> None:
        self._set_records({key: record for key, record in self.records.items() if key != uid})

    def configure(self, machine: Machine, settings: Settings, *, steering: bool) -> None:
        if (machine, settings, steering) != (self.machine, self.settings, self.steering):
            self.machine, self.settings, self.steering = machine, settings, steering
            self.changes.touch()

    def set_mode(self, mode: str, exempt: frozenset[str]) -> None:
        if (mode, exempt) != (self.mode, self.exempt):
            self.mode, self.exempt = mode, exempt
            self.changes.touch()

    def note_offered(self) -> None:
        """The scheduler may allocate whatever is not reserved now."""
        now = Reservation(self.reserved_cpus, tuple(self.settings.reserved_memory))
        if (least := now & (self.never_offered or now)) != self.never_offered:
            self.never_offered = least
            self.changes.touch()

    def note_widened(self) -> None:
        """Every container has all of its CPUs back."""
        self.narrowed = False
        self.changes.touch()

    def expect_plugins(self, names: Iterable[str]) -> None:
        self._set_plugins({name: self.plugins.get(name, ()) for name in names})

    def owe_removal(self, plugin: str, uid: str) -> None:
        """Note that the resource plugin must be told of the pod's end."""
        if uid not in (owed := self.plugins.get(plugin, ())):
            self._set_plugins({**self.plugins, plugin: (*owed, uid)[-MAX_OWED_REMOVALS:]})

    def settle_removal(self, plugin: str, uid: str) -> None:
        if uid in (owed := self.plugins.get(plugin, ())):
            self._set_plugins({**self.plugins, plugin: tuple(each for each in owed if each != uid)})

    def _set_plugins(self, plugins: Mapping[str, tuple[str, ...]]) -> None:
        if plugins != self.plugins:
            self.plugins = plugins
            self.changes.touch()

    def _set_records(self, records: Mapping[str, PodRecord]) -> None:
        self.records = records
        self.holdings = _holdings_of(records.values())
        self.changes.touch()

    # Questions.

    @property
    def shared_cpus(self) -> frozenset[int]:
        return shared_cpus(self.machine, self.holdings)

    @property
    def reserved_cpus(self) -> frozenset[int]:
        return reserved_cpus(self.machine, self.settings)

    @property
    def offers(self) -> tuple[NumaGrant, ...]:
        """What claims may take of each NUMA node: not what pods hold from an earlier mode."""
        if self.mode != "claims":
            return ()
        unclaimed = _holdings_of(record for record in self.records.values() if not record.by_claim)
        taken = Holdings(unclaimed.cpus, (*unclaimed.memory, *self.holdings.overreach))
        return claimable(self.machine, self.settings, taken)

    @property
    def settings_once_offered(self) -> Settings:
        """The settings, without the reservations that were made after claims were offered."""
        if not (least := self.never_offered):
            return self.settings
        least &= Reservation(self.reserved_cpus, tuple(self.settings.reserved_memory))
        return replace(self.settings, reserved_cpus=least.cpus, reserved_memory=least.memory)

    def others(self, uid: str) -> Holdings:
        """What every pod but this one holds."""
        if uid not in self.records:
            return self.holdings
        return _holdings_of(record for record in self.records.values() if record.uid != uid)

    def placement(self, uid: str, container: str) -> ContainerPlacement | None:
        return record.placement(container) if (record := self.records.get(uid)) else None

    def confinement(self, uid: str, container: str) -> Confinement:
        """What the container's cgroup should say. One that holds nothing is in the shared pool."""
        if not (placed := self.placement(uid, container)):
            return Confinement(self.shared_cpus)
        cpus, mems = _plugin_cpusets(self.records[uid].allocations.get(container, {}))
        own = self.machine.cpu_ids.intersection(placed.cpus)
        nodes = frozenset(node.id for node in self.machine.numa_nodes)
        return Confinement(
            own or cpus & self.shared_cpus or self.shared_cpus,
            nodes.intersection(placed.memory_nodes or mems),
            exclusive=bool(own),
            quota_millis=0 if own else 1000 * len(placed.cpus),
        )


def _holdings_of(records: Iterable[PodRecord]) -> Holdings:
    return Holdings.of(record.decision for record in records)


def _plugin_cpusets(allocations: Allocations) -> list[frozenset[int]]:
    results = {each.oci_property: each.result for each in allocations.values() if each.result}
    return [parse_cpulist(results.get(name, "")) for name in CPUSET_PROPERTIES]
