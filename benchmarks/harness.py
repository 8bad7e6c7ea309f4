"""What the benchmarks share: the form of a result, and ways to measure a process."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    generic_device_plugin: Path | None = None
    """The peer's binary. Without it, the rows that compare with it are left out."""
    dra_example_driver: Path | None = None
    """Likewise, for dra-example-kubeletplugin from kubernetes-sigs/dra-example-driver."""
    dra_driver_cpu: Path | None = None
    """Likewise, for dracpu from kubernetes-sigs/dra-driver-cpu."""
    dranet: Path | None = None
    """Likewise, for dranet from kubernetes-sigs/dranet."""
    quick: bool = False
    """Few samples and small sizes: shows that a benchmark runs, and nothing about speed."""


@dataclass(frozen=True, kw_only=True)
class Result:
    """The target bounds measured / baseline, or the measurement itself if there is no baseline."""

    name: str
    measured: float
    unit: str
    baseline: float | None = None
    baseline_name: str = ""
    at_most: float | None = None
    at_least: float | None = None

    @property
    def figure(self) -> float:
        if self.baseline is None:
            return self.measured
        if self.baseline == 0:
            return math.inf if self.measured else 1.0
        return self.measured / self.baseline

    @property
    def met(self) -> bool | None:
        if self.at_most is not None:
            return self.figure <= self.at_most
        return None if self.at_least is None else self.figure >= self.at_least


def percentile(samples: Sequence[float], percent: float) -> float:
    """By nearest rank."""
    return sorted(samples)[max(math.ceil(len(samples) * percent / 100) - 1, 0)]


def memory_mib(pid: int, kind: str = "Rss") -> float:
    """`kind` is Rss, Pss or Anonymous."""
    rollup = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in rollup if line.startswith(f"{kind}:")) / 1024


def cpu_seconds(pid: int) -> float:
    """Time on a CPU, over the threads that are alive, to the nanosecond."""
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9
