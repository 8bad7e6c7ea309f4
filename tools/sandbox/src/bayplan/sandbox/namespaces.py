"""A handle, from the host, on the control plane or on one node."""

import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from bayplan.common.files import write_atomically
from bayplan.sandbox import cgroups
from bayplan.sandbox.errors import SandboxError
from bayplan.sandbox.init import CONTROL_SOCKET
from bayplan.sandbox.isolation import Layout
from bayplan.sandbox.options import PATIENCE

CONTROL_PLANE = "control-plane"
NO_SANDBOX = "no sandbox is running; start one with `bayplan sandbox up`"


class Namespaces:
    """One of each kind, with cgroups of their own, and an `init` that runs daemons in them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._cgroup_record = folder / "cgroups.json"

    @cached_property
    def layout(self) -> Layout:
        try:
            return Layout.load(self.folder)
        except FileNotFoundError:
            raise SandboxError(NO_SANDBOX) from None

    def launch(self, environment: Mapping[str, str], *, network_of: int = 0) -> None:
        """Returns when init answers. The network is new, or that of the process `network_of`."""
        name = f"bayplan-sandbox-{xxhash.xxh32_hexdigest(bytes(self.folder))}"
        cgroups.create(name, self._cgroup_record)
        command = [
            *cgroups.joining(self._cgroup_record, first=True),
            # On v2 the root must be empty again, and init cannot see the process that forks it.
            *("unshare", "--cgroup", *cgroups.joining(self._cgroup_record)),
            *(("nsenter", f"--target={network_of}") if network_of else ("unshare",)),
            *("--net", "unshare", "--pid", "--mount", "--uts", "--ipc"),
            *("--propagation=private", "--fork", "--kill-child"),
            *(sys.executable, "-m", "bayplan.sandbox.init", str(self.folder)),
        ]
        with self.layout.init_log.open("a") as log:
            process = subprocess.Popen(
                command,
                env=environment,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        deadline = time.monotonic() + 60 * PATIENCE
        while not self.running:
            if process.poll() is not None or time.monotonic() > deadline:
                raise SandboxError(f"cannot start {self.layout.name}.{self._last_words()}")
            time.sleep(0.05)

    def end(self) -> None:
        """Kill every process at once, as a power cut would, and remove the cgroups."""
        with suppress(SandboxError, OSError):
            init = process_status(Path(f"/proc/{self.init_pid}/status"))
            first = init["Pid"] if init["NSpid"].split()[-1] == "1" else init["PPid"]
            os.kill(int(first), signal.SIGKILL)
        cgroups.remove(self._cgroup_record)
        shutil.rmtree(self.folder / "ports", ignore_errors=True)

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

    def entering(self, command: Sequence[str]) -> list[str]:
        namespaces = ["--mount", "--uts", "--ipc", "--net", "--pid", "--cgroup"]
        enter = ["nsenter", f"--target={self.init_pid}", *namespaces]
        return [*cgroups.joining(self._cgroup_record), *enter, *command]

    def path(self, inside: str | Path) -> Path:
        return Path(f"/proc/{self.init_pid}/root", str(inside).lstrip("/"))

    def forward(self, port: int, host: str) -> int:
        record = self.folder / "ports" / f"{host}:{port}"
        if not record.exists():
            with socket.create_server(("127.0.0.1", 0)) as listener:
                self.ask("relay", passing=[listener.fileno()], target=[host, port])
                write_atomically(record, b"%d" % listener.getsockname()[1], durable=False)
        return int(record.read_text())

    def ask(self, action: str, *, passing: Sequence[int] = (), **arguments: object) -> Any:
        """One request to init."""
        request, answer = json.dumps({"action": action, **arguments}).encode(), b""
        with self._connect() as control, suppress(ConnectionError):
            socket.send_fds(control, [request], passing)
            answer = control.recv(1 << 17)
        if not answer:
            raise SandboxError(f"{self.layout.name} has ended.{self._last_words()}")
        if "error" in (reply := json.loads(answer)):
            raise SandboxError(reply["error"])
        return reply["result"]

    def _connect(self) -> socket.socket:
        control = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            folder = os.open(self.folder, os.O_PATH)
            try:
                control.connect(f"/proc/self/fd/{folder}/{CONTROL_SOCKET}")
            finally:
                os.close(folder)
        except OSError:
            control.close()
            name = self.layout.name
            advice = "up` starts afresh" if name == CONTROL_PLANE else f"reboot {name}` starts it"
            raise SandboxError(
                f"{name} is not running; `bayplan sandbox {advice}.{self._last_words()}"
            ) from None
        return control

    def _last_words(self) -> str:
        log = self.layout.init_log
        said = log.read_text(errors="replace").strip()[-2000:] if log.exists() else ""
        return f" Its first process said:\n{said}" if said else ""


def process_status(file: Path) -> dict[str, str]:
    lines = file.read_text(errors="replace").splitlines()
    return dict(line.split(":", 1) for line in lines)
