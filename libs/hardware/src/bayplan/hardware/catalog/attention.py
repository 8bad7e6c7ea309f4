"""What an operator would act on in a catalog, for `status`, `doctor` and the attention gauge."""

from collections.abc import Iterator
from itertools import islice

from bayplan.api.report.v1.types_pb2 import Attention
from bayplan.common.reports.attention import attention
from bayplan.hardware.catalog.follower import NOT_PROBED
from bayplan.hardware.catalog.live import Catalog
from bayplan.hardware.scan import Entry, unplaced_warning

MAX_UNHEALTHY = 20
"""How many unhealthy devices of one resource are named. The rest are counted in one item."""


def catalog_attention(catalog: Catalog) -> list[Attention]:
    """About the file, the resources and the devices. The services add what concerns a pod."""
    items = []
    if error := catalog.in_force.error:
        items.append(attention("inventory-refused", f"{error}; the last good one is in force"))
    placement = catalog.in_force.inventory.placement
    promises_alignment = placement.mode == "claims" or placement.topology_policy in (
        "restricted",
        "single-numa-node",
    )
    for name, entry in catalog.entries.items():
        if entry.error:
            items.append(attention("service-degraded", entry.error, resource=name))
        if entry.unplaced and promises_alignment:
            message = f"{name}: {unplaced_warning(entry)}"
            items.append(attention("locality-unknown", message, resource=name))
        items += [*_shortfall(entry), *_unhealthy(entry)]
    return [*items, *_cordons(catalog)]


def _shortfall(entry: Entry) -> Iterator[Attention]:
    name = entry.resource.name
    starting = entry.devices is None and not entry.notes and not entry.error
    if entry.shortfall and not starting:
        message = f"{name}: {entry.shortfall}"
        reason = f"; {entry.why_empty}" if entry.why_empty else ""
        yield attention("devices-missing", message + reason, resource=name)


def _unhealthy(entry: Entry) -> Iterator[Attention]:
    name, told_already = entry.resource.name, ("", NOT_PROBED, entry.error)
    unhealthy = (device for device in entry.devices or () if device.fault not in told_already)
    for device in islice(unhealthy, MAX_UNHEALTHY):
        message = f"{device.label} of {name} is unhealthy: {device.fault}"
        yield attention("device-unhealthy", message, resource=name, id=device.id)
    if more := sum(1 for _ in unhealthy):
        message = f"{more} more devices of {name} are unhealthy"
        yield attention("device-unhealthy", message, resource=name)


def _cordons(catalog: Catalog) -> Iterator[Attention]:
    """A cordon that names nothing here is shown too: it may be a typing mistake."""
    listed = {resource.name for resource in catalog.in_force.inventory.resources}
    for cordon in catalog.in_force.cordons:
        entry = catalog.entries.get(cordon.resource)
        if not entry and cordon.resource in listed:
            continue  # It is the other door's.
        devices = entry.devices or () if entry else ()
        device = next((each for each in devices if each.id == cordon.id), None)
        message = f"{device.label if device else cordon.id} of {cordon.resource} is cordoned"
        message += f": {cordon.reason}" if cordon.reason else ""
        message += "" if device else " (the node has no such device now)"
        yield attention("device-cordoned", message, resource=cordon.resource, id=cordon.id)
