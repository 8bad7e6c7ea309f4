"""The live inventory and catalog: one fault stays small, also across a restart."""

import asyncio
import subprocess
import sys
import threading
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

import pytest

from bayplan.common.aio.latest import Latest
from bayplan.common.errors import ConfigError
from bayplan.common.kube.resources import NODES
from bayplan.common.settings import NodeServiceSettings
from bayplan.hardware.catalog import catalog, follower, live
from bayplan.hardware.catalog.attention import catalog_attention
from bayplan.hardware.device import Device
from bayplan.hardware.inventory import Inventory, Resource
from bayplan.hardware.inventory.cordons import PREFIX, Cordon
from bayplan.hardware.inventory.live import InForce, live_inventory
from testkit.devices import inventory_text
from testkit.waiting import eventually, stays_async

STICKS = "name: a.io/stick, paths: /dev/ttyUSB*"


class Service:
    def __init__(self, folder, sysroot):
        self.settings = NodeServiceSettings(
            config=folder / "i.yaml", state_dir=folder / "state", sysroot=sysroot.root
        )

    def edit(self, *resources, more=""):
        self.settings.config.write_text(inventory_text(*resources) + more)

    @asynccontextmanager
    async def running(self, client=None, *, name="device-plugin"):
        async with (
            live_inventory(name, self.settings, client) as inventory,
            catalog(inventory, "device-plugin", self.settings, client) as self.catalog,
        ):
            yield

    def faults(self, name):
        entry = self.catalog.value.entries.get(name)
        return {device.id: device.fault for device in (entry and entry.devices) or ()}

    def attention(self):
        return [(each.kind, each.message) for each in catalog_attention(self.catalog.value)]


@pytest.fixture
def service(tmp_path, sysroot):
    sysroot.touch("/dev/ttyUSB0", "/dev/ttyUSB1")
    return Service(tmp_path, sysroot)


@pytest.mark.parametrize("mistake", ["typo", "no file"])
async def test_the_last_good_inventory_outlasts_a_restart(service, mistake):
    service.edit("name: a.io/old, count: 1")
    async with service.running():
        service.edit(STICKS)
        await eventually(lambda: service.faults("a.io/stick"))
    service.edit(f"{STICKS}, replica: 2")
    if mistake == "no file":
        service.settings.config.unlink()
    for _ in range(2):
        async with service.running():
            await eventually(lambda: service.faults("a.io/stick") == {"ttyUSB0": "", "ttyUSB1": ""})
            assert [kind for kind, _ in service.attention()] == ["inventory-refused"]
    async with service.running():
        service.edit("name: a.io/new, count: 1")
        await eventually(lambda: service.faults("a.io/new"))
        assert service.attention() == []


@pytest.mark.parametrize("lack", ["another service's", "another file's", "damaged"])
async def test_a_bad_file_stops_the_start_without_a_good_copy_of_its_own(service, lack):
    service.edit(STICKS)
    async with service.running(name="orm" if lack == "another service's" else "device-plugin"):
        pass
    if lack == "another file's":
        service.settings = replace(service.settings, config=service.settings.state_dir / "other")
    if lack == "damaged":
        (service.settings.state_dir / "device-plugin-inventory.json").write_text("{")
    service.edit(f"{STICKS}, replica: 2")
    with pytest.raises(ConfigError, match="did you mean 'replicas'"):
        async with service.running():
            pass


async def test_the_state_of_the_hardware_never_stops_a_start(service, sysroot):
    sysroot.touch(*(f"/dev/many{n}" for n in range(3)), "/dev/a", "/dev/b", "/dev/c")
    service.edit(
        STICKS,
        "name: a.io/same, paths: /dev/ttyUSB1",
        "name: a.io/long, paths: /dev/many*, replicas: 100000",
        *(f"name: a.io/{name}, paths: /dev/{name}, replicas: 100000" for name in "abc"),
    )
    async with service.running():
        entries = (await service.catalog.until(lambda c: c.entries["a.io/c"].error)).entries
    assert service.faults("a.io/stick") == {"ttyUSB0": "", "ttyUSB1": ""}
    [same] = entries["a.io/same"].devices
    assert ("both claim /dev/ttyUSB1" in same.fault, same.lost) == (True, False)
    assert list(service.catalog.value.unmatched) == ["a.io/long", "a.io/c"]
    kinds = ["device-unhealthy", "service-degraded", "service-degraded"]
    assert [kind for kind, _ in service.attention()] == kinds


