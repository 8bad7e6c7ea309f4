"""Writes a survey as an inventory, with comments."""

import sys
from collections.abc import Iterator

import yaml

from bayplan.hardware.device import Door
from bayplan.hardware.discover.id_databases import IdDatabases
from bayplan.hardware.discover.suggestion import Model, Suggestion, Survey

MAX_FAULTS = 3
_HEADER = """\
# What {machine} could offer. Delete what you do not want, and rename the rest as you like.
# `fileMode` lets a container that is not root open its device. It needs CDI in the runtime, which
# containerd 2 and CRI-O have on by default.
{door}
apiVersion: bayplan.dev/v1alpha1
kind: Inventory
"""
_ABOUT_THE_DOOR = {
    "device-plugin": """\
# On Kubernetes 1.36 or later, prefer `expose: dra` (discover --expose dra): pods ask in the same
# way, and they come back after the node reboots.""",
    "dra": """\
# With `expose: dra`, pods come back after the node reboots. Before Kubernetes 1.36 they must ask
# with a claim, which `bayplan explain` prints.""",
}


def render(survey: Survey, *, machine: str, domain: str, door: Door, names: IdDatabases) -> str:
    def called(what: str, model: Model | None) -> str:
        if not model:
            return what
        name = names.name_of(model)
        return f"{what}{f': {name}' if name else ''} ({model.vendor}:{model.product})"

    lines = ["resources:" if survey.suggestions else "resources: []  # Nothing was found."]
    for each in survey.suggestions:
        lines += _resource(
            each, f"{each.domain or domain}/{each.name}", called(each.what, each.model), door
        )
    if survey.left_out:
        lines += ["", "# Left out:"]
        lines += [f"#   {_one_line(called(e.what, e.model))}: {e.why}" for e in survey.left_out]
    header = _HEADER.format(machine=_one_line(machine), door=_ABOUT_THE_DOOR[door])
    return header + "\n".join(lines) + "\n"


def _resource(suggestion: Suggestion, name: str, title: str, door: Door) -> Iterator[str]:
    found = f" There are {suggestion.devices}." if suggestion.devices > 1 else ""
    gets = f"The container gets {', '.join(suggestion.gives)}." if suggestion.gives else ""
    faults = (f"{each}." for each in suggestion.faults[:MAX_FAULTS])
    yield ""
    for comment in filter(None, [f"{title}.{found}", suggestion.advice, gets, *faults]):
        yield f"  # {_one_line(comment)}"
    yield f"  # In the container's spec:  resources: {{limits: {{{name}: 1}}}}"
    yield f"  - name: {name}"
    if door == "dra" and "expose" not in suggestion.keys:
        yield "    expose: dra"
    for key, value in suggestion.keys.items():
        if isinstance(value, list) and len(value) > 1:
            yield f"    {key}:"
            yield from (f"      - {_flow(item)}" for item in value)
        else:
            yield f"    {key}: {_flow(value)}"


def _flow(value: object) -> str:
    """YAML on one line."""
    text = yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=sys.maxsize)
    return text.strip()[1:-1]


def _one_line(text: str) -> str:
    """A device chooses its own name, which must not be able to end a comment."""
    return "".join(each if each.isprintable() else " " for each in text)
