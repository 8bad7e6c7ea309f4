"""The tour behind `make demo`. Everything that it shows is the output of a command that it runs."""

import json
import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path

from bayplan.cli.output import Progress
from bayplan.common.cpulist import parse_cpulist
from bayplan.sandbox import boot, toolchain
from bayplan.sandbox.errors import SandboxError, run
from bayplan.sandbox.options import DEMO, NODE_NAME, Options
from bayplan.sandbox.sandbox import Sandbox

CPUS_ALLOWED = "grep Cpus_allowed_list /proc/self/status"


def run_demo() -> None:
    if obstacle := boot.obstacle():
        _without_a_node(obstacle)
        return
    # Its own folder, so that a sandbox that is already running is left alone.
    sandbox, progress = Sandbox(toolchain.cache_dir() / "demo"), Progress()
    sandbox.down()
    try:
        boot.up(sandbox, Options(), progress)
        show_three_pods(sandbox, progress)
    finally:
        sandbox.down()
    progress("Cleaned up. To keep a sandbox running:")
    print(f"\n  {_own_name()} sandbox up\n  {_own_name()} sandbox exec -- kubectl get nodes")


def show_three_pods(sandbox: Sandbox, progress: Callable[[str], None]) -> None:
    """Raises SandboxError unless each pod really has its hardware."""

    def start(manifest: str) -> None:
        sandbox.cluster.apply((DEMO / manifest).read_text())
        sandbox.cluster.kubectl("wait", "--for=condition=Ready", "pod", "--all", "--timeout=120s")

    def show(*command: str) -> str:
        return _shown(shlex.join(command), sandbox.run(command))

    def inside(pod: str, command: str) -> str:
        return show("kubectl", "exec", pod, "--", *command.split())

    progress("plugin-pod asks the device plugin for /dev/fuse; claim-pod claims /dev/net/tun")
    sandbox.wait_until(lambda: _offers_fuse(sandbox), of="device-plugin")
    start("pods.yaml")
    inside("plugin-pod", "ls -l /dev/fuse")
    inside("claim-pod", "ls -l /dev/net/tun")
    inside("plugin-pod", CPUS_ALLOWED)

    if len(os.sched_getaffinity(0)) < 2:
        progress("This machine has one CPU, so none can be given to one pod alone")
    else:
        progress("pinned-pod is Guaranteed: it gets a CPU to itself, and the others move off it")
        start("pinned-pod.yaml")
        pinned, *others = (
            parse_cpulist(inside(pod, CPUS_ALLOWED).split()[-1])
            for pod in ("pinned-pod", "plugin-pod", "claim-pod")
        )
        if len(pinned) != 1 or any(pinned & cpus for cpus in others):
            raise SandboxError(f"pinned-pod has no CPU of its own:\n{sandbox.logs('orm')[-2000:]}")

    progress("Who holds what: from podresources, through Redis and the informer")
    sandbox.wait_until(lambda: _every_pod_holds_something(sandbox), of="informer", within=30)
    show("bayplan", "status", NODE_NAME)


def _offers_fuse(sandbox: Sandbox) -> bool:
    node = sandbox.cluster.read(f"/api/v1/nodes/{NODE_NAME}")
    return bool(node and node["status"]["allocatable"].get("example.com/fuse", "0") != "0")


def _every_pod_holds_something(sandbox: Sandbox) -> bool:
    nodes = json.loads(sandbox.run(["bayplan", "status", "-o", "json"]))["nodes"]
    holders = [
        pod
        for node in nodes
        for pod in node["pods"]
        if any(container["cpus"] or container["devices"] for container in pod["containers"])
    ]
    return len(holders) == len(sandbox.cluster.read("/api/v1/pods")["items"])


def _without_a_node(obstacle: str) -> None:
    def show(*arguments: str) -> None:
        output = run([sys.executable, "-m", "bayplan.cli", *arguments], cwd=DEMO)
        _shown(shlex.join(["bayplan", *arguments]), output)

    if sys.platform == "linux":
        print("This machine, and what the demo's inventory finds on it:")
        show("topology")
        show("devices", "--config", "inventory.yaml")
    else:
        print("An example machine:")
        show("topology", "--sysroot", "example")
    print("Where a Guaranteed pod would go on an example machine with two sockets:")
    show("plan", "-f", "pinned-pod.yaml", "--sysroot", "example")
    print(
        f"That is as far as it goes here: {obstacle}.\n"
        "As root on Linux, `make demo` also starts a real Kubernetes node with the five services,\n"
        "gives three pods their devices and CPUs, and shows them from inside the containers."
    )


def _shown(command: str, output: str) -> str:
    print(f"  $ {command}")
    for line in output.rstrip().splitlines():
        print(f"  {line}".rstrip(), flush=True)
    return output


def _own_name() -> str:
    return sys.argv[0] if Path(sys.argv[0]).stem == "bayplan" else "bayplan"
