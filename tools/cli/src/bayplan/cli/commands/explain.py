"""`bayplan explain`."""

import re
from dataclasses import asdict
from typing import Annotated

import typer

from bayplan.cli.access import (
    RUN_DIR,
    Access,
    ContextOption,
    KubeconfigOption,
    LocalOption,
    RunDirOption,
    WatchOption,
)
from bayplan.cli.completion import namespace_names, pod_names
from bayplan.cli.output import Format, OutputOption
from bayplan.common.errors import ConfigError


def explain(
    pod: Annotated[
        str,
        typer.Argument(
            help="Its name, with or without pod/.", show_default=False, autocompletion=pod_names
        ),
    ],
    namespace: Annotated[
        str | None,
        typer.Option(
            "--namespace", "-n", help="Without it: the context's.", autocompletion=namespace_names
        ),
    ] = None,
    all_namespaces: Annotated[
        bool, typer.Option("--all-namespaces", "-A", help="Look for the name in every namespace.")
    ] = False,
    output: OutputOption = Format.TABLE,
    watch: WatchOption = False,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
    local: LocalOption = False,
    run_dir: RunDirOption = RUN_DIR,
) -> None:
    """Say what a pod asked for, what it got and why, or what stands in its way."""
    from bayplan.cli.explain.gathering import explanations
    from bayplan.cli.explain.view import explanation_view
    from bayplan.cli.screen import Screen, run

    name = re.sub("^(pods?|po)/", "", pod)
    for given in (name, namespace or "default"):
        if not re.fullmatch("[a-z0-9][-.a-z0-9]*", given):
            raise ConfigError(f"{given!r} is not a name; write POD, or POD -n NAMESPACE")
    access = Access(kubeconfig=kubeconfig, context=context, local=local, run_dir=run_dir)

    async def show() -> None:
        screen = Screen(output, watch=watch)
        async for story in explanations(
            access, name, namespace=namespace, everywhere=all_namespaces, watch=watch
        ):
            screen.show(asdict(story), explanation_view(story))

    run(show())
