"""`bayplan explain`."""

import re
from dataclasses import asdict
from typing import Annotated

import typer

from bayplan.cli.access import Access, WatchOption, asks_cluster_or_node
from bayplan.cli.completion import names_of
from bayplan.cli.output import Format, OutputOption
from bayplan.cli.screen import Screen
from bayplan.common.errors import ConfigError


@asks_cluster_or_node
async def explain(
    pod: Annotated[
        str,
        typer.Argument(
            help="A pod, or its owner, such as deploy/NAME.", autocompletion=names_of("pods")
        ),
    ],
    namespace: Annotated[
        str | None,
        typer.Option(
            "--namespace",
            "-n",
            help="Without it: the context's.",
            autocompletion=names_of("namespaces"),
        ),
    ] = None,
    all_namespaces: Annotated[
        bool, typer.Option("--all-namespaces", "-A", help="Look for the name in every namespace.")
    ] = False,
    output: OutputOption = Format.TABLE,
    watch: WatchOption = False,
    *,
    access: Access,
) -> None:
    """Say what a pod asked for, what it got and why, or what stands in its way."""
    from bayplan.cli.explain.gathering import explanations
    from bayplan.cli.explain.owners import Reference
    from bayplan.cli.explain.view import explanation_view

    target = Reference.parse(pod)
    for given in (target.kind, target.name, namespace or "default"):
        if not re.fullmatch("[a-z0-9][-.a-z0-9]*", given):
            raise ConfigError(f"{given!r} is not a name; write POD or KIND/NAME, and -n NAMESPACE")
    screen = Screen(output, watch=watch)
    async for story in explanations(
        access, target, namespace=namespace, everywhere=all_namespaces, watch=watch
    ):
        screen.show(asdict(story), explanation_view(story, output is Format.WIDE))
