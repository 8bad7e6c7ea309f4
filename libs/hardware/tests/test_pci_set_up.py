"""`vfs` and `bind`, on a made-up sysfs whose writes act as the kernel's do."""

import errno
from contextlib import asynccontextmanager

import pytest

from bayplan.common.aio.latest import Latest
from bayplan.common.errors import ConfigError
from bayplan.common.settings import ServiceSettings
from bayplan.hardware.catalog import catalog
from bayplan.hardware.host import Host
from bayplan.hardware.inventory import load_inventory
from bayplan.hardware.inventory.live import InForce
from bayplan.hardware.pci_set_up import changes, keeper
from bayplan.hardware.sources.pci_function import Function
from testkit.devices import inventory_text
from testkit.sriov import DEVICES, PF, VFS, SriovCard
from testkit.waiting import eventually


class Kernel(SriovCard):
    def __init__(self, sysroot):
        super().__init__(sysroot)
        self.in_use, self.state = {}, sysroot.path("/state")

    @asynccontextmanager
    async def serving(self, keys, *more):
        file = self.sysroot.path("/inventory.yaml")
        file.write_text(inventory_text(f"name: a.io/vf, expose: dra, pci: {{{keys}}}", *more))
        settings = ServiceSettings(sysroot=self.sysroot.root, state_dir=self.state)
        inventory = Latest(InForce(load_inventory(file)))
        async with catalog(inventory, "dra", settings, None, in_use=lambda: self.in_use) as live:
            self.live = live
            yield

    async def offers(self, count):
        await eventually(lambda: [e.fault for e in self.entry.devices or ()] == [""] * count)

    async def says(self, text):
        await eventually(lambda: text in self.entry.error)

    @property
    def entry(self):
        return self.live.value.entries["a.io/vf"]

    def records(self):
        return changes.records(Host(state_dir=self.state)).load()

    async def clean_up(self):
        return await keeper.undo_all(self.sysroot.root, self.state, self.in_use)


@pytest.fixture
def kernel(sysroot, monkeypatch):
    kernel = Kernel(sysroot)
    monkeypatch.setattr(changes, "write", kernel.write)
    monkeypatch.setattr(keeper, "LOOK_SECONDS", 0.05)
    monkeypatch.setattr("bayplan.hardware.catalog.follower.POLL_SECONDS", 0.05)
    yield kernel
    kernel.unblocked.set()


async def test_vfs_are_made_and_bound_once_and_cleanup_undoes_it(kernel):
    for _ in range(2):
        async with kernel.serving("physicalFunction: eth0, vfs: 2, bind: vfio-pci"):
            await kernel.offers(2)
    assert (kernel.drivers(), kernel.writes.count("sriov_numvfs")) == (["vfio-pci"] * 2, 1)
    assert kernel.read(f"{PF}/net/eth0/flags") == "0x1003"
    kernel.in_use = {f"pci:{VFS[1]}": "a pod holds it"}
    assert f"of its VF {VFS[1]}, a pod holds it" in (await kernel.clean_up())[0]
    assert kernel.drivers() == ["igbvf", "vfio-pci"]
    kernel.in_use = {}
    assert await kernel.clean_up() == []
    assert (kernel.drivers(), kernel.read(f"{PF}/net/eth0/flags")) == ([], "0x1002")
    assert not list(kernel.state.glob("pci-changes/*.json"))


@pytest.mark.parametrize(
    ("edit", "after"), [("vfs: 3", ["igbvf"] * 3), ("vfs: 1, bind: vfio-pci", ["vfio-pci"])]
)
async def test_an_edit_waits_for_the_holder(kernel, edit, after):
    async with kernel.serving("physicalFunction: eth0, vfs: 1"):
        await kernel.offers(1)
    kernel.in_use, kernel.writes = {f"pci:{VFS[0]}": "a pod holds it"}, []
    async with kernel.serving(f"physicalFunction: eth0, {edit}"):
        await kernel.says("a pod holds it")
        assert [(each.healthy, each.lost) for each in kernel.entry.devices] == [(False, False)]
        assert kernel.writes == []
        kernel.in_use = {}
        await kernel.offers(len(after))
        await eventually(lambda: not kernel.entry.error)
    assert kernel.drivers() == after


async def test_someone_elses_vfs_are_left_as_they_are(kernel):
    kernel.make_vfs(3)
    async with kernel.serving("physicalFunction: eth0, vfs: 2, bind: vfio-pci"):
        await kernel.says("it has 3, which bayplan did not make")
    assert kernel.writes == []
    async with kernel.serving("physicalFunction: eth0, vfs: 3, bind: vfio-pci"):
        await kernel.offers(3)
    assert await kernel.clean_up() == []
    assert kernel.drivers() == ["igbvf"] * 3


