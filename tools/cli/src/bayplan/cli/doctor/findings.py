"""What a check gives, and how it is shown."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

from rich.console import RenderableType
from rich.text import Text

from bayplan.cli.output import counted, printable, some, table

Check = Literal[
    "nodes",
    "kubelet-folders",
    "kubelet-policies",
    "reserved-cpus",
    "nri",
    "required-plugins",
    "cdi",
    "api-server",
    "dra-api",
    "crds",
    "topology-writers",
    "rbac",
    "confinement",
    "informer",
    "services",
    "pods",
    "doors",
    "redis",
    "collector",
]
Level = Literal["ok", "skipped", "warning", "fault"]
"""A fault breaks what is deployed. A warning is a risk, or a pod's or device's trouble."""

NODES_SHOWN = 3
FINDINGS_OF_A_KIND = 5
_STYLES = {"ok": "green", "skipped": "dim", "warning": "yellow", "fault": "bold red"}


@dataclass(frozen=True)
class Finding:
    """The result of one check, with a fix if something is wrong."""

    check: Check
    level: Level
    message: str
    fix: str = ""
    nodes: tuple[str, ...] = ()
    kind: str = ""
    """For an item of the attention list."""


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
        where = some(finding.nodes, None if wide else NODES_SHOWN)
        text = Text(printable(f"{where}: {finding.message}" if where else finding.message))
        fix = "\n".join(map(printable, finding.fix.splitlines()))
        return text + Text(f"\nFix: {fix}", "cyan") if fix else text

    rows, seen, totals = [], Counter[str](), Counter(each.kind for each in findings)
    for each in findings:
        seen[each.kind] += 1
        result = Text(each.level, _STYLES[each.level])
        if wide or not each.kind or seen[each.kind] <= FINDINGS_OF_A_KIND:
            rows.append((each.check, result, detail(each)))
        elif seen[each.kind] == FINDINGS_OF_A_KIND + 1:
            more = f"and {totals[each.kind] - FINDINGS_OF_A_KIND} more {printable(each.kind)}"
            rows.append((each.check, result, Text(f"{more}, which -o wide lists")))
    yield table(["CHECK", "RESULT", "DETAIL"], rows)
    counts = Counter(finding.level for finding in findings)
    summary = f"{counted(counts['fault'], 'fault')}, {counted(counts['warning'], 'warning')}"
    yield Text(f"\n{summary}", "bold")
