"""The entry point. Each command has a module in `commands`."""

import io
import sys
from typing import Annotated

import typer

from bayplan.cli.commands import (
    align,
    cordon,
    devices,
    discover,
    doctor,
    explain,
    plan,
    sandbox,
    status,
    top,
    topology,
)
from bayplan.common.errors import ConfigError
from bayplan.common.version import VERSION

app = typer.Typer(
    help="Gives Kubernetes pods their hardware, and shows who holds what, and why.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (
    *(status.status, top.top, explain.explain, doctor.doctor),
    *(topology.topology, discover.discover, devices.devices),
    *(cordon.cordon, cordon.drain, cordon.uncordon, plan.plan, align.align),
):
    app.command()(command)
app.add_typer(sandbox.app, name="sandbox")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"bayplan {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the release.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A device's name may not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except ConfigError as error:
        print(f"bayplan: {error}", file=sys.stderr)
        sys.exit(2)
