"""What `bayplan status` learns from a real API server and scheduler. The reports are made up."""

import asyncio
import json
import re
import time
from dataclasses import replace

import msgspec
import pytest

from bayplan.api.report.v1.claims_pb2 import ClaimsReport
from bayplan.api.report.v1.devices_pb2 import DevicesReport
from bayplan.api.report.v1.report_pb2 import Report
from bayplan.api.report.v1.types_pb2 import DOOR_DRA
from bayplan.cli.access import Access
from bayplan.cli.cluster.facts import read_facts
from bayplan.cli.cluster.overview import Overview
from bayplan.cli.doctor.reports import check_cluster_attention
from bayplan.cli.nodes.direct import cluster_objects
from bayplan.cli.nodes.reports import NodeReports
from bayplan.cli.output import Format
from bayplan.cli.screen import Screen
from bayplan.cli.status.data import status_data
from bayplan.cli.status.view import cluster_view, node_view
from bayplan.common.kube.client import KubeClient
from bayplan.common.kube.objects import Pod
from bayplan.common.reports.view import FRESH, ReportView
from bayplan.dra.claims import ResourceClaim
from bayplan.dra.driver import Features
from bayplan.dra.publish.slices import slice_contents
from bayplan.dra.snapshot import read_snapshot
from bayplan.dra_driver.offer import build_offer, device_name
from bayplan.dra_driver.prepare.admission import grants_for
from bayplan.dra_driver.publish.entries import slice_devices
from bayplan.hardware.catalog import Catalog
from bayplan.hardware.device import Device
from bayplan.hardware.inventory.live import file_digest
from bayplan.hardware.inventory.resource import Resource
from bayplan.hardware.scan import Entry
from bayplan.sandbox.toolchain import NEWEST_KUBERNETES
from bayplan.scheduling import NewPod, Node, Scheduler
from testkit.dra_scheduler import running_scheduler
from testkit.gpu_nodes import CPUS, DRA, DRIVER, GPU, NIC, device_classes, gpu_node
from testkit.waiting import wait_for
from testkit.workloads import invoke, pod, request

STICK = "example.com/stick"


