"""Checks that need the node's own files and sockets."""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import grpc

from bayplan.cli.doctor.findings import Finding, fault_if
from bayplan.common.errors import describe
from bayplan.common.kubelet.layout import KubeletLayout
from bayplan.common.rpc.channel import unix_channel
from bayplan.wire.cri_v1_pb2 import StatusRequest
from bayplan.wire.cri_v1_pb2_grpc import RuntimeServiceStub

DEADLINE_SECONDS = 5.0
NRI_FIX = (
    'set disable = false under [plugins."io.containerd.nri.v1.nri"] in containerd\'s config, '
    "or enable_nri = true in CRI-O's, and restart the runtime"
)
_OTHER_KUBELET_DIRS = ("var/lib/k0s/kubelet", "var/snap/microk8s/common/var/lib/kubelet")
_RUNTIME_SOCKETS = (
    "run/containerd/containerd.sock",
    "run/k3s/containerd/containerd.sock",
    "run/k0s/containerd.sock",
    "var/snap/microk8s/common/run/containerd.sock",
    "run/crio/crio.sock",
)


@dataclass(frozen=True, kw_only=True)
class Host:
    kubelet_dir: Path
    sysroot: Path
    runtime_socket: Path | None = None
    nri_socket: Path | None = None


def check_kubelet_folders(host: Host) -> Iterator[Finding]:
    layout = KubeletLayout(host.kubelet_dir)
    sockets = [layout.device_plugins / "kubelet.sock", layout.pod_resources_socket]
    if not any(map(os.path.exists, [*sockets, layout.plugins_registry])):
        others = (host.sysroot / folder for folder in _OTHER_KUBELET_DIRS)
        likely = next((str(folder) for folder in others if os.path.isdir(folder)), "its --root-dir")
        fix = f"give --kubelet-dir {likely}, here and to the services"
        yield Finding("kubelet-folders", "fault", f"kubelet does not use {layout.root}", fix)
        return
    problems = [f"{path}: {why}" for path in sockets if (why := _refusal(path))]
    if not os.path.isdir(layout.plugins_registry):
        problems.append(f"{layout.plugins_registry} is missing")
    for problem in problems:
        yield Finding("kubelet-folders", "fault", problem, "restart kubelet, which makes it anew")
    if not problems:
        yield Finding("kubelet-folders", "ok", f"kubelet listens in {layout.root}")


def policies_on_disk(host: Host) -> dict[str, str]:
    """Kubelet's managers record their policy in their checkpoints. The keys are its config's."""
    policies = {}
    for manager in ("cpu", "memory"):
        with suppress(OSError, ValueError, LookupError, TypeError):
            state = json.loads((host.kubelet_dir / f"{manager}_manager_state").read_bytes())
            policies[f"{manager}ManagerPolicy"] = state["policyName"]
    return policies


def check_nri_socket(host: Host, *, needed: bool) -> Finding:
    path = host.nri_socket or host.sysroot / "run/nri/nri.sock"
    if why := _refusal(path):
        return Finding("nri", fault_if(needed), f"{path}: {why}", NRI_FIX)
    return Finding("nri", "ok", f"the runtime listens on {path}")


async def check_cdi(host: Host, *, needed: bool) -> Finding:
    """Asks the running runtime, whose config file may have changed since it started."""
    usual = (host.sysroot / path for path in _RUNTIME_SOCKETS)
    path = host.runtime_socket or next(filter(os.path.exists, usual), None)
    unreachable = "start the runtime, or name its socket with --runtime-socket"
    if path is None:
        return Finding("cdi", fault_if(needed), "no container runtime was found", unreachable)
    async with unix_channel(path) as channel:
        try:
            status = await RuntimeServiceStub(channel).Status(
                StatusRequest(verbose=True), timeout=DEADLINE_SECONDS
            )
            config = json.loads(status.info.get("config", "{}"))
        except (grpc.aio.AioRpcError, ValueError) as error:
            problem = f"{path}: {_refusal(path) or describe(error)}"
            return Finding("cdi", fault_if(needed), problem, unreachable)
    if "containerd" not in config:
        return Finding("cdi", "skipped", f"the runtime at {path} does not tell; CRI-O has it on")
    if not config.get("enableCDI"):
        fix = "set enable_cdi = true in the CRI section of containerd's config (1.7 or later)"
        return Finding(
            "cdi", fault_if(needed), "CDI is off in containerd", f"{fix}, and restart it"
        )
    if not {"/run/cdi", "/var/run/cdi"} & {
        os.path.normpath(d) for d in config["cdiSpecDirs"] or ()
    }:
        problem = "containerd does not read /var/run/cdi, where the DRA driver writes"
        fix = "add it to cdi_spec_dirs in containerd's config, and restart it"
        return Finding("cdi", fault_if(needed), problem, fix)
    return Finding("cdi", "ok", "containerd reads CDI specs from /var/run/cdi")


def _refusal(path: Path) -> str:
    """Why nothing can be reached at a unix socket; empty if something can."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(DEADLINE_SECONDS)
        try:
            probe.connect(str(path))
        except OSError as error:
            return (error.strerror or describe(error)).lower()
    return ""
