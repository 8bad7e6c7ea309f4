"""Every version of kubelet's DRA protocols, as thin adapters on one NodeServer."""

import re
import time
from collections.abc import AsyncIterator, Iterable
from types import ModuleType
from typing import Any

from bayplan.common.rpc.handlers import Context
from bayplan.common.rpc.server import Services
from bayplan.dra_driver.claims import Ref, RefusedError
from bayplan.dra_driver.resource_api import UNSUPPORTED_1_31
from bayplan.dra_driver.server import ListedDevice, NodeServer
from bayplan.dra_driver.slices import typed_value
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
MAX_HEALTH_MESSAGE = 1024


def services_of(server: NodeServer) -> Services:
    adapters = [
        _Plugin(server, dra_v1_pb2),
        _Plugin(server, dra_v1beta1_pb2),
        _Node130(server, dra_v1alpha3_pb2),
        _Health(server, dra_health_v1_pb2),
        _Health(server, dra_health_v1alpha1_pb2),
    ]
    return {
        service: adapter
        for adapter in adapters
        for service in adapter.wire.DESCRIPTOR.services_by_name.values()
    }


class _Adapter:
    def __init__(self, server: NodeServer, wire: ModuleType) -> None:
        self.server = server
        self.wire = wire


class _Plugin(_Adapter):
    async def NodePrepareResources(self, request: Any, context: Context) -> Any:
        reply = self.wire.NodePrepareResourcesResponse()
        for uid, outcome in (await self.server.prepare(_refs(request.claims))).items():
            entry = reply.claims[uid]
            if isinstance(outcome, RefusedError):
                entry.error = str(outcome)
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
        for uid, error in (await self.server.unprepare(_refs(request.claims))).items():
            reply.claims[uid].error = str(error or "")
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
        for uid, outcome in (await self.server.prepare(structured)).items():
            entry = reply.claims[uid]
            if isinstance(outcome, RefusedError):
                entry.error = str(outcome)
            else:
                entry.cdi_devices.extend(name for device in outcome for name in device.cdi_names)
        return reply

    async def NodeListAndWatchResources(self, request: Any, context: Context) -> AsyncIterator[Any]:
        async for devices in self.server.watch_devices():
            usable = [_instance(device) for device in devices if not device.fault]
            models = [{"namedResources": {"instances": usable}}] if usable else []
            yield self.wire.NodeListAndWatchResourcesResponse(resources=models)


class _Health(_Adapter):
    async def NodeWatchResources(self, request: Any, context: Context) -> AsyncIterator[Any]:
        async for devices in self.server.watch_devices(repeat_after=HEALTH_REPEAT_SECONDS):
            reply, now = self.wire.NodeWatchResourcesResponse(), int(time.time())
            for device in devices:
                reply.devices.add(
                    device={"pool_name": self.server.pool, "device_name": device.name},
                    health="UNHEALTHY" if device.fault else "HEALTHY",
                    last_updated_time=now,
                    message=device.fault[:MAX_HEALTH_MESSAGE],
                )
            yield reply


def _refs(claims: Iterable[Any]) -> list[Ref]:
    return [Ref(claim.namespace, claim.name, claim.uid) for claim in claims]


def _instance(device: ListedDevice) -> dict[str, object]:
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
