"""Hardware as people have it: stale specs, uplinks, IOMMU groups, odd names and stray files."""

import json
import os

import pytest

from bayplan.hardware.device import container_env
from bayplan.hardware.host import Host
from bayplan.hardware.scan import scan_resource, unplaced_warning

GPUS, KIND = "cdi: nvidia.com/gpu", "nvidia.com/gpu"
FIRST, SECOND = "0000:31:00.0", "0000:b1:00.0"


def inside(device):
    return {node.container_path: node.host_path for node in device.nodes}


def faults(sysroot, source):
    return {id_: device.fault for id_, device in sysroot.devices(source).items()}


@pytest.fixture
def gpus(sysroot):
    """The minors run against the addresses, as they may on a real machine."""
    sysroot.touch(
        "/sys/devices/system/node/node0/cpulist", "/sys/devices/system/node/node1/cpulist"
    )
    sysroot.nvidia_gpu(SECOND, 0, "GPU-a", numa=1, card=0)
    sysroot.nvidia_gpu(FIRST, 1, "GPU-b", numa=0, card=1)
    return sysroot


def test_any_part_of_a_gpu_has_its_locality(gpus):
    gpus.touch("/dev/nvidia-caps/cap1", "/dev/nvidia-caps/cap2")
    slices = {f"MIG-{n}": ["/dev/nvidia0", f"/dev/nvidia-caps/cap{n}"] for n in (1, 2)}
    both = {"pair": ["/dev/nvidia0", "/dev/nvidia1"]}
    gpus.cdi_spec("/etc/cdi/a.json", KIND, {"GPU-b": ["/dev/nvidia1"], **slices, **both})
    entry = gpus.scan(GPUS)
    assert {d.id: (d.numa_node, d.attributes.get("pcieRoot"), d.fault) for d in entry.devices} == {
        "GPU-b": (0, "pci0000:31", ""),
        "MIG-1": (1, "pci0000:b1", ""),
        "MIG-2": (1, "pci0000:b1", ""),
    }
    entry = gpus.scan("cdi: {kind: nvidia.com/gpu, names: pair}")
    assert unplaced_warning(entry).startswith("the NUMA node of pair is not known")


def test_paths_have_the_locality_of_a_gpu_or_of_a_vfio_group(gpus):
    gpus.touch("/dev/kfd", "/dev/vfio/9")
    gpus.pci("0000:c1:00.0", numa=1, driver="vfio-pci", group=9)
    group = "{group: [{path: /dev/kfd, shared: true}, /dev/dri/renderD129]}"
    devices = gpus.devices(f"paths: [/dev/nvidia0, /dev/vfio/9, {group}]")
    assert [each.numa_node for each in devices.values()] == [1, 1, 0]


def test_unknown_locality_is_no_news_with_one_numa_node(sysroot):
    sysroot.touch("/sys/devices/system/node/node0/cpulist")
    sysroot.pci(FIRST)
    assert sysroot.scan("pci: {vendor: 8086}").unplaced == ()
    sysroot.touch("/sys/devices/system/node/node1/cpulist")
    assert sysroot.scan("pci: {vendor: 8086}").unplaced == (FIRST,)


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        (["/dev/nvidia1", "/dev/dri/card2"], "/dev/dri/card2 does not exist"),
        (["/dev/nvidia1", "/dev/gone/node"], "/dev/gone/node does not exist"),
        (["/dev/nvidia1", "/dev/dri/card0"], f"/dev/dri/card0 belongs to {SECOND}, not to {FIRST}"),
        (["/dev/nvidia0", "/dev/dri/card0"], "/dev/nvidia0 is now GPU-a"),
        (["/dev/nvidia7"], "the driver has no GPU behind /dev/nvidia7"),
    ],
)
def test_a_stale_spec_is_a_fault(gpus, nodes, reason):
    gpus.touch("/dev/nvidia7")
    gpus.cdi_spec("/etc/cdi/a.json", KIND, {"GPU-a": ["/dev/nvidia0"], "GPU-b": nodes})
    assert faults(gpus, GPUS) == {"GPU-a": "", "GPU-b": f"/etc/cdi/a.json is out of date: {reason}"}
    assert gpus.devices(GPUS)["GPU-b"].lost


