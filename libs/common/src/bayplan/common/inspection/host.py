"""The facts about a node that only its own files and sockets tell. `bayplan doctor` judges them.

No service mounts the runtime's socket, which would make it the node's root. So on request the
doctor runs a service's image once with the argument `examine-host`, which ends up in `main` here.
"""

import asyncio
import json
import os
import socket
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from glob import glob
from pathlib import Path
from typing import Any

import grpc
import msgspec

from bayplan.common.errors import describe
from bayplan.common.flags import flag, parse_flags
from bayplan.common.kubelet.layout import KubeletLayout
from bayplan.common.rpc.channel import unix_channel
from bayplan.wire.cri_v1_pb2 import StatusRequest
from bayplan.wire.cri_v1_pb2_grpc import RuntimeServiceStub

DEADLINE_SECONDS = 5.0
_OTHER_KUBELET_DIRS = ("var/lib/k0s/kubelet", "var/snap/microk8s/common/var/lib/kubelet")
_CRIO = "run/crio/crio.sock"
_RUNTIMES = {
    "run/k3s/containerd/containerd.sock": (
        "var/lib/rancher/k3s/agent/etc/containerd/config.toml",
        "var/lib/rancher/rke2/agent/etc/containerd/config.toml",
    ),
    "run/k0s/containerd.sock": ("etc/k0s/containerd.toml",),
    "var/snap/microk8s/common/run/containerd.sock": (
        "var/snap/microk8s/current/args/containerd.toml",
    ),
    _CRIO: (),
    "run/containerd/containerd.sock": ("etc/cri/containerd.toml", "etc/containerd/config.toml"),
}
"""Where each runtime listens, and where the distributions that use it keep containerd's file.

The last may be Docker's, beside any of the others.
"""
CRIO_KEYS = {
    "nri_enable_default_validator": "enable",
    "nri_validator_required_plugins": "required_plugins",
    "nri_validator_tolerate_missing_plugins_annotation": "tolerate_missing_plugins_annotation",
}
_MAX_LINKS = 40


@dataclass(frozen=True, kw_only=True)
class HostPaths:
    """Where kubelet and the runtime keep their files and sockets on a node."""

    kubelet_dir: Path = flag(Path("/var/lib/kubelet"), "Kubelet's root folder.")
    sysroot: Path = flag(Path("/"), "The runtime's sockets and files are under this folder.")
    runtime_socket: Path | None = flag(None, "Without it, the usual places are tried.")
    runtime_config: Path | None = flag(None, "containerd's file, if not in a usual place.")
    nri_socket: Path | None = flag(None, "Without it: run/nri/nri.sock.")


@dataclass(frozen=True, kw_only=True)
class _Command(HostPaths):
    """Writes what `bayplan doctor` needs to know of this node, as JSON."""

    output: Path = flag(Path("/dev/stdout"), "The file to write.")


class KubeletFacts(msgspec.Struct, frozen=True, kw_only=True):
    """Whether kubelet uses the folder that was given, and its managers' policies."""

    root: str
    in_use: bool
    other_root: str = ""
    """A distribution's folder that exists, where `root` is not in use."""
    problems: tuple[str, ...] = ()
    policies: dict[str, str] = {}
    """By their keys in kubelet's configuration."""


class RuntimeFacts(msgspec.Struct, frozen=True, kw_only=True):
    """What the container runtime says of its CDI settings, or why it did not answer."""

    socket: str = ""
    error: str = ""
    is_containerd: bool = False
    cdi_enabled: bool = False
    cdi_spec_dirs: tuple[str, ...] = ()


class NriValidator(msgspec.Struct, frozen=True, kw_only=True):
    """containerd's `default_validator` table, in its own words."""

    enable: bool = False
    required_plugins: tuple[str, ...] = ()
    tolerate_missing_plugins_annotation: str = ""


class HostFacts(msgspec.Struct, frozen=True, kw_only=True):
    """All that `examine_host` finds out about a node."""

    kubelet: KubeletFacts
    runtime: RuntimeFacts
    nri_socket: str
    nri_error: str = ""
    validator: NriValidator | None = None
    """None where the runtime's file was not found, or cannot be read."""


async def examine_host(host: HostPaths) -> HostFacts:
    present = [host.sysroot / path for path in _RUNTIMES if os.path.exists(host.sysroot / path)]
    usual = min(present, key=lambda path: bool(_refusal(path)), default=None)
    runtime_socket = host.runtime_socket or usual
    nri_socket = host.nri_socket or host.sysroot / "run/nri/nri.sock"
    return HostFacts(
        kubelet=_kubelet(host),
        runtime=await _runtime(runtime_socket),
        nri_socket=str(nri_socket),
        nri_error=_refusal(nri_socket),
        validator=_validator(host, runtime_socket),
    )


def main(arguments: Sequence[str]) -> None:
    command = parse_flags(_Command, arguments, program="examine-host")
    command.output.write_bytes(msgspec.json.encode(asyncio.run(examine_host(command))))


