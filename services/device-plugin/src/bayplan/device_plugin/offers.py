"""From a resource's devices and their holders to kubelet's list, and to the report. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

from bayplan.api.report.v1 import devices_pb2
from bayplan.api.report.v1.types_pb2 import DOOR_DEVICE_PLUGIN
from bayplan.device_plugin.holders import HeldIds
from bayplan.device_plugin.listing import AdvertisedIds
from bayplan.hardware.catalog import Catalog, Entry
from bayplan.hardware.device import Device, attribute_text, device_id_of
from bayplan.hardware.host import Host
from bayplan.hardware.scan import completed
from bayplan.hardware.sources.count import Count
from bayplan.node.holder_watch import UNPLUGGED
from bayplan.node.ledger.records import DeviceKey
from bayplan.node.twins import TWIN

MAX_LISTED_DEVICES = 256
MOVED_TO_DRA = "its resource has moved to DRA; this id stays only for the pod that holds it"


@dataclass
class Served:
    """One resource, as it was when its files were last written."""

    entry: Entry
    withheld: Mapping[str, str]
    """The ledger's reasons, by device id."""
    found: Mapping[str, Device]
    """By device id, as the catalog has them."""
    ids: AdvertisedIds
    """As kubelet gets them, with CDI names in place of nodes, and as if no pod held any."""

    @cached_property
    def closes_working_devices(self) -> bool:
        """Whether a device is kept from new pods, although its holders may go on using it."""
        return bool(self.entry.cordons) or any(each.still_works for each in self.found.values())

    @cached_property
    def may_move(self) -> bool:
        """Whether a device is known by more than its path, so that another can take that path."""
        is_generic = self.entry.resource.may_overlap
        return any(
            device.numbers
            and device.nodes
            and (
                device.fault == TWIN
                or not (
                    (is_generic or "path" in device.attributes)
                    and device.hardware <= {node.host_path for node in device.nodes}
                )
            )
            for device in self.found.values()
        )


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


def with_holders(
    ids: AdvertisedIds,
    cordons: Mapping[str, str],
    held: HeldIds,
    *,
    unadmitted: Collection[str] | None = None,
) -> AdvertisedIds:
    """The list for kubelet, whose only way to keep an id from new pods is to call it unhealthy."""
    # An id that a pod holds stays in the list after its device has gone.
    exceptions = {
        id_: Device(id=device_id_of(id_), fault=UNPLUGGED)
        for id_ in sorted(held.all)
        if id_ not in ids
    }
    cordoned = {
        id_: replace(device, fault=f"it is cordoned: {reason}".removesuffix(": "))
        for id_, reason in cordons.items()
        if (device := ids.devices.get(id_)) and device.healthy
    }
    # While a held id is healthy, the scheduler binds a waiting pod the moment its holder has gone.
    # So it is healthy only where that is needed: until kubelet has admitted its pod after a
    # reboot, and while a free id would otherwise be counted against that pod.
    has_room = bool(cordoned) and any(
        device.healthy and device.id not in cordoned and id_ not in held.all
        for id_, device in ids.pairs()
    )
    exceptions |= {
        id_: ids[id_]
        for id_ in sorted(held.staying)
        if device_id_of(id_) in cordoned and id_ in ids
        if has_room or unadmitted is None or id_ in unadmitted
    }
    exceptions |= {
        id_: replace(ids[id_], fault="")
        for id_ in sorted(unadmitted or ())
        if id_ in ids and ids[id_].still_works
    }
    devices = {**ids.devices, **cordoned} if cordoned else ids.devices
    exceptions.update(_with_fewer_replicas(AdvertisedIds(devices, ids.replicas), held))
    return AdvertisedIds(devices, ids.replicas, exceptions)


def after_move(held: HeldIds, unadmitted: Collection[str] | None) -> AdvertisedIds:
    """The list of a resource that has moved to DRA. Kubelet admits a pod only to a healthy id."""
    faults = {id_: "" if id_ in (unadmitted or ()) else MOVED_TO_DRA for id_ in sorted(held.all)}
    devices = {id_: Device(id=device_id_of(id_), fault=fault) for id_, fault in faults.items()}
    return AdvertisedIds(exceptions=devices)


def _with_fewer_replicas(ids: AdvertisedIds, held: HeldIds) -> Iterator[tuple[str, Device]]:
    """After `replicas` was lowered: each held id beyond it takes the place of a free one."""
    beyond = defaultdict[str, list[str]](list)
    for id_ in sorted(held.all):
        if id_ not in ids and device_id_of(id_) in ids:
            beyond[device_id_of(id_)].append(id_)
    fault = f"pods still hold replicas beyond the {ids.replicas} that it now has"
    for device_id, extra in beyond.items():
        device = ids[device_id]
        closed = replace(device, fault=device.fault or fault)
        free = list(islice(_free(ids, device_id, held.all), len(extra)))
        if len(free) < len(extra):
            # With too many holders already, kubelet must not pass on the id of one that ends.
            yield from ((id_, closed) for id_ in (*ids.of_device(device_id), *extra))
        else:
            yield from ((id_, closed) for id_ in free)
            # The scheduler takes every holder from the healthy ids, so these must be among them.
            yield from ((id_, device if id_ in held.staying else closed) for id_ in extra)


def _free(ids: AdvertisedIds, device_id: str, taken: Collection[str]) -> Iterator[str]:
    """The last first: those are the least likely to be handed out soon."""
    return (id_ for id_ in ids.of_device(device_id, reverse=True) if id_ not in taken)


def devices_report(
    catalog: Catalog,
    lists: Mapping[str, AdvertisedIds],
    held: Mapping[str, Collection[str]] | None,
    withheld: Mapping[DeviceKey, str],
) -> devices_pb2.DevicesReport:
    """Every id has an entry. If `held` is given, one entry stands for a device's free replicas."""
    report = devices_pb2.DevicesReport(unmatched=catalog.unmatched)
    for name, ids in lists.items():
        entry = catalog.entries.get(name)
        is_count = entry is not None and isinstance(entry.resource.source, Count)
        listed = dict.fromkeys(ids, 0) if held is None else _few(ids, held[name], is_count=is_count)
        for id_, unlisted in listed.items():
            device = ids[id_]
            report.devices.add(
                resource=name,
                id=id_,
                physical_id=device.id,
                door=DOOR_DEVICE_PLUGIN,
                healthy=device.healthy,
                health_reason=device.fault,
                numa_node=device.numa_node,
                attributes={key: attribute_text(each) for key, each in device.attributes.items()},
                unlisted_ids=unlisted,
                hardware=sorted(device.hardware),
                withheld=withheld.get(DeviceKey(name, device.id), ""),
            )
    return report


def _few(ids: AdvertisedIds, held: Collection[str], *, is_count: bool) -> dict[str, int]:
    """The ids that get an entry, each with the number of other ids that it stands for."""
    named = dict.fromkeys(sorted(id_ for id_ in (*held, *ids.exceptions) if id_ in ids), 0)
    taken = Counter(device_id_of(id_) for id_ in named if ids.is_replica(id_))
    is_long = len(ids.devices) > MAX_LISTED_DEVICES
    standing_for: dict[Hashable, str] = {}
    free = Counter[str]()
    for device_id, device in ids.devices.items():
        if last := next(_free(ids, device_id, named), None):
            # A `count`, ours or generic-device-plugin's, makes devices that differ only in name.
            alike = (None if is_count else device.hardware, device.fault) if is_long else device_id
            free[standing_for.setdefault(alike, last)] += ids.replicas - taken[device_id]
    return named | {id_: count - 1 for id_, count in free.items()}
