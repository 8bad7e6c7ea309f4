"""Exclusive CPUs while the ORM is away, on cgroup v2 under systemd, with the ORM as a pod."""

import json
import re

import pytest

from bayplan.common.cpulist import parse_cpulist
from hardware.node import emulated_node, run_pods
from hardware.orm_daemonset import OrmDaemonSet
from testkit.sandbox import pod
from testkit.waiting import wait_for

INVENTORY = "{apiVersion: bayplan.dev/v1alpha1, kind: Inventory, placement: {mode: claims}}"
COMMAND = "grep Cpus_allowed_list /proc/self/status | cut -f2; sleep 100000 & wait"
CPUS = {"name": "cpus", "exactly": {"deviceClassName": "cpus.bayplan.dev"}}
CLAIMS = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims"
SOME = {"cpu": "100m"}


@pytest.fixture(scope="module")
def node():
    with emulated_node(INVENTORY, []) as node:
        node.orm = OrmDaemonSet(node, INVENTORY)
        node.orm.install()
        claim = {"metadata": {"name": "one"}, "spec": {"devices": {"requests": [CPUS]}}}
        node.cluster.call("POST", CLAIMS, claim).raise_for_status()
        limits = {"cpu": "1", "memory": "64Mi"}
        run_pods(node, pod("holder", limits=limits, claims=["one"], command=COMMAND))
        yield node


def first_cpus(node, name):
    return parse_cpulist(wait_for(lambda: node.log_of(name), within=120))


def test_the_guards_node_is_reached_through_the_orms_process_on_the_host(node):
    [spec] = node.path("/run/cdi").glob("cpus.bayplan.dev*")
    [entry] = json.loads(spec.read_text())["devices"][0]["containerEdits"]["deviceNodes"]
    pid = re.match(r"/proc/(\d+)/", entry["hostPath"])[1]
    node.run(["grep", "-q", "bayplan.common.launch", f"/proc/{pid}/cmdline"])


def test_new_pods_keep_off_exclusive_cpus_also_after_a_reload_of_systemd(node):
    pool = frozenset(range(8)) - first_cpus(node, "holder")
    assert len(pool) == 7
    node.orm.stop()
    found = {}
    for turn in ("first", "second"):
        pods = {f"burstable-{turn}": SOME, f"best-effort-{turn}": None}
        run_pods(node, *(pod(name, requests=each, command=COMMAND) for name, each in pods.items()))
        found |= {name: first_cpus(node, name) for name in pods}
        node.run(["systemctl", "daemon-reload"])
    assert found == dict.fromkeys(found, pool)
