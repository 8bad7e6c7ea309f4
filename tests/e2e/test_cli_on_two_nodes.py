"""An operator's questions on two nodes that pretend to have two sockets. Advice is followed.

The tests run in order, and each leaves its trouble for the next. `-s` shows what was printed.
"""

import json
import os
import re
import shlex
import stat
import subprocess

import pytest

from testkit.aligned import VF, claiming, inventory, template, unpack_machine, until_offered
from testkit.processes import short_folder
from testkit.sandbox import pod, running_sandbox
from testkit.waiting import wait_for

ZIGBEE = "example.com/zigbee"
STICK = "usb-ITead_Sonoff_Zigbee_3.0_USB_Dongle_Plus_0c4f1d8e5a29ec11a5c76f7840c9ce8d-if00-port0"
RESOURCES = [
    {"name": ZIGBEE, "expose": "dra", "paths": ["/dev/serial/by-id/*Zigbee*"]},
    {"name": "example.com/camera", "paths": ["/dev/video*"]},
    {"name": "example.com/zero", "paths": ["/dev/zero"]},
]


def inventory_with(mode, **zigbee):
    document = json.loads(inventory({"mode": mode, "topologyPolicy": "single-numa-node"}))
    document["resources"] += [RESOURCES[0] | zigbee, *RESOURCES[1:]]
    return json.dumps(document)


@pytest.fixture(scope="module")
def cluster(shared_data):
    with (
        short_folder() as folder,
        running_sandbox(
            inventory=inventory_with("claims"),
            service_arguments={"informer": ["--kubelet-sync-interval=500ms"]},
            nodes=2,
            logs="cli-on-two-nodes",
            machine=unpack_machine(shared_data, folder),
        ) as first,
    ):
        yield first


def shown(cluster, *arguments, words=(), within=30):
    """What the command prints, once that has all the words. Spaces are squeezed."""

    def attempt():
        command = cluster.entering(["bayplan", *arguments])
        done = subprocess.run(command, capture_output=True, text=True)
        text = re.sub(" +", " ", done.stdout)
        assert done.stdout, done.stderr
        assert all(word in text for word in words), done.stdout + done.stderr
        print(f"\n$ bayplan {shlex.join(arguments)}\n{done.stdout}{done.stderr}", end="")
        return text

    return wait_for(attempt, within=within)


def commands_in(text):
    return [shlex.split(command) for command in re.findall("`(.*?)`", text)]


def advice_for(cluster, target):
    return json.loads(cluster.run(["bayplan", "explain", target, "-o", "json"]))["would_fit"][0]


def deployment(name, limits):
    labels = {"app": name}
    pods = {"metadata": {"labels": labels}, "spec": pod(name, limits=limits)["spec"]}
    spec = {"selector": {"matchLabels": labels}, "template": pods}
    head = {"apiVersion": "apps/v1", "kind": "Deployment"}
    return [head | {"metadata": {"name": name}, "spec": spec}]


def pods_of(cluster, app):
    return cluster.cluster.read(f"/api/v1/pods?labelSelector=app%3D{app}")["items"]


def running(cluster, app):
    def only():
        found = pods_of(cluster, app)
        return [each["status"]["phase"] for each in found] == ["Running"] and found[0]

    return wait_for(only, within=60)


def plug(node, tty, minor):
    link = node.path("/dev/serial/by-id") / STICK
    link.parent.mkdir(parents=True, exist_ok=True)
    os.mknod(node.path(f"/dev/{tty}"), stat.S_IFCHR | 0o600, os.makedev(1, minor))
    link.symlink_to(f"../../{tty}")


def wait_for_gauge(node, service, kind):
    wait_for(lambda: f'bayplan_attention{{kind="{kind}"}} 1.0' in node.metrics(service))


