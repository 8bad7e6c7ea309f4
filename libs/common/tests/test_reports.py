import signal
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from bayplan.api.report.v1.devices_pb2 import Device, DevicesReport
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.cache import connect_redis
from bayplan.common.reports.mirror import load_report, mirror_reports, report_channel, report_key
from bayplan.common.reports.reader import ReportFollower, read_report
from bayplan.common.reports.view import FRESH, NOT_DEPLOYED, STALE, report_socket, revision_of
from bayplan.common.reports.writer import Reporter, reporting
from bayplan.common.settings import ServiceSettings
from testkit.processes import redis_server
from testkit.waiting import eventually

SERVICE = "device-plugin"
KEY = "bayplan:v1:report:{n1}:device-plugin"


def devices(*ids):
    return DevicesReport(devices=[Device(resource="example.com/a", id=id_) for id_ in ids])


def ids(view):
    return [device.id for device in view.report.devices.devices] if view.report else None


@pytest.fixture
def settings(short_tmp):
    return ServiceSettings(node_name="n1", run_dir=short_tmp)


@pytest.fixture
async def tasks():
    async with Supervisor() as supervisor:
        yield supervisor


@pytest.fixture
async def redis(redis_url):
    async with connect_redis(redis_url) as client:
        yield client


def mirrored(tasks, url):
    reporter = Reporter(SERVICE, "n1")
    settings = ServiceSettings(redis_url=url)
    tasks.start("mirror", lambda: mirror_reports(reporter.report, settings, heartbeat=0.05))
    return reporter


async def stored(redis, *expected):
    async def matches():
        return ids(await load_report(redis, "n1", SERVICE)) == list(expected)

    await eventually(matches)


async def test_a_reader_tells_not_deployed_from_empty_from_stale(settings, tasks):
    follower = ReportFollower(settings.run_dir, SERVICE, forget_after=0.5)
    tasks.start("follow", follower.run)
    assert follower.view.value.freshness == NOT_DEPLOYED
    async with reporting(SERVICE, settings) as reporter:
        reporter.publish(devices())
        view = await follower.view.until(lambda view: view.freshness == FRESH)
        assert view.report.WhichOneof("body") == "devices"
        reporter.publish(devices("a"))
        await follower.view.until(ids)
        assert ids(await read_report(settings.run_dir, SERVICE)) == ["a"]
    assert ids(await follower.view.until(lambda view: view.freshness == STALE)) == ["a"]
    await follower.view.until(lambda view: view.freshness == NOT_DEPLOYED)


async def test_one_instance_writes_and_its_successor_has_later_revisions(settings, tasks):
    follower = ReportFollower(settings.run_dir, SERVICE)
    tasks.start("follow", follower.run)
    async with AsyncExitStack() as old:
        first = await old.enter_async_context(reporting(SERVICE, settings))
        await first.leading.until(bool)
        async with reporting(SERVICE, settings) as second:
            second.publish(devices("new"))
            for id_ in "abc":
                first.publish(devices(id_))
            before = await follower.view.until(lambda view: ids(view) == ["c"])
            assert not second.leading.value
            await old.aclose()
            after = await follower.view.until(lambda view: ids(view) == ["new"])
    assert revision_of(after.report) > revision_of(before.report)


async def test_a_deleted_report_socket_comes_back(settings):
    socket = report_socket(settings.run_dir, SERVICE)
    async with reporting(SERVICE, settings):
        await eventually(socket.exists)
        socket.unlink()
        await eventually(socket.exists)
        assert socket.parent.stat().st_mode & 0o777 == 0o700


async def test_an_unchanged_body_makes_no_revision():
    reporter = Reporter(SERVICE, "n1")
    for id_ in "aab":
        reporter.publish(devices(id_))
    assert reporter.report.value.revision.counter == 2


async def test_a_flushed_redis_refills_and_the_write_is_announced(tasks, redis, redis_url):
    mirrored(tasks, redis_url).publish(devices("a"))
    await stored(redis, "a")
    async with redis.pubsub(ignore_subscribe_messages=True) as news:
        await news.subscribe(report_channel("n1"))
        await news.get_message(timeout=1)
        await redis.flushall()
        message = await eventually(lambda: news.get_message(timeout=1))
    assert message["data"] == SERVICE.encode()
    await stored(redis, "a")
    assert await redis.keys() == [KEY.encode()]
    assert await redis.ttl(KEY) > 0


async def test_the_newest_report_arrives_after_redis_stalls_or_is_replaced(tasks):
    with redis_server() as server:
        reporter = mirrored(tasks, server.url)
        server.send_signal(signal.SIGSTOP)
        for id_ in range(1000):
            reporter.publish(devices(str(id_)))
        server.send_signal(signal.SIGCONT)
        async with connect_redis(server.url) as redis:
            await stored(redis, "999")
    with redis_server(port=server.port):
        async with connect_redis(server.url) as redis:
            await stored(redis, "999")


async def test_the_released_cache_entry_opens_and_ages(redis):
    sample = (Path(__file__).parent / "stored/report-v1.bin").read_bytes()
    assert report_key("n1", SERVICE) == KEY
    assert (await load_report(redis, "n1", SERVICE)).freshness == NOT_DEPLOYED
    await redis.hset(KEY, mapping={"revision": "7.1", "report": sample})
    for seconds_left, freshness in ((600, FRESH), (500, STALE)):
        await redis.expire(KEY, seconds_left)
        view = await load_report(redis, "n1", SERVICE)
        assert (view.freshness, ids(view), revision_of(view.report)) == (freshness, ["a"], (7, 1))


@pytest.mark.parametrize("content", [b"\xff\xff", b"\n\x02n2", None])
async def test_nonsense_in_redis_is_no_report_and_is_written_over(tasks, redis, redis_url, content):
    await (redis.hset(KEY, "report", content) if content else redis.set(KEY, "not a hash"))
    view = await load_report(redis, "n1", SERVICE)
    assert (view.freshness, view.report) == (STALE, None)
    mirrored(tasks, redis_url).publish(devices("a"))
    await stored(redis, "a")
