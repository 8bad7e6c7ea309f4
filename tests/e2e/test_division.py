"""Shares and pairs of a vendor's CDI devices, through the real kubelet and runtime."""

import json
import os
import stat
import subprocess
import sys

import pytest

from testkit.dra import inventory_text
from testkit.sandbox import IMAGE, pod, running_sandbox
from testkit.waiting import wait_for

pytestmark = pytest.mark.slow
GPU, NIC, PAIR = "example.com/gpu", "example.com/nic", "example.com/pair"
SHARE = f"{GPU}-10gi"
CARDS = {"name": GPU, "cdi": "example.com/card", "memory": "35Gi", "shares": ["10Gi"]}
INVENTORY = inventory_text(
    CARDS | {"env": {"CARD": "{id}"}, "onLoss": {"action": "evict", "after": "1s"}},
    {"name": NIC, "count": 1},
    {"name": PAIR, "together": [GPU, NIC]},
)


@pytest.fixture(scope="module")
def node():
    with running_sandbox(inventory=INVENTORY, services=["dra-driver", "podresources"]) as node:
        devices = []
        for name, minor in (("a", 3), ("b", 5)):
            os.mknod(node.path(f"/dev/card-{name}"), stat.S_IFCHR | 0o666, os.makedev(1, minor))
            edits = {"deviceNodes": [{"path": f"/dev/card-{name}"}]}
            devices.append({"name": name, "containerEdits": edits})
        spec = {"cdiVersion": "0.5.0", "kind": "example.com/card", "devices": devices}
        node.path("/run/cdi").mkdir(exist_ok=True)
        node.path("/run/cdi/cards.json").write_text(json.dumps(spec))
        yield node


def bayplan(node, *arguments):
    command = [sys.executable, "-m", "bayplan.cli", "sandbox", "exec", "--", "bayplan", *arguments]
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    environment = os.environ | {"BAYPLAN_SANDBOX_DIR": str(node.home), "PATH": path}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def until_figures(node, wanted):
    """`wanted` has each resource's total, held and free."""

    def matches():
        [status] = json.loads(bayplan(node, "status", "-o", "json").stdout)["nodes"]
        found = {r["name"]: (r["total"], r["held"], r["free"]) for r in status["resources"]}
        assert {name: found.get(name) for name in wanted} == wanted
        return True

    wait_for(matches, within=60)


def test_shares_and_a_pair_are_given_counted_explained_and_evicted(node):
    until_figures(node, {GPU: (2, 0, 2), SHARE: (6, 0, 6), PAIR: (1, 0, 1)})
    manifest = pod("shares", limits={SHARE: 2})
    side = {"name": "side", "image": IMAGE, "resources": {"limits": {SHARE: 1}}}
    manifest["spec"]["containers"].append(side)
    node.apply(
        {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": "job"},
            "spec": {"template": {"spec": manifest["spec"] | {"restartPolicy": "Never"}}},
        }
    )
    [first] = wait_for(lambda: node.get("pods")["items"])
    node.wait_running(name := first["metadata"]["name"])
    show = "echo $BAYPLAN_SHARE_BYTES /dev/card-*"
    assert node.pod_exec(name, show, container="main") == f"{20 << 30} /dev/card-a"
    assert node.pod_exec(name, show, container="side") == f"{10 << 30} /dev/card-a"

    node.run_pod(pod("pair", limits={PAIR: 1}))
    assert node.pod_exec("pair", "echo /dev/card-* $CARD") == "/dev/card-b b"
    until_figures(node, {GPU: (2, 0, 0), SHARE: (6, 3, 0), PAIR: (1, 1, 0), NIC: (1, 0, 0)})
    held = f'resource="{SHARE}"'
    wait_for(lambda: held in node.metrics("podresources").partition("bayplan_device_info{")[2])
    node.create_pod(pod("late", limits={SHARE: 1}))
    wait_for(lambda: SHARE in (said := bayplan(node, "explain", "late").stdout) and name in said)
    assert f"name one of {GPU}" in bayplan(node, "cordon", node.name, SHARE, "a").stderr

    node.path("/dev/card-a").unlink()
    wait_for(lambda: not node.read_pod(name), within=90)
    node.wait_running("pair")
    node.delete_pods("pair")
    wait_for(lambda: any(p["status"]["phase"] == "Running" for p in node.get("pods")["items"]))
