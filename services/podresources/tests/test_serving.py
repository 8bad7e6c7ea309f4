"""The exporters' socket, with kubelet alone behind it."""

import subprocess
import sys
from contextlib import ExitStack

import grpc
import pytest

from bayplan.api.podresources.v1.watch_pb2 import WatchRequest
from bayplan.api.podresources.v1.watch_pb2_grpc import PodResourcesWatchServiceStub
from bayplan.common.files import identify
from bayplan.common.rpc.channel import unix_channel
from bayplan.podresources import get_v1alpha1_client
from bayplan.wire import podresources_v1_pb2 as v1
from bayplan.wire import podresources_v1alpha1_pb2 as v1alpha1
from testkit.fake_pod_resources import devices, listed_pod
from testkit.holdings import LIST
from testkit.processes import running
from testkit.waiting import eventually

COMMAND = [sys.executable, "-m", "bayplan.podresources"]


async def test_every_field_of_kubelets_passes_through(node):
    memory = [v1.ContainerMemory(memory_type="memory", size=5)]
    claim = v1.DynamicResource(
        claim_name="c", claim_resources=[v1.ClaimResource(driver_name="other", share_id="s")]
    )
    gpu = [devices("vendor.com/gpu", "gpu0", numa=numa) for numa in (0, 1)]
    pod = listed_pod("a", *gpu, cpu_ids=[1, 2], memory=memory, dynamic_resources=[claim])
    pod.MergeFrom(v1.PodResources(cpu_ids=[1, 2, 3], memory=memory))
    node.kubelet.allocate(pod)
    node.kubelet.totals = v1.AllocatableResourcesResponse(devices=gpu, cpu_ids=[1], memory=memory)
    client = await node.start_podresources()

    (served,) = (await client.List(LIST)).pod_resources
    served.containers[0].ClearField("resources")
    assert served == pod
    totals = await client.GetAllocatableResources(v1.AllocatableResourcesRequest())
    totals.ClearField("resources")
    assert totals == node.kubelet.totals


async def test_the_old_version_is_served_on_the_same_socket(node):
    node.kubelet.allocate(listed_pod("a", devices("vendor.com/gpu", "gpu0")))
    await node.start_podresources()
    async with get_v1alpha1_client(node.settings().socket) as client:
        (pod,) = (await client.List(v1alpha1.ListPodResourcesRequest())).pod_resources
    assert list(pod.containers[0].devices) == [
        v1alpha1.ContainerDevices(resource_name="vendor.com/gpu", device_ids=["gpu0"])
    ]


@pytest.mark.parametrize(
    ("enabled", "message"),
    [(True, "pod b in namespace x not found"), (False, "PodResources API Get method disabled")],
)
async def test_get_fails_in_kubelets_words(node, enabled, message):
    node.kubelet.get_enabled = enabled
    client = await node.start_podresources()
    with pytest.raises(grpc.aio.AioRpcError) as refusal:
        await client.Get(v1.GetPodResourcesRequest(pod_name="b", pod_namespace="x"))
    assert (refusal.value.code(), refusal.value.details()) == (grpc.StatusCode.UNKNOWN, message)


async def test_an_answer_of_5_mib_is_read_and_served_whole(node):
    ids = [f"{n:04}".ljust(1024, "x") for n in range(5200)]
    node.kubelet.allocate(listed_pod("large", devices("vendor.com/many", *ids)))
    answer = await (await node.start_podresources()).List(LIST)
    assert answer.ByteSize() > 5 << 20
    assert answer.pod_resources[0].containers[0].devices[0].device_ids == ids


async def test_watch_sends_the_state_and_then_only_changes(node):
    gpus = [devices("vendor.com/gpu", id_) for id_ in ("gpu0", "gpu1")]
    node.kubelet.allocate(listed_pod("a", *gpus))
    client = await node.start_podresources(max_age=0, poll_interval=3600)
    async with unix_channel(node.settings().socket) as channel:
        stream = PodResourcesWatchServiceStub(channel).Watch(WatchRequest(), timeout=30)
        assert [pod.name for pod in (await stream.read()).pod_resources] == ["a"]
        node.kubelet.pods = [listed_pod("a", *reversed(gpus))]
        await client.List(LIST)
        node.kubelet.allocate(listed_pod("b"))
        assert [pod.name for pod in (await stream.read()).pod_resources] == ["a", "b"]


async def test_the_socket_is_alone_in_its_folder_and_comes_back_when_deleted(node):
    await node.start_podresources()
    socket = node.settings().socket
    assert list(socket.parent.iterdir()) == [socket]
    socket.unlink()
    await eventually(socket.exists)


@pytest.mark.parametrize(("end", "status"), [("terminate", 0), ("kill", -9)])
async def test_a_second_instance_takes_the_socket_and_the_survivor_takes_it_back(node, end, status):
    await node.start_podresources()
    socket = node.settings().socket
    first = identify(socket)
    flags = [f"--kubelet-dir={node.kubelet.layout.root}", f"--run-dir={node.run_dir}"]
    with ExitStack() as stack:
        second = stack.enter_context(running([*COMMAND, *flags], log=node.folder / "log"))
        await eventually(lambda: identify(socket) != first, within=90)
        theirs = identify(socket)
        getattr(second, end)()
        await eventually(lambda: second.poll() is not None, within=60)
        assert second.returncode == status
    await eventually(lambda: identify(socket) not in (None, theirs))


def test_it_refuses_to_replace_kubelets_own_socket(short_tmp):
    flags = [f"--kubelet-dir={short_tmp}", f"--run-dir={short_tmp}"]
    ended = subprocess.run([*COMMAND, *flags], capture_output=True, text=True, timeout=90)
    assert ended.returncode == 2
    assert "would replace kubelet's own socket" in ended.stderr
