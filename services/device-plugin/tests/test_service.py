"""The service over real sockets and files, with kubelet faked at the wire."""

import asyncio
import json
import shutil
from collections import Counter

import grpc
import pytest
from prometheus_client import REGISTRY
from structlog.testing import capture_logs

from bayplan.api.report.v1.report_pb2 import GetReportRequest
from bayplan.api.report.v1.report_pb2_grpc import ReportServiceStub
from bayplan.common.errors import ConfigError
from bayplan.common.reports.view import report_socket
from bayplan.common.rpc.channel import unix_channel
from bayplan.hardware.sources.count import Count
from bayplan.node.ledger.ledger import DeviceKey, Use, door_ledger
from testkit.devices import inventory_text
from testkit.waiting import eventually, stays_async

SERIAL = "example.com/serial"
SERIALS = f"name: {SERIAL}, paths: [/dev/ttyUSB*]"
ZIGBEE = f"name: {SERIAL}, usb: {{vendor: 1a86, containerPath: /dev/zigbee}}"


async def whole_report(service):
    async with unix_channel(report_socket(service.folder / "run", "device-plugin")) as channel:
        stub = ReportServiceStub(channel)
        reply = await stub.GetReport(GetReportRequest(), wait_for_ready=True, timeout=20)
    return reply.report


async def report(service):
    return (await whole_report(service)).devices


async def attention_text(service):
    return " ".join(each.message for each in (await whole_report(service)).attention)


async def test_capacity_follows_hot_plug_and_edits(kubelet, machine, service):
    service.edit(SERIALS)
    async with service.running() as readiness:
        await kubelet.sees(SERIAL, {})
        await eventually(lambda: readiness.ready)
        machine.touch("/dev/ttyUSB0", "/dev/ttyUSB1")
        await kubelet.sees(SERIAL, {"ttyUSB0": True, "ttyUSB1": True})
        machine.path("/dev/ttyUSB0").unlink()
        service.edit(f"{SERIALS}, replicas: 2", "name: example.com/nic, count: 1")
        await kubelet.sees(SERIAL, {"ttyUSB1": True, "ttyUSB1::1": True})
        await kubelet.sees("example.com/nic", {"NIC-0": True})
        assert len(kubelet.connections[SERIAL]) == 1
        devices = (await report(service)).devices
        assert [d.physical_id for d in devices if d.resource == SERIAL] == ["ttyUSB1", "ttyUSB1"]


async def test_a_folder_may_appear_later(kubelet, machine, service):
    service.edit(f"name: {SERIAL}, paths: [/dev/serial/by-id/*]")
    async with service.running():
        for _ in range(2):
            await kubelet.sees(SERIAL, {})
            machine.link("/dev/serial/by-id/stick", "../../ttyUSB0")
            machine.touch("/dev/ttyUSB0")
            await kubelet.sees(SERIAL, {"serial/by-id/stick": True})
            shutil.rmtree(machine.path("/dev/serial"))


async def test_a_link_to_a_folder_may_appear_and_be_turned_elsewhere(kubelet, machine, service):
    machine.touch("/dev/a/0", "/dev/b/1")
    service.edit(f"name: {SERIAL}, paths: [/run/current/*]")
    async with service.running():
        await kubelet.sees(SERIAL, {})
        for folder, name in (("/dev/a", "0"), ("/dev/b", "1")):
            machine.link("/run/next", folder)
            machine.path("/run/next").replace(machine.path("/run/current"))
            await kubelet.sees(SERIAL, {f"/run/current/{name}": True})


async def test_a_removed_resource_ends_with_an_empty_list(kubelet, service):
    service.edit(f"name: {SERIAL}, count: 1")
    async with service.running():
        plugin = await kubelet.plugin(SERIAL)
        service.edit()
        await kubelet.until(lambda: not plugin.open)
        assert plugin.health == {}


