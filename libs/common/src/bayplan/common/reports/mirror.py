"""Reports in Redis.

`bayplan:v1:report:{node}:service` is a hash of `revision` ("epoch.counter") and `report` (the
protobuf). Its writer renews the expiry on every heartbeat, so the time left gives the report's age
with no clock shared between machines. Each write is announced, with the service's name, on the
channel `bayplan:v1:report:{node}`.
"""

import asyncio
from typing import TYPE_CHECKING

import structlog
from google.protobuf.message import DecodeError
from prometheus_client import Counter, Gauge

from bayplan.api.report.v1.report_pb2 import Report
from bayplan.common.aio.latest import Latest
from bayplan.common.aio.retry import retrying
from bayplan.common.cache import cache_key, connect_redis, heed_cancellation, is_cache_error
from bayplan.common.reports.view import FORGET_AFTER_SECONDS, FRESH, STALE, ReportView, revision_of
from bayplan.common.settings import ServiceSettings

if TYPE_CHECKING:
    from redis.asyncio import Redis

HEARTBEAT_SECONDS = 5.0
STALE_AFTER_SECONDS = 20.0
COALESCE_SECONDS = 0.05
MAX_REPORT_BYTES = 16 << 20

log = structlog.get_logger()
CONNECTED = Gauge("bayplan_redis_up", "1 while the report reaches Redis.", ["target"])
WRITES = Counter("bayplan_report_mirror_writes", "Reports written to Redis.")


def report_key(node: str, service: str) -> str:
    return cache_key("report", node, service)


def report_channel(node: str) -> str:
    return cache_key("report", node)


async def mirror_reports(
    reports: Latest[Report | None],
    settings: ServiceSettings,
    *,
    heartbeat: float = HEARTBEAT_SECONDS,
) -> None:
    """Keep the newest report in Redis, for ever. Refills a Redis that was flushed or replaced."""
    if not settings.redis_url:
        return
    connected = CONNECTED.labels("reports")
    async for attempt in retrying("mirror the report to Redis", when=is_cache_error, longest=3):
        with attempt:
            heed_cancellation()
            connected.set(0)
            async with connect_redis(
                settings.redis_url, password_file=settings.redis_password_file
            ) as redis:
                async for report in reports.watch(repeat_after=heartbeat):
                    if report is not None:
                        await store_report(redis, report)
                        heed_cancellation()
                        connected.set(1)
                        await asyncio.sleep(COALESCE_SECONDS)


async def store_report(redis: "Redis", report: Report) -> None:
    """Write the report unless Redis has this revision, and renew its expiry either way."""
    key = report_key(report.node, report.service)
    revision = "{}.{}".format(*revision_of(report)).encode()
    read = redis.pipeline(transaction=False)
    read.hget(key, "revision")
    read.pttl(key)
    stored, left_ms = await read.execute(raise_on_error=False)
    write = redis.pipeline(transaction=True)
    if stored != revision:
        write.delete(key)  # Whatever was there, even if it is not a hash.
        write.hset(key, mapping={"revision": revision, "report": report.SerializeToString()})
        WRITES.inc()
    write.expire(key, FORGET_AFTER_SECONDS)
    await write.execute()
    if stored != revision or is_stale(left_ms):
        await redis.publish(report_channel(report.node), report.service)


async def load_report(redis: "Redis", node: str, service: str) -> ReportView:
    """An entry that is too large, damaged or another node's gives a stale view with no report."""
    key = report_key(node, service)
    read = redis.pipeline(transaction=False)
    read.hstrlen(key, "report")
    read.pttl(key)
    size, left_ms = await read.execute(raise_on_error=False)
    if size == 0:
        return ReportView()
    report = Report()
    try:
        if not isinstance(size, int) or size > MAX_REPORT_BYTES:
            raise DecodeError(f"it is not a hash with a report of up to {MAX_REPORT_BYTES} bytes")
        content = await redis.hget(key, "report")
        if not isinstance(content, bytes):
            return ReportView()
        report.ParseFromString(content)
        if (report.node, report.service) != (node, service):
            raise DecodeError("it names another node or service")
    except DecodeError as error:
        log.warning("ignoring a report in Redis", key=key, error=str(error))
        return ReportView(STALE)
    return ReportView(STALE if is_stale(left_ms) else FRESH, report)


def is_stale(left_ms: int) -> bool:
    return not 0 <= FORGET_AFTER_SECONDS - left_ms / 1000 <= STALE_AFTER_SECONDS
