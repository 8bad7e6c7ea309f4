"""Sends spans to an OTLP collector. Imported only when one is configured: the SDK is heavy."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import xxhash
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import Sampler, SamplingResult

from bayplan.common.errors import ConfigError
from bayplan.common.tracing import wanted_trace_id

FLUSH_SECONDS = 1.0


class _PodTraceIds(RandomIdGenerator):
    def generate_trace_id(self) -> int:
        return wanted_trace_id.get() or super().generate_trace_id()


class _ScrambledSampler(Sampler):
    """Ratio sampling reads a trace id's low half, where a UUID has fixed bits; so hash it first."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler

    def should_sample(
        self, parent_context: Context | None, trace_id: int, *args: Any, **kwargs: Any
    ) -> SamplingResult:
        scrambled = xxhash.xxh3_128_intdigest(trace_id.to_bytes(16))
        return self._sampler.should_sample(parent_context, scrambled, *args, **kwargs)

    def get_description(self) -> str:
        return f"Scrambled({self._sampler.get_description()})"


def tracer_provider(service: str, node_name: str) -> TracerProvider:
    """Configured by the standard OTEL_* variables, with nowhere to send yet."""
    attributes = {"service.name": os.environ.get("OTEL_SERVICE_NAME") or f"bayplan-{service}"}
    if node_name:
        attributes["k8s.node.name"] = node_name
    return TracerProvider(
        sampler=_ScrambledSampler(TracerProvider(shutdown_on_exit=False).sampler),
        resource=Resource.create(attributes),
        id_generator=_PodTraceIds(),
        shutdown_on_exit=False,
    )


@contextmanager
def exporting_spans(service: str, node_name: str) -> Iterator[None]:
    """Spans leave from a thread, through a bounded queue that drops when it is full."""
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get(
        "OTEL_EXPORTER_OTLP_PROTOCOL"
    )
    if protocol not in (None, "", "grpc"):
        raise ConfigError(f"OTLP protocol {protocol!r}: only grpc is spoken, usually on port 4317")
    provider = tracer_provider(service, node_name)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    try:
        yield
    finally:
        # A dead collector must not hold up the exit.
        flush = threading.Thread(target=provider.shutdown, daemon=True)
        flush.start()
        flush.join(FLUSH_SECONDS)
