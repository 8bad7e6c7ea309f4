"""What the service leaves for others to read, and what it reads of the ORM."""

import asyncio
import threading
import tracemalloc
from collections import Counter

import pytest

from bayplan.api.report.v1.placements_pb2 import PlacementsReport
from bayplan.common.reports.reader import read_report
from bayplan.common.reports.writer import reporting
from bayplan.device_plugin import Device, DeviceList
from bayplan.device_plugin.holders import Holders
from bayplan.device_plugin.host_files import HostFiles
from bayplan.hardware import device_info
from bayplan.node.holdings.counting import units
from bayplan.node.holdings.from_reports import node_holdings
from bayplan.wire import podresources_v1_pb2 as v1
from testkit.waiting import eventually

VF = "example.com/vf"
VFS = f"name: {VF}, pci: {{vendor: 8086}}"
GENERIC_COUNT = "{name: slot, groups: [{count: 2500, paths: {path: /dev/fuse}}]}"


def add_vfs(machine, *numa_nodes):
    addresses = [f"0000:3b:10.{number}" for number in range(len(numa_nodes))]
    for number, (address, numa) in enumerate(zip(addresses, numa_nodes, strict=True)):
        machine.pci(address, driver="vfio-pci", group=number, numa=numa)
        machine.touch(f"/dev/vfio/{number}", "/dev/vfio/vfio")
    return addresses


def infos(machine):
    return {path.name for path in machine.path(device_info.FOLDER).glob("*.json")}


def test_a_list_of_replicas_costs_little_more_than_its_bytes():
    tracemalloc.start()
    try:
        devices = DeviceList.of([Device(id="fuse")], replicas=50_000)
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < 1.2 * len(devices.serialised)
    assert len(devices.devices) == 50_000
    assert devices.devices["fuse::49999"].id == "fuse"
    assert not any(id_ in devices.devices for id_ in ("fuse::50000", "fuse::0", "fuse::01", "x::1"))


async def test_a_long_report_follows_devices_and_holders_and_still_adds_up(kubelet, service):
    name = "example.com/slot"
    service.edit(f"name: {name}, count: 2, replicas: 5000", "name: a.io/b, paths: /dev/none")

    async def view():
        found = await read_report(service.folder / "run", "device-plugin")
        assert found.report
        return any(each.id == "NIC-1::77" for each in found.report.devices.devices) and found

    async with service.running():
        await kubelet.admit("p", name, "NIC-1::77")
        ids = [device.ID for device in kubelet.current(name).lists[-1]]
        found = await eventually(view)
        listed = await kubelet.List(None, None)
    assert len(ids) == 10_000
    report = found.report.devices
    assert [(d.id, d.physical_id, d.unlisted_ids) for d in report.devices] == [
        ("NIC-1::77", "NIC-1", 0),
        ("NIC-0::4999", "NIC-0", 4999),
        ("NIC-1::4999", "NIC-1", 4998),
    ]
    assert "nothing matches /dev/none" in report.unmatched["a.io/b"]
    totals = v1.AllocatableResourcesResponse(devices=[{"resource_name": name, "device_ids": ids}])
    merged, sums = node_holdings({"device-plugin": found}, (), listed, totals), Counter()
    for unit in units(merged):
        sums[unit.free] += unit.count
    assert (len(merged.devices), sums) == (3, {True: 9999, False: 1})


@pytest.mark.parametrize("flag", [None, GENERIC_COUNT], ids=["ours", "generic"])
async def test_a_large_count_is_one_entry_of_the_report(kubelet, machine, service, flag):
    machine.touch("/dev/fuse")
    service.edit(*[] if flag else ["name: squat.ai/slot, count: 2500"])
    async with service.running(*[f"--device={flag}"] if flag else []):
        assert len((await kubelet.plugin("squat.ai/slot")).health) == 2500
        view = await read_report(service.folder / "run", "device-plugin")
    assert [each.unlisted_ids for each in view.report.devices.devices] == [2499]


