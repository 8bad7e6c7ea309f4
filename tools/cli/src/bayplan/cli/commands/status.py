"""`bayplan status`."""

from typing import Annotated

import typer

from bayplan.cli.access import Access, WatchOption, asks_cluster_or_node
from bayplan.cli.completion import namespace_names, node_names
from bayplan.cli.output import Format, OutputOption


@asks_cluster_or_node
def status(
    node: Annotated[
        str, typer.Argument(help="Draw this node.", show_default=False, autocompletion=node_names)
    ] = "",
    namespace: Annotated[
        str | None,
        typer.Option(
            "--namespace",
            "-n",
            help="List only this namespace's pods.",
            autocompletion=namespace_names,
        ),
    ] = None,
    all_namespaces: Annotated[
        bool, typer.Option("--all-namespaces", "-A", help="The default; it overrides -n.")
    ] = False,
    output: OutputOption = Format.TABLE,
    watch: WatchOption = False,
    *,
    access: Access,
) -> None:
    """Show what needs attention and who holds what: in the cluster, or on one node as a picture."""
    from bayplan.cli.cluster.following import read_status
    from bayplan.cli.cluster.overview import Overview
    from bayplan.cli.screen import Screen, run
    from bayplan.cli.status.data import status_data
    from bayplan.cli.status.view import cluster_view, node_view

    only, wide = None if all_namespaces else namespace, output is Format.WIDE

    async def show() -> None:
        screen = Screen(output, watch=watch)
        async for nodes, facts in read_status(access, node, watch=watch):
            overview = Overview(nodes, only, facts)
            caveats = [f"{each.name}: {caveat}" for each in nodes for caveat in each.caveats]
            screen.show(
                status_data(overview),
                (node_view if node and nodes else cluster_view)(overview, wide),
                caveats=[*caveats, *overview.caveats],
            )

    run(show())
