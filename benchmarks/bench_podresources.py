"""podresources beside the real kubelet, with 100 pods that each hold a device, and one client."""

import asyncio
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import grpc

from bayplan.podresources import get_v1_client
from bayplan.sandbox.options import NODE_NAME, OTLP_PORT
from bayplan.wire.podresources_v1_pb2 import ListPodResourcesRequest
from bayplan.wire.podresources_v1_pb2_grpc import PodResourcesListerStub
from benchmarks.harness import Options, Result, memory_mib, percentile
from testkit.sandbox import EMPTY_INVENTORY, Node, pod, running_sandbox
from testkit.waiting import wait_for

INVENTORY = EMPTY_INVENTORY.replace("[]", "[{name: example.com/slot, count: 100}]")
LIST = ListPodResourcesRequest()
CLIENTS = 8
PAUSE_SECONDS = 0.02
"""Keeps the timed calls under kubelet's rate limit."""
MAX_AGE_SECONDS = 0.5


def measure(options: Options) -> Iterator[Result]:
    pods, samples, seconds = (5, 20, 1) if options.quick else (100, 500, 5)
    with running_sandbox(inventory=INVENTORY, services=["device-plugin", "podresources"]) as node:
        for n in range(pods):
            node.create_pod(pod(f"holder-{n}", limits={"example.com/slot": 1}))
        for n in range(pods):
            node.wait_running(f"holder-{n}", within=150)
        kubelet = node.path("/var/lib/kubelet/pod-resources/kubelet.sock")
        ours = node.path("/run/bayplan/pod-resources/kubelet.sock")

        def latency(name: str, count: int, pause: float, at_most: float | None = None) -> Result:
            mine, theirs = _median_ms([ours, kubelet], pods, count, pause)
            return Result(
                name=f"podresources: {name}",
                measured=mine,
                unit="ms",
                baseline=theirs,
                baseline_name="kubelet",
                at_most=at_most,
            )

        def resident(name: str) -> Result:
            size = memory_mib(node.pid("podresources"))
            return Result(name=f"podresources: {name}", measured=size, unit="MiB", at_most=65)

        yield latency("List p50", samples, PAUSE_SECONDS, at_most=1.15)
        yield latency("List p50, never from the cache", samples // 25 + 1, MAX_AGE_SECONDS / 2)
        theirs = asyncio.run(_flood(kubelet, seconds))
        mine = asyncio.run(_flood(ours, seconds))
        yield Result(
            name="podresources: List calls served",
            measured=mine["served"] / seconds,
            unit="/s",
            baseline=theirs["served"] / seconds,
            baseline_name="kubelet",
            at_least=10,
        )
        yield Result(
            name="podresources: List calls refused", measured=mine["refused"], unit="", at_most=0
        )
        yield resident("resident")

        _restart_with_a_dead_collector(node, ours)
        asyncio.run(_flood(ours, seconds))
        yield latency("List p50, tracing to a dead collector", samples // 2, PAUSE_SECONDS)
        yield resident("resident, with a dead collector")


def _median_ms(sockets: list[Path], pods: int, count: int, pause: float) -> list[float]:
    """The sockets take turns, so that the machine's other work slows each alike."""
    options = [("grpc.default_authority", "localhost")]
    channels = [grpc.insecure_channel(f"unix:{socket}", options) for socket in sockets]
    calls = [PodResourcesListerStub(channel).List for channel in channels]
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(count):
        for call, taken in zip(calls, times, strict=True):
            time.sleep(pause)
            taken.append(_time_list(call, pods))
    for channel in channels:
        channel.close()
    return [percentile(taken, 50) for taken in times]


def _time_list(call: Callable, pods: int) -> float:
    began = time.perf_counter()
    answer = call(LIST, timeout=10)
    taken = (time.perf_counter() - began) * 1000
    assert sum(len(each.containers[0].devices) for each in answer.pod_resources) == pods
    return taken


async def _flood(socket: Path, seconds: float) -> Counter[str]:
    outcomes: Counter[str] = Counter()
    async with get_v1_client(socket) as client:
        end = time.monotonic() + seconds

        async def keep_asking() -> None:
            while time.monotonic() < end:
                try:
                    await client.List(LIST)
                    outcomes["served"] += 1
                except grpc.aio.AioRpcError:
                    outcomes["refused"] += 1

        await asyncio.gather(*(keep_asking() for _ in range(CLIENTS)))
    return outcomes


def _restart_with_a_dead_collector(node: Node, socket: Path) -> None:
    """This sandbox runs no Jaeger, so nothing in it listens on the collector's port."""
    node.stop("podresources")
    command = [
        Path(sys.executable).with_name("bayplan-podresources"),
        f"--node-name={NODE_NAME}",
        f"--kubeconfig={node.pki}/podresources.kubeconfig",
        f"--informer-token-file={node.pki}/podresources.token",
        "--act-as-node",
    ]
    node.spawn(
        "podresources", command, {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{OTLP_PORT}"}
    )
    wait_for(socket.exists)