def test_a_sound_cluster_needs_no_attention(cluster):
    until_offered(cluster, {"sandbox": [10, 12], "sandbox-2": [10, 12]}, devices=8)
    words = ["Nothing needs attention.", "example.com/vf 16 0 16", "camera matches nothing: "]
    shown(cluster, "status", words=[*words, "zigbee matches nothing: "])


def test_a_pending_claim_gets_the_figures_of_each_node_and_numa_node(cluster):
    cluster.apply(template("twelve", cpus=12))
    cluster.apply(template("eleven", cpus=11))
    cluster.kubectl("cordon", "sandbox-2")
    try:
        cluster.run_pod(claiming("first", "twelve", 12))
        cluster.create_pod(claiming("second", "eleven", 11))
        figures = ["sandbox 0 10 of 10 free 4 of 4 free", "sandbox 1 0 of 12 free 3 of 4 free"]
        shown(cluster, "explain", "second", words=[*figures, "sandbox-2 no: it is cordoned"])
        shown(cluster, "explain", "first", words=["exclusive CPUs 1,3,5", "through claim first-"])
        shown(cluster, "status", "sandbox", words=["mode claims", "A default/first"])
        cluster.kubectl("uncordon", "sandbox-2")
        assert cluster.wait_running("second")["spec"]["nodeName"] == "sandbox-2"
    finally:
        cluster.kubectl("uncordon", "sandbox-2")
        cluster.delete_pods("first", "second")


def test_a_pod_that_align_spreads_runs_and_strands_what_is_left(cluster):
    limits = {"cpu": 20, "memory": "64Mi", VF: 6}
    wide = pod("wide", limits=limits, nodeSelector={"kubernetes.io/hostname": "sandbox"})
    command = cluster.entering(["bayplan", "align", "-f", "-"])
    done = subprocess.run(command, input=json.dumps([wide]), capture_output=True, text=True)
    assert "spread over up to 2 NUMA nodes" in done.stderr
    cluster.apply(json.loads(done.stdout))
    try:
        cluster.wait_running("wide")
        shown(cluster, "status", words=["20/22 held", f"{VF} 6/8 held (1 stranded)", "Version "])
        assert not cluster.cluster.read(
            "/api/v1/events?fieldSelector=reason=FailedResourceClaimCreation"
        )["items"]
    finally:
        cluster.delete_pods("wide")


def test_a_refused_pod_runs_on_the_node_that_explain_names(cluster):
    cluster.inventory.write_text(inventory_with("all"))
    shown(cluster, "status", "sandbox", words=["mode all"])
    for name in ("left", "right"):
        cluster.run_pod(pod(name, limits={"cpu": 8, "memory": "32Mi"}, nodeName="sandbox"))
    cluster.kubectl("cordon", "sandbox-2")
    cluster.apply(deployment("solver", {"cpu": 5, "memory": "32Mi"}))
    wait_for_gauge(cluster, "orm", "pod-refused")
    cluster.kubectl("uncordon", "sandbox-2")
    shown(cluster, "explain", "deploy/solver", words=["on sandbox: Refused", "sandbox-2 yes"])
    shown(cluster, "status", words=["pod-refused sandbox default/solver-"])

    delete, cordon = commands_in(advice_for(cluster, "deploy/solver"))
    cluster.run(cordon)
    cluster.run(delete)
    assert running(cluster, "solver")["spec"]["nodeName"] == "sandbox-2"
    cluster.kubectl("uncordon", "sandbox")


def test_a_rollout_that_waits_for_its_own_stick(cluster):
    plug(cluster.on("sandbox-2"), "ttyUSB0", minor=7)
    cluster.apply(deployment("zigbee", {ZIGBEE: 1, "example.com/zero": 1}))
    running(cluster, "zigbee")
    cluster.kubectl("rollout", "restart", "deploy/zigbee")
    shown(cluster, "explain", "deploy/zigbee", words=["is deadlocked", "{type: Recreate}"])
    recreate = {"spec": {"strategy": {"type": "Recreate", "rollingUpdate": None}}}
    cluster.kubectl("patch", "deploy/zigbee", "-p", json.dumps(recreate))
    cluster.kubectl("rollout", "status", "deploy/zigbee", "--timeout=60s")


