"""Files that others read about our devices: CDI specs, and device-info files for Multus."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import structlog
import xxhash

from bayplan.common.files import write_atomically
from bayplan.hardware import cdi
from bayplan.hardware.device import Device, device_id_of, replica_ids
from bayplan.hardware.host import Host
from bayplan.hardware.inventory.resource import Resource
from bayplan.hardware.sources.device_nodes import nodes_at

log = structlog.get_logger()
CDI_KIND = "device-plugin.bayplan.dev/device"
DEVICE_INFO_FOLDER = "/var/run/k8s.cni.cncf.io/devinfo/dp"
_SPEC_PREFIX = "bayplan-device-plugin_"


class HostFiles:
    """The methods block. Files stay when the service stops, since containers restart without it."""

    def __init__(self, sysroot: Path, cdi_root: Path, *, always_cdi: bool) -> None:
        host = Host(sysroot)
        self._sysroot = sysroot
        self._always_cdi = always_cdi
        self._specs = host.path(str(cdi_root))
        self._infos = host.path(DEVICE_INFO_FOLDER)
        self._written = set(self._specs.glob(f"{_SPEC_PREFIX}*.json"))

    def write(
        self, resource: Resource, devices: Sequence[Device], withheld: Collection[str]
    ) -> list[Device]:
        """The devices as kubelet should get them: a CDI name replaces the nodes where it must."""
        for id_ in withheld:
            # Its new nodes are another's, and its old ones may be: a restart must get neither.
            if (path := self._spec_path(resource.name, id_)) in self._written:
                with suppress(OSError):
                    path.unlink()
        for device in devices:
            if device.attributes.get("pciBusID") == device.id:
                self._write_info(resource, device)
        return [
            self._through_cdi(resource, d) if self.needs_cdi(d) and d.id not in withheld else d
            for d in devices
        ]

    def keep_only(self, ids: Mapping[str, Collection[str]]) -> None:
        """Remove the files of all but these advertised ids, by resource."""
        if not self._written:
            return
        wanted = {
            path
            for name, each in ids.items()
            for id_ in each
            for path in (self._spec_path(name, device_id_of(id_)), self._info_path(name, id_))
        }
        for path in self._written - wanted:
            with suppress(OSError):
                path.unlink()
        self._written &= wanted

    def needs_cdi(self, device: Device) -> bool:
        return any(
            self._always_cdi or (node.file_mode, node.uid, node.gid) != (None, None, None)
            for node in device.nodes
        )

    def _through_cdi(self, resource: Resource, device: Device) -> Device:
        name, path = _cdi_name(resource.name, device.id), self._spec_path(resource.name, device.id)
        # Kubelet takes a folder of nodes, as generic-device-plugin gives them; CDI does not.
        host = Host(self._sysroot)
        nodes = tuple(
            replace(node, host_path=each, container_path=node.container_path + below)
            for node in device.nodes
            for each in nodes_at(host, node.host_path)
            for below in [each.removeprefix(node.host_path)]
        )
        edits = cdi.container_edits([Device(id=device.id, nodes=nodes)], self._sysroot)
        try:
            cdi.write_spec(path, cdi.build_spec(CDI_KIND, {name: edits}))
        except OSError as error:
            return replace(device, fault=f"cannot write its CDI spec {path}: {error.strerror}")
        self._written.add(path)
        return replace(device, nodes=(), cdi_names=(*device.cdi_names, f"{CDI_KIND}={name}"))

    def _write_info(self, resource: Resource, device: Device) -> None:
        names = {"pciBusID": "pci-address", "pfBusID": "pf-pci-address", "rdma": "rdma-device"}
        pci = {key: device.attributes[a] for a, key in names.items() if a in device.attributes}
        content = json.dumps({"type": "pci", "version": "1.1.0", "pci": pci}).encode()
        for id_ in replica_ids(device.id, resource.replicas):
            path = self._info_path(resource.name, id_)
            try:
                if not path.exists() or path.read_bytes() != content:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    write_atomically(path, content, mode=0o444, durable=False)
                self._written.add(path)
            except OSError as error:
                log.warning("a device-info file was not written", path=path, error=error.strerror)
                return

    def _spec_path(self, resource: str, device_id: str) -> Path:
        return self._specs / f"{_SPEC_PREFIX}{_cdi_name(resource, device_id)}.json"

    def _info_path(self, resource: str, id_: str) -> Path:
        return self._infos / f"{resource}-{id_}-device.json".replace("/", "-")


def _cdi_name(resource: str, device_id: str) -> str:
    """Kubelet stores it for the pod's life, so it must never change."""
    readable = re.sub("[^A-Za-z0-9]+", "-", f"{resource.partition('/')[2]}-{device_id}").strip("-")
    return f"{readable}-{xxhash.xxh3_64_hexdigest(f'{resource}={device_id}'.encode())[:12]}"
