"""The DRA driver under a real kubelet, scheduler and runtime."""

import json
import os
import re
import signal
import stat
import sys
import time
from pathlib import Path

import pytest
import yaml

from testkit.dra import ADMIN_LABEL, DRIVER
from testkit.sandbox import pod, running_sandbox
from testkit.waiting import wait_for

EXAMPLES = Path(__file__).parents[2] / "examples/dra"
SERIAL = {"name": "example.com/serial", "paths": ["/dev/ttyDRA*"], "env": {"PORT": "{path}"}}
FIXED = {
    "name": "example.com/fixed",
    "paths": [{"path": "/dev/fixedDRA*", "containerPath": "/dev/port"}],
    "env": {"PORT": "{path}"},
}
SHARED = {
    "name": "example.com/shared",
    "count": 1,
    "replicas": 2,
    "probe": {"command": ["test", "!", "-e", "/run/broken"], "interval": "200ms", "timeout": "20s"},
}
RECORDS = f"/var/lib/bayplan/dra-driver/{DRIVER}/claims"


@pytest.fixture(scope="module")
def node():
    inventory = yaml.safe_load((EXAMPLES / "inventory.yaml").read_text())
    inventory["resources"] += [each | {"expose": "dra"} for each in (SERIAL, FIXED, SHARED)]
    with running_sandbox(
        inventory=json.dumps(inventory),
        services=["dra-driver"],
        service_arguments={"dra-driver": ["--instance-id=first", "--reclaim-after=2s"]},
        packages=[EXAMPLES / "simulated"],
        logs="dra",
    ) as node:
        for number, minor in enumerate((3, 5, 7, 8)):
            os.mknod(node.path(f"/dev/ttyDRA{number}"), stat.S_IFCHR | 0o666, os.makedev(1, minor))
        for minor in range(3):
            os.mknod(node.path(f"/dev/fixedDRA{minor}"), stat.S_IFCHR, os.makedev(240, minor))
        wait_for(lambda: len(published(node, "serial")) == 4)
        yield node


def slices(node):
    return node.cluster.read("/apis/resource.k8s.io/v1/resourceslices")["items"]


def published(node, kind):
    devices = (device for each in slices(node) for device in each["spec"].get("devices", ()))
    return [device for device in devices if device["name"].startswith(kind)]


def wanting(kind, device_id=""):
    expression = f'device.attributes["{DRIVER}"].id == "{device_id}"'
    selectors = [{"cel": {"expression": expression}}] if device_id else []
    return {"deviceClassName": f"{kind}.example.com", "selectors": selectors}


def claim(node, name, **request):
    body = {
        "metadata": {"name": name},
        "spec": {"devices": {"requests": [{"name": "r", **request}]}},
    }
    path = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims"
    reply = node.cluster.call("POST", path, body)
    assert reply.is_success, reply.text
    return reply.json()["metadata"]["uid"]


def env_of(node, name, container=None):
    lines = node.pod_exec(name, "env", container=container).splitlines()
    return dict(line.split("=", 1) for line in lines)


def events(node, reason):
    found = node.cluster.read(f"/api/v1/events?fieldSelector=reason%3D{reason}")["items"]
    return {(each["involvedObject"]["name"], each["message"]) for each in found}


def spec_of(node, uid):
    return node.path("/run/cdi") / f"{DRIVER}-claim_{uid}.json"


def test_the_examples(node):
    names = ("shared-gpu", "gpu-beside-nic", "fpga")
    node.apply("\n---\n".join((EXAMPLES / f"{name}.yaml").read_text() for name in names))
    for name in names:
        node.wait_running(name)
    assert [d["attributes"]["simulated"] for d in published(node, "gpu")] == [{"bool": True}] * 4

    trainer, monitor = (env_of(node, "shared-gpu", each) for each in ("trainer", "monitor"))
    paired = env_of(node, "gpu-beside-nic")
    assert trainer["DEVICE_UUID"] == monitor["DEVICE_UUID"] != paired["DEVICE_UUID"]
    assert trainer["DEVICE_PRODUCT_NAME"] == paired["DEVICE_PRODUCT_NAME"] == "Simulated 80G"
    assert any(name.startswith("BAYPLAN_DEVICE_NIC") for name in paired)

    board = node.path("/run/simulated-fpga/0")
    assert env_of(node, "fpga")["FPGA_BITSTREAM"] == "resnet"
    assert board.read_text() == "/opt/bitstreams/resnet-50.bit"
    node.delete_pods(*names)
    assert board.read_text() == ""
    assert not list(node.path("/run/cdi").iterdir())
    node.kubectl("delete", "--wait=false", "resourceclaims", *names)


