"""Prints a command's answer in the form that was asked for, once or at every change."""

import sys
from collections.abc import Iterable, Sequence

from rich.console import Group, RenderableType

from bayplan.cli.output import Format, console, print_data, warn


class Screen:
    """Prints an answer unless it equals the last. On a terminal, a watch redraws in place."""

    def __init__(self, output: Format, *, watch: bool = False) -> None:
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
