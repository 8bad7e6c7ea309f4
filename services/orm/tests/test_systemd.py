"""Pinning under systemd, crun and nsdelegate, at the wire. `make test-hardware` has real ones."""

import asyncio
import errno
import os
from contextlib import asynccontextmanager, closing

import pytest
from jeepney import Parser, new_method_return
from prometheus_client import REGISTRY

from bayplan.orm.enforce.cleanup import clean_up
from testkit.orm_node import EVERY
from testkit.waiting import eventually


class Units:
    """systemd's folder of transient units."""

    def __init__(self, node):
        self.folder = node.settings().transient_units
        self.folder.mkdir(parents=True)

    def file(self, path):
        return self.folder / path.rpartition("/")[2]

    def load(self, *paths):
        for path in paths:
            self.file(path).touch()

    def drop_ins(self, path):
        files = sorted(self.folder.glob(f"{self.file(path).name}.d/*"))
        return [line for file in files for line in file.read_text().splitlines()]


@pytest.fixture
async def two_pods(lone_node):
    units = Units(lone_node)
    await lone_node.start()
    shared, pinned = (await lone_node.run(None))["main"], (await lone_node.run(2))["main"]
    units.load(shared.path, pinned.path, os.path.dirname(pinned.path))
    await lone_node.manager.update_allocated_resources()
    assert pinned.cpus == {1, 2}
    return units, shared, pinned


async def test_systemd_is_left_what_a_reload_must_write(lone_node, two_pods):
    units, shared, pinned = two_pods
    assert units.drop_ins(shared.path) == ["[Scope]", "AllowedCPUs=", "AllowedCPUs=0,3-7"]
    assert units.drop_ins(pinned.path) == [
        *("[Scope]", "CPUQuota=", "AllowedCPUs=", "AllowedCPUs=1-2"),
        *("AllowedMemoryNodes=", "AllowedMemoryNodes=0"),
    ]
    assert units.drop_ins(os.path.dirname(pinned.path)) == ["[Slice]", "CPUQuota="]

    await lone_node.stop()
    units.file(shared.path).unlink()
    await lone_node.start()
    assert not list(units.folder.glob(f"{units.file(shared.path).name}*"))


async def test_after_an_uninstall_a_reload_pins_nothing(lone_node, two_pods):
    units, shared, pinned = two_pods
    await lone_node.stop()
    await clean_up(lone_node.settings())
    everything = [
        "AllowedCPUs=",
        "AllowedCPUs=0-7",
        "AllowedMemoryNodes=",
        "AllowedMemoryNodes=0-1",
    ]
    assert units.drop_ins(shared.path) == ["[Scope]", *everything]
    assert units.drop_ins(pinned.path) == ["[Scope]", "CPUQuota=200%", "[Scope]", *everything]


async def test_a_reload_that_brings_old_values_is_mended_without_a_poll(lone_node):
    def drift():
        return REGISTRY.get_sample_value("bayplan_orm_cgroup_drift_total")

    lone_node.cgroups.make("kubepods.slice")
    weight = lone_node.cgroups.folder("cpu", "kubepods.slice") / "cpu.weight"
    weight.write_text("100")
    await lone_node.start()
    shared = (await lone_node.run(None))["main"]
    await lone_node.run(2)
    await lone_node.manager.update_allocated_resources()
    before = drift()
    lone_node.cgroups.set(shared.path, "cpus", "0-7")
    weight.write_text("100")
    await eventually(lambda: shared.cpus == EVERY - {1, 2} and drift() == before + 1)


async def test_under_crun_the_quota_below_the_scope_is_lifted(lone_node):
    await lone_node.start()
    inner = f"{(await lone_node.run(2))['main'].path}/container"
    lone_node.cgroups.make(inner, quota=200_000)
    await lone_node.manager.update_allocated_resources()
    assert (lone_node.cgroups.folder("cpu", inner) / "cpu.max").read_text().startswith("max ")


async def test_the_orms_own_pod_is_confined_where_its_container_cannot_be(lone_node, monkeypatch):
    await lone_node.start()
    own, write = (await lone_node.run(None))["main"], os.write

    def with_nsdelegate(descriptor, data):
        if f"{own.path}/" in os.readlink(f"/proc/self/fd/{descriptor}"):
            write(descriptor, b"0-7\n")  # The kernel's file would not have been truncated.
            raise PermissionError(errno.EPERM, os.strerror(errno.EPERM))
        return write(descriptor, data)

    monkeypatch.setattr(os, "write", with_nsdelegate)
    await lone_node.run(2)
    await lone_node.manager.update_allocated_resources()
    assert (lone_node.cgroups.folder("cpuset", own.path) / "cpuset.cpus").read_text() == "0-7\n"
    assert own.cpus == EVERY - {1, 2}
    assert "cannot be changed" not in str(await lone_node.report())
    await lone_node.stop()
    await clean_up(lone_node.settings())


@asynccontextmanager
async def systemds_socket(path):
    """Gives each slice's CPUs. Like some releases, it answers a first call only once more comes."""
    allowed = {}

    async def answer(reader, writer):
        with closing(writer):
            await reader.readline()
            writer.write(b"OK 0123456789abcdef0123456789abcdef\r\n")
            await reader.readline()
            parser, calls = Parser(), []
            while len(calls) < 2:
                calls += parser.feed(await reader.read(4096))
            unit, until_reboot, [(name, (_, mask))] = calls[0].body
            assert (until_reboot, name) == (True, "AllowedCPUs")
            allowed[unit] = {cpu for cpu in EVERY if int.from_bytes(mask, "little") >> cpu & 1}
            writer.write(new_method_return(calls[0]).serialise(serial=1))

    path.parent.mkdir(parents=True)
    async with await asyncio.start_unix_server(answer, path):
        yield allowed


async def test_systemd_is_told_which_cpus_a_qos_class_may_use(lone_node):
    best_effort = "kubepods-besteffort.slice"
    async with systemds_socket(lone_node.settings().systemd_socket) as allowed:
        await lone_node.start()
        await lone_node.run(None)
        pinned = await lone_node.run(2)
        await eventually(lambda: allowed.get(best_effort) == EVERY - pinned["main"].cpus)
        await lone_node.stop()
        await clean_up(lone_node.settings())
        assert allowed[best_effort] == set()