def test_lists_shared_claims_and_several_claims_in_a_container(node):
    choices = [{"name": "no", **wanting("serial", "absent")}, {"name": "yes", **wanting("serial")}]
    claim(node, "listed", firstAvailable=choices)
    claim(node, "plain", exactly=wanting("serial"))
    node.run_pod(pod("both", claims=["listed", "plain"]))
    node.run_pod(pod("sharer", claims=["listed"]))

    ports = env_of(node, "both")["PORT"].split(",")
    assert sorted(ports) == node.pod_exec("both", "ls /dev/ttyDRA*").split()
    assert len(ports) == 2
    node.delete_pods("both")
    assert node.pod_exec("sharer", "ls /dev/ttyDRA*") in ports
    assert len(list(node.path("/run/cdi").iterdir())) == 1
    node.delete_pods("sharer")


def test_each_container_gets_all_that_it_asks_for_in_its_limits_and_no_more(node):
    manifest = pod("limited", limits={"deviceclass.resource.kubernetes.io/fixed.example.com": 2})
    [main] = containers = manifest["spec"]["containers"]
    containers.append(main | {"name": "other", "resources": {"limits": {FIXED["name"]: 1}}})
    node.run_pod(manifest)

    def minors(container):
        found = node.pod_exec("limited", "stat -c %T /dev/port*", container=container).split()
        paths = env_of(node, "limited", container)["PORT"].split(",")
        assert paths == [f"/dev/fixedDRA{minor}" for minor in found]
        return found

    two, one = minors("main"), minors("other")
    assert (len(two), sorted(two + one)) == (2, ["0", "1", "2"])
    node.delete_pods("limited")


@pytest.mark.parametrize("amount", [{"count": 2}, {"capacity": {"requests": {"replicas": "2"}}}])
def test_both_replicas_of_a_device_can_be_had_by_count_or_by_amount(node, amount):
    name = f"pair-{min(amount)}"
    claim(node, name, exactly=wanting("shared") | amount)
    node.run_pod(pod(name, claims=[name]))
    node.create_pod(pod(f"{name}-rival", limits={SHARED["name"]: 1}))
    wait_for(lambda: f"{name}-rival" in dict(events(node, "FailedScheduling")))
    node.delete_pods(name)
    node.wait_running(f"{name}-rival")
    node.delete_pods(f"{name}-rival")


def test_admin_access_reaches_a_device_that_is_in_use(node):
    node.kubectl("label", "namespace", "default", *(f"{k}={v}" for k, v in ADMIN_LABEL.items()))
    port = wanting("serial", "ttyDRA2")
    for name, request in (("owner", port), ("watcher", port | {"adminAccess": True})):
        claim(node, name, exactly=request)
        node.run_pod(pod(name, claims=[name]))
        assert node.pod_exec(name, "ls /dev/ttyDRA*") == "/dev/ttyDRA2"
    node.delete_pods("owner", "watcher")


def test_replicas_are_capacity_and_a_fault_is_a_taint(node):
    sizes = [each["capacity"]["replicas"]["value"] for each in published(node, "shared")]
    assert sizes == ["1", "1", "2"]
    names = ["share-0", "share-1", "share-2"]
    for name in names:
        claim(node, name, exactly=wanting("shared"))
        node.create_pod(pod(name, claims=[name]))
    for name in names[:2]:
        node.wait_running(name)
    wait_for(lambda: "share-2" in dict(events(node, "FailedScheduling")))
    node.delete_pods("share-2")

    node.path("/run/broken").touch()
    [taint] = wait_for(lambda: published(node, "shared")[0].get("taints"))
    assert (taint["key"], taint["effect"]) == (f"{DRIVER}/unhealthy", "NoSchedule")
    wait_for(lambda: dict(events(node, "DeviceFailed")).keys() == set(names[:2]))
    stream = node.path("/var/lib/kubelet/dra_health_state")
    wait_for(lambda: "Unhealthy" in stream.read_text())

    node.path("/run/broken").unlink()
    wait_for(lambda: "taints" not in published(node, "shared")[0])
    node.delete_pods(*names[:2])


