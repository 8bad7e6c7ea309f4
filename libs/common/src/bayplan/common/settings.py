"""The flags that every service takes. A service's own settings extend these."""

import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from bayplan.common.errors import ConfigError
from bayplan.common.flags import Address, flag


@dataclass(frozen=True, kw_only=True)
class ServiceSettings:
    """The flags that the informer and the node services share."""

    config: Path | None = flag(None, "The inventory file.")
    node_name: str = flag("", "This node's name in Kubernetes.")
    kubelet_dir: Path = flag(Path("/var/lib/kubelet"), "Kubelet's root folder.")
    sysroot: Path = flag(Path("/"), "Host paths are read under this folder.")
    state_dir: Path = flag(Path("/var/lib/bayplan"), "State that must survive a reboot.")
    run_dir: Path = flag(Path("/run/bayplan"), "Sockets and locks.")
    kubeconfig: Path | None = flag(None, "Without it: $KUBECONFIG, else the pod's own account.")
    http_address: Address | None = flag(None, "Serve /metrics, /healthz and /readyz here.")
    ready_file: Path | None = flag(
        None, "Made when first ready. Instances that have one can share --http-address."
    )
    log_level: Literal["debug", "info", "warning", "error"] = flag("info", "The least to log.")


@dataclass(frozen=True, kw_only=True)
class NodeServiceSettings(ServiceSettings):
    """The flags of a service that runs on every node."""

    node_name: str = flag("", "This node's name. Without it: $NODE_NAME, else the host name.")
    act_as_node: bool = flag(
        False, "Reach pods, claims and slices as this node, so as to see no other's. From 1.36."
    )
    own_pod: str = flag(
        "", "The NAMESPACE/NAME of this pod. With it, an edit of the inventory arrives at once."
    )
    informer_address: str = flag("", "Send the report to the informer at this HOST:PORT.")
    informer_ca_file: Path | None = flag(None, "Signs the informer's certificate.")
    informer_token_file: Path | None = flag(
        None, "A token for the audience bayplan-informer, bound to this node or a pod on it."
    )

    @property
    def acts_as(self) -> str:
        """The node whose identity the service takes at the API server; empty for none."""
        return self.node_name if self.act_as_node else ""

    def __post_init__(self) -> None:
        if self.own_pod and not re.fullmatch(r"[a-z0-9-]+/[a-z0-9][a-z0-9.-]*", self.own_pod):
            raise ConfigError(f"--own-pod must be NAMESPACE/NAME, not {self.own_pod!r}")
        if not self.node_name:
            # Kubelet lower-cases the host name too.
            name = os.environ.get("NODE_NAME") or socket.gethostname().lower()
            object.__setattr__(self, "node_name", name)
