"""What an operator would act on: the one list behind `status` and `doctor`. No I/O.

Each service reports its own trouble. This adds what no service can say of itself (that it has
stopped, or that its node has), and what the reports of an older release only imply.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import get_args

from bayplan.api.report.v1.types_pb2 import PodRef
from bayplan.cli.nodes.figures import physical_devices
from bayplan.cli.nodes.reports import NodeReports
from bayplan.common.reports.attention import Kind
from bayplan.common.reports.view import NODE_SERVICES

_FIRST: tuple[Kind, ...] = ("node-not-ready", "report-stale", "inventory-refused")
"""These are often the cause of the others."""
_ORDER = list(dict.fromkeys([*_FIRST, *get_args(Kind)]))


@dataclass(frozen=True)
class Item:
    kind: str
    node: str
    message: str
    pod: str = ""
    """namespace/name."""
    resource: str = ""
    id: str = ""
    service: str = field(default="", compare=False)
    """The service that says it, or that it is about."""

    @property
    def subject(self) -> str:
        device = " ".join(filter(None, [self.resource, self.id]))
        return ", ".join(filter(None, [self.pod, device]))


def needing_attention(nodes: Iterable[NodeReports]) -> list[Item]:
    """Likely causes first. What both doors report is listed once."""
    items = dict.fromkeys(item for node in nodes for item in _of_node(node))
    return sorted(items, key=lambda item: (_rank(item.kind), item.node, item.subject))


def pod_name(pod: PodRef) -> str:
    return f"{pod.namespace}/{pod.name}" if pod.name else ""


def _rank(kind: str) -> int:
    """A newer service may report a kind that this release does not know."""
    return _ORDER.index(kind) if kind in _ORDER else len(_ORDER)


def _of_node(node: NodeReports) -> Iterator[Item]:
    if node.ready is False:
        # Its services' silence, and whatever they last said, follow from this.
        yield Item("node-not-ready", node.name, "the node is NotReady: it is down or cut off")
        return
    yield from _silences(node)
    reported = [
        Item(each.kind, node.name, each.message, pod_name(each.pod), each.resource, each.id, name)
        for name in NODE_SERVICES
        for each in node.report(name).attention
    ]
    yield from reported
    said = {_topic(item) for item in reported}
    yield from (item for item in _implied(node) if _topic(item) not in said)


def _topic(item: Item) -> tuple[str, ...]:
    """Equal for two ways of telling the same trouble."""
    if item.id and item.kind in ("device-lost", "device-unhealthy"):
        return "device", item.resource, item.id
    return item.kind, item.service if item.kind == "service-degraded" else item.pod


def _silences(node: NodeReports) -> Iterator[Item]:
    if node.unknown:
        message = "the informer has no Redis to read reports from, and the node cannot be asked"
        yield Item("report-stale", node.name, message, service="informer")
    for name in node.stale:
        if name in NODE_SERVICES:
            message = f"{name} has stopped reporting"
        elif name in node.silences:
            message = f"{name} cannot be asked who holds devices"
        else:
            message = f"podresources cannot reach {name}"
        cause = node.silences.get(name)
        yield Item("report-stale", node.name, message + f": {cause}" * bool(cause), service=name)


def _implied(node: NodeReports) -> Iterator[Item]:
    def item(kind: Kind, service: str, message: str, **subject: str) -> Item:
        return Item(kind, node.name, message, service=service, **subject)

    claims = node.report("dra-driver").claims
    for service, error in (
        ("device-plugin", node.report("device-plugin").devices.inventory_error),
        ("dra-driver", claims.inventory_error),
    ):
        if error:
            yield item("inventory-refused", service, f"the inventory was refused: {error}")
    for problem in claims.problems:
        yield item("service-degraded", "dra-driver", f"the DRA driver: {problem}")
    reported = {each.message for each in node.report("orm").attention}
    for warning in dict.fromkeys([*node.orm.warnings, node.orm.claims_obstacle]):
        if warning and not any(warning in message for message in reported):
            yield item("service-degraded", "orm", f"the ORM: {warning}")
    for placement in node.orm.pods:
        if not placement.admitted:
            yield item("pod-refused", "orm", placement.reason, pod=pod_name(placement.pod))
    for device in physical_devices(node):
        if device.fault:
            subject = {"resource": device.resource, "id": device.id}
            for holder in dict.fromkeys(map(pod_name, device.holders)) or [""]:
                yield item("device-unhealthy", "", device.fault, pod=holder, **subject)
