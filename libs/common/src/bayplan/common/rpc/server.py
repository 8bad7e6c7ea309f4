"""Servers on unix sockets and on TCP."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import grpc

from bayplan.common.aio.socket_watcher import SocketWatcher
from bayplan.common.aio.tasks import first_of, wait_at_most
from bayplan.common.errors import ConfigError
from bayplan.common.files import FileIdentity, identify, is_served, scratch_name
from bayplan.common.readiness import Readiness
from bayplan.common.rpc.channel import MAX_MESSAGE_BYTES, keepalive
from bayplan.common.rpc.handlers import ServiceDescriptor, Streams, bind
from bayplan.common.rpc.health import HEALTH_SERVICE, Health
from bayplan.common.rpc.reflection import REFLECTION_SERVICE, Reflection

Services = Mapping[ServiceDescriptor, object]
"""Each service's descriptor, with the object that answers it; see `handlers`."""

MAX_SOCKET_PATH = 107
GRACE_SECONDS = 5.0
PROBE_SECONDS = 1.0


@asynccontextmanager
async def serve_unix(
    path: Path,
    services: Services,
    *,
    readiness: Readiness | None = None,
    grace: float = GRACE_SECONDS,
) -> AsyncIterator[FileIdentity]:
    """Serve at `path`, replacing what is there. On leaving, remove the socket if it is still ours.

    grpcio deletes the path it bound when it stops, even if a successor owns that path by then.
    So it binds a scratch name, which is renamed once the server answers.
    """
    scratch = scratch_name(path)
    if max(len(os.fsencode(path)), len(os.fsencode(scratch))) > MAX_SOCKET_PATH:
        raise ConfigError(f"{path} is too long for a socket; the limit is {MAX_SOCKET_PATH} bytes")

    def listen(server: grpc.aio.Server) -> int:
        try:
            return server.add_insecure_port(f"unix:{scratch}")
        except RuntimeError:
            raise OSError(f"cannot make a socket in {path.parent}") from None

    async with _serving(services, listen, readiness, grace):
        scratch.chmod(0o600)
        if not (ours := identify(scratch)):
            raise FileNotFoundError(f"{path.parent} was emptied while {path.name} was being made")
        scratch.replace(path)
        try:
            yield ours
        finally:
            if identify(path) == ours:
                path.unlink(missing_ok=True)


async def keep_served(
    path: Path,
    services: Services,
    *,
    readiness: Readiness | None = None,
    while_served: Callable[[], Coroutine[Any, Any, object]] = lambda: asyncio.Event().wait(),
) -> None:
    """Serve at `path` until cancelled, and make the socket again whenever it is removed.

    It takes the path at once. If a successor then takes it, this waits until that one has left.
    `while_served` runs for each new socket and is cancelled with it; if it returns, the socket is
    made again, which is how a plugin has kubelet register it anew.
    """
    with SocketWatcher(stat_interval=30) as sockets:
        while True:
            path.parent.mkdir(mode=0o750, parents=True, exist_ok=True)
            async with serve_unix(path, services, readiness=readiness) as ours:
                await first_of(sockets.changed(path, ours), while_served())
            # A successor that is killed leaves its socket behind, and so changes no file.
            while (theirs := identify(path)) and is_served(path):
                await wait_at_most(PROBE_SECONDS, sockets.changed(path, theirs))


@asynccontextmanager
async def serve_tcp(
    address: tuple[str, int],
    services: Services,
    *,
    credentials: grpc.ServerCredentials | None = None,
    readiness: Readiness | None = None,
    max_request_bytes: int = MAX_MESSAGE_BYTES,
) -> AsyncIterator[int]:
    """Gives the port, which is useful when the address asks for port 0."""
    host = address[0] or "::"
    target = f"[{host}]:{address[1]}" if ":" in host else f"{host}:{address[1]}"

    def listen(server: grpc.aio.Server) -> int:
        try:
            if credentials:
                return server.add_secure_port(target, credentials)
            return server.add_insecure_port(target)
        except RuntimeError:
            raise ConfigError(f"cannot listen on {target}; is the port in use?") from None

    options = [
        # A peer across the network can vanish without a word, and its calls must then end.
        *keepalive(10),
        ("grpc.http2.min_ping_interval_without_data_ms", 5000),
        # What a caller may send ahead of being read stays small.
        ("grpc.http2.bdp_probe", 0),
        # Each connection has a buffer of this size, and a node has four connections.
        ("grpc.tsi.max_frame_size", 4096),
    ]
    async with _serving(
        services, listen, readiness, GRACE_SECONDS, max_request_bytes, options
    ) as port:
        yield port


@asynccontextmanager
async def _serving(
    services: Services,
    listen: Callable[[grpc.aio.Server], int],
    readiness: Readiness | None,
    grace: float,
    max_request_bytes: int = MAX_MESSAGE_BYTES,
    options: Sequence[tuple[str, int]] = (),
) -> AsyncIterator[int]:
    streams = Streams()
    names = [service.full_name for service in services]
    health = Health(readiness or Readiness(), names)
    reflection = Reflection([*names, HEALTH_SERVICE.full_name])
    server = grpc.aio.server(
        handlers=[
            *(bind(service, servicer, streams=streams) for service, servicer in services.items()),
            bind(HEALTH_SERVICE, health, streams=streams, traced=False),
            bind(REFLECTION_SERVICE, reflection, streams=streams),
        ],
        options=[
            ("grpc.max_receive_message_length", max_request_bytes),
            ("grpc.so_reuseport", 0),
            *options,
        ],
    )
    port = listen(server)
    try:
        await server.start()
        yield port
    finally:
        streams.end()
        # grpcio waits with wait_for, which before Python 3.12 can swallow our cancellation.
        await asyncio.shield(server.stop(grace))
