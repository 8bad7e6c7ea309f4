"""The inventory's JSON Schema, for editors. It is derived from the classes that `binding` fills."""

import ast
import inspect
import itertools
import textwrap
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from bayplan.hardware.inventory.binding import fields_of
from bayplan.hardware.inventory.document import MAX_RESOURCES
from bayplan.hardware.inventory.placement import PlacementConfig
from bayplan.hardware.inventory.resource import MAX_REPLICAS, ResourceKeys, Selector
from bayplan.hardware.source import find_source, source_names

Json = dict[str, Any]
_SCALARS: dict[object, Json] = {bool: {"type": "boolean"}, int: {"type": "integer", "minimum": 0}}
# An editor reads 0825 or 1e10 as a number, where bayplan keeps the text.
_TEXT: Json = {"type": ["string", "number", "boolean"]}


def inventory_schema() -> Json:
    """With the sources that are installed. Raises ValueError if one of them is broken."""
    sources = {name: _schema(find_source(name)) for name in source_names()}
    resource = _object(ResourceKeys, sources)
    resource["oneOf"] = [{"required": [name]} for name in (*sources, "together")]
    resource["properties"]["name"] |= {"type": "string", "pattern": "^[-a-z0-9.]+/[-A-Za-z0-9_.]+$"}
    resource["properties"]["replicas"] |= {"minimum": 1, "maximum": MAX_REPLICAS}
    override = _object(PlacementConfig, {"nodeSelector": _schema(Selector)})
    overrides = {"type": "array", "items": override | {"required": ["nodeSelector"]}}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "bayplan inventory",
        "type": "object",
        "properties": {
            "$schema": {"type": "string"},
            "apiVersion": {"const": "bayplan.dev/v1alpha1"},
            "kind": {"const": "Inventory"},
            "metadata": {"description": "Ignored."},
            "placement": _object(PlacementConfig, {"overrides": overrides}),
            "resources": {"type": ["array", "null"], "items": resource, "maxItems": MAX_RESOURCES},
        },
        "required": ["apiVersion", "kind"],
        "additionalProperties": False,
    }


def _schema(hint: Any) -> Json:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return _schema(arguments[0])
    if origin is tuple:
        item = _schema(arguments[0])
        if item == _TEXT:
            return {"type": [*item["type"], "array"], "items": item}
        return {"anyOf": [item, {"type": "array", "items": item}]}
    if origin in (dict, Mapping):
        return {"type": "object", "additionalProperties": _schema(arguments[1])}
    if origin is Literal:
        return {"enum": list(arguments)}
    if origin is Annotated or not hasattr(hint, "__dataclass_fields__"):
        return dict(_SCALARS.get(hint, _TEXT))
    fields = fields_of(hint)
    if not (shorthand := getattr(hint, "shorthand", "")):
        return _object(hint)
    short = _schema(fields[shorthand].hint)
    return short if len(fields) == 1 else {"anyOf": [short, _object(hint)]}


def _object(kind: Any, more: Mapping[str, Json] | None = None) -> Json:
    fields, meanings = fields_of(kind), _meanings(kind)
    properties = {key: _schema(field.hint) for key, field in fields.items()}
    for key, field in fields.items():
        if field.name in meanings:
            properties[key]["description"] = meanings[field.name]
    required = [key for key, field in fields.items() if field.required]
    return {
        "type": "object" if required else ["object", "null"],
        "properties": {**properties, **(more or {})},
        **({"required": required} if required else {}),
        "additionalProperties": False,
    }


def _meanings(kind: type) -> dict[str, str]:
    """The docstring under each field, which only the source code has."""
    meanings = {}
    for base in reversed(kind.__mro__):
        try:
            [definition] = ast.parse(textwrap.dedent(inspect.getsource(base))).body
        except (OSError, TypeError):
            continue
        for pair in itertools.pairwise(ast.iter_child_nodes(definition)):
            match pair:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    meanings[name] = " ".join(text.split())
    return meanings
