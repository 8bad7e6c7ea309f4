"""Kubelet's PodResources socket, checkpoint and cgroups, at the wire."""

import asyncio
import os
import time
import uuid
from collections import Counter

import grpc

from bayplan.common.files import write_atomically
from bayplan.common.kubelet.layout import KubeletLayout
from bayplan.common.rpc.server import serve_unix
from bayplan.wire import podresources_v1_pb2 as v1
from bayplan.wire import podresources_v1alpha1_pb2 as v1alpha1


def devices(resource, *ids, numa=None):
    topology = None if numa is None else v1.TopologyInfo(nodes=[v1.NUMANode(ID=numa)])
    return v1.ContainerDevices(resource_name=resource, device_ids=ids, topology=topology)


def listed_pod(name, *held, namespace="default", **container):
    main = v1.ContainerResources(name="main", devices=held, **container)
    return v1.PodResources(name=name, namespace=namespace, containers=[main])


class FakeKubelet:
    def __init__(self, root):
        self.layout = KubeletLayout(root)
        for folder in ("device-plugins", "pod-resources"):
            (root / folder).mkdir(parents=True)
        self.cgroup_root = root.with_name("cgroup")
        (self.cgroup_root / "cpuset/kubepods/burstable").mkdir(parents=True, exist_ok=True)
        self.pods = []
        self.totals = v1.AllocatableResourcesResponse()
        self.get_enabled = True
        self.refusals = 0
        self.calls = Counter()
        self.call_times = []
        self.may_reply = asyncio.Event()
        """While it is clear, List holds back an answer that it has already made."""
        self.may_reply.set()

    def serving(self):
        services = {
            v.DESCRIPTOR.services_by_name["PodResourcesLister"]: self for v in (v1, v1alpha1)
        }
        return serve_unix(self.layout.pod_resources_socket, services, grace=0)

    def allocate(self, pod):
        """As for a pod with devices of a plugin."""
        self.pods.append(pod)
        write_atomically(self.layout.device_checkpoint, b"{}", durable=False)

    def make_cgroup(self, uid=None, *, sandbox=True):
        """Gives the pod's folder."""
        folder = self.cgroup_root / f"cpuset/kubepods/burstable/pod{uid or uuid.uuid4()}"
        (folder / ("0" * 64 if sandbox else "")).mkdir(parents=True)
        return folder

    def settle(self):
        """Make every state file look old."""
        for path in self.layout.root.rglob("*"):
            os.utime(path, (0, time.time() - 60))

    async def List(self, request, context):
        await self._admit("List", context)
        answer = v1.ListPodResourcesResponse(pod_resources=self.pods)
        await self.may_reply.wait()
        return answer

    async def GetAllocatableResources(self, request, context):
        await self._admit("GetAllocatableResources", context)
        return self.totals

    async def Get(self, request, context):
        await self._admit("Get", context)
        message = f"pod {request.pod_name} in namespace {request.pod_namespace} not found"
        disabled = "PodResources API Get method disabled"
        await context.abort(grpc.StatusCode.UNKNOWN, message if self.get_enabled else disabled)

    async def _admit(self, method, context):
        self.calls[method] += 1
        self.call_times.append(time.monotonic())
        if self.refusals:
            self.refusals -= 1
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "rejected by rate limit")
