"""Moves an RDMA device between network namespaces. pyroute2 does not speak RDMA's netlink."""

import errno
import os
import socket
import struct

_NETLINK_RDMA = 20
_GET, _SET = (5 << 10) + 1, (5 << 10) + 2
_REQUEST, _ACK, _DUMP = 1, 4, 0x300
_ERROR, _DONE = 2, 3
_INDEX, _NAME, _NAMESPACE = 1, 2, 68
_HEADER = struct.Struct("IHHII")


def move(name: str, namespace: int) -> None:
    """From this thread's namespace to that of the descriptor, if the kernel keeps them apart.

    By default it does not, and every namespace sees every RDMA device. Blocks.
    """
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_RDMA) as kernel:
        for device in _ask(kernel, _GET, _DUMP):
            if device[_NAME].rstrip(b"\0").decode() == name:
                [index] = struct.unpack("I", device[_INDEX])
                body = struct.pack("HHIHHI", 8, _INDEX, index, 8, _NAMESPACE, namespace)
                try:
                    _ask(kernel, _SET, _ACK, body)
                except OSError as error:
                    if error.errno != errno.EOPNOTSUPP:
                        raise


def _ask(kernel: socket.socket, kind: int, flags: int, body: bytes = b"") -> list[dict[int, bytes]]:
    """Gives the attributes of each message of the answer."""
    kernel.send(_HEADER.pack(_HEADER.size + len(body), kind, _REQUEST | flags, 0, 0) + body)
    answer: list[dict[int, bytes]] = []
    while data := kernel.recv(1 << 16):
        while data:
            length, kind, *_ = _HEADER.unpack_from(data)
            body, data = data[_HEADER.size : length], data[_aligned(length) :]
            if kind in (_ERROR, _DONE):
                if code := -struct.unpack_from("i", body)[0]:
                    raise OSError(code, os.strerror(code))
                return answer
            answer.append(fields := dict[int, bytes]())
            while body:
                length, field = struct.unpack_from("HH", body)
                fields[field], body = body[4:length], body[_aligned(length) :]
    return answer


def _aligned(length: int) -> int:
    return (length + 3) & ~3
