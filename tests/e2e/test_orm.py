"""The ORM beside a real kubelet and containerd, with one CPU to give out."""

import asyncio
import json
import os
import sys
from pathlib import Path

import pytest

from bayplan.common.cpulist import format_cpulist, parse_cpulist
from bayplan.common.reports.reader import read_report
from testkit.sandbox import pod, running_sandbox
from testkit.waiting import wait_for

EXAMPLE = Path(__file__).parents[2] / "examples/resource-plugin"
STATE = "/var/lib/bayplan/orm"
# All but one CPU are reserved, so that these tests hold on a machine of any size.
EVERY = frozenset(os.sched_getaffinity(0))
PINNED, POOL = frozenset({max(EVERY)}), EVERY - {max(EVERY)}
INVENTORY = f"""
apiVersion: bayplan.dev/v1alpha1
kind: Inventory
placement: {{mode: all, reservedCpus: "{format_cpulist(POOL)}"}}
"""
WHOLE = {"cpu": "1", "memory": "32Mi"}
# It says where it began, and ends when asked.
SCRIPT = "grep Cpus_allowed_list /proc/self/status | cut -f2; trap exit TERM; sleep 9999 & wait"

pytestmark = pytest.mark.skipif(len(EVERY) < 2, reason="an exclusive CPU needs two")


@pytest.fixture(scope="module", params=["1.7", pytest.param("2", marks=pytest.mark.slow)])
def sandbox(request):
    # A slow machine must not turn into a late handler, or a wait for the next restart.
    with running_sandbox(
        inventory=INVENTORY,
        services=["orm"],
        containerd=request.param,
        service_arguments={"orm": ["--handler-budget=1500ms"]},
        feature_gates={"KubeletCrashLoopBackOffMax": True},
        kubelet_config={"crashLoopBackOff": {"maxContainerRestartPeriod": "1s"}},
    ) as node:
        run(node, "shared")
        yield node


@pytest.fixture
def node(sandbox):
    """Each test leaves the pod "shared" alone on the node, with every CPU."""
    yield sandbox
    pods = sandbox.cluster.read("/api/v1/namespaces/default/pods")["items"]
    sandbox.delete_pods(*{each["metadata"]["name"] for each in pods} - {"shared"})
    wait_for(lambda: cpus(sandbox, "shared") == EVERY)


def run(node, name, limits=None, **spec):
    return node.run_pod(pod(name, limits=limits, command=SCRIPT, **spec))


def status(node, name):
    statuses = node.read_pod(name)["status"].get("containerStatuses")
    assert statuses
    return statuses[0]


def container_id(node, name):
    return status(node, name)["containerID"].rpartition("/")[2]


def cgroup(node, name, controller):
    root, id_ = node.path("/sys/fs/cgroup"), container_id(node, name)
    root = root if (root / "cgroup.controllers").exists() else root / controller
    found = [*root.glob(f"kubepods/pod*/{id_}"), *root.glob(f"kubepods/b*/pod*/{id_}")]
    assert found
    return found[0]


def read_either(folder, v1, v2):
    return (folder / (v1 if (folder / v1).exists() else v2)).read_text()


def cpus(node, name):
    folder = cgroup(node, name, "cpuset")
    return parse_cpulist(read_either(folder, "cpuset.effective_cpus", "cpuset.cpus.effective"))


def first_cpus(node, name):
    log = f"/api/v1/namespaces/default/pods/{name}/log"
    return parse_cpulist(wait_for(lambda: node.cluster.read(log)))


def throttled(node, name):
    """Whether there is a CFS quota on the container, and on its pod."""
    folder = cgroup(node, name, "cpu")
    quotas = (read_either(each, "cpu.cfs_quota_us", "cpu.max") for each in (folder, folder.parent))
    return [quota.split()[0] not in ("-1", "max") for quota in quotas]


def report(node):
    view = asyncio.run(read_report(node.path("/run/bayplan"), "orm"))
    assert view.report
    return view.report.placements


def holders(node):
    return {p.pod.name: set(p.containers[0].cpus) for p in report(node).pods if p.admitted}


def kill(node, id_, signal="SIGTERM"):
    node.run(["ctr", "--namespace=k8s.io", "tasks", "kill", f"--signal={signal}", id_])


