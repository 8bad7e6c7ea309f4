"""Suggestions for PCI functions: GPUs, accelerators, VFs, RDMA and capture cards."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from bayplan.hardware.cdi import installed_kinds
from bayplan.hardware.discover.suggestion import (
    OPEN_TO_ALL,
    SHARED_REPLICAS,
    LeftOut,
    Model,
    Suggestion,
    by_path,
    slug,
)
from bayplan.hardware.discover.trial import devices_of
from bayplan.hardware.host import Host
from bayplan.hardware.sources import amd, nvidia
from bayplan.hardware.sources.device_nodes import natural
from bayplan.hardware.sources.pci_function import DISK, DISPLAY, NETWORK, Function, functions
from bayplan.hardware.sources.uplink import uplinks

NVIDIA = "nvidia.com"
ACCELERATORS = ("12", "0b40")
OWN_JOBS = ("0400", "0480", "10", "ff")
"""The classes of capture cards, of encryption, and of what fits no class, as many FPGAs do."""
INTEL = "8086"
GPU_MAKERS = {"10de": "nvidia", "1002": "amd", INTEL: "intel"}
BMC_MAKERS = ("1a03", "102b", "19e5", "18ca", "1912")
"""ASPEED, Matrox, Huawei, XGI and Renesas make the displays of servers' management controllers."""
VF_DRIVERS = ("iavf", "igbvf", "ixgbevf")
MELLANOX_VFS = ("1014", "1016", "1018", "101a", "101c", "101e")
"""In a virtual machine a VF has no physical function to be known by."""
SHARED_GPU_REPLICAS = 4


def suggest(host: Host, sysroot: Path) -> Iterator[Suggestion | LeftOut]:
    yield from _described_by_vendor(host, sysroot)
    for function in functions(host):
        if found := _of_function(function):
            yield (
                replace(found, address=function.address) if isinstance(found, Suggestion) else found
            )


def _of_function(function: Function) -> Suggestion | LeftOut | None:
    """None for a part of the machine itself, such as a bridge."""
    class_, has_nodes = function.hex("class"), bool(function.device_nodes())
    if class_.startswith(DISK):
        return _left_out(function, "it is a disk") if function.on_vfio else None
    if uplinks(function.host).intersection(function.interfaces):
        return _left_out(function, "it carries the node's default route")
    if function.has_vfs:
        return _left_out(function, "it is a physical function, and its VFs depend on it")
    if function.parent or _is_lone_vf(function):
        return _vfs(function)
    if class_.startswith(DISPLAY):
        return _gpu(function)
    if class_.startswith(ACCELERATORS) or function.names("accel/*", "apex/*"):
        return _card(function, "accelerator", "An accelerator")
    if class_.startswith(NETWORK) and has_nodes and not function.on_vfio:
        keys = _selecting(function, address=function.address) | {"replicas": SHARED_REPLICAS}
        name = slug("-".join(["rdma", *function.names("infiniband/*")[:1]]), "rdma")
        return Suggestion(name, "An RDMA card, which pods share", keys, _model(function))
    if function.on_vfio or (class_.startswith(OWN_JOBS) and has_nodes):
        # Each is wired to something else, so two of one model are not interchangeable.
        keys, kind = _selecting(function, address=function.address), function.link("driver")
        return Suggestion(
            slug(kind, "card"), f"A card that is bound to {kind}", keys, _model(function)
        )
    if class_.startswith(NETWORK) and not function.interfaces:
        return _left_out(function, "it has no interface here; is its driver loaded?")
    if class_.startswith(OWN_JOBS) and not function.link("driver"):
        return _left_out(function, "no driver is bound to it")
    return None


def nodes_and_interfaces(host: Host) -> set[str]:
    """The device nodes and interfaces of the PCI functions that have had their word."""
    judged = filter(_of_function, functions(host))
    return {name for each in judged for name in (*each.device_nodes().values(), *each.interfaces)}


def _in_a_cdi_spec(kind: str, sysroot: Path) -> Iterator[Suggestion]:
    """Whole GPUs are one resource, and MIG slices of each size another."""
    maker, keys = kind.partition(".")[0], {"cdi": {"kind": kind}}
    by_size = defaultdict[str, list[str]](list)
    for each in devices_of(keys, sysroot):
        size = f"{int(each.attributes.get('memoryBytes', 0)) >> 30 or ''}"
        is_slice = any(name.startswith(nvidia.SLICE_NODES) for name in each.hardware)
        # Slices whose size is not known may differ, so none of them are pooled.
        by_size[(f"mig-{size}gb" if size else each.id) if is_slice else ""].append(each.id)
    for size, names in by_size.items():
        chosen = {"cdi": {"kind": kind, "names": names}} if len(by_size) > 1 else keys
        if size:
            name = size if size.startswith("mig-") else "mig"
            yield Suggestion(name, "A MIG slice", chosen, domain=NVIDIA)
        elif kind == nvidia.KIND:
            yield Suggestion("gpu", f"The GPUs in the CDI spec of {kind}", chosen, domain=NVIDIA)
        else:
            shared = {"replicas": SHARED_GPU_REPLICAS} if maker == "intel" else {}
            what = f"The GPUs in the CDI spec of {kind}"
            yield Suggestion(slug(f"{maker}-gpu", "gpu"), what, {**chosen, **shared})


def _described_by_vendor(host: Host, sysroot: Path) -> Iterator[Suggestion | LeftOut]:
    for kind in sorted(installed_kinds(host)):
        vendor, _, class_ = kind.partition("/")
        # Other Kubernetes drivers write specs too, under longer names, for their own use.
        if vendor.count(".") != 1 or vendor == "bayplan.dev":
            continue
        if class_ == "gpu":
            yield from _in_a_cdi_spec(kind, sysroot)
        else:
            yield LeftOut(f"The CDI kind {kind}", "its devices may differ; offer them with `cdi`")
    by_card = defaultdict[str, list[amd.Partition]](list)
    for part in amd.partitions(host):
        by_card[part.address].append(part)
    for count in sorted({len(parts) for parts in by_card.values()} - {1}):
        nodes = [e.render_node for parts in by_card.values() if len(parts) == count for e in parts]
        what = f"AMD GPUs, each in {count} partitions"
        yield Suggestion(f"amd-gpu-1of{count}", what, {"paths": list(map(by_path, nodes))})
    if gpus := sorted((gpu.node for gpu in nvidia.gpus(host)), key=natural):
        control = [by_path(path, shared=True) for path in nvidia.CONTROL_NODES if host.stat(path)]
        yield Suggestion(
            "gpu",
            "NVIDIA GPUs, without the driver's libraries",
            {"paths": [{"group": [by_path(node), *control]} for node in gpus]},
            advice="For those, run `nvidia-ctk cdi generate` on the node and discover again.",
            domain=NVIDIA,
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
