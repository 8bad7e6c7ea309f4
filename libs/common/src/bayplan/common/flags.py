"""Turns a dataclass of settings into flags, each of which is also an environment variable."""

import argparse
import dataclasses
import os
import re
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NoReturn, TypeVar

from bayplan.common.errors import ConfigError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

S = TypeVar("S", bound="DataclassInstance")
T = TypeVar("T")

_SECONDS_IN = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}
_NUMBER = r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+"
_DURATION_PART = re.compile(rf"({_NUMBER})({'|'.join(_SECONDS_IN)})")


def parse_duration(text: str) -> float:
    """Seconds, from Go's notation (1m30s, 250ms) or from a bare number of seconds."""
    sign, body = (-1, text[1:]) if text.startswith("-") else (1, text)
    if re.fullmatch(_NUMBER, body):
        return sign * float(body)
    if not body or _DURATION_PART.sub("", body):
        raise ValueError(f"{text!r} is not a duration; write it like 250ms, 10s or 1m30s")
    return sign * sum(float(n) * _SECONDS_IN[unit] for n, unit in _DURATION_PART.findall(body))


def parse_interval(text: str) -> float:
    if (seconds := parse_duration(text)) <= 0:
        raise ValueError(f"{text!r} must be longer than zero")
    return seconds


def parse_address(text: str) -> tuple[str, int]:
    host, colon, port = text.rpartition(":")
    if not colon or not re.fullmatch("[0-9]{1,5}", port) or int(port) > 65535:
        raise ValueError(f"{text!r} is not an address; write it like 127.0.0.1:9400 or :9400")
    return host.strip("[]"), int(port)


def matching(pattern: str, advice: str) -> Callable[[str], str]:
    """A parser that takes only such text. Its ValueError quotes the text, then gives `advice`."""

    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{text[:80]!r} {advice}")
        return text

    return parse


def parse_bool(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0", "yes", "no", "on", "off"):
        raise ValueError(f"write true or false, not {text[:80]!r}")
    return text.lower() in ("true", "1", "yes", "on")


def whole_number(text: str) -> int:
    if not (match := re.fullmatch(r"\s*\+?([0-9]{1,18})(\.0*)?\s*", text)):
        raise ValueError(f"{text[:80]!r} is not a whole number; write it like 10")
    return int(match[1])


Duration = Annotated[float, parse_duration]
Interval = Annotated[float, parse_interval]
"""A duration above zero."""
Address = Annotated[tuple[str, int], parse_address]
"""Host and port. An empty host means every interface."""

_PARSERS: dict[object, Callable[[str], object]] = {
    bool: parse_bool,
    int: whole_number,
    Path: lambda text: Path(text).absolute(),
}


def flag(default: T, meaning: str) -> T:
    """A field of a settings dataclass. Its annotation picks the parser.

    `Annotated[X, parser]` names one, and `tuple[X, ...]` makes the flag repeatable, with one
    value a line in the variable.
    """
    return dataclasses.field(default=default, metadata={"meaning": meaning})


def parse_flags(
    settings: type[S],
    arguments: Sequence[str] | None = None,
    *,
    program: str | None = None,
    version: str | None = None,
    environment: Mapping[str, str] = os.environ,
) -> S:
    """A flag beats its BAYPLAN_* variable, which beats the default. Raises ConfigError."""
    hints = typing.get_type_hints(settings, include_extras=True)
    parser = _Parser(prog=program, description=settings.__doc__, allow_abbrev=False)
    if version:
        parser.add_argument("--version", action="version", version=f"%(prog)s {version}")
    for field in dataclasses.fields(settings):
        shown = "" if field.default in (None, "", ()) else f"default {field.default}; "
        parser.add_argument(
            _flag_name(field.name),
            action="append",
            nargs="?" if hints[field.name] is bool else None,
            const="true" if hints[field.name] is bool else None,
            metavar="VALUE",
            help=f"{field.metadata['meaning']} [{shown}${_variable(field.name)}]".replace(
                "%", "%%"
            ),
        )
    values = {}
    for name, texts in vars(parser.parse_args(arguments)).items():
        origin = _flag_name(name) if texts else _variable(name)
        texts = texts or environment.get(origin, "").strip().splitlines()
        try:
            if texts:
                values[name] = _convert(hints[name], texts)
        except ValueError as error:
            raise ConfigError(f"{origin}: {error}") from None
    return settings(**values)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message} (see --help)")


def _flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def _variable(field: str) -> str:
    return "BAYPLAN_" + field.upper()


def _convert(hint: Any, texts: list[str]) -> object:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return _convert(arguments[0], texts) if texts[-1] else None
    if origin is tuple:
        return tuple(_convert(arguments[0], [text]) for text in texts)
    if origin is Annotated:
        return arguments[1](texts[-1])
    if origin is Literal:
        if texts[-1] not in arguments:
            raise ValueError(f"{texts[-1]!r} is not one of {', '.join(map(repr, arguments))}")
        return texts[-1]
    return _PARSERS.get(hint, hint)(texts[-1])
