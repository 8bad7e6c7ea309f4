"""The device plugin under a real kubelet, scheduler and runtime."""

import hashlib
import json
import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

from bayplan.common.files import write_atomically
from bayplan.hardware.inventory.cordons import Cordon
from bayplan.sandbox.errors import SandboxError
from testkit import predecessor
from testkit.devices import Sticks, Sysroot
from testkit.sandbox import pod, running_sandbox
from testkit.waiting import stays, wait_for

EXAMPLE = Path(__file__).parents[2] / "examples/source"
PEER = os.environ.get("BAYPLAN_TEST_GENERIC_DEVICE_PLUGIN")
SYSROOT = "/run/host"
DEVICE_CLASSES = "/apis/resource.k8s.io/v1/deviceclasses"
NULL, ZERO = 3, 5
"""The minor numbers of two harmless devices."""
NOBODY = {"runAsUser": 65534, "runAsGroup": 65534, "runAsNonRoot": True}
UNTIL_TOLD = "until rm /dev/shm/stop 2> /dev/null; do sleep 0.1; done"
A, B, C = (f"serial/by-id/{stick}" for stick in "ABC")
BY_ID = {"path": "/dev/serial/by-id/*", "containerPath": "/dev/stick"}


class Machine(Sysroot):
    """As in a deployment, the plugin sees the node's /dev under a sysroot. Its /sys is made up."""

    def touch(self, *paths):
        for path in paths:
            self.path(path).parent.mkdir(parents=True, exist_ok=True)
            minor = ZERO if path.endswith("1") else NULL
            os.mknod(self.path(path), stat.S_IFCHR | 0o600, os.makedev(1, minor))


@pytest.fixture(scope="module")
def node():
    with running_sandbox(
        services=["dra-driver"],
        packages=[EXAMPLE],
        kubelet_config={"nodeStatusUpdateFrequency": "500ms"},
    ) as node:
        for folder in ("/dev", "/var/run/cdi", "/sys/fs/cgroup"):
            node.run(["mkdir", "-p", folder, SYSROOT + folder])
            node.run(["mount", "--rbind", folder, SYSROOT + folder])
        node.start_service("device-plugin", f"--sysroot={SYSROOT}")
        yield node


@pytest.fixture
def machine(node):
    return Machine(node.path(SYSROOT))


@pytest.fixture
def sticks(node, machine):
    sticks = Sticks(machine)
    yield sticks
    offer(node)
    for stick in list(sticks.at):
        sticks.unplug(stick)


def offer(node, *resources):
    document = {"apiVersion": "bayplan.dev/v1alpha1", "kind": "Inventory", "resources": resources}
    write_atomically(node.inventory, json.dumps(document).encode(), durable=False)


def wait_counts(node, resource, capacity, allocatable=None):
    wanted = [str(capacity), str(capacity if allocatable is None else allocatable)]

    def reached():
        status = node.cluster.read("/api/v1/nodes/sandbox")["status"]
        assert [status[each].get(resource) for each in ("capacity", "allocatable")] == wanted
        return True

    wait_for(reached, within=60)


def events(node, reason):
    found = node.cluster.read(f"/api/v1/events?fieldSelector=reason%3D{reason}")["items"]
    return {each["involvedObject"]["name"]: each["message"] for each in found}


def restarts(node, name):
    return node.read_pod(name)["status"]["containerStatuses"][0]["restartCount"]


def end_container(node, name):
    with suppress(SandboxError):  # The container may end before the command does.
        node.pod_exec(name, "touch /dev/shm/stop")


def minor_in(node, name):
    return int(node.pod_exec(name, "stat -c %T /dev/stick"), 16)


def registrations(node, resource):
    start = f'bayplan_device_plugin_registrations_total{{resource="{resource}"}}'
    lines = node.metrics("device-plugin").splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(start))


