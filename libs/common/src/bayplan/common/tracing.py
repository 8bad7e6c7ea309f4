"""Spans. All work for a pod, in any service, has the pod's UID as its trace id."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import structlog
import xxhash
from opentelemetry import context, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.types import AttributeValue

_tracer = trace.get_tracer("bayplan")
_propagator = TraceContextTextMapPropagator()
wanted_trace_id: ContextVar[int | None] = ContextVar("wanted_trace_id", default=None)
"""How `pod_span` tells the exporter's id generator which trace a root span belongs to."""


def tracing_enabled() -> bool:
    """True when the standard variables name a collector."""
    variables = os.environ
    return (
        any(variables.get(f"OTEL_EXPORTER_OTLP_{kind}ENDPOINT") for kind in ("", "TRACES_"))
        and variables.get("OTEL_SDK_DISABLED", "").lower() != "true"
        and variables.get("OTEL_TRACES_EXPORTER") != "none"
    )


def pod_trace_id(pod_uid: str) -> str:
    """32 hex digits: the UID without its dashes, or a hash of a UID that is not a UUID."""
    digits = pod_uid.replace("-", "").lower()
    if re.fullmatch("[0-9a-f]{32}", digits):
        return digits
    return xxhash.xxh3_128_hexdigest(pod_uid.encode())


@contextmanager
def pod_span(
    name: str,
    pod_uid: str,
    attributes: Mapping[str, AttributeValue] | None = None,
    *,
    pod: str = "",
    start_ns: int | None = None,
    end_ns: int | None = None,
) -> Iterator[trace.Span]:
    """A span in the pod's trace, linked to the caller's. Logs inside name the pod.

    `pod` is its namespace/name, where known. The times, in Unix nanoseconds, record work whose pod
    became known only afterwards.
    """
    trace_id = pod_trace_id(pod_uid)
    caller = trace.get_current_span().get_span_context()
    nested = caller.trace_id == int(trace_id, 16)
    wanted = wanted_trace_id.set(int(trace_id, 16))
    span = _tracer.start_span(
        name,
        context=None if nested else context.Context(),
        links=[trace.Link(caller)] if caller.is_valid and not nested else None,
        attributes={"k8s.pod.uid": pod_uid, **(attributes or {})},
        start_time=start_ns,
    )
    wanted_trace_id.reset(wanted)
    log_keys = {"trace_id": trace_id, "pod_uid": pod_uid} | ({"pod": pod} if pod else {})
    try:
        with trace.use_span(span), structlog.contextvars.bound_contextvars(**log_keys):
            yield span
    finally:
        span.end(end_ns)


@contextmanager
def request_span(name: str, metadata: Iterable[Any] | None) -> Iterator[trace.Span]:
    """A span for one incoming call, continuing the caller's trace if its metadata has one."""
    caller = _propagator.extract(dict(metadata or ()))
    with _tracer.start_as_current_span(name, caller, trace.SpanKind.SERVER) as span:
        trace_id = trace.format_trace_id(span.get_span_context().trace_id)
        with structlog.contextvars.bound_contextvars(trace_id=trace_id):
            yield span


def outgoing_metadata() -> tuple[tuple[str, str], ...]:
    """gRPC metadata that lets the callee continue the current trace."""
    carrier: dict[str, str] = {}
    _propagator.inject(carrier)
    return tuple(carrier.items())
