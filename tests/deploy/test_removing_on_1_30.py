"""Kubernetes 1.30 writes a claim's allocation in another form, and has no DeviceClasses."""

import os
import subprocess
import sys

import pytest

from bayplan.sandbox import toolchain
from testkit.api_server import running_api_server
from testkit.manifests import DEPLOY

pytestmark = pytest.mark.slow
VERSION = "1.30.3"
CLAIMS = "/apis/resource.k8s.io/v1alpha2/namespaces/default/resourceclaims"
OVERLAY = DEPLOY / "services/dra-driver"
HOOK = [sys.executable, "-m", "bayplan.dra.uninstall", "--namespace=bayplan-system", "--patch=[]"]


@pytest.fixture(scope="module")
def server():
    with running_api_server(kubernetes=VERSION) as server:
        server.kubectl("apply", "--kustomize", OVERLAY)
        claim = {"metadata": {"name": "held"}, "spec": {"resourceClassName": "nic"}}
        claim = server.call("POST", CLAIMS, claim).json()
        data = {"nodeName": "a", "results": [{"namedResources": {"name": "a"}}]}
        handle = {"driverName": "devices.bayplan.dev", "structuredData": data}
        claim["status"] = {"driverName": handle["driverName"]}
        claim["status"]["allocation"] = {"resourceHandles": [handle]}
        server.call("PUT", f"{CLAIMS}/held/status", claim).raise_for_status()
        yield server


@pytest.mark.parametrize(
    "command",
    [[*HOOK, "--service=dra-driver"], [DEPLOY / "uninstall", OVERLAY]],
    ids=["the chart's hook", "the script"],
)
def test_the_driver_is_not_removed_under_a_claim(server, command, tmp_path):
    kubectl = toolchain.program("kubectl", kubernetes=VERSION)
    variables = {"PATH": f"{kubectl.parent}:{os.defpath}", "KUBECONFIG": server.kubeconfig}
    variables["HOME"] = tmp_path
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=20)
    assert done.returncode
    assert done.stderr.split()[-4:] == ["Delete", "them", "first:", "default/held"]
