"""Each fault is a function that does its harm, lets it last, and ends it.

They run side by side. Their pauses are the schedule itself: how long each fault lasts.
"""

import os
import shutil
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from bayplan.sandbox import nodes
from bayplan.sandbox.errors import SandboxError, run
from bayplan.sandbox.options import SERVICES
from bayplan.sandbox.sandbox import CONTROL_PLANE_DAEMONS
from chaos import links
from chaos.containers import running_containers
from chaos.stage import (
    EVICT_AFTER,
    INVENTORY,
    NODE_SERVICES,
    PODS,
    RIVALS,
    STATE,
    mount_folders,
    new_pod,
)
from chaos.sticks import EACH, STRANGER, TWIN
from testkit.sandbox import RUNTIME_DAEMON

STATEFUL = ("device-plugin", "dra-driver", "orm")
KUBERNETES = (RUNTIME_DAEMON, "apiserver", "kubelet")
BAD_EDITS = (
    INVENTORY.replace("expose:", "exposed:"),
    INVENTORY.replace("  mode: all", "\tmode: all"),
    INVENTORY.replace(
        "  mode: all", "  mode: all\n  cpuOptions: [full-pcpus-only, distribute-cpus-across-cores]"
    ),
    "",
)
STALE_SECONDS = 37
"""Long enough for the informer to drop a node's calls, and for its reports to go stale."""


def _last(random):
    time.sleep(random.uniform(0.3, 3))


def kill(name, stage, node, random):
    node.signal(name, signal.SIGKILL)


def freeze(name, stage, node, random, *, longer=0):
    pid = node.signal(name, signal.SIGSTOP)
    time.sleep(longer)
    _last(random)
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGCONT)


def restart(name, stage, node, random):
    node.ask("stop", name=name, grace=random.choice([0, 3]))
    _last(random)
    node.start(name)


def flush_redis(stage, node, random):
    run(node.control_plane.entering([f"{node.home}/bin/redis-cli", "flushall"]))


def fill_state(stage, node, random):
    filler = node.path(f"{STATE}/filler")
    with suppress(OSError), filler.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(1 << 16))
    _last(random)
    filler.unlink()


def make_state_read_only(stage, node, random):
    # The kernel refuses while a file is open for writing.
    remount = f"until mount -o remount,ro {STATE}; do sleep 0.01; done"
    node.run(["timeout", "20", "sh", "-c", remount])
    _last(random)
    node.run(["mount", "-o", "remount,rw", STATE])


def damage_checkpoint(stage, node, random):
    """Cut short or overwritten. The services are killed too, so that they read it."""
    pids = [node.signal(name, signal.SIGSTOP) for name in STATEFUL]
    state = node.path(STATE)
    victim = random.choice(sorted(p for p in state.rglob("*.json") if p.stat().st_size > 42))
    stage.note(f"{node.name}: damaging {victim.relative_to(state)}")
    with victim.open("r+b") as file:
        file.seek(random.randrange(40, os.fstat(file.fileno()).st_size - 1))
        file.truncate() if random.random() < 0.5 else file.write(b"\0\xff")
    for pid in pids:
        os.kill(pid, signal.SIGKILL)


def edit_badly(stage, node, random):
    """One service is killed too, so that it starts on the bad file, which stays all round."""
    stage.cluster.inventory.write_text(random.choice(BAD_EDITS))
    node.signal(random.choice(STATEFUL), signal.SIGKILL)


def reorder_resources(stage, node, random):
    """Other resources for the same sticks come first for a while, and pods ask for those."""
    cluster = stage.cluster.cluster
    stage.cluster.inventory.write_text(INVENTORY.replace("resources:\n", f"resources:\n{RIVALS}"))
    for kind in ("plugged", "named") * (EACH - 1):
        manifest = new_pod(kind, node.name)
        manifest["metadata"]["labels"] = {"rival": "true"}
        resources = manifest["spec"]["containers"][0]["resources"]
        resources["limits"] = {f"{name}-too": 1 for name in resources["limits"]}
        cluster.call("POST", PODS, manifest).raise_for_status()
    time.sleep(6)
    undo_edit(stage)
    time.sleep(1)
    cluster.call("DELETE", f"{PODS}?labelSelector=rival").raise_for_status()


def undo_edit(stage):
    stage.cluster.inventory.write_text(INVENTORY)


def unplug(stage, node, random):
    """For a moment, or for long enough that its holder is evicted."""
    sticks = stage.sticks[node.name]
    name, _ = _a_held_stick(stage, node, random)
    sticks.unplug(name)
    time.sleep(random.choice([0.3, EVICT_AFTER + 1.5]))
    sticks.plug(name)


def swap(stage, node, random):
    """Two sticks come back in the other order, so each has the other's number."""
    sticks = stage.sticks[node.name]
    first, _ = _a_held_stick(stage, node, random)
    second = random.choice([name for name in sticks.names if name != first])
    pair = [name for _, name in sorted(sticks.now.items()) if name in (first, second)]
    for name in pair:
        sticks.unplug(name)
    time.sleep(random.choice([0, 0.5]))
    for name in reversed(pair):
        sticks.plug(name)


def plug_in_stranger(stage, node, random):
    """The stranger gets the stick's number, and then the holder's container restarts."""
    sticks = stage.sticks[node.name]
    name, holder = _a_held_stick(stage, node, random)
    sticks.replace(name, by=STRANGER)
    time.sleep(random.choice([0, 1]))
    if holder:
        _crash(stage, node, holder)
    time.sleep(3.5)  # Kubelet takes up to 3 s to restart it.
    sticks.plug(name)
    sticks.unplug(STRANGER)


