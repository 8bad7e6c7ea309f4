"""The door ledger, with both doors on one real state folder."""

import random
import shutil
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

import pytest

from bayplan.common.errors import ConfigError
from bayplan.common.settings import ServiceSettings
from bayplan.node.containers.live import NodeContainers
from bayplan.node.holder_containers import HolderContainers
from bayplan.node.kubelet_checkpoint import read_allocations
from bayplan.node.ledger.ledger import DoorClosedError, Use, door_ledger
from bayplan.node.ledger.records import Records
from bayplan.node.ledger.rules import DoorView, settle
from testkit.device_manager import device_manager
from testkit.devices import mutated
from testkit.waiting import eventually

STORED = Path(__file__).parent / "stored/door-ledger-v1.json"
OLD = Use("example.com/serial", "ttyUSB0", frozenset(["/dev/ttyUSB0"]))
NEW = Use("example.com/stick", "1a86-7523-A1", frozenset(["/dev/ttyUSB0", "usb:1-2"]))
FREE = Use("example.com/stick", "1a86-7523-B2", frozenset(["/dev/ttyUSB1"]))
blind_view = partial(DoorView, witness=HolderContainers(NodeContainers(Path("/nowhere")), None))
"""The view of a door that cannot read the cgroups."""


@pytest.fixture
def book(short_tmp):
    (short_tmp / "doors").mkdir()
    return short_tmp / "doors/ledger.json"


@pytest.fixture
def door(short_tmp, monkeypatch):
    monkeypatch.setattr("bayplan.node.departures.PATIENCE_SECONDS", 0)

    @asynccontextmanager
    async def door(name, *, offers=(), holds=(), **options):
        settings = ServiceSettings(state_dir=short_tmp, kubelet_dir=short_tmp / "kubelet")
        async with door_ledger(settings, name, **options) as ledger:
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


async def test_old_numbers_that_the_release_stored_stay_with_their_holder(door, book, monkeypatch):
    monkeypatch.setattr("bayplan.node.ledger.ledger.boot_id", lambda: "a-boot")
    shutil.copy(STORED.with_name("door-ledger-v1-replugged.json"), book)
    a, b = (
        Use("example.com/stick", id_, frozenset([f"/dev/{id_}"]), origin="o", numbers={number})
        for id_, number in (("A", "c188:1"), ("B", "c188:0"))
    )
    async with door("dra", offers=[a, b], holds=[held_by(a, "a-claim")]) as dra:
        assert "may still have c188:0" in dra.withheld.value[b.key]
        dra.hold([held_by(a, "another-claim")])
        await eventually(lambda: not dra.withheld.value)


async def test_a_newer_ledger_is_refused_untouched(door, book):
    newer = STORED.read_text().replace('"version":1', '"version":2')
    book.write_text(newer)
    with pytest.raises(ConfigError, match="has format 2"):
        async with door("dra"):
            pass
    assert book.read_text() == newer


def test_no_order_of_events_opens_hardware_through_both_doors():
    chance, book, opened = random.Random(3), Records(), 0
    uses = {"device-plugin": [OLD, FREE], "dra": [NEW, FREE]}
    usable, held = ({door: {} for door in uses} for _ in range(2))
    for _ in range(5000):
        door = chance.choice(list(uses))
        held[door] = {k: u for k, u in (held[door] | usable[door]).items() if chance.random() < 0.5}
        offered = {use.key: use for use in uses[door] if chance.random() < 0.5}
        said = held[door] if chance.random() < 0.8 else None
        stance = blind_view(door=door, offered=offered, held=said, alone=chance.random() < 0.8)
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


def stick(name, *nodes, origin="first", pinned=False):
    hardware = frozenset(nodes)
    kept = hardware if pinned else frozenset()
    return Use("example.com/stick", name, hardware, origin=origin, pinned=kept)


def held_by(use, *uids):
    return Use(*use.key, holders=frozenset(uids))


