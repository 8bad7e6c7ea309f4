"""Errors that are an operator's to fix."""

from collections.abc import Iterator
from contextlib import contextmanager


class ConfigError(Exception):
    """Bad flags, input or stored state. Commands print the message and exit 2."""


class CommandError(Exception):
    """What was asked is right, and could not be carried out. Commands print it and exit 1."""


@contextmanager
def bad_input(name: str) -> Iterator[None]:
    """Turns a ValueError into a ConfigError that begins with the name of the flag or argument."""
    try:
        yield
    except ValueError as error:
        raise ConfigError(f"{name}: {error}") from None


def causes(error: BaseException) -> Iterator[BaseException]:
    """The errors that led to this one, nearest first. Libraries wrap the one that tells."""
    while cause := error.__cause__ or error.__context__:
        yield cause
        error = cause


def describe(error: BaseException) -> str:
    """One line for a log or a reply; many network errors have no text of their own."""
    details = getattr(error, "details", None)  # gRPC's str() runs to several lines.
    return str(details() if callable(details) else error) or type(error).__name__
