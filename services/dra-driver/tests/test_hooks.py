import asyncio
import shutil

import pytest

from bayplan.dra_driver.offer import device_name
from bayplan.hardware.device import Device
from bayplan.hardware.inventory import Inventory, load_inventory
from bayplan.hardware.inventory.resource import Resource
from testkit.dra import BOARD, Board, BoardParameters, opaque, serial
from testkit.waiting import eventually


@pytest.fixture
def board():
    return Board()


def with_serial_ports(rig, board):
    return board.inventory(*load_inventory(rig.config).resources)


async def test_the_claims_parameters_beat_the_classs(rig, board):
    of_class = opaque({"image": "class", "clock": 5}, source="FromClass")
    cases = [
        ([], BoardParameters()),
        ([of_class], BoardParameters("class", 5)),
        ([opaque({"image": "claim"}), of_class], BoardParameters("claim")),
        ([opaque({"image": "a"}), opaque({"image": "b", "kind": "X"})], BoardParameters("b")),
        ([opaque({"image": "parent"}, requests=["r0"])], BoardParameters("parent")),
        ([opaque({"image": "sub"}, requests=["r0/best"])], BoardParameters("sub")),
        ([opaque({"anything": 1}, driver="other.example.com")], BoardParameters()),
    ]
    async with rig.driver(inventory=with_serial_ports(rig, board)) as driver:
        for config, expected in cases:
            best = {"device": BOARD, "request": "r0/best"}
            claim = await rig.claim(best, serial(0), config=config)
            assert rig.container(await driver.prepare(claim))[0]["IMAGE"] == expected.image
            await driver.unprepare(claim)
            assert board.calls[-2:] == [("prepare", expected), ("unprepare",)]


async def test_bad_parameters_are_refused_before_any_hook(rig, board):
    cases = [
        ([opaque({"imgae": "x"})], "claim's parameters for example.com/board are not valid"),
        ([opaque({"imgae": "x"})], "unknown key 'imgae'; the keys are image, clock"),
        ([opaque({"clock": "fast"})], "Expected `int`, got `str` - at `$.clock`"),
        ([opaque({"clock": []}, source="FromClass"), opaque({"clock": 1})], "the class's param"),
    ]
    async with rig.driver(inventory=board.inventory()) as driver:
        for config, error in cases:
            assert error in await driver.refusal(await rig.claim(BOARD, config=config))
    assert not board.calls


@pytest.mark.parametrize(
    ("fault", "error"), [("failing", "does not answer"), ("hanging", "took more than 0.2 s")]
)
async def test_a_failed_set_up_is_undone(rig, board, fault, error):
    getattr(board, fault).add("prepare")
    async with rig.driver(inventory=board.inventory(), hook_timeout=0.2) as driver:
        claim = await rig.claim(BOARD)
        assert error in await driver.refusal(claim)
        assert board.calls[-1] == ("unprepare",)
        assert not rig.spec_path(claim).exists()
        getattr(board, fault).clear()
        await driver.prepare(await rig.claim(BOARD))


async def test_a_failed_repeat_leaves_a_running_pod_its_device(rig, board):
    async with rig.driver(inventory=board.inventory()) as driver:
        reply = await driver.prepare(claim := await rig.claim(BOARD))
        board.failing.add("prepare")
        await driver.refusal(claim)
        assert ("unprepare",) not in board.calls
        assert rig.container(reply)[0]["IMAGE"] == "default"


async def test_a_slow_hook_delays_no_other_device(rig, board):
    board.hanging.add("prepare")
    async with rig.driver(inventory=with_serial_ports(rig, board)) as driver:
        slow = asyncio.create_task(driver.prepare(await rig.claim(BOARD)))
        await eventually(lambda: board.calls)
        await driver.prepare(await rig.claim(serial(0)))
        assert not slow.done()
        board.hanging.clear()
        await slow


