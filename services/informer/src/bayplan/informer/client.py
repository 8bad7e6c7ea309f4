"""A client of the informer's API, for a laptop or a pod. The `bayplan` command uses it too.

Given only a kubeconfig, it port-forwards to a ready replica, trusts the CA that the install has
published, and asks for a short-lived token of the account bayplan-cli. Your own credentials never
reach the informer.
"""

import asyncio
import os
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import grpc

from bayplan.api.informer.v1 import informer_pb2 as api
from bayplan.api.informer.v1.informer_pb2_grpc import InformerServiceStub
from bayplan.common.aio.latest import Latest
from bayplan.common.aio.tasks import cancel_all
from bayplan.common.errors import CommandError, ConfigError, describe
from bayplan.common.kube.accounts import CLI_ACCOUNT, TOKEN_SECONDS, request_token, system_namespace
from bayplan.common.kube.client import ApiError, KubeClient
from bayplan.common.kube.credentials import load_credentials, users_kubeconfig
from bayplan.common.kube.objects import ConfigMap, Key, Pod
from bayplan.common.kube.port_forward import Tunnel, port_forward
from bayplan.common.kube.resources import CONFIG_MAPS, PODS
from bayplan.common.rpc.channel import MAX_MESSAGE_BYTES

__all__ = ["Informer", "NoSuchNodeError", "NotDeployedError", "UnreachableError", "connect"]

PORT = 7443
NAME = "bayplan-informer"
DEADLINE_SECONDS = 30.0


class UnreachableError(CommandError):
    """The informer gave no answer. Connecting again may reach another replica."""


class NotDeployedError(UnreachableError):
    """The cluster has no pod of the informer."""


class NoSuchNodeError(CommandError):
    """The informer knows no node of that name."""


class Informer:
    """One connection. `connect` makes it, and turns its failures into this module's errors."""

    def __init__(self, channel: grpc.aio.Channel, new_token: Callable[[], Awaitable[str]]) -> None:
        self._stub = InformerServiceStub(channel)
        self._new_token = new_token
        self._token = ""
        self._renew_at = 0.0

    async def nodes(self, name: str = "") -> list[api.NodeState]:
        """The state of every node, or of the one named."""
        metadata = await self._metadata()
        if name:
            found = await self._stub.GetNode(
                api.GetNodeRequest(name=name), metadata=metadata, timeout=DEADLINE_SECONDS
            )
            return [found.node]
        nodes: list[api.NodeState] = []
        request = api.ListNodesRequest()
        while True:
            page = await self._stub.ListNodes(request, metadata=metadata, timeout=DEADLINE_SECONDS)
            nodes += page.nodes
            if not page.next_page_token:
                return nodes
            request.page_token = page.next_page_token

    async def events(
        self, name: str = "", *, triggers: Iterable["api.Trigger.ValueType"] = ()
    ) -> AsyncIterator[api.WatchNodesResponse]:
        """One event for each node, a SYNCED marker, and then one for each change.

        When the token runs out it goes on under a new one, and tells of each node once more.
        """
        request = api.WatchNodesRequest(name=name, triggers=triggers)
        told: set[str] = set()
        synced = False
        while True:
            call = self._stub.WatchNodes(request, metadata=await self._metadata())
            unseen, answered = set(told), False
            try:
                async for event in call:
                    answered = True
                    if event.type != api.EVENT_TYPE_SYNCED:
                        unseen.discard(node := event.node.name)
                        (told.add if event.type == api.EVENT_TYPE_UPDATED else told.discard)(node)
                        yield event
                        continue
                    for node in unseen:
                        told.remove(node)
                        gone = api.NodeState(name=node)
                        yield api.WatchNodesResponse(type=api.EVENT_TYPE_DELETED, node=gone)
                    if not synced:
                        synced = True
                        yield event
                raise UnreachableError("the informer ended the watch")
            except grpc.aio.AioRpcError as error:
                if not (answered and error.code() is grpc.StatusCode.UNAUTHENTICATED):
                    raise
                self._renew_at = 0.0
            finally:
                call.cancel()

    async def _metadata(self) -> tuple[tuple[str, str]]:
        if time.time() >= self._renew_at:
            self._token = await self._new_token()
            self._renew_at = time.time() + TOKEN_SECONDS / 2
        return (("authorization", f"Bearer {self._token}"),)

    async def watch(self, name: str = "") -> AsyncIterator[list[api.NodeState]]:
        """All the nodes, at once and after every change. A slow reader skips to the newest."""
        nodes = Latest[dict[str, api.NodeState]]({})
        following = asyncio.create_task(self._follow(name, nodes))
        following.add_done_callback(lambda _: nodes.touch())
        try:
            await nodes.changed(since=0)
            async for current in nodes.watch():
                if following.done():
                    break
                began = time.monotonic()
                yield list(current.values())
                # The reader may have blocked the loop, so the stream gets as long to catch up.
                await asyncio.sleep(time.monotonic() - began)
            following.result()
        finally:
            await cancel_all([following])

    async def _follow(self, name: str, nodes: Latest[dict[str, api.NodeState]]) -> None:
        synced = False
        async for event in self.events(name):
            if event.type == api.EVENT_TYPE_UPDATED:
                nodes.value[event.node.name] = event.node
            elif event.type == api.EVENT_TYPE_DELETED:
                nodes.value.pop(event.node.name, None)
            if synced := synced or event.type == api.EVENT_TYPE_SYNCED:
                nodes.touch()


