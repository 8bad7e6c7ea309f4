"""The informer beside two real kubelets and the real node services, with its shipped rights."""

import asyncio
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx2 as httpx
import pytest

from bayplan.common.cpulist import parse_cpulist
from bayplan.common.kube.credentials import load_credentials
from bayplan.common.kube.objects import Key
from bayplan.common.quantity import millis, units
from bayplan.common.reports.view import FRESH, NOT_DEPLOYED
from bayplan.informer.objects import NODE_METRICS, TOPOLOGIES
from bayplan.informer.topology.zones import fingerprint
from bayplan.sandbox.errors import SandboxError
from bayplan.sandbox.options import NAMESPACE, NODE_NAME
from testkit.informer import calling_sandbox, install_crds
from testkit.laptop import publish_service
from testkit.sandbox import RUNTIME, pod, running_sandbox
from testkit.waiting import eventually, wait_for

INVENTORY = """
apiVersion: bayplan.dev/v1alpha1
kind: Inventory
placement: {mode: all, topologyPolicy: single-numa-node}
resources:
  - {name: example.com/null, paths: [/dev/null]}
"""
QUICK = [
    f"--{name}-interval=500ms"
    for name in ("kubelet-sync", "kubelet-stats", "node-topology-sync", "crd-poll")
]
SECOND = f"{NODE_NAME}-2"
ONE_CPU = {"cpu": "1", "memory": "64Mi"}


@pytest.fixture(scope="module")
def node():
    """The second node is cordoned, so that it has only the pods that name it."""
    with running_sandbox(
        nodes=2,
        logs="informer",
        inventory=INVENTORY,
        services=["device-plugin", "orm", "podresources", "informer"],
        service_arguments={"informer": QUICK},
        kubelet_config={"maxPods": 77, "readOnlyPort": 10255},
    ) as node:
        install_crds(node.cluster)
        node.kubectl("cordon", SECOND)
        yield node


@pytest.fixture
async def informer(node):
    async with calling_sandbox(node) as caller:
        yield caller


def running(state):
    return {each.name: each for each in state.pods if each.phase == "Running"}


def cgroup_exists(node, folder):
    root = node.path("/sys/fs/cgroup")
    return bool(folder) and any((top / folder).is_dir() for top in (root, root / "memory"))


async def test_pods_are_pushed_with_the_cgroup_folders_that_kubelet_made(node, informer):
    manifests = [
        pod("guaranteed", limits={"cpu": "100m", "memory": "64Mi"}),
        pod("burstable", requests={"cpu": "10m"}),
        pod("besteffort"),
    ]
    async with informer.following(NODE_NAME) as subscriber:
        for manifest in manifests:
            node.create_pod(manifest)
        await eventually(lambda: len(running(subscriber.nodes[NODE_NAME])) == 3, within=90)
        found = running(subscriber.nodes[NODE_NAME])
        for name, each in found.items():
            assert each.qos_class.lower() == name
            assert cgroup_exists(node, each.cgroup_dir), each
            assert each.containers[0].id.startswith(f"{RUNTIME}://")
        node.delete_pods(*found)
        await eventually(lambda: not subscriber.pods(NODE_NAME))


