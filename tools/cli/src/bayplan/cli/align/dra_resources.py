"""Which resources bayplan offers through DRA, by an inventory or by a cluster."""

from pathlib import Path

from bayplan.cli.align.rewriting import DraResource
from bayplan.common.errors import CommandError
from bayplan.common.kube.client import ApiError, KubeClient
from bayplan.common.kube.credentials import Credentials
from bayplan.dra.slices import NUMA_NODE_ATTRIBUTE
from bayplan.dra.snapshot import read_snapshot
from bayplan.hardware.inventory import load_inventory
from bayplan.hardware.sources.count import Count
from bayplan.hardware.sources.paths import Paths
from bayplan.hardware.sources.usb import Usb

_ADVICE = "pass --config with the inventory instead"


def from_inventory(config: Path) -> dict[str, DraResource]:
    """Without the machine to look at, PCI devices and GPUs are taken to be on NUMA nodes."""
    return {
        each.name: DraResource(each.class_name, not isinstance(each.source, Count | Paths | Usb))
        for each in load_inventory(config).resources
        if each.expose == "dra"
    }


async def from_cluster(credentials: Credentials) -> dict[str, DraResource]:
    async with KubeClient(credentials) as kube:
        try:
            found = await read_snapshot(kube)
        except ApiError as error:
            raise CommandError(f"cannot ask the cluster: {error}; {_ADVICE}") from None
    if {"deviceclasses", "resourceslices"} & set(found.unreadable):
        raise CommandError(f"cannot list DeviceClasses and ResourceSlices; {_ADVICE}")
    placed = {each.resource for each in found.devices if NUMA_NODE_ATTRIBUTE in each.attributes}
    return {
        each.resource: DraResource(each.name, each.resource in placed)
        for each in found.classes.values()
        if each.resource
    }
