"""A VF whose interface is in another network namespace: with a holder, and without."""

import shutil

from bayplan.dra_driver.offer import device_name
from testkit.devices import Sysroot
from testkit.waiting import eventually

VF = "0000:31:10.0"
NAME = device_name("example.com/vf", VF)


async def test_a_rebind_is_told_to_the_holder_and_a_stranger_keeps_the_vf_off_offer(
    rig, monkeypatch
):
    monkeypatch.setattr("bayplan.hardware.catalog.follower.POLL_SECONDS", 0.1)
    machine = Sysroot(rig.dev.parent)
    interfaces = machine.path(machine.pci(VF, driver="igbvf", net={"eth1": "up"})) / "net"
    rig.offer({"name": "example.com/vf", "pci": {"driver": "igbvf"}})

    async def told():
        return [(each.kind, each.message) for each in (await rig.whole_report()).attention]

    async def is_published_without_its_interface():
        device = (await rig.published())[NAME]
        return "interface" not in device["attributes"] and "taints" not in device

    async with rig.driver() as driver:
        await rig.until_published(NAME)
        claim = await rig.claim(NAME, name="user", pods=[await rig.pod("user", ["user"])])
        await driver.prepare(claim)
        shutil.rmtree(interfaces / "eth1")  # A CNI plugin moves it into the pod.
        await eventually(is_published_without_its_interface)
        assert await told() == []

        interfaces.rename(machine.path("/old"))
        machine.pci(VF, driver="igbvf", net={"eth1": "up"})
        [(kind, message)] = await eventually(told)
        assert (kind, "its interface has left the pod" in message) == ("dead-device-node", True)

        await driver.unprepare(claim)
        shutil.rmtree(interfaces / "eth1")
        await rig.until_published()
        assert "another network namespace" in await driver.refusal(await rig.claim(NAME))
