"""Clients for a PodResources socket, kubelet's or bayplan's."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import grpc

from bayplan.common.rpc.channel import MAX_MESSAGE_BYTES, unix_channel
from bayplan.wire import podresources_v1_pb2_grpc as v1
from bayplan.wire import podresources_v1alpha1_pb2_grpc as v1alpha1

if TYPE_CHECKING:
    from bayplan.wire.podresources_v1_pb2_grpc import PodResourcesListerAsyncStub as V1Stub
    from bayplan.wire.podresources_v1alpha1_pb2_grpc import (
        PodResourcesListerAsyncStub as V1alpha1Stub,
    )

Stub = TypeVar("Stub")
SOCKET = "kubelet"
"""The socket's name, without its .sock."""


def get_v1_client(
    socket: str | Path, timeout: float = 10.0, max_message_size: int = MAX_MESSAGE_BYTES
) -> AbstractAsyncContextManager["V1Stub"]:
    """`socket` is a path or a unix:// address, and need not exist yet.

    Each call waits for the connection and the answer for up to `timeout` seconds. An answer above
    `max_message_size` bytes is RESOURCE_EXHAUSTED.
    """
    return _client(v1.PodResourcesListerStub, socket, timeout, max_message_size)


def get_v1alpha1_client(
    socket: str | Path, timeout: float = 10.0, max_message_size: int = MAX_MESSAGE_BYTES
) -> AbstractAsyncContextManager["V1alpha1Stub"]:
    """`get_v1_client`, for the deprecated version."""
    return _client(v1alpha1.PodResourcesListerStub, socket, timeout, max_message_size)


@asynccontextmanager
async def _client(
    make: Callable[[grpc.aio.Channel], Stub], socket: str | Path, timeout: float, size: int
) -> AsyncIterator[Stub]:
    path = str(socket).removeprefix("unix://")
    if "://" in path:
        raise ValueError(f"{socket} is not a unix socket; write a path or unix:///path")
    async with unix_channel(Path(path), max_message_bytes=size) as channel:
        stub = make(channel)
        for name, call in vars(stub).items():
            setattr(stub, name, partial(call, timeout=timeout, wait_for_ready=True))
        yield stub
