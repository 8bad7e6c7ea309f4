"""Changes in sysfs, which inotify does not report: uevents and changes of network links."""

import asyncio
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import structlog

log = structlog.get_logger()
_NETLINK_ROUTE, _NETLINK_KOBJECT_UEVENT = 0, 15
_FIRST_GROUP = 1  # RTMGRP_LINK for the first protocol, the kernel's uevents for the second.
LINK_SETTLE_SECONDS = 0.1
"""An interface that moves into a pod changes several times, and a scan meanwhile would slow it."""
_FAMILY_AT, _LINK_HEADERS, _IFLA_IFNAME, _IFLA_INFO_KIND = 16, 32, 3, 1
_KINDS_OF_POD_NETWORKS = [
    struct.pack("HH", 4 + len(kind), _IFLA_INFO_KIND) + kind
    for kind in (b"veth\0", b"netkit\0", b"bridge\0")
]


@contextmanager
def kernel_events(changed: Callable[[str], None]) -> Iterator[None]:
    """Calls `changed` after each burst. Where netlink is forbidden, it never does.

    It is given the interface's name if the change was only to a veth, a bridge or the like, since
    every pod's start and end makes several of those. For any other change it is given "".
    """
    loop = asyncio.get_running_loop()
    settling: dict[str, asyncio.TimerHandle] = {}

    def drain(listener: socket.socket) -> None:
        subjects: set[str | None] = set()
        try:
            while message := listener.recv(1 << 14):
                subjects.add(_subject(listener.proto, message))
        except BlockingIOError:
            pass
        except OSError:  # The queue overflowed, so anything may have changed.
            subjects.add("")
        for each in subjects:
            if each is None:
                continue
            if listener.proto == _NETLINK_KOBJECT_UEVENT:
                changed(each)
            elif each not in settling:
                settling[each] = loop.call_later(LINK_SETTLE_SECONDS, settled, each)

    def settled(subject: str) -> None:
        del settling[subject]
        changed(subject)

    with ExitStack() as stack:
        for protocol in (_NETLINK_ROUTE, _NETLINK_KOBJECT_UEVENT):
            try:
                listener = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)
                stack.enter_context(listener).bind((0, _FIRST_GROUP))
            except OSError as error:
                log.warning("no kernel events; polling instead", error=str(error))
                continue
            listener.setblocking(False)
            loop.add_reader(listener, drain, listener)
            stack.callback(loop.remove_reader, listener)
        try:
            yield
        finally:
            for timer in settling.values():
                timer.cancel()


def _subject(protocol: int, message: bytes) -> str | None:
    """Such an interface's name, or else empty. None for a uevent that a link message repeats."""
    if protocol == _NETLINK_KOBJECT_UEVENT:
        return None if b"/net/" in message.partition(b"\0")[0] else ""
    is_of_a_port = message[_FAMILY_AT] == socket.AF_BRIDGE
    if is_of_a_port or any(kind in message for kind in _KINDS_OF_POD_NETWORKS):
        length, kind = struct.unpack_from("HH", message, _LINK_HEADERS)
        if kind == _IFLA_IFNAME:  # The kernel puts it first.
            name = message[_LINK_HEADERS + 4 : _LINK_HEADERS + length - 1]
            return name.decode(errors="replace")
    return ""
