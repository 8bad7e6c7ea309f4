"""One machine with no pods, offering what its services would publish on a current cluster."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from bayplan.cli.machine.survey import ScannedMachine
from bayplan.common.kube.objects import AnyObject
from bayplan.dra.classes import EXTENDED_RESOURCES_SINCE, DeviceClass
from bayplan.dra.driver import Features, SliceDevice
from bayplan.dra.slices import pools_of
from bayplan.dra.snapshot import Snapshot
from bayplan.hardware.scan import Entry
from bayplan.placement import Settings, claimable, cpu_step
from bayplan.placement.grants import CLAIMS_DRIVER
from bayplan.scheduling import Node, Scheduler
from bayplan.scheduling.admission import GivenDevice, SimulatedNode

if TYPE_CHECKING:
    from bayplan.dra_driver.offer import Offer

_FEATURES = Features(taints=True, consumable_capacity=True, shared_counters=True)
Published = tuple[list[AnyObject], list[DeviceClass]]


def empty_machine(
    found: ScannedMachine, settings: Settings, *, with_cpus: bool = True
) -> SimulatedNode:
    """As in mode all, unless the inventory has mode claims. `with_cpus` offers CPUs to claims."""
    entries = [entry for entry in found.entries if entry.devices is not None]
    by_dra = [each for each in entries if each.resource.expose == "dra"]
    drivers = [_devices(by_dra)] if by_dra else []
    drivers += [_cpus(found, settings)] if with_cpus else []
    snapshot = Snapshot(
        pools=pools_of(each for slices, _ in drivers for each in slices),
        classes={each.name: each for _, classes in drivers for each in classes},
        minor=EXTENDED_RESOURCES_SINCE,
    )
    free = Counter[GivenDevice]()
    # A limit gets none of a DRA resource, unless a class serves its name.
    allocatable = {entry.resource.name: 0 for entry in by_dra}
    for entry in (each for each in entries if each.resource.expose != "dra"):
        name, replicas = entry.resource.name, entry.resource.replicas
        healthy = [GivenDevice(name, d.id, d.numa_node) for d in entry.devices or () if d.healthy]
        free.update(dict.fromkeys(healthy, replicas))
        allocatable[name] = len(healthy) * replicas
    return SimulatedNode(
        scheduler=Scheduler(snapshot),
        node=Node("machine", allocatable=allocatable),
        machine=found.machine,
        settings=settings,
        mode="claims" if found.inventory.placement.mode == "claims" else "all",
        plugin_devices=free,
    )


# The services are slow to import, so each is loaded only for a plan that needs it.


def devices_behind(found: ScannedMachine) -> dict[tuple[str, str], list[tuple[str, str]]]:
    """By the resource and id of each share and group: those of the devices that it stands for."""
    if not any(each.resource.shares or each.resource.together for each in found.entries):
        return {}
    offer = _offer([each for each in found.entries if each.resource.expose == "dra"])
    behind: dict[tuple[str, str], list[tuple[str, str]]] = {
        (name, each.device.id): [each.key]
        for each in offer.devices.values()
        for name, _, _ in each.resource.names
    }
    for group in offer.groups.values():
        behind[group.resource.name, str(group.attributes["id"])] = [m.key for m in group.members]
    return behind


def _offer(entries: Sequence[Entry]) -> "Offer":
    from bayplan.dra_driver.offer import build_offer
    from bayplan.hardware.catalog import Catalog

    return build_offer(Catalog({each.resource.name: each for each in entries}), withheld={})


def _devices(entries: Sequence[Entry]) -> Published:
    from bayplan.dra_driver.publish.entries import device_classes, slice_devices
    from bayplan.dra_driver.settings import DEFAULT_DRIVER_NAME as DRIVER

    classes = device_classes((each.resource for each in entries), DRIVER)
    slices = _slices(DRIVER, slice_devices(_offer(entries), (), _FEATURES))
    return slices, classes


def _cpus(found: ScannedMachine, settings: Settings) -> Published:
    from bayplan.orm.claims.driver import CPU_CLASS, numa_device

    step = cpu_step(found.machine, settings)
    devices = [numa_device(each, step) for each in claimable(found.machine, settings) if each.cpus]
    return _slices(CLAIMS_DRIVER, devices), [CPU_CLASS]


def _slices(driver: str, devices: Iterable[SliceDevice]) -> list[AnyObject]:
    from bayplan.dra.publish.slices import slice_contents

    contents = slice_contents(devices, driver=driver, version="v1", features=_FEATURES)
    pool = {"name": "machine", "resourceSliceCount": len(contents)}
    return [AnyObject(spec=each | {"driver": driver, "pool": pool}) for each in contents]
