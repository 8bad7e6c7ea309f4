"""Finds the API server and the credentials for it."""

import os
import ssl
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2 as httpx
import msgspec
import yaml
from lightkube import exceptions
from lightkube.config import client_adapter
from lightkube.config.kubeconfig import SERVICE_ACCOUNT, KubeConfig, SingleConfig
from lightkube.config.models import Cluster, NameValue, User, UserExec

from bayplan.common.errors import ConfigError

_PATH_FIELDS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


class NoClusterError(ConfigError):
    """Nothing names a cluster. A service that can work without one catches this."""


@dataclass(frozen=True)
class Credentials:
    """Says where the API server is, how to trust it, and how to log in."""

    config: SingleConfig
    tls: ssl.SSLContext
    auth: httpx.Auth | None
    """Reads a token file again when the old token is rejected."""
    node: str = ""
    """The node to act as, for the objects that the API server confines a node to its share of."""

    @property
    def server(self) -> str:
        return self.config.cluster.server

    @property
    def namespace(self) -> str:
        return self.config.namespace


def users_kubeconfig() -> Path | None:
    """~/.kube/config, where kubectl would use it. A service never does."""
    default = Path(os.path.expanduser("~/.kube/config"))
    return default if not os.environ.get("KUBECONFIG") and os.access(default, os.F_OK) else None


def load_credentials(
    kubeconfig: Path | None = None, *, context: str | None = None, as_node: str = ""
) -> Credentials:
    """From the given file, else from $KUBECONFIG, else from the pod's service account."""
    listed = [Path(path) for path in os.environ.get("KUBECONFIG", "").split(os.pathsep) if path]
    files = [kubeconfig] if kubeconfig else [path for path in listed if path.exists()] or listed
    if not files and not (
        os.environ.get("KUBERNETES_SERVICE_HOST") and Path(SERVICE_ACCOUNT, "token").exists()
    ):
        raise NoClusterError("no cluster is configured; pass --kubeconfig or set $KUBECONFIG")
    try:
        config = _choose(files, context) if files else KubeConfig.from_service_account().get()
        if config is None or config.user is None:
            raise exceptions.ConfigError("the context names no user")
        user = config.user
        if user.exec:
            _adapt(user.exec)
        tls = tls_context(config.cluster, user, config)
        auth = client_adapter.user_auth(user)
        return Credentials(config, tls, auth and _Login(auth), as_node)
    except (
        exceptions.ConfigError,
        msgspec.ValidationError,
        yaml.YAMLError,
        OSError,
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
    ) as error:
        source = ", ".join(map(str, files)) or "the service account"
        raise ConfigError(f"cannot use {source} as a kubeconfig: {error!s}") from None


def tls_context(cluster: Cluster, user: User, config: SingleConfig) -> ssl.SSLContext:
    """Trusts what kubectl would. From 3.13, Python by itself refuses a CA with no key usage."""
    context = client_adapter.verify_cluster(cluster, user, config.abs_file)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def _choose(files: list[Path], context: str | None) -> SingleConfig | None:
    """As for kubectl, the first file to name something wins, and paths are relative to it."""
    merged: dict[str, Any] = {"clusters": [], "contexts": [], "users": []}
    for file in reversed(files):
        content = yaml.safe_load(file.expanduser().read_bytes()) or {}
        for kind in ("cluster", "context", "user"):
            for entry in content.get(f"{kind}s") or ():
                for name in filter(entry[kind].get, _PATH_FIELDS):
                    entry[kind][name] = str(file.expanduser().absolute().parent / entry[kind][name])
                merged[f"{kind}s"].append(entry)
        if current := content.get("current-context"):
            merged["current-context"] = current
    try:
        return KubeConfig.from_dict(merged).get(context)
    except KeyError as error:
        raise exceptions.ConfigError(f"{error} is named, and not defined") from None


def _adapt(plugin: UserExec) -> None:
    """lightkube knows only the beta name of this protocol, and does not tell a plugin which."""
    info = {"apiVersion": plugin.apiVersion, "kind": "ExecCredential", "spec": {}}
    told = NameValue(name="KUBERNETES_EXEC_INFO", value=msgspec.json.encode(info).decode())
    plugin.env = [*(plugin.env or ()), told]
    plugin.apiVersion = "client.authentication.k8s.io/v1beta1"


class _Login(httpx.Auth):
    """Makes a failed login, such as an expired SSO session, an error of the request."""

    def __init__(self, auth: httpx.Auth) -> None:
        self._auth = auth

    async def async_auth_flow(
        self, request: httpx.Request
    ) -> AsyncGenerator[httpx.Request, httpx.Response]:
        async with aclosing(self._auth.async_auth_flow(request)) as flow:
            try:
                request = await anext(flow)
                while True:
                    request = await flow.asend((yield request))
            except StopAsyncIteration:
                return
            except (exceptions.ConfigError, OSError) as error:
                raise httpx.RequestError(f"cannot log in: {error}".strip()) from None
            except (LookupError, TypeError, ValueError):
                raise httpx.RequestError("cannot log in: the plugin gave no token") from None
