"""`placement.interrupts: steer`, on a made-up /proc/irq and /sys."""

import errno
import shutil
from pathlib import Path

import pytest

from bayplan.common.cpulist import parse_cpulist
from bayplan.common.errors import ConfigError
from bayplan.orm.enforce.cleanup import clean_up
from bayplan.orm.enforce.interrupts import _from_hex, _to_hex
from testkit.fake_pod_resources import devices, listed_pod
from testkit.orm_claims import API, claims_node, prepare, schedule, user
from testkit.orm_node import EVERY, container
from testkit.waiting import eventually

VF = "0000:81:10.0"


class Irqs:
    """Interrupts 30 and 31 are the VF's. An operator has put 40 on CPU 4, and 41 on CPU 0."""

    def __init__(self, node):
        self.node, self.folder = node, node.folder / "proc/irq"
        self.folder.mkdir(parents=True)
        (self.folder / "default_smp_affinity").write_text("ff\n")
        for number, cpus in {9: "0-7", 40: "4", 41: "0"}.items():
            self.set(number, cpus)
        for number in (30, 31):
            self.set(number, "0-7", device=VF)
        self.before = self.masks()

    def set(self, number, cpus, device=None):
        (self.folder / f"{number}/handler{number}").mkdir(parents=True, exist_ok=True)
        (self.folder / f"{number}/smp_affinity_list").write_text(f"{cpus}\n")
        if device:
            own = self.node.folder / "sys/bus/pci/devices" / device / "msi_irqs"
            own.mkdir(parents=True, exist_ok=True)
            (own / str(number)).write_text("msix\n")

    def masks(self):
        files = self.folder.glob("*/smp_affinity_list")
        found = {int(each.parent.name): parse_cpulist(each.read_text()) for each in files}
        return found | {"default": (self.folder / "default_smp_affinity").read_text().strip()}

    async def settled(self):
        await self.node.manager.update_allocated_resources()
        return self.masks()


async def run_with_vf(node):
    pod = await node.add(container(cpu=2, vf=1))
    node.kubelet.pods.append(listed_pod(pod.name, devices("example.com/vf", VF, numa=1)))
    assert (await pod.run("main")).cpus == {4, 5}
    return pod


@pytest.fixture
async def irqs(node):
    node.configure(interrupts="steer")
    irqs = Irqs(node)
    await node.start()
    return irqs


POOL = EVERY - {4, 5}
STEERED = {9: POOL, 30: {4, 5}, 31: {4, 5}, 40: POOL, 41: {0}, "default": "cf"}


async def test_a_devices_interrupts_follow_its_pod_and_all_others_keep_off(node, irqs):
    assert await irqs.settled() == irqs.before
    pod = await run_with_vf(node)
    assert irqs.masks() == STEERED
    assert not await node.attention()

    irqs.set(32, "0-3,6-7", device=VF)
    irqs.set(50, "0-3,6-7")  # Both began with the default.
    irqs.set(9, "5")
    irqs.set(30, "1")
    assert await irqs.settled() == STEERED | {32: {4, 5}, 50: POOL}

    await node.restart()
    await node.delete(pod)
    assert await irqs.settled() == irqs.before | {32: EVERY, 50: EVERY}
    assert not list(node.run_dir.glob("orm/interrupts*"))


async def test_by_default_no_interrupt_is_touched(node):
    irqs = Irqs(node)
    await node.start()
    await run_with_vf(node)
    assert await irqs.settled() == irqs.before


async def test_the_masks_return_when_steering_is_turned_off_or_uninstalled(node, irqs):
    await run_with_vf(node)
    node.configure()
    await eventually(lambda: irqs.masks() == irqs.before)
    node.configure(interrupts="steer")
    await eventually(lambda: irqs.masks() == STEERED)
    await node.stop()
    assert irqs.masks() == STEERED
    with pytest.raises(ConfigError, match="old masks cannot be put back"):
        await clean_up(node.settings(irq_root=node.folder / "absent"))
    await clean_up(node.settings())
    assert irqs.masks() == irqs.before


async def test_it_tells_of_unmovable_interrupts_of_irqbalance_and_of_a_missing_mount(
    node, irqs, monkeypatch
):
    write = Path.write_text

    def as_for_a_managed_interrupt(path, text):
        if path.parent.name == "40":
            raise OSError(errno.EIO, "Input/output error")
        return write(path, text)

    monkeypatch.setattr(Path, "write_text", as_for_a_managed_interrupt)
    node.cgroups.make("system.slice/irqbalance.service")
    pod = await run_with_vf(node)
    assert await irqs.settled() == STEERED | {40: {4}}
    assert list((await node.reported(pod)).flags) == [
        "these interrupts cannot be moved to or from its CPUs: 40 (handler40)"
    ]
    [item] = await node.attention()
    assert item.startswith("service-degraded: irqbalance is running")

    shutil.rmtree(irqs.folder)
    await node.manager.update_allocated_resources()
    [item] = await node.attention()
    assert item.endswith("turn on the component network")


async def test_a_claimed_devices_address_comes_from_its_slice(short_tmp, kube, api_server):
    async with claims_node(short_tmp, kube, api_server) as node:
        nic = {"name": "nic", "attributes": {"resource.kubernetes.io/pciBusID": {"string": VF}}}
        pool = {"name": node.name, "generation": 1, "resourceSliceCount": 1}
        spec = {"driver": "dra.net", "nodeName": node.name, "pool": pool, "devices": [nic]}
        await kube.create(API.slices, {"metadata": {"name": node.name}, "spec": spec})
        node.configure("claims", interrupts="steer")
        irqs = Irqs(node)
        await node.start()
        device = {"driver": "dra.net", "device": "nic"}
        pod = await prepare(node, await schedule(node, user(cpu=2), cpus=(1, 2), nic=device))
        await pod.run("main")
        assert irqs.masks() == STEERED


def test_a_wide_mask_is_written_in_the_kernels_words():
    assert _to_hex(frozenset({0, 33, 95})) == "80000000,2,1"
    assert _from_hex("80000000,00000002,00000001\n") == {0, 33, 95}
