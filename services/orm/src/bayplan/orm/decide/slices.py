"""What the API server says of DRA devices: which ones a claim has, and their NUMA nodes."""

import asyncio
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec import field

from bayplan.common.aio.latest import Latest
from bayplan.common.aio.retry import retrying
from bayplan.common.aio.tasks import first_of
from bayplan.common.kube.client import ApiError, KubeClient
from bayplan.common.kube.list_watch import ListWatch
from bayplan.common.kube.objects import Fields, KubeObject, Pod
from bayplan.dra.api import ResourceApi, discover
from bayplan.dra.claims import ResourceClaim

DISCOVERY_SECONDS = 60.0
# Drivers agree on no one name, so any domain will do.
_NUMA_ATTRIBUTES = ("numanode", "numa", "numanodeid", "numa_node")
_PCI_ATTRIBUTES = ("pcibusid", "pciaddress", "pcieroot")
_PCI_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_PCI_ROOT = re.compile(r"pci[0-9a-f]{4,8}:[0-9a-f]{2}")


class DraDevice(NamedTuple):
    driver: str
    pool: str
    name: str


class _Attribute(Fields, frozen=True):
    number: int | None = field(default=None, name="int")
    string: str = ""
    ints: tuple[int, ...] = ()
    strings: tuple[str, ...] = ()

    @property
    def first(self) -> str:
        """A list of NUMA nodes begins with the device's own; the rest are only near it."""
        values = (self.number, *self.ints, *self.strings, self.string)
        return str(next(each for each in values if each is not None))


class _Basic(Fields, frozen=True):
    attributes: dict[str, _Attribute] = field(default_factory=dict)


class _Device(_Basic, frozen=True):
    name: str = ""
    basic: _Basic | None = None
    """Where the attributes are before v1beta2."""


class _Pool(Fields, frozen=True):
    name: str = ""
    generation: int = 0


class _SliceSpec(Fields, frozen=True):
    driver: str = ""
    pool: _Pool = _Pool()
    devices: tuple[_Device, ...] = ()


class _Slice(KubeObject, frozen=True):
    spec: _SliceSpec = _SliceSpec()


class Slices:
    """Current while `run` runs. Where the cluster has no DRA, no device is ever found."""

    def __init__(self, client: KubeClient, node_name: str, sysroot: Path) -> None:
        self._client = client
        self.node_name = node_name
        self._sysroot = sysroot
        self.listed = Latest(False)
        """True once the slices, or the lack of DRA, have been learnt."""
        self._api: ResourceApi | None = None
        self._watch: ListWatch[_Slice] | None = None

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
        """Until an upgrade of the cluster withdraws this version."""
        fields = f"spec.nodeName={self.node_name}"
        self._watch = watch = ListWatch(self._client, api.slices, _Slice, fields=fields)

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

    def numa_nodes(self, wanted: DraDevice) -> frozenset[int] | None:
        """Empty if its slice doesn't say, and None if no slice of this node lists it."""
        if (attributes := self._attributes(wanted)) is None:
            return None
        node = self._node_of(attributes)
        return frozenset([node] if node >= 0 else [])

    def label(self, wanted: DraDevice) -> str:
        """For a person. One of bayplan's own devices goes by the resource and id of `status`."""
        attributes = self._attributes(wanted) or {}
        if "resource" in attributes and "id" in attributes:
            return f"{attributes['resource'].first} {attributes['id'].first}"
        return f"{wanted.driver}/{wanted.name}"

    def _attributes(self, wanted: DraDevice) -> dict[str, _Attribute] | None:
        specs = [each.spec for each in self._watch.objects.value.values()] if self._watch else []
        for spec in sorted(specs, key=lambda spec: -spec.pool.generation):
            if (spec.driver, spec.pool.name) == (wanted.driver, wanted.pool):
                for device in spec.devices:
                    if device.name == wanted.name:
                        return (device.basic or device).attributes
        return None

    def _node_of(self, attributes: dict[str, _Attribute]) -> int:
        plain = {name.rpartition("/")[2].lower(): value for name, value in attributes.items()}
        for value in filter(None, map(plain.get, _NUMA_ATTRIBUTES)):
            with suppress(ValueError):
                return int(value.first)
        for value in filter(None, map(plain.get, _PCI_ATTRIBUTES)):
            for file in self._numa_files(value.first.lower()):
                with suppress(OSError, ValueError):
                    return int(file.read_text())
        return -1

    def _numa_files(self, pci: str) -> list[Path]:
        if _PCI_ADDRESS.fullmatch(pci):
            return [self._sysroot / "sys/bus/pci/devices" / pci / "numa_node"]
        if _PCI_ROOT.fullmatch(pci):
            return sorted((self._sysroot / "sys/devices" / pci).glob("*/numa_node"))
        return []
