"""Kubelet's own HTTP API: its pods, configuration and statistics."""

import asyncio
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, Self, TypeVar

import httpx2 as httpx
import msgspec
from lightkube.config.models import User

from bayplan.common.errors import ConfigError, causes, describe
from bayplan.common.kube.client import Json
from bayplan.common.kube.credentials import Credentials, tls_context
from bayplan.common.kube.objects import Pod

T = TypeVar("T")
MAX_REPLY_BYTES = 64 << 20
_UNTRUSTED = (
    "Kubelet signs its own certificate unless its configuration has serverTLSBootstrap: true. "
    "Set that and approve the request, or name the signer with --kubelet-ca-file and a name in "
    "the certificate with --kubelet-server-name. --kubelet-skip-tls-verify turns the check off"
)


class KubeletError(Exception):
    """Kubelet could not be reached, refused, or answered with nonsense."""


class _PodList(msgspec.Struct):
    items: list[Pod] | None = None


class _Configz(msgspec.Struct):
    kubeletconfig: Json


def kubelet_tls(
    credentials: Credentials,
    *,
    ca_file: Path | None = None,
    verify: bool = True,
    as_user: bool = True,
) -> ssl.SSLContext:
    """Trusts `ca_file`, else the cluster's CA. One context serves any number of kubelets.

    With `as_user`, it also presents the user's client certificate, if there is one.
    """
    config = credentials.config
    cluster = msgspec.structs.replace(config.cluster, insecure=False)
    if ca_file:
        cluster = msgspec.structs.replace(cluster, certificate_auth=str(ca_file.absolute()))
    try:
        context = tls_context(cluster, config.user if as_user and config.user else User(), config)
    except OSError as error:
        raise ConfigError(f"cannot read certificates from {ca_file}: {error}") from None
    if not verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context


class KubeletStub:
    """A client for one kubelet. Credentials are never sent over plain HTTP."""

    def __init__(
        self,
        address: str,
        port: int,
        *,
        scheme: Literal["https", "http"] = "https",
        timeout: float = 3.0,
        tls: ssl.SSLContext | None = None,
        auth: httpx.Auth | None = None,
        server_name: str = "",
        path: str = "",
        headers: Mapping[str, str] | None = None,
    ) -> None:
        try:
            base_url = httpx.URL(scheme=scheme, host=address, port=port, path=path)
        except (httpx.InvalidURL, ValueError) as error:
            raise KubeletError(f"{address!r} is not a usable address: {error}") from None
        self._timeout = timeout
        self._extensions = {"sni_hostname": server_name} if server_name else {}
        self._http = httpx.AsyncClient(
            base_url=base_url,
            # Plain HTTP needs no trust store, and loading one for each node would be slow.
            verify=tls or scheme == "https",
            auth=auth if scheme == "https" else None,
            timeout=timeout,
            trust_env=False,
            # Outlast the pause between polls: a handshake costs more than the poll.
            limits=httpx.Limits(keepalive_expiry=60),
            headers={"Accept-Encoding": "identity", **(headers or {})},
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._http.aclose()

    async def get_all_pods(self) -> list[Pod]:
        return (await self.get("/pods/", _PodList)).items or []

    async def get_kubelet_configuration(self) -> Json:
        return (await self.get("/configz", _Configz)).kubeletconfig

    async def get(self, path: str, schema: type[T]) -> T:
        base = self._http.base_url
        place = f"kubelet at {base.netloc.decode()}{base.path.rstrip('/')}{path}"
        try:
            async with asyncio.timeout(self._timeout):
                return msgspec.json.decode(await self._read(path), type=schema)
        except (httpx.HTTPError, OSError, msgspec.MsgspecError, KubeletError) as error:
            untrusted = any(isinstance(c, ssl.SSLCertVerificationError) for c in causes(error))
            advice = f". {_UNTRUSTED}" if untrusted else ""
            raise KubeletError(f"{place}: {describe(error)}{advice}") from error

    async def _read(self, path: str) -> bytearray:
        body = bytearray()
        async with self._http.stream("GET", path, extensions=self._extensions) as reply:
            async for chunk in reply.aiter_raw():
                body += chunk
                if len(body) > MAX_REPLY_BYTES:
                    raise KubeletError(f"the answer is larger than {MAX_REPLY_BYTES >> 20} MiB")
        if reply.status_code != 200:
            text = body[:200].decode(errors="replace").strip()
            raise KubeletError(f"{reply.status_code} {text}")
        return body
