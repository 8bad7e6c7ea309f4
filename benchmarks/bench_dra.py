"""The DRA driver as a process, against a real API server. This plays kubelet and the informer."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median
from typing import Any

from bayplan.common.files import is_served, write_atomically
from bayplan.common.kube.client import Json, KubeClient
from bayplan.common.kube.credentials import load_credentials
from bayplan.common.kubelet.layout import KubeletLayout
from bayplan.common.rpc.channel import unix_channel
from bayplan.dra.kubelet.sockets import Sockets
from bayplan.dra_driver.offer import device_name
from benchmarks.harness import Options, Result, memory_mib
from testkit.api_server import ApiServer, running_api_server
from testkit.dra import API, SERIAL, Instance, Rig
from testkit.dra_process import driver_process
from testkit.processes import running, short_folder
from testkit.report_sink import report_sink
from testkit.sandbox import one_at_a_time
from testkit.waiting import eventually

BATCH = 32
FEW = 10
PEER = "gpu.example.com"
PAUSE_SECONDS = 0.01
"""Before each timed step, so that none pays for the background work of the one before."""


def measure(options: Options) -> Iterator[Result]:
    with (
        one_at_a_time(),
        running_api_server() as api,
        report_sink() as informer,
        asyncio.Runner() as runner,
    ):
        results = _measure(api, informer, options)

        async def next_result() -> Result | None:
            return await anext(results, None)

        while result := runner.run(next_result()):
            yield result


class _Node:
    """A driver that has a device for each held claim, and BATCH more."""

    def __init__(self, rig: Rig, driver: Instance, devices: list[Json]) -> None:
        self.rig, self.driver, self.devices = rig, driver, devices

    async def claims(self, count: int) -> list[Json]:
        """On devices that no other claim has."""
        return [await self.rig.claim(self.devices.pop()) for _ in range(count)]

    async def hold(self, count: int) -> None:
        for claim in await self.claims(count):
            await self.driver.prepare(claim)

    async def cycle_ms(self, claims: list[Json]) -> tuple[float, float]:
        """A first Prepare, which records the claims and writes their specs, and its Unprepare."""
        preparing, replies = await _timed(self.driver.prepare_all(*claims))
        assert all(reply.devices and not reply.error for reply in replies), replies
        unpreparing, _ = await _timed(self.driver.unprepare(*claims))
        return preparing, unpreparing

    async def prepare_ms(self, claims: list[Json]) -> float:
        return (await self.cycle_ms(claims))[0]

    def resident(self, name: str, at_most: float | None = None) -> Result:
        size = memory_mib(self.driver.process.pid)
        return Result(name=f"dra: resident, {name}", measured=size, unit="MiB", at_most=at_most)


async def _measure(api: ApiServer, informer: list[str], options: Options) -> AsyncIterator[Result]:
    quick = options.quick
    rounds, many = (3, 20) if quick else (200, 1000)
    async with AsyncExitStack() as stack:
        kube = await stack.enter_async_context(KubeClient(load_credentials(api.kubeconfig)))

        async def start(held: int) -> _Node:
            rig = Rig(api, kube, stack.enter_context(short_folder()))
            await rig.set_up(ports=held + BATCH)
            process = driver_process(rig, *informer)
            driver = await stack.enter_async_context(process)
            devices = [device_name(SERIAL["name"], f"ttyS{n}") for n in range(held + BATCH)]
            await rig.until_published(*devices)
            node = _Node(rig, driver, [{"device": name} for name in devices])
            await node.hold(held)
            return node

        small = await start(FEW)
        if options.dra_example_driver:
            for result in await _beside_peer(small, options.dra_example_driver, rounds):
                yield result
        batch = await small.claims(BATCH)
        async with KubeClient(load_credentials(small.rig.kubeconfig)) as account:

            async def floor_ms() -> float:
                path = API.claims.path(batch[0]["metadata"]["name"], namespace=small.rig.name)
                got, _ = await _timed(account.request("GET", path))
                await asyncio.sleep(PAUSE_SECONDS)
                began = time.perf_counter()
                write_atomically(small.rig.folder / "state/baseline", b"x" * 512)
                return got + (time.perf_counter() - began) * 1000

            samples = [(await small.prepare_ms(batch[:1]), await floor_ms()) for _ in range(rounds)]
        yield _ratio("Prepare p50", samples, "a claim GET and a synced write", at_most=3)
        yield await _batch(small, batch, f"{BATCH} claims in one Prepare", rounds // 3)

        wipes = [await _wipe_seconds(small.rig) for _ in range(2 if quick else 20)]
        yield Result(
            name="dra: slices back after a wipe, worst", measured=max(wipes), unit="s", at_most=1
        )
        yield small.resident(f"{FEW} claims held", at_most=70)

        large = await start(many)
        crowded = await large.claims(BATCH)
        samples = [
            (await large.prepare_ms(crowded[:1]), await small.prepare_ms(batch[:1]))
            for _ in range(rounds)
        ]
        yield _ratio(f"Prepare p50, {many:,} claims held", samples, f"{FEW} held", at_most=2)
        name = f"{BATCH} claims in one Prepare, {many:,} more in their namespace"
        yield await _batch(large, crowded, name, rounds // 6 or 1)
        yield large.resident(f"{many:,} devices and claims")


async def _start_peer(binary: Path, rig: Rig, stack: AsyncExitStack) -> _Node:
    """On the same node, disk and account. Its rate limit would flatter us, so that is raised."""
    sockets = Sockets(KubeletLayout(rig.folder / "peer"), PEER)
    sockets.make_folders()
    flags = {
        "node-name": rig.name,
        "kubeconfig": rig.kubeconfig,
        "kube-api-qps": 10_000,
        "kube-api-burst": 10_000,
        "num-devices": FEW + BATCH,
        "cdi-root": rig.folder / "peer/cdi",
        "kubelet-plugins-directory-path": sockets.layout.plugins,
        "kubelet-registrar-directory-path": sockets.layout.plugins_registry,
    }
    command = [binary, *(f"--{name}={value}" for name, value in flags.items())]
    stack.enter_context(running(command, log=rig.folder / "peer.log"))
    await eventually(lambda: is_served(sockets.endpoint))
    driver = Instance(sockets, await stack.enter_async_context(unix_channel(sockets.endpoint)))
    peer = _Node(rig, driver, [{"driver": PEER, "device": f"gpu-{n}"} for n in range(FEW + BATCH)])
    await peer.hold(FEW)
    return peer


async def _beside_peer(ours: _Node, binary: Path, rounds: int) -> list[Result]:
    rig = ours.rig
    async with AsyncExitStack() as stack:
        peer = await _start_peer(binary, rig, stack)
        claim, peers = [await rig.claim(node.devices[0]) for node in (ours, peer)]
        cycles = [
            (await ours.cycle_ms([claim]), await peer.cycle_ms([peers])) for _ in range(rounds)
        ]
    await rig.kube.request(
        "DELETE", API.slices.path(), query={"fieldSelector": f"spec.driver={PEER}"}
    )
    return [
        _ratio(name, [(a[step], b[step]) for a, b in cycles], "dra-example-driver", at_most=1.2)
        for step, name in enumerate(("first Prepare p50, not read ahead", "Unprepare p50"))
    ]


async def _batch(node: _Node, claims: list[Json], name: str, rounds: int) -> Result:
    samples = [
        (await node.prepare_ms(claims), await node.prepare_ms(claims[:1])) for _ in range(rounds)
    ]
    return _ratio(name, samples, "one claim", at_most=8)


async def _wipe_seconds(rig: Rig) -> float:
    """From the request to delete them, as kubelet makes it, until the whole pool is listed."""
    devices = await eventually(rig.published)
    began = time.perf_counter()
    query = {"fieldSelector": f"spec.nodeName={rig.name}"}
    await rig.kube.request("DELETE", API.slices.path(), query=query)
    await rig.until_published(*devices)
    return time.perf_counter() - began


async def _timed(call: Awaitable[Any]) -> tuple[float, Any]:
    await asyncio.sleep(PAUSE_SECONDS)
    began = time.perf_counter()
    answer = await call
    return (time.perf_counter() - began) * 1000, answer


def _ratio(name: str, pairs: list[tuple[float, float]], baseline: str, *, at_most: float) -> Result:
    """The two of each pair were measured in turn, so both met the same machine."""
    ours, theirs = map(median, zip(*pairs, strict=True))
    return Result(
        name=f"dra: {name}",
        measured=ours,
        unit="ms",
        baseline=theirs,
        baseline_name=baseline,
        at_most=at_most,
    )