def test_what_a_spec_gives_to_every_device_must_be_there_too(gpus):
    def fault(**edits):
        device = {"name": "0", "containerEdits": {"deviceNodes": [{"path": "/dev/nvidia0"}]}}
        spec = {"cdiVersion": "0.5.0", "kind": KIND, "devices": [device], "containerEdits": edits}
        gpus.write("/etc/cdi/a.json", json.dumps(spec))
        return faults(gpus, GPUS)["0"].partition("out of date: ")[2]

    mounts = [{"hostPath": "/bin/nvidia-smi"}, {"hostPath": "/lib/libcuda.so.550"}]
    assert fault(mounts=mounts) == ""  # A pod is not shown these folders.
    gpus.touch("/bin/nvidia-smi", "/lib/libcuda.so.570")
    assert fault(mounts=mounts) == "/lib/libcuda.so.550 does not exist"
    assert fault(deviceNodes=[{"path": "/dev/nvidia-uvm"}]) == "/dev/nvidia-uvm does not exist"
    numbered = [{"path": "/dev/nvidia-uvm", "type": "c", "major": 510}]
    assert fault(deviceNodes=numbered) == ""
    gpus.node("/dev/nvidia-uvm", 508, 0)
    assert fault(deviceNodes=numbered) == "/dev/nvidia-uvm is now c508:0, not c510:0"


def test_a_driver_upgrade_keeps_new_pods_off_but_costs_no_holder_its_gpu(gpus):
    """A pod cannot see the host's libraries, but it can see which driver is loaded."""
    device = {"name": "0", "containerEdits": {"deviceNodes": [{"path": "/dev/nvidia0"}]}}
    edits = {"mounts": [{"hostPath": "/usr/lib64/libnvidia-ml.so.550.54.14"}]}
    spec = {"cdiVersion": "0.5.0", "kind": KIND, "devices": [device], "containerEdits": edits}
    gpus.write("/etc/cdi/a.json", json.dumps(spec))
    gpus.write("/sys/module/nvidia/version", "550.54.14")
    assert faults(gpus, GPUS) == {"0": ""}
    gpus.write("/sys/module/nvidia/version", "570.86.10")
    [gpu] = gpus.scan(GPUS).devices
    assert gpu.fault.endswith("the libraries of driver 550.54.14, but 570.86.10 is loaded")
    assert not gpu.lost


def test_a_card_that_two_specs_name_is_healthy_once(gpus):
    gpus.cdi_spec("/etc/cdi/a.json", KIND, {"GPU-a": ["/dev/nvidia0"], "GPU-b": ["/dev/nvidia1"]})
    gpus.cdi_spec("/run/cdi/b.json", KIND, {"0": ["/dev/nvidia0", "/dev/dri/card0"]})
    assert faults(gpus, GPUS) == {
        "GPU-a": "/run/cdi/b.json names /dev/nvidia0 too, as 0; remove the older spec",
        "GPU-b": "",
        "0": "",
    }
    assert not any(each.lost for each in gpus.scan(GPUS).devices)


def test_specs_may_share_a_control_node(gpus):
    gpus.touch("/dev/kfd")
    for n in range(2):
        gpus.cdi_spec(f"/etc/cdi/{n}.json", KIND, {f"{n}": ["/dev/kfd", f"/dev/dri/card{n}"]})
    assert faults(gpus, GPUS) == {"0": "", "1": ""}


def test_the_spec_of_a_replaced_card_does_not_name_the_new_one(gpus):
    gpus.cdi_spec("/etc/cdi/new.json", KIND, {"GPU-a": ["/dev/nvidia0"]})
    gpus.cdi_spec("/etc/cdi/old.json", KIND, {"GPU-z": ["/dev/nvidia0"]})
    assert faults(gpus, GPUS) == {"GPU-a": ""}


def test_all_is_a_device_where_it_stands_for_no_others(sysroot):
    sysroot.touch("/dev/dxg")
    sysroot.cdi_spec("/etc/cdi/wsl.json", KIND, {"all": ["/dev/dxg"]})
    assert faults(sysroot, GPUS) == {"all": ""}


