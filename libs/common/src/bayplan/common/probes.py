"""A service's HTTP port: /healthz, /readyz, /metrics, and on a node, /inspect/<page>.

It is served on the event loop, so an answer proves that the loop turns.
"""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from http import HTTPStatus
from ipaddress import ip_address

import prometheus_client
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from bayplan.common.errors import ConfigError
from bayplan.common.inspection.server import Inspection
from bayplan.common.readiness import Readiness
from bayplan.common.tcp import serve_tcp

REQUEST_BYTES = 16 << 10
REQUEST_SECONDS = 10.0
PAGE_SECONDS = 60.0
_BEARER = re.compile(rb"\r\nauthorization: *bearer +([!-~]+)", re.IGNORECASE)


@asynccontextmanager
async def serve_probes(
    address: tuple[str, int],
    readiness: Readiness,
    *,
    shared: bool = False,
    inspection: Inspection | None = None,
) -> AsyncIterator[None]:
    """`shared` lets two instances overlap on the host's network; either may then answer."""
    host, port = address
    # A port-forward arrives on loopback, whichever address the metrics are served on.
    hosts = [host, "127.0.0.1"] if inspection and host not in ("", "0.0.0.0") else host or None
    answer = partial(_answer, readiness, inspection)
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
    inspection: Inspection | None,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    # Whoever sends something other than an HTTP request, or too slowly, is hung up on.
    with suppress(OSError, EOFError, ValueError, asyncio.LimitOverrunError):
        async with asyncio.timeout(REQUEST_SECONDS) as deadline:
            method, target, headers = (await reader.readuntil(b"\r\n\r\n")).split(b" ", 2)
            path = target.partition(b"?")[0].decode()
            bearer = _BEARER.search(headers)
            token, is_local = bearer[1].decode() if bearer else "", _is_from_loopback(writer)
            if inspection and is_local and path.startswith("/inspect/"):
                deadline.reschedule(asyncio.get_running_loop().time() + PAGE_SECONDS)
                status, body = await inspection.answer(path.removeprefix("/inspect/"), token)
            elif inspection and not is_local and path == "/metrics":
                status, body = HTTPStatus.OK, await _metrics_from_afar(inspection, token)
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
    """The port has no TLS, so reports, and the tokens that read them, may not cross the network."""
    peer = writer.get_extra_info("peername")
    return bool(peer) and ip_address(peer[0]).is_loopback


async def _metrics_from_afar(inspection: Inspection, token: str) -> bytes:
    """The series that name pods are left out, unless the caller may read them."""
    families = list(prometheus_client.REGISTRY.collect())
    public = [each for each in families if not any("pod" in s.labels for s in each.samples)]
    whole = len(public) == len(families) or (token and await inspection.may_scrape(token))
    return prometheus_client.generate_latest(_Collected(families if whole else public))


class _Collected(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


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
