"""A node at the wire for podresources and the CLI: kubelet's socket and files, and reports."""

import asyncio
import os
import sys
import time
import uuid
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from subprocess import CompletedProcess

import grpc
import pytest

from bayplan.api.informer.v1.informer_pb2 import NodeState
from bayplan.api.report.v1.placements_pb2 import ContainerPlacement, PlacementsReport, PodPlacement
from bayplan.api.report.v1.report_pb2 import Report
from bayplan.api.report.v1.types_pb2 import Cpu, Machine, MemoryBlock, NumaNode, PodRef
from bayplan.cli.nodes import NodeReports
from bayplan.common.files import write_atomically
from bayplan.common.kubelet.layout import KubeletLayout
from bayplan.common.readiness import Readiness
from bayplan.common.reports.reader import read_report
from bayplan.common.reports.view import FRESH, NODE_SERVICES, ReportView
from bayplan.common.reports.writer import reporting
from bayplan.common.rpc.server import serve_unix
from bayplan.podresources import get_v1_client
from bayplan.podresources.servers import V1_SERVICE, V1ALPHA1_SERVICE
from bayplan.podresources.service import Settings, service
from bayplan.wire import podresources_v1_pb2 as v1
from testkit.waiting import eventually

GIB = 1 << 30
MACHINE = Machine(
    cpus=[Cpu(id=i, core=i // 2, socket=i // 4, numa_node=i // 4) for i in range(8)],
    numa_nodes=[NumaNode(id=i, memory_capacity={"memory": 8 * GIB}) for i in range(2)],
)
LIST = v1.ListPodResourcesRequest()


def devices(resource, *ids, numa=None):
    topology = None if numa is None else v1.TopologyInfo(nodes=[v1.NUMANode(ID=numa)])
    return v1.ContainerDevices(resource_name=resource, device_ids=ids, topology=topology)


def listed_pod(name, *held, namespace="default", **container):
    main = v1.ContainerResources(name="main", devices=held, **container)
    return v1.PodResources(name=name, namespace=namespace, containers=[main])


def placement(name, cpus, *, uid="uid", namespace="default", node=0, **container):
    main = ContainerPlacement(
        name="main",
        cpus=cpus,
        memory_nodes=[node],
        memory=[MemoryBlock(type="memory", bytes=GIB, numa_nodes=[node])],
        **container,
    )
    pod = PodRef(namespace=namespace, name=name, uid=uid)
    return PodPlacement(pod=pod, admitted=True, containers=[main])


def placements(*pods, mode="all", **fields):
    return PlacementsReport(
        machine=MACHINE,
        mode=mode,
        pods=pods,
        reserved_cpus=[0, 1],
        allocatable_cpus=range(2, 8),
        allocatable_memory=[
            MemoryBlock(type="memory", bytes=7 * GIB, numa_nodes=[node]) for node in range(2)
        ],
        **fields,
    )


class FakeKubelet:
    def __init__(self, root):
        self.layout = KubeletLayout(root)
        for folder in ("pods", "device-plugins", "pod-resources"):
            (root / folder).mkdir(parents=True)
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
        services = {V1_SERVICE: self, V1ALPHA1_SERVICE: self}
        return serve_unix(self.layout.pod_resources_socket, services, grace=0)

    def allocate(self, pod, file="device-plugins/kubelet_internal_checkpoint"):
        self.pods.append(pod)
        if file == "pods":
            (self.layout.root / "pods" / str(uuid.uuid4())).mkdir()
        else:
            write_atomically(self.layout.root / file, b"{}", durable=False)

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


class WireNode:
    def __init__(self, folder, stack):
        self.name = f"node-{uuid.uuid4().hex[:8]}"
        self.folder = folder
        self.run_dir = folder / "run"
        self.kubelet = FakeKubelet(folder / "kubelet")
        self._stack = stack
        self._running = {}
        self._reporters = {}

    def settings(self, **flags):
        return Settings(
            node_name=self.name, kubelet_dir=self.kubelet.layout.root, run_dir=self.run_dir, **flags
        )

    async def start(self, name, manager):
        self._running[name] = await self._stack.enter_async_context(AsyncExitStack())
        return await self._running[name].enter_async_context(manager)

    async def stop(self, name):
        self._reporters.pop(name, None)
        await self._running.pop(name).aclose()

    async def publish(self, name, body):
        """Returns once the report can be read."""
        if name not in self._reporters:
            self._reporters[name] = await self.start(name, reporting(name, self.settings()))
        self._reporters[name].publish(body)
        await eventually(lambda: self.report(name))

    async def start_podresources(self, **flags):
        """Gives a client of its socket."""
        self.readiness = Readiness()
        await self.start("podresources", service(self.settings(**flags), self.readiness))
        await eventually(lambda: self.readiness.ready)
        await eventually(lambda: self.report("podresources"))
        return await self.start("client", get_v1_client(self.settings().socket, timeout=30))

    async def report(self, name):
        return (await read_report(self.run_dir, name)).report

    async def holdings(self):
        return (await self.report("podresources")).holdings


@pytest.fixture(name="node")
async def wire_node(short_tmp, monkeypatch):
    for variable in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(variable, raising=False)
    async with AsyncExitStack() as stack:
        node = WireNode(short_tmp, stack)
        await node.start("kubelet", node.kubelet.serving())
        yield node


@asynccontextmanager
async def bayplan_process(*arguments, home, **variables):
    """The real command, with no cluster unless `variables` or `arguments` name one."""
    environment = {"HOME": str(home), "PATH": os.environ["PATH"], "LANG": "C.UTF-8", **variables}
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "bayplan.cli", *map(str, arguments)),
        env=environment,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


async def run_bayplan(*arguments, home, **variables):
    async with bayplan_process(*arguments, home=home, **variables) as process:
        output, errors = await process.communicate()
    return CompletedProcess(arguments, process.returncode, output.decode(), errors.decode())


def node_reports(name="n1", *, state=None, **bodies):
    """A node as the CLI sees it. The keywords are the fields of Report; each is fresh."""
    services = dict(
        zip(("devices", "claims", "placements", "holdings"), NODE_SERVICES, strict=True)
    )
    views = {services[f]: ReportView(FRESH, Report(**{f: body})) for f, body in bodies.items()}
    return NodeReports(name, views, state or NodeState())
