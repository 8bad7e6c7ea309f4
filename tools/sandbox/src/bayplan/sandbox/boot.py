"""Brings a sandbox up."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import xxhash

from bayplan.sandbox import addons, cgroups, control_plane, node_config, toolchain
from bayplan.sandbox.errors import SandboxError
from bayplan.sandbox.image import write_image
from bayplan.sandbox.options import (
    API_PORT,
    DEMO,
    NAMESPACE,
    NODE_ADDRESS,
    NODE_NAME,
    PATIENCE,
    REDIS_PORT,
    SERVICES,
    Options,
)
from bayplan.sandbox.pki import Authority, certificate_user, write_kubeconfig
from bayplan.sandbox.sandbox import MARKER, Sandbox
from bayplan.sandbox.services import start_service, wait_for_service

Progress = Callable[[str], None]
ETCD_PORT = 2379
PROGRAMS = (
    *("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet", "kubectl"),
    *("containerd", "containerd-shim-runc-v2", "ctr", "runc", "busybox"),
    *("redis-server", "redis-cli"),
)
CNI_PLUGINS = ("bridge", "host-local", "loopback")


def obstacle() -> str:
    """Why no sandbox can run here; empty if one can."""
    if sys.platform != "linux":
        return "the sandbox needs Linux"
    if os.geteuid() != 0:
        return "the sandbox needs root, to make namespaces and cgroups"
    if missing := [name for name in ("unshare", "nsenter") if not shutil.which(name)]:
        return f"the sandbox needs {missing[0]}, from util-linux"
    return ""


def up(sandbox: Sandbox, options: Options, progress: Progress = lambda message: None) -> None:
    """Returns when pods can run. A failure or an interrupt leaves nothing behind."""
    if problem := obstacle():
        raise SandboxError(problem)
    if sandbox.running:
        raise SandboxError("a sandbox is already running; `bayplan sandbox down` ends it")
    sandbox.down()
    if sandbox.home.exists() and any(sandbox.home.iterdir()):
        raise SandboxError(f"{sandbox.home} holds other files; set $BAYPLAN_SANDBOX_DIR elsewhere")
    sandbox.home.mkdir(parents=True, exist_ok=True)
    sandbox.home.chmod(0o700)
    (sandbox.home / MARKER).touch()
    try:
        _lay_out(sandbox, options, progress)
        progress("Making namespaces and cgroups")
        _start_init(sandbox, options)
        progress(f"Starting Kubernetes {options.kubernetes}, containerd and Redis")
        _start_kubernetes(sandbox, options)
        if options.cluster_network:
            progress("Starting kube-proxy and DNS")
            addons.start_cluster_network(sandbox)
        if options.jaeger:
            progress("Starting Jaeger")
            addons.start_jaeger(sandbox)
        if options.services:
            progress(f"Starting {', '.join(options.services)}")
            _start_services(sandbox, options)
        sandbox.wait_until(lambda: takes_pods(sandbox), of="controller-manager")
    except BaseException:
        sandbox.down()
        raise


def restart(sandbox: Sandbox, name: str) -> None:
    """Returns when the daemon answers again."""
    sandbox.restart(name)
    wait_for_daemon(sandbox, name)


def wait_for_daemon(sandbox: Sandbox, name: str) -> None:
    if name in SERVICES:
        wait_for_service(sandbox, name)
    elif name in _ANSWERS:
        sandbox.wait_until(lambda: _ANSWERS[name](sandbox), of=name)


def _listens(sandbox: Sandbox, path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(sandbox.path(path))) == 0


def _redis_answers(sandbox: Sandbox) -> bool:
    address = ("127.0.0.1", sandbox.forward(REDIS_PORT))
    with suppress(OSError), socket.create_connection(address, timeout=5) as probe:
        probe.sendall(b"PING\r\n")
        return probe.recv(16).startswith(b"+PONG")
    return False


_ANSWERS: dict[str, Callable[[Sandbox], object]] = {
    "apiserver": lambda sandbox: sandbox.cluster.read("/readyz"),
    "containerd": lambda sandbox: _listens(sandbox, "/run/containerd/containerd.sock"),
    "kubelet": lambda sandbox: _listens(sandbox, "/var/lib/kubelet/pod-resources/kubelet.sock"),
    "redis": _redis_answers,
}


def inventory_path(sandbox: Sandbox, options: Options) -> Path:
    return options.config.absolute() if options.config else sandbox.home / "config/inventory.yaml"


def node_is_ready(sandbox: Sandbox) -> bool:
    node = sandbox.cluster.read(f"/api/v1/nodes/{NODE_NAME}") or {}
    conditions = node.get("status", {}).get("conditions", [])
    return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)


def takes_pods(sandbox: Sandbox) -> bool:
    read = sandbox.cluster.read
    node = read(f"/api/v1/nodes/{NODE_NAME}")
    return bool(
        node
        and not node["spec"].get("taints")
        and read("/api/v1/namespaces/default/serviceaccounts/default")
        and read("/api/v1/namespaces/default/configmaps/kube-root-ca.crt")
    )


def fetch_programs(options: Options, progress: Progress) -> dict[str, Path]:
    names = [
        *PROGRAMS,
        *CNI_PLUGINS,
        *(addons.NETWORK_PROGRAMS if options.cluster_network else ()),
        *(addons.JAEGER_PROGRAMS if options.jaeger else ()),
    ]
    versions = {"kubernetes": options.kubernetes, "containerd": options.containerd}
    return {name: toolchain.program(name, progress=progress, **versions) for name in names}


def _lay_out(sandbox: Sandbox, options: Options, progress: Progress) -> None:
    home = sandbox.home
    for folder in ("bin", "cni/bin", "config", "logs", "var-lib/kubelet/static-pods"):
        (home / folder).mkdir(parents=True)
    for name, found in fetch_programs(options, progress).items():
        (home / ("cni/bin" if name in CNI_PLUGINS else "bin") / name).symlink_to(found)
    for name, command in (("python", ""), ("bayplan", " -m bayplan.cli")):
        script = home / "bin" / name
        script.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)}{command} "$@"\n')
        script.chmod(0o755)
    if options.packages:
        progress("Installing packages")
        addons.install_packages(options.packages, home / "packages")
    shutil.copy(DEMO / "inventory.yaml", home / "config")
    write_image(home / "bin/busybox", home / "busybox.tar")
    _write_credentials(sandbox.pki)
    (home / "cni/sandbox.conflist").write_text(json.dumps(node_config.cni_config()))
    kubelet = node_config.kubelet_config(options, sandbox.pki)
    (home / "kubelet.json").write_text(json.dumps(kubelet, indent=2))


def _write_credentials(pki: Path) -> None:
    authority = Authority(pki)
    control_plane.issue_certificates(authority, NODE_ADDRESS)
    node = f"system:node:{NODE_NAME}"
    authority.issue("kubelet", user=node, group="system:nodes", hosts=[NODE_ADDRESS, NODE_NAME])
    informer_hosts = ["127.0.0.1", "localhost", f"bayplan-informer.{NAMESPACE}.svc"]
    authority.issue("informer", hosts=informer_hosts)
    for name in ("admin", "kubelet"):
        write_kubeconfig(
            pki / f"{name}.kubeconfig",
            server=f"https://{NODE_ADDRESS}:{API_PORT}",
            pki=pki,
            user=certificate_user(pki, name),
        )


def _start_init(sandbox: Sandbox, options: Options) -> None:
    name = f"bayplan-sandbox-{xxhash.xxh32_hexdigest(bytes(sandbox.home))}"
    cgroups.create(name, sandbox.cgroup_record)
    needed = [toolchain.cache_dir(), inventory_path(sandbox, options).parent, *sys.path]
    command = [
        *cgroups.joining(sandbox.cgroup_record, first=True),
        # On v2 the root must be empty again, and init cannot see the process that forks it.
        *("unshare", "--cgroup", *cgroups.joining(sandbox.cgroup_record)),
        *("unshare", "--pid", "--mount", "--net", "--uts", "--ipc"),
        *("--propagation=private", "--fork", "--kill-child"),
        *(sys.executable, "-m", "bayplan.sandbox.init", str(sandbox.home)),
        *(os.path.abspath(path) for path in needed if isinstance(path, str | Path)),
    ]
    with (sandbox.home / "logs/init.log").open("w") as log:
        process = subprocess.Popen(
            command,
            env=sandbox.environment,
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    deadline = time.monotonic() + 60 * PATIENCE
    while not sandbox.running:
        if process.poll() is not None or time.monotonic() > deadline:
            raise SandboxError(f"cannot make the namespaces:\n{sandbox.logs('init')[-2000:]}")
        time.sleep(0.05)


def _start_kubernetes(sandbox: Sandbox, options: Options) -> None:
    home, pki = sandbox.home, sandbox.pki
    admin = pki / "admin.kubeconfig"
    store = control_plane.etcd_arguments(Path("/var/lib/etcd"), ETCD_PORT, ETCD_PORT + 1)
    sandbox.spawn("etcd", ["etcd", *store])
    serve = control_plane.apiserver_arguments(
        options, pki, address=NODE_ADDRESS, port=API_PORT, etcd_port=ETCD_PORT
    )
    sandbox.spawn("apiserver", ["kube-apiserver", *serve])
    server = f"https://127.0.0.1:{sandbox.forward(API_PORT, NODE_ADDRESS)}"
    write_kubeconfig(
        sandbox.kubeconfig, server=server, pki=pki, user=certificate_user(pki, "admin")
    )
    redis = ["redis-server", "--bind", "127.0.0.1", "--port", str(REDIS_PORT), "--save", ""]
    sandbox.spawn("redis", redis)
    _start_containerd(sandbox)
    wait_for_daemon(sandbox, "apiserver")
    kubelet = [
        f"--config={home}/kubelet.json",
        f"--kubeconfig={pki}/kubelet.kubeconfig",
        f"--node-ip={NODE_ADDRESS}",
    ]
    sandbox.spawn("kubelet", ["kubelet", *kubelet])
    controllers = control_plane.controller_manager_arguments(options, pki, admin)
    sandbox.spawn("controller-manager", ["kube-controller-manager", *controllers])
    scheduling = control_plane.scheduler_arguments(options, admin)
    sandbox.spawn("scheduler", ["kube-scheduler", *scheduling])
    sandbox.wait_until(lambda: node_is_ready(sandbox), of="kubelet")


def _start_containerd(sandbox: Sandbox) -> None:
    snapshotter = "overlayfs" if sandbox.ask("facts")["overlay"] else "native"
    config = sandbox.home / "containerd.toml"
    config.write_text(node_config.containerd_config(sandbox.home, snapshotter))
    sandbox.spawn("containerd", ["containerd", f"--config={config}"])
    wait_for_daemon(sandbox, "containerd")
    import_image(sandbox, sandbox.home / "busybox.tar")


def import_image(sandbox: Sandbox, archive: Path) -> None:
    """Nothing can be pulled from inside, so every image comes this way."""
    sandbox.run(
        ["ctr", "--namespace=k8s.io", "images", "import", "--no-unpack", archive.absolute()]
    )


def _start_services(sandbox: Sandbox, options: Options) -> None:
    sandbox.cluster.grant_rights(options.services)
    inventory = inventory_path(sandbox, options)
    for service in options.services:
        start_service(sandbox, service, inventory, options.service_arguments.get(service, ()))
    for service in options.services:
        wait_for_service(sandbox, service)
