"""Keeps the report current, and adds a span to a pod's trace when its holdings change."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, replace

import grpc
import structlog
from opentelemetry.util.types import AttributeValue

from bayplan.api.report.v1.holdings_pb2 import HoldingsReport, PodHoldings
from bayplan.common.aio.folder_watch import FolderWatch
from bayplan.common.cpulist import format_cpulist
from bayplan.common.errors import describe
from bayplan.common.readiness import Readiness
from bayplan.common.reports.view import FRESH, STALE
from bayplan.common.reports.writer import Reporter
from bayplan.common.tracing import pod_span
from bayplan.node.claims import ClaimDevice
from bayplan.node.holdings.counting import holds_something
from bayplan.node.holdings.merge import MergedNode
from bayplan.node.holdings.report import holdings_report
from bayplan.podresources.answers import Snapshots
from bayplan.podresources.kubelet import Kubelet
from bayplan.podresources.neighbours import Neighbours
from bayplan.podresources.requests import DeviceRequests
from bayplan.wire import podresources_v1_pb2 as v1

log = structlog.get_logger()
KUBELET = "kubelet's PodResources socket"
COALESCE_SECONDS = 0.1
IDLE_INTERVALS = 5


@dataclass(kw_only=True)
class Publisher:
    """Asks kubelet whenever something may have changed, and publishes the merged answer."""

    kubelet: Kubelet
    neighbours: Neighbours
    snapshots: Snapshots
    requests: DeviceRequests | None
    reporter: Reporter
    readiness: Readiness
    poll_interval: float

    def __post_init__(self) -> None:
        self._listed = v1.ListPodResourcesResponse()
        self._totals = v1.AllocatableResourcesResponse()
        self._error = ""
        self._published: object = None
        self._traced: dict[str, PodHoldings] = {}
        self.readiness.set(KUBELET, met=False)

    async def run(self, folders: FolderWatch) -> None:
        """Polls less and less often while kubelet's answers stay the same."""
        shortest = self.poll_interval
        async for _ in folders.changes():
            await self._ask_kubelet()
            requests = await self._device_requests()
            leading, neighbours = self.reporter.leading.value, self.neighbours.version
            inputs = self._listed, self._totals, self._error, requests, neighbours, leading
            if inputs != self._published:
                report = self._report(requests)
                if leading:
                    self._trace(report)
                self.reporter.publish(report)
                self._published = inputs
                folders.backstop = shortest
            elif not self._error:
                folders.backstop = min(folders.backstop * 1.5, shortest * IDLE_INTERVALS)
            self.readiness.set(KUBELET, met=not self._error)
            await asyncio.sleep(COALESCE_SECONDS)

    async def _ask_kubelet(self) -> None:
        """While kubelet is away its last answers stand, as its containers do."""
        try:
            self._totals = await self.kubelet.allocatable.answer()
            self._listed = (await self.snapshots.now()).listed
        except grpc.aio.AioRpcError as error:
            if not self._error:
                log.warning("kubelet does not answer", error=describe(error))
            self._error = describe(error)
        else:
            if self._error:
                log.info("kubelet answers again")
            self._error = ""

    async def _device_requests(self) -> Mapping[ClaimDevice, list[str]]:
        if not self.requests:
            return {}
        if self.neighbours.freshness()["api-server"] == FRESH:
            own = self.neighbours.report("dra-driver").claims.driver
            await self.requests.update(self._listed.pod_resources, own_driver=own)
        return self.requests.known

    def _report(self, requests: Mapping[ClaimDevice, list[str]]) -> HoldingsReport:
        knowledge = replace(self.neighbours.knowledge(), device_requests=requests)
        report = holdings_report(MergedNode(knowledge, self._listed.pod_resources, self._totals))
        report.sources.update(self.neighbours.freshness())
        report.sources["kubelet"] = STALE if self._error else FRESH
        return report

    def _trace(self, report: HoldingsReport) -> None:
        before = self._traced
        self._traced = {
            pod.pod.uid: pod
            for pod in report.pods
            if pod.pod.uid and (pod.pod.uid in before or any(map(holds_something, pod.containers)))
        }
        for uid, pod in self._traced.items():
            if pod != before.get(uid):
                attributes = _attributes(pod)
                with pod_span("podresources.holdings", uid, attributes):
                    name = f"{pod.pod.namespace}/{pod.pod.name}"
                    log.info("holdings changed", pod=name, pod_uid=uid, **attributes)


def _attributes(pod: PodHoldings) -> Mapping[str, AttributeValue]:
    containers = pod.containers
    return {
        "k8s.namespace.name": pod.pod.namespace,
        "k8s.pod.name": pod.pod.name,
        "bayplan.device.ids": [f"{d.resource}={d.id}" for c in containers for d in c.devices],
        "bayplan.cpus": format_cpulist(cpu for c in containers for cpu in c.cpus),
        "bayplan.memory_nodes": format_cpulist(n for c in containers for n in c.memory_nodes),
    }
