"""The informer on a real API server and Redis, with simulated nodes. See its reference page."""

import asyncio
import ctypes
import itertools
import multiprocessing
import os
import random
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

import msgspec
from pyroute2 import IPRoute

from bayplan.api.informer.v1.informer_pb2 import EVENT_TYPE_SYNCED
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.kube.client import KubeClient
from bayplan.common.kube.credentials import load_credentials
from bayplan.common.kube.objects import KubeObject
from bayplan.common.kube.resources import PODS
from bayplan.informer.objects import NODE_METRICS
from bayplan.informer.server.intake import SPREAD_SECONDS
from bayplan.informer.server.settings import Settings
from bayplan.informer.usage.status import MIN_REPORT_SECONDS
from benchmarks.fleet import KUBELET_ADDRESS, PODS_PER_NODE, REPORTS_PER_NODE, node_name, pod_name
from benchmarks.harness import Result, cpu_seconds, memory_mib, percentile
from testkit.api_server import running_api_server
from testkit.informer import Informers, install_crds
from testkit.processes import redis_server
from testkit.sandbox import one_at_a_time

MEAN_POLL_MS = 5000.0
"""A change waits half the interval, on average, for a poll every 10 s."""
SECONDS_BETWEEN_CHANGES_OF_A_NODE = 100
PROBE_PAUSE_SECONDS = 0.02
PATIENCE_SECONDS = 600
CLONE_NEWNET, LOOPBACK = 0x40000000, 1
STREAMS = "bayplan_informer_report_streams"
POLLS = "bayplan_informer_kubelet_polls_total"


class Scale(NamedTuple):
    few: int
    many: int
    probes: int
    window: float
    """Long enough for every node to write its NodeMetric once."""
    spreading: float
    """For the nodes' calls to spread over new replicas."""


FULL, QUICK = Scale(100, 1000, 300, MIN_REPORT_SECONDS, SPREAD_SECONDS[1]), Scale(6, 24, 10, 1, 0)


class Cost(NamedTuple):
    millicores: float
    mib: float
    polls: float
    """Of kubelets' pods, a second. An overloaded replica polls less, and so seems cheaper."""


class Bench:
    def __init__(self, scale, informers, kube, redis_url):
        self.scale, self.informers, self.kube, self.redis_url = scale, informers, kube, redis_url
        self.nodes = 0
        self._random = random.Random(0)
        self._stamps = itertools.count()

    @asynccontextmanager
    async def replica(self, name):
        flags = f"--replica-name={name}", f"--redis-url={self.redis_url}"
        flags += ("--kubelet-service-account=",)  # As shipped: through the API server.
        async with self.informers.as_process(*flags, within=PATIENCE_SECONDS) as replica:
            yield replica

    async def settle(self, replicas):
        """Until each node has one owner, which has synced it and written its first NodeMetric.

        By then every report is streamed to some replica.
        """

        async def is_settled(replica):
            kept = await replica.metric("bayplan_informer_nodes")
            written = await replica.metric("bayplan_informer_writes_total", NODE_METRICS.plural)
            members = await replica.metric("bayplan_informer_replicas")
            streams = sum([await each.metric(STREAMS) for each in replicas])
            streamed = streams >= self.nodes * REPORTS_PER_NODE
            return members == len(replicas) and written >= kept > 0 and streamed

        async with asyncio.timeout(PATIENCE_SECONDS):
            while not all([await is_settled(each) for each in replicas]):  # noqa: ASYNC110
                await asyncio.sleep(0.5)

    async def change_a_pod(self, stamp):
        node = node_name(self._random.randrange(self.nodes))
        name = pod_name(node, self._random.randrange(PODS_PER_NODE))
        labels = {"metadata": {"labels": {"stamp": stamp}}}
        return await self.kube.patch(PODS, name, labels, namespace="default")

    async def costs(self, replicas):
        """Each node's pods change equally often, whatever the size of the cluster."""
        pids = [each.process.pid for each in replicas]
        polled = [await each.metric(POLLS, 'path="pods"') for each in replicas]
        before, began = list(map(cpu_seconds, pids)), time.monotonic()
        for count in itertools.count(1):
            await self.change_a_pod(str(next(self._stamps)))
            due = min(count * SECONDS_BETWEEN_CHANGES_OF_A_NODE / self.nodes, self.scale.window)
            await asyncio.sleep(began + due - time.monotonic())
            if due == self.scale.window:
                break
        elapsed = time.monotonic() - began
        used = [cpu_seconds(pid) - start for pid, start in zip(pids, before, strict=True)]
        return [
            Cost(
                seconds / elapsed * 1000,
                memory_mib(each.process.pid),
                (await each.metric(POLLS, 'path="pods"') - earlier) / elapsed,
            )
            for each, seconds, earlier in zip(replicas, used, polled, strict=True)
        ]

    async def latencies(self, replica):
        """From sending a change to hearing of it, in ms: by the informer, and by a direct watch."""
        version = (await self.change_a_pod("first"))["metadata"]["resourceVersion"]
        loop, waiting = asyncio.get_running_loop(), ({}, {})

        def heard(way, labels):
            if arrival := waiting[way].pop(labels.get("stamp"), None):
                arrival.set_result(time.perf_counter())

        async def subscribe():
            async for event in replica.watch():
                if event.type == EVENT_TYPE_SYNCED:
                    snapshot_done.set()
                for pod in event.node.pods:
                    heard(0, pod.labels)

        async def watch_directly():
            query = {"watch": "true", "resourceVersion": version}
            async with self.kube.stream(
                PODS.path(), query=query, silence=PATIENCE_SECONDS
            ) as lines:
                async for line in lines:
                    heard(1, msgspec.json.decode(line, type=PodEvent).object.metadata.labels)

        snapshot_done, samples = asyncio.Event(), []
        async with Supervisor() as tasks, asyncio.timeout(PATIENCE_SECONDS):
            tasks.start("subscribe", subscribe)
            tasks.start("watch", watch_directly)
            await snapshot_done.wait()
            for _ in range(self.scale.probes):
                stamp = str(next(self._stamps))
                arrivals = [way.setdefault(stamp, loop.create_future()) for way in waiting]
                sent = time.perf_counter()
                await self.change_a_pod(stamp)
                samples.append([(await arrival - sent) * 1000 for arrival in arrivals])
                await asyncio.sleep(PROBE_PAUSE_SECONDS)
        return zip(*samples, strict=True)

    async def takeover(self, survivor, victim):
        """Seconds from a kill until a subscriber has each of the victim's nodes from another."""
        orphans, killed = set(), None
        async with asyncio.timeout(PATIENCE_SECONDS):
            async for event in survivor.watch():
                if event.type == EVENT_TYPE_SYNCED:
                    victim.process.kill()
                    killed = time.monotonic()
                elif event.node.replica == victim.address:
                    orphans.add(event.node.name)
                elif event.node.has_synced:
                    orphans.discard(event.node.name)
                if killed and not orphans:
                    break
        return time.monotonic() - killed


