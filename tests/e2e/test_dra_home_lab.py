"""docs/walkthrough-usb.md and examples/home-lab, on two nodes.

The Deployments only name their devices, and run as an ordinary user.
"""

import json
import os
import re
import shutil
import stat
import sys
from pathlib import Path

import pytest
import yaml

from bayplan.hardware.device import short_id
from bayplan.sandbox import boot, toolchain
from bayplan.sandbox.errors import run
from bayplan.sandbox.options import PATIENCE, Options
from testkit.processes import short_folder
from testkit.sandbox import Node, one_at_a_time, pod, require_sandbox
from testkit.waiting import stays, wait_for

EXAMPLE = Path(__file__).parents[2] / "examples/home-lab"
PAGE = (EXAMPLE.parents[1] / "docs/walkthrough-usb.md").read_text()
ZIGBEE = "example.com/zigbee"
STICK = "usb-ITead_Sonoff_Zigbee_3.0_USB_Dongle_Plus_{}-if00-port0"
UNTIL_TOLD = "until rm /stop; do sleep 0.1; done 2> /dev/null"
MINORS = (3, 5, 7)
"""Of ttyUSB0, 1 and 2, as `pretend-stick` makes them."""


def example(name):
    return yaml.safe_load((EXAMPLE / f"{name}.yaml").read_text())


def inventory(*more):
    document = example("inventory")
    document["resources"] += more
    return json.dumps(document)


def follow(node, heading):
    """Runs the commands in one section of the page, and gives what they print."""
    commands = re.search(f"\n## {heading}\n.*?```sh\n(.*?)```", PAGE, re.DOTALL)[1]
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "BAYPLAN_SANDBOX_DIR": str(node.home)}
    return run(["sh", "-ec", commands], cwd=node.inventory.parent, env=environment)


def make_device(node, path, numbers):
    node.path(path).parent.mkdir(parents=True, exist_ok=True)
    node.path(path).unlink(missing_ok=True)  # The node's /dev begins as a copy of the host's.
    os.mknod(node.path(path), stat.S_IFCHR | 0o600, os.makedev(*numbers))


def plug(node, name, tty):
    make_device(node, f"/dev/ttyUSB{tty}", (1, MINORS[tty]))
    link = node.path("/dev/serial/by-id") / name
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(f"../../ttyUSB{tty}")


def unplug(node, name):
    link = node.path("/dev/serial/by-id") / name
    tty = node.path("/dev") / link.readlink().name
    link.unlink()
    tty.unlink()


@pytest.fixture(scope="module")
def cluster():
    require_sandbox()
    boot.fetch_programs(Options(kubernetes=toolchain.NEWEST_KUBERNETES), print)
    first = Node(toolchain.cache_dir() / "test-sandbox")
    with short_folder() as folder, one_at_a_time():
        first.inventory = shutil.copytree(EXAMPLE, folder / "home-lab") / "inventory.yaml"
        first.down()
        try:
            follow(first, "Start two nodes")
            yield first
            kept = toolchain.cache_dir() / "test-logs/home-lab"
            shutil.copytree(first.home / "logs", kept, dirs_exist_ok=True)
        finally:
            assert "gone" in follow(first, "Finish")


@pytest.fixture
def lab(cluster):
    """Both nodes, with nothing plugged in and nothing running."""
    yield cluster.nodes
    cluster.kubectl("delete", "deployments,pods", "--all")
    wait_for(lambda: not cluster.get("pods")["items"], within=60 * PATIENCE)
    shutil.copy(EXAMPLE / "inventory.yaml", cluster.inventory)
    for node in cluster.nodes:
        for link in node.path("/dev/serial/by-id").glob("*"):
            unplug(node, link.name)


def pods_of(node, app):
    return node.cluster.read(f"/api/v1/pods?labelSelector=app%3D{app}")["items"]


def container_of(found):
    return (found["status"].get("containerStatuses") or [{"state": {}}])[0]


def container_id(found):
    return container_of(found)["containerID"]


def running(node, app, *, but=None):
    def only():
        found = [each for each in pods_of(node, app) if "deletionTimestamp" not in each["metadata"]]
        assert [list(container_of(each)["state"]) for each in found] == [["running"]], found
        return name_of(found[0]) != (but and name_of(but)) and found[0]

    return wait_for(only, within=60 * PATIENCE)


def name_of(found):
    return found["metadata"]["name"]


def minor_in(node, found, path="/dev/zigbee"):
    """Fails unless the container's user can open it for reading and writing."""
    return int(node.pod_exec(name_of(found), f": <> {path} && stat -c %T {path}"), 16)


