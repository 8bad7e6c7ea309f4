from contextlib import suppress
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayplan.common.cpulist import MAX_ID, format_cpulist, parse_cpulist
from bayplan.common.quantity import format_bytes, millis, parse_quantity, units

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("\n", set()),
        ("0-2,8\n", {0, 1, 2, 8}),
        (" 3 , 1 - 2", {1, 2, 3}),
        ("0-5,1-2,4-6", {*range(7)}),
    ],
)
def test_cpu_lists(text, ids):
    assert parse_cpulist(text) == ids


@pytest.mark.parametrize(
    ("text", "cause"),
    [("3-1", "backwards"), ("0,,1", "not an id"), ("-1", "not an id"), ("0-99999999", "highest")],
)
def test_bad_cpu_lists_name_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_cpulist(text)


@seeded
@given(st.frozensets(st.integers(0, 200)))
def test_cpu_lists_survive_a_round_trip(ids):
    assert parse_cpulist(format_cpulist(ids)) == ids


@seeded
@given(st.text("0123456789-, \n²x", max_size=14))
def test_any_text_is_a_cpu_list_or_a_value_error(text):
    with suppress(ValueError):
        assert all(0 <= cpu <= MAX_ID for cpu in parse_cpulist(text))


@pytest.mark.parametrize(
    ("text", "amount"),
    [
        ("500m", Fraction(1, 2)),
        (0.1, Fraction(1, 10)),
        (".5Gi", 1 << 29),
        ("1e3", 1000),
        ("1E", 10**18),
        ("129M", 129_000_000),
        ("250n", Fraction(250, 10**9)),
        (2, 2),
    ],
)
def test_quantities(text, amount):
    assert parse_quantity(text) == amount


@pytest.mark.parametrize("text", ["", "1GB", "1 Gi", "1K", "1e999999", "1,5", True, "9" * 100])
def test_bad_quantities_are_refused_with_examples(text):
    with pytest.raises(ValueError, match="512Mi"):
        parse_quantity(text)


@seeded
@given(st.text("0123456789.+-eEKMGimkn ", max_size=10))
def test_any_text_is_a_quantity_or_a_value_error(text):
    with suppress(ValueError):
        assert units(text) - 1 < parse_quantity(text) <= units(text)


def test_rounding_is_upwards_and_sizes_read_well():
    assert (millis("0.0001"), units("1500m")) == (1, 2)
    assert [format_bytes(n) for n in (5, 1 << 20, 3 << 29)] == ["5", "1Mi", "1.5Gi"]
