"""The entry points: plan one pod, and say what would help a pod that is refused."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from bayplan.hardware.topology import Machine
from bayplan.placement.advice import advice
from bayplan.placement.attempt import Attempt
from bayplan.placement.capacity import why_no_memory
from bayplan.placement.decision import Decision, Holdings
from bayplan.placement.grants import merged
from bayplan.placement.request import CPU, MEMORY, ContainerRequest, DeviceLocality, PodRequest
from bayplan.placement.settings import Policy, Settings

MAX_PLACED_CONTAINERS = 100
"""With the search's own limit, this bounds how long a pod's author can make the runtime wait."""


def plan_pod(
    machine: Machine,
    holdings: Holdings,
    request: PodRequest,
    settings: Settings,
    *,
    advise: bool = True,
    spare_devices: Sequence[DeviceLocality] = (),
) -> Decision:
    """Where the pod's containers would go, or why they cannot. `holdings` leaves this pod out.

    Advice for a refused pod plans it again up to about twenty times. A caller with a deadline
    passes `advise=False`, and calls `would_fit` afterwards.
    """
    flags = []
    no_memory = why_no_memory(machine)
    if no_memory and any(container.memory for container in request.containers):
        flags.append(f"{no_memory}, so memory is not placed")
    containers = tuple(_built_in_part(c, with_memory=not no_memory) for c in request.containers)
    to_place = [c for c in containers if c.needs_a_place]

    if (choice := request.topology_policy) and choice != settings.topology_policy:
        if not settings.allow_pod_policy:
            flags.append(f"this node lets no pod choose its policy, so {choice[:40]!r} is ignored")
        elif choice in list(Policy):
            settings = replace(settings, topology_policy=Policy(choice))
        else:
            fault = f"{choice[:40]!r} is not a topology policy; choose from {', '.join(Policy)}"
            if any(not container.grants for container in to_place):
                return Attempt(machine, holdings, containers, settings).refuse(fault)
            flags.append(fault)

    attempt = Attempt(machine, holdings, containers, settings)
    if len(to_place) > MAX_PLACED_CONTAINERS:
        return attempt.refuse(
            f"the pod has {len(to_place)} containers to place; the limit is {MAX_PLACED_CONTAINERS}"
        )
    decision = attempt.decide()
    changes = advice(attempt, spare_devices) if advise and not decision.admitted else ()
    return replace(decision, would_fit=changes, flags=(*flags, *decision.flags))


def would_fit(
    machine: Machine,
    holdings: Holdings,
    request: PodRequest,
    settings: Settings,
    spare_devices: Sequence[DeviceLocality] = (),
) -> tuple[str, ...]:
    """Changes that would admit a refused pod. `spare_devices` are free ones that it could have."""
    return plan_pod(machine, holdings, request, settings, spare_devices=spare_devices).would_fit


def _built_in_part(container: ContainerRequest, *, with_memory: bool) -> ContainerRequest:
    """The request with only the CPUs and memory that the planner itself gives out."""
    if grants := merged(container.grants):
        grants = grants if with_memory else tuple(replace(g, memory={}) for g in grants)
        granted = sum((Counter(grant.memory) for grant in grants), Counter[str]())
        return replace(container, grants=grants, cpus=sum(g.cpus for g in grants), memory=granted)
    if container.cpus and CPU in container.hints:
        container = replace(container, cpus=0)
    placed = with_memory and MEMORY not in container.hints
    memory: Mapping[str, int] = {k: v for k, v in container.memory.items() if placed and v > 0}
    return container if memory == container.memory else replace(container, memory=memory)
