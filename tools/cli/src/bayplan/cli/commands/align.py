"""`bayplan align`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from bayplan.cli.access import Access, asks_cluster, run
from bayplan.cli.commands.topology import LabelOption, parse_labels
from bayplan.cli.output import warn
from bayplan.common.errors import ConfigError


@asks_cluster
def align(
    filename: Annotated[
        Path,
        typer.Option("--filename", "-f", metavar="FILE", help="Workloads; - is standard input."),
    ],
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="An inventory, in place of the cluster."),
    ] = None,
    sysroot: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="With --config: a capture of the machines to fit."),
    ] = None,
    label: LabelOption = None,
    kind: Annotated[
        list[str] | None,
        typer.Option(help="Another kind whose pods get their template's claims. Repeatable."),
    ] = None,
    *,
    access: Access,
) -> None:
    """Print the same workloads with claims that put their CPUs, memory and devices together."""
    from bayplan.cli.align import fleet, rewriting
    from bayplan.cli.machine.survey import survey
    from bayplan.cli.workloads.objects import read_file
    from bayplan.hardware.inventory import load_inventory

    if (sysroot and not config) or (label and not sysroot):
        raise ConfigError("--sysroot goes with --config, and --label with both")
    if sysroot and access.names_a_cluster:
        raise ConfigError("give either --sysroot or a cluster")
    given = None
    if sysroot:
        given = fleet.from_capture(survey(sysroot, config, parse_labels(label)))
    elif config and not access.names_a_cluster:
        given = fleet.from_inventory(load_inventory(config))

    def find_fleet() -> fleet.Fleet:
        if given:
            return given
        if credentials := access.credentials():
            return run(fleet.from_cluster(credentials))
        warn("no cluster is configured; pass --config, so that devices can move into the claims")
        return fleet.Fleet()

    aligned = rewriting.align(*read_file(filename), find_fleet, kind or (), warn)
    sys.stdout.buffer.write(aligned.encode())