@asynccontextmanager
async def connect(
    kubeconfig: Path | None = None, *, context: str | None = None, namespace: str = ""
) -> AsyncIterator[Informer]:
    """Finds the cluster as kubectl does, or in a pod by its service account.

    Three variables each replace one step, and with it the rights that the step needs:
    $BAYPLAN_INFORMER_ADDRESS, $BAYPLAN_INFORMER_CA_FILE and $BAYPLAN_INFORMER_TOKEN_FILE. They are
    ignored when a context is named, since they may belong to another cluster.
    """
    credentials = load_credentials(kubeconfig or users_kubeconfig(), context=context)
    async with (
        KubeClient(credentials) as kube,
        connect_informer(kube, direct=not context, namespace=namespace) as informer,
    ):
        yield informer


@asynccontextmanager
async def connect_informer(
    kube: KubeClient, *, direct: bool, namespace: str = ""
) -> AsyncIterator[Informer]:
    """As `connect`, for a caller that has a client. `direct` heeds the three variables."""
    address = os.environ.get("BAYPLAN_INFORMER_ADDRESS") if direct else None
    authority = _file_named_by("BAYPLAN_INFORMER_CA_FILE") if direct else b""
    namespace = namespace or await system_namespace(kube)

    async def new_token() -> str:
        given = _file_named_by("BAYPLAN_INFORMER_TOKEN_FILE").decode().strip() if direct else ""
        try:
            return given or await request_token(kube, namespace, CLI_ACCOUNT, [NAME])
        except ApiError as error:
            raise UnreachableError(f"cannot reach the informer: {error}") from None

    tunnel = Tunnel()
    async with AsyncExitStack() as stack:
        try:
            if not address:
                replica = await _ready_replica(kube, namespace)
                forward = port_forward(kube.credentials, replica, PORT)
                tunnel = await stack.enter_async_context(forward)
            authority = authority or await _published_authority(kube, namespace)
        except ApiError as error:
            raise UnreachableError(f"cannot reach the informer: {error}") from None
        channel = grpc.aio.secure_channel(
            address or f"127.0.0.1:{tunnel.port}",
            grpc.ssl_channel_credentials(authority),
            options=[
                ("grpc.ssl_target_name_override", f"{NAME}.{namespace}.svc"),
                ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
                ("grpc.enable_http_proxy", bool(address)),
            ],
        )
        await stack.enter_async_context(channel)
        try:
            yield Informer(channel, new_token)
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.NOT_FOUND:
                raise NoSuchNodeError(describe(error)) from None
            cause = tunnel.error or describe(error)
            raise UnreachableError(f"the informer did not answer: {cause}") from None


async def _ready_replica(kube: KubeClient, namespace: str) -> Key:
    replicas = await kube.list_all(
        PODS, Pod, namespace=namespace, labels=f"app.kubernetes.io/name={NAME}"
    )
    ready = [pod.key for pod in replicas.items if _is_ready(pod)]
    if not replicas.items:
        raise NotDeployedError(f"the informer is not deployed in namespace {namespace}")
    if not ready:
        raise UnreachableError(f"no pod of the informer is ready in namespace {namespace}")
    return random.choice(ready)


def _is_ready(pod: Pod) -> bool:
    ready = any((c.type, c.status) == ("Ready", "True") for c in pod.status.conditions)
    return ready and not pod.metadata.deletion_timestamp


def _file_named_by(variable: str) -> bytes:
    try:
        return Path(file).read_bytes() if (file := os.environ.get(variable)) else b""
    except OSError as error:
        raise ConfigError(f"{variable}: {error}") from None


async def _published_authority(kube: KubeClient, namespace: str) -> bytes:
    published = await kube.get(CONFIG_MAPS, "bayplan-ca", ConfigMap, namespace=namespace)
    if not (authority := published.data.get("ca.crt")):
        raise UnreachableError(f"ConfigMap {namespace}/bayplan-ca has no ca.crt")
    return authority.encode()