async def test_a_bad_edit_keeps_the_last_good_inventory(kubelet, machine, service):
    machine.touch("/dev/ttyUSB0")
    service.edit(SERIALS)
    async with service.running():
        plugin = await kubelet.plugin(SERIAL)
        for edit, message in [
            ([f"{SERIALS}, replica: 2"], "did you mean 'replicas'"),
            ([SERIALS, "name: example.com/b, count: 9, replicas: 99999"], "lower replicas"),
        ]:
            service.edit(*edit)

            async def refused(message=message):
                return message in await attention_text(service)

            await eventually(refused)
            assert REGISTRY.get_sample_value("bayplan_inventory_valid") == 0
        assert (await plugin.allocate("ttyUSB0")).devices[0].host_path == "/dev/ttyUSB0"
        await stays_async(lambda: plugin.open and len(plugin.lists) == 1, during=0.3)
        service.config.write_text(inventory_text(f"{SERIALS}, replicas: 2"))
        await kubelet.sees(SERIAL, {"ttyUSB0": True, "ttyUSB0::1": True})
        assert REGISTRY.get_sample_value("bayplan_inventory_valid") == 1


async def test_a_bad_inventory_stops_the_start(kubelet, service):
    service.edit("name: serial, count: 1")
    with pytest.raises(ConfigError, match=r"inventory\.yaml:4: .* needs a domain"):
        async with service.running():
            pass


async def test_a_start_outlasts_a_typo_a_clash_a_hung_probe_and_a_name_that_is_not_text(
    kubelet, machine, service
):
    machine.touch("/dev/ttyUSB0", "/dev/ttyUSB\udcff", "/dev/ttyS0")
    others = "name: a.io/any, paths: /dev/tty*", "name: a.io/slow, count: 1"
    hung = "probe: {command: [sleep, 600], timeout: 10m}"
    service.edit(SERIALS, others[0], f"{others[1]}, {hung}")
    plugin = None
    for typo in (False, True):
        async with service.running():
            plugin = await kubelet.plugin(SERIAL, after=plugin)
            assert len(plugin.health) == 2
            assert (await plugin.allocate("ttyUSB0")).devices[0].host_path == "/dev/ttyUSB0"
            assert (await kubelet.plugin("a.io/any")).health["ttyS0"]
            assert not kubelet.current("a.io/any").health["ttyUSB0"]
            assert not kubelet.current("a.io/slow")
            assert ("did you mean 'replicas'" in await attention_text(service)) == typo
        service.edit(f"{SERIALS}, replica: 2")


async def test_a_config_maps_symlink_swap_is_an_edit(kubelet, service):
    volume = service.folder / "volume"

    def project(count):
        (volume / f"..{count}").mkdir(parents=True)
        (volume / f"..{count}/i.yaml").write_text(inventory_text(f"name: {SERIAL}, count: {count}"))
        (volume / "..data_tmp").symlink_to(f"..{count}")
        (volume / "..data_tmp").replace(volume / "..data")
        shutil.rmtree(volume / f"..{count - 1}", ignore_errors=True)

    project(1)
    (volume / "i.yaml").symlink_to("..data/i.yaml")
    async with service.running(f"--config={volume}/i.yaml"):
        for count in (1, 2, 3):
            await kubelet.sees(SERIAL, {f"NIC-{n}": True for n in range(count)})
            project(count + 1)


async def test_a_replugged_usb_device_keeps_its_id(kubelet, machine, service):
    machine.plug("1-2", 7, serial="A1", below=["ttyUSB0/tty/ttyUSB0"])
    service.edit(ZIGBEE)
    async with service.running():
        await kubelet.sees(SERIAL, {"1a86-7523-A1": True})
        machine.unplug("1-2", "/dev/bus/usb/001/007", "/dev/ttyUSB0")
        await kubelet.sees(SERIAL, {})
        machine.plug("1-4", 9, serial="A1", below=["ttyUSB1/tty/ttyUSB1"])
        await kubelet.sees(SERIAL, {"1a86-7523-A1": True})
        given = (await kubelet.current(SERIAL).allocate("1a86-7523-A1")).devices
        assert {node.container_path: node.host_path for node in given} == {
            "/dev/zigbee": "/dev/ttyUSB1",
            "/dev/bus/usb/001/009": "/dev/bus/usb/001/009",
        }


