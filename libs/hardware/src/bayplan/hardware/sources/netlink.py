"""Asks the kernel about the network of this thread's namespace. Everything here blocks.

pyroute2 encodes and decodes the messages. It is imported late, since it is large and most
inventories have no interface. Its sockets are not used: they start an event loop for each request,
which takes longer than the request, and cannot be done inside another loop.
"""

import os
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from bayplan.hardware.host import Host

DUMP = 0x300
_REQUEST_WITH_ACK, _DUMP_INTERRUPTED = 0x05, 0x10
_NLMSG_ERROR, _NLMSG_DONE = 2, 3
_NETLINK_ROUTE, _SOL_NETLINK, _EXT_ACK, _GET_STRICT_CHK = 0, 270, 11, 12
_RTM_GETLINK, _RTM_GETADDR, _RTM_GETROUTE = 18, 22, 26
_HEADER = struct.Struct("IHH8x")
_UNICAST, _GLOBAL = 1, 0


def ask(
    request: Any,
    kind: int,
    flags: int = 0,
    *,
    protocol: int = _NETLINK_ROUTE,
    wanted: Callable[[bytes], object] = bool,
) -> list[Any]:
    """Gives the answers, as messages of the request's class. Raises OSError with the reason.

    `wanted` sees each answer's bytes, and spares the decoding of those that it rejects.
    """
    from pyroute2.netlink import nlmsgerr

    request.reset()
    request["header"].update(type=kind, flags=_REQUEST_WITH_ACK | flags)
    request.encode()
    answers = []
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol) as kernel:
        with suppress(OSError):  # Before Linux 4.20, dumps are not filtered.
            kernel.setsockopt(_SOL_NETLINK, _EXT_ACK, 1)
            kernel.setsockopt(_SOL_NETLINK, _GET_STRICT_CHK, 1)
        kernel.send(request.data)
        for answer_kind, answer_flags, message in _received(kernel):
            if answer_flags & _DUMP_INTERRUPTED:
                return ask(request, kind, flags, protocol=protocol, wanted=wanted)
            if answer_kind in (_NLMSG_ERROR, _NLMSG_DONE):
                break
            if wanted(message[_HEADER.size :]):
                answers.append(_decoded(type(request), message))
    if code := -struct.unpack_from("i", message, _HEADER.size)[0]:
        reason = _decoded(nlmsgerr, message).get_attr("NLMSGERR_ATTR_MSG")
        raise OSError(code, reason or os.strerror(code))
    return answers


def _received(kernel: socket.socket) -> Iterator[tuple[int, int, bytes]]:
    """Each message, after its type and its flags."""
    while data := kernel.recv(1 << 16):
        start = 0
        while start < len(data):
            length, kind, flags = _HEADER.unpack_from(data, start)
            yield kind, flags, data[start : start + length]
            start += (length + 3) & ~3


def _decoded(message_class: Any, data: bytes) -> Any:
    message = message_class(data)
    message.decode()
    return message


def ask_link(index: int, kind: int = _RTM_GETLINK, **fields: Any) -> list[Any]:
    """`ask`, about one interface. `fields` are those of pyroute2's `ifinfmsg`."""
    from pyroute2.netlink.rtnl.ifinfmsg import ifinfmsg

    return ask(ifinfmsg().load({"index": index, **fields}), kind)


def addresses_of(index: int) -> list[Any]:
    from pyroute2.netlink.rtnl.ifaddrmsg import ifaddrmsg

    found = ask(ifaddrmsg().load({"index": index}), _RTM_GETADDR, DUMP)
    return [each for each in found if each["index"] == index]


def routes(wanted: Callable[[bytes], object] = bool, **fields: Any) -> list[Any]:
    """Of every table. `fields` are those of pyroute2's `rtmsg`, by which the kernel filters."""
    from pyroute2.netlink.rtnl.rtmsg import rtmsg

    return [
        route
        for family in (socket.AF_INET, socket.AF_INET6)
        for route in ask(
            rtmsg().load({"family": family, **fields}), _RTM_GETROUTE, DUMP, wanted=wanted
        )
        if route["family"] == family  # Without IPv6, the kernel answers with every other family.
    ]


def default_route_interfaces(host: Host) -> set[str]:
    """Every next hop of every default route."""
    found = routes(lambda route: route[1] == 0)  # That byte is the destination's prefix length.
    defaults = [each for each in found if each["type"] == _UNICAST]
    indices = {route.get_attr("RTA_OIF") for route in defaults}
    indices |= {hop["oif"] for route in defaults for hop in route.get_attr("RTA_MULTIPATH") or ()}
    names = set()
    for index in filter(None, indices):
        with suppress(OSError):  # It has just gone, and its route with it.
            names.add(socket.if_indextoname(index))
    return names


def main_name(host: Host, name: str) -> str:
    """The name of the interface that has this alternative name; empty if there is none."""
    if host.shares_network:
        with suppress(OSError):
            [link] = ask_link(0, attrs=[("IFLA_ALT_IFNAME", name)])
            return str(link.get_attr("IFLA_IFNAME"))
    return ""


def has_address(host: Host, name: str) -> bool:
    """Whether the interface has more than the link-local address that it gives itself."""
    if host.shares_network:
        with suppress(OSError):
            return any(a["scope"] == _GLOBAL for a in addresses_of(socket.if_nametoindex(name)))
    return False
