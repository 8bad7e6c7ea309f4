"""How much of a resource each node has free, and what to say when none has enough. No I/O."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from fractions import Fraction

from bayplan.cli.explain.dra_objects import PublishedDevice
from bayplan.cli.nodes.attention import pod_name, uncordon_command
from bayplan.cli.nodes.figures import PhysicalDevice, physical_devices, unmatched
from bayplan.cli.nodes.reports import NodeReports
from bayplan.cli.nodes.requests import unrequested
from bayplan.cli.output import some
from bayplan.common.quantity import format_bytes, parse_quantity

HUGE_PAGES = "hugepages-"


@dataclass(frozen=True)
class Obstacle:
    cause: str
    would_fit: str = ""
    holders: frozenset[str] = frozenset()
    """The pods that have what it needs, each as namespace/name."""
    manifest: str = ""
    """What to write instead."""


@dataclass(frozen=True, kw_only=True)
class Stock:
    node: NodeReports
    total: Fraction
    free: Fraction
    unhealthy: int = 0
    cordoned: Sequence[PhysicalDevice] = ()
    holders: Counter[str] = field(default_factory=Counter)


def figure(resource: str, amount: Fraction | int) -> str:
    in_bytes = resource in ("memory", "ephemeral-storage") or resource.startswith(HUGE_PAGES)
    return format_bytes(int(amount)) if in_bytes else f"{float(amount):g}"


def stock_of(node: NodeReports, resource: str) -> Stock | None:
    """None where what is known of the node does not tell."""
    if "/" in resource and node.knows_holders:
        devices = [device for device in physical_devices(node) if device.resource == resource]
        if devices or resource not in node.state.allocatable:
            return device_stock(node, devices)
    if not node.state.allocatable or (node.state.name and not node.state.has_synced):
        return None
    if resource not in node.state.allocatable:
        lacks_it = resource.startswith(HUGE_PAGES) or ("/" in resource and not node.deployed)
        return Stock(node=node, total=Fraction(0), free=Fraction(0)) if lacks_it else None
    total = parse_quantity(node.state.allocatable[resource])
    return Stock(node=node, total=total, free=unrequested(node.state)[resource])


def device_stock(node: NodeReports, devices: Sequence[PhysicalDevice]) -> Stock:
    return Stock(
        node=node,
        total=Fraction(sum(device.replicas for device in devices)),
        free=Fraction(sum(device.free for device in devices)),
        unhealthy=sum(device.replicas for device in devices if device.fault),
        cordoned=[device for device in devices if device.cordoned],
        holders=Counter(pod_name(pod) for device in devices for pod in device.holders),
    )


def published_stock(node: NodeReports, selected: Collection[PublishedDevice]) -> Stock | None:
    """Of devices that selectors have picked, whichever driver publishes them."""
    here = [device for device in selected if device.node == node.name]
    names = {(device.driver, device.name) for device in here}
    driver = node.report("dra-driver").claims.driver
    if here and all(device.driver == driver for device in here):
        ours = [d for d in physical_devices(node) if any((driver, n) in names for n in d.names)]
        return device_stock(node, ours)
    if here and (not node.knows_holders or any(device.shareable for device in here)):
        return None
    holder_of = {
        (held.driver, held.id): pod_name(pod.pod)
        for pod in node.holdings.pods
        for container in pod.containers
        for held in container.devices
        if (held.driver, held.id) in names
    }
    total, holders = Fraction(len(here)), Counter(holder_of.values())
    return Stock(node=node, total=total, free=total - len(holder_of), holders=holders)


def shortage(resource: str, amount: Fraction, stocks: Sequence[Stock | None]) -> Obstacle | None:
    """None if some node has enough. `resource` may also describe selected devices."""
    known = [stock for stock in stocks if stock]
    up = [stock for stock in known if stock.node.ready is not False]
    if not amount or not known or any(stock.free >= amount for stock in up):
        return None
    need = f"it needs {figure(resource, amount)} of {resource}"
    if down := [s.node.name for s in known if s.node.ready is False and s.total >= amount]:
        need += f" (NotReady, and so left out: {some(down)})"
    if not any(stock.total for stock in up):
        if None in stocks:  # A node of which too little is known may have it.
            return None
        return _absence(need, resource, [stock.node for stock in up], elsewhere=bool(down))
    best = max(up, key=lambda stock: (stock.free, stock.total))
    free, name = figure(resource, best.free), best.node.name
    cause = f"{need}; the most that is free is {free} of {figure(resource, best.total)}, on {name}"
    cause += f"; {best.unhealthy} unhealthy" * bool(best.unhealthy)
    cordoned = sum(device.replicas for device in best.cordoned)
    cause += f"; {cordoned} cordoned" * bool(cordoned)
    if best.holders:
        cause += f"; held by {some(f'{pod} ({n})' for pod, n in best.holders.most_common())}"
    if best.free:
        advice = f"{free} of {resource}, on {name}"
    elif amount <= best.total - best.unhealthy - cordoned:
        advice = f"the same request, once {name} has {figure(resource, amount)} free"
    elif amount <= best.total - best.unhealthy:
        command = uncordon_command(name, best.cordoned[0].resource, best.cordoned[0].id)
        advice = f"the same request, after `{command}`"
    else:
        advice = ""
    return Obstacle(cause, advice, frozenset(pod for stock in up for pod in stock.holders))


def did_you_mean(name: str, known: Collection[str]) -> str:
    return next(iter(get_close_matches(name, known, n=1, cutoff=0.7)), "")


def _absence(
    need: str, resource: str, nodes: Sequence[NodeReports], *, elsewhere: bool
) -> Obstacle:
    cause = f"{need}, which no {'other ' * elsewhere}node has"
    if resource.startswith(HUGE_PAGES):
        return _no_huge_pages(cause, resource, nodes)
    if reasons := [f"{n.name}: {why}" for n in nodes if (why := unmatched(n).get(resource))]:
        return Obstacle(f"{cause}; it is in the inventory, and matches nothing on {reasons[0]}")
    offered = sorted({device.resource for node in nodes for device in node.holdings.devices})
    if elsewhere or not offered:
        return Obstacle(cause)
    meant = did_you_mean(resource, offered)
    return Obstacle(f"{cause}; the nodes have {some(offered)}", meant and f"the name {meant}")


def _no_huge_pages(cause: str, resource: str, nodes: Sequence[NodeReports]) -> Obstacle:
    unnoticed = [
        node.name
        for node in nodes
        if any(numa.memory_capacity.get(resource) for numa in node.holdings.machine.numa_nodes)
    ]
    if unnoticed:
        cause += f"; the kernel has some on {some(unnoticed)}, which kubelet has not counted"
        return Obstacle(cause, "the same request, after a restart of kubelet there")
    others = {
        name
        for node in nodes
        for name, amount in node.state.allocatable.items()
        if name.startswith(HUGE_PAGES) and parse_quantity(amount)
    }
    cause += f"; the nodes have {some(sorted(others))}" * bool(others)
    size = resource.removeprefix(HUGE_PAGES).removesuffix("i")
    how = f"boot it with hugepagesz={size} hugepages=N"
    return Obstacle(cause, f"the same request, on a node that sets huge pages aside: {how}")
