"""In a process of its own, because the global tracer provider can be set only once."""

import os
import socket
import subprocess
import sys

BURSTS = """
import resource, uuid
from bayplan.common.trace_export import exporting_spans
from bayplan.common.tracing import pod_span

with exporting_spans("test", "n1"):
    for burst in range(2):
        for _ in range(4000):
            with pod_span("work", str(uuid.uuid4()), {"padding": uuid.uuid4().hex * 128}):
                pass
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def test_a_collector_that_never_answers_holds_up_nothing_and_costs_bounded_memory():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}",
            # Whatever waited for an export would outlast the test.
            "OTEL_EXPORTER_OTLP_TIMEOUT": "3600",
        }
        done = subprocess.run(
            [sys.executable, "-c", BURSTS],
            env=os.environ | variables,
            capture_output=True,
            text=True,
            check=True,
        )
    first_kib, second_kib = map(int, done.stdout.split())
    assert second_kib - first_kib < 4096, "the second burst is 16 MiB of spans"
    assert len(done.stderr.splitlines()) < 100, "dropped spans must not flood the log"
