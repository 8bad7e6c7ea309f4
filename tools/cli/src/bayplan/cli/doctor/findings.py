"""What a check gives, and how it is shown."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

from rich.console import RenderableType
from rich.text import Text

from bayplan.cli.output import printable, table

Check = Literal[
    "kubelet-folders",
    "kubelet-policies",
    "reserved-cpus",
    "nri",
    "cdi",
    "api-server",
    "dra-api",
    "crds",
    "rbac",
    "informer",
    "services",
    "redis",
    "collector",
]
Level = Literal["ok", "skipped", "warning", "fault"]
"""A fault breaks something that is deployed. A warning is a feature that is off, or a risk."""

NODES_SHOWN = 3
_STYLES = {"ok": "green", "skipped": "dim", "warning": "yellow", "fault": "bold red"}


@dataclass(frozen=True)
class Finding:
    check: Check
    level: Level
    message: str
    fix: str = ""
    nodes: tuple[str, ...] = ()


def fault_if(needed: bool) -> Level:
    return "fault" if needed else "warning"


def collate(findings: Iterable[Finding]) -> list[Finding]:
    """In the order of the checks, with what many nodes have in common said once."""
    nodes_of: defaultdict[Finding, set[str]] = defaultdict(set)
    for finding in findings:
        nodes_of[replace(finding, nodes=())].update(finding.nodes)
    merged = [replace(finding, nodes=tuple(sorted(nodes))) for finding, nodes in nodes_of.items()]
    done = {finding.check for finding in merged if finding.level != "skipped"}
    kept = [each for each in merged if each.level != "skipped" or each.check not in done]
    return sorted(kept, key=lambda finding: get_args(Check).index(finding.check))


def findings_view(findings: Sequence[Finding], wide: bool) -> Iterator[RenderableType]:
    def detail(finding: Finding) -> Text:
        shown = finding.nodes if wide else finding.nodes[:NODES_SHOWN]
        hidden = len(finding.nodes) - len(shown)
        where = ", ".join(shown) + f" and {hidden} more" * bool(hidden)
        text = Text(printable(f"{where}: {finding.message}" if where else finding.message))
        return text + Text(f"\nFix: {printable(finding.fix)}", "cyan") if finding.fix else text

    rows = [(each.check, Text(each.level, _STYLES[each.level]), detail(each)) for each in findings]
    yield table(["CHECK", "RESULT", "DETAIL"], rows)
    counts = Counter(finding.level for finding in findings)
    levels: tuple[Level, ...] = ("fault", "warning")
    yield Text("\n" + ", ".join(f"{counts[n]} {n}{'s' * (counts[n] != 1)}" for n in levels), "bold")
