"""The totals and tables of `bayplan top`, from the rows that a service records."""

import pytest
from msgspec.structs import replace
from rich.console import Group

from bayplan.cli.output import Format, console
from bayplan.cli.screen import Screen
from bayplan.cli.top.data import top_data
from bayplan.cli.top.reading import NodeUsage
from bayplan.cli.top.view import top_view
from bayplan.common.kube.objects import Metadata, Pod
from bayplan.hardware.device import Device
from bayplan.node.ledger.records import DeviceKey
from bayplan.node.usage.gpu_usage import pod_usage
from bayplan.node.usage.gpus import CardUse, GpuHolding, Share

GI = 1 << 30
CARD = Device(id="card", attributes={"memoryBytes": 80 * GI})


def rows(pod, containers, *shares, idle=False):
    """Without shares, the containers have the whole card."""
    key = DeviceKey("a.io/gpu", CARD.id)
    held = [
        GpuHolding(key=key, device=CARD, pod_uid=pod, containers=frozenset(containers), share=each)
        for each in shares or [None]
    ]
    pods = {pod: Pod(metadata=Metadata(name=pod, namespace="ml"))}
    return [replace(r, idle_since=1.0 if idle else None) for r in pod_usage(held, CardUse(), pods)]


def totals(*nodes):
    usage = [NodeUsage(f"n{number}", {}, holders) for number, holders in enumerate(nodes)]
    [found] = top_data(usage, None)["namespaces"]
    return found["gpus"], found["gpus_idle"], found["gpu_memory_bytes"] // GI


def test_a_share_that_several_use_counts_once_and_is_idle_only_if_all_are():
    common, own = Share("common", 10 * GI), Share("own", 20 * GI)
    holders = rows("p", "ab", common) + rows("q", "a", common, own, idle=True)
    assert totals(holders) == (0.375, 0.25, 30)


def test_a_whole_card_counts_once_on_each_node():
    assert totals(rows("p", "ab") + rows("q", "a", idle=True), rows("r", "a", idle=True)) == (
        2,
        1,
        160,
    )


def shown(data, **options):
    with (screen := console()).capture() as captured:
        screen.print(Group(*top_view(data, [], by_namespace=False, **options)))
    return captured.get()


def test_only_a_wide_table_has_the_whole_names():
    uuid = "GPU-5f2c1e9a-0000-4000-8000-000000000000"
    holders = [replace(each, id=uuid) for each in rows("p", "a")]
    data = top_data([NodeUsage("n", {}, holders)], None)
    assert " gpu GPU-5f2c1e9a " in shown(data)
    assert f" a.io/gpu {uuid} " in shown(data, wide=True)


def test_an_empty_namespace_does_not_speak_for_the_cluster():
    data = top_data([NodeUsage("n", {}, rows("p", "a"))], "web")
    assert shown(data, namespace="web").startswith("No pod in namespace web holds")


@pytest.mark.parametrize(("watch", "last"), [(True, "and 92 more lines"), (False, "row 99")])
def test_following_keeps_the_head_of_a_long_table_on_the_screen(watch, last, monkeypatch, capsys):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "LINES": "10"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    Screen(Format.TABLE, watch=watch).show(None, [f"row {number}" for number in range(100)])
    lines = capsys.readouterr().out.splitlines()
    assert ("row 0" in lines[0], last in lines[-1]) == (True, True)
