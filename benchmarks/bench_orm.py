"""What the ORM adds to a pod's start, on a real node that runs 100 pods.

The pods are created already bound. Rounds with and without the ORM alternate in one sandbox.
"""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from statistics import median
from typing import Any

from bayplan.sandbox.options import NODE_NAME
from benchmarks.harness import Options, Result, memory_mib
from benchmarks.pod_start import PRINT_CPUS, timed_start
from testkit.sandbox import Node, pod, running_sandbox
from testkit.waiting import wait_for

CPUS = frozenset(os.sched_getaffinity(0))
INVENTORY = f"""
apiVersion: bayplan.dev/v1alpha1
kind: Inventory
placement: {{mode: all, reservedCpus: "{min(CPUS)}"}}
"""
LIMITS = {"shared": None, "exclusive": {"cpu": "1", "memory": "32Mi"}}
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
        names = [node.create_pod(_pod("shared"))["metadata"]["name"] for _ in range(running)]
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
                    milliseconds, cpus = timed_start(node, manifest := _pod(kind))
                    assert cpus.isdigit() == (on and kind == "exclusive"), (kind, cpus)
                    names.append(manifest["metadata"]["name"])
                    starts[kind, on].append(milliseconds)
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
    name = f"orm: resident, with {running} pods"
    yield Result(name=name, measured=resident, unit="MiB", at_most=70)


def _pod(kind: str) -> dict[str, Any]:
    name = f"{kind}-{next(_numbers)}"
    return pod(name, limits=LIMITS[kind], command=PRINT_CPUS, nodeName=NODE_NAME)


def _runtime_waited(node: Node) -> float:
    return sum(map(float, _START_HANDLERS.findall(node.metrics("orm"))))
