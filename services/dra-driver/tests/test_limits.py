"""Shares of a GPU's memory hold: real processes in made-up cgroups, and a stand-in for NVML."""

import asyncio
import os
import resource
import subprocess
from contextlib import suppress

import msgspec
import pytest

from bayplan.common.kube.list_watch import ListWatch
from bayplan.common.kube.resources import PODS
from bayplan.common.reports.view import usage_file
from bayplan.dra_driver.limits import enforcer
from bayplan.dra_driver.limits.cgroup_limits import cgroup_limit
from bayplan.dra_driver.limits.ending import end_container
from bayplan.dra_driver.offer import device_name, share_name
from bayplan.hardware.device import Device
from bayplan.hardware.host import Host
from bayplan.node.usage import gpu_usage
from bayplan.node.usage.records import ServiceUsage
from testkit.devices import Sysroot
from testkit.fake_nvml import loaded_nvml, uses_gpu
from testkit.fake_runtime import FakeCgroups, FakeRuntime
from testkit.waiting import eventually

GIB = 1 << 30
GPU = {"name": "nvidia.com/gpu", "nvml": {}, "shares": ["10Gi", "40Gi"]}
UNKNOWN_ERROR = 999


class GpuNode:
    """The rig's node with one card, GPU-1, and a runtime whose containers are shells."""

    def __init__(self, rig):
        self.rig, self.nvml, self.shells = rig, loaded_nvml(), []
        self.machine = Sysroot(rig.folder / "host")
        self.machine.touch("/dev/nvidia1")
        self.machine.cdi_spec("/etc/cdi/nvidia.json", "nvidia.com/gpu", {"GPU-1": ["/dev/nvidia1"]})
        self.cgroups = FakeCgroups(self.machine.path("/sys/fs/cgroup"), cpus="0", mems="0")
        self.cgroups.make("kubepods.slice")
        self.machine.path("/run/nri").mkdir(parents=True)
        self.runtime = FakeRuntime(self.machine.path("/run/nri/nri.sock"), self.cgroups)
        self.taken = set()
        rig.offer(GPU)

    async def entry(self, size):
        published = await self.rig.published()
        return next(
            name
            for name, each in published.items()
            if each["attributes"]["resource"]["string"] == f"nvidia.com/gpu-{size}gi"
            and each["attributes"]["id"]["string"] == "GPU-1"
            and name not in self.taken
        )

    async def pod(self, driver, name, *sizes):
        """Gives the runtime's pod, prepared. Its container c0 has one claim with these shares."""

        async def free(size):
            with suppress(StopIteration, RuntimeError):
                return await self.entry(size)

        entries = []
        for size in sizes:
            entries.append(await eventually(lambda size=size: free(size)))
            self.taken.add(entries[-1])
        manifest = await self.rig.pod(name, [name])
        await driver.prepare(await self.rig.claim(*entries, name=name, pods=[manifest]))
        pod = await self.runtime.add_pod(manifest)
        pod.manifest = manifest
        return pod

    async def run(self, pod, *, shown=True):
        """Starts c0. Unless it is `shown`, the pod's status never names it."""
        container = await pod.run("c0")
        container.folder = self.cgroups.folder("", container.path)
        container.shell = subprocess.Popen(["sh"], stdin=subprocess.PIPE, text=True, bufsize=1)  # noqa: ASYNC220
        self.shells.append(container.shell)
        (container.folder / "cgroup.procs").write_text(f"{container.shell.pid}\n")
        if shown:
            id_ = f"containerd://{container.message.id}"
            statuses = [{"name": "c0", "containerID": id_, "image": "i", "imageID": "i"}]
            body = pod.manifest | {"status": {"phase": "Running", "containerStatuses": statuses}}
            pod.manifest = await self.rig.kube.replace(PODS, body, subresource="status")
        return container

    def use(self, container, mebibytes, percent=0):
        command = uses_gpu(mebibytes, percent=percent, folder=self.rig.folder)
        print(command, file=container.shell.stdin)

    async def limit(self):
        limits = (await self.rig.report()).memory_limits
        return next(
            ((each.enforced_by, each.reason) for each in limits if each.id == "GPU-1"), None
        )

    async def until_limit(self, by, reason=""):
        async def matches():
            found = await self.limit()
            return found and found[0] == by and reason in found[1]

        await eventually(matches)

    def usage(self):
        with suppress(FileNotFoundError):
            page = usage_file(self.rig.folder / "run", "dra-driver").read_bytes()
            return {h.pod: h for h in msgspec.json.decode(page, type=ServiceUsage).holders}
        return {}


