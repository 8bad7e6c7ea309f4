"""What the service takes from a real API server, and how it does without one."""

import shutil
import uuid
from pathlib import Path

import pytest

from testkit.device_manager import device_plugin_process
from testkit.processes import free_port
from testkit.soak import soak
from testkit.waiting import eventually, wait_for

VNET, INFINIBAND = "acn.azure.com/vnet-nic", "acn.azure.com/infiniband-nic"
GROUP = "multitenancy.acn.azure.com"
NODE_INFO = f"/apis/{GROUP}/v1alpha1/nodeinfo"
BY_POOL = [
    "name: example.com/slot, count: 1, nodeSelector: {pool: web}",
    "name: example.com/slot, count: 2, nodeSelector: {pool: ml}",
]


def call(api_server, method, path, body=None):
    reply = api_server.call(method, path, body)
    assert reply.is_success, reply.text
    return reply.json()


def counted(count):
    return {f"NIC-{number}": True for number in range(count)}


@pytest.fixture
def node(api_server):
    name = f"plugin-{uuid.uuid4()}"
    call(api_server, "POST", "/api/v1/nodes", {"metadata": {"name": name}})
    return name


@pytest.fixture
def in_cluster(api_server, node):
    kubeconfig = api_server.kubeconfig_for("device-plugin", node=node)
    return [f"--node-name={node}", f"--kubeconfig={kubeconfig}"]


