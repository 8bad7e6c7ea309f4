"""Takes the reports that node services stream to this replica, and keeps them in Redis.

A node may stream to any replica. The one that keeps the node reads its reports from Redis.
"""

import asyncio
import random
import time
from contextlib import suppress
from dataclasses import dataclass, field

import grpc
from google.protobuf.message import DecodeError
from prometheus_client import Gauge

from bayplan.api.report.v1 import intake_pb2
from bayplan.api.report.v1.report_pb2 import Report
from bayplan.common.aio.latest import Latest
from bayplan.common.reports.view import FORGET_AFTER_SECONDS, NODE_SERVICES
from bayplan.common.rpc.handlers import Context
from bayplan.informer.cache import RECONNECTED, Cache, CacheError
from bayplan.informer.cluster import Cluster
from bayplan.informer.report_store import (
    MAX_REPORT_BYTES,
    TooLargeError,
    mark_stale,
    report_key,
    store_report,
)
from bayplan.informer.server.access import Access, refuse

INTAKE_SERVICE = intake_pb2.DESCRIPTOR.services_by_name["ReportIntakeService"]
NODE_CLAIM = "authentication.kubernetes.io/node-name"
HEARTBEAT_SECONDS = 5.0
RETURN_SECONDS = 3.0
"""How long a caller that hung up has to come back, to any replica, before its report is stale."""
RENEWALS_AT_ONCE = 250
PIECES_PER_SECOND = 50
"""From one node. A report is at least one piece, so this bounds their rate and their bytes."""
CALL_SECONDS = (600.0, 1200.0)
"""How long a call lasts. A token that kubelet has not yet replaced lasts longer."""
SPREAD_SECONDS = (30.0, 120.0)
"""When the calls end after a replica has joined, which by then is ready for its share of them."""

STREAMS = Gauge("bayplan_informer_report_streams", "Node services that stream to this replica.")


@dataclass(slots=True)
class _Stream:
    """One service's open call, and the last report that came by it."""

    key: str
    deadline: asyncio.Timeout
    content: bytes = b""
    stored: bool = False
    writing: asyncio.Lock = field(default_factory=asyncio.Lock)

    def end_within(self, seconds: float) -> None:
        when = asyncio.get_running_loop().time() + seconds
        if not self.deadline.expired():
            self.deadline.reschedule(min(when, self.deadline.when() or when))