async def test_with_cdi_a_replug_changes_the_spec_and_not_its_name(kubelet, machine, service):
    def specs():
        return [json.loads(p.read_text()) for p in machine.path("/var/run/cdi").glob("*.json")]

    def host_path():
        return specs()[0]["devices"][0]["containerEdits"]["deviceNodes"][0]["hostPath"]

    machine.plug("1-2", 7, serial="A1", below=["ttyUSB0/tty/ttyUSB0"])
    service.edit(ZIGBEE)
    async with service.running("--cdi"):
        given = await kubelet.admit("hub", SERIAL, "1a86-7523-A1")
        [spec] = specs()
        assert not given.devices
        assert given.cdi_devices[0].name == f"{spec['kind']}={spec['devices'][0]['name']}"
        assert host_path() == "/dev/ttyUSB0"
        machine.unplug("1-2", "/dev/bus/usb/001/007", "/dev/ttyUSB0")
        await kubelet.sees(SERIAL, {"1a86-7523-A1": False})
        machine.plug("1-2", 9, serial="A1", below=["ttyUSB1/tty/ttyUSB1"])
        await kubelet.sees(SERIAL, {"1a86-7523-A1": True})
        assert host_path() == "/dev/ttyUSB1"
        assert specs()[0]["devices"][0]["name"] == spec["devices"][0]["name"]
        kubelet.end_pod("hub")
        service.edit()
        await eventually(lambda: not list(machine.path("/var/run/cdi").iterdir()))


async def test_an_allocated_device_that_goes_is_unhealthy_and_names_its_pod(
    kubelet, machine, service
):
    machine.touch("/dev/ttyUSB0", "/dev/ttyUSB1")
    service.edit(SERIALS)
    async with service.running():
        await kubelet.admit("printer", SERIAL, "ttyUSB0")
        with capture_logs() as logs:
            for name in ("ttyUSB0", "ttyUSB1"):
                machine.path(f"/dev/{name}").unlink()
            await kubelet.sees(SERIAL, {"ttyUSB0": False})
            await eventually(lambda: any(line.get("pod") == "default/printer" for line in logs))
    async with service.running():
        plugin = await kubelet.plugin(SERIAL, after=kubelet.connections[SERIAL][0])
        assert [(d.ID, d.health) for d in plugin.lists[0]] == [("ttyUSB0", "Unhealthy")]
        kubelet.end_pod("printer")
        await kubelet.sees(SERIAL, {})


async def test_a_probe_fails_and_passes_and_is_run_before_the_first_list(kubelet, machine, service):
    machine.touch("/dev/ttyUSB0", "/dev/ttyUSB1", "/ok/ttyUSB1")
    probe = f"command: [test, -e, '{machine.root}/ok/{{id}}'], interval: 20ms, timeout: 30s"
    service.edit(f"{SERIALS}, probe: {{{probe}}}")
    async with service.running():
        plugin = await kubelet.plugin(SERIAL)
        assert [each.health for each in plugin.lists[0]] == ["Unhealthy", "Healthy"]
        machine.touch("/ok/ttyUSB0")
        await kubelet.sees(SERIAL, {"ttyUSB0": True, "ttyUSB1": True})
        machine.path("/ok/ttyUSB1").unlink()
        await kubelet.sees(SERIAL, {"ttyUSB0": True, "ttyUSB1": False})


