"""The step that runs a source's own `prepare` and `unprepare`."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from bayplan.common.aio.latest import Latest
from bayplan.common.aio.threads import in_own_thread
from bayplan.dra.claims import RefusedError
from bayplan.dra_driver.offer import Offer
from bayplan.dra_driver.state.records import Additions, Grant
from bayplan.dra_driver.steps.step import Step, Target
from bayplan.hardware.device import Device
from bayplan.hardware.host import Host
from bayplan.hardware.inventory.live import InForce
from bayplan.hardware.inventory.resource import Resource
from bayplan.hardware.scan import scan_resource


class SourceHooks(Step):
    """Sets up the devices of a source that implements `hardware.source.Preparing`."""

    name = "hooks"
    per_device = True

    def __init__(self, inventory: Latest[InForce], sysroot: Path) -> None:
        self._inventory = inventory
        self._sysroot = sysroot

    def applies(self, resource: Resource) -> bool:
        return any(hasattr(resource.source, n) for n in ("parameters", "prepare", "unprepare"))

    def parameters(self, resource: Resource) -> type | None:
        return getattr(resource.source, "parameters", None)

    async def apply(self, target: Target, saved: None) -> Additions:
        hook = getattr(target.offered.resource.source, "prepare", None)
        returned = await hook(target.offered.device, target.parameters) if hook else None
        return Additions(env={} if returned is None else _variables(returned))

    async def undo(self, grant: Grant, saved: None, offer: Offer) -> None:
        resource, device = await self._find(grant, offer)
        if hook := getattr(resource.source, "unprepare", None):
            await hook(device)

    async def _find(self, grant: Grant, offer: Offer) -> tuple[Resource, Device]:
        """Finds a held device, even if its resource was renamed or moved to the device plugin."""
        if offered := offer.find(grant.device):
            return offered.resource, offered.device
        candidates = [
            (d.resource, d.device) for d in offer.devices.values() if self.name in d.steps
        ]
        for resource in self._inventory.value.inventory.resources:
            if resource.expose != "dra" and self.applies(resource):
                entry = await in_own_thread(partial(scan_resource, resource, Host(self._sysroot)))
                candidates += [(resource, device) for device in entry.devices or ()]
        for resource, device in candidates:
            # The id too: after a reboot, the names of its nodes may be another device's.
            if device.id == grant.physical_id and not device.hardware.isdisjoint(grant.hardware):
                return resource, device
        raise RefusedError(
            f"it is not in the inventory; plug it in, or put {grant.resource} back with "
            "expose: dra until then"
        )


def _variables(returned: Any) -> dict[str, str]:
    if not isinstance(returned, Mapping):
        raise TypeError("the hook must return None, or a mapping of variable names to text")
    for name, value in returned.items():
        is_text = isinstance(name, str) and isinstance(value, str) and "\0" not in name + value
        if not (is_text and name and "=" not in name):
            raise TypeError(f"the variable {name!r} needs a name without '=', and text without NUL")
    return dict(returned)