def _kubelet(host: HostPaths) -> KubeletFacts:
    layout = KubeletLayout(_followed(host.kubelet_dir, host.sysroot))
    registration = layout.device_plugins / "kubelet.sock"
    if not any(map(os.path.exists, [layout.pod_resources_socket, layout.plugins_registry])):
        others = (str(host.sysroot / folder) for folder in _OTHER_KUBELET_DIRS)
        other = next(filter(os.path.isdir, others), "")
        return KubeletFacts(root=str(layout.root), in_use=False, other_root=other)
    if not os.path.isdir(layout.device_plugins):
        # Kubelet keeps this one folder in the default place, whatever its --root-dir.
        default = _followed(host.sysroot / "var/lib/kubelet", host.sysroot)
        registration = default / "device-plugins/kubelet.sock"
    sockets = (registration, layout.pod_resources_socket)
    problems = [f"{path}: {why}" for path in sockets if (why := _refusal(path))]
    if not os.path.isdir(layout.plugins_registry):
        problems.append(f"{layout.plugins_registry} is missing")
    policies = {}
    for manager in ("cpu", "memory"):  # Each records its policy in its checkpoint.
        with suppress(OSError, ValueError, LookupError, TypeError):
            state = json.loads((layout.root / f"{manager}_manager_state").read_bytes())
            policies[f"{manager}ManagerPolicy"] = str(state["policyName"])
    return KubeletFacts(
        root=str(layout.root), in_use=True, problems=tuple(problems), policies=policies
    )


def _followed(folder: Path, sysroot: Path) -> Path:
    """Where a link leads on the node. MicroK8s's /var/lib/kubelet is an absolute one."""
    for _ in range(_MAX_LINKS):
        if not (os.path.islink(folder) and folder.is_relative_to(sysroot)):
            break
        target = folder.readlink()
        folder = (sysroot if target.is_absolute() else folder.parent) / str(target).lstrip("/")
    return folder


async def _runtime(path: Path | None) -> RuntimeFacts:
    """Asks the running runtime, whose file may have changed since it started."""
    if path is None:
        return RuntimeFacts(error="no container runtime was found")
    async with unix_channel(path) as channel:
        try:
            status = await RuntimeServiceStub(channel).Status(
                StatusRequest(verbose=True), timeout=DEADLINE_SECONDS
            )
            config = json.loads(status.info.get("config", "{}"))
        except (grpc.aio.AioRpcError, ValueError) as error:
            cause = _refusal(path) or describe(error)
            return RuntimeFacts(socket=str(path), error=f"{path}: {cause}")
    return RuntimeFacts(
        socket=str(path),
        is_containerd="containerd" in config,
        cdi_enabled=bool(config.get("enableCDI")),
        cdi_spec_dirs=tuple(map(os.path.normpath, config.get("cdiSpecDirs") or ())),
    )


def _validator(host: HostPaths, runtime_socket: Path | None) -> NriValidator | None:
    """From the file, since the running containerd does not tell its NRI settings."""
    usual = [
        host.sysroot / file
        for listens_at, files in _RUNTIMES.items()
        if host.sysroot / listens_at == runtime_socket
        for file in files
    ]
    try:
        if runtime_socket == host.sysroot / _CRIO:
            return msgspec.convert(_crio_validator_table(host.sysroot / "etc/crio"), NriValidator)
        if not (file := host.runtime_config or next(filter(os.path.isfile, usual), None)):
            return None
        return msgspec.convert(_validator_table(file, host.sysroot, set()), NriValidator)
    except (OSError, ValueError, AttributeError, TypeError, msgspec.ValidationError):
        return None


def _validator_table(file: Path, sysroot: Path, seen: set[Path]) -> dict[str, Any]:
    """An imported file's keys win over those of the file that imports it."""
    seen.add(file.resolve())
    config = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    nri = config.get("plugins", {}).get("io.containerd.nri.v1.nri", {})
    table = dict(nri.get("default_validator", {}))
    for pattern in config.get("imports", ()):
        base = sysroot if pattern.startswith("/") else file.parent
        for name in sorted(glob(pattern.lstrip("/"), root_dir=base)):
            if (base / name).resolve() not in seen:
                table |= _validator_table(base / name, sysroot, seen)
    return table


def _crio_validator_table(folder: Path) -> dict[str, Any]:
    """Under containerd's keys. A later file's win."""
    table: dict[str, Any] = {}
    for file in [*folder.glob("crio.conf"), *sorted(folder.glob("crio.conf.d/*"))]:
        config = tomllib.loads(file.read_text(encoding="utf-8-sig"))
        table |= config.get("crio", {}).get("nri", {}).get("default_validator", {})
    return {ours: table[theirs] for theirs, ours in CRIO_KEYS.items() if theirs in table}


def _refusal(path: Path) -> str:
    """Why nothing can be reached at a unix socket; empty if something can."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(DEADLINE_SECONDS)
        try:
            probe.connect(str(path))
        except OSError as error:
            return (error.strerror or describe(error)).lower()
    return ""
