"""The importable servers and clients, with providers such as a user would write."""

import asyncio

import grpc
import pytest

from bayplan.common.kube.objects import Container, Metadata, Pod, PodSpec, PodStatus
from bayplan.podresources import (
    PodResourcesProviders,
    get_v1_client,
    get_v1alpha1_client,
    serve_pod_resources,
)
from bayplan.wire import podresources_v1_pb2 as v1
from bayplan.wire import podresources_v1alpha1_pb2 as v1alpha1
from testkit.fake_pod_resources import devices
from testkit.holdings import LIST

SPEC = PodSpec(
    init_containers=(Container(name="setup"), Container(name="proxy", restart_policy="Always")),
    containers=(Container(name="main"),),
    ephemeral_containers=(Container(name="debug"),),
)
PODS = [
    Pod(
        metadata=Metadata(namespace="x", name=name, uid=f"uid-{name}"),
        spec=SPEC,
        status=PodStatus(phase=phase),
    )
    for name, phase in (("live", "Running"), ("done", "Succeeded"))
]


class Everything:
    updates = 0

    def get_pods(self):
        return PODS

    def get_pod_by_name(self, namespace, name):
        return next((pod for pod in PODS if pod.key == (namespace, name)), None)

    def update_allocated_devices(self):
        self.updates += 1

    def get_devices(self, pod_uid, container_name):
        return [devices("a.com/d", f"{pod_uid}/{container_name}", numa=1)]

    def get_allocatable_devices(self):
        return [devices("a.com/d", "spare")]

    def get_cpus(self, pod_uid, container_name):
        return [len(container_name)]

    def get_allocatable_cpus(self):
        return [4, 5]

    def get_memory(self, pod_uid, container_name):
        return [v1.ContainerMemory(size=1)]

    def get_allocatable_memory(self):
        return [v1.ContainerMemory(size=9)]

    def get_dynamic_resources(self, pod, container):
        return [v1.DynamicResource(claim_name=f"{pod.metadata.name}-{container.name}")]


def serving(socket, owner):
    kinds = ("pods", "devices", "cpus", "memory", "dynamic_resources")
    return serve_pod_resources(socket, PodResourcesProviders(**dict.fromkeys(kinds, owner)))


async def test_v1_gives_sidecars_then_app_containers_of_unfinished_pods(short_tmp):
    socket, owner = short_tmp / "kubelet.sock", Everything()
    async with serving(socket, owner), get_v1_client(f"unix://{socket}") as client:
        (pod,) = (await client.List(LIST)).pod_resources
        got = await client.Get(v1.GetPodResourcesRequest(pod_namespace="x", pod_name="live"))
        totals = await client.GetAllocatableResources(v1.AllocatableResourcesRequest())
        with pytest.raises(grpc.aio.AioRpcError, match="pod done in namespace x not found"):
            await client.Get(v1.GetPodResourcesRequest(pod_namespace="x", pod_name="done"))
    assert [container.name for container in pod.containers] == ["proxy", "main"]
    assert pod.containers[1] == v1.ContainerResources(
        name="main",
        devices=[devices("a.com/d", "uid-live/main", numa=1)],
        cpu_ids=[4],
        memory=[v1.ContainerMemory(size=1)],
        dynamic_resources=[v1.DynamicResource(claim_name="live-main")],
    )
    assert got.pod_resources == pod
    assert (totals.devices[0].device_ids, totals.cpu_ids) == (["spare"], [4, 5])
    assert totals.memory[0].size == 9
    assert owner.updates == 1


async def test_v1alpha1_gives_the_devices_of_app_containers(short_tmp):
    socket, owner = short_tmp / "kubelet.sock", Everything()
    async with serving(socket, owner), get_v1alpha1_client(socket) as client:
        (pod,) = (await client.List(v1alpha1.ListPodResourcesRequest())).pod_resources
    assert [(c.name, c.devices[0].device_ids) for c in pod.containers] == [
        ("main", ["uid-live/main"])
    ]
    assert owner.updates == 1


async def test_a_client_waits_for_its_socket_until_its_timeout(short_tmp):
    socket = short_tmp / "kubelet.sock"
    async with get_v1_client(socket, timeout=0.05) as client:
        with pytest.raises(grpc.aio.AioRpcError, match="DEADLINE_EXCEEDED"):
            await client.List(LIST)
        call = asyncio.ensure_future(client.List(LIST, timeout=30))
        async with serving(socket, Everything()):
            assert (await call).pod_resources[0].name == "live"


async def test_a_client_refuses_an_answer_above_its_size(short_tmp):
    socket = short_tmp / "kubelet.sock"
    async with serving(socket, Everything()), get_v1_client(socket, max_message_size=10) as client:
        with pytest.raises(grpc.aio.AioRpcError, match="RESOURCE_EXHAUSTED"):
            await client.List(LIST)


async def test_a_client_takes_unix_sockets_only():
    with pytest.raises(ValueError, match="not a unix socket"):
        async with get_v1_client("tcp://127.0.0.1:1"):
            pass
