"""Where reports are found, and what a reader knows about one."""

from dataclasses import dataclass
from pathlib import Path

from bayplan.api.report.v1 import types_pb2
from bayplan.api.report.v1.report_pb2 import Report

NODE_SERVICES = ("device-plugin", "dra-driver", "orm", "podresources")

NOT_DEPLOYED = types_pb2.FRESHNESS_NOT_DEPLOYED
STALE = types_pb2.FRESHNESS_STALE
FRESH = types_pb2.FRESHNESS_FRESH

FORGET_AFTER_SECONDS = 600
"""A service that has been gone this long counts as not deployed."""


@dataclass(frozen=True)
class ReportView:
    """A stale view keeps the last report that was seen, if any was."""

    freshness: types_pb2.Freshness.ValueType = NOT_DEPLOYED
    report: Report | None = None


def report_socket(run_dir: Path, service: str) -> Path:
    return run_dir / service / "report.sock"


def epoch_file(run_dir: Path, service: str) -> Path:
    """Outlasts the service's restarts. Only its --cleanup removes it."""
    return run_dir / service / "epoch"


def usage_file(run_dir: Path, service: str) -> Path:
    """Holds the service's latest sample of usage, which changes too often to be in its report."""
    return run_dir / service / "usage.json"


def revision_of(report: Report) -> tuple[int, int]:
    """Comparable: a later report of the same service and node has a greater one."""
    return report.revision.epoch, report.revision.counter
