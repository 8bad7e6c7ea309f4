"""The totals of `bayplan top`, from the rows that a service records."""

from msgspec.structs import replace

from bayplan.cli.top.data import top_data
from bayplan.cli.top.reading import NodeUsage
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
