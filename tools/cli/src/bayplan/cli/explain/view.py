"""An explanation, for people."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rich.console import RenderableType
from rich.padding import Padding
from rich.text import Text

from bayplan.cli.cluster.fits import NodeFit, by_answer
from bayplan.cli.explain.obstacles import NumaFigures
from bayplan.cli.explain.story import ExplainedContainer, ExplainedDevice, Explanation
from bayplan.cli.output import counted, printable, some, table
from bayplan.placement.wording import numbered
from bayplan.scheduling import figure

LABEL_WIDTH = 10
ROWS_SHOWN = 12
"""Of nodes or NUMA nodes, without -o wide."""


def explanation_view(story: Explanation, wide: bool = False) -> Iterator[RenderableType]:
    if story.owner:
        yield from _workload(story)
    if story.missing_pods and story.state == "Running" and not story.attention:
        # The pods that it has are well.
        yield from _rows({"In the way": story.obstacles, "Would fit": story.would_fit})
        return
    # How its CPUs were chosen is beside the point while something else is wrong.
    on_cpus = story.state == "Refused" or not story.obstacles
    yield Text.assemble(
        (printable(f"Pod {story.namespace}/{story.name}"), "bold"),
        printable(f" on {story.node}: " if story.node else ", on no node yet: "),
        (printable(story.state), "bold red" if story.obstacles or story.attention else "green"),
    )
    yield from _rows(
        {
            "Policy": [story.topology_policy] * on_cpus,
            "Decision": [story.decision],
            "Attention": story.attention,
            "In the way": story.obstacles,
            "Would fit": story.would_fit,
            "Note": story.caveats,
        }
    )
    if any(each.name != story.node for each in story.nodes):
        yield from _fit_table(story.nodes, wide)
    if story.numa_figures:
        yield from _numa_table(story.numa_figures, wide)
    for manifest in story.manifests:
        yield Text("\nThe claim to use", "bold")
        yield Text("\n".join(f"  {printable(line)}" for line in manifest.splitlines()))
    for container in story.containers:
        shown = container if on_cpus else replace(container, reasons=[], alternatives=[])
        yield from _container(shown, started=not story.obstacles and story.state == "Running")
    yield Text(f"\nTrace id: {story.trace_id or 'unknown, as this node cannot tell its UID'}")


def _workload(story: Explanation) -> Iterator[RenderableType]:
    kind, _, name = story.owner.partition("/")
    heading = f"{kind} {story.namespace}/{name} has {counted(len(story.siblings) + 1, 'pod')}"
    yield Text(
        printable(heading + f", and lacks {story.missing_pods}" * bool(story.missing_pods)), "bold"
    )
    others = (f"{p.name} ({p.state}{f' on {p.node}' * bool(p.node)})" for p in story.siblings)
    if story.siblings and not story.missing_pods:
        yield from _rows({"Shown": [story.name], "Others": [some(others)]})
    yield ""


def _fit_table(fits: Sequence[NodeFit], wide: bool) -> Iterator[RenderableType]:
    alike = by_answer(fits)
    rows = [(some(names, None if wide else 3), answer) for answer, names in alike.items()]
    yield Padding(table(["NODE", "FITS"], rows[: None if wide else ROWS_SHOWN]), (1, 0, 0, 2))
    if not wide and (more := sum(map(len, list(alike.values())[ROWS_SHOWN:]))):
        yield Text(f"  and {counted(more, 'more node')}, which -o wide lists", "dim")


def _numa_table(figures: Sequence[NumaFigures], wide: bool) -> Iterator[RenderableType]:
    resources = list(dict.fromkeys(name for each in figures for name in each.total))
    if not wide and len(figures) > ROWS_SHOWN:  # Those that come closest.
        figures = sorted(figures, key=lambda each: list(each.free.values()), reverse=True)
    rows = [
        (
            each.node,
            each.numa_node,
            *(
                f"{figure(r, each.free.get(r, 0))} of {figure(r, each.total.get(r, 0))} free"
                for r in resources
            ),
        )
        for each in figures[: None if wide else ROWS_SHOWN]
    ]
    yield Padding(table(["NODE", "NUMA NODE", *map(printable, resources)], rows), (1, 0, 0, 2))
    if more := len(figures) - len(rows):
        yield Text(f"  and {more} more with less room, which -o wide lists", "dim")


def _container(container: ExplainedContainer, *, started: bool) -> Iterator[RenderableType]:
    kind = "Init container" if container.init else "Container"
    yield Text(f"\n{kind} {printable(container.name)}", "bold")
    asked = [", ".join(f"{name} {amount}" for name, amount in container.requests.items())]
    yield from _rows(
        {
            "Asked for": [*asked, *(f"claim {claim}" for claim in container.claims)],
            "Got": _got(container, started=started),
            "Because": container.reasons,
            "Not chosen": [
                f"{numbered('NUMA node', a.numa_nodes)}: {a.reason}" for a in container.alternatives
            ],
        }
    )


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
    if cpus := container.cpus:
        through = f", through claim {some(container.cpu_claims)}" * bool(container.cpu_claims)
        got.append(f"exclusive {numbered('CPU', cpus)}{through}")
    elif container.cpu_driver:
        got.append(f"CPUs that {container.cpu_driver} chooses; which ones is not known")
    elif started:
        got.append("shared CPUs")
    if container.memory_nodes:
        got.append(f"memory on {numbered('NUMA node', container.memory_nodes)}")
    replicas = Counter(map(_device, container.devices))
    got += [line + f" ({count} replicas)" * (count > 1) for line, count in replicas.items()]
    return got or ["nothing of its own"]


def _device(device: ExplainedDevice) -> str:
    text = f"{device.resource} {device.physical_id}"
    text += f" ({device.full_id})" * bool(device.full_id)
    text += f" on {numbered('NUMA node', device.numa_nodes)}" * bool(device.numa_nodes)
    text += f", through claim {device.claim}" * bool(device.claim)
    text += ", unless that is another container's" * device.container_unknown
    text += ", once the pod can start" * device.waiting
    return text + f"; UNHEALTHY: {device.problem}" * bool(device.problem)
