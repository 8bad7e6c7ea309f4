"""An explanation, for people."""

from collections.abc import Iterable, Iterator

from rich.console import RenderableType
from rich.padding import Padding
from rich.text import Text

from bayplan.cli.explain.story import ExplainedContainer, ExplainedDevice, Explanation
from bayplan.cli.output import printable, table
from bayplan.common.cpulist import format_cpulist

LABEL_WIDTH = 10


def explanation_view(story: Explanation) -> Iterator[RenderableType]:
    yield Text.assemble(
        (printable(f"Pod {story.namespace}/{story.name}"), "bold"),
        printable(f" on {story.node}: " if story.node else ", on no node yet: "),
        (printable(story.state), "bold red" if story.obstacles else "green"),
    )
    yield from _rows(
        {
            "Policy": [story.topology_policy],
            "Decision": [story.decision],
            "In the way": story.obstacles,
            "Would fit": story.would_fit,
            "Note": story.caveats,
        }
    )
    for container in story.containers:
        kind = "Init container" if container.init else "Container"
        yield Text(f"\n{kind} {printable(container.name)}", "bold")
        asked = [", ".join(f"{name} {amount}" for name, amount in container.requests.items())]
        asked += [f"claim {claim}" for claim in container.claims]
        yield from _rows(
            {
                "Asked for": asked,
                "Got": _got(container, started=not story.obstacles and story.state == "Running"),
                "Because": container.reasons,
                "Not chosen": [
                    f"{_nodes(each.numa_nodes)}: {each.reason}" for each in container.alternatives
                ],
            }
        )
    yield Text(f"\nTrace id: {story.trace_id or 'unknown, as this node cannot tell its UID'}")


def _rows(sections: dict[str, list[str]]) -> Iterator[RenderableType]:
    rows = [
        (Text("" if index else label, "dim") + " " * (LABEL_WIDTH - len(label)), line)
        for label, lines in sections.items()
        for index, line in enumerate(filter(None, lines))
    ]
    if rows:
        yield Padding(table(["", ""], rows), (0, 0, 0, 2), expand=False)


def _got(container: ExplainedContainer, *, started: bool) -> list[str]:
    got = []
    if container.cpus:
        got.append(
            f"exclusive CPU{'s' * (len(container.cpus) > 1)} {format_cpulist(container.cpus)}"
        )
    elif started:
        got.append("shared CPUs")
    if container.memory_nodes:
        got.append(f"memory on {_nodes(container.memory_nodes)}")
    return got + [_device(device) for device in container.devices] or ["nothing of its own"]


def _device(device: ExplainedDevice) -> str:
    text = f"{device.resource} {device.id}"
    text += f" on {_nodes(device.numa_nodes)}" * bool(device.numa_nodes)
    text += f", through claim {device.claim}" * bool(device.claim)
    return text + f"; UNHEALTHY: {device.problem}" * bool(device.problem)


def _nodes(ids: Iterable[int]) -> str:
    listed = list(ids)
    return f"NUMA node{'s' * (len(listed) > 1)} {format_cpulist(listed)}"
