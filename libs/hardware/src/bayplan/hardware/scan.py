"""One look at the machine: a source's devices, completed with what their resource adds."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

from bayplan.common.errors import ConfigError, describe
from bayplan.hardware.device import NO_NAMES, Attribute, Device, fill, short_id
from bayplan.hardware.host import Host
from bayplan.hardware.inventory import Inventory
from bayplan.hardware.inventory.limits import MAX_IDS, list_problem, total_problem
from bayplan.hardware.inventory.resource import Resource
from bayplan.hardware.pcie import pcie_path, pcie_switch
from bayplan.hardware.source import NotKnownYetError
from bayplan.hardware.sources.device_nodes import nodes_at, why_unusable
from bayplan.hardware.sources.gpu_facts import gpu_facts
from bayplan.hardware.sources.mig import slices_behind
from bayplan.hardware.sources.sysfs import PCI_DEVICES, plug_proof
from bayplan.hardware.text import as_text, with_valid_text


@dataclass(frozen=True)
class Entry:
    """One resource, with the devices that it has."""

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
    unplaced: tuple[str, ...] = ()
    """The ids of PCI devices whose NUMA node is not known, on a machine that has several."""
    cordons: Mapping[str, str] = field(default_factory=dict)
    """The operator's reasons, by device id. No new pod may get these; their holders keep them."""

    @property
    def id_count(self) -> int:
        return len(self.devices or ()) * self.resource.replicas

    @property
    def shortfall(self) -> str:
        """Empty unless it has fewer healthy devices than `expect`."""
        working, expected = sum(not each.lost for each in self.devices or ()), self.resource.expect
        short = f"{working} of the {expected} healthy devices that are expected"
        return f"it has {short}" if working < expected else ""

    @property
    def why_empty(self) -> str:
        """Why it has no devices; empty if it has some."""
        if self.devices:
            return ""
        if reason := self.error or "; ".join(self.notes[:3]):
            return reason
        if self.devices is None:
            return "its first scan and health probe have not finished"
        looked = f"; it looked in {max(sorted(self.folders), key=len)}" if self.folders else ""
        return as_text(f"its source found nothing{looked}")


class _TooLongError(Exception):
    pass


def scan_resource(resource: Resource, host: Host) -> Entry:
    """Blocks. `host` serves this scan alone. Whatever a source raises becomes the entry's error."""
    host.resource, entry = resource.name, Entry(resource)
    try:
        devices = _fitting(resource, tuple(_distinct(resource, host)), host)
        error = as_text("; ".join(f"{resource.name}: {each}" for each in host.problems))
        entry = Entry(resource, devices, error=error, unplaced=_unplaced(devices, host))
    except _TooLongError as problem:
        entry = Entry(resource, error=str(problem), too_long=True)
    except NotKnownYetError as reason:
        host.note(str(reason))
    except (Exception, SystemExit) as failure:
        error = f"{resource.place}: cannot scan for {resource.name}: {describe(failure)}"
        entry = Entry(resource, error=as_text(error))
    notes = tuple(map(as_text, host.notes))
    return replace(
        entry, notes=notes, folders=frozenset(host.folders), reads_files=host.reads_files
    )


def scan_inventory(inventory: Inventory, sysroot: Path) -> list[Entry]:
    """Every resource of either door, without probes, for a command that tries a file. Blocks.

    Raises ConfigError if two resources claim one device, or there would be too many ids. A service
    does not use it: there these cost only the device or the resource.
    """
    entries, ids = [], 0
    for resource in inventory.resources:
        entries.append(entry := scan_resource(resource, Host(sysroot)))
        if entry.too_long:
            raise ConfigError(entry.error)
        if (ids := ids + entry.id_count) > MAX_IDS:
            raise ConfigError(total_problem(resource))
    for overlap in overlaps(entries):
        if not overlap.resource.may_overlap:
            raise ConfigError(overlap.message)
    return entries


@dataclass(frozen=True)
class Overlap:
    """A device whose hardware another resource has too."""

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
            raise _TooLongError(list_problem(resource, number, 0))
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
    """Adds what any source's device gets: a valid id, its place, the resource's keys, faults."""
    id_, paths = short_id(device.id), [node.host_path for node in device.nodes]
    hardware = device.hardware or frozenset(map(host.resolve, paths))
    given = {host.resolve(node) for path in paths for node in nodes_at(host, path)}
    links = [path for path in paths if path not in hardware and host.resolve(path) in hardware]
    full_id = {"fullId": device.id} if id_ != device.id else {}
    own = cast(dict[str, Attribute], resource.attributes)
    numbers = device.numbers | host.numbers(hardware if device.cdi_names else hardware & given)
    device, unplaced = _on_pci(device, host), device.numa_node is None
    device = replace(
        device,
        id=id_,
        attributes={**device.attributes, **full_id, **own},
        hardware=hardware | slices_behind(host, hardware) or frozenset([f"{resource.name}={id_}"]),
        numbers=numbers or NO_NAMES,
        links={path: real for path in paths if (real := host.resolve(path)) != path},
        proofs=frozenset(plug_proof(host, path) for path in links) - {""} or NO_NAMES,
        # Firmware often gives no NUMA node where there is only one.
        numa_node=host.numa_nodes[0]
        if unplaced and len(host.numa_nodes) == 1
        else device.numa_node,
    )
    if not device.lost and (fault := why_unusable(host, paths)):
        device = device.with_fault(fault)
    if resource.network and (fault := resource.network.obstacle(device)):
        device = device.with_fault(fault, still_works=True)
    device = with_valid_text(device, host)
    if not resource.env:
        return device
    added = {name: fill(value, device) for name, value in resource.env.items()}
    return replace(device, env={**device.env, **added})


def _on_pci(device: Device, host: Host) -> Device:
    """Adds what follows from a PCI address, whichever source gave it."""
    if not (address := device.attributes.get("pciBusID")):
        return device
    path = pcie_path(host.resolve(f"{PCI_DEVICES}/{address}"))
    switch = {"pcieSwitch": pcie_switch(path)} if pcie_switch(path) else {}
    known = {**gpu_facts(host, device), **switch, **device.attributes}
    return replace(device, attributes={**device.attributes, **known}, pcie_path=path)


def _fitting(resource: Resource, devices: tuple[Device, ...], host: Host) -> tuple[Device, ...]:
    id_length = sum(len(device.id) for device in devices)
    with_numa = sum(device.numa_node is not None for device in devices)
    if problem := list_problem(resource, len(devices), id_length, with_numa):
        if len(host.numa_nodes) == 1 and with_numa:  # Kubelet loses nothing by not being told.
            return _fitting(resource, tuple(replace(e, numa_node=None) for e in devices), host)
        raise _TooLongError(problem)
    return devices


def _unplaced(devices: Iterable[Device], host: Host) -> tuple[str, ...]:
    ids = tuple(
        device.id
        for device in devices
        if device.numa_node is None and (device.cdi_names or "pciBusID" in device.attributes)
    )
    return ids if ids and len(host.numa_nodes) > 1 else ()


def unplaced_warning(entry: Entry) -> str:
    """Empty where every device's NUMA node is known, or there is only one."""
    if not entry.unplaced:
        return ""
    more = f" and {len(entry.unplaced) - 3} more" if len(entry.unplaced) > 3 else ""
    return (
        f"the NUMA node of {', '.join(entry.unplaced[:3])}{more} is not known, "
        "so a pod's CPUs may be placed far from it"
    )
