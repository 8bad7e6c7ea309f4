from contextlib import AsyncExitStack

import pytest

from bayplan.api.report.v1.devices_pb2 import Device, DevicesReport
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.reports.reader import ReportFollower, read_report
from bayplan.common.reports.view import FRESH, NOT_DEPLOYED, STALE, report_socket, revision_of
from bayplan.common.reports.writer import Reporter, reporting, withdraw_report
from bayplan.common.settings import NodeServiceSettings
from testkit.waiting import eventually

SERVICE = "device-plugin"


def devices(*ids):
    return DevicesReport(devices=[Device(resource="example.com/a", id=id_) for id_ in ids])


def ids(view):
    return [device.id for device in view.report.devices.devices] if view.report else None


@pytest.fixture
def settings(short_tmp):
    return NodeServiceSettings(node_name="n1", run_dir=short_tmp)


@pytest.fixture
async def tasks():
    async with Supervisor() as supervisor:
        yield supervisor


async def test_a_reader_tells_not_deployed_from_empty_from_stale(settings, tasks, monkeypatch):
    monkeypatch.setattr("bayplan.common.reports.reader.FORGET_AFTER_SECONDS", 0.5)
    follower = ReportFollower(settings.run_dir, SERVICE)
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


async def test_a_service_that_has_cleaned_up_is_forgotten_at_once(settings, tasks):
    follower = ReportFollower(settings.run_dir, SERVICE)
    tasks.start("follow", follower.run)
    async with reporting(SERVICE, settings) as reporter:
        reporter.publish(devices("a"))
        await follower.view.until(ids)
    await follower.view.until(lambda view: view.freshness == STALE)
    withdraw_report(settings.run_dir, SERVICE)
    await eventually(lambda: follower.view.value.freshness == NOT_DEPLOYED)
    assert follower.view.value.report is None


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
