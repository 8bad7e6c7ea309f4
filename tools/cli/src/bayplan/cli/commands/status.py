"""`bayplan status`."""

from typing import Annotated

import typer

from bayplan.cli.access import Access, WatchOption, asks_cluster_or_node
from bayplan.cli.completion import NamespaceOption, NodeArgument
from bayplan.cli.output import Format, OutputOption
from bayplan.cli.screen import Screen


@asks_cluster_or_node
async def status(
    node: NodeArgument = "",
    namespace: NamespaceOption = None,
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
    from bayplan.cli.status.data import status_data
    from bayplan.cli.status.view import cluster_view, node_view

    only, wide = None if all_namespaces else namespace, output is Format.WIDE
    screen = Screen(output, watch=watch)
    async for nodes, facts in read_status(access, node, watch=watch):
        overview = Overview(nodes, only, facts)
        view = (node_view if node and nodes else cluster_view)(overview, wide)
        caveats = [f"{each.name}: {caveat}" for each in nodes for caveat in each.caveats]
        screen.show(status_data(overview), view, caveats=[*caveats, *overview.caveats])
