"""Interfaces that the DRA driver moves into pods, under a real kubelet and runtime."""

import json
import os
import signal
from contextlib import contextmanager, suppress

import pytest

from bayplan.sandbox import nodes
from bayplan.sandbox.errors import SandboxError
from bayplan.sandbox.services import GUARD
from testkit import sandbox
from testkit.checkout import run_from_checkout
from testkit.dra import DRIVER, inventory_text
from testkit.manifests import copy_of_deploy, render, write_overlay
from testkit.sandbox import running_sandbox
from testkit.veths import Veths
from testkit.waiting import stays, wait_for

CLAIMS = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims"
ONE, PAIR = "example.com/one", "example.com/pair"
INVENTORY = inventory_text(
    {
        "name": ONE,
        "net": {"name": "lent0"},
        "network": {"interface": "data", "mtu": 1300, "allowedAddresses": "198.18.0.128/25"},
    },
    {
        "name": PAIR,
        "net": {"name": ["lent1", "lent2"]},
        "network": {"allowedAddresses": "198.18.1.128/25"},
    },
)
PING_ONCE = "ping -I data -c 1 198.18.0.1"
# Its first act is to ping, and it says so in a file that outlives it if that fails. The node would
# answer through eth0 too, so the interface is named.
PING = """
ping -I data -c 1 -W 5 198.18.0.1 >/dev/null && echo answered || echo alone | tee /dev/shm/alone
until rm /dev/shm/stop 2>/dev/null; do sleep 0.1; done
"""


def pod(name, **more):
    """CRI-O does not give a container the capability to ping unless it asks."""
    manifest = sandbox.pod(name, **more)
    manifest["spec"]["containers"][0]["securityContext"] = {"capabilities": {"add": ["NET_RAW"]}}
    return manifest


@pytest.fixture(scope="module")
def node():
    options = {"services": ["dra-driver"], "guard": True, "logs": "network"}
    with running_sandbox(inventory=INVENTORY, **options) as node:
        plug(Veths(node))
        wait_for(lambda: offered(node) == 3)
        yield node


def offered(node):
    return sum(len(each["spec"].get("devices", ())) for each in node.get("resourceslices")["items"])


def plug(veths):
    veths.make(0, 1, 2)
    veths.ip(
        "address add 2001:db8::2/64 dev lent0",
        "address add 198.19.0.2/24 brd + dev lent0 label lent0:old",
        "route add 203.0.113.0/25 via 198.18.0.9 dev lent0 metric 7 mtu 1280",
        "route add 203.0.113.128/25 table 1000 nexthop via 198.18.0.9 dev lent0 onlink"
        " nexthop via 198.18.1.9 dev far1",
        "route add 2001:db8:1::/48 via 2001:db8::1 dev lent0",
    )


@pytest.fixture
def veths(node):
    """After each test, every interface must be back as it was."""
    veths = Veths(node)
    before = {name: veths.state(name) for name in ("lent0", "lent1", "lent2")}
    assert len(before["lent0"]["routes"]) == 3
    yield veths
    listed = node.cluster.read("/api/v1/namespaces/default/pods")["items"]
    node.delete_pods(*(each["metadata"]["name"] for each in listed))

    def as_before():
        assert {name: veths.state(name) for name in before} == before
        return True

    wait_for(as_before)


@contextmanager
def driver_killed(node):
    node.signal("dra-driver", signal.SIGKILL)
    node.stop("dra-driver")
    try:
        yield
    finally:
        node.start("dra-driver")
        node.wait_ready("dra-driver")


@contextmanager
def no_guard(node):
    node.stop(GUARD)
    try:
        yield
    finally:
        node.start(GUARD)


def log_of(node, name):
    return node.cluster.read(f"/api/v1/namespaces/default/pods/{name}/log?container=main") or ""


def status_of(node, name):
    return node.read_pod(name)["status"]["containerStatuses"][0]


def answered(node, name, *, after=None):
    """Waits for a container, other than `after`, to have had its answer. Gives its id."""

    def running():
        status = status_of(node, name)
        return "running" in status["state"] and status["containerID"] != after and status

    status = wait_for(running, within=90)
    assert wait_for(lambda: log_of(node, name)) == "answered\n"
    return status["containerID"]


