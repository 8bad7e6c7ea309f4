"""From a resource's devices and their holders to the list that kubelet gets. No I/O."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from bayplan.api.report.v1 import devices_pb2
from bayplan.api.report.v1.types_pb2 import DOOR_DEVICE_PLUGIN
from bayplan.device_plugin.listing import DeviceList
from bayplan.hardware.catalog import Entry
from bayplan.hardware.device import Device, device_id_of, replica_ids
from bayplan.hardware.host import Host
from bayplan.hardware.scan import completed
from bayplan.hardware.sources.count import Count

GONE = "it was unplugged, or is no longer in the inventory"


def keeping_held(entry: Entry, held: Collection[str]) -> Entry:
    """A count that shrinks gives up its free ids first."""
    source, devices = entry.resource.source, entry.devices
    if not isinstance(source, Count) or not devices or not held:
        return entry
    held_ids = set(map(device_id_of, held))
    if held_ids <= {device.id for device in devices}:
        return entry
    found = {device.id: device for device in devices}
    kept = source.devices(len(devices), keep=held_ids)
    return replace(
        entry, devices=tuple(found.get(d.id) or completed(d, entry.resource, Host()) for d in kept)
    )


def advertised(
    devices: Sequence[Device], replicas: int, withheld: Mapping[str, str], held: Collection[str]
) -> DeviceList:
    """An id that a pod holds stays in the list, unhealthy, after its device has gone."""
    listed = {
        id_: replace(device, fault=withheld[device.id]) if device.id in withheld else device
        for device in devices
        for id_ in replica_ids(device.id, replicas)
    }
    gone = {
        id_: Device(id=device_id_of(id_), fault=GONE) for id_ in sorted(held) if id_ not in listed
    }
    for id_ in _crowded_out(listed, replicas, held):
        fault = f"pods still hold replicas beyond the {replicas} that it now has"
        listed[id_] = replace(listed[id_], fault=listed[id_].fault or fault)
    try:
        return DeviceList(listed | gone)
    except ValueError:
        return DeviceList(listed)  # Ids that another plugin left behind need not fit.


def _crowded_out(listed: Collection[str], replicas: int, held: Collection[str]) -> Iterator[str]:
    """After `replicas` was lowered: a free id for each held one that is no longer listed."""
    beyond = Counter(device_id_of(id_) for id_ in held if id_ not in listed)
    for device_id, count in beyond.items():
        if device_id not in listed:
            continue
        ids = replica_ids(device_id, replicas)
        free = [id_ for id_ in ids if id_ not in held]
        # With too many holders already, kubelet must not pass on the id of one that ends.
        yield from free[-count:] if len(free) >= count else ids


def reported(resource: str, devices: DeviceList) -> list[devices_pb2.Device]:
    return [
        devices_pb2.Device(
            resource=resource,
            id=id_,
            physical_id=device.id,
            door=DOOR_DEVICE_PLUGIN,
            healthy=device.healthy,
            health_reason=device.fault,
            numa_node=device.numa_node,
            attributes={
                name: str(value).lower() if isinstance(value, bool) else str(value)
                for name, value in device.attributes.items()
            },
        )
        for id_, device in devices.devices.items()
    ]
