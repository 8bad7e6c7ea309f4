"""The kernel's news of sysfs, which inotify does not cover: uevents and link changes."""

import asyncio
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import structlog

log = structlog.get_logger()
_NETLINK_ROUTE, _NETLINK_KOBJECT_UEVENT = 0, 15
_FIRST_GROUP = 1  # Links for the one, the kernel's own events for the other.


@contextmanager
def kernel_events(changed: Callable[[], None]) -> Iterator[None]:
    """Calls `changed` after each burst. Where netlink is forbidden, it never does."""
    loop = asyncio.get_running_loop()

    def drain(listener: socket.socket) -> None:
        # An overflow is an error too, and is news like any other.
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
