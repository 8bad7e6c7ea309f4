"""The device plugin beside generic-device-plugin, each with a kubelet faked at the wire.

Both get the same --device. bayplan also watches a real API server and streams its report over TLS,
as it does when deployed; the rows marked "alone" are of a second one that has neither.
"""

import asyncio
import json
import os
import stat
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import grpc

from bayplan.wire import deviceplugin_v1beta1_pb2 as wire
from bayplan.wire.deviceplugin_v1beta1_pb2_grpc import DevicePluginStub
from benchmarks.harness import Options, Result, cpu_seconds, memory_mib
from testkit.api_server import running_api_server
from testkit.device_manager import DeviceManager, device_manager, device_plugin_arguments
from testkit.devices import inventory_text
from testkit.processes import running, short_folder
from testkit.report_sink import report_sink
from testkit.sandbox import one_at_a_time

PROGRAM = Path(sys.executable).with_name("bayplan-device-plugin")
RESOURCE = "squat.ai/tty"
PEER = "generic-device-plugin"
PEER_SCAN_SECONDS = 5.0
PEER_SOCKET_CHECK_SECONDS = 1.0


@dataclass
class Subject:
    kubelet: DeviceManager
    pid: int
    dev: Path

    async def listing(self, count: int) -> None:
        def listed() -> bool:
            plugin = self.kubelet.current(RESOURCE)
            return bool(plugin) and len(plugin.lists[-1]) == count

        await self.kubelet.until(listed, within=120)

    async def milliseconds_to_list(self, count: int, change: Callable[[], object]) -> float:
        began = time.perf_counter()
        change()
        await self.listing(count)
        return (time.perf_counter() - began) * 1000


def measure(options: Options) -> Iterator[Result]:
    with one_at_a_time(), running_api_server() as api, report_sink() as informer:
        api.call("POST", "/api/v1/nodes", {"metadata": {"name": "node"}})
        kubeconfig = api.kubeconfig_for("device-plugin", node="node")
        deployed = [f"--kubeconfig={kubeconfig}", *informer]
        yield from asyncio.run(_beside_the_peer(options, deployed))
        yield from asyncio.run(_scaling(options, deployed))
        yield from asyncio.run(_many_ids(options, deployed))


@asynccontextmanager
async def _started(
    arguments: Sequence[str] = (), *, peer: Path | None = None, source: str = "", ids: int = 1
) -> AsyncIterator[Subject]:
    """`source` is a resource's keys, for an inventory in place of --device. DEV is its folder."""
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(short_folder())
        kubelet = await stack.enter_async_context(device_manager(folder / "kubelet"))
        dev = folder / "dev"
        dev.mkdir()
        _plug(dev / "tty", 0)
        device = {"name": "tty", "groups": [{"paths": [{"path": f"{dev}/tty*"}]}]}
        flags = [f"--device={json.dumps(device)}", "--listen=127.0.0.1:0"]
        if source:
            text = inventory_text(f"name: {RESOURCE}, {source.replace('DEV', str(dev))}")
            (folder / "inventory.yaml").write_text(text)
            flags = [f"--config={folder}/inventory.yaml"]
        command = (
            [peer, f"--plugin-directory={kubelet.folder}"]
            if peer
            else [PROGRAM, *device_plugin_arguments(folder), *arguments]
        )
        process = stack.enter_context(running([*command, *flags], log=folder / "log"))
        subject = Subject(kubelet, process.pid, dev)
        await subject.listing(ids)
        yield subject


