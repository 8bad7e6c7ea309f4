"""The Container Device Interface: reading vendors' specs, and writing our own."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec

from bayplan.common.documents import load_documents
from bayplan.common.errors import ConfigError
from bayplan.common.files import write_atomically
from bayplan.common.flags import matching
from bayplan.hardware.device import Device, DeviceNode
from bayplan.hardware.host import MAX_PATH_LENGTH, Host

Json = dict[str, Any]
SPEC_FOLDERS = ("/etc/cdi", "/var/run/cdi", "/run/cdi")
"""Lowest priority first. The last is usually the one before it under another name."""
_PART = "[A-Za-z]([-A-Za-z0-9_.]*[A-Za-z0-9])?"
parse_kind = matching(f"{_PART}/{_PART}", "is not a CDI kind; write it like nvidia.com/gpu")
_Path = Annotated[str, msgspec.Meta(max_length=MAX_PATH_LENGTH, pattern=r"^[^\x00]*$")]
_Name = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9]([-A-Za-z0-9_.:]*[A-Za-z0-9])?\Z")]


class _Node(msgspec.Struct, rename="camel", frozen=True):
    path: _Path
    host_path: _Path | None = None
    type: str | None = None
    major: int | None = None
    minor: int | None = None


class _Mount(msgspec.Struct, rename="camel", frozen=True):
    host_path: _Path = ""


class _Edits(msgspec.Struct, rename="camel"):
    device_nodes: tuple[_Node, ...] | None = None
    mounts: tuple[_Mount, ...] | None = None


class _SpecDevice(msgspec.Struct, rename="camel"):
    name: _Name | Annotated[int, msgspec.Meta(ge=0)]
    container_edits: Json


class _Spec(msgspec.Struct, rename="camel"):
    cdi_version: str
    kind: str
    devices: list[_SpecDevice]
    container_edits: _Edits | None = None


@dataclass(frozen=True)
class SpecDevice:
    """One named device of a vendor's CDI spec."""

    kind: str
    name: str
    node_paths: frozenset[str]
    """On the host; without those that the spec gives to all of its devices."""
    edits: Json
    fault: str = ""
    file: str = ""
    needed_nodes: Mapping[str, str] = field(default_factory=dict)
    """Every node that a container gets, with the spec's number, if any: c195:0, or just 195:0."""
    needed_mounts: tuple[str, ...] = ()

    @property
    def qualified_name(self) -> str:
        return f"{self.kind}={self.name}"


def read_devices(host: Host, kind: str, folders: Iterable[str] = SPEC_FOLDERS) -> list[SpecDevice]:
    """The devices of one kind, as a runtime would resolve them, from the lowest priority up.

    A bad file is noted and skipped.
    """
    devices: dict[str, SpecDevice] = {}
    kinds: set[str] = set()
    for folder in dict.fromkeys(map(host.resolve, folders)):
        files: dict[str, str] = {}
        for name in host.names(folder):
            if not name.endswith((".json", ".yaml")):
                continue
            # The folder also fills with specs of claims, which are not worth parsing.
            declared = _declared_kinds(host.path(f"{folder}/{name}"))
            kinds |= declared
            if declared and kind not in declared:
                continue
            for device in _read_spec(host, f"{folder}/{name}"):
                if device.kind != kind:
                    continue
                if device.name in files:
                    clash = f"{files[device.name]} and {name} in {folder} both define it"
                    device = replace(device, fault=clash)
                devices.pop(device.name, None)
                files[device.name], devices[device.name] = name, device
    if not devices:
        others = f"; there are specs for {', '.join(sorted(kinds))}" if kinds else ""
        host.note(f"no CDI spec in {' or '.join(folders)} has the kind {kind}{others}")
    return list(devices.values())


def installed_kinds(host: Host) -> set[str]:
    """The kinds of the specs in the usual folders."""
    files = (f"{folder}/{name}" for folder in SPEC_FOLDERS for name in host.names(folder))
    specs = (file for file in files if file.endswith((".json", ".yaml")))
    return {kind for file in specs for kind in _declared_kinds(host.path(file))}