def warnings(node, name):
    found = node.cluster.read(f"/api/v1/events?fieldSelector=involvedObject.name%3D{name}")
    said = (each for each in found["items"] if each["reason"] != "MissingClusterDNS")
    return "\n".join(each["message"] for each in said if each["type"] == "Warning")


def was_checked(said):
    """Whether the runtime found no interface `data`, in runc's words or in crun's."""
    return "data-is-not-in-this-pod" in said or "/net/data" in said


def attention(node):
    status = json.loads(node.run(["bayplan", "status", "--local", "-o", "json"]))
    return {(each["kind"], each["pod"]) for each in status["attention"] if each.get("pod")}


def described(node, pod_name):
    """What the claim of the pod's extended resource says of its devices."""
    name = node.read_pod(pod_name)["status"]["extendedResourceClaimStatus"]["resourceClaimName"]
    return node.cluster.read(f"{CLAIMS}/{name}")["status"].get("devices")


def claim(node, name, addresses=None, of="one", count=1):
    wanted = {"deviceClassName": f"{of}.example.com", "count": count}
    devices = {"requests": [{"name": "nic", "exactly": wanted}]}
    if addresses is not None:
        devices["config"] = [{"opaque": {"driver": DRIVER, "parameters": {"addresses": addresses}}}]
    body = {"metadata": {"name": name}, "spec": {"devices": devices}}
    node.cluster.call("POST", CLAIMS, body).raise_for_status()


def test_a_pod_that_only_names_a_resource_pings_through_restarts_and_a_killed_driver(node, veths):
    mac = veths.state("lent0")["address"]
    manifest = pod("pinger", limits={ONE: 1}, command=PING)
    [main] = manifest["spec"]["containers"]
    first = main | {"name": "first", "command": PING_ONCE.split(), "resources": {}}
    manifest["spec"]["initContainers"] = [first]
    running = node.run_pod(manifest)
    container = answered(node, "pinger")
    assert running["status"]["initContainerStatuses"][0]["restartCount"] == 0
    assert "lent0" not in veths.names()
    seen = node.pod_exec("pinger", "echo $BAYPLAN_INTERFACES; ip address show data; ip route")
    assert seen.startswith("data\n")
    for expected in ("mtu 1300", mac, "2001:db8::2/64", "203.0.113.0/25 via 198.18.0.9 dev data"):
        assert expected in seen

    [device] = wait_for(lambda: described(node, "pinger"))
    assert device["networkData"] == {
        "interfaceName": "data",
        "hardwareAddress": mac,
        "ips": ["198.18.0.2/24", "198.19.0.2/24", "2001:db8::2/64"],
    }

    with driver_killed(node):
        with suppress(SandboxError):  # The container may end before the command does.
            node.pod_exec("pinger", "touch /dev/shm/stop")
        answered(node, "pinger", after=container)
        [loan] = node.path("/var/lib/bayplan/lent-interfaces").glob("*.json")
        loan.write_text("damaged")
    assert node.pod_exec("pinger", PING_ONCE)
    assert "lent0" in loan.read_text()
    assert not warnings(node, "pinger")


@pytest.mark.slow
def test_several_interfaces_are_numbered_and_outlive_a_pod_that_ends_with_no_driver(node, veths):
    node.run_pod(pod("two", limits={PAIR: 2}))
    for far in ("198.18.1.1", "198.18.2.1"):
        node.pod_exec("two", f"ip route get {far} | grep 'dev net' && ping -c 1 -W 5 {far}")
    assert node.pod_exec("two", "echo $BAYPLAN_INTERFACES") == "net1,net2"
    with driver_killed(node):
        node.cluster.call("DELETE", "/api/v1/namespaces/default/pods/two")
        wait_for(lambda: not os.listdir(node.path("/run/netns")))
        stays(lambda: {"far1", "far2"} <= veths.names())


