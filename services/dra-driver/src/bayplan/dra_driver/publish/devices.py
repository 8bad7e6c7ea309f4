"""The offer as the kit publishes it: slice entries with their taints, classes, and health."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import replace

from bayplan.common.aio.latest import Latest, any_changed, versions_of
from bayplan.dra.driver import DeviceClass, Features, SliceDevice
from bayplan.dra.helper import Helper
from bayplan.dra_driver.offer import Offered
from bayplan.dra_driver.publish.entries import device_classes, slice_devices
from bayplan.dra_driver.publish.flapping import Flapping
from bayplan.dra_driver.state.prepared import PreparedClaims
from bayplan.dra_driver.state.records import Grant
from bayplan.hardware.catalog import Catalog


class Publication:
    """Follows the offer and its holders, and answers the kit's questions about them."""

    def __init__(self, helper: Helper, prepared: PreparedClaims, catalog: Latest[Catalog]) -> None:
        self._helper = helper
        self._prepared = prepared
        self._catalog = catalog
        self._flapping = Flapping()
        self._left_out: list[Offered] = []
        self._held: list[Grant] = []
        """The grants that make a difference to the slices."""
        self.changed: Latest[object] = Latest(None)
        self.health: Latest[Mapping[str, str]] = Latest({})
        self._update()

    async def run(self) -> None:
        prepared, looked_at = self._prepared, None
        while True:
            seen = versions_of(
                prepared.offer, prepared.changed, self._helper.features, self._catalog
            )
            if looked_at is not (looked_at := prepared.offer.value) or self._left_out:
                self._left_out = self._flapping.update(looked_at, time.monotonic())
            self._update()
            await any_changed(seen, within=1 if self._left_out else None)

    def classes(self) -> list[DeviceClass]:
        resources = (entry.resource for entry in self._catalog.value.entries.values())
        return device_classes(resources, self._helper.name)

    def devices(self, features: Features) -> Iterator[SliceDevice]:
        offer = self._prepared.offer.value
        flapping = {each.name for each in self._left_out}
        steady = {name: each for name, each in offer.devices.items() if name not in flapping}
        return slice_devices(replace(offer, devices=steady), self._held, features)

    def _lacking_counters(self) -> Iterator[str]:
        features = self._helper.features.value
        for entry in self._catalog.value.entries.values():
            resource = entry.resource
            if (resource.shares or resource.together) and features and not features.shared_counters:
                yield (
                    f"{resource.name}: {'shares' if resource.shares else 'together'} is not used "
                    "here; it needs Kubernetes 1.36.4 or later, with DRAPartitionableDevices on"
                )

    def _update(self) -> None:
        """Recomputes health and `changed`. Most claims alter neither, and so wake no writer."""
        prepared, offer = self._prepared, self._prepared.offer.value
        health = {name: each.loss for name, each in offer.devices.items()}
        health |= {grant.entry: fault for grant, fault in prepared.absent()}
        members = {each.name for group in offer.groups.values() for each in group.members}
        self._held = []
        for name in filter(offer.devices.__contains__, prepared.held_devices()):
            offered = offer.devices[name]
            grants = [grant for _, grant in prepared.holders(name) if not grant.admin]
            health |= {g.entry: offered.loss or health.get(g.entry, "") for g in grants}
            if (
                offered.total > 1
                or name in members
                or any(g.entry != name or g.share_id for g in grants)
            ):
                self._held += grants
        self.health.set(health)
        flapping = [
            f"{each.device.label} of {each.resource.name} keeps failing, and is not offered until "
            "it is steady"
            for each in self._left_out
        ]
        self._helper.problems.set("flapping", *flapping)
        self._helper.problems.set("counters", *self._lacking_counters())
        held = [(grant.entry, grant.replicas) for grant in self._held]
        self.changed.set((prepared.offer.version, self.classes(), held, flapping))
