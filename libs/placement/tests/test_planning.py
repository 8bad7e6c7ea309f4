import random
from itertools import combinations
from typing import get_args

import msgspec
import pytest

from bayplan.common.errors import ConfigError
from bayplan.hardware.inventory import placement as placement_config
from bayplan.placement import (
    Alternative,
    CpuOption,
    Decision,
    DeviceLocality,
    Hint,
    Holdings,
    MemoryShare,
    Policy,
    Scope,
    Settings,
    allocatable_memory,
    reserved_cpus,
    shared_cpus,
)
from bayplan.placement.capacity import settings_problems
from testkit.machines import GI, uniform_machine
from testkit.planning import TWO_NODES, places, plan, wants

SINGLE, FULL_CORES = Policy.SINGLE_NUMA_NODE, frozenset({CpuOption.FULL_CORES})


def test_cpus_and_memory_go_beside_the_device():
    decision = plan(wants(2, gpus=[1]))
    assert places(decision) == [([4, 5], [1])]
    assert decision.reason == "main has CPUs 4-5 and memory on node 1"
    assert decision.containers[0].alternatives == (Alternative((0,), "its devices are on node 1"),)
    assert not decision.flags


def test_a_refusal_gives_the_figures_and_what_would_fit():
    decision = plan(wants(4, gpus=[1]), held=[4], policy=SINGLE)
    assert not decision.admitted
    assert decision.reason == (
        "container main: needs 4 CPUs on one node; node 0 has 3 free, node 1 has 3; "
        "its example.com/gpu is on node 1; policy single-numa-node needs everything on one node"
    )
    assert decision.would_fit == (
        "3 CPUs for container main, instead of 4",
        "topology policy best-effort",
    )
    assert Holdings.of([decision]) == Holdings()


def test_a_full_machine_says_that_only_other_pods_can_make_room():
    full = plan(wants(1), held=range(8))
    assert full.would_fit == ("fewer pods holding exclusive CPUs or memory",)
    assert plan(wants(1, gi=10_000), held=range(8)).would_fit == ()


def test_best_effort_starts_beside_the_device_and_says_that_it_fell_short():
    decision = plan(wants(4, gpus=[1]), held=[4])
    assert places(decision) == [([1, 5, 6, 7], [0, 1])]
    assert decision.flags == ("container main is not aligned as well as it could be",)


def test_best_effort_takes_nodes_that_have_room_over_the_lowest():
    held = [1, 2, 4, 5, 6, 8, 12]
    assert places(plan(wants(5), on=uniform_machine(4, 4), held=held)) == [
        ([9, 10, 11, 13, 14], [2, 3])
    ]


def test_policy_none_ignores_devices_but_keeps_memory_with_the_cpus():
    assert places(plan(wants(2, gpus=[1]), policy=Policy.NONE)) == [([1, 2], [0])]


def test_restricted_refuses_unequal_widths_which_numeric_admits():
    decision = plan(wants(6), policy=Policy.RESTRICTED)
    assert "needs 6 CPUs on 2 nodes" in decision.reason
    assert "needs 1Gi of memory on one node" in decision.reason
    assert "topology policy numeric" in decision.would_fit
    assert places(plan(wants(6), policy=Policy.NUMERIC)) == [([1, 2, 4, 5, 6, 7], [0, 1])]


def test_devices_on_different_nodes_are_pointed_out():
    flag = "container main has devices on different nodes: its 2 example.com/gpu are on nodes 0-1"
    assert flag in plan(wants(2, gpus=[0, 1])).flags
    assert not plan(wants(2, gpus=[0, 1]), policy=SINGLE).admitted
    unpinned = plan(wants(0, 0, gpus=[0, 1]), policy=SINGLE)
    assert (unpinned.admitted, unpinned.flags) == (True, (flag,))


@pytest.mark.parametrize(("nodes", "expected"), [((), 0), ((7,), 0), ((0, 1), 0), ((1, 7), 1)])
def test_a_device_without_one_known_node_refuses_no_pod(nodes, expected):
    container = wants(1, devices=(DeviceLocality("example.com/nic", nodes),))
    assert places(plan(container, policy=SINGLE))[0][1] == [expected]


