"""`bayplan explain` on pods that are really stuck, each in another way."""

import json

import pytest

from testkit.sandbox import pod, running_sandbox
from testkit.waiting import wait_for

pytestmark = pytest.mark.slow

GPU, CLASS = "example.com/gpu", "gpu.example.com"
INVENTORY = """\
apiVersion: bayplan.dev/v1alpha1
kind: Inventory
resources:
  - {name: example.com/gpu, paths: [/dev/random, /dev/urandom], expose: dra}
  - {name: example.com/slot, count: 40, expose: dra}
"""


@pytest.fixture(scope="module")
def sandbox():
    with running_sandbox(inventory=INVENTORY) as node:
        wait_for(lambda: len(node.get("deviceclasses")["items"]) >= 2)
        yield node


@pytest.fixture
def node(sandbox):
    yield sandbox
    kinds = "deploy,sts,pods,quota,resourceclaimtemplates,devicetaintrules"
    sandbox.kubectl("delete", kinds, "--all")


def explained(node, target, words):
    """Once the first obstacle has these words."""

    def story():
        found = json.loads(node.run(["bayplan", "explain", target, "-o", "json"]))
        assert words in "".join(found["obstacles"][:1]), found
        return found

    found = wait_for(story, within=90)
    print(node.run(["bayplan", "explain", target]))
    assert not any(each["fits"] for each in found["nodes"])
    return found


def limit(node, name, amount):
    node.kubectl("create", "quota", "team", f"--hard={name}={amount}")
    wait_for(lambda: node.get("quota", "team")["status"].get("used"))


def test_a_claim_that_a_quota_refuses(node):
    limit(node, f"{CLASS}.deviceclass.resource.k8s.io/devices", 1)
    spec = {"devices": {"requests": [{"name": "r", "exactly": {"deviceClassName": CLASS}}]}}
    spec["devices"]["requests"][0]["exactly"]["count"] = 2
    head = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate"}
    node.apply(head | {"metadata": {"name": "two"}, "spec": {"spec": spec}})
    node.create_pod(pod("p", resourceClaims=[{"name": "c", "resourceClaimTemplateName": "two"}]))
    (advice,) = explained(node, "p", "exceeded quota: team")["would_fit"]
    assert "describe quota team" in advice

    node.kubectl("delete", "quota", "team")
    node.kubectl("annotate", "pod", "p", "try=again")
    node.wait_running("p", within=120)
    assert json.loads(node.run(["bayplan", "explain", "p", "-o", "json"]))["obstacles"] == []


def test_more_than_32_devices(node):
    node.create_pod(pod("p", limits={"example.com/slot": 33}))
    explained(node, "p", "asks for 33 devices, and Kubernetes allows 32")


@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet"])
def test_replicas_that_a_quota_blocks(node, kind):
    limit(node, "requests.example.com/slot", 2)
    template = {"metadata": {"labels": {"app": "web"}}}
    template["spec"] = pod("web", limits={"example.com/slot": 1})["spec"]
    spec = {"replicas": 4, "selector": {"matchLabels": {"app": "web"}}, "template": template}
    node.apply({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": "web"}, "spec": spec})
    story = explained(node, f"{kind}/web", f"{kind} web cannot make its pods")
    assert "exceeded quota" in story["obstacles"][0]
    assert story["missing_pods"] + len(story["siblings"]) + 1 == 4


def test_a_container_that_cannot_open_a_device(node):
    volumes = [{"name": "d", "hostPath": {"path": "/dev/kmsg"}}]
    manifest = pod("p", limits={"cpu": 1}, command="head -c1 /dev/stick", volumes=volumes)
    manifest["spec"]["containers"][0]["volumeMounts"] = [{"name": "d", "mountPath": "/dev/stick"}]
    node.create_pod(manifest)
    explained(node, "p", "/dev/stick: Operation not permitted")
    wait_for(
        lambda: node.read_pod("p")["status"]["containerStatuses"][0]["restartCount"] > 1, within=60
    )
    story = explained(node, "p", "/dev/stick: Operation not permitted")
    assert (story["state"], story["decision"]) == ("CrashLoopBackOff", "")
    assert "hostPath" in story["would_fit"][0]


def test_a_taint_rule_and_a_priority_that_frees_nothing(node):
    node.run_pod(pod("holder", limits={GPU: 1}))
    spec = {"deviceSelector": {"pool": "sandbox"}, "taint": {"key": "k", "effect": "NoSchedule"}}
    head = {"apiVersion": "resource.k8s.io/v1", "kind": "DeviceTaintRule"}
    node.apply(head | {"metadata": {"name": "repair"}, "spec": spec})
    node.kubectl("create", "priorityclass", "urgent", "--value=1000")
    node.create_pod(pod("p", limits={GPU: 1}, priorityClassName="urgent"))
    story = explained(node, "p", "(DeviceTaintRule repair)")
    assert "priority of 1000 frees nothing" in story["obstacles"][1]
    node.kubectl("delete", "devicetaintrule", "repair")
    node.wait_running("p")


def test_a_pod_whose_driver_has_gone(node):
    node.run_pod(pod("p", limits={GPU: 1}))
    node.stop("dra-driver")
    try:
        node.kubectl("delete", "pod", "p", "--wait=false")
        story = explained(node, "p", "the driver devices.bayplan.dev is not running on sandbox")
        assert story["state"] == "Terminating"
    finally:
        node.start_service("dra-driver")