def test_a_regular_file_is_not_a_device(sysroot):
    sysroot.node("/dev/null", 1, 3)
    sysroot.node("/dev/ttyUSB1", 188, 1)
    sysroot.node("/dev/snd/timer", 116, 33)
    sysroot.plug("1-2", 7, below=["ttyUSB0/tty/ttyUSB0"])
    sysroot.touch("/dev/snd/stray")
    sysroot.cdi_spec("/etc/cdi/a.json", KIND, {"0": ["/dev/ttyUSB0"]})
    for source in ("paths: /dev/ttyUSB*", "usb: {vendor: 1a86}", GPUS):
        assert "/dev/ttyUSB0 is not a device node" in sysroot.scan(source).devices[0].fault
    stick, sound = sysroot.scan("paths: [/dev/ttyUSB1, /dev/snd]").devices
    assert (stick.fault, stick.numbers) == ("", {"c188:1"})
    assert (sound.fault, list(inside(sound))) == ("", ["/dev/snd/timer"])


@pytest.fixture
def vfs(sysroot):
    for bus in (3, 5, 6):
        sysroot.pci(f"0000:0{bus}:00.0", net={f"eth{bus}": "up"})
    return sysroot


def offered(entry):
    return [each.attributes["interface"] for each in entry.devices]


def test_the_uplink_is_never_offered(vfs):
    vfs.default_route("eth3")
    entry = vfs.scan("pci: {vendor: 8086}")
    assert offered(entry) == ["eth5", "eth6"]
    assert entry.notes == ("0000:03:00.0 is left out: eth3 carries the node's default route",)
    assert vfs.scan("pci: {address: '03:00.0'}").devices == ()
    assert len(vfs.scan("pci: {vendor: 8086, allowUplink: true}").devices) == 3


def test_the_uplink_may_be_ipv6_or_under_a_vlan_on_a_bond(vfs):
    zero = "0" * 32
    rows = [f"{zero} 00 {zero} 00 {zero} 400 1 0 3 {name}" for name in ("bond0.7", "lo")]
    vfs.write("/proc/net/ipv6_route", "\n".join(rows))
    vfs.touch("/sys/class/net/bond0.7/lower_bond0")
    vfs.touch("/sys/class/net/bond0/lower_eth3", "/sys/class/net/bond0/lower_eth6")
    assert offered(vfs.scan("pci: {vendor: 8086}")) == ["eth5"]


def test_the_uplink_may_be_a_port_of_open_vswitch(vfs):
    vfs.default_route("br-ex")
    vfs.touch("/sys/class/net/br-ex/flags", "/sys/class/net/ovs-system/flags")
    vfs.link("/sys/bus/pci/devices/0000:05:00.0/net/eth5/master", "../ovs-system")
    assert offered(vfs.scan("pci: {vendor: 8086}")) == ["eth3", "eth6"]


def test_the_uplink_is_remembered_while_there_is_no_default_route(vfs):
    resource, memory = vfs.scan("pci: {vendor: 8086}").resource, {}
    for route, free in (("eth3", "eth5 eth6"), ("", "eth5 eth6"), ("eth6", "eth3 eth5")):
        vfs.default_route(*route.split())
        assert offered(scan_resource(resource, Host(vfs.root, memory=memory))) == free.split()


def test_the_vfs_of_the_uplink_are_offered_under_its_name_in_switchdev_mode(sysroot):
    ports = {"eth12": "p0", "eth9": "pf0vf0", "eth10": "c1pf0sf1"}
    folder = sysroot.pci(FIRST, sriov_numvfs=1, net=dict.fromkeys(ports, "up"))
    for name, port in ports.items():
        sysroot.write(f"{folder}/net/{name}/phys_port_name", port)
    sysroot.default_route("eth12")
    sysroot.pci("0000:31:00.2", physfn=FIRST)
    [vf] = sysroot.scan("pci: {physicalFunction: eth12}").devices
    assert (vf.attributes["pfInterface"], vf.fault) == ("eth12", "")
    sysroot.write(f"{folder}/net/eth12/operstate", "down")
    assert sysroot.scan("pci: {vendor: 8086}").devices[0].fault == "the link of eth12 is down"


def vfio_card(sysroot, audio_driver, audio_group=7):
    sysroot.touch("/dev/vfio/vfio", "/dev/vfio/7", f"/dev/vfio/{audio_group}")
    sysroot.pci("0000:00:01.0", driver="pcieport", group=7, **{"class": "0x060400"})
    sysroot.pci(FIRST, driver="vfio-pci", group=7, vendor="0x10de", **{"class": "0x030000"})
    sysroot.pci("0000:31:00.1", driver=audio_driver, group=audio_group, vendor="0x10de")


