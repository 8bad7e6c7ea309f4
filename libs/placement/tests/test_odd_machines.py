"""Machines that are hybrid, very large, or short of something."""

from dataclasses import replace

from bayplan.hardware.topology import Cpu, Machine, NumaNode
from bayplan.placement import (
    CpuOption,
    Policy,
)
from bayplan.placement.wording import BOUNDED
from testkit.machines import GI, uniform_machine
from testkit.planning import TWO_NODES, places, plan, wants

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
