"""podresources beside a real kubelet, with no other bayplan service: the two must agree."""

import asyncio
import json
from contextlib import asynccontextmanager

import grpc
import pytest

from bayplan.common.rpc.channel import unix_channel
from bayplan.common.rpc.server import serve_unix
from bayplan.podresources import get_v1_client, get_v1alpha1_client
from bayplan.sandbox.toolchain import NEWEST_KUBERNETES
from bayplan.wire import deviceplugin_v1beta1_pb2 as plugin_api
from bayplan.wire import podresources_v1_pb2 as v1
from bayplan.wire import podresources_v1alpha1_pb2 as v1alpha1
from bayplan.wire.deviceplugin_v1beta1_pb2_grpc import RegistrationStub
from testkit.sandbox import pod, running_sandbox
from testkit.waiting import eventually

GPU = "vendor.example/gpu"
KUBELETS = "/var/lib/kubelet/pod-resources/kubelet.sock"
OURS = "/run/bayplan/pod-resources/kubelet.sock"
PLUGINS = "/var/lib/kubelet/device-plugins"
LIST = v1.ListPodResourcesRequest()
OLDER = [pytest.param(version, marks=pytest.mark.slow) for version in ("1.34.3", "1.30.3")]


@pytest.fixture(scope="module", params=[NEWEST_KUBERNETES, *OLDER])
def node(request):
    with running_sandbox(
        services=["podresources"],
        kubernetes=request.param,
        kubelet_config={"cpuManagerPolicy": "static", "reservedSystemCPUs": "0"},
        # So that only kubelet's files can end a cached answer.
        service_arguments={"podresources": ["--max-age=1h", "--poll-interval=1h"]},
    ) as node:
        yield node


class OtherVendor:
    async def GetDevicePluginOptions(self, request, context):
        return plugin_api.DevicePluginOptions()

    async def ListAndWatch(self, request, context):
        answer = plugin_api.ListAndWatchResponse()
        for n in range(20):
            device = answer.devices.add(ID=f"gpu{n}", health="Healthy" if n else "Unhealthy")
            device.topology.nodes.add(ID=0)
        yield answer
        await asyncio.Event().wait()

    async def Allocate(self, request, context):
        return plugin_api.AllocateResponse(
            container_responses=[{} for _ in request.container_requests]
        )


@asynccontextmanager
async def other_vendors_plugin(node):
    service = plugin_api.DESCRIPTOR.services_by_name["DevicePlugin"]
    registration = plugin_api.RegisterRequest(
        version="v1beta1", endpoint="vendor.sock", resource_name=GPU
    )
    async with (
        serve_unix(node.path(f"{PLUGINS}/vendor.sock"), {service: OtherVendor()}),
        unix_channel(node.path(f"{PLUGINS}/kubelet.sock")) as channel,
        get_v1_client(node.path(KUBELETS)) as kubelet,
    ):
        await RegistrationStub(channel).Register(registration, timeout=30)

        async def offered():
            totals = await outcome(
                kubelet.GetAllocatableResources, v1.AllocatableResourcesRequest()
            )
            return len(totals.devices) == 19

        await eventually(offered, within=30)
        yield


def gpu_pod(name, gpus=1, **options):
    return pod(name, limits={GPU: gpus, **options.pop("limits", {})}, **options)


async def outcome(call, request):
    """The answer without bayplan's added fields and in a fixed order, or the error."""
    while True:
        try:
            return plain(await call(request))
        except grpc.aio.AioRpcError as error:
            if error.details() != "rejected by rate limit":
                return error.code(), error.details()


def plain(message):
    for field, value in message.ListFields():
        if field.name in ("resources", "labels", "annotations", "pod_role", "pod_type"):
            message.ClearField(field.name)
        elif field.name == "cpu_ids":
            value.sort()
        elif field.message_type and not field.is_repeated:
            plain(value)
        elif field.message_type:
            for each in value:
                plain(each)
            if field.name != "containers":
                value.sort(key=lambda each: each.SerializeToString())
    return message


