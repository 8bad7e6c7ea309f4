"""Turning services off, uninstalling and installing again: real Helm and kubectl, and no nodes."""

import json
import os
import time

import pytest
import yaml

from bayplan.dra.publish.classes import NAMED_LABEL
from bayplan.sandbox import toolchain
from bayplan.sandbox.errors import SandboxError, run
from testkit.api_server import running_api_server
from testkit.controllers import running_controllers
from testkit.manifests import DEPLOY, helm, render, write_overlay
from testkit.sandbox import pod
from testkit.waiting import wait_for

NAMESPACE = "hardware"
DEVICES, CPUS = "devices.bayplan.dev", "cpus.bayplan.dev"
ALL = ["device-plugin", "dra-driver", "orm"]
CLAIMS = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims"
CRITICAL = {"scopeName": "PriorityClass", "operator": "In", "values": ["system-node-critical"]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Like GKE's, it admits a critical pod only to a namespace that has a quota for such pods."""
    limits = {
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "ResourceQuotaConfiguration",
        "limitedResources": [{"resource": "pods", "matchScopes": [CRITICAL]}],
    }
    admission = {
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "AdmissionConfiguration",
        "plugins": [{"name": "ResourceQuota", "configuration": limits}],
    }
    file = tmp_path_factory.mktemp("admission") / "config.json"
    file.write_text(json.dumps(admission))
    with running_api_server(arguments=[f"--admission-control-config-file={file}"]) as server:
        server.kubectl("create", "namespace", NAMESPACE)
        yield server


class Operator:
    def __init__(self, server, controllers, deploy):
        self.server, self.controllers, self.deploy = server, controllers, deploy

    def kubectl(self, *arguments):
        return self.server.kubectl(f"--namespace={NAMESPACE}", *arguments)

    def helm(self, *arguments):
        return helm(f"--namespace={NAMESPACE}", *arguments, kubeconfig=self.server.kubeconfig)

    def upgrade(self, *settings, flags=()):
        chosen = [f"--set={each}" for each in ("orm.enabled=true", *settings)]
        self.helm("upgrade", "--install", "bayplan", DEPLOY / "chart", *chosen, *flags)

    def apply(self, services=ALL):
        bases = [f"base/{name}" for name in ("common", *services)]
        overlay = write_overlay(self.deploy, "x", resources=bases, namespace=NAMESPACE)
        self.kubectl("apply", "--kustomize", overlay)
        return overlay

    def uninstall(self, *arguments):
        kubectl = toolchain.program("kubectl", kubernetes=toolchain.NEWEST_KUBERNETES)
        variables = {"PATH": f"{kubectl.parent}:{os.defpath}", "KUBECONFIG": self.server.kubeconfig}
        run([self.deploy / "uninstall", *arguments], env=variables | {"HOME": self.deploy.parent})

    def running(self):
        """The services that have DaemonSets. One that runs its clean-up instead is marked."""
        found = json.loads(self.kubectl("get", "daemonsets", "--output=json"))["items"]
        return [
            each["metadata"]["name"].removeprefix("bayplan-")
            + " --cleanup" * ("command" in each["spec"]["template"]["spec"]["containers"][0])
            for each in found
        ]

    def classes(self):
        found = self.server.read("/apis/resource.k8s.io/v1/deviceclasses")["items"]
        return [each["metadata"]["name"] for each in found]

    def hooks_left(self):
        kinds = "jobs,serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings"
        names = self.kubectl("get", kinds, "--output=name").split()
        return [name for name in names if name.endswith(("-turn-off", "-uninstall"))]

    def publish_classes(self):
        self.server.apply([device_class(d, f'device.driver == "{d}"') for d in (DEVICES, CPUS)])

    def hold(self, driver):
        request = {"name": "a", "exactly": {"deviceClassName": driver}}
        claim = {"metadata": {"name": "held"}, "spec": {"devices": {"requests": [request]}}}
        claim = self.server.call("POST", CLAIMS, claim).json()
        result = {"request": "a", "driver": driver, "pool": "a", "device": "a"}
        claim["status"] = {"allocation": {"devices": {"results": [result]}}}
        self.server.call("PUT", f"{CLAIMS}/held/status", claim).raise_for_status()

    def let_go(self):
        self.server.call("DELETE", CLAIMS)


def device_class(name, selector):
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "DeviceClass",
        "metadata": {"name": name, "labels": {"app.kubernetes.io/managed-by": "bayplan"}},
        "spec": {"selectors": [{"cel": {"expression": selector}}]},
    }


