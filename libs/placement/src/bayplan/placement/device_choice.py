"""Which NUMA node a container's devices should come from, so that its CPUs can be beside them."""

from collections.abc import Mapping


def order_numa_nodes(
    free_devices: Mapping[int | None, int], count: int, free_cpus: Mapping[int, int]
) -> list[int | None]:
    """The NUMA nodes of `free_devices`, in the order to take `count` devices from them.

    First come the nodes that have enough devices, the one with most CPU room ahead; between equals,
    the one with fewest devices, which leaves the larger groups whole. The rest follow, largest
    first. The key None stands for devices whose node is unknown.

    `free_cpus` counts the CPUs that could still be exclusive.
    """

    def rank(node: int | None) -> tuple[int, float, int]:
        size = free_devices[node]
        return -min(size, count), -cpu_room(node, free_cpus, {}), size

    return sorted(free_devices, key=rank)


def cpu_room(node: int | None, free_cpus: Mapping[int, int], pending: Mapping[int, int]) -> float:
    """The exclusive CPUs that one more container could expect on a NUMA node.

    `pending` counts the containers that were given this resource on a node and lack their CPUs yet.
    Kubelet does not tell a device plugin how many CPUs a container wants. Assuming that pending
    containers share the free ones equally spreads a burst over the nodes in proportion to them.
    """
    return 0 if node is None else free_cpus.get(node, 0) / (1 + pending.get(node, 0))
