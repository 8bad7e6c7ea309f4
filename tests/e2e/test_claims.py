"""The stock scheduler aligns CPUs with devices, on two nodes that pretend to have two sockets.

The capture's even CPUs are on NUMA node 0, and its odd ones on node 1.
"""

import asyncio
import json
import sys
from pathlib import Path

import pytest

from bayplan.common.cpulist import format_cpulist
from bayplan.informer.objects import TOPOLOGIES
from bayplan.podresources import get_v1_client
from bayplan.sandbox.options import OTLP_PORT
from bayplan.wire.podresources_v1_pb2 import ListPodResourcesRequest
from testkit import collector
from testkit.aligned import (
    VF,
    claiming,
    given_cpuset,
    inventory,
    numa_nodes_of,
    orm_report,
    template,
    unpack_machine,
    until_offered,
)
from testkit.informer import install_crds
from testkit.processes import short_folder
from testkit.sandbox import running_sandbox
from testkit.waiting import stays, wait_for

EXAMPLES = Path(__file__).parents[2] / "examples/aligned"
BOTH = {"sandbox": [10, 12], "sandbox-2": [10, 12]}
QUICK = ["--node-topology-sync-interval=500ms", "--crd-poll-interval=1s"]


@pytest.fixture(scope="module")
def sandbox(shared_data):
    with (
        short_folder() as folder,
        running_sandbox(
            inventory=inventory({"mode": "claims"}),
            services=["orm", "dra-driver", "podresources", "informer"],
            service_arguments={"informer": QUICK},
            nodes=2,
            logs="claims",
            machine=unpack_machine(shared_data, folder),
        ) as cluster,
    ):
        install_crds(cluster.cluster)
        yield cluster


@pytest.fixture
def cluster(sandbox):
    yield sandbox
    sandbox.kubectl("uncordon", "sandbox-2")
    sandbox.kubectl("delete", "deployments", "--all")
    sandbox.delete_pods(*pods(sandbox))
    wait_for(lambda: not any(orm_report(node).placements.pods for node in sandbox.nodes))


def pods(cluster):
    found = cluster.cluster.read("/api/v1/namespaces/default/pods")["items"]
    return {each["metadata"]["name"]: each for each in found}


def aligned(cluster, name, container="main", *, count=4, devices=("VF",)):
    """Its node, NUMA node and CPUs, by what the runtime and the container itself were given."""
    found = cluster.wait_running(name)
    node = cluster.on(found["spec"]["nodeName"])
    cpus, mems = given_cpuset(node, found, container)
    script = "echo " + ",".join(f"$PCIDEVICE_EXAMPLE_COM_{each}" for each in devices)
    near = numa_nodes_of(node, cluster.pod_exec(name, script, container=container))
    assert (len(cpus), len(mems)) == (count, 1)
    assert {cpu % 2 for cpu in cpus} == mems == near
    return found["spec"]["nodeName"], min(mems), cpus


def unschedulable(cluster, name):
    conditions = cluster.read_pod(name)["status"].get("conditions", ())
    return any(each.get("reason") == "Unschedulable" for each in conditions)


def troubles(cluster):
    """On a pretend machine nothing is pinned, which is all that the ORM should complain of."""
    items = (item for node in cluster.nodes for item in orm_report(node).attention)
    return [item.message for item in items if "cgroups are not under" not in item.message]


def test_five_pods_run_aligned_and_the_sixth_waits_unbound_for_room_here_or_elsewhere(cluster):
    until_offered(cluster, BOTH, devices=8)
    cluster.kubectl("cordon", "sandbox-2")
    cluster.apply(template("four", cpus=4))
    names = [f"pod-{number}" for number in range(6)]
    for name in names:
        cluster.create_pod(claiming(name, "four", 4))
    wait_for(lambda: sum("nodeName" in each["spec"] for each in pods(cluster).values()) == 5)
    [sixth] = (name for name, each in pods(cluster).items() if "nodeName" not in each["spec"])
    placed = {name: aligned(cluster, name) for name in names if name != sixth}
    assert sorted(numa_node for _, numa_node, _ in placed.values()) == [0, 0, 1, 1, 1]
    assert len(set().union(*(cpus for *_, cpus in placed.values()))) == 20
    stays(lambda: unschedulable(cluster, sixth))

    leaver, (_, numa_node, _) = placed.popitem()
    cluster.delete_pods(leaver)
    *where, cpus = aligned(cluster, sixth)
    assert where == ["sandbox", numa_node]
    assert all(cpus.isdisjoint(theirs) for *_, theirs in placed.values())

    cluster.create_pod(claiming("next", "four", 4))
    wait_for(lambda: unschedulable(cluster, "next"))
    cluster.kubectl("uncordon", "sandbox-2")
    assert aligned(cluster, "next")[0] == "sandbox-2"
    assert not troubles(cluster)
    assert "PlacementRefused" not in cluster.kubectl("get", "events")


