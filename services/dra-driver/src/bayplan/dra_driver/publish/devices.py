"""The offer as the kit publishes it: slice entries with their taints, classes, and health."""

from collections.abc import Iterator, Mapping

from bayplan.common.aio.latest import Latest, changes_of
from bayplan.dra.driver import CounterUse, DeviceClass, Features, SliceDevice, Taint
from bayplan.dra_driver.offer import RESOURCE_ATTRIBUTE, Offered, attribute_text
from bayplan.dra_driver.publish.replicas import Form, SliceEntry, form_of, held_entries
from bayplan.dra_driver.state.prepared import PreparedClaims
from bayplan.dra_driver.state.records import Grant
from bayplan.hardware.catalog import Catalog
from bayplan.hardware.inventory.cordons import CORDON_TAINT

UNHEALTHY = Taint("unhealthy")
CORDONED = Taint(CORDON_TAINT)
LOST = Taint("lost", "NoExecute")
"""The cluster's controller manager deletes the pods whose claim has a device with this taint."""


def canonical_selector(driver: str, resource: str) -> str:
    """The only form that the admission policy lets the driver create."""
    attribute = f'device.attributes["{driver}"].{RESOURCE_ATTRIBUTE}'
    return f'device.driver == "{driver}" && {attribute} == "{attribute_text(resource)}"'


class Publication:
    def __init__(
        self,
        prepared: PreparedClaims,
        catalog: Latest[Catalog],
        evicting: Latest[frozenset[str]],
        *,
        driver: str,
    ) -> None:
        self._prepared = prepared
        self._catalog = catalog
        self._driver = driver
        self._evicting = evicting
        """The entries whose holders the cluster should remove."""
        self.changed: Latest[object] = Latest(None)
        self.health: Latest[Mapping[str, str]] = Latest({})
        self._update()

    async def run(self) -> None:
        prepared = self._prepared
        async for _ in changes_of(prepared.offer, prepared.changed, self._catalog, self._evicting):
            self._update()

    def classes(self) -> list[DeviceClass]:
        return [
            DeviceClass(
                entry.resource.class_name,
                canonical_selector(self._driver, name),
                extended_resource=name if entry.resource.extended_resource else "",
            )
            for name, entry in self._catalog.value.entries.items()
        ]

    def devices(self, features: Features) -> Iterator[SliceDevice]:
        forms = [
            (each, form_of(name, each.replicas, self._grants(name), features))
            for name, each in self._prepared.offer.value.devices.items()
        ]
        if features.first_device_bug:
            # The scheduler asks only whether a slice's first devices have room.
            forms.sort(key=lambda each: -each[1].free if each[0].replicas > 1 else 1)
        unlisted = set(self._evicting.value)
        for offered, form in forms:
            unlisted.difference_update(entry.name for entry in form.entries)
            yield from self._entries(offered, form, features)
        # A device that has gone needs an entry to carry its taint. No class selects this one.
        for name in sorted(unlisted):
            yield SliceDevice(name=name, attributes={RESOURCE_ATTRIBUTE: ""}, taints=(LOST,))

    def _entries(self, offered: Offered, form: Form, features: Features) -> Iterator[SliceDevice]:
        taints = (UNHEALTHY,) if offered.fault else (CORDONED,) if offered.obstacle else ()
        for entry in form.entries:
            shareable = bool(entry.default)
            has_capacity = shareable or (offered.replicas > 1 and features.shared_counters)
            yield SliceDevice(
                name=entry.name,
                attributes=offered.attributes,
                capacity=entry.capacity if has_capacity else {},
                shareable=shareable,
                taints=(*taints, LOST) if entry.name in self._evicting.value else taints,
                consumes=CounterUse(offered.name, form.free, entry.size) if entry.counted else None,
                group=offered.resource.name if shareable and features.first_device_bug else "",
            )

    def _grants(self, name: str) -> list[Grant]:
        return [holder.grant for holder in self._prepared.holders(name)]

    def _update(self) -> None:
        """Recomputes health and `changed`. Most claims alter neither, and so wake no writer."""
        prepared, offer = self._prepared, self._prepared.offer.value
        health = {name: each.loss for name, each in offer.devices.items()}
        health |= {grant.device: fault for grant, fault in prepared.absent()}
        shared: list[SliceEntry] = []
        for name in filter(offer.devices.__contains__, prepared.held_devices()):
            offered, held = offer.devices[name], held_entries(self._grants(name))
            health |= dict.fromkeys(held, offered.loss)
            if offered.replicas > 1 or held != {name: SliceEntry(name)}:
                shared += held.values()
        self.health.set(health)
        self.changed.set((prepared.offer.version, self.classes(), shared, self._evicting.value))