async def test_a_probe_that_hangs_is_a_failure(kubelet, service):
    service.edit(f"name: {SERIAL}, count: 1, probe: {{command: [sleep, 600], timeout: 50ms}}")
    async with service.running():
        with pytest.raises(grpc.RpcError, match=r"the probe took longer than 0\.05 s"):
            await (await kubelet.plugin(SERIAL)).allocate("NIC-0")


async def test_a_shrinking_count_never_drops_an_allocated_id(kubelet, service):
    service.edit(f"name: {SERIAL}, count: 4")
    async with service.running():
        await kubelet.admit("a", SERIAL, "NIC-3", "NIC-2")
        service.edit(f"name: {SERIAL}, count: 3")
        await kubelet.sees(SERIAL, {"NIC-0": True, "NIC-2": True, "NIC-3": True})
        service.edit(f"name: {SERIAL}, count: 1")
        await kubelet.sees(SERIAL, {"NIC-2": True, "NIC-3": False})
        assert all(
            {"NIC-2", "NIC-3"} <= {d.ID for d in each} for each in kubelet.current(SERIAL).lists
        )
        kubelet.end_pod("a")
        await kubelet.sees(SERIAL, {"NIC-0": True})


async def test_sriov_workloads_get_their_variables_and_files(kubelet, machine, service):
    machine.pci("0000:3b:00.0", device="0x1521", sriov_numvfs=2, net={"eth0": "up"})
    for n in (1, 2):
        machine.pci(f"0000:3b:10.{n}", driver="vfio-pci", group=n, physfn="0000:3b:00.0", numa=1)
    service.edit("name: intel.com/sriov_a, pci: {physicalFunction: eth0}")
    async with service.running():
        given = await kubelet.admit("a", "intel.com/sriov_a", "0000:3b:10.2", "0000:3b:10.1")
        assert kubelet.current("intel.com/sriov_a").lists[0][0].topology.nodes[0].ID == 1
    assert [d.host_path for d in given.devices] == ["/dev/vfio/2", "/dev/vfio/vfio", "/dev/vfio/1"]
    assert given.envs["PCIDEVICE_INTEL_COM_SRIOV_A"] == "0000:3b:10.2,0000:3b:10.1"
    assert json.loads(given.envs["PCIDEVICE_INTEL_COM_SRIOV_A_INFO"]) == {
        f"0000:3b:10.{n}": {
            "generic": {"deviceID": f"0000:3b:10.{n}"},
            "vfio": {"dev-mount": f"/dev/vfio/{n}", "mount": "/dev/vfio/vfio"},
        }
        for n in (1, 2)
    }
    info = "/var/run/k8s.cni.cncf.io/devinfo/dp/intel.com-sriov_a-0000:3b:10.1-device.json"
    assert json.loads(machine.path(info).read_text()) == {
        "type": "pci",
        "version": "1.1.0",
        "pci": {"pci-address": "0000:3b:10.1", "pf-pci-address": "0000:3b:00.0"},
    }


async def test_a_device_moves_to_dra_only_when_its_holder_has_gone(kubelet, machine, service):
    machine.touch("/dev/ttyUSB0", "/dev/ttyUSB1")
    uses = [Use("example.com/new", f"n{n}", frozenset([f"/dev/ttyUSB{n}"])) for n in (0, 1)]
    service.edit(SERIALS)
    async with service.running(), door_ledger(service.settings(), "dra") as dra:
        await kubelet.admit("old", SERIAL, "ttyUSB0")
        await dra.offer(uses)
        assert len(dra.withheld.value) == 2
        service.edit(f"{SERIALS}, expose: dra")
        await eventually(lambda: dra.withheld.value.keys() == {DeviceKey("example.com/new", "n0")})
        kubelet.end_pod("old")
        await eventually(lambda: not dra.withheld.value)

        dra.hold(uses[:1])
        await dra.offer([])
        service.edit(SERIALS)
        await kubelet.sees(SERIAL, {"ttyUSB0": False, "ttyUSB1": True})
        with pytest.raises(grpc.RpcError, match=r"held as example\.com/new, through dra"):
            await kubelet.current(SERIAL).allocate("ttyUSB0")
        dra.hold([])
        await kubelet.sees(SERIAL, {"ttyUSB0": True, "ttyUSB1": True})