@pytest.fixture
async def node(rig, monkeypatch):
    monkeypatch.setattr(enforcer, "MEASURE_SECONDS", 0.02)
    monkeypatch.setattr(gpu_usage, "SAMPLE_SECONDS", 0.5)
    node = GpuNode(rig)
    await node.runtime.listen()
    yield node
    node.runtime.close()
    for shell in node.shells:
        shell.kill()
        shell.communicate()
    await eventually(lambda: node.nvml["sessions"] == 0)


async def ended(container):
    await eventually(lambda: container.shell.poll() == -9)


async def test_an_overrun_is_ended_with_its_figures_and_its_neighbours_are_not(rig, node):
    async with rig.driver() as driver:
        await node.until_limit("bayplan")
        assert not node.runtime.connected
        full = await node.run(await node.pod(driver, "full", 10))
        summed = await node.run(await node.pod(driver, "summed", 10, 40))
        greedy = await node.run(await node.pod(driver, "greedy", 10))
        node.use(full, 10240, percent=70)
        node.use(summed, 51200)
        node.use(greedy, 10241)
        await ended(greedy)
        assert await eventually(lambda: rig.events("GPUMemoryExceeded")) == {
            "Pod": "container c0 was ended: it used 10241Mi of the memory of GPU-1, "
            "and its share is 10Gi"
        }

        def measured():
            usage = node.usage()
            # A sample reads the memory first, and may have done so before the programs began.
            begun = all(n in usage and usage[n].memory_used_bytes for n in ("full", "summed"))
            return begun and usage["full"].busy and usage["summed"].idle_since and usage

        usage = await eventually(measured)
    assert (full.shell.poll(), summed.shell.poll()) == (None, None)
    assert {
        name: (each.container, each.resource, each.memory_used_bytes, each.memory_bytes, each.busy)
        for name, each in usage.items()
        if name != "greedy"
    } == {
        "full": ("c0", "nvidia.com/gpu-10gi", 10 * GIB, 10 * GIB, 0.7),
        "summed": ("c0", "nvidia.com/gpu-10gi,nvidia.com/gpu-40gi", 50 * GIB, 50 * GIB, 0.0),
    }


async def test_the_limit_outlasts_a_late_status_a_restart_and_the_inventory(rig, node):
    async with rig.driver() as driver:
        hooked = await node.run(await node.pod(driver, "hooked", 10), shown=False)
        kept = await node.run(await node.pod(driver, "kept", 10))
        node.use(hooked, 20000)
        await ended(hooked)
    rig.offer()
    node.use(kept, 20000)
    async with rig.driver():
        await ended(kept)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [({"list_error": UNKNOWN_ERROR}, "NVML says: Unknown Error"), ({"hung_gpu": 1}, "not answer")],
)
async def test_a_card_that_cannot_be_measured_needs_attention_and_ends_nobody(
    rig, node, monkeypatch, fault, reason
):
    monkeypatch.setattr(enforcer, "PATIENCE_SECONDS", 1.0)
    async with rig.driver() as driver:
        container = await node.run(await node.pod(driver, "a", 10))
        node.nvml.set(**fault)
        await node.until_limit("counted", reason)
        node.use(container, 20000)
        [message] = await rig.problems("limit-not-enforced")
        assert message.startswith("the shares of GPU-1 of nvidia.com/gpu are only counted")
        assert container.shell.poll() is None
        node.nvml.set(**dict.fromkeys(fault, 0))
        await ended(container)
        await node.until_limit("bayplan")
        assert not await rig.problems("limit-not-enforced")


async def test_the_drivers_limit_is_set_before_the_program_runs(rig, node, monkeypatch):
    monkeypatch.setattr(enforcer, "MEASURE_SECONDS", 3600)
    node.nvml.set(has_limits=1)
    async with rig.driver() as driver:
        await node.until_limit("driver")
        await eventually(lambda: node.runtime.connected)
        started = await (await node.pod(driver, "a", 10, 40)).run("c0")
        kept = node.cgroups.folder("", started.path) / "limit-of-GPU-1"
        assert kept.read_text() == f"0 {50 * GIB}"
        plain = await (await node.runtime.add_pod(await rig.pod("plain", []))).run("c0")
        assert not list(node.cgroups.folder("", plain.path).glob("limit-*"))


async def test_a_limit_that_the_driver_does_not_keep_falls_back_on_measuring(rig, node):
    node.nvml.set(has_limits=1, forgets_limits=1)
    node.runtime.close()
    async with rig.driver() as driver:
        container = await node.run(await node.pod(driver, "a", 10))
        await node.until_limit("bayplan", f"NVML was given a limit of {10 * GIB} bytes")
        node.nvml.set(forgets_limits=0)
        await node.until_limit("driver")
        node.use(container, 20000)  # As managed memory can, which the driver's limit leaves out.
        await ended(container)


