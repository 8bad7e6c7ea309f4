"""`bayplan topology`, and the options of every command that reads a machine."""

from pathlib import Path
from typing import Annotated

import typer

from bayplan.cli.output import Format, OutputOption
from bayplan.cli.screen import Screen
from bayplan.common.errors import ConfigError

SysrootOption = Annotated[
    Path,
    typer.Option(
        metavar="DIR",
        help="Where the machine's sys/ is: a capture's folder, or 'example' for a made-up server.",
    ),
]
ConfigOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="An inventory, for its devices and settings.")
]
LabelOption = Annotated[
    list[str] | None,
    typer.Option("--label", metavar="KEY=VALUE", help="A label of the node, for nodeSelectors."),
]


def parse_labels(given: list[str] | None) -> dict[str, str]:
    if bare := [each for each in given or () if "=" not in each]:
        raise ConfigError(f"--label {bare[0]!r} must be written KEY=VALUE")
    return dict(each.split("=", 1) for each in given or ())


def topology(
    sysroot: SysrootOption = Path("/"),
    config: ConfigOption = None,
    label: LabelOption = None,
    output: OutputOption = Format.TABLE,
) -> None:
    """Draw this machine: sockets, NUMA nodes, caches, cores, memory and devices."""
    from bayplan.cli.machine.picture import machine_picture
    from bayplan.cli.machine.survey import survey
    from bayplan.hardware.topology_report import machine_message

    found = survey(sysroot, config, parse_labels(label))
    picture = machine_picture(machine_message(found.machine), devices=found.drawn_devices({}))
    Screen(output).show(found.data(), [picture])
