"""An OTLP collector that prints each span as a line of JSON, for tests that cannot wait for Jaeger.

`python collector.py PORT` listens on loopback.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse


def plain(value):
    held = getattr(value, value.WhichOneof("value"))
    return [*map(plain, held.values)] if value.HasField("array_value") else held


class Printer(otlp.TraceServiceServicer):
    def Export(self, request, context):
        for scope in (each for source in request.resource_spans for each in source.scope_spans):
            for span in scope.spans:
                attributes = {each.key: plain(each.value) for each in span.attributes}
                named = {"name": span.name, "trace_id": span.trace_id.hex()}
                print(json.dumps(named | attributes), flush=True)
        return ExportTraceServiceResponse()


if __name__ == "__main__":
    server = grpc.server(ThreadPoolExecutor(1))
    otlp.add_TraceServiceServicer_to_server(Printer(), server)
    server.add_insecure_port(f"127.0.0.1:{sys.argv[1]}")
    server.start()
    server.wait_for_termination()
