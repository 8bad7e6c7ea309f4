"""Which request of a claim each device of another DRA driver is for. Kubelet does not say."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from bayplan.common.kube.client import ApiError, KubeClient
from bayplan.common.kube.objects import Key
from bayplan.dra.api import discover
from bayplan.dra.claims import ResourceClaim
from bayplan.node.claims import ClaimDevice
from bayplan.wire.podresources_v1_pb2 import PodResources

DEADLINE_SECONDS = 2.0


class DeviceRequests:
    """Reads each claim once: its allocation cannot change while a pod has it."""

    def __init__(self, client: KubeClient) -> None:
        self._client = client
        self.known: dict[ClaimDevice, list[str]] = {}
        """It is replaced, and never changed in place."""

    async def update(self, listed: Iterable[PodResources], *, own_driver: str) -> None:
        """A claim that cannot be read now is left out, and tried again next time."""
        held = {
            ClaimDevice(
                Key(claim.claim_namespace, claim.claim_name),
                device.driver_name,
                device.pool_name,
                device.device_name,
            )
            for pod in listed
            for container in pod.containers
            for claim in container.dynamic_resources
            for device in claim.claim_resources
            if device.driver_name not in ("", own_driver)
        }
        found = dict(self.known)
        if unknown := {device.claim for device in held - found.keys()}:
            with suppress(ApiError, TimeoutError):
                async with asyncio.timeout(DEADLINE_SECONDS):
                    await self._read(unknown, into=found)
        self.known = {device: found[device] for device in held & found.keys()}

    async def _read(self, claims: Iterable[Key], *, into: dict[ClaimDevice, list[str]]) -> None:
        if not (api := await discover(self._client)):
            return
        for key in claims:
            claim = await self._client.find(
                api.claims, key.name, ResourceClaim, namespace=key.namespace
            )
            requests = defaultdict(list)
            for each in claim.results if claim else ():
                requests[ClaimDevice(key, each.driver, each.pool, each.device)].append(each.request)
            into |= requests
