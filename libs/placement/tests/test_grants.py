"""Containers whose NUMA nodes and amounts the scheduler has chosen."""

import random
from dataclasses import replace

import pytest

from bayplan.common.kube.objects import Container, Pod, PodSpec, Resources
from bayplan.placement import (
    CpuOption,
    Holdings,
    MemoryShare,
    NumaGrant,
    Policy,
    Scope,
    Settings,
    claimable,
    cpu_step,
    plan_pod,
    pod_request,
    shared_cpus,
)
from testkit.machines import GI, uniform_machine
from testkit.planning import TWO_NODES, isolating, places, plan, wants

FULL_CORES = frozenset({CpuOption.FULL_CORES})


def granted(*amounts, **fields):
    grants = tuple(NumaGrant(node, cpus, {"memory": GI}) for node, cpus in amounts)
    return wants(0, 0, grants=grants, **fields)


@pytest.mark.parametrize("scope", Scope)
@pytest.mark.parametrize("policy", Policy)
def test_a_container_gets_exactly_its_grants_under_any_policy(policy, scope):
    containers = granted((1, 2), name="a"), granted((0, 1), (1, 1), (0, 1), name="b")
    decision = plan(*containers, policy=policy, topology_scope=scope, asks="misspelled")
    assert places(decision) == [([4, 5], [1]), ([1, 2, 6], [0, 1])]
    assert Holdings.of([decision]).memory == (
        MemoryShare("memory", 0, 2 * GI),
        MemoryShare("memory", 1, 2 * GI),
    )


def test_a_grant_that_does_not_fit_is_refused_and_never_moved():
    decision = plan(granted((1, 3)), held=Holdings(frozenset({4, 5})))
    assert decision.reason == (
        "container main: its claim needs 3 CPUs on NUMA node 1, which has 2 free"
    )
    assert decision.would_fit == ("fewer pods holding exclusive CPUs or memory",)
    assert "1 CPU on NUMA node 7, which has 0 free" in plan(granted((7, 1))).reason
    pages = wants(0, 0, grants=(NumaGrant(0, 1, {"hugepages-2048Ki": GI}),))
    assert "1Gi of hugepages-2Mi on NUMA node 0, which has 0 free" in plan(pages).reason


def test_a_running_container_keeps_its_cpus_only_on_the_granted_node():
    first, running = granted((1, 1), name="a"), granted((1, 2), current_cpus=frozenset({4, 7}))
    assert places(plan(first, running)) == [([5], [1]), ([4, 7], [1])]
    assert places(plan(granted((1, 2), current_cpus=frozenset({1, 7})))) == [([4, 7], [1])]


def test_an_init_containers_cpus_are_reused_and_a_sibling_takes_no_granted_place():
    decision = plan(granted((1, 4), name="init", init=True), granted((1, 3)))
    assert places(decision) == [([4, 5, 6, 7], [1]), ([4, 5, 6], [1])]
    assert places(plan(wants(2, name="a"), granted((0, 3)))) == [([4, 5], [1]), ([1, 2, 3], [0])]


def test_a_device_away_from_the_grants_is_marked():
    assert plan(granted((0, 1), (1, 1), gpus=[0, 1])).flags == ()
    decision = plan(granted((0, 1), gpus=[1]))
    assert decision.admitted
    assert not decision.containers[0].aligned


def test_in_mode_claims_only_grants_count_whatever_the_qos_class():
    limits = Resources(limits={"cpu": 2, "memory": "1Gi"})
    containers = Container(name="a"), Container(name="b", resources=limits)
    pod = Pod(spec=PodSpec(containers=containers, resources=limits))
    request = pod_request(pod, mode="claims", grants={"a": [NumaGrant(1, 2)]})
    decision = plan_pod(TWO_NODES, Holdings(), request, Settings())
    assert places(decision) == [([4, 5], [1]), ([], [])]
    assert "come from claims" in decision.containers[1].reasons[0]


def test_the_offer_leaves_out_what_is_reserved():
    machine = uniform_machine(2, 4, 2, huge_pages={"hugepages-1Gi": 2 * GI})
    settings = Settings(
        reserved_cpus=frozenset({0}),
        cpu_options=FULL_CORES,
        reserved_memory=(MemoryShare("memory", 0, GI),),
    )
    assert claimable(machine, settings) == (
        NumaGrant(0, 6, {"memory": 13 * GI, "hugepages-1Gi": 2 * GI}),
        NumaGrant(1, 8, {"memory": 14 * GI, "hugepages-1Gi": 2 * GI}),
    )
    assert (cpu_step(machine, settings), cpu_step(machine, Settings())) == (2, 1)
    assert [g.cpus for g in claimable(machine, Settings(reserved_cpus=frozenset()))] == [7, 8]
    assert [g.cpus for g in claimable(isolating(TWO_NODES, 2, 3, 5, 6, 7), Settings())] == [2, 3]


def test_the_offer_leaves_out_what_pods_hold_without_a_claim():
    held = Holdings(frozenset({0, 5}), (MemoryShare("memory", 1, GI),))
    assert claimable(TWO_NODES, Settings(reserved_cpus=frozenset()), held) == (
        NumaGrant(0, 2, {"memory": 16 * GI}),
        NumaGrant(1, 3, {"memory": 15 * GI}),
    )


def test_any_claims_within_the_offer_fit_under_churn():
    placed = 0
    for seed in range(60):
        draw = random.Random(seed)
        machine = uniform_machine(2, 6, 2)
        offline = draw.sample(range(1, 24), draw.choice([0, 0, 3]))
        machine = replace(machine, cpus=tuple(c for c in machine.cpus if c.id not in offline))
        machine = isolating(machine, *draw.sample(range(1, 24), draw.choice([0, 4, 20])))
        options = {
            "reserved_cpus": draw.choice([None, frozenset(), frozenset({0, 7})]),
            "cpu_options": frozenset(draw.sample(list(CpuOption), draw.randint(0, 1))),
        }
        settings = Settings(**options)
        step, live = cpu_step(machine, settings), []
        for _ in range(25):
            live = [each for each in live if draw.random() < 0.8]
            offer = draw.choice(claimable(machine, settings))
            left = offer.cpus - sum(count for node, count, _ in live if node == offer.numa_node)
            if not (count := min(draw.randint(1, 4) * step, left)):
                continue
            held = Holdings.of(decision for *_, decision in live)
            request = wants(0, 0, grants=(NumaGrant(offer.numa_node, count),))
            decision = plan(request, on=machine, held=held, **options)
            [(cpus, _)] = places(decision)
            assert len(cpus) == count
            assert set(cpus) <= machine.node_cpus[offer.numa_node] - held.cpus
            assert len({machine.cpu_by_id[cpu].isolated for cpu in cpus}) == 1
            after = held.adding(decision)
            assert shared_cpus(machine, after).isdisjoint(after.cpus)
            if step > 1:
                assert all(c <= after.cpus or not c & after.cpus for c in machine.cores.values())
            live.append((offer.numa_node, count, decision))
            placed += 1
    assert placed > 500