async def test_a_renamed_resource_waits_for_the_old_names_holder(kubelet, machine, service):
    machine.touch("/dev/ttyUSB0")
    service.edit(SERIALS)
    async with service.running():
        await kubelet.admit("old", SERIAL, "ttyUSB0")
    service.edit("name: example.com/renamed, paths: [/dev/ttyUSB0]")
    async with service.running():
        assert (await kubelet.plugin("example.com/renamed")).lists[0][0].health == "Unhealthy"
        kubelet.end_pod("old")
        await kubelet.sees("example.com/renamed", {"ttyUSB0": True})


async def test_an_overlap_that_a_plug_brings_costs_only_the_later_resource(
    kubelet, machine, service
):
    service.edit(SERIALS, "name: example.com/any, paths: [/dev/tty*]")
    async with service.running():
        await kubelet.sees("example.com/any", {})
        machine.touch("/dev/ttyUSB0", "/dev/ttyS0")
        await kubelet.sees("example.com/any", {"ttyUSB0": False, "ttyS0": True})
        await kubelet.sees(SERIAL, {"ttyUSB0": True})
        assert "both claim /dev/ttyUSB0" in await attention_text(service)


def cdi_nodes(machine, response):
    """None if the runtime could not resolve the name."""
    name = response.cdi_devices[0].name.partition("=")[2]
    for path in machine.path("/var/run/cdi").glob(f"*{name}.json"):
        [device] = json.loads(path.read_text())["devices"]
        return [node["hostPath"] for node in device["containerEdits"]["deviceNodes"]]
    return None


def plug_stick(machine, number, serial):
    machine.plug(f"1-{number}", number, serial=serial, below=[f"ttyUSB{number}/tty/ttyUSB{number}"])


STICKS = f"name: {SERIAL}, usb: {{vendor: 1a86, nodes: tty, containerPath: /dev/zigbee}}"


@pytest.mark.parametrize("flags", [[], ["--cdi"]])
async def test_a_split_group_stays_with_its_holder(kubelet, machine, service, flags):
    machine.touch("/dev/card0", "/dev/render0")
    service.edit(f"name: {SERIAL}, paths: {{group: [/dev/card0, /dev/render0]}}")
    async with service.running(*flags):
        await kubelet.admit("old", SERIAL, "card0")
        service.edit(f"name: {SERIAL}, paths: /dev/card0", "name: a.io/b, paths: /dev/render0")
        await kubelet.sees("a.io/b", {"render0": False})
        kubelet.end_pod("old")
        await kubelet.sees("a.io/b", {"render0": True})


async def test_fewer_replicas_admit_no_more_holders(kubelet, service):
    service.edit(f"name: {SERIAL}, count: 1, replicas: 3")
    async with service.running():
        await kubelet.admit("a", SERIAL, "NIC-0::2")
        await kubelet.admit("b", SERIAL, "NIC-0::1")
        service.edit(f"name: {SERIAL}, count: 1, replicas: 2")
        await kubelet.sees(SERIAL, {"NIC-0": False, "NIC-0::1": True, "NIC-0::2": True})
        kubelet.end_pod("b")
        # The scheduler takes the holders from the healthy ids, so two leave room for one pod.
        await kubelet.sees(SERIAL, {"NIC-0": True, "NIC-0::1": False, "NIC-0::2": True})
        kubelet.end_pod("a")
        await kubelet.sees(SERIAL, {"NIC-0": True, "NIC-0::1": True})


