"""A made-up SR-IOV card, whose sysfs answers writes as the kernel does."""

import shutil
import threading

PF, VFS = "0000:31:00.0", [f"0000:31:10.{n}" for n in range(4)]
DEVICES = "/sys/bus/pci/devices"


class SriovCard:
    """Put `write` in place of `pci_set_up.changes.write`."""

    def __init__(self, sysroot):
        self.sysroot, self.writes, self.error = sysroot, [], None
        self.unblocked = threading.Event()
        self.unblocked.set()
        sysroot.touch("/sys/bus/pci/drivers/vfio-pci/unbind", "/dev/vfio/vfio")
        sysroot.pci(PF, driver="igb", sriov_numvfs=0, sriov_totalvfs=4, net={"eth0": "up"})
        sysroot.write(f"{DEVICES}/{PF}/net/eth0/flags", "0x1002")

    def read(self, path):
        return self.sysroot.path(f"{DEVICES}/{path}").read_text().strip()

    def drivers(self):
        links = (self.sysroot.path(f"{DEVICES}/{vf}/driver") for vf in VFS)
        return [link.readlink().name for link in links if link.is_symlink()]

    def make_vfs(self, count):
        for group, vf in enumerate(VFS):
            self.sysroot.path(f"{DEVICES}/{vf}").unlink(missing_ok=True)
            shutil.rmtree(self.sysroot.path(f"/sys/devices/pci0000:31/{vf}"), ignore_errors=True)
            if group < count:
                self.sysroot.touch(f"/dev/vfio/{group}")
                self.sysroot.pci(vf, physfn=PF, driver="igbvf", group=group, driver_override="")

    def write(self, host, path, text):
        self.writes.append(path.rpartition("/")[2])
        self.unblocked.wait()
        if self.error:
            raise OSError(self.error, "refused", path)
        if path.endswith("sriov_numvfs"):
            assert text == "0" or not self.drivers(), "the kernel says EBUSY"
            self.make_vfs(int(text))
        elif path.endswith("unbind"):
            self.sysroot.path(f"{DEVICES}/{text}/driver").unlink()
        elif path.endswith("drivers_probe"):
            driver = self.read(f"{text}/driver_override") or "igbvf"
            if driver != "picky":
                self.sysroot.link(f"{DEVICES}/{text}/driver", f"/sys/bus/pci/drivers/{driver}")
        self.sysroot.write(path, text)
