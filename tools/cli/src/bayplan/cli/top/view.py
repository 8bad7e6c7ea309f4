"""Usage as tables for a person. No I/O."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.text import Text

from bayplan.cli.output import printable, table
from bayplan.common.kube.client import Json
from bayplan.common.quantity import format_bytes
from bayplan.node.usage.records import CPU

UNKNOWN = "-"


def top_view(
    data: Json,
    caveats: Sequence[str],
    *,
    by_namespace: bool,
    wide: bool = False,
    namespace: str | None = None,
) -> Iterator[RenderableType]:
    if not data["holders"]:
        where = f" in namespace {printable(namespace)}" if namespace else ""
        yield Text("No figures." if caveats else f"No pod{where} holds a GPU or exclusive CPUs.")
    elif by_namespace:
        headings = "NAMESPACE", "PODS", "GPUS", "BUSY", "IDLE", "GPU MEMORY", "CPUS", "BUSY", "IDLE"
        yield table(headings, map(_namespace_row, data["namespaces"]))
    else:
        columns = "POD", "CONTAINER", "NODE", "HOLDS", "GPU MEMORY", "BUSY", "IDLE FOR"
        yield table(columns, (_holder_row(each, wide) for each in data["holders"]))
    notes = [
        f"{each['node']}: {each['count']} free of {each['resource']} are stranded, with no free "
        "CPUs beside them"
        for each in data["stranded"]
    ]
    notes += dict.fromkeys(
        f"{each['node']}: {each['id']} is not measured: {each['unmeasured']}"
        for each in data["holders"]
        if each["unmeasured"]
    )
    if notes or caveats:
        yield Text()
    for note in [*notes, *caveats]:
        yield Text(printable(note), style="yellow")


def _holder_row(holder: Json, wide: bool) -> list[str]:
    id_, is_cpu = holder["id"], holder["resource"] == CPU
    # Eight digits of a UUID tell a node's cards apart, and `cordon` takes such a prefix.
    short = id_[:12] if id_.startswith(("GPU-", "MIG-")) and not wide else id_
    names = (name if wide else name.rpartition("/")[2] for name in holder["resource"].split(","))
    return [
        f"{holder['namespace']}/{holder['pod']}",
        holder["container"],
        holder["node"],
        f"CPUs {id_}" if is_cpu else f"{', '.join(names)} {short}",
        "" if is_cpu else _memory(holder["memory_used_bytes"], holder["memory_bytes"]),
        UNKNOWN if holder["busy"] is None else f"{holder['busy']:.0%}",
        "" if holder["idle_seconds"] is None else _duration(holder["idle_seconds"]),
    ]


def _namespace_row(totals: Json) -> list[str]:
    def figures(*keys: str) -> list[str]:
        return [UNKNOWN if totals[key] is None else f"{round(totals[key], 2):g}" for key in keys]

    memory = _memory(totals["gpu_memory_used_bytes"], totals["gpu_memory_bytes"])
    return [
        totals["namespace"],
        *figures("pods", "gpus", "gpus_busy", "gpus_idle"),
        memory if totals["gpus"] else UNKNOWN,
        *figures("cpus", "cpus_busy", "cpus_idle"),
    ]


def _memory(used: int | None, given: int | None) -> str:
    shown = UNKNOWN if used is None else format_bytes(used)
    return shown if given is None else f"{shown} of {format_bytes(given)}"


def _duration(seconds: int) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size}{unit}"
    return f"{seconds}s"
