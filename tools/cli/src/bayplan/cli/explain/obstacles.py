"""What keeps a pod from being scheduled or placed, in figures, and what would fit. No I/O."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from bayplan.cli.explain.lookup import PodFacts
from bayplan.cli.nodes.reports import NodeReports
from bayplan.common.cpulist import format_cpulist
from bayplan.common.kube.objects import Pod, Quantity
from bayplan.common.quantity import format_bytes, parse_quantity
from bayplan.node.holdings.counting import units

NAMES_SHOWN = 5


@dataclass(frozen=True)
class Obstacle:
    cause: str
    would_fit: str = ""


@dataclass(frozen=True)
class _Stock:
    node: NodeReports
    total: Fraction
    free: Fraction
    unhealthy: int = 0


def scheduling_obstacles(facts: PodFacts, nodes: Sequence[NodeReports]) -> Iterator[Obstacle]:
    wanted = _effective_requests(facts.pod)
    for claim in facts.claims:
        if not claim.name:
            yield Obstacle(f"claim {claim.entry} has not been made from its template")
        elif not claim.exists:
            yield Obstacle(f"ResourceClaim {claim.name} does not exist")
        for request in () if claim.allocated else claim.requests:
            if not request.class_exists:
                yield Obstacle(f"DeviceClass {request.device_class} does not exist")
            elif request.resource:
                wanted[request.resource] = wanted.get(request.resource, 0) + Fraction(request.count)
    for resource, amount in wanted.items():
        stocks = [stock for node in nodes if (stock := _stock(node, resource))]
        if amount and stocks and all(stock.free < amount for stock in stocks):
            yield _shortage(resource, amount, stocks)


def cpus_in_the_way(node: NodeReports) -> Iterator[Obstacle]:
    held = [
        f"{pod.pod.namespace}/{pod.pod.name} ({format_cpulist(cpus)})"
        for pod in node.holdings.pods
        if (cpus := [cpu for container in pod.containers for cpu in container.cpus])
    ]
    if held:
        yield Obstacle(f"exclusive CPUs are held by {_some(held)}")


def _effective_requests(pod: Pod) -> dict[str, Fraction]:
    first = [
        (c.resources.requested, c.restart_policy != "Always") for c in pod.spec.init_containers
    ]
    return _peak([*first, *((c.resources.requested, False) for c in pod.spec.containers)])


def _peak(containers: Iterable[tuple[Mapping[str, Quantity], bool]]) -> dict[str, Fraction]:
    """As the scheduler counts: the most in use at once, from each one's requests and if it ends."""
    peak: dict[str, Fraction] = {}
    lasting: dict[str, Fraction] = {}
    for requests, ends in containers:
        for resource, quantity in requests.items():
            now = lasting.get(resource, 0) + parse_quantity(quantity)
            peak[resource] = max(peak.get(resource, now), now)
            if not ends:
                lasting[resource] = now
    return peak


def _stock(node: NodeReports, resource: str) -> _Stock | None:
    """None where the node's state doesn't tell."""
    if "/" in resource and node.knows_holders:
        ids = [unit for unit in units(node.holdings) if unit.resource == resource]
        if ids or resource not in node.state.allocatable:
            free, unhealthy = sum(u.free for u in ids), sum(not u.healthy for u in ids)
            return _Stock(node, Fraction(len(ids)), Fraction(free), unhealthy)
    if resource not in node.state.allocatable:
        return None
    total = parse_quantity(node.state.allocatable[resource])
    used = sum(
        _peak((c.requests, c.init and not c.sidecar) for c in pod.containers).get(resource, 0)
        for pod in node.state.pods
        if pod.phase not in ("Succeeded", "Failed")
    )
    return _Stock(node, total, max(total - used, Fraction(0)))


def _shortage(resource: str, amount: Fraction, stocks: Sequence[_Stock]) -> Obstacle:
    def figure(value: Fraction) -> str:
        in_bytes = "/" not in resource and resource != "cpu"
        return format_bytes(int(value)) if in_bytes else f"{float(value):g}"

    need = f"it needs {figure(amount)} of {resource}"
    best = max(stocks, key=lambda stock: (stock.free, stock.total))
    if not best.total:
        offered = {device.resource for stock in stocks for device in stock.node.holdings.devices}
        others = f"; the nodes have {_some(sorted(offered))}" if offered else ""
        return Obstacle(f"{need}, which no node has{others}")
    cause = f"{need}; the most that is free is {figure(best.free)} of {figure(best.total)}"
    cause += f", on {best.node.name}"
    if best.unhealthy:
        cause += f"; {best.unhealthy} unhealthy"
    if holders := _holders(best.node, resource):
        cause += f"; held by {_some(f'{name} ({count})' for name, count in holders.most_common())}"
    if best.free:
        return Obstacle(cause, f"{figure(best.free)} of {resource}, on {best.node.name}")
    if amount <= best.total - best.unhealthy:
        return Obstacle(cause, f"the same request, once {best.node.name} has {figure(amount)} free")
    return Obstacle(cause)


def _holders(node: NodeReports, resource: str) -> Counter[str]:
    return Counter(
        f"{pod.pod.namespace}/{pod.pod.name}"
        for pod in node.holdings.pods
        for container in pod.containers
        for device in container.devices
        if device.resource == resource
    )


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    more = f" and {len(listed) - NAMES_SHOWN} more" * (len(listed) > NAMES_SHOWN)
    return ", ".join(listed[:NAMES_SHOWN]) + more
