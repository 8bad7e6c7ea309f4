"""Reading the kernel's figures, and what is recorded of them."""

import subprocess
import time

import msgspec
import pytest
from prometheus_client import REGISTRY

from bayplan.api.report.v1.placements_pb2 import PlacementsReport
from bayplan.node.containers.cgroups import Container
from bayplan.node.usage import drm_meter
from bayplan.node.usage.cpus import cpu_usage, parse_stat
from bayplan.node.usage.drm_meter import DrmMeter, busy_of, memory_of
from bayplan.node.usage.processes import open_files, processes_in
from bayplan.node.usage.recorder import recording
from bayplan.node.usage.records import HolderUsage, ServiceUsage

MIB = 1 << 20
CARD = "0000:03:00.0"


def client(number, **keys):
    named = {f"drm-{key.replace('_', '-')}": str(value) for key, value in keys.items()}
    return {"drm-client-id": str(number), "drm-pdev": CARD, **named}


def test_exclusive_cpus_are_as_busy_as_the_kernel_counted():
    def stat(*rows):
        lines = (f"cpu{number} {row}" for number, row in enumerate(rows))
        return parse_stat("\n".join(["cpu  9 9 9 9 9 9 9 9 9 9", *lines, "intr 1 2 3"]))

    before = stat(*["10 0 10 100 0 0 0 0 0 0"] * 3)
    after = stat(
        "510 0 10 100 0 0 0 0 0 0", "60 0 35 100 0 5 20 0 0 0", "10 0 10 180 10 0 0 10 0 0"
    )
    containers = [{"name": "set-up", "cpus": [1], "init": True}, {"name": "main", "cpus": [1, 2]}]
    pods = [
        {"pod": {"name": "db"}, "admitted": True, "containers": [*containers, {"name": "logs"}]},
        {"pod": {"name": "refused"}, "containers": containers},
    ]
    [usage] = cpu_usage(PlacementsReport(mode="all", pods=pods), before, after)
    assert (usage.container, usage.id, usage.amount, usage.busy) == ("main", "1-2", 2, 0.5)
    assert [each.busy for each in cpu_usage(PlacementsReport(pods=pods), {}, after)] == [None]
    assert not list(cpu_usage(PlacementsReport(mode="observe", pods=pods), before, after))


@pytest.mark.parametrize(
    ("clients", "mebibytes"),
    [
        ([client(1, memory_vram="2048 KiB", memory_gtt="900 MiB")], 2),
        ([client(1, memory_vram="7168 KiB", resident_vram="7 MiB", total_vram="9 MiB")], 7),
        ([client(1, resident_vram0="3 MiB", resident_vram1="4 MiB", resident_system="9 MiB")], 7),
        ([client(1, resident_local0=str(5 * MIB), resident_stolen_local0="9 MiB")], 5),
        ([client(n, resident_vram="10 MiB", shared_vram="8 MiB") for n in (1, 2)], 12),
        ([client(1, resident_vram="0", shared_vram="8 MiB")], 0),
    ],
    ids=["older amdgpu", "amdgpu", "xe", "i915", "one buffer in two clients", "evicted"],
)
def test_only_the_cards_own_memory_counts_and_only_once(clients, mebibytes):
    assert memory_of(clients) == mebibytes * MIB


def test_the_busiest_engine_says_how_busy_a_card_is():
    def timed(number, render, video):
        keys = {"engine_render": f"{render} ns", "engine_video": f"{video} ns"}
        return client(number, engine_capacity_video=2, **keys)

    before = {"1": timed(1, 100, 0), "2": timed(2, 0, 0)}
    now = [timed(1, 200, 600), timed(2, 100, 200), timed(3, 9000, 0)]
    assert busy_of(now, before, 1000) == pytest.approx(0.4)
    cycles = {"1": client(1, cycles_rcs=50, total_cycles_rcs=1000)}
    assert busy_of([client(1, cycles_rcs=350, total_cycles_rcs=1400)], cycles, 7) == 0.75


def test_a_client_counts_once_and_for_nobody_if_two_pods_have_it(monkeypatch):
    a, sibling, b = Container("a", "1", ""), Container("s", "1", ""), Container("b", "2", "")
    own, passed = client(1, resident_vram="4 MiB"), client(2, resident_vram="100 MiB")
    elsewhere = client(3, resident_vram="50 MiB") | {"drm-pdev": "0000:04:00.0"}
    files = {10: [own, own, passed, {}], 11: [own, elsewhere], 12: [own], 20: [passed]}
    monkeypatch.setattr(drm_meter, "read_fdinfo", files.get)
    processes = {10: a, 11: a, 12: sibling, 20: b}
    assert DrmMeter(CARD).memory(processes) == {a: 4 * MIB}
    assert DrmMeter("0000:00:02.0").memory(processes) is None


def test_processes_are_found_in_inner_cgroups_and_may_end_at_any_time(tmp_path):
    (tmp_path / "container").mkdir()
    (tmp_path / "cgroup.procs").write_text("0\n7\n")
    (tmp_path / "container/cgroup.procs").write_text("8\n")
    assert sorted(processes_in(str(tmp_path))) == [7, 8]
    assert not list(processes_in(str(tmp_path / "gone")))
    with open("/dev/zero") as zero, subprocess.Popen(["sleep", "60"], stdin=zero) as child:
        assert list(open_files(child.pid, starting="/dev/zero")) == ["0"]
        child.kill()
    assert not list(drm_meter.read_fdinfo(child.pid))


def test_idle_time_survives_a_restart_and_a_gap_but_not_work(tmp_path):
    file = tmp_path / "usage.json"
    labels = {"namespace": "a", "pod": "p", "container": "c", "resource": "cpu", "id": "1"}

    def idle_since(busy):
        with recording(file) as recorder:
            recorder.record([HolderUsage(uid="u", busy=busy, **labels)])
            assert REGISTRY.get_sample_value("bayplan_container_busy_ratio", labels) == busy
        return msgspec.json.decode(file.read_bytes(), type=ServiceUsage).holders[0].idle_since

    began = time.time()
    assert idle_since(None) is None
    assert (first := idle_since(0.0)) >= began
    assert (idle_since(0.01), idle_since(None), idle_since(0.5)) == (first, first, None)
    assert idle_since(0.0) > first


def test_idle_time_survives_the_samples_before_a_restarted_service_knows_its_holders(tmp_path):
    file = tmp_path / "usage.json"
    labels = {"namespace": "a", "pod": "p", "container": "c", "resource": "a.io/gpu", "id": "0"}

    def idle_since(recorder, busy):
        recorder.record([HolderUsage(uid="u", busy=busy, **labels)])
        return msgspec.json.decode(file.read_bytes(), type=ServiceUsage).holders[0].idle_since

    with recording(file) as recorder:
        first = idle_since(recorder, 0.0)
    with recording(file) as recorder:
        recorder.record([])
        assert idle_since(recorder, 0.0) == first
        assert idle_since(recorder, 0.5) is None
        recorder.record([])
        assert idle_since(recorder, 0.0) > first