@pytest.mark.parametrize(
    ("files", "keys", "reason"),
    [
        ({}, "physicalFunction: eth0, vfs: 9", "it can have at most 4"),
        ({}, "interface: eth0, bind: absent", "that driver is not loaded"),
        ({"class": "0x010802"}, "interface: eth0, bind: vfio-pci", "a disk controller"),
        ({"boot_vga": "1"}, "interface: eth0, bind: vfio-pci", "the host's display"),
        ({"net/eth0/upper_br0": ""}, "interface: eth0, bind: vfio-pci", "br0 is built on eth0"),
    ],
)
async def test_what_is_in_the_way_is_named(kernel, sysroot, files, keys, reason):
    for name, text in files.items():
        sysroot.write(f"{DEVICES}/{PF}/{name}", text)
    async with kernel.serving(keys):
        await kernel.says(reason)
    assert kernel.writes == []


async def test_a_driver_that_refuses_leaves_the_function_as_it_was(kernel, sysroot):
    sysroot.touch("/sys/bus/pci/drivers/picky/unbind")
    async with kernel.serving("physicalFunction: eth0, vfs: 1, bind: picky"):
        await kernel.says("picky did not take it")
    assert (kernel.drivers(), kernel.read(f"{VFS[0]}/driver_override")) == (["igbvf"], "")


async def test_without_the_component_it_says_so_and_owns_nothing(kernel):
    kernel.error = errno.EROFS
    async with kernel.serving("physicalFunction: eth0, vfs: 2"):
        await kernel.says("install the `network` component")
    kernel.make_vfs(2)
    assert await kernel.clean_up() == []
    assert len(kernel.drivers()) == 2


async def test_a_write_that_blocks_costs_only_its_resource(kernel, sysroot, monkeypatch):
    monkeypatch.setattr(keeper, "BLOCKED_SECONDS", 0.2)
    kernel.unblocked.clear()
    other = "name: a.io/other, expose: dra, pci: {vendor: 10de}"
    async with kernel.serving("physicalFunction: eth0, vfs: 2", other):
        await kernel.says("the kernel has not finished")
        sysroot.pci("0000:41:00.0", vendor="0x10de")
        await eventually(lambda: kernel.live.value.entries["a.io/other"].devices)
    async with kernel.serving("physicalFunction: eth0, vfs: 2"):
        await kernel.says(f"an earlier change to {PF} has not finished")
        kernel.unblocked.set()
        await kernel.offers(2)
    assert kernel.writes.count("sriov_numvfs") == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("pci: {physicalFunction: eth0, vfs: 2}", "need expose: dra"),
        ("expose: dra, pci: {vendor: 8086, vfs: 2}", "vfs needs physicalFunction"),
        ("expose: dra, pci: {vendor: 8086, bind: vfio-pci}", "bind needs address"),
        ("expose: dra, pci: {device: 1, driver: a, bind: b}", "remove the key 'driver'"),
        ("expose: dra, pci: {device: 1, bind: ../a}", "is not a driver's name"),
    ],
)
def test_keys_that_cannot_work_are_refused(sysroot, keys, message):
    with pytest.raises(ConfigError, match=message):
        sysroot.scan(keys)


async def test_a_write_that_has_no_effect_is_not_repeated_at_once(kernel):
    kernel.make_vfs = lambda count: None
    async with kernel.serving("physicalFunction: eth0, vfs: 2"):
        await kernel.says("to no effect")
    assert kernel.writes.count("sriov_numvfs") == 1


async def test_a_card_that_takes_a_bound_cards_name_is_left_alone(kernel, sysroot):
    kernel.make_vfs(2)
    first, second = (sysroot.path(f"{DEVICES}/{vf}/net") for vf in VFS[:2])
    (first / "eth1").mkdir(parents=True)
    async with kernel.serving("interface: eth1, bind: vfio-pci"):
        await kernel.offers(1)
    first.rename(second)
    async with kernel.serving("interface: eth1, bind: vfio-pci"):
        await kernel.offers(1)
        assert kernel.entry.devices[0].id == VFS[0]
    assert kernel.drivers() == ["vfio-pci", "igbvf"]