@pytest.mark.parametrize("holding", [False, True])
async def test_devices_that_swap_nodes_across_the_doors_both_open(door, holding):
    for one, other in (("/dev/0", "/dev/1"), ("/dev/1", "/dev/0")):
        a, b = stick("a", one), stick("b", other)
        async with (
            door("device-plugin", offers=[a], holds=None) as plugin,
            door("dra", offers=[b], holds=None) as dra,
        ):
            plugin.hold([a] * holding)
            dra.hold([b] * holding)
            await eventually(lambda: not plugin.withheld.value and not dra.withheld.value)
            # As a power cut would, leave the records behind.
            plugin.hold(None)
            dra.hold(None)


@pytest.mark.parametrize("second_door", ["device-plugin", "dra"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (stick("a", "/dev/0", "/dev/1"), stick("a", "/dev/0", origin="edited")),
        (stick("a", "/dev/1", pinned=True), stick("a", "/dev/0", pinned=True)),
    ],
    ids=["an edit", "a replug without CDI"],
)
def test_what_a_held_device_loses_stays_with_its_holder_of_the_time(before, after, second_door):
    wanted, book = stick("b", "/dev/1"), Records({"device-plugin": (before,)})
    for uids, closed in [
        (None, True),
        ([""], True),
        (["old"], True),
        (["old", "new"], True),
        (["new", ""], True),
        (["new"], False),
    ]:
        held = uids and {after.key: held_by(after, *uids)}
        offered = {after.key: after} | ({} if second_door == "dra" else {wanted.key: wanted})
        book, refused = settle(book, blind_view(door="device-plugin", offered=offered, held=held))
        if second_door == "dra":
            book, refused = settle(
                book, blind_view(door="dra", offered={wanted.key: wanted}, held={})
            )
        assert refused.keys() == ({wanted.key} if closed else set()), uids


def test_a_held_function_that_is_rebound_stays_out_of_the_other_resource():
    held, other = (
        Use(name, "vf", frozenset(["pci:0000:01:10.0"])) for name in ("a.io/b", "a.io/c")
    )
    book, offered = Records({"dra": (held,)}), {other.key: other, held.key: held}
    for holders, closed in [(None, other), ({held.key: held}, other), ({}, held), (None, held)]:
        book, refused = settle(book, blind_view(door="dra", offered=offered, held=holders))
        assert refused.keys() == {closed.key}


def test_a_device_that_something_else_uses_is_withheld_unless_a_pod_holds_it():
    busy = Use("a.io/vf", "vf", frozenset(["pci:0000:01:10.0"]), busy="it is elsewhere")
    for held, expected in [(None, {}), ({busy.key: busy}, {}), ({}, {busy.key: busy.busy})]:
        view = blind_view(door="dra", offered={busy.key: busy}, held=held)
        assert settle(Records(), view)[1] == expected


@pytest.mark.parametrize("stored_copy", [False, True])
async def test_a_door_rebuilds_what_is_held_but_no_longer_offered(door, book, stored_copy):
    held = [Use(*OLD.key)]
    async with door("device-plugin", offers=[OLD], holds=held):
        pass
    book.write_text("garbage")
    if stored_copy:
        shutil.copy(STORED.with_name("door-records-v1.json"), book.with_name("device-plugin.json"))
    async with door("dra", offers=[NEW, FREE]) as dra, door("device-plugin", holds=held):
        await eventually(lambda: FREE.key not in dra.withheld.value)
        assert NEW.key in dra.withheld.value


async def test_a_pod_that_kubelet_does_not_list_is_looked_for_in_the_api_server(door, short_tmp):
    live = None
    async with device_manager(short_tmp / "kubelet") as kubelet:
        kubelet.record("starting", OLD.resource, OLD.id, uid="uid")
        kubelet.end_pod("starting")
        async with door("device-plugin", offers=[OLD], holds=[OLD]):
            pass
        async with door("dra", offers=[NEW], live_pods=lambda: live) as dra:
            for answer in (None, {"uid"}):
                live = answer
                with pytest.raises(DoorClosedError):
                    await dra.check([NEW.key])
            live = set()
            await eventually(lambda: not dra.withheld.value)
