"""Changes in sysfs, which inotify does not report: uevents and changes of network links."""

import asyncio
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import structlog

log = structlog.get_logger()
_NETLINK_ROUTE, _NETLINK_KOBJECT_UEVENT = 0, 15
_FIRST_GROUP = 1  # RTMGRP_LINK for the first protocol, the kernel's uevents for the second.


@contextmanager
def kernel_events(changed: Callable[[], None]) -> Iterator[None]:
    """Calls `changed` after each burst. Where netlink is forbidden, it never does."""
    loop = asyncio.get_running_loop()

    def drain(listener: socket.socket) -> None:
        # It ends with an error: nothing is left, or the queue overflowed. Both mean a change.
        with suppress(OSError):
            while listener.recv(1):
                pass
        changed()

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
        yield
