"""The start of a pod that claims one CPU, from the ORM and from kubernetes-sigs/dra-driver-cpu.

Each sets every container's cpuset, so they take turns on one node. Without the peer's binary there
are no rows.
"""

import itertools
import json
import os
from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from benchmarks.harness import Options, Result
from benchmarks.pod_start import PRINT_CPUS, timed_start
from testkit import aligned
from testkit.sandbox import Node, running_sandbox
from testkit.waiting import wait_for

RESERVED = str(min(os.sched_getaffinity(0)))
OURS, PEER = "orm", "peer"
DRIVERS = {OURS: aligned.CPUS, PEER: "dra.cpu"}
CAPACITIES = {OURS: "cpu", PEER: "dra.cpu/cpu"}
REGISTERED = {OURS: "registered with kubelet", PEER: "driver started"}
"""What each logs once kubelet knows of it."""
ROUNDS = (PEER, OURS, OURS, PEER) * 3
"""In this order, drift favours neither."""
STARTS_IN_A_ROUND = 5


def measure(options: Options) -> Iterator[Result]:
    if not options.dra_driver_cpu:
        return
    inventory = aligned.inventory({"mode": "claims", "reservedCpus": RESERVED})
    starts, numbers = defaultdict(list), itertools.count()
    with running_sandbox(inventory=inventory, services=[OURS]) as node:
        _describe_claims(node)
        node.stop(OURS)
        inside = node.environment["KUBECONFIG"]
        flags = [f"--kubeconfig={inside}", f"--hostname-override={node.name}"]
        flags += [f"--reserved-cpus={RESERVED}", "--bind-address=127.0.0.1:18080"]
        node.spawn(PEER, [options.dra_driver_cpu.absolute(), *flags])
        wait_for(lambda: REGISTERED[PEER] in node.logs(PEER))
        node.stop(PEER)
        for daemon in ROUNDS[:2] if options.quick else ROUNDS:
            _start(node, daemon)
            for _ in range(1 + STARTS_IN_A_ROUND):
                name = f"pod-{next(numbers)}"
                manifest = aligned.claiming(name, daemon, 1, command=PRINT_CPUS)
                milliseconds, cpus = timed_start(node, manifest)
                assert cpus.isdigit(), f"{daemon} did not pin the pod, which has CPUs {cpus}"
                starts[daemon].append(milliseconds)
                node.delete_pods(name)
                wait_for(lambda: not node.get("resourceclaims")["items"])
            # The round's first pod may also have waited for the driver's slices.
            del starts[daemon][-1 - STARTS_IN_A_ROUND]
            node.stop(daemon)
    yield Result(
        name="claimed CPUs: start p50 of a pod that claims one",
        measured=median(starts[OURS]),
        unit="ms",
        baseline=median(starts[PEER]),
        baseline_name="dra-driver-cpu",
        at_most=1,
    )


def _start(node: Node, daemon: str) -> None:
    """A pod that came before its driver would wait over a minute for kubelet's next try."""
    before = node.logs(daemon).count(REGISTERED[daemon])
    node.start(daemon)
    wait_for(lambda: node.logs(daemon).count(REGISTERED[daemon]) > before)


def _describe_claims(node: Node) -> None:
    """The peer's DeviceClass, and for each daemon a template of its name."""
    head = {"apiVersion": "resource.k8s.io/v1"}
    selector = {"cel": {"expression": f'device.driver == "{DRIVERS[PEER]}"'}}
    own_class = {"kind": "DeviceClass", "metadata": {"name": DRIVERS[PEER]}}
    node.apply(json.dumps(head | own_class | {"spec": {"selectors": [selector]}}))
    for daemon, driver in DRIVERS.items():
        one = {"deviceClassName": driver, "capacity": {"requests": {CAPACITIES[daemon]: "1"}}}
        claim = {"spec": {"devices": {"requests": [{"name": "cpus", "exactly": one}]}}}
        template = {"kind": "ResourceClaimTemplate", "metadata": {"name": daemon}, "spec": claim}
        node.apply(json.dumps(head | template))
