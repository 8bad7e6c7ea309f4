"""The ORM beside a real kubelet and containerd, with one CPU to give out."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from bayplan.common.cpulist import format_cpulist, parse_cpulist
from bayplan.common.reports.reader import read_report
from testkit.aligned import CPUS, claiming, offered, template
from testkit.evicting import eviction_rights
from testkit.sandbox import pod, running_sandbox
from testkit.waiting import stays, wait_for

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/resource-plugin"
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
        logs=f"orm-{request.param}",
        cgroup_driver="systemd",
        service_arguments={"orm": ["--handler-budget=1500ms"]},
        feature_gates={"KubeletCrashLoopBackOffMax": True},
        kubelet_config={"crashLoopBackOff": {"maxContainerRestartPeriod": "1s"}},
    ) as node:
        node.containerd = request.param
        run(node, "shared")
        yield node


@pytest.fixture
def node(sandbox):
    """Each test leaves the pod "shared" alone on the node, with every CPU."""
    yield sandbox
    sandbox.inventory.write_text(INVENTORY)
    if not sandbox.pid("orm"):
        sandbox.start_service("orm", "--handler-budget=1500ms")
    pods = sandbox.cluster.read("/api/v1/namespaces/default/pods")["items"]
    sandbox.delete_pods(*{each["metadata"]["name"] for each in pods} - {"shared"})
    wait_for(lambda: cpus(sandbox, "shared") == EVERY and report(sandbox).mode == "all")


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
    found = [e for e in root.glob(f"kubepods.slice/**/*-{id_}.scope") if "conmon" not in e.name]
    assert found
    return found[0]


def leaf(folder):
    """crun keeps a container's processes, and their limits, in a child of its cgroup."""
    return child if (child := folder / "container").exists() else folder


def read_either(folder, v1, v2):
    return (folder / (v1 if (folder / v1).exists() else v2)).read_text()


def cpus(node, name):
    folder = leaf(cgroup(node, name, "cpuset"))
    return parse_cpulist(read_either(folder, "cpuset.effective_cpus", "cpuset.cpus.effective"))


def first_cpus(node, name):
    log = f"/api/v1/namespaces/default/pods/{name}/log"
    return parse_cpulist(wait_for(lambda: node.cluster.read(log)))


def throttled(node, name):
    """Whether there is a CFS quota on the container, and on its pod."""
    folder = cgroup(node, name, "cpu")

    def has_quota(group):
        return read_either(group, "cpu.cfs_quota_us", "cpu.max").split()[0] not in ("-1", "max")

    return [has_quota(folder) or has_quota(leaf(folder)), has_quota(folder.parent)]


def report(node):
    view = asyncio.run(read_report(node.path("/run/bayplan"), "orm"))
    assert view.report
    return view.report.placements


def faults(node):
    view = asyncio.run(read_report(node.path("/run/bayplan"), "orm"))
    assert view.report
    items = view.report.attention
    return "\n".join(each.message for each in items if each.kind == "service-degraded")


def holders(node):
    return {p.pod.name: set(p.containers[0].cpus) for p in report(node).pods if p.admitted}


def kill(node, id_, how="SIGTERM"):
    node.kill_container(id_, how)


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


def nudge(node, name):
    """Any change to a pod makes kubelet look at it before its timer does."""
    node.kubectl("annotate", "pod", name, f"example.com/retry={time.time()}", "--overwrite")


def retry_now(node, name):
    nudge(node, name)
    node.wait_running(name)


def reload_systemd(node):
    """Returns once systemd has been seen to write the pods' cgroups again."""
    slice_ = cgroup(node, "shared", "cpu").parent
    weight = next(each for name in ("cpu.weight", "cpu.shares") if (each := slice_ / name).exists())
    before = weight.read_text()
    weight.write_text("77")
    node.run(["systemctl", "daemon-reload"])
    wait_for(lambda: weight.read_text() == before)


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
    victims = [(folder, "SIGTERM")]
    if node.runtime == "containerd":  # A sandbox of CRI-O's has no process.
        [pause] = (each for each in folder.parent.iterdir() if each.is_dir() and each != folder)
        victims.append((pause, "SIGKILL"))
    for victim, how in victims:
        before = container_id(node, "pinned")
        kill(node, victim.stem.rpartition("-")[2], how)
        wait_for(lambda: container_id(node, "pinned") != before, within=60)  # noqa: B023
        node.wait_running("pinned")
        assert (first_cpus(node, "pinned"), cpus(node, "shared")) == (PINNED, POOL)
    assert node.logs("orm").count("a pod was admitted") == decisions

    connections = node.logs("orm").count('"connected"')
    node.restart(node.runtime)
    wait_for(lambda: node.logs("orm").count('"connected"') > connections)
    node.stop("orm")
    node.path(f"{STATE}/placements.json").write_text('{"kind": "orm-pla')
    node.start("orm")
    wait_for(lambda: report(node).enforcement == "nri" and holders(node) == {"pinned": PINNED})
    assert (report(node).mode, faults(node)) == ("all", "")
    assert (cpus(node, "pinned"), cpus(node, "shared")) == (PINNED, POOL)


