"""Plans one pod, whole."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from bayplan.hardware.topology import Machine
from bayplan.placement import wording
from bayplan.placement.attempt import Attempt
from bayplan.placement.decision import Decision, Holdings
from bayplan.placement.request import CPU, MEMORY, ContainerRequest, PodRequest
from bayplan.placement.settings import Policy, Scope, Settings

MAX_SMALLER_REQUESTS_TRIED = 8


def plan_pod(
    machine: Machine, holdings: Holdings, request: PodRequest, settings: Settings
) -> Decision:
    """Where the pod's containers would go, or why they cannot. `holdings` leaves this pod out."""
    flags = []
    obstacle = _obstacle_to_memory(machine)
    if obstacle and any(container.memory for container in request.containers):
        flags.append(f"{obstacle}, so memory is not placed")
    containers = tuple(_built_in_part(c, with_memory=not obstacle) for c in request.containers)

    if (choice := request.topology_policy) and choice != settings.topology_policy:
        if not settings.allow_pod_policy:
            flags.append(f"this node lets no pod choose its policy, so {choice[:40]!r} is ignored")
        elif choice in list(Policy):
            settings = replace(settings, topology_policy=Policy(choice))
        else:
            fault = f"{choice[:40]!r} is not a topology policy; choose from {', '.join(Policy)}"
            if any(c.cpus or c.memory or c.hints for c in containers):
                return Attempt(machine, holdings, containers, settings).refuse(fault)
            flags.append(fault)

    attempt = Attempt(machine, holdings, containers, settings)
    decision = attempt.decide()
    would_fit = () if decision.admitted else tuple(_would_fit(attempt)) or _if_alone(attempt)
    return replace(decision, would_fit=would_fit, flags=(*flags, *decision.flags))


def _obstacle_to_memory(machine: Machine) -> str:
    if machine.nodes_share_cpus:
        return "several NUMA nodes list the same CPUs"
    if not any(node.memory_bytes for node in machine.numa_nodes):
        return "the kernel gives no memory figures for its nodes"
    if not any(node.memory_bytes for node in machine.numa_nodes if node.id in machine.node_cpus):
        return "no NUMA node has both CPUs and memory"
    return ""


def _built_in_part(container: ContainerRequest, *, with_memory: bool) -> ContainerRequest:
    """Without what an external plugin gives out instead."""
    if container.cpus and CPU in container.hints:
        container = replace(container, cpus=0)
    placed = with_memory and MEMORY not in container.hints
    memory: Mapping[str, int] = {k: v for k, v in container.memory.items() if placed and v > 0}
    return container if memory == container.memory else replace(container, memory=memory)


def _if_alone(refused: Attempt) -> tuple[str, ...]:
    """For a pod that no change of its own would help."""
    alone = Attempt(refused.machine, Holdings(), refused.containers, refused.settings)
    return ("fewer pods holding exclusive CPUs or memory",) * alone.decide().admitted


def _would_fit(refused: Attempt) -> Iterator[str]:
    """Only changes that have been planned, and were admitted."""
    settings, containers = refused.settings, refused.containers

    def admits(containers: tuple[ContainerRequest, ...], settings: Settings) -> bool:
        return Attempt(refused.machine, refused.holdings, containers, settings).decide().admitted

    if culprit := refused.culprit:
        smaller = (
            replace(culprit, cpus=count)
            for count in refused.cpu_counts_to_try(culprit)[:MAX_SMALLER_REQUESTS_TRIED]
        )
        for other in smaller:
            if admits(tuple(other if c is culprit else c for c in containers), settings):
                count = wording.size_of(CPU, other.cpus)
                yield f"{count} for container {culprit.name}, instead of {culprit.cpus}"
                break
    if refused.by_policy:
        for policy in (Policy.RESTRICTED, Policy.NUMERIC, Policy.BEST_EFFORT):
            if admits(containers, replace(settings, topology_policy=policy)):
                yield f"topology policy {policy}"
        if settings.topology_scope is Scope.POD and admits(
            containers, replace(settings, topology_scope=Scope.CONTAINER)
        ):
            yield f"topology scope {Scope.CONTAINER}"
