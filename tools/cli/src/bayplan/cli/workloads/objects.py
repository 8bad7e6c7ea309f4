"""Finds the objects in files of manifests, and the pod templates in those objects."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from bayplan.cli.workloads.values import check_spelling, count, get, items, mapping, probe, text
from bayplan.common.documents import MAX_BYTES, Value, parse_values, read_content

Warn = Callable[[str], None]
Location = tuple[str | int, ...]
"""The keys and indexes that lead to a value."""

_BUILT_IN = (
    *("Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "ReplicationController"),
    *("Job", "CronJob"),
)
_BUILT_IN_GROUPS = ("", "apps", "batch", "extensions")


class Identity(NamedTuple):
    kind: str
    namespace: str
    name: str


@dataclass(frozen=True)
class Object:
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
    def kind(self) -> str:
        return text(get(self.value, "kind"))

    @property
    def group(self) -> str:
        return text(get(self.value, "apiVersion")).rpartition("/")[0]


@dataclass(frozen=True)
class Template:
    """A Pod, or a workload's template of one."""

    value: Value
    location: Location
    count: int = 1
    """How many pods of it could run at once."""
    role: tuple[str, ...] = ()
    """Tells it from the workload's other templates: master, worker."""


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


def workloads_in(objects: Sequence[Object], warn: Warn) -> list[tuple[Object, list[Template]]]:
    """The objects that make pods, with their templates.

    One that has finished has none, and nor has one whose controller is among the objects: the
    output of `kubectl get all` lists a Deployment, its ReplicaSet and its Pods.
    """
    found = [(each, list(_templates(each))) for each in objects]
    by_identity = {each.identity: each for each in objects}
    controllers = {each.identity for each, templates in found if templates and each.kind != "Pod"}
    workloads, finished, owned = [], [], []
    for each, templates in found:
        if not templates:
            if _has_containers(each.value):
                warn(
                    f"{each.value.place}: this {each.kind} is left out: its pods cannot be counted"
                )
            continue
        if _has_finished(each):
            finished.append(each)
        elif not controllers.isdisjoint(_owners(each, by_identity)):
            owned.append(each)
        else:
            workloads.append((each, templates))
    for left_out, why in (
        (finished, "finished"),
        (owned, "counted with a controller in the files"),
    ):
        if left_out:
            names = [f"{each.kind} {each.identity.name}" for each in left_out]
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            warn(f"left out as {why}: {', '.join(names[:3])}{more}")
    return workloads + [(each, []) for each in (*finished, *owned)]


def _has_finished(workload: Object) -> bool:
    if workload.kind == "Pod":
        return probe(workload.value, "status", "phase") in ("Succeeded", "Failed")
    conditions = probe(workload.value, "status", "conditions")
    return workload.kind.endswith(("Job", "JobSet")) and any(
        probe(each, "status") == "True"
        and probe(each, "type") in ("Complete", "Completed", "Succeeded", "Failed")
        for each in (conditions if isinstance(conditions, list) else ())
    )


def _owners(child: Object, known: dict[Identity, Object]) -> set[Identity]:
    """Its controller, that one's controller and so on, as far as the files show."""
    owners: set[Identity] = set()
    start, current = child.identity, known.get(child.identity)
    while current:
        metadata = get(current.value, "metadata")
        references = items(get(metadata, "ownerReferences"))
        owner = next((r for r in references if text(get(r, "controller")).lower() == "true"), None)
        identity = Identity(text(get(owner, "kind")), start.namespace, text(get(owner, "name")))
        if owner and identity.kind == "ReplicaSet" and identity not in known:
            # `kubectl get deployments,pods` leaves it out, but it is named after its Deployment.
            suffix = "-" + text(get(metadata, "labels", "pod-template-hash"))
            identity = Identity("Deployment", start.namespace, identity.name.removesuffix(suffix))
        if not owner or identity in owners or identity == start:
            break
        owners.add(identity)
        current = known.get(identity)
    return owners


def _templates(workload: Object) -> Iterator[Template]:
    value, kind, location = workload.value, workload.kind, workload.location
    built_in = workload.group in _BUILT_IN_GROUPS
    right = next((k for k in ("Pod", *_BUILT_IN) if built_in and k.lower() == kind.lower()), None)
    if right not in (None, kind):
        raise value.error(f"the kind {kind} is spelled {right}")
    if right == "Pod":
        yield Template(value, location)
    elif right:
        keys = ("spec", "jobTemplate", "spec") if kind == "CronJob" else ("spec",)
        spec = get(value, *keys)
        check_spelling(spec, "replicas", "parallelism", "completions", "template")
        if not (template := get(spec, "template")):
            raise value.error(f"this {kind} has no pod template")
        yield Template(template, (*location, *keys, "template"), _copies(spec))
    elif isinstance(probe(value, "spec", "containers"), list) and not workload.group:
        raise value.error(f"this {kind} has containers as a Pod does; is its kind misspelled?")
    elif spec := get(value, "spec"):
        found = list(_search(Template(spec, (*location, "spec"))))
        yield from found if len(found) > 1 else (replace(each, role=()) for each in found)


def _search(place: Template) -> Iterator[Template]:
    """The templates in a custom kind. Each count on the way down to one multiplies it."""
    value = place.value
    if isinstance(probe(value, "spec", "containers"), list):
        yield place
    elif isinstance(value.content, list):
        for index, item in enumerate(value.content):
            name = probe(item, "name") or probe(item, "groupName")
            role = (*place.role[:-1], name if isinstance(name, str) else str(index))
            yield from _search(Template(item, (*place.location, index), place.count, role))
    elif isinstance(value.content, dict):
        for key, item in value.content.items():
            word = key.lower().removesuffix("spec").removesuffix("template").removesuffix("group")
            silent = word in ("", "pod", "job", "leaderworker") or word.endswith("replicaspecs")
            role = place.role if silent else (*place.role, word)
            for found in _search(Template(item, (*place.location, key), place.count, role)):
                yield replace(found, count=found.count * _copies_of(key, value))


def _copies_of(key: str, parent: Value) -> int:
    """How many times the mapping `parent` repeats what it has under `key`."""
    if key == "workerTemplate":  # A LeaderWorkerSet's size includes its leader.
        return max(count(get(parent, "size"), 1) - bool(get(parent, "leaderTemplate")), 0)
    return _copies(parent) * count(get(parent, "numOfHosts"), 1)


def _copies(spec: Value | None) -> int:
    at_once = count(get(spec, "parallelism"), 1)
    return count(get(spec, "replicas"), 1) * min(at_once, count(get(spec, "completions"), at_once))


def _has_containers(value: Value) -> bool:
    if isinstance(value.content, dict):
        listed = isinstance(probe(value, "containers"), list)
        return listed or any(map(_has_containers, value.content.values()))
    return isinstance(value.content, list) and any(map(_has_containers, value.content))
