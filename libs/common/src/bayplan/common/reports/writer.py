"""The writing side: one process at a time serves a service's report."""

import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import grpc
import structlog

from bayplan.api.report.v1 import report_pb2
from bayplan.api.report.v1.claims_pb2 import ClaimsReport
from bayplan.api.report.v1.devices_pb2 import DevicesReport
from bayplan.api.report.v1.holdings_pb2 import HoldingsReport
from bayplan.api.report.v1.placements_pb2 import PlacementsReport
from bayplan.api.report.v1.report_pb2 import Report, Revision
from bayplan.api.report.v1.types_pb2 import Attention
from bayplan.common.aio.latest import Latest
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.files import file_lock, write_atomically
from bayplan.common.readiness import Readiness
from bayplan.common.reports.attention import count_attention
from bayplan.common.reports.sender import send_reports
from bayplan.common.reports.view import epoch_file, report_socket, usage_file
from bayplan.common.rpc.handlers import Context
from bayplan.common.rpc.server import keep_served
from bayplan.common.settings import NodeServiceSettings
from bayplan.common.version import VERSION

Body = DevicesReport | ClaimsReport | PlacementsReport | HoldingsReport
_FIELD_OF: dict[type[Body], str] = {
    DevicesReport: "devices",
    ClaimsReport: "claims",
    PlacementsReport: "placements",
    HoldingsReport: "holdings",
}
log = structlog.get_logger()


class Reporter:
    """Holds a service's report. `reporting` makes one that is served."""

    def __init__(self, service: str, node: str) -> None:
        self.service = service
        self._node = node
        self._epoch = 0
        self._counter = 0
        self._body: Body | None = None
        self._attention: dict[str, list[Attention]] = {}
        self._inventory_digest = ""
        self.report: Latest[Report | None] = Latest(None)
        self.leading = Latest(False)
        """True once this process is the writer. Only the writer publishes slices or talks NRI."""

    def publish(self, body: Body) -> None:
        """Never waits. An unchanged body makes no revision. Don't alter `body` afterwards."""
        if body != self._body:
            self._body = body
            self._stamp()

    def set_attention(self, topic: str, items: Iterable[Attention]) -> None:
        """Replace what one part of the service, named by `topic`, says needs attention."""
        if (items := list(items)) != self._attention.get(topic, []):
            self._attention[topic] = items
            count_attention(self._all_attention())
            self._stamp()

    def set_inventory_digest(self, digest: str) -> None:
        if digest != self._inventory_digest:
            self._inventory_digest = digest
            self._stamp()

    def _all_attention(self) -> list[Attention]:
        return [item for items in self._attention.values() for item in items]

    def lead(self, epoch: int) -> None:
        self._epoch, self._counter = epoch, 0
        self._stamp()
        self.leading.set(True)

    def _stamp(self) -> None:
        if self._body is None:
            return
        self._counter += 1
        revision = Revision(epoch=self._epoch, counter=self._counter)
        report = Report(node=self._node, service=self.service, revision=revision)
        report.version, report.inventory_digest = VERSION, self._inventory_digest
        report.attention.extend(self._all_attention())
        report.update_time.GetCurrentTime()
        body = getattr(report, _FIELD_OF[type(self._body)])
        body.SetInParent()
        body.CopyFrom(self._body)
        self.report.set(report)


class _ReportService:
    def __init__(self, reporter: Reporter) -> None:
        self._report = reporter.report

    async def GetReport(
        self, request: report_pb2.GetReportRequest, context: Context
    ) -> report_pb2.GetReportResponse:
        if self._report.value is None:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the service is still starting")
        return report_pb2.GetReportResponse(report=self._report.value)

    async def WatchReport(
        self, request: report_pb2.WatchReportRequest, context: Context
    ) -> AsyncIterator[report_pb2.WatchReportResponse]:
        async for report in self._report.watch():
            if report is not None:
                yield report_pb2.WatchReportResponse(report=report)


@asynccontextmanager
async def reporting(
    service: str, settings: NodeServiceSettings, readiness: Readiness | None = None
) -> AsyncIterator[Reporter]:
    """Serve and send what is published, from the moment that any predecessor has gone.

    The writer's lock is held until the block is left, so enter this before whatever it guards.
    """
    reporter = Reporter(service, settings.node_name)
    socket = report_socket(settings.run_dir, service)
    socket.parent.mkdir(parents=True, exist_ok=True)
    socket.parent.chmod(0o700)
    services = {report_pb2.DESCRIPTOR.services_by_name["ReportService"]: _ReportService(reporter)}

    async def write() -> None:
        async with file_lock(socket.with_name("writer.lock")), Supervisor() as duties:
            reporter.lead(_next_epoch(epoch_file(settings.run_dir, service)))
            log.info("this instance is the writer")
            if settings.informer_address:
                duties.start("report-sender", send_reports, reporter.report, settings)
            await duties.start("report-socket", keep_served, socket, services, readiness=readiness)

    async with Supervisor() as tasks:
        tasks.start("report-writer", write)
        yield reporter


def withdraw_report(run_dir: Path, service: str) -> None:
    """For --cleanup: tells the neighbours that the service is gone for good, and not restarting."""
    for path_of in (epoch_file, report_socket, usage_file):
        path_of(run_dir, service).unlink(missing_ok=True)


def _next_epoch(path: Path) -> int:
    """The clock orders writers across reboots, and the file orders them if the clock steps back."""
    epoch = time.time_ns() // 1_000_000
    with suppress(OSError, ValueError):
        epoch = max(epoch, int(path.read_text()) + 1)
    with suppress(OSError):
        write_atomically(path, str(epoch).encode(), durable=False)
    return epoch
