"""A short schedule of faults, and proof that the checker that judges it can fail."""

import os
import signal
import stat
from dataclasses import replace
from random import Random

import pytest

from chaos import cards, schedule
from chaos.checker import LOOP_EVICTIONS, Checker, Evictions
from chaos.containers import cgroup_of, running_containers
from chaos.faults import FAULTS
from chaos.stage import KINDS, PINNING_NODE, PODS, new_pod, staged_cluster
from chaos.sticks import LOCAL_MAJOR, STRANGER
from chaos.views import differing_views, unready
from testkit.waiting import wait_for


@pytest.fixture(scope="module")
def stage():
    with staged_cluster() as stage:
        yield stage


def test_the_checker_catches_each_kind_of_harm(stage):
    node, checker = stage.cluster, Checker(stage)
    pods = [new_pod(kind, PINNING_NODE) for kind in ("pinned", "plugged", "claimed")]
    names = [node.create_pod(each)["metadata"]["name"] for each in pods]
    for name in names:
        node.wait_running(name, within=120)
    assert checker.violations() == []
    wait_for(lambda: not differing_views(checker))
    found = {container.kind: container for container in running_containers(node)}

    def complaints():
        return "\n".join(checker.violations())

    def move(kind, cpus):
        group = cgroup_of(found[kind].process, "cpuset")
        # On cgroup v1 a cpuset must lie inside those of its pod and its QoS class.
        *_, top = (each for each in group.parents if each.name.startswith("kubepods"))
        for above in reversed(group.parents[: group.parents.index(top)]):
            (above / "cpuset.cpus").write_text((top / "cpuset.cpus").read_text())
        (group / "cpuset.cpus").write_text(",".join(map(str, cpus)))

    halves = [replace(found["claimed"], pod=f"half-{n}", cards=frozenset([0])) for n in range(3)]
    assert not list(cards.violations(halves[:2]))
    assert "all have card 0" in "".join(cards.violations(halves))

    node.stop("orm")  # It would repair the damage.
    try:
        move("plugged", found["pinned"].cpus)
        assert "both run on exclusive CPU" in complaints()
        move("pinned", [0])
        assert "lost its CPUs" in complaints()
        assert unready(stage) == ["orm on sandbox is not ready"]
        assert any("status says" in each for each in differing_views(checker))

        sticks = stage.sticks[PINNING_NODE]
        plugin = node.signal(
            "device-plugin", signal.SIGSTOP
        )  # It would tell of the dead device node.
        (own,) = checker.own_stick[found["plugged"].pod]
        sticks.replace(own, by=STRANGER)
        unsaid = differing_views(checker)
        sticks.replace(STRANGER, by=own)
        os.kill(plugin, signal.SIGCONT)
        assert any("status does not say so" in each for each in unsaid), unsaid

        (theirs,), thief = found["plugged"].minors, found["claimed"]
        for path in (thief.process / "root/dev").glob("stick*"):  # Its alias too.
            path.unlink()
        assert "has the device numbers set()" in complaints()
        os.mknod(thief.process / "root/dev/x", stat.S_IFCHR, os.makedev(LOCAL_MAJOR, theirs))
        for allow in cgroup_of(thief.process, "devices").glob("devices.allow"):
            allow.write_text(f"c {LOCAL_MAJOR}:{theirs} rw")
        assert "both reach device number" in complaints()
        checker = Checker(stage)  # To this one, the thief has only just started.
        assert f"{thief.pod} started on plugged1" in complaints()
    finally:
        node.start("orm")
        node.delete_pods(*names)
        wait_for(lambda: not unready(stage))


def test_the_checker_catches_a_loop_of_evictions(stage):
    evictions = Evictions(stage)
    stage.deploy(["shared"])

    def bound():
        pods = [each for each in stage.pods() if "deletionTimestamp" not in each["metadata"]]
        return pods and all(each["spec"].get("nodeName") for each in pods)

    # It is a loop once one node has seen so many.
    for _ in range(len(stage.nodes) * LOOP_EVICTIONS):
        wait_for(bound)
        if found := evictions.violations():
            break
        stage.cluster.cluster.call("DELETE", PODS)
    stage.deploy([])
    wait_for(lambda: not stage.pods())
    assert "is evicted in a loop" in "".join(found)


@pytest.mark.parametrize("seed", range(5))
def test_a_short_schedule_has_every_fault_and_none_that_clash(seed):
    rounds = list(schedule.rounds(Random(seed), len(FAULTS), ["first", "second"]))
    assert sorted(name for targets in rounds for name, _ in targets) == sorted(FAULTS)
    for targets in rounds:
        claims = [each for name, node in targets for each in FAULTS[name].claims(node)]
        assert len(claims) == len(set(claims))


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_faults_leave_the_rules_intact(stage):
    outcome = schedule.run(stage, seed=1, count=len(FAULTS), kinds=list(FAULTS))
    stage.cluster.delete_pods(*(each["metadata"]["name"] for each in stage.pods()))
    assert outcome.violations == []
    assert outcome.faults.keys() == set(FAULTS)
    assert outcome.containers.keys() == set(KINDS)
