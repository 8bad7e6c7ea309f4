"""bayplan align"""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bayplan.cli.access import Access, ContextOption, KubeconfigOption
from bayplan.cli.output import warn

if TYPE_CHECKING:
    from bayplan.cli.align.rewriting import DraResource


def align(
    filename: Annotated[
        Path,
        typer.Option("--filename", "-f", metavar="FILE", help="Workloads; - is standard input."),
    ],
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="The inventory, for its DRA resources. Without it: the cluster's."
        ),
    ] = None,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
) -> None:
    """Print the same workloads with claims that put their CPUs, memory and devices together."""
    from bayplan.cli.align import dra_resources
    from bayplan.cli.align.rewriting import align as aligned
    from bayplan.cli.screen import run
    from bayplan.cli.workloads.objects import read_file

    listed = dra_resources.from_inventory(config) if config else None

    def find_resources() -> Mapping[str, "DraResource"]:
        if listed is not None:
            return listed
        if credentials := Access(kubeconfig=kubeconfig, context=context).credentials():
            return run(dra_resources.from_cluster(credentials))
        warn("no cluster is configured; pass --config, so that devices can move into the claims")
        return {}

    sys.stdout.buffer.write(aligned(*read_file(filename), find_resources, warn).encode())
