"""An operator's day with the inventory, on a real node: discover, cordon, expect and a typo."""

import json
import os
import stat
from pathlib import Path

import pytest
import yaml

from bayplan.common.files import write_atomically
from bayplan.sandbox.options import NAMESPACE
from testkit.devices import inventory_text
from testkit.laptop import on_laptop, publish_service
from testkit.sandbox import pod, running_sandbox
from testkit.waiting import stays, wait_for

BASE = Path(__file__).parents[2] / "deploy/base"
DOORS = {"example.com/plain": "device-plugin", "example.com/claimed": "dra-driver"}
SERVICES = [*DOORS.values(), "orm"]
INVENTORY = inventory_text(
    "name: example.com/plain, paths: /dev/plain*, env: {ID: '{id}'}, expect: 2",
    "name: example.com/claimed, paths: /dev/claimed*, env: {ID: '{id}'}, expect: 2, expose: dra",
    "name: example.com/absent, paths: /dev/absent",
)
NUMBERS = {"plain0": 0, "plain1": 1, "claimed0": 2, "claimed1": 3}
LOCAL_MAJOR, ZERO = 240, os.makedev(1, 5)


@pytest.fixture(scope="module")
def sandbox():
    with running_sandbox(
        services=SERVICES, kubelet_config={"nodeStatusUpdateFrequency": "500ms"}, logs="inventory"
    ) as node:
        for service in DOORS.values():
            publish_service(node, service)
        yield node


@pytest.fixture
def node(sandbox):
    for name in NUMBERS:
        plug(sandbox, name)
    edit(sandbox, INVENTORY)
    wait_offered(sandbox)
    yield sandbox
    pods = sandbox.cluster.read("/api/v1/namespaces/default/pods")["items"]
    sandbox.delete_pods(*(each["metadata"]["name"] for each in pods))


def plug(node, name, number=0):
    path = node.path(f"/dev/{name}")
    if not path.exists():
        os.mknod(path, stat.S_IFCHR | 0o600, number or os.makedev(LOCAL_MAJOR, NUMBERS[name]))


def edit(node, text):
    write_atomically(node.inventory, text.encode(), durable=False)


def wait_offered(node, *, plain=2, claimed=2):
    """Until the scheduler sees these numbers of healthy devices."""

    def offered():
        status = node.cluster.read("/api/v1/nodes/sandbox")["status"]
        slices = node.cluster.read("/apis/resource.k8s.io/v1/resourceslices")["items"]
        devices = [each for one in slices for each in one["spec"].get("devices", [])]
        by_dra = [e for e in devices if "claimed" in e["name"] and not e.get("taints")]
        assert (status["allocatable"].get("example.com/plain"), len(by_dra)) == (
            str(plain),
            claimed,
        )
        return True

    wait_for(offered, within=60)


