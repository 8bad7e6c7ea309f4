"""The driver makes VFs and binds them, but never under a claim."""

from bayplan.dra_driver.offer import device_name
from bayplan.dra_driver.service import clean_up
from bayplan.dra_driver.settings import Settings
from bayplan.hardware import this_boot
from bayplan.hardware.host import Host
from bayplan.hardware.pci_set_up import changes, keeper
from bayplan.hardware.sources.pci_function import Function
from testkit.devices import Sysroot
from testkit.sriov import VFS, SriovCard
from testkit.waiting import eventually

NAMES = [device_name("example.com/vf", address) for address in VFS]


def vfs(**keys):
    return {"name": "example.com/vf", "pci": {"physicalFunction": "eth0", **keys}}


async def test_after_a_reboot_a_held_vf_is_bound_again_before_its_pod_starts(rig, monkeypatch):
    card = SriovCard(Sysroot(rig.folder / "host"))
    monkeypatch.setattr(changes, "write", card.write)
    monkeypatch.setattr(keeper, "LOOK_SECONDS", 0.1)
    monkeypatch.setattr("bayplan.hardware.catalog.follower.POLL_SECONDS", 0.1)
    rig.offer(vfs(vfs=1, bind="vfio-pci"))
    async with rig.driver() as driver:
        await rig.until_published(NAMES[0])
        await driver.prepare(claim := await rig.claim(NAMES[0]))

    # The VF is there again, on the kernel's own driver, when kubelet calls.
    monkeypatch.setattr(this_boot, "boot_id", lambda: "the next")
    host = Host(rig.folder / "host")
    changes._rebind(Function(host, VFS[0]), "")
    assert card.drivers() == ["igbvf"]
    with monkeypatch.context() as stalled:
        stalled.setattr(keeper, "_wishes", lambda *_: [])
        async with rig.driver() as driver:
            assert "it is not bound to vfio-pci yet" in await driver.refusal(claim)
    async with rig.driver() as driver:
        await rig.until_published(NAMES[0])
        _, nodes = rig.container(await driver.prepare(claim))
    assert card.drivers() == ["vfio-pci"]
    assert "/dev/vfio/vfio" in nodes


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
