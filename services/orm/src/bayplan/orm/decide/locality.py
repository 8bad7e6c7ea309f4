"""Which NUMA nodes each container's devices are on. Others have already chosen the devices."""

import asyncio
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import grpc

from bayplan.common.errors import describe
from bayplan.common.kube.client import ApiError
from bayplan.common.kube.objects import Container, Pod
from bayplan.common.kubelet.layout import KubeletLayout
from bayplan.common.kubelet.pod_resources import PodResourcesClient
from bayplan.common.rpc.channel import has_code
from bayplan.dra.claims import ResourceClaim
from bayplan.dra.slices import DeviceId
from bayplan.node.claims import WHOLE_CLAIM, includes, requests_used
from bayplan.node.kubelet_checkpoint import read_allocations
from bayplan.orm.decide.slices import PCI_ADDRESS, Slices
from bayplan.placement import DeviceLocality
from bayplan.placement.grants import CLAIMS_DRIVER
from bayplan.wire import podresources_v1_pb2 as v1

Localities = dict[str, list[DeviceLocality]]
"""By container name."""


@dataclass
class Found:
    """Where a pod's devices are, and what could not be learnt about them."""

    devices: Localities = field(default_factory=dict)
    pci_devices: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """By container name: the addresses of those that are known to be on PCI."""
    late: list[str] = field(default_factory=list)
    """A sentence for each source that did not answer in time."""
    unlisted: list[str] = field(default_factory=list)
    """A sentence for each DRA device that is in no slice."""
    unknown: list[str] = field(default_factory=list)
    """A sentence for each resource whose NUMA node nobody knows, where there are several."""


