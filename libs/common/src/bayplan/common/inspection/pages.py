"""The pages that every node service has."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import grpc
import msgspec

from bayplan.common.errors import describe
from bayplan.common.kubelet.layout import KubeletLayout
from bayplan.common.kubelet.pod_resources import PodResourcesClient
from bayplan.common.reports.reader import read_report
from bayplan.common.reports.view import usage_file
from bayplan.common.settings import ServiceSettings

Page = Callable[[Any], Awaitable[bytes]]
"""Takes the service's settings. Raises PageError or CommandError."""


class PageError(Exception):
    """The page cannot be made now. The caller is shown the message."""


class KubeletAnswers(msgspec.Struct, frozen=True):
    """Two serialised replies of kubelet's PodResources API."""

    listed: bytes
    allocatable: bytes


def node_audience(node: str) -> str:
    return f"bayplan-node:{node}"


def standard_pages(service: str) -> dict[str, Page]:
    async def report(settings: ServiceSettings) -> bytes:
        # From the socket, since during an update another instance may be the report's writer.
        if found := (await read_report(settings.run_dir, service)).report:
            return found.SerializeToString()
        raise PageError("it has no report yet")

    async def kubelet(settings: ServiceSettings) -> bytes:
        return msgspec.msgpack.encode(await ask_kubelet(settings.kubelet_dir))

    async def usage(settings: ServiceSettings) -> bytes:
        return read_usage_file(settings.run_dir, service)

    return {"report": report, "kubelet": kubelet, "usage": usage}


def read_usage_file(run_dir: Path, service: str) -> bytes:
    try:
        return usage_file(run_dir, service).read_bytes()
    except FileNotFoundError:
        raise PageError("it has measured nothing yet") from None


async def ask_kubelet(kubelet_dir: Path) -> KubeletAnswers:
    """Who holds which devices, for a node where podresources does not run. Raises PageError."""
    socket = KubeletLayout(kubelet_dir).pod_resources_socket
    try:
        async with PodResourcesClient(socket) as kubelet:
            listed, allocatable = await kubelet.list_pods(), await kubelet.allocatable()
    except grpc.aio.AioRpcError as error:
        raise PageError(f"kubelet does not answer at {socket}: {describe(error)}") from None
    return KubeletAnswers(listed.SerializeToString(), allocatable.SerializeToString())
