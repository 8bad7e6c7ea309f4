"""Brings a sandbox up."""

import os
import shlex
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bayplan.sandbox import (
    addons,
    control_plane,
    cri_o,
    machine,
    network,
    node_config,
    nodes,
    toolchain,
)
from bayplan.sandbox.errors import SandboxError
from bayplan.sandbox.image import write_image
from bayplan.sandbox.isolation import Layout
from bayplan.sandbox.namespaces import CONTROL_PLANE
from bayplan.sandbox.options import API_PORT, DEMO, NAMESPACE, NODE_ADDRESS, REDIS_PORT, Options
from bayplan.sandbox.pki import Authority, certificate_user, write_kubeconfig
from bayplan.sandbox.readiness import node_is_ready, takes_pods, wait_for_daemon
from bayplan.sandbox.sandbox import MARKER, Sandbox
from bayplan.sandbox.services import start_guard, start_service, wait_for_service

Progress = Callable[[str], None]
ETCD_PORT = 2379
PROGRAMS = (
    *("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet", "kubectl"),
    *("busybox", "redis-server", "redis-cli"),
)
CONTAINERD_PROGRAMS = ("containerd", "containerd-shim-runc-v2", "ctr", "runc")
SYSTEMD_PROGRAMS = ("systemd", "systemctl", "dbus-daemon")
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
        sandbox.control_plane.launch(sandbox.environment)
        network.make_bridges(sandbox.control_plane, sandbox.home / "bin/busybox")
        progress(f"Starting Kubernetes {options.kubernetes}, {options.runtime} and Redis")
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
        for node in sandbox.nodes:
            sandbox.wait_until(partial(takes_pods, node), of="controller-manager")
    except BaseException:
        sandbox.down()
        raise


def restart(sandbox: Sandbox, name: str) -> None:
    """Returns when the daemon answers again."""
    sandbox.restart(name)
    wait_for_daemon(sandbox, name)


def inventory_path(sandbox: Sandbox, options: Options) -> Path:
    return options.config.absolute() if options.config else sandbox.home / "config/inventory.yaml"


def fetch_programs(options: Options, progress: Progress) -> dict[str, Path]:
    names = [
        *(cri_o.PROGRAMS if options.runtime == "cri-o" else CONTAINERD_PROGRAMS),
        *PROGRAMS,
        *CNI_PLUGINS,
        *(addons.NETWORK_PROGRAMS if options.cluster_network else ()),
        *(SYSTEMD_PROGRAMS if options.cgroup_driver == "systemd" else ()),
        *(addons.JAEGER_PROGRAMS if options.jaeger else ()),
    ]
    versions = {"kubernetes": options.kubernetes, "containerd": options.containerd}
    return {name: toolchain.program(name, progress=progress, **versions) for name in names}


def _lay_out(sandbox: Sandbox, options: Options, progress: Progress) -> None:
    home = sandbox.home
    for folder in ("bin", "cni/bin", "config", "logs", CONTROL_PLANE):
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
    _write_credentials(sandbox.pki, options)
    if options.machine:
        machine.wrap_runc(home / ("bin/crun" if options.runtime == "cri-o" else "bin/runc"))
    needed = [home, toolchain.cache_dir(), inventory_path(sandbox, options).parent, *sys.path]
    visible = [os.path.abspath(path) for path in needed if isinstance(path, str | Path)]
    own = sandbox.control_plane.folder
    Layout(name=CONTROL_PLANE, folder=own, logs=home / "logs", visible=visible).save()
    for name in options.node_names:
        nodes.lay_out(sandbox, name, options, visible)


def _write_credentials(pki: Path, options: Options) -> None:
    """Every node's at once, because the authority's key is not kept."""
    authority = Authority(pki)
    control_plane.issue_certificates(authority, NODE_ADDRESS)
    kubelets = {node_config.kubelet_identity(node): node for node in options.node_names}
    for identity, node in kubelets.items():
        hosts = [network.Addresses.of(node).node, node]
        authority.issue(identity, user=f"system:node:{node}", group="system:nodes", hosts=hosts)
    informer_hosts = ["127.0.0.1", "localhost", NODE_ADDRESS, f"bayplan-informer.{NAMESPACE}.svc"]
    authority.issue("informer", hosts=informer_hosts)
    for name in ("admin", *kubelets):
        write_kubeconfig(
            pki / f"{name}.kubeconfig",
            server=f"https://{NODE_ADDRESS}:{API_PORT}",
            pki=pki,
            user=certificate_user(pki, name),
        )


def _start_kubernetes(sandbox: Sandbox, options: Options) -> None:
    pki = sandbox.pki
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
    listening = ["--bind", "127.0.0.1", NODE_ADDRESS, "--port", str(REDIS_PORT)]
    sandbox.spawn("redis", ["redis-server", *listening, "--protected-mode", "no", "--save", ""])
    for node in sandbox.nodes:
        nodes.power_on(node)
        nodes.start_runtime(node, options)
    import_image(sandbox, sandbox.home / "busybox.tar")
    wait_for_daemon(sandbox, "apiserver")
    sandbox.cluster.let_kubelets_read_claims()
    for node in sandbox.nodes:
        nodes.start_kubelet(node)
    controllers = control_plane.controller_manager_arguments(options, pki, admin)
    sandbox.spawn("controller-manager", ["kube-controller-manager", *controllers])
    scheduling = control_plane.scheduler_arguments(options, admin)
    sandbox.spawn("scheduler", ["kube-scheduler", *scheduling])
    for node in sandbox.nodes:
        node.wait_until(partial(node_is_ready, node), of="kubelet")


def import_image(sandbox: Sandbox, archive: Path) -> None:
    """Onto every node. Nothing can be pulled from inside, so every image comes this way."""
    importing = ["ctr", "--namespace=k8s.io", "images", "import", "--no-unpack"]
    for node in sandbox.nodes:
        wait_for_daemon(node, node.runtime)
        if node.runtime == "crio":
            cri_o.import_image(node, archive)
        else:
            node.run([*importing, archive.absolute()])


def _start_services(sandbox: Sandbox, options: Options) -> None:
    # The sandbox's driver can move interfaces, as with the `network` component.
    network = ["network"] if "dra-driver" in options.services else []
    sandbox.cluster.grant_rights([*options.services, *network])
    inventory = inventory_path(sandbox, options)
    instances = [
        (node, service)
        for service in options.services
        for node in ([sandbox] if service == "informer" else sandbox.nodes)
    ]
    for node, service in instances:
        start_service(node, service, inventory, options.service_arguments.get(service, ()))
        if service == "dra-driver" and options.guard:
            start_guard(node)
    for node, service in instances:
        wait_for_service(node, service)
