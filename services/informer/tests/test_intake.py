"""Reports on their way from a node service, through the informer, to Redis."""

import asyncio
import signal
import time
from contextlib import asynccontextmanager
from pathlib import Path

import grpc
import pytest

from bayplan.api.report.v1.devices_pb2 import Device, DevicesReport
from bayplan.api.report.v1.holdings_pb2 import HoldingsReport
from bayplan.api.report.v1.intake_pb2 import SendReportsRequest
from bayplan.api.report.v1.intake_pb2_grpc import ReportIntakeServiceStub
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.errors import ConfigError
from bayplan.common.flags import parse_flags
from bayplan.common.reports import sender
from bayplan.common.reports.view import FRESH, NODE_SERVICES, NOT_DEPLOYED, STALE, revision_of
from bayplan.common.reports.writer import Reporter
from bayplan.common.settings import NodeServiceSettings
from bayplan.common.tcp import serve_tcp
from bayplan.informer.plugins.reports import _Slot
from bayplan.informer.redis_client import connect_redis
from bayplan.informer.report_store import (
    load_report,
    load_revisions,
    mark_stale,
    report_channel,
    report_key,
    store_report,
)
from bayplan.informer.server import intake
from bayplan.informer.server.settings import Settings
from testkit.informer import add_node, report, unique
from testkit.processes import free_port, redis_server
from testkit.waiting import eventually

