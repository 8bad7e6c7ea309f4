"""Binds a plain object's methods to a gRPC service.

A method is named as in the .proto and takes (request, context). A unary one is a coroutine; a
streaming one is an async generator. Either may give bytes in place of a message, to serve an
answer that is already serialised. One that streams both ways is a coroutine that takes only the
context, and reads and writes through it. A method that the object lacks is UNIMPLEMENTED.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from prometheus_client import Counter, Histogram

from bayplan.common.tracing import request_span, tracing_enabled

ServiceDescriptor = Any
"""`DESCRIPTOR.services_by_name[name]` of a stub; its class depends on protobuf's backend."""
Context = grpc.aio.ServicerContext[Any, Any]
_Unary = Callable[[Any, Context], Awaitable[Message | bytes]]
_Streaming = Callable[[Any, Context], AsyncGenerator[Message | bytes, None]]
_Conversing = Callable[[Context], Awaitable[object]]

SECONDS = Histogram(
    "bayplan_rpc_seconds",
    "Time taken to answer a unary call.",
    ["method"],
    buckets=(0.0005, 0.002, 0.01, 0.05, 0.25, 1, 5),
)
ERRORS = Counter("bayplan_rpc_errors", "Unary calls that ended in an error.", ["method"])


class Streams:
    """A server's open streams. It ends them cleanly, so that none uses up the grace period."""

    def __init__(self) -> None:
        self._deadlines: set[asyncio.Timeout] = set()
        self._ended_at: float | None = None

    async def send(self, behaviour: _Streaming, request: Message, context: Context) -> None:
        async with self._open(), aclosing(behaviour(request, context)) as replies:
            async for reply in replies:
                await context.write(reply)

    async def converse(self, behaviour: _Conversing, requests: object, context: Context) -> None:
        async with self._open():
            await behaviour(context)

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout_at(self._ended_at) as deadline:
                self._deadlines.add(deadline)
                yield
        except TimeoutError:
            if not deadline.expired():
                raise
        finally:
            self._deadlines.remove(deadline)

    def end(self) -> None:
        self._ended_at = asyncio.get_running_loop().time()
        for deadline in self._deadlines:
            deadline.reschedule(self._ended_at)


def bind(
    service: ServiceDescriptor, servicer: object, *, streams: Streams, traced: bool = True
) -> grpc.GenericRpcHandler:
    handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}
    for method in service.methods:
        if not (behaviour := getattr(servicer, method.name, None)):
            continue
        parse = GetMessageClass(method.input_type).FromString
        if method.client_streaming:
            handlers[method.name] = grpc.stream_stream_rpc_method_handler(
                partial(streams.converse, behaviour), parse, _serialise
            )
            continue
        if method.server_streaming:
            handlers[method.name] = grpc.unary_stream_rpc_method_handler(
                partial(streams.send, behaviour), parse, _serialise
            )
            continue
        name = f"{service.full_name}/{method.name}"
        if traced and tracing_enabled():
            behaviour = _traced(name, behaviour)
        handlers[method.name] = grpc.unary_unary_rpc_method_handler(
            _measured(name, behaviour), parse, _serialise
        )
    return grpc.method_handlers_generic_handler(service.full_name, handlers)


def _serialise(reply: Message | bytes) -> bytes:
    return reply if isinstance(reply, bytes) else reply.SerializeToString()


def _measured(name: str, behaviour: _Unary) -> _Unary:
    seconds, errors = SECONDS.labels(name), ERRORS.labels(name)

    async def measured(request: Message, context: Context) -> Message | bytes:
        with seconds.time(), errors.count_exceptions():
            return await behaviour(request, context)

    return measured


def _traced(name: str, behaviour: _Unary) -> _Unary:
    async def traced(request: Message, context: Context) -> Message | bytes:
        with request_span(name, context.invocation_metadata()):
            return await behaviour(request, context)

    return traced
