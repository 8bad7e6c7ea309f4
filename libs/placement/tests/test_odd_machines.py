"""Machines that are hybrid, very large, or short of something."""

import cProfile
from dataclasses import replace

from bayplan.hardware.topology import Cpu, Machine, NumaNode
from bayplan.placement import (
    CpuOption,
    Holdings,
    PodRequest,
    Policy,
    Settings,
    plan_pod,
    shared_cpus,
)
from bayplan.placement.wording import BOUNDED
from testkit.machines import GI, uniform_machine
from testkit.planning import TWO_NODES, isolating, places, plan, wants

SINGLE, FULL_CORES = Policy.SINGLE_NUMA_NODE, frozenset({CpuOption.FULL_CORES})
HYBRID = Machine(
    cpus=tuple(
        Cpu(id=id_, core=core, socket=0, numa_node=0, efficiency=core > 2)
        for id_, core in enumerate([0, 0, 1, 1, 2, 2, 3, 4])
    ),
    numa_nodes=(NumaNode(id=0, memory_bytes=16 * GI),),
)


def test_a_node_without_cpus_is_never_granted_and_its_devices_use_the_nearest():
    far = NumaNode(id=2, memory_bytes=512 * GI, distances={0: 28, 1: 17, 2: 10})
    machine = replace(TWO_NODES, numa_nodes=(*TWO_NODES.numa_nodes, far))
    assert places(plan(wants(1, gpus=[2]), on=machine, policy=SINGLE)) == [([4], [1])]
    assert "512Gi on nodes without CPUs is not given out" in plan(wants(1, 40), on=machine).reason


def test_a_node_without_memory_is_left_out_of_the_memory_nodes():
    machine = replace(TWO_NODES, numa_nodes=(TWO_NODES.numa_nodes[0], NumaNode(id=1)))
    assert places(plan(wants(1, gpus=[1]), on=machine)) == [([4], [0])]


def test_cpus_in_no_node_are_given_only_by_best_effort():
    cpus = tuple(replace(c, numa_node=c.numa_node or None) for c in TWO_NODES.cpus)
    machine = Machine(cpus=cpus, numa_nodes=TWO_NODES.numa_nodes[1:])
    assert places(plan(wants(6), on=machine)) == [([1, 2, 4, 5, 6, 7], [1])]
    assert not plan(wants(6), on=machine, policy=Policy.RESTRICTED).admitted
    for policy in Policy:
        assert places(plan(wants(2), on=machine, policy=policy)) == [([4, 5], [1])]


def test_memory_is_not_confined_to_one_of_several_emulated_nodes():
    machine = replace(uniform_machine(1, memory=GI), nodes_share_cpus=True)
    decision = plan(wants(1, 4), on=machine)
    assert places(decision) == [([1], [])]
    assert "list the same CPUs" in decision.flags[0]


def test_memory_is_not_placed_where_all_of_it_is_on_nodes_without_cpus():
    nodes = NumaNode(id=0), NumaNode(id=1, memory_bytes=16 * GI)
    decision = plan(wants(1), on=replace(uniform_machine(1), numa_nodes=nodes))
    assert places(decision) == [([1], [])]
    assert "no NUMA node has both CPUs and memory" in decision.flags[0]


def test_a_size_of_huge_page_that_the_machine_lacks_is_named():
    decision = plan(wants(1, memory={"hugepages-1Gi": GI}))
    assert decision.reason.endswith("hugepages-1Gi; the machine has no pages of that size")


def test_memory_is_not_placed_where_the_kernel_gives_no_figures():
    decision = plan(wants(1), on=uniform_machine(memory=0))
    assert places(decision) == [([1], [])]
    assert "no memory figures" in decision.flags[0]


def test_a_hybrid_processor_gives_performance_cores_first_and_whole():
    assert places(plan(wants(2), on=HYBRID))[0][0] == [2, 3]
    assert places(plan(wants(3), on=HYBRID, cpu_options=FULL_CORES))[0][0] == [2, 3, 6]
    assert "add up" in plan(wants(3), on=HYBRID, held=[6, 7], cpu_options=FULL_CORES).reason