def test_capacity_follows_plugs_and_edits_and_outlives_kubelet(node, machine):
    name = "example.com/serial"
    serial = {"name": name, "paths": ["/dev/ttyHOT*"], "env": {"PORT": "{path}"}}
    process = node.pid("device-plugin")
    offer(node, serial)
    wait_counts(node, name, 0)
    machine.touch("/dev/ttyHOT0", "/dev/ttyHOT1")
    wait_counts(node, name, 2)
    node.run_pod(pod("first", limits={name: 1}))
    held = node.pod_exec("first", "echo x > $PORT && ls /dev/ttyHOT*")

    offer(node, serial | {"replica": 2})
    wait_for(lambda: "bayplan_inventory_valid 0.0" in node.metrics("device-plugin"))
    assert "did you mean 'replicas'" in node.logs("device-plugin")
    node.restart("kubelet")
    wait_for(lambda: registrations(node, name) >= 2, within=60)

    offer(node, serial | {"replicas": 2})
    wait_counts(node, name, 4)
    node.run_pod(pod("second", limits={name: 1}))
    assert {held, node.pod_exec("second", "ls /dev/ttyHOT*")} == {"/dev/ttyHOT0", "/dev/ttyHOT1"}

    machine.path(held).unlink()
    wait_counts(node, name, 3, allocatable=2)
    assert "unplugged" in wait_for(lambda: events(node, "DeviceUnhealthy").get("first"))
    assert restarts(node, "first") == 0
    node.delete_pods("first", "second")
    wait_counts(node, name, 2)
    assert node.pid("device-plugin") == process


def test_a_container_that_is_not_root_finds_its_stick_again_after_a_replug(node, machine):
    name = "example.com/zigbee"
    usb = {"vendor": "1a86", "containerPath": "/dev/zigbee", "fileMode": "0666"}
    machine.plug("1-2", 7, serial="A1", below=["ttyUSB0/tty/ttyUSB0"])
    offer(node, {"name": name, "usb": usb})
    wait_counts(node, name, 1)
    node.run_pod(pod("hub", limits={name: 1}, command=UNTIL_TOLD, securityContext=NOBODY))
    look = "echo x > /dev/zigbee && echo $(id -u) $(stat -c %T /dev/zigbee) /dev/bus/usb/*/*"
    assert node.pod_exec("hub", look) == f"65534 {NULL} /dev/bus/usb/001/007"

    machine.unplug("1-2", "/dev/bus/usb/001/007", "/dev/ttyUSB0")
    wait_counts(node, name, 1, allocatable=0)
    machine.plug("1-4", 9, serial="A1", below=["ttyUSB1/tty/ttyUSB1"])
    wait_counts(node, name, 1)
    end_container(node, "hub")
    wait_for(lambda: restarts(node, "hub"))
    node.wait_running("hub")
    assert node.pod_exec("hub", look) == f"65534 {ZERO} /dev/bus/usb/001/009"
    node.delete_pods("hub")


def test_two_containers_never_have_one_device_after_sticks_swap_ttys(node, sticks):
    name = "example.com/swapped"
    sticks.plug(A, 40)
    offer(node, {"name": name, "paths": [BY_ID]})
    wait_counts(node, name, 1)
    # While the hook runs, the pod's status shows no container.
    early = pod("early", limits={name: 1}, command=UNTIL_TOLD)
    hook = ["sh", "-c", "touch /gate/entered; until [ -e /gate/open ]; do sleep 0.1; done"]
    early["spec"]["volumes"] = [{"name": "gate", "hostPath": {"path": "/run/gate"}}]
    early["spec"]["containers"][0] |= {
        "lifecycle": {"postStart": {"exec": {"command": hook}}},
        "volumeMounts": [{"name": "gate", "mountPath": "/gate"}],
    }
    node.create_pod(early)
    wait_for(node.path("/run/gate/entered").exists, within=60)

    sticks.unplug(A)
    sticks.plug(B, 40)
    sticks.plug(A, 41)
    wait_counts(node, name, 2, allocatable=1)
    node.create_pod(pod("late", limits={name: 1}))
    wait_for(lambda: f"Insufficient {name}" in events(node, "FailedScheduling").get("late", ""))
    stays(lambda: not node.read_pod("late")["spec"].get("nodeName"), during=8)
    node.path("/run/gate/open").touch()
    assert "must be restarted" in wait_for(lambda: events(node, "DeadDeviceNode").get("early"))
    assert minor_in(node, "early") == 40

    end_container(node, "early")
    wait_for(lambda: restarts(node, "early") == 1, within=60)
    for each in ("late", "early"):
        node.wait_running(each)
    assert (minor_in(node, "early"), minor_in(node, "late")) == (41, 40)
    wait_for(lambda: "no dead device node" in events(node, "DeviceRecovered").get("early", ""))
    node.delete_pods("early", "late")


