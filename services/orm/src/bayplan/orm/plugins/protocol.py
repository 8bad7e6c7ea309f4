"""The plugin protocol's messages, in the ORM's words and back."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from bayplan.api.report.v1.placements_pb2 import PluginResource
from bayplan.common.cpulist import MAX_ID, parse_cpulist
from bayplan.common.kube.objects import Container, Pod
from bayplan.common.quantity import parse_quantity
from bayplan.orm.plugins.registry import PluginError
from bayplan.orm.state.records import CPUSET_PROPERTIES, Allocation, Allocations
from bayplan.placement import Hint
from bayplan.wire import resourceplugin_v1alpha1_pb2 as api

MAIN_CONTAINER_ANNOTATION = "kubernetes.io/main-container-name"
_KATALYST = "katalyst.kubewharf.io/"
MAX_RESULT_LENGTH = 4096
MAX_ACCOMPANYING = 32
MAX_STORED_HINTS = 256


class Ask(NamedTuple):
    """A container's request for one plugin's resource."""

    name: str
    """As the container wrote it, which may be an alias."""
    quantity: float


def asks_of(container: Container, name_map: Mapping[str, str]) -> dict[str, Ask]:
    """By the name of the plugin that would serve each. Raises PluginError."""
    asks: dict[str, Ask] = {}
    for name, quantity in container.resources.requested.items():
        if (target := name_map.get(name, name)) in asks:
            raise PluginError(
                f"container {container.name} requests both {asks[target].name} and {name}, "
                "which are one resource here"
            )
        asks[target] = Ask(name, float(parse_quantity(quantity)))
    return asks


def is_left_out(pod: Pod) -> bool:
    """Plugins give a DaemonSet's pods nothing, unless they are marked as the system's."""
    meta = pod.metadata
    return meta.annotations.get(f"{_KATALYST}qos_level") != "system_cores" and any(
        owner.kind == "DaemonSet" for owner in meta.owner_references
    )


def container_type_and_index(pod: Pod, container: str) -> tuple[api.ContainerType.ValueType, int]:
    """INIT, MAIN or SIDECAR, and the position in its own list. Raises LookupError."""
    if container in (names := [each.name for each in pod.spec.init_containers]):
        return api.INIT, names.index(container)
    if container not in (names := [each.name for each in pod.spec.containers]):
        raise LookupError(f"pod {pod.metadata.name} has no init or app container {container}")
    main = pod.metadata.annotations.get(MAIN_CONTAINER_ANNOTATION) or names[0]
    return api.MAIN if container == main else api.SIDECAR, names.index(container)


def resource_request(
    pod: Pod, container: str, plugin: str, ask: Ask, hint: Hint | None = None
) -> api.ResourceRequest:
    meta = pod.metadata
    kind, index = container_type_and_index(pod, container)
    return api.ResourceRequest(
        pod_uid=pod.node_uid,
        pod_namespace=meta.namespace,
        pod_name=meta.name,
        container_name=container,
        container_type=kind,
        container_index=index,
        pod_role=meta.labels.get(f"{_KATALYST}pod_role", ""),
        pod_type=meta.annotations.get(f"{_KATALYST}pod_type", ""),
        resource_name=plugin,
        hint=hint_message(hint) if hint else None,
        resource_requests={ask.name: ask.quantity},
        labels=meta.labels,
        annotations=meta.annotations,
        native_qos_class=pod.qos_class,
    )


def parse_hints(message: api.ListOfTopologyHints | None) -> tuple[Hint, ...] | None:
    """None means no preference, and no hints that nothing fits. A hint of no nodes means any."""
    if message is None:
        return None
    return tuple(Hint(frozenset(each.nodes) or None, each.preferred) for each in message.hints)


def hint_message(hint: Hint) -> api.TopologyHint:
    return api.TopologyHint(nodes=sorted(hint.nodes or ()), preferred=hint.preferred)


def parse_allocations(plugin: str, message: api.ResourceAllocation) -> Allocations:
    """Each entry under its own name, so a resource can bring others. Raises PluginError."""
    if len(message.resource_allocation) > MAX_ACCOMPANYING:
        raise PluginError(
            f"the {plugin} plugin gave more than {MAX_ACCOMPANYING} resources at once"
        )
    allocations = {plugin: Allocation(plugin=plugin)}
    for resource, info in message.resource_allocation.items():
        try:
            _check(info)
        except ValueError as error:
            raise PluginError(f"the {plugin} plugin gave a bad {resource[:80]}: {error}") from None
        hints = parse_hints(info.resource_hints if info.HasField("resource_hints") else None)
        allocations[resource] = Allocation(
            plugin=plugin,
            quantity=info.allocated_quantity,
            is_node_resource=info.is_node_resource,
            is_scalar_resource=info.is_scalar_resource,
            oci_property=info.oci_property_name,
            result=info.allocation_result,
            hints=hints and hints[:MAX_STORED_HINTS],
        )
    return allocations


def _check(info: api.ResourceAllocationInfo) -> None:
    if not math.isfinite(info.allocated_quantity):
        raise ValueError(f"its quantity is {info.allocated_quantity}")
    if len(info.allocation_result) + len(info.oci_property_name) > MAX_RESULT_LENGTH:
        raise ValueError(f"its result is longer than {MAX_RESULT_LENGTH} characters")
    if info.oci_property_name in CPUSET_PROPERTIES:
        parse_cpulist(info.allocation_result)


def satisfies(allocation: Allocation | None, ask: Ask) -> bool:
    if not allocation or not allocation.is_scalar_resource:
        return False
    return math.ceil(allocation.quantity) >= math.ceil(ask.quantity)


def held_resource(name: str, message: api.TopologyAwareResource) -> PluginResource:
    return PluginResource(
        name=name,
        is_node_resource=message.is_node_resource,
        is_scalar_resource=message.is_scalar_resource,
        quantity=message.aggregated_quantity,
        quantity_by_numa_node=_by_node(message.topology_aware_quantity_list),
        full_quantity=message.original_aggregated_quantity,
        full_quantity_by_numa_node=_by_node(message.original_topology_aware_quantity_list),
    )


def allocatable_resource(
    name: str, message: api.AllocatableTopologyAwareResource
) -> PluginResource:
    return PluginResource(
        name=name,
        is_node_resource=message.is_node_resource,
        is_scalar_resource=message.is_scalar_resource,
        quantity=message.aggregated_allocatable_quantity,
        quantity_by_numa_node=_by_node(message.topology_aware_allocatable_quantity_list),
        full_quantity=message.aggregated_capacity_quantity,
        full_quantity_by_numa_node=_by_node(message.topology_aware_capacity_quantity_list),
    )


def _by_node(quantities: Iterable[api.TopologyAwareQuantity]) -> dict[int, float]:
    totals: dict[int, float] = {}
    for each in quantities:
        if each.topology_level == api.NUMA and each.node <= MAX_ID:
            totals[each.node] = totals.get(each.node, 0) + each.resource_value
    return totals