def test_a_claim_chooses_addresses_only_within_the_inventorys_ranges(node, veths):
    claim(node, "greedy", ["198.18.0.1/24"])
    node.create_pod(pod("greedy", claims=["greedy"]))
    outside = "198.18.0.1 is outside the inventory's allowedAddresses: 198.18.0.128/25"
    wait_for(lambda: outside in warnings(node, "greedy"))
    node.delete_pods("greedy")

    claim(node, "modest", ["198.18.0.200/24"] * 2)
    node.run_pod(pod("modest", claims=["modest"], command=PING))
    answered(node, "modest")
    listed = node.pod_exec("modest", "ip -o -4 address show data")
    assert [line.split()[3] for line in listed.splitlines()] == ["198.18.0.200/24"]
    [device] = wait_for(lambda: node.cluster.read(f"{CLAIMS}/modest")["status"].get("devices"))
    assert device["networkData"]["ips"] == ["198.18.0.200/24"]

    node.create_pod(pod("second", claims=["modest"], command=PING))
    wait_for(lambda: "claim default/modest has it: modest" in warnings(node, "second"))
    assert node.pod_exec("modest", PING_ONCE)


@pytest.mark.slow
def test_a_second_pod_of_a_claim_does_not_run_while_the_driver_is_away_either(node, veths):
    claim(node, "common")
    node.run_pod(pod("first", claims=["common"], command=PING))
    with driver_killed(node):
        node.create_pod(pod("other", claims=["common"], command=PING))
        wait_for(lambda: log_of(node, "other") or was_checked(warnings(node, "other")))
        assert not log_of(node, "other")
    assert node.pod_exec("first", PING_ONCE)


def test_a_pod_may_mount_the_hosts_sys_which_hides_its_interface(node, veths):
    volumes = [{"name": "sys", "hostPath": {"path": "/sys"}}]
    manifest = pod("own-sys", limits={ONE: 1}, command=PING, volumes=volumes)
    manifest["spec"]["containers"][0]["volumeMounts"] = [{"name": "sys", "mountPath": "/sys"}]
    node.run_pod(manifest)
    answered(node, "own-sys")


def test_a_pod_on_the_hosts_network_is_refused_with_the_reason(node, veths):
    node.create_pod(pod("on-host", limits={ONE: 1}, hostNetwork=True))
    wait_for(lambda: "the pod is on the host's network" in warnings(node, "on-host"))
    assert "lent0" in veths.names()
    wait_for(lambda: attention(node) == {("interface-not-moved", "default/on-host")})
    wait_for(lambda: not described(node, "on-host"))
    node.delete_pods("on-host")
    wait_for(lambda: not attention(node))


def test_an_interface_that_is_deleted_under_its_pod_is_lost_until_it_is_made_again(node, veths):
    node.run_pod(pod("bereft", limits={PAIR: 2}))
    veths.ip("link delete far2")
    wait_for(lambda: ("device-lost", "default/bereft") in attention(node))
    wait_for(lambda: "device lent2 of example.com/pair has failed" in warnings(node, "bereft"))
    wait_for(lambda: len(described(node, "bereft")) == 1)
    with driver_killed(node):  # So that it is moved only once it is whole.
        veths.make(2)
    wait_for(lambda: not attention(node) and len(described(node, "bereft")) == 2)
    node.pod_exec("bereft", "ip route get 198.18.2.1 | grep 'dev net' && ping -c1 -W5 198.18.2.1")


@pytest.mark.slow
def test_a_link_that_goes_down_in_a_pod_is_a_fault_until_it_is_back(node, veths):
    node.run_pod(pod("cut", limits={ONE: 1}))
    veths.ip("link set far0 down")
    try:
        wait_for(lambda: attention(node) == {("device-unhealthy", "default/cut")})
        wait_for(lambda: "the link of lent0 is down" in warnings(node, "cut"))
    finally:
        veths.ip("link set far0 up")
    wait_for(lambda: not attention(node))


