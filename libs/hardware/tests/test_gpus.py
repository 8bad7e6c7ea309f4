"""GPUs: their parts, their memory, and their place on PCIe."""

import json

import pytest

from bayplan.common.errors import ConfigError

KIND = "nvidia.com/gpu"
KFD = "/sys/devices/virtual/kfd/kfd/topology/nodes"


@pytest.fixture
def sliced(sysroot):
    sysroot.nvidia_gpu("0000:31:00.0", 0, "GPU-a", card=0)
    sysroot.nvidia_gpu("0000:b1:00.0", 1, "GPU-b")
    slices = {f"MIG-{n}": ["/dev/nvidia0", f"/dev/nvidia-caps/cap{n}"] for n in (1, 2)}
    sysroot.touch("/dev/nvidia-caps/cap1", "/dev/nvidia-caps/cap2")
    wholes = {"GPU-a": ["/dev/nvidia0", "/dev/dri/card0"], "GPU-b": ["/dev/nvidia1"]}
    sysroot.cdi_spec("/etc/cdi/a.json", KIND, wholes | slices)
    return sysroot


def test_a_gpu_is_not_offered_beside_its_slices(sliced):
    entry = sliced.scan(f"cdi: {KIND}")
    assert [each.id for each in entry.devices] == ["GPU-b", "MIG-1", "MIG-2"]
    assert entry.notes == ("nvidia.com/gpu=GPU-a is left out: MIG-1 is a part of it",)


@pytest.mark.parametrize("whole", [f"cdi: {{kind: {KIND}, names: GPU-a}}", "paths: /dev/nvidia0"])
def test_a_gpu_and_its_slices_overlap_across_resources(sliced, whole):
    first, second = (f"name: a.io/s{n}, cdi: {{kind: {KIND}, names: MIG-{n}}}" for n in (1, 2))
    assert sliced.scan("paths: /dev/nvidia1", first, second).devices
    with pytest.raises(ConfigError, match=r"both claim cdi:nvidia\.com/gpu=MIG-2"):
        sliced.scan(whole, second)


def test_a_number_without_a_type_is_checked_too(sysroot):
    def fault(major):
        nodes = [{"path": "/dev/npu", "major": major}]
        device = {"name": "0", "containerEdits": {"deviceNodes": nodes}}
        spec = {"cdiVersion": "0.5.0", "kind": KIND, "devices": [device]}
        sysroot.write("/etc/cdi/a.json", json.dumps(spec))
        return sysroot.devices(f"cdi: {KIND}")["0"].fault

    sysroot.node("/dev/npu", 240, 0)
    assert fault(240) == ""
    assert fault(239).endswith("/dev/npu is now c240:0, not 239:0")


def test_an_amd_partition_has_its_cards_place_and_its_own_memory(sysroot):
    card = sysroot.pci("0000:85:00.0", numa=1, driver="amdgpu", product_name="MI300X")
    sysroot.write(f"{card}/mem_info_vram_total", 192 << 30)
    sysroot.drm(card, "renderD128")
    sysroot.drm("/sys/devices/platform/amdgpu_xcp_0", "renderD129")

    def found():
        return [
            (each.numa_node, each.attributes["model"], each.attributes["memoryBytes"] >> 30)
            for each in sysroot.scan("paths: /dev/dri/renderD*").devices
            if "model" in each.attributes
        ]

    assert found() == [(1, "MI300X", 192)]
    for n in range(2):
        known = f"location_id {0x8500 + n}\ndomain 0\ndrm_render_minor {128 + n}"
        sysroot.write(f"{KFD}/{n}/properties", known)
        sysroot.write(f"{KFD}/{n}/mem_banks/0/properties", f"size_in_bytes {96 << 30}")
    assert found() == [(1, "MI300X", 96)] * 2


def test_an_intel_gpu_has_the_memory_of_its_tiles_unless_the_file_says(sysroot):
    card = sysroot.pci("0000:03:00.0", driver="xe")
    for tile in range(2):
        sysroot.write(f"{card}/tile{tile}/physical_vram_size_bytes", hex(8 << 30))
    assert sysroot.scan("pci: {driver: xe}").devices[0].attributes["memoryBytes"] == 16 << 30
    [gpu] = sysroot.scan("pci: {driver: xe}, attributes: {memoryBytes: 5}").devices
    assert gpu.attributes["memoryBytes"] == 5


@pytest.mark.parametrize("source", ["pci: {vendor: 8086}", "paths: /dev/fuse", "count: 1"])
def test_where_there_is_one_numa_node_every_device_is_on_it(sysroot, source):
    sysroot.pci("0000:03:00.0", numa=-1)
    sysroot.touch("/dev/fuse", "/sys/devices/system/cpu/online")
    assert sysroot.scan(source).devices[0].numa_node == 0
    sysroot.touch("/sys/devices/system/node/node1/cpulist")
    assert sysroot.scan(source).devices[0].numa_node == 1
    sysroot.touch("/sys/devices/system/node/node0/cpulist")
    assert sysroot.scan(source).devices[0].numa_node is None


def test_the_only_numa_node_never_makes_a_list_too_long(sysroot):
    sysroot.touch("/dev/a-name-of-17-long", "/sys/devices/system/node/node0/cpulist")
    assert sysroot.scan("paths: /dev/a-*, replicas: 100000").devices


def test_a_device_names_its_outermost_pcie_switch(sysroot):
    trees = {
        "10": ("pci0000:00 00:01 01:00 02:00", 0),
        "11": ("pci0000:00 00:01 01:00 02:01", 0),
        "12": ("pci0000:00 00:01 01:00 02:02 03:00 04:00", 0),
        "13": ("pci0000:00 00:02 05:00 06:00", 0),
        "14": ("pci0000:00 00:03", 0),
        "15": ("pci0000:40 40:01", 0),
        "16": ("pci0000:80 80:01", 1),
    }
    for bus, (tree, numa) in trees.items():
        root, *bridges = tree.split()
        folder = "/".join(["/sys/devices", root, *(f"0000:{b}.0" for b in [*bridges, f"{bus}:00"])])
        sysroot.write(f"{folder}/vendor", "0x10de")
        sysroot.write(f"{folder}/numa_node", numa)
        sysroot.link(f"/sys/bus/pci/devices/0000:{bus}:00.0", folder)
    devices = sysroot.scan("pci: {vendor: 10de}").devices
    switches = [each.attributes.get("pcieSwitch") for each in devices]
    assert switches == [*["0000:01:00.0"] * 3, "0000:05:00.0", None, None, None]
