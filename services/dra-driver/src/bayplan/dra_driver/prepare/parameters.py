"""Checks opaque parameters, which pod authors write, against a step's schema. No I/O."""

from collections.abc import Iterator
from typing import Any

import msgspec

from bayplan.dra.claims import RefusedError

MAX_BYTES = 10 << 10
MAX_DEPTH = 16
_TYPE_MARKS = ("apiVersion", "kind")
"""Customary in opaque parameters, and ignored unless the schema has them."""


def typed_parameters(resource: str, schema: type | None, given: Any, origin: str = "claim") -> Any:
    """Gives an instance of the schema, or None if there is no schema. Raises RefusedError."""
    if schema is None:
        return None
    given = {} if given is None else given
    try:
        if _is_deeper(given, MAX_DEPTH) or len(msgspec.json.encode(given)) > MAX_BYTES:
            raise ValueError(f"they pass the limit of {MAX_BYTES >> 10} KiB or {MAX_DEPTH} levels")
        from msgspec.inspect import type_info

        for complaint in _unknown_keys(given, type_info(schema), ignored=_TYPE_MARKS):
            raise ValueError(complaint)
        return msgspec.convert(given, schema)
    except (ValueError, msgspec.ValidationError) as error:
        raise RefusedError(
            f"the {origin}'s parameters for {resource} are not valid: {str(error)[:400]}"
        ) from None


def _is_deeper(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(item, levels - 1) for item in items)


def _unknown_keys(value: object, shape: Any, *, ignored: tuple[str, ...] = ()) -> Iterator[str]:
    """Names each key that the schema lacks. msgspec would skip it, and use a default in silence."""
    if isinstance(value, dict) and hasattr(shape, "fields"):
        fields = {field.encode_name: field.type for field in shape.fields}
        for key, item in value.items():
            if key in fields:
                yield from _unknown_keys(item, fields[key])
            elif key not in (*ignored, getattr(shape, "tag_field", None)):
                yield f"unknown key {key[:80]!r}; the keys are {', '.join(fields) or 'none'}"
    elif isinstance(value, dict) and hasattr(shape, "value_type"):
        for item in value.values():
            yield from _unknown_keys(item, shape.value_type)
    elif isinstance(value, list) and hasattr(shape, "item_type"):
        for item in value:
            yield from _unknown_keys(item, shape.item_type)
    elif hasattr(shape, "types"):
        # Of a union, the one member that a mapping or a list can be.
        members = [each for each in shape.types if _could_be(value, each)]
        if len(members) == 1:
            yield from _unknown_keys(value, members[0])


def _could_be(value: object, shape: object) -> bool:
    marks = ("fields", "value_type") if isinstance(value, dict) else ("item_type",)
    return any(hasattr(shape, mark) for mark in marks)
