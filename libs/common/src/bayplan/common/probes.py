"""/healthz, /readyz and /metrics. Served on the event loop, so an answer proves that it turns."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from http import HTTPStatus

import prometheus_client

from bayplan.common.errors import ConfigError
from bayplan.common.readiness import Readiness
from bayplan.common.tcp import serve_tcp

REQUEST_BYTES = 16 << 10
REQUEST_SECONDS = 10.0


@asynccontextmanager
async def serve_probes(
    address: tuple[str, int], readiness: Readiness, *, shared: bool = False
) -> AsyncIterator[None]:
    """`shared` lets two instances overlap on the host's network; either may then answer."""
    host, port = address
    answer = partial(_answer, readiness)
    async with AsyncExitStack() as stack:
        try:
            await stack.enter_async_context(
                serve_tcp(answer, host or None, port, limit=REQUEST_BYTES, reuse_port=shared)
            )
        except OSError as error:
            raise ConfigError(f"--http-address: cannot listen on {host}:{port}: {error}") from None
        yield


async def _answer(
    readiness: Readiness, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    # Whoever sends something other than an HTTP request, or too slowly, is hung up on.
    with suppress(OSError, EOFError, ValueError, asyncio.LimitOverrunError):
        async with asyncio.timeout(REQUEST_SECONDS):
            method, target, _ = (await reader.readuntil(b"\r\n\r\n")).split(b" ", 2)
            status, body = _page(target.partition(b"?")[0], readiness)
            head = (
                f"HTTP/1.1 {status.value} {status.phrase}\r\n"
                "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
                f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
            )
            writer.write(head.encode() + (b"" if method == b"HEAD" else body))
            await writer.drain()


def _page(path: bytes, readiness: Readiness) -> tuple[HTTPStatus, bytes]:
    match path:
        case b"/metrics":
            return HTTPStatus.OK, prometheus_client.generate_latest()
        case b"/readyz" if not readiness.ready:
            waiting = ", ".join(sorted(readiness.outstanding.value))
            return HTTPStatus.SERVICE_UNAVAILABLE, f"waiting for: {waiting}\n".encode()
        case b"/healthz" | b"/readyz" | b"/health":  # The last is generic-device-plugin's.
            return HTTPStatus.OK, b"ok\n"
        case _:
            return HTTPStatus.NOT_FOUND, b"try /metrics, /healthz or /readyz\n"