@pytest.fixture
def operator(server, deploy):
    with running_controllers(server, NAMESPACE) as controllers:
        operator = Operator(server, controllers, deploy)
        yield operator
    print(*controllers.logs)
    operator.let_go()
    operator.helm("uninstall", "bayplan", "--no-hooks", "--ignore-not-found")
    operator.kubectl("delete", "jobs", "--all")


def test_helm_turns_a_service_off_as_it_would_uninstall_it(operator):
    operator.upgrade()
    operator.publish_classes()
    operator.hold(DEVICES)
    with pytest.raises(SandboxError, match="Delete them first: default/held"):
        operator.upgrade("draDriver.enabled=false")
    assert (operator.running(), operator.controllers.cleaned) == (ALL, [])
    assert len(json.loads(operator.helm("history", "bayplan", "--output=json"))) == 1

    operator.upgrade("orm.enabled=false")
    assert (operator.running(), operator.controllers.cleaned) == (ALL[:2], ["orm"])
    assert operator.classes() == [DEVICES]

    operator.upgrade("orm.enabled=false")
    assert len(operator.controllers.logs) == 1, "an ordinary upgrade waits for no Job"


@pytest.mark.slow
def test_a_release_whose_uninstall_was_refused_can_be_upgraded(operator):
    operator.upgrade()
    operator.hold(CPUS)
    with pytest.raises(SandboxError, match="bayplan-uninstall"):
        operator.helm("uninstall", "bayplan")
    assert "Delete them first: default/held" in operator.controllers.logs[-1]
    assert [e["status"] for e in json.loads(operator.helm("list", "-o", "json"))] == ["deployed"]
    operator.upgrade("orm.podLabels.edit=b")
    assert (operator.running(), operator.controllers.cleaned) == (ALL, [])

    operator.let_go()
    operator.publish_classes()
    operator.helm("uninstall", "bayplan")
    assert (operator.running(), operator.controllers.cleaned, operator.classes()) == ([], ALL, [])
    assert json.loads(operator.helm("list", "-o", "json")) == []


@pytest.mark.slow
def test_a_rollback_cleans_up_after_the_service_that_it_takes_away(operator):
    operator.upgrade("orm.enabled=false")
    operator.upgrade()
    operator.hold(CPUS)
    with pytest.raises(SandboxError, match="bayplan-turn-off"):
        operator.helm("rollback", "bayplan", "1")
    assert operator.running() == ALL
    operator.let_go()
    operator.helm("rollback", "bayplan", "1")
    assert (operator.running(), operator.controllers.cleaned) == (ALL[:2], ["orm"])


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["helm", "script"])
def test_a_refused_removals_job_stays_for_its_log_until_an_uninstall_succeeds(operator, tool):
    operator.upgrade("orm.enabled=false")
    operator.upgrade()
    (manifest := operator.deploy / "release.yaml").write_text(
        operator.helm("get", "manifest", "bayplan")
    )
    operator.hold(CPUS)
    for refused in (["rollback", "bayplan", "1"], ["uninstall", "bayplan"]):
        with pytest.raises(SandboxError, match="Job"):
            operator.helm(*refused)
    assert operator.hooks_left() == ["job.batch/bayplan-turn-off", "job.batch/bayplan-uninstall"]
    lifetimes = operator.kubectl("get", "jobs", "-o=jsonpath={..ttlSecondsAfterFinished}")

    operator.let_go()
    if tool == "helm":
        operator.helm("uninstall", "bayplan")
    else:
        operator.uninstall(manifest)
    # With no garbage collector, a Job that was deleted without its pods would still be listed.
    assert (operator.running(), operator.hooks_left()) == ([], [])
    assert lifetimes.split() == ["86400", "86400"]


@pytest.mark.slow
def test_an_upgrade_brings_back_the_services_of_an_uninstall_that_timed_out(operator):
    operator.upgrade()
    operator.controllers.node_is_down = True
    with pytest.raises(SandboxError, match="bayplan-uninstall"):
        operator.helm("uninstall", "bayplan", "--timeout=15s")
    assert operator.running() == [f"{each} --cleanup" for each in ALL]
    operator.upgrade()
    assert operator.running() == ALL


