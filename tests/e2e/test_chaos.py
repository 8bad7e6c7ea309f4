"""A short schedule of faults, and proof that the checker that judges it can fail."""

import os
import stat

import pytest

from bayplan.sandbox.cgroups import ROOT as CGROUPS
from chaos import schedule
from chaos.checker import BUNDLES, Checker, differing_views, disagreements, running_containers
from chaos.faults import FAULTS
from chaos.stage import DEVICES, KINDS, LOCAL_MAJOR, new_pod, staged_node
from testkit.waiting import wait_for


@pytest.fixture(scope="module")
def node():
    with staged_node() as node:
        yield node


def test_the_checker_catches_each_kind_of_harm(node):
    names = [node.run_pod(new_pod(k))["metadata"]["name"] for k in ("pinned", "plugged", "claimed")]
    wait_for(lambda: not disagreements(node))
    checker = Checker(node)
    assert checker.violations() == []
    found = {container.kind: container for container in running_containers(node)}

    def pid(kind):
        return node.path(f"{BUNDLES}/{found[kind].id}/init.pid").read_text()

    def complaints():
        return "\n".join(checker.violations())

    def move(kind, cpus):
        group = node.path(f"/proc/{pid(kind)}/cpuset").read_text().strip()
        root = CGROUPS / "cpuset" if (CGROUPS / "cpuset").exists() else CGROUPS
        (root / group[1:] / "cpuset.cpus").write_text(",".join(map(str, cpus)))

    node.stop("orm")  # It would repair the damage.
    try:
        move("plugged", found["pinned"].cpus)
        assert "both run on exclusive CPU" in complaints()
        move("pinned", [0])
        assert "lost its CPUs" in complaints()
        assert disagreements(node) == ["not ready: orm"]
        assert any("status says" in each for each in differing_views(node))

        (theirs,), (own,) = found["plugged"].devices, found["claimed"].devices
        node.path(f"/proc/{pid('claimed')}/root/dev/chaos/{own}").unlink()
        assert "has the devices set()" in complaints()
        number = DEVICES.index(theirs)
        stolen = node.path(f"/proc/{pid('claimed')}/root/dev/chaos/{theirs}")
        os.mknod(stolen, stat.S_IFCHR, os.makedev(LOCAL_MAJOR, number))
        for allow in (CGROUPS / "devices").rglob(f"{found['claimed'].id}/devices.allow"):
            allow.write_text(f"c {LOCAL_MAJOR}:{number} rw")
        assert "both hold" in complaints()
    finally:
        node.start("orm")
        node.delete_pods(*names)
        node.wait_ready("orm")


@pytest.mark.timeout(420)
def test_every_kind_of_fault_leaves_the_rules_intact(node):
    # How soon the views agree is a speed target, which `make chaos` holds.
    outcome = schedule.run(node, seed=1, count=len(FAULTS) + 8, settle_within=60)
    assert outcome.violations == []
    assert outcome.faults.keys() == FAULTS.keys()
    assert outcome.containers.keys() == set(KINDS)
