import json
import random
import subprocess
import sys
import uuid

import pytest
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from bayplan.common import tracing
from bayplan.common.trace_export import tracer_provider

UID = "0b5c1e0e-54a1-4c0f-9a55-0123456789ab"
CALLER = "4bf92f3577b34da6a3ce929d0e0e4736"


@pytest.fixture
def record(monkeypatch):
    """A provider of the test's own: the global one can be set only once in a process."""

    def start():
        provider, exporter = tracer_provider("test", "n1"), InMemorySpanExporter()
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        monkeypatch.setattr(tracing, "_tracer", provider.get_tracer("test"))
        return exporter.get_finished_spans

    return start


def test_a_pods_spans_take_its_uid_and_link_to_the_caller(record):
    spans = record()
    metadata = [("traceparent", f"00-{CALLER}-00f067aa0ba902b7-01")]
    with (
        tracing.request_span("request", metadata),
        tracing.pod_span("outer", UID),
        tracing.pod_span("inner", UID),
    ):
        pass
    inner, outer, request = spans()
    assert request.context.trace_id == int(CALLER, 16)
    assert outer.context.trace_id == inner.context.trace_id == uuid.UUID(UID).int
    assert (outer.parent, inner.parent.span_id) == (None, outer.context.span_id)
    assert [link.context.span_id for link in outer.links] == [request.context.span_id]


def test_every_service_samples_the_same_pods_at_the_asked_ratio(record, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.25")
    seeded = random.Random(1)
    uids = [str(uuid.UUID(int=seeded.getrandbits(128), version=4)) for _ in range(1000)]

    def sampled():
        spans = record()
        for uid in uids:
            with tracing.pod_span("work", uid):
                pass
        return [span.context.trace_id for span in spans()]

    first = sampled()
    assert 200 < len(first) < 300
    assert sampled() == first


def test_every_log_line_about_a_pod_has_the_same_keys():
    """In a process of its own, since logging can be set up only once."""
    script = f"""
import structlog
from bayplan.common import logs, tracing
logs.configure_logging("test")
with tracing.pod_span("work", "{UID}", pod="ml/a"):
    structlog.get_logger().info("inside its span")
structlog.get_logger().info("outside", pod="ml/a", pod_uid="{UID}")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    lines = map(json.loads, done.stderr.splitlines())
    keys = [(line["pod"], line["pod_uid"], line["trace_id"]) for line in lines]
    assert keys == [("ml/a", UID, uuid.UUID(UID).hex)] * 2
