"""`bayplan sandbox`."""

import typer

app = typer.Typer()
