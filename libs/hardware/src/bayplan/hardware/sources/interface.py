"""One network interface as sysfs shows it. sysfs hides those of other network namespaces."""

import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass

from bayplan.hardware.device import BINDING
from bayplan.hardware.host import Host

INTERFACES = "/sys/class/net"
AWAY = "its interface is in another network namespace"
IFF_UP = 1
_KINDS = {"1": "ethernet", "32": "infiniband", "280": "can", "772": "loopback"}


def binding_of(host: Host, folder: str) -> str:
    """Names one life of a device's `net` folder; empty if there is none.

    The folder stays while its interface is in a pod. The kernel makes a new one, with a new inode,
    when the driver is bound again, and the pod's interface is then gone.
    """
    status = host.stat(folder)
    return f"{BINDING}{status.st_ino}:{host.resolve(folder)}" if status else ""


def folder_of(binding: str) -> str:
    return binding.split(":", 2)[2]


@dataclass(frozen=True)
class Interface:
    """One network interface of the host. Every property reads sysfs afresh."""

    host: Host
    folder: str

    @property
    def name(self) -> str:
        return posixpath.basename(self.folder)

    def read(self, name: str) -> str:
        return self.host.read(f"{self.folder}/{name}")

    @property
    def kind(self) -> str:
        if self.host.stat(f"{self.folder}/phy80211"):
            return "wireless"
        return _KINDS.get(self.read("type"), "other")

    @property
    def is_virtual(self) -> bool:
        return self.host.resolve(self.folder).startswith("/sys/devices/virtual/")

    @property
    def is_switched_off(self) -> bool:
        flags = self.read("flags")
        return bool(re.fullmatch("0x[0-9a-f]+", flags)) and not int(flags, 16) & IFF_UP

    @property
    def is_down(self) -> bool:
        return self.read("operstate") in ("down", "lowerlayerdown")

    @property
    def uppers(self) -> list[str]:
        """The bonds, bridges and VLANs that are built on it."""
        names = self.host.names(self.folder)
        return [name.removeprefix("upper_") for name in names if name.startswith("upper_")]


def interfaces(host: Host, wanted: Callable[[str], bool] = bool) -> list[Interface]:
    names = filter(wanted, host.names(INTERFACES))
    found = (Interface(host, f"{INTERFACES}/{name}") for name in names)
    return [each for each in found if host.names(each.folder)]  # bonding_masters is a file.
