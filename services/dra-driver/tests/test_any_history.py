"""Whatever happens, in whatever order, no device has two exclusive holders and none leaks.

A seed picks each step. The scheduler here is careless: it allocates devices that are in use.
"""

import os
import random
import shutil
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass
from unittest.mock import patch

import pytest

from bayplan.hardware.inventory import load_inventory
from testkit.dra import BOARD, Board, KubeletsPods, opaque, serial, uid_of
from testkit.waiting import eventually

NODES = {serial(0): "/dev/ttyS0", serial(1): "/dev/ttyS1", serial(2): "/dev/ttyS2"}
DEVICES = [*NODES, BOARD]


@dataclass(eq=False)
class Pod:
    """With one claim, whose name is also the image that it wants on the board."""

    claim: dict
    devices: list
    reply: object = None
    """What kubelet was told. Without it, the driver may or may not count the devices as held."""
    deleted: bool = False
    """The claim was deleted by force, under the pod."""

    @property
    def name(self):
        return self.claim["metadata"]["name"]


class FileBoard(Board):
    """Its image is in a file, so that a kill can come before or after the hook's work."""

    async def prepare(self, device, parameters):
        self.load(parameters.image)
        return {"IMAGE": parameters.image}

    async def unprepare(self, device):
        self.load("")

    def load(self, image):
        self.file.with_suffix(".new").write_text(image)
        self.file.with_suffix(".new").replace(self.file)


