"""A whole process, as an operator meets it."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request

import pytest

from bayplan.common.probes import serve_probes
from bayplan.common.readiness import Readiness
from testkit.processes import accepts, free_port, running
from testkit.waiting import eventually, wait_for

UID = "0b5c1e0e-54a1-4c0f-9a55-0123456789ab"
SERVICE = f"""
import asyncio, contextlib, signal, structlog
from bayplan.common.service import run_service
from bayplan.common.settings import NodeServiceSettings
from bayplan.common.tracing import pod_span

@contextlib.asynccontextmanager
async def service(settings, readiness):
    readiness.set("kubelet", met=False)
    ready = lambda: readiness.set("kubelet", met=True)
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, ready)
    with pod_span("work", "{UID}"):
        structlog.get_logger().info("working")
    yield
    await asyncio.sleep(0)
    structlog.get_logger().info("cleaned up")

run_service("example", NodeServiceSettings, service)
"""


def page(port, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        reply = opener.open(f"http://127.0.0.1:{port}{path}")
    except urllib.error.HTTPError as refusal:
        reply = refusal
    with reply:
        return reply.status, reply.read().decode()


def test_probes_logs_and_a_graceful_stop_with_a_dead_collector(tmp_path):
    port, log = free_port(), tmp_path / "log"
    command = [sys.executable, "-c", SERVICE, f"--http-address=127.0.0.1:{port}"]
    environment = os.environ | {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    with running(command, log=log, env=environment) as process:
        wait_for(lambda: accepts(port) and page(port, "/readyz") == (503, "waiting for: kubelet\n"))
        assert page(port, "/healthz")[0] == 200
        assert "process_resident_memory_bytes" in page(port, "/metrics")[1]
        process.send_signal(signal.SIGUSR1)
        wait_for(lambda: page(port, "/readyz")[0] == 200)
        process.terminate()
        assert process.wait(30) == 0
    lines = {line["event"]: line for line in map(json.loads, log.read_text().splitlines())}
    assert lines["working"]["trace_id"] == UID.replace("-", "")
    assert lines["cleaned up"]["service"] == "example"


@pytest.mark.parametrize("argument", ["--no-such-flag", "--http-address=9400"])
def test_bad_flags_exit_2_with_one_line(argument):
    done = subprocess.run([sys.executable, "-c", SERVICE, argument], capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.startswith("bayplan-example: ")
    assert done.stderr.count("\n") == 1


def test_a_probe_that_is_half_sent_at_the_exit_leaves_no_traceback(caplog):
    address = "127.0.0.1", free_port()

    async def stop_during_a_probe(caller):
        async with serve_probes(address, Readiness()):
            caller.connect(address)
            await eventually(is_being_answered)

    def is_being_answered():
        return any(task.get_coro().__name__ == "_answer" for task in asyncio.all_tasks())

    with socket.socket() as caller:
        asyncio.run(stop_during_a_probe(caller))
        assert caller.recv(1) == b""
    assert caplog.records == []