def test_closest_nodes_break_a_tie():
    machine = uniform_machine(4, 4, distance=lambda a, b: {0: 10, 2: 12}.get(abs(a - b), 32))
    assert places(plan(wants(6, 20), on=machine))[0][1] == [0, 1]
    closest = plan(wants(6, 20), on=machine, prefer_closest_numa_nodes=True)
    assert places(closest)[0][1] == [0, 2]
    assert closest.containers[0].alternatives[0].reason == "its mean distance is 21.0, against 11.0"


def test_pod_scope_aligns_the_containers_together():
    containers = wants(2, name="a"), wants(2, name="b")
    assert places(plan(*containers, policy=SINGLE)) == [([1, 2], [0]), ([4, 5], [1])]
    together = {"policy": SINGLE, "topology_scope": Scope.POD}
    assert places(plan(*containers, **together)) == [([4, 5], [1]), ([6, 7], [1])]
    refused = plan(*containers, held=[4], **together)
    assert refused.reason.startswith("the pod: needs 4 CPUs on one node")
    assert "topology scope container" in refused.would_fit


def test_a_pod_chooses_its_policy_unless_the_operator_forbids_it():
    assert not plan(wants(6), asks="single-numa-node").admitted
    forbidden = plan(wants(6), asks="single-numa-node", allow_pod_policy=False)
    assert (forbidden.admitted, forbidden.topology_policy) == (True, "best-effort")
    assert "'single-numa-node' is ignored" in forbidden.flags[0]


def test_a_misspelled_policy_refuses_only_a_pod_with_something_to_place():
    refused = plan(wants(1), asks="single-node")
    assert not refused.admitted
    assert refused.reason.startswith("'single-node' is not a topology policy; choose from none,")
    assert plan(wants(0, 0), asks="single-node").admitted


def test_the_lowest_core_is_reserved_unless_it_is_the_only_one():
    assert reserved_cpus(uniform_machine(2, 4, 2), Settings()) == {0, 8}
    assert reserved_cpus(uniform_machine(1, 1, 2), Settings()) == {0}
    assert reserved_cpus(TWO_NODES, Settings(reserved_cpus=frozenset({3, 99}))) == {3}
    assert "has 7 free (of 8, other pods hold 0 and it reserves 1)" in plan(wants(8)).reason


def test_reservations_that_the_machine_lacks_are_named_and_the_lowest_core_is_kept():
    settings = Settings(
        reserved_cpus=frozenset(range(64, 72)), reserved_memory=(MemoryShare("memory", 3, GI),)
    )
    assert reserved_cpus(TWO_NODES, settings) == {0}
    assert settings_problems(TWO_NODES, settings) == [
        "reservedCpus lists 64-71, but this machine's CPUs are 0-7; it reserves 0",
        "reservedMemory keeps 1Gi of memory on NUMA node 3, but this machine has 0 there",
    ]
    assert not settings_problems(TWO_NODES, Settings(reserved_cpus=frozenset({1})))


def test_the_shared_pool_is_never_emptied():
    reserved = frozenset()
    refused = plan(wants(4), held=range(4), reserved_cpus=reserved)
    assert "at least one must stay in the shared pool" in refused.reason
    assert refused.would_fit == ("3 CPUs for container main, instead of 4",)
    assert shared_cpus(TWO_NODES, Holdings.of([plan(wants(7), reserved_cpus=reserved)])) == {7}


def test_full_cores_are_never_split():
    machine = uniform_machine(1, 4, 2)
    options = {"on": machine, "cpu_options": FULL_CORES, "reserved_cpus": frozenset({0})}
    assert "gives whole cores of 2" in plan(wants(3), **options).reason
    assert places(plan(wants(2), held=[1], **options))[0][0] == [2, 6]
    assert "has 4 free on whole cores" in plan(wants(6), held=[1], **options).reason


def test_spreading_across_nodes_gives_equal_shares():
    options = frozenset({CpuOption.ACROSS_NUMA})
    assert places(plan(wants(6), cpu_options=options))[0][0] == [1, 2, 3, 4, 5, 6]


def test_options_that_exclude_each_other_are_refused():
    with pytest.raises(ConfigError, match="across-cores and full-pcpus-only cannot be used"):
        Settings(cpu_options=FULL_CORES | {CpuOption.ACROSS_CORES})


