"""What is in the way of a change. Each function gives the first reason, or nothing."""

from collections.abc import Collection, Iterator, Mapping

from bayplan.hardware.pci_set_up.changes import PCI_BUS, made_its_vfs, records, use_by_the_host
from bayplan.hardware.sources import nvidia
from bayplan.hardware.sources.interface import AWAY, INTERFACES, Interface
from bayplan.hardware.sources.pci_function import BRIDGE, DISK, Function

InUse = Mapping[str, str]
"""By the names of `Device.hardware`: why bayplan may not take that hardware from its driver."""


def against_making_vfs(function: Function, count: int, in_use: InUse) -> str:
    most = function.hex("sriov_totalvfs")
    if not most.isdecimal() or int(most) < count:
        return f"it can have at most {most}" if most else "it does not have SR-IOV"
    if not function.link("driver") or function.on_vfio:
        return "it is not bound to its own driver"
    if function.interface_is_away:
        return AWAY
    if vfs := function.vfs:
        if not made_its_vfs(function):
            return f"it has {len(vfs)}, which bayplan did not make; remove them, or say so in vfs"
        return against_removing_vfs(function, in_use)
    return _held(function, in_use)


def against_removing_vfs(function: Function, in_use: InUse) -> str:
    reasons = ((each.address, against_unbinding(each, in_use)) for each in function.vfs)
    return next((f"of its VF {address}, {reason}" for address, reason in reasons if reason), "")


def against_binding(function: Function, driver: str, others: Collection[str], in_use: InUse) -> str:
    """`others` are the addresses that are to be bound with it."""
    host = function.host
    if not host.stat(f"{PCI_BUS}/drivers/{driver}"):
        return "that driver is not loaded; load it at each boot, in /etc/modules-load.d"
    if "vfio" in driver:
        for other in function.group_blockers():
            if other.address not in others:
                return f"its IOMMU group also has {other.address}, bound to {other.link('driver')}"
    return against_unbinding(function, in_use)


def against_unbinding(function: Function, in_use: InUse) -> str:
    return _held(function, in_use) or next(_uses_by_the_host(function), "")


def _held(function: Function, in_use: InUse) -> str:
    names = [
        f"pci:{function.address}",
        *(f"net:{name}" for name in function.interfaces),
        *function.device_nodes().values(),
        *(gpu.node for gpu in nvidia.gpus(function.host) if gpu.address == function.address),
    ]
    return next((in_use[name] for name in names if name in in_use), "")


def _uses_by_the_host(function: Function) -> Iterator[str]:
    host, driver = function.host, function.link("driver")
    bound_here = function.address in records(host).load()
    if function.has_vfs:
        yield "its VFs depend on it"
    if function.interface_is_away:
        yield AWAY
    if driver and not bound_here:
        if function.hex("class").startswith((DISK, BRIDGE)):
            yield "it is a disk controller or a bridge, which the host may be using"
        if function.hex("boot_vga") == "1":
            yield "it is the host's display"
        if function.on_vfio or function.names("uio/uio*"):
            yield f"something else has bound it to {driver}, and may have it open"
    # An interface may be further down, as a USB adapter's is below its controller.
    named = (host.resolve(f"{INTERFACES}/{name}") for name in host.names(INTERFACES))
    below = [each for each in named if each.startswith(f"{host.resolve(function.folder)}/")]
    yield from filter(None, (use_by_the_host(Interface(host, folder)) for folder in below))
