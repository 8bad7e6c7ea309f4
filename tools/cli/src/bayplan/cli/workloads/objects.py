"""Finds the objects in files of manifests."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from bayplan.cli.workloads.values import get, items, mapping, text
from bayplan.common.documents import MAX_BYTES, Value, parse_values, read_content

Warn = Callable[[str], None]
Location = tuple[str | int, ...]
"""The keys and indexes that lead to a value."""


class Identity(NamedTuple):
    """What tells one object from every other."""

    kind: str
    namespace: str
    name: str


@dataclass(frozen=True)
class Object:
    """One Kubernetes object, as it is written in a file."""

    value: Value
    location: Location
    """Begins with the number of its document."""
    default_namespace: str = ""

    @cached_property
    def identity(self) -> Identity:
        metadata = get(self.value, "metadata")
        name = text(get(metadata, "name")) or text(get(metadata, "generateName")).rstrip("-")
        namespace = text(get(metadata, "namespace")) or self.default_namespace or "default"
        namespace = "" if self.kind == "RuntimeClass" else namespace
        return Identity(self.kind, namespace, name or "unnamed")

    @property
    def controller(self) -> Identity | None:
        for owner in items(get(self.value, "metadata", "ownerReferences")):
            if text(get(owner, "controller")).lower() == "true":
                kind, name = text(get(owner, "kind")), text(get(owner, "name"))
                return Identity(kind, self.identity.namespace, name)
        return None

    def __str__(self) -> str:
        return f"{self.kind} {self.identity.name}"

    @property
    def kind(self) -> str:
        return text(get(self.value, "kind"))

    @property
    def group(self) -> str:
        return text(get(self.value, "apiVersion")).rpartition("/")[0]


def read_file(path: Path) -> tuple[bytes, str]:
    """The content, and the name for errors. The path "-" is standard input."""
    if path == Path("-"):
        return sys.stdin.buffer.read(MAX_BYTES + 1), "standard input"
    return read_content(path), str(path)


def names_of(paths: Iterable[Path]) -> str:
    return ", ".join("standard input" if path == Path("-") else str(path) for path in paths)


def _files_in(path: Path) -> list[Path]:
    """A folder stands for the manifests directly in it, as for kubectl."""
    if path == Path("-") or not path.is_dir():
        return [path]
    return sorted(each for each in path.glob("*") if each.suffix in (".yaml", ".yml", ".json"))


def read_objects(paths: Iterable[Path], warn: Warn, namespace: str = "") -> list[Object]:
    paths = [file for path in paths for file in _files_in(path)]
    files = (parse_values(*read_file(path), on_repeated_key=warn) for path in paths)
    found = objects_in([document for documents in files for document in documents])
    return [replace(each, default_namespace=namespace) for each in found]


def objects_in(documents: Sequence[Value]) -> list[Object]:
    return [each for index, value in enumerate(documents) for each in _open_lists(value, (index,))]


def _open_lists(value: Value, location: Location) -> Iterator[Object]:
    """Opens arrays, and the Lists that `kubectl get` prints."""
    if isinstance(value.content, list):
        members = value.content
    elif isinstance(value.content, str) or not (kind := text(get(value, "kind"))):
        raise value.error("this is not a Kubernetes object: it has no kind")
    elif kind.endswith("List") and "items" in value.content:
        # The API server leaves the kind out of a PodList's items.
        implied = {"kind": replace(value, content=kind.removesuffix("List"))}
        members = [replace(i, content=implied | mapping(i)) for i in items(get(value, "items"))]
        location = (*location, "items")
    else:
        yield Object(value, location)
        return
    for index, member in enumerate(members):
        yield from _open_lists(member, (*location, index))