def test_a_kill_in_the_middle_of_prepare_only_delays_the_pod(node):
    board = node.path("/run/simulated-fpga/0")
    board.parent.mkdir(exist_ok=True)
    board.unlink(missing_ok=True)
    os.mkfifo(board)  # The hook blocks as it loads the bitstream.
    node.apply((EXAMPLES / "fpga.yaml").read_text())
    wait_for(lambda: list(node.path(RECORDS).glob("*.json")))
    node.signal("dra-driver", signal.SIGKILL)
    node.stop("dra-driver")
    board.unlink()
    node.start("dra-driver")
    node.wait_ready("dra-driver")

    def running():
        # Left alone, kubelet tries again only after a minute.
        node.kubectl("annotate", "--overwrite", "pod/fpga", f"nudged={time.time_ns()}")
        return node.read_pod("fpga")["status"]["phase"] == "Running"

    wait_for(running, within=90)
    assert board.read_text() == "/opt/bitstreams/resnet-50.bit"
    node.delete_pods("fpga")
    assert board.read_text() == ""


def test_state_repairs_itself_after_damage_a_wipe_and_a_vanished_claim(node):
    uid = claim(node, "kept", exactly=wanting("serial", "ttyDRA1"))
    script = "head -c 1 /dev/ttyDRA1 && until rm /tmp/stop; do sleep 0.1; done"
    node.run_pod(pod("kept", claims=["kept"], command=f"mkdir -p /tmp; {script} 2> /dev/null"))
    right = spec_of(node, uid).read_bytes()

    node.stop("dra-driver")
    spec_of(node, uid).unlink()
    [checkpoint] = node.path(RECORDS).glob("*.json")
    checkpoint.write_text("garbage")
    node.start("dra-driver")
    wait_for(lambda: spec_of(node, uid).exists())
    assert spec_of(node, uid).read_bytes() == right

    node.pod_exec("kept", "touch /tmp/stop")
    wait_for(lambda: node.read_pod("kept")["status"]["containerStatuses"][0]["restartCount"])
    node.wait_running("kept")

    before = {each["metadata"]["uid"] for each in slices(node)}
    node.stop("kubelet")
    node.kubectl("delete", "--force", "pod/kept", "resourceclaim/kept")
    node.path("/var/lib/kubelet/dra_manager_state").unlink()  # So it will never unprepare.
    node.start("kubelet")
    wait_for(lambda: {each["metadata"]["uid"] for each in slices(node)} - before)
    wait_for(lambda: 'repairs_total{kind="reclaimed"} 1' in node.metrics("dra-driver"))
    assert not spec_of(node, uid).exists()
    assert not list(node.path(RECORDS).glob("*.json"))


def test_a_rolling_update_fails_no_pod(node):
    def start(name):
        claim(node, name, exactly=wanting("gpu"))
        node.create_pod(pod(name, claims=[name]))

    start("before")
    node.wait_running("before")
    node.start_service("dra-driver", "--instance-id=second", alias="second", wait=False)
    start("starting")
    node.wait_ready("second")
    start("overlap")
    before = slices(node)
    node.stop("dra-driver")
    start("after")

    names = ("before", "starting", "overlap", "after")
    for name in names:
        node.wait_running(name)
    assert len({env_of(node, name)["DEVICE_UUID"] for name in names}) == 4
    assert dict(events(node, "FailedPrepareDynamicResources")).keys().isdisjoint(names)
    assert slices(node) == before
    node.delete_pods(*names)
    assert not list(node.path(RECORDS).glob("*.json"))


def test_the_manuals_pod_and_program(node, tmp_path):
    docs = EXAMPLES.parents[1] / "docs"
    pages = "".join(
        (docs / page).read_text() for page in ("dra-driver.md", "reference/dra-driver.md")
    )
    whole_files = "```(?:yaml|python)\n((?:apiVersion|import).*?)```"
    inventory, *manifests, program = re.findall(whole_files, pages, re.DOTALL)
    node.apply("---\n".join(manifests))
    for name in ("console", "terminal"):
        node.wait_running(name)
        assert env_of(node, name)["PORT"] == node.pod_exec(name, "ls /dev/ttyDRA*")

    (tmp_path / "inventory.yaml").write_text(inventory.replace("ttyUSB", "ttyDRA"))
    for instance in node.ask("status").keys() & {"dra-driver", "second"}:
        node.stop(instance)
    node.spawn("own", ["env", "-C", tmp_path, sys.executable, "-u", "-c", program])
    wait_for(lambda: "[('serial-ttydra0-" in node.logs("own"))