@dataclass(eq=False)
class Locator:
    """Asks kubelet and the API server which devices a pod has, and on which NUMA nodes."""

    layout: KubeletLayout
    kubelet: PodResourcesClient
    slices: Slices | None

    async def locate(
        self, pod: Pod, claims: Mapping[str, ResourceClaim], *, deadline: float
    ) -> Found:
        """What can be learnt by the deadline. `claims` are the pod's, if they have been read."""
        now, trouble = asyncio.get_running_loop().time(), ""
        answered: dict[str, v1.ContainerResources] = {}
        try:
            # Half of the time is left for the other sources.
            async with asyncio.timeout_at((now + deadline) / 2):
                if not claims or any(map(_has_extended, pod.all_containers)):
                    answered = {each.name: each for each in await self._ask_kubelet(pod)}
        except (grpc.aio.AioRpcError, TimeoutError) as error:
            trouble = describe(error)
        found = Found({name: _plugin_devices(each.devices) for name, each in answered.items()})
        try:
            async with asyncio.timeout_at(deadline):
                # PodResources omits init containers, and a busy client can use up its rate limit.
                if trouble or any(
                    _has_extended(c) for c in pod.all_containers if c.name not in answered
                ):
                    stored = await asyncio.to_thread(self._read_checkpoint, pod.node_uid)
                    if stored is None and trouble:
                        found.late.append(f"decided without kubelet's list of devices: {trouble}")
                    found.devices = (stored or {}) | found.devices
                for container in pod.all_containers:
                    claimed = await self._claimed(pod, container, answered, claims)
                    self._add(found, container.name, claimed)
        except (ApiError, TimeoutError) as error:
            found.late.append(
                f"decided without knowing all of the pod's devices: {describe(error)}"
            )
        return found

    async def spare(self, resources: Collection[str]) -> list[DeviceLocality]:
        """The devices of these device-plugin resources that no pod holds, if kubelet says."""
        try:
            every, listed = await self.kubelet.allocatable(), await self.kubelet.list_pods()
        except grpc.aio.AioRpcError:
            return []
        containers = (each for pod in listed.pod_resources for each in pod.containers)
        held = {(d.resource, d.id) for each in containers for d in _plugin_devices(each.devices)}
        found = _plugin_devices(each for each in every.devices if each.resource_name in resources)
        return [each for each in found if (each.resource, each.id) not in held]

    async def _ask_kubelet(self, pod: Pod) -> list[v1.ContainerResources]:
        try:
            return list((await self.kubelet.get_pod(*pod.key)).containers)
        except grpc.aio.AioRpcError as error:
            # Get is off by default before Kubernetes 1.34.
            if not has_code(error, grpc.StatusCode.UNKNOWN, grpc.StatusCode.UNIMPLEMENTED):
                raise
        listed = (await self.kubelet.list_pods()).pod_resources
        return [
            c for each in listed if (each.namespace, each.name) == pod.key for c in each.containers
        ]

    def _read_checkpoint(self, uid: str) -> Localities | None:
        with suppress(OSError, ValueError):
            if (file := self.layout.device_checkpoint).exists():
                found: Localities = {}
                for entry in (each for each in read_allocations(file) if each.pod_uid == uid):
                    rows = [(entry.resource, id_, node) for id_, node in entry.numa_nodes]
                    found.setdefault(entry.container, []).extend(_by_device(rows))
                return found
        return None

    async def _claimed(
        self,
        pod: Pod,
        container: Container,
        answered: Mapping[str, v1.ContainerResources],
        claims: Mapping[str, ResourceClaim],
    ) -> list[DeviceId]:
        used, answer = requests_used(pod, container.name), answered.get(container.name)
        if used and self.slices:
            await self.slices.listed.until(bool)
        named = [
            DeviceId(each.driver_name, each.pool_name, each.device_name)
            for claim in (answer.dynamic_resources if answer else ())
            for each in claim.claim_resources
            if each.device_name
        ]
        # Kubelet lists a claim's every device, even where the container uses only one request.
        partly = any(WHOLE_CLAIM not in requests for requests in used.values())
        if not self.slices or not used or (named and not partly and not claims):
            return named
        claims = claims or await self.slices.claims(pod, used)
        return [
            result.device_id
            for name, claim in claims.items()
            for result in claim.results
            if includes(used.get(name, ()), result.request) and result.driver != CLAIMS_DRIVER
        ]

    def _add(self, found: Found, container: str, claimed: list[DeviceId]) -> None:
        """Adds a container's DRA devices to those of device plugins, and notes their addresses."""
        devices = found.devices.setdefault(container, [])
        # A device plugin tells an address only by putting it in a device's id.
        addresses = {each for device in devices for each in PCI_ADDRESS.findall(device.id.lower())}
        for device in claimed:
            if not (listed := self.slices.locate(device) if self.slices else None):
                found.unlisted.append(f"no ResourceSlice of this node lists {'/'.join(device)}")
            locality, address = listed or (DeviceLocality(f"{device.driver}/{device.name}", ()), "")
            devices.append(locality)
            addresses.add(address)
        if addresses := addresses - {""}:
            found.pci_devices[container] = tuple(sorted(addresses))


def may_have_devices(pod: Pod) -> bool:
    return any(_has_extended(each) or each.resources.claims for each in pod.all_containers)


def _has_extended(container: Container) -> bool:
    return any("/" in name for name in container.resources.requested)


def _plugin_devices(devices: Iterable[v1.ContainerDevices]) -> list[DeviceLocality]:
    return _by_device(
        [
            (each.resource_name, id_, node)
            for each in devices
            for id_ in each.device_ids
            for node in [node.ID for node in each.topology.nodes] or [-1]
        ]
    )


def _by_device(rows: list[tuple[str, str, int]]) -> list[DeviceLocality]:
    """Kubelet lists a device once for each of its nodes; -1 stands for none."""
    nodes: dict[tuple[str, str], set[int]] = {}
    for resource, id_, node in rows:
        nodes.setdefault((resource, id_), set()).add(node)
    return [
        DeviceLocality(name, tuple(sorted(on - {-1})), id_) for (name, id_), on in nodes.items()
    ]
