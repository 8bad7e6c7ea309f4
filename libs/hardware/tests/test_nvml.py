"""The `nvml` source through NVIDIA's real bindings, against a library that stands in for NVML."""

from contextlib import asynccontextmanager

import pytest

from bayplan.common.aio.latest import Latest
from bayplan.common.settings import ServiceSettings
from bayplan.hardware.catalog import catalog
from bayplan.hardware.host import Host
from bayplan.hardware.inventory import Inventory
from bayplan.hardware.inventory.live import InForce
from bayplan.hardware.scan import scan_resource
from testkit.fake_nvml import loaded_nvml
from testkit.waiting import eventually

DRIVER_NOT_LOADED, UNKNOWN = 9, 999


@pytest.fixture
def nvml(sysroot):
    built = loaded_nvml()
    devices = {"GPU-1": ["/dev/nvidia1"], "0": ["/dev/nvidia1"], "1": ["/dev/nvidia0"]}
    sysroot.cdi_spec("/etc/cdi/nvidia.json", "nvidia.com/gpu", devices)
    yield built
    assert (built["sessions"], built["event_sets"]) == (0, 0)


@asynccontextmanager
async def following(sysroot, source):
    """Gives a function that waits until the GPUs' faults are as given."""
    inventory = Latest(InForce(Inventory((sysroot.scan(source).resource,))))
    settings = ServiceSettings(sysroot=sysroot.root, state_dir=sysroot.path("state"))
    async with catalog(inventory, "device-plugin", settings, None) as live:

        def faults():
            return [each.fault for each in live.value.entries["example.com/it"].devices]

        yield lambda *wanted: eventually(lambda: faults() == list(wanted))


def test_gpus_are_described_and_given_through_the_vendors_spec(nvml, sysroot):
    sysroot.pci("0000:1b:00.0", numa=1)
    first, second = sysroot.scan(nvml.source()).devices
    assert (first.id, first.numa_node, first.healthy) == ("GPU-1", 1, True)
    assert first.attributes == {
        "type": "gpu",
        "uuid": "GPU-1",
        "minor": 1,
        "model": "Fake 80G",
        "memoryBytes": 80 << 30,
        "reservedMemoryBytes": 512 << 20,
        "driverVersion": "570.86",
        "pciBusID": "0000:1b:00.0",
        "pcieRoot": "pci0000:1b",
    }
    assert "memoryBytes" not in second.attributes
    assert first.cdi_names + second.cdi_names == ("nvidia.com/gpu=GPU-1", "nvidia.com/gpu=1")


def test_a_gpu_without_a_spec_or_with_bad_memory_is_unhealthy_from_the_start(nvml, sysroot):
    nvml.set(remap_failed=1)
    sysroot.cdi_spec("/etc/cdi/nvidia.json", "nvidia.com/gpu", {"GPU-1": ["/dev/nvidia1"]})
    assert [each.fault for each in sysroot.scan(nvml.source()).devices] == [
        "remapping bad memory failed",
        "no CDI spec of nvidia.com/gpu has it; run nvidia-ctk cdi generate",
    ]


def test_a_lost_gpu_costs_only_itself(nvml, sysroot):
    nvml.set(lost=1)
    entry = sysroot.scan(nvml.source())
    assert [each.id for each in entry.devices] == ["GPU-2"]
    assert entry.notes[0].startswith("GPU 0 does not answer")


def test_no_driver_or_no_library_is_not_a_zero(nvml, sysroot):
    nvml.set(init_error=DRIVER_NOT_LOADED)
    for source in (nvml.source(), "nvml: {library: /absent/libnvidia-ml.so.1}"):
        entry = sysroot.scan(source)
        assert (entry.devices, entry.error) == (None, "")
        assert entry.notes[0].startswith("NVML does not start")


async def test_an_xid_marks_its_gpu_unless_it_is_the_workloads_fault(nvml, sysroot):
    async with following(sysroot, nvml.source()) as faults_become:
        nvml.set(xid_gpu=1, xid=31)
        await eventually(lambda: not nvml["xid"])
        nvml.set(xid_gpu=2, xid=79)
        await faults_become("", "Xid 79")
        nvml.set(xid_gpu=0, xid=48)
        await faults_become("Xid 48", "Xid 48")


async def test_a_gpu_may_recover(nvml, sysroot):
    async with following(sysroot, nvml.source("recoverAfter: 1500ms")) as faults_become:
        nvml.set(xid_gpu=1, xid=79)
        await faults_become("Xid 79", "")
        await faults_become("", "")


async def test_a_lost_event_stream_is_not_health(nvml, sysroot, monkeypatch):
    monkeypatch.setattr("bayplan.hardware.sources.nvml.RETRY_SECONDS", 0.2)
    async with following(sysroot, nvml.source()) as faults_become:
        nvml.set(wait_error=UNKNOWN)
        await faults_become(*["NVML's events cannot be read: Unknown Error"] * 2)
        nvml.set(wait_error=0)
        await faults_become("", "")


async def test_an_xid_lasts_through_a_restart_until_a_reboot(nvml, sysroot, monkeypatch):
    async with following(sysroot, nvml.source()) as faults_become:
        nvml.set(xid_gpu=1, xid=79)
        await faults_become("Xid 79", "")
    resource = sysroot.scan(nvml.source()).resource

    def first_scan():
        entry = scan_resource(resource, Host(sysroot.root, state_dir=sysroot.path("state")))
        return [each.fault for each in entry.devices]

    assert first_scan() == ["Xid 79", ""]
    monkeypatch.setattr("bayplan.hardware.this_boot.boot_id", lambda: "the next boot")
    assert first_scan() == ["", ""]


async def test_deleting_its_file_forgets_an_xid(nvml, sysroot):
    async with following(sysroot, nvml.source()) as faults_become:
        nvml.set(xid_gpu=1, xid=79)
        await faults_become("Xid 79", "")
    async with following(sysroot, nvml.source("recoverAfter: 1h")) as faults_become:
        await faults_become("Xid 79", "")
        sysroot.path("state/xids/GPU-1.json").unlink()
        await faults_become("", "")


def test_a_gpu_in_mig_mode_is_not_offered_whole(nvml, sysroot):
    nvml.set(mig_gpu=1)
    entry = sysroot.scan(nvml.source())
    assert [each.id for each in entry.devices] == ["GPU-2"]
    assert "MIG mode" in entry.notes[0]


@pytest.mark.parametrize("source", ["cdi: {kind: nvidia.com/gpu, names: 0}", "paths: /dev/nvidia1"])
def test_other_sources_learn_a_gpus_memory_from_nvml(nvml, sysroot, source):
    def facts():
        [gpu] = sysroot.scan(source).devices
        return gpu.attributes["model"], gpu.attributes.get("memoryBytes")

    sysroot.nvidia_gpu("0000:1b:00.0", 1, "GPU-1")
    assert facts() == ("Fake 80G", 80 << 30)
    nvml.set(init_error=DRIVER_NOT_LOADED)
    assert facts() == ("A100", None)
