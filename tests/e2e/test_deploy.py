"""The real images, deployed from the real manifests. The tests share one node, and run in order."""

import asyncio
import itertools
import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from bayplan.common.cpulist import parse_cpulist
from bayplan.podresources.clients import get_v1_client
from bayplan.sandbox.boot import node_is_ready, restart, takes_pods
from bayplan.sandbox.errors import SandboxError, run
from bayplan.sandbox.options import DEMO, NAMESPACE, SERVICES
from bayplan.wire.podresources_v1_pb2 import ListPodResourcesRequest
from testkit.deployment import Watcher, deploying
from testkit.manifests import DEPLOY, write_overlay
from testkit.sandbox import pod
from testkit.waiting import eventually, wait_for

INVENTORY = (DEMO / "inventory.yaml").read_text()
# Not built in: the images have it from a package of the user's.
ADDED_SOURCE = "  - name: example.com/added\n    simulatedGpu: {count: 2}\n"
CPUS = "sed -n 's/Cpus_allowed_list:\\s*//p' /proc/self/status"
ONE_CPU = {"cpu": "1", "memory": "64Mi"}
pytestmark = pytest.mark.timeout(400)


@pytest.fixture(scope="module")
def deployment():
    with deploying() as deployment:
        deployment.inventory.write_text(INVENTORY)
        yield deployment


@pytest.fixture
def node(deployment):
    yield deployment.node
    deployment.keep_logs()


def claim(name):
    request = {"name": "tun", "exactly": {"deviceClassName": "tun.example.com"}}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaim",
        "metadata": {"name": name},
        "spec": {"devices": {"requests": [request]}},
    }


def cpus_of(node, name):
    return parse_cpulist(node.pod_exec(name, CPUS))


def allocatable(node, resource):
    return node.cluster.read("/api/v1/nodes/sandbox")["status"]["allocatable"].get(resource)


def status(node):
    """As from a laptop: with only a kubeconfig, through a port-forward."""
    command = ["env", f"KUBECONFIG={node.kubeconfig}", sys.executable, "-m", "bayplan.cli"]
    try:
        nodes = json.loads(run([*command, "status", "-o", "json"]))["nodes"]
    except SandboxError as error:
        raise AssertionError(error) from None
    return {pod["name"]: pod["containers"][0] for each in nodes for pod in each["pods"]}


@pytest.fixture
def alone(deployment):
    """Installs one service, and removes it after the test."""
    installed = []

    def install(service):
        installed.append(service)
        deployment.install(f"services/{service}")

    yield install
    deployment.remove(f"base/{installed[0]}")


def test_the_device_plugin_alone_follows_its_inventory_without_a_restart(deployment, node, alone):
    alone("device-plugin")
    node.run_pod(pod("holder", limits={"example.com/fuse": "1"}))
    assert node.pod_exec("holder", "stat -c %t:%T /dev/fuse") == "a:e5"
    node.delete_pods("holder")

    [before] = deployment.pods()
    deployment.inventory.write_text(INVENTORY + ADDED_SOURCE)
    deployment.install("services/device-plugin")
    wait_for(lambda: allocatable(node, "example.com/added") == "2", within=60)
    [after] = deployment.pods()
    assert after["status"]["containerStatuses"] == before["status"]["containerStatuses"]
    deployment.inventory.write_text(INVENTORY)


def test_the_dra_driver_alone_prepares_a_claim(node, alone):
    alone("dra-driver")
    node.apply(claim("alone"))
    node.run_pod(pod("holder", claims=["alone"]))
    assert node.pod_exec("holder", "stat -c %t:%T /dev/net/tun") == "a:c8"
    node.delete_pods("holder")


def test_the_orm_alone_pins_a_pod(node, alone):
    alone("orm")
    node.run_pod(pod("holder", limits=ONE_CPU))
    assert len(cpus_of(node, "holder")) == 1
    node.delete_pods("holder")


