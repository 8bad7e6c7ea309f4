"""Reaches the informer with nothing but a kubeconfig."""

import asyncio
import os
import random
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import grpc
from msgspec import field

from bayplan.api.informer.v1 import informer_pb2 as api
from bayplan.api.informer.v1.informer_pb2_grpc import InformerServiceStub
from bayplan.cli.access import SYSTEM_NAMESPACE, CommandError
from bayplan.cli.port_forward import Tunnel, port_forward
from bayplan.common.aio.tasks import cancel_all
from bayplan.common.errors import ConfigError, describe
from bayplan.common.kube.client import ApiError, KubeClient
from bayplan.common.kube.objects import Key, KubeObject, Pod
from bayplan.common.kube.resources import PODS, Resource
from bayplan.common.rpc.channel import MAX_MESSAGE_BYTES

PORT = 7443
NAME = "bayplan-informer"
DEADLINE_SECONDS = 30.0
SERVICE_ACCOUNTS = Resource("", "v1", "serviceaccounts")
CONFIG_MAPS = Resource("", "v1", "configmaps")


class UnreachableError(CommandError):
    """The informer gave no answer, which a node's own sockets might."""


class NotDeployedError(UnreachableError):
    pass


class ConfigMap(KubeObject, frozen=True):
    data: dict[str, str] = field(default_factory=dict)


class Informer:
    def __init__(self, channel: grpc.aio.Channel, token: str) -> None:
        self._stub = InformerServiceStub(channel)
        self._metadata = (("authorization", f"Bearer {token}"),)

    async def nodes(self, name: str = "") -> list[api.NodeState]:
        if name:
            found = await self._stub.GetNode(
                api.GetNodeRequest(name=name), metadata=self._metadata, timeout=DEADLINE_SECONDS
            )
            return [found.node]
        nodes: list[api.NodeState] = []
        request = api.ListNodesRequest()
        while True:
            page = await self._stub.ListNodes(
                request, metadata=self._metadata, timeout=DEADLINE_SECONDS
            )
            nodes += page.nodes
            if not page.next_page_token:
                return nodes
            request.page_token = page.next_page_token

    async def watch(self, name: str = "") -> AsyncIterator[list[api.NodeState]]:
        """A slow reader skips to the newest state."""
        nodes: dict[str, api.NodeState] = {}
        changed = asyncio.Event()
        following = asyncio.create_task(self._follow(name, nodes, changed))
        following.add_done_callback(lambda _: changed.set())
        try:
            while await changed.wait() and not following.done():
                changed.clear()
                began = time.monotonic()
                yield list(nodes.values())
                # Drawing blocks the loop, so the stream gets as long to catch up.
                await asyncio.sleep(time.monotonic() - began)
            following.result()
            raise UnreachableError("the informer ended the watch")
        finally:
            await cancel_all([following])

    async def _follow(
        self, name: str, nodes: dict[str, api.NodeState], changed: asyncio.Event
    ) -> None:
        synced = False
        request = api.WatchNodesRequest(name=name)
        async for event in self._stub.WatchNodes(request, metadata=self._metadata):
            if event.type == api.EVENT_TYPE_UPDATED:
                nodes[event.node.name] = event.node
            elif event.type == api.EVENT_TYPE_DELETED:
                nodes.pop(event.node.name, None)
            if synced := synced or event.type == api.EVENT_TYPE_SYNCED:
                changed.set()


@asynccontextmanager
async def connect_informer(kube: KubeClient, *, direct: bool) -> AsyncIterator[Informer]:
    """With `direct`, $BAYPLAN_INFORMER_ADDRESS replaces the port-forward. Raises CommandError."""
    address = os.environ.get("BAYPLAN_INFORMER_ADDRESS") if direct else None
    tunnel = Tunnel()
    async with AsyncExitStack() as stack:
        try:
            if not address:
                forward = port_forward(kube.credentials, await _ready_replica(kube), PORT)
                tunnel = await stack.enter_async_context(forward)
            authority = await _authority(kube, direct)
            token = await _token(kube)
        except ApiError as error:
            raise UnreachableError(f"cannot reach the informer: {error}") from None
        channel = grpc.aio.secure_channel(
            address or f"127.0.0.1:{tunnel.port}",
            grpc.ssl_channel_credentials(authority),
            options=[
                ("grpc.ssl_target_name_override", f"{NAME}.{SYSTEM_NAMESPACE}.svc"),
                ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
                ("grpc.enable_http_proxy", bool(address)),
            ],
        )
        await stack.enter_async_context(channel)
        try:
            yield Informer(channel, token)
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.NOT_FOUND:
                raise CommandError(describe(error)) from None
            cause = tunnel.error or describe(error)
            raise UnreachableError(f"the informer did not answer: {cause}") from None


async def _ready_replica(kube: KubeClient) -> Key:
    replicas = await kube.list_all(
        PODS, Pod, namespace=SYSTEM_NAMESPACE, labels=f"app.kubernetes.io/name={NAME}"
    )
    ready = [pod.key for pod in replicas.items if _is_ready(pod)]
    if not replicas.items:
        raise NotDeployedError(f"the informer is not deployed in namespace {SYSTEM_NAMESPACE}")
    if not ready:
        raise UnreachableError(f"no pod of the informer is ready in namespace {SYSTEM_NAMESPACE}")
    return random.choice(ready)


def _is_ready(pod: Pod) -> bool:
    ready = any((c.type, c.status) == ("Ready", "True") for c in pod.status.conditions)
    return ready and not pod.metadata.deletion_timestamp


async def _authority(kube: KubeClient, direct: bool) -> bytes:
    if direct and (file := os.environ.get("BAYPLAN_INFORMER_CA_FILE")):
        try:
            return Path(file).read_bytes()
        except OSError as error:
            raise ConfigError(f"BAYPLAN_INFORMER_CA_FILE: {error}") from None
    published = await kube.get(CONFIG_MAPS, "bayplan-ca", ConfigMap, namespace=SYSTEM_NAMESPACE)
    if not (authority := published.data.get("ca.crt")):
        raise UnreachableError(f"ConfigMap {SYSTEM_NAMESPACE}/bayplan-ca has no ca.crt")
    return authority.encode()


async def _token(kube: KubeClient) -> str:
    """Short-lived, and good for the informer alone: the user's own credentials never reach it."""
    request = {
        "apiVersion": "authentication.k8s.io/v1",
        "kind": "TokenRequest",
        "metadata": {"namespace": SYSTEM_NAMESPACE},
        "spec": {"audiences": [NAME], "expirationSeconds": 600},
    }
    reply = await kube.create(SERVICE_ACCOUNTS, request, name="bayplan-cli", subresource="token")
    return str(reply["status"]["token"])
