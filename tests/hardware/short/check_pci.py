"""An igb card's VFs, as interfaces and through VFIO."""

import os
from pathlib import Path

from hardware.lab import qmp
from hardware.plugin import offering, sees

VF, VFIO = "example.com/vf", "example.com/vfio"


async def test_vfs_are_on_their_numa_node_and_follow_the_cable_and_the_driver(pf):
    first, second = pf.make_vfs(2)
    async with offering(
        f"name: {VF}, pci: {{physicalFunction: {pf.interface}, driver: igbvf}}",
        f"name: {VFIO}, pci: {{physicalFunction: {pf.interface}, driver: vfio-pci}}",
    ) as kubelet:
        plugin = await sees(kubelet, VF, {first.address: True, second.address: True})
        assert [node.ID for each in plugin.lists[-1] for node in each.topology.nodes] == [1, 1]

        second.bind("vfio-pci")
        await sees(kubelet, VF, {first.address: True})
        plugin = await sees(kubelet, VFIO, {second.address: True})
        group = Path("/dev/vfio", (second.sysfs / "iommu_group").resolve().name)
        given = {Path(node.host_path) for node in (await plugin.allocate(second.address)).devices}
        assert given >= {group, Path("/dev/vfio/vfio")}
        os.close(os.open(group, os.O_RDWR))

        qmp("set_link", name="pf", up=False)
        try:
            await sees(kubelet, VF, {first.address: False})
        finally:
            qmp("set_link", name="pf", up=True)
        await sees(kubelet, VF, {first.address: True})
