"""`bayplan top`."""

import sys
from typing import Annotated, Literal

import typer

from bayplan.cli.access import Access, asks_cluster_or_node
from bayplan.cli.completion import NamespaceOption, NodeArgument
from bayplan.cli.output import Format, OutputOption
from bayplan.cli.screen import Screen


@asks_cluster_or_node
async def top(
    node: NodeArgument = "",
    by: Annotated[
        Literal["container", "namespace"], typer.Option(help="What each row is.")
    ] = "container",
    namespace: NamespaceOption = None,
    output: OutputOption = Format.TABLE,
    watch: Annotated[
        bool | None,
        typer.Option(
            "--watch/--once",
            "-w",
            help="Print again as figures change. A table on a terminal does so by default.",
            show_default=False,
        ),
    ] = None,
    *,
    access: Access,
) -> None:
    """Show how much of their GPUs and exclusive CPUs the holders use."""
    from bayplan.cli.top.data import top_data
    from bayplan.cli.top.reading import read_usage
    from bayplan.cli.top.view import top_view

    for_a_person = output in (Format.TABLE, Format.WIDE) and sys.stdout.isatty()
    follow = for_a_person if watch is None else watch
    totals, wide = by == "namespace", output is Format.WIDE
    screen = Screen(output, watch=follow)
    async for nodes in read_usage(access, node, watch=follow):
        data = top_data(nodes, namespace)
        caveats = [f"{each.name}: {caveat}" for each in nodes for caveat in each.caveats]
        view = top_view(data, caveats, by_namespace=totals, wide=wide, namespace=namespace)
        screen.show(data, view, caveats=caveats)
