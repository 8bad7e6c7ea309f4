"""Every version of kubelet's DRA protocols, as thin adapters on one driver."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from bayplan.common.rpc.handlers import Context
from bayplan.common.rpc.server import Services
from bayplan.dra.claims import Ref, RefusedError
from bayplan.dra.discovery import UNSUPPORTED_1_31
from bayplan.dra.driver import Driver, Features, SliceDevice
from bayplan.dra.kubelet.retries import Retries
from bayplan.dra.publish.slices import typed_value
from bayplan.wire import (
    dra_health_v1_pb2,
    dra_health_v1alpha1_pb2,
    dra_v1_pb2,
    dra_v1alpha3_pb2,
    dra_v1beta1_pb2,
)

VERSIONS = (
    "v1.DRAPlugin",
    "v1beta1.DRAPlugin",
    "v1.DRAResourceHealth",
    "v1alpha1.DRAResourceHealth",
    # Kubelets up to 1.31 take the one entry that reads as a version, and later ones skip it.
    "1.0.0",
)
HEALTH_REPEAT_SECONDS = 10.0
"""Kubelet forgets a device's health after 30 s."""
UNKNOWN_SECONDS = 0.5
MAX_HEALTH_MESSAGE = 1024


def services_of(driver: Driver, retries: Retries, *, pool: str) -> Services:
    adapters: list[_Plugin | _Health] = [
        _Plugin(driver, dra_v1_pb2, retries),
        _Plugin(driver, dra_v1beta1_pb2, retries),
        _Node130(driver, dra_v1alpha3_pb2, retries),
        _Health(driver, dra_health_v1_pb2, pool),
        _Health(driver, dra_health_v1alpha1_pb2, pool),
    ]
    return {
        service: adapter
        for adapter in adapters
        for service in adapter.wire.DESCRIPTOR.services_by_name.values()
    }


@dataclass(frozen=True)
class _Plugin:
    driver: Driver
    wire: ModuleType
    retries: Retries

    async def NodePrepareResources(self, request: Any, context: Context) -> Any:
        reply = self.wire.NodePrepareResourcesResponse()
        for uid, outcome in (await self.driver.prepare(_refs(request.claims))).items():
            entry = reply.claims[uid]
            if isinstance(outcome, RefusedError):
                entry.error = str(outcome)
                self.retries.note_refusal(uid)
                continue
            for device in outcome:
                given = entry.devices.add(
                    request_names=[device.request] if device.request else [],
                    pool_name=device.pool,
                    device_name=device.name,
                    cdi_device_ids=device.cdi_names,
                )
                if device.share_id and self.wire is dra_v1_pb2:
                    given.share_id = device.share_id
        return reply

    async def NodeUnprepareResources(self, request: Any, context: Context) -> Any:
        reply = self.wire.NodeUnprepareResourcesResponse()
        for uid, error in (await self.driver.unprepare(_refs(request.claims))).items():
            reply.claims[uid].error = str(error or "")
        self.retries.note_release()
        return reply


class _Node130(_Plugin):
    async def NodePrepareResources(self, request: Any, context: Context) -> Any:
        reply = self.wire.NodePrepareResourcesResponse()
        for claim in request.claims:
            # Kubelet 1.31 calls the same method, and would misread the answer.
            if not claim.structured_resource_handle:
                reply.claims[claim.uid].error = (
                    "the claim has no structured allocation: on Kubernetes 1.30 its ResourceClass "
                    f"needs structuredParameters: true; {UNSUPPORTED_1_31}"
                )
        structured = _refs(claim for claim in request.claims if claim.structured_resource_handle)
        for uid, outcome in (await self.driver.prepare(structured)).items():
            entry = reply.claims[uid]
            if isinstance(outcome, RefusedError):
                entry.error = str(outcome)
            else:
                entry.cdi_devices.extend(name for device in outcome for name in device.cdi_names)
        return reply

    async def NodeListAndWatchResources(self, request: Any, context: Context) -> AsyncIterator[Any]:
        async for _ in self.driver.changed.watch():
            devices = self.driver.devices(Features())
            usable = [_instance(each) for each in devices if not (each.taints or each.shareable)]
            models = [{"namedResources": {"instances": usable}}] if usable else []
            yield self.wire.NodeListAndWatchResourcesResponse(resources=models)


@dataclass(frozen=True)
class _Health:
    driver: Driver
    wire: ModuleType
    pool: str

    async def NodeWatchResources(self, request: Any, context: Context) -> AsyncIterator[Any]:
        """Streams each device's health, and begins by calling the healthy ones unknown.

        After a reboot kubelet tries to prepare before the driver is there, and then waits 60 to 90
        s. But it syncs a pod at once when the health of one of its devices changes.
        """
        yield self._reply(self.driver.health.value, otherwise="UNKNOWN")
        await asyncio.sleep(UNKNOWN_SECONDS)
        async for faults in self.driver.health.watch(repeat_after=HEALTH_REPEAT_SECONDS):
            yield self._reply(faults, otherwise="HEALTHY")

    def _reply(self, faults: Mapping[str, str], *, otherwise: str) -> Any:
        reply, now = self.wire.NodeWatchResourcesResponse(), int(time.time())
        for name, fault in faults.items():
            reply.devices.add(
                device={"pool_name": self.pool, "device_name": name},
                health="UNHEALTHY" if fault else otherwise,
                last_updated_time=now,
                message=fault[:MAX_HEALTH_MESSAGE],
            )
        return reply


def _refs(claims: Iterable[Any]) -> list[Ref]:
    return [Ref(claim.namespace, claim.name, claim.uid) for claim in claims]


def _instance(device: SliceDevice) -> dict[str, object]:
    """Kubernetes 1.30 wants attribute names in lower case: pcieRoot is pcie-root."""
    attributes: dict[str, object] = {}
    for name, value in device.attributes.items():
        words = re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z0-9]+", name.rpartition("/")[2])
        if words:
            attributes.setdefault("-".join(words).lower(), typed_value(value))
    return {
        "name": device.name,
        "attributes": [{"name": k, "attributeValue": v} for k, v in attributes.items()],
    }
