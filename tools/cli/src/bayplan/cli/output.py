"""How commands print: tables for people, JSON and YAML for scripts."""

import json
import sys
import time
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Annotated

import typer
import yaml
from rich.console import Console
from rich.table import Table
from rich.text import Text


class Format(StrEnum):
    """The values of --output."""

    TABLE = "table"
    WIDE = "wide"
    JSON = "json"
    YAML = "yaml"


OutputOption = Annotated[Format, typer.Option("--output", "-o", help="The form of the answer.")]


def console() -> Console:
    """Reads no markup, so text from pods and devices stays text. Style with `rich.text.Text`."""
    width = None if sys.stdout.isatty() else 200
    return Console(markup=False, emoji=False, highlight=False, width=width)


def printable(text: object) -> str:
    """Spells out control characters, so that outside text cannot steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def say(message: str) -> None:
    print(printable(message), flush=True)


def warn(message: str) -> None:
    print(f"bayplan: {printable(message)}", file=sys.stderr, flush=True)


class Progress:
    """Says what a slow command is doing, after the seconds since it began."""

    def __init__(self) -> None:
        self._began = time.monotonic()

    def __call__(self, message: str) -> None:
        say(f"[{time.monotonic() - self._began:3.0f}s] {message}")


def some(names: Iterable[str], most: int | None = 5) -> str:
    """The first few names and how many more there are; all of them if `most` is None."""
    listed = list(names)
    shown = listed[:most]
    return ", ".join(shown) + f" and {len(listed) - len(shown)} more" * (shown != listed)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Columns as kubectl prints them. A cell is made printable, unless it is already a `Text`."""
    grid = Table(box=None, pad_edge=False, padding=(0, 3, 0, 0), show_header=any(headings))
    for heading in headings:
        grid.add_column(heading, overflow="fold")
    for row in rows:
        grid.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    return grid


def print_data(data: object, output: Format) -> None:
    if output is Format.JSON:
        json.dump(data, sys.stdout, indent=2)
        print(flush=True)
    else:
        print(yaml.safe_dump(data, sort_keys=False), end="", flush=True)
