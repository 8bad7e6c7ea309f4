"""Joins the nodes' reports with what the scheduler sees. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product

from bayplan.cli.cluster.facts import ClusterFacts
from bayplan.cli.cluster.live import node_of
from bayplan.cli.cluster.stuck import StuckPods
from bayplan.cli.nodes.attention import Item, in_order, needing_attention
from bayplan.cli.nodes.figures import Place, ResourceFigures, resource_figures
from bayplan.cli.nodes.reports import NodeReports
from bayplan.cli.output import some
from bayplan.dra.selection import Taint, untolerated
from bayplan.dra.slices import Device
from bayplan.node.holdings.counting import full_numa_nodes, resources_with_a_place
from bayplan.placement.grants import CLAIMS_DRIVER
from bayplan.placement.request import CPU
from bayplan.scheduling.scheduler import MOST_FREE, Scheduler
from bayplan.scheduling.verdict import UndecidedError


class Overview:
    """What needs attention, and what is free. `namespace` hides the others' pods."""

    def __init__(
        self,
        nodes: Sequence[NodeReports],
        namespace: str | None = None,
        facts: ClusterFacts | None = None,
    ) -> None:
        self.nodes, self.namespace = nodes, namespace
        self._facts = facts = facts or ClusterFacts()
        specs = {each.metadata.name: each.spec for each in facts.nodes}
        self._scheduler = Scheduler(facts.snapshot)
        self._places = {node.name: node_of(node, specs.get(node.name)) for node in nodes}
        self.figures = {node.name: self._figures(node) for node in nodes}
        stuck = StuckPods(self._scheduler, self._places, nodes, facts)
        items = [*needing_attention(nodes), *self._taint_rules(), *stuck.items]
        self.attention = in_order(each for each in items if not each.pod or self._shows(each.pod))
        queues = {wanted: [*filter(self._shows, pods)] for wanted, pods in stuck.queues.items()}
        self.queues = {wanted: pods for wanted, pods in queues.items() if pods}

    @property
    def caveats(self) -> list[str]:
        """What is left out for want of rights."""
        hidden = some(self._facts.unreadable, None)
        return [f"cannot list {hidden}, so waiting pods and taints may be missing"] * bool(hidden)

    def awaiting_inventory(self, node: NodeReports) -> list[str]:
        """The services that have not yet been given the ConfigMap's latest edit."""
        return [
            service
            for service in node.fresh
            if (read := node.report(service).inventory_digest)
            and read != self._facts.inventory_digests.get((node.name, service), read)
        ]

    def full_places(self, node: NodeReports) -> set[Place]:
        """Where free devices are stranded: no CPU is left, counting claims not prepared yet."""
        left = self._scheduler.usage.left
        offers = (each for each in self._devices(node) if each.id.driver == CLAIMS_DRIVER)
        spent = (each.numa_node for each in offers if CPU in each.capacity and left(each, CPU) < 1)
        full = full_numa_nodes(node.holdings) | {each for each in spent if each is not None}
        return set(product(resources_with_a_place(node.holdings), full))

    def rule_taints(self, node: NodeReports) -> dict[tuple[str, str], Taint]:
        """By resource and id, for the devices that a DeviceTaintRule keeps pods off."""
        return {
            (device.resource or device.id.driver, device.readable_id): taint
            for device in self._devices(node)
            for taint in untolerated(device.taints, ())
            if taint.rule
        }

    def _shows(self, pod: str) -> bool:
        return not self.namespace or pod.startswith(f"{self.namespace}/")

    def _devices(self, node: NodeReports) -> list[Device]:
        return self._scheduler.devices_on(self._places[node.name])

    def _figures(self, node: NodeReports) -> list[ResourceFigures]:
        """For a DRA resource, the scheduler has the last word on what is free."""
        full = self.full_places(node)
        figures = {each.name: each for each in resource_figures(node, full)}
        published = defaultdict(list)
        for device in self._devices(node):
            published[device.resource].append(device)
        if node.ready is False or "resourceclaims" in self._facts.unreadable:
            return list(figures.values())
        for found in self._facts.snapshot.classes.values():
            if not (own := figures.get(found.resource)) or not (devices := published.get(own.name)):
                continue
            with suppress(UndecidedError):
                place = self._places[node.name]
                free = self._scheduler.free_devices(place, found.name)
                if len(free) < MOST_FREE:
                    figures[own.name] = replace(
                        own,
                        held=max(own.held or 0, sum(map(self._scheduler.usage.picks_of, devices))),
                        free=len(free),
                        stranded=sum((own.name, device.numa_node) in full for device in free),
                    )
        tainted = Counter(resource for resource, _ in self.rule_taints(node))
        return [replace(each, tainted=tainted[each.name]) for each in figures.values()]

    def _taint_rules(self) -> Iterator[Item]:
        for node in self.nodes:
            devices = defaultdict(list)
            for (resource, id_), taint in self.rule_taints(node).items():
                devices[resource, taint].append(id_)
            for (resource, taint), ids in devices.items():
                message = f"{some(ids)} of {resource}: tainted with {taint}"
                untainted = (d for d in self._devices(node) if not d.taints)
                if any(d.readable_id in ids and d.resource.startswith(resource) for d in untainted):
                    message += "; its other replicas or shares stay open, until `bayplan cordon`"
                yield Item(
                    "device-tainted", node.name, message, "", resource, ids[0] * (len(ids) == 1)
                )
