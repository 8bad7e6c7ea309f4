"""The kinds of trouble that reach `bayplan status`, `doctor` and the attention gauge."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal, get_args

from prometheus_client import Gauge

from bayplan.api.report.v1.types_pb2 import Attention, PodRef

Kind = Literal[
    "pod-refused",
    "pod-misaligned",
    "pod-not-enforced",
    "pod-misconfigured",
    "interface-not-moved",
    "device-lost",
    "device-unhealthy",
    "device-cordoned",
    "devices-missing",
    "dead-device-node",
    "limit-not-enforced",
    "locality-unknown",
    "eviction-blocked",
    "inventory-refused",
    "service-degraded",
    "node-not-ready",
    "report-stale",
]
ATTENTION = Gauge("bayplan_attention", "Things that an operator would act on.", ["kind"])
NODE_NOT_READY = ATTENTION.labels("node-not-ready")
"""Set by the watch of the service's own Node. It is in no report, since readers have the Node."""


def attention(
    kind: Kind, message: str, *, pod: PodRef | None = None, resource: str = "", id: str = ""
) -> Attention:
    return Attention(kind=kind, message=message, pod=pod, resource=resource, id=id)


def count_attention(items: Iterable[Attention]) -> None:
    """Set the gauge. Every kind has a value, so that an alert sees trouble end."""
    counts = Counter(item.kind for item in items)
    for kind in get_args(Kind):
        if kind != "node-not-ready":
            ATTENTION.labels(kind).set(counts[kind])
