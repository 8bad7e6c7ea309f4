"""Installs as the manual gives them, on two systemd nodes. The tests run in order."""

import json
import re
import shutil

import pytest
import yaml

from bayplan.common.version import VERSION
from bayplan.sandbox import toolchain
from bayplan.sandbox.errors import SandboxError
from bayplan.sandbox.options import DEMO, IMAGE, NAMESPACE, SERVICES
from testkit.deployment import DEMO_PODS, ROOT, deploying
from testkit.manifests import DEPLOY, by_kind_and_name
from testkit.sandbox import RUNTIME, pod
from testkit.waiting import wait_for

REGISTRY = "registry.example.com/you"
INVENTORY = (DEMO / "inventory.yaml").read_text()
STICK = "  - name: example.com/stick\n    paths: [/dev/ttyACM*]\n"
OTHER_SERVICES = ["orm", "podresources", "informer", "redis"]
READ_HOST = """\
import json, sys
from bayplan.hardware.host import Host
from bayplan.hardware.sources.uplink import uplinks
host = Host(sys.argv[1])
drivers = host.proc_names("/proc/tty"), host.proc_text("/proc/tty/drivers")
print(json.dumps([sorted(uplinks(host)), *drivers, host.names("/sys/class/net")]))
"""
pytestmark = pytest.mark.timeout(400)


@pytest.fixture(scope="module")
def deployment():
    """Each node has the images under the names that the README's `make push` gives them."""
    with deploying(nodes=2, cgroup_driver="systemd", logs="install") as deployment:
        names = {
            f"localhost/bayplan-{s}:test": f"{REGISTRY}/bayplan-{s}:{VERSION}" for s in SERVICES
        }
        names[IMAGE] = "docker.io/library/busybox:1.37"
        for old, new in names.items():
            deployment.node.tag_image(old, new)
        deployment.point_at(REGISTRY, VERSION)
        shutil.copytree(ROOT / "examples/install", deployment.deploy.parent / "examples/install")
        yield deployment


@pytest.fixture
def node(deployment):
    yield deployment.node
    deployment.keep_logs()
    deployment.namespace = NAMESPACE


def follow_the_readme(deployment, tool):
    section = (ROOT / "README.md").read_text().partition("## Install\n")[2].partition("\n## ")[0]
    [commands] = [c for c in re.findall(r"```sh\n(.*?)```", section, re.DOTALL) if tool in c]
    assert len(commands.replace("\\\n", "").splitlines()) <= 4
    node, helm = deployment.node, toolchain.program("helm").parent
    node.run(["sh", "-ec", f"cd {deployment.deploy.parent}; PATH=$PATH:{helm}\n{commands}"])
    deployment.wait_ended("first-device")
    assert node.kubectl("logs", "first-device") == "user 1000 opened /dev/net/tun\n"
    node.delete_pods("first-device")


def assert_healthy(deployment):
    def findings():
        return json.loads(deployment.bayplan("doctor", "--all-nodes", "--strict", "-o", "json"))

    checked = [
        each["check"] for each in wait_for(findings, within=60)["findings"] if each["level"] == "ok"
    ]
    assert ("cdi" if RUNTIME == "containerd" else "nri") in checked  # CRI-O always has CDI.


def cdi_specs(node):
    return [spec.name for each in node.nodes for spec in each.path("/run/cdi").iterdir()]


def assert_nothing_is_left(deployment):
    deployment.wait_gone()
    node = deployment.node
    assert node.get("resourceslices,deviceclasses")["items"] == []
    kinds = "clusterroles,clusterrolebindings,priorityclasses,validatingadmissionpolicies"
    left = re.findall(r"bayplan\S*", node.kubectl("get", kinds, "--output=name"))
    assert left == ["bayplan-keep-watching-configmaps"]
    assert cdi_specs(node) == []


def test_the_readmes_install_by_kustomize(deployment, node):
    follow_the_readme(deployment, "apply -k")
    node.run_pod(pod("holder", limits={"example.com/tun": "1"}))
    [device] = wait_for(lambda: deployment.holders().get("holder", {}).get("devices"))
    assert device["resource"] == "example.com/tun"
    assert_healthy(deployment)
    discovered = yaml.safe_load(deployment.bayplan("discover", "--node=sandbox-2"))
    assert "example.com/tun" in [each["name"] for each in discovered["resources"]]


@pytest.mark.parametrize("service", ["device-plugin", "dra-driver"])
def test_a_device_service_reads_its_nodes_drivers_and_routes(service, deployment, node):
    """They tell a GPU's place and the uplink. Both are in /proc, which the pods do not mount."""
    for own in deployment.pods(f"bayplan-{service}"):
        on_the_node = node.on(own["spec"]["nodeName"]).run(["python", "-c", READ_HOST, "/"])
        assert all(json.loads(on_the_node))
        in_the_pod = ["exec", own["metadata"]["name"], "--", "/opt/bayplan/bin/python"]
        assert deployment.kubectl(*in_the_pod, "-c", READ_HOST, "/host") == on_the_node


def test_uninstalling_the_overlay_leaves_nothing(deployment, node):
    assert cdi_specs(node)
    deployment.uninstall("overlays/devices-only")
    assert node.pod_exec("holder", "stat -c %t:%T /dev/net/tun") == "a:c8"
    node.delete_pods("holder")
    assert_nothing_is_left(deployment)


