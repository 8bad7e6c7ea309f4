import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

PROGRAM = """
import sys
from bayplan.common.launch import _OPTIONAL_FOR, _SparingFinder

sys.meta_path.insert(0, _SparingFinder())
import httpcore2, lightkube, redis.asyncio, structlog

print(sorted(_OPTIONAL_FOR.keys() & sys.modules.keys()))
print(type(sys.modules["lightkube.models.core_v1"]).__name__)
import opentelemetry.sdk.metrics
from lightkube.models.core_v1 import Pod

print(Pod().kind)
"""


def test_what_libraries_are_spared_is_still_there_for_other_code():
    said = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True)
    assert said.split() == ["[]", "_LazyModule", "Pod"]


EXPORTING = """
import sys
from bayplan.common.launch import _load_exporter_for_traces_alone

_load_exporter_for_traces_alone()
from bayplan.common.trace_export import exporting_spans
from bayplan.common.tracing import pod_span

with exporting_spans("test", "n1"), pod_span("work", "uid"):
    print("opentelemetry.sdk.metrics" in sys.modules)
from opentelemetry.sdk.metrics.export import MetricExportResult

print(MetricExportResult.SUCCESS.name)
"""


def test_spans_are_exported_without_the_other_signals_which_other_code_can_still_load():
    requests = []
    export = grpc.unary_unary_rpc_method_handler(lambda spans, _: requests.append(spans) or b"")
    service = "opentelemetry.proto.collector.trace.v1.TraceService"
    handler = grpc.method_handlers_generic_handler(service, {"Export": export})
    with ThreadPoolExecutor(1) as thread:
        server = grpc.server(thread, [handler])
        endpoint = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        variables = os.environ | {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint}
        said = subprocess.check_output([sys.executable, "-c", EXPORTING], env=variables, text=True)
        server.stop(None).wait()
    assert said.split() == ["False", "SUCCESS"]
    assert b"work" in b"".join(requests)