async def test_a_device_that_both_doors_match_is_offered_by_the_earlier_resource(service, sysroot):
    probed = service.settings.state_dir / "probed"
    by_dra = (
        f"name: a.io/zigbee, paths: /dev/zigbee, expose: dra, probe: {{command: [touch, {probed}]}}"
    )
    service.edit(by_dra, STICKS)
    both_healthy = {"ttyUSB0": "", "ttyUSB1": ""}
    async with service.running():
        await eventually(lambda: service.faults("a.io/stick") == both_healthy)
        sysroot.link("/dev/zigbee", "ttyUSB1")
        await eventually(lambda: "a.io/zigbee" in service.faults("a.io/stick")["ttyUSB1"])
        assert list(service.catalog.value.entries) == ["a.io/stick"]
        assert [kind for kind, _ in service.attention()] == ["device-unhealthy"]
        service.edit(STICKS, by_dra)
        await eventually(lambda: service.faults("a.io/stick") == both_healthy)
    assert not probed.exists()


async def test_a_plug_does_not_make_a_count_again(service, sysroot):
    service.edit("name: a.io/seats, count: 3", STICKS)
    async with service.running():
        await eventually(lambda: service.faults("a.io/seats"))
        seats = service.catalog.value.entries["a.io/seats"].devices
        for number in (2, 3):
            sysroot.touch(f"/dev/ttyUSB{number}")
            await eventually(lambda n=number: f"ttyUSB{n}" in service.faults("a.io/stick"))
        assert service.catalog.value.entries["a.io/seats"].devices is seats


async def test_a_probe_that_hangs_holds_up_only_its_own_device(service, sysroot):
    probe = "probe: {command: [sh, -c, 'test {id} != ttyUSB0 || sleep 1000'], timeout: 1000s}"
    stuck = "probe: {command: [sleep, 1000], timeout: 1000s}"
    service.edit(f"{STICKS}, {probe}", f"name: a.io/stuck, count: 1, {stuck}, expect: 1")
    async with service.running():
        wanted = {"ttyUSB0": follower.NOT_PROBED, "ttyUSB1": ""}
        await eventually(lambda: service.faults("a.io/stick") == wanted)
        sysroot.touch("/dev/ttyUSB2")
        await eventually(lambda: service.faults("a.io/stick") == wanted | {"ttyUSB2": ""})
        assert service.catalog.value.entries["a.io/stuck"].devices is None
        assert service.attention() == []


async def test_an_edit_keeps_a_devices_health_until_its_probe_answers(service, monkeypatch):
    monkeypatch.setattr(follower, "FIRST_PROBE_SECONDS", 0.01)
    service.edit(f"{STICKS}, probe: {{command: [test, '{{id}}', =, ttyUSB1]}}")
    wanted = {"ttyUSB0": "the probe exited with status 1", "ttyUSB1": ""}
    async with service.running():
        await eventually(lambda: service.faults("a.io/stick") == wanted)
        service.edit(f"{STICKS}, replicas: 2, probe: {{command: [sleep, 1000], timeout: 1000s}}")
        await service.catalog.until(lambda c: c.entries["a.io/stick"].resource.replicas == 2)
        await stays_async(lambda: service.faults("a.io/stick") == wanted, during=0.3)


async def test_a_source_that_hangs_keeps_one_thread_through_edits(sysroot, monkeypatch):
    monkeypatch.setattr(follower, "SCAN_SECONDS", 0.05)
    monkeypatch.setattr(live, "START_SECONDS", 0.05)
    released, scans = threading.Event(), []

    @dataclass(frozen=True)
    class Hanging:
        def scan(self, host):
            scans.append(threading.current_thread())
            released.wait()
            return [Device(id="a")]

    def with_replicas(replicas):
        return InForce(Inventory((Resource(name="a.io/b", replicas=replicas, source=Hanging()),)))

    def entry():
        return current.value.entries["a.io/b"]

    inventory, settings = Latest(with_replicas(1)), NodeServiceSettings(sysroot=sysroot.root)
    async with catalog(inventory, "device-plugin", settings, None) as current:
        for replicas in range(2, 12):
            inventory.set(with_replicas(replicas))
            await eventually(lambda n=replicas: entry().resource.replicas == n)
        assert "has taken 0.05 s" in entry().error
        await stays_async(lambda: [thread.daemon for thread in scans] == [True], during=0.3)
        released.set()
        await eventually(lambda: entry().devices and not entry().error)


