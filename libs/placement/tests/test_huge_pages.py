"""The kernel lets a container take its huge pages from any of its NUMA nodes."""

import random
from itertools import permutations

from bayplan.placement import Holdings, NumaGrant, Policy, Settings, claimable
from testkit.machines import GI, uniform_machine
from testkit.planning import places, plan, wants

PAGES = "hugepages-1Gi"
MACHINE = uniform_machine(2, 4, huge_pages={PAGES: 4 * GI})


def paged(cpus, pages, **fields):
    return wants(cpus, memory={"memory": GI, PAGES: pages * GI}, **fields)


def after(*decisions):
    assert all(each.admitted for each in decisions)
    return {"on": MACHINE, "held": Holdings.of(decisions)}


def test_a_container_is_kept_off_a_node_whose_pages_another_is_confined_to():
    confined = plan(paged(1, 3), on=MACHINE)
    wide = plan(paged(5, 3), **after(confined))
    assert places(wide) == [([2, 4, 5, 6, 7], [1])]
    assert not wide.containers[0].aligned

    again = paged(
        5, 3, current_cpus=frozenset({2, 4, 5, 6, 7}), current_memory_nodes=frozenset({1})
    )
    assert places(plan(again, **after(confined))) == places(wide)


def test_a_container_that_must_span_both_nodes_is_refused_with_the_figures():
    decision = plan(paged(1, 5), **after(plan(paged(1, 3), on=MACHINE)))
    assert decision.reason == (
        "container main: of 4Gi of hugepages-1Gi on node 0, containers confined there need 3Gi, "
        "and those on other sets of nodes could take 4Gi"
    )


def test_after_one_that_spans_the_next_spans_too_unless_the_policy_forbids_it():
    wide = after(plan(paged(1, 5), on=MACHINE))
    assert places(plan(paged(1, 3), **wide))[0][1] == [0, 1]
    assert not plan(paged(1, 3), policy=Policy.SINGLE_NUMA_NODE, **wide).admitted
    assert not plan(wants(0, 0, grants=(NumaGrant(1, 1, {PAGES: GI}),)), **wide).admitted
    assert [each.memory[PAGES] for each in claimable(MACHINE, Settings(), wide["held"])] == [0, 0]


def test_every_container_gets_its_pages_in_whatever_order_they_are_touched():
    machine, rng, spanning = uniform_machine(3, 4, huge_pages={PAGES: 4 * GI}), random.Random(1), 0
    for _ in range(150):
        decisions = []
        for _ in range(4):
            container = paged(rng.choice([0, 1, 2, 5]), rng.randint(1, 6))
            policy = rng.choice(list(Policy))
            decisions.append(
                plan(container, on=machine, held=Holdings.of(decisions), policy=policy)
            )
        placed = [each.containers[0] for each in decisions if each.admitted]
        spanning += len({each.memory_nodes for each in placed}) > 1
        for order in permutations(placed):
            free = dict.fromkeys(range(3), 4 * GI)
            for each in order:
                left = sum(share.bytes for share in each.memory if share.type == PAGES)
                for node in rng.sample(each.memory_nodes, len(each.memory_nodes)):
                    left, free[node] = max(left - free[node], 0), max(free[node] - left, 0)
                assert not left, placed
    assert spanning > 50
