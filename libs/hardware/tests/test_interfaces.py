"""Network interfaces: the `net` source, and cards that are renamed, rebound or in a pod."""

import shutil
import threading
from dataclasses import dataclass

import pytest

from bayplan.common.aio.latest import Latest
from bayplan.common.errors import ConfigError
from bayplan.common.settings import ServiceSettings
from bayplan.hardware.catalog import catalog
from bayplan.hardware.device import Device
from bayplan.hardware.host import Host
from bayplan.hardware.inventory import Inventory, Resource
from bayplan.hardware.inventory.live import InForce
from bayplan.hardware.scan import scan_resource
from bayplan.hardware.sources.loans import lend, returned
from testkit.waiting import eventually

PF, VF, CAN = "0000:31:00.0", "0000:31:10.0", "0000:05:00.0"


def add(sysroot, folder, name, **files):
    for key, value in ({"operstate": "up"} | files).items():
        sysroot.write(f"{folder}/net/{name}/{key}", value)
    sysroot.link(f"/sys/class/net/{name}", f"{folder}/net/{name}")


def take_away(sysroot, name):
    shutil.rmtree(sysroot.path(str(sysroot.path(f"/sys/class/net/{name}").readlink())))
    sysroot.path(f"/sys/class/net/{name}").unlink()


def destroy(sysroot, folder):
    """The old folder is kept elsewhere, so that its inode is not used again."""
    sysroot.path(f"{folder}/net").rename(sysroot.path("/old"))


def service(sysroot, source):
    """A function that scans as a service does just after a restart."""
    resource = sysroot.scan(source).resource
    return lambda: scan_resource(resource, Host(sysroot.root, state_dir=sysroot.path("/state")))


def test_net_finds_interfaces_by_name_on_pci_or_not(sysroot):
    add(sysroot, sysroot.pci(CAN, numa=1), "can10", type=280, ifindex=7)
    add(sysroot, "/sys/devices/platform/spi0.0", "can2", type=280, flags="0x80", operstate="down")
    add(sysroot, "/sys/devices/virtual", "vcan0", type=280)
    first, second = sysroot.scan("net: can*").devices
    assert (first.id, first.numa_node, first.healthy) == ("can2", None, True)
    assert (second.numa_node, second.attributes["pciBusID"]) == (1, CAN)
    assert (second.attributes["interface"], second.attributes["kind"]) == ("can10", "can")
    assert sysroot.scan("net: eth9").notes == (
        "no interface is called eth9; found: can10, can2, vcan0",
    )
    with pytest.raises(ConfigError, match=f"both claim pci:{CAN}"):
        sysroot.scan("net: can*", "name: a.io/card, pci: {vendor: 8086}")


def test_net_leaves_the_host_what_it_uses(sysroot):
    for name in ("lo", "eth0", "eth1", "eth2"):
        add(sysroot, "/sys/devices/virtual", name, flags="0x1003")
    sysroot.touch("/sys/class/net/bonding_masters", "/sys/devices/virtual/net/eth1/upper_bond0")
    sysroot.write("/sys/devices/virtual/net/eth2/operstate", "down")
    sysroot.default_route("eth0")
    assert [(each.id, each.busy, each.fault) for each in sysroot.scan("net: '*'").devices] == [
        ("eth1", "bond0 is built on it", ""),
        ("eth2", "", "the link of eth2 is down"),
    ]
    assert sysroot.devices("net: {name: eth2, linkHealth: false}")["eth2"].healthy


def test_the_ports_of_one_function_are_separate_devices(sysroot):
    for port in range(2):
        add(sysroot, sysroot.pci(CAN), f"can{port}", dev_id=hex(port))
    assert list(sysroot.devices("net: can*")) == ["can0", "can1"]


def test_an_interface_that_is_lent_stays_listed_until_its_card_loses_it(sysroot):
    card, state = sysroot.pci(CAN), sysroot.path("/state")
    add(sysroot, card, "can0", ifindex=7)
    scan = service(sysroot, "net: can*")
    [before] = scan().devices
    lend(state, "example.com/it", before)
    take_away(sysroot, "can0")
    assert scan().devices == (before,)
    add(sysroot, card, "can9", ifindex=7)  # Its pod's namespace has ended.
    assert scan().devices == (before,)
    take_away(sysroot, "can9")
    destroy(sysroot, card)
    assert scan().devices == ()
    add(sysroot, card, "can0", ifindex=8)
    assert scan().devices[0].numbers.isdisjoint(before.numbers)
    returned(state, "example.com/it", "can0")
    assert not list(state.glob("lent-interfaces/*"))


def test_a_lent_interface_is_as_healthy_as_it_was_last_seen_in_its_pod(sysroot):
    add(sysroot, "/sys/devices/virtual", "v0")
    add(sysroot, sysroot.pci(PF), "eth0")
    for source, name in (("net: v0", "v0"), ("pci: {vendor: 8086}", "eth0")):
        scan, state = service(sysroot, source), sysroot.path("/state")
        [before] = scan().devices
        take_away(sysroot, name)
        lend(state, "example.com/it", before)
        assert [each.lost for each in scan().devices] == [False]
        lend(state, "example.com/it", before, "no-link")
        assert [each.fault for each in scan().devices] == [f"the link of {before.id} is down"]
    for source in ("net: {name: v0, linkHealth: false}", "pci: {vendor: 8086, linkHealth: false}"):
        assert [each.fault for each in service(sysroot, source)().devices] == [""]
    lend(state, "example.com/it", Device(id="v0", attributes={"interface": "v0"}), "gone")
    assert service(sysroot, "net: v0")().devices == ()


