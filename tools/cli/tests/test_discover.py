"""`bayplan discover` on made-up and captured machines. Each result is tried with `devices`."""

import json
import os
import tarfile

import jsonschema
import pytest
import yaml
from typer.testing import CliRunner

from bayplan.cli.main import app
from bayplan.common.errors import ConfigError
from bayplan.hardware.inventory import load_inventory
from bayplan.hardware.scan import scan_inventory
from bayplan.hardware.schema import inventory_schema
from testkit.devices import Sysroot


@pytest.fixture
def machine(tmp_path):
    return Sysroot(tmp_path / "machine")


def bayplan(*arguments):
    done = CliRunner().invoke(app, list(arguments), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def discover(machine, *flags):
    """The text, and each resource's devices. It must be valid, and fit for any user."""
    text = bayplan("discover", f"--sysroot={machine.root}", *flags)
    jsonschema.validate(yaml.safe_load(text), inventory_schema())
    file = machine.root / "found.yaml"
    file.write_text(text)
    entries = scan_inventory(load_inventory(file), machine.root)
    for entry in entries:
        assert f"resources: {{limits: {{{entry.resource.name}: 1}}}}" in text
        assert {each.fault for each in entry.devices} == {""}
        assert {node.file_mode for each in entry.devices for node in each.nodes} <= {0o666}
    return text, {entry.resource.name.partition("/")[2]: entry.devices for entry in entries}


def host_paths(devices):
    return [node.host_path for device in devices for node in device.nodes]


def plug(machine, number, *, name="", interface=None, **keys):
    machine.plug(port := f"1-{number}", number, **keys)
    folder = f"/sys/bus/usb/devices/{port}"
    machine.write(f"{folder}/product", name)
    for file, value in (interface or {}).items():
        machine.write(f"{folder}/{port}:1.0/{file}", value)


def test_a_home_lab(machine):
    by_id = "/dev/serial/by-id/usb-ITead_Zigbee_Dongle_a1-if00-port0"
    tty = [[f"ttyUSB{n}/tty/ttyUSB{n}"] for n in range(4)]
    plug(machine, 1, ids="10c4:ea60", serial="a1", name="Zigbee Dongle", below=tty[0])
    machine.link(by_id, "../../ttyUSB0")
    for number in (2, 3):
        plug(machine, number, name="USB Serial", below=tty[number - 1])
    machine.link("/dev/serial/by-id/usb-1a86_USB_Serial-if00-port0", "../../ttyUSB2")
    plug(machine, 4, ids="046d:0825", below=["video4linux/video0", "video4linux/video1"])
    plug(machine, 5, ids="1a6e:089a")
    plug(machine, 6, ids="0bda:2838", name="RTL2838")
    plug(machine, 7, ids="2c7c:0125", below=[*tty[3], "usbmisc/cdc-wdm0"])
    gpu = machine.pci("0000:00:02.0", driver="i915", **{"class": "0x030000"})
    machine.drm(gpu, "card0", "renderD128")
    machine.touch("/dev/kvm", "/dev/fuse", "/dev/net/tun", "/dev/snd/controlC0")
    machine.write("/usr/share/hwdata/usb.ids", "046d  Logitech, Inc.\n\t0082  Other\n\t0825  C270")

    text, found = discover(machine)
    assert {name: host_paths(devices) for name, devices in found.items()} == {
        "zigbee-dongle": [by_id],
        "usb-serial": ["/dev/ttyUSB1"],
        "usb-serial-2": ["/dev/ttyUSB2"],
        "camera": ["/dev/video0", "/dev/video1"],
        "usb-accelerator": ["/dev/bus/usb/001/005"],
        "rtl2838": ["/dev/bus/usb/001/006"],
        "modem": ["/dev/ttyUSB3", "/dev/cdc-wdm0"],
        "intel-gpu": ["/dev/dri/card0", "/dev/dri/renderD128"],
        "sound": ["/dev/snd/controlC0"],
        "kvm": ["/dev/kvm"],
        "tun": ["/dev/net/tun"],
        "fuse": ["/dev/fuse"],
    }
    assert "A camera: Logitech, Inc. C270 (046d:0825)." in text


def test_a_server(machine):
    machine.nvidia_gpu("0000:31:00.0", 0, "GPU-a", card=1)
    machine.nvidia_gpu("0000:32:00.0", 1, "GPU-b")
    machine.pci("0000:3b:00.0", sriov_numvfs=3, net={"eth0": "up"})
    for number, driver in enumerate(["iavf", "iavf", "vfio-pci"]):
        machine.pci(f"0000:3b:10.{number}", physfn="0000:3b:00.0", driver=driver, group=number)
    accelerator = machine.pci("0000:41:00.0", device="0x1020", **{"class": "0x120000"})
    machine.touch(f"{accelerator}/accel/accel0/dev", "/dev/accel/accel0")
    for function, class_ in enumerate(["0x030000", "0x040300"]):
        card = {"vendor": "0x1002", "device": f"0x73b{function}", "class": class_}
        machine.pci(f"0000:51:00.{function}", driver="vfio-pci", group=9, **card)
    machine.touch("/dev/vfio/vfio", "/dev/vfio/2", "/dev/vfio/9")

    def ids():
        text, found = discover(machine, "--expose=dra", "--domain=lab.example.org")
        assert text.count("    expose: dra\n") == len(found)
        assert text.count("name: lab.example.org/") == len(found) - 1
        assert "name: nvidia.com/gpu\n" in text
        assert "0000:32:00.0" not in text  # It is offered, so it is not among those left out.
        return {name: [each.id for each in devices] for name, devices in found.items()}

    others = {
        "eth0-vf": ["0000:3b:10.0", "0000:3b:10.1"],
        "eth0-vfio": ["0000:3b:10.2"],
        "accelerator": ["0000:41:00.0"],
        "amd-gpu-vfio": ["0000:51:00.0"],
    }
    assert ids() == {"gpu": ["nvidia0", "nvidia1"], **others}
    gpus = {"GPU-a": ["/dev/nvidia0"], "GPU-b": ["/dev/nvidia1"]}
    machine.cdi_spec("/etc/cdi/nvidia.json", "nvidia.com/gpu", gpus)
    machine.cdi_spec("/run/cdi/plugin.json", "k8s.device-plugin.nvidia.com/gpu", gpus)
    assert ids() == {"gpu": ["GPU-a", "GPU-b"], **others}


def test_what_the_node_itself_needs_is_never_offered(machine):
    machine.touch("/dev/sda", "/dev/nvme0", "/dev/tty0", "/dev/ttyS0", "/dev/ttyAMA0")
    machine.write("/sys/class/tty/console/active", "ttyAMA0 ttyUSB0")
    plug(machine, 1, below=["ttyUSB0/tty/ttyUSB0"])
    machine.link("/dev/serial/by-id/usb-console", "../../ttyUSB0")
    plug(machine, 2, ids="0781:5583", interface={"bInterfaceClass": "08"})
    plug(
        machine, 3, ids="046d:c31c", interface={"bInterfaceClass": "03", "bInterfaceProtocol": "01"}
    )
    plug(machine, 4, ids="05e3:0610", interface={"bInterfaceClass": "09"})
    plug(machine, 5, ids="2c7c:0125", below=["tty/ttyACM0"], interface={"net/wwan0/flags": "0x1"})
    machine.pci("0000:01:00.0", driver="vfio-pci", group=1, **{"class": "0x010802"})
    bmc = machine.pci("0000:02:00.0", vendor="0x1a03", driver="ast", **{"class": "0x030000"})
    machine.drm(bmc, "card0")
    machine.pci("0000:03:00.0", driver="iavf", net={"eth0": "up"})
    machine.pci("0000:04:00.0", driver="ice", sriov_totalvfs=8, net={"eth1": "up"})
    machine.default_route("eth0", "wwan0")
    text, found = discover(machine)
    assert found == {}
    for reason in ("console", "disk", "keyboard", "default route", "management controller"):
        assert reason in text.partition("# Left out:")[2]


def test_a_device_that_is_unhealthy_now_is_offered_with_the_reason(machine):
    machine.touch("/dev/vfio/vfio", "/dev/vfio/7")
    machine.pci("0000:21:00.0", driver="vfio-pci", group=7, **{"class": "0x030000"})
    machine.pci("0000:21:00.1", driver="snd_hda_intel", group=7, **{"class": "0x040300"})
    text = bayplan("discover", f"--sysroot={machine.root}")
    assert "  # A GPU, for a virtual machine (8086:1520).\n" in text
    assert "  # 0000:21:00.0 is unhealthy: its IOMMU group 7 cannot be opened while" in text


def test_a_device_cannot_write_into_the_inventory_through_its_name(machine):
    name = "x\n  - name: a.io/disk\u2028    paths: /dev/sda\x1b[2J"
    plug(machine, 1, name=name, serial="a: [b'\n#", below=["tty/ttyACM0"])
    machine.touch("/dev/sda", "/dev/ttyUSB1", "/dev/ttyUSB2")
    machine.link("/dev/serial/by-id/usb-[a]*_#1", "../../ttyUSB1")
    machine.link(os.fsdecode(b"/dev/serial/by-id/usb-caf\xe9"), "../../ttyUSB2")
    text, found = discover(machine)
    assert [
        device.hardware & {"/dev/ttyACM0", "/dev/ttyUSB1", "/dev/ttyUSB2", "/dev/sda"}
        for [device] in found.values()
    ] == [{"/dev/ttyACM0"}, {"/dev/ttyUSB1"}, {"/dev/ttyUSB2"}]
    assert "\x1b" not in text


def left_out(text):
    return text.partition("# Left out:")[2]


def test_no_selector_matches_what_is_left_out(machine):
    for number, protocol in ((1, "01"), (2, "00")):  # A keyboard and a tablet with the same ids.
        hid = {"bInterfaceClass": "03", "bInterfaceProtocol": protocol}
        plug(machine, number, ids="0627:0001", interface=hid)
    for bus, nodes in ((1, ["card0"]), (2, ["card1", "renderD128"])):
        gpu = machine.pci(f"0000:0{bus}:00.0", vendor="0x1af4", **{"class": "0x030000"})
        machine.drm(gpu, *nodes)
    text, found = discover(machine)
    assert [e.id for devices in found.values() for e in devices] == [
        "0627-0001-port-1-2",
        "0000:02:00.0",
    ]
    assert "USB port 1-1" in left_out(text)
    assert "0000:01:00.0" in left_out(text)


@pytest.mark.parametrize("linked", range(2))
def test_twins_are_never_pooled_and_each_has_its_own_path(machine, linked):
    for n in range(2):
        plug(machine, 1 + n, serial="0001", below=[f"ttyUSB{n}/tty/ttyUSB{n}"])
        plug(machine, 3 + n, ids="046d:0825", serial=f"c{n}", below=[f"video4linux/video{n}"])
        plug(machine, 5 + n, ids="0bda:2838", name="SDR")
    machine.link("/dev/serial/by-id/usb-Bridge_0001-if00-port0", f"../../ttyUSB{linked}")
    _, found = discover(machine)
    assert {name: device.nodes[0].container_path for name, [device] in found.items()} == {
        "serial": "/dev/tty-serial",
        "serial-2": "/dev/tty-serial-2",
        "camera": "/dev/camera",
        "camera-2": "/dev/camera-2",
        "sdr": "/dev/bus/usb/001/005",
        "sdr-2": "/dev/bus/usb/001/006",
    }


def test_a_board_has_a_word_for_everything(machine):
    nodes = {
        "video0": "fe801000.csi/video4linux",
        "video10": "codec/video4linux",
        "video11": "codec/video4linux",
        "gpiochip0": "fe200000.gpio",
        "i2c-1": "fe804000.i2c/i2c-1/i2c-dev",
        "spidev0.0": "fe204000.spi/spi0.0/spidev",
        "rknpu": "fdab0000.npu/misc",
        "tpm0": "spi0.1/tpm",
        "vcio": "firmware/vcio",
    }
    for minor, (name, folder) in enumerate(nodes.items()):
        machine.node(f"/dev/{name}", 240, minor, f"/sys/devices/platform/{folder}/{name}")
    for name, kind in (("can0", 280), ("can1", 280), ("eth0", 1)):
        machine.write(f"/sys/devices/platform/{name}-chip/net/{name}/type", kind)
        machine.link(f"/sys/class/net/{name}", f"/sys/devices/platform/{name}-chip/net/{name}")
    text, found = discover(machine)
    assert {name: host_paths([device]) for name, [device] in found.items()} == {
        "csi": ["/dev/video0"],
        "codec": ["/dev/video10", "/dev/video11"],
        "gpiochip0": ["/dev/gpiochip0"],
        "i2c-1": ["/dev/i2c-1"],
        "spidev0-0": ["/dev/spidev0.0"],
        "rknpu": ["/dev/rknpu"],
        "can0": [],
        "can1": [],
    }
    named = [line.split()[1] for line in left_out(text).strip().splitlines()]
    assert named == ["/dev/tpm0:", "/dev/vcio:", "eth0:"]


def test_a_cards_nodes_come_from_sysfs(machine):
    hailo = machine.pci("0000:01:00.0", vendor="0x1e60", driver="hailo", **{"class": "0x0b4000"})
    machine.touch(f"{hailo}/hailo_chardev/hailo0/dev", "/dev/hailo0")
    for n in range(2):
        rdma = machine.pci(f"0000:1{n}:00.0", vendor="0x15b3", driver="mlx5_core")
        machine.touch(
            f"{rdma}/infiniband/mlx5_{n}/node_type", f"{rdma}/infiniband_verbs/uverbs{n}/dev"
        )
        machine.touch(f"/dev/infiniband/uverbs{n}")
    assert {name: host_paths(devices) for name, devices in discover(machine)[1].items()} == {
        "accelerator": ["/dev/hailo0"],
        "rdma-mlx5-0": ["/dev/infiniband/uverbs0"],
        "rdma-mlx5-1": ["/dev/infiniband/uverbs1"],
    }


def test_amds_spare_nodes_are_offered_only_once_they_are_partitions(machine):
    machine.drm(machine.pci("0000:05:00.0", driver="amdgpu", **{"class": "0x120000"}), "renderD128")
    for n in (1, 2):
        machine.drm(f"/sys/devices/platform/amdgpu_xcp_{n}", f"renderD{128 + n}")
    text, found = discover(machine)
    assert [host_paths(each) for each in found.values()] == [["/dev/dri/renderD128"]]
    assert "/dev/dri/renderD129, /dev/dri/renderD130: it is a spare" in text
    for n in range(2):
        known = f"location_id {0x500 + n}\ndrm_render_minor {128 + n}"
        machine.write(f"/sys/devices/virtual/kfd/kfd/topology/nodes/{n}/properties", known)
    [(name, partitions)] = discover(machine)[1].items()
    assert (name, len(partitions)) == ("amd-gpu-1of2", 2)


def test_gpus_in_a_cdi_spec(machine):
    machine.drm(machine.pci("0000:00:02.0", driver="i915", **{"class": "0x030000"}), "renderD128")
    machine.cdi_spec("/etc/cdi/intel.json", "intel.com/gpu", {"card": ["/dev/dri/renderD128"]})
    gpus = {"GPU-0": ["/dev/nvidia0"], "GPU-1": ["/dev/nvidia1"]}
    for n in range(2):
        machine.nvidia_gpu(f"0000:3{n}:00.0", n, f"GPU-{n}")
        machine.touch(cap := f"/dev/nvidia-caps/cap{n}")
        gpus[f"MIG-{n}"] = ["/dev/nvidia1", cap]
    machine.cdi_spec("/etc/cdi/nvidia.json", "nvidia.com/gpu", gpus)
    text, found = discover(machine)
    assert {name: [each.id for each in devices] for name, devices in found.items()} == {
        "intel-gpu": ["card"],
        "gpu": ["GPU-0"],
        "mig": ["MIG-0"],
        "mig-2": ["MIG-1"],
    }
    assert (text.count("replicas: 4"), left_out(text)) == (1, "")


def test_a_captured_machines_vfs(shared_data, tmp_path):
    with tarfile.open(shared_data / "machines/intel-2s-sriov-vfs.tar.gz") as archive:
        archive.extractall(tmp_path, (e for e in archive if "/pci" in e.name), filter="data")
    machine = Sysroot(next(tmp_path.glob("**/sys")).parent)
    discover(machine)
    flags = f"--sysroot={machine.root}", f"--config={machine.root}/found.yaml", "-o", "json"
    rows = json.loads(bayplan("devices", *flags))["devices"]
    assert [row["attributes"]["device"] for row in rows] == ["1520"] * 8


def test_a_folder_that_cannot_be_read_is_named(machine):
    machine.link("/etc/cdi", "cdi")
    done = CliRunner().invoke(
        app, ["discover", f"--sysroot={machine.root}"], catch_exceptions=False
    )
    assert (done.exit_code, done.stdout) == (1, "")
    assert done.stderr.startswith(f"bayplan: cannot read {machine.root}/etc/cdi: Too many levels")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--sysroot=/absent"], "is not a folder that holds"),
        (["--sysroot=/", "--node=a"], "either --node or --sysroot"),
        (["--domain=Example"], "lower-case DNS name"),
        (["--context=production"], "name the cluster's node"),
    ],
)
def test_bad_usage_is_named(flags, message):
    with pytest.raises(ConfigError, match=message):
        bayplan("discover", *flags)


def test_this_machine_itself_is_discovered():
    """Only here is the kernel asked for its routes: a capture has no netlink."""
    assert yaml.safe_load(bayplan("discover"))["kind"] == "Inventory"


def test_a_raw_usb_devices_other_nodes_are_named(machine):
    plug(machine, 1, ids="051d:0002", name="UPS", below=["0003:051D:0002.0001/hidraw/hidraw0"])
    text, _ = discover(machine)
    assert "For /dev/hidraw0 too, add nodes: all" in text
