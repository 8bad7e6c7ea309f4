"""A real cluster for end-to-end tests and benchmarks."""

import fcntl
import json
import os
import platform
import shutil
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import grpc
import pytest
from google.protobuf.wrappers_pb2 import StringValue

from bayplan.sandbox import addons, boot, cri_o, network, nodes, services, toolchain
from bayplan.sandbox.errors import SandboxError
from bayplan.sandbox.namespaces import process_status
from bayplan.sandbox.options import IMAGE, NODE_NAME, PATIENCE, SERVICES, Options
from bayplan.sandbox.sandbox import Sandbox
from bayplan.sandbox.toolchain import NEWEST_KUBERNETES
from testkit.processes import short_folder
from testkit.waiting import wait_for

EMPTY_INVENTORY = "apiVersion: bayplan.dev/v1alpha1\nkind: Inventory\nresources: []\n"
RUNTIME = os.environ.get("BAYPLAN_TEST_RUNTIME") or "containerd"
"""Set it to cri-o to run the end-to-end tests, or chaos, on that."""
RUNTIME_DAEMON = "crio" if RUNTIME == "cri-o" else RUNTIME


def require_sandbox():
    """Skip where no sandbox can run, except in CI on x86-64, where that would hide everything."""
    if problem := boot.obstacle():
        if os.environ.get("CI") and platform.machine() == "x86_64":
            pytest.fail(problem)
        pytest.skip(problem)


@contextmanager
def one_at_a_time():
    """Wait for this machine's other sandboxes and benchmarks, in order of arrival."""
    queue = toolchain.cache_dir() / "queue"
    queue.mkdir(parents=True, exist_ok=True)
    with (queue / "lock").open("w") as door:
        fcntl.flock(door, fcntl.LOCK_EX)
        ahead = [ticket.open() for ticket in queue.glob("*.ticket")]
        ticket = queue / f"{time.time_ns()}-{os.getpid()}.ticket"
        mine = ticket.open("w")
        fcntl.flock(mine, fcntl.LOCK_EX)
    with mine:
        for other in ahead:
            with other:
                fcntl.flock(other, fcntl.LOCK_SH)
        with (queue / "lock").open("w") as door:
            fcntl.flock(door, fcntl.LOCK_EX)
            for other in ahead:
                (queue / other.name).unlink(missing_ok=True)
        yield


def pod(name, *, requests=None, limits=None, claims=(), annotations=None, command=None, **spec):
    """One container, "main", that idles. `claims` are names of ResourceClaims."""
    resources = {"requests": requests or {}, "limits": limits or {}}
    container = {"name": "main", "image": IMAGE, "resources": resources}
    if command:
        container["command"] = ["sh", "-c", command]
    if claims:
        resources["claims"] = [{"name": claim} for claim in claims]
        spec["resourceClaims"] = [{"name": c, "resourceClaimName": c} for c in claims]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "annotations": annotations or {}},
        "spec": {
            "containers": [container],
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": False,
            **spec,
        },
    }