def test_only_a_can_interface_is_offered_with_a_bitrate(sysroot):
    add(sysroot, "/sys/devices/virtual", "a", type=280)
    add(sysroot, "/sys/devices/virtual", "b", type=1)
    can, other = sysroot.scan("net: {name: [a, b]}, expose: dra, network: {bitrate: 9}").devices
    assert can.healthy
    assert other.fault == "b is no CAN interface, so it cannot be given a bitrate"


@pytest.fixture
def card(sysroot):
    add(sysroot, sysroot.pci(PF, sriov_numvfs=1), "eth0")
    add(sysroot, folder := sysroot.pci(VF, physfn=PF, driver="igbvf"), "eth1")
    return folder


def test_a_vf_is_busy_while_its_interface_is_away_and_changes_when_it_is_rebound(sysroot, card):
    def vf():
        return sysroot.devices("pci: {physicalFunction: eth0}")[VF]

    free = vf()
    take_away(sysroot, "eth1")
    assert (free.busy, vf().busy) == ("", "its interface is in another network namespace")
    assert (vf().numbers, vf().healthy) == (free.numbers, True)
    destroy(sysroot, card)
    add(sysroot, card, "eth1")
    assert len(vf().numbers | free.numbers) == 2


def test_renaming_a_physical_function_unplugs_no_vf(sysroot, card):
    scan = service(sysroot, "pci: {physicalFunction: eth0}")
    assert [each.id for each in scan().devices] == [VF]
    take_away(sysroot, "eth0")
    add(sysroot, f"/sys/devices/pci0000:31/{PF}", "fabric")
    assert [each.id for each in scan().devices] == [VF]
    assert scan().notes[0].startswith("eth0 is now called fabric")


def test_a_card_that_is_chosen_by_its_interface_stays_while_that_is_in_a_pod(sysroot, card):
    scan = service(sysroot, "pci: {interface: eth1}")
    assert [each.id for each in scan().devices] == [VF]
    take_away(sysroot, "eth1")
    add(sysroot, sysroot.pci(CAN), "eth1")
    assert [each.id for each in scan().devices] == [VF]
    assert (
        "has interface eth7; found: eth0, eth1" in sysroot.scan("pci: {interface: eth7}").notes[0]
    )


def test_an_infiniband_port_that_is_down_is_a_fault(sysroot):
    state = f"{sysroot.pci(PF)}/infiniband/mlx5_0/ports/1/state"
    for text, fault in (("4: ACTIVE", ""), ("1: DOWN", "the link of mlx5_0 is down")):
        sysroot.write(state, text)
        assert sysroot.devices("pci: {vendor: 8086}")[PF].fault == fault


def test_a_vfio_function_has_its_iommufd_nodes_where_the_kernel_makes_them(sysroot):
    for n, address in enumerate([PF, VF]):
        folder = sysroot.pci(address, driver="vfio-pci", group=n)
        sysroot.touch(f"{folder}/vfio-dev/vfio{n}/dev", f"/dev/vfio/{n}", "/dev/vfio/vfio")

    def nodes():
        return [[n.host_path for n in e.nodes] for e in sysroot.scan("pci: {class: 02}").devices]

    assert nodes()[1] == ["/dev/vfio/1", "/dev/vfio/vfio"]
    sysroot.touch("/dev/iommu", "/dev/vfio/devices/vfio0", "/dev/vfio/devices/vfio1")
    assert nodes()[1] == ["/dev/vfio/1", "/dev/vfio/vfio", "/dev/vfio/devices/vfio1", "/dev/iommu"]


async def test_a_device_that_moves_between_resources_is_never_claimed_by_both(sysroot):
    bound, second_has_looked = ["first"], threading.Event()

    @dataclass(frozen=True)
    class ByDriver:
        driver: str

        def scan(self, host):
            host.names("/dev")
            if bound == ["second"] and self.driver == "first":
                second_has_looked.wait(30)
                threading.Event().wait(0.2)  # It is the slower of the two.
            elif bound == ["second"]:
                second_has_looked.set()
            return [Device(id="vf", hardware=frozenset([VF]))] * (bound == [self.driver])

    resources = tuple(Resource(name=f"a.io/{e}", source=ByDriver(e)) for e in ("first", "second"))
    inventory, settings = (
        Latest(InForce(Inventory(resources))),
        ServiceSettings(sysroot=sysroot.root),
    )
    async with catalog(inventory, "device-plugin", settings, None) as live:
        await eventually(lambda: live.value.entries["a.io/first"].devices)
        bound[0] = "second"
        sysroot.touch("/dev/changed")
        moved = await live.until(lambda now: now.entries["a.io/second"].devices)
        assert moved.entries["a.io/second"].devices[0].fault == ""


def test_a_program_that_takes_its_usb_device_from_the_driver_has_lost_nothing(sysroot):
    sysroot.plug("1-2", 7)
    keys = "usb: {vendor: 1a86, nodes: [hidraw%s], containerPath: /dev/ups}"
    [with_raw], [without] = (sysroot.scan(keys % more).devices for more in (", usb", ""))
    assert (with_raw.healthy, with_raw.lost, without.lost) == (False, False, True)