async def test_the_answers_equal_kubelets_apart_from_finished_pods(node):
    layered = gpu_pod("layered", 2)
    main = layered["spec"]["containers"][0]
    layered["spec"]["initContainers"] = [
        main | {"name": "setup", "command": ["true"]},
        main | {"name": "proxy", "restartPolicy": "Always"},
    ]
    pinned = gpu_pod("pinned", limits={"cpu": 1, "memory": "32Mi"})
    pinned["metadata"]["labels"] = {"team": "vision"}
    async with (
        other_vendors_plugin(node),
        get_v1_client(node.path(KUBELETS)) as kubelet,
        get_v1_client(node.path(OURS)) as ours,
        get_v1alpha1_client(node.path(KUBELETS)) as old_kubelet,
        get_v1alpha1_client(node.path(OURS)) as old_ours,
    ):
        done = gpu_pod("done", command="true", restartPolicy="Never")
        for manifest in (layered, pinned, done, pod("idle")):
            await asyncio.to_thread(node.create_pod, manifest)
        for name in ("layered", "pinned", "idle"):
            await asyncio.to_thread(node.wait_running, name)
        await eventually(lambda: node.read_pod("done")["status"]["phase"] == "Succeeded", within=60)

        async def lists_agree(mine, theirs, request):
            expected = await outcome(theirs.List, request)
            unfinished = [each for each in expected.pod_resources if each.name != "done"]
            assert list((await outcome(mine.List, request)).pod_resources) == unfinished
            return {each.name: each for each in unfinished}

        listed = await eventually(lambda: lists_agree(ours, kubelet, LIST))
        assert listed.keys() == {"layered", "pinned", "idle"}
        assert len(listed["layered"].containers[-1].devices) == 2
        assert listed["pinned"].containers[0].cpu_ids
        assert await lists_agree(old_ours, old_kubelet, v1alpha1.ListPodResourcesRequest())

        totals = v1.AllocatableResourcesRequest()
        assert await outcome(ours.GetAllocatableResources, totals) == await outcome(
            kubelet.GetAllocatableResources, totals
        )
        for name in ("layered", "pinned", "idle", "absent", ""):
            request = v1.GetPodResourcesRequest(pod_namespace="default", pod_name=name)
            assert await outcome(ours.Get, request) == await outcome(kubelet.Get, request)
        request.pod_name = "done"
        assert (await outcome(ours.Get, request))[0] is grpc.StatusCode.UNKNOWN

        labels = {each.name: dict(each.labels) for each in (await ours.List(LIST)).pod_resources}
        assert labels["pinned"] == {"team": "vision"}
        gpu = listed["pinned"].containers[0].devices[0].device_ids[0]
        await eventually(lambda: f'device="{gpu}"' in node.metrics("podresources"))
        status = await asyncio.to_thread(node.run, ["bayplan", "status", "--local", "-o", "json"])
        (shown,) = [p for p in json.loads(status)["nodes"][0]["pods"] if p["name"] == "pinned"]
        assert shown["containers"][0]["devices"] == [
            {"resource": GPU, "id": gpu, "physical_id": gpu}
        ]
        await asyncio.to_thread(node.delete_pods, "layered", "pinned", "done", "idle")


async def test_no_answer_misses_what_kubelet_had_checkpointed(node):
    checkpoint = node.path(f"{PLUGINS}/kubelet_internal_checkpoint")

    def entries():
        return json.loads(checkpoint.read_text())["Data"]["PodDeviceEntries"] or []

    def checkpointed():
        return {
            id_
            for entry in entries()
            if entry["PodUID"] not in earlier
            for ids in entry["DeviceIDs"].values()
            for id_ in ids
        }

    def create_pods():
        for n in range(10):
            node.create_pod(gpu_pod(f"fresh-{n}"))

    async with other_vendors_plugin(node), get_v1_client(node.path(OURS)) as ours:
        earlier = {entry["PodUID"] for entry in entries()}
        creating = asyncio.create_task(asyncio.to_thread(create_pods))
        wanted = set()
        async with asyncio.timeout(90):
            while len(wanted) < 10:
                wanted = checkpointed()
                answer = await ours.List(LIST)
                assert wanted <= {
                    id_
                    for each in answer.pod_resources
                    for held in each.containers[0].devices
                    for id_ in held.device_ids
                }
        await creating