@pytest.mark.parametrize(
    ("service", "app"),
    [
        ("device-plugin", "zigbee"),
        ("dra-driver", "zigbee"),
        ("podresources", "zigbee"),
        ("orm", "solver"),
    ],
)
def test_every_service_logs_a_pod_under_the_same_keys(cluster, service, app):
    metadata = running(cluster, app)["metadata"]
    node, trace_id = cluster.on("sandbox-2"), metadata["uid"].replace("-", "")
    lines = wait_for(lambda: [each for each in node.logs(service).splitlines() if trace_id in each])
    for line in map(json.loads, lines):
        assert (line["pod"], line["pod_uid"]) == (f"default/{metadata['name']}", metadata["uid"])


def test_each_trouble_of_a_device_reaches_status_doctor_and_a_gauge(cluster):
    node = cluster.on("sandbox-2")
    cluster.inventory.write_text(inventory_with("all", expect=1))
    wait_for_gauge(cluster, "dra-driver", "devices-missing")
    (node.path("/dev/serial/by-id") / STICK).unlink()
    node.path("/dev/ttyUSB0").unlink()
    wait_for_gauge(node, "dra-driver", "device-lost")
    shown(cluster, "status", words=["device-lost sandbox-2 default/zigbee-"])
    plug(node, "ttyUSB1", minor=8)
    wait_for_gauge(node, "dra-driver", "dead-device-node")
    cluster.run(["bayplan", "cordon", node.name, ZIGBEE, STICK, "--reason=it drops packets"])
    wait_for_gauge(node, "dra-driver", "device-cordoned")
    cluster.inventory.write_text(inventory_with("all", expect=1, replica=2))
    wait_for_gauge(node, "device-plugin", "inventory-refused")

    kinds = ["inventory-refused", "device-cordoned", "devices-missing", "dead-device-node"]
    text = shown(cluster, "status", words=["inventory-refused sandbox, sandbox-2", *kinds])
    assert [text.count(kind) for kind in kinds] == [1] * 4
    assert "Sonoff_Zigbee" in text.partition("NAMESPACE")[2]
    shown(cluster, "explain", "deploy/zigbee", words=["dead-device-node", "Sonoff_Zigbee"])
    shown(cluster, "doctor", words=["Fix: when it is mended: bayplan uncordon sandbox-2"])
    done = subprocess.run(cluster.entering(["bayplan", "doctor", "-ojson"]), capture_output=True)
    assert set(kinds) <= {each["kind"] for each in json.loads(done.stdout)["findings"]}
    assert done.returncode == 1
    cluster.inventory.write_text(inventory_with("all"))


def test_a_pod_that_waits_for_a_cordoned_stick_starts_with_the_command_that_is_printed(cluster):
    cluster.kubectl("delete", "pod", "-l", "app=zigbee")
    shown(cluster, "explain", "deploy/zigbee", words=["1 cordoned", "bayplan uncordon"])
    shown(cluster, "status", words=["pod-waiting - default/zigbee-"], within=60)
    cluster.run(*commands_in(advice_for(cluster, "deploy/zigbee")))
    running(cluster, "zigbee")


def test_a_node_whose_kubelet_has_died_is_one_item_and_sets_the_gauge(cluster):
    node = cluster.on("sandbox-2")
    node.stop("kubelet")
    # As the node controller would, a minute from now.
    silence = {"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}
    cluster.kubectl("patch", "node/sandbox-2", "--subresource=status", "-p", json.dumps(silence))
    wait_for_gauge(node, "device-plugin", "node-not-ready")
    shown(cluster, "status", words=["node-not-ready sandbox-2"])
    attention = json.loads(cluster.run(["bayplan", "status", "-o", "json"]))["attention"]
    assert [each["kind"] for each in attention if each["node"] == node.name] == ["node-not-ready"]
