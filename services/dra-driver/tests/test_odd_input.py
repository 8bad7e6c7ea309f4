"""Whatever comes in is either used or clearly refused. Seeded, so every run is the same."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bayplan.dra.claims import Ref, RefusedError
from bayplan.dra_driver.offer import attribute_text, device_name, physical_name
from bayplan.dra_driver.prepare.parameters import typed_parameters
from bayplan.dra_driver.state.records import Grant, Record
from bayplan.dra_driver.state.specs import SpecEntry, Specs
from testkit.dra import DRIVER

STORED = Path(__file__).parent / "stored"
seeded = settings(
    max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
KEYS = st.sampled_from(["lanes", "name", "ports", "speed", "devices", "kind"]) | st.text(max_size=3)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@dataclass(frozen=True)
class Port:
    speed: int = 1


@dataclass(frozen=True)
class Parameters:
    name: str = ""
    ports: list[Port] | None = None
    lanes: dict[str, Port] = field(default_factory=dict)


@seeded
@given(VALUES)
def test_parameters_fit_the_schema_or_are_refused(value):
    with suppress(RefusedError):
        assert isinstance(typed_parameters("example.com/board", Parameters, value), Parameters)


@pytest.mark.parametrize(
    ("value", "error"),
    [
        ({"name": "x" * (10 << 10)}, "limit of 10 KiB"),
        (json.loads("[" * 17 + "]" * 17), "16 levels"),
        ({"ports": [{"sped": 2}]}, "unknown key 'sped'; the keys are speed"),
        ({"lanes": {"a": {"sped": 2}}}, "unknown key 'sped'"),
    ],
    ids=["size", "depth", "in a list", "in a mapping"],
)
def test_a_refusal_of_parameters_names_the_cause(value, error):
    with pytest.raises(RefusedError, match=error):
        typed_parameters("example.com/board", Parameters, value)


@seeded
@given(st.text(), st.text() | st.sampled_from(["a-r1", "-", "A" * 200]))
def test_any_id_gives_a_name_and_an_attribute_that_the_api_accepts(resource, device_id):
    name = device_name(resource, device_id)
    assert re.fullmatch("[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", f"{name}-r1023")
    assert physical_name(name) == physical_name(f"{name}-r1023") == name
    assert name != device_name(resource, f"{device_id}-")
    assert len(attribute_text(device_id).encode()) <= 64


def specs_with(folder, content):
    specs = Specs(folder, driver=DRIVER, sysroot=folder)
    specs.path("uid-1").write_bytes(content)
    return specs


def test_the_stored_spec_still_tells_what_its_claim_holds(tmp_path):
    specs = specs_with(tmp_path, (STORED / "cdi-spec.json").read_bytes())
    assert specs.uids() == {"uid-1"}
    assert specs.read("uid-1") == [
        SpecEntry("uid-1", "gpu-0-9c0d1e2f-r1", admin=False, share_id=""),
        SpecEntry("uid-1", "gpu-1-1a2b3c4d", admin=True, share_id=""),
        SpecEntry("uid-1", "nic-0-5e6f7a8b", admin=False, share_id="6f1e"),
    ]


def test_the_names_that_kubelet_has_stored_stay_the_same(tmp_path):
    name = device_name("example.com/serial", "ttyUSB0")
    assert name == "serial-ttyusb0-d9031afc"
    record = Record(claim=Ref("ml", "c", "uid-1"), grants=(Grant(device=name, share_id="6f1e"),))
    offer = SimpleNamespace(find=lambda name: None)
    names = specs_with(tmp_path, b"").cdi_names(record, record.grants[0], offer)
    assert names == (f"devices.bayplan.dev/claim=uid-1_{name}_6f1e",)


@seeded
@given(st.integers(0, 500), st.integers(0, 20), st.binary(max_size=4) | st.just(b"[" * 100_000))
def test_a_spoilt_spec_never_speaks_for_another_claim(tmp_path, at, cut, noise):
    right = (STORED / "cdi-spec.json").read_bytes()
    found = specs_with(tmp_path, right[:at] + noise + right[at + cut :]).read("uid-1")
    assert {each.uid for each in found} <= {"uid-1"}
