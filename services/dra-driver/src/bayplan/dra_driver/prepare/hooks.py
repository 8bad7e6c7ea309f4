"""Runs a source's prepare and unprepare hooks: within a time limit, and never two on one device."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import structlog

from bayplan.common.aio.latest import Latest
from bayplan.common.aio.threads import in_own_thread
from bayplan.common.errors import describe
from bayplan.common.files import file_lock
from bayplan.dra.claims import RefusedError
from bayplan.dra_driver.offer import Offer, Offered, has_hooks
from bayplan.dra_driver.prepare.parameters import typed_parameters
from bayplan.dra_driver.state.records import Grant
from bayplan.hardware.inventory.live import InForce
from bayplan.hardware.scan import scan_resource

T = TypeVar("T")
log = structlog.get_logger()


class Hooks:
    def __init__(
        self, lock_folder: Path, inventory: Latest[InForce], *, sysroot: Path, timeout: float
    ) -> None:
        self._inventory = inventory
        self._sysroot = sysroot
        self._lock_folder = lock_folder
        self._timeout = timeout

    @asynccontextmanager
    async def exclusive(self, grants: Iterable[Grant]) -> AsyncIterator[None]:
        """Locks only the devices that have hooks, so a slow hook delays no other device."""
        async with AsyncExitStack() as locks:
            for name in sorted(_hooked(grants)):
                self._lock_folder.mkdir(parents=True, exist_ok=True)
                await locks.enter_async_context(file_lock(self._lock_folder / name))
            yield

    async def prepare(
        self, grants: Iterable[Grant], offer: Offer
    ) -> dict[str, dict[str, str] | RefusedError]:
        """By physical name: the variables that the hook returned, or its failure."""

        async def run(offered: Offered, grant: Grant) -> dict[str, str]:
            if not (hook := getattr(offered.resource.source, "prepare", None)):
                return {}
            parameters = typed_parameters(offered.resource, grant.parameters)
            return _variables(await hook(offered.device, parameters))

        return await self._each("set-up", run, grants, offer)

    async def unprepare(self, grants: Iterable[Grant], offer: Offer) -> dict[str, RefusedError]:
        """The failures, by physical name."""

        async def run(offered: Offered, grant: Grant) -> None:
            if hook := getattr(offered.resource.source, "unprepare", None):
                await hook(offered.device)

        outcomes = await self._each("clean-up", run, grants, offer)
        return {name: error for name, error in outcomes.items() if error}

    async def _each(
        self,
        what: str,
        run: Callable[[Offered, Grant], Awaitable[T]],
        grants: Iterable[Grant],
        offer: Offer,
    ) -> dict[str, T | RefusedError]:
        async def guarded(name: str, grant: Grant) -> T | RefusedError:
            try:
                async with asyncio.timeout(self._timeout) as limit:
                    if offered := offer.find(name) or await self._moved(grant, offer):
                        return await run(offered, grant)
                return RefusedError(
                    f"the {what} of {grant.physical_id} waits for it to be in the inventory; plug "
                    f"it in, or put {grant.resource} back with expose: dra until then"
                )
            except Exception as error:
                late = f"it took more than {self._timeout:g} s"
                log.debug("a hook failed", device=name, exc_info=error)
                reason = late if limit.expired() else describe(error)
                return RefusedError(f"the {what} of {grant.physical_id} failed: {reason[:400]}")

        hooked = _hooked(grants)
        outcomes = await asyncio.gather(*(guarded(*each) for each in hooked.items()))
        return dict(zip(hooked, outcomes, strict=True))

    async def _moved(self, grant: Grant, offer: Offer) -> Offered | None:
        """Finds a held device whose resource was renamed, or moved to the device plugin."""
        candidates = [each for each in offer.devices.values() if has_hooks(each.resource)]
        for resource in self._inventory.value.inventory.resources:
            if resource.expose != "dra" and has_hooks(resource):
                entry = await in_own_thread(partial(scan_resource, resource, self._sysroot))
                candidates += [
                    Offered(name=grant.device, resource=resource, device=device, attributes={})
                    for device in entry.devices or ()
                ]
        # The id too: after a reboot, the names of its nodes may be another device's.
        return next(
            (
                each
                for each in candidates
                if each.device.id == grant.physical_id
                and not each.device.hardware.isdisjoint(grant.hardware)
            ),
            None,
        )


def _hooked(grants: Iterable[Grant]) -> dict[str, Grant]:
    return {grant.physical_name: grant for grant in grants if grant.hooked}


def _variables(returned: Any) -> dict[str, str]:
    if returned is None:
        return {}
    if not isinstance(returned, Mapping) or not all(
        isinstance(name, str) and isinstance(value, str) and name and "=" not in name
        for name, value in returned.items()
    ):
        raise TypeError("the hook must return None, or a mapping of variable names to text")
    return dict(returned)
