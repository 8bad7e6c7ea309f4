"""Which NUMA nodes each container's devices are on. Others have already chosen the devices."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress

import grpc
import msgspec

from bayplan.common.errors import describe
from bayplan.common.kube.client import ApiError
from bayplan.common.kube.objects import Container, Pod
from bayplan.common.kubelet.layout import KubeletLayout
from bayplan.common.kubelet.pod_resources import PodResourcesClient
from bayplan.common.rpc.channel import has_code
from bayplan.orm.slices import DraDevice, Slices
from bayplan.orm.workloads import containers_of
from bayplan.placement import DeviceLocality
from bayplan.wire import podresources_v1_pb2 as v1

Localities = dict[str, list[DeviceLocality]]
"""By container name."""


class _Entry(msgspec.Struct):
    pod_uid: str = msgspec.field(name="PodUID")
    container: str = msgspec.field(name="ContainerName")
    resource: str = msgspec.field(name="ResourceName")
    ids_by_node: dict[int, list[str]] = msgspec.field(name="DeviceIDs")


class _Entries(msgspec.Struct):
    entries: list[_Entry] | None = msgspec.field(default=None, name="PodDeviceEntries")


class _DeviceCheckpoint(msgspec.Struct):
    data: _Entries = msgspec.field(name="Data")


class Locator:
    def __init__(
        self, layout: KubeletLayout, kubelet: PodResourcesClient, slices: Slices | None
    ) -> None:
        self._layout = layout
        self._kubelet = kubelet
        self._slices = slices

    async def locate(self, pod: Pod, flags: list[str], *, deadline: float) -> Localities:
        """What can be learnt by the deadline. Whatever could not be is added to `flags`."""
        now, trouble = asyncio.get_running_loop().time(), ""
        answered: dict[str, v1.ContainerResources] = {}
        try:
            # Half of the time is left for the other sources.
            async with asyncio.timeout_at((now + deadline) / 2):
                answered = {each.name: each for each in await self._ask_kubelet(pod)}
        except (grpc.aio.AioRpcError, TimeoutError) as error:
            trouble = describe(error)
        found = {name: list(_plugin_devices(each)) for name, each in answered.items()}
        try:
            async with asyncio.timeout_at(deadline):
                # PodResources omits init containers, and a busy client can use up its rate limit.
                if trouble or any(
                    _has_extended(c) for c in containers_of(pod) if c.name not in found
                ):
                    stored = await asyncio.to_thread(self._read_checkpoint, pod.node_uid)
                    if stored is None and trouble:
                        flags.append(f"decided without kubelet's list of devices: {trouble}")
                    found = (stored or {}) | found
                for container in containers_of(pod):
                    claimed = await self._claimed(pod, container, answered.get(container.name))
                    found.setdefault(container.name, []).extend(self._place(claimed, flags))
        except (ApiError, TimeoutError) as error:
            flags.append(f"decided without knowing all of the pod's devices: {describe(error)}")
        return found

    async def _ask_kubelet(self, pod: Pod) -> list[v1.ContainerResources]:
        try:
            return list((await self._kubelet.get_pod(*pod.key)).containers)
        except grpc.aio.AioRpcError as error:
            # Get is off by default before Kubernetes 1.34.
            if not has_code(error, grpc.StatusCode.UNKNOWN, grpc.StatusCode.UNIMPLEMENTED):
                raise
        listed = (await self._kubelet.list_pods()).pod_resources
        return [
            c for each in listed if (each.namespace, each.name) == pod.key for c in each.containers
        ]

    def _read_checkpoint(self, uid: str) -> Localities | None:
        with suppress(OSError, msgspec.MsgspecError):
            content = self._layout.device_checkpoint.read_bytes()
            found: Localities = {}
            for entry in msgspec.json.decode(content, type=_DeviceCheckpoint).data.entries or ():
                if entry.pod_uid == uid:
                    rows = [
                        (entry.resource, i, n) for n, ids in entry.ids_by_node.items() for i in ids
                    ]
                    found.setdefault(entry.container, []).extend(_by_device(rows))
            return found
        return None

    async def _claimed(
        self, pod: Pod, container: Container, answer: v1.ContainerResources | None
    ) -> list[DraDevice]:
        uses = container.resources.claims
        if uses and self._slices:
            await self._slices.listed.until(bool)
        named = [
            DraDevice(each.driver_name, each.pool_name, each.device_name)
            for claim in (answer.dynamic_resources if answer else ())
            for each in claim.claim_resources
            if each.device_name
        ]
        # Kubelet lists a claim's every device, even where the container uses only one request.
        if not self._slices or not uses or (named and not any(use.request for use in uses)):
            return named
        return [device for use in uses for device in await self._slices.allocated(pod, use)]

    def _place(self, devices: list[DraDevice], flags: list[str]) -> Iterator[DeviceLocality]:
        for device in devices:
            nodes = self._slices.numa_nodes(device) if self._slices else None
            if nodes is None:
                flags.append(f"no ResourceSlice of this node lists {'/'.join(device)}")
            yield DeviceLocality(f"{device.driver}/{device.name}", tuple(sorted(nodes or ())))


def may_have_devices(pod: Pod) -> bool:
    return any(_has_extended(each) or each.resources.claims for each in containers_of(pod))


def _has_extended(container: Container) -> bool:
    return any("/" in name for name in container.resources.requested)


def _plugin_devices(container: v1.ContainerResources) -> list[DeviceLocality]:
    return _by_device(
        [
            (each.resource_name, id_, node)
            for each in container.devices
            for id_ in each.device_ids
            for node in [node.ID for node in each.topology.nodes] or [-1]
        ]
    )


def _by_device(rows: list[tuple[str, str, int]]) -> list[DeviceLocality]:
    """Kubelet lists a device once for each of its nodes; -1 stands for none."""
    nodes: dict[tuple[str, str], set[int]] = {}
    for resource, id_, node in rows:
        nodes.setdefault((resource, id_), set()).add(node)
    return [DeviceLocality(key[0], tuple(sorted(ids - {-1}))) for key, ids in nodes.items()]
