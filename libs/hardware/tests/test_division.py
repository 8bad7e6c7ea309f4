"""The keys `shares`, `memory` and `together`, and the groups that a PCIe tree gives."""

import pytest

from bayplan.common.errors import ConfigError
from bayplan.hardware.device import Device
from bayplan.hardware.division import groups_of
from bayplan.hardware.inventory import Resource, load_inventory
from bayplan.hardware.scan import Entry
from testkit.devices import inventory_text

GPU = "name: a.io/gpu, expose: dra, count: 1"


@pytest.fixture
def load(tmp_path):
    def load(*resources):
        (path := tmp_path / "i.yaml").write_text(inventory_text(*resources))
        return load_inventory(path).resources

    return load


def test_a_size_has_one_name_however_it_is_written(load):
    [gpu] = load(f"{GPU}, shares: [10240Mi, 1.5Gi]")
    assert gpu.names[1:] == [
        ("a.io/gpu-10gi", "gpu-10gi.a.io", 10 << 30),
        ("a.io/gpu-1536mi", "gpu-1536mi.a.io", 1536 << 20),
    ]
    [gpu] = load(f"{GPU}, shares: 1Gi, deviceClass: cards.b.io")
    assert gpu.names[1].class_name == "cards-1gi.b.io"


@pytest.mark.parametrize(
    ("resources", "error"),
    [
        ([f"{GPU}, shares: [10]"], "an amount in Mi or Gi"),
        ([f"{GPU}, shares: [10G]"], "an amount in Mi or Gi"),
        ([f"{GPU}, shares: [0Gi]"], "more than none"),
        ([f"{GPU}, shares: [1Gi, 1024Mi]"], "each once"),
        ([f"{GPU}, shares: [2Gi], memory: 1Gi"], "more than the memory"),
        ([f"{GPU}, memory: 1Gi"], "needs shares"),
        ([f"{GPU}, shares: [1Gi], replicas: 2"], "either replicas or shares"),
        (["name: a.io/gpu, count: 1, shares: [1Gi]"], "shares needs expose: dra"),
        ([f"name: a.io/{'g' * 16}, expose: dra, count: 1, shares: [1536Mi]"], "too long"),
        ([f"{GPU}, shares: [1Gi]", "name: a.io/gpu-1gi, count: 1"], "duplicate name"),
        ([GPU, "name: a.io/p, together: [a.io/gpu, a.io/gpu]"], "together needs expose: dra"),
        ([GPU, "name: a.io/p, expose: dra, together: [a.io/gpu]"], "from 2 to 16"),
        ([GPU, "name: a.io/p, expose: dra, together: [a.io/gpu, a.io/p]"], "a.io/p must be"),
        ([GPU, "name: a.io/p, expose: dra, together: [a.io/gpu, a.io/x]"], "a.io/x must be"),
        (
            [
                f"{GPU}, shares: 1Gi",
                "name: a.io/p, expose: dra, together: [a.io/gpu, a.io/gpu-1gi]",
            ],
            "is a share, and a group takes whole devices; name a.io/gpu",
        ),
        ([f"{GPU}, together: [a.io/gpu, a.io/gpu]"], "count belongs on the members"),
    ],
)
def test_a_mistake_is_refused_with_its_line(load, resources, error):
    with pytest.raises(ConfigError, match=rf"i\.yaml:\d+: .*{error}"):
        load(*resources)


def groups(together, **places):
    """A device is named after its resource, and its place is like root/port/switch."""
    entries = [
        Entry(
            Resource(name=f"a.io/{kind}", source=None),
            tuple(
                Device(id=name, numa_node=0, pcie_path=(*place.split("/"), name))
                for name, place in places.items()
                if name[0] == kind
            ),
        )
        for kind in "gn"
    ]
    members = tuple(f"a.io/{kind}" for kind in together)
    group = Resource(name="a.io/group", expose="dra", source=None, together=members)
    return ["+".join(member.device.id for member in each) for each in groups_of(group, entries)]


def test_two_gpus_under_one_root_are_paired_by_their_switch():
    assert groups("gg", g0="r/a", g1="r/b", g2="r/a", g3="r/b") == ["g0+g2", "g1+g3"]


def test_devices_with_no_near_partner_pair_further_up_and_come_last():
    assert groups("gn", g0="r/a", g1="r/b", n0="r/b", n1="s/c") == ["g1+n0", "g0+n1"]
    assert groups("gn", g0="r/a", g1="r/b", n0="r/b") == ["g1+n0"]


def test_very_many_equally_near_devices_are_each_in_a_group():
    places = {f"g{n}": "r" for n in range(8)} | {f"n{n}": "r" for n in range(128)}
    found = groups("gn", **places)
    assert len(found) == 128
    assert {name for group in found for name in group.split("+")} == places.keys()
