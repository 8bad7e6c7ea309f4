"""The service's flags."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from bayplan.common.errors import ConfigError
from bayplan.common.flags import Address, Interval, flag
from bayplan.common.settings import ServiceSettings
from bayplan.informer.config import Config
from bayplan.informer.redis_client import check_redis_url

_LABEL = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?"
_OBJECT_NAME = re.compile(rf"{_LABEL}(\.{_LABEL})*")


@dataclass(frozen=True, kw_only=True)
class Settings(Config, ServiceSettings):
    """Keeps each node's pods, policy, usage and topology current, and serves them over gRPC."""

    node_name: str = flag("", "Keep this node alone. Without it, replicas share out the nodes.")
    redis_url: Annotated[str, check_redis_url] | None = flag(
        None, "redis[s]://, redis[s]+sentinel://, redis[s]+cluster:// or unix://."
    )
    redis_password_file: Path | None = flag(None, "Holds the password, in place of the URL.")
    kubelet_proxy_user: str = flag(
        "bayplan:kubelet-reader", "Reach kubelets through the API server, as this user."
    )
    listen_address: Address | None = flag(
        None, "Serve the API here. Without it: :7443, or 127.0.0.1:7443 if there is no TLS."
    )
    advertise_address: str = flag("", "Where callers reach this very replica; shown in answers.")
    tls_cert_file: Path | None = flag(None, "The API's certificate; read again when it changes.")
    tls_key_file: Path | None = flag(None, "Its key.")
    auth_cache_ttl: Interval = flag(30.0, "How long a caller's token and rights go unchecked.")
    namespace: str = flag("", "Holds the Leases and the node services. Without it: the pod's own.")
    replica_name: str = flag("", "Names this replica's Lease. Without it: host name and port.")
    lease_duration: Interval = flag(15.0, "A dead replica's nodes are taken over within this.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.tls_cert_file) != bool(self.tls_key_file):
            raise ConfigError("--tls-cert-file and --tls-key-file go together")
        if self.lease_duration != int(self.lease_duration) or self.lease_duration > 3600:
            raise ConfigError("--lease-duration must be whole seconds, from 1s to 1h")
        for name in ("node_name", "namespace", "replica_name"):
            value = getattr(self, name)
            if value and not (len(value) <= 253 and _OBJECT_NAME.fullmatch(value)):
                raise ConfigError(
                    f"--{name.replace('_', '-')}: {value!r} is not the name of a Kubernetes object"
                )