async def _beside_the_peer(options: Options, deployed: Sequence[str]) -> list[Result]:
    rounds, calls, idle_seconds = (1, 300, 1) if options.quick else (5, 3000, 40)
    async with AsyncExitStack() as stack:
        alone = await stack.enter_async_context(_started())
        subjects = [await stack.enter_async_context(_started(deployed))]
        if peer := options.generic_device_plugin:
            subjects.append(await stack.enter_async_context(_started(peer=peer)))

        async def each(trial: Callable[[Subject, int], Awaitable[float]]) -> list[float]:
            return await asyncio.gather(*(trial(subject, rounds) for subject in subjects))

        plug = await each(_plug_ms)
        empty, *allocate = await asyncio.to_thread(_allocate_ms, subjects, calls)
        idle_alone, *idle = await _idle_cpu([alone, *subjects], idle_seconds)
        memory_alone, *memory = (memory_mib(subject.pid) for subject in (alone, *subjects))
        anonymous = [memory_mib(subject.pid, "Anonymous") for subject in subjects]
        # Last: the peer keeps scanning for each stream that a restart ends, and then misses plugs.
        restart = await each(_restart_ms)

    def compared(name: str, unit: str, figures: Sequence[float], at_most: float | None) -> Result:
        ours, theirs = [*figures, None][:2]
        return Result(
            name=f"device-plugin: {name}",
            measured=ours,
            unit=unit,
            baseline=theirs,
            baseline_name=PEER,
            at_most=at_most if peer else None,
        )

    resident = {"resident": memory[0], "resident, alone": memory_alone}
    return [
        compared("listed again after a kubelet restart", "ms", restart, 1 / 50),
        compared("a plugged device advertised", "ms", plug, 1 / 30),
        Result(
            name="device-plugin: Allocate p50",
            measured=allocate[0],
            unit="ms",
            baseline=empty,
            baseline_name="an empty call",
            at_most=1.5,
        ),
        compared("Allocate p50", "ms", allocate, None),
        compared("anonymous memory", "MiB", anonymous, None),
        compared("idle CPU", "ms/s", idle, 1),
        compared("idle CPU, alone", "ms/s", [idle_alone, *idle[1:]], 1),
        *(
            Result(name=f"device-plugin: {name}", measured=size, unit="MiB", at_most=65)
            for name, size in resident.items()
        ),
        *(Result(name=f"{PEER}: resident", measured=size, unit="MiB") for size in memory[1:]),
    ]


def _plug(path: Path, minor: int) -> None:
    """Nothing opens it, so it needs no driver."""
    os.mknod(path, stat.S_IFCHR, os.makedev(240, minor))


def _moments(rounds: int, period: float) -> list[float]:
    """Spread evenly over a poller's period, so that luck does not decide its figure."""
    return [period * (number + 0.5) / rounds for number in range(rounds)]


async def _restart_ms(subject: Subject, rounds: int) -> float:
    samples, count = [], len(subject.kubelet.current(RESOURCE).health)
    for pause in _moments(rounds, PEER_SOCKET_CHECK_SECONDS):
        await asyncio.sleep(pause)
        await subject.kubelet.stop()
        began = time.perf_counter()
        await subject.kubelet.start()
        await subject.listing(count)
        samples.append((time.perf_counter() - began) * 1000)
    return median(samples)


async def _plug_ms(subject: Subject, rounds: int) -> float:
    samples = []
    for number, pause in enumerate(_moments(rounds, PEER_SCAN_SECONDS)):
        await asyncio.sleep(pause)
        plug = partial(_plug, subject.dev / f"tty{number}", number + 1)
        samples.append(await subject.milliseconds_to_list(number + 2, plug))
    return median(samples)


def _allocate_ms(subjects: Sequence[Subject], calls: int) -> list[float]:
    """An empty call to the first subject, and then Allocate to each.

    One blocking client takes them in turn, so that they share any noise.
    """
    plugins = [subject.kubelet.current(RESOURCE) for subject in subjects]
    options = [("grpc.default_authority", "localhost")]
    channels = [grpc.insecure_channel(f"unix:{each.socket}", options) for each in plugins]
    stubs = [DevicePluginStub(channel) for channel in channels]
    requests = [
        wire.AllocateRequest(container_requests=[{"devices_ids": [each.lists[-1][0].ID]}])
        for each in plugins
    ]
    allocations = [partial(s.Allocate, r) for s, r in zip(stubs, requests, strict=True)]
    assert all(allocate().container_responses[0].devices for allocate in allocations)
    turns = [partial(stubs[0].GetDevicePluginOptions, wire.Empty()), *allocations]
    samples: list[list[float]] = [[] for _ in turns]
    for _ in range(calls):
        for call, taken in zip(turns, samples, strict=True):
            began = time.perf_counter()
            call()
            taken.append((time.perf_counter() - began) * 1000)
    for channel in channels:
        channel.close()
    return [median(taken) for taken in samples]