async def test_the_uplink_is_not_bound_while_its_route_is_away(kernel, sysroot):
    other = "0000:41:00.0"
    sysroot.pci(other, driver="igb", driver_override="", net={"eth1": "up"})
    sysroot.write(f"{DEVICES}/{PF}/driver_override", "")
    sysroot.default_route("eth0")
    kernel.in_use = {f"pci:{other}": "a pod holds it"}
    async with kernel.serving("device: '1520', bind: vfio-pci"):
        await kernel.says("a pod holds it")
        sysroot.default_route()
        # The second of these comes from a look that began with no route.
        for holder in ("another pod", "a third pod"):
            kernel.in_use = {f"pci:{other}": holder}
            await kernel.says(holder)
    assert kernel.writes == []


@pytest.mark.parametrize("boot", ["this", "the next"])
async def test_nor_by_a_driver_that_starts_while_the_route_is_away(
    kernel, sysroot, monkeypatch, boot
):
    sysroot.pci("0000:41:00.0", driver="igb", driver_override="", net={"eth1": "up"})
    sysroot.write(f"{DEVICES}/{PF}/driver_override", "")
    sysroot.default_route("eth0")
    kernel.in_use = {"pci:0000:41:00.0": "a pod holds it"}
    for _ in range(2):
        async with kernel.serving("device: '1520', bind: vfio-pci"):
            await kernel.says("a pod holds it")
        sysroot.default_route()
        if boot == "the next":
            monkeypatch.setattr("bayplan.hardware.this_boot.boot_id", lambda: boot)
    assert kernel.writes == []


async def test_a_driver_that_died_before_it_switched_the_card_on_does_that_once(
    kernel, sysroot, monkeypatch
):
    def die_at_the_switch(host, path, text):
        if path.endswith("flags"):
            raise SystemExit
        kernel.write(host, path, text)

    monkeypatch.setattr(changes, "write", die_at_the_switch)
    with pytest.raises(SystemExit):
        changes.make_vfs(Function(Host(sysroot.root, state_dir=kernel.state), PF), 2)
    monkeypatch.setattr(changes, "write", kernel.write)
    async with kernel.serving("physicalFunction: eth0, vfs: 2"):
        await eventually(lambda: kernel.read(f"{PF}/net/eth0/flags") == "0x1003")
        await eventually(lambda: not any(e.to_raise for e in kernel.records().values()))
    sysroot.write(f"{DEVICES}/{PF}/net/eth0/flags", "0x1002")  # As an operator may.
    async with kernel.serving("physicalFunction: eth0, vfs: 2, bind: vfio-pci"):
        await eventually(lambda: kernel.drivers() == ["vfio-pci"] * 2)
    assert (kernel.writes.count("sriov_numvfs"), kernel.writes.count("flags")) == (1, 1)


async def test_a_controller_with_the_uplink_behind_it_is_not_bound(kernel, sysroot):
    folder = sysroot.pci("0000:41:00.0", driver="xhci_hcd", **{"class": "0x0c0330"})
    sysroot.write(f"{folder}/usb1/1-1/1-1:1.0/net/enx0/operstate", "up")
    sysroot.link("/sys/class/net/enx0", f"{folder}/usb1/1-1/1-1:1.0/net/enx0")
    sysroot.default_route("enx0")
    async with kernel.serving("address: '0000:41:00.0', bind: vfio-pci"):
        await eventually(lambda: kernel.entry.error)
        assert "enx0 carries the node's default route" in kernel.entry.error
    assert kernel.writes == []


@pytest.mark.parametrize("user", ["default route", "bridge", "other VFs"])
async def test_cleanup_leaves_on_an_interface_that_has_come_into_use(kernel, sysroot, user):
    async with kernel.serving("physicalFunction: eth0, vfs: 2"):
        await kernel.offers(2)
    if user == "default route":
        sysroot.default_route("eth0")
    elif user == "bridge":
        sysroot.touch(f"{DEVICES}/{PF}/net/eth0/upper_br0")
    else:
        kernel.make_vfs(3)
    assert await kernel.clean_up() == []
    assert kernel.read(f"{PF}/net/eth0/flags") == "0x1003"


@pytest.mark.parametrize(("vfs", "outlook"), [(2, "makes 2"), (9, "cannot make 9: it can have at")])
def test_a_scan_promises_only_vfs_that_can_be_made(kernel, sysroot, vfs, outlook):
    entry = sysroot.scan(f"expose: dra, pci: {{physicalFunction: eth0, vfs: {vfs}}}")
    assert f"has 0 VFs; the DRA driver {outlook}" in entry.notes[0]
