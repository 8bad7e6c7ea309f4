"""Turns a Pod into a request, by kubelet's rule for who gets exclusive CPUs."""

from collections.abc import Mapping, Sequence

from bayplan.common.kube.objects import Container, Pod
from bayplan.common.quantity import millis, units
from bayplan.placement.request import (
    CPU,
    HUGE_PAGES,
    MEMORY,
    ContainerRequest,
    DeviceLocality,
    Hint,
    NumaGrant,
    PodRequest,
    memory_type,
)

EXCLUSIVE_CPUS_ANNOTATION = "bayplan.dev/exclusive-cpus"
TOPOLOGY_POLICY_ANNOTATION = "bayplan.dev/topology-policy"


def pod_request(
    pod: Pod,
    *,
    mode: str = "all",
    devices: Mapping[str, Sequence[DeviceLocality]] | None = None,
    hints: Mapping[str, Mapping[str, Sequence[Hint] | None]] | None = None,
    grants: Mapping[str, Sequence[NumaGrant]] | None = None,
) -> PodRequest:
    """`mode` is observe, annotated, all or claims. The mappings are by container name.

    Grants are honoured in every mode and QoS class, since the scheduler has already made them.
    Raises ValueError for a quantity that is not one.
    """
    obstacle = _obstacle(pod, mode)

    def request(container: Container) -> ContainerRequest:
        requested = container.resources.requested
        cpus, fraction = divmod(millis(requested.get(CPU, 0)), 1000)
        memory = {
            memory_type(name): units(quantity)
            for name, quantity in requested.items()
            if name == MEMORY or name.startswith(HUGE_PAGES)
        }
        return ContainerRequest(
            name=container.name,
            init=pod.ends_early(container),
            cpus=0 if obstacle or fraction else cpus,
            memory={} if obstacle else memory,
            grants=tuple((grants or {}).get(container.name, ())),
            devices=tuple((devices or {}).get(container.name, ())),
            hints=(hints or {}).get(container.name, {}),
            requests={name: str(quantity) for name, quantity in requested.items()},
            why_shared=obstacle or f"it asks for {requested.get(CPU, 0)} CPUs, not a whole number",
        )

    return PodRequest(
        containers=tuple(map(request, pod.all_containers)),
        topology_policy=pod.metadata.annotations.get(TOPOLOGY_POLICY_ANNOTATION, "").strip(),
    )


def _obstacle(pod: Pod, mode: str) -> str:
    """Why none of the pod's containers gets CPUs or memory of its own; empty if they can."""
    if mode == "observe":
        return "this node only observes"
    if mode == "claims":
        return "on this node exclusive CPUs come from claims, and it has no claim for any"
    asks = asks_for_exclusive_cpus(pod)
    if mode == "annotated" and not asks:
        return f'the pod does not have the annotation {EXCLUSIVE_CPUS_ANNOTATION}: "true"'
    if pod.qos_class != "Guaranteed":
        return f"the pod is {pod.qos_class}, not Guaranteed"
    if pod.spec.resources and pod.spec.resources.requested:
        return "the pod sets pod-level resources, which kubelet's rules leave out"
    return ""


def asks_for_exclusive_cpus(pod: Pod) -> bool:
    return pod.metadata.annotations.get(EXCLUSIVE_CPUS_ANNOTATION, "").strip().lower() == "true"