def bayplan(node, *arguments):
    done = on_laptop(node, *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def wait_attention(node, kind, count):
    """What `status` says, once it has that many items of this kind."""

    def status():
        answer = json.loads(bayplan(node, "status", "-o", "json"))
        answer["attention"] = [each for each in answer["attention"] if each["kind"] == kind]
        assert len(answer["attention"]) == count
        return answer

    return wait_for(status, within=60)


def start_pods(node, prefix):
    """One for each door. Gives their names by resource."""
    names = {resource: f"{prefix}-{resource.partition('/')[2]}" for resource in DOORS}
    for resource, name in names.items():
        node.create_pod(pod(name, limits={resource: 1}))
    return names


def held_by(node, name):
    node.wait_running(name)
    return node.pod_exec(name, "echo $ID")


def running_since(node, names):
    return [node.read_pod(name)["status"]["containerStatuses"][0]["state"] for name in names]


def restart(node, services):
    for service in services:
        node.restart(service)
    for service in services:
        node.wait_ready(service)


def test_what_discover_finds_on_a_node_works_for_a_pod_that_is_not_root(node):
    link = "/dev/serial/by-id/usb-Acme_Stick_7-if00"
    plug(node, "ttyACM0", ZERO)
    node.path(link).parent.mkdir(parents=True)
    node.path(link).symlink_to("../../ttyACM0")
    found = bayplan(node, "discover", "--node", "sandbox")
    assert {each["expose"] for each in yaml.safe_load(found)["resources"]} == {"dra"}
    edit(node, found)

    printed = next(line for line in found.splitlines() if "limits" in line and "acme" in line)
    limits = yaml.safe_load(printed.partition("spec:")[2])["resources"]["limits"]
    node.run_pod(pod("user", limits=limits, securityContext={"runAsUser": 1000}))
    assert node.pod_exec("user", f"id -u; head -c 3 {link} | wc -c").split() == ["1000", "3"]

    elsewhere = on_laptop(node, "discover", "--node", "absent")
    assert (elsewhere.returncode, "on a node named absent" in elsewhere.stderr) == (1, True)


def test_a_cordon_keeps_new_pods_off_through_a_restart_and_a_replug(node):
    holders = start_pods(node, "holder")
    held = {resource: held_by(node, name) for resource, name in holders.items()}
    spare = {resource: id_[:-1] + "10"[int(id_[-1])] for resource, id_ in held.items()}
    before = running_since(node, holders.values())
    for resource in DOORS:
        said = bayplan(node, "cordon", "sandbox", resource, held[resource], "--reason=worn")
        assert f"it stays with default/{holders[resource]}" in said
        bayplan(node, "cordon", "sandbox", resource, spare[resource], "--reason=worn")
    mistyped = on_laptop(node, "cordon", "sandbox", "example.com/plain", "plain7")
    assert (mistyped.returncode, "it has plain0" in mistyped.stderr) == (1, True)

    restart(node, DOORS.values())
    for name in spare.values():
        node.path(f"/dev/{name}").unlink()
        plug(node, name)
    items = wait_attention(node, "device-cordoned", 4)["attention"]
    assert {each["id"] for each in items if ": worn" in each["message"]} == NUMBERS.keys()
    # Were the held one counted, a pod could be bound as its holder is deleted, and be refused.
    wait_offered(node, plain=0, claimed=0)
    waiting = start_pods(node, "next")

    def unschedulable():
        statuses = [node.read_pod(name)["status"] for name in waiting.values()]
        reasons = [[c.get("reason") for c in each.get("conditions", [])] for each in statuses]
        return reasons == [["Unschedulable"]] * len(waiting)

    wait_for(unschedulable)
    stays(unschedulable)
    for resource in DOORS:
        bayplan(node, "uncordon", "sandbox", resource, spare[resource])
    assert {resource: held_by(node, name) for resource, name in waiting.items()} == spare
    assert running_since(node, holders.values()) == before
    for resource in DOORS:
        bayplan(node, "uncordon", "sandbox", resource, held[resource])


@pytest.mark.parametrize("resource", DOORS)
def test_a_device_that_is_held_under_its_old_name_is_not_drained(node, resource):
    node.create_pod(pod("old", limits={resource: 1}))
    held = held_by(node, "old")
    edit(node, INVENTORY.replace(resource, f"{resource}-new"))
    drain = "drain", "sandbox", f"{resource}-new", held
    wait_for(lambda: on_laptop(node, *drain, "--dry-run").returncode == 0)
    blocked = on_laptop(node, *drain, "--timeout=2s")
    assert (blocked.returncode, f"held as {resource}," in blocked.stderr) == (1, True)
    node.delete_pods("old")
    assert bayplan(node, *drain).endswith("is drained\n")
    bayplan(node, "uncordon", *drain[1:])


@pytest.mark.parametrize("resource", DOORS)
def test_a_drained_device_loses_its_pod_to_the_other_and_can_be_tested(node, resource):
    labels = {"app": "drained"}
    template = {"metadata": {"labels": labels}, "spec": pod("", limits={resource: 1})["spec"]}
    specs = {
        "apps/v1 Deployment": {"selector": {"matchLabels": labels}, "template": template},
        "policy/v1 PodDisruptionBudget": {"selector": {"matchLabels": labels}, "minAvailable": 1},
    }
    for kind, spec in specs.items():
        head = dict(zip(("apiVersion", "kind"), kind.split(), strict=True))
        node.kubectl(
            "apply", "-f-", stdin=json.dumps(head | {"metadata": {"name": "drained"}, "spec": spec})
        )

    def replica(but=None):
        listed = node.cluster.read("/api/v1/pods?labelSelector=app%3Ddrained")["items"]
        return next((p["metadata"]["name"] for p in listed if p["metadata"]["name"] != but), None)

    first = wait_for(replica)
    held = held_by(node, first)
    drain = "drain", "sandbox", f"/dev/{held}"
    assert f"and evict default/{first}" in bayplan(node, *drain, "--dry-run")
    blocked = on_laptop(node, *drain, "--timeout=3s")
    assert (blocked.returncode, "budget still protects" in blocked.stderr) == (1, True)
    node.kubectl("delete", "pdb", "drained")
    assert bayplan(node, *drain).splitlines()[1:] == [
        f"evicted default/{first}",
        f"{held} of {resource} on sandbox is drained",
    ]
    other = held_by(node, wait_for(lambda: replica(but=first)))
    assert other == held[:-1] + "10"[int(held[-1])]

    if DOORS[resource] == "dra-driver":
        toleration = {"key": "devices.bayplan.dev/cordoned", "operator": "Exists"}
        request = {"deviceClassName": "claimed.example.com", "tolerations": [toleration]}
        claim = {"metadata": {"name": "test"}}
        claim["spec"] = {"devices": {"requests": [{"name": "r", "exactly": request}]}}
        node.cluster.call(
            "POST", "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims", claim
        )
        tester = pod("tester", resourceClaims=[{"name": "c", "resourceClaimName": "test"}])
        tester["spec"]["containers"][0]["resources"] = {"claims": [{"name": "c"}]}
        node.create_pod(tester)
        assert held_by(node, "tester") == held
        bare = on_laptop(node, *drain)
        assert (bare.returncode, "has no controller" in bare.stderr) == (1, True)
        assert "evicted default/tester" in bayplan(node, *drain, "--force")
    node.kubectl("delete", "deployment", "drained", "--cascade=foreground")
    assert "is back in service" in bayplan(node, "uncordon", "sandbox", f"/dev/{held}")


def test_an_idle_device_that_goes_missing_reaches_status_doctor_and_a_metric(node):
    for name in ("plain1", "claimed1"):
        node.path(f"/dev/{name}").unlink()
    status = wait_attention(node, "devices-missing", 2)
    assert {each["resource"] for each in status["attention"]} == DOORS.keys()
    resources = {each["name"]: each for each in status["nodes"][0]["resources"]}
    absent = resources["example.com/absent"]
    assert (absent["total"], absent["reason"]) == (0, "nothing matches /dev/absent")
    assert on_laptop(node, "doctor", "-o", "json").stdout.count("1 of the 2 healthy devices") == 2
    for service in DOORS.values():
        assert 'bayplan_attention{kind="devices-missing"} 1.0' in node.metrics(service)
    for name in ("plain1", "claimed1"):
        plug(node, name)
    wait_attention(node, "devices-missing", 0)


def test_every_service_starts_from_the_last_good_inventory(node):
    edit(node, INVENTORY.replace("resources:", "resorces:"))
    restart(node, SERVICES)
    for service in SERVICES:
        assert "bayplan_inventory_valid 0.0" in node.metrics(service)
    [item] = wait_attention(node, "inventory-refused", 1)["attention"]
    assert "did you mean 'resources'?" in item["message"]
    wait_offered(node)
    assert {held_by(node, name) for name in start_pods(node, "late").values()} <= NUMBERS.keys()


def test_a_pod_like_the_shipped_ones_sees_the_nodes_routes_and_drivers(sandbox):
    """They have no mount of the host's /proc, where the uplink and NVIDIA's GPUs are read."""
    service, access = (
        yaml.safe_load((BASE / name / "patch.yaml").read_text())["spec"]["template"]["spec"]
        for name in ("node-service", "device-access")
    )
    manifest = pod("like-them", **{key: service[key] for key in ("hostNetwork", "securityContext")})
    manifest["metadata"]["namespace"] = NAMESPACE
    manifest["spec"]["volumes"] = [each for each in access["volumes"] if each["name"] == "sys"]
    manifest["spec"]["containers"][0] |= {
        "securityContext": service["containers"][0]["securityContext"],
        "volumeMounts": [e for e in access["containers"][0]["volumeMounts"] if e["name"] == "sys"],
    }
    sandbox.run_pod(manifest)

    def inside(script):
        return sandbox.pod_exec("like-them", script, namespace=NAMESPACE)

    assert inside("stat -c %d:%i /host/sys") == inside("stat -c %d:%i /sys")
    script = "cut -f 1,2 /proc/1/net/route; stat -c %i /proc/driver"
    assert inside(script) == sandbox.run(["sh", "-c", script]).strip()
