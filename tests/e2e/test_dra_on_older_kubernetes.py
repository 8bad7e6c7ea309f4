"""A real pod gets its device from older releases, each with its own DRA."""

import os
from pathlib import Path

import pytest

from bayplan.sandbox.services import http_port
from testkit.dra import inventory_text
from testkit.sandbox import pod, running_sandbox
from testkit.waiting import wait_for

EXAMPLES = Path(__file__).parents[2] / "examples/dra"
INVENTORY = inventory_text(
    {"name": "example.com/other", "count": 3},
    {
        "name": "example.com/nic",
        "paths": [{"path": "/dev/zero", "containerPath": "/dev/nic"}],
        "attributes": {"pcieRoot": "pci0000:80", "lanes": 8, "fast": True},
    },
)
READ_DEVICE = "head -c 3 /dev/nic | wc -c"
pytestmark = pytest.mark.slow


@pytest.fixture
def node(version):
    with running_sandbox(inventory=INVENTORY, services=["dra-driver"], kubernetes=version) as node:
        yield node


def claim_and_pod(name, api="v1beta1"):
    wanted = {"deviceClassName": "nic.example.com"}
    requests = [{"name": "r"} | (wanted if api == "v1beta1" else {"exactly": wanted})]
    claim = {
        "apiVersion": f"resource.k8s.io/{api}",
        "kind": "ResourceClaim",
        "metadata": {"name": name},
        "spec": {"devices": {"requests": requests}},
    }
    return [claim, pod(name, claims=[name])]


@pytest.mark.parametrize(("version", "registrations"), [("1.32.3", 2), ("1.33.4", 1)])
def test_the_beta_api_also_after_a_rolling_update(node, registrations):
    node.start_service("dra-driver", "--instance-id=second", alias="second")
    node.stop("dra-driver")
    # Kubelet 1.32 forgets the driver when either instance leaves.
    wait_for(lambda: node.logs("second").count("registered with kubelet") == registrations)
    node.apply(claim_and_pod("nic"))
    node.wait_running("nic")
    assert node.pod_exec("nic", READ_DEVICE) == "3"
    node.delete_pods("nic")
    assert not os.listdir(node.path("/run/cdi"))


def test_on_1_34_with_consumable_capacity_every_replica_serves_a_pod():
    """Its scheduler mishandles shareable devices, so each replica is an entry."""
    with running_sandbox(
        inventory=inventory_text({"name": "example.com/nic", "count": 2, "replicas": 2}),
        services=["dra-driver"],
        kubernetes="1.34.3",
        feature_gates={"DRAConsumableCapacity": True},
    ) as node:
        wait_for(lambda: node.get("deviceclasses")["items"])
        names = [f"nic-{number}" for number in range(4)]
        node.apply([each for name in names for each in claim_and_pod(name, "v1")])
        for name in names:
            node.wait_running(name)
        claims = node.get("resourceclaims")["items"]
        results = [each["status"]["allocation"]["devices"]["results"][0] for each in claims]
        assert len({each["device"] for each in results}) == 4


@pytest.mark.parametrize("version", ["1.30.3"])
def test_kubernetes_1_30(node):
    wait_for(lambda: node.get("resourceslices")["items"])
    node.apply((EXAMPLES / "kubernetes-1.30.yaml").read_text())
    node.wait_running("nic")
    assert node.pod_exec("nic", READ_DEVICE) == "3"
    node.delete_pods("nic")
    assert not os.listdir(node.path("/run/cdi"))

    node.stop("kubelet")
    node.start_service("dra-driver", "--cleanup", wait=False)
    wait_for(lambda: not node.get("resourceslices")["items"])


@pytest.fixture
def unfit_node(version, dra):
    gates = {"DynamicResourceAllocation": dra}
    with running_sandbox(services=["dra-driver"], kubernetes=version, feature_gates=gates) as node:
        yield node


@pytest.mark.parametrize(
    ("version", "dra", "advice"),
    [("1.31.4", True, "upgrade to 1.32"), ("1.32.3", False, "DRA is off")],
)
def test_a_cluster_without_usable_dra_is_told_so(unfit_node, advice):
    unfit_node.inventory.write_text(INVENTORY)
    wait_for(lambda: not unfit_node.fetch(http_port(unfit_node, "dra-driver"), "/readyz"))
    assert advice in unfit_node.logs("dra-driver")