def test_every_view_shows_a_claims_pod_and_why_another_waits(cluster):
    def bayplan(*arguments):
        return json.loads(cluster.run(["bayplan", *arguments, "-o", "json"]))

    async def pod_resources():
        async with get_v1_client(cluster.path("/run/bayplan/pod-resources/kubelet.sock")) as stub:
            listed = await stub.List(ListPodResourcesRequest())
        return {each.name: set(each.containers[0].cpu_ids) for each in listed.pod_resources}

    def free_in_topology():
        zones = (cluster.cluster.read(TOPOLOGIES.path("sandbox")) or {}).get("zones", ())
        return [int(r["available"]) for z in zones for r in z["resources"] if r["name"] == "cpu"]

    def placing_spans():
        spans = (json.loads(line) for line in cluster.logs("jaeger").splitlines() if line[0] == "{")
        return [each for each in spans if each["name"] == "orm.place"]

    # The sandbox has a service export its spans if a daemon of this name runs.
    cluster.spawn("jaeger", [sys.executable, collector.__file__, str(OTLP_PORT)])
    cluster.start_service("orm")
    wait_for(lambda: not orm_report(cluster).placements.claims_obstacle)
    until_offered(cluster, BOTH, devices=8)
    cluster.kubectl("cordon", "sandbox-2")
    cluster.apply(template("eleven", cpus=11))
    cluster.run_pod(claiming("shown", "eleven", 11))
    cluster.create_pod(claiming("waiting", "eleven", 11))
    *_, cpus = aligned(cluster, "shown", count=11)

    wait_for(lambda: asyncio.run(pod_resources()) == {"shown": cpus})
    wait_for(lambda: free_in_topology() == [10, 1])
    [span] = wait_for(placing_spans)
    assert span["bayplan.cpus"] == [f"main={format_cpulist(cpus)}"]
    assert span["bayplan.claims"][0].endswith("/cpus on numa-1")

    wait_for(lambda: unschedulable(cluster, "waiting"))
    status, story = bayplan("status"), bayplan("explain", "shown")
    [in_status] = (c for n in status["nodes"] for p in n["pods"] for c in p["containers"])
    for each in (in_status, story["containers"][0]):
        assert (set(each["cpus"]), each["memory_nodes"], len(each["devices"])) == (cpus, [1], 1)
    assert story["containers"][0]["cpu_claims"]
    assert story["trace_id"] == span["trace_id"]
    figures = bayplan("explain", "waiting")["numa_figures"]
    assert [(f["node"], f["numa_node"], f["free"]["cpu"], f["free"][VF]) for f in figures] == [
        ("sandbox", 0, 10, 4),
        ("sandbox", 1, 1, 3),
        ("sandbox-2", 0, 10, 4),
        ("sandbox-2", 1, 12, 4),
    ]


def test_the_gpu_with_nic_example(cluster):
    for node in cluster.nodes:
        script = "mkdir -p /dev/dri; for n in 128 129; do mknod /dev/dri/renderD$n c 1 3; done"
        node.run(["sh", "-ec", script])
    cluster.inventory.write_text((EXAMPLES / "gpu-with-nic/inventory.yaml").read_text())
    until_offered(cluster, BOTH, devices=10)
    cluster.apply((EXAMPLES / "gpu-with-nic/pod.yaml").read_text())
    workers = [aligned(cluster, "training", f"worker-{n}", devices=("VF", "GPU")) for n in (0, 1)]
    assert {numa_node for _, numa_node, _ in workers} == {0, 1}
    [record] = orm_report(cluster.on(workers[0][0])).placements.pods
    assert (record.containers[0].name, set(record.containers[0].cpus)) == (
        "download",
        workers[0][2],
    )
    assert not troubles(cluster)


def test_the_telco_example(cluster):
    cluster.kubectl("label", "node", "sandbox-2", "example.com/pool=dataplane")
    cluster.inventory.write_text((EXAMPLES / "telco/inventory.yaml").read_text())
    until_offered(cluster, {"sandbox-2": [10, 10]}, devices=8)
    cluster.apply((EXAMPLES / "telco/pods.yaml").read_text())
    wait_for(lambda: len(pods(cluster)) == 2)
    placed = [aligned(cluster, name) for name in pods(cluster)]
    # CPUs and VFs would let both be on one NUMA node, but its huge pages do not.
    assert sorted(where[:2] for where in placed) == [("sandbox-2", 0), ("sandbox-2", 1)]
    assert all({cpu + 12 for cpu in cpus if cpu < 12} < cpus for *_, cpus in placed)
    node = cluster.on("sandbox-2")
    assert not any(given_cpuset(node, each, "metrics") for each in pods(cluster).values())
    assert [o.claimed["hugepages-2Mi"] for o in orm_report(node).placements.numa_offers] == [
        1 << 30
    ] * 2
    assert not troubles(cluster)


@pytest.mark.slow
def test_a_pod_has_the_same_cpus_after_a_reboot(cluster):
    cluster.inventory.write_text(inventory({"mode": "claims"}))
    until_offered(cluster, BOTH, devices=8)
    cluster.apply(template("four", cpus=4))
    on_second = {"nodeSelector": {"kubernetes.io/hostname": "sandbox-2"}}
    for name in ("gap", "stayer"):
        cluster.run_pod(claiming(name, "four", 4, **on_second))
    before = aligned(cluster, "stayer")
    cluster.delete_pods("gap")
    cluster.on("sandbox-2").reboot()
    wait_for(
        lambda: pods(cluster)["stayer"]["status"]["containerStatuses"][0]["restartCount"],
        within=150,
    )
    assert aligned(cluster, "stayer") == before
