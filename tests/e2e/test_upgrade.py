"""Pods that started under the release's services keep everything under this checkout's."""

import json
import re

import pytest

from bayplan.sandbox import services
from bayplan.sandbox.options import SERVICES
from bayplan.sandbox.sandbox import Sandbox
from testkit.release import released_python_path, released_tree
from testkit.sandbox import pod, running_sandbox
from testkit.waiting import stays, wait_for
from testkit.whole_node import EXCLUSIVE_CPU, INVENTORY, RESERVED_CPUS, WHOLE_CPU, run_holder

pytestmark = pytest.mark.skipif(not RESERVED_CPUS, reason="an exclusive CPU needs two")
CPUS_ALLOWED = "grep Cpus_allowed_list /proc/self/status | cut -f2"


def start_the_release(node):
    base = released_tree() / "deploy/base"
    files = [base / "common/namespace.yaml", *(base / name / "rbac.yaml" for name in SERVICES)]
    node.apply("\n---\n".join(file.read_text() for file in files))
    variables = {"PYTHONPATH": released_python_path(), "BAYPLAN_REDIS_URL": "redis://127.0.0.1"}
    with pytest.MonkeyPatch.context() as patch:

        def spawn(view, name, command, env=None):
            released = variables if name in SERVICES else {}
            Sandbox.spawn(view, name, command, (env or {}) | released)

        patch.setattr(type(node), "spawn", spawn)
        for service in SERVICES:
            services.start_service(node, service, node.inventory)
    for service in SERVICES:
        node.wait_ready(service)
    assert re.search(r'"version": ?"0.1.0"', (node.home / "logs/orm.log").read_text())


def holdings(node):
    [shown] = json.loads(node.run(["bayplan", "status", "-o", "json"]))["nodes"]
    return {
        each["name"]: (
            container["cpus"],
            sorted((d["resource"], d["id"]) for d in container["devices"]),
        )
        for each in shown["pods"]
        for container in each["containers"]
        if container["cpus"] or container["devices"]
    }


@pytest.fixture(scope="module")
def upgraded():
    with running_sandbox(
        inventory=INVENTORY, services=[], cgroup_driver="systemd", logs="upgrade"
    ) as node:
        start_the_release(node)
        node.run_pod(pod("shared"))
        holder = run_holder(node, "holder")
        wait_for(lambda: len(holdings(node).get("holder", ([], []))[1]) == 2)
        before = wait_for(lambda: (held := holdings(node))["holder"][0] and held)
        for service in SERVICES:
            node.start_service(service)
        yield node, holder, before


def test_every_holding_is_whole(upgraded):
    node, holder, before = upgraded
    wait_for(lambda: holdings(node) == before)
    stays(lambda: holdings(node) == before, during=3)
    assert json.loads(node.run(["bayplan", "status", "-o", "json"]))["attention"] == []
    [then], [now] = (p["status"]["containerStatuses"] for p in (holder, node.read_pod("holder")))
    assert (now["containerID"], now["restartCount"]) == (then["containerID"], 0)
    assert node.pod_exec("holder", CPUS_ALLOWED) == str(EXCLUSIVE_CPU)
    assert not list(node.path("/var/lib/bayplan").rglob("*.damaged-*"))


def test_what_was_held_goes_to_the_next_pod_only_when_its_holder_has_gone(upgraded):
    node, _, before = upgraded
    node.create_pod(pod("next", limits={**WHOLE_CPU, "example.com/zero": 1, "example.com/full": 1}))
    stays(lambda: node.read_pod("next")["status"]["phase"] == "Pending", during=2)
    node.delete_pods("holder")
    node.wait_running("next")
    wait_for(lambda: holdings(node) == {"next": before["holder"]})