def test_a_refused_pod_is_told_why_and_starts_when_a_job_has_finished(node):
    run(node, "job", WHOLE, restartPolicy="Never")
    node.create_pod(pod("next", limits=WHOLE, command=SCRIPT))
    assert "bayplan: container main: needs 1 CPU" in refusal(node, "next")
    kill(node, container_id(node, "job"))
    wait_for(lambda: "job" not in holders(node))
    retry_now(node, "next")
    assert first_cpus(node, "next") == PINNED


def test_under_on_refusal_a_refused_pod_goes_back_to_its_controller(node):
    def replicas():
        return {each["metadata"]["name"] for each in node.get("pods", "-l", "app=set")["items"]}

    node.apply(eviction_rights())
    run(node, "job", WHOLE, restartPolicy="Never")
    labels = {"app": "set"}
    spec = pod("", limits=WHOLE, command=SCRIPT)["spec"]
    template = {"metadata": {"labels": labels}, "spec": spec}
    body = {"selector": {"matchLabels": labels}, "template": template}
    sets = "/apis/apps/v1/namespaces/default/replicasets"
    assert node.cluster.call("POST", sets, {"metadata": {"name": "set"}, "spec": body}).is_success
    try:
        [first] = wait_for(replicas)
        refusal(node, first)
        stays(lambda: replicas() == {first})
        evicting = "mode: all, onRefusal: {action: evict, after: 0s}"
        node.inventory.write_text(INVENTORY.replace("mode: all", evicting))
        wait_for(lambda: f"Evicted pod {first}: its placement is refused" in node.kubectl("events"))
        node.inventory.write_text(INVENTORY)  # Or the replacement would be evicted in its turn.
        [second] = wait_for(lambda: first not in (now := replicas()) and now)
        kill(node, container_id(node, "job"))
        wait_for(lambda: "job" not in holders(node))
        retry_now(node, second)
        assert first_cpus(node, second) == PINNED
    finally:
        node.kubectl("delete", "replicaset", "set")


def test_a_lifted_quota_stays_lifted_through_systemds_reloads_until_the_uninstall(node):
    run(node, "pinned", WHOLE)
    resize(node, "pinned", memory="48Mi")  # From here on, systemd knows of the container's quota.
    wait_for(lambda: throttled(node, "pinned") == [False, False])
    reload_systemd(node)
    stays(lambda: throttled(node, "pinned") == [False, False])

    node.stop("orm")
    reload_systemd(node)
    stays(lambda: throttled(node, "pinned") == [False, False])
    assert (cpus(node, "pinned"), cpus(node, "shared")) == (PINNED, POOL)

    node.run([sys.executable, "-m", "bayplan.orm", "--cleanup"])
    reload_systemd(node)
    stays(lambda: throttled(node, "pinned")[0])
    assert cpus(node, "pinned") == cpus(node, "shared") == EVERY


def test_what_starts_while_the_orm_is_stopped_keeps_off_exclusive_cpus(node):
    run(node, "pinned", WHOLE)
    run(node, "fraction", {"cpu": "100m", "memory": "32Mi"})
    node.stop("orm")
    before = container_id(node, "fraction")
    kill(node, before)
    run(node, "best-effort")
    run(node, "burstable", requests={"cpu": "10m"})
    wait_for(lambda: container_id(node, "fraction") != before, within=60)
    node.wait_running("fraction")
    assert {first_cpus(node, name) for name in ("fraction", "best-effort", "burstable")} == {POOL}

    # Nothing lies between a new Guaranteed pod and every CPU. It is counted, and moved.
    run(node, "guaranteed", {"cpu": "100m", "memory": "32Mi"})
    node.start("orm")
    wait_for(lambda: "\nbayplan_orm_intrusions_total 1.0" in node.metrics("orm"))
    wait_for(lambda: cpus(node, "guaranteed") == POOL)


