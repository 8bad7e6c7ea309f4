"""A NodeMetric's arithmetic, and the bounds on the history behind it."""

import msgspec
import pytest

from bayplan.common.kube.objects import Pod
from bayplan.informer import PodMeta
from bayplan.informer.usage.classes import priority_of, qos_of
from bayplan.informer.usage.history import MAX_POD_SAMPLES, History, Sample, Usage, encode_history
from bayplan.informer.usage.status import CollectPolicy, metric_status, reclaimable

GI, DAY = 1 << 30, 24 * 3600
NOTHING = Usage(0, 0)


def pod(uid="a", *, priority=None, requests=None, **metadata):
    metadata = {"uid": uid, "creationTimestamp": "1970-01-01T00:00:00Z", **metadata}
    containers = [{"name": "main", "resources": {"requests": requests or {}}}]
    found = {"metadata": metadata, "spec": {"priority": priority, "containers": containers}}
    return PodMeta(msgspec.convert(found, Pod), uid, "")


def history_of(samples, keep=1800, keep_pods=300):
    history = History(1, "node", since=0)
    for sample in samples:
        history.record(sample, sample.pods.keys(), keep=keep, keep_pods=keep_pods)
    return history


def test_percentiles_and_means_cover_their_own_windows():
    samples = [Sample(n * 6, Usage(n, n), NOTHING, {}) for n in range(1, 101)]
    status = metric_status(history_of(samples), CollectPolicy.from_spec({}), [])["nodeMetric"]
    five, ten, thirty = (
        {name: value.get("resources", {}).get("cpu") for name, value in window["usage"].items()}
        for window in status["aggregatedNodeUsages"]
    )
    assert ten == {"avg": "50m", "p50": "50m", "p90": "90m", "p95": "95m", "p99": "99m"}
    assert (five["p50"], status["nodeUsage"]["resources"]["cpu"]) == ("74m", "75m")
    assert set(thirty.values()) == {None}, "the samples span under half of it"


def test_what_is_reclaimable_is_the_request_less_the_peak_however_large():
    pods = [pod(requests={"cpu": "8", "memory": "512Gi"})]
    used = {"a": Usage(2000, 300 * GI)}
    history = history_of(Sample(2 * DAY + 60 * n, NOTHING, NOTHING, used) for n in range(30))
    spare = reclaimable(history, pods, now=2 * DAY)
    # A peak is 1.1 times the upper edge of a bucket that is about 5% wide.
    assert 1.1 <= (8000 - spare.millicores) / 2000 <= 1.19
    assert 1.1 <= (512 * GI - spare.memory_bytes) / (300 * GI) <= 1.16
    assert reclaimable(history, pods, now=DAY - 1) == NOTHING, "a young pod's peak is unknown"


def test_the_systems_peak_is_not_reclaimable():
    sample = Sample(2 * DAY, NOTHING, Usage(8000, 0), {"a": Usage(100, 0)})
    pods = [pod(requests={"cpu": "8"})]
    assert reclaimable(history_of([sample]), pods, now=2 * DAY).millicores == 0


def test_a_history_does_not_grow_with_the_pods_that_have_come_and_gone():
    def size_after(lifecycles):
        samples = (
            Sample(10 * n, NOTHING, NOTHING, {f"{n:036}": Usage(1, 1)}) for n in range(lifecycles)
        )
        return len(encode_history(history_of(samples)))

    assert size_after(5000) <= size_after(1000) * 1.05


def test_a_long_window_cannot_keep_every_pods_samples():
    pods = {str(n): NOTHING for n in range(1000)}
    history = history_of((Sample(n, NOTHING, NOTHING, pods) for n in range(50)), DAY, DAY)
    assert 0 < sum(len(each.pods or ()) for each in history.samples) <= MAX_POD_SAMPLES


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ("BE", "koord-batch")),
        ({"requests": {"cpu": "1"}}, ("LS", "koord-prod")),
        ({"priority": 7500, "labels": {"koordinator.sh/qosClass": "LSE"}}, ("LSE", "koord-mid")),
        (
            {"priority": 9000, "labels": {"koordinator.sh/priority-class": "koord-free"}},
            ("BE", "koord-free"),
        ),
    ],
)
def test_a_pods_classes(fields, expected):
    found = pod(**fields).pod
    assert (qos_of(found), priority_of(found)) == expected


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({"reportIntervalSeconds": "soon"}, "reportIntervalSeconds"),
        ({"nodeAggregatePolicy": {"durations": ["weekly"]}}, "weekly"),
        ({"nodeAggregatePolicy": {"durations": [f"{n}m" for n in range(1, 18)]}}, "limit is 16"),
    ],
)
def test_a_policy_that_cannot_be_used_says_why(policy, message):
    with pytest.raises(ValueError, match=message):
        CollectPolicy.from_spec({"metricCollectPolicy": policy})
