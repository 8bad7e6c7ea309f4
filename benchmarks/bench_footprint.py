"""The four node services together on a real node, with Redis and tracing on, and 30 pods."""

import time
from collections.abc import Iterator
from statistics import median

from bayplan.common.reports.view import NODE_SERVICES
from bayplan.sandbox.options import DEMO
from bayplan.sandbox.services import http_port
from benchmarks.harness import Options, Result, cpu_seconds, memory_mib
from testkit.sandbox import Node, pod, running_sandbox

IDLE_SECONDS = 20


def measure(options: Options) -> Iterator[Result]:
    inventory = (DEMO / "inventory.yaml").read_text()
    with running_sandbox(inventory=inventory, services=NODE_SERVICES, jaeger=True) as node:
        for manifest in ("pods.yaml", "pinned-pod.yaml"):
            node.apply((DEMO / manifest).read_text())
        node.apply([pod(f"shared-{number}") for number in range(1 if options.quick else 27)])
        node.kubectl("wait", "--for=condition=Ready", "pod", "--all", "--timeout=180s")

        pids = [node.pid(service) for service in NODE_SERVICES]
        idle, before = 1 if options.quick else IDLE_SECONDS, sum(map(cpu_seconds, pids))
        time.sleep(idle)
        busy = (sum(map(cpu_seconds, pids)) - before) / idle
        pss = sum(memory_mib(pid, "Pss") for pid in pids)
        yield Result(name="four node services: PSS", measured=pss, unit="MiB", at_most=200)
        yield Result(name="four node services: idle CPU", measured=busy * 1000, unit="millicores")

        for service in NODE_SERVICES:
            starts = [_start_to_ready(node, service) for _ in range(1 if options.quick else 5)]
            yield Result(name=f"{service}: start to ready", measured=median(starts), unit="s")


def _start_to_ready(node: Node, service: str) -> float:
    port = http_port(node, service)
    node.stop(service)
    began = time.monotonic()
    node.start(service)
    while not node.fetch(port, "/readyz"):
        if time.monotonic() - began > 60:
            raise TimeoutError(f"{service} did not become ready:\n{node.logs(service)[-2000:]}")
        time.sleep(0.01)
    return time.monotonic() - began
