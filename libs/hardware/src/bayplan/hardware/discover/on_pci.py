"""Suggestions for PCI functions: GPUs, accelerators and VFs."""

from collections.abc import Iterator

from bayplan.hardware.cdi import installed_kinds
from bayplan.hardware.discover.suggestion import (
    OPEN_TO_ALL,
    LeftOut,
    Model,
    Suggestion,
    by_path,
    slug,
)
from bayplan.hardware.host import Host
from bayplan.hardware.sources import nvidia
from bayplan.hardware.sources.device_nodes import natural
from bayplan.hardware.sources.pci_function import Function, functions
from bayplan.hardware.sources.uplink import uplinks

DISK, NETWORK, DISPLAY = "01", "02", "03"
ACCELERATORS = ("12", "0b40")
INTEL = "8086"
GPU_MAKERS = {"10de": "nvidia", "1002": "amd", INTEL: "intel"}
BMC_MAKERS = ("1a03", "102b", "19e5", "18ca", "1912")
"""ASPEED, Matrox, Huawei, XGI and Renesas make the displays of servers' management controllers."""
VF_DRIVERS = ("iavf", "igbvf", "ixgbevf")
MELLANOX_VFS = ("1014", "1016", "1018", "101a", "101c", "101e")
"""In a virtual machine a VF has no physical function to be known by."""
SHARED_GPU_REPLICAS = 4


def suggest(host: Host) -> Iterator[Suggestion | LeftOut]:
    yield from _described_by_vendor(host)
    for function in functions(host):
        class_ = function.hex("class")
        if class_.startswith(DISK):
            continue
        if uplinks(host).intersection(function.interfaces):
            yield _left_out(function, "it carries the node's default route")
        elif function.has_vfs:
            yield _left_out(function, "it is a physical function, and its VFs depend on it")
        elif function.parent or _is_lone_vf(function):
            yield _vfs(function)
        elif class_.startswith(DISPLAY):
            yield _gpu(function)
        elif class_.startswith(ACCELERATORS) or function.names("accel/*", "apex/*"):
            yield _card(function, "accelerator", "An accelerator")


def node_paths(host: Host) -> set[str]:
    """The device nodes of PCI functions, which `in_dev` must not suggest again."""
    return {path for function in functions(host) for path in function.device_nodes().values()}


def _described_by_vendor(host: Host) -> Iterator[Suggestion]:
    for kind in sorted(installed_kinds(host)):
        vendor, _, class_ = kind.partition("/")
        # Other Kubernetes drivers write specs too, under longer names, for their own use.
        if class_ == "gpu" and vendor.count(".") == 1 and vendor != "bayplan.dev":
            name = slug(f"{vendor.partition('.')[0]}-gpu", "gpu")
            yield Suggestion(name, f"The GPUs in the CDI spec of {kind}", {"cdi": {"kind": kind}})
    if gpus := sorted((gpu.node for gpu in nvidia.gpus(host)), key=natural):
        control = [by_path(path, shared=True) for path in nvidia.CONTROL_NODES if host.stat(path)]
        yield Suggestion(
            "nvidia-gpu",
            "NVIDIA GPUs, without the driver's libraries",
            {"paths": [{"group": [by_path(node), *control]} for node in gpus]},
            advice="For those, run `nvidia-ctk cdi generate` on the node and discover again.",
        )


def _model(function: Function) -> Model:
    return Model("pci", function.hex("vendor"), function.hex("device"))


def _left_out(function: Function, why: str) -> LeftOut:
    what = " ".join([function.address, *function.interfaces[:1]])
    return LeftOut(what, why, _model(function), f"pci:{function.address}")


def _selecting(function: Function, **keys: object) -> dict[str, object]:
    """Every function of this model that has the same driver."""
    selector = {"vendor": function.hex("vendor"), "device": function.hex("device"), **keys}
    driver = {"driver": function.link("driver")} if function.link("driver") else {}
    return {"pci": selector | driver | (OPEN_TO_ALL if function.device_nodes() else {})}


def _is_lone_vf(function: Function) -> bool:
    mellanox = function.hex("vendor") == "15b3" and function.hex("device") in MELLANOX_VFS
    return mellanox or function.link("driver") in VF_DRIVERS


def _vfs(function: Function) -> Suggestion:
    kind = "vfio" if function.on_vfio else "vf"
    is_nic = function.hex("class").startswith(NETWORK) and not function.on_vfio
    advice = "A CNI plugin, such as SR-IOV CNI, moves the interface into the pod." * is_nic
    if not (parent := function.parent):
        return Suggestion(kind, "VFs", _selecting(function), _model(function), advice)
    known_as = [*parent.interfaces, parent.address][0]
    keys = _selecting(function, physicalFunction=known_as)
    name = slug(f"{known_as}-{kind}", kind)
    return Suggestion(name, f"The VFs of {known_as}", keys, _model(function), advice)


def _gpu(function: Function) -> Suggestion | LeftOut:
    vendor = function.hex("vendor")
    if vendor in BMC_MAKERS:
        return _left_out(function, "it is the display of the management controller")
    if function.names("drm/card*") and not function.names("drm/renderD*"):
        return _left_out(function, "it is only a display")
    name = f"{GPU_MAKERS[vendor]}-gpu" if vendor in GPU_MAKERS else "gpu"
    shared = vendor == INTEL and not function.on_vfio
    return _card(function, name, "A GPU", replicas=SHARED_GPU_REPLICAS if shared else 1)


def _card(function: Function, name: str, what: str, *, replicas: int = 1) -> Suggestion | LeftOut:
    if not function.device_nodes():
        return _left_out(function, "no device node was found for it; is its driver loaded?")
    if not function.on_vfio:
        keys = _selecting(function) | ({"replicas": replicas} if replicas > 1 else {})
        return Suggestion(name, what, keys, _model(function))
    whole = function.siblings and all(each.on_vfio for each in function.siblings)
    keys = _selecting(function, allFunctions=True) if whole else _selecting(function)
    return Suggestion(f"{name}-vfio", f"{what}, for a virtual machine", keys, _model(function))
