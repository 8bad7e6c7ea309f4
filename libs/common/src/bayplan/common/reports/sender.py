"""Streams a service's report to the informer, behind the work that changes it."""

import asyncio
import random
from contextlib import suppress

import grpc
from prometheus_client import Gauge

from bayplan.api.report.v1.intake_pb2 import SendReportsRequest, SendReportsResponse
from bayplan.api.report.v1.intake_pb2_grpc import ReportIntakeServiceStub
from bayplan.api.report.v1.report_pb2 import Report
from bayplan.common.aio.latest import Latest
from bayplan.common.aio.retry import retrying
from bayplan.common.aio.tasks import first_of
from bayplan.common.rpc.channel import keepalive
from bayplan.common.settings import NodeServiceSettings

PIECE_BYTES = 60 << 10
"""Small pieces let the informer refuse any large request, also from a caller not yet known."""
COALESCE_SECONDS = 0.05
ANSWER_SECONDS = 60.0
RECONNECT_SECONDS = 2.0
"""When a replica stops, its callers come to the others over this long, and not all at once."""

Call = grpc.aio.StreamStreamCall[SendReportsRequest, SendReportsResponse]
CONNECTED = Gauge(
    "bayplan_report_stream_up", "1 while the informer takes this service's report.", ["informer"]
)


async def send_reports(reports: Latest[Report | None], settings: NodeServiceSettings) -> None:
    """Keep the informer supplied with the newest report, for ever."""
    connected = CONNECTED.labels(settings.informer_address)

    async def session() -> None:
        try:
            async with _channel(settings) as channel:
                call = ReportIntakeServiceStub(channel).SendReports(metadata=_bearer(settings))
                await _stream(reports, call, connected)
        except BaseException:
            connected.set(0)
            raise

    await reports.until(bool)
    while True:
        await retrying("send the report", when=_is_outage, longest=3)(session)
        await asyncio.sleep(random.uniform(0, RECONNECT_SECONDS))


async def _stream(reports: Latest[Report | None], call: Call, connected: Gauge) -> None:
    """Returns when the informer ends the call in good order; raises if it refuses or is lost."""
    invitations = Latest(0)

    async def listen() -> None:
        async for _ in call:
            invitations.set(invitations.value + 1)

    async def invited(since: int) -> None:
        if not await invitations.changed(since, within=ANSWER_SECONDS):
            raise TimeoutError("the informer does not answer")

    async def speak() -> None:
        await invited(0)
        # Nothing queues: what changes before the next invitation is sent once, after it.
        async for report in reports.watch():
            seen = invitations.version
            # If the call has ended, it is the reading side that says so.
            with suppress(asyncio.InvalidStateError, grpc.aio.AioRpcError):
                for request in pieces_of(report or Report()):
                    await call.write(request)
            await invited(seen)
            connected.set(1)
            await asyncio.sleep(COALESCE_SECONDS)

    await first_of(listen(), speak())


def pieces_of(report: Report) -> list[SendReportsRequest]:
    content = report.SerializeToString()
    return [
        SendReportsRequest(
            piece=content[at : at + PIECE_BYTES], last=at + PIECE_BYTES >= len(content)
        )
        for at in range(0, len(content), PIECE_BYTES)
    ]


def _channel(settings: NodeServiceSettings) -> grpc.aio.Channel:
    """A new connection, which may lead to another replica. The CA is read afresh for each."""
    authority = settings.informer_ca_file.read_bytes() if settings.informer_ca_file else None
    options = [
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_http_proxy", 0),
        ("grpc.enable_retries", 0),
        # Later than the informer's own pings, so that one side's are enough.
        *keepalive(12),
    ]
    credentials = grpc.ssl_channel_credentials(authority)
    return grpc.aio.secure_channel(settings.informer_address, credentials, options)


def _bearer(settings: NodeServiceSettings) -> tuple[tuple[str, str], ...]:
    """Read for each call, since kubelet replaces the token."""
    file = settings.informer_token_file
    return (("authorization", f"Bearer {file.read_text().strip()}"),) if file else ()


def _is_outage(error: BaseException) -> bool:
    return isinstance(error, grpc.aio.AioRpcError | OSError)