def test_a_device_that_a_hook_allowed_survives_a_change_of_the_pool(node):
    folder = leaf(cgroup(node, "shared", "devices"))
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
        wait_for(lambda: "No space left" in faults(node))
        decided = report(node).pods
        node.stop("orm")
        node.run(["mount", "-o", "remount,ro", STATE])
        node.start("orm")
        wait_for(lambda: "Read-only" in faults(node))
        assert report(node).pods == decided
    finally:
        node.run(["umount", "--lazy", STATE])
    wait_for(lambda: not faults(node))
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
    wait_for(lambda: "bandwidth plugin is not registered" in faults(node))
    node.start("bandwidth")
    wait_for(lambda: held() == {"streamer": [60]} and not faults(node))


def test_it_synchronises_with_a_node_whose_containers_have_over_4_mib_of_variables(node):
    bulk = {f"V{number}": "x" * 100_000 for number in range(9)}
    body = {"metadata": {"name": "bulk"}, "data": bulk}
    assert node.cluster.call("POST", "/api/v1/namespaces/default/configmaps", body).is_success
    manifest = pod("bulky", command=SCRIPT)
    each = manifest["spec"]["containers"][0] | {"envFrom": [{"configMapRef": {"name": "bulk"}}]}
    manifest["spec"]["containers"] = [each | {"name": f"c{number}"} for number in range(6)]
    node.run_pod(manifest)
    node.start_service("orm", "--handler-budget=1500ms")
    wait_for(lambda: report(node).enforcement == "nri")
    run(node, "pinned", WHOLE)
    assert first_cpus(node, "pinned") == PINNED


def offer_to_claims(node):
    node.inventory.write_text(INVENTORY.replace("mode: all", "mode: claims"))
    wait_for(lambda: offered(node, CPUS) == {"sandbox": [1]})
    node.apply(template("one", cpus=1, vf=False))


def test_a_claim_serves_a_pod_with_a_sidecar_and_resources_of_its_own(node):
    offer_to_claims(node)
    manifest = claiming("whole", "one", 1, command=SCRIPT, resources={"limits": WHOLE})
    [main] = manifest["spec"]["containers"]
    del main["resources"]["limits"]
    sidecar = main | {"name": "sidecar", "restartPolicy": "Always", "resources": {}}
    manifest["spec"]["initContainers"] = [sidecar]
    node.run_pod(manifest)
    script = "grep Cpus_allowed_list /proc/self/status | cut -f2"
    found = [node.pod_exec("whole", script, container=name) for name in ("main", "sidecar")]
    assert [*map(parse_cpulist, found)] == [PINNED, POOL]
    assert (throttled(node, "whole"), list(report(node).pods[0].flags)) == ([False, False], [])


def test_a_claims_container_is_pinned_or_does_not_start(node):
    def waiting():
        nudge(node, "claimer")
        found = status(node, "claimer")
        return json.dumps([found["state"], found["lastState"]])

    offer_to_claims(node)
    node.run_pod(claiming("claimer", "one", 1, command=SCRIPT))
    assert (first_cpus(node, "claimer"), cpus(node, "shared")) == (PINNED, POOL)
    assert throttled(node, "claimer") == [False, False]
    resize(node, "claimer", memory="96Mi")
    wait_for(lambda: throttled(node, "claimer") == [False, False])
    assert cpus(node, "claimer") == PINNED

    node.signal("orm", signal.SIGSTOP)  # It lives, and the runtime drops it for being late.
    kill(node, container_id(node, "claimer"))
    wait_for(lambda: "bayplan-orm-did-not-pin" in waiting())
    node.stop("orm")
    wait_for(lambda: "waits-for-bayplan-orm" in waiting())

    node.path(f"{STATE}/placements.json").write_text("{")
    node.start("orm")
    wait_for(lambda: report(node).enforcement == "nri")
    retry_now(node, "claimer")
    assert (first_cpus(node, "claimer"), cpus(node, "shared")) == (PINNED, POOL)

    node.stop("orm")
    node.path(f"{STATE}/placements.json").write_text("{")
    node.start("orm")
    wait_for(lambda: [c.cpus for p in report(node).pods for c in p.containers[0].claims])
    assert (holders(node), cpus(node, "claimer")) == ({"claimer": PINNED}, PINNED)
    node.delete_pods("claimer")
    node.inventory.write_text(INVENTORY)
    wait_for(lambda: not offered(node, CPUS))


