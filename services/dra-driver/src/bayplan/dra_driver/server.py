"""What kubelet asks of a driver, in no particular version of the protocol."""

import time
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass

from bayplan.dra_driver.claims import Ref, RefusedError
from bayplan.dra_driver.notices import Notices
from bayplan.dra_driver.preparer import Attempt, Preparer
from bayplan.hardware.device import Attribute


@dataclass(frozen=True, kw_only=True)
class PreparedDevice:
    request: str
    pool: str
    name: str
    cdi_names: tuple[str, ...]
    share_id: str = ""


@dataclass(frozen=True, kw_only=True)
class ListedDevice:
    name: str
    attributes: Mapping[str, Attribute]
    fault: str = ""
    """Why no new claim can have it; empty when one can."""


class NodeServer:
    """`node_server` makes one, and serves it to kubelet."""

    def __init__(self, preparer: Preparer, notices: Notices) -> None:
        self._preparer = preparer
        self._holdings = preparer.holdings
        self._notices = notices
        self.pool = preparer.pool

    async def prepare(
        self, claims: Sequence[Ref]
    ) -> dict[str, tuple[PreparedDevice, ...] | RefusedError]:
        """One entry for each claim, by UID. Idempotent; the report has them when it returns."""
        began = time.time_ns()
        attempts = await self._preparer.prepare(claims)
        self._notices.prepared(attempts, began)
        return {a.claim.uid: RefusedError(a.error) if a.error else self._given(a) for a in attempts}

    async def unprepare(self, claims: Sequence[Ref]) -> dict[str, RefusedError | None]:
        """One entry for each claim, by UID. An unknown claim succeeds."""
        began = time.time_ns()
        attempts = await self._preparer.unprepare(claims)
        self._notices.unprepared(attempts, began)
        return {a.claim.uid: RefusedError(a.error) if a.error else None for a in attempts}

    async def watch_devices(
        self, *, repeat_after: float | None = None
    ) -> AsyncIterator[list[ListedDevice]]:
        """Every replica of every device: now, after each change, and every `repeat_after` s.

        A device that has gone while a claim holds it stays listed, with that as its fault.
        """
        async for offer in self._holdings.offer.watch(repeat_after=repeat_after):
            listed = {
                name: ListedDevice(name=name, attributes=each.attributes, fault=each.fault)
                for each in offer.devices.values()
                for name in each.replica_names
            }
            for physical, fault in self._holdings.faults_in_use().items():
                for name in (h.grant.device for h in self._holdings.holders[physical].values()):
                    listed.setdefault(name, ListedDevice(name=name, attributes={}, fault=fault))
            yield list(listed.values())

    def _given(self, attempt: Attempt) -> tuple[PreparedDevice, ...]:
        if not (record := attempt.record):
            return ()
        offer = self._holdings.offer.value
        return tuple(
            PreparedDevice(
                request=grant.request,
                pool=self.pool,
                name=grant.device,
                cdi_names=self._holdings.specs.cdi_names(record, grant, offer),
                share_id=grant.share_id,
            )
            for grant in record.grants
        )
