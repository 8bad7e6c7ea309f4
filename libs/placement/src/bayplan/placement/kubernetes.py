"""From a Pod to a request."""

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
) -> PodRequest:
    """`mode` is observe, annotated or all. `devices` and `hints` are by container name.

    Raises ValueError for a quantity that is not one.
    """
    obstacle = _obstacle(pod, mode)

    def request(container: Container, *, init: bool) -> ContainerRequest:
        requested = container.resources.requested
        cpus, fraction = divmod(millis(requested.get(CPU, 0)), 1000)
        memory = {
            memory_type(name): units(quantity)
            for name, quantity in requested.items()
            if name == MEMORY or name.startswith(HUGE_PAGES)
        }
        return ContainerRequest(
            name=container.name,
            init=init,
            cpus=0 if obstacle or fraction else cpus,
            memory={} if obstacle else memory,
            devices=tuple((devices or {}).get(container.name, ())),
            hints=(hints or {}).get(container.name, {}),
            requests={name: str(quantity) for name, quantity in requested.items()},
            why_shared=obstacle or f"it asks for {requested.get(CPU, 0)} CPUs, not a whole number",
        )

    return PodRequest(
        containers=(
            *(request(c, init=c.restart_policy != "Always") for c in pod.spec.init_containers),
            *(request(c, init=False) for c in pod.spec.containers),
        ),
        topology_policy=pod.metadata.annotations.get(TOPOLOGY_POLICY_ANNOTATION, "").strip(),
    )


def _obstacle(pod: Pod, mode: str) -> str:
    """Why none of the pod's containers gets CPUs or memory of its own; empty if they can."""
    if mode == "observe":
        return "this node only observes"
    asks = pod.metadata.annotations.get(EXCLUSIVE_CPUS_ANNOTATION, "").strip().lower() == "true"
    if mode == "annotated" and not asks:
        return f'the pod does not have the annotation {EXCLUSIVE_CPUS_ANNOTATION}: "true"'
    if pod.qos_class != "Guaranteed":
        return f"the pod is {pod.qos_class}, not Guaranteed"
    if pod.spec.resources and pod.spec.resources.requested:
        return "the pod sets pod-level resources, which kubelet's rules leave out"
    return ""