class Cluster:
    """Each test has one node of its own, with two GPUs on each of two NUMA nodes."""

    def __init__(self, server, name):
        self.server, self.name = server, name
        self.create(*gpu_node(name, room={STICK: "0"}))
        self.server.kubectl("create", "namespace", name)

    def create(self, *objects):
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        self.server.kubectl("create", "--validate=false", "-f", "-", stdin=listed)

    def ask(self, name, *requests, limits=None, runs=True, **spec):
        """Returns once the scheduler has judged the pod; with `runs` None, once it is bound."""
        metadata = {"name": name, "namespace": self.name}
        entries = [{"name": "c", "resourceClaimName": name}] * bool(requests)
        spec = {"nodeSelector": {"node": self.name}, "resourceClaims": entries} | spec
        one = pod(name, "10m", limits, **spec) | {"metadata": metadata}
        one["spec"]["containers"][0]["image"] = "i"
        claim = {"metadata": metadata, "spec": {"devices": {"requests": requests}}}
        self.create(*[DRA | claim | {"kind": "ResourceClaim"}] * bool(requests), one)

        def judged():
            found = json.loads(self.server.kubectl("get", "pod", name, "-n", self.name, "-ojson"))
            [condition] = found["status"].get("conditions") or [{"message": "could not find"}]
            assert runs is not None or condition.get("status") == "True"
            return "could not find" not in condition.get("message", "") and condition

        assert wait_for(judged, within=60)["status"] == str(runs is not False)

    def set_status(self, name, **status):
        patch = "--subresource=status", "-p", json.dumps({"status": status})
        self.server.kubectl("patch", "pod", name, "-n", self.name, *patch)

    def overview(self, *, later=60, **fields):
        gpus = [
            {"resource": GPU, "id": f"gpu{n}", "door": DOOR_DRA, "healthy": True}
            | {"numa_node": n // 2}
            for n in range(4)
        ]
        reports = {
            "dra-driver": Report(claims=ClaimsReport(driver=DRIVER, devices=gpus), **fields),
            "device-plugin": Report(devices=DevicesReport(unmatched={STICK: "unplugged"})),
        }
        node = NodeReports(self.name, {s: ReportView(FRESH, r) for s, r in reports.items()})

        async def read():
            access = Access(kubeconfig=self.server.kubeconfig)
            async with KubeClient(access.credentials()) as kube:
                return (await cluster_objects(kube, self.name)), await read_facts(kube)

        objects, facts = asyncio.run(read())
        return Overview(
            [objects.describe(node)], self.name, replace(facts, time=time.time() + later)
        )


@pytest.fixture(scope="module")
def server():
    with running_scheduler(NEWEST_KUBERNETES) as running:
        running.apply(device_classes())
        yield running


@pytest.fixture
def cluster(server, request):
    return Cluster(server, re.sub("[^a-z]+", "-", request.node.name)[5:45].strip("-"))


@pytest.fixture
def shown(capsys):
    def show(view):
        Screen(Format.TABLE, watch=False).show(None, view)
        return re.sub(" +", " ", capsys.readouterr().out)

    return show


def items(overview):
    return {(each.kind, each.pod.partition("/")[2]): each.message for each in overview.attention}


def gpu_figures(overview, *names):
    [gpus] = [r for r in status_data(overview)["nodes"][0]["resources"] if r["name"] == GPU]
    return [gpus[name] for name in names]


def test_a_queue_for_busy_gpus_is_one_line_and_needs_no_attention(cluster, shown):
    cluster.ask("holder", limits={GPU: 3})
    cluster.set_status("holder", phase="Running")
    cluster.ask("by-limit", limits={GPU: 2}, runs=False)
    cluster.ask("by-claim", request("r", "gpu.example.com", 4), runs=False)
    overview = cluster.overview()
    assert gpu_figures(overview, "total", "held", "free") == [4, 3, 1]
    [queue] = status_data(overview)["queues"]
    assert (queue["resources"], len(queue["pods"]), items(overview)) == ([GPU], 2, {})
    first, second, *_ = shown(cluster_view(overview, wide=False)).splitlines()
    assert first == "Nothing needs attention."
    assert second.startswith(f"In the queue for {GPU}, which other pods hold: {cluster.name}/by-")


def publish_replicas(cluster, *holders):
    """One NIC with four replicas, as the driver lists it once these claims are prepared."""
    entry = Entry(Resource(name=NIC, expose="dra", source=None, replicas=4), (Device(id="n"),))
    offer, grants = build_offer(Catalog({NIC: entry}), withheld={}), []
    for name in holders:
        found = cluster.server.kubectl("get", "resourceclaim", name, "-n", cluster.name, "-ojson")
        claim = msgspec.json.decode(found, type=ResourceClaim)
        grants += grants_for(claim.allocated_devices(DRIVER), offer)
    features = Features(taints=True, consumable_capacity=True, shared_counters=True)
    entries = slice_devices(offer, grants, features)
    contents = slice_contents(entries, driver=DRIVER, version="v1", features=features)
    name = f"{cluster.name}-nic"
    pool = {"name": name, "generation": 1 + len(holders), "resourceSliceCount": len(contents)}
    where = {"driver": DRIVER, "nodeName": cluster.name, "pool": pool}
    cluster.server.apply(
        [
            DRA | {"kind": "ResourceSlice", "metadata": {"name": f"{name}-{n}"}, "spec": c | where}
            for n, c in enumerate(contents)
        ]
    )


@pytest.mark.parametrize("held", [{"replicas": "4"}, {"count": 3}], ids=["bundle", "singles"])
def test_a_queue_for_replicas(cluster, held):
    """The driver takes held replicas off the device's counter, but they will come back."""
    publish_replicas(cluster)
    cluster.ask("holder", request("r", "nic.example.com", **held), runs=None)
    cluster.set_status("holder", phase="Running")
    publish_replicas(cluster, "holder")
    cluster.ask("two", limits={NIC: 2}, runs=False)
    cluster.ask("all", request("r", "nic.example.com", replicas="4"), runs=False)
    cluster.ask("five", limits={NIC: 5}, runs=False)
    overview = cluster.overview()
    assert items(overview).keys() == {("pod-waiting", "five")}
    assert items(overview)["pod-waiting", "five"].endswith("it has 4 free")
    assert [len(pods) for pods in overview.queues.values()] == [2]

    async def read():
        access = Access(kubeconfig=cluster.server.kubeconfig)
        async with KubeClient(access.credentials()) as kube:
            return await read_snapshot(kube)

    wanting = NewPod(msgspec.convert(pod("p", 1, {NIC: 4}), Pod))
    [lack] = Scheduler(asyncio.run(read())).fit(wanting, Node(cluster.name)).lacks
    taken = 4 if "replicas" in held else 3
    assert (lack.free, lack.total, [*lack.holders.values()]) == (4 - taken, 4, [taken])

    one = json.dumps(pod("p", 1, {NIC: 4}, nodeSelector={"node": cluster.name}))
    options = "-f", "-", "--kubeconfig", cluster.server.kubeconfig
    assert "ResourceClaimTemplate" in invoke("align", *options, stdin=one).stdout


def test_a_pod_that_waits_for_hardware_that_no_node_has_needs_attention(cluster):
    cluster.ask("stick", limits={STICK: 1}, runs=False)
    cluster.ask("five", limits={GPU: 5}, runs=False)
    cluster.ask("nic", request("r", "nic.example.com"), runs=False)
    cluster.ask("foreign", limits={"other.io/fpga": 1}, runs=False)
    cluster.ask("memory", limits={GPU: 1, "memory": "1Ti"}, runs=False)
    assert items(cluster.overview(later=0)) == {}
    found = items(cluster.overview())
    assert found.keys() == {("pod-waiting", name) for name in ("stick", "five", "nic")}
    assert found["pod-waiting", "stick"].endswith(f"it has no {STICK}")
    assert found["pod-waiting", "nic"].endswith(f"it offers no {NIC}")
    finding = next(check_cluster_attention(cluster.overview(), "bayplan-system"))
    assert (finding.check, finding.level) == ("pods", "warning")
    assert finding.fix.endswith(f"bayplan explain five -n {cluster.name}")


def test_a_pod_that_the_scheduler_refuses_beside_free_hardware_needs_attention(cluster):
    twice = [{"name": name, "resourceClaimName": "twice"} for name in "ab"]
    cluster.ask("twice", request("r", "gpu.example.com", 3), resourceClaims=twice, runs=False)
    [message] = items(cluster.overview()).values()
    assert message.startswith(f"{cluster.name} has the hardware for it, but the scheduler last")
    assert "cannot allocate all claims" in message


def test_a_rule_on_one_replica_is_not_said_to_close_the_device(cluster):
    publish_replicas(cluster)
    spec = {"deviceSelector": {"pool": f"{cluster.name}-nic", "device": device_name(NIC, "n")}}
    spec["taint"] = {"key": "repair", "effect": "NoSchedule"}
    cluster.create(DRA | {"kind": "DeviceTaintRule", "metadata": {"name": "one"}, "spec": spec})
    assert "`bayplan cordon`" in items(cluster.overview())["device-tainted", ""]


def test_a_bound_pod_whose_claim_is_not_prepared_needs_attention(cluster):
    cluster.ask("stuck", limits={GPU: 1})
    assert "is not prepared" in items(cluster.overview())["pod-waiting", "stuck"]


def test_a_pod_that_kubelet_refused_for_its_device_needs_attention(cluster):
    for name, resource in (("zigbee", STICK), ("foreign", "other.io/fpga")):
        one = pod(name, "10m", {resource: 1}, nodeName=cluster.name)
        one["spec"]["containers"][0]["image"] = "i"
        cluster.create(one | {"metadata": {"name": name, "namespace": cluster.name}})
        message = f"no healthy devices present; cannot allocate unhealthy devices {resource}"
        cluster.set_status(name, phase="Failed", reason="UnexpectedAdmissionError", message=message)
    [(key, message)] = items(cluster.overview()).items()
    assert (key, "nothing replaces it" in message) == (("pod-failed", "zigbee"), True)


def test_gpus_beside_no_free_cpu_are_stranded(cluster, shown):
    assert gpu_figures(cluster.overview(), "free", "stranded") == [4, 0]
    cluster.ask("solver", request("cpus", CPUS, cpu="16"))
    overview = cluster.overview()
    assert gpu_figures(overview, "free", "stranded") == [4, 2]
    assert f"{GPU} 0/4 held (2 stranded)" in shown(cluster_view(overview, wide=False))
    assert shown(node_view(overview, wide=False)).count("(stranded)") == 2


def test_a_device_taint_rule_is_shown_and_its_device_is_not_free(cluster, shown):
    spec = {"deviceSelector": {"pool": cluster.name, "device": "gpu1"}}
    spec["taint"] = {"key": "repair", "effect": "NoSchedule"}
    cluster.create(DRA | {"kind": "DeviceTaintRule", "metadata": {"name": "fan"}, "spec": spec})
    overview = cluster.overview()
    assert gpu_figures(overview, "free", "tainted") == [3, 1]
    assert items(overview) == {
        (
            "device-tainted",
            "",
        ): f"gpu1 of {GPU}: tainted with repair:NoSchedule (DeviceTaintRule fan)"
    }
    assert "gpu1(tainted)" in shown(node_view(overview, wide=False))


def test_an_upgrade_and_an_edit_that_are_under_way_are_shown(cluster, shown):
    metadata = {"name": "mine", "namespace": "bayplan-system"}
    service = pod(
        "", "10m", nodeName=cluster.name, volumes=[{"name": "v", "configMap": {"name": "mine"}}]
    )
    service["metadata"] = metadata | {"labels": {"app.kubernetes.io/name": "bayplan-dra-driver"}}
    service["spec"]["containers"][0] |= {"image": "i", "args": ["--config=/etc/b/i.yaml"]}
    service["spec"]["containers"][0]["volumeMounts"] = [{"name": "v", "mountPath": "/etc/b"}]
    head = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}
    cluster.server.kubectl("create", "namespace", "bayplan-system")
    cluster.create(head | {"data": {"i.yaml": "né"}}, service)
    for read, late in (("old", ["dra-driver"]), ("né", [])):
        overview = cluster.overview(version="0.2.0", inventory_digest=file_digest(read.encode()))
        [node] = status_data(overview)["nodes"]
        assert node["awaiting_inventory"] == late
        text = shown(cluster_view(overview, wide=False))
        assert (f"on its way to {cluster.name}\n" in text) == bool(late)
    assert node["versions"] == {"device-plugin": "0.1.0", "dra-driver": "0.2.0"}
    assert f"Version 0.1.0: device-plugin on {cluster.name}\n" in text
