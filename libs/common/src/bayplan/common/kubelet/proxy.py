"""Kubelets, reached through the API server, so that none of them sees a token.

That takes the right to get nodes/proxy, which at a kubelet's own port also runs commands. So the
right belongs to a user that has no credentials, and the caller impersonates it.
"""

from functools import partial
from typing import TypeVar

import httpx2 as httpx

from bayplan.common.kube.credentials import Credentials
from bayplan.common.kube.resources import NODES
from bayplan.common.kubelet.stub import KubeletStub

T = TypeVar("T")
MAX_IDLE = 64


class KubeletProxy:
    """Lends connections to the API server to the stubs of any number of nodes.

    Each call has one to itself, so a kubelet that hangs holds up no other. httpx's own pool would
    look at every connection for each request.
    """

    def __init__(self, credentials: Credentials, *, as_user: str, timeout: float) -> None:
        server = httpx.URL(credentials.server)
        self._connect = partial(
            KubeletStub,
            server.host,
            server.port or 443,
            timeout=timeout,
            tls=credentials.tls,
            auth=credentials.auth,
            path=server.path,
            headers={"Impersonate-User": as_user},
        )
        self._idle: list[KubeletStub] = []

    def stub(self, node: str) -> KubeletStub:
        return _ProxiedStub(self, node)

    async def get(self, node: str, path: str, schema: type[T]) -> T:
        """Raises KubeletError."""
        server = self._idle.pop() if self._idle else self._connect()
        try:
            return await server.get(NODES.path(node, subresource="proxy") + path, schema)
        finally:
            if len(self._idle) < MAX_IDLE:
                self._idle.append(server)
            else:
                await server.close()

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().close()


class _ProxiedStub(KubeletStub):
    def __init__(self, proxy: KubeletProxy, node: str) -> None:
        self._proxy = proxy
        self._node = node

    async def get(self, path: str, schema: type[T]) -> T:
        return await self._proxy.get(self._node, path, schema)

    async def close(self) -> None:
        """It has no connection of its own."""
