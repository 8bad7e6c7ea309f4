"""A handle on a sandbox, from outside it. Any process can make one from the sandbox's folder."""

import json
import os
import shutil
import socket
import struct
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import httpx2 as httpx

from bayplan.sandbox import cgroups
from bayplan.sandbox.cluster import Cluster
from bayplan.sandbox.errors import SandboxError, run
from bayplan.sandbox.init import CONTROL_SOCKET
from bayplan.sandbox.options import INFORMER_PORT, PATIENCE
from bayplan.sandbox.toolchain import cache_dir

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
MARKER = ".bayplan-sandbox"
"""Only a folder that has this file is ever deleted."""


def default_home() -> Path:
    return Path(os.environ.get("BAYPLAN_SANDBOX_DIR") or cache_dir() / "sandbox").absolute()


class Sandbox:
    def __init__(self, home: Path | None = None) -> None:
        self.home = home or default_home()
        self.pki = self.home / "pki"
        self.kubeconfig = self.home / "kubeconfig"
        """For the host. Inside, $KUBECONFIG is set."""
        self.cgroup_record = self.home / "cgroups.json"

    @cached_property
    def cluster(self) -> Cluster:
        return Cluster(kubectl=self.home / "bin/kubectl", kubeconfig=self.kubeconfig, pki=self.pki)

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
            "BAYPLAN_INFORMER_ADDRESS": f"127.0.0.1:{INFORMER_PORT}",
            "BAYPLAN_INFORMER_CA_FILE": f"{self.pki}/ca.crt",
        }

    @property
    def running(self) -> bool:
        try:
            return bool(self.init_pid)
        except SandboxError:
            return False

    @property
    def init_pid(self) -> int:
        with self._connect() as control:
            peer = control.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
        return int(struct.unpack("3i", peer)[0])

    def entering(self, command: Sequence[str | Path]) -> list[str]:
        """A command line that runs `command` inside, in this folder if it is visible there."""
        namespaces = ["--mount", "--uts", "--ipc", "--net", "--pid", "--cgroup"]
        enter = ["nsenter", f"--target={self.init_pid}", *namespaces]
        variables = [f"{name}={value}" for name, value in self.environment.items()]
        start = ["sh", "-c", 'cd "$0" 2>/dev/null; exec "$@"', os.getcwd(), *map(str, command)]
        return [*cgroups.joining(self.cgroup_record), *enter, "env", *variables, *start]

    def run(self, command: Sequence[str | Path], *, stdin: str | None = None) -> str:
        return run(self.entering(command), stdin=stdin, timeout=300 * PATIENCE)

    def path(self, inside: str | Path) -> Path:
        """A path in the sandbox, as the host can reach it. Unix sockets connect through it."""
        return Path(f"/proc/{self.init_pid}/root", str(inside).lstrip("/"))

    def forward(self, port: int, host: str = "127.0.0.1") -> int:
        """A port on the host's loopback that leads to a port inside, until the sandbox ends."""
        record = self.home / "ports" / f"{host}:{port}"
        if not record.exists():
            with socket.create_server(("127.0.0.1", 0)) as listener:
                self.ask("relay", passing=[listener.fileno()], target=[host, port])
                record.parent.mkdir(exist_ok=True)
                record.write_text(str(listener.getsockname()[1]))
        return int(record.read_text())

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
        self.stop(name)
        self.start(name)

    def pid(self, name: str) -> int:
        """As the host sees it; 0 if that daemon is not running."""
        parent, inner = self.init_pid, self.ask("status")[name]["pid"]
        for status in Path("/proc").glob("[0-9]*/status"):
            with suppress(OSError):
                fields = dict(line.split(":", 1) for line in status.read_text().splitlines())
                if int(fields["PPid"]) == parent and int(fields["NSpid"].split()[-1]) == inner:
                    return int(status.parent.name)
        return 0

    def logs(self, name: str) -> str:
        path = self.home / "logs" / f"{name}.log"
        return path.read_text(errors="replace") if path.exists() else ""

    def wait_until(self, ready: Callable[[], object], *, of: str, within: float = 120) -> None:
        """Gives up early, with its last words, if the daemon `of` crashes twice meanwhile."""
        deadline = time.monotonic() + within * PATIENCE
        crashes = self.ask("status")[of]["crashes"]
        while not ready():
            crashed = self.ask("status")[of]["crashes"] > crashes + 1
            if crashed or time.monotonic() > deadline:
                last_words = "\n".join(self.logs(of).splitlines()[-15:])[-4000:]
                problem = "keeps exiting" if crashed else "did not become ready"
                raise SandboxError(f"{of} {problem}. The end of its log:\n{last_words}")
            time.sleep(0.15 * PATIENCE)

    def down(self) -> bool:
        """End and remove everything, also what a crash left. False if there was nothing."""
        if not (self.home / MARKER).exists():
            return False
        cgroups.remove(self.cgroup_record)
        shutil.rmtree(self.home)
        return True

    def ask(self, action: str, *, passing: Sequence[int] = (), **arguments: object) -> Any:
        """One request to the sandbox's first process."""
        with self._connect() as control:
            request = json.dumps({"action": action, **arguments}).encode()
            socket.send_fds(control, [request], passing)
            reply = json.loads(control.recv(1 << 17) or '{"error": "the sandbox has ended"}')
        if "error" in reply:
            raise SandboxError(reply["error"])
        return reply["result"]

    def _connect(self) -> socket.socket:
        control = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            folder = os.open(self.home, os.O_PATH)
            try:
                control.connect(f"/proc/self/fd/{folder}/{CONTROL_SOCKET}")
            finally:
                os.close(folder)
        except OSError:
            control.close()
            raise SandboxError(
                "no sandbox is running; start one with `bayplan sandbox up`"
            ) from None
        return control
