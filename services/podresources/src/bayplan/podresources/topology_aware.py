"""Katalyst's fields: CPUs, memory and plugins' resources as quantities by NUMA node."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from bayplan.api.report.v1.placements_pb2 import PluginResource
from bayplan.api.report.v1.types_pb2 import Machine
from bayplan.node.holdings.counting import cpu_nodes
from bayplan.wire import podresources_v1_pb2 as v1

Amounts = Mapping[int | None, float]
"""By NUMA node. What is on no known node counts in the total alone."""


class NumaLayout:
    """Sorts what is held, and what can be given out, by one machine's NUMA nodes."""

    def __init__(self, machine: Machine) -> None:
        self._node_of = cpu_nodes(machine)
        self._capacity: defaultdict[str, dict[int | None, float]] = defaultdict(dict)
        self._capacity["cpu"].update(Counter(self._node_of.values()).items())
        for node in machine.numa_nodes:
            for kind, size in node.memory_capacity.items():
                self._capacity[kind][node.id] = size

    def held(
        self, container: v1.ContainerResources, plugins: Sequence[PluginResource]
    ) -> list[v1.TopologyAwareResource]:
        return [
            v1.TopologyAwareResource(
                resource_name=each.name,
                is_node_resource=each.is_node_resource,
                is_scalar_resource=each.is_scalar_resource,
                aggregated_quantity=each.quantity,
                original_aggregated_quantity=each.full_quantity,
                topology_aware_quantity_list=_by_node(each.quantity_by_numa_node),
                original_topology_aware_quantity_list=_by_node(each.full_quantity_by_numa_node),
            )
            for each in self._resources(container.cpu_ids, container.memory, plugins, {})
        ]

    def allocatable(
        self,
        cpus: Sequence[int],
        memory: Sequence[v1.ContainerMemory],
        plugins: Sequence[PluginResource],
    ) -> list[v1.AllocatableTopologyAwareResource]:
        return [
            v1.AllocatableTopologyAwareResource(
                resource_name=each.name,
                is_node_resource=each.is_node_resource,
                is_scalar_resource=each.is_scalar_resource,
                aggregated_allocatable_quantity=each.quantity,
                aggregated_capacity_quantity=each.full_quantity,
                topology_aware_allocatable_quantity_list=_by_node(each.quantity_by_numa_node),
                topology_aware_capacity_quantity_list=_by_node(each.full_quantity_by_numa_node),
            )
            for each in self._resources(cpus, memory, plugins, self._capacity)
        ]

    def _resources(
        self,
        cpus: Sequence[int],
        memory: Sequence[v1.ContainerMemory],
        plugins: Sequence[PluginResource],
        full: Mapping[str, Amounts],
    ) -> Iterable[PluginResource]:
        """A plugin's account of a resource replaces the built-in one."""
        amounts: defaultdict[str, defaultdict[int | None, float]]
        amounts = defaultdict(lambda: defaultdict(float))
        for cpu in cpus:
            amounts["cpu"][self._node_of.get(cpu)] += 1
        for block in memory:
            # A block over several nodes doesn't say how much is on each, so it is split evenly.
            nodes: list[int | None] = [node.ID for node in block.topology.nodes] or [None]
            for node in nodes:
                amounts[block.memory_type][node] += block.size / len(nodes)
        built_in = [_scalar(name, each, full.get(name) or each) for name, each in amounts.items()]
        return {resource.name: resource for resource in (*built_in, *plugins)}.values()


def _scalar(name: str, amounts: Amounts, full: Amounts) -> PluginResource:
    return PluginResource(
        name=name,
        is_scalar_resource=True,
        quantity=sum(amounts.values()),
        full_quantity=sum(full.values()),
        quantity_by_numa_node={node: each for node, each in amounts.items() if node is not None},
        full_quantity_by_numa_node={node: each for node, each in full.items() if node is not None},
    )


def _by_node(amounts: Mapping[int, float]) -> list[v1.TopologyAwareQuantity]:
    return [
        v1.TopologyAwareQuantity(node=node, resource_value=amount)
        for node, amount in sorted(amounts.items())
        if node >= 0
    ]
