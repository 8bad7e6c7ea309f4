"""`bayplan sandbox`: a real, throwaway Kubernetes node."""

import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bayplan.sandbox.errors import SandboxError
from bayplan.sandbox.options import IMAGE, NODE_NAME, SERVICES, Options
from bayplan.sandbox.toolchain import CONTAINERD, KUBERNETES

if TYPE_CHECKING:
    from bayplan.sandbox.sandbox import Sandbox

app = typer.Typer(help="A real, throwaway Kubernetes node. Needs root.", no_args_is_help=True)
DaemonName = Annotated[
    str, typer.Argument(help="kubelet, containerd, apiserver, redis or a service.")
]


@app.command()
def up(
    config: Annotated[
        Path | None, typer.Option(help="An inventory. Edits to it take effect at once.")
    ] = None,
    services: Annotated[str, typer.Option(help="Which to run, or 'none'.")] = ",".join(SERVICES),
    kubernetes: Annotated[str, typer.Option(help="Its version.")] = KUBERNETES,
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
    """Start the node and the services."""
    from bayplan.cli.progress import Progress
    from bayplan.sandbox import addons, boot

    chosen = [name.strip() for name in services.split(",")]
    options = Options(
        config=config,
        services=[name for name in dict.fromkeys(chosen) if name not in ("", "none")],
        kubernetes=kubernetes.removeprefix("v"),
        containerd=containerd,
        packages=package or (),
        feature_gates=dict(map(_parse_gate, feature_gate or ())),
        jaeger=jaeger,
        cluster_network=cluster_network,
    )
    sandbox, progress = _sandbox(), Progress()
    _stop_like_ctrl_c()
    boot.up(sandbox, options, progress)
    progress(f"Node {NODE_NAME} is ready, with image {IMAGE}")
    print("\n  bayplan sandbox exec -- kubectl get nodes")
    print("  bayplan sandbox down\n")
    print(f"Inventory:  {boot.inventory_path(sandbox, options)}")
    print(f"Kubeconfig: {sandbox.kubeconfig}")
    print(f"Logs:       {sandbox.home / 'logs'}")
    if jaeger:
        print(f"Jaeger:     {addons.jaeger_url(sandbox)}")


@app.command("exec", context_settings={"allow_interspersed_args": False})
def execute(command: Annotated[list[str], typer.Argument(help="Put -- before it.")]) -> None:
    """Run a command inside, with kubectl and bayplan on PATH."""
    entering = _sandbox().entering(command)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python's own setting would be inherited.
    os.execvp(entering[0], entering)


@app.command()
def restart(name: DaemonName) -> None:
    """Restart one daemon, and wait until it answers again."""
    from bayplan.sandbox import boot

    boot.restart(_sandbox(), name)
    print(f"Restarted {name}")


@app.command()
def logs(name: DaemonName) -> None:
    """Print one daemon's log."""
    sandbox = _sandbox()
    if name not in (known := sandbox.ask("status")):
        raise SandboxError(f"nothing is called {name!r}; there are {', '.join(known)}")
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