def holdings(node):
    """Each pod's first container, as an exporter on the node is told."""

    async def ask():
        async with get_v1_client(node.path("/run/bayplan/pod-resources/kubelet.sock")) as client:
            return (await client.List(ListPodResourcesRequest())).pod_resources

    return {each.name: each.containers[0] for each in asyncio.run(ask())}


def test_podresources_alone_lists_the_pods_before_there_is_a_pod_network(deployment, node, alone):
    network = node.home / "cni/sandbox.conflist"
    config = network.read_text()
    network.unlink()
    try:
        wait_for(lambda: not node_is_ready(node))
        alone("podresources")
        assert deployment.pods()[0]["metadata"]["name"] in holdings(node)
    finally:
        network.write_text(config)
    wait_for(lambda: node_is_ready(node) and takes_pods(node), within=60)


async def test_the_informer_alone_knows_the_node(deployment, node, alone):
    await asyncio.to_thread(alone, "informer")
    async with Watcher(deployment) as watcher:
        own = deployment.pods("bayplan-informer")[0]["metadata"]["name"]
        await eventually(lambda: own in watcher.pods("sandbox"))


def run_the_demo(node):
    node.apply((DEMO / "pods.yaml").read_text())
    node.apply((DEMO / "pinned-pod.yaml").read_text())
    for name in ("plugin-pod", "claim-pod", "pinned-pod"):
        node.wait_running(name)
    assert node.pod_exec("plugin-pod", "stat -c %t:%T /dev/fuse") == "a:e5"
    assert node.pod_exec("claim-pod", "stat -c %t:%T /dev/net/tun") == "a:c8"
    [cpu] = cpus_of(node, "pinned-pod")
    wait_for(lambda: cpu not in cpus_of(node, "plugin-pod"))

    def reported():
        holders = status(node)
        assert {"plugin-pod", "claim-pod", "pinned-pod"} <= holders.keys()
        assert [d["resource"] for d in holders["plugin-pod"]["devices"]] == ["example.com/fuse"]
        assert [d["resource"] for d in holders["claim-pod"]["devices"]] == ["example.com/tun"]
        return holders["pinned-pod"]["cpus"] == [cpu]

    wait_for(reported, within=60)


def test_the_full_overlay_runs_the_demo(deployment, node):
    deployment.install("overlays/full")
    run_the_demo(node)
    with pytest.raises(SandboxError, match="default/tun"):
        deployment.uninstall("overlays/full")
    node.delete_pods("plugin-pod", "claim-pod", "pinned-pod")


async def test_a_watcher_misses_nothing_while_the_informer_scales(deployment, node):
    others = [f"other-{number}" for number in range(8)]
    node.apply([{"apiVersion": "v1", "kind": "Node", "metadata": {"name": n}} for n in others])
    [first] = deployment.pods("bayplan-informer")
    # The stream is to this replica, which must therefore be the one that stays.
    cost = "controller.kubernetes.io/pod-deletion-cost=1"
    deployment.kubectl("annotate", "pod", first["metadata"]["name"], cost)
    rounds = itertools.count()

    def replace_pods(number):
        for name in others:
            tolerant = pod(f"{name}-{number}", nodeName=name, tolerations=[{"operator": "Exists"}])
            node.create_pod(tolerant)
            old = f"/api/v1/namespaces/default/pods/{name}-{number - 1}?gracePeriodSeconds=0"
            node.cluster.call("DELETE", old)

    async def see_one_round():
        number = next(rounds)
        await asyncio.to_thread(replace_pods, number)
        wanted = {name: {f"{name}-{number}"} for name in others}

        def seen():
            assert {name: watcher.pods(name) for name in others} == wanted
            return True

        await eventually(seen, within=40)
        return {watcher.nodes[name].replica for name in others}

    async with Watcher(deployment) as watcher:
        for replicas in (3, 1):
            deployment.kubectl("scale", "deployment/bayplan-informer", f"--replicas={replicas}")
            scaling = asyncio.create_task(
                asyncio.to_thread(deployment.wait_rolled_out, "Deployment", "bayplan-informer")
            )
            while not scaling.done():
                await see_one_round()
                await asyncio.wait([scaling], timeout=0.5)
            await scaling
            keepers = await see_one_round()
            assert (len(keepers) > 1) == (replicas > 1)
    node.kubectl("delete", "pods", "--all", "--force")
    node.kubectl("delete", "nodes", *others)


