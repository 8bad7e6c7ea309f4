"""How many pods run beside their device, on two nodes that pretend to have two sockets.

Each scenario gets the same seeded pods, which ask for 2 to 6 CPUs and a VF. The nodes are filled,
and then in each round some pods end and as many come. Pods are counted once each round has
settled, and the counts are summed. In mode `all` the device plugin gives the VFs, with the ORM's
preference. Alignment is judged from the runtime's cpuset and the VF in the container's variables.

It needs the capture intel-2s-sriov-vfs, from $BAYPLAN_TEST_DATA, and gives no rows without it.
"""

import itertools
import os
import random
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.harness import Options, Result
from benchmarks.pod_start import first_line, timed_start
from testkit import aligned
from testkit.processes import short_folder
from testkit.sandbox import Node, pod, running_sandbox
from testkit.waiting import wait_for

POLICIES = ("none", "best-effort", "restricted", "single-numa-node", "numeric")
SIZES = (2, 4, 4, 6)
SEED = 1
QUIET_SECONDS = 1.5
"""For the scheduler to look again at unbound pods."""
SCRIPT = "echo $PCIDEVICE_EXAMPLE_COM_VF; trap exit TERM; sleep 9999 & wait"
OUTCOMES = ("running aligned", "running misaligned", "bound but refused", "unbound")
_numbers = itertools.count()


def measure(options: Options) -> Iterator[Result]:
    data = Path(os.environ.get("BAYPLAN_TEST_DATA") or Path(__file__).parents[2] / "shared")
    if not data.is_dir():
        print(f"alignment: no test data at {data}; set BAYPLAN_TEST_DATA", file=sys.stderr)
        return
    pods, rounds, starts = (3, 1, 1) if options.quick else (11, 3, 8)
    with (
        short_folder() as folder,
        running_sandbox(
            inventory=aligned.inventory({"mode": "all"}, expose="device-plugin"),
            services=["device-plugin", "dra-driver", "orm"],
            nodes=2,
            machine=aligned.unpack_machine(data, folder),
        ) as cluster,
    ):
        for policy in POLICIES[-2:-1] if options.quick else POLICIES:
            placement = {"mode": "all", "topologyPolicy": policy}
            cluster.inventory.write_text(aligned.inventory(placement, expose="device-plugin"))
            for node in cluster.nodes:
                wait_for(lambda: aligned.orm_report(node).placements.topology_policy == policy)  # noqa: B023
            for outcome, count in _churn(cluster, pods, rounds, claims=False).items():
                name = f"alignment: all, {policy}: {outcome}"
                yield Result(name=name, measured=count, unit="pods")

        cluster.inventory.write_text(aligned.inventory({"mode": "claims"}))
        aligned.until_offered(cluster, {"sandbox": [10, 12], "sandbox-2": [10, 12]}, devices=8)
        for cpus in (0, *set(SIZES)):
            cluster.apply(aligned.template(f"cpus-{cpus}", cpus=cpus))
        for outcome, count in _churn(cluster, pods, rounds, claims=True).items():
            most = 0 if outcome in OUTCOMES[1:3] else None
            name = f"alignment: claims: {outcome}"
            yield Result(name=name, measured=count, unit="pods", at_most=most)

        times = defaultdict(list)
        for cpus in (4, 0, 0, 4) * starts:  # In this order, drift favours neither.
            times[cpus].append(_start(cluster, cpus))
        yield Result(
            name="alignment: start p50 of a pod that claims CPUs and a VF",
            measured=median(times[4]),
            unit="ms",
            baseline=median(times[0]),
            baseline_name="a VF alone",
            at_most=1.10,
        )


def _churn(cluster: Node, count: int, rounds: int, *, claims: bool) -> dict[str, int]:
    chance, totals = random.Random(SEED), Counter[str]()
    names: list[str] = []
    for _ in range(rounds):
        leavers = chance.sample(names, len(names) // 3)
        cluster.delete_pods(*leavers)
        names = [name for name in names if name not in leavers]
        while len(names) < count:
            name, cpus = f"pod-{next(_numbers)}", chance.choice(SIZES)
            limits = {"cpu": str(cpus), "memory": "64Mi", aligned.VF: "1"}
            cluster.create_pod(
                aligned.claiming(name, f"cpus-{cpus}", cpus, command=SCRIPT)
                if claims
                else pod(name, limits=limits, command=SCRIPT)
            )
            names.append(name)
        totals.update(_settled(cluster, names))
    cluster.delete_pods(*names)
    return {outcome: totals[outcome] for outcome in OUTCOMES}


def _settled(cluster: Node, names: list[str]) -> list[str]:
    """Each pod's outcome, once the round is over and every refused pod has had another try."""
    last: tuple[list[str], float] = [], 0.0

    def quiet() -> bool:
        nonlocal last
        listed = cluster.cluster.read("/api/v1/namespaces/default/pods")["items"]
        stages = {each["metadata"]["name"]: _stage(each) for each in listed}
        if (in_order := [stages[name] for name in names]) != last[0]:
            last = in_order, time.monotonic()
        assert all(in_order), stages
        return time.monotonic() - last[1] > QUIET_SECONDS

    wait_for(quiet, within=180)
    stages = dict(zip(names, last[0], strict=True))
    for name in (name for name in names if stages[name] == "bound but refused"):
        stages[name] = _retried(cluster, name)
    return [_judged(cluster, n) if stage == "running" else stage for n, stage in stages.items()]


def _retried(cluster: Node, name: str) -> str:
    """Kubelet would try a refused pod again within 15 s. A change to the pod makes it try now."""
    node = cluster.on(cluster.read_pod(name)["spec"]["nodeName"])

    def refusals() -> int:
        lines = node.logs("orm").splitlines()
        return sum("a pod was refused" in line and f'"default/{name}"' in line for line in lines)

    before = refusals()
    cluster.kubectl("annotate", "--overwrite", "pod", name, f"retry={next(_numbers)}")
    wait_for(lambda: refusals() > before or _stage(cluster.read_pod(name)) == "running", within=90)
    return _stage(cluster.read_pod(name))


def _stage(found: dict[str, Any]) -> str:
    """Empty while the pod is on its way to one."""
    status = found["status"]
    if "nodeName" not in found["spec"]:
        return "unbound" if status.get("conditions") else ""
    state = status.get("containerStatuses", [{}])[0].get("state", {})
    if state.get("waiting", {}).get("reason") == "CreateContainerError":
        return "bound but refused"
    return "running" if "running" in state else ""


def _judged(cluster: Node, name: str) -> str:
    found = cluster.read_pod(name)
    node = cluster.on(found["spec"]["nodeName"])
    cpus, _ = aligned.given_cpuset(node, found)
    near = aligned.numa_nodes_of(node, first_line(node, found["metadata"])[-1])
    # The capture's even CPUs are on NUMA node 0.
    return "running aligned" if {cpu % 2 for cpu in cpus} == near else "running misaligned"


def _start(cluster: Node, cpus: int) -> float:
    name, first = f"pod-{next(_numbers)}", {"kubernetes.io/hostname": cluster.name}
    manifest = aligned.claiming(name, f"cpus-{cpus}", 4, command=SCRIPT, nodeSelector=first)
    milliseconds, _ = timed_start(cluster, manifest)
    cluster.delete_pods(name)
    return milliseconds
