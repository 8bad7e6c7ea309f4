"""Each command at its usual size and at ten times that, as a process, from start to exit.

The cluster is a real API server with simulated nodes, and an informer faked at the wire. Its nodes
have no service pods, so `top` is timed up to the point where it would ask them.
"""

import asyncio
import os
import resource
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from pathlib import Path

import yaml

from bayplan.api.informer.v1 import informer_pb2 as api
from bayplan.api.report.v1.claims_pb2 import ClaimsReport
from bayplan.api.report.v1.devices_pb2 import Device, DevicesReport
from bayplan.api.report.v1.holdings_pb2 import HoldingsReport
from bayplan.api.report.v1.placements_pb2 import PlacementsReport
from bayplan.api.report.v1.types_pb2 import DOOR_DRA
from bayplan.common.kube.client import Json, KubeClient
from bayplan.common.kube.credentials import load_credentials
from bayplan.common.kube.resources import NODES, PODS
from bayplan.common.reports.view import FRESH
from bayplan.common.rpc.server import serve_tcp
from bayplan.hardware.topology_report import machine_message
from bayplan.informer.server.api import INFORMER_SERVICE
from bayplan.informer.server.tls import reloading_credentials
from benchmarks.harness import Options, Result
from testkit import workloads
from testkit.api_server import ApiServer, running_api_server
from testkit.devices import Sysroot
from testkit.dra import API, inventory_text
from testkit.gpu_nodes import DRIVER, GPU, device_classes, gpu_node
from testkit.informer import NAMESPACE, report
from testkit.machines import uniform_machine
from testkit.processes import short_folder
from testkit.sandbox import one_at_a_time

PODS_PER_NODE, GPUS, HELD = 30, 8, 4
WRITERS = 8
MACHINE = machine_message(uniform_machine(nodes=2, cores=16, threads=2))
COMMANDS = {
    "status": "status",
    "status of one node": "status node-0",
    "top": "top --once",
    "explain, a pod that waits": "explain waiting",
    "drain --dry-run": f"drain node-0 {GPU} gpu0 --dry-run --force",
    "plan --cluster": "plan --cluster -f {folder}/workloads.yaml",
    "align": "align -f {folder}/workloads.yaml",
    "discover": "discover --sysroot {folder}/machine",
    "devices": "devices --sysroot {folder}/machine --config {folder}/inventory.json",
}


def measure(options: Options) -> Iterator[Result]:
    usual = 2 if options.quick else 50
    with one_at_a_time(), running_api_server() as server, short_folder() as folder:
        small, large = asyncio.run(_measure(server, folder, (usual, 10 * usual)))
    for name in COMMANDS:
        yield Result(
            name=f"commands: {name}, CPU time at ten times the size",
            measured=large[name],
            unit="s",
            baseline=small[name],
            baseline_name="the usual size",
            at_most=10,
        )


async def _measure(server: ApiServer, folder: Path, sizes: tuple[int, ...]) -> list[Json]:
    informer, times = _Informer(), []
    async with (
        KubeClient(load_credentials(server.kubeconfig)) as kube,
        _serving(informer, server, folder) as variables,
    ):
        for each in device_classes():
            await kube.create(API.classes, each)
        await kube.create(PODS, _pod("waiting", {GPU: GPUS}))
        for size in sizes:
            await _grow(kube, informer, size)
            _write_inputs(folder, size)
            lines = {name: line.format(folder=folder).split() for name, line in COMMANDS.items()}
            times.append({name: await _seconds(line, variables) for name, line in lines.items()})
    return times