def run_to_the_end(node, manifest):
    name = node.create_pod(manifest)["metadata"]["name"]

    def ended():
        found = node.read_pod(name)["status"]
        assert found["phase"] in ("Succeeded", "Failed"), found
        return found

    outcome = wait_for(ended, within=90)
    node.delete_pods(name)
    return outcome


def test_a_rolling_restart_under_churn_leaves_no_pod_unserved(deployment, node):
    node.apply(claim("churn"))
    kinds = {
        "plugin": {"limits": {"example.com/fuse": "1"}, "command": "test -c /dev/fuse"},
        "claim": {"claims": ["churn"], "command": "test -c /dev/net/tun"},
        # One that starts between two ORMs is pinned as soon as the second has synchronised.
        "pinned": {
            "limits": ONE_CPU,
            "command": f"while {CPUS} | grep -q '[-,]'; do sleep 1; done",
        },
    }
    workloads = [
        ("Deployment" if s == "informer" else "DaemonSet", f"bayplan-{s}") for s in SERVICES
    ]
    before = {each["metadata"]["uid"] for _, name in workloads for each in deployment.pods(name)}

    failed = []

    def roll():
        deployment.kubectl("rollout", "restart", *map("/".join, workloads))
        for workload in workloads:
            deployment.wait_rolled_out(*workload, within=150)

    def churn(kind):
        count, last = 0, False
        while not last:
            count, last = count + 1, restarting.done()
            manifest = pod(f"{kind}-{count}", restartPolicy="Never", **kinds[kind])
            if (ended := run_to_the_end(node, manifest))["phase"] != "Succeeded":
                failed.append(ended)
        return count

    with ThreadPoolExecutor(1 + len(kinds)) as threads:
        restarting = threads.submit(roll)
        counts = list(threads.map(churn, kinds))
        restarting.result()
    assert min(counts) >= 2
    # Kubelet drops a ready plugin for an instant when the old one leaves. Nothing else may fail.
    (plugin,) = deployment.pods("bayplan-device-plugin")
    (ready,) = (c for c in plugin["status"]["conditions"] if c["type"] == "Ready")
    assert len(failed) <= 1, failed
    for ended in failed:
        assert "no healthy devices" in ended.get("message", ""), ended
        assert ended["startTime"] >= ready["lastTransitionTime"], ended
    after = [each for _, name in workloads for each in deployment.pods(name)]
    assert not before & {each["metadata"]["uid"] for each in after}
    assert not any(each["status"]["containerStatuses"][0]["restartCount"] for each in after)


def test_a_static_pod_gets_its_hardware_without_dns_or_the_api_server(node):
    manifest = node.home / "var-lib/kubelet/static-pods/offline.json"

    def served():
        container = holdings(node).get("offline-sandbox")
        assert container
        assert [each.resource_name for each in container.devices] == ["example.com/fuse"]
        return len(container.cpu_ids) == 1

    node.stop("dns")
    node.stop("apiserver")
    try:
        manifest.write_text(json.dumps(pod("offline", limits=ONE_CPU | {"example.com/fuse": "1"})))
        wait_for(served, within=60)
    finally:
        manifest.unlink()
        node.start("dns")
        restart(node, "apiserver")
    wait_for(lambda: "offline-sandbox" not in holdings(node), within=60)


