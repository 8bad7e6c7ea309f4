"""The standard gRPC reflection service, for tools such as grpcurl."""

from collections.abc import AsyncIterator, Collection
from typing import Any

from grpc_reflection.v1alpha.reflection_pb2 import DESCRIPTOR, ServerReflectionRequest

from bayplan.common.rpc.handlers import Context

REFLECTION_SERVICE = DESCRIPTOR.services_by_name["ServerReflection"]


class Reflection:
    """Describes a server's services. The library that answers is loaded on the first call."""

    def __init__(self, services: Collection[str]) -> None:
        self._services = [*services, REFLECTION_SERVICE.full_name]

    async def ServerReflectionInfo(self, context: Context) -> None:
        from grpc_reflection.v1alpha.reflection import aio

        async def requests() -> AsyncIterator[ServerReflectionRequest]:
            while isinstance(request := await context.read(), ServerReflectionRequest):
                yield request

        servicer: Any = aio.ReflectionServicer(self._services)
        async for reply in servicer.ServerReflectionInfo(requests(), context):
            await context.write(reply)