def test_a_static_route_through_a_leased_address_comes_back(node, veths):
    route = "192.0.2.0/24 via 198.19.9.1 dev lent0"
    veths.ip("address add 198.19.9.2/24 dev lent0 valid_lft 900 preferred_lft 900")
    veths.ip(f"route add {route} src 198.19.9.2")
    manifest = pod("tenant", limits={ONE: 1})
    manifest["spec"]["containers"][0]["securityContext"]["capabilities"]["add"] += ["NET_ADMIN"]
    node.run_pod(manifest)
    node.pod_exec("tenant", "ip link set data qlen 5")
    node.delete_pods("tenant")
    wait_for(lambda: "198.19.9.1" in veths.ip("route show 192.0.2.0/24"))
    veths.ip(f"route delete {route}")


def test_a_claim_gives_an_address_to_one_interface_at_most_and_may_ask_for_none(node, veths):
    claim(node, "twice", "198.18.1.200/24", of="pair", count=2)
    node.create_pod(pod("twice", claims=["twice"]))
    wait_for(lambda: "198.18.1.200/24 would be on two interfaces" in warnings(node, "twice"))

    claim(node, "bare", [])
    node.run_pod(pod("bare", claims=["bare"]))
    assert node.pod_exec("bare", "ip -o -4 address show data") == ""


@pytest.mark.slow
def test_a_replaced_sandbox_gets_the_interface_and_nothing_runs_in_it_before(node, veths):
    node.run_pod(pod("moved", limits={ONE: 1}, command=PING))
    container = answered(node, "moved")
    node.kill_sandbox("moved")
    container = answered(node, "moved", after=container)

    with no_guard(node), driver_killed(node):
        node.kill_sandbox("moved")
        wait_for(lambda: was_checked(json.dumps(status_of(node, "moved"))), within=90)
        assert "running" not in status_of(node, "moved")["state"]
    answered(node, "moved", after=container)
    node.pod_exec("moved", "test ! -e /dev/shm/alone")


@pytest.mark.slow
def test_a_container_that_does_not_name_the_resource_waits_for_a_stopped_driver(node, veths):
    manifest = pod("pair", command=PING)
    manifest["spec"]["containers"] += pod("", limits={ONE: 1})["spec"]["containers"]
    manifest["spec"]["containers"][1]["name"] = "z-holder"
    node.run_pod(manifest)
    node.stop("dra-driver")
    try:
        node.kill_sandbox("pair")
        wait_for(lambda: "Failed to prepare dynamic resources" in warnings(node, "pair"))
        assert not os.listdir(node.path("/run/netns"))
    finally:
        node.start("dra-driver")
        node.wait_ready("dra-driver")


@contextmanager
def driver_hung(node):
    node.signal("dra-driver", signal.SIGSTOP)
    try:
        yield
    finally:
        node.signal("dra-driver", signal.SIGCONT)


@pytest.mark.slow
@pytest.mark.parametrize("away", [driver_killed, driver_hung])
def test_no_container_runs_in_a_new_sandbox_while_the_driver_is_dead_or_hung(node, veths, away):
    manifest = pod("pair", command=PING)
    manifest["spec"]["containers"] += pod("", limits={ONE: 1})["spec"]["containers"]
    manifest["spec"]["containers"][1]["name"] = "z-holder"
    node.run_pod(manifest)
    container = status_of(node, "pair")["containerID"]

    def refused_or_running():
        status = status_of(node, "pair")
        return "has yet to give" in json.dumps(status) or status["containerID"] != container

    with away(node):
        node.kill_sandbox("pair")
        wait_for(refused_or_running, within=90)
        assert status_of(node, "pair")["containerID"] == container
    answered(node, "pair", after=container)
    node.pod_exec("pair", "test ! -e /dev/shm/alone")


@pytest.mark.slow
def test_a_pod_keeps_its_interface_from_one_that_waits_for_the_same_claim(node, veths):
    claim(node, "wanted")
    node.run_pod(pod("keeper", claims=["wanted"], command=PING))
    container = answered(node, "keeper")
    node.create_pod(pod("heir", claims=["wanted"], command=PING))
    wait_for(lambda: "another pod that shares claim" in warnings(node, "heir"))
    # As between two sandboxes, the runtime has no file for its namespace. Any change is a prompt.
    forget = "file=$(readlink /run/bayplan/network/*/bp-*/sandbox); umount -l $file; rm $file"
    node.run(["sh", "-ec", forget])
    node.kubectl("label", "pod", "heir", "prompt=yes")
    stays(lambda: "data" in node.pod_exec("keeper", "ls /sys/class/net"))
    node.kill_sandbox("keeper")
    answered(node, "keeper", after=container)
    node.delete_pods("keeper")
    answered(node, "heir")


