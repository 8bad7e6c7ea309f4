"""A reason for each device node and interface that no suggestion may come to offer."""

import re
import stat
from collections.abc import Collection, Iterator

from bayplan.hardware.discover.in_dev import consoles
from bayplan.hardware.discover.suggestion import LeftOut
from bayplan.hardware.host import Host
from bayplan.hardware.sources import amd
from bayplan.hardware.sources.device_nodes import files_below
from bayplan.hardware.sources.interface import interfaces
from bayplan.hardware.sources.sysfs import sysfs_folder
from bayplan.hardware.sources.uplink import uplinks

_NO_HARDWARE = re.compile(
    r"null|zero|full|u?random|tty[0-9]*|console|ptmx|vcs[au]?[0-9]*|k?mem|port|kmsg|autofs|cuse"
    r"|loop.*|z?ram[0-9]+|nbd[0-9]+|dm-[0-9]+|.*-control|mapper/.*|snapshot|userfaultfd|rfkill|ppp"
    r"|psaux|vga_arbiter|cpu_dma_latency|cpu/.*|mcelog|(pts|shm|mqueue|hugepages)/.*"
    # These come with a device that has its own word.
    r"|bus/usb/.*|nvidia.*|vfio/vfio|iommu|infiniband/rdma_cm|snd/(seq|timer)"
)
_REASONS = {
    r"(sd|vd|xvd|sr|sg|md|nvme|ng|mmcblk|mtd|bsg/).*": "it is a disk",
    r"tpm.*": "it is the TPM, which holds the node's own keys",
    r"tty(S|AMA|mxc|THS|SAC)[0-9]+": "it may be a console; if not, offer it with `paths`",
    r"(input/|hidraw).*": "it is a keyboard, a button or the like, which the host reads",
    r"(fb|drm_dp_aux|dri/card)[0-9]+": "it drives a display",
    r"watchdog[0-9]*|rtc[0-9]*|hwrng|hpet|nvram|mei[0-9]*|ipmi.*": "the host itself uses it",
}
_UNKNOWN = "what it is for is not known; offer it with `paths` if a pod needs it"


def explain(host: Host, judged: Collection[str]) -> Iterator[LeftOut]:
    """`judged` are the nodes and interfaces that have had their word."""
    for path in files_below(host, "/dev", depth=3):
        name, status = path.removeprefix("/dev/"), host.stat(path)
        if path in judged or not status or _NO_HARDWARE.fullmatch(name):
            continue
        is_node = stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode)
        if is_node or (stat.S_ISREG(status.st_mode) and not host.has_real_dev):
            yield LeftOut(
                path, _why(host, path, is_disk=stat.S_ISBLK(status.st_mode)), hardware=path
            )
    for interface in interfaces(host):
        if interface.name not in judged and (not interface.is_virtual or interface.kind == "can"):
            why = (
                "it carries the node's default route"
                if interface.name in uplinks(host)
                else "the host may be using this interface; if not, offer it with `net`"
            )
            yield LeftOut(interface.name, why, hardware=f"net:{interface.name}")


def _why(host: Host, path: str, *, is_disk: bool) -> str:
    if path in consoles(host):
        return "it is the node's console"
    if amd.PARTITION_FOLDER in sysfs_folder(host, path):
        return "it is a spare node of AMD's driver, or is not needed to compute"
    name = "sd" if is_disk else path.removeprefix("/dev/")
    return next((why for each, why in _REASONS.items() if re.fullmatch(each, name)), _UNKNOWN)
