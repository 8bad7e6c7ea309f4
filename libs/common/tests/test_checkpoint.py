import asyncio
import shutil
from contextlib import suppress
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayplan.common.checkpoint import Checkpoint, DamagedCheckpointError, NewerCheckpointError
from bayplan.common.files import file_lock
from testkit.processes import short_folder

SAMPLE = Path(__file__).parent / "stored/checkpoint-envelope.json"


class Holding(msgspec.Struct):
    pod: str
    cpus: list[int]


def checkpoint(folder, **options):
    return Checkpoint(folder / "state.json", Holding, **{"kind": "holding", **options})


def test_a_missing_file_is_not_damage(tmp_path):
    assert checkpoint(tmp_path).load() is None


def test_the_released_envelope_opens_and_is_still_what_is_written(tmp_path):
    shutil.copy(SAMPLE, tmp_path / "state.json")
    assert checkpoint(tmp_path).load() == Holding("a", [1, 2])
    checkpoint(tmp_path).save(Holding("a", [1, 2]))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [SAMPLE.read_bytes()]


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[:-9],
        lambda content: b"",
        lambda content: content.replace(b"[1,2]", b"[1,3]"),
        lambda content: content.replace(b"holding", b"another"),
        lambda content: b'{"x":' + b"[" * 100_000,
    ],
)
def test_a_damaged_file_is_set_aside_whole(tmp_path, damage):
    damaged = damage(SAMPLE.read_bytes())
    (tmp_path / "state.json").write_bytes(damaged)
    with pytest.raises(DamagedCheckpointError, match="kept as"):
        checkpoint(tmp_path).load()
    assert [path.read_bytes() for path in tmp_path.glob("*.damaged-*")] == [damaged]
    assert checkpoint(tmp_path).load() is None


def test_a_file_that_is_replaced_while_it_is_read_is_not_damage(tmp_path, monkeypatch):
    older, newer = Holding("a", list(range(100))), Holding("a", [])
    checkpoint(tmp_path).save(older)
    really_open = Path.open

    def open_and_be_overtaken(path, mode):
        file = really_open(path, mode)
        checkpoint(tmp_path).save(newer)
        return file

    with monkeypatch.context() as patched:
        patched.setattr(Path, "open", open_and_be_overtaken)
        assert checkpoint(tmp_path).load() == older
    assert checkpoint(tmp_path).load() == newer


def test_a_newer_format_is_refused_untouched(tmp_path):
    checkpoint(tmp_path, version=2).save(Holding("a", []))
    before = (tmp_path / "state.json").read_bytes()
    with pytest.raises(NewerCheckpointError, match="format 2"):
        checkpoint(tmp_path).load()
    assert (tmp_path / "state.json").read_bytes() == before


def test_migrations_run_in_order(tmp_path):
    Checkpoint(tmp_path / "state.json", dict, kind="holding").save({"name": "a"})
    migrations = {1: lambda old: {"pod": old["name"]}, 2: lambda old: old | {"cpus": [7]}}
    assert checkpoint(tmp_path, version=3, migrations=migrations).load() == Holding("a", [7])


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.integers(0, 100), st.integers(0, 3), st.binary(max_size=3))
def test_no_edit_gives_another_value_or_an_unnamed_error(at, dropped, added):
    content = SAMPLE.read_bytes()
    with short_folder() as folder, suppress(DamagedCheckpointError, NewerCheckpointError):
        (folder / "state.json").write_bytes(content[:at] + added + content[at + dropped :])
        assert checkpoint(folder).load() == Holding("a", [1, 2])


async def test_a_file_lock_admits_one_task_at_a_time(tmp_path):
    order = []

    async def hold(name):
        async with file_lock(tmp_path / "lock"):
            order.append(name)
            await asyncio.to_thread(order.append, name)

    await asyncio.gather(*map(hold, "abc"))
    assert order[::2] == order[1::2]
    assert sorted(order[::2]) == ["a", "b", "c"]
