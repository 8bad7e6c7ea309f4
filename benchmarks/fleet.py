"""Simulated nodes for the informer's benchmark: API objects, kubelets and reports.

A process of its own, so that it does not disturb the one that takes the times. Each line of its
standard input has a number of nodes, and then the ports of the ready replicas. It grows to that
many nodes, and then prints a line.
"""

import asyncio
import random
import resource
import sys
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

from bayplan.api.report.v1.holdings_pb2 import HoldingsReport
from bayplan.api.report.v1.placements_pb2 import PlacementsReport
from bayplan.common.aio.latest import Latest
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.kube.client import KubeClient
from bayplan.common.kube.credentials import load_credentials
from bayplan.common.kube.resources import SERVICE_ACCOUNTS
from bayplan.common.logs import configure_logging
from bayplan.common.reports.sender import send_reports
from bayplan.hardware.topology_report import machine_message
from bayplan.informer.objects import NODE_METRICS
from bayplan.informer.server.access import AUDIENCE
from bayplan.informer.usage.status import MIN_REPORT_SECONDS
from testkit.informer import NAMESPACE, add_node, add_pod, report
from testkit.kubelet_api import SimulatedKubelet, server_tls, usage
from testkit.machines import uniform_machine

PODS_PER_NODE = 10
REPORTS_PER_NODE = 2
WRITERS = 8
KUBELET_ADDRESS = "192.0.2.1"
"""In the benchmark's own network namespace: the API server passes nothing on to loopback."""
MACHINE = machine_message(uniform_machine(nodes=2, cores=16, threads=2))
CONTAINER = {
    "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}},
    "env": [{"name": f"SETTING_{number}", "value": "value"} for number in range(8)],
}


def node_name(number):
    return f"node-{number}"


def pod_name(node, number):
    return f"{node}-pod-{number}"


class Sender:
    """A node service's settings. Each connection goes to any ready replica, as by a Service."""

    ports = ()

    def __init__(self, ca_file, token_file):
        self.informer_ca_file, self.informer_token_file = ca_file, token_file

    @property
    def informer_address(self):
        return f"127.0.0.1:{random.choice(self.ports)}"


async def register(name, kubelet, kube):
    """Makes the node's objects, and gives its reports."""
    await add_node(kube, name, kubelet=kubelet)
    for number in range(PODS_PER_NODE):
        pod = await add_pod(kube, name, pod_name(name, number), container=CONTAINER)
        del pod["metadata"]["managedFields"]
        kubelet.pods.append(pod)
        kubelet.pod_usage[pod["metadata"]["uid"]] = usage(50, 64 << 20)
    metric = {
        "apiVersion": NODE_METRICS.api_version,
        "kind": "NodeMetric",
        "metadata": {"name": name},
        "spec": {"metricCollectPolicy": {"reportIntervalSeconds": MIN_REPORT_SECONDS}},
    }
    await kube.create(NODE_METRICS, metric)
    held = [
        {"pod": {field: pod["metadata"][field] for field in ("namespace", "name", "uid")}}
        for pod in kubelet.pods
    ]
    placements = PlacementsReport(machine=MACHINE, mode="all", allocatable_cpus=range(2, 64))
    holdings = HoldingsReport(machine=MACHINE, pods=held)
    return report(name, placements=placements), report(name, holdings=holdings)


async def write_token(kube, sent, folder):
    bound = {"apiVersion": "v1", "kind": "Node", "name": sent.node}
    request = {
        "metadata": {"namespace": NAMESPACE},
        "spec": {"audiences": [AUDIENCE], "boundObjectRef": bound},
    }
    account = f"bayplan-{sent.service}"
    reply = await kube.create(SERVICE_ACCOUNTS, request, name=account, subresource="token")
    (file := folder / f"{sent.node}-{sent.service}.token").write_text(reply["status"]["token"])
    return file


async def run(kubeconfig, pki):
    tls, names, waiting = server_tls(pki, "simulated-kubelet"), [], []
    async with (
        KubeClient(load_credentials(kubeconfig)) as kube,
        AsyncExitStack() as kubelets,
        Supervisor() as tasks,
    ):

        async def grow_to(size):
            while len(names) < size:
                names.append(name := node_name(len(names)))
                kubelet = SimulatedKubelet(KUBELET_ADDRESS)
                await kubelets.enter_async_context(kubelet.serving(tls))
                for each in await register(name, kubelet, kube):
                    waiting.append(
                        (each, Sender(pki / "ca.crt", await write_token(kube, each, pki)))
                    )

        while line := await asyncio.to_thread(sys.stdin.readline):
            size, *ports = map(int, line.split())
            await asyncio.gather(*(grow_to(size) for _ in range(WRITERS)))
            Sender.ports = ports or Sender.ports
            while ports and waiting:
                each, settings = waiting.pop()
                tasks.start("send", partial(send_reports, Latest(each), settings))
            print("registered", flush=True)


if __name__ == "__main__":
    configure_logging("fleet", "error")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    asyncio.run(run(Path(sys.argv[1]), Path(sys.argv[2])))