def plug_in_twin(stage, node, random):
    """The twin takes the stick's link, and then the holder's container restarts."""
    sticks = stage.sticks[node.name]
    name, holder = _a_held_stick(stage, node, random)
    sticks.plug(name + TWIN)
    time.sleep(random.choice([0, 1]))
    if holder:
        _crash(stage, node, holder)
    time.sleep(3.5)
    sticks.unplug(name + TWIN)


def _a_held_stick(stage, node, random):
    """With the container that reaches it; or else any stick."""
    sticks = stage.sticks[node.name]
    holders = {minor: each for each in running_containers(node) for minor in each.minors}
    minor = random.choice(sorted(holders.keys() & sticks.now.keys() or sticks.now))
    return sticks.now[minor], holders.get(minor)


def crash_container(stage, node, random):
    """One that holds hardware, if any does."""
    running = sorted(running_containers(node), key=lambda each: each.pod)
    if choices := [each for each in running if each.minors or each.exclusive] or running:
        _crash(stage, node, random.choice(choices))


def _crash(stage, node, container):
    stage.note(f"{node.name}: killing the container of {container.pod}")
    with suppress(SandboxError, OSError):  # It has ended meanwhile.
        node.run(["sh", "-c", f"kill -KILL {container.process.name}"])


def cut_power(seconds, stage, node, random):
    # The state's file system is in memory, so it is held open here and copied back.
    state = os.open(node.path(STATE), os.O_RDONLY)
    node.kill()
    time.sleep(seconds)
    nodes.power_on(node)
    mount_folders(node)
    links.make(node)
    shutil.copytree(f"/proc/self/fd/{state}", node.path(STATE), dirs_exist_ok=True)
    os.close(state)
    nodes.resume(node, wait=False)


def cut_off(seconds, stage, node, random):
    node.cut_off()
    time.sleep(seconds)
    node.let_back()


def reload_systemd(stage, node, random):
    node.run(["systemctl", "daemon-reload"])


@dataclass(frozen=True)
class Fault:
    strike: Callable
    touches: set
    """Faults that touch the same thing on the same node never overlap."""
    cards: int = 6
    """How often it comes up in a deck. Those that hold up a round for long come up least."""
    undo: Callable | None = None
    """Called only after the views have agreed, because they must agree in spite of the fault."""

    def claims(self, node):
        """What it takes for itself, if it strikes that node."""
        return {each if each in _CLUSTER_WIDE else (node, each) for each in self.touches}


# With the inventory file bad and its last good copy damaged, a service rightly exits.
_CLUSTER_WIDE = {*CONTROL_PLANE_DAEMONS, "inventory"}
_WHOLE_NODE = {*NODE_SERVICES, RUNTIME_DAEMON, "kubelet", "state", "link", "systemd", "containers"}
_WHOLE_NODE |= {"power"}
FAULTS = {
    **{f"kill {name}": Fault(partial(kill, name), {name}) for name in SERVICES},
    **{f"freeze {name}": Fault(partial(freeze, name), {name}) for name in SERVICES},
    f"restart {RUNTIME_DAEMON}": Fault(partial(restart, RUNTIME_DAEMON), {RUNTIME_DAEMON}, 4),
    "restart kubelet": Fault(partial(restart, "kubelet"), {"kubelet"}, 4),
    "freeze kubelet": Fault(partial(freeze, "kubelet", longer=5), {"kubelet"}, 4),
    "restart apiserver": Fault(partial(restart, "apiserver"), {"apiserver"}, 1),
    "flush redis": Fault(flush_redis, {"redis"}, 3),
    "stall redis": Fault(partial(freeze, "redis"), {"redis"}, 3),
    "restart redis": Fault(partial(restart, "redis"), {"redis"}, 3),
    "fill the state folder": Fault(fill_state, {"state"}),
    "make the state folder read-only": Fault(make_state_read_only, {"state"}),
    "damage a checkpoint": Fault(damage_checkpoint, {"state", "inventory", *STATEFUL}, 3),
    "make a bad edit": Fault(edit_badly, {"inventory", *STATEFUL}, 3, undo_edit),
    "reorder the resources": Fault(reorder_resources, {"inventory", "apiserver"}, 3),
    "unplug a stick": Fault(unplug, {"sticks"}),
    "swap two sticks' numbers": Fault(swap, {"sticks"}, 8),
    "plug in a stranger": Fault(plug_in_stranger, {"sticks"}),
    # After a reboot, nothing tells twins apart.
    "plug in a twin": Fault(plug_in_twin, {"sticks", "containers"}),
    "crash a container": Fault(crash_container, {"containers"}, 12),
    "reload systemd": Fault(reload_systemd, {"systemd"}, 8),
    "reboot a node": Fault(partial(cut_power, 0), _WHOLE_NODE, 1),
    "kill a node": Fault(partial(cut_power, 4), _WHOLE_NODE, 1),
    "cut a node off": Fault(partial(cut_off, 4), {"link"}, 3),
    "cut a node off for long": Fault(partial(cut_off, STALE_SECONDS), {"link"}, 1),
}


def possible_nodes(name, node_names):
    """The first node shares the control plane's network, so it cannot be cut off."""
    return node_names[1:] if FAULTS[name].touches == {"link"} else node_names