def resize(node, name, **amounts):
    resources = {"requests": amounts, "limits": amounts}
    patch = {"spec": {"containers": [{"name": "main", "resources": resources}]}}
    node.kubectl("patch", "pod", name, "--subresource=resize", "-p", json.dumps(patch))
    wait_for(lambda: status(node, name)["resources"]["limits"].items() >= amounts.items())


def refusal(node, name):
    def waiting():
        state = status(node, name)["state"].get("waiting", {})
        return state.get("reason") == "CreateContainerError" and state["message"]

    return wait_for(waiting)


def retry_now(node, name):
    """Any change to a pod makes kubelet look at it before its timer does."""
    node.kubectl("annotate", "pod", name, "example.com/retry=now")
    node.wait_running(name)


def test_a_pod_is_pinned_from_its_first_instruction_and_through_resizes(node):
    run(node, "pinned", WHOLE)
    assert (first_cpus(node, "pinned"), cpus(node, "shared")) == (PINNED, POOL)
    assert holders(node) == {"pinned": PINNED}
    assert throttled(node, "pinned") == [False, False]
    run(node, "later", {"cpu": "100m", "memory": "32Mi"})
    assert (first_cpus(node, "later"), throttled(node, "later")) == (POOL, [True, True])

    resize(node, "pinned", memory="48Mi")
    assert cpus(node, "pinned") == PINNED
    wait_for(lambda: throttled(node, "pinned") == [False, False])
    resize(node, "pinned", cpu="500m")
    wait_for(lambda: cpus(node, "pinned") == cpus(node, "later") == EVERY)
    assert throttled(node, "pinned") == [True, True]

    # The runtime remembers the pool in which this one was created, and would put it back.
    resize(node, "later", memory="48Mi")
    assert cpus(node, "later") == EVERY
    resize(node, "pinned", cpu="1")
    assert (cpus(node, "pinned"), cpus(node, "later")) == (PINNED, POOL)
    wait_for(lambda: throttled(node, "pinned") == [False, False])


def test_a_placement_outlives_the_container_the_sandbox_the_runtime_and_the_checkpoint(node):
    run(node, "pinned", WHOLE)
    assert (decisions := node.logs("orm").count("a pod was admitted"))
    folder = cgroup(node, "pinned", "cpuset")
    [pause] = (each.name for each in folder.parent.iterdir() if each.is_dir() and each != folder)
    for victim, signal in ((folder.name, "SIGTERM"), (pause, "SIGKILL")):
        before = container_id(node, "pinned")
        kill(node, victim, signal)
        wait_for(lambda: container_id(node, "pinned") != before, within=60)  # noqa: B023
        node.wait_running("pinned")
        assert (first_cpus(node, "pinned"), cpus(node, "shared")) == (PINNED, POOL)
    assert node.logs("orm").count("a pod was admitted") == decisions

    connections = node.logs("orm").count('"connected"')
    node.restart("containerd")
    wait_for(lambda: node.logs("orm").count('"connected"') > connections)
    node.stop("orm")
    node.path(f"{STATE}/placements.json").write_text('{"kind": "orm-pla')
    node.start("orm")
    wait_for(lambda: report(node).enforcement == "nri" and holders(node) == {"pinned": PINNED})
    assert (report(node).mode, list(report(node).warnings)) == ("all", [])
    assert (cpus(node, "pinned"), cpus(node, "shared")) == (PINNED, POOL)


def test_a_refused_pod_is_told_why_and_starts_when_a_job_has_finished(node):
    run(node, "job", WHOLE, restartPolicy="Never")
    node.create_pod(pod("next", limits=WHOLE, command=SCRIPT))
    assert "bayplan: container main: needs 1 CPU" in refusal(node, "next")
    kill(node, container_id(node, "job"))
    wait_for(lambda: "job" not in holders(node))
    retry_now(node, "next")
    assert first_cpus(node, "next") == PINNED


