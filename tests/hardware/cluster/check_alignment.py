"""Pods' CPUs and memory beside their devices.

Both disks are on node 1, and a pod with no device goes to node 0. So only a pod that was really
placed by its device ends up on node 1. The node runs systemd, and the ORM is a pod. The tests share
that node, and run in the order in which they are written.
"""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from bayplan.common.cpulist import parse_cpulist
from bayplan.hardware.topology import read_machine
from bayplan.sandbox import cgroups
from hardware.lab import say
from hardware.machine import NODE_CPUS
from hardware.node import cgroups_now, emulated_node, run_pods
from hardware.orm_daemonset import OrmDaemonSet
from testkit.sandbox import pod
from testkit.waiting import stays, wait_for

INVENTORY = """
apiVersion: bayplan.dev/v1alpha1
kind: Inventory
placement: {mode: all, topologyPolicy: single-numa-node}
resources:
  - {name: example.com/disk, paths: [/dev/vda]}
  - {name: example.com/claimed-disk, expose: dra, paths: [/dev/vdb]}
"""
DISK = {"name": "disk", "exactly": {"deviceClassName": "claimed-disk.example.com"}}
CLAIM = {"metadata": {"name": "disk"}, "spec": {"devices": {"requests": [DISK]}}}
# The shell says where it may run before it does anything else. Then it fills 2 MB of memory and
# says where that went.
COMMAND = """
grep _allowed_list /proc/self/status
filler=$(head -c 2000000 /dev/zero | tr '\\0' x)
grep -v file= /proc/1/numa_maps
cat /sys/fs/cgroup/cpu.max
for disk in $(cd /dev && echo vd?); do
  head -c 512 /dev/$disk >/dev/null &&
    echo $disk on node $(cat /sys/block/$disk/device/../numa_node)
done
echo that is all
sleep 100000 & wait
"""
ONE_CPU = {"cpu": "1", "memory": "128Mi"}
PODS = {
    "no-device": pod("no-device", limits=ONE_CPU, command=COMMAND),
    "by-plugin": pod(
        "by-plugin", limits={**ONE_CPU, "cpu": "2", "example.com/disk": 1}, command=COMMAND
    ),
    "by-claim": pod("by-claim", limits=ONE_CPU, claims=["disk"], command=COMMAND),
    "shared": pod("shared", command=COMMAND),
}
EVERY = frozenset(range(8))


@pytest.fixture(scope="module")
def bare_node():
    with emulated_node(INVENTORY, ["device-plugin", "dra-driver"]) as node:
        yield node


@pytest.fixture(scope="module")
def orm(bare_node):
    """A pod under crun starts while it is away. One from before the install would not be placed."""
    crun = {"metadata": {"name": "crun"}, "handler": "crun"}
    bare_node.cluster.call("POST", "/apis/node.k8s.io/v1/runtimeclasses", crun).raise_for_status()
    run_pods(bare_node, PODS["shared"])
    say("Installing the ORM")
    daemon_set = OrmDaemonSet(bare_node, INVENTORY)
    daemon_set.install()
    saved = bare_node.path("/var/lib/bayplan/orm/placements.json")
    wait_for(lambda: saved.exists() and '"mode":"all"' in saved.read_text(), within=120)
    say("Starting a pod while the ORM is away")
    daemon_set.stop()
    run_pods(bare_node, pod("late", limits=ONE_CPU, runtimeClassName="crun"))
    assert has_quota(cgroup_of(bare_node, "late") / "container")
    daemon_set.install()
    return daemon_set


@pytest.fixture(scope="module")
def node(bare_node, orm):
    bare_node.delete_pods("late")
    say("Starting pods")
    claims = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims"
    bare_node.cluster.call("POST", claims, CLAIM).raise_for_status()
    run_pods(bare_node, *(manifest for name, manifest in PODS.items() if name != "shared"))
    return bare_node


def allowed(status, kind):
    return parse_cpulist(re.search(rf"{kind}_allowed_list:\s*(\S+)", status)[1])


def test_the_guest_has_two_nodes_and_cgroup_v2():
    machine = read_machine()
    assert machine.node_cpus == NODE_CPUS
    assert (len(machine.sockets), len(machine.cores)) == (2, 4)
    assert Path("/sys/fs/cgroup/cgroup.controllers").exists()


