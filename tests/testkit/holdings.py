"""A node at the wire for podresources and the CLI: kubelet's socket and files, and reports."""

import asyncio
import os
import sys
import uuid
from contextlib import AsyncExitStack, asynccontextmanager
from subprocess import CompletedProcess

import pytest

from bayplan.api.informer.v1.informer_pb2 import NodeState
from bayplan.api.report.v1.placements_pb2 import ContainerPlacement, PlacementsReport, PodPlacement
from bayplan.api.report.v1.report_pb2 import Report
from bayplan.api.report.v1.types_pb2 import Cpu, Machine, MemoryBlock, NumaNode, PodRef
from bayplan.cli.nodes.reports import NodeReports
from bayplan.common.readiness import Readiness
from bayplan.common.reports.reader import read_report
from bayplan.common.reports.view import FRESH, NODE_SERVICES, ReportView
from bayplan.common.reports.writer import reporting
from bayplan.podresources import get_v1_client
from bayplan.podresources.service import Settings, service
from bayplan.wire import podresources_v1_pb2 as v1
from testkit.fake_pod_resources import FakeKubelet
from testkit.waiting import eventually

GIB = 1 << 30
MACHINE = Machine(
    cpus=[Cpu(id=i, core=i // 2, socket=i // 4, numa_node=i // 4) for i in range(8)],
    numa_nodes=[NumaNode(id=i, memory_capacity={"memory": 8 * GIB}) for i in range(2)],
)
LIST = v1.ListPodResourcesRequest()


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
            node_name=self.name,
            kubelet_dir=self.kubelet.layout.root,
            cgroup_root=self.kubelet.cgroup_root,
            run_dir=self.run_dir,
            **flags,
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
    environment = {"HOME": str(home), "PATH": os.environ["PATH"], "LANG": "C.UTF-8"}
    environment |= {"BAYPLAN_RUN_DIR": f"{home}/run", "BAYPLAN_KUBELET_DIR": f"{home}/kubelet"}
    environment |= variables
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
