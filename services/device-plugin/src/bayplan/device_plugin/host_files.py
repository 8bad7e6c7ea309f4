"""Files that others read about our devices: CDI specs, links to USB plugs, and files for Multus.

They stay when the service stops, since containers restart without it. Only `--cleanup` removes all.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import structlog
import xxhash

from bayplan.common.files import write_atomically
from bayplan.device_plugin.holders import HeldIds
from bayplan.hardware import cdi, device_info
from bayplan.hardware.device import Device, DeviceNode, device_id_of
from bayplan.hardware.host import Host
from bayplan.hardware.sources.device_nodes import nodes_at
from bayplan.hardware.sources.sysfs import PCI_ADDRESS
from bayplan.node import proofs

log = structlog.get_logger()
CDI_KIND = "device-plugin.bayplan.dev/device"
_SPEC_PREFIX = "bayplan-device-plugin_"
_INFO_NAME = re.compile(rf"(.+)-{PCI_ADDRESS.pattern}(::[0-9]+)?-device\.json")
_MARKER_PREFIX = ".bayplan_"
"""Other plugins write device-info files too. An empty file beside them marks each name of ours."""


class HostFiles:
    """Writes the files of each resource's devices, and removes unused ones. Its methods block."""

    def __init__(
        self, sysroot: Path, cdi_root: Path, socket_dir: Path, *, always_cdi: bool
    ) -> None:
        self.runtime: Callable[[], str] = str
        """Gives the name of the node's container runtime, if that is known."""
        host = Host(sysroot)
        self._sysroot = sysroot
        self._always_cdi = always_cdi
        self._specs = host.path(str(cdi_root))
        self._infos = host.path(device_info.FOLDER)
        self._plugs = socket_dir / "bayplan-plugs"
        self._current: dict[str, set[Path]] = {}
        """By resource: the files of the devices that it has now."""
        self._existing = set(self._specs.glob(f"{_SPEC_PREFIX}*.json"))
        self._existing.update(self._plugs.glob("*"))
        for marker in self._infos.glob(f"{_MARKER_PREFIX}*"):
            self._existing |= {marker, *self._infos_of(marker.name.removeprefix(_MARKER_PREFIX))}

    def write(
        self,
        resource: str,
        devices: Mapping[str, Device],
        withheld: Mapping[str, str],
        held: Collection[str],
        edited_away: Collection[str],
    ) -> dict[str, Device]:
        """Gives the devices as kubelet should get them: a CDI name replaces nodes where it must.

        A device that is unplugged or withheld loses its spec. The spec names a path, and whatever
        is at that path now may be a stranger's device, so no container may start with it.
        One that was only `edited_away` keeps its spec for the pod that holds it.
        """
        if resource not in self._current:
            self._existing |= self._infos_of(resource.replace("/", "-"))
        before, self._current[resource] = self._current.get(resource, set()), set()
        self.write_infos(resource, devices)
        replicas = {id_: devices[each] for id_ in held if (each := device_id_of(id_)) in devices}
        self.write_infos(resource, replicas)
        given = {
            id_: replace(device, fault=device.fault or withheld[id_], still_works=False)
            if id_ in withheld
            else self._with_plug(resource, self._with_spec(resource, device))
            for id_, device in devices.items()
        }
        for id_ in edited_away:
            for path in self._existing & self._needed_to_start(resource, id_):
                self._keep(resource, path)
        self.remove(before - self._current[resource])
        return given

    def write_infos(self, resource: str, devices: Mapping[str, Device]) -> None:
        """By advertised id. A replica gets its file only when it is handed out."""
        for id_, device in devices.items():
            if not has_info(device):
                continue
            info = device_info.content(device.attributes)
            files = {self._marker_path(resource): b"", self._info_path(resource, id_): info}
            try:
                for path, content in files.items():
                    if not path.exists() or path.read_bytes() != content:
                        write_atomically(path, content, mode=0o444, durable=False)
                    self._keep(resource, path)
            except OSError as error:
                log.warning("a device-info file was not written", id=id_, error=str(error))
                return

    def unused(self, resources: Collection[str], held: Mapping[str, HeldIds]) -> set[Path]:
        """All files but those of these resources' devices, and of what pods hold of any other."""
        wanted = set[Path]().union(*(self._current.get(name, ()) for name in resources))
        for name in held.keys() - resources if self._existing - wanted else ():
            for id_ in held[name].all:
                wanted |= self._needed_to_start(name, device_id_of(id_))
                wanted |= {self._info_path(name, id_), self._marker_path(name)}
        return self._existing - wanted

    def remove(self, paths: Iterable[Path]) -> None:
        for path in paths:
            with suppress(OSError):
                path.unlink(missing_ok=True)
                self._existing.discard(path)

    def needs_cdi(self, device: Device) -> bool:
        return any(
            self._always_cdi or (node.file_mode, node.uid, node.gid) != (None, None, None)
            for node in device.nodes
        )

    def _with_spec(self, resource: str, device: Device) -> Device:
        name, path = _cdi_name(resource, device.id), self._spec_path(resource, device.id)
        # Except by CDI, CRI-O gives no privileged container a node at a path that the host has.
        renamed = any(node.container_path != node.host_path for node in device.nodes)
        prefers_cdi = renamed and self.runtime() == "cri-o"
        # A pod may still have the name from before an edit, or from a run with --cdi.
        if not (self.needs_cdi(device) or prefers_cdi or (device.nodes and path in self._existing)):
            return device
        # Kubelet takes a folder of nodes, as generic-device-plugin gives them; CDI does not.
        host = Host(self._sysroot)
        nodes = tuple(
            replace(node, host_path=each, container_path=node.container_path + below)
            for node in device.nodes
            for each in nodes_at(host, node.host_path)
            for below in [each.removeprefix(node.host_path)]
        )
        mounts = tuple(proofs.proof_mounts(device, name))
        given = Device(id=device.id, nodes=nodes, mounts=mounts, links=device.links)
        edits = cdi.container_edits(given, self._sysroot)
        try:
            cdi.write_spec(path, cdi.build_spec(CDI_KIND, {name: edits}))
        except OSError as error:
            return replace(device, fault=f"cannot write its CDI spec {path}: {error.strerror}")
        self._keep(resource, path)
        if not self.needs_cdi(device):
            return replace(device, nodes_by_cdi=f"{CDI_KIND}={name}") if prefers_cdi else device
        return replace(device, nodes=(), cdi_names=(*device.cdi_names, f"{CDI_KIND}={name}"))

    def _with_plug(self, resource: str, device: Device) -> Device:
        """Adds a link to the raw USB node, since without CDI a pod has the same paths for life.

        Kubelet does not ask before a start if it has restarted while the plugin is away. The link
        then leads nowhere after a replug, and the runtime refuses the container.
        """
        raw = sorted(proofs.raw_usb_nodes(device) & device.hardware)
        if not (raw and device.nodes) or any(node.host_path in raw for node in device.nodes):
            return device
        name = _cdi_name(resource, device.id)
        link, scratch = self._plugs / name, self._plugs / f".{name}"
        try:
            if not (link.is_symlink() and link.readlink() == Path(raw[0])):
                self._plugs.mkdir(parents=True, exist_ok=True)
                scratch.unlink(missing_ok=True)
                scratch.symlink_to(raw[0])
                scratch.replace(link)
        except OSError as error:
            return replace(device, fault=f"cannot make the link {link}: {error.strerror}")
        self._keep(resource, link)
        on_host = link.relative_to(self._sysroot) if link.is_relative_to(self._sysroot) else link
        # With neither r nor w, the container cannot open it.
        node = DeviceNode(str("/" / on_host), f"{proofs.FOLDER}/{name}", permissions="m")
        return replace(device, nodes=(*device.nodes, node))

    def _needed_to_start(self, resource: str, device_id: str) -> set[Path]:
        return {self._spec_path(resource, device_id), self._plugs / _cdi_name(resource, device_id)}

    def _keep(self, resource: str, path: Path) -> None:
        self._existing.add(path)
        self._current.setdefault(resource, set()).add(path)

    def _infos_of(self, prefix: str) -> set[Path]:
        found = self._infos.glob(f"{prefix}-*")
        return {p for p in found if (name := _INFO_NAME.fullmatch(p.name)) and name[1] == prefix}

    def _spec_path(self, resource: str, device_id: str) -> Path:
        return self._specs / f"{_SPEC_PREFIX}{_cdi_name(resource, device_id)}.json"

    def _info_path(self, resource: str, id_: str) -> Path:
        return self._infos / device_info.file_name(resource, id_)

    def _marker_path(self, resource: str) -> Path:
        return self._infos / f"{_MARKER_PREFIX}{resource}".replace("/", "-")


def has_info(device: Device) -> bool:
    """Whether it gets a device-info file, as a PCI function does."""
    return device.attributes.get("pciBusID") == device.id


def _cdi_name(resource: str, device_id: str) -> str:
    """Kubelet stores it for the pod's life, so it must never change."""
    readable = re.sub("[^A-Za-z0-9]+", "-", f"{resource.partition('/')[2]}-{device_id}").strip("-")
    return f"{readable}-{xxhash.xxh3_64_hexdigest(f'{resource}={device_id}'.encode())[:12]}"