@pytest.mark.slow
def test_the_full_overlay_from_ones_own_repository(deployment, node):
    repository = deployment.deploy.parent / "own"
    repository.mkdir()
    (repository / "inventory.yaml").write_text(INVENTORY + STICK)
    inventory = {"name": "bayplan-inventory", "behavior": "replace", "files": ["inventory.yaml"]}
    overlay = {
        "resources": ["../deploy/overlays/full"],
        "namespace": "hardware",
        "images": [
            {"name": f"bayplan-{s}", "newName": f"localhost/bayplan-{s}", "newTag": "test"}
            for s in SERVICES
        ],
        "configMapGenerator": [inventory | {"namespace": NAMESPACE}],
    }
    (repository / "kustomization.yaml").write_text(json.dumps(overlay))
    deployment.namespace = "hardware"
    shutil.copy(DEPLOY / "images/kustomization.yaml", deployment.deploy / "images")
    deployment.install(repository)
    deployment.run_the_demo()

    node.on("sandbox-2").run(["mknod", "/dev/ttyACM0", "c", "1", "5"])
    assert (
        node.run_pod(pod("stick", limits={"example.com/stick": "1"}))["spec"]["nodeName"]
        == "sandbox-2"
    )
    assert node.pod_exec("stick", "stat -c %t:%T /dev/ttyACM0") == "1:5"
    wait_for(lambda: deployment.holders().get("stick", {}).get("devices"), within=60)
    assert {each["node"] for each in deployment.holders().values()} == {"sandbox", "sandbox-2"}

    assert "created" not in node.kubectl("apply", "--kustomize", repository)
    node.delete_pods("stick", *DEMO_PODS)
    wait_for(lambda: not any(each.get("status") for each in node.get("resourceclaims")["items"]))
    deployment.uninstall(repository)
    deployment.point_at(REGISTRY, VERSION)
    assert_nothing_is_left(deployment)


@pytest.fixture(scope="module")
def installed_by_helm(deployment):
    follow_the_readme(deployment, "helm install")


@pytest.mark.usefixtures("installed_by_helm")
def test_the_readmes_install_by_helm(deployment, node):
    assert "STATUS: deployed" in deployment.helm("status", "bayplan")


@pytest.mark.slow
@pytest.mark.usefixtures("installed_by_helm")
def test_a_helm_upgrade_adds_the_other_services_and_a_second_changes_nothing(deployment, node):
    deployment.inventory.write_text(INVENTORY)
    upgrade = ["upgrade", "bayplan", deployment.deploy / "chart", "--reuse-values"]
    upgrade += [f"--set={name}.enabled=true" for name in OTHER_SERVICES]
    upgrade += [f"--set-file=inventory={deployment.inventory}"]
    deployment.helm(*upgrade)
    deployment.wait_for_workloads(by_kind_and_name(deployment.helm("get", "manifest", "bayplan")))
    deployment.run_the_demo()

    def made():
        kinds = "secret/bayplan-redis-informer secret/bayplan-informer-tls configmap/bayplan-ca"
        filled = json.loads(deployment.kubectl("get", *kinds.split(), "-o", "json"))["items"]
        workloads = deployment.kubectl("get", "jobs,daemonsets,deployments", "-o", "json")
        versions = [
            (e["metadata"]["uid"], e["metadata"]["generation"])
            for e in json.loads(workloads)["items"]
        ]
        return [each["data"] for each in filled], versions

    before = made()
    deployment.helm(*upgrade)
    assert made() == before


@pytest.mark.slow
def test_helm_removes_no_driver_under_claims_and_gives_the_cpus_back(deployment, node):
    with pytest.raises(SandboxError, match="default/tun"):
        deployment.helm("uninstall", "bayplan")
    pinned, shared = deployment.cpus_of("pinned-pod"), deployment.cpus_of("plugin-pod")
    assert pinned.isdisjoint(shared)
    assert "STATUS: deployed" in deployment.helm("status", "bayplan")

    upgrade = ["upgrade", "bayplan", deployment.deploy / "chart", "--reuse-values"]
    with pytest.raises(SandboxError, match="default/tun"):
        deployment.helm(*upgrade, "--set=draDriver.enabled=false")
    deployment.helm(*upgrade, "--set=orm.enabled=false")
    assert deployment.cpus_of("pinned-pod") == deployment.cpus_of("plugin-pod") == pinned | shared
    assert_healthy(deployment)
    assert not deployment.holders().get("pinned-pod", {}).get("cpus")
    deployment.helm(*upgrade, "--set=orm.enabled=true")
    deployment.wait_rolled_out("DaemonSet", "bayplan-orm")
    node.delete_pods("pinned-pod")  # An install moves no running container.
    deployment.run_the_demo()

    node.delete_pods("claim-pod")
    wait_for(lambda: not any(each.get("status") for each in node.get("resourceclaims")["items"]))
    deployment.helm("uninstall", "bayplan")
    assert deployment.cpus_of("pinned-pod") == deployment.cpus_of("plugin-pod") == pinned | shared
    assert_nothing_is_left(deployment)
    wait_for(lambda: not deployment.kubectl("get", "jobs,pods", "--output=name").strip())


@pytest.mark.slow
def test_doctor_finds_nothing_to_warn_of_on_the_full_overlay_as_shipped(deployment, node):
    node.kubectl("delete", "pods", "--all")
    node.kubectl("delete", "namespace", NAMESPACE, "--ignore-not-found")
    shutil.copy(DEPLOY / "inventory/inventory.yaml", deployment.inventory)
    deployment.install("overlays/full")
    assert_healthy(deployment)