def test_memory_and_huge_pages_are_accounted_on_each_node():
    machine = uniform_machine(huge_pages={"hugepages-1Gi": 4 * GI})
    container = wants(1, memory={"memory": GI, "hugepages-1Gi": 3 * GI})
    holdings = Holdings()
    for expected in ([([1], [0])], [([4], [1])]):
        decision = plan(container, on=machine, held=holdings, policy=SINGLE)
        assert places(decision) == expected
        holdings = holdings.adding(decision)
    refused = plan(container, on=machine, held=holdings)
    assert "needs 3Gi of hugepages-1Gi; node 0 has 1Gi free, node 1 has 1Gi" in refused.reason
    assert not plan(wants(1, 13), on=machine, policy=SINGLE).admitted


def test_the_inventorys_settings_carry_over():
    kept = placement_config.ReservedMemory(numa_node=0, limits={"hugepages-2048Ki": GI})
    config = placement_config.PlacementConfig(topology_policy="numeric", reserved_memory=(kept,))
    settings = Settings.from_config(config)
    assert settings.topology_policy is Policy.NUMERIC
    assert allocatable_memory(
        uniform_machine(1, huge_pages={"hugepages-2Mi": 3 * GI}), settings
    ) == (
        MemoryShare("memory", 0, 13 * GI),
        MemoryShare("hugepages-2Mi", 0, 2 * GI),
    )
    assert set(get_args(placement_config.TopologyPolicy)) == set(Policy)
    assert set(get_args(placement_config.CpuOption)) == set(CpuOption)


def test_init_containers_are_reused_and_sidecars_are_not():
    decision = plan(
        wants(1, 2, name="sidecar"),
        wants(3, 12, name="init", init=True),
        wants(2, 12, name="app"),
        on=uniform_machine(1, 8),
    )
    assert [cpus for cpus, _ in places(decision)] == [[1], [2, 3, 4], [2, 3]]
    assert Holdings.of([decision]) == Holdings(
        frozenset({1, 2, 3, 4}), (MemoryShare("memory", 0, 14 * GI),)
    )


def test_an_init_container_goes_where_its_successor_must():
    decision = plan(wants(1, name="init", init=True), wants(2, gpus=[1]), policy=SINGLE)
    assert places(decision) == [([4], [1]), ([4, 5], [1])]


def test_reuse_never_causes_a_refusal():
    decision = plan(wants(1, name="init", init=True), wants(4), policy=SINGLE)
    assert places(decision) == [([1], [0]), ([4, 5, 6, 7], [1])]


def test_a_pod_is_refused_whole():
    decision = plan(wants(1, name="small"), wants(7, name="large"))
    assert decision.reason.startswith("container large: needs 7 CPUs")
    assert decision.reason.endswith("the pod's other containers take 1 CPU")
    assert [(c.name, c.cpus) for c in decision.containers] == [("small", ()), ("large", ())]


