"""What a case can do to the machine, from inside the guest."""

import itertools
import json
import os
import subprocess
import time
from functools import cache
from pathlib import Path

from hardware.machine import QMP_PORT
from testkit.waiting import wait_for

PATIENCE = 180
"""Seconds to wait for what takes a real machine one or two."""
LOGS = Path("/guest/logs")
"""The one folder that the host shares, as $BAYPLAN_LOGS_ON_HOST."""
PCI = Path("/sys/bus/pci/devices")
BEGAN = time.monotonic()
_requests = itertools.count()


def say(message):
    print(f"[{time.monotonic() - BEGAN:4.0f} s] {message}", flush=True)


def sh(script, **options):
    """Its output. A failure is an AssertionError, so `wait_for` tries again."""
    done = subprocess.run(["sh", "-ec", script], capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{script}: {done.stdout}{done.stderr}"
    return done.stdout.strip()


def load(*modules):
    """Returns when udev has named their devices. They must be in `machine.MODULES`."""
    sh(f"modprobe --all {' '.join(modules)}; udevadm settle")


@cache
def _monitor():
    names = Path("/sys/class/virtio-ports").glob("*/name")
    [port] = [name.parent.name for name in names if name.read_text().strip() == QMP_PORT]
    descriptor = os.open(f"/dev/{port}", os.O_RDWR)
    os.write(descriptor, b'{"execute": "qmp_capabilities"}\n')
    return os.fdopen(descriptor, "rb")


def qmp(command, **arguments):
    """One command to QEMU, such as `qmp("set_link", name="pf", up=False)`."""
    request = {"execute": command, "arguments": arguments, "id": next(_requests)}
    os.write(_monitor().fileno(), json.dumps(request).encode() + b"\n")
    reply = next(each for each in map(json.loads, _monitor()) if each.get("id") == request["id"])
    assert "error" not in reply, reply
    return reply["return"]


class Sticks:
    """FTDI serial sticks. Each has its name as its serial number, and sends it line after line."""

    SELECTOR = "vendor: '0403', product: '6001'"
    READ = "stty -F {0} raw -echo && head -n 2 {0} | tail -n 1"
    """A command that prints what the stick at a path says. The first line may be cut short."""

    def __init__(self):
        self._plugged = {}
        load("xhci_pci", "ftdi_sio")

    def plug(self, name, port):
        """Gives its device node."""
        (LOGS / f"stick-{name}").write_text(f"{name}\n" * 500_000)
        feed = {"in": f"{os.environ['BAYPLAN_LOGS_ON_HOST']}/stick-{name}", "out": os.devnull}
        self._plugged[name] = id_ = f"stick{next(_requests)}"
        qmp("chardev-add", id=id_, backend={"type": "file", "data": feed})
        where = {"bus": "xhci.0", "port": str(port), "always-plugged": True}
        qmp("device_add", driver="usb-serial", id=id_, chardev=id_, serial=name, **where)
        return wait_for(lambda: self.node_of(name), within=PATIENCE)

    def unplug(self, name):
        node = self.node_of(name)
        qmp("device_del", id=self._plugged.pop(name))
        wait_for(lambda: not self._links(name) and not node.exists(), within=PATIENCE)

    def unplug_all(self):
        for name in list(self._plugged):
            self.unplug(name)

    def node_of(self, name):
        return next((link.resolve() for link in self._links(name)), None)

    def _links(self, name):
        return list(Path("/dev/serial/by-id").glob(f"*_{name}-if00-port0"))


class Card:
    """A PCI function, by its address."""

    def __init__(self, address):
        self.address, self.sysfs = address, PCI / address

    @classmethod
    def driven_by(cls, driver):
        load(driver)
        return [cls(each.name) for each in sorted(Path("/sys/bus/pci/drivers", driver).glob("0*"))]

    @property
    def interface(self):
        """Its name, or None while it is in another network namespace or has none."""
        return next((each.name for each in self.sysfs.glob("net/*")), None)

    @property
    def driver(self):
        link = self.sysfs / "driver"
        return link.resolve().name if link.exists() else None

    @property
    def vfs(self):
        return [Card(link.resolve().name) for link in sorted(self.sysfs.glob("virtfn*"))]

    def make_vfs(self, count):
        """In place of those that it has."""
        for number in (0, count):
            (self.sysfs / "sriov_numvfs").write_text(str(number))
        sh("udevadm settle")
        return self.vfs

    def bind(self, driver):
        load(driver)
        if self.driver:
            (self.sysfs / "driver/unbind").write_text(self.address)
        (self.sysfs / "driver_override").write_text(driver)
        (PCI.parent / "drivers_probe").write_text(self.address)
        sh("udevadm settle")

    def raise_link(self):
        sh(f"ip link set {self.interface} up")
        carrier = self.sysfs / "net" / self.interface / "carrier"
        wait_for(lambda: carrier.read_text() == "1\n", within=PATIENCE)