async def test_a_card_with_no_driver_to_ask_is_only_counted(rig, node):
    rig.offer({"name": "example.com/npu", "count": 1, "memory": "8Gi", "shares": ["4Gi"]})
    async with rig.driver():
        [message] = await eventually(lambda: rig.problems("limit-not-enforced"))
    assert "only cards of the drivers nvidia, amdgpu, i915, xe are measured" in message


async def test_dmem_is_written_for_the_cards_own_memory_alone(tmp_path):
    machine = Sysroot(tmp_path)
    machine.pci("0000:03:00.0", driver="xe")
    card = Device(id="card0", attributes={"pciBusID": "0000:03:00.0"})
    regions = ("0000:03:00.0/vram0", "0000:03:00.0/stolen", "0000:04:00.0/vram0")

    def find():
        return cgroup_limit(Host(tmp_path), card, str(machine.path("/cgroup")))

    machine.write("/cgroup/dmem.capacity", "\n".join(f"drm/{each} 99" for each in regions))
    assert find() is None, "cgroup v1"
    machine.touch("/cgroup/cgroup.controllers", "/cgroup/c/dmem.max", "/cgroup/disabled/cpu.max")
    await asyncio.to_thread(find(), str(machine.path("/cgroup/c")), 4096)
    assert machine.path("/cgroup/c/dmem.max").read_text() == "drm/0000:03:00.0/vram0 4096\n"
    with pytest.raises(FileNotFoundError):
        find()(str(machine.path("/cgroup/disabled")), 4096)


async def test_what_the_driver_keeps_of_a_card_is_not_shared_out(rig, node):
    async with rig.driver():
        entries = (await eventually(rig.published)).values()
    asked = [each["attributes"]["resource"]["string"] for each in entries]
    assert (asked.count("nvidia.com/gpu-10gi"), asked.count("nvidia.com/gpu-40gi")) == (7, 1)


async def test_a_pod_without_the_gpu_component_offers_only_whole_cards(rig, node, monkeypatch):
    monkeypatch.setattr("bayplan.dra_driver.state.prepared.sees_other_pods", lambda: False)
    async with rig.driver():
        entries = (await eventually(rig.published)).values()
        [problem] = await rig.problems()
    assert {each["attributes"]["resource"]["string"] for each in entries} == {"nvidia.com/gpu"}
    assert problem.startswith("nvidia.com/gpu is offered only whole")
    assert problem.endswith("add the gpu component")


def test_a_container_with_more_processes_than_the_driver_may_open_files_is_ended(tmp_path):
    sleepers = [subprocess.Popen(["sleep", "60"]) for _ in range(150)]
    (tmp_path / "cgroup.procs").write_text("".join(f"{each.pid}\n" for each in sleepers))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        room = len(os.listdir("/proc/self/fd")) + 100
        resource.setrlimit(resource.RLIMIT_NOFILE, (room, limits[1]))
        assert end_container(str(tmp_path))
        assert {each.wait(10) for each in sleepers} == {-9}
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for each in sleepers:
            each.kill()
            each.wait()


async def test_a_shared_claim_still_counts_before_the_api_server_answers(rig, node, monkeypatch):
    async with rig.driver() as driver:
        greedy = await node.run(await node.pod(driver, "greedy", 10))
        await node.pod(driver, "first", 40)
        # Kubelet does not prepare the first pod's claim again for the second.
        manifest = await rig.pod("second", ["first", "own"])
        await driver.prepare(await rig.claim(await node.entry(10), name="own", pods=[manifest]))
        second = await node.run(await node.runtime.add_pod(manifest), shown=False)
    answering, run = asyncio.Event(), ListWatch.run

    async def late(watch):
        await answering.wait()
        await run(watch)

    monkeypatch.setattr(ListWatch, "run", late)
    node.use(second, 45000)
    await eventually(lambda: os.path.exists(f"/proc/{second.shell.pid}/fd/9"))
    async with rig.driver():
        node.use(greedy, 70000)
        await ended(greedy)
        assert second.shell.poll() is None
        node.use(second, 55000)
        answering.set()
        await ended(second)


async def test_a_share_is_a_fraction_of_a_card_whose_size_only_the_inventory_gives(rig, node):
    rig.offer({"name": GPU["name"], "paths": ["/dev/nvidia1"], "shares": "10Gi", "memory": "40Gi"})
    async with rig.driver() as driver:
        share = share_name(device_name(GPU["name"], "nvidia1"), 10 * GIB, 0)
        pod = await rig.pod("p", ["c"])
        await driver.prepare(await rig.claim(share, name="c", pods=[pod]))
        assert (await eventually(node.usage))["p"].amount == 0.25