@pytest.mark.parametrize("driver", ["vfio-pci", "pci-stub", "", "snd_hda_intel"])
def test_an_iommu_group_must_be_viable(sysroot, driver):
    vfio_card(sysroot, driver)
    fault = faults(sysroot, "pci: {class: '03'}")[FIRST]
    assert ("0000:31:00.1 is bound to snd_hda_intel" in fault) == (driver == "snd_hda_intel")
    assert bool(fault) == (driver == "snd_hda_intel")


def test_a_gpu_and_its_audio_function_can_be_one_device(sysroot):
    vfio_card(sysroot, "vfio-pci", audio_group=8)
    keys = "pci: {vendor: 10de, allFunctions: true}, env: {PCI_RESOURCE_IT: '{functions}'}"
    [card] = sysroot.scan(keys).devices
    assert (card.id, card.fault) == (FIRST, "")
    assert set(inside(card)) == {"/dev/vfio/7", "/dev/vfio/8", "/dev/vfio/vfio"}
    both = f"{FIRST},0000:31:00.1"
    assert card.env["PCI_RESOURCE_IT"] == card.env["PCIDEVICE_EXAMPLE_COM_IT"] == both
    assert list(json.loads(card.env["PCIDEVICE_EXAMPLE_COM_IT_INFO"])) == both.split(",")
    vfio_card(sysroot, "snd_hda_intel", audio_group=8)
    assert faults(sysroot, keys) == {FIRST: "its function 0000:31:00.1 is not bound to vfio-pci"}


def test_without_an_iommu_the_group_has_its_usual_path_in_the_container(sysroot):
    sysroot.pci(FIRST, driver="vfio-pci", group=0)
    sysroot.touch("/dev/vfio/vfio", "/dev/vfio/noiommu-0")
    [device] = sysroot.scan("pci: {vendor: 8086}").devices
    assert (inside(device)["/dev/vfio/0"], device.fault) == ("/dev/vfio/noiommu-0", "")
    info = json.loads(device.env["PCIDEVICE_EXAMPLE_COM_IT_INFO"])
    assert info[FIRST]["vfio"]["dev-mount"] == "/dev/vfio/0"


@pytest.mark.parametrize(
    ("below", "node"), [("accel/accel0", "/dev/accel/accel0"), ("apex/apex_0", "/dev/apex_0")]
)
def test_pci_gives_an_accelerators_node_or_says_that_there_is_none(sysroot, below, node):
    folder = sysroot.pci(FIRST, **{"class": "0x120000"})
    assert "no device node was found" in sysroot.scan("pci: {class: 12}").notes[0]
    sysroot.touch(f"{folder}/{below}/dev", node)
    entry = sysroot.scan("pci: {class: 12}")
    assert (list(inside(entry.devices[0])), entry.notes) == ([node], ())


def test_pci_gives_a_gpus_links_by_path(gpus):
    for address, card in ((SECOND, "card0"), (FIRST, "card1")):
        gpus.link(f"/dev/dri/by-path/pci-{address}-card", f"../{card}")
    assert list(inside(gpus.devices("pci: {vendor: 10de}")[FIRST])) == [
        *("/dev/dri/card1", "/dev/dri/renderD129", f"/dev/dri/by-path/pci-{FIRST}-card")
    ]


def test_a_card_is_paired_with_the_render_node_of_its_own_gpu(sysroot):
    sysroot.drm(sysroot.pci("0000:02:00.0"), "card0")  # A BMC's display renders nothing.
    sysroot.drm(sysroot.pci(FIRST), "card1", "renderD129")
    sysroot.drm(sysroot.pci(SECOND), "card2", "renderD128")
    devices = sysroot.devices("paths: {group: [/dev/dri/card*, /dev/dri/renderD*]}")
    assert {id_: each.nodes[1].host_path for id_, each in devices.items()} == {
        "dri/card1": "/dev/dri/renderD129",
        "dri/card2": "/dev/dri/renderD128",
    }


