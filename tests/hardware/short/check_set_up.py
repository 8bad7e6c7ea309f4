"""`vfs` and `bind` on a real card."""

import os
from pathlib import Path

from bayplan.common.aio.latest import Latest
from bayplan.common.settings import ServiceSettings
from bayplan.hardware.catalog import catalog
from bayplan.hardware.inventory import load_inventory
from bayplan.hardware.inventory.live import InForce
from bayplan.hardware.pci_set_up.keeper import undo_all
from hardware.lab import PATIENCE, load, sh
from testkit.devices import inventory_text
from testkit.waiting import eventually


async def test_vfs_are_made_and_bound_on_a_card_that_is_off_and_that_is_undone(pf, tmp_path):
    load("vfio_pci", "vfio_iommu_type1")
    sh(f"ip link set {pf.interface} down")
    keys = f"physicalFunction: {pf.interface}, vfs: 2, bind: vfio-pci"
    (file := tmp_path / "i.yaml").write_text(
        inventory_text(f"name: a.io/vf, expose: dra, pci: {{{keys}}}")
    )
    inventory, settings = Latest(InForce(load_inventory(file))), ServiceSettings(state_dir=tmp_path)
    async with catalog(inventory, "dra", settings, None, in_use=dict) as live:

        def ready():
            entry = live.value.entries["a.io/vf"]
            assert [each.fault for each in entry.devices or ()] == ["", ""], entry
            return entry.devices

        first, _ = await eventually(ready, within=PATIENCE / 3)
    assert [each.driver for each in pf.vfs] == ["vfio-pci"] * 2
    for node in first.nodes:
        os.close(os.open(node.host_path, os.O_RDWR))

    [problem, _] = await undo_all(Path("/"), tmp_path, {f"pci:{first.id}": "it is held"})
    assert "it is held" in problem
    assert [each.driver for each in pf.vfs] == ["vfio-pci", "igbvf"]
    assert await undo_all(Path("/"), tmp_path, {}) == []
    assert (pf.vfs, sh(f"ip link show dev {pf.interface} up")) == ([], "")