@pytest.mark.parametrize(
    ("at_root", "in_slice", "parent"),
    [
        ("cpu memory pids", "memory pids", "."),
        ("cpuset cpu io memory pids", "memory pids", "."),
        ("cpuset cpu io memory pids", "cpuset cpu memory pids", "user.slice"),
    ],
)
def test_cgroups_like_systemds_are_left_as_they_were(tmp_path, at_root, in_slice, parent):
    """The node below starts from a bare root; most hosts have a tree like one of these."""
    scope, record = cgroups.ROOT / "user.slice/session.scope", tmp_path / "record"
    passed_down = {cgroups.ROOT: at_root.split(), scope.parent: in_slice.split()}
    scope.mkdir(parents=True)
    for group, names in passed_down.items():
        (group / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in names))
    (scope / "cgroup.procs").write_text(str(os.getpid()))
    try:
        before = cgroups_now()
        cgroups.create("trial", record)
        offered = (cgroups.ROOT / parent / "trial/cgroup.controllers").read_text().split()
        cgroups.remove(record)
        assert set(offered) >= cgroups.V2_CONTROLLERS
        assert cgroups_now() == before
    finally:
        (cgroups.ROOT / "cgroup.procs").write_text(str(os.getpid()))
        scope.rmdir()
        scope.parent.rmdir()
        undo = " ".join(f"-{name}" for name in at_root.split())
        (cgroups.ROOT / "cgroup.subtree_control").write_text(undo)


def test_under_crun_a_late_placement_lifts_the_quota(bare_node, orm):
    inner = cgroup_of(bare_node, "late") / "container"
    wait_for(lambda: len(cpus_of(inner)) == 1, within=120)
    wait_for(lambda: not has_quota(inner), within=60)


@pytest.mark.parametrize(
    ("name", "disk", "count", "expected"),
    [("by-plugin", "vda", 2, 1), ("by-claim", "vdb", 1, 1), ("no-device", None, 1, 0)],
)
def test_cpus_and_memory_are_on_the_devices_node(node, name, disk, count, expected):
    def said():
        log = node.log_of(name)
        return "that is all" in log and log

    seen = wait_for(said, within=300)
    cpus, memory_nodes = allowed(seen, "Cpus"), allowed(seen, "Mems")
    pages = {n: sum(map(int, re.findall(rf" N{n}=(\d+)", seen))) for n in NODE_CPUS}
    say(f"Inside {name}: CPUs {sorted(cpus)}, memory nodes {sorted(memory_nodes)}, pages {pages}")
    assert re.findall(r"(vd.) on node (.*)", seen) == ([(disk, str(expected))] if disk else [])
    assert len(cpus) == count
    assert cpus <= NODE_CPUS[expected]
    assert memory_nodes == {expected}
    assert pages[expected] > 400
    assert pages[1 - expected] == 0
    assert re.search(r"^max \d+$", seen, re.MULTILINE), "CFS quota would throttle it"


def cgroup_of(node, name, namespace="default"):
    found = node.read_pod(name, namespace)
    id_ = found["status"]["containerStatuses"][0]["containerID"].removeprefix("containerd://")
    [group] = node.path(cgroups.ROOT).glob(f"kubepods.slice/**/*{id_}.scope")
    return group


def cpus_of(group):
    return parse_cpulist((group / "cpuset.cpus.effective").read_text())


def has_quota(group):
    return not (group / "cpu.max").read_text().startswith("max ")


def test_other_pods_keep_off_the_exclusive_cpus(node):
    held = [cpu for name in PODS if name != "shared" for cpu in cpus_of(cgroup_of(node, name))]
    assert len(held) == len(set(held)) == 4
    shared = cgroup_of(node, "shared")
    wait_for(lambda: cpus_of(shared) == set(range(8)) - set(held), within=120)


def test_the_pods_own_quota_is_lifted_too(node):
    limit = cgroup_of(node, "by-plugin").parent / "cpu.max"
    wait_for(lambda: limit.read_text().startswith("max "), within=60)


def test_drift_is_repaired(node):
    group = cgroup_of(node, "by-plugin")
    placed = cpus_of(group)
    (group / "cpuset.cpus").write_text("0")
    (group / "cpuset.mems").write_text("0")
    wait_for(lambda: cpus_of(group) == placed, within=60)
    wait_for(lambda: (group / "cpuset.mems.effective").read_text() == "1\n", within=60)


