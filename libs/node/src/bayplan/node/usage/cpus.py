"""How busy exclusive CPUs are. Nothing else runs on them, so the kernel's totals tell."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from bayplan.api.report.v1.placements_pb2 import PlacementsReport
from bayplan.api.report.v1.report_pb2 import Report
from bayplan.common.cpulist import format_cpulist
from bayplan.common.reports.view import usage_file
from bayplan.common.reports.writer import Reporter
from bayplan.node.usage.recorder import recording
from bayplan.node.usage.records import CPU, SAMPLE_SECONDS, HolderUsage

STAT = Path("/proc/stat")
"""A pod's own /proc has the whole machine's figures."""


class Ticks(NamedTuple):
    """One CPU's time since the boot."""

    working: int
    total: int


async def record_cpu_usage(reporter: Reporter, run_dir: Path) -> None:
    """Follows the ORM's report, and sleeps while no container has exclusive CPUs."""

    def holds_cpus(report: Report | None) -> bool:
        return bool(report and any(cpu_usage(report.placements, {}, {})))

    await reporter.leading.until(bool)
    with recording(usage_file(run_dir, "orm")) as recorder:
        after: Mapping[int, Ticks] = {}
        while True:
            if not holds_cpus(await reporter.report.until(lambda report: report is not None)):
                recorder.record(())
                after = {}
            report = await reporter.report.until(holds_cpus) or Report()
            before, after = after, parse_stat(STAT.read_text())
            recorder.record(cpu_usage(report.placements, before, after))
            await asyncio.sleep(SAMPLE_SECONDS)


def parse_stat(text: str) -> dict[int, Ticks]:
    ticks = {}
    for line in text.splitlines()[1:]:
        name, *fields = line.split(maxsplit=9)
        if not name.startswith("cpu"):
            break
        user, nice, system, idle, waiting, hard, soft, stolen = map(int, fields[:8])
        working = user + nice + system + hard + soft
        ticks[int(name[3:])] = Ticks(working, working + idle + waiting + stolen)
    return ticks


def cpu_usage(
    placements: PlacementsReport, before: Mapping[int, Ticks], after: Mapping[int, Ticks]
) -> Iterator[HolderUsage]:
    for placed in placements.pods if placements.mode != "observe" else ():
        for container in placed.containers:
            if placed.admitted and container.cpus and not container.init:
                yield HolderUsage(
                    namespace=placed.pod.namespace,
                    pod=placed.pod.name,
                    uid=placed.pod.uid,
                    container=container.name,
                    resource=CPU,
                    id=format_cpulist(container.cpus),
                    amount=len(container.cpus),
                    busy=_busy(container.cpus, before, after),
                )


def _busy(
    cpus: Iterable[int], before: Mapping[int, Ticks], after: Mapping[int, Ticks]
) -> float | None:
    spans = [(before[cpu], after[cpu]) for cpu in cpus if cpu in before and cpu in after]
    total = sum(new.total - old.total for old, new in spans)
    working = sum(new.working - old.working for old, new in spans)
    return min(working / total, 1.0) if total > 0 else None
