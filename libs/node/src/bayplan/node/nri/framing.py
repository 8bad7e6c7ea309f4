"""NRI's two layers of framing: ttrpc messages, inside the frames of a multiplexer. No I/O."""

import struct
from collections.abc import Collection, Generator
from typing import NamedTuple

from bayplan.node.nri.oversized import slimmed_call

PLUGIN_CHANNEL = 1
"""The runtime calls the plugin."""
RUNTIME_CHANNEL = 2
"""The plugin calls the runtime."""
REQUEST, RESPONSE = 1, 2

MAX_MESSAGE_BYTES = 4 << 20
"""The limit of ttrpc. A longer call is not kept whole: see `oversized`."""
MAX_STREAMED_BYTES = 1 << 30
_FRAME_HEADER = struct.Struct(">II")
_MESSAGE_HEADER = struct.Struct(">IIBB")
_FIRST_FRAME_BYTES = 4096
_PART_BYTES = 1 << 16


class ProtocolError(Exception):
    """The peer broke the protocol. A byte stream cannot recover, so the connection is dropped."""


class Message(NamedTuple):
    """One ttrpc request or response, and the channel on which it travels."""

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
    """Turns bytes, however they are cut, into messages. A long call keeps only `annotations`."""

    def __init__(self, annotations: Collection[str] = ()) -> None:
        self._annotations = annotations
        self._messages: list[Message] = []
        self._channels = {
            number: _Pump(self._read_messages(number))
            for number in (PLUGIN_CHANNEL, RUNTIME_CHANNEL)
        }
        self._frames = _Pump(self._read_frames())

    def feed(self, data: bytes) -> list[Message]:
        """The messages that `data` completes. Raises ProtocolError."""
        self._frames.feed(data)
        messages, self._messages = self._messages, []
        return messages

    def _read_frames(self) -> Generator[int, bytes, None]:
        while True:
            number, left = _FRAME_HEADER.unpack((yield _FRAME_HEADER.size))
            if not (channel := self._channels.get(number)):
                raise ProtocolError(f"a frame names channel {number}; NRI has only 1 and 2")
            _check_length(left, MAX_STREAMED_BYTES)
            while left:
                channel.feed(part := (yield min(left, _PART_BYTES)))
                left -= len(part)

    def _read_messages(self, channel: int) -> Generator[int, bytes, None]:
        while True:
            length, stream, kind, _ = _MESSAGE_HEADER.unpack((yield _MESSAGE_HEADER.size))
            is_call = (channel, kind) == (PLUGIN_CHANNEL, REQUEST)
            _check_length(length, MAX_STREAMED_BYTES if is_call else MAX_MESSAGE_BYTES)
            try:
                body = (
                    (yield from slimmed_call(length, self._annotations))
                    if length > MAX_MESSAGE_BYTES
                    else (yield length)
                )
            except ValueError as error:
                raise ProtocolError(f"a call of {length} bytes cannot be read: {error}") from None
            self._messages.append(Message(channel, stream, kind, body))


class _Pump:
    """Drives a reader: a generator that yields how many bytes it needs next, and is sent them."""

    def __init__(self, reader: Generator[int, bytes, None]) -> None:
        self._reader = reader
        self._needed = next(reader)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data
        while len(self._buffer) >= self._needed:
            part = bytes(self._buffer[: self._needed])
            del self._buffer[: self._needed]
            self._needed = self._reader.send(part)


def _check_length(length: int, limit: int) -> None:
    if length > limit:
        raise ProtocolError(f"a length of {length} bytes passes the limit of {limit}")