def test_performance_cores_come_first_where_each_cluster_is_called_a_socket():
    cpus = (Cpu(id=n, core=n, socket=n // 4, numa_node=0, efficiency=n < 4) for n in range(8))
    assert places(plan(wants(2), on=replace(HYBRID, cpus=tuple(cpus))))[0][0] == [4, 5]


def test_spreading_across_cores_works_where_siblings_are_numbered_together():
    options = frozenset({CpuOption.ACROSS_CORES})
    assert places(plan(wants(2), on=HYBRID, cpu_options=options))[0][0] == [2, 4]


def test_node_ids_beyond_64_bits_work():
    machine = uniform_machine([0, 1, 33, 73])
    assert places(plan(wants(1, gpus=[73]), on=machine, policy=SINGLE)) == [([12], [73])]


def test_a_bounded_search_says_so_and_still_finds_close_nodes():
    machine = uniform_machine(64, 4, distance=lambda a, b: 10 + 20 * (a % 16 != b % 16))
    assert not plan(wants(14, 60), on=machine).flags
    decision = plan(wants(14, 60), on=machine, prefer_closest_numa_nodes=True)
    assert places(decision)[0][1] == [0, 16, 32, 48]
    assert decision.flags == (BOUNDED,)
    assert "56 more have at most 4" in decision.containers[0].reasons[0]


def test_a_container_keeps_to_one_l3_cache_whose_core_is_half_taken():
    machine = uniform_machine(1, 8, 2)
    machine = replace(machine, cpus=tuple(replace(c, l3=c.core // 4) for c in machine.cpus))
    held, options = Holdings(), frozenset({CpuOption.ALIGN_BY_L3})
    for count in (4, 3, 4):
        decision = plan(wants(count), on=machine, held=held, cpu_options=options)
        held = held.adding(decision)
    assert places(decision)[0][0] == [6, 7, 14, 15]


def test_no_cpuset_mixes_isolated_cpus_with_ordinary_ones():
    machine = isolating(uniform_machine(1, 8), 3, 4, 5, 6)
    assert shared_cpus(machine, Holdings()) == {0, 1, 2, 7}
    given = [places(plan(wants(count), on=machine))[0][0] for count in (1, 3, 4)]
    assert given == [[3], [1, 2, 7], [3, 4, 5, 6]]
    both = plan(wants(3, name="a"), wants(3, name="b"), on=machine)
    assert [cpus for cpus, _ in places(both)] == [[1, 2, 7], [3, 4, 5]]
    refused = plan(wants(5), on=machine)
    assert refused.reason.endswith(
        "3 more are ordinary, and no cpuset mixes isolated and ordinary CPUs"
    )
    assert refused.would_fit == ("4 CPUs for container main, instead of 5",)


def test_the_kind_of_cpu_that_aligns_wins_and_the_shared_pool_keeps_an_ordinary_one():
    machine = isolating(TWO_NODES, 4, 5, 6, 7)
    assert places(plan(wants(2, gpus=[1]), on=machine)) == [([4, 5], [1])]
    assert places(plan(wants(1, gpus=[0]), on=machine, policy=SINGLE)) == [([1], [0])]
    assert places(plan(wants(4), on=machine, reserved_cpus=frozenset()))[0][0] == [4, 5, 6, 7]


def test_the_work_for_one_pod_is_bounded_whatever_it_asks():
    machine = uniform_machine(64, 4, distance=lambda a, b: 10 + (a ^ b) % 23)
    settings = Settings(prefer_closest_numa_nodes=True)

    def calls_to_plan(count):
        containers = [wants(120, 300, name=str(n), init=n < count - 2) for n in range(count)]
        request = PodRequest(containers=tuple(containers))
        with cProfile.Profile() as profile:
            decision = plan_pod(machine, Holdings(), request, settings, advise=False)
        return decision, sum(entry.callcount for entry in profile.getstats())

    decision, calls = calls_to_plan(6)
    assert decision.admitted
    assert BOUNDED in decision.flags
    assert calls < 500_000
    assert calls_to_plan(101)[0].reason == "the pod has 101 containers to place; the limit is 100"
