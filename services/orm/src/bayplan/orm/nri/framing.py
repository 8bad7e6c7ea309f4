"""NRI's two layers of framing: ttrpc messages, inside the frames of a multiplexer. No I/O."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

PLUGIN_CHANNEL = 1
"""The runtime calls the plugin."""
RUNTIME_CHANNEL = 2
"""The plugin calls the runtime."""
REQUEST, RESPONSE = 1, 2

MAX_MESSAGE_BYTES = 4 << 20
_FRAME_HEADER = struct.Struct(">II")
_MESSAGE_HEADER = struct.Struct(">IIBB")
MAX_FRAME_BYTES = MAX_MESSAGE_BYTES + _MESSAGE_HEADER.size
_FIRST_FRAME_BYTES = 4096


class ProtocolError(Exception):
    """The peer broke the protocol. A byte stream cannot recover, so the connection is dropped."""


class Message(NamedTuple):
    channel: int
    stream: int
    kind: int
    body: bytes


def encode(message: Message) -> bytes:
    if len(message.body) > MAX_MESSAGE_BYTES:
        raise ProtocolError(f"a message of {len(message.body)} bytes is too long to send")
    data = _MESSAGE_HEADER.pack(len(message.body), message.stream, message.kind, 0) + message.body
    # The runtime reads a header through a 4 KiB buffer, and fails on a frame that overflows it.
    # Its queue of frames is short, so the rest goes as one.
    frames = filter(None, (data[:_FIRST_FRAME_BYTES], data[_FIRST_FRAME_BYTES:]))
    return b"".join(_FRAME_HEADER.pack(message.channel, len(frame)) + frame for frame in frames)


class Decoder:
    """Turns bytes, however they are cut, into messages."""

    def __init__(self) -> None:
        self._frames = bytearray()
        self._channels = {PLUGIN_CHANNEL: bytearray(), RUNTIME_CHANNEL: bytearray()}

    def feed(self, data: bytes) -> list[Message]:
        """The messages that `data` completes. Raises ProtocolError."""
        self._frames += data
        messages = []
        for (channel, _), payload in _take(self._frames, _FRAME_HEADER, 1, MAX_FRAME_BYTES):
            if (stream := self._channels.get(channel)) is None:
                raise ProtocolError(f"a frame names channel {channel}; NRI has only 1 and 2")
            stream += payload
            for (_, number, kind, _), body in _take(stream, _MESSAGE_HEADER, 0, MAX_MESSAGE_BYTES):
                messages.append(Message(channel, number, kind, body))
        return messages


def _take(
    buffer: bytearray, header: struct.Struct, length_field: int, limit: int
) -> Iterator[tuple[tuple[int, ...], bytes]]:
    """Remove each whole record from the front of the buffer."""
    while len(buffer) >= header.size:
        fields = header.unpack_from(buffer)
        if (length := fields[length_field]) > limit:
            raise ProtocolError(f"a length of {length} bytes passes the limit of {limit}")
        if len(buffer) < (end := header.size + length):
            return
        payload = bytes(buffer[header.size : end])
        del buffer[:end]
        yield fields, payload
