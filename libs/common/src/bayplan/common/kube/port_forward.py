"""A loopback port that leads to a pod's, through the API server, as kubectl port-forward does."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import httpx2 as httpx
from httpx2.websockets import AsyncWebSocketSession, HTTPXWSException, WebSocketUpgradeError

from bayplan.common.aio.tasks import first_of
from bayplan.common.errors import describe
from bayplan.common.kube.client import DEADLINE_SECONDS
from bayplan.common.kube.credentials import Credentials
from bayplan.common.kube.objects import Key
from bayplan.common.kube.resources import PODS
from bayplan.common.tcp import serve_tcp

_PROTOCOL = "v4.channel.k8s.io"
_DATA = b"\0"
_CHUNK_BYTES = 32 << 10


@dataclass
class Tunnel:
    """The local end of a port-forward."""

    port: int = 0
    error: str = ""
    """Why the last connection broke. The client at this end sees only a closed socket."""
    forbidden: bool = False
    """It broke because the user lacks the right."""


@asynccontextmanager
async def port_forward(credentials: Credentials, pod: Key, port: int) -> AsyncIterator[Tunnel]:
    tunnel = Tunnel()
    path = PODS.path(pod.name, namespace=pod.namespace, subresource="portforward")
    http = httpx.AsyncClient(
        base_url=credentials.server,
        verify=credentials.tls,
        auth=credentials.auth,
        timeout=DEADLINE_SECONDS,
    )

    async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            async with http.websocket(
                path, params={"ports": port}, subprotocols=[_PROTOCOL]
            ) as socket:
                tunnel.error = await first_of(_send(reader, socket), _receive(socket, writer))
        except* (HTTPXWSException, httpx.HTTPError, OSError) as errors:
            tunnel.error = _explain(error := errors.exceptions[0])
            tunnel.forbidden = (
                isinstance(error, WebSocketUpgradeError) and error.response.status_code == 403
            )

    async with http, serve_tcp(carry, "127.0.0.1", 0) as tunnel.port:
        yield tunnel


async def _send(reader: asyncio.StreamReader, socket: AsyncWebSocketSession) -> str:
    while data := await reader.read(_CHUNK_BYTES):
        await socket.send_bytes(_DATA + data)
    return ""


async def _receive(socket: AsyncWebSocketSession, writer: asyncio.StreamWriter) -> str:
    """Gives the far end's complaint. A message's first byte is its channel: data, or errors."""
    greeted: set[bytes] = set()
    while True:
        message = await socket.receive_bytes()
        channel, content = message[:1], message[1:]
        if channel not in greeted:
            greeted.add(channel)
            content = content[2:]  # Each channel opens with the port's number.
        if channel == _DATA:
            writer.write(content)
            await writer.drain()
        elif content:
            return content.decode(errors="replace")


def _explain(error: BaseException) -> str:
    if isinstance(error, WebSocketUpgradeError):
        status = error.response.status_code
        advice = "; you need get and create on pods/portforward" if status == 403 else ""
        return f"the API server refused the port-forward with {status}{advice}"
    return f"the port-forward broke: {describe(error)}"
