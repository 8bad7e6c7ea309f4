import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayplan.device_plugin import Device, DeviceList
from bayplan.device_plugin.preference import prefer


def machine(replicas=1, **places):
    devices = [
        Device(id=id_, numa_node=node, attributes={"pcieRoot": root})
        for id_, (node, root) in places.items()
    ]
    return DeviceList.of(devices, replicas=replicas).devices


SEVEN = machine(a=(0, "p"), b=(1, "r"), c=(0, "q"), d=(1, "r"), e=(0, "q"), f=(1, "s"), g=(1, "r"))


@pytest.mark.parametrize(
    ("available", "required", "size", "expected"),
    [
        ("abcdefg", "", 1, "a"),  # The smallest gap is filled first.
        ("abcdefg", "", 2, "ce"),
        ("abcdefg", "", 4, "bdfg"),
        ("abcdefg", "b", 2, "bd"),
        ("abcdefg", "f", 2, "bf"),
        ("abcdefg", "", 6, "bcdefg"),
        ("abd", "", 2, "bd"),
        ("ab", "", 5, "ab"),
    ],
)
def test_it_keeps_to_one_numa_node_and_pcie_root(available, required, size, expected):
    assert "".join(sorted(prefer(SEVEN, available, list(required), size))) == expected


def test_replicas_are_spread_over_physical_devices():
    devices = machine(3, a=(0, "p"), b=(1, "q"))
    assert {devices[id_].id for id_ in prefer(devices, devices, [], 2)} == {"a", "b"}
    assert sorted(devices[id_].id for id_ in prefer(devices, devices, [], 4)) == list("aabb")


def test_the_least_shared_device_goes_first():
    devices = machine(3, a=(0, "p"), b=(1, "q"))
    assert prefer(devices, devices.keys() - {"a"}, [], 1) == ["b"]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.data())
def test_the_answer_is_always_one_that_kubelet_can_use(data):
    devices = machine(2, a=(0, "p"), b=(1, "q"), c=(None, "q"), d=(1, "r"))
    available = data.draw(st.lists(st.sampled_from(sorted(devices)), unique=True, min_size=1))
    required = available[: data.draw(st.integers(0, len(available)))]
    size = data.draw(st.integers(len(required), len(available)))
    chosen = prefer(devices, available, required, size)
    assert len(set(chosen)) == len(chosen) == size
    assert set(required) <= set(chosen) <= set(available)


def test_a_pair_on_one_switch_beats_a_tighter_root_whose_devices_are_apart():
    places = {"a": "r0 s0", "b": "r0 s1", "c": "r1 s2", "d": "r1 s3", "e": "r1 s3"}
    devices = {
        id_: Device(
            id=id_, attributes=dict(zip(("pcieRoot", "pcieSwitch"), at.split(), strict=True))
        )
        for id_, at in places.items()
    }
    assert sorted(prefer(devices, devices, [], 2)) == ["d", "e"]
    assert prefer(devices, devices, ["e"], 2) == ["e", "d"]