def test_the_first_usb_node_is_chosen_by_its_role_not_by_its_name(sysroot):
    below = ["ttyUSB10/tty/ttyUSB10", "ttyUSB9/tty/ttyUSB9", "video4linux/video2"]
    sysroot.plug("1-2", 7, below=[*below, "video4linux/video10"])
    for name, index in (("video10", 0), ("video2", 1)):
        sysroot.write(f"/sys/bus/usb/devices/1-2/1-2:1.0/video4linux/{name}/index", index)
    for kind, first in (("tty", "/dev/ttyUSB9"), ("video", "/dev/video10")):
        [device] = sysroot.scan(f"usb: {{port: 1-2, nodes: {kind}, containerPath: /it}}").devices
        assert inside(device)["/it"] == first


def test_a_usb_device_brings_all_its_nodes_when_asked_but_no_disk(sysroot):
    sysroot.plug("1-2", 7, below=["ttyUSB0/tty/ttyUSB0", "usbmisc/cdc-wdm0"])
    interface = "/sys/bus/usb/devices/1-2/1-2:1.1"
    for below, node in {
        "sound/card1/controlC1": "snd/controlC1",
        "sound/card1/pcmC1D0c": "snd/pcmC1D0c",
        "usbmisc/lp0": "usb/lp0",
        "host2/target2:0:0/2:0:0:0/block/sdb": "sdb",
    }.items():
        sysroot.write(f"{interface}/{below}/uevent", f"MAJOR=1\nDEVNAME={node}")
        sysroot.touch(f"/dev/{node}")

    def nodes(kinds):
        [device] = sysroot.scan(f"usb: {{vendor: 1a86, nodes: {kinds}}}").devices
        return [path.removeprefix("/dev/") for path in inside(device)]

    assert nodes("[cdc-wdm, sound]") == ["cdc-wdm0", "snd/controlC1", "snd/pcmC1D0c"]
    assert nodes("all") == [
        *("ttyUSB0", "snd/controlC1", "snd/pcmC1D0c", "cdc-wdm0", "usb/lp0", "bus/usb/001/007")
    ]


@pytest.mark.parametrize(
    ("keys", "id_"),
    [
        ("port: 1-2", "port-1-2"),
        ("port: 1-2, vendor: [18d1, 1a6e], product: [9302, 089a]", "1a6e-089a-port-1-2"),
        ("port: 1-2, vendor: 1a6e", "1a6e-089a-port-1-2"),
        ("port: 1-2, vendor: 18d1", "18d1-9302-port-1-2"),
        ("vendor: [18d1, 1a6e]", "1a6e-089a-port-1-2"),
    ],
)
def test_a_coral_is_one_device_before_and_after_its_first_use(sysroot, keys, id_):
    for number, ids in enumerate(["1a6e:089a", "18d1:9302"], 7):
        sysroot.plug("1-2", number, ids=ids)
        devices = sysroot.devices(f"usb: {{{keys}}}, env: {{USB: '{{busnum}}:{{devnum}}'}}")
        assert {each.id: each.env for each in devices.values()} == {id_: {"USB": f"1:{number}"}}


def test_a_name_that_is_not_utf8_costs_at_most_its_device(sysroot):
    odd = os.fsdecode(b"caf\xe9")
    sysroot.touch("/dev/ttyUSB0", f"/dev/serial/{odd}-node")
    sysroot.link(f"/dev/serial/{odd}-link", "../ttyUSB0")
    link, node = sysroot.scan("paths: /dev/serial/*, env: {AT: '{path}'}").devices
    assert (link.fault, link.env) == ("", {"AT": "/dev/ttyUSB0"})
    assert inside(link) == {"/dev/serial/caf%E9-link": "/dev/ttyUSB0"}
    assert node.fault.startswith("the name /dev/serial/caf%E9-node is not UTF-8")
    assert "\\udc" not in ascii((link, node))


def test_a_long_name_keeps_its_id_and_shows_its_readable_part(sysroot):
    name = f"serial/by-id/usb-ITead_Sonoff_Zigbee_3.0_USB_Dongle_Plus_{'ab' * 16}-if00-port0"
    sysroot.touch(f"/dev/{name}")
    [device] = sysroot.scan("paths: /dev/serial/by-id/*").devices
    assert device.id.startswith(f"{'ab' * 16}-if00-port0-")
    assert device.label == name.rpartition("/")[2]


def test_a_boolean_attribute_is_filled_in_as_it_was_written(sysroot):
    devices = sysroot.devices("count: 1, attributes: {fast: true}, env: {FAST: '{fast}'}")
    assert container_env(devices.values())["FAST"] == "true"
