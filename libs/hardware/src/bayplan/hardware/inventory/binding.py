"""Reads a document into frozen dataclasses. The field's type says what its text means.

A field `container_path` is the key `containerPath`. `Annotated[X, parser]` hands the text as
written to the parser, as flags do. `tuple[X, ...]` takes a list or a single item. A class with a
`shorthand` names the field that a value other than a mapping fills; if that is its only field,
any value does. A ValueError from a parser or from `__post_init__` is reported with the file and
line.
"""

import dataclasses
import difflib
import functools
import re
import types
import typing
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, cast

from bayplan.common.documents import Value
from bayplan.common.errors import ConfigError
from bayplan.common.flags import parse_bool, whole_number

T = TypeVar("T")
MAX_PARSED_LENGTH = 4096


class Field(NamedTuple):
    """The field of a dataclass that a key of the file fills."""

    name: str
    hint: Any
    required: bool


def bind(value: Value, kind: type[T], path: str = "") -> T:
    """`path` is how errors name the value: resources[0].usb. Raises ConfigError."""
    return cast(T, _bind(value, kind, path))


def problem(value: Value, path: str, message: str) -> ConfigError:
    return value.error(f"{path}: {message}" if path else message)


def mapping(value: Value, path: str) -> dict[str, Value]:
    if value.is_null:
        return {}
    if not isinstance(value.content, dict):
        raise problem(value, path, f"expected keys and values, but found {_shown(value)}")
    return dict(value.content)


def refuse_unknown(given: Mapping[str, Value], known: Collection[str], path: str) -> None:
    for key, value in given.items():
        if key not in known:
            raise problem(value, path, f"unknown key {key[:80]!r}; {_advice(key, known)}")


@functools.cache
def fields_of(kind: Any) -> dict[str, Field]:
    """By key."""
    hints = typing.get_type_hints(kind, include_extras=True)
    return {
        re.sub("_(.?)", lambda match: match[1].upper(), field.name): Field(
            field.name, hints[field.name], field.default is field.default_factory
        )
        for field in dataclasses.fields(kind)
        if field.init
    }


def _bind(value: Value, hint: Any, path: str) -> object:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Value:
        return value
    if origin in (typing.Union, types.UnionType):
        return _bind(value, arguments[0], path)
    if origin is tuple:
        if not isinstance(value.content, list):
            return (_bind(value, arguments[0], path),)
        return tuple(_bind(v, arguments[0], f"{path}[{n}]") for n, v in enumerate(value.content))
    if origin in (dict, Mapping):
        return {
            _bind(Value(key, item.file, item.line, True), arguments[0], path): _bind(
                item, arguments[1], f"{path}.{key}"
            )
            for key, item in mapping(value, path).items()
        }
    try:
        if dataclasses.is_dataclass(hint):
            return _instance(value, hint, path)
        return _scalar(value, hint)
    except ValueError as error:
        raise problem(value, path, str(error)) from None


def _instance(value: Value, kind: Any, path: str) -> object:
    fields = fields_of(kind)
    if _is_shorthand(value, kind):
        field = fields[kind.shorthand]
        return kind(**{field.name: _bind(value, field.hint, path)})
    given = mapping(value, path)
    refuse_unknown(given, fields, path)
    given = {key: item for key, item in given.items() if not item.is_null}
    if missing := [key for key, field in fields.items() if field.required and key not in given]:
        raise ValueError(f"add the key {missing[0]!r}")
    return kind(
        **{
            fields[key].name: _bind(item, fields[key].hint, f"{path}.{key}".lstrip("."))
            for key, item in given.items()
        }
    )


def _is_shorthand(value: Value, kind: Any) -> bool:
    if not hasattr(kind, "shorthand"):
        return False
    return len(fields_of(kind)) == 1 or not (isinstance(value.content, dict) or value.is_null)


def _scalar(value: Value, hint: Any) -> object:
    origin, arguments, text = typing.get_origin(hint), typing.get_args(hint), value.content
    if not isinstance(text, str):
        raise ValueError(f"expected one value, but found {_shown(value)}; quote it if it is text")
    if "\0" in text:
        raise ValueError("remove the NUL character")
    if origin is Annotated:
        if len(text) > MAX_PARSED_LENGTH:
            raise ValueError(f"{_shown(value)}... is over {MAX_PARSED_LENGTH:,} characters long")
        return arguments[1](text)
    if origin is Literal:
        if text not in arguments:
            raise ValueError(f"{_shown(value)} is not known; {_advice(text, arguments)}")
        return text
    if hint is object:
        return data if isinstance(data := value.data(), int) and abs(data) < 1 << 63 else text
    return {bool: parse_bool, int: whole_number}.get(hint, hint)(text)


def _shown(value: Value) -> str:
    if isinstance(value.content, str):
        return repr(value.content[:80])
    return "a list" if isinstance(value.content, list) else "a mapping"


def _advice(word: str, known: Collection[str]) -> str:
    spellings = {each.lower(): each for each in known}
    if close := difflib.get_close_matches(word[:80].lower(), spellings, n=1, cutoff=0.7):
        return f"did you mean {spellings[close[0]]!r}?"
    return f"use one of {', '.join(known)}" if known else "remove it"
