"""Every row of upstream's hint-merge and CPU-assignment tables."""

import json

import pytest

from bayplan.hardware.topology import Cpu, Machine, NumaNode
from bayplan.placement import CpuOption, Hint, Policy
from bayplan.placement.alignment import align
from bayplan.placement.cpus import take_cpus
from bayplan.placement.merge import hint_rank, target_width
from bayplan.placement.search import Search
from testkit.machines import uniform_machine


@pytest.fixture(scope="module")
def merges(shared_data):
    tables = json.loads((shared_data / "cases/topology-merge.json").read_text())
    tested = {"merge", "none", "numeric", "compare", "target_width"}
    assert tables.keys() - {"source", "format"} == tested
    assert all(tables[name] for name in tested)
    return tables


@pytest.fixture(scope="module")
def assignments(shared_data):
    tables = json.loads((shared_data / "cases/cpu-assignment.json").read_text())
    assert tables.keys() - {"source", "format", "topologies"} == {"packed", "spread", "distributed"}
    return tables


def hint(row):
    return Hint(None if row["nodes"] is None else frozenset(row["nodes"]), row["preferred"])


def aligned(policy, case):
    listed = {
        name: hints and [hint(row) for row in hints]
        for provider in case["providers"] or [None]
        for name, hints in (provider or {"*": None}).items()
    }
    return align(policy, listed, [], Search(uniform_machine(case.get("numa_nodes", 4))))


def test_kubelets_policies(merges):
    for case in merges["merge"]:
        found = aligned(Policy(case["policy"]), case)
        assert found.hints == dict.fromkeys(case["expected_keys"], hint(case["expected"])), case
        assert found.admitted == case["derived_admit"], case


def test_policy_none(merges):
    for case in merges["none"]:
        found = aligned(Policy.NONE, case)
        assert (found.admitted, found.hints) == (case["admit"], case["expected"]), case


def test_policy_numeric(merges):
    for case in merges["numeric"]:
        found = aligned(Policy.NUMERIC, case)
        assert case["align"] == ["cpu", "memory"]
        assert found.admitted == (case["expected"] is not None), case
        assert found.hints == {k: hint(row) for k, row in (case["expected"] or {}).items()}, case


def test_comparing_two_hints(merges):
    search = Search(uniform_machine(4))
    for case in merges["compare"]:
        current = hint(case["current"] or {"nodes": [], "preferred": False})
        ranks = [
            hint_rank(h, case["target_width"], search) for h in (hint(case["candidate"]), current)
        ]
        assert ("candidate" if ranks[0] < ranks[1] else "current") == case["winner"], case


def test_the_target_width(merges):
    for case in merges["target_width"]:
        lists = [[hint(row) for row in rows] for rows in case["hints"]]
        assert target_width(lists) == case["expected"], case


@pytest.mark.parametrize("table", ["packed", "spread", "distributed"])
def test_cpu_assignment(assignments, table):
    assert assignments[table]
    for case in assignments[table]:
        rows = assignments["topologies"][case["topology"]]["cpus"]
        machine = Machine(
            cpus=tuple(Cpu(id=r[0], core=r[1], socket=r[2], numa_node=r[3], l3=r[4]) for r in rows),
            numa_nodes=tuple(NumaNode(id=node) for node in sorted({row[3] for row in rows})),
        )
        options = set(map(CpuOption, case.get("options", [CpuOption.ACROSS_NUMA])))
        options |= {CpuOption.FULL_CORES} if case.get("group_size", 1) > 1 else set()
        arguments = machine, frozenset(case["available"]), case["count"], options
        if case["error"]:
            with pytest.raises(ValueError, match=f"{case['count']} of {len(case['available'])}"):
                take_cpus(*arguments)
        else:
            assert sorted(take_cpus(*arguments)) == case["expected"], case
