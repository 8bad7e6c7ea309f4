"""Reads a call that is too long to keep whole, one pod or container at a time. No I/O.

containerd 1.7 sends all of a node's pods and containers in one Synchronize, with every annotation
and variable, so pods' authors choose its size. The functions here are readers: generators that
yield how many bytes they need next, and are sent them.
"""

from collections.abc import Collection, Generator

from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from bayplan.wire import nri_pb2 as nri
from bayplan.wire import ttrpc_pb2 as ttrpc

MAX_FIELD_BYTES = 32 << 20
"""Of one pod or container. Linux starts no process with more than 6 MiB of variables."""
_MAX_ANNOTATION_LENGTH = 256
_VARINT, _SIZED = 0, 2
_PAYLOAD_TAG = ttrpc.Request.PAYLOAD_FIELD_NUMBER << 3 | _SIZED
_METHODS = nri.DESCRIPTOR.services_by_name["Plugin"].methods_by_name


def slim(message: nri.PodSandbox | nri.Container, annotations: Collection[str]) -> None:
    """Drop what a pod's author can make large, except for short values of these annotations."""
    kept = {
        key: value
        for key, value in message.annotations.items()
        if key in annotations and len(value) <= _MAX_ANNOTATION_LENGTH
    }
    message.ClearField("labels")
    message.ClearField("annotations")
    message.annotations.update(kept)
    message.DiscardUnknownFields()  # Arguments and variables among them.


def slimmed_call(length: int, annotations: Collection[str]) -> Generator[int, bytes, bytes]:
    """Reads a ttrpc request of `length` bytes, and slims what it lists. Raises ValueError."""
    call = ttrpc.Request()
    try:
        while length > 0:
            tag, head, size = yield from _field_head()
            length -= len(head) + size
            if tag == _PAYLOAD_TAG:
                call.payload = yield from _slimmed_payload(call.method, size, annotations)
            else:
                call.MergeFromString(head + (yield from _field_body(size)))
    except DecodeError as error:
        raise ValueError(str(error)) from None
    return call.SerializeToString()


def _slimmed_payload(
    method: str, length: int, annotations: Collection[str]
) -> Generator[int, bytes, bytes]:
    """Each field is a valid message by itself, and messages that are joined are merged."""
    kind = GetMessageClass(_METHODS[method].input_type) if method in _METHODS else nri.Empty
    payload = bytearray()
    while length > 0:
        _, head, size = yield from _field_head()
        length -= len(head) + size
        part = kind.FromString(head + (yield from _field_body(size)))
        for field, value in part.ListFields():
            for each in value if field.is_repeated else [value]:
                if isinstance(each, nri.PodSandbox | nri.Container):
                    slim(each, annotations)
        part.DiscardUnknownFields()
        payload += part.SerializeToString()
    return bytes(payload)


def _field_head() -> Generator[int, bytes, tuple[int, bytes, int]]:
    """A protobuf field's tag, the bytes read, and how many more it has."""
    tag, first = yield from _varint()
    if tag & 7 not in (_VARINT, _SIZED):
        raise ValueError(f"a field has wire type {tag & 7}")
    value, second = yield from _varint()
    return tag, first + second, value if tag & 7 == _SIZED else 0


def _field_body(size: int) -> Generator[int, bytes, bytes]:
    if size > MAX_FIELD_BYTES:
        raise ValueError(f"one field has {size} bytes")
    return (yield size)


def _varint() -> Generator[int, bytes, tuple[int, bytes]]:
    read = b""
    while not read or read[-1] & 0x80:
        if len(read) == 10:
            raise ValueError("a number has no end")
        read += yield 1
    return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(read)), read