async def _idle_cpu(subjects: Sequence[Subject], seconds: float) -> list[float]:
    await asyncio.sleep(1)
    before = [cpu_seconds(subject.pid) for subject in subjects]
    await asyncio.sleep(seconds)
    after = [cpu_seconds(subject.pid) for subject in subjects]
    return [(now - then) * 1000 / seconds for now, then in zip(after, before, strict=True)]


async def _scaling(options: Options, deployed: Sequence[str]) -> list[Result]:
    few, rounds = (20, 1) if options.quick else (1000, 3)
    small, large = [await _costs(count, rounds, deployed) for count in (few, few * 10)]
    return [
        Result(
            name=f"device-plugin: {few * 10:,} devices, {name}",
            measured=large[name, unit],
            unit=unit,
            baseline=small[name, unit],
            baseline_name=f"{few:,} devices",
            at_most=12,
        )
        for name, unit in large
    ]


async def _costs(count: int, rounds: int, deployed: Sequence[str]) -> dict[tuple[str, str], float]:
    async with _started(deployed, source="paths: ['DEV/tty*', 'DEV/many/*']") as subject:
        hidden, shown = subject.dev / "hidden", subject.dev / "many"
        hidden.mkdir()
        for number in range(count):
            _plug(hidden / str(number), number + 1)
        found, preferred = [], []
        for _ in range(rounds):
            await _quiet(subject)
            found.append(
                await subject.milliseconds_to_list(count + 1, lambda: hidden.rename(shown))
            )
            await _quiet(subject)
            plugin = subject.kubelet.current(RESOURCE)
            wanted = {"available_deviceIDs": list(plugin.health), "allocation_size": 8}
            request = wire.PreferredAllocationRequest(container_requests=[wanted])
            began = time.perf_counter()
            await plugin.stub.GetPreferredAllocation(request)
            preferred.append((time.perf_counter() - began) * 1000)
            memory = memory_mib(subject.pid)
            await subject.milliseconds_to_list(1, lambda: shown.rename(hidden))
    return {
        ("found and advertised", "ms"): median(found),
        ("GetPreferredAllocation", "ms"): median(preferred),
        ("resident", "MiB"): memory,
    }


async def _many_ids(options: Options, deployed: Sequence[str]) -> list[Result]:
    """After one pod has been admitted, against the memory limit that the DaemonSet ships with."""
    ids, results = 3000 if options.quick else 100_000, []
    for kind, source in (("replicas", f"count: 1, replicas: {ids}"), ("devices", f"count: {ids}")):
        async with _started(deployed, source=source, ids=ids) as subject:
            plugin = subject.kubelet.current(RESOURCE)
            await subject.kubelet.admit("pod", RESOURCE, *await plugin.prefer(list(plugin.health)))
            await _quiet(subject)
            status = Path(f"/proc/{subject.pid}/status").read_text()
            peak = int(status.partition("VmHWM:")[2].split()[0]) / 1024
            name = f"device-plugin: {ids:,} {kind}, peak resident"
            results.append(Result(name=name, measured=peak, unit="MiB", at_most=256))
    return results


async def _quiet(subject: Subject) -> None:
    """Until it has finished with the last change. It rests for up to a second between scans."""
    while True:
        before = cpu_seconds(subject.pid)
        await asyncio.sleep(1.1)
        if cpu_seconds(subject.pid) - before < 0.01:
            return
