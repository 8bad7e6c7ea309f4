"""For claims that want their CPUs, memory and devices on one NUMA node: where there is room."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from bayplan.cli.explain.dra_objects import DraObjects
from bayplan.cli.explain.lookup import Claim, DeviceChoice
from bayplan.cli.explain.stock import Obstacle, figure
from bayplan.cli.nodes.attention import pod_name
from bayplan.cli.nodes.figures import physical_devices
from bayplan.cli.nodes.reports import NodeReports
from bayplan.cli.output import some
from bayplan.common.quantity import units
from bayplan.placement.grants import CLAIMS_DRIVER, resource_name

_NUMA_ATTRIBUTES = ("numaNode", "numaNodeID")

Need = Mapping[str, int]
"""What one NUMA node must have free, by resource."""


@dataclass(frozen=True)
class NumaFigures:
    node: str
    numa_node: int
    free: dict[str, int]
    total: dict[str, int]


def needs_of(claim: Claim, dra: DraObjects) -> Iterator[Need]:
    """One for each set of requests that a constraint ties together, and each other CPU request."""
    requests = {name: choices[0] for name, choices in claim.requests.items() if len(choices) == 1}
    alone = {name for name, choice in requests.items() if choice.device_class == CLAIMS_DRIVER}
    for constraint in claim.spec.get("devices", {}).get("constraints", ()):
        if constraint.get("matchAttribute", "").endswith(_NUMA_ATTRIBUTES):
            tied = [name for name in constraint.get("requests") or requests if name in requests]
            alone -= set(tied)
            if need := sum((_amounts(requests[name], dra) for name in tied), Counter[str]()):
                yield need
    yield from (_amounts(requests[name], dra) for name in sorted(alone))


def numa_figures(needs: Sequence[Need], nodes: Sequence[NodeReports]) -> list[NumaFigures]:
    """Of the resources that are needed, on every NUMA node that has any."""
    resources = list(dict.fromkeys(resource for need in needs for resource in need))
    figures = []
    for node in nodes:
        free, total = Counter[tuple[int, str]](), Counter[tuple[int, str]]()
        for offer in () if node.orm.claims_obstacle else node.orm.numa_offers:
            for kind, amount in offer.capacity.items():
                total[offer.numa_node, kind] = amount
                free[offer.numa_node, kind] = max(amount - offer.claimed.get(kind, 0), 0)
        for device in physical_devices(node):
            if device.numa_node is not None:
                total[device.numa_node, device.resource] += device.replicas
                free[device.numa_node, device.resource] += device.free
        figures += [
            NumaFigures(
                node.name,
                numa,
                {name: free[numa, name] * (node.ready is not False) for name in resources},
                {name: total[numa, name] for name in resources},
            )
            for numa in sorted({numa for numa, name in total if name in resources})
        ]
    return figures


def no_room(need: Need, nodes: Sequence[NodeReports]) -> Obstacle | None:
    figures = numa_figures([need], nodes)
    if not any(node.deployed for node in nodes) or any(_has(f.free, need) for f in figures):
        return None
    wanted = ", ".join(f"{figure(name, amount)} of {name}" for name, amount in need.items())
    cause = f"it needs {wanted} on one NUMA node, and none has that much free"
    if nowhere := [name for name in need if not any(each.total[name] for each in figures)]:
        cause += f"; no NUMA node is known to have {some(nowhere)} at all"
    large_enough = [each for each in figures if _has(each.total, need)]
    if not large_enough:
        return Obstacle(cause, "a smaller claim, or one request for each of several NUMA nodes")
    holders = frozenset(
        pod_name(pod.pod)
        for node in nodes
        if any(each.node == node.name for each in large_enough)
        for pod in node.holdings.pods
        if any(c.cpus or any(d.resource in need for d in c.devices) for c in pod.containers)
    )
    where = some(f"{each.node} NUMA node {each.numa_node}" for each in large_enough)
    return Obstacle(cause, f"the same claim, as soon as there is room on {where}", holders)


def no_cpus_on_offer(nodes: Sequence[NodeReports]) -> Obstacle | None:
    """Why a claim for CPUs cannot be met on any node, whatever its size."""
    in_mode = [node for node in nodes if node.orm.mode == "claims" or node.orm.claims_obstacle]
    if in_mode and all(node.orm.claims_obstacle for node in in_mode):
        return Obstacle(f"the ORM offers no CPUs to claims: {in_mode[0].orm.claims_obstacle}")
    if in_mode or not any(node.deployed for node in nodes):
        return None
    modes = sorted({node.orm.mode for node in nodes} - {""})
    cause = f"its mode is {some(modes)}" if modes else "it is not deployed"
    advice = "the same pod, with the ORM deployed and `placement.mode: claims` in the inventory"
    return Obstacle(f"it claims CPUs, and no ORM offers any: {cause}", advice)


def _amounts(choice: DeviceChoice, dra: DraObjects) -> Counter[str]:
    if choice.device_class == CLAIMS_DRIVER:
        asked = {resource_name(name): units(amount) for name, amount in choice.capacity.items()}
        return +Counter({"cpu": 1} | asked)
    found = (dra.classes or {}).get(choice.device_class)
    return Counter({found.resource: choice.count} if found and found.resource else {})


def _has(amounts: Mapping[str, int], need: Need) -> bool:
    return all(amounts[name] >= amount for name, amount in need.items())
