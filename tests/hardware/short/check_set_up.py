"""`vfs` and `bind` on a real card."""

import fcntl
import os
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from bayplan.common.aio.latest import Latest
from bayplan.common.settings import ServiceSettings
from bayplan.hardware.catalog import catalog
from bayplan.hardware.inventory import load_inventory
from bayplan.hardware.inventory.live import InForce
from bayplan.hardware.pci_set_up import keeper
from bayplan.hardware.pci_set_up.keeper import undo_all
from hardware.lab import PATIENCE, Card, load, sh
from testkit.devices import inventory_text
from testkit.waiting import eventually

SET_IOMMU, SET_CONTAINER, GET_DEVICE = (0x3B00 + number for number in (102, 104, 106))


def in_force(folder, *resources):
    (file := folder / "i.yaml").write_text(inventory_text(*resources))
    return InForce(load_inventory(file))


async def offers(live, resource, count):
    def ready():
        entry = live.value.entries[resource]
        assert [each.fault for each in entry.devices or ()] == [""] * count, entry
        return entry.devices

    return await eventually(ready, within=PATIENCE / 3)


@contextmanager
def opened(card):
    """As DPDK or a virtual machine has it."""
    with ExitStack() as files:
        container, group = (
            files.enter_context(open(f"/dev/vfio/{name}", "r+b", buffering=0))
            for name in ("vfio", (card.sysfs / "iommu_group").resolve().name)
        )
        fcntl.ioctl(group, SET_CONTAINER, container.fileno().to_bytes(4, "little"))
        fcntl.ioctl(container, SET_IOMMU, 1)
        name = bytearray(f"{card.address}\0".encode())
        files.callback(os.close, fcntl.ioctl(group, GET_DEVICE, name))
        yield


async def test_vfs_are_made_and_bound_on_a_card_that_is_off_and_that_is_undone(pf, tmp_path):
    load("vfio_pci", "vfio_iommu_type1")
    sh(f"ip link set {pf.interface} down")
    keys = f"physicalFunction: {pf.interface}, vfs: 2, bind: vfio-pci"
    inventory = Latest(in_force(tmp_path, f"name: a.io/vf, expose: dra, pci: {{{keys}}}"))
    settings = ServiceSettings(state_dir=tmp_path)
    async with catalog(inventory, "dra", settings, None, in_use=dict) as live:
        first, _ = await offers(live, "a.io/vf", 2)
    assert [each.driver for each in pf.vfs] == ["vfio-pci"] * 2
    for node in first.nodes:
        os.close(os.open(node.host_path, os.O_RDWR))

    [problem, _] = await undo_all(Path("/"), tmp_path, {f"pci:{first.id}": "it is held"})
    assert "it is held" in problem
    assert [each.driver for each in pf.vfs] == ["vfio-pci", "igbvf"]
    assert await undo_all(Path("/"), tmp_path, {}) == []
    assert (pf.vfs, sh(f"ip link show dev {pf.interface} up")) == ([], "")


@pytest.mark.slow
async def test_a_write_that_the_kernel_blocks_costs_only_its_resource(pf, tmp_path, monkeypatch):
    load("vfio_pci", "vfio_iommu_type1")
    monkeypatch.setattr(keeper, "BLOCKED_SECONDS", 3)
    _, other = Card.driven_by("igb")

    def asking_for(count, *more):
        keys = f"physicalFunction: '{pf.address}', vfs: {count}, bind: vfio-pci"
        return in_force(tmp_path, f"name: a.io/vf, expose: dra, pci: {{{keys}}}", *more)

    inventory, settings = Latest(asking_for(1)), ServiceSettings(state_dir=tmp_path)
    async with catalog(inventory, "dra", settings, None, in_use=dict) as live:
        await offers(live, "a.io/vf", 1)
        with opened(pf.vfs[0]):
            inventory.set(asking_for(2))
            entry = lambda: live.value.entries["a.io/vf"]  # noqa: E731
            await eventually(lambda: "has not finished" in entry().error, within=PATIENCE / 3)
            keys = f"address: '{other.address}', linkHealth: false"
            inventory.set(asking_for(2, f"name: a.io/card, expose: dra, pci: {{{keys}}}"))
            await eventually(lambda: "a.io/card" in live.value.entries)
            await offers(live, "a.io/card", 1)
        await offers(live, "a.io/vf", 2)
    assert await undo_all(Path("/"), tmp_path, {}) == []
