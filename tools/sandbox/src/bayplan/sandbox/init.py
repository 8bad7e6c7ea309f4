"""The first process of the control plane or of a node. It runs daemons on request.

On a systemd node it makes way for systemd, which starts it again as a unit.
A request is one JSON object on the control socket, and so is its answer.
"""

import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from bayplan.common.files import write_atomically
from bayplan.sandbox import systemd
from bayplan.sandbox.isolation import Layout, can_overlay, isolate
from bayplan.sandbox.relay import relay

CONTROL_SOCKET = "control.sock"
MAX_REQUEST_BYTES = 1 << 17
RESTART_PAUSE = 0.5


@dataclass
class Daemon:
    """A command that is kept running."""

    command: list[str]
    environment: dict[str, str]
    wanted: bool = False
    pid: int = 0
    crashes: int = 0


class Daemons:
    """A daemon that ends unasked is started again, as systemd or kubelet would."""

    def __init__(self, logs: Path, record: Path) -> None:
        """`record` keeps the daemons across a reboot, after which none runs until `start`."""
        self._logs, self._record = logs, record
        earlier = json.loads(record.read_text()) if record.exists() else {}
        self._daemons = {
            name: Daemon(each["command"], each["environment"], each["wanted"])
            for name, each in earlier.items()
        }
        self._changed = threading.Condition()

    def define(self, name: str, command: list[str], environment: dict[str, str]) -> None:
        with self._changed:
            if name in self._daemons:
                self.stop(name)
            self._daemons[name] = Daemon(command, environment)
            self.start(name)

    def start(self, name: str) -> None:
        with self._changed:
            self._named(name).wanted = True
            self._save()
            self._launch(name)

    def stop(self, name: str, grace: float = 15) -> None:
        with self._changed:
            daemon = self._named(name)
            daemon.wanted = False
            self._save()
            for number, patience in ((signal.SIGTERM, grace), (signal.SIGKILL, None)):
                if daemon.pid:
                    with suppress(ProcessLookupError):
                        os.kill(daemon.pid, number)
                        os.kill(daemon.pid, signal.SIGCONT)
                    self._changed.wait_for(lambda: not daemon.pid, patience)

    def status(self) -> dict[str, dict[str, int]]:
        with self._changed:
            return {
                name: {"pid": daemon.pid, "crashes": daemon.crashes, "wanted": daemon.wanted}
                for name, daemon in self._daemons.items()
            }

    def reap_forever(self) -> None:
        while True:
            try:
                pid, _ = os.wait()
            except ChildProcessError:
                time.sleep(0.05)
                continue
            with self._changed:
                for name, daemon in self._daemons.items():
                    if daemon.pid == pid:
                        daemon.pid = 0
                        daemon.crashes += daemon.wanted
                        threading.Timer(RESTART_PAUSE, self._launch, [name]).start()
                self._changed.notify_all()

    def _save(self) -> None:
        daemons = {name: asdict(daemon) for name, daemon in self._daemons.items()}
        write_atomically(self._record, json.dumps(daemons).encode(), durable=False)

    def _named(self, name: str) -> Daemon:
        if name not in self._daemons:
            raise LookupError(f"nothing is called {name!r}; there are {', '.join(self._daemons)}")
        return self._daemons[name]

    def _launch(self, name: str) -> None:
        with self._changed:
            daemon = self._daemons[name]
            if daemon.pid or not daemon.wanted:
                return
            append = os.O_WRONLY | os.O_CREAT | os.O_APPEND
            daemon.pid = os.posix_spawnp(
                daemon.command[0],
                daemon.command,
                os.environ | daemon.environment,
                file_actions=[
                    (os.POSIX_SPAWN_OPEN, 1, str(self._logs / f"{name}.log"), append, 0o600),
                    (os.POSIX_SPAWN_DUP2, 1, 2),
                ],
                # Not setsid, which a Python that was built for an old libc, as conda's is, lacks.
                setpgroup=0,
                setsigdef=[signal.SIGPIPE, signal.SIGINT, signal.SIGQUIT],
            )


def _answer(connection: socket.socket, daemons: Daemons) -> None:
    with connection:
        content, passed, _, _ = socket.recv_fds(connection, MAX_REQUEST_BYTES, 1)
        for descriptor in passed:
            os.set_inheritable(descriptor, False)
        if not content:
            return
        request = json.loads(content)
        action = request.pop("action")
        reply: dict[str, Any]
        try:
            if action == "relay":
                _in_background(relay, socket.socket(fileno=passed[0]), tuple(request["target"]))
                reply = {"result": None}
            elif action == "can_overlay":
                reply = {"result": can_overlay()}
            else:
                reply = {"result": getattr(daemons, action)(**request)}
        except (LookupError, OSError) as error:
            reply = {"error": str(error)}
        except Exception:
            reply = {"error": f"the sandbox's first process failed:\n{traceback.format_exc()}"}
        connection.sendall(json.dumps(reply).encode())


def _in_background(work: Any, *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


def serve(layout: Layout) -> None:
    daemons = Daemons(layout.logs, layout.folder / "daemons.json")
    os.chdir(layout.folder)  # A relative path fits a socket's length limit wherever that is.
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as control:
        Path(CONTROL_SOCKET).unlink(missing_ok=True)
        control.bind(CONTROL_SOCKET)
        control.listen()
        _in_background(daemons.reap_forever)
        while True:
            _in_background(_answer, control.accept()[0], daemons)


def main(folder: Path, *, as_unit: bool) -> None:
    layout = Layout.load(folder)
    if not as_unit:
        if os.getpid() != 1:
            sys.exit("this runs only as the first process of a sandbox; use `bayplan sandbox up`")
        isolate(layout)
        if layout.systemd:
            systemd.become(layout, [sys.executable, "-m", __spec__.name, str(folder), "--as-unit"])
    serve(layout)


if __name__ == "__main__":
    main(Path(sys.argv[1]), as_unit="--as-unit" in sys.argv[2:])