def test_the_orm_keeps_off_exclusive_cpus_although_it_cannot_write_its_own_cgroup(node, orm):
    own = orm.install()["metadata"]
    group, pool = cgroup_of(node, own["name"], own["namespace"]), cgroup_of(node, "shared")
    wait_for(lambda: cpus_of(group) == cpus_of(pool) != EVERY, within=120)
    assert not (group / "cpuset.cpus").read_text().strip(), "nsdelegate is not in force"
    assert "could not be changed" not in orm.log(own["name"])


def test_a_refused_pod_is_told_the_figures(node):
    node.create_pod(pod("too-wide", limits={**ONE_CPU, "cpu": "2"}))

    def refused():
        status = str(node.read_pod("too-wide")["status"])
        assert "needs 2 CPUs on one node; node 0 has 1 free, node 1 has 1" in status
        return True

    wait_for(refused, within=300)


def test_a_deleted_pods_cpus_return_to_the_shared_pool(node):
    shared, freed = cgroup_of(node, "shared"), cpus_of(cgroup_of(node, "by-claim"))
    assert not freed & cpus_of(shared)
    # The refused pod goes first, or it would take them.
    node.delete_pods("too-wide")
    node.delete_pods("by-claim")
    wait_for(lambda: freed <= cpus_of(shared), within=120)


def test_after_a_surge_update_the_new_orm_keeps_off_exclusive_cpus(node, orm):
    say("Updating the ORM")
    own = orm.upgrade(INVENTORY.replace("mode: all", "mode: claims"))["metadata"]
    say("Starting a pod that claims CPUs and a disk")
    cpus = {"deviceClassName": "cpus.bayplan.dev", "capacity": {"requests": ONE_CPU}}
    devices = {
        "requests": [{"name": "cpus", "exactly": cpus}, DISK],
        "constraints": [{"matchAttribute": "resource.kubernetes.io/numaNode"}],
    }
    claim = {"metadata": {"name": "aligned"}, "spec": {"devices": devices}}
    claims = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims"
    node.cluster.call("POST", claims, claim).raise_for_status()
    run_pods(node, pod("aligned", limits=ONE_CPU, claims=["aligned"], command=COMMAND))
    group, held = cgroup_of(node, own["name"], own["namespace"]), cgroup_of(node, "aligned")
    wait_for(lambda: not cpus_of(group) & cpus_of(held), within=120)
    assert "could not be changed" not in orm.log(own["name"])


def test_claimed_cpus_and_memory_are_on_the_devices_node(node):
    test_cpus_and_memory_are_on_the_devices_node(node, "aligned", "vdb", 1, 1)


def test_a_reload_of_systemd_opens_no_window_while_the_orm_runs(node):
    shared, pinned = cgroup_of(node, "shared"), cgroup_of(node, "by-plugin")
    pool, looks = cpus_of(shared), 0
    with ThreadPoolExecutor() as thread:
        reload = thread.submit(node.run, ["systemctl", "daemon-reload"])
        while not reload.done():
            assert (cpus_of(shared), has_quota(pinned)) == (pool, False)
            looks += 1
        reload.result()
    stays(lambda: (cpus_of(shared), has_quota(pinned)) == (pool, False), during=3)
    say(f"The cgroups were read {looks} times during the reload")
    assert looks


def test_a_reload_of_systemd_keeps_pinning_while_the_orm_is_stopped(node, orm):
    shared, pinned = cgroup_of(node, "shared"), cgroup_of(node, "by-plugin")
    pool, own = cpus_of(shared), cpus_of(pinned)
    orm.stop()
    node.run(["systemctl", "daemon-reload"])
    stays(lambda: (cpus_of(shared), cpus_of(pinned)) == (pool, own), during=10)
    assert not has_quota(pinned)
    assert not has_quota(pinned.parent)

    # Without the drop-in, the same reload does undo the ORM's work.
    [drop_in] = node.path(f"/run/systemd/transient/{pinned.parent.name}.d").glob("*bayplan*")
    drop_in.unlink()
    node.run(["systemctl", "daemon-reload"])
    wait_for(lambda: has_quota(pinned.parent), within=60)


def test_after_an_uninstall_a_reload_pins_nothing(node, orm):
    groups = [cgroup_of(node, name) for name in ("shared", "by-plugin", "aligned")]
    phase, log = orm.clean_up()
    assert phase == "Succeeded", log
    node.run(["systemctl", "daemon-reload"])
    stays(lambda: all(cpus_of(group) == EVERY for group in groups), during=10)
    assert has_quota(groups[1])
