"""The device plugin's preference beside the ORM, on a node that pretends to have two sockets.

The capture has four VFs on each NUMA node, and 10 and 12 CPUs that can be exclusive.
"""

from testkit.aligned import VF, given_cpuset, inventory, numa_nodes_of, orm_report, unpack_machine
from testkit.sandbox import pod, running_sandbox
from testkit.waiting import wait_for

PLACEMENT = {"mode": "all", "topologyPolicy": "single-numa-node"}


def test_a_burst_of_five_pods_is_spread_so_that_all_of_them_fit(shared_data, short_tmp):
    names = [f"cnf-{number}" for number in range(5)]
    with running_sandbox(
        inventory=inventory(PLACEMENT, expose="device-plugin"),
        services=["device-plugin", "orm"],
        machine=unpack_machine(shared_data, short_tmp),
        kubelet_config={"nodeStatusUpdateFrequency": "500ms"},
    ) as node:
        wait_for(lambda: node.get("node", "sandbox")["status"]["allocatable"].get(VF) == "8")
        wait_for(lambda: orm_report(node).placements.allocatable_cpus)
        for name in names:
            node.create_pod(pod(name, limits={"cpu": "4", "memory": "64Mi", VF: 1}))

        sockets = []
        for name in names:
            cpus, memory_nodes = given_cpuset(node, node.wait_running(name))
            address = node.pod_exec(name, "echo $PCIDEVICE_EXAMPLE_COM_VF")
            [socket] = numa_nodes_of(node, address)
            # The capture's even CPUs are on NUMA node 0.
            assert ([cpu % 2 for cpu in cpus], set(memory_nodes)) == ([socket] * 4, {socket})
            sockets.append(socket)
        assert sorted(sockets) == [0, 0, 1, 1, 1]
