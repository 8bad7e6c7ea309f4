"""Prints, as JSON, how each name on standard input can be called. Absent names are left out.

It runs once with the release on its path and once with this checkout.
"""

import inspect
import json
import sys
from contextlib import suppress
from importlib import import_module


def parameters(thing):
    with suppress(TypeError, ValueError):
        return [
            {"name": each.name, "kind": each.kind.name, "required": each.default is each.empty}
            for each in inspect.signature(thing).parameters.values()
        ]
    return []


def describe(name, thing):
    ours = str(getattr(thing, "__module__", "")).startswith("bayplan.")
    yield (
        name,
        {
            "parameters": parameters(thing) if ours else [],
            "async": inspect.iscoroutinefunction(thing),
        },
    )
    if ours and inspect.isclass(thing):
        fields = [key for base in thing.__mro__ for key in getattr(base, "__annotations__", ())]
        for member in {*dir(thing), *fields}:
            if not member.startswith("_"):
                found = getattr(thing, member, None)
                yield from describe(f"{name}.{member}", found if inspect.isroutine(found) else None)


if __name__ == "__main__":
    described = {}
    for module, names in json.load(sys.stdin).items():
        with suppress(ModuleNotFoundError):
            loaded = import_module(module)
            for each in names:
                if hasattr(loaded, each):
                    described.update(describe(f"{module}.{each}", getattr(loaded, each)))
    json.dump(described, sys.stdout)
