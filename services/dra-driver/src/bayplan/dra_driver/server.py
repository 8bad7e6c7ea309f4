"""The driver as the kit, and a program that embeds it, sees it."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass

from bayplan.dra.claims import Ref, RefusedError
from bayplan.dra.driver import PreparedDevice
from bayplan.dra_driver.prepare import handover
from bayplan.dra_driver.prepare.preparer import Preparer
from bayplan.dra_driver.publish.devices import Publication
from bayplan.dra_driver.state.records import Record
from bayplan.dra_driver.status.events import ClaimEvents
from bayplan.hardware.device import Attribute


@dataclass(frozen=True, kw_only=True)
class ListedDevice:
    """One replica of a device, as `NodeServer.watch_devices` gives it."""

    name: str
    attributes: Mapping[str, Attribute]
    fault: str = ""
    """Why no new claim can have it; empty when one can."""


class NodeServer:
    """Prepares and unprepares claims, and lists the devices. `node_server` makes one."""

    def __init__(self, preparer: Preparer, publication: Publication, events: ClaimEvents) -> None:
        self._preparer = preparer
        self._prepared = preparer.prepared
        self._events = events
        self.pool = preparer.helper.pool
        self.changed, self.health = publication.changed, publication.health
        self.devices, self.classes = publication.devices, publication.classes

    async def prepare(
        self, claims: Sequence[Ref]
    ) -> dict[str, tuple[PreparedDevice, ...] | RefusedError]:
        """One entry for each claim, by UID. Idempotent."""
        began = time.time_ns()
        call = await handover.prepare(self._preparer, claims)
        # Logs and traces wait until the reply has gone out.
        asyncio.get_running_loop().call_soon(self._events.prepared, call, began)
        given = {uid: self._given(call.records.get(uid)) for uid in call.claims}
        return given | {uid: RefusedError(error) for uid, error in call.errors.items()}

    async def unprepare(self, claims: Sequence[Ref]) -> dict[str, RefusedError | None]:
        """One entry for each claim, by UID. An unknown claim succeeds."""
        began = time.time_ns()
        call = await handover.unprepare(self._preparer, claims)
        asyncio.get_running_loop().call_soon(self._events.unprepared, call, began)
        errors = {uid: RefusedError(error) for uid, error in call.errors.items()}
        return {uid: errors.get(uid) for uid in call.claims}

    async def watch_devices(
        self, *, repeat_after: float | None = None
    ) -> AsyncIterator[list[ListedDevice]]:
        """Every replica of every device: now, after each change, and every `repeat_after` s.

        A device that has gone while a claim holds it stays listed, with that as its fault.
        """
        async for offer in self._prepared.offer.watch(repeat_after=repeat_after):
            listed = {
                name: ListedDevice(name=name, attributes=each.attributes, fault=each.obstacle)
                for each in offer.devices.values()
                for name in each.replica_names
            }
            for grant, fault in self._prepared.absent():
                listed[grant.device] = ListedDevice(name=grant.device, attributes={}, fault=fault)
            yield list(listed.values())

    def _given(self, record: Record | None) -> tuple[PreparedDevice, ...]:
        if not record:
            return ()
        return tuple(
            PreparedDevice(
                request=grants[0].request,
                pool=self.pool,
                name=grants[0].entry,
                cdi_names=tuple(n for g in grants for n in self._prepared.cdi_names(record, g)),
                share_id=grants[0].share_id,
            )
            for grants in record.entries
        )
