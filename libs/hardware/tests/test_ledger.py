"""The door ledger, with both doors on one real state folder."""

import random
import shutil
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import pytest

from bayplan.common.errors import ConfigError
from bayplan.common.settings import ServiceSettings
from bayplan.hardware.kubelet_allocations import read_allocations
from bayplan.hardware.ledger import DoorClosedError, Use, door_ledger
from bayplan.hardware.ledger_rules import Book, Stance, settle
from testkit.device_manager import device_manager
from testkit.devices import mutated
from testkit.waiting import eventually

STORED = Path(__file__).parent / "stored/door-ledger-v1.json"
OLD = Use("example.com/serial", "ttyUSB0", frozenset(["/dev/ttyUSB0"]))
NEW = Use("example.com/stick", "1a86-7523-A1", frozenset(["/dev/ttyUSB0", "usb:1-2"]))
FREE = Use("example.com/stick", "1a86-7523-B2", frozenset(["/dev/ttyUSB1"]))


@pytest.fixture
def book(short_tmp):
    (short_tmp / "doors").mkdir()
    return short_tmp / "doors/ledger.json"


@pytest.fixture
def door(short_tmp):
    @asynccontextmanager
    async def door(name, *, offers=(), holds=()):
        settings = ServiceSettings(state_dir=short_tmp, kubelet_dir=short_tmp / "kubelet")
        async with door_ledger(settings, name) as ledger:
            ledger.hold(holds)
            await ledger.offer(offers)
            yield ledger

    return door


async def test_the_new_door_opens_when_the_old_neither_offers_nor_holds(door):
    async with door("device-plugin", offers=[OLD]) as old, door("dra", offers=[NEW, FREE]) as new:
        await new.check([FREE.key])
        async with old.admitting([OLD.key]):
            await old.offer([])
            with pytest.raises(
                DoorClosedError, match=r"example\.com/serial, through device-plugin"
            ):
                await new.check([NEW.key])
            old.hold([OLD])
        with pytest.raises(DoorClosedError, match="does not offer it"):
            await old.check([OLD.key])
        assert new.withheld.value.keys() == {NEW.key}
        old.hold([])
        await eventually(lambda: not new.withheld.value)


async def test_unknown_holders_hold_everything_even_after_a_stop(door):
    async with door("dra", offers=[NEW], holds=None):
        pass
    async with door("device-plugin", offers=[OLD]) as plugin:
        assert plugin.withheld.value.keys() == {OLD.key}
        async with door("dra"):
            await eventually(lambda: not plugin.withheld.value)


async def test_kubelet_speaks_for_a_device_plugin_that_was_removed(door, short_tmp):
    async with device_manager(short_tmp / "kubelet") as kubelet:
        kubelet.record("holder", OLD.resource, "ttyUSB0::3")
        async with door("device-plugin", offers=[OLD], holds=[OLD]):
            pass
        async with door("dra", offers=[NEW]) as dra:
            with pytest.raises(DoorClosedError):
                await dra.check([NEW.key])
            kubelet.end_pod("holder")
            await eventually(lambda: not dra.withheld.value)


async def test_a_second_instance_releases_nothing_of_the_first(door):
    async with AsyncExitStack() as stack:
        first = await stack.enter_async_context(door("device-plugin", offers=[OLD]))
        await stack.enter_async_context(door("device-plugin"))
        dra = await stack.enter_async_context(door("dra", offers=[NEW]))
        assert dra.withheld.value.keys() == {NEW.key}
        await first.check([OLD.key])


async def test_a_damaged_ledger_is_set_aside_and_rebuilt_before_anything_opens(door, book):
    async with door("dra", offers=[NEW], holds=[NEW]):
        pass
    book.write_text("garbage")
    async with door("device-plugin", offers=[OLD, FREE]) as plugin:
        assert "the ledger was lost" in plugin.withheld.value[FREE.key]
        async with door("dra", holds=[NEW]):
            await eventually(lambda: plugin.withheld.value.keys() == {OLD.key})
    [aside] = book.parent.glob("ledger.json.damaged-*")
    assert aside.read_text() == "garbage"


async def test_the_stored_ledger_is_read(door, book):
    shutil.copy(STORED, book)
    async with door("device-plugin", offers=[OLD, FREE]) as plugin:
        assert plugin.withheld.value.keys() == {OLD.key}


async def test_a_newer_ledger_is_refused_untouched(door, book):
    newer = STORED.read_text().replace('"version":1', '"version":2')
    book.write_text(newer)
    with pytest.raises(ConfigError, match="has format 2"):
        async with door("dra"):
            pass
    assert book.read_text() == newer


def test_no_order_of_events_opens_hardware_through_both_doors():
    chance, book, opened = random.Random(3), Book(), 0
    uses = {"device-plugin": [OLD, FREE], "dra": [NEW, FREE]}
    usable, held = ({door: {} for door in uses} for _ in range(2))
    for _ in range(5000):
        door = chance.choice(list(uses))
        held[door] = {k: u for k, u in (held[door] | usable[door]).items() if chance.random() < 0.5}
        offered = {use.key: use for use in uses[door] if chance.random() < 0.5}
        said = held[door] if chance.random() < 0.8 else None
        stance = Stance(door=door, offered=offered, held=said, alone=chance.random() < 0.8)
        book, refused = settle(book, stance)
        usable[door] = {key: use for key, use in offered.items() if key not in refused}
        one, other = (
            {name for use in (held[each] | usable[each]).values() for name in use.hardware}
            for each in uses
        )
        assert not one & other
        opened += bool(one and other)
    assert opened > 500


def test_fuzzed_kubelet_checkpoints_are_read_or_refused(tmp_path):
    path, chance, read = tmp_path / "checkpoint", random.Random(4), 0
    seed = (
        b'{"Data":{"PodDeviceEntries":[{"PodUID":"u","ContainerName":"c","ResourceName":"a.io/b",'
        b'"DeviceIDs":{"0":["x"],"1":["y"],"-1":null},"AllocResp":""}]},"Checksum":1}'
    )
    path.write_bytes(seed)
    assert read_allocations(path)[0].ids == {"x", "y"}
    for content in [b'{"a":' + b"[" * 100_000, *(mutated(seed, chance) for _ in range(1000))]:
        path.write_bytes(content)
        try:
            read += len(read_allocations(path))
        except ValueError:
            continue
    assert 0 < read < 1000
