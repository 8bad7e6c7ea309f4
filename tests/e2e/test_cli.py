"""status, explain and doctor on a real node: from a laptop, on the node, and with things broken."""

import json
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from bayplan.hardware.topology import read_machine
from bayplan.sandbox import boot
from bayplan.sandbox.options import NAMESPACE
from bayplan.sandbox.pki import write_kubeconfig
from testkit.laptop import laptop_command, on_laptop, publish_service
from testkit.manifests import DEPLOY
from testkit.sandbox import RUNTIME, pod, running_sandbox
from testkit.waiting import wait_for
from testkit.whole_node import EXCLUSIVE_CPU, INVENTORY, RESERVED_CPUS, WHOLE_CPU, run_holder

pytestmark = pytest.mark.skipif(not RESERVED_CPUS, reason="an exclusive CPU needs two")

DEVICES_ONLY = "elsewhere"
ONE_NUMA_NODE = len(read_machine(Path("/")).numa_nodes) == 1
"""Every device is then on it."""
MORE_RESOURCES = """\
  - {name: example.com/stick, paths: [/dev/random], expose: dra, attributes: {model: small}}
  - {name: example.com/claimed, paths: [/dev/urandom], expose: dra, extendedResource: false}
"""


@pytest.fixture(scope="module")
def node():
    with running_sandbox(
        inventory=INVENTORY + MORE_RESOURCES,
        service_arguments={"informer": ["--kubelet-sync-interval=200ms"]},
    ) as node:
        publish_informer(node)
        publish_device_services(node)
        node.holder = run_holder(node, "holder")
        yield node


def publish_informer(node):
    """Here it is a process, which a forward to any pod on the node's network will reach."""
    authority = f"--from-file=ca.crt={node.pki}/ca.crt"
    node.kubectl("create", "configmap", "-n", NAMESPACE, "bayplan-ca", authority)
    front = pod("informer", hostNetwork=True, serviceAccountName="bayplan-informer")
    labels = {"app.kubernetes.io/name": "bayplan-informer"}
    front["metadata"] |= {"namespace": NAMESPACE, "labels": labels}
    node.run_pod(front)
    node.kubectl("wait", "-n", NAMESPACE, "--for=condition=Ready", "pod/informer")


def publish_device_services(node):
    """To the command, this namespace looks like the overlay devices-only: two services' pods."""
    node.kubectl("create", "namespace", DEVICES_ONLY)
    node.kubectl("create", "serviceaccount", "-n", DEVICES_ONLY, "bayplan-cli")
    for account, role in {
        "bayplan-cli": "bayplan-reader",
        **{name: name for name in ("bayplan-device-plugin", "bayplan-dra-driver")},
    }.items():
        binding = [f"--clusterrole={role}", f"--serviceaccount={DEVICES_ONLY}:{account}"]
        node.kubectl("create", "clusterrolebinding", f"{DEVICES_ONLY}-{account}", *binding)
    for service in ("device-plugin", "dra-driver"):
        for each in yaml.safe_load_all((DEPLOY / f"base/{service}/rbac.yaml").read_text()):
            if each["kind"] in ("Role", "RoleBinding"):
                node.apply(json.dumps(each).replace(NAMESPACE, DEVICES_ONLY))
        node.kubectl("create", "serviceaccount", "-n", DEVICES_ONLY, f"bayplan-{service}")
        publish_service(node, service, DEVICES_ONLY)


def with_no_informer(node, *arguments, kubeconfig=None):
    return on_laptop(node, *arguments, kubeconfig=kubeconfig, namespace=DEVICES_ONLY)


def with_only_sockets(node, *arguments):
    return inside(node, "env", "-u", "KUBECONFIG", "bayplan", *arguments)


def on_node(node, *arguments):
    return inside(node, "bayplan", *arguments)


def inside(node, *command):
    return subprocess.run(node.entering(command), capture_output=True, text=True)


