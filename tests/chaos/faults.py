"""Each fault is a context manager: entering does the harm, and leaving ends it."""

import os
import signal
from contextlib import contextmanager, suppress
from functools import partial

from bayplan.sandbox.options import SERVICES
from chaos.stage import DEVICES, STATE, plug

STATEFUL = ("device-plugin", "dra-driver", "orm")
KUBERNETES = ("containerd", "apiserver", "kubelet")


@contextmanager
def killed(name, node, random):
    node.signal(name, signal.SIGKILL)
    yield


@contextmanager
def frozen(name, node, random):
    pid = node.signal(name, signal.SIGSTOP)
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


@contextmanager
def away(name, node, random):
    node.ask("stop", name=name, grace=random.choice([0, 3]))
    try:
        yield
    finally:
        node.start(name)


@contextmanager
def redis_flushed(node, random):
    node.run(["redis-cli", "flushall"])
    yield


@contextmanager
def state_full(node, random):
    filler = node.path(f"{STATE}/filler")
    with suppress(OSError), filler.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(1 << 16))
    try:
        yield
    finally:
        filler.unlink()


@contextmanager
def state_read_only(node, random):
    # The kernel refuses while a file is open for writing.
    remount = f"until mount -o remount,ro {STATE}; do sleep 0.01; done"
    node.run(["timeout", "10", "sh", "-c", remount])
    try:
        yield
    finally:
        node.run(["mount", "-o", "remount,rw", STATE])


@contextmanager
def checkpoint_damaged(node, random):
    """Cut short or overwritten. The services are killed too, so that they read it."""
    pids = [node.signal(name, signal.SIGSTOP) for name in STATEFUL]
    files = sorted(path for path in node.path(STATE).rglob("*.json") if path.stat().st_size)
    with random.choice(files).open("r+b") as file:
        file.seek(random.randrange(40, os.fstat(file.fileno()).st_size - 1))
        file.truncate() if random.random() < 0.5 else file.write(b"\0\xff")
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    yield


@contextmanager
def unplugged(node, random):
    name = random.choice(DEVICES)
    node.path(f"/dev/chaos/{name}").unlink()
    try:
        yield
    finally:
        plug(node, name)


FAULTS = {
    **{f"kill {name}": (partial(killed, name), {name}) for name in SERVICES},
    **{f"freeze {name}": (partial(frozen, name), {name}) for name in SERVICES},
    **{f"restart {name}": (partial(away, name), {name}) for name in KUBERNETES},
    "flush redis": (redis_flushed, {"redis"}),
    "stall redis": (partial(frozen, "redis"), {"redis"}),
    "remove redis": (partial(away, "redis"), {"redis"}),
    "fill the state folder": (state_full, {"state"}),
    "make the state folder read-only": (state_read_only, {"state"}),
    "damage a checkpoint": (checkpoint_damaged, {"state", *STATEFUL}),
    "unplug a device": (unplugged, {"devices"}),
}
"""By name: the fault, and what it touches. Faults that touch the same thing never overlap."""