@pytest.mark.slow
@pytest.mark.parametrize("plugin", ["running", "stopped"])
def test_a_container_does_not_restart_on_a_strangers_tty(node, sticks, plugin):
    name, holder = f"example.com/own-{plugin}", f"own-{plugin}"
    sticks.plug(A, 50)
    offer(node, {"name": name, "paths": [BY_ID | {"fileMode": "0666"}]})
    wait_counts(node, name, 1)
    node.run_pod(pod(holder, limits={name: 1}, command=UNTIL_TOLD, securityContext=NOBODY))

    if plugin == "stopped":
        node.stop("device-plugin")
    sticks.unplug(A)
    sticks.plug("stranger", 50)
    end_container(node, holder)
    refusal = wait_for(lambda: events(node, "Failed").get(holder))
    if plugin == "stopped":
        node.start("device-plugin")
    else:
        assert f"device {A} of {name}: it was unplugged" in refusal
    assert "running" not in node.read_pod(holder)["status"]["containerStatuses"][0]["state"]

    sticks.plug(A, 51)
    node.wait_running(holder)
    assert (minor_in(node, holder), restarts(node, holder)) == (51, 1)
    node.delete_pods(holder)


def test_on_loss_a_deployment_follows_its_sticks_but_not_to_a_cordoned_one(node, sticks):
    name, labels = "example.com/followed", {"app": "followed"}
    seen = set()

    def next_pod():
        listed = node.cluster.read("/api/v1/pods?labelSelector=app%3Dfollowed")["items"]
        running = {p["metadata"]["name"] for p in listed if p["status"]["phase"] == "Running"}
        seen.update(new := running - seen)
        return new and new.pop()

    sticks.plug(A, 60)
    offer(node, {"name": name, "paths": [BY_ID], "onLoss": {"action": "evict", "after": "2s"}})
    wait_counts(node, name, 1)
    template = {"metadata": {"labels": labels}, "spec": pod("", limits={name: 1})["spec"]}
    spec = {"selector": {"matchLabels": labels}, "template": template}
    deployments = "/apis/apps/v1/namespaces/default/deployments"
    node.cluster.call("POST", deployments, {"metadata": {"name": "followed"}, "spec": spec})
    first = wait_for(next_pod)

    [cordon] = Cordon(name, B, "it drops frames").annotation.items()
    node.kubectl("annotate", "node", "sandbox", "=".join(cordon))
    sticks.plug(B, 61)
    sticks.plug(C, 62)
    wait_counts(node, name, 3, allocatable=2)
    sticks.unplug(A)
    second = wait_for(next_pod)
    assert minor_in(node, second) == 62

    sticks.unplug(C)
    sticks.plug(C, 63)
    assert minor_in(node, wait_for(next_pod, within=60)) == 63
    assert "unplugged" in events(node, "Evicted")[first]
    assert "still has its old device node" in events(node, "Evicted")[second]
    stays(lambda: not next_pod() and len(seen) == 3)
    node.cluster.call("DELETE", f"{deployments}/followed")
    node.kubectl("annotate", "node", "sandbox", f"{cordon[0]}-")


def test_a_waiting_pod_is_not_bound_to_a_cordoned_device_when_its_holder_vanishes(node, sticks):
    name = "example.com/cordoned"
    sticks.plug(A, 70)
    offer(node, {"name": name, "paths": [BY_ID]})
    wait_counts(node, name, 1)
    node.run_pod(pod("vanishing", limits={name: 1}))
    [cordon] = Cordon(name, A, "").annotation.items()
    node.kubectl("annotate", "node", "sandbox", "=".join(cordon))
    node.create_pod(pod("queued", limits={name: 1}))
    wait_counts(node, name, 1, allocatable=0)
    node.kubectl("delete", "pod", "vanishing", "--force", "--grace-period=0")
    stays(lambda: not node.read_pod("queued")["spec"].get("nodeName"), during=2)
    node.kubectl("annotate", "node", "sandbox", f"{cordon[0]}-")
    node.wait_running("queued")
    node.delete_pods("queued")


def test_a_container_gets_two_resources_that_have_one_path_and_no_raw_usb_node(node, machine):
    machine.plug("1-5", 11, ids="10c4:ea60", below=["ttyRADIO0/tty/ttyRADIO0"])
    machine.touch("/dev/ttyRADIO1")
    names, at = ("example.com/thread", "example.com/zwave"), {"containerPath": "/dev/radio"}
    offer(
        node,
        {"name": names[0], "usb": {"vendor": "10c4", "nodes": "tty", **at}},
        {"name": names[1], "paths": [{"path": "/dev/ttyRADIO1", **at}]},
    )
    for name in names:
        wait_counts(node, name, 1)
    node.run_pod(pod("radios", limits=dict.fromkeys(names, 1)))
    minors = node.pod_exec("radios", "stat -c %T /dev/radio.thread /dev/radio.zwave")
    assert minors.split() == [str(NULL), str(ZERO)]
    assert not node.pod_exec("radios", "ls /dev/bus 2> /dev/null; true")
    node.delete_pods("radios")


