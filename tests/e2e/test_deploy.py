"""The real images, deployed from the real manifests. The tests share one node, and run in order."""

import asyncio
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from bayplan.podresources.clients import get_v1_client
from bayplan.sandbox.boot import node_is_ready, restart, takes_pods
from bayplan.sandbox.errors import SandboxError
from bayplan.sandbox.options import DEMO, NAMESPACE, SERVICES
from bayplan.wire.podresources_v1_pb2 import ListPodResourcesRequest
from testkit.deployment import CPUS, Watcher, deploying, watching_churn
from testkit.manifests import DEPLOY, write_overlay
from testkit.sandbox import RUNTIME, pod
from testkit.waiting import eventually, wait_for

INVENTORY = (DEMO / "inventory.yaml").read_text()
# Not built in: the images have it from a package of the user's.
ADDED_SOURCE = "  - name: example.com/added\n    simulatedGpu: {count: 2}\n"
ONE_CPU = {"cpu": "1", "memory": "64Mi"}
pytestmark = pytest.mark.timeout(400)


@pytest.fixture(scope="module")
def deployment():
    with deploying(logs="deploy") as deployment:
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


def allocatable(node, resource):
    return node.cluster.read("/api/v1/nodes/sandbox")["status"]["allocatable"].get(resource)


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


def test_the_orm_alone_pins_a_pod(deployment, node, alone):
    alone("orm")
    node.run_pod(pod("holder", limits=ONE_CPU))
    assert len(deployment.cpus_of("holder")) == 1
    node.delete_pods("holder")


def holdings(node):
    """Each pod's first container, as an exporter on the node is told."""

    async def ask():
        async with get_v1_client(node.path("/run/bayplan/pod-resources/kubelet.sock")) as client:
            return (await client.List(ListPodResourcesRequest())).pod_resources

    return {each.name: each.containers[0] for each in asyncio.run(ask())}


@pytest.mark.skipif(RUNTIME != "containerd", reason="CRI-O stays ready without its network's file")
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

    example = (DEPLOY.parent / "examples/informer/subscriber.yaml").read_text()
    node.apply(example.replace("image: bayplan-informer", "image: localhost/bayplan-informer:test"))
    deployment.wait_ended("subscriber")
    assert own in node.kubectl("logs", "subscriber")
    node.kubectl("delete", "--filename=-", stdin=example)


def test_the_full_overlay_runs_the_demo(deployment, node):
    deployment.install("overlays/full")
    deployment.run_the_demo()
    with pytest.raises(SandboxError, match="default/tun"):
        deployment.uninstall("overlays/full")
    node.delete_pods("plugin-pod", "claim-pod", "pinned-pod")


async def test_a_watcher_misses_nothing_while_the_informer_scales(deployment):
    async with watching_churn(deployment) as see_churn_until:
        for replicas in (3, 1):
            deployment.kubectl("scale", "deployment/bayplan-informer", f"--replicas={replicas}")
            keepers = await see_churn_until(
                partial(deployment.wait_rolled_out, "Deployment", "bayplan-informer")
            )
            assert (len(keepers) > 1) == (replicas > 1)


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
            name = f"{kind}-{count}"
            node.create_pod(pod(name, restartPolicy="Never", **kinds[kind]))
            if (ended := deployment.wait_ended(name))["phase"] != "Succeeded":
                failed.append(ended)
            node.delete_pods(name)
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
    everything = deployment.cpus_of("pinned") | deployment.cpus_of("shared")
    assert deployment.cpus_of("pinned").isdisjoint(deployment.cpus_of("shared"))
    assert node.get("resourceslices")["items"]

    deployment.uninstall("overlays/full")

    assert deployment.cpus_of("pinned") == deployment.cpus_of("shared") == everything
    assert node.get("resourceslices,deviceclasses")["items"] == []
    assert "bayplan" not in node.kubectl("get", "namespaces,clusterroles,priorityclasses")
    folders = ["/run/bayplan", *(f"/var/lib/kubelet/{n}" for n in ("device-plugins", "plugins"))]
    found = node.run(["find", *folders, "/var/lib/kubelet/plugins_registry", "-type", "s"])
    assert found.split() == ["/var/lib/kubelet/device-plugins/kubelet.sock"]
    assert os.listdir(node.path("/run/cdi")) == []


@pytest.mark.slow
def test_the_demo_with_another_kubelet_folder_and_monitoring(deployment, node):
    node.kubectl("delete", "pods", "--all")
    kubelet = [f"--config={node.home}/kubelet.json", f"--kubeconfig={node.pki}/kubelet.kubeconfig"]
    node.spawn("kubelet", ["kubelet", *kubelet, "--root-dir=/var/lib/k0s/kubelet"])
    components = ["monitoring", "crds", "open-devices", "k0s"]
    write_overlay(deployment.deploy, "mine", resources=["overlays/full"], components=components)
    deployment.install("overlays/mine")
    deployment.run_the_demo()
    for service in SERVICES:
        [own] = deployment.pods(f"bayplan-{service}")
        port = own["metadata"]["annotations"]["bayplan.dev/metrics-port"]
        path = f"/api/v1/namespaces/{NAMESPACE}/pods/{own['metadata']['name']}:{port}/proxy/metrics"
        assert "process_resident_memory_bytes" in node.kubectl("get", "--raw", path)
    wait_for(lambda: node.get("noderesourcetopologies")["items"], within=60)


@pytest.mark.slow
def test_a_password_is_replaced_as_the_docs_say(deployment, node):
    def password():
        return node.get("--namespace", NAMESPACE, "secret", "bayplan-redis-informer")["data"]

    before = password()
    text = (DEPLOY.parent / "docs/reference/security.md").read_text()
    [commands] = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    commands = commands.replace("deploy/overlays/full", f"{deployment.deploy}/overlays/mine")
    node.run(["sh", "-ec", commands])
    deployment.wait_rolled_out("Deployment", "bayplan-redis")
    assert password() != before
    node.delete_pods("plugin-pod")
    node.run_pod(pod("later", limits={"example.com/fuse": "1"}))
    wait_for(lambda: deployment.holders().get("later", {}).get("devices"), within=60)