class Node(Sandbox):
    """A Sandbox with what tests keep asking for. `cluster.call` and `.read` skip kubectl.

    It stands for the first node. `on("sandbox-2")` and `nodes` give the others, with these methods.
    """

    inventory = None

    def kubectl(self, *arguments, stdin=None):
        return self.cluster.kubectl(*arguments, stdin=stdin)

    def apply(self, manifests):
        self.cluster.apply(manifests)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "-o", "json"))

    def read_pod(self, name, namespace="default"):
        """None if there is no such pod."""
        return self.cluster.read(f"/api/v1/namespaces/{namespace}/pods/{name}")

    def create_pod(self, manifest):
        namespace = manifest["metadata"].get("namespace", "default")
        reply = self.cluster.call("POST", f"/api/v1/namespaces/{namespace}/pods", manifest)
        assert reply.is_success, reply.text
        return reply.json()

    def wait_running(self, name, namespace="default", *, within=60):
        def running():
            found = self.read_pod(name, namespace)
            assert found, f"no pod {name}"
            statuses = found["status"].get("containerStatuses") or [{"state": {}}]
            assert all("running" in each["state"] for each in statuses), found["status"]
            return found

        return wait_for(running, within=within * PATIENCE)

    def run_pod(self, manifest, *, within=60):
        created = self.create_pod(manifest)["metadata"]
        return self.wait_running(created["name"], created["namespace"], within=within)

    def pod_exec(self, name, script, *, container=None, namespace="default"):
        which = ["-c", container] if container else []
        return self.kubectl("exec", "-n", namespace, name, *which, "--", "sh", "-c", script).strip()

    def delete_pods(self, *names, namespace="default"):
        """Returns when they are gone."""
        for name in names:
            self.cluster.call("DELETE", f"/api/v1/namespaces/{namespace}/pods/{name}")
        wait_for(lambda: not any(self.read_pod(n, namespace) for n in names), within=90 * PATIENCE)

    def start_service(self, service, *arguments, alias="", wait=True):
        """Also replaces a running service, to change its flags."""
        self.cluster.grant_rights([service])
        services.start_service(self, service, self.inventory, arguments, alias)
        if wait:
            self.wait_ready(alias or service)

    def wait_ready(self, service):
        services.wait_for_service(self, service)

    def pid(self, daemon):
        """As the host sees it; 0 if that daemon is not running."""
        host = self._host_of(daemon)
        parent, inner = host.init_pid, host.ask("status")[daemon]["pid"]
        for status in Path("/proc").glob("[0-9]*/status"):
            with suppress(OSError):
                fields = process_status(status)
                if int(fields["PPid"]) == parent and int(fields["NSpid"].split()[-1]) == inner:
                    return int(status.parent.name)
        return 0

    def signal(self, daemon, number):
        """Waits for it to be running. Gives its process id."""
        pid = wait_for(lambda: self.pid(daemon))
        with suppress(ProcessLookupError):
            os.kill(pid, number)
        return pid

    def metrics(self, service):
        return services.fetch_page(self, service, "/metrics") or ""

    def reboot(self, *, wait=True):
        nodes.reboot(self, wait=wait)

    def kill(self):
        """A power cut: nothing on the node has time to react. `reboot` brings it back."""
        self.node.end()

    def cut_off(self):
        """From the control plane and the other nodes. The host can still run commands on it.

        The link stays up, so the node learns of it only by the silence.
        """
        self._set_link("nomaster")

    def let_back(self):
        self._set_link(f"master {network.NODES_BRIDGE}")

    def _set_link(self, change):
        if self.name == NODE_NAME:
            raise SandboxError(
                f"{self.name} shares the control plane's network; cut off another node"
            )
        busybox = self.home / "bin/busybox"
        network.run_ip(self.control_plane, busybox, f"link set {self.name} {change}")

    def import_image(self, archive):
        """Onto every node."""
        boot.import_image(self, archive)

    def tag_image(self, old, new):
        """On every node."""
        for node in self.nodes:
            if node.runtime == "crio":
                cri_o.copy_image(node, cri_o.stored_image(node, old), new)
            else:
                node.run(["ctr", "--namespace=k8s.io", "images", "tag", old, new])

    def oci_spec(self, container_id):
        if self.runtime == "crio":
            storage = self.path("/var/lib/containers/storage")  # The sandbox edits the one in /run.
            [file] = storage.glob(f"*-containers/{container_id}/userdata/config.json")
            return json.loads(file.read_text())
        info = ["ctr", "--namespace=k8s.io", "containers", "info", "--spec", container_id]
        return json.loads(self.run(info))

    def kill_container(self, container_id, signal="KILL"):
        if self.runtime == "crio":
            self.run(["crun", "--root=/run/crun", "kill", container_id, signal])
        else:
            self.run(
                ["ctr", "--namespace=k8s.io", "tasks", "kill", f"--signal={signal}", container_id]
            )

    def kill_sandbox(self, pod_name):
        """As the kernel's OOM killer might. Kubelet then makes the pod another."""
        if self.runtime == "crio":  # Its sandboxes have no process, so they can only be stopped.
            [listing] = self.path("/var/lib/containers/storage").glob("*-containers")
            stored = [
                each for f in listing.glob("*containers.json") for each in json.loads(f.read_text())
            ]
            with grpc.insecure_channel(f"unix:{self.path('/run/crio/crio.sock')}") as channel:
                stop = channel.unary_unary("/runtime.v1.RuntimeService/StopPodSandbox")
                for each in stored:
                    if each["names"][0].startswith(f"k8s_POD_{pod_name}_"):
                        stop(StringValue(value=each["id"]).SerializeToString(), timeout=60)
            return
        labels = (
            f'labels."io.kubernetes.pod.name"=={pod_name},labels."io.cri-containerd.kind"==sandbox'
        )
        for id_ in self.run(
            ["ctr", "--namespace=k8s.io", "containers", "list", "-q", labels]
        ).split():
            with suppress(SandboxError):  # An earlier one has ended already.
                self.kill_container(id_)

    @property
    def jaeger_url(self):
        return addons.jaeger_url(self)


@contextmanager
def running_sandbox(
    *,
    inventory=EMPTY_INVENTORY,
    services=SERVICES,
    kubernetes=NEWEST_KUBERNETES,
    runtime=RUNTIME,
    logs="",
    **options,
):
    """Takes the fields of `Options`. The logs are kept, under `logs` or the services' names."""
    require_sandbox()
    node = Node(toolchain.cache_dir() / "test-sandbox")
    with short_folder() as folder:
        node.inventory = folder / "inventory.yaml"
        node.inventory.write_text(inventory)
        options = Options(
            config=node.inventory,
            services=services,
            kubernetes=kubernetes,
            runtime=runtime,
            **options,
        )
        boot.fetch_programs(options, print)
        with one_at_a_time():
            node.down()  # A run that was killed leaves its sandbox behind.
            boot.up(node, options)
            try:
                yield node
            finally:
                kept = toolchain.cache_dir() / "test-logs" / (logs or "+".join(services) or "none")
                shutil.rmtree(kept, ignore_errors=True)
                shutil.copytree(node.home / "logs", kept)
                print(f"The sandbox's logs are in {kept}", file=sys.stderr)
                node.down()
