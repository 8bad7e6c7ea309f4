"""The DRA driver as a process, with Redis on, against a real API server. This plays kubelet."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import AsyncExitStack
from statistics import median
from typing import Any

from bayplan.common.files import write_atomically
from bayplan.common.kube.client import Json, KubeClient
from bayplan.common.kube.credentials import load_credentials
from bayplan.dra_driver.offer import device_name
from benchmarks.harness import Options, Result, memory_mib
from testkit.api_server import ApiServer, running_api_server
from testkit.dra import API, SERIAL, Instance, Rig
from testkit.dra_process import driver_process
from testkit.processes import redis_server, short_folder
from testkit.sandbox import one_at_a_time
from testkit.waiting import eventually

BATCH = 32
FEW = 10
PAUSE_SECONDS = 0.01
"""Before each timed step, so that none pays for the background work of the one before."""


def measure(options: Options) -> Iterator[Result]:
    with (
        one_at_a_time(),
        running_api_server() as api,
        redis_server() as redis,
        asyncio.Runner() as runner,
    ):
        results = _measure(api, redis.url, quick=options.quick)

        async def next_result() -> Result | None:
            return await anext(results, None)

        while result := runner.run(next_result()):
            yield result


class _Node:
    """A driver that has a device for each held claim, and BATCH more."""

    def __init__(self, rig: Rig, driver: Instance, devices: list[str]) -> None:
        self.rig, self.driver, self.devices = rig, driver, devices

    async def claims(self, count: int) -> list[Json]:
        """On devices that no other claim has."""
        return [await self.rig.claim(self.devices.pop()) for _ in range(count)]

    async def hold(self, count: int) -> None:
        for claim in await self.claims(count):
            await self.driver.prepare(claim)

    async def prepare_ms(self, claims: list[Json]) -> float:
        """A first Prepare, which records the claims and writes their specs."""
        taken, replies = await _timed(self.driver.prepare_all(*claims))
        assert all(reply.devices and not reply.error for reply in replies), replies
        await self.driver.unprepare(*claims)
        return taken

    def resident(self, name: str, at_most: float | None = None) -> Result:
        size = memory_mib(self.driver.process.pid)
        return Result(name=f"dra: resident, {name}", measured=size, unit="MiB", at_most=at_most)


async def _measure(api: ApiServer, redis_url: str, *, quick: bool) -> AsyncIterator[Result]:
    rounds, many = (3, 20) if quick else (200, 1000)
    async with AsyncExitStack() as stack:
        kube = await stack.enter_async_context(KubeClient(load_credentials(api.kubeconfig)))

        async def start(held: int) -> _Node:
            rig = Rig(api, kube, stack.enter_context(short_folder()))
            await rig.set_up(ports=held + BATCH)
            running = driver_process(rig, f"--redis-url={redis_url}")
            driver = await stack.enter_async_context(running)
            devices = [device_name(SERIAL["name"], f"ttyS{n}") for n in range(held + BATCH)]
            await rig.until_published(*devices)
            node = _Node(rig, driver, devices)
            await node.hold(held)
            return node

        small = await start(FEW)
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
