"""What would admit a refused pod. A change is named only after it has been planned and has fit."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from bayplan.placement import wording
from bayplan.placement.attempt import Attempt
from bayplan.placement.decision import Holdings
from bayplan.placement.request import CPU, ContainerRequest, DeviceLocality
from bayplan.placement.settings import Policy, Scope, Settings

MAX_TRIES_OF_A_KIND = 8


def advice(refused: Attempt, spare_devices: Sequence[DeviceLocality]) -> tuple[str, ...]:
    """Phrases that complete "It would fit with"."""
    changes = (
        *_other_devices(refused, spare_devices),
        *_fewer_cpus(refused),
        *_looser_settings(refused),
    )
    if changes:
        return changes
    alone = Attempt(refused.machine, Holdings(), refused.containers, refused.settings)
    return ("fewer pods holding exclusive CPUs or memory",) * alone.decide().admitted


def _admits(refused: Attempt, containers: Sequence[ContainerRequest], settings: Settings) -> bool:
    return Attempt(refused.machine, refused.holdings, tuple(containers), settings).decide().admitted


def _other_devices(refused: Attempt, spare: Sequence[DeviceLocality]) -> Iterator[str]:
    """Tries swapping the container's devices for free ones that are all on one NUMA node."""
    if not refused.by_policy:
        return
    whole_pod = refused.settings.topology_scope is Scope.POD
    movers = [c for c in refused.containers if whole_pod or c is refused.culprit]
    own = list(dict.fromkeys(device for c in movers for device in c.devices if device.numa_nodes))
    resources = {device.resource for device in own}
    nodes = {node for device in spare if device.resource in resources for node in device.numa_nodes}
    freest_first = sorted(nodes, key=lambda node: (-refused.free_cpus_on(node), node))
    for node in freest_first[:MAX_TRIES_OF_A_KIND]:
        offers: defaultdict[str, list[DeviceLocality]] = defaultdict(list)
        for device in reversed(spare):
            if node in device.numa_nodes:
                offers[device.resource].append(device)
        swaps: list[tuple[DeviceLocality, DeviceLocality]] = []
        moved = {}
        for container in movers:
            devices = list(container.devices)
            for index, device in enumerate(devices):
                if device.numa_nodes and node not in device.numa_nodes and offers[device.resource]:
                    devices[index] = offers[device.resource].pop()
                    swaps.append((device, devices[index]))
            moved[container.name] = replace(container, devices=tuple(devices))
        containers = [moved.get(c.name, c) for c in refused.containers]
        if swaps and _admits(refused, containers, refused.settings):
            yield wording.other_devices(swaps, node)
            return


def _fewer_cpus(refused: Attempt) -> Iterator[str]:
    if not (culprit := refused.culprit) or culprit.grants:
        return
    for count in refused.cpu_counts_to_try(culprit)[:MAX_TRIES_OF_A_KIND]:
        containers = [replace(c, cpus=count) if c is culprit else c for c in refused.containers]
        if _admits(refused, containers, refused.settings):
            size = wording.size_of(CPU, count)
            yield f"{size} for container {culprit.name}, instead of {culprit.cpus}"
            return


def _looser_settings(refused: Attempt) -> Iterator[str]:
    if not refused.by_policy:
        return
    settings, containers = refused.settings, refused.containers
    for policy in (Policy.RESTRICTED, Policy.NUMERIC, Policy.BEST_EFFORT):
        if _admits(refused, containers, replace(settings, topology_policy=policy)):
            yield f"topology policy {policy}"
    by_container = replace(settings, topology_scope=Scope.CONTAINER)
    if settings != by_container and _admits(refused, containers, by_container):
        yield f"topology scope {Scope.CONTAINER}"