@pytest.mark.slow
def test_an_init_container_that_names_the_resource_holds_the_whole_pod_back(node, veths):
    manifest = pod("guarded", command=PING)
    manifest["spec"]["initContainers"] = [
        pod("", limits={ONE: 1}, command="true")["spec"]["containers"][0] | {"name": "first"}
    ]
    node.run_pod(manifest)
    container = answered(node, "guarded")
    with no_guard(node), driver_killed(node):
        node.kill_sandbox("guarded")
        wait_for(lambda: was_checked(json.dumps(node.read_pod("guarded")["status"])), within=90)
        assert "running" not in status_of(node, "guarded")["state"]
    answered(node, "guarded", after=container)
    node.pod_exec("guarded", "test ! -e /dev/shm/alone")


@pytest.mark.slow
def test_after_a_reboot_the_pod_has_its_interface_again(node, veths):
    node.run_pod(pod("survivor", limits={ONE: 1}, command=PING))
    container = answered(node, "survivor")
    node.kill()
    nodes.power_on(node)
    wait_for(lambda: "far0" not in veths.names())
    veths.ip("link delete lent1", "link delete lent2")
    plug(veths)  # As the host's own network configuration would at boot.
    nodes.resume(node, wait=True)
    answered(node, "survivor", after=container)


@pytest.mark.slow
def test_cleanup_gives_the_interfaces_back(node, veths):
    node.run_pod(pod("left", limits={ONE: 1}))
    with driver_killed(node):
        flags = [f"--kubeconfig={node.pki}/dra-driver.kubeconfig", f"--node-name={node.name}"]
        node.run(["python", "-m", "bayplan.dra_driver", *flags, "--act-as-node", "--cleanup"])
        assert "lent0" in veths.names()


@pytest.mark.slow
def test_an_interface_is_not_forgotten_while_the_component_is_off(node, veths):
    node.run_pod(pod("orphan", limits={ONE: 1}))
    with driver_killed(node):  # Without the component, the driver's pod lacks this folder.
        node.run(["mv", "/run/bayplan/network", "/run/bayplan/hidden"])
    try:
        node.delete_pods("orphan")
        status = ["bayplan", "status", "--local", "-o", "json"]
        wait_for(lambda: "until the network component is on again" in node.run(status))
    finally:
        node.run(["mv", "/run/bayplan/hidden", "/run/bayplan/network"])


@pytest.mark.slow
def test_the_components_rights_are_enough_and_its_mount_outlives_its_pod(node, veths, tmp_path):
    chosen = {"resources": ["services/dra-driver"], "components": ["network"]}
    objects = render(write_overlay(copy_of_deploy(tmp_path), "network", **chosen))
    daemon_set = objects["DaemonSet", "bayplan-dra-driver"]
    run_from_checkout(daemon_set["spec"]["template"]["spec"], "dra-driver")
    [inventory] = [each for (_, name), each in objects.items() if name == "bayplan-inventory"]
    inventory["data"]["inventory.yaml"] = INVENTORY
    name = ["--namespace=bayplan-system", "daemonset/bayplan-dra-driver"]
    with driver_killed(node):
        node.apply(objects.values())
        try:
            node.kubectl("rollout", "status", "--timeout=2m", *name)
            node.run_pod(pod("served", limits={ONE: 1}, command=PING), within=100)
            answered(node, "served")
            assert "connected" in node.kubectl("logs", "--container=guard", *name)
        finally:
            node.kubectl("delete", "--cascade=foreground", *name)
        node.cluster.call("DELETE", "/api/v1/namespaces/default/pods/served")
        wait_for(lambda: not os.listdir(node.path("/run/netns")))
        stays(lambda: "far0" in veths.names())
