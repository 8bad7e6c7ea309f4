"""What the ORM adds to a pod's start, on a real node that runs 100 pods.

A start lasts from the request that creates the pod, already bound, to the runtime's timestamp on
the container's first line of output. Pod status would hide the difference: kubelet refreshes it
once a second. Rounds with and without the ORM alternate in one sandbox.
"""

import itertools
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from statistics import median

from bayplan.common.cpulist import parse_cpulist
from bayplan.sandbox.options import NODE_NAME
from benchmarks.harness import Options, Result, memory_mib
from testkit.sandbox import Node, pod, running_sandbox
from testkit.waiting import wait_for

CPUS = frozenset(os.sched_getaffinity(0))
INVENTORY = f"""
apiVersion: bayplan.dev/v1alpha1
kind: Inventory
placement: {{mode: all, reservedCpus: "{min(CPUS)}"}}
"""
LIMITS = {"shared": None, "exclusive": {"cpu": "1", "memory": "32Mi"}}
SCRIPT = "grep Cpus_allowed_list /proc/self/status; trap exit TERM; sleep 9999 & wait"
ROUNDS = (True, False, False, True) * 5
"""Whether the ORM runs. Rounds are short, and in this order, so that drift favours neither side."""
_START_HANDLERS = re.compile(
    r'handler_seconds_sum\{event="(?:RunPodSandbox|CreateContainer|StartContainer)"\} (\S+)'
)
_numbers = itertools.count()


def measure(options: Options) -> Iterator[Result]:
    running, each_round = (3, 1) if options.quick else (100, 2)
    starts: dict[tuple[str, bool], list[float]] = defaultdict(list)
    waits: dict[tuple[str, bool], list[float]] = defaultdict(list)
    resident = 0.0
    with running_sandbox(inventory=INVENTORY, services=["orm"]) as node:
        names = [_create(node, "shared")["name"] for _ in range(running)]
        for name in names:
            node.wait_running(name, within=300)
        was_on = True
        for on in ROUNDS[:2] if options.quick else ROUNDS:
            if on != was_on:
                node.start_service("orm") if on else node.stop("orm")
                was_on = on
            for _ in range(each_round):
                names = []
                for kind in LIMITS:
                    waited = _runtime_waited(node)  # Also with no ORM, to keep the pace equal.
                    name, seconds, cpus = _start(node, kind)
                    assert (len(cpus) == 1) == (on and kind == "exclusive"), (name, cpus)
                    names.append(name)
                    starts[kind, on].append(seconds * 1000)
                    waits[kind, on].append((_runtime_waited(node) - waited) * 1000)
                node.delete_pods(*names)
            if on:
                resident = max(resident, memory_mib(node.pid("orm")))
                wait_for(lambda: 'bayplan_orm_cpus{use="exclusive"} 0.0' in node.metrics("orm"))

    for kind in LIMITS:
        yield Result(
            name=f"orm: {kind} pod start p50, {running} pods running",
            measured=median(starts[kind, True]),
            unit="ms",
            baseline=median(starts[kind, False]),
            baseline_name="no ORM",
            at_most=1.05 if kind == "exclusive" else 1.10,
        )
        name = f"orm: time in handlers for one {kind} pod, p50"
        yield Result(name=name, measured=median(waits[kind, True]), unit="ms")
    name = f"orm: resident, with Redis and {running} pods"
    yield Result(name=name, measured=resident, unit="MiB", at_most=70)


def _create(node: Node, kind: str) -> dict[str, str]:
    name = f"{kind}-{next(_numbers)}"
    manifest = pod(name, limits=LIMITS[kind], command=SCRIPT, nodeName=NODE_NAME)
    return node.create_pod(manifest)["metadata"]


def _start(node: Node, kind: str) -> tuple[str, float, frozenset[int]]:
    """The pod's name, the seconds that it took, and the CPUs on which it began."""
    logs = node.path("/var/log/pods")
    began = time.time()
    created = _create(node, kind)
    log = logs / f"default_{created['name']}_{created['uid']}/main/0.log"
    stamp, *_, cpus = wait_for(lambda: log.exists() and log.read_text(), within=120).split()
    return created["name"], datetime.fromisoformat(stamp).timestamp() - began, parse_cpulist(cpus)


def _runtime_waited(node: Node) -> float:
    return sum(map(float, _START_HANDLERS.findall(node.metrics("orm"))))
