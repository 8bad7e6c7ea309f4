"""The driver makes VFs and binds them, but never under a claim."""

from bayplan.dra_driver.offer import device_name
from bayplan.dra_driver.service import clean_up
from bayplan.dra_driver.settings import Settings
from bayplan.hardware.pci_set_up import changes, keeper
from testkit.devices import Sysroot
from testkit.sriov import VFS, SriovCard
from testkit.waiting import eventually

NAMES = [device_name("example.com/vf", address) for address in VFS]


def vfs(**keys):
    return {"name": "example.com/vf", "pci": {"physicalFunction": "eth0", **keys}}


async def test_neither_an_edit_nor_cleanup_changes_a_vf_that_a_claim_holds(rig, monkeypatch):
    card = SriovCard(Sysroot(rig.folder / "host"))
    monkeypatch.setattr(changes, "write", card.write)
    monkeypatch.setattr(keeper, "LOOK_SECONDS", 0.1)
    monkeypatch.setattr("bayplan.hardware.catalog.follower.POLL_SECONDS", 0.1)
    settings = Settings(**rig.flags())

    async def names_the_claim():
        assert any("holder holds it" in each for each in await rig.problems())
        return True

    rig.offer(vfs(vfs=2))
    async with rig.driver() as driver:
        await rig.until_published(*NAMES[:2])
        claim = await rig.claim(NAMES[0], name="holder")
        await driver.prepare(claim)
        rig.offer(vfs(vfs=3, bind="vfio-pci"))
        await eventually(names_the_claim)
    [problem] = await clean_up(settings)
    assert "holder holds it" in problem
    assert card.drivers() == ["igbvf"] * 2

    async with rig.driver() as driver:
        await driver.unprepare(claim)
        await rig.until_published(*NAMES[:3])
        assert card.drivers() == ["vfio-pci"] * 3
    assert (await clean_up(settings), card.drivers()) == ([], [])
