"""One look at the machine: a source's devices, completed with what their resource adds."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from bayplan.common.errors import ConfigError, describe
from bayplan.hardware.device import Device, fill, short_id
from bayplan.hardware.host import Host
from bayplan.hardware.inventory import Inventory
from bayplan.hardware.inventory.resource import Resource
from bayplan.hardware.source import NotKnownYetError

KUBELET_LIST_BYTES = 4 << 20
MAX_IDS = 250_000
"""Of one resource, behind either door. No longer list could fit kubelet's."""


@dataclass(frozen=True)
class Entry:
    resource: Resource
    devices: tuple[Device, ...] | None = None
    """None while they are not known, which is not the same as there being none."""
    notes: tuple[str, ...] = ()
    """Why things did not match."""
    error: str = ""
    """What the operator must fix."""
    folders: frozenset[str] = field(default=frozenset(), compare=False)
    """The host's folders in which a change calls for another scan."""
    reads_files: bool = field(default=False, compare=False)
    """The scan depends on what is in files, where a change may make no event."""
    too_long: bool = False
    """The error is the size of the list."""


class _TooLongError(Exception):
    pass


def scan_resource(
    resource: Resource, sysroot: Path, *, news: object = None, earlier: Sequence[Device] = ()
) -> Entry:
    """Blocks. Whatever a source raises becomes the entry's error."""
    host = Host(sysroot, resource=resource.name, news=news, earlier=earlier)
    devices, error, too_long = None, "", False
    try:
        devices = _fitting(resource, tuple(_distinct(resource, host)))
    except _TooLongError as size:
        too_long = True
        error = (
            f"{resource.place}: the list of {resource.name} would have {size}; "
            "kubelet takes at most 4 MiB, so lower replicas or split the resource"
        )
    except NotKnownYetError as reason:
        host.note(str(reason))
    except Exception as failure:
        error = f"{resource.place}: cannot scan for {resource.name}: {describe(failure)}"
    notes, folders = tuple(host.notes), frozenset(host.folders)
    return Entry(resource, devices, notes, error, folders, host.reads_files, too_long)


def scan_inventory(inventory: Inventory, sysroot: Path) -> list[Entry]:
    """Every resource of either door, without probes. Blocks.

    Raises ConfigError if two resources claim one device, or a list would be too long for kubelet.
    """
    entries = []
    for resource in inventory.resources:
        entries.append(entry := scan_resource(resource, sysroot))
        if entry.too_long:
            raise ConfigError(entry.error)
    for overlap in overlaps(entries):
        if not overlap.resource.may_overlap:
            raise ConfigError(overlap.message)
    return entries


@dataclass(frozen=True)
class Overlap:
    resource: Resource
    device_id: str
    message: str


def overlaps(entries: Iterable[Entry]) -> Iterator[Overlap]:
    """Each device whose hardware an earlier resource has."""
    owners: dict[str, Resource] = {}
    for entry in entries:
        resource = entry.resource
        for device in entry.devices or ():
            taken = [
                key for key in device.hardware if owners.setdefault(key, resource) is not resource
            ]
            if taken:
                first = owners[min(taken)]
                yield Overlap(
                    resource,
                    device.id,
                    f"{resource.place}: {resource.name} and {first.name} ({first.place}) "
                    f"both claim {min(taken)}; narrow one, or use one resource with replicas",
                )


def _distinct(resource: Resource, host: Host) -> Iterator[Device]:
    ids: set[str] = set()
    owners: dict[str, str] = {}
    for number, found in enumerate(resource.source.scan(host), 1):
        if number * resource.replicas > MAX_IDS:
            raise _TooLongError(f"more than {MAX_IDS:,} ids")
        device = completed(found, resource, host)
        twin = next((owners[key] for key in device.hardware if key in owners), None)
        if device.id in ids:
            host.note(f"{device.id} matches more than once, and is offered once")
        elif twin and not resource.may_overlap:
            host.note(f"{device.id} is left out: it shares hardware with {twin}")
        else:
            ids.add(device.id)
            owners.update(dict.fromkeys(device.hardware, device.id))
            yield device


def completed(device: Device, resource: Resource, host: Host) -> Device:
    nodes = frozenset(host.resolve(node.host_path) for node in device.nodes)
    hardware = device.hardware or nodes
    device = replace(
        device,
        id=short_id(device.id),
        attributes={**device.attributes, **resource.own_attributes},
        hardware=hardware or frozenset([f"{resource.name}={device.id}"]),
        numbers=host.numbers(hardware if device.cdi_names else hardware & nodes),
    )
    if not resource.env:
        return device
    added = {name: fill(value, device) for name, value in resource.env.items()}
    return replace(device, env={**device.env, **added})


def _fitting(resource: Resource, devices: tuple[Device, ...]) -> tuple[Device, ...]:
    # On the wire an id takes 15 more bytes when unhealthy, and its NUMA node up to 7.
    suffixes = sum(len(f"::{number}") for number in range(1, resource.replicas))
    size = sum(
        suffixes + resource.replicas * (len(device.id) + (15 if device.numa_node is None else 22))
        for device in devices
    )
    if size > KUBELET_LIST_BYTES and resource.expose == "device-plugin":
        raise _TooLongError(f"{len(devices) * resource.replicas:,} ids in {size / 2**20:.1f} MiB")
    return devices
