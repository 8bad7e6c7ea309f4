"""What a release stored about the inventory and the hardware means the same now."""

import json
import shutil
from dataclasses import field, make_dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest

from bayplan.common.documents import parse_values
from bayplan.hardware.configuration import parse_configuration
from bayplan.hardware.host import Host
from bayplan.hardware.inventory import load_inventory
from bayplan.hardware.inventory.cordons import Cordon, cordons_in
from bayplan.hardware.inventory.digests import health_digest, source_digest
from bayplan.hardware.inventory.live import last_good_path, live_inventory
from bayplan.hardware.inventory.saved import SavedCopy
from bayplan.hardware.pci_set_up.changes import Change, records
from bayplan.hardware.sources.count import Count
from bayplan.hardware.sources.interface_names import address_named
from bayplan.hardware.sources.loans import lent
from bayplan.hardware.sources.uplink import uplinks
from bayplan.hardware.sources.xids import XidLog

STORED = Path(__file__).parent / "stored"
CORDON = Cordon("example.com/slot", "slot-1", "fan noise")


@pytest.mark.parametrize("sample", json.loads((STORED / "digests-v1.json").read_text()))
def test_stored_digests_still_name_the_same_source_and_probe(sample):
    [document] = parse_values(sample["file"].encode(), "i.yaml")
    assert {
        each.name: [each.source_digest, health_digest(each.source, each.probe)]
        for each in parse_configuration(document, [], "squat.ai").resources
    } == sample["digests"]


def test_a_digest_follows_the_keys_and_not_the_class():
    keys = [("added", int, 0), ("prefix", str, "NIC"), ("number", int, 0)]
    later = make_dataclass("Renamed", [*keys, ("more", dict, field(default_factory=dict))])
    later.__module__ = Count.__module__
    assert source_digest(later(number=4)) == source_digest(Count(4))
    assert source_digest(later(number=4, added=1)) != source_digest(Count(4))
    assert source_digest(later(number=5)) != source_digest(Count(4))


def test_a_source_of_another_package_may_gain_a_key_that_its_repr_leaves_out():
    first = make_dataclass("Board", [("slots", int)])
    later = make_dataclass("Board", [("slots", int), ("fast", bool, field(default=0, repr=False))])
    assert source_digest(later(2)) == source_digest(first(2)) != source_digest(later(2, True))


async def test_the_saved_inventory_stands_in_for_a_broken_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("inventory.yaml").write_text("resources: [")
    shutil.copy(STORED / "saved-inventory-v1.json", last_good_path(tmp_path, "dra-driver"))
    settings = SimpleNamespace(config=Path("inventory.yaml"), state_dir=tmp_path, node_name="n")
    async with live_inventory("dra-driver", settings, None) as in_force:
        whole = load_inventory(STORED / "inventory-v1alpha1.yaml")
        assert in_force.value.error
        assert in_force.value.inventory == whole.for_node({})


async def test_stored_cordons_open(tmp_path):
    saved = Path(shutil.copy(STORED / "cordons-v1.json", tmp_path))
    assert await SavedCopy(saved, tuple[Cordon, ...], kind="cordons").load() == (CORDON,)
    annotation = json.loads((STORED / "cordon-annotation-v1.json").read_text())
    assert list(cordons_in(annotation).values()) == [CORDON]
    assert CORDON.annotation == annotation


def test_the_records_of_one_boot_open(tmp_path, monkeypatch):
    state = shutil.copytree(STORED / "one-boot-v1", tmp_path / "state")
    monkeypatch.setattr("bayplan.hardware.this_boot.boot_id", lambda: "a-boot")
    host = Host(tmp_path, state_dir=state)
    assert XidLog(state).current(None, ()) == {"GPU-1": 79}
    assert address_named(host, "eth0") == "0000:31:00.0"
    assert lent(state, "example.com/can")["can0"].attributes == {"interface": "can0", "ifindex": 7}
    assert records(host).load() == {
        "pf": Change(vfs=4, raised=True),
        "vf": Change(bound_to="vfio-pci", had_driver=True),
    }


def test_the_stored_uplinks_open(tmp_path):
    shutil.copy(STORED / "uplinks-v1.json", tmp_path / "uplinks.json")
    assert uplinks(Host(tmp_path, state_dir=tmp_path)) == {"bond0", "eth0"}
