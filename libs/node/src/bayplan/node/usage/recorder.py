"""Keeps a service's latest sample of usage: in a file for `bayplan top`, and as metrics."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace
from prometheus_client import REGISTRY
from prometheus_client.metrics_core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from bayplan.common.files import write_atomically
from bayplan.node.usage.records import HolderUsage, ServiceUsage

IDLE_BELOW = 0.02
"""An exclusive CPU with nothing to do still serves the kernel's timers."""
_LABELS = ("namespace", "pod", "container", "resource", "id")
_METRICS = {
    "bayplan_container_gpu_memory_limit_bytes": ("memory_bytes", "Its share of a GPU, or all."),
    "bayplan_container_gpu_memory_used_bytes": ("memory_used_bytes", "The GPU memory it uses."),
    "bayplan_container_busy_ratio": ("busy", "How busy it keeps its GPU or exclusive CPUs."),
    "bayplan_container_idle_since_timestamp_seconds": ("idle_since", "Since when they are idle."),
}


class UsageRecorder(Collector):
    """Adds to each sample how long its holder has been idle, also across a restart."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._usage = ServiceUsage()
        with suppress(OSError, msgspec.DecodeError):
            self._usage = msgspec.json.decode(file.read_bytes(), type=ServiceUsage)
        self._awaited = _idle_times(self._usage)
        """From before a restart. The first samples come before the service knows its holders."""

    def record(self, holders: Iterable[HolderUsage]) -> None:
        now = time.time()
        idle = _idle_times(self._usage)

        def timed(usage: HolderUsage) -> HolderUsage:
            since = self._awaited.pop(_identity(usage), idle.get(_identity(usage)))
            if usage.busy is not None:
                since = (since or now) if usage.busy < IDLE_BELOW else None
            return replace(usage, idle_since=since)

        self._usage = ServiceUsage(measured_at=now, holders=tuple(map(timed, holders)))
        write_atomically(self._file, msgspec.json.encode(self._usage), durable=False)

    def collect(self) -> Iterator[Metric]:
        for name, (field, meaning) in _METRICS.items():
            family = GaugeMetricFamily(name, meaning, labels=_LABELS)
            for usage in self._usage.holders:
                if (value := getattr(usage, field)) is not None:
                    family.add_metric([getattr(usage, label) for label in _LABELS], value)
            yield family

    def describe(self) -> Iterable[Metric]:
        """Claims no names, since a program may run several services in one process."""
        return ()


@contextmanager
def recording(file: Path) -> Iterator[UsageRecorder]:
    recorder = UsageRecorder(file)
    REGISTRY.register(recorder)
    try:
        yield recorder
    finally:
        REGISTRY.unregister(recorder)


def _idle_times(usage: ServiceUsage) -> dict[tuple[str, ...], float | None]:
    return {_identity(each): each.idle_since for each in usage.holders}


def _identity(usage: HolderUsage) -> tuple[str, ...]:
    return usage.uid, usage.container, usage.resource, usage.id
