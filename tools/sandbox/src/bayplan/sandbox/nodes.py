"""A node's life: its files, its start, and its reboot."""

import json

from bayplan.sandbox import cri_o, machine, network, node_config
from bayplan.sandbox.isolation import Layout
from bayplan.sandbox.options import NODE_NAME, Options
from bayplan.sandbox.readiness import node_is_ready, wait_for_daemon
from bayplan.sandbox.sandbox import Sandbox


def lay_out(sandbox: Sandbox, name: str, options: Options, visible: list[str]) -> None:
    folder = sandbox.node_folder(name)
    logs = sandbox.home / "logs" / ("" if name == NODE_NAME else name)
    for each in (logs, folder / "cni", folder / "var-lib/kubelet/static-pods"):
        each.mkdir(parents=True, exist_ok=True)
    systemd = options.cgroup_driver == "systemd"
    layout = Layout(name=name, folder=folder, logs=logs, visible=visible, systemd=systemd)
    layout.save()
    if options.machine:
        machine.lay_out(options.machine, layout.machine)
    (folder / "cni/sandbox.conflist").write_text(json.dumps(node_config.cni_config(name)))
    kubelet = node_config.kubelet_config(options, sandbox.pki, name)
    (folder / "kubelet.json").write_text(json.dumps(kubelet, indent=2))


def power_on(sandbox: Sandbox) -> None:
    """Give the node its namespaces and its network. No daemon runs yet."""
    if sandbox.name == NODE_NAME:
        sandbox.node.launch(sandbox.environment, network_of=sandbox.control_plane.init_pid)
    else:
        sandbox.node.launch(sandbox.environment)
        network.plug_in(sandbox.node, sandbox.control_plane, sandbox.home / "bin/busybox")


def start_runtime(sandbox: Sandbox, options: Options) -> None:
    if options.runtime == "cri-o":
        cri_o.start(sandbox, options)
        return
    snapshotter = "overlayfs" if sandbox.ask("can_overlay") else "native"
    folder = sandbox.node.folder
    config = folder / "containerd.toml"
    config.write_text(node_config.containerd_config(options, sandbox.home, folder, snapshotter))
    sandbox.spawn("containerd", ["containerd", f"--config={config}"])


def start_kubelet(sandbox: Sandbox) -> None:
    layout = sandbox.node.layout
    command = [
        *(machine.for_kubelet(layout.machine) if layout.machine.exists() else ()),
        "kubelet",
        f"--config={layout.folder}/kubelet.json",
        f"--kubeconfig={sandbox.pki}/{node_config.kubelet_identity(sandbox.name)}.kubeconfig",
        f"--node-ip={network.Addresses.of(sandbox.name).node}",
    ]
    sandbox.spawn("kubelet", command)


def reboot(sandbox: Sandbox, *, wait: bool = True) -> None:
    """End the node's containers and clear its /run; its /var/lib and /dev are kept.

    The daemons that were running start again, and kubelet before the services, which on a real
    node are its pods. With `wait`, returns when the node is Ready and every service is too.
    """
    sandbox.control_plane.ask("status")  # No node is ended that could not be started again.
    sandbox.node.end()
    power_on(sandbox)
    resume(sandbox, wait=wait)


def resume(sandbox: Sandbox, *, wait: bool) -> None:
    """Start the daemons that were running when the node was killed."""
    wanted = [name for name, daemon in sandbox.node.ask("status").items() if daemon["wanted"]]
    for name in (sandbox.runtime, "kubelet"):
        if name in wanted:
            sandbox.start(name)
            wait_for_daemon(sandbox, name)
    for name in wanted:
        sandbox.start(name)
    for name in wanted if wait else ():
        wait_for_daemon(sandbox, name)
    if wait and "kubelet" in wanted:
        sandbox.wait_until(lambda: node_is_ready(sandbox), of="kubelet")
