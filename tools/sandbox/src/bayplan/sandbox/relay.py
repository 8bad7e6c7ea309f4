"""The only way into the sandbox's network: a listening socket that the host made and handed in."""

import socket
import threading
from contextlib import suppress


def relay(listener: socket.socket, target: tuple[str, int]) -> None:
    """Join each connection that the listener accepts to `target`, for ever."""
    while True:
        outside, _ = listener.accept()
        threading.Thread(target=_join, args=(outside, target), daemon=True).start()


def _join(outside: socket.socket, target: tuple[str, int]) -> None:
    with suppress(OSError), outside, socket.create_connection(target) as inside:
        for end in (outside, inside):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        back = threading.Thread(target=_copy, args=(inside, outside), daemon=True)
        back.start()
        _copy(outside, inside)
        back.join()


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