def may_name_a_class(server, name):
    """Whether the driver may give a new class that extended resource name."""
    selector = (
        f'device.driver == "{DEVICES}" && device.attributes["{DEVICES}"].resource == "a.com/{name}"'
    )
    server.apply(device_class(name, selector))
    naming = {"metadata": {"labels": {NAMED_LABEL: "true"}}}
    naming["spec"] = {"extendedResourceName": f"a.com/{name}"}
    driver = f"--as=system:serviceaccount:{NAMESPACE}:bayplan-dra-driver"
    patch = ["patch", "deviceclass", name, "--type=merge", f"--patch={json.dumps(naming)}"]
    try:
        return bool(server.kubectl(*patch, driver, "--dry-run=server"))
    except SandboxError:
        return False
    finally:
        server.kubectl("delete", "deviceclass", name)


def test_a_resource_that_was_renamed_between_two_installs_gets_its_name(operator, server):
    for name, other in (("old", "new"), ("new", "old")):
        operator.upgrade(f"inventory.resources[0].name=a.com/{name},inventory.resources[0].count=1")
        wait_for(lambda: not may_name_a_class(server, other))  # noqa: B023
        wait_for(lambda: may_name_a_class(server, name))  # noqa: B023
        operator.helm("uninstall", "bayplan", "--no-hooks")
        time.sleep(1.5)  # The API server drops unused watches once a second, and gives no sign.


def test_a_node_service_is_admitted_where_critical_pods_need_a_quota(operator, server):
    operator.upgrade()
    for quota in json.loads(operator.kubectl("get", "resourcequotas", "-o", "json"))["items"]:
        # As the quota controller would.
        quota["status"] = {"hard": quota["spec"]["hard"], "used": {"pods": "0"}}
        path = f"/api/v1/namespaces/{NAMESPACE}/resourcequotas/{quota['metadata']['name']}/status"
        server.call("PUT", path, quota).raise_for_status()
    critical = pod("critical", priorityClassName="system-node-critical")
    critical["metadata"].pop("namespace", None)

    def create_in(namespace):
        return server.call("POST", f"/api/v1/namespaces/{namespace}/pods?dryRun=All", critical)

    assert "insufficient quota to match these scopes" in create_in("default").text
    wait_for(lambda: create_in(NAMESPACE).is_success)


def test_the_script_turns_off_a_service_that_was_dropped_from_an_overlay(operator):
    """After Helm's tests, since what kubectl applies here stays, and Helm would not own it."""
    operator.apply()
    operator.publish_classes()
    operator.hold(DEVICES)
    overlay = operator.apply(["device-plugin"])
    with pytest.raises(SandboxError, match="default/held"):
        operator.uninstall(overlay, "dra-driver")
    with pytest.raises(SandboxError, match="there is no service dra;"):
        operator.uninstall(overlay, "dra")
    with pytest.raises(SandboxError, match="is not a whole install"):
        operator.uninstall(DEPLOY / "base/orm")
    assert operator.running() == ALL

    operator.uninstall(overlay, "orm")
    assert (operator.running(), operator.controllers.cleaned) == (ALL[:2], ["orm"])
    assert operator.classes() == [DEVICES]
    assert "bayplan-orm" not in operator.kubectl("get", "daemonsets,serviceaccounts,clusterroles")


@pytest.mark.slow
def test_the_script_removes_all_but_the_policy_that_must_stay(operator):
    overlay = operator.apply()
    operator.publish_classes()
    keeper = "validatingadmissionpolicybindings/bayplan-keep-watching-configmaps"
    operator.kubectl("delete", "--ignore-not-found", keeper)
    # With no controller to empty it, the namespace would never go.
    objects = [each for (kind, _), each in render(overlay).items() if kind != "Namespace"]
    (manifest := overlay / "manifest.yaml").write_text(yaml.safe_dump_all(objects))
    operator.uninstall(manifest)
    assert (operator.running(), operator.classes()) == ([], [])
    assert operator.controllers.cleaned == ALL
    assert operator.kubectl("get", keeper)
