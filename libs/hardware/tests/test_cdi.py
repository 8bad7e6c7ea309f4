"""Reading vendors' CDI specs, the `cdi` source, and writing specs."""

import json
import random

import pytest
import yaml

from bayplan.hardware import cdi
from bayplan.hardware.device import Device, DeviceNode, Mount
from testkit.devices import Sticks, mutated

GPUS = "cdi: nvidia.com/gpu"
SPEC = """\
---
cdiVersion: 0.5.0
containerEdits:
  deviceNodes: [{path: /dev/nvidiactl}]
devices:
- {name: 0, containerEdits: &first {deviceNodes: [{path: /dev/nvidia0}]}}
- {name: "1", containerEdits: &second {deviceNodes: [{path: /dev/nvidia1}]}}
- {name: GPU-aa, containerEdits: *first}
- {name: GPU-bb, containerEdits: *second}
- {name: all, containerEdits: {deviceNodes: [{path: /dev/nvidia0}, {path: /dev/nvidia1}]}}
kind: nvidia.com/gpu
"""


@pytest.mark.parametrize(
    ("name", "text"), [("a.yaml", SPEC), ("a.json", json.dumps(yaml.safe_load(SPEC)))]
)
def test_each_gpu_is_counted_once(sysroot, name, text):
    sysroot.write(f"/etc/cdi/{name}", text)
    assert {id_: each.cdi_names for id_, each in sysroot.devices(GPUS).items()} == {
        "GPU-aa": ("nvidia.com/gpu=GPU-aa",),
        "GPU-bb": ("nvidia.com/gpu=GPU-bb",),
    }
    assert list(sysroot.devices("cdi: {kind: nvidia.com/gpu, names: 1}")) == ["GPU-bb"]


def test_slices_of_one_gpu_are_separate_devices(sysroot):
    slices = {f"MIG-{n}": ["/dev/nvidia0", f"/dev/nvidia-caps/cap{n}"] for n in range(2)}
    sysroot.cdi_spec("/etc/cdi/a.json", "nvidia.com/gpu", slices)
    assert list(sysroot.devices(GPUS)) == ["MIG-0", "MIG-1"]


def test_a_later_folder_wins_and_a_clash_within_one_is_a_fault(sysroot):
    sysroot.link("/var/run", "/run")
    sysroot.cdi_spec("/etc/cdi/a.json", "nvidia.com/gpu", {"0": ["/dev/old"]})
    sysroot.cdi_spec("/run/cdi/a.json", "nvidia.com/gpu", {"0": ["/dev/new"]})
    device = sysroot.devices(GPUS)["0"]
    assert (device.healthy, "/dev/new" in device.hardware) == (True, True)
    sysroot.cdi_spec("/run/cdi/b.json", "nvidia.com/gpu", {"0": ["/dev/new"]})
    assert sysroot.devices(GPUS)["0"].fault == "a.json and b.json in /run/cdi both define it"


def test_a_bad_spec_is_skipped_and_the_kinds_that_exist_are_named(sysroot):
    levels = (f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]" for n in range(50))
    sysroot.write("/etc/cdi/bomb.yaml", "\n".join(["a0: &a0 a", *levels]))
    sysroot.write("/etc/cdi/cut.yaml", "kind: nvidia.com/gpu\ncdiVersion: 0.5.0")
    sysroot.cdi_spec("/etc/cdi/amd.json", "amd.com/gpu", {"0": ["/dev/dri/card0"]})
    bomb, cut, none = sysroot.scan(GPUS).notes
    assert "more than 500,000 values" in bomb
    assert "missing required field `devices`" in cut
    assert "there are specs for amd.com/gpu" in none


def test_fuzzed_specs_never_fail_a_scan(sysroot):
    chance, counts = random.Random(2), set()
    sysroot.touch("/etc/cdi/a.yaml")
    for _ in range(400):
        seed = chance.choice([SPEC, json.dumps(yaml.safe_load(SPEC))])
        sysroot.path("/etc/cdi/a.yaml").write_bytes(mutated(seed.encode(), chance))
        counts.add(len(sysroot.devices(GPUS)))
    assert {0, 2} <= counts


@pytest.mark.parametrize(
    "device",
    [
        {"name": "", "containerEdits": {"env": ["A=1"]}},
        {"name": "a b", "containerEdits": {"env": ["A=1"]}},
        {"name": "a", "containerEdits": {"deviceNodes": [{"path": "/dev/\0"}]}},
        {"name": "a", "containerEdits": {"deviceNodes": [{"path": "/a" * 5000}]}},
    ],
)
def test_a_spec_that_no_runtime_would_take_is_skipped(sysroot, device):
    spec = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": [device]}
    sysroot.write("/etc/cdi/a.json", json.dumps(spec))
    entry = sysroot.scan(GPUS)
    assert entry.devices == ()
    assert entry.notes[0].startswith("/etc/cdi/a.json is skipped")


def test_a_written_spec_resolves_links_and_asks_for_the_lowest_version(sysroot, tmp_path):
    sysroot.link("/dev/stick", "ttyUSB0")
    plain = Device(id="a", nodes=(DeviceNode("/dev/fuse", "/dev/fuse"),))
    linked = Device(
        id="b",
        nodes=(DeviceNode("/dev/stick", "/dev/stick", file_mode=0o660, gid=0),),
        mounts=(Mount("/fw", "/lib/fw", read_only=True),),
    )
    specs = [
        cdi.build_spec("a.io/b", {each.id: cdi.container_edits(each, sysroot.root)})
        for each in (plain, linked)
    ]
    assert [each["cdiVersion"] for each in specs] == ["0.3.0", "0.5.0"]
    assert specs[1]["devices"][0]["containerEdits"] == {
        "deviceNodes": [
            {"path": "/dev/stick", "hostPath": "/dev/ttyUSB0", "permissions": "rw"}
            | {"fileMode": 0o660, "gid": 0}
        ],
        "mounts": [{"hostPath": "/fw", "containerPath": "/lib/fw", "options": ["rbind", "ro"]}],
    }
    written = [cdi.write_spec(tmp_path / "cdi/a.json", specs[n]) for n in (0, 0, 1)]
    assert written == [True, False, True]


def test_a_spec_names_the_node_that_the_scan_saw_although_its_link_has_moved_since(sysroot):
    """Udev gives a twin the link, while the first stick and its proofs are still there."""
    sticks = Sticks(sysroot)
    sticks.plug("stick", 0)
    [device] = sysroot.scan("paths: [/dev/stick]").devices
    sticks.plug("stick", 1)
    [node] = cdi.container_edits(device, sysroot.root)["deviceNodes"]
    assert node["hostPath"] == "/dev/ttyUSB0"