def example(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    (code,) = re.findall("```python\n(.*?)```", text, re.DOTALL)
    return [sys.executable, "-c", code]


async def test_the_manuals_examples_run(node, informer):
    node.run_pod(pod("web"))
    await informer.until(NODE_NAME, running)
    for page in ("informer.md", "reference/informer.md"):
        assert f"{NODE_NAME} ['web']" in node.run(example(page))

    # From a laptop: with only a kubeconfig, through the API server and kubelet.
    publish_service(node, "informer")
    head = {"apiVersion": "v1", "kind": "ConfigMap"}
    metadata = {"name": "bayplan-ca", "namespace": NAMESPACE}
    node.apply(head | {"metadata": metadata, "data": {"ca.crt": (node.pki / "ca.crt").read_text()}})
    laptop = {"KUBECONFIG": str(node.kubeconfig)}
    output = await asyncio.to_thread(
        subprocess.check_output, example("informer.md"), env=laptop, text=True
    )
    node.delete_pods("informer", namespace=NAMESPACE)
    node.delete_pods("web")
    assert sorted(output.splitlines()) == [f"{NODE_NAME} ['informer', 'web']", f"{SECOND} []"]


def plan_on_cluster(node, manifest):
    """Why the pod would not fit each node; nothing where it would."""
    command = ["bayplan", "plan", "--cluster", "-f", "-", "-o", "json"]
    (planned,) = json.loads(node.run(command, stdin=json.dumps(manifest)))["pods"]
    return {each["name"]: each["lacking"] for each in planned["nodes"]}


async def test_each_node_has_its_own_state_and_a_plan_sees_what_each_holds(node, informer):
    null = {"example.com/null": 1}
    wait_for(lambda: node.get("node", SECOND)["status"]["allocatable"].get("example.com/null"))
    node.run_pod(pod("holder", limits=null, nodeName=SECOND))
    second = await informer.until(SECOND, lambda s: running(s) and "holder" in str(s.reports[3]))
    first = await informer.until(NODE_NAME, lambda s: s.reports[3].report.holdings.devices)
    assert ([each.name for each in second.pods], list(first.pods)) == (["holder"], [])
    assert [each.report.node for each in second.reports if each.freshness == FRESH] == [SECOND] * 3
    assert (first.kubelet_error, second.kubelet_error) == ("", "")
    wait_for(lambda: node.cluster.read(TOPOLOGIES.path(SECOND)))

    assert plan_on_cluster(node, pod("new", limits=null)) == {
        NODE_NAME: "",
        SECOND: "it is cordoned; needs 1 of example.com/null; it has 0 free",
    }
    strict = ["bayplan", "plan", "--cluster", "--strict", "-f", "-"]
    node.run(strict, stdin=json.dumps(pod("new", limits=null)))
    with pytest.raises(SandboxError, match="refused: greedy"):
        node.run(strict, stdin=json.dumps(pod("greedy", limits={"example.com/null": 2})))

    node.on(SECOND).stop("kubelet")
    try:
        state = await informer.until(SECOND, lambda state: state.kubelet_error)
        assert running(state).keys() == {"holder"}
        assert not (await informer.get(NODE_NAME)).kubelet_error
    finally:
        node.on(SECOND).start("kubelet")
    await informer.until(SECOND, lambda state: not state.kubelet_error, within=60)
    node.kubectl("delete", "pod", "holder", "--wait=false")


async def test_static_pods_count_once_with_or_without_a_mirror(node, informer):
    folder = node.path("/var/lib/kubelet/static-pods")
    unmirrored = pod("unmirrored")
    unmirrored["metadata"]["namespace"] = "absent"
    for manifest in (pod("mirrored", requests={"cpu": "10m"}), unmirrored):
        (folder / f"{manifest['metadata']['name']}.json").write_text(json.dumps(manifest))

    def started(state):
        made = [cgroup_exists(node, each.cgroup_dir) for each in state.pods]
        return made == [True, True] and running(state)

    without, mirrored = (await informer.until(NODE_NAME, started, within=90)).pods
    assert (without.name, without.uid) == (f"unmirrored-{NODE_NAME}", without.node_uid)
    assert mirrored.uid == node.read_pod(mirrored.name)["metadata"]["uid"] != mirrored.node_uid
    for file in list(folder.iterdir()):
        file.unlink()
    await informer.until(NODE_NAME, lambda state: not state.pods, within=120)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="an exclusive CPU needs two")
async def test_the_topology_shows_what_a_pod_holds_and_matches_the_schedulers_view(node, informer):
    def topology():
        """Once the scheduler, which counts the running pods, would accept its fingerprint."""
        found = node.cluster.read(TOPOLOGIES.path(NODE_NAME))
        assert found
        selector = f"status.phase=Running,spec.nodeName={NODE_NAME}"
        pods = node.cluster.read(f"/api/v1/pods?fieldSelector={selector}")["items"]
        expected = fingerprint(Key(p["metadata"]["namespace"], p["metadata"]["name"]) for p in pods)
        attributes = {each["name"]: each["value"] for each in found["attributes"]}
        assert attributes["nodeTopologyPodsFingerprint"] == expected
        assert attributes["topologyManagerPolicy"] == "single-numa-node"
        return found

    def available(found, name):
        resources = [each for zone in found["zones"] for each in zone["resources"]]
        return sum(int(each["available"]) for each in resources if each["name"] == name)

    idle = wait_for(topology, within=60)
    never_starts = pod("never-starts")
    never_starts["spec"]["containers"][0] |= {"image": "absent", "imagePullPolicy": "Never"}
    node.create_pod(never_starts)
    wait_for(lambda: node.get("node", NODE_NAME)["status"]["allocatable"].get("example.com/null"))
    node.run_pod(pod("pinned", limits={**ONE_CPU, "example.com/null": 1}))
    busy = wait_for(topology, within=60)
    assert available(idle, "cpu") - available(busy, "cpu") == 1
    assert available(idle, "memory") - available(busy, "memory") == 64 << 20
    (held,) = json.loads(busy["metadata"]["annotations"]["node.koordinator.sh/pod-cpu-allocs"])
    allowed = node.pod_exec("pinned", "grep Cpus_allowed_list /proc/self/status").split()[1]
    assert parse_cpulist(held["cpuset"]) == parse_cpulist(allowed)

    state = await informer.until(NODE_NAME, lambda s: "pinned" in str(s.reports[3]))
    assert [each.freshness for each in state.reports] == [FRESH, NOT_DEPLOYED, FRESH, FRESH]
    holders = {each.pod.name: each for each in state.reports[3].report.holdings.pods}
    assert holders["pinned"].containers[0].devices[0].resource == "example.com/null"
    too_many = pod("new", limits=ONE_CPU | {"cpu": str(available(busy, "cpu") + 1)})
    assert "needs" in plan_on_cluster(node, too_many)[NODE_NAME]
    node.delete_pods("pinned", "never-starts")
    wait_for(lambda: topology()["zones"] == idle["zones"], within=60)


