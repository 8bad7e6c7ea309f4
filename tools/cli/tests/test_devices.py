"""`bayplan devices`, through the command line's own parser."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest
import yaml
from typer.testing import CliRunner

from bayplan.cli.main import app
from testkit.devices import Sysroot, inventory_text


@pytest.fixture
def devices(tmp_path):
    machine = Sysroot(tmp_path)
    machine.touch("/dev/fuse")
    machine.plug("1-2", 7, serial="A1")
    machine.pci("0000:3b:10.0", driver="vfio-pci", group=4, numa=1)

    def devices(*resources, flags=()):
        machine.write("/i.yaml", inventory_text(*resources))
        arguments = ["devices", f"--config={tmp_path}/i.yaml", f"--sysroot={tmp_path}", *flags]
        done = CliRunner().invoke(app, arguments, catch_exceptions=False, env={"COLUMNS": "200"})
        assert done.exit_code == 0, done.output
        return done

    return devices


def test_json_has_one_entry_for_each_advertised_id(devices):
    done = devices(
        "name: a.io/fuse, paths: /dev/fuse, replicas: 2, probe: {command: 'false', timeout: 1m}",
        "name: a.io/vf, pci: {device: 1520}, expose: dra, attributes: {rack: 7}",
        "name: a.io/none, paths: /dev/none",
        flags=["-o", "json"],
    )
    rows = json.loads(done.stdout)["devices"]
    assert [(r["resource"], r["id"], r["healthy"], r["numa_node"]) for r in rows] == [
        ("a.io/fuse", "fuse", False, None),
        ("a.io/fuse", "fuse::1", False, None),
        ("a.io/vf", "0000:3b:10.0", True, 1),
    ]
    assert rows[2]["attributes"].items() >= {"rack": 7, "driver": "vfio-pci"}.items()
    assert done.stderr == "a.io/none: nothing matches /dev/none\n"


def test_the_table_says_why_a_resource_matched_nothing(devices):
    resources = [
        "name: a.io/camera, usb: {vendor: 046d}",
        "name: a.io/nic, count: nodeinfo",
        "name: a.io/zero, count: 0",
        "name: a.io/fuse, paths: /dev/fuse, nodeSelector: {pool: ml}",
    ]
    shown = devices(*resources).stdout
    assert "a.io/camera: no USB device matches; plugged in: 1a86:7523 A1" in shown
    assert "a.io/zero: its source found nothing" in shown
    assert "a.io/nic: waiting for the cluster's NodeInfo" in shown
    assert "a.io/fuse: its nodeSelector does not match" in shown
    labelled = devices(*resources, flags=["--label=pool=ml"]).stdout
    assert "a.io/fuse device-plugin fuse 1 - healthy /dev/fuse" in " ".join(labelled.split())


def test_a_long_list_is_whole_as_data_and_cut_short_in_the_table(devices, monkeypatch):
    monkeypatch.setattr("bayplan.cli.machine.offers.ROWS_AT_ONCE", 2)
    for count in (0, 5):
        as_json, as_yaml = (
            devices(f"name: a.io/b, count: {count}", flags=["-o", form]).stdout
            for form in ("json", "yaml")
        )
        assert yaml.safe_load(as_yaml) == json.loads(as_json)
        assert len(json.loads(as_json)["devices"]) == count
    table = devices("name: a.io/b, count: 5").stdout
    assert (table.count("NIC-"), "a.io/b: 3 more devices are not shown" in table) == (2, True)


def test_a_devices_id_does_not_depend_on_the_locale(tmp_path):
    machine = Sysroot(tmp_path)
    machine.plug("1-2", 7)
    machine.path("/sys/bus/usb/devices/1-2/serial").write_bytes("Gerät".encode())
    machine.write("/i.yaml", inventory_text("name: a.io/b, usb: {vendor: 1a86}"))
    command = [sys.executable, "-m", "bayplan.cli", "devices", "--config=i.yaml", "--sysroot=."]
    only_ascii = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    printed = subprocess.check_output([*command, "-o", "json"], cwd=tmp_path, env=only_ascii)
    [device] = json.loads(printed)["devices"]
    assert device["attributes"]["fullId"] == "1a86-7523-Gerät"


def test_a_bad_file_exits_2_with_one_line(tmp_path):
    (tmp_path / "i.yaml").write_text(inventory_text("name: a.io/b, count: 1, replica: 2"))
    command = [sys.executable, "-c", "from bayplan.cli.main import main; main()", "devices"]
    done = subprocess.run(
        [*command, "--config=i.yaml"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (2, "")
    [line] = done.stderr.splitlines()
    assert line.endswith("i.yaml:4: resources[0]: unknown key 'replica'; did you mean 'replicas'?")


def test_it_shows_how_many_shares_and_groups_really_fit(devices):
    gpus = "expose: dra, count: 2, attributes: {memoryBytes: 85520809984}"
    resources = (
        f"name: a.io/gpu, {gpus}, memory: 80Gi, shares: [10Gi, 40Gi, 80Gi]",
        "name: a.io/two, expose: dra, together: [a.io/gpu, a.io/gpu]",
        "name: a.io/three, expose: dra, together: [a.io/gpu, a.io/gpu, a.io/gpu]",
        f"name: a.io/sliced, {gpus}, replicas: 2",
    )
    done = devices(*resources, flags=["-o", "json"])
    counts = Counter(row["resource"][5:] for row in json.loads(done.stdout)["devices"])
    assert counts == {"gpu": 2, "gpu-10gi": 14, "gpu-40gi": 2, "two": 1, "sliced": 4}
    assert done.stderr.splitlines() == [
        "a.io/gpu: no share of 80Gi fits; the largest device has 81559Mi",
        "a.io/three: it needs 3 of a.io/gpu, and the node has 2",
        "a.io/sliced: a pod that asks for several replicas may get several GPUs; "
        "for a part of one card's memory, offer `shares` in the inventory",
    ]
