"""Real servers on loopback, for tests that need no node."""

import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from bayplan.sandbox import toolchain
from testkit.waiting import wait_for


def service_command(service):
    """The installed command. Under Pants nothing is installed, so there it is the module."""
    installed = Path(sys.executable).with_name(f"bayplan-{service}")
    module = f"bayplan.{service.replace('-', '_')}"
    return [installed] if installed.exists() else [sys.executable, "-m", module]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def short_folder():
    """pytest's own temporary paths are too long for unix sockets."""
    with tempfile.TemporaryDirectory(prefix="bp-", dir="/tmp") as folder:
        yield Path(folder)


@contextmanager
def running(command, *, log, **options):
    """A process that is killed on leaving the block."""
    with log.open("ab") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def redis_server(*arguments, port=None):
    """Gives the process, with `port` and `url` added."""
    port = port or free_port()
    with short_folder() as folder:
        # Sentinel and Cluster need a file that they can rewrite.
        (folder / "redis.conf").write_text(f'bind 127.0.0.1\nport {port}\ndir {folder}\nsave ""\n')
        command = [toolchain.program("redis-server"), folder / "redis.conf", *map(str, arguments)]
        with running(command, log=folder / "log") as process:
            wait_for(lambda: accepts(port) or process.poll() is not None)
            assert process.poll() is None, (folder / "log").read_text()
            process.port, process.url = port, f"redis://127.0.0.1:{port}"
            yield process