@pytest.mark.slow
def test_a_node_metric_is_filled_from_kubelets_statistics(node):
    hog = "x=$(head -c 20000000 /dev/zero | tr '\\0' x); while :; do :; done"
    node.run_pod(pod("hog", limits={"cpu": "100m", "memory": "256Mi"}, command=hog))
    policy = {"aggregateDurationSeconds": 2, "reportIntervalSeconds": 60}
    head = {"apiVersion": NODE_METRICS.api_version, "kind": "NodeMetric"}
    node.apply(head | {"metadata": {"name": NODE_NAME}, "spec": {"metricCollectPolicy": policy}})

    def measured():
        metric = node.cluster.read(NODE_METRICS.path(NODE_NAME))
        assert "status" in metric
        status = metric["status"]
        # A new spec is answered at the next sample, not after the report interval.
        metric["spec"]["metricCollectPolicy"]["reportIntervalSeconds"] += 1
        node.cluster.call("PUT", NODE_METRICS.path(NODE_NAME), metric)
        used = {each["name"]: each["podUsage"]["resources"] for each in status["podsMetric"]}
        assert "hog" in used, status
        assert units(used["hog"]["memory"]) > 19e6
        assert millis(used["hog"]["cpu"]) > 0
        return status, used["hog"]

    status, used = wait_for(measured, within=120)
    whole, system = (status["nodeMetric"][k]["resources"] for k in ("nodeUsage", "systemUsage"))
    assert millis(used["cpu"]) < 200
    assert units(used["memory"]) < 256 << 20
    assert 0 < units(system["memory"]) < units(whole["memory"]) - 19e6
    node.delete_pods("hog")


async def test_kubelet_is_read_through_the_api_server_and_only_three_pages_of_it(node, informer):
    state = await informer.until(NODE_NAME, lambda s: s.kubelet_config_json and not s.kubelet_error)
    assert json.loads(state.kubelet_config_json)["maxPods"] == 77

    credentials = load_credentials(node.pki / "informer.kubeconfig")
    token = {"Authorization": f"Bearer {credentials.config.user.token}"}
    as_reader = token | {"Impersonate-User": "bayplan:kubelet-reader"}
    nodes = f"{node.cluster.server}/api/v1/nodes"
    async with httpx.AsyncClient(verify=credentials.tls, trust_env=False) as http:

        async def status(url, headers):
            return (await http.get(url, headers=headers)).status_code

        for page in ("pods/", "configz", "stats/summary?only_cpu_and_memory=true"):
            assert await status(f"{nodes}/{NODE_NAME}/proxy/{page}", as_reader) == 200
        for page in ("", "logs/", "exec/default/a/b", "logs/?path=/configz", "pods/%2e%2e/logs/"):
            assert await status(f"{nodes}/{NODE_NAME}/proxy/{page}", as_reader) == 403, page
        assert await status(f"{nodes}/{NODE_NAME}:10255/proxy/pods/", as_reader) == 403
        assert await status(f"{nodes}/{NODE_NAME}/proxy/pods/", token) == 403
    kubelet = f"https://127.0.0.1:{node.forward(10250)}/pods/"
    assert httpx.get(kubelet, headers=as_reader, verify=False, trust_env=False).status_code == 403

    node.kubectl("delete", "clusterrolebinding/bayplan-kubelet-pages")
    await informer.until(NODE_NAME, lambda state: " 403 " in state.kubelet_error)
    node.start_service("informer", *QUICK, "--kubelet-insecure-tls")
    await eventually(lambda: 'polls_total{outcome="ok",path="pods"}' in node.metrics("informer"))
