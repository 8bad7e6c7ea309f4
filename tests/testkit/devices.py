"""A made-up machine's /dev and /sys, laid out as the kernel does, and inventories for it."""

import json
import os
import shutil
import stat

import pytest

from bayplan.hardware.inventory import load_inventory
from bayplan.hardware.scan import scan_inventory

HEADER = "apiVersion: bayplan.dev/v1alpha1\nkind: Inventory\n"


def inventory_text(*resources):
    """Each resource is the inside of a YAML flow mapping."""
    return HEADER + "resources:\n" + "".join(f"  - {{{each}}}\n" for each in resources)


class Sysroot:
    """Plain files stand for device nodes, so that no test needs root."""

    def __init__(self, root):
        self.root = root
        (root / "dev").mkdir(parents=True, exist_ok=True)

    def path(self, path):
        return self.root / path.lstrip("/")

    def write(self, path, text=""):
        self.path(path).parent.mkdir(parents=True, exist_ok=True)
        self.path(path).write_text(f"{text}\n")

    def touch(self, *paths):
        for path in paths:
            self.write(path)

    def node(self, path, major, minor, folder=""):
        """A real device node, with its `folder` in sysfs. It skips the test without root."""
        self.path(path).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.mknod(self.path(path), stat.S_IFCHR | 0o600, os.makedev(major, minor))
        except PermissionError:
            pytest.skip("making a device node needs root")
        if folder:
            self.write(f"{folder}/dev", f"{major}:{minor}")
            self.link(f"/sys/dev/char/{major}:{minor}", folder)

    def link(self, path, target):
        self.path(path).parent.mkdir(parents=True, exist_ok=True)
        self.path(path).unlink(missing_ok=True)
        self.path(path).symlink_to(target)

    def pci(self, address, *, numa=-1, driver="", group=None, physfn="", net=None, **files):
        """Returns its folder. `net` maps interfaces to their state."""
        folder = f"/sys/devices/pci{address[:7]}/{address}"
        defaults = {"vendor": "0x8086", "device": "0x1520", "class": "0x020000", "numa_node": numa}
        for name, value in (defaults | files).items():
            self.write(f"{folder}/{name}", value)
        for name, state in (net or {}).items():
            self.write(f"{folder}/net/{name}/operstate", state)
            self.link(f"/sys/class/net/{name}", f"{folder}/net/{name}")
        if driver:
            self.link(f"{folder}/driver", f"../../../bus/pci/drivers/{driver}")
        if group is not None:
            self.link(f"{folder}/iommu_group", f"../../../kernel/iommu_groups/{group}")
            self.link(f"/sys/kernel/iommu_groups/{group}/devices/{address}", folder)
        if physfn:
            self.link(f"{folder}/physfn", f"../{physfn}")
        self.link(f"/sys/bus/pci/devices/{address}", f"../../..{folder.removeprefix('/sys')}")
        return folder

    def nvidia_gpu(self, address, minor, uuid, *, numa=-1, card=None):
        """As NVIDIA's driver shows one. With `card`, nvidia-drm is loaded too."""
        ids = {"vendor": "0x10de", "device": "0x20b5", "class": "0x030200"}
        folder = self.pci(address, numa=numa, driver="nvidia", **ids)
        information = f"Model: \t A100\nGPU UUID: \t {uuid}\nDevice Minor: \t {minor}"
        self.write(f"/proc/driver/nvidia/gpus/{address}/information", information)
        self.touch(f"/dev/nvidia{minor}", "/dev/nvidiactl")
        if card is not None:
            self.drm(folder, f"card{card}", f"renderD{128 + card}")

    def drm(self, folder, *names):
        for name in names:
            self.touch(f"{folder}/drm/{name}/dev", f"/dev/dri/{name}")
            self.link(f"/sys/class/drm/{name}", f"{folder}/drm/{name}")

    def default_route(self, *interfaces):
        rows = (f"{name}\t00000000\t010200C0\t0003\t0\t0\t100\t00000000" for name in interfaces)
        self.write("/proc/net/route", "\n".join(["Iface\tDestination\tGateway", *rows]))

    def plug(self, port, number, *, ids="1a86:7523", serial="", below=()):
        """`below` are folders under its interface, such as ttyUSB0/tty/ttyUSB0."""
        folder = self._usb_folder(port)
        vendor, product = ids.split(":")
        files = {"idVendor": vendor, "idProduct": product, "busnum": 1, "devnum": number}
        for name, value in (files | ({"serial": serial} if serial else {})).items():
            self.write(f"{folder}/{name}", value)
        for each in below:
            self.write(f"{folder}/{port}:1.0/{each}/dev")
        self.link(f"/sys/bus/usb/devices/{port}", f"../../..{folder.removeprefix('/sys')}")
        self.touch(f"/dev/bus/usb/001/{number:03}", *(f"/dev/{b.split('/')[-1]}" for b in below))

    def unplug(self, port, *nodes):
        self.path(f"/sys/bus/usb/devices/{port}").unlink()
        shutil.rmtree(self.path(self._usb_folder(port)))
        for node in nodes:
            self.path(node).unlink()

    def cdi_spec(self, path, kind, devices):
        """`devices` maps names to their nodes."""
        listed = [
            {"name": name, "containerEdits": {"deviceNodes": [{"path": node} for node in nodes]}}
            for name, nodes in devices.items()
        ]
        self.write(path, json.dumps({"cdiVersion": "0.5.0", "kind": kind, "devices": listed}))

    def scan(self, source, *more):
        """The entry of a resource example.com/it with these keys."""
        path = self.root / "inventory.yaml"
        path.write_text(inventory_text(f"name: example.com/it, {source}", *more))
        return scan_inventory(load_inventory(path), self.root)[0]

    def devices(self, source):
        entry = self.scan(source)
        assert entry.devices is not None, entry
        return {device.id: device for device in entry.devices}

    def _usb_folder(self, port):
        return f"/sys/devices/pci0000:00/0000:00:14.0/usb1/{port}"