async def test_no_id_is_passed_on_while_a_device_has_too_many_holders(kubelet, service):
    ids = "NIC-0", "NIC-0::1", "NIC-0::2"
    service.edit(f"name: {SERIAL}, count: 1, replicas: 3")
    async with service.running():
        for name, id_ in zip("abc", ids, strict=True):
            await kubelet.admit(name, SERIAL, id_)
        service.edit(f"name: {SERIAL}, count: 1, replicas: 2")
        await kubelet.sees(SERIAL, dict.fromkeys(ids, False))
        kubelet.end_pod("a")
        await kubelet.sees(SERIAL, {"NIC-0": False, "NIC-0::1": True, "NIC-0::2": True})


async def test_two_devices_with_one_path_get_a_suffix_or_a_refusal(kubelet, machine, service):
    ids = "1a86-7523-A", "1a86-7523-B"
    plug_stick(machine, 1, "A")
    plug_stick(machine, 2, "B")
    service.edit(STICKS)
    async with service.running():
        plugin = await kubelet.plugin(SERIAL)
        given = (await plugin.allocate(*ids)).devices
        usable = [node.container_path for node in given if node.permissions != "m"]
        assert usable == ["/dev/zigbee", "/dev/zigbee.1"]
    async with service.running("--cdi"):
        with pytest.raises(grpc.RpcError, match="want /dev/zigbee"):
            await (await kubelet.plugin(SERIAL, after=plugin)).allocate(*ids)


async def test_a_pod_never_gets_the_twin_of_its_stick(kubelet, machine, service):
    first, second = "1a86-7523-0001", "1a86-7523-port-1-2"
    plug_stick(machine, 1, "0001")
    service.edit(STICKS)
    async with service.running("--cdi"):
        given = await kubelet.admit("p", SERIAL, first)
        plug_stick(machine, 2, "0001")
        await kubelet.sees(SERIAL, {first: True, second: True})
        await kubelet.admit("q", SERIAL, second)
        machine.unplug("1-1", "/dev/bus/usb/001/001", "/dev/ttyUSB1")
        await kubelet.sees(SERIAL, {first: False, second: True})
    async with service.running("--cdi"):
        # A new process cannot tell the twins apart, and takes the one that is left for the first.
        await kubelet.sees(SERIAL, {first: False, second: False})
        assert cdi_nodes(machine, given) is None


async def test_a_holder_that_kubelet_lists_late_keeps_its_device(kubelet, machine, service):
    machine.touch("/dev/ttyUSB0")
    kubelet.record("late", SERIAL, "ttyUSB0")
    kubelet.record("late", SERIAL, "absent")
    kubelet.end_pod("late")
    service.edit(SERIALS)
    async with service.running():
        await kubelet.sees(SERIAL, {"ttyUSB0": True})
        kubelet.pods["late"] = {"resource_name": SERIAL, "device_ids": ["ttyUSB0"]}
        service.edit("name: example.com/renamed, paths: [/dev/ttyUSB0]")
        await kubelet.sees("example.com/renamed", {"ttyUSB0": False})
        renamed = kubelet.current("example.com/renamed")
        await stays_async(lambda: renamed.health == {"ttyUSB0": False})


@pytest.mark.parametrize(
    ("edit", "id_"),
    [("nodeinfo, replicas: 1, env: {A: b}", "NIC-0"), ("{number: nodeinfo, prefix: X}", "X-0")],
)
async def test_an_edit_of_a_followed_count_is_no_zero(kubelet, service, monkeypatch, edit, id_):
    heard = asyncio.Semaphore(1)

    async def watch(self, surroundings):
        await heard.acquire()
        yield Counter({SERIAL: 1})

    monkeypatch.setattr(Count, "watch", watch)
    service.edit(f"name: {SERIAL}, count: nodeinfo")
    async with service.running():
        plugin = await kubelet.plugin(SERIAL)
        service.edit(f"name: {SERIAL}, count: {edit}", "name: example.com/other, count: 1")
        await kubelet.sees("example.com/other", {"NIC-0": True})
        heard.release()
        await kubelet.sees(SERIAL, {id_: True})
        assert all(plugin.lists)
