"""`bayplan sandbox`: a real, throwaway Kubernetes cluster."""

import os
import signal
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bayplan.cli.output import Progress
from bayplan.sandbox.errors import SandboxError
from bayplan.sandbox.options import IMAGE, NODE_NAME, SERVICES, Options
from bayplan.sandbox.toolchain import CONTAINERD, KUBERNETES, NEWEST_KUBERNETES

if TYPE_CHECKING:
    from bayplan.sandbox.sandbox import Sandbox

app = typer.Typer(help="A real, throwaway Kubernetes cluster. Needs root.", no_args_is_help=True)
DaemonName = Annotated[
    str, typer.Argument(help="kubelet, containerd or crio, apiserver, redis or a service.")
]
NodeName = Annotated[str, typer.Option(help="sandbox, sandbox-2 and so on.")]


@app.command()
def up(
    config: Annotated[
        Path | None, typer.Option(help="An inventory. Edits to it take effect at once.")
    ] = None,
    services: Annotated[str, typer.Option(help="Which to run, or 'none'.")] = ",".join(SERVICES),
    nodes: Annotated[int, typer.Option(help="How many: sandbox, sandbox-2 and so on.")] = 1,
    kubernetes: Annotated[
        str, typer.Option(help=f"Its version. A newer one, such as {NEWEST_KUBERNETES}, is built.")
    ] = KUBERNETES,
    cgroup_driver: Annotated[str, typer.Option(help="cgroupfs or systemd.")] = "cgroupfs",
    machine: Annotated[
        Path | None,
        typer.Option(help="A sysfs capture, or 'example', that every node pretends to be."),
    ] = None,
    runtime: Annotated[
        str, typer.Option(help="containerd, or cri-o with crio and pinns on PATH.")
    ] = "containerd",
    containerd: Annotated[str, typer.Option(help="1.7 or 2.")] = CONTAINERD,
    package: Annotated[
        list[Path] | None, typer.Option(help="A Python project or wheel with a device source.")
    ] = None,
    feature_gate: Annotated[
        list[str] | None, typer.Option(help="One of Kubernetes', as NAME or NAME=false.")
    ] = None,
    jaeger: Annotated[bool, typer.Option("--jaeger", help="Collect traces.")] = False,
    cluster_network: Annotated[
        bool, typer.Option("--cluster-network", help="Run kube-proxy and DNS.")
    ] = False,
) -> None:
    """Start the cluster and the services."""
    from bayplan.cli.machine.example import EXAMPLE, opened
    from bayplan.sandbox import addons, boot

    chosen = [name.strip() for name in services.split(",")]
    with opened(EXAMPLE) if machine == EXAMPLE else nullcontext(machine) as capture:
        options = Options(
            guard=True,
            config=config,
            services=[name for name in dict.fromkeys(chosen) if name not in ("", "none")],
            nodes=nodes,
            kubernetes=kubernetes.removeprefix("v"),
            cgroup_driver=cgroup_driver,
            machine=capture,
            runtime=runtime,
            containerd=containerd,
            packages=package or (),
            feature_gates=dict(map(_parse_gate, feature_gate or ())),
            jaeger=jaeger,
            cluster_network=cluster_network,
        )
        sandbox, progress = _sandbox(), Progress()
        _stop_like_ctrl_c()
        boot.up(sandbox, options, progress)
    ready = f"Node {NODE_NAME} is" if nodes == 1 else f"Nodes {', '.join(options.node_names)} are"
    progress(f"{ready} ready, with image {IMAGE}")
    print("\n  bayplan sandbox exec -- kubectl get nodes")
    print("  bayplan sandbox down\n")
    print(f"Inventory:  {boot.inventory_path(sandbox, options)}")
    print(f"Kubeconfig: {sandbox.kubeconfig}")
    print(f"Logs:       {sandbox.home / 'logs'}")
    if jaeger:
        print(f"Jaeger:     {addons.jaeger_url(sandbox)}")


@app.command("exec", context_settings={"allow_interspersed_args": False})
def execute(
    command: Annotated[list[str], typer.Argument(help="Put -- before it.")],
    node: NodeName = NODE_NAME,
) -> None:
    """Run a command on a node, with kubectl and bayplan on PATH."""
    entering = _sandbox().on(node).entering(command)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python's own setting would be inherited.
    os.execvp(entering[0], entering)


@app.command()
def restart(name: DaemonName, node: NodeName = NODE_NAME) -> None:
    """Restart one daemon, and wait until it answers again."""
    from bayplan.sandbox import boot

    boot.restart(_sandbox().on(node), name)
    print(f"Restarted {name}")


@app.command()
def reboot(node: Annotated[str, typer.Argument(help="sandbox, sandbox-2 and so on.")]) -> None:
    """End a node's containers, clear its /run, and wait until it is ready again."""
    from bayplan.sandbox import nodes

    nodes.reboot(_sandbox().on(node))
    print(f"Rebooted {node}")


@app.command()
def logs(name: DaemonName, node: NodeName = NODE_NAME) -> None:
    """Print one daemon's log."""
    sandbox = _sandbox().on(node)
    if not sandbox.log_path(name).exists():
        known = ", ".join(sandbox.ask("status"))
        raise SandboxError(f"nothing is called {name!r}; there are {known}")
    sys.stdout.write(sandbox.logs(name))


@app.command()
def down() -> None:
    """End the sandbox and remove all that it made, also after a crash."""
    print("The sandbox is gone" if _sandbox().down() else "There was no sandbox")


@app.command()
def demo() -> None:
    """Give three pods their hardware in a new sandbox. Without root, show what needs none."""
    from bayplan.cli.demo import run_demo

    _stop_like_ctrl_c()
    run_demo()


def _stop_like_ctrl_c() -> None:
    """So that a closed terminal or a plain kill cleans up too."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)


def _sandbox() -> "Sandbox":
    from bayplan.sandbox.boot import obstacle
    from bayplan.sandbox.sandbox import Sandbox

    if problem := obstacle():
        raise SandboxError(problem)
    return Sandbox()


def _parse_gate(text: str) -> tuple[str, bool]:
    name, _, value = text.partition("=")
    if value.lower() not in ("", "true", "false"):
        raise SandboxError(f"--feature-gate {text}: write NAME, NAME=true or NAME=false")
    return name, value.lower() != "false"
