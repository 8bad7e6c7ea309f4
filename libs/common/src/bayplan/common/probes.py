"""A service's HTTP port: /healthz, /readyz, /metrics, and on a node, /inspect/<page>.

It is served on the event loop, so an answer proves that the loop turns.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from http import HTTPStatus
from ipaddress import ip_address

import prometheus_client

from bayplan.common.errors import ConfigError
from bayplan.common.readiness import Readiness
from bayplan.common.tcp import serve_tcp

REQUEST_BYTES = 16 << 10
REQUEST_SECONDS = 10.0
PAGE_SECONDS = 60.0
_BEARER = re.compile(rb"\r\nauthorization: *bearer +([!-~]+)", re.IGNORECASE)

Inspect = Callable[[str, str], Awaitable[tuple[HTTPStatus, bytes]]]
"""Answers for a page's name and the caller's token."""


@asynccontextmanager
async def serve_probes(
    address: tuple[str, int],
    readiness: Readiness,
    *,
    shared: bool = False,
    inspect: Inspect | None = None,
) -> AsyncIterator[None]:
    """`shared` lets two instances overlap on the host's network; either may then answer."""
    host, port = address
    # A port-forward arrives on loopback, whichever address the metrics are served on.
    hosts = [host, "127.0.0.1"] if inspect and host not in ("", "0.0.0.0") else host or None
    answer = partial(_answer, readiness, inspect)
    async with AsyncExitStack() as stack:
        try:
            await stack.enter_async_context(
                serve_tcp(answer, hosts, port, limit=REQUEST_BYTES, reuse_port=shared)
            )
        except OSError as error:
            raise ConfigError(f"--http-address: cannot listen on {host}:{port}: {error}") from None
        yield


async def _answer(
    readiness: Readiness,
    inspect: Inspect | None,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    # Whoever sends something other than an HTTP request, or too slowly, is hung up on.
    with suppress(OSError, EOFError, ValueError, asyncio.LimitOverrunError):
        async with asyncio.timeout(REQUEST_SECONDS) as deadline:
            method, target, headers = (await reader.readuntil(b"\r\n\r\n")).split(b" ", 2)
            path = target.partition(b"?")[0].decode()
            if inspect and path.startswith("/inspect/") and _is_from_loopback(writer):
                deadline.reschedule(asyncio.get_running_loop().time() + PAGE_SECONDS)
                bearer = _BEARER.search(headers)
                token = bearer[1].decode() if bearer else ""
                status, body = await inspect(path.removeprefix("/inspect/"), token)
            else:
                status, body = _page(path, readiness)
            head = (
                f"HTTP/1.1 {status.value} {status.phrase}\r\n"
                "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
                f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
            )
            writer.write(head.encode() + (b"" if method == b"HEAD" else body))
            await writer.drain()


def _is_from_loopback(writer: asyncio.StreamWriter) -> bool:
    """The port has no TLS, so neither tokens nor reports may cross the network."""
    peer = writer.get_extra_info("peername")
    return bool(peer) and ip_address(peer[0]).is_loopback


def _page(path: str, readiness: Readiness) -> tuple[HTTPStatus, bytes]:
    match path:
        case "/metrics":
            return HTTPStatus.OK, prometheus_client.generate_latest()
        case "/readyz" if not readiness.ready:
            waiting = ", ".join(sorted(readiness.outstanding.value))
            return HTTPStatus.SERVICE_UNAVAILABLE, f"waiting for: {waiting}\n".encode()
        case "/healthz" | "/readyz" | "/health":  # The last is generic-device-plugin's.
            return HTTPStatus.OK, b"ok\n"
        case _:
            return HTTPStatus.NOT_FOUND, b"try /metrics, /healthz or /readyz\n"
