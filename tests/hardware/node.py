"""A real kubelet and runtime in the guest, under systemd."""

import json
import shlex
from contextlib import contextmanager
from pathlib import Path

import pytest

from bayplan.sandbox import boot, cgroups, network, nodes, toolchain
from bayplan.sandbox.namespaces import Namespaces
from bayplan.sandbox.options import BRIDGE, Options
from hardware.lab import LOGS, say, sh
from testkit.processes import short_folder
from testkit.sandbox import Node
from testkit.waiting import wait_for

# The control plane is emulated too, so it does no more than these pods need.
LIGHTER = {
    "apiserver": ["--enable-priority-and-fairness=false", "--etcd-readycheck-timeout=30s"],
    "controller-manager": [
        "--controllers=serviceaccount-controller,root-ca-certificate-publisher-controller",
        "--controllers=node-lifecycle-controller,resourceclaim-controller",
        "--controllers=daemonset-controller",
        "--node-monitor-grace-period=10m",
    ],
}
CRUN = """
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.crun]
runtime_type = "io.containerd.runc.v2"
options = {{SystemdCgroup = true, BinaryName = {}}}
"""
# Debian 12's crun refuses the OCI version that containerd writes, though it knows every field.
CRUN_WRAPPER = """#!/bin/sh
for argument; do
  [ "$previous" = --bundle ] &&
    sed -i 's/"ociVersion":"[^"]*"/"ociVersion":"1.0.2"/' "$argument/config.json"
  previous=$argument
done
exec {} "$@"
"""
SHOW_HARDWARE = """
mount -t devtmpfs dev /dev
mkdir -p /dev/pts /dev/shm
mount -t devpts -o newinstance,ptmxmode=0666 devpts /dev/pts
mount -t tmpfs shm /dev/shm
mount --bind /dev/null /dev/console
mount -o remount,bind,rw /sys
[ -e /proc/irq/default_smp_affinity ] || umount /proc/irq
"""


class GuestsNetwork(Namespaces):
    """Stays in the guest's own network namespace, where the kernel puts its cards' interfaces."""

    def launch(self, environment):
        super().launch(environment, network_of=1)


class EmulatedNode(Node):
    """A sandbox's node that has the guest's real /dev, /sys and network cards."""

    def __init__(self):
        super().__init__()
        self.control_plane = GuestsNetwork(self.control_plane.folder)

    def show_hardware(self):
        """The sandbox gives a node a copy of /dev, a read-only /sys and an empty /proc/irq."""
        self.run(["sh", "-ec", SHOW_HARDWARE])

    def reboot(self, meanwhile=lambda: None):
        self.kill()
        meanwhile()
        nodes.power_on(self)
        self.show_hardware()
        nodes.resume(self, wait=True)

    def log_of(self, name):
        return self.cluster.read(f"/api/v1/namespaces/default/pods/{name}/log") or ""

    @property
    def environment(self):
        # Eight emulated CPUs share far fewer real ones, so idle Go threads must not spin on all.
        return super().environment | {"GOMAXPROCS": "2", "GOGC": "300"}

    def spawn(self, name, command, env=None):
        say(f"  {name}")
        if name == "containerd":
            self.show_hardware()
            crun = self.node.folder / "crun"
            crun.write_text(CRUN_WRAPPER.format(shlex.quote(str(toolchain.program("crun")))))
            crun.chmod(0o755)
            with (self.node.folder / "containerd.toml").open("a") as config:
                config.write(CRUN.format(json.dumps(str(crun))))
        super().spawn(name, [*command, *LIGHTER.get(name, ())], env)


def cgroups_now():
    """Every cgroup, and the controllers that it passes down."""
    files = cgroups.ROOT.rglob("cgroup.subtree_control")
    return {file.parent: file.read_text().split() for file in files}


def run_pods(node, *manifests):
    for manifest in manifests:
        node.create_pod(manifest)
    told = {}

    def running():
        listed = node.cluster.read("/api/v1/namespaces/default/pods")
        assert listed, "the API server does not answer"
        for each in listed["items"]:
            name, status = each["metadata"]["name"], each["status"]
            [container] = status.get("containerStatuses") or [{"state": status.get("conditions")}]
            state = "running" if "running" in (container["state"] or {}) else container["state"]
            if told.get(name) != state:
                say(f"  {name}: {state}")
                told[name] = state
            if status["phase"] == "Failed" or container.get("restartCount"):
                pytest.fail(f"{name} failed: {status}")
        return all(told.get(each["metadata"]["name"]) == "running" for each in manifests)

    wait_for(running, within=600)


@contextmanager
def emulated_node(inventory, services, **options):
    """Takes the fields of `Options`. The services read `node.inventory` again when it changes."""
    node, before = EmulatedNode(), cgroups_now()
    slower = {"nodeStatusUpdateFrequency": "10s", "localStorageCapacityIsolation": False}
    with short_folder() as folder:
        node.inventory = folder / "inventory.yaml"
        node.inventory.write_text(inventory)
        options = Options(
            config=node.inventory,
            services=services,
            kubernetes=toolchain.NEWEST_KUBERNETES,
            cgroup_driver="systemd",
            kubelet_config=slower,
            **options,
        )
        boot.up(node, options, say)
        try:
            yield node
        finally:
            for log in (node.home / "logs").glob("*.log"):
                Path(LOGS, log.name).write_bytes(log.read_bytes())
            node.down()
            for bridge in (BRIDGE, network.NODES_BRIDGE):
                sh(f"ip link delete {bridge}")
    assert cgroups_now() == before, "the sandbox did not leave the cgroups as they were"
    say("The sandbox is down, and the cgroups are as they were")