@pytest.mark.slow
def test_holders_outlive_kubelet_in_the_middle_of_a_move_or_under_a_cordon(node, machine):
    moving = {"name": "example.com/half-moved", "paths": ["/dev/ttyHALF*"]}
    resting = {"name": "example.com/resting", "paths": ["/dev/ttyREST0"]}
    machine.touch("/dev/ttyHALF0", "/dev/ttyHALF1", "/dev/ttyREST0")
    offer(node, moving, resting)
    wait_counts(node, moving["name"], 2)
    holders = {"half-moved": moving["name"], "resting": resting["name"]}
    for holder, name in holders.items():
        node.run_pod(pod(holder, limits={name: 1}, command=UNTIL_TOLD))
    [cordon] = Cordon(resting["name"], "ttyREST0", "").annotation.items()
    node.kubectl("annotate", "node", "sandbox", "=".join(cordon))
    offer(node, moving | {"expose": "dra"}, resting)
    for name in holders.values():
        wait_counts(node, name, 1, allocatable=0)
    wait_for(lambda: node.cluster.read(f"{DEVICE_CLASSES}/half-moved.example.com"))

    node.restart("kubelet")
    node.run_pod(pod("after-kubelet"))
    for holder in holders:
        assert (status := node.read_pod(holder)["status"])["phase"] == "Running", status
        end_container(node, holder)
        wait_for(lambda holder=holder: restarts(node, holder))
        node.wait_running(holder)
    node.kubectl("annotate", "node", "sandbox", f"{cordon[0]}-")
    node.delete_pods(*holders, "after-kubelet")


def test_each_kind_of_source_and_the_example_reach_a_container(node, machine):
    machine.touch("/dev/gfx/card0", "/dev/gfx/renderD128", "/dev/ttyID1", "/dev/accel0")
    machine.touch("/dev/input/event90", "/dev/vfio/90")
    if not machine.path("/dev/vfio/vfio").exists():
        machine.touch("/dev/vfio/vfio")
    machine.link("/dev/by-id/stick", "../ttyID1")
    machine.write("/sys/class/input/event90/device/name", "Acme Barcode Reader")
    machine.pci("0000:3b:10.1", driver="vfio-pci", group=90, numa=0)
    machine.cdi_spec("/var/run/cdi/acme.json", "acme.com/npu", {"0": ["/dev/accel0"]})
    node.path("/run/firmware").write_text("v7")
    machine.write("/run/firmware")
    firmware = {"path": "/run/firmware", "containerPath": "/fw", "mount": True, "readOnly": True}
    resources = [
        *yaml.safe_load((EXAMPLE / "inventory.yaml").read_text())["resources"],
        {"name": "example.com/gfx", "paths": [{"group": ["/dev/gfx", firmware]}]},
        {"name": "example.com/link", "paths": ["/dev/by-id/*"]},
        {"name": "example.com/vf", "pci": {"vendor": "8086"}},
        {"name": "example.com/npu", "cdi": {"kind": "acme.com/npu"}},
        {"name": "example.com/nic", "count": 1},
    ]
    offer(node, *resources)
    for each in resources:
        wait_counts(node, each["name"], 1)
    node.run_pod(pod("all", limits={each["name"]: 1 for each in resources}))

    nodes = "gfx/card0 gfx/renderD128 by-id/stick scanner vfio/90 vfio/vfio accel0"
    assert node.pod_exec("all", f"cd /dev && head -qc 0 {nodes} && cat /fw") == "v7"
    assert node.pod_exec("all", "touch /fw 2> /dev/null || echo read-only") == "read-only"
    environment = node.pod_exec("all", "tr '\\0' '\\n' < /proc/1/environ").splitlines()
    assert {
        "SCANNER_MODEL=Acme Barcode Reader",
        "PCIDEVICE_EXAMPLE_COM_VF=0000:3b:10.1",
    } <= set(environment)
    node.delete_pods("all")


