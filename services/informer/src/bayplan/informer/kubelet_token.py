"""The token that kubelets are polled with.

Root on a node can reuse whatever token its kubelet is sent. So kubelets get that of a separate
service account, which may only read kubelets, and never the informer's own.
"""

import asyncio
from collections.abc import AsyncGenerator

import httpx2 as httpx

from bayplan.common.aio.latest import Latest
from bayplan.common.aio.retry import retrying
from bayplan.common.kube.accounts import TOKEN_SECONDS, request_token
from bayplan.common.kube.client import ApiError, KubeClient


class KubeletToken(httpx.Auth):
    """Signs requests while `run` keeps the token fresh. Without a token, it sends nothing."""

    def __init__(self, client: KubeClient, account: str) -> None:
        namespace, _, self._account = account.rpartition("/")
        self._namespace = namespace or client.credentials.namespace
        self._client = client
        self._token = ""
        self._error = ""
        self._tried = Latest(False)

    async def run(self) -> None:
        while True:
            retry = retrying(
                "get kubelets' token", when=lambda e: isinstance(e, ApiError), longest=10
            )
            await retry(self._renew)
            await asyncio.sleep(TOKEN_SECONDS / 2)

    async def _renew(self) -> None:
        try:
            self._token = await request_token(self._client, self._namespace, self._account)
        except ApiError as error:
            self._error = str(error)
            raise
        finally:
            self._tried.set(True)

    async def async_auth_flow(
        self, request: httpx.Request
    ) -> AsyncGenerator[httpx.Request, httpx.Response]:
        await self._tried.until(bool)
        if not self._token:
            raise httpx.RequestError(f"no token for --kubelet-service-account: {self._error}")
        request.headers["Authorization"] = f"Bearer {self._token}"
        yield request
