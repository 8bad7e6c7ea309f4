"""Finds the API server and the credentials for it."""

import os
import ssl
from dataclasses import dataclass
from pathlib import Path

import httpx2 as httpx
import msgspec
import yaml
from lightkube import exceptions
from lightkube.config import client_adapter
from lightkube.config.kubeconfig import SERVICE_ACCOUNT, KubeConfig, SingleConfig

from bayplan.common.errors import ConfigError


class NoClusterError(ConfigError):
    """Nothing names a cluster. A service that can work without one catches this."""


@dataclass(frozen=True)
class Credentials:
    config: SingleConfig
    tls: ssl.SSLContext
    auth: httpx.Auth | None
    """Reads a token file again when the old token is rejected."""

    @property
    def server(self) -> str:
        return self.config.cluster.server

    @property
    def namespace(self) -> str:
        return self.config.namespace


def load_credentials(kubeconfig: Path | None = None, *, context: str | None = None) -> Credentials:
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
            # lightkube knows only the beta name of this protocol; the replies are the same.
            user.exec.apiVersion = "client.authentication.k8s.io/v1beta1"
        if user.token_file:
            user.token_file = str(config.abs_file(user.token_file))
        tls = client_adapter.verify_cluster(config.cluster, user, config.abs_file)
        return Credentials(config, tls, client_adapter.user_auth(user))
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


def _choose(files: list[Path], context: str | None) -> SingleConfig | None:
    configs = [KubeConfig.from_file(file) for file in files]
    context = context or next((c.current_context for c in configs if c.current_context), None)
    return next((c for c in configs if context in c.contexts), configs[0]).get(context)
