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
        assert text.count("    expose: dra\n") == text.count("name: lab.example.org/") == len(found)
        assert "0000:32:00.0" not in text  # It is offered, so it is not among those left out.
        return {name: [each.id for each in devices] for name, devices in found.items()}

    others = {
        "eth0-vf": ["0000:3b:10.0", "0000:3b:10.1"],
        "eth0-vfio": ["0000:3b:10.2"],
        "accelerator": ["0000:41:00.0"],
        "amd-gpu-vfio": ["0000:51:00.0"],
    }
    assert ids() == {"nvidia-gpu": ["nvidia0", "nvidia1"], **others}
    gpus = {"GPU-a": ["/dev/nvidia0"], "GPU-b": ["/dev/nvidia1"]}
    machine.cdi_spec("/etc/cdi/nvidia.json", "nvidia.com/gpu", gpus)
    machine.cdi_spec("/run/cdi/plugin.json", "k8s.device-plugin.nvidia.com/gpu", gpus)
    assert ids() == {"nvidia-gpu": ["GPU-a", "GPU-b"], **others}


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
