"""The paths, usb, pci and count sources, and a user's own, on made-up and captured machines."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest

from bayplan.common.errors import ConfigError
from bayplan.hardware.device import DeviceNode, Mount, container_env
from testkit.devices import Sysroot

PF = "0000:3b:00.0"


def inside(device):
    return {node.container_path: node.host_path for node in device.nodes}


def test_each_match_of_a_glob_is_a_device(sysroot):
    sysroot.touch("/dev/ttyUSB10", "/dev/ttyUSB2", "/dev/ttyS0")
    devices = sysroot.devices("paths: [{path: /dev/ttyUSB*, containerPath: /io/, permissions: r}]")
    assert list(devices) == ["ttyUSB2", "ttyUSB10"]
    assert devices["ttyUSB2"].nodes == (DeviceNode("/dev/ttyUSB2", "/io/ttyUSB2", "r"),)


def test_a_symlink_names_the_device_and_stays_inside_the_sysroot(sysroot):
    long = "usb-ITead_Sonoff_Zigbee_3.0_USB_Dongle_Plus_{}-if00-port0"
    sysroot.touch("/dev/ttyUSB0", "/dev/ttyUSB1")
    sysroot.link(f"/dev/serial/by-id/{long.format('a')}", "../../ttyUSB0")
    sysroot.link(f"/dev/serial/by-id/{long.format('b')}", "/dev/ttyUSB1")
    sysroot.link("/dev/serial/by-id/outside", "/dev/null")
    sysroot.link("/dev/serial/by-id/loop", "loop/again")
    entry = sysroot.scan("paths: [/dev/serial/by-id/*, /dev/ttyUSB0], replicas: 100")
    assert [set(each.hardware) for each in entry.devices] == [{"/dev/ttyUSB0"}, {"/dev/ttyUSB1"}]
    assert all(len(f"{each.id}::99999") <= 63 for each in entry.devices)
    assert "ttyUSB0 is left out: it shares hardware with" in entry.notes[0]


def test_a_folder_is_one_device(sysroot):
    sysroot.touch("/dev/dri/card0", "/dev/dri/renderD128")
    sysroot.link("/dev/dri/by-path/pci-card", "../card0")
    assert inside(sysroot.devices("paths: {path: /dev/dri, containerPath: /gpu}")["dri"]) == {
        "/gpu/card0": "/dev/dri/card0",
        "/gpu/renderD128": "/dev/dri/renderD128",
    }


def test_a_group_pairs_by_what_the_wildcards_matched(sysroot):
    sysroot.touch("/dev/controlC0", "/dev/controlC1", "/dev/pcmC1D0c", "/dev/timer", "/fw/a")
    entry = sysroot.scan(
        "paths: {group: [/dev/controlC*, /dev/pcmC*D0c, {path: /dev/timer, shared: true}, "
        "{path: /dev/midi*, optional: true}, {path: /fw, mount: true, readOnly: true}]}"
    )
    [device] = entry.devices
    assert list(inside(device)) == ["/dev/controlC1", "/dev/pcmC1D0c", "/dev/timer"]
    assert device.mounts == (Mount("/fw", "/fw", read_only=True),)
    assert device.hardware == {"/dev/controlC1", "/dev/pcmC1D0c"}
    assert entry.notes[0].startswith("/dev/controlC0 has no partner in /dev/pcmC*D0c")


def test_unrelated_names_pair_in_order(sysroot):
    sysroot.touch("/dev/card0", "/dev/card1", "/dev/renderD128", "/dev/renderD129")
    devices = sysroot.devices("paths: {group: [/dev/card*, /dev/renderD*]}")
    assert list(inside(devices["card1"])) == ["/dev/card1", "/dev/renderD129"]


def test_an_uneven_group_says_what_it_dropped_or_guessed(sysroot):
    sysroot.touch("/dev/kfd", "/dev/renderD128", "/dev/renderD129")
    [note] = sysroot.scan("paths: {group: [/dev/kfd, /dev/renderD*]}").notes[:1]
    assert note.startswith("/dev/renderD129 is left out: it has no partner in /dev/kfd")
    shared = sysroot.scan("paths: {group: [{path: /dev/kfd, shared: true}, /dev/renderD*]}")
    assert (len(shared.devices), shared.notes) == (2, ())
    sysroot.touch(
        "/dev/controlC0", "/dev/controlC1", *(f"/dev/pcmC{n}" for n in ("0a", "0b", "1a"))
    )
    assert (
        "paired in order" in sysroot.scan("paths: {group: [/dev/controlC*, /dev/pcmC*]}").notes[1]
    )


def test_a_folder_of_symlinks_says_what_to_write(sysroot):
    sysroot.touch("/dev/ttyUSB0")
    sysroot.link("/dev/serial/by-id/stick", "../../ttyUSB0")
    assert "write /dev/serial/by-id/*" in sysroot.scan("paths: /dev/serial/by-id").notes[0]


def test_an_optional_path_does_not_change_the_id(sysroot):
    group = "paths: {group: [{path: /dev/extra, optional: true}, /dev/main]}"
    assert sysroot.scan(group).notes == ("nothing matches /dev/main",)
    for path, count in (("/dev/main", 1), ("/dev/extra", 2)):
        sysroot.touch(path)
        assert len(sysroot.devices(group)["main"].nodes) == count


def test_a_node_has_its_pci_devices_locality(sysroot):
    try:
        os.mknod(sysroot.path("/dev/accel0"), 0o020600, os.makedev(1, 3))
    except PermissionError:
        pytest.skip("making a device node needs root")
    sysroot.link("/sys/dev/char/1:3", f"{sysroot.pci(PF, numa=1)}/accel/accel0")
    device = sysroot.devices("paths: /dev/accel*")["accel0"]
    assert (device.numa_node, device.attributes["pcieRoot"]) == (1, "pci0000:3b")


def test_a_resource_adds_variables_and_attributes(sysroot):
    sysroot.touch("/dev/a0", "/dev/a1")
    added = "attributes: {rack: 7}, env: {AT: '{path}', 'ID_{index}': '{id}@{rack}{x}', ON: 1}"
    assert container_env(sysroot.devices(f"paths: /dev/a*, {added}").values()) == {
        "AT": "/dev/a0,/dev/a1",
        "ID_0": "a0@7{x}",
        "ID_1": "a1@7{x}",
        "ON": "1",
    }


def test_usb_gives_the_nodes_of_its_drivers(sysroot):
    below = ["tty/ttyACM0", "0003:046D:0825.0001/hidraw/hidraw3", "video4linux/video0"]
    sysroot.pci("0000:00:14.0", numa=1)
    sysroot.plug("1-2", 12, ids="046d:0825", serial="S1", below=below)
    sysroot.plug("1-3", 13, ids="046d:0826")
    [device] = sysroot.devices("usb: {vendor: 046d, product: 0825}").values()
    assert (device.id, device.numa_node, device.healthy) == ("046d-0825-S1", 1, True)
    assert list(inside(device)) == [
        *("/dev/ttyACM0", "/dev/hidraw3", "/dev/video0", "/dev/bus/usb/001/012")
    ]
    only = sysroot.devices("usb: {vendor: 046d, serial: S1, nodes: video, containerPath: /dev/cam}")
    assert inside(only["046d-0825-S1"]) == {"/dev/cam": "/dev/video0"}
    assert sysroot.scan("usb: {vendor: 1a86}").notes == (
        "no USB device matches; plugged in: 046d:0825 S1, 046d:0826",
    )


def test_usb_goes_by_port_without_a_serial_of_its_own(sysroot):
    for number, serial in enumerate(["", "0001", "0001", "A"], 1):
        sysroot.plug(f"1-{number}", number, serial=serial)
    ids = [f"1a86-7523-{name}" for name in ("port-1-1", "port-1-2", "port-1-3", "A")]
    assert list(sysroot.devices("usb: {vendor: 1a86}")) == ids
    sysroot.unplug("1-1", "/dev/bus/usb/001/001")
    sysroot.plug("1-1", 9)
    assert inside(sysroot.devices("usb: {vendor: 1a86}")[ids[0]]).keys() == {"/dev/bus/usb/001/009"}


def test_a_stick_waits_for_its_driver(sysroot):
    sysroot.plug("1-2", 7)
    [device] = sysroot.scan("usb: {vendor: 1a86, containerPath: /dev/zigbee}").devices
    assert device.fault.endswith("is its driver loaded?")


@pytest.fixture
def nic(sysroot):
    """A physical function with one VF for VFIO and one for the kernel."""
    sysroot.pci(PF, device="0x1521", driver="igb", sriov_numvfs=2, net={"eth0": "up"})
    sysroot.pci("0000:3b:10.0", driver="vfio-pci", group=40, physfn=PF, numa=1)
    sysroot.pci("0000:3b:10.1", driver="igbvf", physfn=PF, net={"eth0v1": "down"})
    return sysroot


@pytest.mark.parametrize(
    ("keys", "functions"),
    [
        ("vendor: 8086", ["10.0", "10.1"]),
        ("vendor: 0x8086, driver: vfio-pci", ["10.0"]),
        ("class: 02, device: [1520, 154c]", ["10.0", "10.1"]),
        ("physicalFunction: eth0, driver: igbvf", ["10.1"]),
        ("physicalFunction: '3B:00.0'", ["10.0", "10.1"]),
        ("address: '3b:00.0'", ["00.0"]),
        ("class: 0300", []),
    ],
)
def test_pci_selects(nic, keys, functions):
    assert list(nic.devices(f"pci: {{{keys}}}")) == [f"0000:3b:{each}" for each in functions]


def test_pci_says_which_key_failed(nic):
    assert nic.scan("pci: {device: 1520, driver: vfio}").notes == (
        "no PCI device that fits the other keys has driver vfio; found: igbvf, vfio-pci",
    )


def test_vfs_have_their_group_their_place_and_their_parents_link(nic):
    vfio, kernel = nic.scan("pci: {device: 1520}").devices
    assert list(inside(vfio)) == ["/dev/vfio/40", "/dev/vfio/vfio"]
    assert (vfio.numa_node, kernel.numa_node) == (1, None)
    assert (kernel.attributes["interface"], kernel.attributes["pfInterface"]) == ("eth0v1", "eth0")
    assert kernel.healthy

    shutil.rmtree(nic.path("/sys/bus/pci/devices/0000:3b:10.1/net"))  # A pod has taken it.
    assert nic.devices("pci: {physicalFunction: eth0}")[kernel.id].healthy

    nic.pci(PF, device="0x1521", net={"eth0": "down"})
    faults = {each.fault for each in nic.scan("pci: {device: 1520}").devices}
    assert faults == {"the link of eth0 is down"}
    assert all(each.healthy for each in nic.scan("pci: {device: 1520, linkHealth: no}").devices)


@pytest.mark.parametrize(("flags", "healthy"), [("0x1002", True), ("0x1003", False)])
def test_a_whole_nic_is_at_fault_only_if_it_is_switched_on(sysroot, flags, healthy):
    sysroot.write(f"{sysroot.pci(PF, net={'eth0': 'down'})}/net/eth0/flags", flags)
    assert sysroot.devices("pci: {vendor: 8086}")[PF].healthy == healthy


def test_vfio_needs_an_iommu_group_of_its_own(sysroot):
    for function, group in enumerate([5, 5, None]):
        sysroot.pci(f"0000:3b:00.{function}", driver="vfio-pci", group=group)
    entry = sysroot.scan("pci: {driver: vfio-pci}")
    assert [each.fault[:21] for each in entry.devices] == ["", "it has no IOMMU group"]
    assert entry.notes == (f"0000:3b:00.1 is left out: it shares hardware with {PF}",)


def captured(path, into):
    with tarfile.open(path) as archive:
        wanted = (each for each in archive if "/pci" in each.name)
        archive.extractall(into, wanted, filter="data")
    return Sysroot(next(into.glob("**/sys")).parent)


def test_a_captured_machines_vfs(shared_data, tmp_path):
    machine = captured(shared_data / "machines/intel-2s-sriov-vfs.tar.gz", tmp_path)
    devices = machine.scan("pci: {vendor: 8086, device: 1520}").devices
    assert [(each.healthy, each.attributes["pcieRoot"]) for each in devices] == [
        (True, "pci0000:00")
    ] * 8


def test_a_captured_machines_infiniband(shared_data, tmp_path):
    machine = captured(shared_data / "machines/intel-2s-infiniband.tar.bz2", tmp_path)
    [device] = machine.scan("pci: {vendor: 15b3}").devices
    assert (device.id, device.numa_node) == ("0000:82:00.0", 1)
    assert json.loads(device.env["PCIDEVICE_EXAMPLE_COM_IT_INFO"])[device.id]["rdma"] == {
        "rdma_dev": "mlx4_0",
        "uverbs": "/dev/infiniband/uverbs0",
        "umad": "/dev/infiniband/umad0",
        "issm": "/dev/infiniband/issm0",
    }


def test_a_count_is_named_as_azure_names_it_and_is_never_a_false_zero(sysroot):
    devices = sysroot.devices("count: 3")
    assert container_env([devices["NIC-2"], devices["NIC-0"]]) == {
        "NIC-0": "NIC-2",
        "NIC-1": "NIC-0",
    }
    assert sysroot.scan("count: 0").devices == ()
    assert sysroot.scan("count: nodeinfo").devices is None


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(line, folder=tmp_path):
        (tmp_path / "mine-1.dist-info").mkdir()
        (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
        (tmp_path / "mine-1.dist-info/entry_points.txt").write_text(f"[bayplan.sources]\n{line}\n")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.syspath_prepend(folder)

    return install


def test_the_example_source(sysroot, install):
    install("input = bayplan_input:Input", Path(__file__).parents[3] / "examples/source")
    for number, model in enumerate(["Power Button", "Acme Barcode Reader"]):
        sysroot.write(f"/sys/class/input/event{number}/device/name", model)
        sysroot.write(f"/sys/class/input/event{number}/device/phys", f"usb-{number}/input0")
        sysroot.touch(f"/dev/input/event{number}")
    entry = sysroot.scan("input: {model: '*Barcode*', containerPath: /dev/in}")
    assert {each.id: inside(each) for each in entry.devices} == {
        "usb-1/input0": {"/dev/in": "/dev/input/event1"}
    }
    assert entry.notes == ("/dev/input/event0 is 'Power Button'",)
    with pytest.raises(ConfigError, match="unknown key 'modle'; did you mean 'model'"):
        sysroot.scan("input: {modle: a}")


@pytest.mark.parametrize(
    ("target", "message"),
    [("absent:Source", "cannot load the source"), ("json:loads", "must be a dataclass")],
)
def test_a_broken_source_is_named(sysroot, install, target, message):
    install(f"mine = {target}")
    with pytest.raises(ConfigError, match=message):
        sysroot.scan("mine: {}")


def test_a_source_that_raises_costs_only_its_resource(sysroot, install, tmp_path):
    (tmp_path / "raising.py").write_text(
        "import dataclasses\n@dataclasses.dataclass\nclass It:\n  def scan(self, host): 1 / 0"
    )
    install("mine = raising:It")
    entry = sysroot.scan("mine: ", "name: example.com/other, count: 1")
    assert entry.devices is None
    assert entry.error.endswith("cannot scan for example.com/it: division by zero")


def test_the_manual_shows_the_example_as_it_is():
    root = Path(__file__).parents[3]
    example = (root / "examples/source/bayplan_input.py").read_text()
    assert example in (root / "docs/reference/writing-a-source.md").read_text()
