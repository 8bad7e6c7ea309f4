"""`bayplan devices`: what a file would offer on this machine."""

import json
from pathlib import Path
from typing import Annotated

import typer

from bayplan.cli.commands.topology import LabelOption, parse_labels
from bayplan.cli.output import Format, OutputOption
from bayplan.common.errors import ConfigError, bad_input


def devices(
    config: Annotated[
        Path | None,
        typer.Option(
            envvar="BAYPLAN_CONFIG", help="An inventory, or generic-device-plugin's file."
        ),
    ] = None,
    sysroot: Annotated[
        Path, typer.Option(envvar="BAYPLAN_SYSROOT", help="Read host paths under this folder.")
    ] = Path("/"),
    label: LabelOption = None,
    device: Annotated[
        list[str] | None, typer.Option(help="A device in generic-device-plugin's form. Repeatable.")
    ] = None,
    domain: Annotated[str, typer.Option(help="The domain of those; squat.ai if not given.")] = "",
    schema: Annotated[
        bool, typer.Option("--schema", help="Print the inventory's JSON Schema instead.")
    ] = False,
    output: OutputOption = Format.TABLE,
) -> None:
    """Show what an inventory would offer on this machine, and why a resource matches nothing."""
    from bayplan.cli.machine.offers import show_offers
    from bayplan.common.logs import configure_logging
    from bayplan.hardware.configuration import load_configuration
    from bayplan.hardware.schema import inventory_schema

    if schema:
        with bad_input("--schema"):
            print(json.dumps(inventory_schema(), indent=2))
        return
    labels = parse_labels(label)
    if not config and not device:
        raise ConfigError("name an inventory with --config FILE")
    if not sysroot.is_dir():
        raise ConfigError(f"--sysroot: {sysroot} is not a folder")
    configure_logging("cli", "warning")
    if not show_offers(load_configuration(config, device or (), domain), labels, sysroot, output):
        raise typer.Exit(1)