class PodEvent(msgspec.Struct):
    object: KubeObject


def latency_results(setting, ours, direct):
    return [
        Result(
            name=f"Informer: pod change to subscriber, p99, {setting}",
            measured=percentile(ours, 99),
            unit="ms",
            baseline=MEAN_POLL_MS,
            baseline_name="mean of a 10 s poll, by arithmetic",
            at_most=1 / 20,
        ),
        Result(
            name=f"Informer: pod change to subscriber, p50, {setting}",
            measured=percentile(ours, 50),
            unit="ms",
            baseline=percentile(direct, 50),
            baseline_name="direct API watch",
            at_most=2,
        ),
    ]


def cost_results(scale, few, many, busiest):
    for what, unit, small, large in (
        ("CPU", "millicores", few.millicores, many.millicores),
        ("memory", "MiB", few.mib, many.mib),
    ):
        yield Result(
            name=f"Informer: {what} per node, {scale.many} nodes",
            measured=large / scale.many,
            unit=unit,
            baseline=small / scale.few,
            baseline_name=f"{scale.few} nodes",
            at_most=1,
        )
        slope = (large - small) / (scale.many - scale.few)
        yield Result(name=f"Informer: {what} for each further node", measured=slope, unit=unit)
    yield Result(
        name=f"Informer: CPU of the busiest of 3 replicas, {scale.many} nodes",
        measured=busiest.millicores,
        unit="millicores",
        baseline=many.millicores,
        baseline_name="one replica",
        at_most=0.4,
    )
    yield Result(
        name=f"Informer: kubelet polls by that replica, {scale.many} nodes",
        measured=busiest.polls,
        unit="/s",
        baseline=many.polls,
        baseline_name="one replica",
    )


@asynccontextmanager
async def fleet(api_server):
    """Gives a function that grows it to a number of nodes, which report to these replicas."""
    process = await asyncio.create_subprocess_exec(
        *(
            sys.executable,
            "-m",
            "benchmarks.fleet",
            api_server.kubeconfig,
            api_server.pki,
        ),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )

    async def grow_to(size, replicas=()):
        words = map(str, [size, *(each.port for each in replicas)])
        process.stdin.write(f"{' '.join(words)}\n".encode())
        while (line := await process.stdout.readline()) != b"registered\n":
            if not line:
                raise RuntimeError("the simulated nodes have stopped")

    try:
        yield grow_to
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


async def run(scale, api_server, redis_url):
    results, costs, informers = [], [], Informers(api_server)
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        grow_to = await enter(fleet(api_server))
        kube = await enter(KubeClient(load_credentials(api_server.kubeconfig)))
        bench = Bench(scale, informers, kube, redis_url)
        replicas = []
        for size in (scale.few, scale.many):
            for replica in replicas:
                replica.process.terminate()
                replica.process.wait()
            await grow_to(size)
            bench.nodes, began = size, time.monotonic()
            replicas = [await enter(bench.replica("a"))]
            name = f"Informer: start to ready, {size} nodes"
            results.append(Result(name=name, measured=time.monotonic() - began, unit="s"))
            await grow_to(size, replicas)
            await bench.settle(replicas)
            costs += await bench.costs(replicas)
            results += latency_results(f"{size} nodes", *await bench.latencies(replicas[0]))
        replicas += await asyncio.gather(*(enter(bench.replica(name)) for name in "bc"))
        await grow_to(scale.many, replicas)
        await asyncio.sleep(scale.spreading)
        await bench.settle(replicas)
        results += cost_results(scale, *costs, max(await bench.costs(replicas)))
        setting = f"{scale.many} nodes, 3 replicas"
        results += latency_results(setting, *await bench.latencies(replicas[0]))
        takeover = Result(
            name=f"Informer: takeover from a killed replica, {setting}",
            measured=await bench.takeover(replicas[0], replicas[-1]),
            unit="s",
            baseline=Settings().lease_duration,
            baseline_name="lease time",
            at_most=1,
        )
    return [*results, takeover]


def _in_own_network(scale):
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "a network namespace of its own needs root")
    with IPRoute() as netlink:
        netlink.link("set", index=LOOPBACK, state="up")
        netlink.addr("add", index=LOOPBACK, address=KUBELET_ADDRESS, prefixlen=32)
    with running_api_server() as api_server, redis_server() as redis:
        install_crds(api_server)
        return asyncio.run(run(scale, api_server, redis.url))


def measure(options):
    with one_at_a_time(), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_in_own_network, QUICK if options.quick else FULL).result()
