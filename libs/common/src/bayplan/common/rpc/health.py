"""The standard gRPC health service, answered from a service's readiness."""

from collections.abc import AsyncIterator, Collection

import grpc
from grpc_health.v1.health_pb2 import DESCRIPTOR, HealthCheckRequest, HealthCheckResponse

from bayplan.common.readiness import Readiness
from bayplan.common.rpc.handlers import Context

HEALTH_SERVICE = DESCRIPTOR.services_by_name["Health"]


class Health:
    """Answers gRPC's health checks from the service's readiness."""

    def __init__(self, readiness: Readiness, services: Collection[str]) -> None:
        self._readiness = readiness
        self._services = {"", *services}

    async def Check(self, request: HealthCheckRequest, context: Context) -> HealthCheckResponse:
        if request.service not in self._services:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"no service {request.service!r} here")
        return self._status(request.service)

    async def Watch(
        self, request: HealthCheckRequest, context: Context
    ) -> AsyncIterator[HealthCheckResponse]:
        sent = None
        async for _ in self._readiness.outstanding.watch():
            if (status := self._status(request.service)) != sent:
                yield (sent := status)

    def _status(self, service: str) -> HealthCheckResponse:
        if service not in self._services:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(status="SERVING" if self._readiness.ready else "NOT_SERVING")
