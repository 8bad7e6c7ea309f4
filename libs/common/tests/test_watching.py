"""The backstops here are an hour long, so whatever passes was noticed through inotify."""

import asyncio
import gc
import os
import socket

import pytest
from asyncinotify import Watch

from bayplan.common.aio.folder_watch import FolderWatch
from bayplan.common.aio.socket_watcher import SocketWatcher
from bayplan.common.aio.tasks import Supervisor
from testkit.waiting import eventually

NEVER = 3600


def make_socket(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(path))


async def started(work):
    task = asyncio.create_task(work)
    await asyncio.sleep(0)
    assert not task.done()
    return task


@pytest.fixture
async def sockets():
    with SocketWatcher(stat_interval=NEVER) as watcher:
        yield watcher


async def test_every_watcher_of_a_path_hears_of_its_removal(sockets, short_tmp):
    make_socket(path := short_tmp / "a.sock")
    watchers = [await started(sockets.watch_socket(path)) for _ in range(3)]
    watchers.pop().cancel()
    path.unlink()
    await asyncio.wait_for(asyncio.gather(*watchers), 10)


async def test_a_replaced_socket_is_noticed_and_can_be_watched_again(sockets, short_tmp):
    make_socket(path := short_tmp / "a.sock")
    for _ in range(2):
        watcher = await started(sockets.watch_socket(path))
        make_socket(short_tmp / "next.sock")
        (short_tmp / "next.sock").replace(path)
        await asyncio.wait_for(watcher, 10)


async def test_a_socket_is_found_in_folders_that_appear_later(sockets, short_tmp):
    path = short_tmp / "kubelet/device-plugins/kubelet.sock"
    waiter = await started(sockets.present(path))
    make_socket(path)
    assert (await asyncio.wait_for(waiter, 10)).inode == path.stat().st_ino


async def test_the_backstop_sees_what_makes_no_event(short_tmp):
    make_socket(real := short_tmp / "elsewhere/real.sock")
    (link := short_tmp / "link.sock").symlink_to(real)
    with SocketWatcher(stat_interval=0.05) as sockets:
        watcher = await started(sockets.watch_socket(link))
        real.unlink()
        await asyncio.wait_for(watcher, 10)


async def test_a_folder_is_followed_through_its_replacement(tmp_path):
    folder, seen = tmp_path / "a/b", set()

    async def scan():
        async for _ in watch.changes():
            seen.update(os.listdir(folder) if folder.exists() else ())

    with FolderWatch([folder], backstop=NEVER) as watch:
        async with Supervisor() as tasks:
            tasks.start("scan", scan)
            for name in ("first", "second"):
                folder.mkdir(parents=True)
                for file in (name, f"{name}-again"):
                    (folder / file).touch()
                    await eventually(lambda file=file: file in seen)
                folder.parent.rename(tmp_path / name)


async def test_news_tells_of_a_change_before_the_event_loop_has_heard_of_it(tmp_path):
    with FolderWatch([tmp_path / "later"], backstop=3600) as watch:
        seen = [watch.news()]
        assert watch.news() == seen[0]
        for folder in ("later", "later/inside"):
            (tmp_path / folder).mkdir()
            seen.append(watch.news())
    assert None not in seen
    assert len(set(seen)) == 3
    assert watch.news() is None


async def test_folders_that_are_no_longer_followed_are_forgotten_with_no_waiter(tmp_path):
    with FolderWatch(backstop=NEVER) as watch:
        for number in range(100):
            (folder := tmp_path / str(number)).mkdir()
            watch.follow([folder])
        kept = [each for each in gc.get_objects() if isinstance(each, Watch)]
        assert sum(each.path.parent == tmp_path for each in kept) <= 2
