"""Tells people of a decision: in the pod's trace, its Events, the log and the metrics."""

from collections.abc import Sequence

import structlog
from opentelemetry.trace import Span, StatusCode

from bayplan.common.cpulist import format_cpulist
from bayplan.common.kube.events import EventRecorder, Subject
from bayplan.orm.decide.planning import PlacementRequest
from bayplan.orm.metrics import DECISIONS
from bayplan.orm.state.records import PodRecord
from bayplan.placement import Decision, Hint

MAX_HINTS_TRACED = 16
log = structlog.get_logger()


class Announcer:
    """Records each decision, and each time that the ORM stands down for another manager."""

    def __init__(self, events: EventRecorder, node_name: str) -> None:
        self._events = events
        self._node = Subject(kind="Node", name=node_name, uid=node_name)

    def decided(self, request: PlacementRequest, record: PodRecord, span: Span) -> None:
        meta, decision = request.pod.metadata, record.decision
        outcome = "admitted" if decision.admitted else "refused"
        DECISIONS.labels(outcome).inc()
        log.info(
            f"a pod was {outcome}",
            pod=f"{meta.namespace}/{meta.name}",
            pod_uid=request.pod.node_uid,
            reason=decision.reason,
            flags=decision.flags,
        )
        subject = Subject(name=meta.name, namespace=meta.namespace, uid=meta.uid)
        if not decision.admitted:
            self._events.record(subject, "PlacementRefused", decision.reason)
        elif any(each.cpus or each.memory for each in decision.containers):
            self._events.record(subject, "Placed", decision.reason, warning=False)
        if decision.flags:
            self._events.record(subject, "PlacementLimited", "; ".join(decision.flags))
        if decision.admitted and record.mistakes:
            self._events.record(subject, "ClaimMisconfigured", "; ".join(record.mistakes))
        if span.is_recording():
            span.set_attributes(_attributes(request, decision))
            if not decision.admitted:
                span.set_status(StatusCode.ERROR, decision.reason)

    def observing(self, reason: str) -> None:
        log.warning("only observing", reason=reason)
        self._events.record(self._node, "PlacementObserving", f"bayplan only observes: {reason}")


def _attributes(request: PlacementRequest, decision: Decision) -> dict[str, str | bool | list[str]]:
    hints = [
        f"{container} {resource}: {_hints(offered)}"
        for container, by_resource in request.hints.items()
        for resource, offered in by_resource.items()
    ]
    hints += (
        f"{container} {device.resource}: nodes {format_cpulist(device.numa_nodes) or 'any'}"
        for container, devices in request.devices.items()
        for device in devices
    )
    placed = decision.containers
    return {
        "k8s.namespace.name": request.pod.metadata.namespace,
        "k8s.pod.name": request.pod.metadata.name,
        "bayplan.hints": hints,
        "bayplan.claims": [f"{g.claim}/{g.request} on {g.device}" for g in request.grants],
        "bayplan.admitted": decision.admitted,
        "bayplan.topology_policy": decision.topology_policy,
        "bayplan.reason": decision.reason,
        "bayplan.reasons": [f"{each.name} {reason}" for each in placed for reason in each.reasons],
        "bayplan.cpus": [f"{each.name}={format_cpulist(each.cpus)}" for each in placed],
        "bayplan.memory_nodes": [f"{c.name}={format_cpulist(c.memory_nodes)}" for c in placed],
        "bayplan.flags": list(decision.flags),
    }


def _hints(offered: Sequence[Hint] | None) -> str:
    if offered is None:
        return "any"
    shown = (
        f"{format_cpulist(hint.nodes or ()) or 'any'}{' (preferred)' * hint.preferred}"
        for hint in offered[:MAX_HINTS_TRACED]
    )
    return "; ".join(shown) or "none fit"