AS_PID_1 = """
import asyncio, pathlib
from bayplan.hardware.catalog.probes import Prober
from bayplan.hardware.device import Device
from bayplan.hardware.inventory.resource import Probe

async def main():
    faults = []
    slow = Prober(Probe(command=("sh", "-c", "sleep 1000 & sleep 1000; :"), timeout=0.2))
    await slow.run([Device(id=str(n)) for n in range(16)], lambda *_: None)
    failing = Prober(Probe(command=("sh", "-c", "exit 3"), timeout=60))
    while len(list(pathlib.Path("/proc").glob("[0-9]*"))) > 1 or not faults:
        await failing.run([Device(id="a")], lambda _, fault: faults.append(fault))
    print(*set(faults))

asyncio.run(asyncio.wait_for(main(), 20))
"""


def test_probes_leave_no_zombies_where_the_service_is_pid_1():
    alone = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if subprocess.run([*alone, "true"], capture_output=True).returncode:
        pytest.skip("a PID namespace cannot be made here")
    done = subprocess.run([*alone, sys.executable, "-c", AS_PID_1], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("the probe exited with status 3\n", "")


async def test_a_shortfall_needs_attention_and_says_why(service, sysroot):
    service.edit(f"{STICKS}, expect: 2, replicas: 5", "name: a.io/optional, paths: /dev/none")
    async with service.running():
        await eventually(lambda: service.faults("a.io/stick"))
        assert service.attention() == []
        sysroot.path("/dev/ttyUSB0").unlink()
        short = "a.io/stick: it has {} of the 2 healthy devices that are expected"
        await eventually(lambda: service.attention() == [("devices-missing", short.format(1))])
        sysroot.path("/dev/ttyUSB1").unlink()
        none = f"{short.format(0)}; nothing matches /dev/ttyUSB*"
        await eventually(lambda: service.attention() == [("devices-missing", none)])
        assert service.catalog.value.unmatched["a.io/optional"] == "nothing matches /dev/none"


async def test_unknown_locality_needs_attention_where_alignment_is_promised(service, sysroot):
    sysroot.touch(*(f"/sys/devices/system/node/node{n}/cpulist" for n in range(2)))
    sysroot.pci("0000:3b:00.0")
    service.edit("name: a.io/nic, pci: {vendor: 8086}")
    async with service.running():
        await eventually(lambda: service.faults("a.io/nic"))
        assert service.attention() == []
        service.edit("name: a.io/nic, pci: {vendor: 8086}", more="placement: {mode: claims}")
        await eventually(lambda: [kind for kind, _ in service.attention()] == ["locality-unknown"])


async def test_a_cordon_outlasts_a_replug_and_a_restart_with_no_api_server(service, sysroot, kube):
    name, cordon = "cordons-in-the-catalog", Cordon("a.io/stick", "ttyUSB1", "it drops bytes")
    service.settings = replace(service.settings, node_name=name)
    service.edit(STICKS, "name: a.io/other-door, count: 1, expose: dra")
    others = Cordon("a.io/other-door", "NIC-0").annotation | {f"{PREFIX}junk": "{"}
    await kube.create(NODES, {"metadata": {"name": name, "annotations": others}})

    def cordons():
        return service.catalog.value.entries["a.io/stick"].cordons

    said = "ttyUSB1 of a.io/stick is cordoned: it drops bytes"
    async with service.running(kube):
        await kube.patch(NODES, name, {"metadata": {"annotations": cordon.annotation}})
        await eventually(lambda: service.attention() == [("device-cordoned", said)])
        sysroot.path("/dev/ttyUSB1").unlink()
        await eventually(lambda: service.attention()[0][1].endswith("no such device now)"))
        sysroot.touch("/dev/ttyUSB1")
        await eventually(lambda: service.faults("a.io/stick") == {"ttyUSB0": "", "ttyUSB1": ""})
        assert cordons() == {"ttyUSB1": "it drops bytes"}
        await eventually(
            lambda: "drops" in (service.settings.state_dir / "cordons.json").read_text()
        )

    class Silent:
        async def list_all(self, *_, **__):
            await asyncio.Event().wait()

    async with service.running(Silent()):
        assert cordons() == {"ttyUSB1": "it drops bytes"}
    async with service.running(kube):
        removed = dict.fromkeys(cordon.annotation)
        await kube.patch(NODES, name, {"metadata": {"annotations": removed}})
        await eventually(lambda: not cordons())
    await kube.delete(NODES, name)
