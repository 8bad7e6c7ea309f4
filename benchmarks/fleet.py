"""Simulated nodes for the informer's benchmark: API objects, kubelets and reports.

A process of its own, so that it does not disturb the one that takes the times. For each number on
its standard input it grows to that many nodes, and then prints a line.
"""

import asyncio
import resource
import sys
from contextlib import AsyncExitStack
from pathlib import Path

from bayplan.api.report.v1.holdings_pb2 import HoldingsReport
from bayplan.api.report.v1.placements_pb2 import PlacementsReport
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.kube.client import KubeClient
from bayplan.common.kube.credentials import load_credentials
from bayplan.common.reports.view import FORGET_AFTER_SECONDS
from bayplan.hardware.topology_report import machine_message
from bayplan.informer.objects import NODE_METRICS
from bayplan.informer.redis_client import connect_redis
from bayplan.informer.report_store import HEARTBEAT_SECONDS, report_key, store_report
from bayplan.informer.usage.status import MIN_REPORT_SECONDS
from testkit.informer import add_node, add_pod, report
from testkit.kubelet_api import SimulatedKubelet, server_tls, usage
from testkit.machines import uniform_machine

PODS_PER_NODE = 10
WRITERS = 8
MACHINE = machine_message(uniform_machine(nodes=2, cores=16, threads=2))
CONTAINER = {
    "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}},
    "env": [{"name": f"SETTING_{number}", "value": "value"} for number in range(8)],
}


def node_name(number):
    return f"node-{number}"


def pod_name(node, number):
    return f"{node}-pod-{number}"


async def register(name, kubelet, kube, redis):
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
    await store_report(redis, report(name, placements=placements))
    await store_report(redis, report(name, holdings=HoldingsReport(machine=MACHINE, pods=held)))


async def run(kubeconfig, pki, redis_url):
    tls, names = server_tls(pki, "simulated-kubelet"), []
    async with (
        KubeClient(load_credentials(kubeconfig)) as kube,
        connect_redis(redis_url) as redis,
        AsyncExitStack() as kubelets,
        Supervisor() as tasks,
    ):

        async def renew_reports():
            while True:
                await asyncio.sleep(HEARTBEAT_SECONDS)
                renewals = redis.pipeline(transaction=False)
                for name in names:
                    for service in ("orm", "podresources"):
                        renewals.expire(report_key(name, service), FORGET_AFTER_SECONDS)
                await renewals.execute()

        async def grow_to(size):
            while len(names) < size:
                names.append(name := node_name(len(names)))
                kubelet = await kubelets.enter_async_context(SimulatedKubelet().serving(tls))
                await register(name, kubelet, kube, redis)

        tasks.start("renew-reports", renew_reports)
        while line := await asyncio.to_thread(sys.stdin.readline):
            await asyncio.gather(*(grow_to(int(line)) for _ in range(WRITERS)))
            print("registered", flush=True)


if __name__ == "__main__":
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    asyncio.run(run(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]))
