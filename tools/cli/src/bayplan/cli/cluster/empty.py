"""One machine with no pods, offering what its services would publish on a current cluster."""

from collections import Counter
from collections.abc import Iterable

from bayplan.cli.machine.survey import Survey
from bayplan.common.kube.objects import AnyObject
from bayplan.dra.classes import EXTENDED_RESOURCES_SINCE, DeviceClass
from bayplan.dra.driver import Features, SliceDevice
from bayplan.dra.publish.slices import slice_contents
from bayplan.dra.slices import pools_of
from bayplan.dra.snapshot import Snapshot
from bayplan.dra_driver.offer import build_offer
from bayplan.dra_driver.publish.entries import device_classes, slice_devices
from bayplan.dra_driver.settings import DEFAULT_DRIVER_NAME
from bayplan.hardware.catalog import Catalog
from bayplan.orm.claims.driver import numa_device
from bayplan.placement import Settings, claimable, cpu_step
from bayplan.placement.grants import CLAIMS_DRIVER
from bayplan.scheduling import Node, Scheduler
from bayplan.scheduling.admission import GivenDevice, SimulatedNode

_FEATURES = Features(taints=True, consumable_capacity=True, shared_counters=True)


def empty_machine(found: Survey, settings: Settings) -> SimulatedNode:
    """As in mode all, unless the inventory has mode claims. It offers CPUs to claims in both."""
    entries = [entry for entry in found.entries if entry.devices is not None]
    by_dra = {each.resource.name: each for each in entries if each.resource.expose == "dra"}
    devices = slice_devices(build_offer(Catalog(by_dra), withheld={}), (), _FEATURES)
    published = device_classes((each.resource for each in by_dra.values()), DEFAULT_DRIVER_NAME)
    classes = [DeviceClass(c.name, (c.selector,), c.extended_resource) for c in published]
    classes.append(DeviceClass(CLAIMS_DRIVER, (f'device.driver == "{CLAIMS_DRIVER}"',)))
    step = cpu_step(found.machine, settings)
    cpus = [numa_device(each, step) for each in claimable(found.machine, settings) if each.cpus]
    snapshot = Snapshot(
        pools=pools_of(_slices(DEFAULT_DRIVER_NAME, devices) + _slices(CLAIMS_DRIVER, cpus)),
        classes={each.name: each for each in classes},
        minor=EXTENDED_RESOURCES_SINCE,
    )
    free, allocatable = Counter[GivenDevice](), dict[str, int]()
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


def _slices(driver: str, devices: Iterable[SliceDevice]) -> list[AnyObject]:
    contents = slice_contents(devices, driver=driver, version="v1", features=_FEATURES)
    pool = {"name": "machine", "resourceSliceCount": len(contents)}
    return [AnyObject(spec=each | {"driver": driver, "pool": pool}) for each in contents]