class ReportIntake:
    """Answers the node services, each of which may speak only for itself on its own node."""

    def __init__(self, cluster: Cluster, access: Access, namespace: str) -> None:
        self._cache = cluster.cache
        self._access = access
        self._services = {
            f"system:serviceaccount:{namespace}:bayplan-{name}": name for name in NODE_SERVICES
        }
        self._streams: dict[str, _Stream] = {}
        self._hung_up: asyncio.Queue[tuple[float, str, str]] = asyncio.Queue()
        self._next_piece_at: dict[str, float] = {}
        self._reconnections = Latest(None)
        cluster.signals.listen(RECONNECTED, lambda _: self._reconnections.touch())
        STREAMS.set_function(lambda: len(self._streams))

    async def SendReports(self, context: Context) -> None:
        node, service = await self._sender(context)
        if not (cache := self._cache):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "the informer has no Redis")
        key = report_key(node, service)
        if earlier := self._streams.get(key):
            earlier.end_within(0)
        with suppress(TimeoutError):
            async with asyncio.timeout(random.uniform(*CALL_SECONDS)) as deadline:
                stream = self._streams[key] = _Stream(key, deadline)
                try:
                    while content := await self._receive(context, node, service):
                        stream.content, stream.stored = content, False
                        await _store(cache, stream)
                except TooLargeError as error:
                    await refuse(context, grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
                finally:
                    if self._streams.get(key) is stream:
                        del self._streams[key]
                        if not deadline.expired():
                            self._hung_up.put_nowait((time.monotonic(), node, service))

    async def follow_hang_ups(self) -> None:
        """Tells readers of a service that has died, long before its report would have aged."""
        while self._cache:
            when, node, service = await self._hung_up.get()
            await asyncio.sleep(when + RETURN_SECONDS - time.monotonic())
            with suppress(CacheError):
                async with self._cache.connection() as redis:
                    await mark_stale(redis, node, service, unless_within=time.monotonic() - when)

    async def keep_fresh(self) -> None:
        """Renews the report of each open call, and refills a Redis that has lost one."""
        checked = self._reconnections.version
        while self._cache:
            await self._reconnections.changed(checked, within=HEARTBEAT_SECONDS)
            streams = [each for each in self._streams.values() if each.content]
            # After a failover, Redis may have an older revision.
            if checked != (checked := self._reconnections.version):
                for stream in streams:
                    stream.stored = False
            with suppress(CacheError):
                for start in range(0, len(streams), RENEWALS_AT_ONCE):
                    await _renew(self._cache, streams[start : start + RENEWALS_AT_ONCE])
            for stream in streams:
                if not stream.stored and self._streams.get(stream.key) is stream:
                    with suppress(TooLargeError):
                        await _store(self._cache, stream)
            now = time.monotonic()
            self._next_piece_at = {n: at for n, at in self._next_piece_at.items() if at > now}

    async def spread(self, members: Latest[dict[str, str]]) -> None:
        """When a replica joins, has the callers connect again, so that it gets its share."""
        known: set[str] = set()
        async for now in members.watch():
            if known and now.keys() - known:
                for stream in self._streams.values():
                    stream.end_within(random.uniform(*SPREAD_SECONDS))
            known = set(now) or known

    async def _sender(self, context: Context) -> tuple[str, str]:
        """The node and the service that the API server vouches for."""
        user = await self._access.identify(context)
        nodes = user.get("extra", {}).get(NODE_CLAIM)
        if not (service := self._services.get(user["username"])):
            reason = f"{user['username']} is not a node service of this informer's namespace"
            await refuse(context, grpc.StatusCode.PERMISSION_DENIED, reason)
        if not nodes:
            reason = "the token is not bound to a node, or to a pod on one"
            await refuse(context, grpc.StatusCode.PERMISSION_DENIED, reason)
        return nodes[0], service

    async def _receive(self, context: Context, node: str, service: str) -> bytes:
        """Asks for the next report; empty once the caller has finished. Raises TooLargeError."""
        await context.write(intake_pb2.SendReportsResponse())
        content = bytearray()
        while isinstance(request := await context.read(), intake_pb2.SendReportsRequest):
            await self._take_turn(node)
            # A caller that is refused in the middle of a write is not told why.
            if len(content) <= MAX_REPORT_BYTES:
                content += request.piece
            if not request.last:
                continue
            if len(content) > MAX_REPORT_BYTES:
                raise TooLargeError
            try:
                report = Report.FromString(whole := bytes(content))
            except DecodeError:
                await refuse(context, grpc.StatusCode.INVALID_ARGUMENT, "that is not a Report")
            if (report.node, report.service) != (node, service):
                reason = f"this token may send only the report of {service} on node {node}"
                await refuse(context, grpc.StatusCode.PERMISSION_DENIED, reason)
            return whole
        return b""

    async def _take_turn(self, node: str) -> None:
        now = time.monotonic()
        turn = max(now, self._next_piece_at.get(node, now))
        self._next_piece_at[node] = turn + 1 / PIECES_PER_SECOND
        if turn > now:
            await asyncio.sleep(turn - now)


async def _store(cache: Cache, stream: _Stream) -> None:
    """Writes the stream's newest report. If Redis is away, a later heartbeat does."""
    with suppress(CacheError):
        async with stream.writing, cache.connection() as redis:
            await store_report(redis, Report.FromString(content := stream.content))
            stream.stored = stream.content is content


async def _renew(cache: Cache, streams: list[_Stream]) -> None:
    async with cache.connection() as redis:
        renewals = redis.pipeline(transaction=False)
        for stream in streams:
            renewals.expire(stream.key, FORGET_AFTER_SECONDS)
        for stream, found in zip(streams, await renewals.execute(), strict=True):
            stream.stored = stream.stored and bool(found)