def test_the_manuals_pod(node, machine):
    if not machine.path("/dev/fuse").exists():
        machine.touch("/dev/fuse")
    offer(node, {"name": "example.com/fuse", "paths": ["/dev/fuse"]})
    node.kubectl("apply", "-f", EXAMPLE.with_name("device-plugin") / "pod.yaml")
    node.kubectl("wait", "--for=condition=Ready", "pod/fuse", "--timeout=60s")
    assert node.kubectl("exec", "fuse", "--", "ls", "-l", "/dev/fuse").startswith("c")


def test_a_device_changes_door_only_after_its_holder_has_gone(node, machine):
    name, api = "example.com/moving", "/apis/resource.k8s.io/v1"
    moving = {"name": name, "paths": ["/dev/ttyMOVE*"]}
    machine.touch("/dev/ttyMOVE0", "/dev/ttyMOVE1")
    offer(node, moving)
    wait_counts(node, name, 2)
    node.run_pod(pod("old", limits={name: 1}, command=UNTIL_TOLD))
    held = node.pod_exec("old", "ls /dev/ttyMOVE*")

    offer(node, moving | {"expose": "dra"})
    for claimant in ("free", "waiting"):
        request = {"name": "r", "exactly": {"deviceClassName": "moving.example.com"}}
        claim = {"metadata": {"name": claimant}, "spec": {"devices": {"requests": [request]}}}
        node.cluster.call("POST", f"{api}/namespaces/default/resourceclaims", claim)
    wait_for(lambda: node.cluster.read(f"{api}/deviceclasses/moving.example.com"))
    node.run_pod(pod("free", claims=["free"]))
    node.create_pod(pod("waiting", claims=["waiting"]))
    assert node.pod_exec("free", "ls /dev/ttyMOVE*") != held
    wait_for(lambda: "cannot allocate" in events(node, "FailedScheduling").get("waiting", ""))
    node.restart("device-plugin")
    wait_for(lambda: registrations(node, name))
    end_container(node, "old")
    wait_for(lambda: restarts(node, "old"))
    node.wait_running("old")
    assert node.pod_exec("old", "ls /dev/ttyMOVE*") == held
    assert "old" not in events(node, "DeviceUnhealthy")
    node.delete_pods("old")
    node.wait_running("waiting")
    assert node.pod_exec("waiting", "ls /dev/ttyMOVE*") == held

    offer(node, moving)
    wait_counts(node, name, 2, allocatable=0)
    node.delete_pods("waiting")
    wait_counts(node, name, 2, allocatable=1)
    node.run_pod(pod("back", limits={name: 1}))
    assert node.pod_exec("back", "ls /dev/ttyMOVE*") == held
    node.delete_pods("free", "back")


@pytest.mark.parametrize(
    "order", ["start-first", pytest.param("stop-first", marks=pytest.mark.slow)]
)
def test_pods_survive_the_swap_from_generic_device_plugin(node, machine, order):
    name, path = f"squat.ai/{order}", f"/dev/{order}"
    device = json.dumps({"name": order, "groups": [{"count": 2, "paths": [{"path": path}]}]})
    ids = {hashlib.sha1(f"{n}{path}".encode()).hexdigest() for n in (0, 1)}
    machine.touch(path)
    node.stop("device-plugin")
    offer(node)
    node.spawn(
        "old",
        [PEER, "--listen=127.0.0.1:0", f"--device={device}"]
        if PEER
        else [sys.executable, "-P", predecessor.__file__, name, path, *ids],
    )
    wait_counts(node, name, 2)
    node.run_pod(pod("before", limits={name: 1}))

    if order == "stop-first":
        node.stop("old")
        wait_counts(node, name, 2, allocatable=0)
    node.start_service("device-plugin", f"--sysroot={SYSROOT}", f"--device={device}")
    if order == "start-first":
        node.stop("old")
    node.run_pod(pod("after", limits={name: 1}))

    wait_counts(node, name, 2)
    assert registrations(node, name) == 1
    checkpoint = node.path("/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint")
    entries = json.loads(checkpoint.read_text())["Data"]["PodDeviceEntries"]
    assert {e["DeviceIDs"]["-1"][0] for e in entries if e["ResourceName"] == name} == ids
    assert restarts(node, "before") == 0
    assert node.pod_exec("before", f"echo x > {path} && echo works") == "works"
    assert "no --domain, so names begin squat.ai/" in node.logs("device-plugin")
    node.delete_pods("before", "after")