def reasons(node, found):
    events = node.cluster.read(
        f"/api/v1/events?fieldSelector=involvedObject.name%3D{name_of(found)}"
    )
    return [each["reason"] for each in events["items"]]


def status(node):
    return json.loads(node.run(["bayplan", "status", "-o", "json"]))


def attention(node):
    return {(each["kind"], each.get("id")) for each in status(node)["attention"]}


def shown(node, resource):
    """In `bayplan status`: the total, held and unhealthy, and how often the pods list it."""
    [own] = [each for each in status(node)["nodes"] if each["name"] == node.name]
    [figures] = [each for each in own["resources"] if each["name"] == resource]
    held = [d["resource"] for p in own["pods"] for c in p["containers"] for d in c["devices"]]
    return figures["total"], figures["held"], figures["unhealthy"], held.count(resource)


def has_restarted(node, before):
    now = node.read_pod(name_of(before))
    assert now["metadata"]["uid"] == before["metadata"]["uid"]
    return "running" in container_of(now)["state"] and container_of(now)["restartCount"]


def keeps_waiting(node, app):
    def unscheduled():
        [found] = pods_of(node, app)
        return not found["spec"].get("nodeName") and found

    wait_for(
        lambda: len(pods_of(node, app)) == 1 and "FailedScheduling" in reasons(node, unscheduled())
    )
    stays(unscheduled)


def test_the_walkthrough_quotes_the_example():
    entry, limits = map(yaml.safe_load, re.findall("```yaml\n(.*?)```", PAGE, re.DOTALL))
    assert entry == example("inventory")["resources"][:1]
    assert limits == example("zigbee")["spec"]["template"]["spec"]["containers"][0]["resources"]


@pytest.mark.timeout(420)
def test_a_deployment_survives_a_reboot_follows_its_stick_and_keeps_off_a_cordoned_one(lab):
    first, second = lab
    make_device(second, "/dev/dri/renderD128", (1, 8))
    make_device(second, "/dev/kvm", (1, 9))
    first.apply(example("media"))
    assert re.search(r"^crw\S+ +1 1000 .* /dev/zigbee$", follow(first, "Plug it in"), re.M)
    zigbee, media = running(first, "zigbee"), running(first, "media")
    assert first.pod_exec(name_of(zigbee), "id -u") == "1000"
    assert (zigbee["spec"]["nodeName"], minor_in(first, zigbee)) == (second.name, MINORS[0])
    assert [minor_in(first, media, path) for path in ("/dev/dri/renderD128", "/dev/kvm")] == [8, 9]

    follow(first, "Reboot")
    wait_for(lambda: has_restarted(first, zigbee) and has_restarted(first, media), within=120)
    assert minor_in(first, zigbee) == MINORS[0]
    # Kubelet now lists the stick twice.
    wait_for(lambda: shown(second, ZIGBEE) == (1, 1, 0, 1))

    follow(first, "Replug")
    replugged = running(first, "zigbee", but=zigbee)
    assert minor_in(first, replugged) == MINORS[1]
    assert {"DeadDeviceNode", "Evicted"} <= set(reasons(first, zigbee))

    follow(first, "Move it")
    moved = running(first, "zigbee", but=replugged)
    assert (moved["spec"]["nodeName"], minor_in(first, moved)) == (first.name, MINORS[0])

    said = follow(first, "Take it out of service")
    stick = re.search(r"(\S+) of example.com/zigbee on sandbox is cordoned", said)[1]
    assert stick == STICK.format(1)
    id_ = short_id(f"serial/by-id/{stick}")
    wait_for(lambda: ("device-cordoned", id_) in attention(first))
    stays(lambda: container_id(running(first, "zigbee")) == container_id(moved))
    first.delete_pods(name_of(moved))
    keeps_waiting(first, "zigbee")
    first.run(["bayplan", "uncordon", first.name, ZIGBEE, stick])
    assert running(first, "zigbee")["spec"]["nodeName"] == first.name
    assert name_of(running(first, "media")) == name_of(media)


@pytest.mark.slow
def test_a_pod_that_kubelet_tried_before_the_driver_was_back_is_tried_again_at_once(lab):
    node = lab[1]
    plug(node, STICK.format(1), tty=0)
    node.apply(example("zigbee"))
    zigbee = running(node, "zigbee")
    node.stop("dra-driver")
    node.reboot()
    wait_for(lambda: "FailedPrepareDynamicResources" in reasons(node, zigbee))
    node.start("dra-driver")
    # Left alone, kubelet tries a failed Prepare again after 60 s at the earliest.
    wait_for(lambda: has_restarted(node, zigbee), within=45)
    assert minor_in(node, zigbee) == MINORS[0]


