"""The driver as a process: on a bad disk, under SIGKILL, and for a long time."""

import asyncio
import random
import subprocess
from contextlib import suppress
from pathlib import Path

import grpc
import pytest

from bayplan.common.kube.resources import PODS
from testkit.dra import serial
from testkit.dra_process import driver_process
from testkit.processes import running
from testkit.soak import soak
from testkit.waiting import eventually, wait_for


class SmallDisk:
    """A tmpfs on `folder`, in a mount namespace that only the commands under `wrapper` see."""

    def __init__(self, pid, folder):
        self.wrapper = ["nsenter", f"--target={pid}", "--user", "--mount", "--preserve-credentials"]
        self.folder = folder
        self.root = Path(f"/proc/{pid}/root{folder}")

    def fill(self):
        with suppress(OSError):
            (self.root / "filler").write_bytes(bytes(2 << 20))

    def freeze(self):
        self._remount("ro")

    def mend(self):
        self._remount("rw")
        (self.root / "filler").unlink(missing_ok=True)

    def _remount(self, mode):
        command = [*self.wrapper, "mount", "-o", f"remount,bind,{mode}", self.folder]
        wait_for(lambda: subprocess.run(command).returncode == 0)


@pytest.fixture
def disk(rig):
    (folder := rig.folder / "state").mkdir()
    script = f"mount -t tmpfs -o size=1m state {folder} && echo mounted && exec sleep 3600"
    log = rig.folder / "disk.log"
    with running(["unshare", "--map-root-user", "--mount", "sh", "-c", script], log=log) as holder:
        wait_for(lambda: holder.poll() is not None or "mounted" in log.read_text())
        if holder.poll() is not None:
            pytest.skip(f"cannot make a mount namespace: {log.read_text()}")
        yield SmallDisk(holder.pid, folder)


@pytest.mark.parametrize(
    ("fault", "cause"), [(SmallDisk.fill, "No space left"), (SmallDisk.freeze, "Read-only")]
)
async def test_a_bad_disk_refuses_new_claims_and_keeps_the_old(rig, disk, fault, cause):
    kept, new, rival = [await rig.claim(serial(n)) for n in (0, 1, 0)]
    async with driver_process(rig, wrapper=disk.wrapper) as driver:
        reply = await driver.prepare(kept)
        fault(disk)
        assert cause in await driver.refusal(new)
        assert not rig.spec_path(new).exists()

    rig.spec_path(kept).unlink()
    async with driver_process(rig, wrapper=disk.wrapper) as driver:
        assert await driver.prepare(kept) == reply
        assert rig.container(reply)[1] == ["/dev/ttyS0"]
        assert "still held" in await driver.refusal(rival)
        assert cause in await driver.refusal(new)

        disk.mend()
        await driver.prepare(new)
        await driver.unprepare(kept)
        await driver.prepare(rival)


async def test_a_damaged_record_on_a_read_only_disk_frees_nothing(rig, disk):
    pod = await rig.pod("user", ["kept"], started=True)
    kept, rival = await rig.claim(serial(0), name="kept", pods=[pod]), await rig.claim(serial(0))
    async with driver_process(rig, wrapper=disk.wrapper) as driver:
        await driver.prepare(kept)
    [checkpoint] = disk.root.glob("dra-driver/*/claims/*.json")
    checkpoint.write_text("garbage")
    checkpoint.with_name(".half-written.tmp").touch()
    rig.spec_path(kept).unlink()
    disk.freeze()

    async with driver_process(rig, wrapper=disk.wrapper) as driver:
        assert "Read-only" in await driver.refusal(rival)
        disk.mend()
        assert "still held" in await driver.refusal(rival)
        await eventually(rig.spec_path(kept).exists)


@pytest.mark.slow
@pytest.mark.timeout(1800)
async def test_sigkill_at_any_moment_loses_and_leaks_nothing(rig):
    chance = random.Random(1)
    claims, rival = [await rig.claim(serial(n)) for n in (0, 1)], await rig.claim(serial(0))

    async def churn(driver):
        with suppress(grpc.RpcError):
            while True:
                await driver.prepare_all(*claims)
                await driver.unprepare(*claims)

    for _ in range(20):
        async with driver_process(rig) as driver:
            replies = await driver.prepare_all(*claims)
            assert rig.container(*replies)[1] == ["/dev/ttyS0", "/dev/ttyS1"]
            assert "still held" in await driver.refusal(rival)
            await driver.unprepare(*claims)
            assert not [*rig.cdi.iterdir(), *rig.records.glob("*.*")]
            asyncio.get_running_loop().call_later(chance.uniform(0, 0.2), driver.process.kill)
            await churn(driver)


@pytest.mark.slow
@pytest.mark.timeout(3600)
async def test_its_footprint_is_flat(rig, informer_flags):
    async with driver_process(rig, *informer_flags) as driver:

        async def lifecycle(number):
            name = f"pod-{number}"
            pod = await rig.pod(name, [name])
            claim = await rig.claim(serial(number % 2), name=name, pods=[pod])
            await driver.prepare(claim)
            await driver.unprepare(claim)
            await asyncio.gather(rig.delete(claim), rig.kube.delete(PODS, name, namespace=rig.name))

        state = rig.folder / "state"
        await soak(lifecycle, pid=driver.process.pid, state_dir=state)
