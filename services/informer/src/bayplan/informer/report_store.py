"""Reports in Redis.

`bayplan:v1:report:{node}:service` is a hash of `revision` ("epoch.counter") and `report` (the
protobuf). The replica that a service streams to renews the expiry on every heartbeat, so the time
left gives the report's age with no clock shared between machines. Each write is announced, with the
service's name, on the channel `bayplan:v1:report:{node}`.
"""

from typing import TYPE_CHECKING

import structlog
from google.protobuf.message import DecodeError
from prometheus_client import Counter

from bayplan.api.report.v1.report_pb2 import Report
from bayplan.common.reports.view import FORGET_AFTER_SECONDS, NODE_SERVICES, revision_of
from bayplan.informer.redis_client import cache_key

if TYPE_CHECKING:
    from redis.asyncio import Redis

STALE_AFTER_SECONDS = 20
MAX_REPORT_BYTES = 16 << 20
"""Of all of a node's reports together, since they are served as one message."""

_WRITE = f"""
local size = #ARGV[2]
for i = 2, #KEYS do size = size + (tonumber(redis.pcall('HSTRLEN', KEYS[i], 'report')) or 0) end
if size > {MAX_REPORT_BYTES} then return -1 end
local changed = redis.pcall('HGET', KEYS[1], 'revision') ~= ARGV[1]
local stale = redis.call('TTL', KEYS[1]) <= {FORGET_AFTER_SECONDS - STALE_AFTER_SECONDS}
if changed then
  redis.call('DEL', KEYS[1])
  redis.call('HSET', KEYS[1], 'revision', ARGV[1], 'report', ARGV[2])
end
redis.call('EXPIRE', KEYS[1], {FORGET_AFTER_SECONDS})
if changed or stale then redis.call('PUBLISH', ARGV[3], ARGV[4]) end
return changed and 1 or 0
"""
_AGE = f"""
local left = redis.call('PTTL', KEYS[1])
local stale = {(FORGET_AFTER_SECONDS - STALE_AFTER_SECONDS) * 1000 - 1}
if left > stale and left <= {FORGET_AFTER_SECONDS * 1000} - tonumber(ARGV[1]) then
  redis.call('PEXPIRE', KEYS[1], stale)
  redis.call('PUBLISH', ARGV[2], ARGV[3])
end
"""
_GLANCE = """
local found = {}
for i, key in ipairs(KEYS) do
  local revision = redis.pcall('HGET', key, 'revision')
  found[i] = {type(revision) == 'string' and revision or '', redis.call('PTTL', key)}
end
return found
"""

log = structlog.get_logger()
WRITES = Counter("bayplan_report_mirror_writes", "Reports written to Redis.")


class TooLargeError(Exception):
    """A report would take its node past `MAX_REPORT_BYTES`."""

    def __init__(self) -> None:
        super().__init__(f"a node's reports may have {MAX_REPORT_BYTES >> 20} MiB in all")


def report_key(node: str, service: str) -> str:
    return cache_key("report", node, service)


def report_channel(node: str) -> str:
    return cache_key("report", node)


async def store_report(redis: "Redis", report: Report) -> None:
    """Write the report unless Redis has this revision, and renew its expiry either way.

    Raises TooLargeError.
    """
    node, service = report.node, report.service
    names = [service, *(other for other in NODE_SERVICES if other != service)]
    keys = [report_key(node, name) for name in names]
    revision = "{}.{}".format(*revision_of(report))
    arguments = revision, report.SerializeToString(), report_channel(node), service
    written = await redis.eval(_WRITE, len(keys), *keys, *arguments)
    if written == -1:
        raise TooLargeError
    WRITES.inc(written)


async def mark_stale(redis: "Redis", node: str, service: str, *, unless_within: float) -> None:
    """Ages the report until it is stale, unless any replica renewed it in that many seconds."""
    arguments = int(unless_within * 1000), report_channel(node), service
    await redis.eval(_AGE, 1, report_key(node, service), *arguments)


async def load_revisions(redis: "Redis", node: str) -> list[tuple[bytes, int]]:
    """For each of `NODE_SERVICES`: its report's revision, or nothing, and the key's PTTL."""
    keys = [report_key(node, service) for service in NODE_SERVICES]
    return [
        (revision, left_ms) for revision, left_ms in await redis.eval(_GLANCE, len(keys), *keys)
    ]


async def load_report(redis: "Redis", node: str, service: str) -> Report | None:
    """None also for an entry that is too large, damaged or another node's."""
    key = report_key(node, service)
    read = redis.pipeline(transaction=False)
    read.hstrlen(key, "report")
    (size,) = await read.execute(raise_on_error=False)
    try:
        if not isinstance(size, int) or size > MAX_REPORT_BYTES:
            raise DecodeError(f"it is not a hash with a report of up to {MAX_REPORT_BYTES} bytes")
        if not size or not isinstance(content := await redis.hget(key, "report"), bytes):
            return None
        report = Report.FromString(content)
        if (report.node, report.service) != (node, service):
            raise DecodeError("it names another node or service")
    except DecodeError as error:
        log.warning("ignoring a report in Redis", key=key, error=str(error))
        return None
    return report


def is_stale(left_ms: int) -> bool:
    return not 0 <= FORGET_AFTER_SECONDS - left_ms / 1000 <= STALE_AFTER_SECONDS