@pytest.mark.parametrize("fault", ["killed", "hung"])
def test_a_claims_pod_that_never_restarts_waits_for_the_orm(node, fault):
    def main_state():
        nudge(node, "job")
        return status(node, "job")["state"]

    def setup_id():
        [setup] = node.read_pod("job")["status"].get("initContainerStatuses", [{}])
        return "running" in setup.get("state", {}) and setup["containerID"].rpartition("/")[2]

    offer_to_claims(node)
    manifest = claiming("job", "one", 1, command=SCRIPT, restartPolicy="Never")
    [main] = manifest["spec"]["containers"]
    # The runtime has resolved the guard once, for this container, before the ORM dies.
    setup = {"name": "setup", "command": ["sh", "-c", "trap 'exit 0' TERM; sleep 9999 & wait"]}
    manifest["spec"]["initContainers"] = [main | setup]
    node.create_pod(manifest)
    id_ = wait_for(setup_id)
    node.signal("orm", signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
    if fault == "killed":
        node.stop("orm")  # Or it would be started again.
    try:
        assert list(node.path("/run/cdi").glob(f"{CPUS}*"))
        kill(node, id_)
        wait_for(lambda: "PodInitializing" not in str(main_state()))
        assert "CreateContainerError" in str(main_state())
    finally:
        if fault == "killed":
            node.start("orm")
        else:
            node.signal("orm", signal.SIGCONT)
    node.wait_running("job")
    assert first_cpus(node, "job") == PINNED


@pytest.mark.slow
def test_with_required_plugins_only_an_annotated_pod_starts_without_the_orm(node):
    if node.runtime != "containerd" or node.containerd != "2":
        pytest.skip("containerd has required plugins from 2.2")
    page = (ROOT / "docs/orm.md").read_text()
    [table] = re.findall(r"```toml\n(\[plugins.*?)```", page, re.DOTALL)
    config = node.node.folder / "containerd.toml"
    before, connections = config.read_text(), node.logs("orm").count('"connected"')
    config.write_text(f"{before}\n{table}")
    try:
        node.restart("containerd")
        wait_for(lambda: node.logs("orm").count('"connected"') > connections)
        doctor = node.entering(["bayplan", "doctor", "-ojson", f"--runtime-config={config}"])
        findings = json.loads(subprocess.run(doctor, capture_output=True).stdout)["findings"]
        assert [f["level"] for f in findings if f["check"] == "required-plugins"] == ["ok"]

        node.stop("orm")
        node.create_pod(pod("pinned", limits=WHOLE, command=SCRIPT))
        assert "bayplan-orm" in refusal(node, "pinned")
        run(node, "tolerant", annotations={"bayplan.dev/starts-without-orm": "true"})
        node.start("orm")
        wait_for(lambda: report(node).enforcement == "nri")
        retry_now(node, "pinned")
        assert (first_cpus(node, "pinned"), cpus(node, "tolerant")) == (PINNED, POOL)
    finally:
        config.write_text(before)
        node.restart("containerd")


def test_without_nri_a_pod_is_pinned_once_it_runs_and_cleanup_undoes_it(node):
    node.start_service("orm", "--nri-socket=/run/nri/absent.sock")
    try:
        run(node, "pinned", WHOLE)
        wait_for(lambda: (cpus(node, "pinned"), cpus(node, "shared")) == (PINNED, POOL))
        wait_for(lambda: throttled(node, "pinned") == [False, False])
        assert (first_cpus(node, "pinned"), report(node).enforcement) == (EVERY, "cgroups")

        node.stop("orm")
        reload_systemd(node)
        assert (cpus(node, "shared"), throttled(node, "pinned")) == (POOL, [False, False])
        node.run([sys.executable, "-m", "bayplan.orm", "--cleanup"])
        assert cpus(node, "pinned") == cpus(node, "shared") == EVERY
        assert throttled(node, "pinned")[0]
        assert not node.path(STATE).exists()
    finally:
        node.start_service("orm", "--handler-budget=1500ms")


def test_kubelets_static_cpu_manager_is_left_alone(sandbox):
    """Last, since it changes the node for good."""
    node, file = sandbox, sandbox.node.folder / "kubelet.json"
    static = {"cpuManagerPolicy": "static", "reservedSystemCPUs": format_cpulist(PINNED)}
    node.stop("kubelet")
    file.write_text(json.dumps(json.loads(file.read_text()) | static))
    node.path("/var/lib/kubelet/cpu_manager_state").unlink()
    node.start("kubelet")
    wait_for(lambda: "static CPU manager" in faults(node), within=60)

    run(node, "theirs", WHOLE)
    theirs = first_cpus(node, "theirs")
    assert len(theirs & POOL) == len(theirs) == 1
    node.start_service("orm")
    assert cpus(node, "theirs") == theirs
    assert (report(node).mode, report(node).enforcement, holders(node)) == ("observe", "none", {})
