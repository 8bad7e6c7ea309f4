"""A NodeMetric: what its spec asks for, and the status that answers it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import msgspec

from bayplan.common.flags import parse_interval
from bayplan.common.kube.client import Json
from bayplan.common.kube.objects import Fields, Pod
from bayplan.common.quantity import millis, units
from bayplan.informer.objects import PodMeta
from bayplan.informer.usage.classes import PROD, priority_of, qos_of
from bayplan.informer.usage.history import PROD_MODEL, SYSTEM_MODEL, History, Usage, less, total

MIN_REPORT_SECONDS = 30
MAX_WINDOW_SECONDS = 12 * 3600
MAX_WINDOWS = 16
COLD_START_SECONDS = 24 * 3600


class _Aggregation(Fields, frozen=True):
    durations: tuple[str, ...] = ("5m0s", "10m0s", "30m0s")


class _CollectPolicy(Fields, frozen=True):
    aggregate_duration_seconds: int = 300
    report_interval_seconds: int = 60
    node_aggregate_policy: _Aggregation = msgspec.field(default_factory=_Aggregation)
    node_memory_collect_policy: str = ""


@dataclass(frozen=True)
class CollectPolicy:
    """What a NodeMetric's spec asks for, in seconds and within the informer's limits."""

    mean_over: float
    report_every: float
    windows: dict[str, float]
    """Seconds, by the spec's own text."""
    with_page_cache: bool

    @classmethod
    def from_spec(cls, spec: Json) -> "CollectPolicy":
        """Raises ValueError, naming what is wrong."""
        try:
            given = msgspec.convert(spec.get("metricCollectPolicy") or {}, _CollectPolicy)
        except msgspec.ValidationError as error:
            raise ValueError(str(error)) from None
        windows = {text: parse_interval(text) for text in given.node_aggregate_policy.durations}
        if len(windows) > MAX_WINDOWS:
            raise ValueError(f"it has {len(windows)} durations; the limit is {MAX_WINDOWS}")
        return cls(
            mean_over=min(max(given.aggregate_duration_seconds, 1), MAX_WINDOW_SECONDS),
            report_every=max(given.report_interval_seconds, MIN_REPORT_SECONDS),
            windows=windows,
            with_page_cache=given.node_memory_collect_policy == "usageWithPageCache",
        )

    @property
    def longest(self) -> float:
        return min(max([self.mean_over, *self.windows.values()]), MAX_WINDOW_SECONDS)


def prod_pods(pods: Sequence[PodMeta]) -> dict[str, Pod]:
    """By UID: those of the top priority that are neither terminating nor finished."""
    return {
        meta.uid: meta.pod
        for meta in pods
        if priority_of(meta.pod) == PROD
        and not (meta.pod.finished or meta.pod.metadata.deletion_timestamp)
    }


def metric_status(history: History, policy: CollectPolicy, pods: Sequence[PodMeta]) -> Json:
    """As of the history's last sample."""
    now, recent = history.samples[-1].time, history.within(policy.mean_over)
    node_windows, system_windows = [], []
    for duration, seconds in policy.windows.items():
        samples = history.within(seconds)
        if now - samples[0].time < seconds / 2:
            samples = []
        node_windows.append(_percentiles(duration, [each.node for each in samples]))
        system_windows.append(_percentiles(duration, [each.system for each in samples]))
    return {
        "updateTime": datetime.fromtimestamp(now, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "nodeMetric": {
            "nodeUsage": _resources(_mean([each.node for each in recent])),
            "systemUsage": _resources(_mean([each.system for each in recent])),
            "aggregatedNodeUsages": node_windows,
            "aggregatedSystemUsages": system_windows,
        },
        "podsMetric": [
            {
                **meta.pod.key._asdict(),
                "podUsage": _resources(_mean(usages)),
                "priority": priority_of(meta.pod),
                "qos": qos_of(meta.pod),
            }
            for meta in pods
            if (usages := [s.pods[meta.uid] for s in recent if s.pods and meta.uid in s.pods])
        ],
        "prodReclaimableMetric": {"resource": _resources(reclaimable(history, pods, now))},
    }


def reclaimable(history: History, pods: Sequence[PodMeta], now: float) -> Usage:
    """What prod pods ask for and will not use: the lesser of a per-pod and a whole-class view."""
    models, prod = history.models, prod_pods(pods)
    requests = {uid: _requests(pod) for uid, pod in prod.items()}
    settled = [
        less(requests[uid], models[uid].peak)
        for uid, pod in prod.items()
        if uid in models and _age(pod, now) > COLD_START_SECONDS
    ]
    if not settled or not {PROD_MODEL, SYSTEM_MODEL} <= models.keys():
        return Usage(0, 0)
    peaks = total([models[PROD_MODEL].peak, models[SYSTEM_MODEL].peak])
    by_pod, by_class = total(settled), less(total(list(requests.values())), peaks)
    return Usage(
        min(by_pod.millicores, by_class.millicores), min(by_pod.memory_bytes, by_class.memory_bytes)
    )


def _age(pod: Pod, now: float) -> float:
    try:
        return now - datetime.fromisoformat(pod.metadata.creation_timestamp or "").timestamp()
    except ValueError:
        return 0


def _requests(pod: Pod) -> Usage:
    """What it asks for once its ordinary init containers have finished."""
    containers = pod.lasting_containers
    whole = pod.spec.resources.requests if pod.spec.resources else {}
    cpu, memory = (
        [whole[name]] if name in whole else [c.resources.requested.get(name, 0) for c in containers]
        for name in ("cpu", "memory")
    )
    return Usage(sum(map(millis, cpu)), sum(map(units, memory)))


def _mean(usages: Sequence[Usage]) -> Usage:
    whole = total(usages)
    return Usage(whole.millicores // len(usages), whole.memory_bytes // len(usages))


def _percentiles(duration: str, usages: Sequence[Usage]) -> Json:
    cpu, memory = sorted(u.millicores for u in usages), sorted(u.memory_bytes for u in usages)
    figures = {"avg": _resources(_mean(usages)) if usages else {}}
    for percent in (50, 90, 95, 99):
        index = max(math.floor(len(usages) * percent / 100) - 1, 0)
        figures[f"p{percent}"] = _resources(Usage(cpu[index], memory[index])) if usages else {}
    return {"duration": duration, "usage": figures}


def _resources(usage: Usage) -> Json:
    return {"resources": {"cpu": f"{usage.millicores}m", "memory": str(usage.memory_bytes)}}