def test_a_resize_moves_no_sibling_and_keeps_the_cpus_that_it_can():
    def running(name, count, *cpus):
        nodes = frozenset({cpus[0] // 4})
        return wants(count, name=name, current_cpus=frozenset(cpus), current_memory_nodes=nodes)

    grown = plan(running("a", 3, 6, 7), running("b", 1, 4), policy=SINGLE)
    assert places(grown) == [([5, 6, 7], [1]), ([4], [1])]
    assert places(plan(running("a", 1, 6, 7))) == [([6], [1])]
    now_reserved = plan(running("a", 2, 6, 7), reserved_cpus=frozenset({7}))
    assert places(now_reserved) == [([4, 6], [1])]


def test_a_plugins_hints_join_the_merge_and_can_replace_a_built_in_resource():
    on_node_1 = Hint(frozenset({1}), True)
    [placed] = plan(wants(2, hints={"example.com/cache": [on_node_1]})).containers
    assert (placed.cpus, placed.hints) == ((4, 5), {"example.com/cache": on_node_1})
    assert places(plan(wants(2, hints={"cpu": [on_node_1]}))) == [([], [1])]
    assert places(plan(wants(2, hints={"memory": [on_node_1]}))) == [([4, 5], [])]
    refused = plan(wants(2, hints={"example.com/cache": []}), policy=Policy.RESTRICTED)
    assert "the plugin for example.com/cache has no node to offer" in refused.reason


def test_in_pod_scope_every_containers_hints_count():
    def hinted(name, *nodes):
        return wants(1, name=name, hints={"a/b": [Hint(frozenset({n}), True) for n in nodes]})

    decision = plan(hinted("a", 0, 1), hinted("b", 1), topology_scope=Scope.POD)
    assert places(decision) == [([4], [1]), ([5], [1])]


def test_a_decision_survives_being_stored():
    decision = plan(wants(2, gpus=[1], hints={"a/b": None}, requests={"cpu": "2"}))
    assert msgspec.json.decode(msgspec.json.encode(decision), type=Decision) == decision


@pytest.mark.parametrize(("nodes", "rounds"), [(1, 40), (2, 60), (4, 40), (34, 4)])
def test_under_churn_nothing_has_two_holders(nodes, rounds):
    machine = uniform_machine(nodes, 4, 2)
    for seed in range(rounds):
        draw, decisions = random.Random(seed), []
        options = draw.choice([(), *combinations(CpuOption, 1), list(CpuOption)[:2]])
        settings = {
            "policy": draw.choice(list(Policy)),
            "topology_scope": draw.choice(list(Scope)),
            "cpu_options": frozenset(options),
            "reserved_cpus": draw.choice([None, frozenset()]),
        }
        for _ in range(20):
            containers = [
                wants(draw.randint(0, 2 + 2 * nodes), draw.randint(1, 9), name=str(n), init=init)
                for n, init in enumerate([draw.random() < 0.5, draw.random() < 0.5, False])
            ][draw.randrange(3) :]
            before = Holdings.of(decisions)
            decision = plan(*containers, on=machine, held=before, **settings)
            running = set(before.cpus)
            for asked, placed in zip(containers, decision.containers, strict=True):
                assert len(placed.cpus) == asked.cpus * decision.admitted
                assert running.isdisjoint(placed.cpus)
                running.update(() if asked.init else placed.cpus)
            after = before.adding(decision)
            assert machine.cpu_ids - after.cpus
            assert all(share.bytes <= 16 * GI for share in after.memory)
            if CpuOption.FULL_CORES in options:
                assert all(len(core & after.cpus) != 1 for core in machine.cores.values())
            decisions = [d for d in [*decisions, decision] if draw.random() < 0.85]


@pytest.mark.parametrize(
    ("count", "nodes"),
    [(7, [2, 3]), (5, [2, 3]), (3, [2]), (1, [2]), (9, [0, 2, 3])],
)
def test_a_container_on_two_nodes_keeps_what_it_can_when_resized(count, nodes):
    current = frozenset(range(8, 14))
    resized = wants(count, current_cpus=current, current_memory_nodes=frozenset({2, 3}))
    [(cpus, memory_nodes)] = places(plan(resized, on=uniform_machine(4, 4)))
    assert len(current.intersection(cpus)) == min(count, len(current))
    assert memory_nodes == nodes


def test_keeping_cpus_never_makes_an_imperfect_placement_wider():
    resized = wants(6, current_cpus=frozenset({12}))
    decision = plan(resized, on=uniform_machine(4, 4), held=[13, 14, 15])
    assert places(decision)[0][1] == [0, 1]


@pytest.mark.parametrize("policy", [SINGLE, Policy.RESTRICTED, Policy.NUMERIC])
def test_pod_scope_keeps_a_container_with_siblings_that_are_not_planned_again(policy):
    def place(*nodes, held=(), scope=Scope.POD):
        alone = wants(2, sibling_nodes=frozenset(nodes))
        return plan(alone, on=uniform_machine(4, 4), held=held, policy=policy, topology_scope=scope)

    assert places(place(2)) == places(place(2, 3)) == [([8, 9], [2])]
    assert places(place(2, scope=Scope.CONTAINER)) == [([1, 2], [0])]
    assert "the rest of its pod is on node 2" in place(2, held=range(8, 11)).reason


def test_pod_scope_keeps_a_container_with_siblings_that_keep_their_cpus():
    kept, grown = wants(1, name="a", current_cpus=frozenset({1})), wants(3, name="b")
    assert not plan(kept, grown, policy=SINGLE, topology_scope=Scope.POD).admitted
