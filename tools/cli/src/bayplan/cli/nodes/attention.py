"""What an operator would act on: the one list behind `status` and `doctor`. No I/O.

Each service reports its own trouble. This adds what no service can say of itself (that it has
stopped, or that its node has), and the unhealthy devices that no service names.
"""

import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import get_args

from bayplan.api.report.v1.types_pb2 import PodRef
from bayplan.cli.nodes.figures import physical_devices
from bayplan.cli.nodes.reports import NodeReports
from bayplan.common.reports.attention import Kind
from bayplan.common.reports.view import NODE_SERVICES, STALE

_FIRST: tuple[Kind, ...] = ("node-not-ready", "report-stale", "inventory-refused")
"""These are often the cause of the others."""
_OF_A_RUNNING_SERVICE: tuple[Kind, ...] = ("inventory-refused", "service-degraded")
"""These say how a service carries on, which is untrue once it has stopped."""
OF_THE_CLUSTER = ("device-tainted", "pod-waiting", "pod-failed")
"""No service reports these. `status` learns of them from the API server."""
_ORDER = list(dict.fromkeys([*_FIRST, *get_args(Kind), *OF_THE_CLUSTER]))


@dataclass(frozen=True)
class Item:
    """One thing that needs attention."""

    kind: str
    node: str
    message: str
    pod: str = ""
    """namespace/name."""
    resource: str = ""
    id: str = ""
    service: str = field(default="", compare=False)
    """The service that says it, or that it is about."""
    label: str = ""
    """The device's readable name, where the message lacks it."""

    @property
    def sentence(self) -> str:
        """The message, after its pod and device. A message that has the resource names both."""
        is_named = self.resource in re.findall(r"[^\s,;]*[^\s,;:]", self.message)
        device = "" if is_named else f"{self.resource} {self.label or self.id}".strip()
        subject = ", ".join(filter(None, [self.pod, device]))
        return f"{subject}: {self.message}" if subject else self.message


def needing_attention(nodes: Iterable[NodeReports]) -> list[Item]:
    return in_order(item for node in nodes for item in _of_node(node))


def in_order(items: Iterable[Item]) -> list[Item]:
    """Likely causes first."""
    return sorted(items, key=lambda i: (_rank(i.kind), i.node, i.pod, i.resource, i.id))


def uncordon_command(node: str, resource: str, id_: str) -> str:
    # A shortened id can begin with a dash.
    return shlex.join(["bayplan", "uncordon", *["--"] * id_.startswith("-"), node, resource, id_])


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
    once: dict[Item | str, Item] = {}
    for item in (*reported, *_unhealthy(node, reported)):
        if item.kind not in _OF_A_RUNNING_SERVICE or node.view(item.service).freshness != STALE:
            # Several services read the inventory, and each has its own words for a refusal.
            once.setdefault(item.kind if item.kind == "inventory-refused" else item, item)
    yield from once.values()


def _silences(node: NodeReports) -> Iterator[Item]:
    if node.unknown:
        message = "the informer has no Redis to read reports from, and the node cannot be asked"
        yield Item("report-stale", node.name, message, service="informer")
    for name in node.stale:
        if name in NODE_SERVICES:
            message = f"{name} has stopped reporting"
            if name in node.silences and not node.view(name).report:
                message = f"{name} gives no report"
        elif name in node.silences:
            message = f"{name} cannot be asked who holds devices"
        else:
            message = f"podresources cannot reach {name}"
        cause = node.silences.get(name)
        yield Item("report-stale", node.name, message + f": {cause}" * bool(cause), service=name)


def _unhealthy(node: NodeReports, reported: Iterable[Item]) -> Iterator[Item]:
    """Such as a device that kubelet does not offer, which only the merged reports show."""
    told = {(i.resource, i.id) for i in reported if i.kind in ("device-lost", "device-unhealthy")}
    for each in physical_devices(node):
        if each.fault and (each.resource, each.id) not in told:
            for pod in dict.fromkeys(map(pod_name, each.holders)) or [""]:
                yield Item(
                    "device-unhealthy",
                    node.name,
                    each.fault,
                    pod,
                    each.resource,
                    each.id,
                    label=each.label,
                )
