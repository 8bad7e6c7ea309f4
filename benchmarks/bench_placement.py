"""The cost of a whole decision, reasons included: against exhaustion, and as machines grow."""

import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from bayplan.hardware.topology import Machine
from bayplan.placement import (
    ContainerRequest,
    Decision,
    DeviceLocality,
    Holdings,
    MemoryShare,
    PodRequest,
    Policy,
    Settings,
    plan_pod,
)
from benchmarks.harness import Options, Result
from testkit import exhaustive
from testkit.machines import GI, uniform_machine

CORES, THREADS, MEMORY_GI = 8, 2, 64
POLICIES = (Policy.BEST_EFFORT, Policy.SINGLE_NUMA_NODE)


@dataclass(frozen=True)
class Case:
    machine: Machine
    holdings: Holdings
    container: ContainerRequest
    policy: Policy

    def plan(self) -> Decision:
        settings = Settings(topology_policy=self.policy, reserved_cpus=frozenset())
        return plan_pod(
            self.machine, self.holdings, PodRequest(containers=(self.container,)), settings
        )

    def merge_exhaustively(self) -> tuple[int | None, bool]:
        """Only lists and merges the hints: it picks no CPUs, and gives no reasons."""
        nodes = [node.id for node in self.machine.numa_nodes]
        capacity = {
            "cpu": dict.fromkeys(nodes, CORES * THREADS),
            "memory": dict.fromkeys(nodes, MEMORY_GI * GI),
        }
        free = {
            "cpu": {n: len(self.machine.node_cpus[n] - self.holdings.cpus) for n in nodes},
            "memory": {s.numa_node: MEMORY_GI * GI - s.bytes for s in self.holdings.memory},
        }
        lists = [
            exhaustive.list_hints(nodes, needs, free, capacity)
            for needs in ({"cpu": self.container.cpus}, self.container.memory)
        ]
        device = [(exhaustive.mask_of(self.container.devices[0].numa_nodes), True)]
        return exhaustive.merge(self.policy, nodes, lists, [device], as_kubelet=True)


def fragmented(nodes: int, seed: int, *, device: bool, policy: Policy) -> Case:
    """Each node has 3 to 10 of its 16 CPUs free, scattered, and some of its memory.

    The request may fit on one node, or need several: up to half of all that is free.
    """
    draw = random.Random(seed)
    machine = uniform_machine(nodes, CORES, THREADS, memory=MEMORY_GI * GI)
    free = {
        cpu
        for cpus in machine.node_cpus.values()
        for cpu in draw.sample(sorted(cpus), draw.randint(3, 10))
    }
    held = tuple(MemoryShare("memory", node, draw.randint(8, 56) * GI) for node in range(nodes))
    cpus = min((2, 4, 8, 12, 24, 48)[seed % 6], len(free) // 2)
    container = ContainerRequest(
        name="main",
        cpus=cpus,
        memory={"memory": cpus * 2 * GI},
        devices=(DeviceLocality("example.com/gpu", (draw.randrange(nodes),)),) * device,
    )
    return Case(machine, Holdings(machine.cpu_ids - free, held), container, policy)


def mean_micros(rounds: int, *sides: Sequence[Callable[[], object]]) -> list[float]:
    """For each side, the mean over its cases of the median time. The sides take turns."""
    means: list[list[float]] = [[] for _ in sides]
    for calls in zip(*sides, strict=True):
        for results, call in zip(means, calls, strict=True):
            results.append(statistics.median(_seconds(call) for _ in range(rounds)))
    return [statistics.mean(results) * 1e6 for results in means]


def _seconds(call: Callable[[], object]) -> float:
    began = time.thread_time()
    call()
    return time.thread_time() - began


def measure(options: Options) -> Iterator[Result]:
    seeds, rounds = (range(2), 1) if options.quick else (range(24), 5)
    cases = [fragmented(8, seed, device=True, policy=Policy.BEST_EFFORT) for seed in seeds]
    ours, theirs = mean_micros(
        rounds, [case.plan for case in cases], [case.merge_exhaustively for case in cases]
    )
    yield Result(
        name="Decisions a second on 8 NUMA nodes (CPUs, memory, one device)",
        measured=1e6 / ours,
        unit="/s",
        baseline=1e6 / theirs,
        baseline_name="exhaustive merging",
        at_least=50,
    )
    for policy in POLICIES:
        make = partial(fragmented, policy=policy)
        large, small = mean_micros(
            rounds,
            *([make(n, s, device=d).plan for s in seeds for d in (True, False)] for n in (64, 2)),
        )
        yield Result(
            name=f"A decision on 64 fragmented NUMA nodes, {policy}",
            measured=large,
            unit="µs",
            baseline=small,
            baseline_name="2 nodes",
            at_most=30,
        )