def test_a_device_that_a_hook_allowed_survives_a_change_of_the_pool(node):
    folder = cgroup(node, "shared", "devices")
    if not (folder / "devices.allow").exists():
        pytest.skip("on cgroup v2 the rules are a BPF program")
    rule = "c 195:0 rw"  # As NVIDIA's hook adds it, behind the runtime's back.
    (folder / "devices.allow").write_text(rule)
    run(node, "pinned", WHOLE)
    assert cpus(node, "shared") == POOL
    assert rule in (folder / "devices.list").read_text()


def test_a_full_or_read_only_state_folder_stops_nothing(node):
    node.run(["mount", "-t", "tmpfs", "-o", "size=4k", "tmpfs", STATE])
    try:
        node.path(f"{STATE}/filler").write_bytes(bytes(4096))
        run(node, "pinned", WHOLE)
        assert first_cpus(node, "pinned") == PINNED
        wait_for(lambda: "No space left" in "".join(report(node).warnings))
        decided = report(node).pods
        node.stop("orm")
        node.run(["mount", "-o", "remount,ro", STATE])
        node.start("orm")
        wait_for(lambda: "Read-only" in "".join(report(node).warnings))
        assert report(node).pods == decided
    finally:
        node.run(["umount", "--lazy", STATE])
    wait_for(lambda: not report(node).warnings)
    assert '"pinned"' in node.path(f"{STATE}/placements.json").read_text()


def test_the_example_plugin_allocates_refuses_and_recovers(node):
    def held():
        found = {p.pod.name: p.containers[0] for p in report(node).pods if p.admitted}
        return {
            name: [sum(each.quantity_by_numa_node.values()) for each in placed.plugin_resources]
            for name, placed in found.items()
        }

    node.spawn("bandwidth", [sys.executable, EXAMPLE / "bandwidth.py"])
    patch = f"--patch-file={EXAMPLE}/capacity.yaml"
    node.kubectl("patch", "node", "sandbox", "--subresource=status", patch)
    wait_for(lambda: report(node).plugin_resources)
    node.apply((EXAMPLE / "pod.yaml").read_text())
    node.wait_running("streamer")
    wait_for(lambda: held() == {"streamer": [60]})

    node.create_pod(pod("greedy", limits={"example.com/bandwidth": "101"}))
    assert "no NUMA node has 101 GB/s free" in refusal(node, "greedy")

    node.stop("bandwidth")
    wait_for(lambda: "bandwidth plugin is not registered" in "".join(report(node).warnings))
    node.start("bandwidth")
    wait_for(lambda: held() == {"streamer": [60]} and not report(node).warnings)


def test_without_nri_a_pod_is_pinned_once_it_runs_and_cleanup_undoes_it(node):
    node.start_service("orm", "--nri-socket=/run/nri/absent.sock")
    try:
        run(node, "pinned", WHOLE)
        wait_for(lambda: (cpus(node, "pinned"), cpus(node, "shared")) == (PINNED, POOL))
        wait_for(lambda: throttled(node, "pinned") == [False, False])
        assert (first_cpus(node, "pinned"), report(node).enforcement) == (EVERY, "cgroups")

        node.stop("orm")
        assert cpus(node, "shared") == POOL
        node.run([sys.executable, "-m", "bayplan.orm", "--cleanup"])
        assert cpus(node, "pinned") == cpus(node, "shared") == EVERY
        assert throttled(node, "pinned")[0]
        assert not node.path(STATE).exists()
    finally:
        node.start_service("orm", "--handler-budget=1500ms")


def test_kubelets_static_cpu_manager_is_left_alone(sandbox):
    """Last, since it changes the node for good."""
    node, file = sandbox, sandbox.home / "kubelet.json"
    static = {"cpuManagerPolicy": "static", "reservedSystemCPUs": format_cpulist(PINNED)}
    node.stop("kubelet")
    file.write_text(json.dumps(json.loads(file.read_text()) | static))
    node.path("/var/lib/kubelet/cpu_manager_state").unlink()
    node.start("kubelet")
    wait_for(lambda: "static CPU manager" in "".join(report(node).warnings), within=60)

    run(node, "theirs", WHOLE)
    theirs = first_cpus(node, "theirs")
    assert len(theirs & POOL) == len(theirs) == 1
    node.start_service("orm")
    assert cpus(node, "theirs") == theirs
    assert (report(node).mode, report(node).enforcement, holders(node)) == ("observe", "none", {})
