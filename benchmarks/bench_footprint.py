"""The services as pods of the real images, with reports and tracing on, and 30 pods."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median

from bayplan.common.reports.view import NODE_SERVICES
from bayplan.sandbox.options import DEMO, OTLP_PORT, SERVICES
from bayplan.sandbox.services import http_port
from benchmarks.harness import Options, Result, cpu_seconds, memory_mib
from testkit import collector
from testkit.deployment import Deployment, deploying
from testkit.manifests import write_overlay
from testkit.sandbox import Node, pod, running_sandbox

SETTLING_SECONDS, IDLE_SECONDS = 20, 30
CGROUPS = Path("/sys/fs/cgroup")
MIB = 1 << 20
_ENDPOINT = {"name": "OTEL_EXPORTER_OTLP_ENDPOINT", "value": f"http://127.0.0.1:{OTLP_PORT}"}
_ADD = {"op": "add", "path": "/spec/template/spec/containers/0/env/-", "value": _ENDPOINT}
TRACING = {"target": {"kind": "DaemonSet"}, "patch": json.dumps([_ADD])}


def measure(options: Options) -> Iterator[Result]:
    inventory = (DEMO / "inventory.yaml").read_text()
    with deploying(kubelet_config={}) as deployment:
        deployment.inventory.write_text(inventory)
        deployment.node.spawn("collector", [sys.executable, collector.__file__, str(OTLP_PORT)])
        write_overlay(deployment.deploy, "mine", resources=["overlays/full"], patches=[TRACING])
        deployment.install("overlays/mine")
        deployment.run_the_demo()
        node = deployment.node
        node.apply([pod(f"shared-{number}") for number in range(1 if options.quick else 27)])
        node.kubectl("wait", "--for=condition=Ready", "pod", "--all", "--timeout=180s")
        time.sleep(0 if options.quick else SETTLING_SECONDS)
        yield from _footprint(deployment, 1 if options.quick else IDLE_SECONDS)
        assert "trace_id" in node.logs("collector"), "no span has arrived"

    with running_sandbox(inventory=inventory, services=NODE_SERVICES) as node:
        for service in NODE_SERVICES:
            starts = [_start_to_ready(node, service) for _ in range(1 if options.quick else 5)]
            yield Result(name=f"{service}: start to ready", measured=median(starts), unit="s")


def _footprint(deployment: Deployment, idle: float) -> Iterator[Result]:
    pids = {service: _pid(deployment, service) for service in SERVICES}
    before = {service: cpu_seconds(pid) for service, pid in pids.items()}
    time.sleep(idle)
    busy = {s: (cpu_seconds(pid) - before[s]) / idle * 1000 for s, pid in pids.items()}
    for service, pid in pids.items():
        anonymous, total = _pod_memory(pid)
        limit = 35 if service in NODE_SERVICES else None
        yield Result(name=f"{service}: anonymous", measured=anonymous, unit="MiB", at_most=limit)
        yield Result(name=f"{service}: pod's cgroup", measured=total, unit="MiB")
        yield Result(name=f"{service}: resident", measured=memory_mib(pid), unit="MiB")
        yield Result(name=f"{service}: idle CPU", measured=busy[service], unit="millicores")
    # A cgroup is charged only for the files that it was first to read. PSS counts the rest too.
    pss = sum(memory_mib(pids[service], "Pss") for service in NODE_SERVICES)
    yield Result(name="four node services: PSS", measured=pss, unit="MiB", at_most=200)
    yield Result(
        name="four node services: idle CPU",
        measured=sum(busy[service] for service in NODE_SERVICES),
        unit="millicores",
        at_most=3,
    )


def _pid(deployment: Deployment, service: str) -> int:
    """Of the service's container, as the host sees it."""
    [own] = deployment.pods(f"bayplan-{service}")
    container = own["status"]["containerStatuses"][0]["containerID"].partition("://")[2]
    for file in Path("/proc").glob("[0-9]*/cgroup"):
        with suppress(OSError):
            if container in file.read_text():
                return int(file.parent.name)
    raise LookupError(f"no process is in the container of {service}")


def _pod_memory(pid: int) -> tuple[float, float]:
    """The anonymous and the total MiB in the cgroup of a process's pod."""
    lines = Path(f"/proc/{pid}/cgroup").read_text().splitlines()
    paths = dict(line.split(":", 2)[1:] for line in lines)
    controller, anonymous, total = (
        ("memory", "total_rss", "memory.usage_in_bytes")
        if "memory" in paths
        else ("", "anon", "memory.current")
    )
    cgroup = (CGROUPS / controller / paths[controller].lstrip("/")).parent
    statistics = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
    return int(statistics[anonymous]) / MIB, int((cgroup / total).read_text()) / MIB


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
