"""A handle on a sandbox, from outside it. Any process can make one from the sandbox's folder."""

import copy
import os
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import httpx2 as httpx

from bayplan.sandbox.cluster import Cluster
from bayplan.sandbox.errors import SandboxError, run
from bayplan.sandbox.namespaces import CONTROL_PLANE, Namespaces
from bayplan.sandbox.options import INFORMER_PORT, NODE_ADDRESS, NODE_NAME, PATIENCE
from bayplan.sandbox.toolchain import cache_dir

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
MARKER = ".bayplan-sandbox"
"""Only a folder that has this file is ever deleted."""
CRIO_CONFIG = "crio.conf"
CONTROL_PLANE_DAEMONS = (
    *("etcd", "apiserver", "controller-manager", "scheduler", "redis", "informer"),
    *("dns", "hosts", "inventory-copy", "jaeger", "jaeger-ui"),
)
"""These run once, and outlive any node. Every other daemon belongs to a node."""


def default_home() -> Path:
    return Path(os.environ.get("BAYPLAN_SANDBOX_DIR") or cache_dir() / "sandbox").absolute()


class Sandbox:
    """Commands, paths, ports and daemons are those of one node: the first, or the one from `on`."""

    def __init__(self, home: Path | None = None) -> None:
        self.home = home or default_home()
        self.name = NODE_NAME
        self.pki = self.home / "pki"
        self.kubeconfig = self.home / "kubeconfig"
        """For the host. Inside, $KUBECONFIG is set."""
        self.control_plane = Namespaces(self.home / CONTROL_PLANE)

    def on(self, node: str) -> Self:
        """The same sandbox, seen from another node."""
        if node not in (known := self._node_names()):
            self.control_plane.ask("status")  # If there is no sandbox, that is the news.
            raise SandboxError(f"no node is called {node!r}; there are {', '.join(known)}")
        view = copy.copy(self)
        view.name = node
        return view

    @property
    def nodes(self) -> list[Self]:
        return [self.on(name) for name in self._node_names()]

    def _node_names(self) -> list[str]:
        others = [folder.name for folder in self.home.glob("nodes/*")]
        return sorted([NODE_NAME, *others], key=lambda name: (len(name), name))

    def node_folder(self, name: str) -> Path:
        """Where a node's configuration, /var/lib, /var/log and /dev are kept."""
        return self.home if name == NODE_NAME else self.home / "nodes" / name

    @property
    def node(self) -> Namespaces:
        return Namespaces(self.node_folder(self.name))

    @property
    def runtime(self) -> str:
        """The name of the container runtime's daemon."""
        return "crio" if (self.node.folder / CRIO_CONFIG).exists() else "containerd"

    @cached_property
    def cluster(self) -> Cluster:
        return Cluster(kubectl=self.home / "bin/kubectl", kubeconfig=self.kubeconfig, pki=self.pki)

    @property
    def control_plane_address(self) -> str:
        """Where this node finds Redis, the informer and Jaeger."""
        return "127.0.0.1" if self.name == NODE_NAME else NODE_ADDRESS

    @property
    def environment(self) -> dict[str, str]:
        """What every process inside is given."""
        return {
            "PATH": f"{self.home}/bin:{SYSTEM_PATH}",
            "HOME": str(self.home),
            "KUBECONFIG": f"{self.pki}/admin.kubeconfig",
            "PYTHONPATH": os.pathsep.join(
                filter(None, [f"{self.home}/packages", os.environ.get("PYTHONPATH")])
            ),
            "BAYPLAN_INFORMER_ADDRESS": f"{self.control_plane_address}:{INFORMER_PORT}",
            "BAYPLAN_INFORMER_CA_FILE": f"{self.pki}/ca.crt",
        }

    @property
    def running(self) -> bool:
        return self.control_plane.running

    def entering(self, command: Sequence[str | Path]) -> list[str]:
        """A command line that runs `command` inside, in this folder if it is visible there."""
        variables = [f"{name}={value}" for name, value in self.environment.items()]
        start = ["sh", "-c", 'cd "$0" 2>/dev/null; exec "$@"', os.getcwd(), *map(str, command)]
        return self.node.entering(["env", *variables, *start])

    def run(self, command: Sequence[str | Path], *, stdin: str | None = None) -> str:
        return run(self.entering(command), stdin=stdin, timeout=300 * PATIENCE)

    def path(self, inside: str | Path) -> Path:
        """A path on the node, as the host can reach it. Unix sockets connect through it."""
        return self.node.path(inside)

    def forward(self, port: int, host: str = "127.0.0.1") -> int:
        """A port on the host's loopback that leads to a port inside.

        The first node's last until the sandbox ends, and another's until it is rebooted.
        """
        return (self.control_plane if self.name == NODE_NAME else self.node).forward(port, host)

    def fetch(self, port: int, path: str) -> str | None:
        """A page from a server inside; None unless it answers 200."""
        url = f"http://127.0.0.1:{self.forward(port)}{path}"
        with suppress(httpx.HTTPError):
            reply = httpx.get(url, trust_env=False, verify=False, timeout=10 * PATIENCE)
            return reply.text if reply.is_success else None
        return None

    def spawn(
        self, name: str, command: Sequence[str | Path], env: Mapping[str, str] | None = None
    ) -> None:
        """Run a daemon inside, in place of any of that name."""
        self.ask("define", name=name, command=list(map(str, command)), environment=env or {})

    def start(self, name: str) -> None:
        self.ask("start", name=name)

    def stop(self, name: str) -> None:
        self.ask("stop", name=name)

    def restart(self, name: str) -> None:
        if name not in CONTROL_PLANE_DAEMONS and name not in (known := self.ask("status")):
            raise SandboxError(f"nothing is called {name!r}; there are {', '.join(known)}")
        self.stop(name)
        self.start(name)

    def log_path(self, name: str) -> Path:
        return self._host_of(name).layout.logs / f"{name}.log"

    def logs(self, name: str) -> str:
        path = self.log_path(name)
        return path.read_text(errors="replace") if path.exists() else ""

    def wait_until(self, ready: Callable[[], object], *, of: str, within: float = 120) -> None:
        """Gives up early, with its last words, if the daemon `of` crashes twice meanwhile."""

        def crashes() -> int:
            return int(self._host_of(of).ask("status")[of]["crashes"])

        deadline, earlier = time.monotonic() + within * PATIENCE, crashes()
        while not ready():
            crashed = crashes() > earlier + 1
            if crashed or time.monotonic() > deadline:
                last_words = "\n".join(self.logs(of).splitlines()[-15:])[-4000:]
                problem = "keeps exiting" if crashed else "did not become ready"
                daemon = of if self.name == NODE_NAME else f"{of} on {self.name}"
                raise SandboxError(f"{daemon} {problem}. The end of its log:\n{last_words}")
            time.sleep(0.15 * PATIENCE)

    def down(self) -> bool:
        """End and remove everything, also what a crash left. False if there was nothing."""
        if not (self.home / MARKER).exists():
            return False
        for each in self.nodes:
            each.node.end()
        self.control_plane.end()
        shutil.rmtree(self.home)
        return True

    def ask(self, action: str, **arguments: Any) -> Any:
        """One request to the init that runs the daemon `name`. "status" covers both inits."""
        if action == "status":
            return self.control_plane.ask(action) | self.node.ask(action)
        return self._host_of(arguments.get("name", "")).ask(action, **arguments)

    def _host_of(self, daemon: str) -> Namespaces:
        return self.control_plane if daemon in CONTROL_PLANE_DAEMONS else self.node