def data(place, node, *arguments):
    done = place(node, *arguments, "-o", "json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("place", [on_laptop, with_only_sockets])
def test_status_and_explain_tell_what_the_container_really_has(node, place):
    allowed = node.pod_exec("holder", "grep Cpus_allowed_list /proc/self/status | cut -f2")
    assert allowed == str(EXCLUSIVE_CPU)

    def holder():
        (shown,) = data(place, node, "status", "-n", "default")["nodes"]
        held = {each["name"]: each["containers"][0] for each in shown["pods"]}.get("holder")
        assert held
        assert (shown["name"], held["cpus"]) == ("sandbox", [EXCLUSIVE_CPU])
        assert [d["resource"] for d in held["devices"]] == ["example.com/zero", "example.com/full"]
        return held

    held = wait_for(holder)
    picture = place(node, "status", "sandbox").stdout
    assert "reports: fresh" in picture
    assert "default/holder" in picture
    assert all(f"{device['physical_id']}:" in picture for device in held["devices"])

    story = place(node, "explain", "holder").stdout
    for expected in ("cpu 1", f"exclusive CPU {EXCLUSIVE_CPU}", "through claim full", "Because"):
        assert expected in story
    where = "node 0" if ONE_NUMA_NODE else "no particular node"
    assert f"its example.com/full full is on {where}" in story
    assert story.endswith(f"Trace id: {node.holder['metadata']['uid'].replace('-', '')}\n")


def test_with_no_informer_or_podresources_a_laptop_still_learns_who_holds_what(node):
    answer = data(with_no_informer, node, "status", "-n", "default")
    (shown,) = answer["nodes"]
    assert (answer["attention"], shown["ready"]) == ([], True)
    assert shown["reports"]["podresources"] == "not-deployed"
    held = {each["name"]: (each["held"], each["total"]) for each in shown["resources"]}
    assert (held["example.com/zero"], held["example.com/stick"]) == ((1, 1), (0, 1))
    (container,) = next(each for each in shown["pods"] if each["name"] == "holder")["containers"]
    assert [device["physical_id"] for device in container["devices"]] == ["zero", "full"]
    assert f"example.com/full full{' on NUMA node 0' * ONE_NUMA_NODE}, through claim full" in (
        with_no_informer(node, "explain", "holder").stdout
    )
    done = with_no_informer(node, "doctor", "--strict")
    assert done.returncode == 0, done.stdout + done.stderr


def explained(place, node, target, words):
    def story():
        found = data(place, node, "explain", target)
        assert any(words in obstacle for obstacle in found["obstacles"]), found
        return found

    return wait_for(story, within=60)


def test_a_pod_at_the_wrong_door_starts_with_the_claim_that_explain_prints(node):
    node.create_pod(pod("wrong-door", limits={"example.com/claimed": 1}))
    (manifest,) = explained(with_no_informer, node, "wrong-door", "at the wrong door")["manifests"]
    findings = data(with_no_informer, node, "doctor")["findings"]
    (finding,) = (each for each in findings if each["check"] == "doors")
    assert finding["message"].startswith("default/wrong-door: it asks for example.com/claimed")
    assert manifest.strip() in finding["fix"]

    node.apply(manifest)
    in_spec, in_container = (
        yaml.safe_load(line.split(": ", 1)[1]) for line in manifest.splitlines()[-2:]
    )
    mended = pod("right-door", **in_spec)
    mended["spec"]["containers"][0] |= in_container
    node.run_pod(mended)
    node.delete_pods("wrong-door", "right-door")


def test_a_selector_that_matches_nothing_is_named(node):
    selector = {"cel": {"expression": 'device.attributes["devices.bayplan.dev"].model == "big"'}}
    asked = {"deviceClassName": "stick.example.com", "selectors": [selector]}
    claim = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim"}
    spec = {"devices": {"requests": [{"name": "r", "exactly": asked}]}}
    node.apply(claim | {"metadata": {"name": "picky"}, "spec": spec})
    node.create_pod(pod("picky", claims=["picky"]))
    explained(on_laptop, node, "picky", 'of class stick.example.com; model is "small"')
    node.delete_pods("picky")


def test_explain_says_what_is_in_the_way(node):
    node.create_pod(pod("refused", limits=WHOLE_CPU))
    node.create_pod(pod("pending", limits={"example.com/zero": 1}))

    def refused(place):
        story = data(place, node, "explain", "refused")
        assert story["state"] == "Refused"
        return story

    story = wait_for(lambda: refused(with_only_sockets))
    assert "0 free" in story["obstacles"][0]
    assert story["obstacles"][1] == f"exclusive CPUs are held by default/holder ({EXCLUSIVE_CPU})"
    assert story["would_fit"] == ["fewer pods holding exclusive CPUs or memory"]
    assert wait_for(lambda: refused(on_laptop))["obstacles"] == story["obstacles"]

    (item,) = data(on_laptop, node, "status")["attention"]
    assert (item["kind"], item["pod"]) == ("pod-refused", "default/refused")

    story = data(on_laptop, node, "explain", "pending")
    assert "Insufficient example.com/zero" in story["obstacles"][1]
    assert data(with_no_informer, node, "explain", "pending")["obstacles"] == story["obstacles"]
    assert "free is 0 of 1, on sandbox; held by default/holder (1)" in story["obstacles"][0]
    assert story["would_fit"] == ["the same request, once sandbox has 1 free"]
    node.delete_pods("refused", "pending")


def test_the_documented_rights_are_enough_and_a_lack_is_named(node):
    def create(*arguments):
        node.kubectl("create", "-n", NAMESPACE, *arguments)

    create("serviceaccount", "bayplan-visitor")
    user = {"token": node.cluster.token("visitor")}
    visitor = write_kubeconfig(
        node.pki / "visitor.kubeconfig", server=node.cluster.server, pki=node.pki, user=user
    )
    refused = on_laptop(node, "status", kubeconfig=visitor)
    assert refused.returncode == 1
    assert 'cannot list resource "pods"' in refused.stderr

    account = f"--serviceaccount={NAMESPACE}:bayplan-visitor"
    for name, rule in {
        "replicas": "--verb=list --resource=pods",
        "forward": "--verb=get,create --resource=pods/portforward",
        "authority": "--verb=get --resource=configmaps --resource-name=bayplan-ca",
        "token": "--verb=create --resource=serviceaccounts/token --resource-name=bayplan-cli",
    }.items():
        create("role", name, *rule.split())
        create("rolebinding", name, f"--role={name}", account)
    wait_for(lambda: "holder" in on_laptop(node, "status", kubeconfig=visitor).stdout)

    for name, rule in {
        "replicas": "--verb=list --resource=pods",
        "token": "--verb=create --resource=serviceaccounts/token --resource-name=bayplan-cli",
        "forward": "--verb=get,create --resource=pods/portforward",
    }.items():
        refused = with_no_informer(node, "status", kubeconfig=visitor)
        assert refused.returncode == 1
        assert rule.split("--resource=")[1].split()[0] in refused.stderr
        node.kubectl("create", "-n", DEVICES_ONLY, "role", name, *rule.split())
        node.kubectl("create", "-n", DEVICES_ONLY, "rolebinding", name, f"--role={name}", account)
    wait_for(lambda: "holder" in with_no_informer(node, "status", kubeconfig=visitor).stdout)


def test_a_watch_from_a_laptop_outlives_the_informer(node, tmp_path):
    shown = tmp_path / "shown"
    command = laptop_command(node, "status", "--watch", "-o", "wide")
    with shown.open("w") as output, subprocess.Popen(command, stdout=output) as watch:
        try:
            wait_for(lambda: "holder" in shown.read_text())
            boot.restart(node, "informer")
            node.create_pod(pod("newcomer"))
            wait_for(lambda: "newcomer" in shown.read_text(), within=60)
        finally:
            watch.kill()


def faults(node, *arguments, place=on_node):
    """By check. Each has a fix, and any makes the exit status 1."""
    done = place(node, "doctor", "-o", "json", *arguments)
    assert done.stdout, done.stderr
    found = [each for each in json.loads(done.stdout)["findings"] if each["level"] == "fault"]
    assert done.returncode == bool(found)
    assert all(each["fix"] for each in found)
    return {
        check: " ".join(f"{e['message']}: {e['fix']}" for e in found if e["check"] == check)
        for check in {each["check"] for each in found}
    }


def wait_for_fault(node, check, words, *arguments, place=on_node):
    def reported():
        found = faults(node, *arguments, place=place)
        assert words in found.get(check, ""), found
        return found

    return wait_for(reported, within=60)


def wait_for_health(node, place=on_node):
    def healthy():
        assert faults(node, place=place) == {}
        return True

    wait_for(healthy, within=60)


@contextmanager
def stopped(node, daemon):
    node.stop(daemon)
    try:
        yield
    finally:
        boot.restart(node, daemon)


@contextmanager
def reconfigured(node, daemon, file, change):
    """Kubelet refuses a checkpoint from another CPU policy, so that goes each time."""

    def restart_with(text):
        with stopped(node, daemon):
            (node.home / file).write_text(text)
            if daemon == "kubelet":
                node.path("/var/lib/kubelet/cpu_manager_state").unlink(missing_ok=True)

    original = (node.home / file).read_text()
    restart_with(change(original))
    try:
        yield
    finally:
        restart_with(original)


def kubelet_with(node, **settings):
    return reconfigured(
        node, "kubelet", "kubelet.json", lambda text: json.dumps(json.loads(text) | settings)
    )


@pytest.mark.parametrize("place", [on_node, on_laptop, with_only_sockets])
def test_doctor_finds_no_fault_in_a_sound_node(node, place):
    wait_for_health(node, place)


def test_doctor_with_a_right_taken_away(node):
    node.kubectl("delete", "clusterrolebinding", "bayplan-podresources")
    try:
        wait_for_fault(node, "rbac", "may not act as its node, list pods", place=on_laptop)
    finally:
        node.cluster.grant_rights(["podresources"])


def test_doctor_with_a_crd_of_another_version(node):
    name = "nodeslos.slo.koordinator.sh"
    version = {"name": "v2", "served": True, "storage": True}
    node.apply(
        {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": name},
            "spec": {
                "group": "slo.koordinator.sh",
                "scope": "Cluster",
                "names": {"plural": "nodeslos", "kind": "NodeSLO"},
                "versions": [version | {"schema": {"openAPIV3Schema": {"type": "object"}}}],
            },
        }
    )
    try:
        wait_for_fault(node, "crds", f"{name} is served as v2", place=on_laptop)
    finally:
        node.kubectl("delete", "crd", name)


def test_doctor_without_redis(node):
    with stopped(node, "redis"):
        wait_for_fault(node, "redis", "Redis does not answer", "--redis-url=redis://127.0.0.1")


def test_doctor_and_status_with_a_service_stopped(node):
    with stopped(node, "dra-driver"):
        assert "dra-driver has stopped reporting" in faults(node)["services"]
        assert "STALE: dra-driver" in with_only_sockets(node, "status").stdout
        (item,) = data(with_no_informer, node, "status")["attention"]
        assert item["message"].startswith("dra-driver gives no report: ")


@pytest.mark.skipif(RUNTIME != "containerd", reason="CRI-O cannot turn CDI off")
def test_doctor_with_nri_and_cdi_turned_off(node):
    def turned_off(text):
        text = text.replace("enable_cdi = true", "enable_cdi = false")
        return text.replace("disable = false", "disable = true")

    with reconfigured(node, "containerd", "containerd.toml", turned_off):
        assert "disable = false" in wait_for_fault(node, "cdi", "enable_cdi = true")["nri"]
        wait_for_fault(node, "nri", "the ORM has no NRI connection", place=on_laptop)


def test_doctor_with_kubelet_stopped_or_elsewhere(node):
    assert "--root-dir" in faults(node, "--kubelet-dir=/var/lib/elsewhere")["kubelet-folders"]
    with stopped(node, "kubelet"):
        assert "kubelet.sock" in faults(node)["kubelet-folders"]
        # As the node controller would, a minute from now.
        silence = {"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}
        node.kubectl("patch", "node/sandbox", "--subresource=status", "-p", json.dumps(silence))
        assert faults(node, place=with_no_informer).keys() == {"nodes"}


def test_doctor_with_kubelet_reserving_the_orms_cpu(node):
    with kubelet_with(node, reservedSystemCPUs=str(EXCLUSIVE_CPU)):
        boot.restart(node, "informer")  # It would read the configuration again in five minutes.
        wait_for_fault(node, "reserved-cpus", f"CPUs {EXCLUSIVE_CPU}, which kubelet reserves")


def test_doctor_with_kubelets_own_cpu_manager(node):
    with kubelet_with(node, cpuManagerPolicy="static", reservedSystemCPUs=str(RESERVED_CPUS[0])):
        wait_for_fault(node, "kubelet-policies", "is static", place=with_only_sockets)


def test_doctor_is_content_once_all_is_mended(node):
    boot.restart(node, "informer")
    wait_for_health(node)