async def test_nodeinfo_is_followed_for_good_and_is_never_a_false_zero(
    api_server, node, in_cluster, kubelet, service
):
    def publish(*types):
        api_server.call("DELETE", f"{NODE_INFO}/{node}")
        info = {"apiVersion": f"{GROUP}/v1alpha1", "kind": "NodeInfo", "metadata": {"name": node}}
        status = {"deviceInfos": [{"deviceType": each, "macAddress": "0"} for each in types]}
        wait_for(lambda: call(api_server, "POST", NODE_INFO, info | {"status": status}))

    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1alpha1", "served": True, "storage": True}
    definition = {
        "metadata": {"name": f"nodeinfo.{GROUP}"},
        "spec": {
            "group": GROUP,
            "scope": "Cluster",
            "names": {"kind": "NodeInfo", "plural": "nodeinfo"},
            "versions": [version | {"schema": {"openAPIV3Schema": schema}}],
        },
    }
    call(api_server, "POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
    publish()
    service.edit(
        *(f"name: {each}, count: nodeinfo" for each in (VNET, INFINIBAND)),
        "name: example.com/slot, count: 1",
    )
    async with service.running(*in_cluster):
        await kubelet.sees("example.com/slot", counted(1))
        assert VNET not in kubelet.connections
        publish(VNET, VNET, "something/else")
        await kubelet.sees(VNET, counted(2))
        await kubelet.sees(INFINIBAND, {})
        publish(VNET, INFINIBAND, VNET, VNET)
        await kubelet.sees(VNET, counted(3))
        await kubelet.sees(INFINIBAND, counted(1))
        assert [len(each) for each in kubelet.current(VNET).lists] == [2, 3]


async def test_a_selector_follows_the_nodes_labels(api_server, node, in_cluster, kubelet, service):
    service.edit(*BY_POOL)
    async with service.running(*in_cluster):
        for pool, count in (("web", 1), ("ml", 2)):
            labelled = {"metadata": {"name": node, "labels": {"pool": pool}}}
            call(api_server, "PUT", f"/api/v1/nodes/{node}", labelled)
            await kubelet.sees("example.com/slot", counted(count))


async def test_a_cold_start_with_the_informer_and_the_api_server_down(api_server, kubelet, service):
    """The labels come from the stored sample of their checkpoint."""
    folder, nowhere = service.folder, f"127.0.0.1:{free_port()}"
    (folder / "state").mkdir()
    stored = Path(__file__).parent / "stored/node-labels-v1.json"
    shutil.copy(stored, folder / "state/node-labels.json")
    kubeconfig = api_server.kubeconfig.read_text().replace(api_server.server, f"https://{nowhere}")
    (folder / "kubeconfig").write_text(kubeconfig)
    service.edit(*BY_POOL)
    flags = [f"--kubeconfig={folder}/kubeconfig", f"--informer-address={nowhere}"]
    with device_plugin_process(folder, f"--config={service.config}", *flags) as process:
        await kubelet.until(lambda: kubelet.current("example.com/slot"), within=90)
        plugin = kubelet.current("example.com/slot")
        assert [each.ID for each in plugin.lists[0]] == ["NIC-0", "NIC-1"]
        process.terminate()
        await eventually(lambda: process.poll() is not None, within=60)
    assert process.returncode == 0
    assert not plugin.socket.exists()


async def test_a_holding_that_had_ended_is_back_when_its_pod_shows(
    api_server, node, in_cluster, kubelet, service
):
    name = "example.com/slot"
    kubelet.record("static", name, "NIC-7", uid="on-the-node")
    kubelet.end_pod("static")
    service.edit(f"name: {name}, paths: /dev/none")
    async with service.running(*in_cluster):
        await kubelet.sees(name, {})
        metadata = {"name": node, "annotations": {"kubernetes.io/config.mirror": "on-the-node"}}
        spec = {"nodeName": node, "containers": [{"name": "main", "image": "none"}]}
        mirror = {"metadata": metadata, "spec": spec}
        call(api_server, "POST", "/api/v1/namespaces/default/pods", mirror)
        await kubelet.sees(name, {"NIC-7": False})


async def test_a_false_mirror_does_not_end_another_pods_holding(
    api_server, node, in_cluster, kubelet, service
):
    name, pods = "example.com/slot", "/api/v1/namespaces/default/pods"

    def create(suffix, **metadata):
        spec = {"nodeName": node, "containers": [{"name": "main", "image": "none"}]}
        body = {"metadata": {"name": f"{node}-{suffix}", **metadata}, "spec": spec}
        return call(api_server, "POST", pods, body)

    uid = create("a")["metadata"]["uid"]
    false = create("false", annotations={"kubernetes.io/config.mirror": uid})
    call(api_server, "PUT", f"{pods}/{node}-false/status", false | {"status": {"phase": "Failed"}})
    kubelet.record("a", name, "NIC-7", uid=uid)
    kubelet.record("static", name, "NIC-8", uid="on-the-node")
    kubelet.end_pod("static")
    service.edit(f"name: {name}, paths: /dev/none")
    async with service.running(*in_cluster):
        await kubelet.sees(name, {"NIC-7": False})
        create("later", annotations={"kubernetes.io/config.mirror": "on-the-node"})
        await kubelet.sees(name, {"NIC-7": False, "NIC-8": False})


@pytest.mark.slow
@pytest.mark.timeout(1800)
async def test_soak(api_server, node, in_cluster, kubelet, machine, service, informer_flags):
    name, pods = "example.com/serial", "/api/v1/namespaces/default/pods"
    machine.touch(*(f"/dev/ttyUSB{number}" for number in range(10)))
    service.edit(f"name: {name}, paths: /dev/ttyUSB*, replicas: 1000")
    flags = [f"--config={service.config}", f"--sysroot={machine.root}", *informer_flags]

    async def lifecycle(number):
        pod = f"soak-{uuid.uuid4()}"
        spec = {"nodeName": node, "containers": [{"name": "main", "image": "none"}]}
        created = call(api_server, "POST", pods, {"metadata": {"name": pod}, "spec": spec})
        uid = created["metadata"]["uid"]
        await kubelet.admit(pod, name, f"ttyUSB{number % 10}::{number // 10 + 1}", uid=uid)
        call(api_server, "DELETE", f"{pods}/{pod}?gracePeriodSeconds=0")
        kubelet.end_pod(pod)
        kubelet.prune(uid)

    with device_plugin_process(service.folder, "--cdi", *flags, *in_cluster) as process:
        await kubelet.until(lambda: kubelet.current(name), within=90)
        await soak(lifecycle, pid=process.pid, state_dir=service.folder / "state")


async def test_a_runtime_that_is_learnt_late_counts_at_once(
    api_server, node, in_cluster, kubelet, machine, service, monkeypatch
):
    monkeypatch.setattr("bayplan.device_plugin.controller.REFRESH_SECONDS", 600)
    machine.touch("/dev/ttyUSB1")
    service.edit("name: a.io/b, paths: {path: /dev/ttyUSB1, containerPath: /dev/ttyUSB0}")

    async def is_by_cdi():
        return (await kubelet.current("a.io/b").allocate("ttyUSB1")).cdi_devices

    async with service.running(*in_cluster):
        await kubelet.sees("a.io/b", {"ttyUSB1": True})
        assert not await is_by_cdi()
        said = call(api_server, "GET", f"/api/v1/nodes/{node}")
        said["status"]["nodeInfo"]["containerRuntimeVersion"] = "cri-o://1.36.3"
        call(api_server, "PUT", f"/api/v1/nodes/{node}/status", said)
        await eventually(is_by_cdi)
