"""Reads parts of a manifest. A part of the wrong shape is an error with its file and line."""

from difflib import get_close_matches
from typing import Any

from bayplan.common.documents import Value
from bayplan.common.quantity import parse_quantity


def get(value: Value | None, *keys: str) -> Value | None:
    """None where a key is absent or null."""
    for key in keys:
        value = mapping(value).get(key)
    return None if value is None or value.is_null else value


def probe(value: Value, *keys: str) -> object:
    """As `get`, but for objects of unknown kinds, in which any shape is allowed."""
    for key in keys:
        if not isinstance(value.content, dict) or key not in value.content:
            return None
        value = value.content[key]
    return value.content


def mapping(value: Value | None) -> dict[str, Value]:
    if value and not value.is_null and not isinstance(value.content, dict):
        raise value.error("expected keys and values here")
    return value.content if value and isinstance(value.content, dict) else {}


def items(value: Value | None) -> list[Value]:
    if value and not isinstance(value.content, list):
        raise value.error("expected a list here; start each item with '- '")
    return value.content if value and isinstance(value.content, list) else []


def text(value: Value | None) -> str:
    if value and not isinstance(value.content, str):
        raise value.error("expected a single value here")
    return str(value.content).strip() if value else ""


def count(value: Value | None, default: int) -> int:
    digits = text(value).removesuffix(".0")
    if value and not (digits.isascii() and digits.isdigit() and len(digits) < 20):
        raise value.error(f"{digits[:40]!r} must be a whole number, 0 or more")
    return int(digits) if value else default


def quantity(name: str, value: Value) -> str:
    try:
        amount = parse_quantity(text(value))
    except ValueError as error:
        raise value.error(f"{name}: {error}") from None
    if amount < 0:
        raise value.error(f"{name}: {text(value)} is negative")
    return text(value)


def check_spelling(value: Value | None, *keys: str) -> None:
    """Most keys mean nothing to a plan. A near miss of one that does would change it unseen."""
    spellings = {key.lower(): key for key in keys}
    for key, item in mapping(value).items():
        near = get_close_matches(key[:40].lower(), spellings, 1, 0.87)
        near += [each for each in spellings if sorted(each) == sorted(key)]
        if near and key not in keys:
            raise item.error(f"there is no {key[:40]!r} here; did you mean {spellings[near[0]]}?")


def from_json(data: Any, source: str) -> Value:
    """An object from the API server, in the form that a file's would have."""
    if isinstance(data, dict):
        return Value({key: from_json(item, source) for key, item in data.items()}, source, 1)
    if isinstance(data, list | tuple):
        return Value([from_json(item, source) for item in data], source, 1)
    return Value("" if data is None else str(data), source, 1, quoted=isinstance(data, str))
