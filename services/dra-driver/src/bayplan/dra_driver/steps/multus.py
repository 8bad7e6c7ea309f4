"""The step that lets Multus find a claimed PCI function, and hand it to a CNI plugin."""

from collections.abc import Iterator
from pathlib import Path

import structlog

from bayplan.common.aio.latest import Latest
from bayplan.common.files import write_atomically
from bayplan.dra_driver.offer import MULTUS_ID, MULTUS_RESOURCE, Offer
from bayplan.dra_driver.state.records import Additions, Grant
from bayplan.dra_driver.steps.step import Step, Target
from bayplan.hardware import device_info
from bayplan.hardware.device import Attribute, Device
from bayplan.hardware.host import Host
from bayplan.hardware.inventory.live import InForce
from bayplan.hardware.inventory.resource import Resource
from bayplan.hardware.sources.pci import Pci

log = structlog.get_logger()


class DescribeToMultus(Step):
    """Publishes the two attributes that Multus goes by, and writes the device-info file."""

    name = "multus"
    per_device = True

    def __init__(self, inventory: Latest[InForce], sysroot: Path) -> None:
        self._inventory = inventory
        self._folder = Host(sysroot).path(device_info.FOLDER)

    def applies(self, resource: Resource) -> bool:
        return resource.expose == "dra" and isinstance(resource.source, Pci)

    def attributes(self, resource: Resource, device: Device) -> Iterator[tuple[str, Attribute]]:
        # Multus fails a pod if any of its extended resources lacks them, even a GPU beside the VF.
        if any(map(self.applies, self._inventory.value.inventory.resources)):
            yield MULTUS_ID, device.id
            yield MULTUS_RESOURCE, resource.name

    async def apply(self, target: Target, saved: None) -> Additions:
        content = device_info.content(target.offered.device.attributes)
        try:
            write_atomically(self._path(target.grant), content, mode=0o444, durable=False)
        except OSError as error:  # Multus attaches the device without it.
            log.warning("a device-info file was not written", error=str(error))
        return Additions()

    async def undo(self, grant: Grant, saved: None, offer: Offer) -> None:
        if self._path(grant).exists():
            self._path(grant).unlink()

    def _path(self, grant: Grant) -> Path:
        asked_for = grant.group_resource or grant.resource
        return self._folder / device_info.file_name(asked_for, grant.physical_id)
