"""What keeps a pod from being scheduled or placed, in figures, and what would fit. No I/O."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fractions import Fraction

from bayplan.cli.explain import alignment, doors
from bayplan.cli.explain.dra_objects import DeviceClass, DraObjects
from bayplan.cli.explain.lookup import Claim, DeviceChoice, PodFacts
from bayplan.cli.explain.owners import Rollout
from bayplan.cli.explain.selectors import UnsupportedSelectorError, selected, what_they_have
from bayplan.cli.explain.stock import Obstacle, did_you_mean, published_stock, shortage, stock_of
from bayplan.cli.nodes.attention import pod_name
from bayplan.cli.nodes.direct import pod_message
from bayplan.cli.nodes.reports import NodeReports
from bayplan.cli.nodes.requests import effective_requests
from bayplan.cli.output import counted, some
from bayplan.common.cpulist import format_cpulist
from bayplan.placement.grants import CLAIMS_DRIVER


def scheduling_obstacles(facts: PodFacts, nodes: Sequence[NodeReports]) -> Iterator[Obstacle]:
    """For a pod with no node: each request by itself, then all requests for a resource together."""
    dra = facts.dra
    wanted: dict[str, Fraction] = {}
    requests = [
        choices
        for claim in facts.claims.values()
        for choices in claim.requests.values()
        if not claim.allocated
    ]
    yield from (_absent(entry, claim) for entry, claim in facts.claims.items() if not claim.exists)
    for resource, amount in effective_requests(pod_message(facts.pod)).items():
        named = doors.class_for(resource, dra)
        if wrong_door := doors.limit_at_the_wrong_door(resource, int(amount), dra, nodes):
            yield wrong_door
        elif resource.startswith(doors.IMPLICIT_PREFIX):
            name = resource.removeprefix(doors.IMPLICIT_PREFIX)
            requests.append([DeviceChoice(device_class=name, count=int(amount))])
        elif named and named.resource != resource and not _is_allocatable(resource, nodes):
            requests.append([DeviceChoice(device_class=named.name, count=int(amount))])
        else:
            wanted[resource] = amount
    for choices in requests:
        blocked = [_blocked(choice, dra, nodes) for choice in choices]
        if all(blocked):
            yield from filter(None, blocked)
        elif len(choices) == 1 and (resource := _resource_of(choices[0], dra)):
            wanted[resource] = wanted.get(resource, 0) + Fraction(choices[0].count)
    for resource, amount in wanted.items():
        if lack := shortage(resource, amount, [stock_of(node, resource) for node in nodes]):
            yield lack
    for need in needs_on_one_numa_node(facts):
        on_offer = "cpu" not in need or not alignment.no_cpus_on_offer(nodes)
        if on_offer and (lack := alignment.no_room(need, nodes)):
            yield lack


def needs_on_one_numa_node(facts: PodFacts) -> list[alignment.Need]:
    waiting = (claim for claim in facts.claims.values() if not claim.allocated)
    return [need for claim in waiting for need in alignment.needs_of(claim, facts.dra)]


def cpus_in_the_way(node: NodeReports) -> Iterator[Obstacle]:
    held = {
        pod_name(pod.pod): format_cpulist(cpus)
        for pod in node.holdings.pods
        if (cpus := [cpu for container in pod.containers for cpu in container.cpus])
    }
    if held:
        holders = some(f"{name} ({cpus})" for name, cpus in held.items())
        yield Obstacle(f"exclusive CPUs are held by {holders}", holders=frozenset(held))


def deadlock(rollout: Rollout | None, obstacles: Iterable[Obstacle]) -> Obstacle | None:
    """The new pod waits for what an old one holds, and the old one stops only after it starts."""
    holders = {holder for obstacle in obstacles for holder in obstacle.holders}
    if not rollout or not (old := sorted(holders & rollout.old_pods)):
        return None
    return Obstacle(
        f"the rollout of {rollout.owner} is deadlocked: {some(old)} keeps what this pod needs, "
        "and is stopped only once this pod is ready",
        f"`{rollout.remedy}` in {rollout.owner}, so that the old pod stops first",
    )


def _absent(entry: str, claim: Claim) -> Obstacle:
    if claim.missing_template:
        return Obstacle(f"ResourceClaimTemplate {claim.missing_template} does not exist")
    if not claim.name:
        return Obstacle(f"claim {entry} has not been made from its template")
    return Obstacle(f"ResourceClaim {claim.name} does not exist")


def _is_allocatable(resource: str, nodes: Sequence[NodeReports]) -> bool:
    return any(node.state.allocatable.get(resource, "0") != "0" for node in nodes)


def _resource_of(choice: DeviceChoice, dra: DraObjects) -> str:
    """The inventory's resource that it takes from; admin access takes nothing."""
    found = (dra.classes or {}).get(choice.device_class)
    return found.resource if found and not choice.admin else ""


