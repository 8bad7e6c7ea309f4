"""One connection to the runtime: register, then answer its calls until it hangs up."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import closing
from pathlib import Path

import grpc
from google.protobuf.message import DecodeError
from google.protobuf.message import Message as Protobuf
from google.protobuf.message_factory import GetMessageClass

from bayplan.node.nri import framing
from bayplan.node.nri.framing import Message, ProtocolError
from bayplan.wire import nri_pb2 as nri
from bayplan.wire import ttrpc_pb2 as ttrpc

HANDSHAKE_SECONDS = 30.0
WRITE_SECONDS = 5.0
_PLUGIN = nri.DESCRIPTOR.services_by_name["Plugin"]
_RUNTIME = nri.DESCRIPTOR.services_by_name["Runtime"]


class CallError(Exception):
    """Answers a call with an error, which fails the runtime's operation."""

    def __init__(self, message: str, code: grpc.StatusCode = grpc.StatusCode.UNKNOWN) -> None:
        super().__init__(message)
        self.code = code


Answer = Callable[[str, Protobuf], Awaitable[Protobuf]]
"""Takes a method's name and its request."""


async def converse(
    socket: Path, answer: Answer, *, name: str, index: str, annotations: Collection[str] = ()
) -> None:
    """Returns when the runtime hangs up. Raises OSError or ProtocolError.

    The runtime makes one call at a time, so calls are answered in order and nothing queues.
    """
    async with asyncio.timeout(HANDSHAKE_SECONDS) as handshake:
        reader, writer = await asyncio.open_unix_connection(socket)
        with closing(writer):
            await _send(writer, _registration(name, index))
            async for message in _messages(reader, framing.Decoder(annotations)):
                if (message.channel, message.kind) == (framing.RUNTIME_CHANNEL, framing.RESPONSE):
                    _check_registered(message.body)
                elif (message.channel, message.kind) == (framing.PLUGIN_CHANNEL, framing.REQUEST):
                    handshake.reschedule(None)
                    body = (await _respond(message.body, answer)).SerializeToString()
                    await _send(writer, message._replace(kind=framing.RESPONSE, body=body))


def _registration(name: str, index: str) -> Message:
    payload = nri.RegisterPluginRequest(plugin_name=name, plugin_idx=index).SerializeToString()
    request = ttrpc.Request(service=_RUNTIME.full_name, method="RegisterPlugin", payload=payload)
    return Message(framing.RUNTIME_CHANNEL, 1, framing.REQUEST, request.SerializeToString())


def _check_registered(body: bytes) -> None:
    try:
        status = ttrpc.Response.FromString(body).status
    except DecodeError as error:
        raise ProtocolError(f"the answer to RegisterPlugin is malformed: {error}") from None
    if status.code:
        raise ProtocolError(f"the runtime refused the plugin: {status.message}")


async def _respond(body: bytes, answer: Answer) -> ttrpc.Response:
    try:
        reply = await answer(*_parse_call(body))
    except CallError as error:
        return ttrpc.Response(status=ttrpc.Status(code=error.code.value[0], message=str(error)))
    return ttrpc.Response(payload=reply.SerializeToString())


def _parse_call(body: bytes) -> tuple[str, Protobuf]:
    try:
        call = ttrpc.Request.FromString(body)
        if call.service != _PLUGIN.full_name or call.method not in _PLUGIN.methods_by_name:
            # This code makes a newer runtime fall back to StateChange.
            raise CallError(f"no method {call.method[:80]}", grpc.StatusCode.UNIMPLEMENTED)
        request = GetMessageClass(_PLUGIN.methods_by_name[call.method].input_type)
        return call.method, request.FromString(call.payload)
    except DecodeError as error:
        # An error reply would fail a container. Hanging up lets it start, and resynchronises.
        raise ProtocolError(f"a call is malformed: {error}") from None


async def _messages(
    reader: asyncio.StreamReader, decoder: framing.Decoder
) -> AsyncIterator[Message]:
    while data := await reader.read(1 << 16):
        for message in decoder.feed(data):
            yield message


async def _send(writer: asyncio.StreamWriter, message: Message) -> None:
    writer.write(framing.encode(message))
    async with asyncio.timeout(WRITE_SECONDS):
        await writer.drain()
