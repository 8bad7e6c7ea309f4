"""The ORM beside a real kubelet and containerd. With two CPUs there is one to give out."""

import asyncio
import os
from pathlib import Path

import pytest

from bayplan.common.cpulist import parse_cpulist
from bayplan.common.reports.reader import read_report
from testkit.sandbox import pod, running_sandbox
from testkit.waiting import wait_for

EXAMPLE = Path(__file__).parents[2] / "examples/resource-plugin"
INVENTORY = """
apiVersion: bayplan.dev/v1alpha1
kind: Inventory
placement: {mode: all, reservedCpus: "%s"}
"""
# All but one CPU are reserved, so that these tests hold on a machine of any size.
EVERY = frozenset(os.sched_getaffinity(0))
PINNED, POOL = frozenset({max(EVERY)}), EVERY - {max(EVERY)}
WHOLE = {"cpu": "1", "memory": "32Mi"}
SHOW_CPUS = "grep Cpus_allowed_list /proc/self/status | cut -f2"

pytestmark = pytest.mark.skipif(len(EVERY) < 2, reason="an exclusive CPU needs two")


@pytest.fixture(scope="module", params=["1.7", "2"])
def node(request):
    inventory = INVENTORY % ",".join(map(str, sorted(POOL)))
    with running_sandbox(inventory=inventory, services=["orm"], containerd=request.param) as node:
        node.runtime_version = request.param
        node.run_pod(pod("shared"))
        yield node


@pytest.fixture
def pinned(node):
    command = f"{SHOW_CPUS}; trap exit TERM; while [ ! -e /dev/shm/end ]; do sleep 0.2; done"
    node.run_pod(pod("pinned", limits=WHOLE, command=f"rm -f /dev/shm/end; {command}"), within=30)
    yield "pinned"
    node.delete_pods("pinned")
    wait_for(lambda: cpus(node, "shared") == EVERY, within=15)


def cpus(node, name):
    return parse_cpulist(node.pod_exec(name, SHOW_CPUS))


def report(node):
    view = asyncio.run(read_report(node.path("/run/bayplan"), "orm"))
    assert view.report
    return view.report.placements


def holders(node):
    return {p.pod.name: set(p.containers[0].cpus) for p in report(node).pods if p.admitted}


def cgroup_file(node, name, controller, v1, v2, *, of_pod=False):
    found = node.read_pod(name)
    id_ = found["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
    root = node.path("/sys/fs/cgroup")
    root, file = (root, v2) if (root / "cgroup.controllers").exists() else (root / controller, v1)
    folder = next(root.glob(f"kubepods/**/{id_}"))
    return (folder.parent if of_pod else folder) / file


def is_throttled(node, name, **where):
    quota = cgroup_file(node, name, "cpu", "cpu.cfs_quota_us", "cpu.max", **where).read_text()
    return quota.split()[0] not in ("-1", "max")


def test_a_pod_is_pinned_from_its_first_instruction_and_stays_so(node, pinned):
    assert parse_cpulist(node.kubectl("logs", pinned)) == PINNED
    assert cpus(node, "shared") == POOL
    assert holders(node) == {pinned: PINNED}
    assert not is_throttled(node, pinned)
    assert not is_throttled(node, pinned, of_pod=True)

    # A later pod starts in the pool, and a resize doesn't undo a placement.
    node.run_pod(
        pod("later", limits={"cpu": "100m", "memory": "32Mi"}, command=f"{SHOW_CPUS}; sleep 99")
    )
    assert parse_cpulist(node.kubectl("logs", "later")) == POOL
    resize(node, pinned, memory="48Mi")
    assert cpus(node, pinned) == PINNED
    assert not is_throttled(node, pinned)

    # Neither its own restart, nor the runtime's, nor the ORM's with its checkpoint damaged.
    node.pod_exec(pinned, "touch /dev/shm/end")
    wait_for(lambda: node.read_pod(pinned)["status"]["containerStatuses"][0]["restartCount"])
    node.wait_running(pinned)
    node.restart("containerd")
    node.stop("orm")
    node.path("/var/lib/bayplan/orm/placements.json").write_text('{"kind": "orm-pla')
    node.start("orm")
    wait_for(lambda: report(node).enforcement == "nri" and holders(node).get(pinned) == PINNED)
    assert (report(node).mode, list(report(node).warnings)) == ("all", [])
    assert wait_for(lambda: cpus(node, pinned)) == PINNED
    assert cpus(node, "later") == POOL

    # The runtime remembers the pool of the day, and would put it back at a resize.
    node.delete_pods(pinned)
    wait_for(lambda: cpus(node, "later") == EVERY, within=15)
    resize(node, "later", memory="48Mi")
    assert cpus(node, "later") == EVERY
    node.cluster.call("DELETE", "/api/v1/namespaces/default/pods/later")


def resize(node, name, **amounts):
    import json

    resources = {"requests": amounts, "limits": amounts}
    patch = {"spec": {"containers": [{"name": "main", "resources": resources}]}}
    node.kubectl("patch", "pod", name, "--subresource=resize", "-p", json.dumps(patch))

    def applied():
        status = node.read_pod(name)["status"]["containerStatuses"][0]
        return status["resources"]["limits"].items() >= amounts.items()

    wait_for(applied)