def _blocked(
    choice: DeviceChoice, dra: DraObjects, nodes: Sequence[NodeReports]
) -> Obstacle | None:
    name = choice.device_class
    if name == CLAIMS_DRIVER and (obstacle := alignment.no_cpus_on_offer(nodes)):
        return obstacle
    if wrong_door := doors.claim_at_the_wrong_door(name, choice.count, dra, nodes):
        return wrong_door
    if dra.classes is None:
        return None
    if not (found := dra.classes.get(name)):
        # People also write the resource's name, example.com/gpu, for the class gpu.example.com.
        meant = did_you_mean(doors.default_class_name(name).strip("."), dra.classes)
        advice = f"the class {meant}" if meant else some(sorted(dra.classes))
        advice = advice if meant or not advice else f"one of the classes {advice}"
        return Obstacle(f"DeviceClass {name} does not exist", advice)
    if found.resource and len(found.selectors) == 1 and not choice.selectors:
        # The reports know more than the slices, which may leave an unhealthy device out.
        stocks = [stock_of(node, found.resource) for node in nodes]
        return None if choice.admin else shortage(found.resource, Fraction(choice.count), stocks)
    with suppress(UnsupportedSelectorError):
        return _nothing_selected(choice, found, dra, nodes)
    return None


def _nothing_selected(
    choice: DeviceChoice, device_class: DeviceClass, dra: DraObjects, nodes: Sequence[NodeReports]
) -> Obstacle | None:
    if dra.devices is None:
        return None
    if not (devices := selected(device_class.selectors, dra.devices)):
        drivers = some(sorted({device.driver for device in dra.devices})) or "none"
        cause = f"DeviceClass {device_class.name} selects no published device"
        return Obstacle(f"{cause}; the drivers that publish any are: {drivers}")
    for selector in choice.selectors:
        if not (kept := selected([selector], devices)):
            candidates = f"{counted(len(devices), 'device')} of class {device_class.name}"
            cause = f"the selector `{' '.join(selector.split())}` matches none of the {candidates}"
            return Obstacle("; ".join([cause, *what_they_have(selector, devices)]))
        devices = kept
    if choice.admin or not all(device.node for device in devices):
        return None  # A device on the network belongs to no node's figures.
    if None in (stocks := [published_stock(node, devices) for node in nodes]):
        return None
    what = f"the {'selected ' * bool(choice.selectors)}devices of class {device_class.name}"
    return shortage(what, Fraction(choice.count), stocks)


def unjudged_selectors(facts: PodFacts) -> Iterator[str]:
    """Caveats: the request's selectors that cannot be tried here."""
    for claim in facts.claims.values():
        for choice in (choice for choices in claim.requests.values() for choice in choices):
            found = (facts.dra.classes or {}).get(choice.device_class)
            if found and choice.selectors and not claim.allocated:
                try:
                    selected([*found.selectors, *choice.selectors], facts.dra.devices or ())
                except UnsupportedSelectorError as error:
                    yield f"only the scheduler can evaluate the selector `{error}`"