class Sticks:
    """Serial sticks, each a link under /dev to the tty that it has now. It needs root."""

    def __init__(self, machine):
        self.machine, self.at = machine, {}

    def plug_usb(self, stick, minor, port, number):
        """With its place in sysfs, and its raw node. Gives a function that unplugs it."""
        machine, tty = self.machine, f"ttyUSB{minor}"
        machine.plug(port, number)
        folder = f"{machine._usb_folder(port)}/{port}:1.0/{tty}/tty/{tty}"
        machine.node(f"/dev/{tty}", 188, minor, folder)
        machine.link(f"/dev/{stick}", f"/dev/{tty}")
        return lambda: machine.unplug(port, f"/dev/{tty}", f"/dev/bus/usb/001/{number:03}")

    def plug(self, stick, minor, tty=None):
        self.at[stick] = tty = f"/dev/{tty or f'ttyUSB{minor}'}"
        self.machine.node(tty, 188, minor)
        self.machine.link(f"/dev/{stick}", tty)

    def unplug(self, stick):
        for path in (f"/dev/{stick}", self.at.pop(stick)):
            self.machine.path(path).unlink()


_SPLINTERS = [
    *(bytes([each]) for each in b"\0\t\n \"'*&!|>%@`[]{}:,-?#/\\09\xff"),
    *(b"null", b"~", b"[]", b"{}", b"<<: ", b"&a ", b"*a", b"!!binary ", b"\\ud800", b"1e999"),
]


def mutated(content, chance):
    """`content` with a few pieces cut, replaced or repeated; `chance` is a seeded Random."""
    for _ in range(chance.randint(1, 3)):
        start, other = (chance.randrange(len(content)) for _ in range(2))
        piece = chance.choice([b"", chance.choice(_SPLINTERS), content[other : other + 12]])
        content = content[:start] + piece + content[start + chance.choice([0, 1, 1, 4, 20]) :]
    return content