class History:
    def __init__(self, rig, seed):
        self.rig, self.random = rig, random.Random(seed)
        self.pods, self.kubelet, self.board = [], KubeletsPods(), FileBoard()
        self.board.file = rig.folder / "state/board"
        self.running = AsyncExitStack()
        self.count = 0

    async def play(self, steps):
        (self.rig.dev / "ttyS2").touch()
        self.rivals = {device: await self.rig.claim(device) for device in DEVICES}
        kinds = [self.new_pod, self.end_pod, self.killed_in_prepare, self.spoil_records] * 2
        kinds += [self.repeat, self.killed_in_unprepare, self.reboot, self.update]
        kinds += [self.new_pod, self.spoil_spec, self.vanish, self.delete_claim]
        async with self.kubelet.serving(self.rig.folder / "k"), self.running:
            await self.start()
            for step in self.random.choices(kinds, k=steps):
                print(step.__name__, [(p.name, p.devices, bool(p.reply)) for p in self.pods])
                await step()
                await self.check()
            while self.pods:
                await self.end_pod()
            await eventually(self.nothing_is_left)
            await self.driver.prepare(await self.rig.claim(*DEVICES))

    async def check(self):
        started = [pod for pod in self.pods if pod.reply]
        # Not every time: a call makes the driver catch up, which it must also do unasked.
        if self.random.random() < 0.5 and started:
            rivals = [self.rivals[device] for pod in started for device in pod.devices]
            for reply in await self.driver.prepare_all(*rivals):
                assert "still held" in reply.error, "a device has two holders"
        for pod in started:
            assert BOARD not in pod.devices or self.board.file.read_text() == pod.name
            if not pod.deleted:
                await eventually(lambda pod=pod: self.could_restart(pod))

    def could_restart(self, pod):
        try:
            env, nodes = self.rig.container(pod.reply)
        except (ValueError, KeyError, FileNotFoundError) as error:
            raise AssertionError(f"a spec is spoilt: {error!r}") from error
        assert nodes == [NODES[device] for device in pod.devices if device != BOARD]
        assert env.get("IMAGE") == (pod.name if BOARD in pod.devices else None)
        return True

    def nothing_is_left(self):
        assert not [*self.rig.records.glob("*.json"), *self.rig.cdi.glob("*.json")]
        return True

    async def start(self):
        self.driver = await self.running.enter_async_context(self.instance())

    def instance(self):
        self.count += 1
        inventory = self.board.inventory(*load_inventory(self.rig.config).resources)
        return self.rig.driver(inventory=inventory, instance_id=str(self.count), reclaim_after=0.2)

    async def scheduled(self):
        self.count += 1
        taken = {device for pod in self.pods for device in pod.devices}
        free = [device for device in DEVICES if device not in taken]
        choice = free if free and self.random.random() < 0.6 else DEVICES
        devices = self.random.sample(choice, min(self.random.randint(1, 2), len(choice)))
        name = f"pod-{self.count}"
        config = [opaque({"image": name})] if BOARD in devices else []
        self.pods.append(Pod(await self.rig.claim(*devices, name=name, config=config), devices))
        return self.pods[-1]

    async def prepare(self, *pods):
        replies = await self.driver.prepare_all(*(pod.claim for pod in pods))
        for pod, reply in zip(pods, replies, strict=True):
            rivals = [p for p in self.pods if p is not pod and set(p.devices) & set(pod.devices)]
            if reply.error:
                assert not pod.reply, reply.error
                assert rivals, f"a free device was refused: {reply.error}"
            else:
                assert not any(rival.reply for rival in rivals), "a device has two holders"
                assert pod.reply in (None, reply)
                pod.reply = reply
                self.kubelet.run(pod.claim, reply)
                assert self.could_restart(pod)
        for pod in pods:
            if not pod.reply:
                await self.end(pod)

    async def end(self, pod):
        self.pods.remove(pod)
        await self.driver.unprepare(pod.claim)
        if pod.reply and BOARD in pod.devices:
            assert self.board.file.read_text() == ""
        self.kubelet.pods.pop(pod.name, None)
        await self.rig.delete(pod.claim)

    def some(self, pods):
        """One of them, or none if there are none."""
        pods = list(pods)
        return self.random.sample(pods, min(len(pods), 1))

    async def new_pod(self):
        await self.prepare(*[await self.scheduled() for _ in range(self.random.randint(1, 2))])

    async def repeat(self):
        if pods := [pod for pod in self.pods if not pod.deleted]:
            await self.prepare(*pods)

    async def end_pod(self):
        for pod in self.some(self.pods):
            await self.end(pod)

    async def killed_in_prepare(self):
        pod = await self.scheduled()
        await self.killed_in(self.driver.prepare_all(pod.claim))
        if self.random.random() < 0.6:
            await self.prepare(pod)

    async def killed_in_unprepare(self):
        for pod in self.some(self.pods):
            pod.reply = None
            self.kubelet.pods.pop(pod.name, None)
            await self.killed_in(self.driver.unprepare(pod.claim))

    async def killed_in(self, call):
        """All that a kill leaves is the files as they were at that moment, so those come back."""
        with copies_at_each_change(self.rig) as moments:
            await call
        await self.running.aclose()
        restore(self.rig, moments[int(self.random.random() * len(moments))])
        await self.start()

    async def reboot(self):
        await self.running.aclose()
        for folder in (self.rig.cdi, self.rig.folder / "run"):
            shutil.rmtree(folder, ignore_errors=True)
        self.board.load("")
        await self.start()
        for pod in [pod for pod in self.pods if pod.deleted]:
            await self.end(pod)
        await self.repeat()

    async def update(self):
        async with AsyncExitStack() as stack:
            old, new = self.driver, await stack.enter_async_context(self.instance())
            for _ in range(2):
                self.driver = self.random.choice([old, new])
                await self.random.choice([self.new_pod, self.end_pod])()
            await self.running.aclose()
            self.driver = new
            self.running.push_async_exit(stack.pop_all())

    async def spoil_spec(self):
        for pod in self.some(pod for pod in self.pods if pod.reply and not pod.deleted):
            if self.random.random() < 0.5:
                self.rig.spec_path(pod.claim).unlink()
            else:
                self.cut_short([self.rig.spec_path(pod.claim)])

    async def spoil_records(self):
        if stopped := self.random.random() < 0.7:
            await self.running.aclose()
            if self.random.random() < 0.5:
                await self.spoil_spec()
        self.cut_short(list(self.rig.records.glob("*.json")))
        if stopped:
            if self.random.random() < 0.3:
                shutil.rmtree(self.rig.records)
            await self.start()

    def cut_short(self, files):
        kept = self.random.random() * 0.9
        for file in files:
            with suppress(FileNotFoundError), file.open("r+b") as opened:
                opened.truncate(int(len(opened.read()) * kept))

    async def vanish(self):
        """Claim and pod go, and kubelet never unprepares."""
        for pod in self.some(self.pods):
            self.pods.remove(pod)
            self.kubelet.pods.pop(pod.name, None)
            await self.rig.delete(pod.claim)
            uid = uid_of(pod.claim).encode()
            await eventually(
                lambda uid=uid: not any(uid in a + b for a, b in claim_files(self.rig))
            )

    async def delete_claim(self):
        for pod in self.some(pod for pod in self.pods if pod.reply):
            pod.deleted = True
            await self.rig.delete(pod.claim)


def copy_of(rig):
    files = {}
    for path in (*(rig.folder / "state").rglob("*"), *rig.cdi.glob("*")):
        with suppress(FileNotFoundError, IsADirectoryError):
            files[path] = path.read_bytes()
    return files


def claim_files(rig):
    return [(p.name.encode(), text) for p, text in copy_of(rig).items() if p.suffix == ".json"]


def restore(rig, files):
    for path in copy_of(rig).keys() - files.keys():
        path.unlink()
    for path, content in files.items():
        path.write_bytes(content)


@contextmanager
def copies_at_each_change(rig):
    """The node's files before every rename and removal, and at the end."""
    moments = []

    def copying(change):
        def changing(*arguments, **options):
            moments.append(copy_of(rig))
            return change(*arguments, **options)

        return changing

    with patch("os.replace", copying(os.replace)), patch("os.unlink", copying(os.unlink)):
        yield moments
    moments.append(copy_of(rig))


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 40))]
)
async def test_no_device_has_two_holders_and_none_leaks(rig, seed):
    await History(rig, seed).play(steps=30)


async def test_a_broken_driver_is_caught(rig):
    admits_all = patch("bayplan.dra_driver.prepare.admission._check_room")
    with admits_all, pytest.raises(AssertionError, match="two holders"):
        await History(rig, 0).play(steps=30)
