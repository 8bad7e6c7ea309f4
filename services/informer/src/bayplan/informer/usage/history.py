"""Samples of a node's usage, and the long-run models fed from them. This is a stored format."""

import math
from collections.abc import Collection, Sequence
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct, field

MAX_SAMPLES = 4320
MAX_POD_SAMPLES = 32768
"""Over all pods. With MAX_SAMPLES, this bounds a history whatever its NodeMetric asks for."""
MAX_MODELS = 2048
FEED_SECONDS = 60.0
IDLE_MODEL_SECONDS = 1800.0
SYSTEM_MODEL, PROD_MODEL = "system", "prod"
_GROWTH = 1.05
_NEGLIGIBLE = 1e-4

Amount = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
Time = Annotated[float, Meta(ge=0, le=1e11)]
Histogram = dict[Annotated[int, Meta(ge=0, le=1024)], Annotated[float, Meta(gt=0, le=1e9)]]
"""Weights by bucket. Only the buckets in use are kept, so there is no ceiling to saturate."""


class Usage(Struct, array_like=True, frozen=True, gc=False):
    """An amount of CPU and of memory."""

    millicores: Amount
    memory_bytes: Amount


class Sample(Struct, array_like=True, gc=False):
    """What a node, its system and its pods used at one moment."""

    time: Time
    node: Usage
    system: Usage
    pods: dict[str, Usage] | None
    """By UID. Dropped once the sample is too old for the pods' means."""


class _Scale(NamedTuple):
    first_bucket: float
    half_life: float
    peak_percentile: float

    def add(self, histogram: Histogram, amount: int, elapsed: float) -> Histogram:
        decay = 0.5 ** (elapsed / self.half_life)
        kept = {
            k: weight * decay for k, weight in histogram.items() if weight * decay > _NEGLIGIBLE
        }
        bucket = int(math.log(amount * (_GROWTH - 1) / self.first_bucket + 1, _GROWTH))
        kept[bucket] = kept.get(bucket, 0) + 1
        return kept

    def peak(self, histogram: Histogram) -> int:
        """The upper edge of the percentile's bucket, and a tenth more."""
        left = sum(histogram.values()) * self.peak_percentile
        for bucket, weight in sorted(histogram.items()):
            if (left := left - weight) <= 0:
                return int(1.1 * self.first_bucket * (_GROWTH ** (bucket + 1) - 1) / (_GROWTH - 1))
        return 0


_CPU = _Scale(first_bucket=25, half_life=12 * 3600, peak_percentile=0.95)
_MEMORY = _Scale(first_bucket=5 << 20, half_life=24 * 3600, peak_percentile=0.98)


class Model(Struct, array_like=True, gc=False):
    """Decaying histograms of one pod's usage, one class's, or the system's."""

    updated: Time
    cpu: Histogram = field(default_factory=dict)
    memory: Histogram = field(default_factory=dict)

    def add(self, now: float, usage: Usage) -> None:
        elapsed, self.updated = max(now - self.updated, 0), now
        self.cpu = _CPU.add(self.cpu, usage.millicores, elapsed)
        self.memory = _MEMORY.add(self.memory, usage.memory_bytes, elapsed)

    @property
    def peak(self) -> Usage:
        return Usage(_CPU.peak(self.cpu), _MEMORY.peak(self.memory))


class History(Struct):
    """One node's recent samples, and its long-run models by pod UID or by name."""

    version: Literal[1]
    node_uid: str
    since: Time
    samples: Annotated[list[Sample], Meta(max_length=MAX_SAMPLES)] = field(default_factory=list)
    models: Annotated[dict[str, Model], Meta(max_length=MAX_MODELS)] = field(default_factory=dict)

    def record(
        self, sample: Sample, prod_pods: Collection[str], *, keep: float, keep_pods: float
    ) -> None:
        """Keeps `keep` seconds of the node's samples, and `keep_pods` seconds of the pods'."""
        now = sample.time
        # Samples from the future are those of a replica whose clock is ahead, or was.
        kept = [each for each in self.samples if now - keep <= each.time <= now]
        self.samples = [*kept, sample][-MAX_SAMPLES:]
        room = MAX_POD_SAMPLES
        for each in reversed(self.samples):
            room -= len(each.pods or ())
            if room < 0 or each.time < now - keep_pods:
                each.pods = None
        system = self.models.get(SYSTEM_MODEL)
        if system is None or abs(now - system.updated) >= FEED_SECONDS:
            self._feed(sample, prod_pods)

    def within(self, seconds: float) -> list[Sample]:
        return [each for each in self.samples if each.time >= self.samples[-1].time - seconds]

    def _feed(self, sample: Sample, prod_pods: Collection[str]) -> None:
        prod = {uid: usage for uid, usage in (sample.pods or {}).items() if uid in prod_pods}
        idle_since = sample.time - IDLE_MODEL_SECONDS
        self.models = {k: model for k, model in self.models.items() if model.updated >= idle_since}
        fed = {SYSTEM_MODEL: sample.system, PROD_MODEL: total(list(prod.values())), **prod}
        for name, usage in fed.items():
            if name in self.models or len(self.models) < MAX_MODELS:
                self.models.setdefault(name, Model(sample.time)).add(sample.time, usage)


def total(usages: Sequence[Usage]) -> Usage:
    return Usage(sum(u.millicores for u in usages), sum(u.memory_bytes for u in usages))


def less(whole: Usage, part: Usage) -> Usage:
    """Never below zero."""
    return Usage(
        max(whole.millicores - part.millicores, 0), max(whole.memory_bytes - part.memory_bytes, 0)
    )


def encode_history(history: History) -> bytes:
    return msgspec.msgpack.encode(history)


def decode_history(content: bytes) -> History | None:
    """None for what is damaged, or of a format that this version does not know."""
    try:
        return msgspec.msgpack.decode(content, type=History)
    except (msgspec.MsgspecError, RecursionError, UnicodeDecodeError):
        return None
