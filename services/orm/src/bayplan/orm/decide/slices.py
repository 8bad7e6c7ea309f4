"""What the API server says of DRA devices: which ones a claim has, and their NUMA nodes."""

import asyncio
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from bayplan.common.aio.latest import Latest
from bayplan.common.aio.retry import retrying
from bayplan.common.aio.tasks import first_of
from bayplan.common.kube.client import ApiError, KubeClient
from bayplan.common.kube.list_watch import ListWatch
from bayplan.common.kube.objects import AnyObject, Pod
from bayplan.dra.api import ResourceApi, discover
from bayplan.dra.claims import ResourceClaim
from bayplan.dra.slices import Device, DeviceId, pools_of
from bayplan.placement import DeviceLocality

DISCOVERY_SECONDS = 60.0
_PCI_ATTRIBUTES = ("pcibusid", "pciaddress", "pcieroot")
PCI_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_PCI_ROOT = re.compile(r"pci[0-9a-f]{4,8}:[0-9a-f]{2}")


class Slices:
    """Follows the node's ResourceSlices while `run` runs.

    Where the cluster has no DRA, no device is ever found.
    """

    def __init__(self, client: KubeClient, node_name: str, sysroot: Path) -> None:
        self._client = client
        self.node_name = node_name
        self._sysroot = sysroot
        self.listed = Latest(False)
        """True once the slices, or the lack of DRA, have been learnt."""
        self._api: ResourceApi | None = None
        self._watch: ListWatch[AnyObject] | None = None
        self._seen: object = None
        self._devices: dict[DeviceId, Device] = {}

    async def run(self) -> None:
        while True:
            patiently = retrying("find the DRA API", when=lambda e: isinstance(e, ApiError))
            self._api = await patiently(discover, self._client)
            # The slices of Kubernetes 1.30 have another form, without NUMA nodes.
            if api := self._api if self._api and not self._api.kubelet_publishes else None:
                await self._follow(api)
            self.listed.set(True)
            await asyncio.sleep(1 if api else DISCOVERY_SECONDS)

    async def _follow(self, api: ResourceApi) -> None:
        """Watch the slices, until an upgrade of the cluster withdraws this version of the API."""
        fields = f"spec.nodeName={self.node_name}"
        self._watch = watch = ListWatch(self._client, api.slices, AnyObject, fields=fields)

        async def withdrawn() -> None:
            await watch.synced.until(bool)
            self.listed.set(True)
            await watch.served.until(lambda served: not served)

        await first_of(watch.run(), withdrawn())

    async def claims(self, pod: Pod, names: Iterable[str]) -> dict[str, ResourceClaim]:
        """Some of the pod's claims by name, read afresh. Raises ApiError."""
        await self.listed.until(bool)
        if not (api := self._api):
            return {}
        namespace = pod.metadata.namespace
        return {
            name: await self._client.get(api.claims, name, ResourceClaim, namespace=namespace)
            for name in names
        }

    def locate(self, wanted: DeviceId) -> tuple[DeviceLocality, str] | None:
        """The device's NUMA node and PCI address, where its slice says. None if no slice has it."""
        if self._watch and (seen := (self._watch, self._watch.objects.version)) != self._seen:
            pools = pools_of(self._watch.objects.value.values())
            self._seen, self._devices = seen, {d.id: d for pool in pools for d in pool.devices}
        if not (device := self._devices.get(wanted)):
            return None
        node = self._node_by_pci(device) if device.numa_node is None else device.numa_node
        # A person knows one of bayplan's own devices by its resource and id.
        own = device.resource and f"{device.resource} {device.readable_id}"
        near = DeviceLocality(own or f"{wanted.driver}/{wanted.name}", (node,) if node >= 0 else ())
        return near, next(filter(PCI_ADDRESS.fullmatch, _on_pci(device)), "")

    def _node_by_pci(self, device: Device) -> int:
        for place in _on_pci(device):
            for file in self._numa_files(place):
                with suppress(OSError, ValueError):
                    return int(file.read_text())
        return -1

    def _numa_files(self, pci: str) -> list[Path]:
        if PCI_ADDRESS.fullmatch(pci):
            return [self._sysroot / "sys/bus/pci/devices" / pci / "numa_node"]
        if _PCI_ROOT.fullmatch(pci):
            return sorted((self._sysroot / "sys/devices" / pci).glob("*/numa_node"))
        return []


def _on_pci(device: Device) -> list[str]:
    """The device's PCI address or root, under the names that drivers use, in any domain."""
    plain = {name.rpartition("/")[2].lower(): each for name, each in device.attributes.items()}
    values = filter(None, map(plain.get, _PCI_ATTRIBUTES))
    return [str(each[0] if isinstance(each, tuple) else each).lower() for each in values]
