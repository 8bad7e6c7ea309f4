"""Tells the code that makes VFs and binds drivers which hardware it must leave alone."""

import asyncio
from pathlib import Path

from bayplan.common.aio.latest import Latest
from bayplan.dra_driver.settings import Settings
from bayplan.dra_driver.state.prepared import PreparedClaims
from bayplan.dra_driver.state.specs import Specs
from bayplan.hardware.catalog import Catalog
from bayplan.hardware.host import Host
from bayplan.hardware.inventory.live import InForce
from bayplan.hardware.pci_set_up import changes
from bayplan.hardware.pci_set_up.keeper import undo_all
from bayplan.node.ledger.ledger import Ledger, door_ledger


class HardwareInUse:
    """The catalog calls it for what pods hold or could be given. None means that is not known."""

    def __init__(self, inventory: Latest[InForce]) -> None:
        self._inventory = inventory
        self._sources: tuple[PreparedClaims, Ledger] | None = None

    def follow(self, prepared: PreparedClaims, ledger: Ledger) -> None:
        self._sources = prepared, ledger

    def __call__(self) -> dict[str, str] | None:
        if not self._sources:
            return None
        prepared, ledger = self._sources
        offer, resources = prepared.offer.value, self._inventory.value.inventory.resources
        changing = [each for each in resources if getattr(each.source, "changes_the_host", False)]
        # Until the offer shows an edit, a claim could still get a function that is to change.
        if any(offer.origins.get(each.name) != each.source_digest for each in changing):
            return None
        if (held := _held(prepared, ledger)) is None:
            return None
        return {
            name: f"{each.resource.name} offers it"
            for each in offer.devices.values()
            if each.device.healthy or each.resource not in changing
            for name in each.device.hardware
        } | held


async def undo_pci_changes(settings: Settings, claims: Path) -> list[str]:
    """For `--cleanup`. Gives what had to stay, with the reasons."""
    host = Host(settings.sysroot, state_dir=settings.state_dir)
    if not await asyncio.to_thread(changes.records(host).load):
        return []
    specs = Specs(settings.cdi_root, driver=settings.driver_name, sysroot=settings.sysroot)
    async with door_ledger(settings, "dra") as ledger:
        prepared = PreparedClaims(claims, specs, Latest(Catalog()), ledger, ())
        await prepared.load()
        if (held := _held(prepared, ledger)) is None:
            return [
                "it is not known which devices pods hold; run the driver until it has caught up"
            ]
        return await undo_all(settings.sysroot, settings.state_dir, held)


def _held(prepared: PreparedClaims, ledger: Ledger) -> dict[str, str] | None:
    if prepared.incomplete or (elsewhere := ledger.hardware_at_other_door()) is None:
        return None
    return {name: f"the device plugin has it, as {each}" for name, each in elsewhere.items()} | {
        name: f"claim {record.claim} holds it"
        for record in prepared.records.values()
        if not record.predates_reboot
        for grant in record.grants
        for name in grant.hardware
    }
