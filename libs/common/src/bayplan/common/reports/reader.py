"""The reading side, for neighbours on the node."""

import time
from contextlib import suppress
from pathlib import Path

import grpc

from bayplan.api.report.v1.report_pb2 import GetReportRequest, WatchReportRequest
from bayplan.api.report.v1.report_pb2_grpc import ReportServiceStub
from bayplan.common.aio.latest import Latest
from bayplan.common.aio.socket_watcher import SocketWatcher
from bayplan.common.aio.tasks import first_of, wait_at_most
from bayplan.common.files import identify
from bayplan.common.reports.view import (
    FORGET_AFTER_SECONDS,
    FRESH,
    STALE,
    ReportView,
    epoch_file,
    report_socket,
)
from bayplan.common.rpc.channel import unix_channel

DEADLINE_SECONDS = 2.0
RECONNECT_SECONDS = 2.0


async def read_report(run_dir: Path, service: str) -> ReportView:
    socket = report_socket(run_dir, service)
    if not identify(socket):
        return ReportView()
    async with unix_channel(socket) as channel:
        try:
            reply = await ReportServiceStub(channel).GetReport(
                GetReportRequest(), timeout=DEADLINE_SECONDS
            )
        except grpc.aio.AioRpcError:
            return ReportView(STALE)
    return ReportView(FRESH, reply.report)


class ReportFollower:
    """Keeps `view` current while `run` runs, through the other service's restarts."""

    def __init__(self, run_dir: Path, service: str) -> None:
        self._socket = report_socket(run_dir, service)
        self._epoch = epoch_file(run_dir, service)
        self.view = Latest(ReportView(STALE) if identify(self._socket) else ReportView())

    async def run(self) -> None:
        forget_at = time.monotonic() + FORGET_AFTER_SECONDS
        with SocketWatcher(stat_interval=30) as sockets:
            while True:
                if known := identify(self._socket):
                    await first_of(self._follow(), sockets.changed(self._socket, known))
                    self.view.set(ReportView(STALE, self.view.value.report))
                    forget_at = time.monotonic() + FORGET_AFTER_SECONDS
                elif not identify(self._epoch) or time.monotonic() > forget_at:
                    self.view.set(ReportView())  # It has run its --cleanup, or is long gone.
                # A socket that is gone says nothing yet: a restart looks the same at first.
                pause = RECONNECT_SECONDS if self.view.value.freshness == STALE else None
                await wait_at_most(pause, sockets.changed(self._socket, known))

    async def _follow(self) -> None:
        async with unix_channel(self._socket) as channel:
            with suppress(grpc.aio.AioRpcError):
                async for reply in ReportServiceStub(channel).WatchReport(WatchReportRequest()):
                    self.view.set(ReportView(FRESH, reply.report))