Code = grpc.StatusCode
SERVICE = "device-plugin"
KEY = "bayplan:v1:report:{n1}:device-plugin"


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    monkeypatch.setattr(intake, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(sender, "RECONNECT_SECONDS", 0.05)


def devices(*ids):
    return DevicesReport(devices=[Device(resource="example.com/a", id=id_) for id_ in ids])


def ids(view):
    return [device.id for device in view.report.devices.devices] if view.report else None


async def view_of(redis, node):
    slot, found = _Slot(node, SERVICE), await load_revisions(redis, node)
    await slot.update(redis, *found[NODE_SERVICES.index(SERVICE)])
    return slot.view


async def stored(redis, node, *expected):
    async def matches():
        return ids(await view_of(redis, node)) == list(expected)

    await eventually(matches)


@pytest.fixture
def token(api_server):
    def token(node, service=SERVICE, audience="bayplan-informer"):
        return api_server.token(service, node=node, audience=audience)

    return token


@pytest.fixture
def sending(informers, token, tmp_path):
    """Runs a node service's side, and gives its Reporter."""

    @asynccontextmanager
    async def sending(node, port):
        (tmp_path / node).write_text(token(node))
        settings = NodeServiceSettings(
            informer_address=f"127.0.0.1:{port}",
            informer_ca_file=informers.pki / "ca.crt",
            informer_token_file=tmp_path / node,
        )
        reporter = Reporter(SERVICE, node)
        async with Supervisor() as tasks:
            tasks.start("send", lambda: sender.send_reports(reporter.report, settings))
            yield reporter

    return sending


@pytest.fixture
def send(informers):
    """Sends these requests as any program could, and gives the call's status."""

    async def send(informer, token, requests):
        async with informers.calling(informer.port, token) as caller:
            call = ReportIntakeServiceStub(caller.channel).SendReports(**caller.options)
            try:
                await call.read()
                for request in requests:
                    await call.write(request)
                await call.read()
            except grpc.aio.AioRpcError as error:
                return error.code()
            return Code.OK

    return send


async def test_a_report_reaches_a_subscriber_and_refills_a_flushed_redis(
    informers, node, sending, redis, redis_url
):
    many = [f"{number:0100}" for number in range(2000)]
    async with (
        informers.in_process(f"--redis-url={redis_url}") as informer,
        sending(node, informer.port) as reporter,
    ):
        reporter.publish(devices(*many))
        await informer.until(
            node, lambda state: len(state.reports[0].report.devices.devices) == 2000
        )
        reporter.publish(devices("a"))
        await stored(redis, node, "a")
        async with redis.pubsub(ignore_subscribe_messages=True) as news:
            await news.subscribe(report_channel(node))
            await news.get_message(timeout=1)
            await redis.flushall()
            assert (await eventually(lambda: news.get_message(timeout=1)))[
                "data"
            ] == SERVICE.encode()
        await stored(redis, node, "a")


async def test_a_report_is_renewed_only_while_its_call_is_open(
    informers, node, sending, redis, redis_url
):
    async def is_renewed():
        await redis.expire(report_key(node, SERVICE), 100)
        await asyncio.sleep(4 * intake.HEARTBEAT_SECONDS)
        return await redis.ttl(report_key(node, SERVICE)) > 100

    async def is_left_to_age():
        return not await is_renewed()

    async with informers.in_process(f"--redis-url={redis_url}") as informer:
        async with sending(node, informer.port) as reporter:
            reporter.publish(devices("a"))
            await eventually(is_renewed)
        await eventually(lambda: not intake.STREAMS.collect()[0].samples[0].value)
        await eventually(is_left_to_age)


async def test_a_service_that_hangs_up_is_stale_long_before_its_report_has_aged(
    informers, node, sending, redis, redis_url, monkeypatch
):
    monkeypatch.setattr(intake, "RETURN_SECONDS", 0.1)
    # Only the announcement can then tell the reader.
    monkeypatch.setattr("bayplan.informer.plugins.reports.POLL_SECONDS", 3600)
    async with informers.in_process(f"--redis-url={redis_url}") as informer:
        for name in ("first", "second"):
            async with sending(node, informer.port) as reporter:
                reporter.publish(devices(name))
                await informer.until(node, lambda state: state.reports[0].freshness == FRESH)
            await informer.until(node, lambda state: state.reports[0].freshness == STALE)


async def test_a_service_that_came_back_to_another_replica_stays_fresh(redis):
    await store_report(redis, report("n1", devices=devices("a")))
    await mark_stale(redis, "n1", SERVICE, unless_within=60)
    assert (await view_of(redis, "n1")).freshness == FRESH
    await mark_stale(redis, "n1", SERVICE, unless_within=0)
    assert (await view_of(redis, "n1")).freshness == STALE


async def test_the_newest_report_arrives_after_redis_stalls_or_is_replaced(
    informers, node, sending
):
    with redis_server() as first:
        port = first.port
        async with (
            informers.in_process(f"--redis-url={first.url}") as informer,
            sending(node, informer.port) as reporter,
        ):
            first.send_signal(signal.SIGSTOP)
            for id_ in range(1000):
                reporter.publish(devices(str(id_)))
                await asyncio.sleep(0)
            first.send_signal(signal.SIGCONT)
            async with connect_redis(first.url) as redis:
                await stored(redis, node, "999")
            first.kill()
            first.wait()
            with redis_server(port=port):
                async with connect_redis(first.url) as redis:
                    await stored(redis, node, "999")


async def test_reports_spread_to_a_new_replica_and_survive_its_loss(
    informers, node, sending, redis, redis_url, monkeypatch
):
    monkeypatch.setattr(intake, "SPREAD_SECONDS", (0.5, 1))
    ports = []

    async def as_a_service_would(reader, writer):
        """Each new connection goes to the newest replica."""

        async def copy(source, sink):
            while data := await source.read(1 << 16):
                sink.write(data)
            sink.close()

        back = await asyncio.open_connection("127.0.0.1", ports[-1])
        await asyncio.gather(copy(reader, back[1]), copy(back[0], writer), return_exceptions=True)

    flag = f"--redis-url={redis_url}"
    async with (
        informers.in_process(flag) as first,
        serve_tcp(as_a_service_would, "127.0.0.1", 0) as port,
        sending(node, port) as reporter,
    ):
        ports.append(first.port)
        reporter.publish(devices("a"))
        await stored(redis, node, "a")
        ports.append(free_port())
        async with informers.as_process(flag, port=ports[-1]) as second:
            await eventually(lambda: second.metric("bayplan_informer_report_streams"))
            ports.pop()
            second.process.kill()
        reporter.publish(devices("b"))
        await stored(redis, node, "b")


async def test_a_service_speaks_only_for_itself_on_its_own_node(
    informers, kube, node, token, send, redis, redis_url
):
    await add_node(kube, other := unique("other"))
    own, theirs = (sender.pieces_of(report(name, devices=devices("a"))) for name in (node, other))
    async with informers.in_process(f"--redis-url={redis_url}") as informer:
        for given, requests, expected in (
            (token(node), theirs, Code.PERMISSION_DENIED),
            (token(node, "orm"), own, Code.PERMISSION_DENIED),
            (token(node, "cli"), own, Code.PERMISSION_DENIED),
            (token(""), own, Code.PERMISSION_DENIED),
            (token(node, audience=""), own, Code.UNAUTHENTICATED),
            ("", own, Code.UNAUTHENTICATED),
            (token(node), [SendReportsRequest(piece=b"\xff", last=True)], Code.INVALID_ARGUMENT),
        ):
            assert await send(informer, given, requests) == expected
        assert await redis.keys("bayplan:v1:report:*") == []
        assert await send(informer, token(node), own) == Code.OK
        await stored(redis, node, "a")
        async with informers.calling(informer.port, token(node)) as as_the_node:
            with pytest.raises(grpc.aio.AioRpcError, match="may not get"):
                await as_the_node.get(other)


async def test_a_node_that_floods_is_held_to_its_rate_and_delays_no_other(
    informers, kube, node, token, send, sending, redis, redis_url
):
    await add_node(kube, loud := unique("loud"))
    flood = [sender.pieces_of(report(loud, n + 1, devices=devices("x")))[0] for n in range(5000)]
    async with (
        informers.in_process(f"--redis-url={redis_url}") as informer,
        sending(node, informer.port) as reporter,
    ):
        began = time.monotonic()
        flooding = asyncio.create_task(send(informer, token(loud), flood))
        await stored(redis, loud, "x")
        for id_ in "abcde":
            reporter.publish(devices(id_))
            await stored(redis, node, id_)
        _, taken = revision_of(await load_report(redis, loud, SERVICE))
        assert taken <= 1 + (time.monotonic() - began) * intake.PIECES_PER_SECOND
        flooding.cancel()


async def test_a_nodes_reports_have_one_limit_between_them(
    informers, node, token, send, redis, redis_url, monkeypatch
):
    monkeypatch.setattr(intake, "PIECES_PER_SECOND", 10_000)
    await store_report(
        redis, report(node, holdings=HoldingsReport(pods=[{"pod": {"name": "x" * (10 << 20)}}]))
    )
    async with informers.in_process(f"--redis-url={redis_url}") as informer:
        for mebibytes, expected in (
            (17, Code.RESOURCE_EXHAUSTED),
            (7, Code.RESOURCE_EXHAUSTED),
            (5, Code.OK),
        ):
            large = report(node, devices=devices("x" * (mebibytes << 20)))
            assert await send(informer, token(node), sender.pieces_of(large)) == expected


async def test_the_released_cache_entry_opens_and_ages(redis):
    sample = (Path(__file__).parent / "stored/report-v1.bin").read_bytes()
    assert report_key("n1", SERVICE) == KEY
    assert (await view_of(redis, "n1")).freshness == NOT_DEPLOYED
    await redis.hset(KEY, mapping={"revision": "7.1", "report": sample})
    for seconds_left, freshness in ((600, FRESH), (500, STALE)):
        await redis.expire(KEY, seconds_left)
        view = await view_of(redis, "n1")
        assert (view.freshness, ids(view), revision_of(view.report)) == (freshness, ["a"], (7, 1))


@pytest.mark.parametrize("content", [b"\xff\xff", b"\n\x02n2", None])
async def test_nonsense_in_redis_is_no_report_and_is_written_over(redis, content):
    await (redis.hset(KEY, "report", content) if content else redis.set(KEY, "not a hash"))
    view = await view_of(redis, "n1")
    assert (view.freshness, view.report) == (STALE, None)
    await store_report(redis, report("n1", holdings=HoldingsReport()))
    await store_report(redis, report("n1", devices=devices("a")))
    await stored(redis, "n1", "a")


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://cache", "must start with"),
        ("redis+sentinel://a:1", "master's name"),
        ("redis://a,b", "one host"),
        ("redis://user:hunter2@cache:port", "not a number"),
    ],
)
def test_a_bad_redis_url_gives_its_cause_and_never_its_password(url, cause):
    with pytest.raises(ConfigError, match=f"BAYPLAN_REDIS_URL.*{cause}") as refusal:
        parse_flags(Settings, [], environment={"BAYPLAN_REDIS_URL": url})
    assert "hunter2" not in str(refusal.value)