def _declared_kinds(path: Path) -> set[str]:
    with suppress(OSError), path.open(errors="replace") as file:
        return set(re.findall(r"""\bkind["']?\s*:\s*["']?([-\w.]+/[-\w.]+)""", file.read(1 << 16)))
    return set()


def _read_spec(host: Host, path: str) -> list[SpecDevice]:
    try:
        [spec] = msgspec.convert(load_documents(host.path(path)), tuple[_Spec])
        return [_spec_device(path, spec, each) for each in spec.devices]
    except (ConfigError, msgspec.ValidationError) as error:
        host.note(f"{path} is skipped: {error}")
        return []


def _spec_device(file: str, spec: _Spec, device: _SpecDevice) -> SpecDevice:
    own = msgspec.convert(device.container_edits, _Edits)
    both = own, spec.container_edits or _Edits()
    return SpecDevice(
        spec.kind,
        str(device.name),
        frozenset(node.host_path or node.path for node in own.device_nodes or ()),
        device.container_edits,
        file=file,
        needed_nodes={
            node.host_path or node.path: _number(node)
            for edits in both
            for node in edits.device_nodes or ()
        },
        needed_mounts=tuple(mount.host_path for edits in both for mount in edits.mounts or ()),
    )


def _number(node: _Node) -> str:
    """Empty where the runtime looks the node up on the host, as each container starts."""
    given = node.type in ("c", "b", "", None) and node.major
    return f"{node.type or ''}{node.major}:{node.minor or 0}" if given else ""


def container_edits(device: Device, sysroot: Path) -> Json:
    """The device's nodes and mounts; not its variables or `cdi_names`. May be empty."""
    host = Host(sysroot)
    # Runtimes do not follow a symlink here. They look up the numbers as each container starts.
    edits = {
        "deviceNodes": [
            _node_edit(node, device.links.get(node.host_path) or host.resolve(node.host_path))
            for node in dict.fromkeys(device.nodes)
        ],
        "mounts": [
            {
                "hostPath": mount.host_path,
                "containerPath": mount.container_path,
                "options": ["rbind", "ro" if mount.read_only else "rw"],
            }
            for mount in dict.fromkeys(device.mounts)
        ],
    }
    return {key: value for key, value in edits.items() if value}


def _node_edit(node: DeviceNode, real: str) -> Json:
    edit = {
        "path": node.container_path,
        "hostPath": None if real == node.container_path else real,
        "permissions": node.permissions,
        "fileMode": node.file_mode,
        "uid": node.uid,
        "gid": node.gid,
    }
    return {key: value for key, value in edit.items() if value is not None}


def build_spec(kind: str, devices: Mapping[str, Json]) -> Json:
    """A spec of these edits, by device name, that declares the lowest version that will do."""
    return {
        "cdiVersion": _version_needed(kind, devices),
        "kind": kind,
        "devices": [{"name": name, "containerEdits": edits} for name, edits in devices.items()],
    }


def _version_needed(kind: str, devices: Mapping[str, Json]) -> str:
    """For device nodes, variables and plain mounts, which are all the edits that bayplan makes."""
    if "." in kind.partition("/")[2]:
        return "0.6.0"
    nodes = (node for edits in devices.values() for node in edits.get("deviceNodes", ()))
    is_later = any(name[:1].isdigit() for name in devices) or any("hostPath" in n for n in nodes)
    return "0.5.0" if is_later else "0.3.0"


def write_spec(path: Path, spec: Json) -> bool:
    """Atomic, and only if the file differs; says whether it did. Not synced: /run is memory."""
    content = json.dumps(spec, sort_keys=True).encode() + b"\n"
    with suppress(FileNotFoundError):
        if path.read_bytes() == content:
            return False
    write_atomically(path, content, mode=0o644, durable=False)
    return True
