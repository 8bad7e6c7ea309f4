"""The node's own reports, from Redis. A node can put anything in one, so each is checked."""

import asyncio
import time
from typing import TYPE_CHECKING

import structlog

from bayplan.api.report.v1.holdings_pb2 import PodHoldings
from bayplan.api.report.v1.report_pb2 import Report
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.cpulist import format_cpulist
from bayplan.common.reports.view import FRESH, NODE_SERVICES, NOT_DEPLOYED, STALE, ReportView
from bayplan.common.tracing import pod_span, tracing_enabled
from bayplan.informer.cache import RECONNECTED, REPORT_WRITTEN, CacheError
from bayplan.informer.plugin import PluginContext
from bayplan.informer.report_store import is_stale, load_report, load_revisions
from bayplan.node.holdings.counting import holds_something

if TYPE_CHECKING:
    from redis.asyncio import Redis

POLL_SECONDS = 10.0
COALESCE_SECONDS = 0.05
REFILL_SECONDS = 20.0
"""How long a writer is given to refill a Redis that has lost its report."""
MAX_CPUS, MAX_NUMA_NODES, MAX_DEVICES, MAX_PODS = 4096, 256, 65536, 4096
_BODY_OF = dict(zip(NODE_SERVICES, ("devices", "claims", "placements", "holdings"), strict=True))
log = structlog.get_logger()


async def reports_informer(context: PluginContext) -> None:
    cache, state = context.cluster.cache, context.state
    if cache is None:
        return
    slots = [_Slot(context.node_name, service) for service in NODE_SERVICES]
    async with Supervisor() as tasks:
        if tracing_enabled():
            tasks.start("trace-holdings", _trace_holdings, context)
        async for _ in context.changes(REPORT_WRITTEN, RECONNECTED, every=POLL_SECONDS):
            try:
                async with cache.connection() as redis:
                    found = await load_revisions(redis, context.node_name)
                    for slot, (revision, left_ms) in zip(slots, found, strict=True):
                        await slot.update(redis, revision, left_ms)
            except CacheError:
                for slot in slots:
                    slot.lose_sight()
            state.reports = {slot.service: slot.view for slot in slots}
            context.synced()
            await asyncio.sleep(COALESCE_SECONDS)


class _Slot:
    """One service's report. It is fetched only when its revision changes."""

    def __init__(self, node: str, service: str) -> None:
        self.node = node
        self.service = service
        self.view = ReportView(STALE)
        self._revision = b""
        self._last_seen = 0.0

    async def update(self, redis: "Redis", revision: bytes, left_ms: int) -> None:
        if left_ms == -2:  # No such key.
            self._revision = b""
            refilling = self.view.report and time.monotonic() - self._last_seen < REFILL_SECONDS
            self.view = ReportView(STALE, self.view.report) if refilling else ReportView()
            return
        self._last_seen = time.monotonic()
        report = self.view.report
        if not revision or revision != self._revision:
            report = await load_report(redis, self.node, self.service)
            if report and (fault := find_fault(report)):
                log.warning("ignoring a report", node=self.node, report=self.service, error=fault)
                report = None
            self._revision = revision
        self.view = ReportView(STALE if report is None or is_stale(left_ms) else FRESH, report)

    def lose_sight(self) -> None:
        self._last_seen = time.monotonic()
        if self.view.freshness != NOT_DEPLOYED:
            self.view = ReportView(STALE, self.view.report)


def find_fault(report: Report) -> str:
    """Why a report cannot be used, or nothing."""
    if report.WhichOneof("body") != _BODY_OF.get(report.service):
        return "its content is not that service's"
    machine = report.placements.machine if report.service == "orm" else report.holdings.machine
    devices = report.devices.devices or report.claims.devices or report.holdings.devices
    for what, count, limit in (
        ("CPUs", len(machine.cpus), MAX_CPUS),
        ("NUMA nodes", len(machine.numa_nodes), MAX_NUMA_NODES),
        ("devices", len(devices), MAX_DEVICES),
        ("pods", len(report.placements.pods or report.holdings.pods), MAX_PODS),
    ):
        if count > limit:
            return f"it has {count} {what}; the limit is {limit}"
    for ids in ([cpu.id for cpu in machine.cpus], [node.id for node in machine.numa_nodes]):
        if len(set(ids)) < len(ids) or min(ids, default=0) < 0:
            return "its machine has a repeated or negative id"
    return ""


async def _trace_holdings(context: PluginContext) -> None:
    """One span in a pod's trace each time that what it holds turns out to have changed."""
    told: dict[str, PodHoldings] = {}
    async for _ in context.changes("reports", "pods"):
        view = context.state.reports.get("podresources")
        if not (view and view.report):
            continue
        # A node gets no say in the traces of other nodes' pods.
        ours = {uid for meta in context.state.pods for uid in (meta.uid, meta.pod.metadata.uid)}
        now = {
            held.pod.uid: held
            for held in view.report.holdings.pods
            if held.pod.uid in ours
            and (held.pod.uid in told or any(map(holds_something, held.containers)))
        }
        for uid, held in now.items():
            if held != told.get(uid):
                attributes: dict[str, str | list[str]] = {
                    "k8s.node.name": context.node_name,
                    "k8s.namespace.name": held.pod.namespace,
                    "k8s.pod.name": held.pod.name,
                    "bayplan.cpus": format_cpulist(cpu for c in held.containers for cpu in c.cpus),
                    "bayplan.device.ids": [
                        f"{d.resource}={d.id}" for c in held.containers for d in c.devices
                    ],
                }
                name = f"{held.pod.namespace}/{held.pod.name}"
                with pod_span("informer.holdings", uid, attributes, pod=name):
                    log.debug("learnt a pod's holdings", node=context.node_name)
        told = now
