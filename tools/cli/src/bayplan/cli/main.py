"""The entry point. Each command has a module in `commands`."""

import sys

import typer

from bayplan.cli.commands import sandbox
from bayplan.common.errors import ConfigError

app = typer.Typer(
    help="Gives Kubernetes pods their hardware, and shows who holds what, and why.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.add_typer(sandbox.app, name="sandbox")


def main() -> None:
    try:
        app()
    except ConfigError as error:
        print(f"bayplan: {error}", file=sys.stderr)
        sys.exit(2)
