"""What the plugins can be told. Each field is also a flag of the service."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from bayplan.common.errors import ConfigError
from bayplan.common.flags import Duration, Interval, flag

AddressType = Literal["Hostname", "InternalIP", "ExternalIP", "InternalDNS", "ExternalDNS"]
_GATES = {
    "NodeTopologyReport": "node_topology_report",
    "Accelerators": "accelerators",
    "BlkIOReconcile": "blkio_reconcile",
    "HugePageReport": "huge_page_report",
}


@dataclass(frozen=True, kw_only=True)
class FeatureGates:
    """The parts of the informer that can be turned off, under Koordinator's names for them."""

    node_topology_report: bool = True
    accelerators: bool = True
    blkio_reconcile: bool = True
    huge_page_report: bool = True

    def __str__(self) -> str:
        return ",".join(f"{name}={str(getattr(self, f)).lower()}" for name, f in _GATES.items())


def parse_gates(text: str) -> FeatureGates:
    chosen = {}
    for part in filter(str.strip, text.split(",")):
        name, _, value = (word.strip() for word in part.partition("="))
        if name not in _GATES:
            raise ValueError(f"there is no gate {name!r}; there are {', '.join(_GATES)}")
        if value.lower() not in ("true", "false"):
            raise ValueError(f"write {name}=true or {name}=false")
        chosen[_GATES[name]] = value.lower() == "true"
    return FeatureGates(**chosen)


@dataclass(frozen=True, kw_only=True)
class Config:
    """How the plugins reach kubelets, how often they look, and what they write."""

    kubelet_preferred_address_type: AddressType = flag(
        "InternalIP", "Which of a Node's addresses reaches its kubelet."
    )
    kubelet_sync_interval: Duration = flag(
        10.0, "Between cross-checks of the pods against kubelet; 0 for none."
    )
    kubelet_sync_timeout: Interval = flag(3.0, "The deadline of a call to kubelet.")
    kubelet_stats_interval: Interval = flag(10.0, "Between samples of usage, for NodeMetric.")
    kubelet_insecure_tls: bool = flag(
        False, "Use plain HTTP on kubelet's read-only port, with no credentials."
    )
    kubelet_read_only_port: int = flag(10255, "The port for --kubelet-insecure-tls.")
    kubelet_proxy_user: str = flag("", "Reach kubelets through the API server, as this user.")
    kubelet_service_account: str = flag(
        "", "Call kubelets directly, and send each a token of this [NAMESPACE/]NAME."
    )
    kubelet_ca_file: Path | None = flag(None, "Signs kubelets' certificates, if not the cluster.")
    kubelet_server_name: str = flag(
        "", "The name to expect in kubelet's certificate; {node} stands for the node's name."
    )
    kubelet_skip_tls_verify: bool = flag(False, "Accept any certificate from kubelet.")
    disable_query_kubelet_config: bool = flag(False, "Never read kubelet's configuration.")
    cgroup_driver: Literal["auto", "systemd", "cgroupfs"] = flag(
        "auto", "Names the pods' cgroup folders; auto asks each kubelet."
    )
    node_topology_sync_interval: Duration = flag(
        3.0, "The least time between writes of a node's topology or devices; 0 turns both off."
    )
    enable_node_metric_report: bool = flag(True, "Write the status of NodeMetric objects.")
    report_interval: Duration = flag(0.0, "Deprecated and ignored: a NodeMetric's spec sets it.")
    crd_poll_interval: Interval = flag(10.0, "Between looks for a CRD that is not installed.")
    feature_gates: Annotated[FeatureGates, parse_gates] = flag(
        FeatureGates(),
        "Turns parts of the informer off.",
    )

    @property
    def proxies_kubelets(self) -> bool:
        """Whether kubelets are reached through the API server, so that none is sent a token."""
        is_direct = self.kubelet_service_account or self.kubelet_insecure_tls
        return bool(self.kubelet_proxy_user and not is_direct)

    def __post_init__(self) -> None:
        if not 0 < self.kubelet_read_only_port < 65536:
            raise ConfigError("--kubelet-read-only-port must be from 1 to 65535")
        if not re.fullmatch(r"(([a-z0-9-]+/)?[a-z0-9][a-z0-9.-]*)?", self.kubelet_service_account):
            raise ConfigError("--kubelet-service-account must be NAME or NAMESPACE/NAME")
        checks = self.kubelet_ca_file or self.kubelet_server_name
        if checks and (self.kubelet_skip_tls_verify or self.kubelet_insecure_tls):
            raise ConfigError(
                "--kubelet-ca-file and --kubelet-server-name ask for a check of kubelet's "
                "certificate, which --kubelet-skip-tls-verify and --kubelet-insecure-tls turn off"
            )
