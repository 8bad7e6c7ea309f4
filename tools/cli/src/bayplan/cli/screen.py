"""Runs a command that talks to the cluster, and prints its answer once or at every change."""

import asyncio
import os
import sys
from collections.abc import Coroutine, Iterable, Sequence
from typing import Any, TypeVar

import typer
from rich.console import Group, RenderableType

from bayplan.cli.output import Format, console, print_data, warn
from bayplan.common.errors import CommandError
from bayplan.common.kube.client import ApiError
from bayplan.common.logs import configure_logging

T = TypeVar("T")


def run(command: Coroutine[Any, Any, T]) -> T:
    # The shared code logs as a service would, which must not end up in a script's JSON.
    configure_logging("cli", os.environ.get("BAYPLAN_LOG_LEVEL", "error"))
    try:
        return asyncio.run(command)
    except (CommandError, ApiError) as error:
        warn(str(error))
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        raise typer.Exit(130) from None


class Screen:
    """Prints an answer unless it equals the last. On a terminal, a watch redraws in place."""

    def __init__(self, output: Format, *, watch: bool) -> None:
        self._output = output
        self._watch = watch
        self._console = console()
        self._shown: object = None
        self._caveats: Sequence[str] = ()

    def show(
        self, data: object, view: Iterable[RenderableType], *, caveats: Sequence[str] = ()
    ) -> None:
        """A view marks its own caveats; with data they go to standard error."""
        if self._output in (Format.TABLE, Format.WIDE):
            self._draw(view)
            return
        for caveat in caveats:
            if caveat not in self._caveats:
                warn(caveat)
        self._caveats = caveats
        if data != self._shown:
            if self._watch and self._output is Format.YAML:
                print("---")
            print_data(data, self._output)
            self._shown = data

    def _draw(self, view: Iterable[RenderableType]) -> None:
        with self._console.capture() as captured:
            self._console.print(Group(*view))
        lines = captured.get().splitlines()
        # What scrolls off the top, the headings first, could not be read before the next redraw.
        room = max(self._console.height - 2, 1)
        if self._watch and sys.stdout.isatty() and len(lines) > room + 1:
            lines[room:] = [
                f"and {len(lines) - room} more lines, which a taller window or a pipe shows"
            ]
        text = "".join(f"{line.rstrip()}\n" for line in lines)
        if text == self._shown:
            return
        if self._watch and self._console.is_terminal:
            self._console.clear()
        elif self._shown:
            print()
        print(text, end="", flush=True)
        self._shown = text