def deployment(resource):
    zigbee = example("zigbee")
    template = zigbee["spec"]["template"]["spec"]
    del template["securityContext"]
    template["containers"][0]["resources"] = {"limits": {resource: 1}}
    return zigbee


def doors_listing(node, resource):
    """Whether or not the device is usable there."""
    capacity = node.cluster.read(f"/api/v1/nodes/{node.name}")["status"]["capacity"]
    slices = json.dumps(node.cluster.read("/apis/resource.k8s.io/v1/resourceslices")["items"])
    listing = {"device-plugin": capacity.get(resource, "0") != "0", "dra": resource in slices}
    return {door for door, lists in listing.items() if lists}


def test_a_resource_changes_door_under_a_running_deployment(lab):
    """It begins as a flag of generic-device-plugin, and the Deployment is never edited."""
    node, name = lab[1], "squat.ai/serial"
    plug(node, "usb-other", tty=0)
    paths = [{"path": "/dev/ttyUSB0", "mountPath": "/dev/zigbee"}]
    flag = json.dumps({"name": "serial", "groups": [{"paths": paths}]})
    node.start_service("device-plugin", f"--device={flag}")
    node.apply(deployment(name))
    holder = running(node, "zigbee")
    node.start_service("device-plugin")

    for number, door in enumerate(("dra", "device-plugin", "dra")):
        own = {"path": "/dev/ttyUSB0", "containerPath": "/dev/zigbee"}
        node.inventory.write_text(inventory({"name": name, "expose": door, "paths": [own]}))
        wait_for(lambda door=door: doors_listing(node, name) >= {door})
        rival = node.create_pod(pod(f"rival-{number}", limits={name: 1}))
        wait_for(lambda rival=rival: "FailedScheduling" in reasons(node, rival))
        stays(lambda rival=rival: not node.read_pod(name_of(rival))["spec"].get("nodeName"))
        node.delete_pods(name_of(rival))
        assert container_id(running(node, "zigbee")) == container_id(holder)

        node.delete_pods(name_of(holder))
        holder = running(node, "zigbee", but=holder)
        assert minor_in(node, holder) == MINORS[0]
        assert ("extendedResourceClaimStatus" in holder["status"]) == (door == "dra")
        assert len(pods_of(node, "zigbee")) == 1


def test_a_container_does_not_restart_on_a_strangers_tty_while_the_driver_is_away(lab):
    node, stick = lab[0], STICK.format(1)
    plug(node, stick, tty=0)
    holder = node.run_pod(pod("holder", limits={ZIGBEE: 1}, command=UNTIL_TOLD))
    node.stop("dra-driver")
    try:
        unplug(node, stick)
        plug(node, "usb-stranger", tty=0)
        node.pod_exec("holder", "touch /stop")
        wait_for(lambda: "Failed" in reasons(node, holder))
        wait_for(lambda: stick in json.dumps(container_of(node.read_pod("holder"))))
        stays(lambda: "running" not in container_of(node.read_pod("holder"))["state"])
    finally:
        node.start("dra-driver")
        node.wait_ready("dra-driver")


def test_no_stick_is_given_a_number_that_a_running_container_can_reach(lab):
    node, name = lab[0], "example.com/stick"
    own = {"path": "/dev/serial/by-id/stick-*", "containerPath": "/dev/zigbee"}
    node.inventory.write_text(inventory({"name": name, "expose": "dra", "paths": [own]}))
    plug(node, "stick-a", tty=0)
    holder = node.run_pod(pod("holder", limits={name: 1}, command=UNTIL_TOLD))

    unplug(node, "stick-a")
    wait_for(lambda: ("device-lost", "serial/by-id/stick-a") in attention(node))
    assert shown(node, name) == (1, 1, 1, 1)
    plug(node, "stick-b", tty=0)
    plug(node, "stick-a", tty=1)
    wait_for(lambda: "DeadDeviceNode" in reasons(node, holder))
    second = node.create_pod(pod("second", limits={name: 1}))
    wait_for(lambda: "FailedScheduling" in reasons(node, second))
    stays(lambda: not node.read_pod("second")["spec"].get("nodeName"))
    assert "DeviceRecovered" not in reasons(node, holder)

    node.pod_exec("holder", "touch /stop")
    node.wait_running("second")
    assert [minor_in(node, each) for each in (holder, second)] == [MINORS[1], MINORS[0]]
    wait_for(lambda: "DeviceRecovered" in reasons(node, holder))