async def test_a_failed_clean_up_withholds_the_device_until_it_succeeds(rig, board):
    first, second = await rig.claim(BOARD, serial(0)), await rig.claim(BOARD)
    inventory = with_serial_ports(rig, board)
    async with rig.driver(inventory=inventory) as driver:
        await driver.prepare(first)
        board.failing.add("unprepare")
        await driver.unprepare(first)
        await rig.until_published(serial(0), serial(1))
        await driver.prepare(await rig.claim(serial(0)))
        await eventually(lambda: rig.events("CleanupFailed"))

    async with rig.driver(inventory=inventory, reclaim_after=0.2) as driver:
        assert "the board does not answer" in await driver.refusal(second)
        assert "the board does not answer" in await driver.refusal(first)
        board.failing.clear()
        await rig.until_published(BOARD, serial(0), serial(1))
        await driver.prepare(second)


async def test_a_clean_up_that_hangs_delays_no_other_devices_retry(rig, board):
    other, name = Board(), device_name("example.com/other", "0")
    inventory = board.inventory(Resource(name="example.com/other", expose="dra", source=other))
    async with rig.driver(inventory=inventory, reclaim_after=0.2, hook_timeout=600) as driver:
        for each, device in ((board, BOARD), (other, name)):
            await driver.prepare(claim := await rig.claim(device))
            each.failing.add("unprepare")
            await driver.unprepare(claim)
        board.hanging.add("unprepare")
        board.calls.clear()
        await eventually(lambda: board.calls)
        other.failing.clear()
        await rig.until_published(name)
        board.hanging.clear()


@pytest.mark.parametrize("variable", [("A=B", "c"), ("", "c"), ("A", 1), ("A", "b\0"), ("\0", "")])
async def test_a_variable_that_no_container_can_have_is_refused_by_name(rig, board, variable):
    async def prepare(device, parameters):
        return dict([("FINE", "yes"), variable])

    board.prepare = prepare
    async with rig.driver(inventory=board.inventory()) as driver:
        assert f"the variable {variable[0]!r}" in await driver.refusal(await rig.claim(BOARD))


async def test_a_shared_device_is_set_up_alike_and_cleaned_by_its_last_holder(rig, board):
    async with rig.driver(inventory=board.inventory(replicas=3)) as driver:
        first, second = await rig.claim(BOARD), await rig.claim(f"{BOARD}-r1")
        watcher = await rig.claim(BOARD, admin=True)
        for claim in (first, second, watcher):
            await driver.prepare(claim)
        other = await rig.claim(f"{BOARD}-r2", config=[opaque({"image": "other"})])
        assert "other parameters" in await driver.refusal(other)

        await driver.unprepare(first)
        assert [call[0] for call in board.calls] == ["prepare", "prepare"]
        await driver.unprepare(second)
        await driver.unprepare(watcher)
        assert [call[0] for call in board.calls] == ["prepare", "prepare", "unprepare"]


async def test_a_lost_record_and_spec_come_back_with_the_hooks_variables(rig, board):
    pod = await rig.pod("user", ["c"], started=True)
    claim = await rig.claim(BOARD, name="c", pods=[pod], config=[opaque({"image": "mine"})])
    async with rig.driver(inventory=board.inventory()) as driver:
        reply = await driver.prepare(claim)
    for folder in (rig.records, rig.cdi):
        shutil.rmtree(folder)
    async with rig.driver(inventory=board.inventory()):
        await eventually(lambda: rig.container(reply)[0]["IMAGE"] == "mine")
    assert ("unprepare",) not in board.calls


@pytest.mark.parametrize("door", ["dra", "device-plugin"])
async def test_a_device_that_moved_while_the_driver_was_down_is_cleaned_up(rig, board, door):
    board.scan = lambda host: [Device(id="0", hardware=frozenset(["pci:0000:3b:00.0"]))]
    async with rig.driver(inventory=board.inventory()) as driver:
        await driver.prepare(claim := await rig.claim(BOARD))
    moved = Inventory((Resource(name="example.com/fpga", expose=door, source=board),))
    async with rig.driver(inventory=moved) as driver:
        await driver.unprepare(claim)
    assert board.calls[-1] == ("unprepare",)
    assert not list(rig.records.glob("*.json"))