async def _seconds(arguments: list[str], variables: dict[str, str]) -> float:
    """Of the command's own CPU, which other work on the machine hardly changes."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    pipe, command = asyncio.subprocess.PIPE, [sys.executable, "-m", "bayplan.cli", *arguments]
    process = await asyncio.create_subprocess_exec(
        *command, env=os.environ | variables, stdout=pipe, stderr=pipe
    )
    output, errors = await process.communicate()
    assert output, f"{arguments}: {errors.decode()}"
    assert process.returncode == 0, f"{arguments}: {errors.decode()}"
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


class _Informer:
    def __init__(self) -> None:
        self.nodes: dict[str, api.NodeState] = {}

    async def GetNode(self, request, context):
        return api.GetNodeResponse(node=self.nodes[request.name])

    async def ListNodes(self, request, context):
        return api.ListNodesResponse(nodes=self.nodes.values())


@asynccontextmanager
async def _serving(informer: _Informer, server: ApiServer, folder: Path) -> AsyncIterator[Json]:
    """Gives the variables that lead a command to the cluster."""
    server.authority.issue("informer", hosts=[f"bayplan-informer.{NAMESPACE}.svc"])
    tls = reloading_credentials(server.pki / "informer.crt", server.pki / "informer.key")
    (folder / "token").write_text("unchecked")
    async with serve_tcp(("127.0.0.1", 0), {INFORMER_SERVICE: informer}, credentials=tls) as port:
        yield {
            "KUBECONFIG": str(server.kubeconfig),
            "BAYPLAN_NAMESPACE": NAMESPACE,
            "BAYPLAN_RUN_DIR": str(folder / "run"),
            "BAYPLAN_INFORMER_ADDRESS": f"127.0.0.1:{port}",
            "BAYPLAN_INFORMER_CA_FILE": str(server.pki / "ca.crt"),
            "BAYPLAN_INFORMER_TOKEN_FILE": str(folder / "token"),
            "no_proxy": "127.0.0.1",
        }


async def _grow(kube: KubeClient, informer: _Informer, size: int) -> None:
    names = [f"node-{number}" for number in range(len(informer.nodes), size)]

    async def add() -> None:
        while names:
            node, *slices = gpu_node(name := names.pop(), gpus=[n % 2 for n in range(GPUS)])
            await kube.create(NODES, node)
            for each in slices:
                await kube.create(API.slices, each)
            holders = [await _holder(kube, name, number) for number in range(HELD)]
            informer.nodes[name] = _state(node, holders)

    await asyncio.gather(*(add() for _ in range(WRITERS)))


def _pod(name: str, limits: Json, **spec: str) -> Json:
    pod = workloads.pod(name, 2, limits, **spec)
    pod["metadata"]["namespace"], pod["spec"]["containers"][0]["image"] = "default", "i"
    return pod


async def _holder(kube: KubeClient, node: str, number: int) -> Json:
    """Makes a running pod whose claim has that GPU, and names it."""
    pod = await kube.create(PODS, _pod(name := f"{node}-pod-{number}", {}, nodeName=node))
    await kube.replace(PODS, pod | {"status": {"phase": "Running"}}, subresource="status")
    metadata, uid = {"namespace": "default", "name": name}, pod["metadata"]["uid"]
    spec = {"devices": {"requests": [workloads.request("gpu", "gpu.example.com")]}}
    claim = await kube.create(API.claims, {"metadata": metadata, "spec": spec})
    result = {"request": "gpu", "driver": DRIVER, "pool": node, "device": f"gpu{number}"}
    claim["status"] = {
        "allocation": {"devices": {"results": [result]}},
        "reservedFor": [{"resource": "pods", "name": name, "uid": uid}],
    }
    await kube.replace(API.claims, claim, subresource="status")
    return metadata | {"uid": uid}


def _state(node: Json, holders: list[Json]) -> api.NodeState:
    name, room = node["metadata"]["name"], node["status"]["allocatable"]
    where = {"resource": GPU, "door": DOOR_DRA, "driver": DRIVER, "pool": name}
    ids = [{"id": f"gpu{n}", "physical_id": f"gpu{n}"} for n in range(GPUS)]
    gpus = [Device(healthy=True, numa_node=n % 2, **ids[n], **where) for n in range(GPUS)]
    held = [
        {"pod": pod, "containers": [{"name": "main", "devices": [where | ids[n]]}]}
        for n, pod in enumerate(holders)
    ]
    reports = [
        report(name, devices=DevicesReport()),
        report(name, claims=ClaimsReport(driver=DRIVER, devices=gpus)),
        report(name, placements=PlacementsReport(machine=MACHINE, mode="claims")),
        report(name, holdings=HoldingsReport(machine=MACHINE, devices=gpus, pods=held)),
    ]
    others = [{"namespace": "default", "name": f"{name}-{n}"} for n in range(HELD, PODS_PER_NODE)]
    running = {"phase": "Running", "containers": [{"name": "main", "requests": {"cpu": "100m"}}]}
    return api.NodeState(
        name=name,
        ready=True,
        has_synced=True,
        labels=node["metadata"]["labels"],
        capacity=room,
        allocatable=room,
        pods=[pod | running for pod in (*holders, *others)],
        reports=[{"service": r.service, "freshness": FRESH, "report": r} for r in reports],
    )


def _write_inputs(folder: Path, size: int) -> None:
    """A Deployment of 2 pods with a GPU for each 10 nodes, and a machine with a VF for each one."""
    pods = (_pod(f"job-{number}", {GPU: 1}) for number in range(max(size // 10, 1)))
    manifests = [workloads.replicated(2, each) for each in pods]
    (folder / "workloads.yaml").write_text(yaml.safe_dump_all(manifests))
    machine = Sysroot(folder / "machine")
    machine.pci(parent := "0000:01:00.0", driver="igb", device="0x1521", net={"eth0": "up"})
    for n in range(size):
        address = f"0000:{2 + n // 256:02x}:{n // 8 % 32:02x}.{n % 8}"
        machine.pci(address, numa=0, driver="igbvf", physfn=parent, net={f"vf{n}": "up"})
    vfs = {"name": "example.com/vf", "pci": {"vendor": "8086", "device": "1520"}}
    (folder / "inventory.json").write_text(inventory_text(vfs))
