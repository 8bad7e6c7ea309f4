"""What can be chosen about a sandbox, and what is fixed."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bayplan.sandbox.errors import SandboxError
from bayplan.sandbox.toolchain import CONTAINERD, KUBERNETES, NEWEST_KUBERNETES

NODE_NAME = "sandbox"
"""The first node. The others are sandbox-2, sandbox-3 and so on."""
MAX_NODES = 16
RUNTIME_SOCKETS = {"containerd": "/run/containerd/containerd.sock", "cri-o": "/run/crio/crio.sock"}
CGROUP_DRIVERS = ("cgroupfs", "systemd")
NAMESPACE = "bayplan-system"
INVENTORY_CONFIG_MAP = "bayplan-inventory"
IMAGE = "localhost/busybox:sandbox"
SERVICES = ("device-plugin", "dra-driver", "orm", "podresources", "informer")
DEMO = Path(__file__).with_name("demo")
"""The default inventory, and the pods that go with it."""

# These addresses exist only in the sandbox's own network namespaces.
NODE_ADDRESS = "10.244.0.1"
"""The first node's, which is also the control plane's."""
POD_NETWORK = "10.244.0.0/16"
SERVICE_NETWORK = "10.96.0.0/16"
API_SERVICE_ADDRESS = "10.96.0.1"
BRIDGE = "cni0"
API_PORT = 6443
REDIS_PORT = 6379
INFORMER_PORT = 7443
OTLP_PORT = 4317
JAEGER_UI_PORT = 16686
FIRST_HTTP_PORT = 19400

PATIENCE = float(os.environ.get("BAYPLAN_SANDBOX_PATIENCE") or 1)
"""Multiplies every time limit, for a slow or emulated machine."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """What a sandbox is made of."""

    config: Path | None = None
    """The inventory, read where it is, so that edits take effect. None gives the demo's."""
    services: Sequence[str] = SERVICES
    kubernetes: str = KUBERNETES
    runtime: str = "containerd"
    containerd: str = CONTAINERD
    feature_gates: Mapping[str, bool] = field(default_factory=dict)
    kubelet_config: Mapping[str, object] = field(default_factory=dict)
    service_arguments: Mapping[str, Sequence[str]] = field(default_factory=dict)
    packages: Sequence[Path] = ()
    """Python projects or wheels that the services can import: a user's own sources."""
    jaeger: bool = False
    guard: bool = False
    """Runs the network guard beside each DRA driver."""
    cluster_network: bool = False
    """Adds kube-proxy and DNS, so that Services work."""
    nodes: int = 1
    cgroup_driver: str = "cgroupfs"
    """With "systemd", that is each node's first process."""
    machine: Path | None = None
    """A sysfs capture that every node pretends to be. Nothing is then pinned."""

    def __post_init__(self) -> None:
        if unknown := {*self.services, *self.service_arguments} - set(SERVICES):
            raise SandboxError(f"no service {min(unknown)!r}; there are {', '.join(SERVICES)}")
        if not re.fullmatch(r"1\.3[0-9]\.[0-9]+", self.kubernetes):
            raise SandboxError(
                f"cannot run Kubernetes {self.kubernetes!r}; "
                f"try {KUBERNETES} or {NEWEST_KUBERNETES}"
            )
        if self.runtime not in RUNTIME_SOCKETS:
            raise SandboxError(f"no runtime {self.runtime!r}; try {' or '.join(RUNTIME_SOCKETS)}")
        if self.containerd not in ("1.7", "2"):
            raise SandboxError(f"cannot run containerd {self.containerd!r}; try 1.7 or 2")
        if not 1 <= self.nodes <= MAX_NODES:
            raise SandboxError(f"cannot run {self.nodes} nodes; try 1 to {MAX_NODES}")
        if self.cgroup_driver not in CGROUP_DRIVERS:
            raise SandboxError(
                f"no cgroup driver {self.cgroup_driver!r}; try {' or '.join(CGROUP_DRIVERS)}"
            )
        for path in filter(None, [self.config, self.machine, *self.packages]):
            if not path.exists():
                raise SandboxError(f"{path} does not exist")
        if self.machine and not (self.machine / "sys").is_dir():
            raise SandboxError(
                f"{self.machine} is no capture of a machine; give the folder that holds sys/"
            )

    @property
    def node_names(self) -> list[str]:
        return [NODE_NAME, *(f"{NODE_NAME}-{number}" for number in range(2, self.nodes + 1))]

    @property
    def minor(self) -> int:
        return int(self.kubernetes.split(".")[1])

    @property
    def gates(self) -> dict[str, bool]:
        """DRA, and tokens bound to a node, are off by default in older releases."""
        needed = {"DynamicResourceAllocation": True} if self.minor < 34 else {}
        if self.minor == 30:
            needed["ServiceAccountTokenNodeBinding"] = True
        return needed | dict(self.feature_gates)
