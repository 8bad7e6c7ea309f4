"""Kubelet's statistics, as a sample."""

from collections.abc import Collection
from typing import Annotated

from msgspec import Meta, field

from bayplan.common.kube.objects import Fields
from bayplan.informer.usage.history import Sample, Usage, less, total

SUMMARY_PATH = "/stats/summary?only_cpu_and_memory=true"
# A petabyte, or a million cores: sums of thousands of these still fit a stored amount.
_Figure = Annotated[int, Meta(ge=0, le=1 << 50)]


class _Cpu(Fields, frozen=True):
    usage_nano_cores: _Figure | None = None


class _Memory(Fields, frozen=True):
    usage_bytes: _Figure | None = None
    working_set_bytes: _Figure | None = None
    rss_bytes: _Figure | None = None


class _PodRef(Fields, frozen=True):
    uid: str = ""


class _Stats(Fields, frozen=True):
    pod_ref: _PodRef = field(default_factory=_PodRef)
    cpu: _Cpu | None = None
    memory: _Memory | None = None


class Summary(Fields, frozen=True):
    """The CPU and memory figures of kubelet's /stats/summary."""

    node: _Stats
    pods: list[_Stats] | None = None


def sample_of(
    summary: Summary, now: float, pod_uids: Collection[str], *, with_page_cache: bool
) -> Sample | None:
    """None until kubelet has measured the node. Pods that it has not measured are left out."""

    def usage(stats: _Stats) -> Usage | None:
        if stats.cpu is None or stats.cpu.usage_nano_cores is None or stats.memory is None:
            return None
        memory = stats.memory
        without_cache = memory.working_set_bytes if stats is summary.node else memory.rss_bytes
        size = memory.usage_bytes if with_page_cache else without_cache
        return None if size is None else Usage(stats.cpu.usage_nano_cores // 10**6, size)

    if (node := usage(summary.node)) is None:
        return None
    measured = {stats.pod_ref.uid: usage(stats) for stats in summary.pods or ()}
    # Keyed by the caller's strings, so that the samples share them.
    pods = {uid: found for uid in pod_uids if (found := measured.get(uid))}
    return Sample(now, node, less(node, total(list(pods.values()))), pods)