def test_uninstalling_leaves_no_socket_slice_or_pinned_cpuset(deployment, node):
    node.run_pod(pod("pinned", limits=ONE_CPU))
    node.run_pod(pod("shared"))
    everything = cpus_of(node, "pinned") | cpus_of(node, "shared")
    assert cpus_of(node, "pinned").isdisjoint(cpus_of(node, "shared"))
    assert node.get("resourceslices")["items"]

    deployment.uninstall("overlays/full")

    assert cpus_of(node, "pinned") == cpus_of(node, "shared") == everything
    assert node.get("resourceslices,deviceclasses")["items"] == []
    assert "bayplan" not in node.kubectl("get", "namespaces,clusterroles,priorityclasses")
    folders = ["/run/bayplan", *(f"/var/lib/kubelet/{n}" for n in ("device-plugins", "plugins"))]
    found = node.run(["find", *folders, "/var/lib/kubelet/plugins_registry", "-type", "s"])
    assert found.split() == ["/var/lib/kubelet/device-plugins/kubelet.sock"]
    assert os.listdir(node.path("/run/cdi")) == []


@pytest.mark.slow
def test_the_readmes_first_install_from_the_shipped_inventory(deployment, node):
    node.kubectl("delete", "pods", "--all")
    for inventory in ((DEPLOY / "inventory/inventory.yaml").read_text(), INVENTORY):
        deployment.inventory.write_text(inventory)
        deployment.install("overlays/devices-only")
    node.apply((DEMO / "pods.yaml").read_text())
    for name, device in (("plugin-pod", "/dev/fuse"), ("claim-pod", "/dev/net/tun")):
        node.wait_running(name, within=120)
        assert node.pod_exec(name, f"stat -c %F {device}") == "character special file"
    node.delete_pods("plugin-pod", "claim-pod")
    wait_for(lambda: not any(each.get("status") for each in node.get("resourceclaims")["items"]))
    deployment.uninstall("overlays/devices-only")
    assert node.get("resourceslices,deviceclasses")["items"] == []


@pytest.mark.slow
def test_the_demo_with_another_kubelet_folder_tls_and_monitoring(deployment, node):
    node.kubectl("delete", "pods", "--all")
    kubelet = [f"--config={node.home}/kubelet.json", f"--kubeconfig={node.pki}/kubelet.kubeconfig"]
    node.spawn("kubelet", ["kubelet", *kubelet, "--root-dir=/var/lib/k0s/kubelet"])
    components = ["redis-tls", "monitoring", "crds", "open-devices", "k0s"]
    write_overlay(deployment.deploy, "mine", resources=["overlays/full"], components=components)
    deployment.install("overlays/mine")
    run_the_demo(node)
    for service in SERVICES:
        [own] = deployment.pods(f"bayplan-{service}")
        port = own["metadata"]["annotations"]["bayplan.dev/metrics-port"]
        path = f"/api/v1/namespaces/{NAMESPACE}/pods/{own['metadata']['name']}:{port}/proxy/metrics"
        assert "process_resident_memory_bytes" in node.kubectl("get", "--raw", path)
    wait_for(lambda: node.get("noderesourcetopologies")["items"], within=60)


@pytest.mark.slow
def test_a_password_is_replaced_as_the_docs_say(deployment, node):
    def password():
        return node.get("--namespace", NAMESPACE, "secret", "bayplan-redis-node")["data"]

    before = password()
    text = (DEPLOY.parent / "docs/security.md").read_text()
    [commands] = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    commands = commands.replace("deploy/overlays/full", f"{deployment.deploy}/overlays/mine")
    node.run(["sh", "-ec", commands])
    deployment.wait_rolled_out("Deployment", "bayplan-redis")
    assert password() != before
    node.delete_pods("plugin-pod")
    node.run_pod(pod("later", limits={"example.com/fuse": "1"}))
    wait_for(lambda: status(node).get("later", {}).get("devices"), within=60)
