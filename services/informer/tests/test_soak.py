import pytest

from bayplan.api.report.v1.holdings_pb2 import HoldingsReport
from bayplan.common.kube.resources import PODS
from bayplan.hardware.topology_report import machine_message
from bayplan.informer.objects import NODE_METRICS, TOPOLOGIES
from bayplan.informer.report_store import store_report
from testkit.informer import add_pod, install_crds, report
from testkit.kubelet_api import usage
from testkit.machines import uniform_machine
from testkit.soak import soak

MACHINE = machine_message(uniform_machine())
QUICK = [f"--{n}-interval=500ms" for n in ("kubelet-sync", "kubelet-stats", "node-topology-sync")]


@pytest.mark.slow
@pytest.mark.timeout(3600)
async def test_nothing_grows_over_5000_pods(
    informers, api_server, kube, node, kubelet, redis_url, redis
):
    install_crds(api_server)
    # Short windows, so that the samples have filled them by the end of the warm-up.
    policy = {"aggregateDurationSeconds": 5, "nodeAggregatePolicy": {"durations": ["5s"]}}
    head = {"apiVersion": NODE_METRICS.api_version, "kind": "NodeMetric"}
    metric = head | {"metadata": {"name": node}, "spec": {"metricCollectPolicy": policy}}
    await kube.create(NODE_METRICS, metric)
    async with informers.as_process(f"--redis-url={redis_url}", *QUICK) as informer:
        watch = informer.watch(node)

        async def shown(*names):
            while tuple(pod.name for pod in (await watch.read()).node.pods) != names:
                pass

        async def lifecycle(number):
            container = {"resources": {"requests": {"cpu": "1"}}}
            pod = await add_pod(kube, node, name := f"pod-{number}", container=container)
            identity = {field: pod["metadata"][field] for field in ("namespace", "name", "uid")}
            kubelet.pods, kubelet.pod_usage = [pod], {identity["uid"]: usage(1, 1)}
            held = [{"pod": identity, "containers": [{"cpus": [1 + number % 7]}]}]
            holdings = HoldingsReport(machine=MACHINE, pods=held)
            await store_report(redis, report(node, number, holdings=holdings))
            await shown(name)
            await kube.delete(PODS, name, namespace="default")
            await shown()

        await soak(lifecycle, pid=informer.process.pid, redis_url=redis_url)
        assert await informer.metric("bayplan_informer_writes_total", TOPOLOGIES.plural) > 10
        assert await informer.metric("bayplan_task_restarts_total") == 0