async def test_multus_gets_the_file_of_a_replica_when_it_is_handed_out(kubelet, machine, service):
    [address] = add_vfs(machine, 0)
    wanted = {f"example.com-vf-{id_}-device.json" for id_ in (address, f"{address}::7")}
    service.edit(f"{VFS}, replicas: 100")
    async with service.running():
        await kubelet.admit("p", VF, f"{address}::7")
        assert infos(machine) == wanted
    for name in wanted:  # As a reboot does, after which kubelet does not call Allocate.
        machine.path(f"{device_info.FOLDER}/{name}").unlink()
    async with service.running():
        assert infos(machine) == wanted


async def test_a_step_that_began_before_allocate_leaves_the_replicas_file(
    kubelet, machine, service, monkeypatch
):
    [address] = add_vfs(machine, 0)
    service.edit(f"{VFS}, replicas: 100")
    writing, allocated = threading.Event(), threading.Event()
    write, note = HostFiles.write, Holders.allocated

    def write_after_allocate(*arguments):
        writing.set()
        assert allocated.wait(20)
        return write(*arguments)

    def note_and_tell(*arguments):
        note(*arguments)
        asyncio.get_running_loop().call_soon(allocated.set)

    async with service.running():
        plugin = await kubelet.plugin(VF)
        monkeypatch.setattr(HostFiles, "write", write_after_allocate)
        monkeypatch.setattr(Holders, "allocated", note_and_tell)
        service.edit(f"{VFS}, replicas: 101")
        await eventually(writing.is_set)
        await plugin.allocate(f"{address}::7")
        await kubelet.until(lambda: len(plugin.health) == 101)
        assert f"example.com-vf-{address}::7-device.json" in infos(machine)


async def test_only_its_own_files_are_removed_when_devices_go_and_by_cleanup(
    kubelet, machine, service
):
    first, second = add_vfs(machine, 0, 0)
    theirs = f"example.com-vf-other-{first}-device.json"
    machine.write(f"{device_info.FOLDER}/{theirs}")
    machine.write("/var/run/cdi/vendor.json")
    service.edit(VFS)
    async with service.running("--cdi"):
        assert len(infos(machine)) == 3
    machine.path(f"/sys/bus/pci/devices/{second}").unlink()
    async with service.running("--cdi"):
        assert infos(machine) == {theirs, f"example.com-vf-{first}-device.json"}
    service.edit(VFS.replace(VF, "example.com/renamed"))
    async with service.running("--cdi"):
        assert infos(machine) == {theirs, f"example.com-renamed-{first}-device.json"}
    with pytest.raises(SystemExit, match="0"):
        async with service.running("--cleanup"):
            pass
    left = [p.name for f in (device_info.FOLDER, "/var/run/cdi") for p in machine.path(f).iterdir()]
    assert left == [theirs, "vendor.json"]


async def test_the_preference_follows_free_cpus_and_spreads_a_burst(kubelet, machine, service):
    free = add_vfs(machine, 0, 0, 0, 1, 1, 1, 1)
    numa = {address: int(number >= 3) for number, address in enumerate(free)}
    cpus = [{"id": cpu, "numa_node": cpu // 12} for cpu in range(24)]
    placements = PlacementsReport(mode="all", machine={"cpus": cpus}, allocatable_cpus=range(2, 24))
    service.edit(VFS)

    async def choice():
        [address] = await kubelet.current(VF).prefer(free)
        return address

    async def chooses(node):
        return numa[await choice()] == node

    async with service.running():
        await kubelet.plugin(VF)
        assert await chooses(0)  # With no ORM, the smaller group is used up first.
        async with reporting("orm", service.settings()) as orm:
            orm.publish(placements)
            await eventually(lambda: chooses(1))
            burst = []
            for number in range(4):
                free.remove(address := await choice())
                await kubelet.admit(f"p{number}", VF, address)
                burst.append(numa[address])
            assert burst == [1, 0, 1, 0]
            full = PlacementsReport()
            full.CopyFrom(placements)
            full.pods.add(containers=[{"cpus": range(12, 24)}])
            orm.publish(full)
            await eventually(lambda: chooses(0))
